//! Secrets on Lambda: Secrets Manager and SSM, under the stack's name.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, OnceLock},
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use aws_config::SdkConfig;
use secrecy::SecretString;

use super::{Secrets, normalize_secret};
use crate::{
    clients::aws::describe_error,
    model::{Kind, OperationError, SecretRef},
};

/// How long a warm function may keep using a secret value after rotation.
const CACHE_TTL: Duration = Duration::from_mins(2);
/// The `webhook` function's role can read only secrets under this prefix, and no other role can.
const RECEIVERS_PREFIX: &str = "receivers/";

/// Locked during a fetch, so that a batch of tasks sends one request.
type CacheSlot = Arc<tokio::sync::Mutex<Option<(SystemTime, SecretString)>>>;

pub struct AwsSecrets {
    aws: SdkConfig,
    stack: String,
    secrets_manager: OnceLock<aws_sdk_secretsmanager::Client>,
    ssm: OnceLock<aws_sdk_ssm::Client>,
    cache: Mutex<HashMap<SecretRef, CacheSlot>>,
}

impl AwsSecrets {
    pub fn new(aws: &SdkConfig, stack: &str) -> Self {
        Self {
            aws: aws.clone(),
            stack: stack.to_owned(),
            secrets_manager: Default::default(),
            ssm: Default::default(),
            cache: Default::default(),
        }
    }

    /// Returns the name of `secret` relative to the stack's prefix, or `None` if it is outside.
    fn strip_stack_prefix<'a>(&self, secret: &'a SecretRef) -> Option<&'a str> {
        let name = match secret {
            SecretRef::SecretsManager(name) => name,
            SecretRef::Ssm(name) => name.strip_prefix('/')?,
            // These could expose the credentials of the function's role.
            SecretRef::Env(_) | SecretRef::File(_) => return None,
        };
        name.strip_prefix(&self.stack)?.strip_prefix('/').filter(|rest| !rest.is_empty())
    }

    fn format_allowed_locations(&self, prefix: &str) -> String {
        let name = format!("{}/{prefix}NAME", self.stack);
        format!("{{secretsManager: {name}}} or {{ssm: /{name}}}")
    }

    async fn fetch_secret(&self, secret: &SecretRef) -> Result<String, String> {
        let (name, value) = match (secret, self.strip_stack_prefix(secret)) {
            (SecretRef::SecretsManager(name), Some(_)) => {
                let client = self
                    .secrets_manager
                    .get_or_init(|| aws_sdk_secretsmanager::Client::new(&self.aws));
                let result = client.get_secret_value().secret_id(name).send().await;
                (name, result.map(|output| output.secret_string).map_err(|e| describe_error(&e)))
            }
            (SecretRef::Ssm(name), Some(_)) => {
                let client = self.ssm.get_or_init(|| aws_sdk_ssm::Client::new(&self.aws));
                let result = client.get_parameter().name(name).with_decryption(true).send().await;
                (name, result.map(|output| output.parameter?.value).map_err(|e| describe_error(&e)))
            }
            _ => {
                return Err(format!(
                    "this stack reads secrets only from {}",
                    self.format_allowed_locations("")
                ));
            }
        };
        value
            .and_then(|text| text.ok_or_else(|| "the value is binary; store it as text".to_owned()))
            .map_err(|reason| format!("could not read the secret {name}: {reason}"))
    }
}

#[async_trait]
impl Secrets for AwsSecrets {
    fn validate_secret_ref(&self, secret: &SecretRef, owner: Kind) -> Option<String> {
        let is_for_receivers =
            self.strip_stack_prefix(secret).map(|name| name.starts_with(RECEIVERS_PREFIX));
        match (owner == Kind::Receiver, is_for_receivers) {
            (true, Some(true)) | (false, Some(false)) => None,
            (true, _) => Some(format!(
                "this stack reads it only from {}",
                self.format_allowed_locations(RECEIVERS_PREFIX)
            )),
            (false, None) => {
                Some(format!("this stack reads it only from {}", self.format_allowed_locations("")))
            }
            (false, Some(true)) => Some(format!(
                "{RECEIVERS_PREFIX} is reserved for Receivers; use {}",
                self.format_allowed_locations("")
            )),
        }
    }

    async fn read(&self, secret: &SecretRef) -> Result<SecretString, OperationError> {
        let slot = self.cache.lock().unwrap().entry(secret.clone()).or_default().clone();
        let mut slot = slot.lock().await;
        // Wall-clock time, as it keeps advancing while Lambda freezes the process.
        let now = self.aws.time_source().unwrap_or_default().now();
        if let Some((_, value)) = slot.as_ref().filter(|(read_at, _)| now < *read_at + CACHE_TTL) {
            return Ok(value.clone());
        }
        let value =
            normalize_secret(&self.fetch_secret(secret).await.map_err(OperationError::transient)?);
        *slot = Some((now, value.clone()));
        Ok(value)
    }
}

#[cfg(test)]
mod tests {
    use aws_smithy_async::time::StaticTimeSource;
    use secrecy::ExposeSecret;
    use serde_json::{Value, json};

    use super::{SecretRef::*, *};
    use crate::clients::aws::testing::FakeAwsService;

    fn handle_request(request: &Value) -> (u16, Value) {
        match (request["SecretId"].as_str(), request["WithDecryption"].as_bool()) {
            (Some("towpath/git"), _) => (200, json!({"SecretString": "\u{feff}token\r\n"})),
            (Some("towpath/binary"), _) => (200, json!({"SecretBinary": "AAAA"})),
            (None, Some(true)) => (200, json!({"Parameter": {"Value": "pem"}})),
            _ => (400, json!({"__type": "ResourceNotFoundException", "message": "no such secret"})),
        }
    }

    #[test]
    fn secret_prefix_is_restricted_by_owner_kind() {
        let secrets = AwsSecrets::new(&SdkConfig::builder().build(), "towpath");
        for (secret, for_connection, for_receiver) in [
            (SecretsManager("towpath/github".into()), true, false),
            (Ssm("/towpath/ca".into()), true, false),
            (SecretsManager("towpath/receivers/github".into()), false, true),
            (Ssm("/towpath/receivers/github".into()), false, true),
            (SecretsManager("towpath-dev/github".into()), false, false),
            (SecretsManager("towpath/".into()), false, false),
            (Ssm("towpath/ca".into()), false, false),
            (Env("AWS_SECRET_ACCESS_KEY".into()), false, false),
            (File("towpath/github".into()), false, false),
        ] {
            let allowed = [Kind::Connection, Kind::Receiver]
                .map(|owner| secrets.validate_secret_ref(&secret, owner).is_none());
            assert_eq!(allowed, [for_connection, for_receiver], "{secret:?}");
        }
    }

    #[tokio::test]
    async fn secret_is_cached_until_ttl_expires() {
        let service = FakeAwsService::start(handle_request).await;
        let mut secrets = AwsSecrets::new(&service.aws, "towpath");
        let git_secret = SecretsManager("towpath/git".into());
        for (seconds, expected_request_count) in [(0, 1), (119, 1), (120, 2)] {
            let clock = StaticTimeSource::from_secs(1_900_000_000 + seconds);
            secrets.aws = service.aws.to_builder().time_source(clock).build();
            let (first, second) =
                tokio::join!(secrets.read(&git_secret), secrets.read(&git_secret));
            assert_eq!(
                [first.unwrap().expose_secret(), second.unwrap().expose_secret()],
                ["token"; 2]
            );
            assert_eq!(service.get_requests().len(), expected_request_count);
        }
        assert_eq!(secrets.read(&Ssm("/towpath/ca".into())).await.unwrap().expose_secret(), "pem");
    }

    #[tokio::test]
    async fn read_error_includes_reason() {
        let service = FakeAwsService::start(handle_request).await;
        let secrets = AwsSecrets::new(&service.aws, "towpath");
        for (secret, expected_message) in [
            (SecretsManager("towpath/gone".into()), "towpath/gone: no such secret"),
            (SecretsManager("towpath/binary".into()), "store it as text"),
            (SecretsManager("other/git".into()), "only from"),
            (Env("PATH".into()), "only from"),
        ] {
            let error = secrets.read(&secret).await.unwrap_err();
            assert!(error.is_transient() && error.message.contains(expected_message), "{error}");
        }
        assert_eq!(service.get_requests().len(), 2);
    }
}
