//! The DynamoDB table: typed records, transactions and tasks. Every read is strongly consistent,
//! except for queries of the due-task index and reads by polls.
//!
//! SDK futures are boxed at the call site because each is several kilobytes.

mod blob;
#[cfg(feature = "cli")]
pub mod embedded;
pub mod keys;
mod migration;
mod reads;
pub mod records;
mod tasks;
mod transaction;

use std::{collections::HashMap, ops::Deref};

use aws_sdk_dynamodb::{
    Client,
    error::{ProvideErrorMetadata, SdkError},
    types::AttributeValue,
};
pub use keys::{Key, Range, Record};
use serde::de::DeserializeOwned;
pub use tasks::{DueTask, Lease, TaskCompletion};
pub use transaction::Tx;

use crate::model::OperationError;

/// The storage format version. A table with a higher version is rejected.
pub const FORMAT_VERSION: u32 = 2;

#[derive(Debug, Clone)]
pub struct Store {
    client: Client,
    table: String,
}

#[derive(Debug, Clone, thiserror::Error)]
pub enum StoreError {
    /// Nothing was written. The caller must reload the records and retry.
    #[error("write conflict: a record changed after it was read")]
    Conflict,
    /// A write may or may not have taken effect.
    #[error("the table is unavailable: {0}")]
    Unavailable(String),
    #[error("the stored item {key} cannot be read: {cause}")]
    Unreadable { key: String, cause: String },
    #[error(
        "the table has format {0}, but this towpath supports up to format {FORMAT_VERSION}; run the newer release that wrote it"
    )]
    NewerFormat(u32),
}

impl From<StoreError> for OperationError {
    fn from(error: StoreError) -> Self {
        Self::transient(error.to_string())
    }
}

impl<E, R> From<SdkError<E, R>> for StoreError
where
    E: ProvideErrorMetadata + std::error::Error + 'static,
    R: std::fmt::Debug + 'static,
{
    fn from(error: SdkError<E, R>) -> Self {
        if error.code() == Some("ConditionalCheckFailedException") {
            return Self::Conflict;
        }
        let chain = std::iter::successors(Some(&error as &dyn std::error::Error), |e| e.source());
        Self::Unavailable(chain.last().map_or_default(ToString::to_string))
    }
}

/// A record with the revision at which it was read, for conditional writes.
#[derive(Debug, Clone)]
pub struct Stored<T> {
    pub value: T,
    /// Random, so that a deleted and recreated record never matches an old revision.
    revision: String,
}

impl<T> Deref for Stored<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

type Item = HashMap<String, AttributeValue>;

fn get_string_attribute<'a>(item: &'a Item, attribute: &str) -> &'a str {
    item.get(attribute).and_then(|value| value.as_s().ok()).map_or_default(String::as_str)
}

fn decode_item<T: DeserializeOwned>(item: &Item) -> Result<Stored<T>, StoreError> {
    let value = serde_json::from_str(get_string_attribute(item, "doc")).map_err(|error| {
        StoreError::Unreadable {
            key: format!(
                "{} {}",
                get_string_attribute(item, "pk"),
                get_string_attribute(item, "sk")
            ),
            cause: error.to_string(),
        }
    })?;
    Ok(Stored { value, revision: get_string_attribute(item, "rev").to_owned() })
}

pub fn generate_id() -> String {
    format!("{:016x}", uuid::Uuid::new_v4().as_u64_pair().1)
}

impl Store {
    pub fn new(client: Client, table: impl Into<String>) -> Self {
        Self { client, table: table.into() }
    }

    /// Fails if the table's format is newer than [`FORMAT_VERSION`]. An empty table is accepted.
    pub async fn check_format(&self) -> Result<(), StoreError> {
        match self.get(&keys::format_key()).await? {
            Some(format) if format.version > FORMAT_VERSION => {
                Err(StoreError::NewerFormat(format.version))
            }
            _ => Ok(()),
        }
    }
}
