//! Caller authentication. A token is a presigned `GetCallerIdentity` request that STS verifies.

#[cfg(test)]
mod tests;
mod token;

use std::{sync::OnceLock, time::Duration};

use http::header::{ACCEPT, HOST};
use jiff::Timestamp;
use reqwest::{Client, redirect};
use serde_json::Value;
use url::Url;

pub use self::token::Audience;
use self::token::{AUDIENCE_HEADER, SignedRequest};
use super::{Access, http as http_client};
use crate::model::{IdentityToken, OperationError, Principal};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_RESPONSE_BYTES: usize = 1 << 20;

pub struct Sts {
    audience: Audience,
    /// Where to connect instead of to the signed host, which is still sent as `Host`.
    endpoint: Option<Url>,
    client: OnceLock<Result<Client, OperationError>>,
}

impl Sts {
    pub fn new(audience: Audience, endpoint: Option<Url>) -> Self {
        Self { audience, endpoint, client: OnceLock::new() }
    }

    /// Returns the principal that signed `token`. A terminal error means that the token is invalid,
    /// and a transient one that STS could not verify it. Neither contains any part of the token.
    pub async fn verify_token(
        &self,
        token: &IdentityToken,
        now: Timestamp,
    ) -> Result<Principal, OperationError> {
        let SignedRequest { mut url, host } = self.audience.parse_token(token, now)?;
        if let Some(mut endpoint) = self.endpoint.clone() {
            endpoint.set_query(url.query());
            url = endpoint;
        }
        let request =
            self.get_client()?.get(url).header(HOST, host).header(ACCEPT, "application/json");
        let request = request.header(AUDIENCE_HEADER, &self.audience.name);
        let response = request.send().await.map_err(http_client::convert_transport_error)?;
        let status = response.status();
        let body = http_client::read_limited_body(response, MAX_RESPONSE_BYTES, "the STS response")
            .await?;
        let json: Value = serde_json::from_slice(&body).unwrap_or_default();
        let arn = &json["GetCallerIdentityResponse"]["GetCallerIdentityResult"]["Arn"];
        // Only the code is reported, as the STS error message can contain the request.
        let code = json["Error"]["Code"].as_str().unwrap_or("no error code");
        match (status.as_u16(), arn.as_str()) {
            (200, Some(arn)) => arn
                .parse()
                .map_err(|error: crate::model::InvalidValue| OperationError::terminal(error.0)),
            (400 | 403, _) if !code.starts_with("Throttling") => {
                Err(OperationError::terminal(format!(
                    "STS did not accept the identity ({code}); {}",
                    self.audience.format_token_hint()
                )))
            }
            _ => Err(OperationError::transient(format!(
                "STS could not check the identity: {status}, {code}"
            ))),
        }
    }

    /// Created on first use, as most commands have no identity token.
    fn get_client(&self) -> Result<Client, OperationError> {
        let build_client = || {
            let builder = http_client::create_client_builder(&Access::default())?
                .timeout(TIMEOUT)
                .http1_only();
            builder
                .redirect(redirect::Policy::none())
                .build()
                .map_err(http_client::convert_transport_error)
        };
        self.client.get_or_init(build_client).clone()
    }
}
