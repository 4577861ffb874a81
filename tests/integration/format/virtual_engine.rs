//! The engine on a fixture's table and a virtual clock, so that results do not depend on the date.

use std::sync::Arc;

use async_trait::async_trait;
use fakes::argocd::ArgoCd;
use jiff::{SignedDuration, Timestamp};
use secrecy::SecretString;
use serde_json::{Value, json};
use towpath::{
    clients::secrets::Secrets,
    engine::{Caller, Engine, EngineDependencies, ScheduleIntervals},
    model::{Kind, OperationError, Request, SecretRef},
    render::{Output, RenderJob, Renderer},
    store::embedded::EmbeddedDatabase,
};

use super::fakes::SECRETS;
use crate::harness::{
    INVOCATION_TIMEOUT, VirtualClock, queue::VirtualQueue, worker_pool::get_next_tick,
};

const CADENCE: ScheduleIntervals =
    ScheduleIntervals { tick: SignedDuration::from_mins(1), poll: SignedDuration::from_mins(5) };
const MAX_MESSAGES_PER_INSTANT: usize = 10_000;

/// Resolves `{env: NAME}` from `SECRETS`, as a test cannot safely set its own environment.
struct FixtureSecrets;

#[async_trait]
impl Secrets for FixtureSecrets {
    fn validate_secret_ref(&self, _: &SecretRef, _: Kind) -> Option<String> {
        None
    }

    async fn read(&self, secret: &SecretRef) -> Result<SecretString, OperationError> {
        let entry = SECRETS.iter().find(|(name, _)| *secret == SecretRef::Env((*name).into()));
        Ok(entry.unwrap_or_else(|| panic!("unknown secret {secret:?}")).1.into())
    }
}

/// The pending rendered update must be written from its stored blob.
struct PanickingRenderer;

#[async_trait]
impl Renderer for PanickingRenderer {
    async fn render(&self, _: RenderJob) -> Result<Output, OperationError> {
        panic!("unexpected render: a rendered branch is being promoted again");
    }
}

pub struct VirtualEngine<'a> {
    pub engine: Engine,
    pub clock: VirtualClock,
    queue: Arc<VirtualQueue>,
    argocd: &'a ArgoCd,
}

impl<'a> VirtualEngine<'a> {
    pub fn new(database: &EmbeddedDatabase, clock: VirtualClock, argocd: &'a ArgoCd) -> Self {
        let queue = Arc::new(VirtualQueue::new(clock.clone()));
        let engine_clock = clock.clone();
        let engine = Engine::new(EngineDependencies {
            store: database.create_store(),
            queue: queue.clone(),
            secrets: Arc::new(FixtureSecrets),
            renderer: Arc::new(PanickingRenderer),
            clock: Arc::new(move || engine_clock.now()),
            aws: None,
        });
        Self { engine, clock, queue, argocd }
    }

    /// Returns `{"result": …}` or `{"error": …}`.
    pub async fn try_send_command(&self, request: &Value) -> Value {
        let request = Request::from_json(request.to_string().as_bytes()).unwrap();
        json!(self.engine.handle_command(&Caller::TokenHolder, &request, INVOCATION_TIMEOUT).await)
    }

    /// Returns the result, and panics on an error response.
    pub async fn send_command(&self, request: Value) -> Value {
        let mut response = self.try_send_command(&request).await;
        assert!(response["error"].is_null(), "{request} failed: {response}");
        response["result"].take()
    }

    pub async fn list_resources(&self, kind: &str) -> Vec<Value> {
        let page = self.send_command(json!({"command": "list", "kind": kind, "limit": 500})).await;
        assert!(page["next"].is_null(), "the list of kind {kind} has more than one page");
        page["items"].as_array().unwrap().clone()
    }

    pub async fn get_status(&self, environment: &str) -> Value {
        let (namespace, name) = environment.split_once('/').unwrap();
        let request =
            json!({"command": "get", "kind": "Environment", "namespace": namespace, "name": name});
        self.send_command(request).await["status"].take()
    }

    pub async fn advance_time(&self, duration: SignedDuration) {
        self.advance_time_to(self.clock.now() + duration).await;
    }

    /// Runs tasks, the scheduler, polls and Argo CD until `end_time`.
    pub async fn advance_time_to(&self, end_time: Timestamp) {
        assert!(self.clock.now() <= end_time, "end_time {end_time} is in the past");
        loop {
            let tick = get_next_tick(self.clock.now());
            self.run_tasks_until(tick.min(end_time)).await;
            if tick > end_time {
                return;
            }
            self.engine.run_schedule(tick, CADENCE).await.unwrap();
        }
    }

    async fn run_tasks_until(&self, end_time: Timestamp) {
        loop {
            self.handle_due_messages().await;
            let next_time = match self.argocd.step() {
                true => Some(self.clock.now() + SignedDuration::from_secs(1)),
                false => self.queue.get_next_due_time(),
            };
            match next_time.filter(|time| *time <= end_time) {
                Some(time) => self.clock.advance_to(time),
                None => return self.clock.advance_to(end_time),
            }
        }
    }

    async fn handle_due_messages(&self) {
        for _ in 0..MAX_MESSAGES_PER_INSTANT {
            let Some(message) = self.queue.take_due() else { return };
            self.engine.handle_message(&message, INVOCATION_TIMEOUT).await.unwrap();
        }
        panic!("more than {MAX_MESSAGES_PER_INSTANT} messages are due at {}", self.clock.now());
    }
}

/// `namespace/name`.
pub fn get_qualified_name(resource: &Value) -> String {
    let get_field = |field: &str| resource["metadata"][field].as_str().unwrap();
    format!("{}/{}", get_field("namespace"), get_field("name"))
}
