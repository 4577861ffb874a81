//! `ReconcilePullRequest`: opens a pull request for a Git update, and polls it until it is merged
//! or closed.

mod client;
mod outcome;
mod proposal;

use jiff::{SignedDuration, Timestamp};
use tracing::info;

pub use self::client::PullRequestClient;
use self::{client::get_progress, proposal::OpenResult};
use super::{
    active_run::ActiveRun,
    outcome::{ReconcileError, ReconcileResult, Requeue},
};
use crate::{
    clients::git::{PullRequest, PullRequestState},
    domain::{
        pull_request::{OpenPullRequestAction, plan_open_pull_request},
        rate_limit::WriteCost,
    },
    engine::{
        Engine,
        branch::{BranchJob, build_branch_write},
        write_budget::RATE_LIMITED_MESSAGE,
    },
    model::{EnvName, OperationError, Outcome},
    store::Lease,
};

/// Polling is only a fallback for the merge webhook.
const MIN_POLL_INTERVAL: SignedDuration = SignedDuration::from_secs(30);

pub async fn run(engine: &Engine, lease: &Lease, name: &EnvName) -> ReconcileResult {
    let mut active_run = match ActiveRun::load(engine, lease, name).await? {
        Ok(active_run) => active_run,
        Err(requeue) => return Ok(requeue),
    };
    let mut error = match Box::pin(reconcile_pull_request(engine, &mut active_run)).await {
        Ok(requeue) => return Ok(requeue),
        Err(PullRequestError::Store(reconcile_error)) => return Err(reconcile_error),
        Err(PullRequestError::Remote(error)) => {
            error.with_context(BranchJob::from_run(active_run.run()).describe_branch())
        }
    };
    // Close the pull request: merged after its promotion failed, it would deploy with no record.
    let link = get_progress(active_run.run()).pull_request.clone();
    if let Some(link) = link.filter(|_| !error.is_transient()) {
        match Box::pin(close_after_failure(&mut active_run, link.number, &error)).await {
            Ok(PullRequestState::Merged(_)) => return Ok(Requeue::Idle),
            Ok(_) => {}
            Err(PullRequestError::Store(reconcile_error)) => return Err(reconcile_error),
            Err(PullRequestError::Remote(_)) => {
                error = error.with_context(format!("close {} manually", link.url));
            }
        }
    }
    active_run.handle_error(error).await
}

/// Closes pull request `number` and returns its state. If it was merged first, records the merge.
async fn close_after_failure(
    active_run: &mut ActiveRun<'_>,
    number: u64,
    error: &OperationError,
) -> Result<PullRequestState, PullRequestError> {
    let client = PullRequestClient::new(&active_run.clients, active_run.run()).await?;
    let reason = format!("the promotion failed: {error}");
    let pull_request = close_pull_request(&client, active_run, number, reason).await?;
    let mut update = active_run.begin_update();
    let is_merged = client.record_outcome(active_run.run(), &pull_request, &mut update).await?;
    client.clean_up_branch(active_run.run(), Some(&pull_request)).await?;
    if is_merged {
        active_run.save(update).await?;
    }
    Ok(pull_request.state)
}

/// Only `Remote` errors, from the Git host, are recorded on the promotion.
enum PullRequestError {
    Remote(OperationError),
    Store(ReconcileError),
}

impl From<OperationError> for PullRequestError {
    fn from(error: OperationError) -> Self {
        Self::Remote(error)
    }
}

impl From<ReconcileError> for PullRequestError {
    fn from(reconcile_error: ReconcileError) -> Self {
        Self::Store(reconcile_error)
    }
}

async fn reconcile_pull_request(
    engine: &Engine,
    active_run: &mut ActiveRun<'_>,
) -> Result<Requeue, PullRequestError> {
    let client = PullRequestClient::new(&active_run.clients, active_run.run()).await?;
    let existing = client.find_pull_request(active_run.run()).await?;
    client.start_step(active_run).await?;
    let termination = active_run.termination.clone();
    let mut pull_request = match (existing, &termination) {
        (Some(pull_request), _) => pull_request,
        (None, Some(outcome)) => {
            client.clean_up_branch(active_run.run(), None).await?;
            return Ok(active_run.end(outcome.clone()).await?);
        }
        (None, None)
            if let Some(retry_at) = reserve_pull_request_writes(engine, active_run).await? =>
        {
            return Ok(Requeue::At(retry_at));
        }
        (None, None) => match client.open_pull_request(engine, active_run).await? {
            OpenResult::Opened(pull_request) => pull_request,
            OpenResult::AlreadyApplied(commit) => {
                let mut update = active_run.begin_update();
                update.finish_branch_update(build_branch_write(active_run.run(), commit), false);
                return Ok(active_run.save(update).await.map(|()| Requeue::Idle)?);
            }
        },
    };
    record_opened_pull_request(active_run, &pull_request).await?;

    if pull_request.state == PullRequestState::Open {
        let close_reason = match &termination {
            Some(outcome) => describe_termination(active_run, outcome),
            None => match poll_open_pull_request(&client, active_run, &pull_request).await? {
                PollResult::Wait(requeue) => return Ok(requeue),
                PollResult::Close(reason) => reason,
            },
        };
        pull_request =
            close_pull_request(&client, active_run, pull_request.number, close_reason).await?;
    }

    let mut update = active_run.begin_update();
    let run = active_run.run();
    let mut requeue = Requeue::Idle;
    match (&pull_request.state, termination) {
        (PullRequestState::Closed, Some(outcome)) => update.end_active_promotion(outcome),
        _ if client.record_outcome(run, &pull_request, &mut update).await? => {}
        // towpath closed it, but the promotion continues.
        _ => {
            update.restart_pull_request(pull_request.number);
            requeue = Requeue::At(update.now);
        }
    }
    client.clean_up_branch(run, Some(&pull_request)).await?;
    Ok(active_run.save(update).await.map(|()| requeue)?)
}

enum PollResult {
    Wait(Requeue),
    /// The pull request must be closed, for this reason.
    Close(String),
}

/// Checks for a conflict, and stores what the promotion is waiting for.
async fn poll_open_pull_request(
    client: &PullRequestClient,
    active_run: &mut ActiveRun<'_>,
    pull_request: &PullRequest,
) -> Result<PollResult, PullRequestError> {
    let run = active_run.run();
    let conflict = client.find_conflict(run, pull_request).await?;
    let mut update = active_run.begin_update();
    let now = update.now;
    let conflict_since = conflict.as_ref().map(|_| get_progress(run).conflict_since.unwrap_or(now));
    let action = plan_open_pull_request(conflict, conflict_since, now);
    let result = match &action {
        OpenPullRequestAction::Rebuild(conflict) => {
            PollResult::Close(format!("it {conflict}, so the change is rebuilt on a new branch"))
        }
        OpenPullRequestAction::ConfirmConflict(at) => PollResult::Wait(Requeue::At(*at)),
        OpenPullRequestAction::AwaitMerge | OpenPullRequestAction::AwaitResolution(_) => {
            let created = run.promotion.status.times.created;
            PollResult::Wait(Requeue::with_backoff(created, now, MIN_POLL_INTERVAL))
        }
    };
    if let Some(progress) = update.get_review() {
        progress.conflict_since = conflict_since;
        progress.close_reason = None;
    }
    update.record_progress(Some(action.format_wait_reason(&pull_request.url)));
    active_run.save(update).await?;
    Ok(result)
}

/// Stores `reason` first, so that an interrupted run is not mistaken for a user's closure.
async fn close_pull_request(
    client: &PullRequestClient,
    active_run: &mut ActiveRun<'_>,
    number: u64,
    reason: String,
) -> Result<PullRequest, PullRequestError> {
    let mut update = active_run.begin_update();
    if let Some(progress) = update.get_review() {
        progress.close_reason = Some(reason);
    }
    active_run.save(update).await?;
    let pull_request = client.forge.close_pull_request(number).await?;
    if pull_request.state == PullRequestState::Open {
        let message = format!("{} is still open after a request to close it", pull_request.url);
        return Err(OperationError::transient(message).into());
    }
    Ok(pull_request)
}

/// Adds the successor's versions to `outcome`, as a reviewer may not know promotion names.
fn describe_termination(active_run: &ActiveRun<'_>, outcome: &Outcome) -> String {
    match active_run.record.queue.first().filter(|_| matches!(outcome, Outcome::Superseded { .. }))
    {
        Some(successor) => format!("{outcome} ({})", successor.state.format_summary()),
        None => outcome.to_string(),
    }
}

async fn record_opened_pull_request(
    active_run: &mut ActiveRun<'_>,
    pull_request: &PullRequest,
) -> Result<(), ReconcileError> {
    let run = active_run.run();
    if get_progress(run).pull_request.is_some() {
        return Ok(());
    }
    let environment = run.promotion.environment.to_string();
    let state = run.promotion.state.id.as_short();
    info!(environment, state, url = pull_request.url, "pull request opened");
    let mut update = active_run.begin_update();
    update.record_pull_request(pull_request.to_link());
    active_run.save(update).await
}

/// A pull request costs up to seven writes: three for its branch, and one each to open it, close
/// it, comment and delete the branch. Returns the retry time if the write budget is exhausted.
async fn reserve_pull_request_writes(
    engine: &Engine,
    active_run: &mut ActiveRun<'_>,
) -> Result<Option<Timestamp>, ReconcileError> {
    let write_cost =
        WriteCost { count: 7, is_rollback: active_run.run().promotion.status.rollback };
    let retry_at = engine
        .reserve_writes(&active_run.clients, &BranchJob::from_run(active_run.run()), write_cost)
        .await?;
    if retry_at.is_some() {
        let mut update = active_run.begin_update();
        update.record_progress(Some(RATE_LIMITED_MESSAGE.to_owned()));
        active_run.save(update).await?;
    }
    Ok(retry_at)
}
