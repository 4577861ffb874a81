//! `api`: handles one JSON command. A rejected command is an error response, not a function error.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::{
    clients::{aws::MAX_PAYLOAD_BYTES, identity::Sts},
    domain::access::TrustConfig,
    engine::{Caller, Engine},
    model::{ApiError, CommandResponse, ErrorCode, IdentityToken, OperationError, Request},
};

/// Identifies the caller of a command.
pub struct Authenticator {
    pub sts: Sts,
    pub trust: TrustConfig,
}

impl Authenticator {
    async fn identify_caller(
        &self,
        token: Option<IdentityToken>,
        now: Timestamp,
    ) -> Result<Caller, OperationError> {
        let Some(token) = token else { return Ok(Caller::Anonymous) };
        match self.sts.verify_token(&token, now).await {
            Ok(principal) => Ok(Caller::Aws(self.trust.resolve_identity(principal))),
            Err(error) if error.is_transient() => Err(error),
            Err(error) => Ok(Caller::Rejected(error.message)),
        }
    }
}

pub(super) async fn handle_event(
    engine: &Engine,
    authenticator: &Authenticator,
    event: &str,
    remaining_time: SignedDuration,
) -> Value {
    let started_at = engine.now();
    let response = async {
        let mut request = Request::from_json(event.as_bytes())?;
        let caller = authenticator.identify_caller(request.identity.take(), started_at).await?;
        let remaining_time = remaining_time - started_at.duration_until(engine.now());
        Ok(engine.handle_command(&caller, &request, remaining_time).await)
    };
    serialize_response(response.await.unwrap_or_else(CommandResponse::Error))
}

/// Lists are paginated. Any other response above `MAX_PAYLOAD_BYTES` becomes an error response.
fn serialize_response(response: CommandResponse) -> Value {
    let response = json!(response);
    if response.to_string().len() <= MAX_PAYLOAD_BYTES {
        return response;
    }
    let message =
        "the command ran, but its response exceeds Lambda's 6 MB limit; request less data";
    json!(CommandResponse::Error(ApiError::new(ErrorCode::Failed, message)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn oversized_response_becomes_error() {
        let serialize_with_size =
            |byte_count| serialize_response(CommandResponse::Result("x".repeat(byte_count).into()));
        assert!(serialize_with_size(MAX_PAYLOAD_BYTES - 20)["result"].is_string());
        assert_eq!(serialize_with_size(MAX_PAYLOAD_BYTES)["error"]["code"], "Failed");
    }
}
