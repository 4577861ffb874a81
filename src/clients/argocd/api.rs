//! Sends requests to `/api/v1` and classifies Argo CD's error responses.

use http::{Method, StatusCode};
use reqwest::{Client, RequestBuilder, Response, redirect};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use super::MAX_APPLICATION_BYTES;
use crate::{
    clients::{
        Access, Credential,
        http::{
            Redactor, build_status_error, convert_transport_error, create_client_builder,
            read_limited_body, send_request,
        },
    },
    model::{AppName, OperationError, redact_helm_parameters},
};

const MAX_ERROR_BYTES: usize = 1 << 20;

/// Argo CD renders manifests to validate a patch and resolves revisions to accept a sync. If a
/// dependency is unreachable it still returns 400, so only the message identifies an outage.
const OUTAGE_PATTERNS: [&str; 17] = [
    "code = Unavailable",
    "code = DeadlineExceeded",
    "deadline exceeded",
    "Failed to fetch default",
    "connection refused",
    "Couldn't connect to server",
    "returned error: 5",
    "connection reset",
    "no such host",
    "i/o timeout",
    "timeout after",
    "Timeout exceeded",
    "status code: 429",
    "status code: 5",
    "Bad Gateway",
    "Service Unavailable",
    "Too Many Requests",
];

#[derive(Debug, Clone)]
pub(super) struct Api {
    client: Client,
    /// Without a trailing slash.
    base_url: String,
    token: Option<SecretString>,
}

/// A gRPC status code. Several share one HTTP status.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
pub(super) struct GrpcCode(u32);

impl GrpcCode {
    const UNKNOWN: Self = Self(2);
    const INVALID_ARGUMENT: Self = Self(3);
    const FAILED_PRECONDITION: Self = Self(9);
    pub const NOT_FOUND: Self = Self(5);
    pub const PERMISSION_DENIED: Self = Self(7);
    const ABORTED: Self = Self(10);
    const UNAUTHENTICATED: Self = Self(16);
}

#[derive(Debug)]
pub(super) struct RequestError {
    /// `None` if there was no response, or it did not come from Argo CD.
    code: Option<GrpcCode>,
    error: OperationError,
}

impl From<OperationError> for RequestError {
    fn from(error: OperationError) -> Self {
        Self { code: None, error }
    }
}

impl RequestError {
    pub fn code(&self) -> Option<GrpcCode> {
        self.code
    }

    pub fn message_contains(&self, pattern: &str) -> bool {
        self.code.is_some() && self.error.message.contains(pattern)
    }

    /// Whether a render request failed because of the manifests rather than an outage.
    pub fn is_input_error(&self) -> bool {
        let codes = [
            GrpcCode::UNKNOWN,
            GrpcCode::INVALID_ARGUMENT,
            GrpcCode::FAILED_PRECONDITION,
            GrpcCode::NOT_FOUND,
        ];
        self.code.is_some_and(|code| codes.contains(&code))
            && !OUTAGE_PATTERNS.iter().any(|pattern| self.message_contains(pattern))
    }

    pub fn into_inner(self) -> OperationError {
        self.error
    }

    /// `action` is the Argo CD RBAC action that was attempted.
    pub fn into_operation_error(mut self, action: &str, app: &AppName) -> OperationError {
        if self.code == Some(GrpcCode::PERMISSION_DENIED)
            && self.message_contains("permission denied")
        {
            self.error.message =
                format!("permission denied; give the token's role `applications, {action}` on it");
        }
        self.error.with_context(format_args!("could not {action} Argo CD application {app}"))
    }
}

impl Api {
    pub fn new(access: &Access) -> Result<Self, OperationError> {
        let base_url = match access.url.as_ref().map(|url| (url, url.http_url())) {
            Some((_, Some(url))) => url.to_string(),
            Some((url_prefix, None)) => format!("https://{url_prefix}"),
            None => return Err(OperationError::transient("apply a Connection of type argocd")),
        };
        let token = match &access.credential {
            Credential::None => None,
            Credential::Token(token) => Some(token.clone()),
            _ => {
                return Err(OperationError::transient(
                    "the authSecret of an Argo CD Connection must hold a bare token; generate one with `argocd account generate-token`",
                ));
            }
        };
        // A redirect can turn a POST into a GET, whose success would be mistaken for a sync.
        let client = create_client_builder(access)?.redirect(redirect::Policy::none()).build();
        let base_url = base_url.trim_end_matches('/').to_owned();
        Ok(Self { client: client.map_err(convert_transport_error)?, base_url, token })
    }

    pub fn build_url(&self, path: &str) -> String {
        format!("{}/{path}", self.base_url)
    }

    pub async fn get_json<T: DeserializeOwned>(
        &self,
        path: &str,
        limit: usize,
    ) -> Result<T, RequestError> {
        let response = self.send_request(self.build_request(Method::GET, path)).await?;
        let body = read_limited_body(response, limit, "the Argo CD response").await?;
        // The parse error is discarded, as it could contain inline Helm values.
        serde_json::from_slice(&body).map_err(|_| {
            let base_url = &self.base_url;
            OperationError::transient(format!(
                "{base_url} did not return an Argo CD API response; check the Connection's url"
            ))
            .into()
        })
    }

    /// Every write needs exactly `Content-Type: application/json`, even a DELETE.
    pub async fn send_json(
        &self,
        method: Method,
        path: &str,
        body: &Value,
    ) -> Result<(), RequestError> {
        let response = self.send_request(self.build_request(method, path).json(body)).await?;
        // Reading the body frees the connection for the next request.
        let read_result =
            read_limited_body(response, MAX_APPLICATION_BYTES, "the Argo CD response").await;
        // The write succeeded, so an error reading the response is never terminal.
        read_result.map(drop).map_err(|error| OperationError::transient(error.message).into())
    }

    fn build_request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.client.request(method, self.build_url(&format!("api/v1/{path}")));
        match &self.token {
            Some(token) => request.bearer_auth(token.expose_secret()),
            None => request,
        }
    }

    async fn send_request(&self, request: RequestBuilder) -> Result<Response, RequestError> {
        #[derive(Deserialize)]
        struct ErrorResponse {
            code: GrpcCode,
            message: String,
        }
        let response = send_request(request).await?;
        let status = response.status();
        let headers = response.headers().clone();
        if status.is_success() {
            return Ok(response);
        }
        let redactor = Redactor::from_extensions(response.extensions());
        let body = read_limited_body(response, MAX_ERROR_BYTES, "the Argo CD error response").await;
        let Ok(ErrorResponse { code, message }) = serde_json::from_slice(&body.unwrap_or_default())
        else {
            return Err(self.build_proxy_error(status, &headers).into());
        };
        let message = redact_helm_parameters(&message);
        let error = match code {
            GrpcCode::UNAUTHENTICATED => OperationError::transient(
                "Argo CD rejected the token; store a valid token in the Connection's authSecret",
            ),
            GrpcCode::ABORTED => OperationError::transient(message),
            _ if OUTAGE_PATTERNS.iter().any(|pattern| message.contains(pattern)) => {
                OperationError::transient(message)
            }
            _ => build_status_error(status, &headers, message),
        };
        Err(RequestError { code: Some(code), error: redactor.redact_error(error) })
    }

    /// For a response from a proxy in front of Argo CD, which is unrelated to the application.
    fn build_proxy_error(&self, status: StatusCode, headers: &http::HeaderMap) -> OperationError {
        let message = format!("{} answered {status}", self.base_url);
        match build_status_error(status, headers, message) {
            error if error.is_transient() => error,
            error => OperationError::transient(format!(
                "{error}; the Connection's url must point directly to Argo CD's API server"
            )),
        }
    }
}
