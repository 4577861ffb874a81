//! An in-process engine whose AWS calls are counted and delayed.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use jiff::{SignedDuration, Timestamp};
use secrecy::SecretString;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use towpath::{
    clients::secrets::Secrets,
    engine::{Caller, Engine, EngineDependencies},
    model::{CommandResponse, Kind, Message, OperationError, Request, SecretRef, Worker},
    render::LocalRenderer,
    store::{Store, embedded::EmbeddedDatabase},
    webhooks,
};

use crate::{
    meter::{Meter, MeteredTable},
    queue::Sqs,
    services::{FakeServices, HOOK_HEADERS, Network, SECRETS},
};

const TIME_LIMIT: SignedDuration = SignedDuration::from_mins(2);
/// Exceeded only if the engine hangs.
const RUN_TIMEOUT: Duration = Duration::from_mins(10);
/// The stack template's concurrency: ten invocations with ten messages each.
const MAX_CONCURRENT_MESSAGES: usize = 100;

pub struct TestHarness {
    pub services: FakeServices,
    pub engine: Arc<Engine>,
    pub table: MeteredTable,
    pub queue: Arc<Sqs>,
    pub meter: Arc<Meter>,
    /// Selects messages that are left in the queue instead of being handled.
    pub is_paused: fn(&Message) -> bool,
    running_handlers: JoinSet<()>,
}

impl TestHarness {
    pub async fn new(services: FakeServices) -> Self {
        let meter = Arc::<Meter>::default();
        let table =
            MeteredTable { database: EmbeddedDatabase::in_memory().unwrap(), meter: meter.clone() };
        let queue = Arc::new(Sqs::new(services.clock.clone(), meter.clone()));
        let engine = build_engine(&services, &table, &queue);
        let harness = Self {
            services,
            engine,
            table,
            queue,
            meter,
            is_paused: |_| false,
            running_handlers: JoinSet::new(),
        };
        harness
            .apply_manifests(
                harness
                    .services
                    .build_connections(|name| format!("{{secretsManager: towpath/{name}}}")),
            )
            .await;
        harness
    }

    /// Simulates a cold start: keeps the table and drops all caches and connections.
    pub fn restart(&mut self) {
        self.engine = build_engine(&self.services, &self.table, &self.queue);
    }

    pub fn set_network(&self, network: Network) {
        self.services.set_network(network);
        *self.meter.latency.lock().unwrap() = network.aws_latency;
    }

    pub async fn send_command(&self, request: Value) -> Value {
        let request = Request::from_json(request.to_string().as_bytes()).unwrap();
        match self.engine.handle_command(&Caller::TokenHolder, &request, TIME_LIMIT).await {
            CommandResponse::Result(result) => result,
            CommandResponse::Error(error) => panic!("{error:?}"),
        }
    }

    pub async fn apply_manifests(&self, manifests: String) {
        self.send_command(
            json!({"command": "apply", "files": [{"name": "a.yaml", "text": manifests}]}),
        )
        .await;
    }

    pub async fn deliver_webhook(&self, notification: Vec<u8>) {
        let headers = HOOK_HEADERS.map(|(k, v)| (k.parse().unwrap(), v.parse().unwrap()));
        let request = webhooks::Request {
            headers: headers.into_iter().collect(),
            query: String::new(),
            body: notification.into(),
        };
        let response = self
            .meter
            .meter_invocation(256.0, self.engine.handle_webhook("registry", &request))
            .await;
        assert_eq!(response.status, 202);
    }

    /// Publishes a new version, delivers its webhook, and returns the version.
    pub async fn push_image(&self, image_index: usize) -> String {
        let (version, notification) = self.services.publish_image(image_index);
        self.deliver_webhook(notification).await;
        version
    }

    /// Handles messages in real time until `is_done` returns true. Polls it every millisecond.
    pub async fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        let started = Instant::now();
        while !is_done(self) {
            assert!(started.elapsed() < RUN_TIMEOUT, "run_until timed out after {RUN_TIMEOUT:?}");
            self.spawn_due_handlers();
            tokio::select! {
                Some(join_result) = self.running_handlers.join_next() => join_result.unwrap(),
                () = self.queue.message_added.notified() => {}
                () = tokio::time::sleep(Duration::from_millis(1)) => {}
            }
        }
    }

    fn spawn_due_handlers(&mut self) {
        let free_slots = MAX_CONCURRENT_MESSAGES - self.running_handlers.len();
        for message in self.queue.take_due(free_slots, |message| !(self.is_paused)(message)) {
            let engine = self.engine.clone();
            let meter = self.meter.clone();
            self.running_handlers.spawn(async move {
                let megabytes = if message.get_worker() == Worker::Promote { 512.0 } else { 256.0 };
                meter.update_usage(|usage| usage.messages += 1);
                meter.simulate_latency().await;
                meter
                    .meter_invocation(megabytes, engine.handle_message(&message, TIME_LIMIT))
                    .await
                    .unwrap();
            });
        }
    }

    fn get_next_due_time(&self) -> Option<Timestamp> {
        self.queue.get_next_due_time(|message| !(self.is_paused)(message))
    }

    pub fn is_idle(&self) -> bool {
        self.running_handlers.is_empty()
            && self.get_next_due_time().is_none_or(|due_time| due_time > self.services.clock.now())
    }

    /// Runs the engine and Argo CD until `end`, advancing the clock over idle periods.
    pub async fn advance_time_to(&mut self, end: Timestamp) {
        loop {
            self.run_until(Self::is_idle).await;
            // Argo CD timestamps have one-second resolution, so each step takes one second.
            let next_time = match self.services.argocd.step() {
                true => Some(self.services.clock.now() + SignedDuration::from_secs(1)),
                false => self.get_next_due_time(),
            };
            match next_time.filter(|next_time| *next_time <= end) {
                Some(next_time) => self.services.clock.advance_to(next_time),
                None => return self.services.clock.advance_to(end),
            }
        }
    }

    pub async fn run_pending_tasks(&mut self) {
        self.advance_time_to(self.services.clock.now() + SignedDuration::from_mins(10)).await;
    }
}

fn build_engine(services: &FakeServices, table: &MeteredTable, queue: &Arc<Sqs>) -> Arc<Engine> {
    let client =
        aws_sdk_dynamodb::Client::from_conf(EmbeddedDatabase::build_config(table.clone()).build());
    let clock = services.clock.clone();
    Arc::new(Engine::new(EngineDependencies {
        store: Store::new(client, "towpath"),
        queue: queue.clone(),
        secrets: Arc::new(CachedSecrets),
        renderer: Arc::new(LocalRenderer::from_path_variable()),
        clock: Arc::new(move || clock.now()),
        aws: None,
    }))
}

pub fn get_secret(id: &str) -> &'static str {
    SECRETS.iter().find(|(name, _)| id.strip_prefix("towpath/") == Some(name)).unwrap().1
}

/// Secrets Manager with a warm cache: reads make no AWS call.
struct CachedSecrets;

#[async_trait]
impl Secrets for CachedSecrets {
    fn validate_secret_ref(&self, _: &SecretRef, _: Kind) -> Option<String> {
        None
    }

    async fn read(&self, reference: &SecretRef) -> Result<SecretString, OperationError> {
        let SecretRef::SecretsManager(id) = reference else { panic!("{reference:?}") };
        Ok(get_secret(id).into())
    }
}
