//! `DiscoverArtifacts` and the source poll. Each reads a source once per Connection for all of its
//! subscribers.

use std::{collections::BTreeMap, time::Duration};

use futures::{FutureExt, StreamExt, future::join_all, stream};
use jiff::{SignedDuration, Timestamp};
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};

use super::outcome::{ReconcileError, ReconcileResult, Requeue};
use crate::{
    domain::selection::{DiscoveryContext, DiscoveryResult, update_observation},
    engine::{
        Engine,
        client_factory::ClientFactory,
        discovery::{ReadPurpose, SourceReader},
    },
    model::{
        Connection, DiscoveryFailure, Observation, OperationError, RetryPolicy, SourceId,
        Subscription, Task, Watch, compute_fingerprint,
    },
    store::{Lease, Range, StoreError, Stored, Tx, keys},
};

const MAX_CONCURRENT_CONNECTIONS: usize = 16;
const WATCHES_PER_PAGE: usize = 1000;
/// Environments are enqueued after each batch, so early batches do not wait for later ones.
const WATCHES_PER_WRITE: usize = 196;
const POLL_PERMIT_TIMEOUT: Duration = Duration::from_secs(10);

/// The watches that access a source through the same Connection.
struct WatchGroup<'a> {
    connection: Option<&'a Connection>,
    fingerprint: String,
    watches: Vec<Stored<Watch>>,
}

/// The work that remains after a run.
#[derive(Default)]
struct PendingWork {
    /// When to resume an incomplete scan or confirm a pending rewind.
    resume_at: Option<Timestamp>,
    rate_limited_until: Option<Timestamp>,
    error: Option<OperationError>,
    has_conflict: bool,
}

/// An interrupted run has stored some watches, which the next run skips as unchanged.
pub(super) async fn run(
    engine: &Engine,
    lease: &Lease,
    source: &SourceId,
    deadline: Timestamp,
) -> ReconcileResult {
    // Reserve time to record a timeout if the source hangs.
    let time_left = engine.now().duration_until(deadline).max(SignedDuration::ZERO).unsigned_abs();
    let read_deadline = Instant::now() + time_left * 2 / 3;
    let purpose = ReadPurpose::Discover { lease, scan_deadline: Instant::now() + time_left / 3 };

    let (clients, watches) =
        tokio::try_join!(engine.load_clients(), load_watches(engine, keys::watch_range(source)))?;
    let groups = group_by_connection(&clients, watches);
    let updates: Vec<_> = (groups.iter())
        .map(|group| {
            let watches = group.watches.iter().map(|watch| &watch.value);
            let reader = SourceReader::new(engine, &clients, group.connection, purpose, watches);
            update_watches(engine, lease, group, reader.with_deadline(read_deadline))
        })
        .collect();
    let results: Vec<_> =
        stream::iter(updates).buffer_unordered(MAX_CONCURRENT_CONNECTIONS).collect().await;
    let pending = results.into_iter().collect::<Result<Vec<PendingWork>, _>>()?;

    if pending.iter().any(|pending| pending.has_conflict) {
        return Err(ReconcileError::Conflict);
    }
    let resume_at = pending.iter().filter_map(|pending| pending.resume_at).min();
    // Handle rate limits here: the runner's backoff would also delay the other Connections.
    let requeue_at =
        pending.iter().filter_map(|pending| pending.rate_limited_until).chain(resume_at).min();
    match pending.into_iter().find_map(|pending| pending.error) {
        Some(error) if resume_at.is_none() => Err(error.into()),
        _ => Ok(requeue_at.map_or(Requeue::Idle, Requeue::At)),
    }
}

async fn update_watches(
    engine: &Engine,
    lease: &Lease,
    group: &WatchGroup<'_>,
    mut reader: SourceReader<'_>,
) -> Result<PendingWork, StoreError> {
    // All watches share one timestamp, so one later run handles every rewind and rate limit.
    let mut results = Vec::new();
    for watch in &group.watches {
        let is_rate_limited = group.is_rate_limited(watch, engine.now());
        results.push(if is_rate_limited { None } else { Some(reader.get_result(watch).await) });
    }
    let now = engine.now();
    let connection = &group.fingerprint;
    let context = DiscoveryContext { now, requested_at: lease.due_since, connection };

    let mut pending = PendingWork::default();
    let mut changes = Vec::new();
    for (watch, result) in group.watches.iter().zip(&results) {
        let previous = &watch.observation;
        let observation = match result {
            Some(result) => update_observation(previous, result, &context),
            None => Observation { refresh_requested: false, ..previous.clone() },
        };
        pending.record_observation(&observation, result.as_ref(), now);
        if observation != *previous {
            changes.push(build_watch_tx(watch, observation));
        }
    }
    for batch in changes.chunks(WATCHES_PER_WRITE) {
        pending.has_conflict |= engine.commit_each(Some(lease), batch).await?.contains(&false);
    }
    tracing::info!(watches = group.watches.len(), changed = changes.len(), "source read completed");
    Ok(pending)
}

/// Updates the watch and enqueues the task atomically, so a selected artifact is never lost.
fn build_watch_tx(watch: &Stored<Watch>, observation: Observation) -> Tx {
    let mut tx = Tx::default();
    if !observation.has_same_result(&watch.observation) {
        tx.enqueue_task(Task::ReconcileEnvironment(watch.environment.clone()));
    }
    tx.replace(watch, Watch { observation, ..watch.value.clone() });
    tx
}

impl PendingWork {
    fn record_observation(
        &mut self,
        observation: &Observation,
        result: Option<&Result<DiscoveryResult, OperationError>>,
        now: Timestamp,
    ) {
        let set_earliest = |time: &mut Option<Timestamp>, at: Timestamp| {
            *time = Some(time.map_or(at, |time| time.min(at)));
        };
        match (result, &observation.failure, &observation.pending_rewind) {
            (_, Some(DiscoveryFailure::RateLimited { until, .. }), _) => {
                set_earliest(&mut self.rate_limited_until, *until);
            }
            (Some(Err(error)), ..) if error.retry == RetryPolicy::WithBackoff => {
                self.error = Some(error.clone());
            }
            (Some(Ok(DiscoveryResult::Incomplete(_))), ..) => {
                set_earliest(&mut self.resume_at, now)
            }
            (Some(Ok(_)), _, Some(pending_rewind)) => {
                set_earliest(&mut self.resume_at, pending_rewind.confirm_at)
            }
            _ => {}
        }
    }
}

/// Polls `sources` sequentially, because a listing can be large. If one hangs, the others proceed
/// after [`POLL_PERMIT_TIMEOUT`].
pub(super) async fn poll_sources(
    engine: &Engine,
    sources: &[SourceId],
) -> Result<(), OperationError> {
    let semaphore = &Semaphore::new(1);
    let clients = &engine.load_clients().await?;
    let polls = sources.iter().map(|source| async move {
        let _permit = timeout(POLL_PERMIT_TIMEOUT, semaphore.acquire()).await;
        poll_source(engine, clients, source).boxed().await
    });
    join_all(polls.collect::<Vec<_>>()).await.into_iter().collect()
}

/// Enqueues `DiscoverArtifacts` if it would change a watch. Takes no lease, writes nothing else.
async fn poll_source(
    engine: &Engine,
    clients: &ClientFactory<'_>,
    source: &SourceId,
) -> Result<(), OperationError> {
    let watches =
        load_watches(engine, keys::watch_range(source).with_eventual_consistency()).await?;
    let groups = group_by_connection(clients, watches);
    let checks: Vec<_> = groups.iter().map(|group| has_changes(engine, clients, group)).collect();
    let results = stream::iter(checks).buffer_unordered(MAX_CONCURRENT_CONNECTIONS);
    if results.any(std::future::ready).await {
        engine.enqueue_tasks([Task::DiscoverArtifacts(source.clone())]).await?;
    }
    Ok(())
}

async fn has_changes(engine: &Engine, clients: &ClientFactory<'_>, group: &WatchGroup<'_>) -> bool {
    let watches = group.watches.iter().map(|watch| &watch.value);
    let mut reader =
        SourceReader::new(engine, clients, group.connection, ReadPurpose::Poll, watches);
    let now = engine.now();
    let context = DiscoveryContext { now, requested_at: now, connection: &group.fingerprint };
    for watch in &group.watches {
        let previous = &watch.observation;
        if previous.failure == Some(DiscoveryFailure::Retrying) || group.is_rate_limited(watch, now)
        {
            continue;
        }
        let result = reader.get_result(watch).await;
        // The message of a terminal error may vary between requests, so it is not compared.
        let is_still_failing =
            result.is_err() && previous.failure == Some(DiscoveryFailure::Terminal);
        if !is_still_failing && update_observation(previous, &result, &context) != *previous {
            return true;
        }
    }
    false
}

impl WatchGroup<'_> {
    fn is_rate_limited(&self, watch: &Watch, now: Timestamp) -> bool {
        matches!(
            &watch.observation.failure,
            Some(DiscoveryFailure::RateLimited { until, connection }) if now < *until && *connection == self.fingerprint
        )
    }
}

async fn load_watches(
    engine: &Engine,
    range: Range<Watch>,
) -> Result<Vec<Stored<Watch>>, StoreError> {
    let mut watches = Vec::new();
    let mut cursor = None;
    loop {
        let page = engine.store.query_page(&range, cursor.as_deref(), WATCHES_PER_PAGE).await?;
        watches.extend(page.items);
        cursor = page.next;
        if cursor.is_none() {
            return Ok(watches);
        }
    }
}

fn group_by_connection<'a>(
    clients: &'a ClientFactory,
    watches: Vec<Stored<Watch>>,
) -> Vec<WatchGroup<'a>> {
    let mut groups = BTreeMap::new();
    for watch in watches {
        let connection =
            clients.find_subscription_connection(&watch.environment.namespace, &watch.subscription);
        let id = connection.map(|c| (&c.metadata.namespace, &c.metadata.name));
        let new_group = || WatchGroup {
            connection,
            fingerprint: compute_fingerprint(&connection),
            watches: vec![],
        };
        // URLs of one source can differ in scheme or case, and each is requested as written.
        let address = match &watch.subscription {
            Subscription::Git(git) => Some(git.repo_url.http_url().as_str()),
            Subscription::Chart(chart) => {
                chart.registry_url.get_index_base_url().map(|url| url.as_str())
            }
            Subscription::Image(_) => None,
        };
        let address =
            address.map(|url| url.trim_end_matches('/').trim_end_matches(".git").to_owned());
        groups.entry((id, address)).or_insert_with(new_group).watches.push(watch);
    }
    groups.into_values().collect()
}
