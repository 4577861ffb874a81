//! Decides the next Argo CD call for deploying a promotion.
//!
//! Argo CD has no idempotency key, so the only state between attempts is in the application itself:
//! its sources, and the promotion ID in its latest operation.

#[cfg(test)]
mod tests;

use serde_json::{Value, json};

use super::{
    sources,
    sources::{DeployTarget, SourceChange},
};
use crate::model::{Application, Operation, OperationError, OperationPhase};

#[derive(Debug, Clone, Copy)]
pub struct SyncInput<'a> {
    pub target: DeployTarget<'a>,
    /// Unique to the promotion. It labels the sync operation, so that a retry detects it.
    pub promotion: &'a str,
    pub is_rollback: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum DeployOutcome {
    /// A sync of this release is queued, running or finished.
    Requested,
    /// Another operation or writer conflicts; retry in a few seconds.
    Busy(String),
    WindowClosed(String),
}

/// The steps that this attempt had completed when it read the application.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SyncProgress {
    Initial,
    Refreshed,
    PatchedAndRefreshed,
}

#[derive(Debug, Clone, PartialEq)]
pub enum SyncStep {
    /// Send this JSON patch, then refresh and decide again.
    Patch {
        operations: Value,
        warning: Option<String>,
    },
    /// Refresh and decide again.
    Refresh,
    Sync {
        prune: bool,
    },
    /// Stop the running operation. The attempt ends as busy, for this reason.
    Terminate(String),
    Finish(DeployOutcome),
}

/// `Patch` and `Refresh` occur only at `SyncProgress::Initial`, so an attempt makes at most two
/// decisions.
///
/// Fails if the application does not authorize the environment, the updates do not match its
/// sources, or its manager reverted them.
pub fn decide_next_step(
    app: &Application,
    input: &SyncInput,
    progress: SyncProgress,
) -> Result<SyncStep, OperationError> {
    app.check_authorization(input.target.environment)?;
    let operation = app.get_operation();
    if operation.as_ref().is_some_and(|operation| operation.promotion == Some(input.promotion)) {
        return Ok(SyncStep::Finish(DeployOutcome::Requested));
    }
    let desired = sources::rewrite_sources(app, app.get_sources(), &input.target)?;
    match (progress, desired.changes.first()) {
        (SyncProgress::Initial, None) => Ok(SyncStep::Refresh),
        (SyncProgress::Initial, Some(_)) => Ok(SyncStep::Patch {
            operations: build_patch(app, desired.sources),
            warning: sources::format_revert_warning(app),
        }),
        (_, Some(reverted_change)) => handle_reverted_change(app, reverted_change, progress),
        (_, None) => Ok(decide_sync(app, operation, input)),
    }
}

/// The `test` operation is not a compare-and-set, as Argo CD applies it before it validates and
/// writes. It does preserve edits made since `app` was read, and stops a delayed patch from
/// reverting a later promotion.
fn build_patch(app: &Application, sources: Vec<Value>) -> Value {
    let (path, value) = match app.has_source_list() {
        true => ("/spec/sources", Value::Array(sources)),
        false => ("/spec/source", sources.into_iter().next().unwrap_or_default()),
    };
    json!([
        { "op": "test", "path": "/metadata/resourceVersion", "value": app.resource_version() },
        { "op": "replace", "path": path, "value": value },
    ])
}

fn handle_reverted_change(
    app: &Application,
    reverted_change: &SourceChange,
    progress: SyncProgress,
) -> Result<SyncStep, OperationError> {
    let name = app.get_name();
    let field = &reverted_change.field;
    match app.find_manager().filter(|_| progress == SyncProgress::PatchedAndRefreshed) {
        Some(manager) => Err(OperationError::terminal(format!(
            "{manager} reverted {field} of Argo CD application {name}; {}",
            sources::get_revert_remedy(manager)
        ))),
        None => Ok(SyncStep::Finish(DeployOutcome::Busy(format!(
            "another writer overwrote {field} of Argo CD application {name}"
        )))),
    }
}

fn decide_sync(app: &Application, operation: Option<Operation>, input: &SyncInput) -> SyncStep {
    let prune = input.target.update.prune.unwrap_or(app.prunes_automatically());
    let Some(operation) = operation else {
        return SyncStep::Sync { prune };
    };
    let is_same_release = deploys_release(&operation, app, &input.target);
    let is_equivalent_sync =
        is_same_release && operation.is_automated && (operation.prunes || !prune);
    let name = app.get_name();
    match operation.phase {
        OperationPhase::Queued | OperationPhase::Running if is_equivalent_sync => {
            SyncStep::Finish(DeployOutcome::Requested)
        }
        OperationPhase::Succeeded if is_equivalent_sync && app.is_synced() => {
            SyncStep::Finish(DeployOutcome::Requested)
        }
        // Auto-sync never retries a failed revision, so a repeated promotion must sync it.
        OperationPhase::Succeeded | OperationPhase::Failed => SyncStep::Sync { prune },
        // It may wait indefinitely for the faulty release to become healthy.
        OperationPhase::Running if input.is_rollback && !is_same_release => SyncStep::Terminate(
            format!("stopping the sync of another release on Argo CD application {name}"),
        ),
        _ => SyncStep::Finish(DeployOutcome::Busy(format_busy_message(app))),
    }
}

pub fn format_busy_message(app: &Application) -> String {
    format!("another operation is in progress on Argo CD application {}", app.get_name())
}

/// Whether `operation` deploys the release of `target`. `app` was refreshed after the commits were
/// written, so its compared revisions contain them.
fn deploys_release(operation: &Operation, app: &Application, target: &DeployTarget) -> bool {
    let compared_revisions = app.get_compared_revisions();
    let is_written = |revision: &str| target.written.iter().any(|w| w.commit.as_str() == revision);
    !operation.is_dry_run
        && operation.sources == app.get_sources()
        && operation.revisions.len() == app.get_sources().len()
        && (operation.revisions.iter().enumerate()).all(|(index, revision)| {
            compared_revisions.get(index) == Some(revision) || is_written(revision)
        })
}
