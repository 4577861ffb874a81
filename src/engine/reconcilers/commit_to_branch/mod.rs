//! `CommitToBranch`: a branch's only writer. Batches the promotions queued for the branch into as
//! few compare-and-set commits as their Connections allow.

mod batch;

use self::batch::{BatchProgress, CommitBatch};
use super::outcome::{ReconcileError, ReconcileResult, Requeue};
use crate::{
    domain::rate_limit,
    engine::{
        Engine,
        branch::BranchJob,
        client_factory::{ClientFactory, get_connection_id},
    },
    model::{BranchId, EnvironmentRecord, OperationError, RetryPolicy},
    store::{Lease, Stored, keys},
};

pub const MAX_BATCH_SIZE: usize = 100;

pub async fn run(engine: &Engine, lease: &Lease, branch: &BranchId) -> ReconcileResult {
    let queue_range = keys::branch_queue_range(branch);
    let mut cursor = None::<String>;
    let mut requeue = Requeue::Idle;
    let mut last_error = None;
    loop {
        let page = engine.store.query_page(&queue_range, cursor.as_deref(), MAX_BATCH_SIZE).await?;
        let can_delay = cursor.is_none()
            && page.next.is_none()
            && page.items.iter().all(|entry| !entry.rollback);
        let enqueue_times: Vec<_> = page.items.iter().map(|entry| entry.enqueued_at).collect();
        if let Some(until) =
            rate_limit::get_batch_deadline(&enqueue_times, engine.now()).filter(|_| can_delay)
        {
            return Ok(Requeue::At(until));
        }
        let names: Vec<_> = page.items.iter().map(|entry| entry.environment.clone()).collect();
        // Settings are read after the queue, so freezes and blocks are at least as fresh as it.
        let (records, clients) =
            tokio::try_join!(engine.load_environments(&names), engine.load_clients())?;
        let mut records: Vec<_> = records.into_iter().flatten().collect();
        records.retain(|record| {
            record.run.as_ref().is_some_and(|run| run.get_current_task() == lease.task)
        });

        let mut batches = group_into_batches(&clients, records).into_iter().peekable();
        while let Some(members) = batches.next() {
            match CommitBatch::new(engine, lease, &clients, branch).write(members).await {
                // Restart from the queue head, so that a new rollback joins the next commit.
                Ok(BatchProgress { committed: true, .. })
                    if batches.peek().is_some() || page.next.is_some() =>
                {
                    return Ok(Requeue::At(engine.now()));
                }
                Ok(progress) => requeue = requeue.min(progress.requeue),
                Err(ReconcileError::Conflict) => return Err(ReconcileError::Conflict),
                // One rate-limited Connection must not block the others.
                Err(ReconcileError::Operation(OperationError {
                    retry: RetryPolicy::After(delay),
                    ..
                })) => requeue = requeue.min(Requeue::At(engine.now() + delay)),
                Err(error) => last_error = Some(error),
            }
        }
        cursor = page.next;
        if cursor.is_none() {
            return last_error.map_or(Ok(requeue), Err);
        }
    }
}

/// In-place edits share a commit only if they share a Connection, so that no namespace writes with
/// another's credential. An update that replaces a tree gets its own batch.
fn group_into_batches(
    clients: &ClientFactory,
    records: Vec<Stored<EnvironmentRecord>>,
) -> Vec<Vec<Stored<EnvironmentRecord>>> {
    let mut batches: Vec<(Option<_>, Vec<_>)> = Vec::new();
    for record in records {
        let Some(job) = record.run.as_ref().map(BranchJob::from_run) else { continue };
        let connection =
            clients.find_git_connection(job.namespace, job.update.repo).map(get_connection_id);
        let batch_key = job.is_in_place().then_some(connection);
        match batches.iter_mut().find(|(key, _)| key.is_some() && *key == batch_key) {
            Some((_, members)) => members.push(record),
            None => batches.push((batch_key, vec![record])),
        }
    }
    batches.into_iter().map(|(_, members)| members).collect()
}
