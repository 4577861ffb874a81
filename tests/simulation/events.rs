//! The simulation's event loop. The seed alone determines the virtual time of every event.
//!
//! A worker's step runs from one table call, queue call or HTTP write to the next. HTTP reads can
//! be concurrent and arrive in any order, so they complete within the step, and all of a step's
//! reads from one service have the same outcome.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use jiff::{SignedDuration, Timestamp};
use towpath::model::{Message, Task, Worker as Function};

use super::{
    actions,
    fault_injection::{CallOutcome, EffectTiming, FaultRates, sample_millis},
    invariants,
    invariants::SimulationState,
    observations::Observations,
    pipeline::{Env, Pipeline},
    remedies,
    requests::{Request, RequestKind, Requests},
};
use crate::harness::{
    BACKENDS, INVOCATION_TIMEOUT, TestContext,
    calls::{Call, Effect, Failure, Service},
    minutes, seconds,
    worker_pool::{Job, JobOutcome, VISIBILITY_TIMEOUT, Worker, WorkerPool, get_next_tick},
};

const FAULT_PHASE_COUNT: usize = 3;
/// Each fault phase starts with a release. Timed actions follow at random times, and racing actions
/// are triggered when a promotion is about to write.
const TIMED_ACTION_COUNT: usize = 2;
const RACING_ACTION_COUNT: usize = 3;
/// The time within which all tasks must finish after fault injection stops.
const IDLE_TIMEOUT: SignedDuration = SignedDuration::from_mins(20);
/// Longer than a lease and the maximum backoff.
const RECOVERY_PERIOD: SignedDuration = SignedDuration::from_mins(5);

enum Event {
    Action,
    Invocation(Job),
    Step(Box<Worker>),
    /// Holds the name of the call, and the time at which its invocation began.
    LateEffect(String, Timestamp, Effect),
    ArgoCd,
    Tick,
}

pub struct Simulation {
    pub rng: Rng,
    pub pool: WorkerPool,
    pub pipeline: Pipeline,
    pub observed: Observations,
    pub requests: Requests,
    /// Every registry webhook sent so far.
    pub webhooks: Vec<Job>,
    /// Whether a change produced no event. The recovery phase polls only then, so that polling
    /// cannot mask a lost task.
    pub needs_poll: bool,
    /// `None` during a recovery phase.
    fault_rates: Option<FaultRates>,
    /// A failed invocation may still hold the apply lock until this time.
    locked_until: Timestamp,
    remaining_racing_actions: usize,
    is_argocd_active: bool,
    events: BTreeMap<(Timestamp, usize), Event>,
    event_count: usize,
    trace: Vec<String>,
    /// The number of deployments in `trace`, by environment.
    logged_deployments: BTreeMap<&'static str, usize>,
    is_verbose: bool,
}

/// Returns the trace, with one line per step. Panics if an invariant is violated.
pub async fn run_simulation(seed: u64, is_verbose: bool) -> Vec<String> {
    let mut rng = Rng::with_seed(seed);
    let backend = BACKENDS[seed as usize % BACKENDS.len()];
    let context = TestContext::new(backend).await;
    // Gates block promotions, so only one seed in four enables them.
    let pipeline = Pipeline::new(&context, &mut rng, backend, seed % 16 >= 12);
    context.apply_manifests(&pipeline.format_manifests()).await;
    context.run_pending_tasks().await;

    let mut sim = Simulation {
        rng,
        observed: Observations::new(&context, &pipeline),
        locked_until: context.clock.now(),
        pool: WorkerPool::new(context),
        pipeline,
        requests: Requests::default(),
        webhooks: Vec::new(),
        needs_poll: false,
        fault_rates: None,
        remaining_racing_actions: 0,
        is_argocd_active: false,
        events: BTreeMap::new(),
        event_count: 0,
        trace: Vec::new(),
        logged_deployments: BTreeMap::new(),
        is_verbose,
    };
    sim.log_step(format!("{backend:?}, {:?}", sim.pipeline.envs));
    sim.observed.refresh(&sim.pool.context, &sim.pipeline, |_| true).await;
    sim.schedule_after(seconds(0), Event::ArgoCd);
    sim.schedule_at(get_next_tick(sim.pool.now()), Event::Tick);
    for _ in 0..FAULT_PHASE_COUNT {
        sim.run_fault_phase().await;
        sim.run_recovery_phase().await;
    }
    remedies::check_remedies(&mut sim).await;
    sim.trace
}

impl Simulation {
    /// Schedules a webhook or command, which is retried until it is acknowledged or rejected.
    pub fn send_job(&mut self, job: Job) {
        self.schedule_after(seconds(0), Event::Invocation(job));
    }

    pub fn send_request(&mut self, env: &Env, kind: RequestKind, job: Job) -> String {
        let id = format!("request {}", self.requests.0.len());
        let sent_at = self.pool.now();
        let description = format!("{id}: {kind:?} for {}", env.name);
        self.send_job(job.with_request_id(&id));
        let observed = self.observed.get_env(env.name);
        let is_settled = !observed.has_unfinished_promotion()
            && observed.get_current_version() == Some(observed.specified_version);
        self.requests.0.push(Request {
            id,
            env: env.name,
            kind,
            sent_at,
            deployed_version: is_settled.then_some(observed.specified_version),
            completed_at: None,
            result: None,
        });
        description
    }

    /// A command waits for the apply lock in real time, which would slow the simulation down.
    pub fn is_apply_lock_free(&self) -> bool {
        let takes_lock = |request: &Request| {
            matches!(request.kind, RequestKind::Apply { .. } | RequestKind::Delete)
                && request.completed_at.is_none()
        };
        self.pool.now() >= self.locked_until && !self.requests.0.iter().any(takes_lock)
    }

    async fn run_fault_phase(&mut self) {
        self.fault_rates = Some(FaultRates::new_random(&mut self.rng));
        self.log_step(format!("fault injection starts: {:?}", self.fault_rates));
        let description = actions::release_with_webhook(self).unwrap();
        self.log_step(format!("== {description}"));
        self.remaining_racing_actions = RACING_ACTION_COUNT;
        let mut time = self.pool.now();
        for _ in 0..TIMED_ACTION_COUNT {
            let max_delay_ms = self.rng.choice([2_000, 30_000, 90_000]).unwrap();
            time += sample_millis(&mut self.rng, 0..max_delay_ms);
            self.schedule_at(time, Event::Action);
        }
        while self.pool.now() < time + minutes(1) {
            self.handle_next_event().await;
        }
    }

    pub async fn run_recovery_phase(&mut self) {
        self.fault_rates = None;
        self.remaining_racing_actions = 0;
        self.log_step("fault injection stops".into());
        let start_time = self.pool.now();
        self.wait_until_idle(start_time).await;
        if std::mem::take(&mut self.needs_poll) {
            self.send_job(Job::Tick { should_poll: true });
            self.wait_until_idle(self.pool.now()).await;
        }
        self.observed.refresh(&self.pool.context, &self.pipeline, |_| true).await;
        invariants::check_idle_invariants(&self.get_state());
    }

    async fn wait_until_idle(&mut self, start_time: Timestamp) {
        let store = self.pool.context.database.create_store();
        loop {
            // A task message does not count: the table is the source of truth for pending tasks.
            let is_work = |event: &Event| {
                !matches!(
                    event,
                    Event::Tick | Event::ArgoCd | Event::Invocation(Job::Message(Message::Run(_)))
                )
            };
            let is_tick = matches!(self.events.values().next(), Some(Event::Tick));
            if is_tick && !self.is_argocd_active && !self.events.values().any(is_work) {
                let mut pending_tasks = store.list_due_tasks(Timestamp::MAX).await.unwrap();
                // Health checks continue for an hour, and a manual edit can keep them inconclusive.
                let is_health_check = |task: &Task| {
                    let Task::ReconcileEnvironment(env) = task else { return false };
                    let name = env.name.as_str();
                    self.get_state().is_manually_edited(name)
                        && !self.observed.get_env(name).has_unfinished_promotion()
                };
                let now = self.pool.now();
                pending_tasks.retain(|due| {
                    !(now >= start_time + RECOVERY_PERIOD
                        && due.due_at > now
                        && is_health_check(&due.task))
                });
                if pending_tasks.is_empty() {
                    return;
                }
            }
            if self.pool.now() > start_time + IDLE_TIMEOUT {
                let pending_tasks = store.list_due_tasks(Timestamp::MAX).await.unwrap();
                panic!("not idle after {IDLE_TIMEOUT:#}: {pending_tasks:?}\n{}", self.get_state());
            }
            self.handle_next_event().await;
        }
    }

    async fn handle_next_event(&mut self) {
        let ((time, _), event) = self.events.pop_first().unwrap();
        self.pool.context.clock.advance_to(time);
        self.observed.invocation_started_at = match &event {
            Event::Step(worker) => worker.deadline - INVOCATION_TIMEOUT,
            Event::LateEffect(_, started_at, _) => *started_at,
            _ => time,
        };
        match event {
            Event::Action => {
                let description = actions::run_random_action(self);
                self.log_step(format!("== {description}"));
            }
            Event::Invocation(job) => {
                self.log_step(format!("{job} begins"));
                let is_promotion_task = matches!(&job, Job::Message(message) if message.get_worker() == Function::Promote);
                if is_promotion_task && self.remaining_racing_actions > 0 && self.rng.u8(..3) == 0 {
                    self.remaining_racing_actions -= 1;
                    let delay = sample_millis(&mut self.rng, 0..1_500);
                    self.schedule_after(delay, Event::Action);
                }
                let worker = self.pool.start_worker(job);
                self.run_worker(worker).await;
            }
            Event::Step(worker) => self.decide_call(*worker).await,
            Event::LateEffect(name, _, effect) => {
                self.log_step(format!("{name} takes effect late"));
                self.is_argocd_active = true;
                effect.await;
            }
            Event::ArgoCd => {
                self.is_argocd_active = self.pool.context.argocd.step();
                if self.is_argocd_active {
                    self.log_step("Argo CD advances".into());
                }
                let delay = sample_millis(&mut self.rng, 500..9_000);
                self.schedule_after(delay, Event::ArgoCd);
            }
            Event::Tick => {
                if (self.fault_rates.is_none() || self.rng.bool())
                    && let Some(description) = actions::merge_pull_request(self)
                {
                    self.log_step(format!("== {description}"));
                }
                let should_poll = self.fault_rates.is_some() && self.rng.u8(..5) == 0;
                self.send_job(Job::Tick { should_poll });
                self.schedule_at(time + minutes(1), Event::Tick);
            }
        }
        for (due, message) in self.pool.interceptor.take_sent_messages() {
            for delay in self.fault_rates.unwrap_or_default().sample_delivery_delays(&mut self.rng)
            {
                self.schedule_at(due + delay, Event::Invocation(Job::Message(message.clone())));
            }
        }
        let transactions = self.pool.interceptor.take_transactions().concat();
        let is_written = |env: &Env| transactions.contains(&format!("ledger#{}", env.id()));
        if self.observed.refresh(&self.pool.context, &self.pipeline, is_written).await {
            self.log_deployments();
            invariants::check_step_invariants(&self.get_state());
        }
    }

    /// Samples and applies the outcome of `worker`'s oldest pending call.
    async fn decide_call(&mut self, mut worker: Worker) {
        let call = worker.calls.pop_front().unwrap();
        let outcome = match self.pool.now() >= worker.deadline {
            true => CallOutcome::WorkerKilled(EffectTiming::Never),
            false => self.fault_rates.unwrap_or_default().sample_outcome(&call, &mut self.rng),
        };
        let name = format!("{} > {}", worker.job, call.name);
        self.log_step(format!("{name}: {outcome:?}"));
        self.is_argocd_active |= call.service == Service::ArgoCd;
        if outcome != CallOutcome::Succeeded && matches!(worker.job, Job::Command(_)) {
            self.locked_until = self.locked_until.max(self.pool.now() + INVOCATION_TIMEOUT);
        }
        // The table must tolerate a write that outlives its task's lease. Git, Argo CD and the
        // apply lock cannot, so their writes take effect before `worker.deadline`.
        let may_outlive = !call.is_http() && matches!(worker.job, Job::Message(_));
        let effect_deadline = worker.deadline + if may_outlive { minutes(1) } else { seconds(-1) };
        let (effect, timing) = match outcome {
            CallOutcome::Succeeded => {
                call.succeed().await;
                return self.run_worker(worker).await;
            }
            CallOutcome::Failed(failure, timing) => (call.fail(failure), timing),
            CallOutcome::WorkerKilled(timing) => (call.fail(Failure::Outage), timing),
        };
        match timing {
            EffectTiming::Never => {}
            EffectTiming::Immediate => effect.await,
            EffectTiming::Late => {
                let max_delay_ms = self.rng.choice([3_000, 15_000, 240_000]).unwrap();
                let at = self.pool.now() + sample_millis(&mut self.rng, 0..max_delay_ms);
                let event = Event::LateEffect(name, self.observed.invocation_started_at, effect);
                self.schedule_at(at.min(effect_deadline), event);
            }
        }
        match outcome {
            CallOutcome::WorkerKilled(_) => self.finish_job(worker, JobOutcome::Unacknowledged),
            _ => self.run_worker(worker).await,
        }
    }

    /// Runs `worker` up to its next step.
    async fn run_worker(&mut self, mut worker: Worker) {
        let fault_rates = self.fault_rates.unwrap_or_default();
        let services = [Service::Table, Service::Git, Service::ArgoCd, Service::Registry];
        let failures =
            services.map(|service| (service, fault_rates.sample_failure(service, &mut self.rng)));
        self.pool.interceptor.set_index_stale(fault_rates.is_index_stale(&mut self.rng));
        fastrand::seed(self.rng.u64(..));
        // The scheduler reads by shard, and a task's shard depends on the random ports in its name.
        let is_schedule = matches!(worker.job, Job::Tick { .. });
        let is_within_step = |call: &Call| !call.is_write && (call.is_http() || is_schedule);
        let mut failed_reads = BTreeSet::new();
        let outcome = loop {
            if let Some(outcome) = self.pool.resume_worker(&mut worker).await {
                break Some(outcome);
            }
            let Some(index) = worker.calls.iter().position(is_within_step) else { break None };
            let call = worker.calls.remove(index).unwrap();
            match failures.iter().find(|(service, _)| *service == call.service).unwrap().1 {
                Some(failure) => {
                    failed_reads.insert(format!("{:?} reads: Failed({failure:?})", call.service));
                    drop(call.fail(failure));
                }
                None => call.succeed().await,
            }
        };
        failed_reads
            .into_iter()
            .for_each(|description| self.log_step(format!("{} > {description}", worker.job)));
        if let Some(outcome) = outcome {
            return self.finish_job(worker, outcome);
        }
        let next = self.pool.now() + fault_rates.sample_latency(&mut self.rng);
        self.schedule_at(next.min(worker.deadline), Event::Step(Box::new(worker)));
    }

    fn finish_job(&mut self, Worker { job, .. }: Worker, outcome: JobOutcome) {
        let now = self.pool.now();
        let (result, description) = match outcome {
            JobOutcome::Acknowledged(result) => (Some(result), "ends".to_owned()),
            JobOutcome::Rejected(error) => (None, format!("is rejected: {:?}", error.code)),
            JobOutcome::Unacknowledged => {
                self.log_step(format!("{job} is not acknowledged"));
                let retry_at = match &job {
                    Job::Tick { .. } => return,
                    Job::Message(_) => now + VISIBILITY_TIMEOUT,
                    Job::Command(request)
                        if matches!(request["command"].as_str(), Some("apply" | "delete")) =>
                    {
                        self.locked_until
                    }
                    Job::Command(_) | Job::Webhook(..) => {
                        now + sample_millis(&mut self.rng, 0..10_000)
                    }
                };
                return self.schedule_at(retry_at, Event::Invocation(job));
            }
        };
        self.log_step(format!("{job} {description}"));
        if let Job::Command(command) = &job {
            let request = self
                .requests
                .0
                .iter_mut()
                .find(|sent_request| command["requestId"] == sent_request.id);
            let request = request.unwrap();
            request.completed_at = Some(now);
            request.result = result;
        }
    }

    fn log_deployments(&mut self) {
        for name in self.pipeline.envs.iter().map(|env| env.instance).collect::<Vec<_>>() {
            let deployments = &self.observed.get_env(name).deployments;
            let logged_count = self.logged_deployments.insert(name, deployments.len()).unwrap_or(0);
            let lines: Vec<_> =
                deployments[logged_count..].iter().map(|item| format!("{name} {item}")).collect();
            lines.into_iter().for_each(|line| self.log_step(line));
        }
    }

    pub fn get_state(&self) -> SimulationState<'_> {
        SimulationState {
            pipeline: &self.pipeline,
            observed: &self.observed,
            requests: &self.requests,
        }
    }

    fn schedule_after(&mut self, delay: SignedDuration, event: Event) {
        self.schedule_at(self.pool.now() + delay, event);
    }

    fn schedule_at(&mut self, time: Timestamp, event: Event) {
        self.event_count += 1;
        self.events.insert((time.max(self.pool.now()), self.event_count), event);
    }

    pub fn log_step(&mut self, description: String) {
        let line = format!("{} {description}", self.pool.now().strftime("%T%.3f"));
        if self.is_verbose {
            println!("{line}");
        }
        self.trace.push(line);
    }
}
