//! Runs a scenario with one worker at a time and at most one injected fault.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};
use towpath::model::Message;

use crate::harness::{
    INVOCATION_TIMEOUT, TestContext,
    calls::{Call, Effect, Failure, Service},
    minutes, seconds,
    worker_pool::{Job, JobOutcome, VISIBILITY_TIMEOUT, WorkerPool, get_next_tick},
};

/// After the retry, and within the two minutes that the engine assumes for a late effect.
const LATE_EFFECT_DELAY: SignedDuration = SignedDuration::from_secs(100);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FaultKind {
    /// The call fails and has no effect.
    Rejected,
    /// The call takes effect and returns an error.
    ResponseLost,
    /// Like `ResponseLost`, and the AWS SDK retries the call automatically.
    RetriedBySdk,
    /// The call fails, and takes effect just before the next call with the same name.
    AppliedBeforeRetry,
    /// The call fails, and takes effect after `LATE_EFFECT_DELAY`.
    AppliedLate,
    KilledBefore,
    KilledAfter,
}

impl FaultKind {
    /// For a read, a lost response and a late effect are equivalent to `Rejected`.
    fn list_applicable(call: &Call) -> Vec<Self> {
        let mut fault_kinds = vec![Self::Rejected, Self::KilledBefore];
        if call.is_write {
            fault_kinds.extend([
                Self::ResponseLost,
                Self::AppliedBeforeRetry,
                Self::AppliedLate,
                Self::KilledAfter,
            ]);
            fault_kinds.extend((call.service == Service::Table).then_some(Self::RetriedBySdk));
        }
        fault_kinds
    }
}

#[derive(Clone)]
pub struct InjectedFault {
    /// Such as `SyncApplications(shop/test) > Table UpdateItem #2`, for the second such call.
    pub call_id: String,
    pub kind: FaultKind,
}

impl InjectedFault {
    /// Omits sync counts if a sync request arrives after its retry: Argo CD has no idempotency key.
    pub fn normalize_state(&self, final_state: &str) -> String {
        let may_sync_twice = self.kind == FaultKind::AppliedLate && self.call_id.contains("/sync ");
        let lines =
            final_state.lines().filter(|line| !(may_sync_twice && line.starts_with("syncs ")));
        lines.flat_map(|line| [line, "\n"]).collect()
    }
}

struct DelayedEffect {
    deadline: Timestamp,
    before_call: Option<String>,
    effect: Effect,
}

pub struct ScenarioRun {
    pool: WorkerPool,
    fault: Option<InjectedFault>,
    delayed_effect: Option<DelayedEffect>,
    queue: Vec<(Timestamp, Message)>,
    /// The ID of every call so far, with the faults that apply to it.
    calls: Vec<(String, Vec<FaultKind>)>,
    call_counts: HashMap<String, usize>,
    request_count: usize,
}

pub struct ScenarioResult {
    pub calls: Vec<(String, Vec<FaultKind>)>,
    pub final_state: String,
}

impl ScenarioRun {
    pub fn new(context: TestContext, fault: Option<InjectedFault>) -> Self {
        Self {
            pool: WorkerPool::new(context),
            fault,
            delayed_effect: Default::default(),
            queue: Default::default(),
            calls: Default::default(),
            call_counts: Default::default(),
            request_count: Default::default(),
        }
    }

    pub fn context(&self) -> &TestContext {
        &self.pool.context
    }

    /// Sends a webhook or command until it is acknowledged, then runs all resulting tasks.
    pub async fn send_job(&mut self, job: Job) {
        self.send_job_until(job, |_| false).await;
    }

    /// Like `send_job`, but returns with tasks still pending once `is_awaiting_user` is true.
    pub async fn send_job_until(
        &mut self,
        job: Job,
        is_awaiting_user: impl Fn(&TestContext) -> bool,
    ) {
        self.request_count += 1;
        // Promotions are ordered by creation time.
        self.context().clock.advance_to(self.pool.now() + seconds(1));
        let job = job.with_request_id(&format!("request {}", self.request_count));
        loop {
            match self.run_job(job.clone()).await {
                JobOutcome::Acknowledged(_) => return self.wait_until_idle(is_awaiting_user).await,
                JobOutcome::Rejected(error) => panic!("{job} was rejected: {error:?}"),
                JobOutcome::Unacknowledged => self.advance_time(INVOCATION_TIMEOUT).await,
            }
        }
    }

    /// Runs one poll. A failure is ignored, because the next poll repeats the work.
    pub async fn run_poll(&mut self) {
        self.run_job(Job::Tick { should_poll: true }).await;
        self.wait_until_idle(|_| false).await;
    }

    pub async fn finish(self, environments: &[&str], applications: &[&str]) -> ScenarioResult {
        assert!(self.fault.is_none(), "the scenario never reached the fault's call_id");
        let final_state =
            super::final_state::format_final_state(self.context(), environments, applications)
                .await;
        ScenarioResult { calls: self.calls, final_state }
    }

    /// Does not poll, so polling cannot mask a lost task.
    async fn wait_until_idle(&mut self, is_awaiting_user: impl Fn(&TestContext) -> bool) {
        let deadline = self.pool.now() + minutes(20);
        let store = self.context().database.create_store();
        loop {
            self.run_due_work().await;
            let pending_tasks = store.list_due_tasks(Timestamp::MAX).await.unwrap();
            if self.delayed_effect.is_none()
                && (pending_tasks.is_empty() || is_awaiting_user(self.context()))
            {
                return;
            }
            assert!(self.pool.now() < deadline, "timed out with pending tasks: {pending_tasks:?}");
            self.advance_to_next_event(deadline).await;
        }
    }

    async fn advance_time(&mut self, duration: SignedDuration) {
        let end_time = self.pool.now() + duration;
        while self.pool.now() < end_time {
            self.run_due_work().await;
            self.advance_to_next_event(end_time).await;
        }
    }

    /// Handles due messages and effects. Each Argo CD step advances the clock by one second.
    async fn run_due_work(&mut self) {
        loop {
            let now = self.pool.now();
            if let Some(delayed) = self.delayed_effect.take_if(|delayed| delayed.deadline <= now) {
                delayed.effect.await;
            }
            self.queue.extend(self.pool.interceptor.take_sent_messages());
            if let Some(index) = self.queue.iter().position(|(due, _)| *due <= now) {
                let (_, message) = self.queue.remove(index);
                if let JobOutcome::Unacknowledged =
                    self.run_job(Job::Message(message.clone())).await
                {
                    self.queue.push((now + VISIBILITY_TIMEOUT, message));
                }
            } else if self.context().argocd.step() {
                self.context().clock.advance_to(now + seconds(1));
            } else {
                return;
            }
        }
    }

    /// Advances to the next message, delayed effect or scheduler tick, but not past `limit`.
    async fn advance_to_next_event(&mut self, limit: Timestamp) {
        let tick = get_next_tick(self.pool.now());
        let due = self
            .queue
            .iter()
            .map(|(due, _)| *due)
            .chain(self.delayed_effect.as_ref().map(|delayed| delayed.deadline));
        let next = due.fold(tick.min(limit), Timestamp::min);
        self.context().clock.advance_to(next);
        if next == tick {
            self.run_job(Job::Tick { should_poll: false }).await;
        }
    }

    async fn run_job(&mut self, job: Job) -> JobOutcome {
        // Seeds the engine's jitter and the AWS SDK's idempotency tokens.
        fastrand::seed(self.call_counts.values().sum::<usize>() as u64);
        let mut worker = self.pool.start_worker(job);
        loop {
            if let Some(outcome) = self.pool.resume_worker(&mut worker).await {
                return outcome;
            }
            let call = worker.calls.pop_front().unwrap();
            let call_name = format!("{} > {}", worker.job, call.name);
            if let Some(delayed) = self
                .delayed_effect
                .take_if(|delayed| delayed.before_call.as_ref() == Some(&call_name))
            {
                delayed.effect.await;
            }
            let count = self.call_counts.entry(call_name.clone()).or_default();
            *count += 1;
            let call_id = format!("{call_name} #{count}");
            let Some(InjectedFault { kind, .. }) =
                self.fault.take_if(|fault| fault.call_id == call_id)
            else {
                self.calls.push((call_id, FaultKind::list_applicable(&call)));
                call.succeed().await;
                continue;
            };
            let effect = call.fail(if kind == FaultKind::RetriedBySdk {
                Failure::ServerError
            } else {
                Failure::Outage
            });
            match kind {
                FaultKind::Rejected | FaultKind::KilledBefore => {}
                FaultKind::ResponseLost | FaultKind::RetriedBySdk | FaultKind::KilledAfter => {
                    effect.await
                }
                FaultKind::AppliedBeforeRetry | FaultKind::AppliedLate => {
                    let before_call = (kind == FaultKind::AppliedBeforeRetry).then_some(call_name);
                    self.delayed_effect = Some(DelayedEffect {
                        deadline: self.pool.now() + LATE_EFFECT_DELAY,
                        before_call,
                        effect,
                    });
                }
            }
            if matches!(kind, FaultKind::KilledBefore | FaultKind::KilledAfter) {
                return JobOutcome::Unacknowledged;
            }
        }
    }
}
