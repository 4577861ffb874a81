//! HTTP routes for the webhook and command handlers.

use std::sync::Arc;

use axum::{
    Json, Router,
    body::Body,
    extract::{Path, RawQuery},
    http::{HeaderMap, StatusCode, header::AUTHORIZATION},
    routing::{get, post},
};
use subtle::ConstantTimeEq;

use super::body::BodyReader;
use crate::{
    api_client::EXECUTION_TIMEOUT,
    engine::{Caller, Engine, MAX_WEBHOOK_BYTES},
    model::{ApiError, CommandResponse, ErrorCode, MAX_INPUT_BYTES, Request},
    webhooks,
};

pub fn build_webhook_router(engine: Arc<Engine>) -> Router {
    let body_reader = Arc::new(BodyReader::new(MAX_WEBHOOK_BYTES));
    let handle_webhook =
        async move |Path(receiver): Path<String>, RawQuery(query), headers, body: Body| {
            run_detached(async move {
                let reply = match body_reader.read(body).await {
                    Ok((body, _permit)) => {
                        let query = query.unwrap_or_default();
                        engine
                            .handle_webhook(&receiver, &webhooks::Request { headers, query, body })
                            .await
                    }
                    Err(error) => error,
                };
                (reply.status, Json(reply.body))
            })
            .await
        };
    Router::new().route("/hooks/{receiver}", post(handle_webhook)).route("/healthz", get("ok\n"))
}

pub fn build_command_router(engine: Arc<Engine>, token: String) -> Router {
    let expected = format!("Bearer {token}");
    // JSON escapes make a manifest longer than its text.
    let body_reader = Arc::new(BodyReader::new(3 * MAX_INPUT_BYTES));
    let error_response = |status, code, message: &str| {
        (status, Json(CommandResponse::Error(ApiError::new(code, message))))
    };
    let handle_command = async move |headers: HeaderMap, body: Body| {
        let actual = headers.get(AUTHORIZATION).map_or(&[][..], |value| value.as_bytes());
        if !bool::from(actual.ct_eq(expected.as_bytes())) {
            let message = "invalid bearer token; use the one in the data directory's token.json";
            return Ok(error_response(
                StatusCode::UNAUTHORIZED,
                ErrorCode::Unauthenticated,
                message,
            ));
        }
        run_detached(async move {
            let response = match body_reader.read(body).await {
                Ok((body, _permit)) => match Request::from_json(&body) {
                    Ok(request) => {
                        engine
                            .handle_command(&Caller::TokenHolder, &request, EXECUTION_TIMEOUT)
                            .await
                    }
                    Err(error) => CommandResponse::Error(error),
                },
                Err(error) => {
                    let message = error.body["error"].as_str().unwrap_or_default();
                    return error_response(error.status, ErrorCode::InvalidRequest, message);
                }
            };
            (StatusCode::OK, Json(response))
        })
        .await
    };
    Router::new().route("/", post(handle_command))
}

/// Runs `handler` as a separate task, so that a client disconnect does not cancel it.
async fn run_detached<T: Send + 'static>(
    handler: impl Future<Output = T> + Send + 'static,
) -> Result<T, StatusCode> {
    tokio::spawn(handler).await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
}
