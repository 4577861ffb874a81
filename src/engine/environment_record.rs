//! Persists an `EnvironmentUpdate`: the record, plus the items and tasks derived from its changes.

use tracing::{info, warn};

use super::{
    Engine,
    metrics::{Metric, emit_metric},
};
use crate::{
    domain::{environment_update::EnvironmentUpdate, events, preconditions::RecordEffect},
    model::{
        EnvName, EnvironmentRecord, Health, Kind, Notification, Notifier, ObservedApplication,
        Phase, Promotion, PromotionRun, ResourceId, State, StateEvent, Step, Task,
    },
    store::{
        Lease, Record, StoreError, Stored, Tx, keys,
        records::{
            AwaitedPullRequest, BranchQueueEntry, DeletedEnvironment, HistoryRecord, OutboxEntry,
            PromotionName, WatchedApplication,
        },
    },
};

/// Maximum number of application index entries changed in one transaction.
pub(super) const MAX_WATCH_CHANGES_PER_TX: usize = 40;

/// An `EnvironmentUpdate` and the transaction that persists it.
pub(super) struct RecordChange {
    pub tx: Tx,
    before: EnvironmentRecord,
    after: Stored<EnvironmentRecord>,
    created: Vec<Promotion>,
    ended: Vec<Promotion>,
    notifications: Vec<Notification>,
    state_events: Vec<(State, StateEvent)>,
    stalled: Option<Promotion>,
}

impl RecordChange {
    /// Adds `update` to `tx`, conditional on the record being unchanged since `stored` was read.
    pub fn new(stored: &Stored<EnvironmentRecord>, update: EnvironmentUpdate, mut tx: Tx) -> Self {
        let before = &stored.value;
        let after = &update.record;
        add_records(&mut tx, before, &update);
        let run_progress = |run: &PromotionRun| {
            (
                run.promotion.compute_id(),
                run.branch_writes.len(),
                run.get_current_task(),
                run.cancel_reason.is_some(),
            )
        };
        let gate_inputs = |record: &EnvironmentRecord| {
            (record.queue.len(), record.hold.is_some(), record.policy.clone(), record.deleting)
        };
        if let Some(run) = &after.run
            && (before.run.as_ref().map(run_progress) != Some(run_progress(run))
                || gate_inputs(before) != gate_inputs(after))
        {
            tx.enqueue_task(run.get_current_task());
        }
        if !update.created_promotions.is_empty() || !update.ended_promotions.is_empty() {
            tx.enqueue_task(Task::ReconcileEnvironment(after.name.clone()));
        }
        let notifications = events::build_notifications(before, &update);
        let EnvironmentUpdate {
            record,
            created_promotions: created,
            ended_promotions: ended,
            state_events,
            newly_stalled: stalled,
            ..
        } = update;
        // `==` compares canonical URLs, but a respelled URL in the spec increments the generation.
        let after = match record == *before
            && tx.is_empty()
            && created.is_empty()
            && state_events.is_empty()
        {
            true => stored.clone(),
            false => tx.replace(stored, record),
        };
        Self {
            tx,
            before: stored.value.clone(),
            after,
            created,
            ended,
            notifications,
            state_events,
            stalled,
        }
    }

    pub fn get_effect(&self) -> RecordEffect<'_> {
        let Self { before, after, created, ended, .. } = self;
        RecordEffect { before, after: &after.value, created, ended }
    }

    /// Returns the transaction, with an outbox entry for each notification that has subscribers.
    fn take_tx(&mut self, notifiers: &[Notifier]) -> Tx {
        let mut tx = std::mem::take(&mut self.tx);
        for notification in self.notifications.drain(..) {
            let is_subscribed = |Notifier { metadata, spec }: &&Notifier| {
                self.after.is_selected_by(metadata, spec.selector.as_ref())
                    && spec
                        .events
                        .as_ref()
                        .is_none_or(|events| events.contains(&notification.event))
            };
            let recipients: Vec<_> = notifiers
                .iter()
                .filter(is_subscribed)
                .map(|n| n.metadata.to_resource_id(Kind::Notifier))
                .collect();
            if !recipients.is_empty() {
                tx.enqueue_task(Task::SendNotification(notification.id.clone()));
                tx.put(&OutboxEntry { notification, pending_notifiers: recipients });
            }
        }
        tx
    }

    /// Logs the change after it is committed, and returns the new record.
    pub fn log_committed(self) -> Stored<EnvironmentRecord> {
        let environment = self.after.name.to_string();
        let before = &self.before;
        let after = &self.after.value;
        if let Some(newest) = after
            .discovery
            .latest
            .as_ref()
            .filter(|_| before.discovery.latest != after.discovery.latest)
        {
            info!(environment, state = newest.state.as_short(), "state derived");
        }
        for Promotion { metadata, state, status, .. } in &self.created {
            let promotion = metadata.name.as_str();
            let release = state.format_summary();
            let by = status.requested_by.as_deref().unwrap_or("policy");
            info!(
                environment,
                state = state.id.as_short(),
                promotion,
                release,
                by,
                "promotion created"
            );
        }
        for Promotion { metadata, state, status, .. } in &self.ended {
            let promotion = metadata.name.as_str();
            let phase = format!("{:?}", status.phase);
            let state = state.id.as_short();
            let error = status.error.as_deref();
            emit_metric(Metric::PromotionEnded(status.phase));
            match status.phase {
                Phase::Failed => {
                    warn!(environment, state, promotion, phase, error, "promotion ended")
                }
                _ => info!(environment, state, promotion, phase, error, "promotion ended"),
            }
        }
        // Logged as an error, which raises the errors alarm.
        if let Some(Promotion { metadata, status, .. }) = &self.stalled {
            let promotion = metadata.name.as_str();
            tracing::error!(environment, promotion, error = status.error, "promotion stalled");
        }
        if let Some(hold) = after.hold.as_ref().filter(|_| before.hold != after.hold) {
            info!(environment, reason = hold.reason, "hold set");
        }
        let get_health = |record: &EnvironmentRecord| {
            let state = record.get_current_state()?;
            state.health.as_ref().map(|Health { status, .. }| (state.id.clone(), *status))
        };
        if let Some((state, status)) =
            get_health(after).filter(|_| get_health(before) != get_health(after))
        {
            info!(environment, state = state.as_short(), health = ?status, "health changed");
        }
        self.after
    }
}

/// Adds the items that are stored outside the environment record to `tx`.
pub(super) fn add_records(tx: &mut Tx, before: &EnvironmentRecord, update: &EnvironmentUpdate) {
    let after = &update.record;
    for promotion in &update.created_promotions {
        tx.create(PromotionName::from_promotion(promotion));
    }
    for promotion in update.created_promotions.iter().chain(&update.ended_promotions) {
        tx.put(promotion);
    }
    events::build_audit_entries(before, update).iter().for_each(|entry| tx.put(entry));
    if let Some(entry) = update.retired_entry.clone() {
        let environment_uid = after.get_history_uid().clone();
        tx.put(&HistoryRecord { environment_uid, entry });
    }
    replace_index(tx, build_queue_entry(before), build_queue_entry(after));
    replace_index(tx, build_awaited_pull_request(before), build_awaited_pull_request(after));
    replace_index(tx, list_watched_applications(before), list_watched_applications(after));
}

/// Replaces the `before` items with the `after` items, writing only the difference.
pub(super) fn replace_index<T: Record + PartialEq>(
    tx: &mut Tx,
    before: impl IntoIterator<Item = T>,
    after: impl IntoIterator<Item = T>,
) {
    let before: Vec<T> = before.into_iter().collect();
    let after: Vec<T> = after.into_iter().collect();
    before.iter().filter(|old| !after.contains(old)).for_each(|old| tx.delete(old.get_key()));
    after.iter().filter(|new| !before.contains(new)).for_each(|new| tx.put(new));
}

fn build_queue_entry(record: &EnvironmentRecord) -> Option<BranchQueueEntry> {
    let run = record.run.as_ref()?;
    let Task::CommitToBranch(branch) = run.get_current_task() else { return None };
    let status = &run.promotion.status;
    let rollback = status.rollback;
    let created = status.times.created;
    let enqueued_at = status.times.written.or(status.times.checked).unwrap_or(created);
    Some(BranchQueueEntry {
        branch,
        environment: record.name.clone(),
        rollback,
        created,
        enqueued_at,
    })
}

fn build_awaited_pull_request(record: &EnvironmentRecord) -> Option<AwaitedPullRequest> {
    let run = record.run.as_ref()?;
    let Step::PullRequest(review) = &run.step else { return None };
    Some(AwaitedPullRequest {
        repo: run.get_current_update()?.repo.canonical().to_owned(),
        number: review.pull_request.as_ref()?.number,
        environment: record.name.clone(),
    })
}

/// Updates `record.applications` toward `observed`, with at most [`MAX_WATCH_CHANGES_PER_TX`]
/// changes. Returns whether all changes were applied.
pub(super) fn update_watched_applications(
    record: &mut EnvironmentRecord,
    observed: Vec<ObservedApplication>,
) -> bool {
    let is_same = |a: &ObservedApplication, b: &ObservedApplication| {
        a.app == b.app && a.connection == b.connection
    };
    let watched = &mut record.applications;
    let mut change_count = 0;
    let mut reserve_change = || {
        change_count += 1;
        change_count <= MAX_WATCH_CHANGES_PER_TX
    };
    watched.retain(|old| observed.iter().any(|new| is_same(old, new)) || !reserve_change());
    for new in observed {
        if !watched.contains(&new) && reserve_change() {
            watched.retain(|old| !is_same(old, &new));
            watched.push(new);
        }
    }
    change_count <= MAX_WATCH_CHANGES_PER_TX
}

fn list_watched_applications(
    record: &EnvironmentRecord,
) -> impl Iterator<Item = WatchedApplication> + '_ {
    let observed = record.applications.iter().cloned();
    observed.map(|observed| WatchedApplication { environment: record.name.clone(), observed })
}

impl Engine {
    pub(super) fn begin_update(&self, record: &EnvironmentRecord) -> EnvironmentUpdate {
        EnvironmentUpdate::new(record, self.now())
    }

    pub(super) async fn build_transaction(
        &self,
        change: &mut RecordChange,
    ) -> Result<Tx, StoreError> {
        Ok(self.build_transactions(std::slice::from_mut(change)).await?.remove(0))
    }

    /// Completes each change's transaction with its notifications and state records.
    async fn build_transactions(
        &self,
        changes: &mut [RecordChange],
    ) -> Result<Vec<Tx>, StoreError> {
        let mut requests = Vec::new();
        for RecordChange { after, state_events, .. } in changes.iter() {
            requests.extend(state_events.iter().map(|(state, _)| (&after.value, &state.id)));
        }
        let mut state_records = self.load_state_records(&requests).await?.into_iter();
        let settings = self.get_cached_settings();
        let mut transactions = Vec::new();
        for change in changes {
            let mut tx = change.take_tx(&settings.notifiers);
            let own_records = state_records.by_ref().take(change.state_events.len()).collect();
            self.apply_state_events(&mut tx, &change.after, &change.state_events, own_records)
                .await?;
            transactions.push(tx);
        }
        Ok(transactions)
    }

    pub(super) async fn save_change(
        &self,
        lease: &Lease,
        mut change: RecordChange,
    ) -> Result<Stored<EnvironmentRecord>, StoreError> {
        let tx = self.build_transaction(&mut change).await?;
        self.commit(Some(lease), tx).await?;
        Ok(change.log_committed())
    }

    /// Persists changes to multiple environments. The result is `None` for each that conflicted.
    pub(super) async fn save_changes(
        &self,
        lease: Option<&Lease>,
        mut changes: Vec<RecordChange>,
    ) -> Result<Vec<Option<Stored<EnvironmentRecord>>>, StoreError> {
        let transactions = self.build_transactions(&mut changes).await?;
        let committed = self.commit_each(lease, &transactions).await?;
        Ok(changes
            .into_iter()
            .zip(committed)
            .map(|(change, committed)| committed.then(|| change.log_committed()))
            .collect())
    }
}

/// Builds the transaction that deletes an environment with no running promotion. Its history and
/// state records remain for a later environment with the same name.
pub fn build_removal_tx(stored: &Stored<EnvironmentRecord>, mut update: EnvironmentUpdate) -> Tx {
    let mut tx = Tx::default();
    update.record.applications.clear();
    add_records(&mut tx, stored, &update);
    if update.record.current.is_some() {
        tx.put(&DeletedEnvironment(update.record));
    }
    let EnvName { namespace, name } = stored.name.clone();
    tx.delete(keys::resource_key(&ResourceId {
        kind: Kind::Environment,
        namespace: Some(namespace),
        name,
    }));
    tx.delete_unchanged(stored);
    tx.enqueue_task(Task::PurgeEnvironment(stored.environment_uid.clone()));
    tx
}
