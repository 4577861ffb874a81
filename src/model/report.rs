//! Responses of `explain`, `doctor`, `promoteMany` and the promotion control commands.

use serde::{Deserialize, Serialize};

use super::{ApiError, Block, EnvName, Hold, Name, PromotionView, State};

/// The result of one check by `explain` or `doctor`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    /// The environment or resource that was checked.
    pub subject: String,
    /// The short name of the check.
    pub check: String,
    pub standing: FindingStatus,
    pub detail: String,
    /// How to resolve the finding: a command, if one exists.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FindingStatus {
    Passed,
    /// Informational and non-blocking.
    Noted,
    Stopped,
}

impl Finding {
    pub fn new(
        subject: impl ToString,
        check: &str,
        standing: FindingStatus,
        detail: impl ToString,
    ) -> Self {
        let subject = subject.to_string();
        let detail = detail.to_string();
        Self { subject, check: check.to_owned(), standing, detail, remedy: None }
    }

    pub fn with_remedy(self, remedy: impl Into<String>) -> Self {
        Self { remedy: Some(remedy.into()), ..self }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Explanation {
    /// A one-sentence conclusion.
    pub summary: String,
    /// Ordered from the source to the environment. The first `stopped` step blocks the version.
    pub steps: Vec<Finding>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct HoldResponse {
    pub hold: Hold,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CancelResponse {
    /// The promotions that had not started and are now cancelled.
    pub cancelled: Vec<Name>,
    /// A started promotion. It stops at the next safe point unless it completes first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stopping: Option<Name>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct BlocksResponse {
    pub blocks: Vec<Block>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ApproveResponse {
    pub state: State,
    pub approvers: Vec<String>,
    /// The number of approvals that the policy requires, excluding the requester's.
    pub required: u8,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ReportResponse {
    pub state: State,
    /// The checks that have not passed yet.
    pub outstanding: Vec<Name>,
}

/// The result of `promoteMany` for one environment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PromoteManyItem {
    pub environment: EnvName,
    #[serde(flatten)]
    pub outcome: PromoteManyOutcome,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum PromoteManyOutcome {
    Promotion(Box<PromotionView>),
    /// Describes the requested state, which is already current or being promoted.
    Unchanged(String),
    Error(ApiError),
}
