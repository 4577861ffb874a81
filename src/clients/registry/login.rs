//! Logins to OCI registries: fetched once for concurrent requests, and renewed before they expire.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use http::header::WWW_AUTHENTICATE;
use oci_client::token_cache::RegistryToken;
use reqwest::{Client, RequestBuilder, Response};
use secrecy::ExposeSecret;
use serde::Deserialize;
use url::Url;

use super::{MAX_SMALL_RESPONSE_BYTES, check_response_status, ecr};
use crate::{
    clients::{
        Access, Credential,
        http::{read_limited_body, send_request},
    },
    model::{ImageRepo, OperationError, UrlPrefix},
};

/// Registries accept a bare token as a password. Google requires this username; most accept any.
const TOKEN_USER: &str = "oauth2accesstoken";
const DEFAULT_TOKEN_SECONDS: u64 = 60;
const MAX_TOKEN_SECONDS: u64 = 24 * 60 * 60;
const TOKEN_RENEWAL_MARGIN: Duration = Duration::from_secs(20);

/// The credential for the `Authorization` header. It has no `Debug`.
#[derive(Clone, PartialEq)]
pub(super) enum Login {
    Basic { user: Arc<str>, password: Arc<str> },
    Bearer(Arc<str>),
}

impl Login {
    pub fn new_basic(user: &str, password: &str) -> Self {
        Self::Basic { user: user.into(), password: password.into() }
    }

    pub fn authenticate_request(&self, request: RequestBuilder) -> RequestBuilder {
        match self {
            Self::Basic { user, password } => request.basic_auth(user, Some(password)),
            Self::Bearer(token) => request.bearer_auth(token),
        }
    }
}

pub(super) struct CachedLogin {
    pub login: Login,
    /// Wall-clock time, which keeps advancing while a Lambda sandbox is frozen.
    pub renew_at: Option<SystemTime>,
}

/// Where a login comes from.
enum Issuer {
    Password(Login),
    TokenService { url: Url, login: Option<Login> },
    Ecr(aws_sdk_ecr::Client),
}

#[derive(Default)]
struct LoginSlot {
    /// Unknown until the registry has sent a challenge.
    issuer: Option<Issuer>,
    cached: Option<CachedLogin>,
}

pub(super) struct LoginCache {
    client: Client,
    /// The Connection's login, and the prefix of the repositories that it may be sent to.
    connection_login: Option<(UrlPrefix, Login)>,
    aws: Option<aws_config::SdkConfig>,
    /// By repository, or by region for ECR, whose login serves every repository and account.
    slots: Mutex<HashMap<String, Arc<tokio::sync::Mutex<LoginSlot>>>>,
}

impl LoginCache {
    pub fn new(
        access: &Access,
        client: Client,
        aws: Option<&aws_config::SdkConfig>,
    ) -> Result<Self, OperationError> {
        let login = match &access.credential {
            Credential::None => None,
            Credential::Token(token) => Some(Login::new_basic(TOKEN_USER, token.expose_secret())),
            Credential::Password { username, password } => {
                Some(Login::new_basic(username, password.expose_secret()))
            }
            Credential::GitHubApp { .. } => {
                return Err(OperationError::transient(
                    "registries do not accept a GitHub App; give the Connection a token, or a username and password",
                ));
            }
        };
        let connection_login = access.url.clone().zip(login);
        Ok(Self { client, connection_login, aws: aws.cloned(), slots: Mutex::default() })
    }

    /// Returns `None` until the registry has sent an authentication challenge.
    pub async fn get_login(&self, repo: &ImageRepo) -> Result<Option<Login>, OperationError> {
        let slot = self.get_slot(repo);
        self.refresh_if_expired(&mut *slot.lock().await).await
    }

    /// The login to try after `rejection` of `rejected`, if there is a different one.
    pub async fn renew_login(
        &self,
        repo: &ImageRepo,
        rejected: Option<&Login>,
        rejection: &Response,
    ) -> Result<Option<Login>, OperationError> {
        let slot = self.get_slot(repo);
        let mut slot = slot.lock().await;
        // Otherwise a concurrent request has renewed it already.
        if slot.cached.as_ref().map(|cached| &cached.login) == rejected {
            slot.cached = None;
            if !matches!(slot.issuer, Some(Issuer::Ecr(_)))
                && let Some(issuer) = self.parse_challenge(repo, rejection)?
            {
                slot.issuer = Some(issuer);
            }
        }
        Ok(self.refresh_if_expired(&mut slot).await?.filter(|login| Some(login) != rejected))
    }

    fn get_connection_login(&self, repo: &ImageRepo) -> Option<Login> {
        let (prefix, login) = self.connection_login.as_ref()?;
        prefix.contains(repo.canonical()).then(|| login.clone())
    }

    fn get_slot(&self, repo: &ImageRepo) -> Arc<tokio::sync::Mutex<LoginSlot>> {
        let region = ecr::parse_region(repo.get_host())
            .filter(|_| self.get_connection_login(repo).is_none());
        let ecr = self.aws.as_ref().zip(region);
        let key = ecr.map_or(repo.canonical(), |(_, region)| region);
        let mut slots = self.slots.lock().expect("the mutex is not poisoned");
        let slot = slots.entry(key.to_owned()).or_insert_with(|| {
            let issuer = ecr.map(|(aws, region)| Issuer::Ecr(ecr::create_client(aws, region)));
            Arc::new(LoginSlot { issuer, cached: None }.into())
        });
        slot.clone()
    }

    async fn refresh_if_expired(
        &self,
        slot: &mut LoginSlot,
    ) -> Result<Option<Login>, OperationError> {
        slot.cached.take_if(|cached| {
            cached.renew_at.is_some_and(|renew_at| renew_at <= SystemTime::now())
        });
        if let (None, Some(issuer)) = (&slot.cached, &slot.issuer) {
            let cached = match issuer {
                Issuer::Password(login) => Ok(CachedLogin { login: login.clone(), renew_at: None }),
                Issuer::TokenService { url, login } => self.fetch_token(url, login.as_ref()).await,
                Issuer::Ecr(client) => ecr::fetch_login(client).await,
            };
            slot.cached = Some(cached.map_err(|error| error.with_context("logging in"))?);
        }
        Ok(slot.cached.as_ref().map(|cached| cached.login.clone()))
    }

    fn parse_challenge(
        &self,
        repo: &ImageRepo,
        rejection: &Response,
    ) -> Result<Option<Issuer>, OperationError> {
        let headers = rejection.headers().get_all(WWW_AUTHENTICATE);
        let challenges: Vec<_> = headers
            .iter()
            .filter_map(|header| http_auth::parse_challenges(header.to_str().ok()?).ok())
            .flatten()
            .collect();
        let find_challenge =
            |scheme| challenges.iter().find(|c| c.scheme.eq_ignore_ascii_case(scheme));
        let login = self.get_connection_login(repo);
        let Some(bearer) = find_challenge("bearer") else {
            return Ok(find_challenge("basic").and(login).map(Issuer::Password));
        };
        let find_parameter = |parameter_name| {
            let entry =
                bearer.params.iter().find(|(name, _)| name.eq_ignore_ascii_case(parameter_name));
            entry.map(|(_, value)| value.to_unescaped())
        };
        let has_allowed_scheme =
            |url: &Url| ["https", rejection.url().scheme()].contains(&url.scheme());
        let mut url = find_parameter("realm")
            .and_then(|realm| Url::parse(&realm).ok())
            .filter(has_allowed_scheme)
            .ok_or_else(|| {
                OperationError::terminal(
                    "the registry's WWW-Authenticate header has no https:// realm",
                )
            })?;
        url.query_pairs_mut()
            .extend_pairs(find_parameter("service").map(|service| ("service", service)))
            .append_pair("scope", &format!("repository:{}:pull", repo.get_path()));
        Ok(Some(Issuer::TokenService { url, login }))
    }

    async fn fetch_token(
        &self,
        url: &Url,
        login: Option<&Login>,
    ) -> Result<CachedLogin, OperationError> {
        #[derive(Deserialize)]
        struct TokenResponse {
            #[serde(flatten)]
            token: RegistryToken,
            expires_in: Option<u64>,
        }

        let mut request = self.client.get(url.clone());
        if let Some(login) = login {
            request = login.authenticate_request(request);
        }
        let requested_at = SystemTime::now();
        let response = check_response_status(send_request(request).await?).await?;
        let body = read_limited_body(response, MAX_SMALL_RESPONSE_BYTES, "the token").await?;
        let token_response = serde_json::from_slice::<TokenResponse>(&body)
            .ok()
            .filter(|token_response| {
                token_response.token.token().bytes().all(|byte| byte.is_ascii_graphic())
            })
            .ok_or_else(|| {
                OperationError::transient("the token service returned no valid token")
            })?;
        let lifetime_seconds =
            token_response.expires_in.unwrap_or(DEFAULT_TOKEN_SECONDS).min(MAX_TOKEN_SECONDS);
        Ok(CachedLogin {
            login: Login::Bearer(token_response.token.token().into()),
            renew_at: Some(
                requested_at + Duration::from_secs(lifetime_seconds) - TOKEN_RENEWAL_MARGIN,
            ),
        })
    }
}
