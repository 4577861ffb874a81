//! The handlers that Lambda and `serve` share. The engine is stateless except for caches: an
//! invocation may be terminated at any `await`, and work resumes from the table.

mod branch;
mod client_factory;
mod commands;
mod deadline;
mod discovery;
mod environment_loading;
mod environment_record;
mod evidence;
pub mod metrics;
mod preflight;
mod preview;
mod promotion_creation;
mod reconcilers;
mod schedule;
mod settings;
mod state_index;
mod state_records;
mod webhook;
mod write_budget;

use std::{collections::BTreeSet, slice, sync::Arc};

use aws_config::SdkConfig;
pub use commands::Caller;
use futures::future::try_join_all;
use jiff::{SignedDuration, Timestamp};
pub use reconcilers::deploy_application::deploy_application;
pub use schedule::{ScheduleIntervals, TickSummary};
pub use webhook::{MAX_WEBHOOK_BYTES, WebhookResponse};

use crate::{
    clients::{queue::Queue, secrets::Secrets},
    model::{Message, Task},
    render::Renderer,
    store::{Lease, Store, StoreError, Tx},
};

pub type Clock = Arc<dyn Fn() -> Timestamp + Send + Sync>;

/// The services that an [`Engine`] depends on.
pub struct EngineDependencies {
    pub store: Store,
    pub queue: Arc<dyn Queue>,
    pub secrets: Arc<dyn Secrets>,
    pub renderer: Arc<dyn Renderer>,
    pub clock: Clock,
    /// For logging in to ECR with the function's role.
    pub aws: Option<SdkConfig>,
}

pub struct Engine {
    store: Store,
    queue: Arc<dyn Queue>,
    secrets: Arc<dyn Secrets>,
    renderer: Arc<dyn Renderer>,
    clock: Clock,
    aws: Option<SdkConfig>,
    client_cache: client_factory::ClientCache,
    settings_cache: settings::SettingsCache,
    receiver_cache: webhook::ReceiverCache,
}

impl Engine {
    pub fn new(
        EngineDependencies { store, queue, secrets, renderer, clock, aws }: EngineDependencies,
    ) -> Self {
        Self {
            store,
            queue,
            secrets,
            renderer,
            clock,
            aws,
            client_cache: Default::default(),
            settings_cache: Default::default(),
            receiver_cache: Default::default(),
        }
    }

    /// Truncated to milliseconds, the precision of keys and due times.
    pub fn now(&self) -> Timestamp {
        let now = (self.clock)();
        Timestamp::from_millisecond(now.as_millisecond()).unwrap_or(now)
    }

    /// Commits `tx` and sends a message for each task that it enqueued.
    async fn commit(&self, lease: Option<&Lease>, tx: Tx) -> Result<(), StoreError> {
        match self.commit_each(lease, slice::from_ref(&tx)).await?[..] {
            [true] => Ok(()),
            _ => Err(StoreError::Conflict),
        }
    }

    /// Commits independent `transactions` and sends messages for the tasks that they enqueued.
    /// Returns whether each transaction succeeded.
    async fn commit_each(
        &self,
        lease: Option<&Lease>,
        transactions: &[Tx],
    ) -> Result<Vec<bool>, StoreError> {
        let succeeded = self.store.commit_transactions(lease, transactions, self.now()).await?;
        let committed = transactions.iter().zip(&succeeded).filter(|(_, succeeded)| **succeeded);
        let enqueued: BTreeSet<&Task> = committed.flat_map(|(tx, _)| tx.enqueued_tasks()).collect();
        // If a task enqueued itself, the runner sends its message after releasing the lease.
        let other_tasks =
            enqueued.into_iter().filter(|task| lease.is_none_or(|lease| lease.task != **task));
        self.send_task_messages(other_tasks.cloned(), SignedDuration::ZERO).await;
        Ok(succeeded)
    }

    /// Enqueues `tasks` and sends their messages. Non-transactional updates cost half as much, and
    /// do not conflict with workers that hold leases on those tasks.
    async fn enqueue_tasks(&self, tasks: impl IntoIterator<Item = Task>) -> Result<(), StoreError> {
        let tasks: Vec<Task> = tasks.into_iter().collect();
        for chunk in tasks.chunks(50) {
            try_join_all(chunk.iter().map(|task| self.store.enqueue_task(task, self.now())))
                .await?;
            self.send_task_messages(chunk.iter().cloned(), SignedDuration::ZERO).await;
        }
        Ok(())
    }

    /// Sends a message for each of `tasks` with `delay`. Errors are only logged: the scheduler
    /// resends overdue tasks.
    async fn send_task_messages(
        &self,
        tasks: impl IntoIterator<Item = Task>,
        delay: SignedDuration,
    ) {
        let messages: Vec<Message> = tasks.into_iter().map(Message::Run).collect();
        let message_count = messages.len();
        if !messages.is_empty()
            && let Err(error) = self.queue.send(messages, delay).await
        {
            tracing::warn!(error = %error, "failed to send {message_count} task messages; the scheduler will retry");
        }
    }
}
