//! The primary key of each record type. These keys are part of the storage format.

use std::{fmt::Display, marker::PhantomData};

use aws_sdk_dynamodb::types::AttributeValue;
use jiff::{SignedDuration, Timestamp};
use serde::{Serialize, de::DeserializeOwned};

use super::{Item, records::*};
use crate::model::{
    AppName, AuditEntry, Block, BranchId, Delivery, EnvName, EnvironmentRecord, EnvironmentUid,
    Kind, Name, Promotion, QualifiedName, Resource, ResourceId, SourceId, StateId, StateRecord,
    Subscription, Task, Watch, compute_fingerprint,
};

pub trait Record: Serialize + DeserializeOwned + Send + Sync {
    fn get_key(&self) -> Key<Self>;

    /// The time after which DynamoDB may delete the record. It remains readable until deleted.
    fn get_expiry(&self) -> Option<Timestamp> {
        None
    }
}

#[derive(Debug)]
pub struct Key<T> {
    pub(super) address: Address,
    record: PhantomData<fn() -> T>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct Address {
    pub partition: String,
    pub sort: String,
}

impl Address {
    pub fn to_item(&self) -> Item {
        Item::from([
            ("pk".to_owned(), AttributeValue::S(self.partition.clone())),
            ("sk".to_owned(), AttributeValue::S(self.sort.clone())),
        ])
    }

    pub fn from_item(item: &Item) -> Self {
        Self {
            partition: super::get_string_attribute(item, "pk").into(),
            sort: super::get_string_attribute(item, "sk").into(),
        }
    }
}

impl<T> Key<T> {
    pub fn new(partition: impl Display, sort: impl Display) -> Self {
        let address = Address { partition: partition.to_string(), sort: sort.to_string() };
        Self { address, record: PhantomData }
    }

    /// The `after` cursor that resumes a range query after this record.
    pub fn into_cursor(self) -> String {
        self.address.sort
    }
}

/// The records of one partition whose sort keys share a prefix.
#[derive(Debug)]
pub struct Range<T> {
    pub(super) partition: String,
    pub(super) prefix: String,
    pub(super) ascending: bool,
    pub(super) is_eventually_consistent: bool,
    record: PhantomData<fn() -> T>,
}

impl<T> Range<T> {
    pub fn new(partition: impl Display, prefix: impl Display) -> Self {
        let partition = partition.to_string();
        let prefix = prefix.to_string();
        Self {
            partition,
            prefix,
            ascending: true,
            is_eventually_consistent: false,
            record: PhantomData,
        }
    }

    /// Halves the read cost, but results may be a second stale. Only for polls, which make no
    /// decisions.
    pub fn with_eventual_consistency(self) -> Self {
        Self { is_eventually_consistent: true, ..self }
    }

    fn with_descending_order(self) -> Self {
        Self { ascending: false, ..self }
    }

    fn into_key(self, suffix: impl Display) -> Key<T> {
        Key::new(self.partition, format!("{}{suffix}", self.prefix))
    }

    pub fn contains_cursor(&self, cursor: &str) -> bool {
        !cursor.is_empty() && cursor.len() <= 1024 && cursor.starts_with(&self.prefix)
    }
}

macro_rules! impl_record {
    ($type:ty, |$record:ident| $key:expr $(, expires $expires:expr)?) => {
        impl Record for $type {
            fn get_key(&self) -> Key<Self> {
                let $record = self;
                $key
            }
            $(fn get_expiry(&self) -> Option<Timestamp> {
                let $record = self;
                $expires
            })?
        }
    };
}

fn format_sortable_time(time: Timestamp) -> String {
    format!("{:014}", time.as_millisecond())
}

fn add_days(time: Timestamp, day_count: i64) -> Option<Timestamp> {
    Some(time + SignedDuration::from_hours(24 * day_count))
}

fn format_namespace_prefix(namespace: Option<&Name>) -> String {
    namespace.map_or_default(|namespace| format!("{namespace}/"))
}

pub fn format_key() -> Key<Format> {
    Key::new("meta", "format")
}
impl_record!(Format, |_record| format_key());

pub fn apply_lock_key() -> Key<ApplyLock> {
    Key::new("meta", "apply-lock")
}
impl_record!(ApplyLock, |_record| apply_lock_key());

pub fn settings_version_key() -> Key<SettingsVersion> {
    Key::new("meta", "settings")
}
impl_record!(SettingsVersion, |_record| settings_version_key());

/// If `namespace` is `None`, covers all namespaces and the shared resources.
pub fn resource_range(kind: Kind, namespace: Option<&Name>) -> Range<Resource> {
    Range::new(format!("resource#{kind}"), format_namespace_prefix(namespace))
}

pub fn resource_key(id: &ResourceId) -> Key<Resource> {
    resource_range(id.kind, id.namespace.as_ref()).into_key(&id.name)
}
impl_record!(Resource, |record| resource_key(&record.get_id()));

pub fn environment_record_key(environment: &EnvName) -> Key<EnvironmentRecord> {
    Key::new(format!("ledger#{environment}"), "ledger")
}
impl_record!(EnvironmentRecord, |record| environment_record_key(&record.name));

pub fn source_range() -> Range<Source> {
    Range::new("sources", "")
}
impl_record!(Source, |record| source_range().into_key(&record.0));

pub fn watch_range(source: &SourceId) -> Range<Watch> {
    Range::new(format!("watches#{source}"), "")
}

/// An edited subscription has a different key, so it starts without a `min_rank`.
pub fn watch_key(environment: &EnvName, subscription: &Subscription) -> Key<Watch> {
    watch_range(&subscription.get_source_id())
        .into_key(format!("{environment}#{}", compute_fingerprint(subscription)))
}
impl_record!(Watch, |record| watch_key(&record.environment, &record.subscription));

pub fn downstream_range(upstream: &EnvName) -> Range<Downstream> {
    Range::new(format!("downstream#{upstream}"), "")
}
impl_record!(Downstream, |record| downstream_range(&record.upstream).into_key(&record.environment));

/// One partition contains an environment's state indexes and history.
pub(super) fn archive_partition_key(environment_uid: &EnvironmentUid) -> String {
    format!("archive#{}", environment_uid.0)
}

fn state_index_prefix_range<T>(state_index: &StateIndex, prefix: &str) -> Range<T> {
    match state_index {
        StateIndex::Derived(environment_uid) => {
            Range::new(archive_partition_key(environment_uid), format!("derived#{prefix}"))
        }
        StateIndex::Verified(environment_uid) => {
            Range::new(archive_partition_key(environment_uid), format!("verified#{prefix}"))
        }
    }
}

pub fn state_index_range(state_index: &StateIndex) -> Range<StateIndexEntry> {
    state_index_prefix_range(state_index, "at#").with_descending_order()
}
impl_record!(StateIndexEntry, |record| {
    state_index_range(&record.index).into_key(format!(
        "{}#{}",
        format_sortable_time(record.state.first_seen),
        record.state.id
    ))
});

pub fn state_id_prefix_range(
    state_index: &StateIndex,
    id_prefix: &str,
) -> Range<StateIndexIdEntry> {
    state_index_prefix_range(state_index, &format!("id#{id_prefix}"))
}

pub fn state_by_id_key(state_index: &StateIndex, id: &StateId) -> Key<StateIndexIdEntry> {
    state_id_prefix_range(state_index, "").into_key(id)
}
impl_record!(StateIndexIdEntry, |record| state_by_id_key(&record.index, &record.state.id));

pub fn history_range(environment_uid: &EnvironmentUid) -> Range<HistoryRecord> {
    Range::new(archive_partition_key(environment_uid), "history#").with_descending_order()
}

pub fn history_key(environment_uid: &EnvironmentUid, position: u64) -> Key<HistoryRecord> {
    history_range(environment_uid).into_key(format!("{position:012}"))
}
impl_record!(HistoryRecord, |record| history_key(&record.environment_uid, record.entry.position));

pub fn state_record_range(history_uid: &EnvironmentUid) -> Range<StateRecord> {
    Range::new(archive_partition_key(history_uid), "state#")
}

pub fn state_record_key(history_uid: &EnvironmentUid, state: &StateId) -> Key<StateRecord> {
    state_record_range(history_uid).into_key(state)
}
impl_record!(StateRecord, |record| state_record_key(&record.history_uid, &record.state));

pub fn deleted_environment_key(environment: &EnvName) -> Key<DeletedEnvironment> {
    Key::new(format!("deleted#{environment}"), "record")
}
impl_record!(DeletedEnvironment, |record| deleted_environment_key(&record.0.name));

pub fn block_range() -> Range<Block> {
    Range::new("blocks", "")
}
impl_record!(Block, |record| block_range().into_key(record.artifact.format_identity()));

pub fn outbox_key(id: &str) -> Key<OutboxEntry> {
    Key::new(format!("notice#{id}"), "notice")
}
impl_record!(OutboxEntry, |record| outbox_key(&record.notification.id));

pub fn promotion_range(namespace: Option<&Name>) -> Range<Promotion> {
    Range::new("promotions", format_namespace_prefix(namespace)).with_descending_order()
}

pub fn environment_promotion_range(environment: &EnvName) -> Range<Promotion> {
    Range::new("promotions", format!("{environment}/")).with_descending_order()
}

pub fn promotion_key(name: &PromotionName) -> Key<Promotion> {
    environment_promotion_range(&name.environment).into_key(format!(
        "{}/{}",
        format_sortable_time(name.created),
        name.name.name
    ))
}
impl_record!(Promotion, |record| promotion_key(&PromotionName::from_promotion(record)));

pub fn promotion_name_key(name: &QualifiedName) -> Key<PromotionName> {
    Key::new(format!("promotion#{name}"), "name")
}
impl_record!(PromotionName, |record| promotion_name_key(&record.name));

impl PromotionName {
    pub fn from_promotion(promotion: &Promotion) -> Self {
        Self {
            name: promotion.metadata.get_qualified_name(),
            environment: promotion.environment.clone(),
            created: promotion.status.times.created,
        }
    }
}

/// Rollbacks sort first, so they are included in the next commit regardless of queue length.
pub fn branch_queue_range(branch: &BranchId) -> Range<BranchQueueEntry> {
    Range::new(format!("waiting#{}#{}", branch.repo, branch.branch), "")
}
impl_record!(BranchQueueEntry, |record| {
    let rank = u8::from(!record.rollback);
    branch_queue_range(&record.branch).into_key(format!(
        "{rank}#{}#{}",
        format_sortable_time(record.created),
        record.environment
    ))
});

pub fn page_cursor_key(task: &Task) -> Key<PageCursor> {
    // Storage format 1 uses these names for the two paginated tasks.
    let name = match task {
        Task::EnqueueDownstream(environment) => format!("Announce({environment})"),
        Task::EnqueueAllEnvironments => "Reconsider".to_owned(),
        _ => task.to_string(),
    };
    Key::new(format!("bookmark#{name}"), "bookmark")
}
impl_record!(PageCursor, |record| page_cursor_key(&record.task), expires add_days(record.updated_at, 1));

pub fn write_budget_key(connection: &ResourceId) -> Key<WriteBudget> {
    Key::new(format!("budget#{connection}"), "budget")
}
impl_record!(WriteBudget, |record| write_budget_key(&record.connection), expires add_days(record.full_at, 1));

pub fn awaited_pull_request_key(canonical_repo: &str, number: u64) -> Key<AwaitedPullRequest> {
    Key::new(format!("pull#{canonical_repo}"), number)
}
impl_record!(AwaitedPullRequest, |record| awaited_pull_request_key(&record.repo, record.number));

pub fn watched_application_range(app: Option<&AppName>) -> Range<WatchedApplication> {
    Range::new("applications", app.map_or_default(|app| format!("{app}#")))
}
impl_record!(WatchedApplication, |record| {
    let watcher = compute_fingerprint(&(&record.environment, &record.observed.connection));
    watched_application_range(Some(&record.observed.app)).into_key(watcher)
});

pub fn idempotency_key(id: &str) -> Key<IdempotencyRecord> {
    Key::new(format!("receipt#{id}"), "receipt")
}
impl_record!(IdempotencyRecord, |record| idempotency_key(&record.id), expires add_days(record.created_at, 1));

pub fn delivery_range() -> Range<Delivery> {
    Range::new("deliveries", "").with_descending_order()
}
impl_record!(
    Delivery,
    |record| delivery_range().into_key(format!("{}#{}", format_sortable_time(record.received_at), record.id)),
    expires add_days(record.received_at, 7)
);

pub fn audit_range() -> Range<AuditEntry> {
    Range::new("audit", "").with_descending_order()
}
impl_record!(AuditEntry, |record| audit_range().into_key(format!(
    "{}#{}",
    format_sortable_time(record.at),
    record.id
)));

/// The cursor after which the audit range contains only entries older than `time`.
pub fn format_audit_cursor(time: Timestamp) -> String {
    format_sortable_time(time)
}
