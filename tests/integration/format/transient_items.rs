//! Adds, in process, the items that `serve` stores only for milliseconds or only at a large scale.

use serde_json::json;
use towpath::{
    engine::Caller,
    model::{Message, Task, compute_fingerprint},
    store::{
        embedded::EmbeddedDatabase,
        keys,
        records::{ApplyLock, PageCursor, StoredResult},
    },
};

use super::{
    stored_items::{filter_items, scan_items},
    virtual_engine::VirtualEngine,
};
use crate::harness::INVOCATION_TIMEOUT;

/// Leaves `Purge`, `Reconsider` and `Announce` pending, as no queued message is handled.
pub async fn add_pending_tasks(engine: &VirtualEngine<'_>) {
    let requests = [
        json!({"command": "delete", "kind": "Environment", "namespace": "gates", "name": "deleted"}),
        json!({"command": "delete", "kind": "Freeze", "name": "expired"}),
        json!({"command": "report", "environment": "in-flight/reported", "version": "1.1.0", "check": "e2e", "passed": true}),
    ];
    for request in requests {
        engine.send_command(request).await;
    }
    let task = Task::ReconcileEnvironment("in-flight/reported".parse().unwrap());
    engine.engine.handle_message(&Message::Run(task), INVOCATION_TIMEOUT).await.unwrap();
}

/// A page cursor needs over 500 environments, and a receipt's blob a result of over 64 KiB.
pub async fn add_records(
    engine: &VirtualEngine<'_>,
    database: &EmbeddedDatabase,
    blob_request_id: &str,
) {
    let store = database.create_store();
    let now = engine.engine.now();
    store.put(&ApplyLock { until: now + INVOCATION_TIMEOUT }).await.unwrap();

    // The cursor is at the end, so that this task cannot mask a lost task of an environment.
    let items = scan_items(database);
    let task_item = filter_items(&items, r#"task#"reconsider""#).next().unwrap();
    let last_key = filter_items(&items, "resource#Environment").map(|item| &item.sort_key).max();
    let cursor = PageCursor {
        task: Task::EnqueueAllEnvironments,
        generation: task_item.generation.unwrap(),
        after: last_key.unwrap().clone(),
        updated_at: now,
    };
    store.put(&cursor).await.unwrap();

    let key = keys::idempotency_key(&compute_fingerprint(&(
        Caller::TokenHolder.to_string(),
        blob_request_id,
    )));
    let mut receipt = store.get(&key).await.unwrap().unwrap().value;
    let StoredResult::Inline(result) = &receipt.result else {
        panic!("the receipt of {blob_request_id} is not inline");
    };
    receipt.result = StoredResult::Blob(store.put_blob(result, now).await.unwrap());
    store.put(&receipt).await.unwrap();
}
