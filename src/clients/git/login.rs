//! Authentication of requests to a Git host.

use reqwest::RequestBuilder;
use secrecy::{ExposeSecret, SecretString};

use super::github_api::Api;
use crate::model::OperationError;

/// GitHub documents this username for tokens. Gitea and GitLab accept any username.
const TOKEN_USER: &str = "x-access-token";

#[derive(Clone)]
pub enum Login {
    Anonymous,
    Token(SecretString),
    Password {
        username: String,
        password: SecretString,
    },
    /// Uses the current token of the GitHub API client.
    GitHub(Api),
}

impl Login {
    /// Authenticates a Git protocol request, which supports only Basic authentication.
    pub async fn authenticate_request(
        &self,
        request: RequestBuilder,
    ) -> Result<RequestBuilder, OperationError> {
        let (username, password) = match self {
            Self::Anonymous => return Ok(request),
            Self::Token(token) => (TOKEN_USER, token.clone()),
            Self::Password { username, password } => (username.as_str(), password.clone()),
            Self::GitHub(api) => (TOKEN_USER, api.get_token().await?),
        };
        Ok(request.basic_auth(username, Some(password.expose_secret())))
    }

    /// Renews a rejected token. Returns false if the credential is not renewable.
    pub async fn renew_token(&self) -> Result<bool, OperationError> {
        match self {
            Self::GitHub(api) => api.renew_token().await,
            _ => Ok(false),
        }
    }
}
