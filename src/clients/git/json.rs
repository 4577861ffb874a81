//! A response from a Git host's JSON API.

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{
    clients::http::{Redactor, build_status_error},
    model::OperationError,
};

/// A longer error body is not parsed, as its parsed form could be many times larger.
const MAX_ERROR_BYTES: usize = 1 << 20;

pub struct JsonResponse {
    pub service: &'static str,
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub redactor: Redactor,
}

impl JsonResponse {
    /// Returns the body, or an error with the service's message if the status is not 2xx.
    pub fn into_bytes(self) -> Result<Bytes, OperationError> {
        if self.status.is_success() {
            return Ok(self.body);
        }
        let body_prefix = &self.body[..self.body.len().min(MAX_ERROR_BYTES)];
        let json: Value = serde_json::from_slice(body_prefix).unwrap_or_default();
        let details = match self.status {
            // Gitea echoes the rejected token in the body.
            StatusCode::UNAUTHORIZED => vec!["check the Connection's authSecret"],
            _ => collect_error_messages(&json),
        };
        let summary = format!("{} answered {}", self.service, self.status);
        let message = [vec![&*summary], details].concat().join(": ");
        Err(self.redactor.redact_error(build_status_error(self.status, &self.headers, message)))
    }

    pub fn parse_json<T: DeserializeOwned>(self) -> Result<T, OperationError> {
        let service = self.service;
        let redactor = self.redactor.clone();
        serde_json::from_slice(&self.into_bytes()?)
            .map_err(|error| redactor.redact_error(build_unexpected_response_error(service, error)))
    }
}

pub fn build_unexpected_response_error(service: &str, error: serde_json::Error) -> OperationError {
    OperationError::transient(format!("{service} returned an unexpected response: {error}"))
}

fn collect_error_messages(json: &Value) -> Vec<&str> {
    match json {
        Value::String(text) => vec![text],
        Value::Array(items) => items.iter().flat_map(collect_error_messages).collect(),
        Value::Object(fields) => {
            let error_fields =
                ["message", "error", "errors"].into_iter().filter_map(|key| fields.get(key));
            error_fields.flat_map(collect_error_messages).collect()
        }
        _ => Vec::new(),
    }
}

/// Percent-encodes `text` for use as one path segment or query value.
pub fn encode_url_component(text: impl ToString) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    utf8_percent_encode(&text.to_string(), RESERVED).to_string()
}
