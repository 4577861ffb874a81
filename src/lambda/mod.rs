//! The AWS Lambda functions. An invocation payload can be forged, so each function has its own
//! role and accepts only its own event type.

mod api;
mod config;
mod render;
mod schedule;
mod telemetry;
mod webhook;
mod worker;

use std::{env, process::ExitCode, sync::Arc, time::Duration};

use jiff::{SignedDuration, Timestamp};
use lambda_runtime::{Diagnostic, LambdaEvent, service_fn};
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};
use tracing::{Instrument, error, info_span};

pub use self::api::Authenticator;
use crate::{
    engine::Engine,
    model::{OperationError, Worker},
    render::Renderer,
};

pub enum Function {
    Webhook(Arc<Engine>),
    Worker(Arc<Engine>, Worker),
    /// With the poll interval.
    Schedule(Arc<Engine>, SignedDuration),
    Api(Arc<Engine>, Box<Authenticator>),
    Render(Arc<dyn Renderer>),
}

/// An error that is reported to Lambda as a function error.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum InvocationError {
    /// Describes the expected events. The event is omitted, as it may contain a token.
    #[error("this function takes only {0}")]
    WrongEvent(&'static str),
    #[error(transparent)]
    Operation(#[from] OperationError),
}

impl From<InvocationError> for Diagnostic {
    fn from(error: InvocationError) -> Self {
        let error_type = if matches!(error, InvocationError::Operation(_)) {
            "Unavailable"
        } else {
            "WrongEvent"
        };
        Self { error_type: error_type.to_owned(), error_message: error.to_string() }
    }
}

impl Function {
    /// Handles one JSON `event` within `remaining_time`.
    pub async fn invoke(
        &self,
        event: &str,
        remaining_time: SignedDuration,
    ) -> Result<Value, InvocationError> {
        match self {
            Self::Webhook(engine) => webhook::handle_event(engine, event).await,
            Self::Worker(engine, worker) => {
                worker::handle_event(engine, *worker, event, remaining_time).await
            }
            Self::Schedule(engine, poll_interval) => {
                schedule::handle_event(engine, *poll_interval, event).await
            }
            Self::Api(engine, authenticator) => {
                Ok(api::handle_event(engine, authenticator, event, remaining_time).await)
            }
            Self::Render(renderer) => render::handle_event(&**renderer, event).await,
        }
    }
}

fn parse_event<'a, T: Deserialize<'a>>(
    event: &'a str,
    expected_events: &'static str,
) -> Result<T, InvocationError> {
    serde_json::from_str(event).map_err(|_| InvocationError::WrongEvent(expected_events))
}

pub async fn main() -> ExitCode {
    telemetry::init_telemetry(env::var("TOWPATH_STACK").unwrap_or_default());
    let function = match config::load_function(&|name| env::var(name).ok()).await {
        Ok(function) => function,
        Err(reason) => {
            error!(error = reason, "could not start");
            report_init_error(&reason).await;
            return ExitCode::FAILURE;
        }
    };
    let function = &function;
    let handler = |LambdaEvent { payload, context }: LambdaEvent<Box<RawValue>>| async move {
        let now = Timestamp::now().as_millisecond();
        let remaining_time = SignedDuration::from_millis(context.deadline.cast_signed() - now);
        let span = info_span!("invocation", id = context.request_id);
        function.invoke(payload.get(), remaining_time).instrument(span).await
    };
    if let Err(error) = lambda_runtime::run(service_fn(handler)).await {
        error!(error, "the Lambda runtime loop failed");
    }
    ExitCode::FAILURE
}

/// Reports the error to the runtime API. Otherwise a caller sees only that the process exited.
async fn report_init_error(reason: &str) -> Option<()> {
    let runtime = env::var("AWS_LAMBDA_RUNTIME_API").ok()?;
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().ok()?;
    let request = client.post(format!("http://{runtime}/2018-06-01/runtime/init/error"));
    let report = json!({"errorType": "Runtime.CouldNotStart", "errorMessage": reason});
    request.timeout(Duration::from_secs(2)).json(&report).send().await.ok().map(drop)
}
