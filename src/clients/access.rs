//! A Connection with its secrets resolved: the settings that a client needs to call a service.

use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

use crate::model::{OperationError, Provider, UrlPrefix};

/// The default is anonymous access, for public sources.
#[derive(Debug, Clone, Default)]
pub struct Access {
    /// The credential is sent only to URLs under this prefix.
    pub url: Option<UrlPrefix>,
    pub provider: Option<Provider>,
    pub credential: Credential,
    /// A private CA certificate in PEM, trusted only by clients built from this `Access`.
    pub ca_pem: Option<String>,
}

#[derive(Debug, Clone, Default)]
pub enum Credential {
    #[default]
    None,
    Token(SecretString),
    Password {
        username: String,
        password: SecretString,
    },
    GitHubApp {
        app_id: String,
        private_key: SecretString,
    },
}

impl Credential {
    /// Parses an `authSecret`: a bare token, or one of two JSON formats.
    pub fn parse(secret: &SecretString) -> Result<Self, OperationError> {
        let text = secret.expose_secret().trim();
        if !text.starts_with('{') && !text.is_empty() && !text.contains(char::is_whitespace) {
            return Ok(Self::Token(text.into()));
        }
        // The parse error is discarded, as it could contain the secret.
        let json: Value = serde_json::from_str(text).unwrap_or_default();
        let get_field = |name: &str| match &json[name] {
            Value::String(text) => Some(text.clone()),
            Value::Number(number) => Some(number.to_string()),
            _ => None,
        };
        if let (Some(username), Some(password)) = (get_field("username"), get_field("password")) {
            return Ok(Self::Password { username, password: password.into() });
        }
        if let (Some(app_id), Some(key)) = (get_field("appId"), get_field("privateKey")) {
            return Ok(Self::GitHubApp { app_id, private_key: key.into() });
        }
        Err(OperationError::transient(
            "the secret must hold a bare token, or JSON with username and password, or with appId and privateKey",
        ))
    }
}
