//! The scheduler: resends messages for overdue tasks and starts the polls, which recovers from lost
//! messages and webhooks.

use jiff::{SignedDuration, Timestamp};

use super::Engine;
use crate::{
    model::{Kind, Message, OperationError, Resource, Service},
    store::{StoreError, Tx, keys},
};

/// With one message and invocation per source, idle polls would be half of the monthly cost.
const SOURCES_PER_MESSAGE: usize = 10;

#[derive(Debug, Clone, Copy)]
pub struct ScheduleIntervals {
    /// The interval between calls of [`Engine::run_schedule`].
    pub tick: SignedDuration,
    /// The interval between polls of one source or Argo CD server.
    pub poll: SignedDuration,
}

impl ScheduleIntervals {
    /// Distributes poll targets across the ticks of one poll interval.
    fn is_poll_due(self, target: &str, at: Timestamp) -> bool {
        let tick = self.tick.as_millis().max(1);
        let offset: i128 = target.bytes().map(i128::from).sum();
        (i128::from(at.as_millisecond()) / tick + offset) % (self.poll.as_millis() / tick).max(1)
            == 0
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TickSummary {
    pub task_count: usize,
    pub poll_count: usize,
    /// How long the most overdue task has waited.
    pub oldest_overdue: SignedDuration,
}

impl Engine {
    /// `at` is the time for which this tick was scheduled.
    pub async fn run_schedule(
        &self,
        at: Timestamp,
        intervals: ScheduleIntervals,
    ) -> Result<TickSummary, OperationError> {
        // The scheduler's IAM role can read only these items, so it does not call `load_settings`.
        let now = self.now();
        let sources = keys::source_range().with_eventual_consistency();
        let connections = keys::resource_range(Kind::Connection, None);
        let (due, sources, connections) = tokio::try_join!(
            self.store.list_due_tasks(now),
            self.store.query_all(&sources),
            self.store.query_all(&connections)
        )?;
        let oldest = due.iter().map(|due| due.due_at).min().unwrap_or(now);
        let task_count = due.len();

        let servers = connections.iter().filter(|resource| matches!(resource, Resource::Connection(c) if c.spec.service == Service::ArgoCd));
        let is_due = |target: &dyn ToString| intervals.is_poll_due(&target.to_string(), at);
        let sources: Vec<_> = sources.into_iter().map(|s| s.0).filter(|id| is_due(id)).collect();
        let servers: Vec<_> = servers.map(Resource::get_id).filter(|id| is_due(id)).collect();
        let poll_count = sources.len() + servers.len();
        let messages: Vec<Message> = (due.into_iter().map(|due| Message::Run(due.task)))
            .chain(
                sources.chunks(SOURCES_PER_MESSAGE).map(|chunk| Message::PollSources(chunk.into())),
            )
            .chain(servers.into_iter().map(Message::PollApplications))
            .collect();
        if !messages.is_empty() {
            self.queue.send(messages, SignedDuration::ZERO).await?;
        }
        Ok(TickSummary { task_count, poll_count, oldest_overdue: oldest.duration_until(now) })
    }

    /// Immediately resumes all tasks of a previous process. Requires exclusive use of the table.
    pub async fn recover_tasks(&self) -> Result<(), StoreError> {
        let pending = self.store.list_due_tasks(Timestamp::MAX).await?;
        for due in &pending {
            self.store.break_lease(&due.task, self.now()).await?;
        }
        let mut tx = Tx::default();
        tx.delete(keys::apply_lock_key());
        self.commit(None, tx).await?;
        self.send_task_messages(pending.into_iter().map(|due| due.task), SignedDuration::ZERO)
            .await;
        Ok(())
    }
}
