//! One GitHub App: its key, its installations and their tokens.

use std::{collections::HashMap, sync::LazyLock};

use aws_lc_rs::{
    encoding::AsDer,
    rsa::{KeyPair, KeySize},
    signature::{KeyPair as _, RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey},
};
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{build_error_response, build_response};
use crate::git::hosting::BufferedRequest;

const APP_ID: u64 = 4242;
static KEY: LazyLock<KeyPair> = LazyLock::new(|| KeyPair::generate(KeySize::Rsa2048).unwrap());

#[derive(Default)]
pub struct App {
    /// IDs by owner.
    installations: HashMap<String, u64>,
    /// Each token's installation ID and expiry time.
    pub tokens: HashMap<String, (u64, Timestamp)>,
    pub token_lifetime: Option<SignedDuration>,
    serial: u64,
}

impl App {
    pub fn install(&mut self, owner: &str) -> String {
        self.serial += 1;
        self.installations.insert(owner.to_lowercase(), self.serial);
        let key = BASE64_STANDARD.encode(KEY.as_der().unwrap().as_ref());
        let pem = format!("-----BEGIN PRIVATE KEY-----\n{key}\n-----END PRIVATE KEY-----\n");
        json!({"appId": APP_ID, "privateKey": pem}).to_string()
    }

    pub fn find_token_owner(&self, token: &str) -> Option<String> {
        let (id, _) = self.tokens.get(token).filter(|(_, expiry)| *expiry > Timestamp::now())?;
        Some(
            self.installations
                .iter()
                .find(|(_, installation_id)| *installation_id == id)?
                .0
                .clone(),
        )
    }

    /// Returns `None` unless `route` is an endpoint that authenticates with the App's JWT.
    pub fn handle_request(
        &mut self,
        request: &BufferedRequest,
        route: &[&str],
    ) -> Option<Response> {
        let installation = match (request.method.as_str(), route) {
            ("GET", ["v3", "repos", owner, _, "installation"]) => {
                self.installations.get(&owner.to_lowercase())
            }
            ("POST", ["v3", "app", "installations", id, "access_tokens"]) => self
                .installations
                .values()
                .find(|installation_id| installation_id.to_string() == *id),
            _ => return None,
        };
        Some(match installation.copied() {
            _ if request.get_bearer_token().and_then(verify_jwt).is_none() => {
                build_error_response(401, "A JSON web token could not be decoded")
            }
            None => build_error_response(404, "Not Found"),
            Some(id) if request.method == "GET" => {
                build_response(200, json!({"id": id, "app_id": APP_ID}))
            }
            Some(id) => {
                self.serial += 1;
                let token = format!("ghs_{APP_ID}_{:0>300}", self.serial);
                let expiry =
                    Timestamp::now() + self.token_lifetime.unwrap_or(SignedDuration::from_hours(1));
                self.tokens.insert(token.clone(), (id, expiry));
                let permissions = json!({"contents": "write", "pull_requests": "write"});
                build_response(
                    201,
                    json!({"token": token, "expires_at": format!("{expiry:.0}"), "permissions": permissions}),
                )
            }
        })
    }
}

fn verify_jwt(jwt: &str) -> Option<()> {
    let decode = |part| BASE64_URL_SAFE_NO_PAD.decode(part).ok();
    let (signed, signature) = jwt.rsplit_once('.')?;
    let key = UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, KEY.public_key());
    key.verify(signed.as_bytes(), &decode(signature)?).ok()?;
    let claims: Value = serde_json::from_slice(&decode(signed.split_once('.')?.1)?).ok()?;
    let now = Timestamp::now().as_second();
    let is_issuer_valid = claims["iss"].to_string().trim_matches('"') == APP_ID.to_string();
    let is_current =
        claims["iat"].as_i64()? <= now && (now..=now + 600).contains(&claims["exp"].as_i64()?);
    (is_issuer_valid && is_current).then_some(())
}
