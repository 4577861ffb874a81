//! The task runner: claims a task, runs its reconciler, and stores its next due time.

mod active_run;
mod commit_recovery;
mod commit_to_branch;
pub mod deploy_application;
mod discover_artifacts;
mod enqueue_environments;
mod outcome;
mod poll_applications;
mod prepare_promotion;
mod reconcile_environment;
mod reconcile_pull_request;
mod send_notification;
mod sync_applications;
mod timeout;

use futures::future::BoxFuture;
use jiff::{SignedDuration, Timestamp};
use tracing::{Instrument, info_span, warn};

use self::outcome::{ReconcileError, ReconcileResult, Requeue};
pub(super) use self::reconcile_pull_request::PullRequestClient;
use super::{Engine, deadline::run_with_timeout};
use crate::{
    clients::queue::MAX_DELAY,
    model::{EnvironmentUid, Message, OperationError, RetryPolicy, Task},
    store::{Lease, StoreError, TaskCompletion},
};

/// A lease expires this long after its invocation, so a timed-out worker cannot still be writing.
const LEASE_MARGIN: SignedDuration = SignedDuration::from_secs(5);

const MAX_BACKOFF: SignedDuration = SignedDuration::from_mins(2);
/// Number of consecutive write conflicts that are retried without backoff.
const IMMEDIATE_RETRIES: u32 = 5;

impl Engine {
    /// Handles one message within `time_left`. An error means that the outcome was not stored and
    /// that the message must be redelivered.
    pub async fn handle_message(
        &self,
        message: &Message,
        time_left: SignedDuration,
    ) -> Result<(), OperationError> {
        match message {
            Message::Run(task) => {
                Ok(self.run_task(task, time_left).instrument(info_span!("task", %task)).await?)
            }
            // A poll timeout is ignored: the next scheduled poll repeats the work.
            Message::PollSources(sources) => run_with_timeout(
                time_left,
                Box::pin(discover_artifacts::poll_sources(self, sources)),
            )
            .await
            .unwrap_or(Ok(())),
            Message::PollApplications(server) => {
                run_with_timeout(time_left, poll_applications::poll_server(self, server))
                    .await
                    .unwrap_or(Ok(()))
            }
        }
    }

    async fn run_task(&self, task: &Task, time_left: SignedDuration) -> Result<(), StoreError> {
        let started = std::time::Instant::now();
        let now = self.now();
        let Some(lease) = self.store.claim_task(task, now, now + time_left + LEASE_MARGIN).await?
        else {
            return Ok(());
        };
        let remaining = time_left - SignedDuration::try_from(started.elapsed()).unwrap_or_default();
        let result =
            match run_with_timeout(remaining, self.dispatch_task(&lease, now + time_left)).await {
                Some(result) => result,
                None => Box::pin(timeout::record_timeout(self, &lease)).await,
            };
        let completion = to_completion(result, lease.failure_count, self.now());
        if let Some(due) = self.store.finish_task(lease, completion, self.now()).await? {
            let delay = self.now().duration_until(due).max(SignedDuration::ZERO);
            self.send_task_messages((delay <= MAX_DELAY).then(|| task.clone()), delay).await;
        }
        Ok(())
    }

    fn dispatch_task<'a>(
        &'a self,
        lease: &'a Lease,
        deadline: Timestamp,
    ) -> BoxFuture<'a, ReconcileResult> {
        match &lease.task {
            Task::DiscoverArtifacts(source) => {
                Box::pin(discover_artifacts::run(self, lease, source, deadline))
            }
            Task::ReconcileEnvironment(environment) => {
                Box::pin(reconcile_environment::run(self, lease, environment))
            }
            Task::EnqueueDownstream(environment) => {
                Box::pin(enqueue_environments::enqueue_downstream(self, lease, environment))
            }
            Task::EnqueueAllEnvironments => {
                Box::pin(enqueue_environments::enqueue_all(self, lease))
            }
            Task::SendNotification(id) => Box::pin(send_notification::run(self, lease, id)),
            Task::PurgeEnvironment(environment_uid) => {
                Box::pin(self.purge_environment(lease, environment_uid))
            }
            Task::PreparePromotion(environment) => {
                Box::pin(prepare_promotion::run(self, lease, environment))
            }
            Task::CommitToBranch(branch) => Box::pin(commit_to_branch::run(self, lease, branch)),
            Task::ReconcilePullRequest(environment) => {
                Box::pin(reconcile_pull_request::run(self, lease, environment))
            }
            Task::SyncApplications(environment) => {
                Box::pin(sync_applications::run(self, lease, environment))
            }
        }
    }

    async fn purge_environment(
        &self,
        lease: &Lease,
        environment_uid: &EnvironmentUid,
    ) -> ReconcileResult {
        loop {
            let tx = self.store.build_purge_transaction(environment_uid).await?;
            if tx.is_empty() {
                return Ok(Requeue::Idle);
            }
            self.commit(Some(lease), tx).await?;
        }
    }
}

fn to_completion(result: ReconcileResult, failure_count: u32, now: Timestamp) -> TaskCompletion {
    let backoff = |failure_count: u32| {
        let delay = SignedDuration::from_secs(2 << failure_count.min(8)).min(MAX_BACKOFF);
        TaskCompletion::RetryAt(now + delay.mul_f64(0.5 + fastrand::f64() / 2.0))
    };
    match result {
        Ok(Requeue::Idle) => TaskCompletion::Idle,
        Ok(Requeue::At(at)) => TaskCompletion::RunAt(at),
        Err(ReconcileError::Conflict) => failure_count
            .checked_sub(IMMEDIATE_RETRIES)
            .map_or(TaskCompletion::RetryAt(now), backoff),
        Err(ReconcileError::Operation(error)) => {
            warn!(error = %error, failures = failure_count, "task failed and will be retried");
            match error.retry {
                RetryPolicy::After(delay) => TaskCompletion::RetryAt(now + delay),
                RetryPolicy::WithBackoff | RetryPolicy::Never => backoff(failure_count),
            }
        }
    }
}
