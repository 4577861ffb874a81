//! Shared HTTP client behavior: timeouts, redirects, size limits and status classification.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http::{HeaderMap, StatusCode, header::RETRY_AFTER};
use jiff::{SignedDuration, Timestamp, fmt::rfc2822};
use reqwest::{Certificate, Client, ClientBuilder, RequestBuilder, Response, redirect};
use url::{Host, Url};

use super::Access;
pub use super::redact::Redactor;
use crate::model::OperationError;

pub const USER_AGENT: &str = concat!("towpath/", env!("CARGO_PKG_VERSION"));
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

/// reqwest drops `Authorization` when a redirect leaves the origin, so credentials go in that
/// header and no other.
pub fn create_client_builder(access: &Access) -> Result<ClientBuilder, OperationError> {
    let builder = Client::builder()
        .user_agent(USER_AGENT)
        .connect_timeout(CONNECT_TIMEOUT)
        .timeout(REQUEST_TIMEOUT)
        .redirect(redirect::Policy::limited(5));
    let Some(pem) = &access.ca_pem else {
        return Ok(builder);
    };
    match Certificate::from_pem_bundle(pem.as_bytes()) {
        Ok(certificates) if !certificates.is_empty() => Ok(builder.tls_certs_merge(certificates)),
        _ => Err(OperationError::transient(
            "the Connection's certSecret contains no PEM certificate",
        )),
    }
}

pub fn create_client(access: &Access) -> Result<Client, OperationError> {
    create_client_builder(access)?.build().map_err(convert_transport_error)
}

/// Returns a response of any status, with a [`Redactor`] in its extensions.
pub async fn send_request(request: RequestBuilder) -> Result<Response, OperationError> {
    let (client, request) = request.build_split();
    let request = request.map_err(convert_transport_error)?;
    let redactor = Redactor::new(request.headers());
    let response = client.execute(request).await;
    let mut response =
        response.map_err(|error| redactor.redact_error(convert_transport_error(error)))?;
    response.extensions_mut().insert(redactor);
    Ok(response)
}

/// For a request that received no response. The URL is omitted, as its query may be signed.
pub fn convert_transport_error(error: reqwest::Error) -> OperationError {
    let host = error.url().map(|url| url.origin().ascii_serialization());
    let cause = get_root_cause(&error.without_url());
    match host {
        Some(host) => OperationError::transient(format!("could not reach {host}: {cause}")),
        None => OperationError::transient(cause),
    }
}

pub fn get_root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    chain.last().map_or_default(ToString::to_string)
}

/// Reads a body of at most `limit` bytes. `description` names it in the error.
pub async fn read_limited_body(
    mut response: Response,
    limit: usize,
    description: &str,
) -> Result<Bytes, OperationError> {
    if response.content_length().is_some_and(|length| length > limit as u64) {
        return Err(build_size_limit_error(description, limit));
    }
    let mut body = BytesMut::new();
    while let Some(chunk) = response.chunk().await.map_err(convert_transport_error)? {
        if body.len() + chunk.len() > limit {
            return Err(build_size_limit_error(description, limit));
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body.freeze())
}

pub fn build_size_limit_error(description: &str, limit: usize) -> OperationError {
    OperationError::terminal(format!(
        "{description} is larger than the limit of {} MiB",
        limit >> 20
    ))
}

/// Classifies an unexpected `status`. A 401 is transient, as a secret can be rotated.
pub fn build_status_error(
    status: StatusCode,
    headers: &HeaderMap,
    message: String,
) -> OperationError {
    match (status.as_u16(), parse_retry_after(headers)) {
        (429, delay) => OperationError::rate_limited(
            format!("rate limited: {message}"),
            delay.unwrap_or(SignedDuration::from_mins(1)),
        ),
        (500.., Some(delay)) => OperationError::rate_limited(message, delay),
        (401 | 408 | 500.., _) => OperationError::transient(message),
        _ => OperationError::terminal(message),
    }
}

/// Parses `Retry-After` as seconds or a date, clamped to between one second and six hours.
pub fn parse_retry_after(headers: &HeaderMap) -> Option<SignedDuration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    let delay = match text.parse() {
        Ok(seconds) => SignedDuration::from_secs(seconds),
        Err(_) => Timestamp::now().duration_until(rfc2822::parse(text).ok()?.timestamp()),
    };
    Some(delay.clamp(SignedDuration::from_secs(1), SignedDuration::from_hours(6)))
}

pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(ip_address)) => ip_address.is_loopback(),
        Some(Host::Ipv6(ip_address)) => ip_address.is_loopback(),
        None => false,
    }
}
