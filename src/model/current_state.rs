//! An environment's current state, with its deployment and health data.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{
    BranchUpdate, CommitId, DeployedPart, HealthStatus, Name, PartName, RepoPath, State,
    WrittenBranch,
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CurrentState {
    pub state: State,
    /// One-based index in the environment's history.
    pub position: u64,
    pub since: Timestamp,
    pub promotion: Name,
    pub promotion_id: String,
    /// Fingerprint of the mechanisms that deployed the state. `None` until all have finished.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "completedWith")]
    pub mechanisms_fingerprint: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub completed_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[serde(rename = "footprints")]
    pub branch_writes: Vec<BranchWrite>,
    #[serde(flatten)]
    pub health_check: HealthCheckState,
    /// In an environment with instances, the parts to which the state is deployed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<DeployedPart>,
    /// The last observed status that was `Healthy` or `Unhealthy`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "verdict")]
    pub last_conclusive_health: Option<HealthStatus>,
    /// The error from the last attempt to read health.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health_error: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub healthy_since: Option<Timestamp>,
    /// The last time at which a health check confirmed the period since `healthy_since`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub healthy_until: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unhealthy_since: Option<Timestamp>,
    /// Set while the `healthDeadline` timer is stopped.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub paused_since: Option<Timestamp>,
    /// The total of the earlier pauses, which extends the `healthDeadline`.
    #[serde(default, skip_serializing_if = "SignedDuration::is_zero")]
    pub paused_duration: SignedDuration,
    /// Whether its promotion ended after the last Git update, but before the last sync.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_sync_incomplete: bool,
    /// Whether it was promoted again with nothing to write, and has had no verdict since.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_resyncing: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_auto_rollback: bool,
    /// The longest continuously healthy period in this environment before `healthy_since`.
    #[serde(default, skip_serializing_if = "SignedDuration::is_zero")]
    #[serde(rename = "soaked")]
    pub longest_soak: SignedDuration,
    /// Whether the state has been healthy at any time since it became current.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    #[serde(rename = "isProven")]
    pub was_ever_healthy: bool,
    /// Whether the Terraform modules were rewritten, in which case the version alone cannot
    /// distinguish a report on the old files from a report on the new files.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_new_inputs: bool,
    /// Whether a rollback deployed the state.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    #[serde(rename = "byRollback")]
    pub is_rollback: bool,
    /// Whether `autoRollback` may still revert the state.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    #[serde(rename = "mayRetreat")]
    pub can_auto_rollback: bool,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub reports: BTreeMap<Name, CheckReport>,
}

/// State kept between health checks: `accepted` commits and `unmet_since`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct HealthCheckState {
    /// Later commits that were verified to still contain the state.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub accepted: Vec<CommitId>,
    /// Start of the period in which a `waitFor` condition has been unmet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unmet_since: Option<Timestamp>,
}

/// The latest reported result for one of `verification.checks`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CheckReport {
    pub passed: bool,
    #[serde(rename = "by")]
    pub reported_by: String,
}

/// The result of a promotion's write to one branch.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct BranchWrite {
    #[serde(flatten)]
    pub written: WrittenBranch,
    /// The directories that the write replaced. Empty for an in-place edit.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[serde(rename = "owns")]
    pub owned_directories: Vec<RepoPath>,
}

/// A state that is or was current.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HistoryEntry {
    #[serde(flatten)]
    pub state: State,
    pub position: u64,
    pub promoted_at: Timestamp,
    pub promotion: Name,
    /// Whether its last conclusive health status was `Healthy`.
    #[serde(default)]
    pub was_healthy: bool,
}

impl BranchWrite {
    pub fn is_on_branch(&self, update: &BranchUpdate) -> bool {
        self.written.repo == *update.repo && self.written.branch == *update.branch
    }
}

impl CurrentState {
    /// The earliest time at which the state could become healthy. A sync window can delay this
    /// long after the first write.
    pub fn get_rollout_start(&self) -> Timestamp {
        self.completed_at.unwrap_or(self.since)
    }

    /// Whether the applications determine its health. A partial write is never healthy.
    pub fn is_fully_written(&self) -> bool {
        self.mechanisms_fingerprint.is_some() || self.is_sync_incomplete
    }

    pub fn find_part(&self, name: &PartName) -> Option<&DeployedPart> {
        self.parts.iter().find(|part| part.name == *name)
    }

    pub fn to_history_entry(&self) -> HistoryEntry {
        HistoryEntry {
            state: self.state.clone(),
            position: self.position,
            promoted_at: self.since,
            promotion: self.promotion.clone(),
            was_healthy: self.last_conclusive_health == Some(HealthStatus::Healthy),
        }
    }
}
