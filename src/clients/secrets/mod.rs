//! Secret providers. Secret values are never stored or printed.

mod aws;
mod local;

use async_trait::async_trait;
use secrecy::SecretString;

pub use self::{aws::AwsSecrets, local::LocalSecrets};
use crate::model::{Kind, OperationError, SecretRef, strip_bom};

#[async_trait]
pub trait Secrets: Send + Sync {
    /// Returns the reason why an `owner` resource can never read `secret`, so `apply` rejects it.
    fn validate_secret_ref(&self, secret: &SecretRef, owner: Kind) -> Option<String>;

    /// Every error is transient, as a secret can be created or corrected later.
    async fn read(&self, secret: &SecretRef) -> Result<SecretString, OperationError>;
}

/// Strips the byte order mark and surrounding whitespace that an editor or `echo` may add.
fn normalize_secret(value: &str) -> SecretString {
    strip_bom(value).trim().into()
}
