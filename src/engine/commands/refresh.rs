//! `refresh`: reads an environment's sources and health now.

use super::{context::CommandContext, error::CommandError};
use crate::{
    engine::environment_record::RecordChange,
    model::{EnvName, RefreshResponse, Task},
    store::{Tx, keys},
};

pub async fn run(
    context: &CommandContext<'_>,
    name: &EnvName,
    reset: bool,
) -> Result<RefreshResponse, CommandError> {
    let stored_record = context.load_record(name).await?;
    // Resetting the floor can downgrade a version, so it requires a promoter.
    if reset {
        context.require_promoter(&stored_record).await?;
    }
    let mut update = context.engine.begin_update(&stored_record);
    let mut tx = Tx::default();
    let watches: Vec<_> = stored_record
        .spec
        .get_repo_subscriptions()
        .iter()
        .map(|s| keys::watch_key(name, s))
        .collect();
    for stored_watch in context.engine.store.get_many(watches).await?.into_iter().flatten() {
        let mut watch = stored_watch.value.clone();
        watch.observation.refresh_requested = true;
        watch.observation.reset_requested |= reset;
        tx.enqueue_task(Task::DiscoverArtifacts(watch.subscription.get_source_id()));
        tx.replace(&stored_watch, watch);
    }
    stored_record.run.iter().for_each(|run| tx.enqueue_task(run.get_current_task()));
    tx.enqueue_task(Task::ReconcileEnvironment(name.clone()));
    // Strictly later than the last request, so that an old result never satisfies this one.
    let earliest = stored_record
        .discovery
        .refresh_requested_at
        .map(|at| at + jiff::SignedDuration::from_millis(1));
    let requested_at = earliest.map_or(update.now, |earliest| earliest.max(update.now));
    update.record.discovery.refresh_requested_at = Some(requested_at);
    context
        .commit_change(
            RecordChange::new(&stored_record, update, tx),
            RefreshResponse { requested_at },
        )
        .await
}
