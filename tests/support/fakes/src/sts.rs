//! Fake STS `GetCallerIdentity`, which accepts only requests signed with keys that it issued.

use std::sync::{Arc, Mutex};

use axum::{
    Router,
    body::Bytes,
    http::{StatusCode, request::Parts},
};
use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use url::form_urlencoded;

use crate::{
    Server,
    sigv4::{AccessKeys, SignatureClaim},
};

/// STS accepts a signature for this long, regardless of `X-Amz-Expires`.
const SIGNATURE_TTL: SignedDuration = SignedDuration::from_mins(15);

/// The keys that were issued, each with its principal's ARN.
#[derive(Clone, Default)]
pub struct Keyring(Arc<Mutex<Vec<(AccessKeys, String)>>>);

impl Keyring {
    /// Returns the signer's ARN, or an error code and message.
    pub fn find_signer(&self, claim: &SignatureClaim) -> Result<String, (&'static str, String)> {
        let issued = self.0.lock().unwrap();
        let (keys, arn) = (issued.iter().find(|(keys, _)| keys.id == claim.key_id))
            .ok_or(("InvalidClientTokenId", "The security token is invalid.".to_owned()))?;
        match claim.is_signed_with(keys) {
            true => Ok(arn.clone()),
            false => {
                Err(("SignatureDoesNotMatch", format!("Expected {}", claim.canonical_request)))
            }
        }
    }
}

pub struct Sts {
    server: Server,
    keyring: Keyring,
}

impl Sts {
    pub async fn start(clock: impl Fn() -> Timestamp + Clone + Send + Sync + 'static) -> Self {
        let keyring = Keyring::default();
        let server_keyring = keyring.clone();
        let handler = async move |request: Parts, body: Bytes| {
            let accepts_json =
                request.headers.get("accept").is_some_and(|accept| accept == "application/json");
            match authenticate_request(&server_keyring, &request, &body, clock()) {
                Ok(arn) => (StatusCode::OK, format_identity(&arn, accepts_json)),
                Err((code, message)) => {
                    (StatusCode::FORBIDDEN, format_error(code, &message, accepts_json))
                }
            }
        };
        Self { server: Server::start(|_| Router::new().fallback(handler)).await, keyring }
    }

    pub fn server(&self) -> &Server {
        &self.server
    }

    pub fn keyring(&self) -> Keyring {
        self.keyring.clone()
    }

    /// Issues keys for `arn`, in `GetCallerIdentity`'s format. Keys for a role are temporary.
    pub fn issue_keys(&self, arn: &str) -> AccessKeys {
        let mut issued = self.keyring.0.lock().unwrap();
        let serial = issued.len();
        let keys = AccessKeys {
            id: format!("FAKEACCESS{serial:010}"),
            secret: format!("marked-secret-key-{serial}"),
            session_token: arn
                .contains(":assumed-role/")
                .then(|| format!("marked+session/{serial}==")),
        };
        issued.push((keys.clone(), arn.to_owned()));
        keys
    }
}

fn authenticate_request(
    keyring: &Keyring,
    request: &Parts,
    body: &[u8],
    now: Timestamp,
) -> Result<String, (&'static str, String)> {
    let claim = SignatureClaim::from_request(request, body)
        .ok_or(("IncompleteSignature", String::new()))?;
    let query = request.uri.query().unwrap_or_default().as_bytes();
    let mut parameters = form_urlencoded::parse(query).chain(form_urlencoded::parse(body));
    if !parameters.any(|(name, value)| name == "Action" && value == "GetCallerIdentity") {
        return Err(("InvalidAction", String::new()));
    }
    let host = request.headers.get("host").and_then(|host| host.to_str().ok()).unwrap_or_default();
    let region = match host.split('.').collect::<Vec<_>>()[..] {
        ["sts", "amazonaws", "com"] => "us-east-1",
        ["sts", region, "amazonaws", "com"] => region,
        _ => &claim.region,
    };
    if (claim.service.as_str(), claim.region.as_str()) != ("sts", region) {
        return Err(("SignatureDoesNotMatch", "Credential should be scoped correctly.".into()));
    }
    if claim.time.duration_until(now).abs() > SIGNATURE_TTL {
        return Err(("SignatureDoesNotMatch", "Signature expired.".into()));
    }
    keyring.find_signer(&claim)
}

fn format_identity(arn: &str, as_json: bool) -> String {
    let account = arn.split(':').nth(4).unwrap();
    if as_json {
        let result = json!({"Account": account, "Arn": arn, "UserId": "FAKEUSER"});
        return json!({"GetCallerIdentityResponse": {"GetCallerIdentityResult": result}})
            .to_string();
    }
    format!(
        "<GetCallerIdentityResponse><GetCallerIdentityResult><Arn>{arn}</Arn>\
         <UserId>FAKEUSER</UserId><Account>{account}</Account>\
         </GetCallerIdentityResult></GetCallerIdentityResponse>"
    )
}

fn format_error(code: &str, message: &str, as_json: bool) -> String {
    if as_json {
        return json!({"Error": {"Code": code, "Message": message, "Type": "Sender"}}).to_string();
    }
    let message = message.replace('&', "&amp;");
    format!(
        "<ErrorResponse><Error><Code>{code}</Code><Message>{message}</Message></Error></ErrorResponse>"
    )
}
