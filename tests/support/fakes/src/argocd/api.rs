//! The API server: `/api/v1/applications`.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use axum::{
    Json, Router,
    extract::{Path, Query, Request, State},
    http::{Method, StatusCode},
    middleware,
    middleware::Next,
    response::{IntoResponse, Response},
    routing::{delete, get, post},
};
use serde_json::{Value, json};

use super::{
    LastWriter, TOKEN,
    controller::{Cluster, ControllerContext, ManagedApp, build_sync_inputs, get_sources},
    objects,
};

/// The paths that the `fields` parameter of a list request can select.
const LIST_FIELDS: [&str; 14] = [
    "metadata.name",
    "metadata.namespace",
    "metadata.labels",
    "metadata.annotations",
    "spec",
    "operation.sync",
    "status.health",
    "status.resources",
    "status.summary",
    "status.sync.status",
    "status.sync.revision",
    "status.operationState.phase",
    "status.operationState.startedAt",
    "status.operationState.finishedAt",
];

pub(super) type SharedCluster = State<Arc<Mutex<Cluster>>>;
pub(super) type Params = Query<HashMap<String, String>>;
pub(super) type ApiResult = Result<Json<Value>, GrpcError>;

/// A gRPC code and a message.
pub(super) struct GrpcError(pub u8, pub String);

impl IntoResponse for GrpcError {
    fn into_response(self) -> Response {
        let Self(code, message) = self;
        let status = match code {
            3 | 9 => StatusCode::BAD_REQUEST,
            5 => StatusCode::NOT_FOUND,
            7 => StatusCode::FORBIDDEN,
            16 => StatusCode::UNAUTHORIZED,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        (status, Json(json!({ "error": message, "code": code, "message": message })))
            .into_response()
    }
}

pub(super) fn build_router(cluster: Arc<Mutex<Cluster>>) -> Router {
    Router::new()
        .route("/api/v1/applications", get(list_apps))
        .route("/api/v1/applications/{name}", get(get_app).patch(patch_app))
        .route("/api/v1/applications/{name}/sync", post(sync_app))
        .route("/api/v1/applications/{name}/operation", delete(terminate_operation))
        .route("/api/v1/applications/{name}/resource", get(objects::get_resource))
        .route("/api/v1/applications/{name}/manifests", get(objects::get_manifests))
        .route(
            "/api/v1/applications/{name}/managed-resources",
            get(objects::list_managed_resources),
        )
        .route("/api/v1/account/can-i/{resource}/{action}/{*subresource}", get(objects::can_i))
        .route("/api/v1/projects/{name}/detailed", get(objects::get_project))
        .layer(middleware::from_fn(check_headers))
        .with_state(cluster)
}

async fn check_headers(request: Request, next: Next) -> Response {
    let headers = request.headers();
    let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    if request.method() != Method::GET && header("content-type") != Some("application/json") {
        return (StatusCode::UNSUPPORTED_MEDIA_TYPE, "Invalid content type\n").into_response();
    }
    match header("authorization").and_then(|value| value.strip_prefix("Bearer ")) {
        Some(TOKEN) => {}
        Some(_) => {
            return GrpcError(16, "invalid session: token is malformed".into()).into_response();
        }
        None => return GrpcError(16, "no session information".into()).into_response(),
    }
    next.run(request).await
}

/// Runs `action` on application `name`. `scope` is the query or body that has `appNamespace`.
pub(super) fn with_app(
    cluster: &Mutex<Cluster>,
    name: &str,
    scope: &Value,
    action: impl FnOnce(&mut ManagedApp, &ControllerContext) -> Result<(), GrpcError>,
) -> ApiResult {
    let Cluster { context, apps } = &mut *cluster.lock().unwrap();
    let namespace = scope["appNamespace"].as_str().unwrap_or("argocd");
    let app = apps.get_mut(&format!("{namespace}/{name}"));
    let app = app.ok_or_else(|| match scope.get("project") {
        Some(_) => GrpcError(5, format!("applications.argoproj.io {name:?} not found")),
        None => GrpcError(7, "permission denied".into()),
    })?;
    action(app, context)?;
    Ok(Json(app.json.clone()))
}

async fn list_apps(State(cluster): SharedCluster, Query(params): Params) -> Json<Value> {
    let select_fields = |app: &ManagedApp| {
        let Some(requested_fields) = params.get("fields") else { return app.json.clone() };
        let is_requested = |field: &&str| {
            requested_fields.split(',').any(|name| name.strip_prefix("items.") == Some(field))
        };
        let mut item = json!({});
        for field in LIST_FIELDS.into_iter().filter(is_requested) {
            let field_value =
                field.split('.').try_fold(&app.json, |value, segment| value.get(segment));
            // Argo CD selects the fields from Go structs, where an unset string is empty.
            let default_value = (field == "status.sync.revision").then(|| json!(""));
            if let Some(value) = field_value.cloned().or(default_value) {
                *field.split('.').fold(&mut item, |item, segment| &mut item[segment]) = value;
            }
        }
        item
    };
    let items: Vec<Value> = cluster.lock().unwrap().apps.values().map(select_fields).collect();
    Json(json!({ "metadata": {}, "items": (!items.is_empty()).then_some(items) }))
}

async fn get_app(
    State(cluster): SharedCluster,
    Path(name): Path<String>,
    Query(params): Params,
) -> ApiResult {
    with_app(&cluster, &name, &json!(params), |app, context| {
        if params.contains_key("refresh") {
            app.reconcile(context);
        }
        Ok(())
    })
}

async fn patch_app(
    State(cluster): SharedCluster,
    Path(name): Path<String>,
    Json(body): Json<Value>,
) -> ApiResult {
    with_app(&cluster, &name, &body, |app, context| {
        let patch: Value = serde_json::from_str(body["patch"].as_str().unwrap_or_default())
            .map_err(|error| GrpcError(2, format!("error decoding json patch: {error}")))?;
        let mut patched = app.json.clone();
        let missing_type_error =
            || GrpcError(13, r#"proto: required field "patchType" not set"#.into());
        match body["patchType"].as_str().ok_or_else(missing_type_error)? {
            "json" | "" => apply_json_patch(&mut patched, &patch)
                .map_err(|error| GrpcError(2, format!("error applying patch: {error}")))?,
            "merge" => apply_merge_patch(&mut patched, &patch),
            other => return Err(GrpcError(3, format!("Patch type '{other}' is not supported"))),
        }
        context.render_sources(&get_sources(&patched["spec"])).map_err(|error| {
            GrpcError(
                3,
                format!("application spec for {name} is invalid: InvalidSpecError: {error}"),
            )
        })?;
        let mut writes = vec![patched];
        if let Some((winner, concurrent_edit)) = app.concurrent_edit.take() {
            let mut concurrent_json = app.json.clone();
            concurrent_edit(&mut concurrent_json);
            writes.insert(usize::from(winner == LastWriter::Concurrent), concurrent_json);
        }
        // Last write wins: each writer overwrites `spec` and `metadata` without a version check.
        for written in writes {
            app.edit(|json| {
                json["spec"] = written["spec"].clone();
                json["metadata"] = written["metadata"].clone();
            });
        }
        Ok(())
    })
}

fn apply_json_patch(document: &mut Value, patch: &Value) -> Result<(), String> {
    for operation in patch.as_array().ok_or("a JSON patch must be an array")? {
        let path = operation["path"].as_str().unwrap_or_default();
        let value = &operation["value"];
        let missing_path_error = || format!("doc is missing path: {path}");
        match operation["op"].as_str().unwrap_or_default() {
            "test" if document.pointer(path) == Some(value) => {}
            "test" => return Err(format!("testing value {path} failed: test failed")),
            "replace" => {
                *document.pointer_mut(path).ok_or_else(missing_path_error)? = value.clone()
            }
            other => return Err(format!("the fake does not support patch operation {other:?}")),
        }
    }
    Ok(())
}

pub(super) fn apply_merge_patch(document: &mut Value, patch: &Value) {
    match (document.as_object_mut(), patch.as_object()) {
        (Some(fields), Some(changes)) => {
            for (name, change) in changes {
                match change {
                    Value::Null => drop(fields.remove(name)),
                    _ => apply_merge_patch(fields.entry(name).or_insert(Value::Null), change),
                }
            }
        }
        _ => *document = patch.clone(),
    }
}

async fn sync_app(
    State(cluster): SharedCluster,
    Path(name): Path<String>,
    Json(body): Json<Value>,
) -> ApiResult {
    with_app(&cluster, &name, &body, |app, context| {
        if app.is_window_closed {
            return Err(GrpcError(7, "cannot sync: blocked by sync window".into()));
        }
        let mut revisions = Vec::new();
        let spec = &app.json["spec"];
        for mut source in get_sources(spec) {
            let target_revision = source["targetRevision"].as_str().unwrap_or("HEAD").to_owned();
            let requested_revision =
                body["revision"].as_str().filter(|_| spec.get("sources").is_none());
            if let Some(requested_revision) = requested_revision
                .filter(|requested_revision| *requested_revision != target_revision)
            {
                if app.has_auto_sync() {
                    let message = format!(
                        "Cannot sync to {requested_revision}: auto-sync currently set to {target_revision}"
                    );
                    return Err(GrpcError(9, message));
                }
                source["targetRevision"] = requested_revision.into();
            }
            // Only the revision is resolved here. Manifests that do not render fail the operation.
            source.as_object_mut().unwrap().remove("path");
            revisions
                .push((context.resolver)(&source).map_err(|error| GrpcError(9, error))?.revision);
        }
        if app.json.get("operation").is_some() {
            return Err(GrpcError(9, "another operation is already in progress".into()));
        }
        let mut operation = json!({ "sync": build_sync_inputs(spec, &revisions), "initiatedBy": { "username": "towpath" } });
        for flag in ["prune", "dryRun"].into_iter().filter(|flag| body[flag] == true) {
            operation["sync"][flag] = true.into();
        }
        if let Some(infos) = body.get("infos") {
            operation["info"] = infos.clone();
        }
        app.enqueue_operation(operation);
        app.sync_request_count += 1;
        Ok(())
    })
}

async fn terminate_operation(
    State(cluster): SharedCluster,
    Path(name): Path<String>,
    Query(params): Params,
) -> ApiResult {
    let result = with_app(&cluster, &name, &json!(params), |app, _| {
        if app.json.get("operation").is_none() || app.json["status"].get("operationState").is_none()
        {
            let message = "Unable to terminate operation. No operation is in progress";
            return Err(GrpcError(3, message.into()));
        }
        app.edit(|json| json["status"]["operationState"]["phase"] = "Terminating".into());
        Ok(())
    });
    result.map(|_| Json(json!({})))
}
