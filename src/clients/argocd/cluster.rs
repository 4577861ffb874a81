//! Argo CD queries for an application's objects, its project and the token's permissions.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::Value;
use url::form_urlencoded::Serializer;

use super::{ArgoCd, MAX_APPLICATION_BYTES, MAX_LIST_BYTES, api::GrpcCode};
use crate::model::{
    AppName, Application, ManagedObject, Manifest, OperationError, ProjectRules, RenderedObjects,
    ResolvedWait,
};

/// Names come from Argo CD and are percent-encoded before they are inserted into a URL path.
const PATH_ENCODE_SET: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'/');

fn build_request_path(app: &AppName, endpoint: &str, query_pairs: &[(&str, &str)]) -> String {
    let mut query = Serializer::new(String::new());
    query.append_pair("appNamespace", app.namespace.as_str()).extend_pairs(query_pairs);
    format!("applications/{}/{endpoint}?{}", app.name, query.finish())
}

impl ArgoCd {
    /// Reads the live object. `None` if it does not exist or does not belong to `app`.
    pub async fn get_object(
        &self,
        app: &AppName,
        wait: &ResolvedWait<'_>,
        namespace: &str,
    ) -> Result<Option<Value>, OperationError> {
        #[derive(Deserialize)]
        struct DetailedProjectsResponse {
            manifest: Manifest,
        }
        let api_version = &wait.spec.api_version;
        let kind = wait.spec.kind.as_str();
        let query_pairs = [
            ("group", api_version.get_group()),
            ("version", api_version.get_version()),
            ("kind", kind),
            ("namespace", namespace),
            ("resourceName", wait.name.as_str()),
        ];
        match self
            .api
            .get_json::<DetailedProjectsResponse>(
                &build_request_path(app, "resource", &query_pairs),
                MAX_APPLICATION_BYTES,
            )
            .await
        {
            Ok(response) => Ok(Some(response.manifest.0)),
            Err(error) if error.message_contains("not found as part of application") => Ok(None),
            // It was deleted after Argo CD last listed the application's objects.
            Err(error) if error.code() == Some(GrpcCode::NOT_FOUND) => Ok(None),
            Err(error) => Err(error
                .into_operation_error("get", app)
                .with_context(format!("{kind} {}", wait.name))),
        }
    }

    /// Renders what `app` would deploy. `revisions` has an entry per source, `None` if unchanged.
    pub async fn render_manifests(
        &self,
        app: &Application,
        revisions: &[Option<String>],
    ) -> Result<RenderedObjects, OperationError> {
        #[derive(Deserialize)]
        struct DetailedProjectsResponse {
            #[serde(default)]
            manifests: Option<Vec<Manifest>>,
        }
        let positions: Vec<_> = (1..=revisions.len()).map(|n| n.to_string()).collect();
        let mut query_pairs = Vec::new();
        for (position, revision) in positions.iter().zip(revisions) {
            match (revision, app.has_source_list()) {
                (Some(target_revision), true) => query_pairs
                    .extend([("sourcePositions", &**position), ("revisions", target_revision)]),
                (Some(target_revision), false) => query_pairs.push(("revision", target_revision)),
                (None, _) => {}
            }
        }
        let name = app.get_name();
        match self
            .api
            .get_json::<DetailedProjectsResponse>(
                &build_request_path(&name, "manifests", &query_pairs),
                MAX_LIST_BYTES,
            )
            .await
        {
            Ok(response) => Ok(RenderedObjects::Objects(
                response.manifests.into_iter().flatten().map(|m| m.0).collect(),
            )),
            Err(error) if error.is_input_error() => {
                Ok(RenderedObjects::RenderFailed(error.into_inner().message))
            }
            Err(error) => Err(error.into_operation_error("get", &name)),
        }
    }

    pub async fn list_managed_objects(
        &self,
        app: &AppName,
    ) -> Result<Vec<ManagedObject>, OperationError> {
        #[derive(Deserialize)]
        struct DetailedProjectsResponse {
            #[serde(default)]
            items: Option<Vec<ManagedObject>>,
        }
        let response = self
            .api
            .get_json::<DetailedProjectsResponse>(
                &build_request_path(app, "managed-resources", &[]),
                MAX_LIST_BYTES,
            )
            .await;
        Ok(response
            .map_err(|error| error.into_operation_error("get", app))?
            .items
            .unwrap_or_default())
    }

    /// Whether the token may perform the Argo CD RBAC `action` on `app`.
    pub async fn check_permission(
        &self,
        action: &str,
        app: &Application,
    ) -> Result<bool, OperationError> {
        #[derive(Deserialize)]
        struct DetailedProjectsResponse {
            value: String,
        }
        let name = app.get_rbac_name();
        let path = format!(
            "account/can-i/applications/{action}/{}",
            utf8_percent_encode(&name, PATH_ENCODE_SET)
        );
        let response =
            self.api.get_json::<DetailedProjectsResponse>(&path, MAX_APPLICATION_BYTES).await;
        Ok(response.map_err(|error| error.into_inner())?.value == "yes")
    }

    /// Returns the rules of project `name`, merged with those of its global projects.
    pub async fn get_project_rules(&self, name: &str) -> Result<ProjectRules, OperationError> {
        #[derive(Deserialize)]
        struct Project {
            #[serde(default)]
            spec: ProjectRules,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct DetailedProjectsResponse {
            project: Project,
            #[serde(default)]
            global_projects: Option<Vec<Project>>,
        }
        let path = format!("projects/{}/detailed", utf8_percent_encode(name, PATH_ENCODE_SET));
        match self.api.get_json::<DetailedProjectsResponse>(&path, MAX_APPLICATION_BYTES).await {
            Ok(DetailedProjectsResponse { project, global_projects }) => {
                let global = global_projects.into_iter().flatten().map(|global| global.spec);
                Ok(global.fold(project.spec, ProjectRules::with_global))
            }
            Err(error) if error.code() == Some(GrpcCode::PERMISSION_DENIED) => {
                Err(OperationError::terminal(format!(
                    "the token may not read it; give its role `projects, get, {name}`"
                )))
            }
            Err(error) => Err(error.into_inner()),
        }
    }
}
