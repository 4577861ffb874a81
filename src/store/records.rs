//! Auxiliary records: indexes, locks and bookkeeping.

use crate::model::EnvironmentRecord;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::model::{
    BranchId, EnvName, EnvironmentUid, HistoryEntry, Notification, ObservedApplication,
    QualifiedName, ResourceId, SourceId, State, Task,
};

#[derive(Debug, Serialize, Deserialize)]
pub struct Format {
    pub version: u32,
}

/// Serializes `apply` and `delete` commands.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ApplyLock {
    pub until: Timestamp,
}

/// Rewritten on every settings change, so that one small read validates the settings cache.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SettingsVersion(pub String);

/// A source that has subscribers. The poll lists these records.
#[derive(Debug, Serialize, Deserialize)]
pub struct Source(pub SourceId);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Downstream {
    pub upstream: EnvName,
    pub environment: EnvName,
}

/// An ordered set of one environment's states.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum StateIndex {
    /// The states derived from the environment's subscriptions.
    Derived(EnvironmentUid),
    /// The states verified in the environment, which are available downstream.
    Verified(EnvironmentUid),
}

/// An entry of a [`StateIndex`], keyed by `first_seen`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StateIndexEntry {
    #[serde(rename = "shelf")]
    pub index: StateIndex,
    pub state: State,
}

/// An entry of a [`StateIndex`], keyed by state ID.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StateIndexIdEntry {
    #[serde(rename = "shelf")]
    pub index: StateIndex,
    pub state: State,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct HistoryRecord {
    #[serde(rename = "incarnation")]
    pub environment_uid: EnvironmentUid,
    pub entry: HistoryEntry,
}

/// Enforces a unique promotion name per namespace and maps the name to the promotion's key.
#[derive(Debug, Serialize, Deserialize)]
pub struct PromotionName {
    pub name: QualifiedName,
    pub environment: EnvName,
    pub created: Timestamp,
}

/// A promotion that is queued for a branch's `CommitToBranch` task.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct BranchQueueEntry {
    pub branch: BranchId,
    pub environment: EnvName,
    pub rollback: bool,
    pub created: Timestamp,
    #[serde(rename = "joined")]
    pub enqueued_at: Timestamp,
}

/// Maps a pull request in a webhook to the environment that is waiting for it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AwaitedPullRequest {
    pub repo: String,
    pub number: u64,
    pub environment: EnvName,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct WatchedApplication {
    pub environment: EnvName,
    #[serde(rename = "seen")]
    pub observed: ObservedApplication,
}

/// The stored result of the first request with a given `requestId`.
#[derive(Debug, Serialize, Deserialize)]
pub struct IdempotencyRecord {
    /// Fingerprint of the caller and the request ID.
    pub id: String,
    /// Detects reuse of a request ID for a different command.
    #[serde(rename = "command")]
    pub command_fingerprint: String,
    #[serde(rename = "at")]
    pub created_at: Timestamp,
    pub result: StoredResult,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum StoredResult {
    Inline(Value),
    /// Used if the result, such as that of a large `apply`, is too large for one item.
    Blob(crate::model::BlobRef),
}

/// The write rate limiter state of a GitHub Connection.
#[derive(Debug, Serialize, Deserialize)]
pub struct WriteBudget {
    pub connection: ResourceId,
    pub full_at: Timestamp,
}

/// A task's pagination progress. It expires before the idle task item, whose `generation` restarts
/// when the item is recreated.
#[derive(Debug, Serialize, Deserialize)]
pub struct PageCursor {
    pub task: Task,
    #[serde(rename = "errand")]
    pub generation: i64,
    pub after: String,
    #[serde(rename = "at")]
    pub updated_at: Timestamp,
}

/// A notification and the Notifiers to which it has not been delivered yet.
#[derive(Debug, Serialize, Deserialize)]
pub struct OutboxEntry {
    #[serde(rename = "notice")]
    pub notification: Notification,
    #[serde(rename = "to")]
    pub pending_notifiers: Vec<ResourceId>,
}

/// The last record of a deleted environment, from which one with the same name continues.
#[derive(Debug, Serialize, Deserialize)]
pub struct DeletedEnvironment(pub EnvironmentRecord);
