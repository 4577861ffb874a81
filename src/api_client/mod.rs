//! The client of towpath's command API, shared by the CLI and the dashboard.

mod local;
mod stack;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use serde::de::DeserializeOwned;

pub use self::{
    local::{EXECUTION_TIMEOUT, LocalTransport, ServerEndpoint, TOKEN_FILE},
    stack::StackTransport,
};
use crate::model::{
    ApiError, Command, CommandResponse, ErrorCode, Kind, Name, Page, QualifiedName, Request,
    Selector,
};

/// The largest `limit` that a command accepts.
pub const MAX_PAGE_SIZE: Option<usize> = Some(500);
const MAX_ATTEMPTS: u32 = 4;

/// Sends requests to `towpath serve` or to a stack on AWS.
#[async_trait]
pub trait Transport: Send + Sync {
    /// An error means that no response arrived, and that the command may have run.
    async fn send_request(&self, request: Request) -> anyhow::Result<CommandResponse>;
}

pub struct ApiClient {
    transport: Arc<dyn Transport>,
    /// The base of the exponential backoff. With `None`, each request is sent once.
    retry_delay: Option<Duration>,
}

impl ApiClient {
    pub fn new(transport: Arc<dyn Transport>) -> Self {
        Self { transport, retry_delay: None }
    }

    /// Retries a request that fails with `Unavailable`. A mutating command must have a
    /// `request_id`, so that it is idempotent.
    pub fn with_retries(self, retry_delay: Duration) -> Self {
        Self { retry_delay: Some(retry_delay), ..self }
    }

    pub async fn send_request<T: DeserializeOwned>(&self, request: Request) -> Result<T, ApiError> {
        let mut attempt_count = 1;
        let result = loop {
            let error = match self.transport.send_request(request.clone()).await {
                Ok(CommandResponse::Result(result)) => break result,
                Ok(CommandResponse::Error(error)) => error,
                Err(error) => ApiError::new(ErrorCode::Unavailable, format!("{error:#}")),
            };
            let can_retry = error.code == ErrorCode::Unavailable && attempt_count < MAX_ATTEMPTS;
            let delay = self.retry_delay.filter(|_| can_retry).ok_or(error)?;
            tokio::time::sleep(delay * 2_u32.pow(attempt_count)).await;
            attempt_count += 1;
        };
        serde_json::from_value(result).map_err(to_decode_error)
    }

    pub async fn send_command<T: DeserializeOwned>(&self, command: Command) -> Result<T, ApiError> {
        self.send_request(command.into()).await
    }

    pub async fn send_dry_run<T: DeserializeOwned>(&self, command: Command) -> Result<T, ApiError> {
        self.send_request(Request { dry_run: true, ..command.into() }).await
    }

    pub async fn get_resource<T: DeserializeOwned>(
        &self,
        kind: Kind,
        name: &QualifiedName,
    ) -> Result<T, ApiError> {
        let namespace = Some(name.namespace.clone());
        self.send_command(Command::Get { kind, namespace, name: name.name.clone() }).await
    }

    /// Follows `next` to the last page, or until `limit` items have arrived. `build_command` takes
    /// the number of remaining items and the cursor.
    pub async fn collect_pages<T: DeserializeOwned>(
        &self,
        limit: Option<usize>,
        build_command: impl Fn(Option<usize>, Option<String>) -> Command,
    ) -> Result<Page<T>, ApiError> {
        let mut collected = Page { items: Vec::new(), next: None };
        loop {
            let remaining = limit.map(|limit| limit - collected.items.len());
            let page: Page<T> = self.send_command(build_command(remaining, collected.next)).await?;
            collected.items.extend(page.items.into_iter().take(remaining.unwrap_or(usize::MAX)));
            collected.next = page.next;
            if collected.next.is_none() || Some(collected.items.len()) == limit {
                return Ok(collected);
            }
        }
    }

    pub async fn list_resources<T: DeserializeOwned>(
        &self,
        kind: Kind,
        namespace: Option<Name>,
        selector: Option<Selector>,
    ) -> Result<Vec<T>, ApiError> {
        let build_command = |_, next| Command::List {
            kind,
            namespace: namespace.clone(),
            environment: None,
            selector: selector.clone(),
            coverage: false,
            limit: MAX_PAGE_SIZE,
            next,
        };
        Ok(self.collect_pages(None, build_command).await?.items)
    }
}

/// A result that does not deserialize comes from another version of towpath.
pub fn to_decode_error(error: serde_json::Error) -> ApiError {
    let message =
        format!("could not decode the response ({error}); use the server's version of towpath");
    ApiError::new(ErrorCode::Failed, message)
}
