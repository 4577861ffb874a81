//! Units of work. A task contains only a resource ID and reloads the resource on every run.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{BranchId, EnvName, EnvironmentUid, ResourceId, SourceId};

/// The JSON serialization is part of the task's key in the table.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Task {
    /// Reads a source for all its subscribers.
    #[serde(rename = "discover")]
    DiscoverArtifacts(SourceId),
    /// Derives a state, assesses health and starts the next promotion.
    #[serde(rename = "advance")]
    ReconcileEnvironment(EnvName),
    /// Enqueues the environments downstream of this one.
    #[serde(rename = "announce")]
    EnqueueDownstream(EnvName),
    /// Enqueues every environment after a Freeze or block changes.
    #[serde(rename = "reconsider")]
    EnqueueAllEnvironments,
    /// Delivers the notification with this ID.
    #[serde(rename = "notify")]
    SendNotification(String),
    /// Removes a deleted environment's items.
    #[serde(rename = "purge")]
    PurgeEnvironment(EnvironmentUid),
    /// Renders and validates the running promotion's Git updates before any is written.
    #[serde(rename = "prepare")]
    PreparePromotion(EnvName),
    /// Commits the promotions that are queued for a branch.
    #[serde(rename = "write")]
    CommitToBranch(BranchId),
    /// Opens and polls the running promotion's pull request.
    #[serde(rename = "review")]
    ReconcilePullRequest(EnvName),
    /// Patches and syncs the running promotion's Argo CD applications.
    #[serde(rename = "sync")]
    SyncApplications(EnvName),
}

/// Queue message that triggers a task or poll. Loss or redelivery affects only timing.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Message {
    Run(Task),
    PollSources(Vec<SourceId>),
    /// Contains the ID of the Argo CD Connection.
    PollApplications(ResourceId),
}

/// The two functions that consume messages. Only `Promote` writes to Git or Argo CD.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Worker {
    Reconcile,
    Promote,
}

impl Message {
    pub fn get_worker(&self) -> Worker {
        match self {
            Self::Run(
                Task::PreparePromotion(_)
                | Task::CommitToBranch(_)
                | Task::ReconcilePullRequest(_)
                | Task::SyncApplications(_),
            ) => Worker::Promote,
            _ => Worker::Reconcile,
        }
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DiscoverArtifacts(source) => write!(f, "DiscoverArtifacts({source})"),
            Self::ReconcileEnvironment(environment) => {
                write!(f, "ReconcileEnvironment({environment})")
            }
            Self::EnqueueDownstream(environment) => write!(f, "EnqueueDownstream({environment})"),
            Self::EnqueueAllEnvironments => f.write_str("EnqueueAllEnvironments"),
            Self::SendNotification(id) => write!(f, "SendNotification({id})"),
            Self::PurgeEnvironment(environment_uid) => {
                write!(f, "PurgeEnvironment({})", environment_uid.0)
            }
            Self::PreparePromotion(environment) => write!(f, "PreparePromotion({environment})"),
            Self::CommitToBranch(BranchId { repo, branch }) => {
                write!(f, "CommitToBranch({repo}, {branch})")
            }
            Self::ReconcilePullRequest(environment) => {
                write!(f, "ReconcilePullRequest({environment})")
            }
            Self::SyncApplications(environment) => write!(f, "SyncApplications({environment})"),
        }
    }
}
