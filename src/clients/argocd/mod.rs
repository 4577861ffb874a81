//! Argo CD's REST API.

mod api;
mod cluster;

use http::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use self::api::{Api, GrpcCode};
use super::Access;
use crate::model::{AppName, AppSummary, Application, OperationError, PROMOTION_INFO};

/// Kubernetes stores no object over 1.5 MiB, but escaping can grow its JSON.
const MAX_APPLICATION_BYTES: usize = 8 << 20;
/// The list is not paged. This is 5,000 applications with 13 KB of spec each.
const MAX_LIST_BYTES: usize = 64 << 20;

/// A refresh request returns only after the controller has compared the application again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refresh {
    No,
    /// Resolves branches again.
    Normal,
    /// Also renders the manifests again.
    Hard,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PatchResult {
    Applied,
    /// The application changed since it was read.
    Conflict,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SyncResult {
    Accepted,
    OperationInProgress,
    WindowClosed,
}

#[derive(Debug, Clone)]
pub struct ArgoCd {
    api: Api,
}

impl ArgoCd {
    /// Fails if `access` has no URL, or a credential other than a token.
    pub fn new(access: &Access) -> Result<Self, OperationError> {
        Ok(Self { api: Api::new(access)? })
    }

    /// Returns the URL of `app` in Argo CD's web UI.
    pub fn build_ui_url(&self, app: &AppName) -> String {
        self.api.build_url(&format!("applications/{app}"))
    }

    pub async fn get_application(
        &self,
        app: &AppName,
        refresh: Refresh,
    ) -> Result<Application, OperationError> {
        let refresh = match refresh {
            Refresh::No => "",
            Refresh::Normal => "&refresh=normal",
            Refresh::Hard => "&refresh=hard",
        };
        let path = format!("applications/{}?appNamespace={}{refresh}", app.name, app.namespace);
        self.api.get_json(&path, MAX_APPLICATION_BYTES).await.map_err(|error| match error.code() {
            // Argo CD does not distinguish a missing application from a forbidden one.
            Some(GrpcCode::PERMISSION_DENIED | GrpcCode::NOT_FOUND) => OperationError::terminal(format!(
                "Argo CD at {} has no application {app}, or the token may not get it; check appName and appNamespace (unset, it is the environment's namespace; Argo CD's own is usually argocd)",
                self.api.build_url("")
            )),
            _ => error.into_operation_error("get", app),
        })
    }

    /// Every application that the token may read. Each is reduced to its summary as it is parsed.
    pub async fn list_applications(&self) -> Result<Vec<AppSummary>, OperationError> {
        #[derive(Deserialize)]
        struct ApplicationList {
            /// Null if there are none.
            #[serde(deserialize_with = "Option::deserialize")]
            items: Option<Vec<AppSummary>>,
        }
        let path = format!("applications?fields={}", AppSummary::FIELDS);
        match self.api.get_json::<ApplicationList>(&path, MAX_LIST_BYTES).await {
            Ok(list) => Ok(list.items.unwrap_or_default()),
            Err(error) => {
                Err(error.into_inner().with_context("could not list Argo CD's applications"))
            }
        }
    }

    /// Applies the JSON patch `operations`, which tests the application's `resourceVersion`.
    pub async fn patch_application(
        &self,
        app: &AppName,
        operations: &Value,
    ) -> Result<PatchResult, OperationError> {
        let body = json!({
            "appNamespace": app.namespace,
            "patchType": "json",
            "patch": operations.to_string(),
        });
        match self.api.send_json(Method::PATCH, &format!("applications/{}", app.name), &body).await
        {
            Ok(()) => Ok(PatchResult::Applied),
            Err(error) if error.message_contains("testing value /metadata/resourceVersion") => {
                Ok(PatchResult::Conflict)
            }
            Err(error) => Err(error.into_operation_error("update", app)),
        }
    }

    /// Sends no revision: with auto-sync on, Argo CD rejects even the hash of the branch head.
    pub async fn sync_application(
        &self,
        app: &AppName,
        promotion_id: &str,
        prune: bool,
    ) -> Result<SyncResult, OperationError> {
        let body = json!({
            "appNamespace": app.namespace,
            "prune": prune,
            "infos": [{ "name": PROMOTION_INFO, "value": promotion_id }],
        });
        match self
            .api
            .send_json(Method::POST, &format!("applications/{}/sync", app.name), &body)
            .await
        {
            Ok(()) => Ok(SyncResult::Accepted),
            Err(error) if error.message_contains("another operation is already in progress") => {
                Ok(SyncResult::OperationInProgress)
            }
            Err(error) if error.message_contains("blocked by sync window") => {
                Ok(SyncResult::WindowClosed)
            }
            Err(error) => Err(error.into_operation_error("sync", app)),
        }
    }

    pub async fn terminate_operation(&self, app: &AppName) -> Result<(), OperationError> {
        let path = format!("applications/{}/operation?appNamespace={}", app.name, app.namespace);
        match self.api.send_json(Method::DELETE, &path, &json!({})).await {
            Err(error) if !error.message_contains("No operation is in progress") => {
                Err(error.into_operation_error("sync", app))
            }
            _ => Ok(()),
        }
    }
}
