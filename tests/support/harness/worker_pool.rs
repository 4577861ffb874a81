//! Simulated Lambda invocations. Each runs only when resumed, and only to its next external call.

use std::{collections::VecDeque, fmt, future::poll_fn, rc::Rc, sync::Arc, task::Poll};

use fakes::github::Webhook;
use futures::{FutureExt, StreamExt, channel::mpsc, future::LocalBoxFuture};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use towpath::{
    clients::secrets::LocalSecrets,
    engine::{Caller, Engine, EngineDependencies, ScheduleIntervals},
    model::{ApiError, CommandResponse, ErrorCode, Message, Request},
    webhooks,
};

use super::{
    CADENCE, IMAGE, INVOCATION_TIMEOUT, TestContext, build_webhook_request,
    calls::{Call, CallInterceptor, Service, mask_unstable_ids},
};

/// The delay after which SQS redelivers a message whose worker failed or was killed.
pub const VISIBILITY_TIMEOUT: SignedDuration = SignedDuration::from_secs(130);

/// The event that a function is invoked with.
#[derive(Clone)]
pub enum Job {
    Message(Message),
    /// Poll offsets depend on random ports, so a tick polls either everything or nothing.
    Tick {
        should_poll: bool,
    },
    Webhook(&'static str, webhooks::Request),
    Command(Value),
}

pub enum JobOutcome {
    /// Holds a command's result, or null for other jobs.
    Acknowledged(Value),
    Rejected(ApiError),
    /// The sender must retry the job.
    Unacknowledged,
}

impl Job {
    /// The registry's notification that a tag of `$IMAGE` was pushed.
    pub fn from_image_push(context: &TestContext, tag: &str) -> Self {
        Self::Webhook("registry", context.build_registry_webhook(IMAGE, tag))
    }

    pub fn from_github_webhook(webhook: Webhook) -> Self {
        Self::Webhook("github", build_webhook_request(&webhook.headers, webhook.body))
    }

    pub fn from_manifests(context: &TestContext, manifests: &str) -> Self {
        let files =
            json!([{"name": "pipeline.yaml", "text": context.expand_placeholders(manifests)}]);
        Self::Command(json!({"command": "apply", "files": files}))
    }

    /// Sets a command's `requestId` to `id`, and also its `reason`, which its promotion records.
    pub fn with_request_id(mut self, id: &str) -> Self {
        if let Self::Command(request) = &mut self {
            request["requestId"] = id.into();
            request["reason"] = id.into();
        }
        self
    }

    async fn run(self, engine: Rc<Engine>) -> JobOutcome {
        let is_acknowledged = match self {
            Self::Message(message) => {
                engine.handle_message(&message, INVOCATION_TIMEOUT).await.is_ok()
            }
            Self::Tick { should_poll } => {
                let poll =
                    if should_poll { CADENCE.tick } else { SignedDuration::from_hours(1 << 24) };
                engine
                    .run_schedule(engine.now(), ScheduleIntervals { poll, ..CADENCE })
                    .await
                    .is_ok()
            }
            Self::Webhook(receiver, request) => {
                let response = engine.handle_webhook(receiver, &request).await;
                assert!(!response.status.is_client_error(), "{response:?}");
                response.status.is_success()
            }
            Self::Command(request) => {
                let request = Request::from_json(request.to_string().as_bytes()).unwrap();
                return match engine
                    .handle_command(&Caller::TokenHolder, &request, INVOCATION_TIMEOUT)
                    .await
                {
                    CommandResponse::Result(result) => JobOutcome::Acknowledged(result),
                    CommandResponse::Error(ApiError { code: ErrorCode::Unavailable, .. }) => {
                        JobOutcome::Unacknowledged
                    }
                    CommandResponse::Error(error) => JobOutcome::Rejected(error),
                };
            }
        };
        if is_acknowledged {
            JobOutcome::Acknowledged(Value::Null)
        } else {
            JobOutcome::Unacknowledged
        }
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Message(Message::Run(task)) => f.write_str(&mask_unstable_ids(&task.to_string())),
            Self::Message(Message::PollSources(_)) => f.write_str("PollSource"),
            Self::Message(Message::PollApplications(_)) => f.write_str("PollApplications"),
            Self::Tick { .. } => f.write_str("schedule"),
            Self::Webhook(..) => f.write_str("webhook"),
            Self::Command(request) => f.write_str(request["command"].as_str().unwrap()),
        }
    }
}

/// One invocation. Dropping it kills the invocation and discards its engine's caches.
pub struct Worker {
    pub job: Job,
    pub deadline: Timestamp,
    /// Its pending calls, oldest first.
    pub calls: VecDeque<Call>,
    engine: Rc<Engine>,
    future: LocalBoxFuture<'static, JobOutcome>,
}

pub struct WorkerPool {
    pub context: TestContext,
    pub interceptor: CallInterceptor,
    calls: mpsc::UnboundedReceiver<Call>,
    warm_engines: Vec<Rc<Engine>>,
}

impl WorkerPool {
    /// Afterwards, `context.engine` can serve only commands that do nothing but read the table.
    pub fn new(context: TestContext) -> Self {
        let (interceptor, calls) =
            CallInterceptor::new(context.database.clone(), context.clock.clone());
        interceptor.intercept_server(Service::Git, context.host.server());
        interceptor.intercept_server(Service::ArgoCd, context.argocd.server());
        interceptor.intercept_server(Service::Registry, context.registry.server());
        Self { context, interceptor, calls, warm_engines: Vec::new() }
    }

    pub fn now(&self) -> Timestamp {
        self.context.clock.now()
    }

    pub fn start_worker(&mut self, job: Job) -> Worker {
        let engine = self.warm_engines.pop().unwrap_or_else(|| {
            let clock = self.context.clock.clone();
            Rc::new(Engine::new(EngineDependencies {
                store: self.interceptor.create_store(),
                queue: Arc::new(self.interceptor.clone()),
                secrets: Arc::new(LocalSecrets),
                renderer: self.context.renderer.clone(),
                clock: Arc::new(move || clock.now()),
                aws: None,
            }))
        });
        // Otherwise Tokio would make it yield at points that depend on how packets arrived.
        let future = tokio::task::coop::unconstrained(job.clone().run(engine.clone()));
        let deadline = self.now() + INVOCATION_TIMEOUT;
        let calls = VecDeque::new();
        Worker { job, deadline, calls, engine, future: future.boxed_local() }
    }

    /// Polls only `worker`, until it finishes or has a pending call.
    pub async fn resume_worker(&mut self, worker: &mut Worker) -> Option<JobOutcome> {
        poll_fn(|context| {
            if let Poll::Ready(outcome) = worker.future.poll_unpin(context) {
                self.warm_engines.push(worker.engine.clone());
                return Poll::Ready(Some(outcome));
            }
            while let Poll::Ready(Some(call)) = self.calls.poll_next_unpin(context) {
                worker.calls.push_back(call);
            }
            worker.calls.retain(|call| !call.is_abandoned());
            if worker.calls.is_empty() { Poll::Pending } else { Poll::Ready(None) }
        })
        .await
    }
}

/// The next whole minute.
pub fn get_next_tick(now: Timestamp) -> Timestamp {
    Timestamp::from_second((now.as_second() / 60 + 1) * 60).unwrap()
}
