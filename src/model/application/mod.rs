//! The fields of an Argo CD Application that towpath reads.
//!
//! Sources are kept as raw JSON so that writing one back preserves unknown fields.

mod cluster;
mod source;

use std::{fmt, sync::LazyLock};

use jiff::Timestamp;
use regex::Regex;
use serde::Deserialize;
use serde_json::Value;

pub use self::{cluster::*, source::AppSource};
use super::{AppName, EnvName, Labels, Name, OperationError, compute_fingerprint};

const AUTHORIZING_ANNOTATIONS: [&str; 2] =
    ["towpath/authorized-env", "kargo.akuity.io/authorized-env"];

/// Name of the `infos` entry that associates a sync operation with its promotion.
pub const PROMOTION_INFO: &str = "towpath-promotion";

/// Redacts Helm parameter values from the command line that Argo CD includes in render errors.
pub fn redact_helm_parameters(message: &str) -> String {
    static PARAMETERS: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?s) --set(-\w+)? .*?(` failed|\z)").expect("the regex is valid")
    });
    PARAMETERS.replace_all(message, " [parameters hidden]$2").into_owned()
}

#[derive(Debug, Clone, Deserialize)]
pub struct Application {
    metadata: AppMetadata,
    #[serde(default)]
    spec: Value,
    /// Set from the moment a sync is accepted until it ends.
    operation: Option<OperationRequest>,
    #[serde(default)]
    pub status: AppStatus,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
struct AppMetadata {
    name: Name,
    namespace: Name,
    #[serde(default)]
    resource_version: String,
    #[serde(default)]
    labels: Labels,
    #[serde(default)]
    annotations: Labels,
    #[serde(default)]
    owner_references: Vec<OwnerReference>,
}

#[derive(Debug, Clone, Deserialize)]
struct OwnerReference {
    kind: String,
    name: String,
}

/// Statuses and phases are strings because Argo CD adds new values.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AppStatus {
    pub sync: AppSync,
    pub health: AppHealth,
    /// Start time of the last comparison against the latest source.
    pub reconciled_at: Option<Timestamp>,
    pub conditions: Vec<AppCondition>,
    pub resources: Vec<AppResource>,
    controller_namespace: Option<Name>,
    operation_state: Option<OperationState>,
    summary: LiveSummary,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AppSync {
    pub status: String,
    revision: Option<String>,
    revisions: Vec<String>,
    compared_to: SyncInputs,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AppHealth {
    pub status: String,
    /// When `status` last changed.
    pub last_transition_time: Option<Timestamp>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct AppCondition {
    #[serde(rename = "type")]
    pub kind: String,
    pub message: String,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AppResource {
    pub group: String,
    /// Empty if the kind has no namespace.
    pub namespace: String,
    pub kind: String,
    pub name: String,
    pub requires_pruning: bool,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct LiveSummary {
    images: Vec<String>,
}

/// The single-source and multi-source forms of Argo CD's render inputs.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct SyncInputs {
    source: Option<Value>,
    sources: Vec<Value>,
    revision: Option<String>,
    revisions: Vec<String>,
}

impl SyncInputs {
    fn get_sources(&self) -> Option<&[Value]> {
        select_plural_or_singular(&self.sources, &self.source)
    }

    fn get_revisions(&self) -> Option<&[String]> {
        select_plural_or_singular(&self.revisions, &self.revision)
    }
}

fn select_plural_or_singular<'a, T>(plural: &'a [T], singular: &'a Option<T>) -> Option<&'a [T]> {
    [plural, singular.as_slice()].into_iter().find(|items| !items.is_empty())
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct OperationState {
    operation: OperationRequest,
    phase: String,
    message: String,
    finished_at: Option<Timestamp>,
    sync_result: SyncInputs,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct OperationRequest {
    sync: SyncRequest,
    info: Vec<OperationInfo>,
    initiated_by: Initiator,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SyncRequest {
    #[serde(flatten)]
    inputs: SyncInputs,
    prune: bool,
    dry_run: bool,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct OperationInfo {
    name: String,
    value: String,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Initiator {
    automated: bool,
}

/// An application's latest sync operation: queued, running or finished.
#[derive(Debug, Clone)]
pub struct Operation<'a> {
    pub phase: OperationPhase,
    pub message: &'a str,
    /// Also set between retries.
    pub finished_at: Option<Timestamp>,
    /// ID of the promotion that requested the sync.
    pub promotion: Option<&'a str>,
    pub is_automated: bool,
    pub is_dry_run: bool,
    pub prunes: bool,
    pub sources: &'a [Value],
    /// One per source. Empty until Argo CD resolves them.
    pub revisions: &'a [String],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OperationPhase {
    Queued,
    Running,
    Terminating,
    Succeeded,
    Failed,
}

impl OperationPhase {
    pub fn is_terminal(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

/// The controller that reconciles an application's spec and may revert towpath's patches.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AppManager<'a> {
    ApplicationSet(&'a str),
    Parent(&'a str),
}

impl fmt::Display for AppManager<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ApplicationSet(name) => write!(f, "ApplicationSet {name}"),
            Self::Parent(name) => write!(f, "parent application {name}"),
        }
    }
}

impl Application {
    pub fn get_name(&self) -> AppName {
        AppName { namespace: self.metadata.namespace.clone(), name: self.metadata.name.clone() }
    }

    pub fn resource_version(&self) -> &str {
        &self.metadata.resource_version
    }

    /// Returns an error unless the application's annotations authorize `env`.
    pub fn check_authorization(&self, env: &EnvName) -> Result<(), OperationError> {
        let expected = format!("{}:{}", env.namespace, env.name);
        let get_annotation =
            |key: &&str| self.metadata.annotations.get(*key).map(|value| value.trim());
        let authorized_envs: Vec<&str> =
            AUTHORIZING_ANNOTATIONS.iter().filter_map(get_annotation).collect();
        if authorized_envs.contains(&expected.as_str()) {
            return Ok(());
        }
        let mismatch_detail = authorized_envs.first().map(|other| format!(" (it names {other:?})"));
        Err(OperationError::terminal(format!(
            "Argo CD application {} does not authorize environment {env}{}; annotate it with `{}: {expected}`",
            self.get_name(),
            mismatch_detail.unwrap_or_default(),
            AUTHORIZING_ANNOTATIONS[0],
        )))
    }

    /// Whether `spec.sources` overrides `spec.source`, which it does even with one element.
    pub fn has_source_list(&self) -> bool {
        self.spec["sources"].get(0).is_some()
    }

    pub fn get_sources(&self) -> &[Value] {
        match (&self.spec["sources"], &self.spec["source"]) {
            (Value::Array(sources), _) if !sources.is_empty() => sources,
            (_, source @ Value::Object(_)) => std::slice::from_ref(source),
            _ => &[],
        }
    }

    pub fn get_project(&self) -> &str {
        self.spec["project"].as_str().filter(|name| !name.is_empty()).unwrap_or("default")
    }

    /// The application's name in Argo CD RBAC policies.
    pub fn get_rbac_name(&self) -> String {
        let AppMetadata { name, namespace, .. } = &self.metadata;
        match self
            .status
            .controller_namespace
            .as_ref()
            .is_none_or(|controller_namespace| controller_namespace == namespace)
        {
            true => format!("{}/{name}", self.get_project()),
            false => format!("{}/{namespace}/{name}", self.get_project()),
        }
    }

    pub fn get_destination(&self) -> Destination {
        Destination::deserialize(&self.spec["destination"]).unwrap_or_default()
    }

    pub fn uses_hydrator(&self) -> bool {
        self.spec["sourceHydrator"].is_object()
    }

    /// The sources of the last comparison, which can lag behind the spec.
    pub fn get_compared_sources(&self) -> &[Value] {
        self.status.sync.compared_to.get_sources().unwrap_or_default()
    }

    /// The revisions resolved in the last comparison. They can differ from the deployed ones.
    pub fn get_compared_revisions(&self) -> &[String] {
        select_plural_or_singular(&self.status.sync.revisions, &self.status.sync.revision)
            .unwrap_or_default()
    }

    pub fn is_synced(&self) -> bool {
        self.status.sync.status == "Synced"
    }

    /// Whether auto-sync is enabled with pruning.
    pub fn prunes_automatically(&self) -> bool {
        let automated = &self.spec["syncPolicy"]["automated"];
        automated["enabled"] != false && automated["prune"] == true
    }

    pub fn get_operation(&self) -> Option<Operation<'_>> {
        let is_terminal = |state: &OperationState| {
            matches!(state.phase.as_str(), "Succeeded" | "Failed" | "Error")
        };
        // A sync requested with kubectl initially retains the previous `operationState`.
        let state = self.status.operation_state.as_ref();
        let state = state.filter(|state| self.operation.is_none() || !is_terminal(state));
        let request = state.map(|state| &state.operation).or(self.operation.as_ref())?;
        let requested = &request.sync.inputs;
        let result = state.map(|state| &state.sync_result);
        let promotion = request.info.iter().find(|info| info.name == PROMOTION_INFO);
        Some(Operation {
            phase: match state.map(|state| state.phase.as_str()) {
                None => OperationPhase::Queued,
                Some("Succeeded") => OperationPhase::Succeeded,
                Some("Failed" | "Error") => OperationPhase::Failed,
                Some("Terminating") => OperationPhase::Terminating,
                Some(_) => OperationPhase::Running,
            },
            message: state.map_or_default(|state| state.message.as_str()),
            finished_at: state.and_then(|state| state.finished_at),
            promotion: promotion.map(|info| info.value.as_str()),
            is_automated: request.initiated_by.automated,
            is_dry_run: request.sync.dry_run,
            prunes: request.sync.prune,
            sources: requested
                .get_sources()
                .or(result.and_then(SyncInputs::get_sources))
                .unwrap_or(self.get_sources()),
            revisions: result
                .and_then(SyncInputs::get_revisions)
                .or(requested.get_revisions())
                .unwrap_or_default(),
        })
    }

    pub fn find_manager(&self) -> Option<AppManager<'_>> {
        let AppMetadata { owner_references, annotations, labels, .. } = &self.metadata;
        if let Some(application_set) =
            owner_references.iter().find(|owner| owner.kind == "ApplicationSet")
        {
            return Some(AppManager::ApplicationSet(&application_set.name));
        }
        // Argo CD tracks deployed resources by annotation, or by label before version 3.0.
        let tracking_id = annotations.get("argocd.argoproj.io/tracking-id");
        let parent = tracking_id.or(labels.get("argocd.argoproj.io/instance"));
        let parent = parent.or(labels.get("app.kubernetes.io/instance"))?;
        parent.split(':').next().map(AppManager::Parent)
    }

    pub fn to_summary(&self) -> AppSummary {
        let AppStatus { sync, health, operation_state, summary, .. } = &self.status;
        let phase = operation_state.as_ref().map(|state| &state.phase);
        let mut spec = self.spec.clone();
        let mut images = summary.images.clone();
        spec.sort_all_objects();
        images.sort();
        AppSummary {
            name: self.get_name(),
            status_fingerprint: compute_fingerprint(&(
                &health.status,
                &sync.status,
                phase,
                spec,
                images,
            )),
            revision: sync.revision.clone(),
        }
    }
}

/// The fields needed to detect that an application changed. Insufficient to assess health.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(from = "Application")]
pub struct AppSummary {
    pub name: AppName,
    #[serde(rename = "condition")]
    status_fingerprint: String,
    /// List responses omit the revisions of an application with `spec.sources`.
    revision: Option<String>,
}

/// Whether the revision is part of the fingerprint. On a shared branch, every commit changes the
/// revision of every application.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RevisionMode {
    Include,
    Ignore,
}

impl AppSummary {
    /// The `fields` parameter of a list request that returns every input of the summary.
    pub const FIELDS: &str = "items.metadata.name,items.metadata.namespace,items.spec,\
        items.status.health,items.status.summary,items.status.sync.status,\
        items.status.sync.revision,items.status.operationState.phase";

    /// The result is the same for a list item limited to `FIELDS` and for the full application.
    pub fn compute_fingerprint(&self, revision_mode: RevisionMode) -> String {
        match revision_mode {
            RevisionMode::Include => compute_fingerprint(&(
                &self.status_fingerprint,
                self.revision.as_deref().unwrap_or_default(),
            )),
            RevisionMode::Ignore => self.status_fingerprint.clone(),
        }
    }
}

impl From<Application> for AppSummary {
    fn from(app: Application) -> Self {
        app.to_summary()
    }
}
