//! Atomic writes. A change is committed together with the tasks that it enqueues.

use std::{collections::BTreeSet, time::Duration};

use aws_sdk_dynamodb::{
    operation::transact_write_items::TransactWriteItemsError,
    types::{AttributeValue, ConditionCheck, Delete, Put, TransactWriteItem},
};
use futures::FutureExt;
use jiff::Timestamp;

use super::{
    Item, Key, Lease, Range, Record, Store, StoreError, Stored, generate_id, keys, keys::Address,
    tasks,
};
use crate::model::{EnvironmentUid, Task};

const MAX_ACTIONS: usize = 100;
/// DynamoDB allows 4 MB, including items that are only checked or deleted.
const MAX_BYTES: usize = 2 << 20;

/// A set of writes that commit atomically. Each item may appear only once.
#[derive(Debug, Clone, Default)]
pub struct Tx {
    actions: Vec<Action>,
    enqueued_tasks: BTreeSet<Task>,
}

#[derive(Debug, Clone)]
struct Action {
    address: Address,
    effect: Effect,
    condition: Condition,
}

#[derive(Debug, Clone)]
enum Effect {
    Put { doc: String, revision: String, expires_at: Option<Timestamp> },
    Delete,
    None,
}

#[derive(Debug, Clone, PartialEq)]
enum Condition {
    None,
    Absent,
    Present,
    Revision(String),
}

impl Tx {
    pub fn put<T: Record>(&mut self, record: &T) {
        self.add_put(record, Condition::None);
    }

    /// Conditional on the record not existing.
    pub fn create<T: Record>(&mut self, record: T) -> Stored<T> {
        let revision = self.add_put(&record, Condition::Absent);
        Stored { value: record, revision }
    }

    /// Conditional on the revision of `stored`. The returned revision is valid after the commit.
    pub fn replace<T: Record>(&mut self, stored: &Stored<T>, record: T) -> Stored<T> {
        let revision = self.add_put(&record, Condition::Revision(stored.revision.clone()));
        Stored { value: record, revision }
    }

    pub fn delete<T>(&mut self, key: Key<T>) {
        self.add_action(key.address, Effect::Delete, Condition::None);
    }

    pub fn delete_unchanged<T: Record>(&mut self, stored: &Stored<T>) {
        self.add_action(
            stored.get_key().address,
            Effect::Delete,
            Condition::Revision(stored.revision.clone()),
        );
    }

    pub fn require_unchanged<T: Record>(&mut self, stored: &Stored<T>) {
        let condition = Condition::Revision(stored.revision.clone());
        self.add_action(stored.get_key().address, Effect::None, condition);
    }

    pub fn require_absent<T>(&mut self, key: Key<T>) {
        self.add_action(key.address, Effect::None, Condition::Absent);
    }

    pub fn require_present<T>(&mut self, key: Key<T>) {
        self.add_action(key.address, Effect::None, Condition::Present);
    }

    /// Makes `task` due at commit time.
    pub fn enqueue_task(&mut self, task: Task) {
        self.enqueued_tasks.insert(task);
    }

    pub fn remove_enqueued_task(&mut self, task: &Task) {
        self.enqueued_tasks.remove(task);
    }

    pub fn delete_task(&mut self, task: &Task) {
        self.add_action(tasks::get_task_address(task), Effect::Delete, Condition::None);
    }

    pub fn enqueued_tasks(&self) -> impl Iterator<Item = &Task> {
        self.enqueued_tasks.iter()
    }

    pub fn is_empty(&self) -> bool {
        self.actions.is_empty() && self.enqueued_tasks.is_empty()
    }

    fn add_put<T: Record>(&mut self, record: &T, condition: Condition) -> String {
        let doc = serde_json::to_string(record).expect("records serialize");
        let revision = generate_id();
        let effect =
            Effect::Put { doc, revision: revision.clone(), expires_at: record.get_expiry() };
        self.add_action(record.get_key().address, effect, condition);
        revision
    }

    /// A later action on the same item replaces an unconditional write.
    fn add_action(&mut self, address: Address, effect: Effect, condition: Condition) {
        self.actions.retain(|a| a.address != address || a.condition != Condition::None);
        debug_assert!(
            self.actions.iter().all(|a| a.address != address),
            "{address:?} appears twice in one transaction"
        );
        self.actions.push(Action { address, effect, condition });
    }
}

impl Action {
    /// Whether two transactions can share one action. A conditional write is never shared.
    fn is_duplicate_of(&self, other: &Self) -> bool {
        let has_same_effect = match (&self.effect, &other.effect) {
            (Effect::None, Effect::None) => return self.condition == other.condition,
            (Effect::Put { doc, .. }, Effect::Put { doc: other, .. }) => doc == other,
            (Effect::Delete, Effect::Delete) => true,
            _ => false,
        };
        has_same_effect && self.condition == Condition::None && other.condition == Condition::None
    }

    fn get_byte_count(&self) -> usize {
        match &self.effect {
            Effect::Put { doc, .. } => doc.len(),
            Effect::Delete | Effect::None => 0,
        }
    }

    fn to_item(&self) -> Item {
        let mut item = self.address.to_item();
        if let Effect::Put { doc, revision, expires_at } = &self.effect {
            item.insert("doc".into(), AttributeValue::S(doc.clone()));
            item.insert("rev".into(), AttributeValue::S(revision.clone()));
            item.extend(
                expires_at.map(|at| ("expiresAt".into(), tasks::encode_number(at.as_second()))),
            );
        }
        item
    }

    fn build_request(&self, table: &str) -> TransactWriteItem {
        let (expression, values) = match &self.condition {
            Condition::None => (None, None),
            Condition::Absent => (Some("attribute_not_exists(pk)".to_owned()), None),
            Condition::Present => (Some("attribute_exists(pk)".to_owned()), None),
            Condition::Revision(revision) => (
                Some("rev = :rev".to_owned()),
                Some(Item::from([(":rev".to_owned(), AttributeValue::S(revision.clone()))])),
            ),
        };
        // The SDK's three builders share these methods but no trait.
        macro_rules! build_conditional {
            ($builder:expr) => {
                $builder
                    .table_name(table)
                    .set_condition_expression(expression)
                    .set_expression_attribute_values(values)
                    .build()
                    .expect("the table and key are set")
            };
        }
        let request = TransactWriteItem::builder();
        let item = Some(self.to_item());
        match self.effect {
            Effect::Put { .. } => request.put(build_conditional!(Put::builder().set_item(item))),
            Effect::Delete => request.delete(build_conditional!(Delete::builder().set_key(item))),
            Effect::None => {
                request.condition_check(build_conditional!(ConditionCheck::builder().set_key(item)))
            }
        }
        .build()
    }
}

/// Independent transactions that are sent in one request. They may share an item only through
/// duplicate actions.
#[derive(Default)]
struct TransactionBatch<'a> {
    members: Vec<(usize, &'a Tx)>,
    /// Each action with the indexes of the transactions that contain it.
    actions: Vec<(&'a Action, Vec<usize>)>,
    enqueued_tasks: BTreeSet<&'a Task>,
}

impl<'a> TransactionBatch<'a> {
    fn find_action_index(&self, action: &Action) -> Option<usize> {
        self.actions.iter().position(|(other, _)| other.address == action.address)
    }

    fn has_capacity_for(&self, tx: &Tx) -> bool {
        let mut actions: Vec<&Action> = self.actions.iter().map(|(action, _)| *action).collect();
        for action in &tx.actions {
            match self.find_action_index(action) {
                None => actions.push(action),
                Some(action_index) if actions[action_index].is_duplicate_of(action) => {}
                Some(_) => return false,
            }
        }
        let task_count = self.enqueued_tasks.len()
            + tx.enqueued_tasks.iter().filter(|t| !self.enqueued_tasks.contains(t)).count();
        // One action is reserved for the lease check.
        actions.len() + task_count < MAX_ACTIONS
            && actions.iter().map(|action| action.get_byte_count()).sum::<usize>() <= MAX_BYTES
    }

    fn add_transaction(&mut self, index: usize, tx: &'a Tx) {
        self.members.push((index, tx));
        self.enqueued_tasks.extend(&tx.enqueued_tasks);
        for action in &tx.actions {
            match self.find_action_index(action) {
                Some(action_index) => self.actions[action_index].1.push(index),
                None => self.actions.push((action, vec![index])),
            }
        }
    }

    fn from_members(members: impl IntoIterator<Item = (usize, &'a Tx)>) -> Self {
        let mut batch = Self::default();
        members.into_iter().for_each(|(index, tx)| batch.add_transaction(index, tx));
        batch
    }
}

/// Backoff for DynamoDB contention, which lasts milliseconds.
#[derive(Default)]
pub(super) struct Backoff {
    attempt_count: u32,
}

impl Backoff {
    pub async fn wait(&mut self, reason: &str) -> Result<(), StoreError> {
        self.attempt_count += 1;
        if self.attempt_count > 8 {
            return Err(StoreError::Unavailable(format!(
                "{reason} after {} attempts",
                self.attempt_count
            )));
        }
        tokio::time::sleep(Duration::from_millis(fastrand::u64(1..=4 << self.attempt_count))).await;
        Ok(())
    }
}

impl Store {
    /// Writes one record unconditionally, at half the cost of a transaction.
    pub async fn put<T: Record>(&self, record: &T) -> Result<(), StoreError> {
        let mut tx = Tx::default();
        tx.put(record);
        let item = tx.actions.first().map(Action::to_item);
        self.client.put_item().table_name(&self.table).set_item(item).send().boxed().await?;
        Ok(())
    }

    /// Commits each transaction under its own conditions and `lease`, in as few requests as
    /// possible. Returns whether each was committed. A lost lease returns `Conflict`.
    pub async fn commit_transactions(
        &self,
        lease: Option<&Lease>,
        transactions: &[Tx],
        now: Timestamp,
    ) -> Result<Vec<bool>, StoreError> {
        let mut committed = vec![true; transactions.len()];
        let mut batch = TransactionBatch::default();
        for (index, tx) in transactions.iter().enumerate().filter(|(_, tx)| !tx.is_empty()) {
            if !batch.has_capacity_for(tx) {
                self.send_batch(lease, std::mem::take(&mut batch), now, &mut committed).await?;
            }
            batch.add_transaction(index, tx);
        }
        self.send_batch(lease, batch, now, &mut committed).await?;
        Ok(committed)
    }

    async fn send_batch(
        &self,
        lease: Option<&Lease>,
        mut batch: TransactionBatch<'_>,
        now: Timestamp,
        committed: &mut [bool],
    ) -> Result<(), StoreError> {
        let mut backoff = Backoff::default();
        while !batch.members.is_empty() {
            let mut items: Vec<_> =
                batch.actions.iter().map(|(action, _)| action.build_request(&self.table)).collect();
            items.extend(self.build_task_requests(lease, &batch.enqueued_tasks, now));
            let request = self.client.transact_write_items().set_transact_items(Some(items));
            let Err(error) = request.send().boxed().await else { return Ok(()) };
            let Some(TransactWriteItemsError::TransactionCanceledException(cancelled)) =
                error.as_service_error()
            else {
                return Err(error.into());
            };
            let mut any_failed = false;
            for (action_index, reason) in cancelled.cancellation_reasons().iter().enumerate() {
                match reason.code() {
                    Some("ConditionalCheckFailed") => {
                        // After `batch.actions`, only the lease item has a condition.
                        let (_, member_indexes) =
                            batch.actions.get(action_index).ok_or(StoreError::Conflict)?;
                        member_indexes.iter().for_each(|index| committed[*index] = false);
                        any_failed = true;
                    }
                    Some("ValidationError") => return Err(error.into()),
                    _ => {}
                }
            }
            if any_failed {
                batch = TransactionBatch::from_members(
                    batch.members.into_iter().filter(|(index, _)| committed[*index]),
                );
            } else {
                backoff.wait("TransactWriteItems conflicted or was throttled").await?;
            }
        }
        Ok(())
    }

    /// Deletes some of a deleted environment's items. Empty when none remain.
    pub async fn build_purge_transaction(
        &self,
        environment_uid: &EnvironmentUid,
    ) -> Result<Tx, StoreError> {
        // History is retained with its state records. A format 1 deletion left neither.
        let state_records = self.query_first(&keys::state_record_range(environment_uid), 1).await?;
        let prefixes: &[_] =
            if state_records.is_empty() { &[""] } else { &["derived#", "verified#"] };
        let mut tx = Tx::default();
        for prefix in prefixes {
            let range = Range::<()>::new(keys::archive_partition_key(environment_uid), prefix);
            for item in self.query_item_page(&range, None, MAX_ACTIONS / 2 - 1).await?.items {
                tx.add_action(Address::from_item(&item), Effect::Delete, Condition::None);
            }
        }
        Ok(tx)
    }
}
