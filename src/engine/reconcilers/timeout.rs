//! Records a task timeout on the promotions that depend on the task, so that users see the error
//! and a long stall raises an alert.

use super::outcome::ReconcileResult;
use crate::{
    engine::{Engine, environment_record::RecordChange},
    model::{OperationError, Task},
    store::{Lease, Tx, keys},
};

pub async fn record_timeout(engine: &Engine, lease: &Lease) -> ReconcileResult {
    let task = &lease.task;
    let error = OperationError::transient(format!("{task} timed out"));
    let environments = match task {
        Task::ReconcileEnvironment(name)
        | Task::PreparePromotion(name)
        | Task::ReconcilePullRequest(name)
        | Task::SyncApplications(name) => {
            vec![name.clone()]
        }
        Task::CommitToBranch(branch) => {
            let queue = engine
                .store
                .query_first(
                    &keys::branch_queue_range(branch),
                    super::commit_to_branch::MAX_BATCH_SIZE,
                )
                .await?;
            queue.into_iter().map(|entry| entry.environment).collect()
        }
        _ => Vec::new(),
    };
    let mut changes = Vec::new();
    for stored in engine.load_environments(&environments).await?.into_iter().flatten() {
        let mut update = engine.begin_update(&stored);
        match &stored.run {
            Some(run) if run.get_current_task() != *task => {}
            None if !matches!(task, Task::ReconcileEnvironment(_)) => {}
            _ => update.record_error(&error),
        }
        changes.push(RecordChange::new(&stored, update, Tx::default()));
    }
    engine.save_changes(Some(lease), changes).await?;
    Err(error.into())
}
