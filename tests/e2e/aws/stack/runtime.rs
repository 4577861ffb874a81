//! Emulates the Lambda Runtime API. Processes start on demand, handle one invocation at a time,
//! are suspended between invocations, and are killed at the deadline.

use std::{
    collections::BTreeMap,
    fs,
    fs::File,
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use axum::{
    Router,
    extract::{Path, State},
    routing::{get, post},
};
use bytes::Bytes;
use fakes::Server;
use http::StatusCode;
use jiff::Timestamp;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::{
    process::{Child, Command},
    sync::{Notify, mpsc},
};

const MAX_PAYLOAD_BYTES: usize = 6 << 20;

/// `Err` holds the payload of a function error.
pub type InvocationResult = Result<Value, Value>;

fn build_error(error_type: &str) -> InvocationResult {
    Err(json!({"errorType": error_type, "errorMessage": error_type}))
}

pub struct Function {
    pub name: String,
    pub variables: BTreeMap<String, String>,
    timeout: Duration,
    log_path: PathBuf,
    idle_sandboxes: Mutex<Vec<Sandbox>>,
    kill_signal: Notify,
    kill_count: AtomicUsize,
}

struct Sandbox {
    process: Child,
    events: mpsc::Sender<Bytes>,
    outcomes: mpsc::Receiver<InvocationResult>,
    _api: Server,
}

struct RuntimeApi {
    arn: String,
    timeout: Duration,
    events: tokio::sync::Mutex<mpsc::Receiver<Bytes>>,
    outcomes: mpsc::Sender<InvocationResult>,
    current_request_id: Mutex<String>,
}

impl Function {
    pub fn new(
        name: String,
        variables: BTreeMap<String, String>,
        timeout: Duration,
        log_path: PathBuf,
    ) -> Self {
        Self {
            name,
            variables,
            timeout,
            log_path,
            idle_sandboxes: Default::default(),
            kill_signal: Default::default(),
            kill_count: Default::default(),
        }
    }

    /// Returns a copy of the function with `variables` as its environment.
    pub fn with_variables(&self, variables: BTreeMap<String, String>) -> Self {
        Self::new(self.name.clone(), variables, self.timeout, self.log_path.clone())
    }

    pub async fn invoke(&self, event: impl ToString) -> InvocationResult {
        let event = event.to_string();
        if event.len() > MAX_PAYLOAD_BYTES {
            return build_error("RequestTooLargeException");
        }
        let warm_sandbox = self.idle_sandboxes.lock().unwrap().pop();
        let mut sandbox = match warm_sandbox {
            Some(sandbox) => sandbox,
            None => self.start_sandbox().await,
        };
        sandbox.send_signal(Signal::CONT);
        sandbox.events.send(event.into()).await.unwrap();
        // Dropping a sandbox sends SIGKILL.
        let outcome = tokio::select! {
            biased;
            outcome = sandbox.outcomes.recv() => outcome.unwrap(),
            _ = sandbox.process.wait() => return build_error("Runtime.ExitError"),
            () = self.kill_signal.notified() => {
                self.kill_count.fetch_add(1, Ordering::Relaxed);
                return build_error("Runtime.ExitError");
            }
            () = tokio::time::sleep(self.timeout) => return build_error("Sandbox.Timedout"),
        };
        if outcome
            .as_ref()
            .err()
            .is_none_or(|error| !error["errorType"].to_string().contains("Runtime."))
        {
            sandbox.send_signal(Signal::STOP);
            self.idle_sandboxes.lock().unwrap().push(sandbox);
        }
        outcome
    }

    /// Sends SIGKILL to every process that is handling an invocation.
    pub fn kill_active_sandboxes(&self) {
        self.kill_signal.notify_waiters();
    }

    pub fn get_kill_count(&self) -> usize {
        self.kill_count.load(Ordering::Relaxed)
    }

    pub fn read_log(&self) -> String {
        fs::read_to_string(&self.log_path).unwrap_or_default()
    }

    async fn start_sandbox(&self) -> Sandbox {
        let (events, event_receiver) = mpsc::channel(1);
        let (outcome_sender, outcomes) = mpsc::channel(1);
        let api = Arc::new(RuntimeApi {
            arn: super::format_function_arn(&self.name),
            timeout: self.timeout,
            events: event_receiver.into(),
            outcomes: outcome_sender,
            current_request_id: Mutex::default(),
        });
        let routes = Router::new()
            .route("/invocation/next", get(handle_next_invocation))
            .route("/invocation/{id}/{result}", post(handle_invocation_result))
            .route("/init/error", post(handle_init_error))
            .with_state(api);
        let server = Server::start(|_| Router::new().nest("/2018-06-01/runtime", routes)).await;
        let log_file = File::options().create(true).append(true).open(&self.log_path).unwrap();
        let process = Command::new(env!("CARGO_BIN_EXE_towpath-lambda"))
            .env_clear()
            .envs(&self.variables)
            .env("AWS_LAMBDA_RUNTIME_API", server.address().to_string())
            .stderr(log_file.try_clone().unwrap())
            .stdout(log_file)
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        Sandbox { process, events, outcomes, _api: server }
    }
}

impl Sandbox {
    fn send_signal(&self, signal: Signal) {
        let id = self.process.id().and_then(|id| Pid::from_raw(id.cast_signed()));
        kill_process(id.unwrap(), signal).unwrap();
    }
}

async fn handle_next_invocation(
    State(api): State<Arc<RuntimeApi>>,
) -> Result<([(&'static str, String); 4], Bytes), ()> {
    let event = api.events.lock().await.recv().await.ok_or(())?;
    let id = uuid::Uuid::new_v4().to_string();
    api.current_request_id.lock().unwrap().clone_from(&id);
    let deadline = (Timestamp::now() + api.timeout).as_millisecond();
    let headers = [
        ("lambda-runtime-aws-request-id", id),
        ("lambda-runtime-deadline-ms", deadline.to_string()),
        ("lambda-runtime-invoked-function-arn", api.arn.clone()),
        ("lambda-runtime-trace-id", "Root=1-70e3a1b0-0123456789abcdef01234567;Sampled=0".into()),
    ];
    Ok((headers, event))
}

async fn handle_invocation_result(
    State(api): State<Arc<RuntimeApi>>,
    Path((id, result)): Path<(String, String)>,
    body: Bytes,
) -> StatusCode {
    if std::mem::take(&mut *api.current_request_id.lock().unwrap()) != id {
        return StatusCode::BAD_REQUEST;
    }
    let json = serde_json::from_slice(&body).unwrap();
    let (outcome, status) = match result.as_str() {
        _ if body.len() > MAX_PAYLOAD_BYTES => {
            (build_error("Function.ResponseSizeTooLarge"), StatusCode::PAYLOAD_TOO_LARGE)
        }
        "response" => (Ok(json), StatusCode::ACCEPTED),
        "error" => (Err(json), StatusCode::ACCEPTED),
        _ => return StatusCode::NOT_FOUND,
    };
    drop(api.outcomes.send(outcome).await);
    status
}

async fn handle_init_error(State(api): State<Arc<RuntimeApi>>, body: Bytes) -> StatusCode {
    drop(api.outcomes.send(Err(serde_json::from_slice(&body).unwrap())).await);
    StatusCode::ACCEPTED
}
