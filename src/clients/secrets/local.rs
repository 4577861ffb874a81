//! Secrets under `serve`: environment variables and files.

use async_trait::async_trait;
use secrecy::SecretString;

use super::{Secrets, normalize_secret};
use crate::model::{Kind, OperationError, SecretRef};

const UNSUPPORTED_SOURCE_MESSAGE: &str =
    "`towpath serve` reads secrets from {env: NAME} or {file: PATH}";

pub struct LocalSecrets;

#[async_trait]
impl Secrets for LocalSecrets {
    fn validate_secret_ref(&self, secret: &SecretRef, _: Kind) -> Option<String> {
        (!matches!(secret, SecretRef::Env(_) | SecretRef::File(_)))
            .then(|| UNSUPPORTED_SOURCE_MESSAGE.to_owned())
    }

    async fn read(&self, secret: &SecretRef) -> Result<SecretString, OperationError> {
        let value = match secret {
            SecretRef::Env(name) => std::env::var(name)
                .map_err(|_| format!("the variable {name} is not set for `towpath serve`")),
            SecretRef::File(path) => tokio::fs::read_to_string(path).await.map_err(|error| {
                format!("could not read the secret in {}: {error}", path.display())
            }),
            SecretRef::SecretsManager(_) | SecretRef::Ssm(_) => {
                Err(UNSUPPORTED_SOURCE_MESSAGE.to_owned())
            }
        };
        Ok(normalize_secret(&value.map_err(OperationError::transient)?))
    }
}
