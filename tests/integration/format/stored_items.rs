//! Reads raw table items, and checks that the format 1 fixture covers every kind.
//!
//! The names here are those stored by format 1. Do not rename them with the Rust identifiers.

use std::{collections::BTreeSet, fs};

use jiff::Timestamp;
use serde_json::{Value, json};
use tempfile::TempDir;
use towpath::store::embedded::EmbeddedDatabase;

use super::{
    fakes::SECRETS,
    fixture::{DATABASE_FILE, Fixture},
};
use crate::secrets::assert_no_secrets;

/// Prefixes of the partition key and the sort key.
const ITEM_KINDS: &[(&str, &str)] = &[
    ("meta", "format"),
    ("meta", "apply-lock"),
    ("meta", "settings"),
    ("resource#Connection", ""),
    ("resource#Environment", ""),
    ("resource#Freeze", ""),
    ("resource#Group", ""),
    ("resource#Notifier", ""),
    ("resource#PromotionPolicy", ""),
    ("resource#Receiver", ""),
    ("ledger#", ""),
    ("sources", ""),
    ("watches#git:", ""),
    ("watches#oci:", ""),
    ("watches#index:", ""),
    ("downstream#", ""),
    ("archive#", "derived#at#"),
    ("archive#", "derived#id#"),
    ("archive#", "verified#at#"),
    ("archive#", "verified#id#"),
    ("archive#", "history#"),
    ("archive#", "stint#"),
    ("archive#", "approval#"),
    ("blocks", ""),
    ("notice#", ""),
    ("promotions", ""),
    ("promotion#", ""),
    ("waiting#", ""),
    ("bookmark#", ""),
    ("budget#", ""),
    ("pull#", ""),
    ("applications", ""),
    ("receipt#", ""),
    ("deliveries", ""),
    ("audit", ""),
    ("blob#", ""),
    ("task#", ""),
];
const TASK_KINDS: [&str; 10] = [
    "discover",
    "advance",
    "announce",
    "reconsider",
    "notify",
    "purge",
    "prepare",
    "write",
    "review",
    "sync",
];
const PHASES: [&str; 6] =
    ["Pending", "Promoting", "Completed", "Failed", "Superseded", "Cancelled"];
/// A partition key prefix, and a JSON pointer that is not null in one of its documents.
const DOCUMENT_FIELDS: &[(&str, &str)] = &[
    ("ledger#in-flight/queued", "/queue/0"),
    ("ledger#in-flight/prepare", "/run/promotion/status/times/failingSince"),
    ("ledger#in-flight/commit-landed", "/run/step/write/intent"),
    ("ledger#in-flight/commit-rejected", "/run/step/write/intent"),
    ("ledger#in-flight/blob", "/run/rendered/0/blob"),
    ("ledger#in-flight/review", "/run/step/review/pullRequest"),
    ("ledger#in-flight/sync-window", "/run/step/sync"),
    ("ledger#in-flight/sync-landed", "/run/step/sync"),
    ("ledger#in-flight/rollout", "/run/step/await"),
    ("ledger#gates/test", "/current/healthySince"),
    ("ledger#gates/unapproved", "/approvalAskedFor"),
    ("ledger#gates/rollback", "/hold"),
    ("ledger#gates/failed", "/failure"),
    ("ledger#gates/cancelled", "/spent/0"),
    ("ledger#settled/terraform", "/current/reports/applied"),
    ("ledger#settled/instances", "/current/parts/0"),
    ("ledger#settled/drift", "/values"),
    ("promotions", "/status/preflight/0"),
    ("receipt#", "/result/inline"),
    ("receipt#", "/result/blob"),
];

pub struct StoredItem {
    pub partition_key: String,
    pub sort_key: String,
    pub document: Value,
    /// Set only for a pending task.
    pub due_at: Option<Timestamp>,
    pub generation: Option<i64>,
}

pub fn scan_items(database: &EmbeddedDatabase) -> Vec<StoredItem> {
    let mut request = json!({"TableName": "towpath"});
    let mut items = Vec::new();
    loop {
        let (status, body) = database.handle_request("Scan", &request.to_string());
        assert_eq!(status, 200, "{body}");
        let page: Value = serde_json::from_str(&body).unwrap();
        items.extend(page["Items"].as_array().unwrap().iter().map(parse_item));
        if page["LastEvaluatedKey"].is_null() {
            return items;
        }
        request["ExclusiveStartKey"] = page["LastEvaluatedKey"].clone();
    }
}

fn parse_item(item: &Value) -> StoredItem {
    let get_string = |name: &str| item[name]["S"].as_str();
    let get_number = |name: &str| item[name]["N"].as_str().map(|text| text.parse::<i64>().unwrap());
    StoredItem {
        partition_key: get_string("pk").unwrap().to_owned(),
        sort_key: get_string("sk").unwrap().to_owned(),
        document: get_string("doc").map_or(Value::Null, |text| serde_json::from_str(text).unwrap()),
        due_at: get_number("dueAt").map(|millis| Timestamp::from_millisecond(millis).unwrap()),
        generation: get_number("generation"),
    }
}

pub fn filter_items<'a>(
    items: &'a [StoredItem],
    partition_prefix: &'a str,
) -> impl Iterator<Item = &'a StoredItem> {
    items.iter().filter(move |item| item.partition_key.starts_with(partition_prefix))
}

fn scan_format_1() -> Vec<StoredItem> {
    let data_directory = TempDir::new().unwrap();
    scan_items(&Fixture::new(1).open_database_copy(&data_directory))
}

#[test]
fn fixture_contains_every_item_kind() {
    let items = scan_format_1();
    for (partition_prefix, sort_prefix) in ITEM_KINDS {
        assert!(
            filter_items(&items, partition_prefix)
                .any(|item| item.sort_key.starts_with(sort_prefix)),
            "no item has the key prefixes {partition_prefix:?} and {sort_prefix:?}"
        );
    }
}

#[test]
fn fixture_contains_every_task_kind_pending() {
    let items = scan_format_1();
    let pending_kinds: BTreeSet<_> = filter_items(&items, "task#")
        .filter(|item| item.due_at.is_some())
        .map(|item| item.partition_key.split('"').nth(1).unwrap())
        .collect();
    assert_eq!(pending_kinds, BTreeSet::from(TASK_KINDS));
}

#[test]
fn fixture_contains_every_phase_and_step() {
    let items = scan_format_1();
    // The phase of a running promotion is stored in its environment's record.
    let running = filter_items(&items, "ledger#").map(|item| &item.document["run"]["promotion"]);
    let phases: BTreeSet<_> = filter_items(&items, "promotions")
        .map(|item| &item.document)
        .chain(running)
        .filter_map(|promotion| promotion["status"]["phase"].as_str())
        .collect();
    assert_eq!(phases, BTreeSet::from(PHASES));
    for (partition_prefix, pointer) in DOCUMENT_FIELDS {
        let mut values = filter_items(&items, partition_prefix)
            .filter_map(|item| item.document.pointer(pointer));
        assert!(values.any(|value| !value.is_null()), "no {partition_prefix} item has {pointer}");
    }
}

#[test]
fn fixture_contains_no_secret() {
    let bytes = fs::read(Fixture::new(1).directory.join(DATABASE_FILE)).unwrap();
    assert_no_secrets(
        DATABASE_FILE,
        &String::from_utf8_lossy(&bytes),
        &SECRETS.map(|(_, value)| value),
    );
}
