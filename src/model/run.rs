//! A running promotion and its current step.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    AppUpdate, Branch, BranchUpdate, BranchWrite, CommitId, Mechanisms, Part, Phase, Promotion,
    PullRequestLink, RepoPath, Rollout, Task, ValueFingerprints, WrittenBranch,
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PromotionRun {
    pub promotion: Promotion,
    /// Snapshot of the mechanisms at `generation`. Later edits do not affect a started promotion.
    /// In a rollout, this field and the next four refer to the current stage.
    pub mechanisms: Mechanisms,
    pub generation: u64,
    /// One per finished Git update, so the length is the index of the next update.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[serde(rename = "footprints")]
    pub branch_writes: Vec<BranchWrite>,
    pub step: Step,
    /// Whether an application was patched or synced in this stage.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_patched: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rendered: Vec<RenderedUpdate>,
    /// The retry time requested by a rate-limited service.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub not_before: Option<Timestamp>,
    /// The actor and reason of a cancellation requested after the promotion started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "cancelled")]
    pub cancel_reason: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rollout: Option<Rollout>,
}

/// The output of `Step::Prepare` for one Git update, stored for the step that writes it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RenderedUpdate {
    pub index: usize,
    pub blob: BlobRef,
    #[serde(rename = "folders")]
    pub directories: Vec<RepoPath>,
    /// Set if the Bookfile requires a pull request.
    pub pull_request_branch: Option<Branch>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Step {
    /// Renders and validates all Git updates before any is written.
    Prepare,
    Write {
        intent: Option<CommitIntent>,
    },
    #[serde(rename = "review")]
    PullRequest(PullRequestProgress),
    /// `synced_count` is the number of applications that are complete.
    Sync {
        #[serde(rename = "done")]
        synced_count: usize,
    },
    /// A stage is deployed and must become healthy before the next stage starts.
    #[serde(rename_all = "camelCase")]
    #[serde(rename = "await")]
    AwaitHealth {
        #[serde(rename = "unwellSince")]
        unhealthy_since: Option<Timestamp>,
        /// The start of the `bakeTime`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        healthy_since: Option<Timestamp>,
    },
}

/// Stored before a commit is sent, so that its outcome can be recovered if the response is lost.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CommitIntent {
    /// `None` if the commit creates the branch.
    pub base: Option<CommitId>,
    pub at: Timestamp,
    #[serde(rename = "values")]
    pub value_fingerprints: ValueFingerprints,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PullRequestProgress {
    pub head: Branch,
    /// Stored before any write: pull requests from `head` up to this number predate the promotion.
    pub opened_after: Option<u64>,
    /// The promotion's commit on `head`.
    #[serde(rename = "proposed")]
    pub head_commit: Option<CommitId>,
    pub pull_request: Option<PullRequestLink>,
    /// The first of the consecutive polls that observed a conflict with the base branch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub conflict_since: Option<Timestamp>,
    /// Stored before towpath closes the pull request, and posted as a comment afterwards.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub close_reason: Option<String>,
}

impl PullRequestProgress {
    pub fn new(head: Branch) -> Self {
        Self {
            head,
            opened_after: None,
            head_commit: None,
            pull_request: None,
            conflict_since: None,
            close_reason: None,
        }
    }
}

/// Reference to a value that is too large for one item and is stored in numbered parts.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct BlobRef {
    pub id: String,
    #[serde(rename = "parts")]
    pub part_count: usize,
}

/// Identifies a branch by canonical repository URL and branch name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BranchId {
    pub repo: String,
    pub branch: Branch,
}

impl BranchUpdate<'_> {
    pub fn to_branch_id(&self) -> BranchId {
        BranchId { repo: self.repo.canonical().to_owned(), branch: self.branch.clone() }
    }
}

impl PromotionRun {
    pub fn has_started(&self) -> bool {
        self.promotion.status.phase != Phase::Pending
    }

    /// The next Git update to write. `None` when all are complete.
    pub fn get_current_update(&self) -> Option<BranchUpdate<'_>> {
        self.mechanisms.group_updates_by_branch().into_iter().nth(self.branch_writes.len())
    }

    /// The output of `Step::Prepare` for the current Git update.
    pub fn get_rendered_update(&self) -> Option<&RenderedUpdate> {
        self.rendered.iter().find(|rendered| rendered.index == self.branch_writes.len())
    }

    /// The mechanisms of all stages.
    pub fn get_plan(&self) -> &Mechanisms {
        self.rollout.as_ref().map_or(&self.mechanisms, |rollout| &rollout.plan)
    }

    /// The parts of the current stage.
    pub fn get_current_parts(&self) -> Vec<Part<'_>> {
        match &self.rollout {
            Some(rollout) => {
                rollout.get_current_parts().iter().map(|name| rollout.plan.get_part(name)).collect()
            }
            None => self.mechanisms.get_parts(),
        }
    }

    /// The branches written for the part that contains `app`.
    pub fn get_written_branches(&self, app: &AppUpdate) -> Vec<WrittenBranch> {
        let app_parts = self
            .get_current_parts()
            .into_iter()
            .filter(|part| part.mechanisms.app_updates.contains(app));
        app_parts
            .flat_map(|part| part.filter_branch_writes(&self.branch_writes))
            .map(|branch_write| branch_write.written)
            .collect()
    }

    pub fn get_pull_request_progress(&self) -> Option<&PullRequestProgress> {
        match &self.step {
            Step::PullRequest(progress) => Some(progress),
            _ => None,
        }
    }

    /// When the current stage began to wait for Argo CD.
    pub fn get_wait_start(&self) -> Timestamp {
        let times = &self.promotion.status.times;
        let since = times.written.or(times.started).unwrap_or(times.created);
        self.rollout.as_ref().map_or(since, |rollout| since.max(rollout.stage_started_at))
    }

    /// The task that executes the current step.
    pub fn get_current_task(&self) -> Task {
        let environment = self.promotion.environment.clone();
        match (&self.step, self.get_current_update()) {
            (Step::Prepare, _) => Task::PreparePromotion(environment),
            (Step::PullRequest(_), _) => Task::ReconcilePullRequest(environment),
            (Step::AwaitHealth { .. }, _) => Task::ReconcileEnvironment(environment),
            (Step::Write { .. }, Some(update)) => Task::CommitToBranch(update.to_branch_id()),
            (Step::Write { .. } | Step::Sync { .. }, _) => Task::SyncApplications(environment),
        }
    }
}
