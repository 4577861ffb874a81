//! Command response types.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    AppName, Branch, EnvName, EnvironmentSpec, HistoryEntry, Hold, Metadata, Name, OperationError,
    PartStatus, Preflight, Problem, Promotion, PromotionSpec, PromotionStatus, RepoUrl, ResourceId,
    State, StateId, WaitReason,
};

/// The field that a dry run adds to the `result` of a command that supports preconditions.
pub const PLAN_HASH_FIELD: &str = "planHash";

/// `{"result": …}` or `{"error": {"code": …, "message": …}}`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum CommandResponse {
    Result(Value),
    Error(ApiError),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub code: ErrorCode,
    pub message: String,
    /// For `InvalidManifest`: the validation problems.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<Problem>,
    /// For `Ambiguous` or `NotFound`: the possible matches.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub choices: Vec<String>,
    /// For `Blocked`: the blocking gate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gate: Option<String>,
    /// For `Blocked`: the command with which the caller can clear or bypass the gate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remedy: Option<Box<str>>,
}

/// Stable API: clients may match on these codes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorCode {
    InvalidRequest,
    InvalidManifest,
    NotFound,
    Ambiguous,
    Unauthenticated,
    Forbidden,
    /// A gate blocks the request.
    Blocked,
    /// `ifPlan` or `ifCurrent` does not hold.
    PreconditionFailed,
    /// The request had no effect or its outcome is unknown. Retrying it is safe and may succeed.
    Unavailable,
    Failed,
}

impl ApiError {
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
            problems: Vec::new(),
            choices: Vec::new(),
            gate: None,
            remedy: None,
        }
    }
}

impl From<OperationError> for ApiError {
    fn from(error: OperationError) -> Self {
        let code = if error.is_transient() { ErrorCode::Unavailable } else { ErrorCode::Failed };
        Self::new(code, error.message)
    }
}

impl From<Vec<Problem>> for ApiError {
    fn from(problems: Vec<Problem>) -> Self {
        Self { problems, ..Self::new(ErrorCode::InvalidManifest, "nothing was applied") }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// Cursor for the next page. It can be set even if `items` is short or empty.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct EnvironmentView {
    pub metadata: Metadata,
    pub spec: EnvironmentSpec,
    pub status: EnvironmentStatus,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EnvironmentStatus {
    /// The newest ten states.
    pub available_states: Vec<State>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub current_state: Option<State>,
    /// The prereqs and each instance, if the environment has instances.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<PartStatus>,
    /// The newest ten entries, starting with the current state.
    pub history: Vec<HistoryEntry>,
    /// The unfinished promotions, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub promotions: Vec<Name>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hold: Option<Hold>,
    /// The errors that block discovery, health checks or promotion.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Why the newest available state is not the current one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waiting: Option<String>,
    /// `waiting` as a code with fields.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wait_reason: Option<WaitReason>,
    /// The number of approvals of `awaiting_approval`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approval_count: Option<usize>,
    /// The newest state whose only or first blocking gate is approvals.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub awaiting_approval: Option<StateId>,
    /// The artifacts that discovery skipped, with the reasons.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// The `requestedAt` of the last completed refresh.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refreshed_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub deleting: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PromotionView {
    pub metadata: Metadata,
    pub spec: PromotionSpec,
    pub status: PromotionStatusView,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PromotionStatusView {
    /// A human-readable summary of the state: `api 1.4.0`.
    pub summary: String,
    #[serde(flatten)]
    pub progress: PromotionStatus,
}

impl From<Promotion> for PromotionView {
    fn from(promotion: Promotion) -> Self {
        let Promotion { metadata, environment, state, status, .. } = promotion;
        Self {
            metadata,
            spec: PromotionSpec { environment: environment.name, state: state.id.to_string() },
            status: PromotionStatusView { summary: state.format_summary(), progress: status },
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AvailableState {
    pub environment: EnvName,
    #[serde(flatten)]
    pub state: State,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ApplyResponse {
    pub resources: Vec<AppliedResource>,
    /// The missing configuration that prevents promotions.
    pub notes: Vec<String>,
    /// In a dry run: the promotions that would start.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub promotions: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AppliedResource {
    #[serde(flatten)]
    pub id: ResourceId,
    pub change: Change,
    /// In a dry run: the unified diff of a configured resource.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub diff: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Change {
    Created,
    Configured,
    Unchanged,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeleteResponse {
    #[serde(flatten)]
    pub id: ResourceId,
    /// The running promotion that must end before the environment is deleted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waiting_for: Option<Name>,
    /// For an environment: what the deletion removes and what it keeps.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RefreshResponse {
    /// The refresh is complete when the environment's `status.refreshedAt` reaches this time.
    pub requested_at: Timestamp,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PromoteResponse {
    pub promotion: PromotionView,
    /// The number of pull requests that the mechanisms require, one after another.
    #[serde(default)]
    pub merge_count: usize,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// The environment's hold. Promoting any state except the newest available one sets it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hold: Option<Hold>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ResumeResponse {
    /// `None` if there was no hold.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lifted: Option<Hold>,
    /// A description of the next action of automatic promotion.
    pub next: String,
    /// The state that is promoted next. `None` if no state is eligible.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next_state: Option<State>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Diff {
    pub state: State,
    pub branches: Vec<BranchDiff>,
    pub applications: Vec<ApplicationDiff>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub preflight: Vec<Preflight>,
    /// The stage order, the conditions awaited afterwards, and the steps that run externally.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct BranchDiff {
    #[serde(rename = "repoURL")]
    pub repo: RepoUrl,
    pub branch: Branch,
    /// Empty if the branch already contains the state.
    pub files: Vec<FileDiff>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FileDiff {
    pub path: String,
    /// A unified diff with `---` and `+++` headers, or a one-line reason for its absence.
    pub patch: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ApplicationDiff {
    pub app: AppName,
    /// Empty if the application is only refreshed and synced.
    pub changes: Vec<FieldDiff>,
    /// Warns that the application's manager may revert the changes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FieldDiff {
    pub field: String,
    pub before: Option<String>,
    pub after: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TagsResponse {
    pub subscriptions: Vec<SubscriptionTags>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SubscriptionTags {
    /// The repository or chart.
    pub source: String,
    /// The selected tag first, then the closest unselected tags.
    pub candidates: Vec<TagVerdict>,
    /// The total candidate count. `candidates` may be truncated.
    pub total: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TagVerdict {
    pub tag: String,
    pub selected: bool,
    /// Why the tag was not selected. Empty for the selected tag.
    pub reason: String,
    /// How to get the tag selected: a command, if one exists.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
}

impl TagVerdict {
    pub fn from_selected(tag: &str) -> Self {
        Self { tag: tag.to_owned(), selected: true, reason: String::new(), remedy: None }
    }
}

/// An authenticated webhook delivery and the resources that it referenced.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Delivery {
    pub id: String,
    pub received_at: Timestamp,
    pub receiver: String,
    pub event: String,
    /// The referenced sources, pull requests and applications that have a subscriber.
    pub matched: Vec<String>,
    /// The referenced ones that have no subscriber.
    pub unmatched: Vec<String>,
    /// Empty if the sender names no version.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub versions: Vec<PushedVersion>,
}

/// A version that a webhook announced.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PushedVersion {
    /// The canonical repository or chart path.
    pub location: String,
    /// A tag, a chart version or a commit ID.
    pub version: String,
}
