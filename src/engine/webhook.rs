//! Authenticates a delivery and enqueues the affected tasks. Calls no registry, Git host or
//! Argo CD server.

use std::sync::{Arc, Mutex};

use futures::future::try_join_all;
use http::StatusCode;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tracing::{info, warn};

use super::Engine;
use crate::{
    model::{Delivery, Kind, Receiver, Resource, Sender, Task},
    store::{StoreError, generate_id, keys},
    webhooks,
    webhooks::{Event, Hint, WebhookError},
};

/// Lambda limits events to 6 MB, and the body may be base64-encoded.
pub const MAX_WEBHOOK_BYTES: usize = 4 << 20;
/// How long a warm function may still use an edited or deleted Receiver.
const RECEIVER_CACHE_TTL: SignedDuration = SignedDuration::from_secs(10);

#[derive(Debug, Clone, PartialEq)]
pub struct WebhookResponse {
    pub status: StatusCode,
    pub body: Value,
}

impl WebhookResponse {
    pub fn from_error(status: StatusCode, error: impl ToString) -> Self {
        Self { status, body: json!({"error": error.to_string()}) }
    }
}

/// Logs `cause` but omits it from the response, because the sender may be unauthenticated.
fn build_unavailable_response(cause: impl std::fmt::Display) -> WebhookResponse {
    tracing::error!(error = %cause, "failed to process a webhook delivery");
    WebhookResponse::from_error(
        StatusCode::SERVICE_UNAVAILABLE,
        "failed to process the delivery; retry the request",
    )
}

#[derive(Default)]
pub(super) struct ReceiverCache(Mutex<Option<(Timestamp, Arc<Vec<Resource>>)>>);

impl ReceiverCache {
    pub fn clear(&self) {
        self.0.lock().unwrap().take();
    }
}

impl Engine {
    /// Handles `POST /hooks/<receiver>`. Success means that the tasks are durably enqueued.
    pub async fn handle_webhook(
        &self,
        receiver: &str,
        request: &webhooks::Request,
    ) -> WebhookResponse {
        self.process_webhook(receiver, request).await.unwrap_or_else(|response| response)
    }

    async fn process_webhook(
        &self,
        name: &str,
        request: &webhooks::Request,
    ) -> Result<WebhookResponse, WebhookResponse> {
        if request.body.len() > MAX_WEBHOOK_BYTES {
            let message = format!("the body is over {} MiB", MAX_WEBHOOK_BYTES >> 20);
            return Err(WebhookResponse::from_error(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        let Some(Receiver { spec, .. }) =
            self.find_receiver(name).await.map_err(build_unavailable_response)?
        else {
            return Err(WebhookResponse::from_error(
                StatusCode::NOT_FOUND,
                "no Receiver matches the name in the request path",
            ));
        };
        let secret = self.secrets.read(&spec.secret).await.map_err(build_unavailable_response)?;
        let event = webhooks::parse_delivery(spec.sender, &secret, request).map_err(|error| {
            let (status, message) = match error {
                WebhookError::Unauthenticated => (
                    StatusCode::UNAUTHORIZED,
                    "the signature or token is missing or invalid".into(),
                ),
                WebhookError::Malformed(message) => (StatusCode::BAD_REQUEST, message),
            };
            warn!(receiver = name, status = status.as_u16(), "delivery refused");
            WebhookResponse::from_error(status, message)
        })?;
        // distribution reports every pull, including towpath's, which would flood the delivery log.
        let body = match spec.sender == Sender::Distribution && event.hints.is_empty() {
            true => json!({"matched": [], "unmatched": []}),
            false => {
                json!(self.handle_event(name, event).await.map_err(build_unavailable_response)?)
            }
        };
        Ok(WebhookResponse { status: StatusCode::ACCEPTED, body })
    }

    async fn find_receiver(&self, name: &str) -> Result<Option<Receiver>, StoreError> {
        let find = |resources: &[Resource]| {
            resources.iter().find_map(|resource| match resource {
                Resource::Receiver(r) if r.metadata.name.as_str() == name => Some(r.clone()),
                _ => None,
            })
        };
        let now = self.now();
        let cached = self.receiver_cache.0.lock().unwrap().clone();
        let fresh = cached.filter(|(read_at, _)| now < *read_at + RECEIVER_CACHE_TTL);
        if let Some(receiver) = fresh.and_then(|(_, resources)| find(&resources)) {
            return Ok(Some(receiver));
        }
        let resources =
            Arc::new(self.store.query_all(&keys::resource_range(Kind::Receiver, None)).await?);
        *self.receiver_cache.0.lock().unwrap() = Some((now, resources.clone()));
        Ok(find(&resources))
    }

    /// Enqueues the tasks affected by an authenticated `event`, and stores a `Delivery` record.
    pub async fn handle_event(&self, receiver: &str, event: Event) -> Result<Delivery, StoreError> {
        let received_at = self.now();
        let enqueued =
            try_join_all(event.hints.iter().map(|hint| self.enqueue_hint_tasks(hint))).await?;
        let describe_hints = |matched: bool| {
            let hints =
                event.hints.iter().zip(&enqueued).filter(|(_, tasks)| tasks.is_empty() != matched);
            hints.map(|(hint, _)| describe_hint(hint)).collect()
        };
        let delivery = Delivery {
            id: generate_id(),
            received_at,
            receiver: receiver.to_owned(),
            matched: describe_hints(true),
            unmatched: describe_hints(false),
            event: event.description,
            versions: event.versions,
        };
        let Delivery { id, event, matched, unmatched, .. } = &delivery;
        info!(delivery = id, receiver, event, ?matched, ?unmatched, "webhook received");
        let send_messages =
            self.send_task_messages(enqueued.into_iter().flatten(), SignedDuration::ZERO);
        if let ((), Err(error)) = tokio::join!(send_messages, self.store.put(&delivery)) {
            warn!(%error, "delivery processed, but failed to store its record");
        }
        Ok(delivery)
    }

    async fn enqueue_hint_tasks(&self, hint: &Hint) -> Result<Vec<Task>, StoreError> {
        let tasks: Vec<Task> = match hint {
            Hint::Source(source) => {
                let task = Task::DiscoverArtifacts(source.clone());
                let is_subscribed = self.store.enqueue_existing_task(&task, self.now()).await?;
                return Ok(is_subscribed.then_some(task).into_iter().collect());
            }
            Hint::PullRequest { repo, number } => {
                let awaited = self
                    .store
                    .get(&keys::awaited_pull_request_key(repo.canonical(), *number))
                    .await?;
                awaited
                    .map(|awaited| Task::ReconcilePullRequest(awaited.value.environment))
                    .into_iter()
                    .collect()
            }
            Hint::Application(app) => {
                let watchers =
                    self.store.query_all(&keys::watched_application_range(Some(app))).await?;
                watchers
                    .into_iter()
                    .map(|watcher| Task::ReconcileEnvironment(watcher.environment))
                    .collect()
            }
        };
        try_join_all(tasks.iter().map(|task| self.store.enqueue_task(task, self.now()))).await?;
        Ok(tasks)
    }
}

fn describe_hint(hint: &Hint) -> String {
    match hint {
        Hint::Source(source) => source.to_string(),
        Hint::PullRequest { repo, number } => format!("pull:{}#{number}", repo.canonical()),
        Hint::Application(app) => format!("app:{app}"),
    }
}
