//! The migration from format 1 gives the same items wherever it is interrupted.

use std::{
    fmt,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use aws_sdk_dynamodb::Client;
use aws_smithy_runtime_api::client::{
    http::{HttpConnector, HttpConnectorFuture},
    orchestrator::{HttpRequest, HttpResponse},
};
use aws_smithy_types::body::SdkBody;
use jiff::Timestamp;
use serde_json::Value;
use tempfile::TempDir;
use towpath::store::{Store, StoreError, embedded::EmbeddedDatabase, keys};

use super::{
    fixture::Fixture,
    stored_items::{filter_items, scan_items},
};

/// Rejects every request after the first `remaining`.
struct FailingConnector {
    database: EmbeddedDatabase,
    remaining: AtomicUsize,
}

impl fmt::Debug for FailingConnector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("FailingConnector")
    }
}

impl HttpConnector for FailingConnector {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        match self.remaining.try_update(Relaxed, Relaxed, |remaining| remaining.checked_sub(1)) {
            Ok(_) => self.database.call(request),
            Err(_) => HttpConnectorFuture::ready(Ok(HttpResponse::new(
                400.try_into().unwrap(),
                SdkBody::from("{}"),
            ))),
        }
    }
}

async fn migrate_environment(store: &Store, name: &str) -> Result<(), StoreError> {
    let stored = store.get(&keys::environment_record_key(&name.parse().unwrap())).await?.unwrap();
    store.migrate_environment(stored, Timestamp::UNIX_EPOCH).await.map(drop)
}

fn list_documents(database: &EmbeddedDatabase) -> Vec<(String, String, Value)> {
    let items = scan_items(database).into_iter();
    let mut documents: Vec<_> =
        items.map(|item| (item.partition_key, item.sort_key, item.document)).collect();
    documents.sort_by_key(|(partition_key, sort_key, _)| (partition_key.clone(), sort_key.clone()));
    documents
}

#[tokio::test]
async fn interrupted_migration_resumes_with_same_result() {
    for name in ["gates/test", "gates/frozen", "gates/rollback", "gates/unhealthy"] {
        let mut results = Vec::new();
        for request_count in 0.. {
            let data_directory = TempDir::new().unwrap();
            let database = Fixture::new(1).open_database_copy(&data_directory);
            let connector =
                FailingConnector { database: database.clone(), remaining: request_count.into() };
            let store = Store::new(
                Client::from_conf(EmbeddedDatabase::build_config(connector).build()),
                "towpath",
            );
            let is_complete = migrate_environment(&store, name).await.is_ok();
            if !is_complete {
                migrate_environment(&database.create_store(), name).await.unwrap();
            }
            results.push(list_documents(&database));
            if is_complete {
                // A format 1 worker requires this field, so it cannot rewrite the record.
                let items = scan_items(&database);
                let key = format!("ledger#{name}");
                let record = &filter_items(&items, &key).next().unwrap().document;
                assert_eq!(
                    (&record["incarnation"], &record["isMigrated"]),
                    (&Value::Null, &Value::Bool(true))
                );
                break;
            }
        }
        assert!(results.len() > 8, "{name} made only {} requests", results.len());
        assert!(results.iter().all(|result| *result == results[0]), "{name}");
    }
}
