//! Runs the compiled `towpath-lambda` behind the Runtime API, with a harness's table and queue.

#[allow(dead_code)]
#[path = "../../tests/e2e/aws/stack/runtime.rs"]
mod runtime;

use std::{
    fs,
    sync::{Arc, OnceLock},
    time::Duration,
};

use axum::{Router, extract::DefaultBodyLimit, http::HeaderMap, routing::post};
use fakes::{Server, installation::Installation, sts::Sts};
use http::StatusCode;
use jiff::Timestamp;
use serde_json::{Value, json};
use tempfile::TempDir;
use towpath::model::{Message, Worker};

pub use self::runtime::Function;
use crate::{
    harness, harness::TestHarness, installed, meter::MeteredTable, queue::Sqs,
    services::HOOK_HEADERS,
};

pub const FUNCTIONS: [&str; 5] = ["webhook", "reconcile", "promote", "schedule", "api"];
const ACCOUNT: &str = "123456789012";

fn format_function_arn(name: &str) -> String {
    format!("arn:aws:lambda:eu-west-1:{ACCOUNT}:function:{name}")
}

pub struct Stack {
    pub aws: Server,
    /// The CLI, as an admin of this stack.
    pub cli: Installation,
    functions: Vec<Arc<Function>>,
    queue: Arc<Sqs>,
    _sts: Sts,
    _logs: TempDir,
}

impl Stack {
    pub async fn start(harness: &TestHarness) -> Self {
        let table = harness.table.clone();
        let queue = harness.queue.clone();
        let api = Arc::<OnceLock<std::sync::Weak<Function>>>::default();
        let api_handle = api.clone();
        let invoke = async move |event: String| {
            let api = api_handle.get().unwrap().upgrade().unwrap();
            api.invoke(event).await.unwrap().to_string()
        };
        let routes = Router::new()
            .route("/2015-03-31/functions/towpath-api/invocations", post(invoke))
            .route(
                "/",
                post(move |headers, body| {
                    handle_aws_request(table.clone(), queue.clone(), headers, body)
                }),
            )
            .layer(DefaultBodyLimit::disable());
        let aws = Server::start(|_| routes).await;
        let sts = Sts::start(Timestamp::now).await;
        let credentials = sts.issue_keys(&format!("arn:aws:iam::{ACCOUNT}:user/admin"));
        let variables = [
            ("AWS_REGION", "eu-west-1"),
            ("AWS_ACCESS_KEY_ID", &credentials.id),
            ("AWS_SECRET_ACCESS_KEY", &credentials.secret),
            ("AWS_EC2_METADATA_DISABLED", "true"),
            ("AWS_ENDPOINT_URL", &aws.url()),
            ("AWS_ENDPOINT_URL_STS", &sts.server().url()),
            ("AWS_LAMBDA_FUNCTION_NAME", "towpath"),
            ("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", "256"),
            ("AWS_LAMBDA_FUNCTION_VERSION", "$LATEST"),
            ("TOWPATH_STACK", "towpath"),
            ("TOWPATH_TABLE", "towpath"),
            ("TOWPATH_RECONCILE_QUEUE", "reconcile"),
            ("TOWPATH_PROMOTE_QUEUE", "promote"),
            ("TOWPATH_RENDER_BUCKET", "render"),
            ("TOWPATH_POLL_INTERVAL", "1m"),
            ("TOWPATH_PARTITION", "aws"),
            ("TOWPATH_ACCOUNT", ACCOUNT),
            ("TOWPATH_ADMINS", "user/admin"),
        ]
        .map(|(name, value)| (name.to_owned(), value.to_owned()));
        let mut cli = installed::create_cli();
        let logs = TempDir::new().unwrap();
        variables.iter().for_each(|(name, value)| cli.set_env_var(name, value));
        let create_function = |name: &str| {
            let function_variable = ("TOWPATH_FUNCTION".to_owned(), name.to_owned());
            let variables = variables.iter().cloned().chain([function_variable]).collect();
            let log = logs.path().join(name);
            Arc::new(Function::new(name.to_owned(), variables, Duration::from_mins(2), log))
        };
        let functions = FUNCTIONS.map(create_function).to_vec();
        let stack =
            Self { aws, cli, functions, queue: harness.queue.clone(), _sts: sts, _logs: logs };
        api.set(Arc::downgrade(stack.get_function("api"))).unwrap();
        stack
    }

    pub fn get_function(&self, name: &str) -> &Arc<Function> {
        self.functions.iter().find(|function| function.name == name).unwrap()
    }

    pub async fn invoke_schedule(&self) {
        let mut event = parse_json(include_str!("../../events/triggers/schedule.json"));
        event["time"] = json!(Timestamp::now());
        self.get_function("schedule").invoke(event).await.unwrap();
    }

    /// Invokes the workers with all due messages, in batches of up to ten.
    pub async fn drain_queue(&self) {
        let to_record = |(id, message): (usize, &Message)| {
            let body = serde_json::to_string(message).unwrap();
            json!({"eventSource": "aws:sqs", "messageId": id.to_string(), "body": body})
        };
        let mut is_busy = true;
        while std::mem::take(&mut is_busy) {
            for (name, worker) in [("reconcile", Worker::Reconcile), ("promote", Worker::Promote)] {
                let batch = self.queue.take_due(10, |message| message.get_worker() == worker);
                if !batch.is_empty() {
                    let records: Vec<_> = batch.iter().enumerate().map(to_record).collect();
                    let response =
                        self.get_function(name).invoke(json!({"Records": records})).await;
                    assert_eq!(response.unwrap()["batchItemFailures"], json!([]));
                    is_busy = true;
                }
            }
        }
    }
}

pub async fn deliver_webhook(webhook: &Function, notification: &[u8]) {
    let mut event = parse_json(include_str!("../../events/triggers/function-url.json"));
    event["rawPath"] = json!("/hooks/registry");
    event["headers"] = HOOK_HEADERS.into_iter().collect();
    event["body"] = json!(String::from_utf8_lossy(notification));
    event["isBase64Encoded"] = json!(false);
    assert_eq!(webhook.invoke(event).await.unwrap()["statusCode"], 202);
}

fn parse_json(json: &str) -> Value {
    serde_json::from_str(json).unwrap()
}

async fn handle_aws_request(
    table: MeteredTable,
    queue: Arc<Sqs>,
    headers: HeaderMap,
    body: String,
) -> (StatusCode, String) {
    let operation = headers["x-amz-target"].to_str().unwrap().rsplit('.').next().unwrap();
    let response = match operation {
        "GetSecretValue" => {
            json!({"SecretString": harness::get_secret(parse_json(&body)["SecretId"].as_str().unwrap())})
        }
        "SendMessageBatch" => {
            for entry in parse_json(&body)["Entries"].as_array().unwrap() {
                let message = serde_json::from_str(entry["MessageBody"].as_str().unwrap());
                queue.add(message.unwrap(), entry["DelaySeconds"].as_i64().unwrap_or(0));
            }
            json!({"Successful": [], "Failed": []})
        }
        _ => {
            let (status, response) = table.handle_request(operation.to_owned(), body).await;
            return (StatusCode::from_u16(status).unwrap(), response);
        }
    };
    table.meter.simulate_latency().await;
    (StatusCode::OK, response.to_string())
}

/// Returns the highest peak resident set size among running processes of `function`, in megabytes.
pub fn read_peak_memory_mb(function: &str) -> usize {
    let read_peak = |process: fs::DirEntry| {
        let status = fs::read_to_string(process.path().join("status")).ok()?;
        let read_field = |name: &str| -> Option<usize> {
            status.split_once(name)?.1.split_whitespace().next()?.parse().ok()
        };
        read_field("PPid:").filter(|parent| *parent == std::process::id() as usize)?;
        let variables = fs::read_to_string(process.path().join("environ")).ok()?;
        read_field("VmHWM:")
            .filter(|_| variables.contains(&format!("TOWPATH_FUNCTION={function}\0")))
    };
    let peaks = fs::read_dir("/proc").unwrap().flatten().filter_map(read_peak);
    peaks.max().unwrap_or_else(|| panic!("no running process for {function}")).div_ceil(1024)
}
