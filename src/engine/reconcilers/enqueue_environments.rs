//! `EnqueueDownstream` and `EnqueueAllEnvironments`: enqueue the environments affected by a change
//! to a shared dependency.

use super::outcome::{ReconcileResult, Requeue};
use crate::{
    engine::Engine,
    model::{EnvName, Kind, Resource, Task},
    store::{Lease, Range, Record, keys, records::PageCursor},
};

const PAGE_SIZE: usize = 500;

pub async fn enqueue_downstream(
    engine: &Engine,
    lease: &Lease,
    upstream: &EnvName,
) -> ReconcileResult {
    enqueue_environments(engine, lease, keys::downstream_range(upstream), |edge| {
        Some(edge.environment)
    })
    .await
}

pub async fn enqueue_all(engine: &Engine, lease: &Lease) -> ReconcileResult {
    let get_name = |resource: Resource| Some(resource.as_environment()?.get_name());
    enqueue_environments(engine, lease, keys::resource_range(Kind::Environment, None), get_name)
        .await
}

async fn enqueue_environments<T: Record>(
    engine: &Engine,
    lease: &Lease,
    range: Range<T>,
    get_name: fn(T) -> Option<EnvName>,
) -> ReconcileResult {
    // An interrupted run resumes from its saved cursor, unless the task was enqueued again.
    let saved_cursor =
        engine.store.get(&keys::page_cursor_key(&lease.task)).await?.map(|stored| stored.value);
    let mut cursor = saved_cursor
        .filter(|saved| saved.generation == lease.generation())
        .map(|saved| saved.after);
    loop {
        let page = engine.store.query_page(&range, cursor.as_deref(), PAGE_SIZE).await?;
        let tasks: Vec<_> = page
            .items
            .into_iter()
            .filter_map(|item| get_name(item.value))
            .map(Task::ReconcileEnvironment)
            .collect();
        engine.enqueue_tasks(tasks).await?;
        let Some(next_cursor) = page.next else { return Ok(Requeue::Idle) };
        let task = lease.task.clone();
        let generation = lease.generation();
        engine
            .store
            .put(&PageCursor {
                task,
                generation,
                after: next_cursor.clone(),
                updated_at: engine.now(),
            })
            .await?;
        cursor = Some(next_cursor);
    }
}
