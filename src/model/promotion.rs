//! A promotion: one attempt to deploy one state to one environment.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    EnvName, EnvironmentUid, Metadata, Name, Outcome, Preflight, Stage, State, WrittenBranch,
    compute_fingerprint,
};

/// The commit trailer that identifies a promotion. Used to find a commit after a lost response.
pub const PROMOTION_TRAILER: &str = "Towpath-Promotion";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Promotion {
    pub metadata: Metadata,
    pub environment: EnvName,
    pub state: State,
    /// The upstream environment in which the state must still be verified when writing starts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "vouchedBy")]
    pub verified_in: Option<EnvironmentUid>,
    /// Whether the state was previously deployed to this environment.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    #[serde(rename = "returning")]
    pub is_redeployment: bool,
    /// The requester's approver ID, which is compared with the IDs of approvals.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub requester: Option<String>,
    /// Whether it is a rollback that was requested as a promotion.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_implicit_rollback: bool,
    /// Whether the `stalled` alert was sent for the current sequence of errors.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_stall_reported: bool,
    pub status: PromotionStatus,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PromotionStatus {
    pub phase: Phase,
    /// The failure or stop reason or, for an unfinished promotion, the error being retried.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Set when the promotion ends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outcome: Option<Outcome>,
    /// What an unfinished promotion is waiting for, if there is no error.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waiting: Option<String>,
    /// The requester. `None` for an automatic promotion.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub requested_by: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// Whether it returns to an earlier state. Decided once, when the promotion is created.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub rollback: bool,
    /// Whether the registry checks were skipped.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub forced: bool,
    /// Whether an admin bypassed freezes, soak and approvals.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub overridden: bool,
    /// Whether an admin overrode preflight problems.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub preflight_overridden: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub hotfix: bool,
    /// Whether an admin bypassed the pull requests of a rollback.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub direct: bool,
    /// The only instance that a rollback changes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instance: Option<Name>,
    /// The commits created. A branch that already contained the state has no entry.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub commits: Vec<WrittenBranch>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pull_requests: Vec<PullRequestLink>,
    /// In an environment with instances, the current stage or the stage at which it ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stage: Option<Stage>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub preflight: Vec<Preflight>,
    pub times: StepTimes,
}

/// The actor of changes that no user requested.
pub const ENGINE_ACTOR: &str = "towpath";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trigger {
    Automatic,
    Manual,
    AutoRollback,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    Pending,
    Promoting,
    Completed,
    Failed,
    Superseded,
    Cancelled,
}

impl Phase {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Pending | Self::Promoting)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StepTimes {
    /// Arrival time of the webhook or poll that triggered the promotion.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub noticed: Option<Timestamp>,
    pub created: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checked: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started: Option<Timestamp>,
    /// When the last Git update completed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub written: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ended: Option<Timestamp>,
    /// Start of the current sequence of attempts that failed with transient errors.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failing_since: Option<Timestamp>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PullRequestLink {
    pub number: u64,
    pub url: String,
    /// The Git host's name for the account that merged the pull request.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub merged_by: Option<String>,
}

impl std::fmt::Display for PullRequestLink {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.merged_by {
            Some(account) => write!(formatter, "{} (merged by {account})", self.url),
            None => formatter.write_str(&self.url),
        }
    }
}

impl Promotion {
    pub fn new(metadata: Metadata, environment: EnvName, state: State, now: Timestamp) -> Self {
        let times = StepTimes {
            noticed: None,
            created: now,
            checked: None,
            started: None,
            written: None,
            ended: None,
            failing_since: None,
        };
        let status = PromotionStatus {
            phase: Phase::Pending,
            error: None,
            outcome: None,
            waiting: None,
            requested_by: None,
            reason: None,
            rollback: false,
            forced: false,
            overridden: false,
            preflight_overridden: false,
            hotfix: false,
            direct: false,
            instance: None,
            commits: Vec::new(),
            pull_requests: Vec::new(),
            stage: None,
            preflight: Vec::new(),
            times,
        };
        Self {
            metadata,
            environment,
            state,
            verified_in: None,
            is_redeployment: false,
            requester: None,
            is_stall_reported: false,
            is_implicit_rollback: false,
            status,
        }
    }

    /// Unlike the name, the ID is never reused.
    pub fn compute_id(&self) -> String {
        compute_fingerprint(&(&self.environment, &self.metadata.name, self.status.times.created))
    }

    pub fn get_trigger(&self) -> Trigger {
        match self.status.requested_by.as_deref() {
            None => Trigger::Automatic,
            Some(ENGINE_ACTOR) => Trigger::AutoRollback,
            Some(_) => Trigger::Manual,
        }
    }

    /// Whether `rollback` or `autoRollback` requested it.
    pub fn is_emergency_rollback(&self) -> bool {
        self.status.rollback && !self.is_implicit_rollback
    }

    pub fn is_automatic(&self) -> bool {
        self.get_trigger() == Trigger::Automatic
    }

    /// Several stages may write to one branch, so each stage's commits need a distinct ID.
    pub fn compute_stage_id(&self) -> String {
        match &self.status.stage {
            Some(stage) => format!("{}-{}", self.compute_id(), stage.number),
            None => self.compute_id(),
        }
    }

    pub fn format_trailer(&self) -> String {
        format!("{PROMOTION_TRAILER}: {}", self.compute_stage_id())
    }
}
