//! Reads request bodies. Senders are unauthenticated, so each body's size and upload time, and the
//! total memory, are bounded.

use std::time::Duration;

use axum::{
    body::{Body, Bytes, HttpBody},
    http::StatusCode,
};
use futures::TryStreamExt;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::timeout,
};

use crate::engine::WebhookResponse;

/// The total for the bodies of all in-flight requests on one port.
const MAX_BUFFERED_BYTES: usize = 32 << 20;
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(30);

pub struct BodyReader {
    max_body_bytes: usize,
    byte_permits: Semaphore,
}

impl BodyReader {
    pub fn new(max_body_bytes: usize) -> Self {
        Self { max_body_bytes, byte_permits: Semaphore::new(MAX_BUFFERED_BYTES) }
    }

    /// The body counts against `MAX_BUFFERED_BYTES` until the permit is dropped. Only received
    /// bytes count, so idle connections cannot starve other requests.
    pub async fn read(&self, body: Body) -> Result<(Bytes, SemaphorePermit<'_>), WebhookResponse> {
        let error_reply = WebhookResponse::from_error;
        let too_large_error = || {
            let message = format!("the body is over {} MiB", self.max_body_bytes >> 20);
            WebhookResponse::from_error(StatusCode::PAYLOAD_TOO_LARGE, message)
        };
        let acquire_permits = |byte_count: usize| {
            let message = "too many large requests are in progress; retry the request";
            let permit = u32::try_from(byte_count)
                .ok()
                .and_then(|n| self.byte_permits.try_acquire_many(n).ok());
            permit.ok_or_else(|| error_reply(StatusCode::SERVICE_UNAVAILABLE, message))
        };
        if body.size_hint().lower() > self.max_body_bytes as u64 {
            return Err(too_large_error());
        }
        let read_chunks = async {
            let mut buffer = Vec::new();
            let mut permits = acquire_permits(0)?;
            let to_read_error =
                |_| error_reply(StatusCode::BAD_REQUEST, "the request body is truncated");
            let mut chunks = body.into_data_stream().map_err(to_read_error);
            while let Some(chunk) = chunks.try_next().await? {
                if buffer.len() + chunk.len() > self.max_body_bytes {
                    return Err(too_large_error());
                }
                permits.merge(acquire_permits(chunk.len())?);
                buffer.extend_from_slice(&chunk);
            }
            Ok((buffer.into(), permits))
        };
        let to_timeout_error = |_| {
            let message = format!("timed out reading the body after {UPLOAD_TIMEOUT:?}");
            WebhookResponse::from_error(StatusCode::REQUEST_TIMEOUT, message)
        };
        timeout(UPLOAD_TIMEOUT, read_chunks).await.map_err(to_timeout_error)?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn bodies_share_and_release_buffer_capacity() {
        let reader = BodyReader::new(MAX_BUFFERED_BYTES);
        let buffered = reader.read(vec![0; MAX_BUFFERED_BYTES - 1].into()).await.unwrap();
        assert_eq!(reader.read("a".into()).await.unwrap().0, "a");
        assert_eq!(reader.read("ab".into()).await.unwrap_err().status, 503);
        drop(buffered);
        assert_eq!(reader.read("ab".into()).await.unwrap().0, "ab");
    }

    #[tokio::test]
    async fn body_without_length_is_rejected_at_limit() {
        let infinite_stream = futures::stream::repeat(Ok::<_, std::fmt::Error>(vec![0; 1000]));
        let error =
            BodyReader::new(1 << 20).read(Body::from_stream(infinite_stream)).await.unwrap_err();
        assert_eq!(error.body["error"], "the body is over 1 MiB");
    }
}
