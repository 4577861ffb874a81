//! The endpoints for an application's objects, its project and the token's permissions.

use std::collections::{BTreeMap, BTreeSet};

use axum::{
    Json,
    extract::{Path, Query, RawQuery, State},
};
use serde_json::{Value, json};

use super::{
    api::{ApiResult, GrpcError, Params, SharedCluster, apply_merge_patch, with_app},
    controller::{ControllerContext, ManagedApp, get_sources},
};

const CLUSTER_KINDS: [&str; 4] =
    ["Namespace", "CustomResourceDefinition", "ClusterRole", "ClusterRoleBinding"];

/// Group, kind, namespace and name.
type ObjectKey = [String; 4];
type Objects = BTreeMap<ObjectKey, Value>;

fn as_text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn parse_manifests(manifests: &str) -> Result<Vec<Value>, GrpcError> {
    let documents = manifests.split_inclusive("\n---\n").map(|text| text.trim_end_matches("---\n"));
    let objects = documents.filter(|text| !text.trim().is_empty()).map(serde_saphyr::from_str);
    let mut objects: Vec<Value> = objects
        .collect::<Result<_, _>>()
        .map_err(|error| GrpcError(9, format!("Failed to unmarshal manifests: {error}")))?;
    objects.retain(|object| object["kind"].is_string() && object["kind"] != "Kustomization");
    Ok(objects)
}

/// Parses `manifests` into a map by key. Hooks are excluded, as they are not managed resources.
fn index_objects(app: &ManagedApp, manifests: &str) -> Result<Objects, GrpcError> {
    let default_namespace = as_text(&app.json["spec"]["destination"]["namespace"]);
    let to_entry = |mut object: Value| {
        if !CLUSTER_KINDS.contains(&as_text(&object["kind"]))
            && object["metadata"]["namespace"].is_null()
        {
            object["metadata"]["namespace"] = default_namespace.into();
        }
        let group = as_text(&object["apiVersion"]).rsplit('/').nth(1).unwrap_or_default();
        let metadata = &object["metadata"];
        let key = [
            group,
            as_text(&object["kind"]),
            as_text(&metadata["namespace"]),
            as_text(&metadata["name"]),
        ];
        (key.map(str::to_owned), object)
    };
    let is_not_hook =
        |object: &Value| object["metadata"]["annotations"]["argocd.argoproj.io/hook"].is_null();
    Ok(parse_manifests(manifests)?.into_iter().filter(is_not_hook).map(to_entry).collect())
}

/// The synced objects, with the fields that the API server and controllers add.
fn get_live_objects(app: &ManagedApp) -> Result<Objects, GrpcError> {
    let mut objects = index_objects(app, app.live_manifests.as_deref().unwrap_or_default())?;
    for ([_, kind, _, name], object) in &mut objects {
        apply_merge_patch(
            object,
            &json!({"metadata": {"uid": "0", "generation": 1, "resourceVersion": "1"}}),
        );
        if kind == "CustomResourceDefinition" {
            let versions = object["spec"]["versions"].as_array().into_iter().flatten();
            let stored_versions: Vec<_> = versions
                .filter(|version| version["storage"] == true)
                .map(|version| version["name"].clone())
                .collect();
            object["status"]["storedVersions"] = stored_versions.into();
        }
        app.overlays
            .get(&format!("{kind}/{name}"))
            .inspect(|overlay| apply_merge_patch(object, overlay));
    }
    Ok(objects)
}

fn respond_with_app(
    State(cluster): SharedCluster,
    name: &str,
    scope: &Value,
    build_body: impl FnOnce(&ManagedApp, &ControllerContext) -> Result<Value, GrpcError>,
) -> ApiResult {
    let mut body = Value::Null;
    let _application = with_app(&cluster, name, scope, |app, context| {
        build_body(app, context).map(|value| body = value)
    })?;
    Ok(Json(body))
}

pub(super) async fn get_resource(
    cluster: SharedCluster,
    Path(name): Path<String>,
    Query(params): Params,
) -> ApiResult {
    let object_key = ["group", "kind", "namespace", "resourceName"]
        .map(|key| params.get(key).cloned().unwrap_or_default());
    respond_with_app(cluster, &name, &json!(params), |app, _| {
        match get_live_objects(app)?.get(&object_key) {
            Some(object) => Ok(json!({"manifest": object.to_string()})),
            None => {
                let [group, kind, _, object] = &object_key;
                Err(GrpcError(
                    3,
                    format!("{kind} {group} {object} not found as part of application {name}"),
                ))
            }
        }
    })
}

pub(super) async fn get_manifests(
    cluster: SharedCluster,
    Path(name): Path<String>,
    Query(params): Params,
    RawQuery(query): RawQuery,
) -> ApiResult {
    let get_values = |parameter: &str| -> Vec<String> {
        let pairs = url::form_urlencoded::parse(query.as_deref().unwrap_or_default().as_bytes());
        pairs.filter(|(key, _)| key == parameter).map(|(_, value)| value.into_owned()).collect()
    };
    respond_with_app(cluster, &name, &json!(params), |app, context| {
        let mut sources = get_sources(&app.json["spec"]);
        let overrides: Vec<_> = match app.json["spec"].get("sources") {
            Some(_) => {
                get_values("sourcePositions").into_iter().zip(get_values("revisions")).collect()
            }
            None => get_values("revision")
                .into_iter()
                .map(|revision| ("1".to_owned(), revision))
                .collect(),
        };
        for (position, revision) in overrides {
            let source =
                position.parse::<usize>().ok().and_then(|n| sources.get_mut(n.checked_sub(1)?));
            source.ok_or(GrpcError(2, "source position is out of range".into()))?["targetRevision"] =
                revision.into();
        }
        let rendered = context.render_sources(&sources).map_err(|error| GrpcError(2, error))?;
        let objects: Vec<_> =
            parse_manifests(&rendered.manifests)?.iter().map(Value::to_string).collect();
        Ok(json!({"manifests": objects}))
    })
}

pub(super) async fn list_managed_resources(
    cluster: SharedCluster,
    Path(name): Path<String>,
    Query(params): Params,
) -> ApiResult {
    respond_with_app(cluster, &name, &json!(params), |app, _| {
        let target = index_objects(app, app.compared_manifests.as_deref().unwrap_or_default())?;
        let synced = index_objects(app, app.live_manifests.as_deref().unwrap_or_default())?;
        let live = get_live_objects(app)?;
        let keys: BTreeSet<&ObjectKey> = target.keys().chain(live.keys()).collect();
        let build_item = |key: &ObjectKey| {
            let get_object = |objects: &Objects| json!(objects.get(key));
            let [group, kind, namespace, name] = key;
            json!({
                "group": group, "kind": kind, "namespace": namespace, "name": name,
                "targetState": get_object(&target).to_string(),
                "liveState": get_object(&live).to_string(),
                "modified": get_object(&target) != get_object(&synced),
            })
        };
        Ok(json!({"items": keys.into_iter().map(build_item).collect::<Vec<_>>()}))
    })
}

pub(super) async fn can_i(
    State(cluster): SharedCluster,
    Path((resource, action, _)): Path<(String, String, String)>,
) -> Json<Value> {
    let is_denied = cluster
        .lock()
        .unwrap()
        .context
        .denied_permissions
        .contains(&format!("{resource}, {action}"));
    Json(json!({"value": if is_denied { "no" } else { "yes" }}))
}

pub(super) async fn get_project(
    State(cluster): SharedCluster,
    Path(name): Path<String>,
) -> ApiResult {
    let context = &cluster.lock().unwrap().context;
    if context.denied_permissions.iter().any(|permission| permission == "projects, get") {
        return Err(GrpcError(7, format!("permission denied: projects, get, {name}")));
    }
    Ok(Json(json!({"project": {"metadata": {"name": name}, "spec": context.project}})))
}
