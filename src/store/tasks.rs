//! Task items: a due time, a generation and a lease.
//!
//! Enqueueing always increments the generation. A worker clears or postpones the due time only if
//! the generation is unchanged since its claim, so a task enqueued during a run always runs again.

use std::collections::BTreeSet;

use aws_sdk_dynamodb::{
    error::ProvideErrorMetadata,
    types::{AttributeValue, ConditionCheck, ReturnValue, TransactWriteItem, Update},
};
use futures::{FutureExt, future::try_join_all};
use jiff::{SignedDuration, Timestamp};

use super::{
    Item, Store, StoreError, generate_id, get_string_attribute, keys::Address, transaction::Backoff,
};
use crate::model::Task;

pub const DUE_INDEX: &str = "due";
/// Distributes writes to the due index over several partitions.
const SHARD_COUNT: usize = 4;
/// A task enqueued by a host whose clock is ahead must still be claimable.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_secs(1);
const IDLE_TASK_TTL: SignedDuration = SignedDuration::from_hours(30 * 24);

const ENQUEUE_EXPRESSION: &str =
    "SET dueAt = :now, dueShard = :shard ADD generation :one REMOVE expiresAt";
const LEASE_CONDITION: &str = "lease = :lease";

/// A worker's exclusive right to run a task.
#[derive(Debug)]
pub struct Lease {
    pub task: Task,
    /// The number of consecutive failed runs.
    pub failure_count: u32,
    pub due_since: Timestamp,

    id: String,
    generation: i64,
}

/// How a task is rescheduled after a run.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum TaskCompletion {
    Idle,
    RunAt(Timestamp),
    /// The run failed. The task is retried at this time or when it is next enqueued.
    RetryAt(Timestamp),
}

#[derive(Debug, Clone)]
pub struct DueTask {
    pub task: Task,
    pub due_at: Timestamp,
}

pub(super) fn get_task_address(task: &Task) -> Address {
    let json = serde_json::to_string(task).expect("tasks serialize");
    Address { partition: format!("task#{json}"), sort: "task".to_owned() }
}

pub(super) fn encode_number(value: i64) -> AttributeValue {
    AttributeValue::N(value.to_string())
}

fn encode_timestamp(at: Timestamp) -> AttributeValue {
    encode_number(at.as_millisecond())
}

fn get_number_attribute(item: &Item, attribute: &str) -> Option<i64> {
    item.get(attribute)?.as_n().ok()?.parse().ok()
}

fn get_timestamp_attribute(item: &Item, attribute: &str) -> Option<Timestamp> {
    Timestamp::from_millisecond(get_number_attribute(item, attribute)?).ok()
}

fn build_expression_values<const N: usize>(pairs: [(&str, AttributeValue); N]) -> Item {
    pairs.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}

fn build_enqueue_values(task: &Task, now: Timestamp) -> Item {
    let shard =
        get_task_address(task).partition.bytes().map(usize::from).sum::<usize>() % SHARD_COUNT;
    build_expression_values([
        (":now", encode_timestamp(now)),
        (":shard", AttributeValue::S(shard.to_string())),
        (":one", encode_number(1)),
    ])
}

impl Lease {
    /// Constant across runs until the task is enqueued again.
    pub fn generation(&self) -> i64 {
        self.generation
    }

    fn to_expression_value(&self) -> (&'static str, AttributeValue) {
        (":lease", AttributeValue::S(self.id.clone()))
    }
}

impl Store {
    /// Builds the transaction items that enqueue `tasks` and check `lease`.
    pub(super) fn build_task_requests(
        &self,
        lease: Option<&Lease>,
        tasks: &BTreeSet<&Task>,
        now: Timestamp,
    ) -> Vec<TransactWriteItem> {
        let build_enqueue_request = |task: &&Task| {
            let task_lease = lease.filter(|lease| lease.task == **task);
            let mut expression_values = build_enqueue_values(task, now);
            expression_values.extend(
                task_lease
                    .iter()
                    .flat_map(|lease| build_expression_values([lease.to_expression_value()])),
            );
            let update = Update::builder()
                .table_name(&self.table)
                .set_key(Some(get_task_address(task).to_item()))
                .update_expression(ENQUEUE_EXPRESSION)
                .set_condition_expression(task_lease.map(|_| LEASE_CONDITION.to_owned()))
                .set_expression_attribute_values(Some(expression_values));
            TransactWriteItem::builder()
                .update(update.build().expect("required fields are set"))
                .build()
        };
        let check = lease.filter(|lease| !tasks.contains(&lease.task)).map(|lease| {
            let check = ConditionCheck::builder()
                .table_name(&self.table)
                .set_key(Some(get_task_address(&lease.task).to_item()))
                .condition_expression(LEASE_CONDITION)
                .set_expression_attribute_values(Some(build_expression_values([
                    lease.to_expression_value()
                ])));
            TransactWriteItem::builder()
                .condition_check(check.build().expect("required fields are set"))
                .build()
        });
        tasks.iter().map(build_enqueue_request).chain(check).collect()
    }

    /// Returns `None` if `condition` failed.
    async fn update_task(
        &self,
        task: &Task,
        update: &str,
        condition: Option<&str>,
        values: Item,
    ) -> Result<Option<Item>, StoreError> {
        let request = self
            .client
            .update_item()
            .table_name(&self.table)
            .set_key(Some(get_task_address(task).to_item()))
            .update_expression(update)
            .set_condition_expression(condition.map(str::to_owned))
            .set_expression_attribute_values(Some(values))
            .return_values(ReturnValue::AllNew);
        let mut backoff = Backoff::default();
        loop {
            match request.clone().send().boxed().await {
                Ok(output) => return Ok(output.attributes),
                Err(error) => match error.code() {
                    Some("ConditionalCheckFailedException") => return Ok(None),
                    Some("TransactionConflictException") => {
                        backoff.wait(&format!("transaction conflict on task {task}")).await?
                    }
                    _ => return Err(error.into()),
                },
            }
        }
    }

    /// Uses a non-transactional update, so a burst of webhooks causes no transaction conflicts.
    pub async fn enqueue_task(&self, task: &Task, now: Timestamp) -> Result<(), StoreError> {
        self.update_task(task, ENQUEUE_EXPRESSION, None, build_enqueue_values(task, now))
            .await
            .map(drop)
    }

    /// Enqueues `task` only if its item exists. A `DiscoverArtifacts` item exists while its source
    /// has subscribers.
    pub async fn enqueue_existing_task(
        &self,
        task: &Task,
        now: Timestamp,
    ) -> Result<bool, StoreError> {
        let exists = Some("attribute_exists(pk)");
        Ok(self
            .update_task(task, ENQUEUE_EXPRESSION, exists, build_enqueue_values(task, now))
            .await?
            .is_some())
    }

    /// Whether the task is due, postponed or running.
    pub async fn is_task_pending(&self, task: &Task) -> Result<bool, StoreError> {
        Ok(self
            .get_item(&get_task_address(task))
            .await?
            .is_some_and(|item| item.contains_key("dueAt")))
    }

    /// Acquires the lease of a due task and sets `dueAt` to `lease_until`, so that the task runs
    /// again if this worker crashes.
    pub async fn claim_task(
        &self,
        task: &Task,
        now: Timestamp,
        lease_until: Timestamp,
    ) -> Result<Option<Lease>, StoreError> {
        let lease_id = generate_id();
        let claim_request = self.update_task(
            task,
            "SET lease = :lease, leaseUntil = :until, wasDueAt = dueAt, dueAt = :until",
            // The first clause makes the claim idempotent if the SDK retries a lost response.
            Some("lease = :lease OR (dueAt <= :soon AND (attribute_not_exists(lease) OR leaseUntil <= :now))"),
            build_expression_values([
                (":lease", AttributeValue::S(lease_id.clone())),
                (":until", encode_timestamp(lease_until)),
                (":now", encode_timestamp(now)),
                (":soon", encode_timestamp(now + CLOCK_SKEW)),
            ]),
        );
        Ok(claim_request.await?.map(|item| Lease {
            task: task.clone(),
            failure_count: get_number_attribute(&item, "failures")
                .and_then(|n| n.try_into().ok())
                .unwrap_or(0),
            due_since: get_timestamp_attribute(&item, "wasDueAt").map_or(now, |at| at.min(now)),
            id: lease_id,
            generation: get_number_attribute(&item, "generation").unwrap_or(0),
        }))
    }

    /// Releases `lease` and returns the task's next due time.
    pub async fn finish_task(
        &self,
        lease: Lease,
        completion: TaskCompletion,
        now: Timestamp,
    ) -> Result<Option<Timestamp>, StoreError> {
        const RELEASE_EXPRESSION: &str = "REMOVE lease, leaseUntil";
        let task = &lease.task;
        let mut condition_values = build_expression_values([
            lease.to_expression_value(),
            (":generation", encode_number(lease.generation)),
        ]);
        let (update, at) = match completion {
            TaskCompletion::Idle if matches!(task, Task::DiscoverArtifacts(_)) => {
                (format!("{RELEASE_EXPRESSION}, dueAt, dueShard, failures"), None)
            }
            TaskCompletion::Idle => (
                format!("SET expiresAt = :at {RELEASE_EXPRESSION}, dueAt, dueShard, failures"),
                Some(encode_number((now + IDLE_TASK_TTL).as_second())),
            ),
            TaskCompletion::RunAt(at) => (
                format!("SET dueAt = :at {RELEASE_EXPRESSION}, failures"),
                Some(encode_timestamp(at)),
            ),
            TaskCompletion::RetryAt(at) => {
                condition_values.insert(":one".to_owned(), encode_number(1));
                (
                    format!("SET dueAt = :at ADD failures :one {RELEASE_EXPRESSION}"),
                    Some(encode_timestamp(at)),
                )
            }
        };
        condition_values.extend(at.map(|at| (":at".to_owned(), at)));
        let condition = Some("lease = :lease AND generation = :generation");
        if let Some(item) = self.update_task(task, &update, condition, condition_values).await? {
            return Ok(get_timestamp_attribute(&item, "dueAt"));
        }
        let requeue_expression = format!("SET dueAt = :now {RELEASE_EXPRESSION}");
        let values =
            build_expression_values([lease.to_expression_value(), (":now", encode_timestamp(now))]);
        Ok(self
            .update_task(task, &requeue_expression, Some(LEASE_CONDITION), values)
            .await?
            .map(|_| now))
    }

    /// Removes any lease and makes `task` due at `now`. The lease holder must have terminated.
    pub async fn break_lease(&self, task: &Task, now: Timestamp) -> Result<(), StoreError> {
        let update = "SET dueAt = :now REMOVE lease, leaseUntil";
        let values = build_expression_values([(":now", encode_timestamp(now))]);
        self.update_task(task, update, Some("attribute_exists(dueAt)"), values).await.map(drop)
    }

    /// Lists the tasks due at or before `cutoff`, from an eventually consistent index.
    pub async fn list_due_tasks(&self, cutoff: Timestamp) -> Result<Vec<DueTask>, StoreError> {
        let shards = (0..SHARD_COUNT).map(|shard| {
            let shard = AttributeValue::S(shard.to_string());
            let query = self
                .client
                .query()
                .table_name(&self.table)
                .index_name(DUE_INDEX)
                .key_condition_expression("dueShard = :shard AND dueAt <= :by")
                .set_expression_attribute_values(Some(build_expression_values([
                    (":shard", shard),
                    (":by", encode_timestamp(cutoff)),
                ])));
            query.into_paginator().items().send().try_collect()
        });
        let parse_due_task = |item: &Item| {
            let task =
                serde_json::from_str(get_string_attribute(item, "pk").strip_prefix("task#")?)
                    .ok()?;
            Some(DueTask { task, due_at: get_timestamp_attribute(item, "dueAt")? })
        };
        Ok(try_join_all(shards).await?.iter().flatten().filter_map(parse_due_task).collect())
    }
}
