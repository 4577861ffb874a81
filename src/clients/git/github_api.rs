//! GitHub API requests. octocrab builds and authenticates them and caches an App's tokens. It uses
//! towpath's HTTP client, which provides the timeouts and the private CA, and never retries.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode};
use http_body_util::{BodyExt, Full};
use jiff::{SignedDuration, Timestamp};
use octocrab::{
    AuthState, OctoBody, Octocrab, OctocrabBuilder,
    auth::{AppAuth, EncodingKey},
    models::InstallationId,
};
use reqwest::Client;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::sync::Mutex;
use url::Url;

use super::{json::JsonResponse, object::MAX_OBJECT_BYTES, repository_path::parse_owner_and_name};
use crate::{
    clients::{
        Credential,
        http::{
            Redactor, build_status_error, get_root_cause, parse_retry_after, read_limited_body,
            send_request,
        },
    },
    model::OperationError,
};

/// Later versions drop `merge_commit_sha` from pull requests.
const API_VERSION: &str = "2022-11-28";
/// A token is renewed when its remaining lifetime is below this.
const TOKEN_RENEWAL_MARGIN: Duration = Duration::from_mins(5);
/// Exceeds the lifetime of any token.
const FORCE_RENEWAL_MARGIN: Duration = Duration::from_hours(24);

/// One credential on one GitHub host.
pub struct Account {
    client: Client,
    endpoints: Endpoints,
    auth: AuthState,
    /// Created on first use, as octocrab needs a runtime.
    octocrab: OnceLock<Arc<Octocrab>>,
    /// App installation clients by owner. Shared, as a clone would renew only its own token.
    installations: Mutex<HashMap<String, Arc<Octocrab>>>,
}

#[derive(Debug, Clone, PartialEq)]
struct Endpoints {
    rest: String,
    graphql: String,
}

impl Endpoints {
    fn from_repo_url(repository: &Url) -> Self {
        match repository.host_str() {
            Some(host) if host == "github.com" || host.ends_with(".ghe.com") => Self {
                rest: format!("https://api.{host}"),
                graphql: format!("https://api.{host}/graphql"),
            },
            _ => {
                let origin = repository.origin().ascii_serialization();
                Self { rest: format!("{origin}/api/v3"), graphql: format!("{origin}/api/graphql") }
            }
        }
    }
}

impl Account {
    pub fn new(
        client: Client,
        repository: &Url,
        credential: &Credential,
    ) -> Result<Self, OperationError> {
        let build_secret_error = |reason| {
            OperationError::transient(format!("the GitHub App's secret is invalid: {reason}"))
        };
        let auth = match credential {
            Credential::None => AuthState::None,
            Credential::Token(token) | Credential::Password { password: token, .. } => {
                AuthState::AccessToken { token: token.clone() }
            }
            Credential::GitHubApp { app_id, private_key } => AuthState::App(AppAuth {
                app_id: app_id
                    .parse::<u64>()
                    .map_err(|_| build_secret_error("appId must be the numeric App ID"))?
                    .into(),
                key: EncodingKey::from_rsa_pem(private_key.expose_secret().as_bytes()).map_err(
                    |_| build_secret_error("privateKey must be the App's RSA key in PEM"),
                )?,
            }),
        };
        let endpoints = Endpoints::from_repo_url(repository);
        Ok(Self {
            client,
            endpoints,
            auth,
            octocrab: OnceLock::new(),
            installations: Mutex::default(),
        })
    }

    pub fn create_repository_api(self: Arc<Self>, repo_url: &Url) -> Result<Api, OperationError> {
        match parse_owner_and_name(repo_url) {
            Some(("", owner, name)) => {
                Ok(Api { account: self, owner: owner.to_owned(), name: name.to_owned() })
            }
            _ => Err(OperationError::terminal(format!(
                "{repo_url} is not a GitHub repository; use the form https://github.com/OWNER/NAME"
            ))),
        }
    }

    fn get_octocrab(&self) -> &Arc<Octocrab> {
        self.octocrab.get_or_init(|| {
            let client = self.client.clone();
            let endpoints = self.endpoints.clone();
            let service = tower::service_fn(move |request| {
                execute_http_request(client.clone(), endpoints.clone(), request)
            });
            let builder = OctocrabBuilder::new_empty().with_service(service);
            let Ok(octocrab) = builder.with_auth(self.auth.clone()).build();
            Arc::new(octocrab)
        })
    }
}

/// The API client for one repository.
#[derive(Clone)]
pub struct Api {
    account: Arc<Account>,
    pub owner: String,
    pub name: String,
}

/// GraphQL returns status 200 with partial `data`, and `errors` for the unresolved fields.
#[derive(Deserialize)]
pub struct GraphqlResponse {
    #[serde(default)]
    pub data: Value,
    #[serde(default)]
    pub errors: Vec<GraphqlError>,
}

#[derive(Deserialize)]
pub struct GraphqlError {
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub message: String,
    #[serde(default)]
    pub path: Vec<Value>,
}

impl GraphqlError {
    /// An error with no type is an internal GitHub failure, such as a timeout.
    pub fn to_operation_error(&self) -> OperationError {
        let message = format!("GitHub answered: {}", self.message);
        match self.kind.as_deref() {
            None | Some("INTERNAL" | "SERVICE_UNAVAILABLE" | "TIMEOUT") => {
                OperationError::transient(message)
            }
            Some(_) => OperationError::terminal(message),
        }
    }
}

impl Api {
    /// `path` is relative to the repository's route, such as `/pulls`.
    pub async fn send_rest_request(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<JsonResponse, OperationError> {
        send_api_request(
            &*self.get_authenticated_client().await?,
            method,
            &self.build_route(path),
            body,
        )
        .await
    }

    pub async fn post_json<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &Value,
    ) -> Result<T, OperationError> {
        self.send_rest_request(Method::POST, path, Some(body)).await?.parse_json()
    }

    /// octocrab's `graphql` method discards error types and partial data.
    pub async fn send_graphql_request(
        &self,
        query: &str,
        variables: Value,
    ) -> Result<GraphqlResponse, OperationError> {
        let body = json!({"query": query, "variables": variables});
        let response = send_api_request(
            &*self.get_authenticated_client().await?,
            Method::POST,
            "/graphql",
            Some(&body),
        )
        .await?;
        let redactor = response.redactor.clone();
        let mut graphql_response = response.parse_json::<GraphqlResponse>()?;
        graphql_response
            .errors
            .iter_mut()
            .for_each(|error| error.message = redactor.redact_text(&error.message));
        Ok(graphql_response)
    }

    /// Returns the token for Git protocol requests.
    pub async fn get_token(&self) -> Result<SecretString, OperationError> {
        match &self.account.auth {
            AuthState::AccessToken { token } => Ok(token.clone()),
            _ => Ok(self.get_installation(TOKEN_RENEWAL_MARGIN).await?.1),
        }
    }

    pub async fn renew_token(&self) -> Result<bool, OperationError> {
        match self.account.auth {
            AuthState::App(_) => self.get_installation(FORCE_RENEWAL_MARGIN).await.map(|_| true),
            _ => Ok(false),
        }
    }

    fn build_route(&self, path: &str) -> String {
        format!("/repos/{}/{}{path}", self.owner, self.name)
    }

    /// An installation client renews its token and retries once after a 401.
    async fn get_authenticated_client(&self) -> Result<Arc<Octocrab>, OperationError> {
        match self.account.auth {
            AuthState::App(_) => Ok(self.get_installation(TOKEN_RENEWAL_MARGIN).await?.0),
            _ => Ok(self.account.get_octocrab().clone()),
        }
    }

    /// Returns the App's installation client for this owner, and a token valid for `margin`.
    async fn get_installation(
        &self,
        margin: Duration,
    ) -> Result<(Arc<Octocrab>, SecretString), OperationError> {
        #[derive(Deserialize)]
        struct Installation {
            id: InstallationId,
        }
        // The lock is held throughout, so that concurrent calls create only one token.
        let mut installations = self.account.installations.lock().await;
        let owner = self.owner.to_lowercase();
        // Reinserted only on success: a reinstalled App has a new installation ID.
        let installation = match installations.remove(&owner) {
            Some(installation) => installation,
            None => {
                let app = self.account.get_octocrab();
                let response =
                    send_api_request(app, Method::GET, &self.build_route("/installation"), None)
                        .await?;
                let Installation { id } = response.parse_json().map_err(|error| {
                    error.with_context(format!(
                        "finding the GitHub App's installation on {owner}/{}",
                        self.name
                    ))
                })?;
                Arc::new(app.installation(id).map_err(convert_octocrab_error)?)
            }
        };
        let margin = margin.try_into().expect("margin is at most 24 hours");
        let token = installation.installation_token_with_buffer(margin).await;
        let token = token.map_err(|error| {
            convert_octocrab_error(error).with_context("getting the GitHub App's token")
        })?;
        installations.insert(owner, installation.clone());
        Ok((installation, token))
    }
}

async fn send_api_request(
    octocrab: &Octocrab,
    method: Method,
    route: &str,
    body: Option<&Value>,
) -> Result<JsonResponse, OperationError> {
    let is_blob = method == Method::GET && route.contains("/git/blobs/");
    let accept =
        if is_blob { "application/vnd.github.raw+json" } else { "application/vnd.github+json" };
    let request = http::Request::builder().method(method).uri(route).header("accept", accept);
    let request = octocrab.build_request(request, body).map_err(convert_octocrab_error)?;
    let (head, body) =
        octocrab.execute(request).await.map_err(convert_octocrab_error)?.into_parts();
    let body = body.collect().await.map_err(convert_octocrab_error)?.to_bytes();
    let redactor = Redactor::from_extensions(&head.extensions);
    Ok(JsonResponse {
        service: "GitHub",
        status: head.status,
        headers: head.headers,
        body,
        redactor,
    })
}

/// Sends a request built by octocrab. Detects rate limits, as octocrab's errors have no headers.
async fn execute_http_request(
    client: Client,
    endpoints: Endpoints,
    request: http::Request<OctoBody>,
) -> Result<http::Response<Full<Bytes>>, OperationError> {
    let (head, body) = request.into_parts();
    let is_graphql = head.uri == "/graphql";
    let url =
        if is_graphql { endpoints.graphql } else { format!("{}{}", endpoints.rest, head.uri) };
    let body = body.collect().await.map_err(convert_octocrab_error)?.to_bytes();
    let request = client.request(head.method, url).headers(head.headers).body(body);
    let response = send_request(request.header("x-github-api-version", API_VERSION)).await?;
    let redactor = Redactor::from_extensions(response.extensions());
    let status = response.status();
    let headers = response.headers().clone();
    let mut body = read_limited_body(response, MAX_OBJECT_BYTES, "the GitHub response").await?;
    if (is_graphql || !status.is_success()) && is_rate_limited(status, &headers, &body) {
        return Err(OperationError::rate_limited(
            "rate limited by GitHub",
            get_rate_limit_delay(&headers),
        ));
    }
    if status.is_server_error() {
        return Err(build_status_error(status, &headers, format!("GitHub answered {status}")));
    }
    // octocrab parses this response itself, and includes it in its errors.
    if head.uri.path().ends_with("/access_tokens") {
        body = redactor.redact_text(&String::from_utf8_lossy(&body)).into();
    }
    let mut response = http::Response::new(Full::new(body));
    response.extensions_mut().insert(redactor);
    *response.status_mut() = status;
    *response.headers_mut() = headers;
    Ok(response)
}

fn is_rate_limited(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> bool {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct ErrorResponse {
        message: String,
        errors: Vec<GraphqlError>,
    }
    let error_response: ErrorResponse = serde_json::from_slice(body).unwrap_or_default();
    let mentions_rate_limit =
        |message: &str| message.contains("rate limit") || message.contains("too quickly");
    match status.as_u16() {
        429 => true,
        403 if parse_retry_after(headers).is_some()
            || parse_integer_header(headers, "x-ratelimit-remaining") == Some(0) =>
        {
            true
        }
        200 | 403 | 422 => {
            mentions_rate_limit(&error_response.message)
                || error_response.errors.iter().any(|error| match error.kind.as_deref() {
                    Some("RATE_LIMITED" | "RATE_LIMIT") => true,
                    // The message contains a path, which could match the rate limit patterns.
                    Some("NOT_FOUND") => false,
                    _ => mentions_rate_limit(&error.message),
                })
        }
        _ => false,
    }
}

fn get_rate_limit_delay(headers: &HeaderMap) -> SignedDuration {
    let is_exhausted = parse_integer_header(headers, "x-ratelimit-remaining") == Some(0);
    let reset = parse_integer_header(headers, "x-ratelimit-reset").filter(|_| is_exhausted);
    let seconds_until_reset = reset.map(|reset| reset.saturating_sub(Timestamp::now().as_second()));
    parse_retry_after(headers)
        .unwrap_or(SignedDuration::from_secs(seconds_until_reset.unwrap_or(60).clamp(1, 3600)))
}

fn parse_integer_header(headers: &HeaderMap, name: &str) -> Option<i64> {
    headers.get(name)?.to_str().ok()?.parse().ok()
}

/// octocrab's `Display` output includes a backtrace, so only the cause is used.
fn convert_octocrab_error(error: octocrab::Error) -> OperationError {
    match error {
        octocrab::Error::Service { source, .. } => match source.downcast::<OperationError>() {
            Ok(error) => *error,
            Err(other_error) => {
                OperationError::transient(format!("could not call GitHub: {other_error}"))
            }
        },
        octocrab::Error::GitHub { source, .. } => OperationError::transient(format!(
            "GitHub answered {}: {}",
            source.status_code, source.message
        )),
        other_error => OperationError::transient(format!(
            "could not call GitHub: {}",
            get_root_cause(&other_error)
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endpoints_depend_on_host_type() {
        for (repository, rest, graphql) in [
            ("https://github.com/a/b", "https://api.github.com", "https://api.github.com/graphql"),
            (
                "https://acme.ghe.com/a/b",
                "https://api.acme.ghe.com",
                "https://api.acme.ghe.com/graphql",
            ),
            (
                "https://git.example:8443/a/b",
                "https://git.example:8443/api/v3",
                "https://git.example:8443/api/graphql",
            ),
        ] {
            let expected = Endpoints { rest: rest.into(), graphql: graphql.into() };
            assert_eq!(Endpoints::from_repo_url(&repository.parse().unwrap()), expected);
        }
    }
}
