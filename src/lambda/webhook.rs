//! `webhook`: deliveries through the Function URL, and ECR's events through EventBridge.

use aws_lambda_events::lambda_function_urls::LambdaFunctionUrlRequest;
use base64::{Engine as _, prelude::BASE64_STANDARD};
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{InvocationError, parse_event};
use crate::{
    engine::{Engine, WebhookResponse},
    model::OperationError,
    webhooks,
};

const EXPECTED_EVENTS: &str = "Function URL requests and ECR events";

#[derive(Deserialize)]
struct EventSource {
    source: Option<String>,
}

pub(super) async fn handle_event(engine: &Engine, event: &str) -> Result<Value, InvocationError> {
    if parse_event::<EventSource>(event, EXPECTED_EVENTS)?.source.as_deref() == Some("aws.ecr") {
        let event = webhooks::ecr::parse_event(&parse_event(event, EXPECTED_EVENTS)?);
        let event = event.map_err(|_| InvocationError::WrongEvent(EXPECTED_EVENTS))?;
        return Ok(json!(engine.handle_event("ecr", event).await.map_err(OperationError::from)?));
    }
    let WebhookResponse { status, body } =
        route_request(engine, parse_event(event, EXPECTED_EVENTS)?).await;
    Ok(json!({
        "statusCode": status.as_u16(),
        "headers": {"content-type": "application/json"},
        "body": body.to_string(),
        "isBase64Encoded": false,
    }))
}

async fn route_request(engine: &Engine, request: LambdaFunctionUrlRequest) -> WebhookResponse {
    let path = request.raw_path.unwrap_or_default();
    let receiver =
        match (request.request_context.http.method.as_deref(), path.strip_prefix("/hooks/")) {
            (Some("POST"), Some(receiver)) => receiver,
            (_, Some(_)) => {
                return WebhookResponse::from_error(StatusCode::METHOD_NOT_ALLOWED, "use POST");
            }
            (Some("GET"), None) if path == "/healthz" => {
                return WebhookResponse { status: StatusCode::OK, body: json!("ok") };
            }
            _ => {
                return WebhookResponse::from_error(
                    StatusCode::NOT_FOUND,
                    "webhooks go to /hooks/<receiver>",
                );
            }
        };
    let text = request.body.unwrap_or_default();
    let body =
        if request.is_base64_encoded { BASE64_STANDARD.decode(text) } else { Ok(text.into()) };
    let Ok(body) = body else {
        return WebhookResponse::from_error(
            StatusCode::BAD_REQUEST,
            "the body is not valid base64",
        );
    };
    let query = request.raw_query_string.unwrap_or_default();
    let request = webhooks::Request { headers: request.headers, query, body: body.into() };
    engine.handle_webhook(receiver, &request).await
}
