//! Intercepts every external call of an engine, and suspends it until a test decides its outcome.

use std::{
    collections::HashMap,
    fmt, mem,
    sync::{Arc, LazyLock, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use aws_sdk_dynamodb::{
    Client,
    config::{
        AsyncSleep, IdentityCache, Sleep,
        retry::{RetryConfig, RetryPartition, TokenBucket},
        timeout::TimeoutConfig,
    },
};
use aws_smithy_runtime_api::client::{
    http::{HttpConnector, HttpConnectorFuture},
    orchestrator::HttpRequest,
    result::ConnectorError,
};
use axum::{http::StatusCode, response::IntoResponse};
use fakes::{InterceptedRequest, Server};
use futures::{
    channel::{mpsc, oneshot},
    future::BoxFuture,
};
use jiff::{SignedDuration, Timestamp};
use regex::Regex;
use serde_json::{Value, json};
use towpath::{
    clients::queue::{MAX_DELAY, Queue},
    model::{Message, OperationError},
    store::{
        Store,
        embedded::{EmbeddedDatabase, build_response, build_table_definition, parse_request},
    },
};

use super::VirtualClock;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Service {
    Table,
    Queue,
    Git,
    ArgoCd,
    Registry,
}

/// The error that a caller receives instead of the result.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Failure {
    /// An error that the AWS SDK returns to the caller, as it does once its retries are exhausted.
    Outage,
    /// A 500, which the AWS SDK retries automatically.
    ServerError,
    /// A 429, DynamoDB's throttling, or a batch read that leaves every key unprocessed.
    Throttled,
    /// DynamoDB's `TransactionConflict`.
    Conflict,
}

pub type Effect = BoxFuture<'static, ()>;

pub struct Call {
    pub service: Service,
    /// Stable across runs.
    pub name: String,
    pub is_write: bool,
    effect: Effect,
    outcome_sender: oneshot::Sender<Result<(), Failure>>,
}

impl Call {
    pub async fn succeed(self) {
        self.effect.await;
        let _ = self.outcome_sender.send(Ok(()));
    }

    /// Responds with `failure`. Await the `Effect`, now or later, to apply the call anyway.
    pub fn fail(self, failure: Failure) -> Effect {
        let _ = self.outcome_sender.send(Err(failure));
        self.effect
    }

    /// Whether the caller has stopped waiting.
    pub fn is_abandoned(&self) -> bool {
        self.outcome_sender.is_canceled()
    }

    pub fn is_http(&self) -> bool {
        !matches!(self.service, Service::Table | Service::Queue)
    }
}

/// Replaces addresses, and IDs that are random or derive from a port or the real time, with `*`.
pub fn mask_unstable_ids(text: &str) -> String {
    static UNSTABLE_ID: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"127\.0\.0\.1:[0-9]+|(?-u:\b)[0-9a-f]{7,40}(-[0-9a-f]{6})?(?-u:\b)").unwrap()
    });
    UNSTABLE_ID.replace_all(text, "*").into_owned()
}

/// A proxy between engines and every service, which sends their calls to one channel.
#[derive(Clone)]
pub struct CallInterceptor(Arc<InterceptorState>);

struct InterceptorState {
    calls: mpsc::UnboundedSender<Call>,
    database: EmbeddedDatabase,
    clock: VirtualClock,
    sent_messages: Mutex<Vec<(Timestamp, Message)>>,
    transactions: Mutex<Vec<String>>,
    due_index: Mutex<DueIndex>,
}

#[derive(Default)]
struct DueIndex {
    is_stale: bool,
    /// By shard.
    last_responses: HashMap<String, String>,
}

impl CallInterceptor {
    pub fn new(
        database: EmbeddedDatabase,
        clock: VirtualClock,
    ) -> (Self, mpsc::UnboundedReceiver<Call>) {
        let (calls, receiver) = mpsc::unbounded();
        (
            Self(Arc::new(InterceptorState {
                calls,
                database,
                clock,
                sent_messages: Default::default(),
                transactions: Default::default(),
                due_index: Default::default(),
            })),
            receiver,
        )
    }

    /// The SDK retries as on AWS, but without delay, and with a retry quota of its own.
    pub fn create_store(&self) -> Store {
        let retry_partition =
            RetryPartition::custom("interceptor").token_bucket(TokenBucket::unlimited());
        let config = EmbeddedDatabase::build_config(self.clone())
            .retry_config(RetryConfig::standard().with_max_attempts(3))
            .retry_partition(retry_partition.build())
            .sleep_impl(NoSleep)
            .timeout_config(TimeoutConfig::disabled())
            .identity_cache(IdentityCache::no_cache());
        let table = build_table_definition()["TableName"].as_str().unwrap().to_owned();
        Store::new(Client::from_conf(config.build()), table)
    }

    pub fn intercept_server(&self, service: Service, server: &Server) {
        let interceptor = self.clone();
        server.set_handler(move |request| {
            let interceptor = interceptor.clone();
            let (name, is_write) = classify_request(&request);
            async move {
                let response =
                    interceptor.intercept_call(service, &name, is_write, request.effect).await;
                response.unwrap_or_else(|failure| match failure {
                    Failure::Throttled => {
                        (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "20")]).into_response()
                    }
                    Failure::ServerError => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
                    Failure::Outage | Failure::Conflict => StatusCode::BAD_GATEWAY.into_response(),
                })
            }
        });
    }

    /// The messages that the queue has accepted since the last call, with their due times.
    pub fn take_sent_messages(&self) -> Vec<(Timestamp, Message)> {
        mem::take(&mut self.0.sent_messages.lock().unwrap())
    }

    /// The requests of the transactions that were committed since the last call.
    pub fn take_transactions(&self) -> Vec<String> {
        mem::take(&mut self.0.transactions.lock().unwrap())
    }

    /// While `is_stale`, a query of the due-task index returns its previous response.
    pub fn set_index_stale(&self, is_stale: bool) {
        self.0.due_index.lock().unwrap().is_stale = is_stale;
    }

    async fn intercept_call<T: Send + 'static>(
        &self,
        service: Service,
        name: &str,
        is_write: bool,
        effect: impl Future<Output = T> + Send + 'static,
    ) -> Result<T, Failure> {
        let (result_sender, result_receiver) = oneshot::channel();
        let (outcome_sender, outcome_receiver) = oneshot::channel();
        let effect = Box::pin(async move { drop(result_sender.send(effect.await)) });
        let name = format!("{service:?} {name}");
        let _ =
            self.0.calls.unbounded_send(Call { service, name, is_write, effect, outcome_sender });
        outcome_receiver.await.unwrap_or(Err(Failure::Outage))?;
        Ok(result_receiver.await.expect("the effect of a successful call must have run"))
    }

    fn send_table_request(&self, operation: &str, body: String) -> (u16, String) {
        let (status, mut response) = self.0.database.handle_request(operation, &body);
        if operation == "TransactWriteItems" && status == 200 {
            self.0.transactions.lock().unwrap().push(body);
        } else if operation == "Query" && body.contains("\"IndexName\"") {
            let request: Value = serde_json::from_str(&body).unwrap();
            let shard = request["ExpressionAttributeValues"][":shard"].to_string();
            let DueIndex { is_stale, last_responses } = &mut *self.0.due_index.lock().unwrap();
            match last_responses.get(&shard).filter(|_| *is_stale) {
                Some(last_response) => response = last_response.clone(),
                None => drop(last_responses.insert(shard, response.clone())),
            }
        }
        (status, response)
    }
}

/// Returns the request's name and whether it is a write. A refresh writes Argo CD's status.
fn classify_request(
    InterceptedRequest { request_line, body, .. }: &InterceptedRequest,
) -> (String, bool) {
    let path = mask_unstable_ids(request_line.split('?').next().unwrap());
    let is_mutation = || {
        let request: Value = serde_json::from_slice(body).unwrap();
        request["query"].as_str().unwrap().trim_start().starts_with("mutation")
    };
    match request_line.split(' ').next().unwrap() {
        _ if request_line.contains("refresh=") => (format!("{path} refresh"), true),
        "GET" | "HEAD" => (path, false),
        _ if path.ends_with("/graphql") && is_mutation() => (format!("{path} mutation"), true),
        _ if path.ends_with("/graphql") || path.ends_with("/git-upload-pack") => (path, false),
        _ => (path, true),
    }
}

impl HttpConnector for CallInterceptor {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let interceptor = self.clone();
        let (operation, body) = parse_request(&request);
        let effect = {
            let interceptor = interceptor.clone();
            let operation = operation.clone();
            let body = body.clone();
            async move { interceptor.send_table_request(&operation, body) }
        };
        HttpConnectorFuture::new(async move {
            let is_write = !matches!(&*operation, "GetItem" | "BatchGetItem" | "Query" | "Scan");
            let response =
                interceptor.intercept_call(Service::Table, &operation, is_write, effect).await;
            response
                .or_else(|failure| build_table_failure(&operation, &body, failure))
                .map(build_response)
        })
    }
}

fn build_table_failure(
    operation: &str,
    request: &str,
    failure: Failure,
) -> Result<(u16, String), ConnectorError> {
    let error = |name| json!({"__type": format!("com.amazonaws.dynamodb.v20120810#{name}")});
    let cancelled = |code| {
        let mut error = error("TransactionCanceledException");
        error["CancellationReasons"] = json!([{"Code": code}]);
        error
    };
    let (status, body) = match (failure, operation) {
        (Failure::Outage, _) => return Err(ConnectorError::other("no response".into(), None)),
        (Failure::ServerError, _) => (500, error("InternalServerError")),
        (Failure::Conflict, "TransactWriteItems") => (400, cancelled("TransactionConflict")),
        (Failure::Conflict, "UpdateItem" | "PutItem") => {
            (400, error("TransactionConflictException"))
        }
        (_, "TransactWriteItems") => (400, cancelled("ThrottlingError")),
        (_, "BatchGetItem") => {
            let request: Value = serde_json::from_str(request).unwrap();
            (200, json!({"Responses": {}, "UnprocessedKeys": request["RequestItems"]}))
        }
        _ => (400, error("ProvisionedThroughputExceededException")),
    };
    Ok((status, body.to_string()))
}

#[async_trait]
impl Queue for CallInterceptor {
    async fn send(
        &self,
        mut messages: Vec<Message>,
        delay: SignedDuration,
    ) -> Result<(), OperationError> {
        assert!(delay <= MAX_DELAY, "SQS would reject a delay of {delay:#}");
        // The scheduler lists tasks by shard, and a task's shard depends on the ports in its name.
        messages.sort_by_cached_key(|message| mask_unstable_ids(&format!("{message:?}")));
        let shared = self.0.clone();
        let effect = async move {
            let due_at = shared.clock.now() + delay;
            shared
                .sent_messages
                .lock()
                .unwrap()
                .extend(messages.into_iter().map(|message| (due_at, message)));
        };
        let result = self.intercept_call(Service::Queue, "SendMessage", true, effect).await;
        result.map_err(|_| OperationError::transient("no response from the queue"))
    }
}

impl fmt::Debug for CallInterceptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("CallInterceptor")
    }
}

#[derive(Debug)]
struct NoSleep;

impl AsyncSleep for NoSleep {
    fn sleep(&self, _: Duration) -> Sleep {
        Sleep::new(async {})
    }
}
