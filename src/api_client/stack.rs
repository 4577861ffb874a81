//! Sends commands to a stack's `api` function, using the default AWS credential chain.

use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow, bail};
use async_trait::async_trait;
use aws_config::{BehaviorVersion, SdkConfig, retry::RetryConfig, timeout::TimeoutConfig};
use aws_credential_types::{
    Credentials, provider,
    provider::{ProvideCredentials, SharedCredentialsProvider, future},
};
use aws_sdk_lambda::error::ProvideErrorMetadata;
use jiff::Timestamp;
use serde_json::Value;
use tokio::sync::{Mutex, OnceCell};

use super::Transport;
use crate::{
    clients::{
        aws::{MAX_PAYLOAD_BYTES, describe_error, format_function_name},
        http::get_root_cause,
        identity::Audience,
    },
    model::{ApiError, Command, CommandResponse, ErrorCode, IdentityToken, Request},
};

/// Longer than the function's own timeout.
const INVOKE_TIMEOUT: Duration = Duration::from_secs(130);
const REFRESH_MARGIN: Duration = Duration::from_mins(1);

pub struct StackTransport {
    stack: String,
    region: String,
    aws: SdkConfig,
    credentials: SharedCredentialsProvider,
    lambda: aws_sdk_lambda::Client,
    audience: OnceCell<Audience>,
}

impl StackTransport {
    /// Fails immediately if no region or credentials are configured.
    pub async fn connect(stack: &str) -> anyhow::Result<Self> {
        if stack.is_empty() || !stack.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
            bail!("invalid stack name {stack:.128}; use only letters, digits and '-'");
        }
        // `ApiClient` does the retries, reusing the same requestId.
        let aws = aws_config::defaults(BehaviorVersion::latest())
            .retry_config(RetryConfig::disabled())
            .timeout_config(TimeoutConfig::builder().operation_timeout(INVOKE_TIMEOUT).build())
            .load()
            .await;
        let region = aws.region().map(ToString::to_string);
        let region = region.context("no AWS region is set; set AWS_REGION or AWS_PROFILE")?;
        if !region.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
            bail!("{region:?} is not an AWS region; write it like eu-west-1");
        }
        let source = aws.credentials_provider().context("no AWS credentials are set")?;
        let credentials =
            SharedCredentialsProvider::new(CachedCredentials { source, cached: Mutex::default() });
        let aws = aws.into_builder().credentials_provider(credentials.clone()).build();
        let lambda = aws_sdk_lambda::Client::new(&aws);
        let audience = OnceCell::new();
        let client = Self { stack: stack.to_owned(), region, aws, credentials, lambda, audience };
        client.load_credentials().await?;
        Ok(client)
    }

    async fn load_credentials(&self) -> anyhow::Result<Credentials> {
        self.credentials.provide_credentials().await.map_err(|error| {
            let reason = get_root_cause(&error);
            anyhow!("no AWS credentials: {reason}; set AWS_PROFILE, or run `aws sso login`")
        })
    }

    /// The audience is computed locally: one supplied by the function could be an EKS cluster's.
    async fn create_token(&self) -> anyhow::Result<IdentityToken> {
        let credentials = self.load_credentials().await?;
        let audience = self.audience.get_or_try_init(async || {
            let account = match credentials.account_id() {
                Some(account) => account.as_str().to_owned(),
                None => self.fetch_account_id().await?,
            };
            anyhow::Ok(Audience::new(&account, &self.region, &self.stack))
        });
        Ok(audience.await?.create_token(credentials.clone(), Timestamp::now()))
    }

    async fn fetch_account_id(&self) -> anyhow::Result<String> {
        let result = aws_sdk_sts::Client::new(&self.aws).get_caller_identity().send().await;
        let response =
            result.map_err(|e| anyhow!("STS GetCallerIdentity failed: {}", describe_error(&e)))?;
        response.account.context("the STS GetCallerIdentity response has no account ID")
    }
}

#[async_trait]
impl Transport for StackTransport {
    async fn send_request(&self, mut request: Request) -> anyhow::Result<CommandResponse> {
        if !allows_anonymous(&request.command) {
            request.identity = Some(self.create_token().await?);
        }
        let error_response =
            |code, message: String| Ok(CommandResponse::Error(ApiError::new(code, message)));
        let payload = serde_json::to_vec(&request)?;
        if payload.len() > MAX_PAYLOAD_BYTES {
            let message = format!(
                "the JSON request is {} bytes, over Lambda's 6 MB limit; apply the input in parts",
                payload.len()
            );
            return error_response(ErrorCode::InvalidRequest, message);
        }
        let name = format_function_name(&self.stack, "api");
        let Self { stack, region, .. } = self;
        let result = self.lambda.invoke().function_name(&name).payload(payload.into()).send().await;
        let output = match result {
            Ok(output) => output,
            Err(error) => {
                let message = describe_error(&error);
                return match error.code() {
                    Some("ResourceNotFoundException") => {
                        let message =
                            format!("this account has no towpath stack {stack} in {region}");
                        error_response(ErrorCode::Failed, message)
                    }
                    Some("AccessDeniedException") => error_response(
                        ErrorCode::Forbidden,
                        format!("{message}; attach the stack's UserPolicy"),
                    ),
                    _ if error.raw_response().is_some_and(|r| r.status().as_u16() == 403) => {
                        error_response(
                            ErrorCode::Unauthenticated,
                            format!("AWS rejected the credentials: {message}"),
                        )
                    }
                    _ => Err(anyhow!("could not invoke {name}: {message}")),
                };
            }
        };
        let payload = output.payload.unwrap_or_default();
        if output.function_error.is_some() {
            let error_payload: Value = serde_json::from_slice(payload.as_ref()).unwrap_or_default();
            bail!(
                "{name} failed: {}",
                error_payload["errorMessage"].as_str().unwrap_or("see its log")
            );
        }
        serde_json::from_slice(payload.as_ref())
            .with_context(|| format!("{name} returned an invalid towpath response"))
    }
}

/// These commands need no identity token, and are faster without one.
fn allows_anonymous(command: &Command) -> bool {
    use Command::{Audit, Blocks, Deliveries, Explain, Get, History, List, States, Tags};
    matches!(
        command,
        Get { .. }
            | List { .. }
            | States { .. }
            | History { .. }
            | Deliveries { .. }
            | Audit { .. }
            | Blocks { .. }
            | Explain { .. }
            | Tags { .. }
    )
}

/// Shares credentials between the token and the invoke, as a credential process may prompt.
#[derive(Debug)]
struct CachedCredentials {
    source: SharedCredentialsProvider,
    cached: Mutex<Option<Credentials>>,
}

impl CachedCredentials {
    async fn get_or_refresh(&self) -> provider::Result {
        let mut cached = self.cached.lock().await;
        let min_expiry = SystemTime::now() + REFRESH_MARGIN;
        match cached
            .as_ref()
            .filter(|cached| cached.expiry().is_none_or(|expiry| expiry > min_expiry))
        {
            Some(credentials) => Ok(credentials.clone()),
            None => Ok(cached.insert(self.source.provide_credentials().await?).clone()),
        }
    }
}

impl ProvideCredentials for CachedCredentials {
    fn provide_credentials<'a>(&'a self) -> future::ProvideCredentials<'a>
    where
        Self: 'a,
    {
        future::ProvideCredentials::new(self.get_or_refresh())
    }
}
