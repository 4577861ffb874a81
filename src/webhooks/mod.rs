//! Authenticates webhook requests and parses them into hints about which resources to reload.
//!
//! Payloads are never trusted and only trigger a reload, so a redundant hint costs one listing and
//! a missing hint costs one poll interval. An authenticated but irrelevant event is not an error:
//! some senders block all later events until the current one is accepted.

mod acr;
mod argocd;
mod artifactory;
mod auth;
mod distribution;
mod dockerhub;
pub mod ecr;
mod event;
mod generic;
mod gitea;
mod github;
mod gitlab;
mod harbor;
mod quay;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

use bytes::Bytes;
use http::HeaderMap;
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use url::form_urlencoded;

use self::auth::Secret;
pub use self::event::{Event, Hint, MAX_HINTS};
use crate::model::Sender;

/// Does not implement `Debug`, because `headers` and `query` may contain the secret.
#[derive(Clone, Default)]
pub struct Request {
    pub headers: HeaderMap,
    /// The raw query string, without the `?`.
    pub query: String,
    pub body: Bytes,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum WebhookError {
    #[error("the signature or token is invalid or missing")]
    Unauthenticated,
    #[error("{0}")]
    Malformed(String),
}

/// Authenticates `request` before parsing it.
pub fn parse_delivery(
    sender: Sender,
    secret: &SecretString,
    request: &Request,
) -> Result<Event, WebhookError> {
    let secret = &Secret::new(secret.expose_secret()).ok_or(WebhookError::Unauthenticated)?;
    let has_token = || secret.is_token_in(request);
    let (is_authenticated, parse): (bool, fn(&Request) -> _) = match sender {
        Sender::GitHub => (github::is_authenticated(secret, request), github::parse),
        Sender::Gitea => (gitea::is_authenticated(secret, request), gitea::parse),
        Sender::GitLab => (gitlab::is_authenticated(secret, request), gitlab::parse),
        Sender::Harbor => (harbor::is_authenticated(secret, request), harbor::parse),
        Sender::Artifactory => (artifactory::is_authenticated(secret, request), artifactory::parse),
        Sender::Distribution => (has_token(), distribution::parse),
        Sender::DockerHub => (has_token(), dockerhub::parse),
        Sender::Quay => (has_token(), quay::parse),
        Sender::Acr => (has_token(), acr::parse),
        Sender::ArgoCd => (has_token(), argocd::parse),
        Sender::Generic => (has_token(), generic::parse),
    };
    if !is_authenticated {
        return Err(WebhookError::Unauthenticated);
    }
    parse(request)
}

impl Request {
    fn get_header(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.headers.get(name)?.as_bytes()).ok()
    }

    /// Returns the event type that a Git host sends in `header`.
    fn get_event_name(&self, header: &str) -> Result<&str, WebhookError> {
        let build_missing_error =
            || WebhookError::Malformed(format!("the {header} header is missing"));
        self.get_header(header).ok_or_else(build_missing_error)
    }

    /// `+` is not decoded as a space, because users put unescaped base64 tokens in URLs.
    fn get_query_parameter(&self, name: &str) -> Option<String> {
        let query = self.query.replace('+', "%2B");
        let mut pairs = form_urlencoded::parse(query.as_bytes());
        pairs.find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
    }

    /// The body, or the `payload` field of a form. `curl -d` labels JSON as form data, so the
    /// content type cannot distinguish them.
    fn get_payload(&self) -> Cow<'_, [u8]> {
        if !self.body.starts_with(b"payload=") {
            return Cow::Borrowed(&self.body);
        }
        let field = form_urlencoded::parse(&self.body).next();
        Cow::Owned(field.map_or_default(|(_, json)| json.into_owned().into_bytes()))
    }

    fn parse_json<T: DeserializeOwned>(&self) -> Result<T, WebhookError> {
        Ok(serde_json::from_slice(&self.get_payload())?)
    }
}

/// The error is stored, so serde messages that quote values from the body are replaced.
impl From<serde_json::Error> for WebhookError {
    fn from(error: serde_json::Error) -> Self {
        let line = error.line();
        let column = error.column();
        Self::Malformed(match error.to_string() {
            _ if !error.is_data() => format!("the body is not JSON (line {line}, column {column})"),
            message if message.starts_with("missing field") => {
                format!("the body does not match the sender's schema: {message}")
            }
            _ => format!(
                "the body does not match the sender's schema (line {line}, column {column})"
            ),
        })
    }
}
