//! Request and response payloads of the `render` function, inline or stored in S3.

use std::sync::LazyLock;

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use reqwest::{Client, RequestBuilder, Response};
use serde::{Deserialize, Serialize};
use url::Url;

use crate::{
    clients::{Access, http},
    model::OperationError,
};

/// After base64 encoding, the request still fits Lambda's 6 MB payload limit.
const MAX_INLINE_BYTES: usize = 4 << 20;
/// Fits the largest tree, even if it is incompressible.
const MAX_STORED_BYTES: usize = 160 << 20;

/// A presigned URL. It has no `Debug`, as it is a credential.
#[derive(Serialize, Deserialize)]
pub struct PresignedUrl(pub Url);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum RenderPayload {
    /// In base64.
    Inline(String),
    Stored,
}

impl RenderPayload {
    pub async fn from_bytes(
        bytes: Vec<u8>,
        put_url: &PresignedUrl,
    ) -> Result<Self, OperationError> {
        if bytes.len() <= MAX_INLINE_BYTES {
            return Ok(Self::Inline(BASE64_STANDARD.encode(bytes)));
        }
        send_request(|client| client.put(put_url.0.clone()).body(bytes)).await.map(|_| Self::Stored)
    }

    pub async fn into_bytes(self, get_url: &PresignedUrl) -> Result<Bytes, OperationError> {
        match self {
            Self::Inline(text) => BASE64_STANDARD.decode(text).map(Bytes::from).map_err(|error| {
                OperationError::terminal(format!(
                    "the files to render are not valid base64: {error}"
                ))
            }),
            Self::Stored => {
                let response = send_request(|client| client.get(get_url.0.clone())).await?;
                http::read_limited_body(response, MAX_STORED_BYTES, "the render payload").await
            }
        }
    }
}

/// Errors are only logged: the bucket's lifecycle rule deletes objects after one day.
pub async fn delete_object(delete_url: PresignedUrl) {
    if let Err(error) = send_request(|client| client.delete(delete_url.0)).await {
        tracing::warn!(error = %error, "failed to delete a render payload; it will expire");
    }
}

async fn send_request(
    build_request: impl FnOnce(&Client) -> RequestBuilder,
) -> Result<Response, OperationError> {
    static CLIENT: LazyLock<Result<Client, OperationError>> =
        LazyLock::new(|| http::create_client(&Access::default()));
    let response =
        build_request(&CLIENT.clone()?).send().await.map_err(http::convert_transport_error)?;
    match response.status() {
        status if status.is_success() => Ok(response),
        status => {
            Err(OperationError::transient(format!("the stack's render bucket answered {status}")))
        }
    }
}
