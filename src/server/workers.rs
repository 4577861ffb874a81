//! In-process replacements for SQS and the scheduled rule on AWS.

use std::sync::Arc;

use async_trait::async_trait;
use jiff::SignedDuration;
use tokio::{
    sync::{Semaphore, mpsc},
    task::JoinSet,
    time::{MissedTickBehavior, interval, sleep},
};
use tracing::error;

use crate::{
    api_client::EXECUTION_TIMEOUT,
    clients::queue::Queue,
    engine::{Engine, ScheduleIntervals},
    model::{Message, OperationError, Task, Worker},
    store::embedded::EmbeddedDatabase,
};

/// Each kind of message has its own pool, so that slow sources or a fan-out cannot delay a write.
const MAX_CONCURRENCY_PER_POOL: usize = 16;
const SWEEP_INTERVAL: std::time::Duration = std::time::Duration::from_hours(1);

pub struct ChannelQueue(mpsc::UnboundedSender<Message>);

pub fn create_channel() -> (ChannelQueue, mpsc::UnboundedReceiver<Message>) {
    let (sender, receiver) = mpsc::unbounded_channel();
    (ChannelQueue(sender), receiver)
}

#[async_trait]
impl Queue for ChannelQueue {
    async fn send(
        &self,
        messages: Vec<Message>,
        delay: SignedDuration,
    ) -> Result<(), OperationError> {
        let sender = self.0.clone();
        // Sending fails only during shutdown, and the next start resends all task messages.
        let send = move || messages.into_iter().for_each(|message| drop(sender.send(message)));
        if delay.is_positive() {
            tokio::spawn(async move {
                sleep(delay.unsigned_abs()).await;
                send();
            });
        } else {
            send();
        }
        Ok(())
    }
}

fn get_pool_index(message: &Message) -> usize {
    match message {
        Message::PollSources(_)
        | Message::PollApplications(_)
        | Message::Run(Task::SendNotification(_)) => 0,
        Message::Run(Task::DiscoverArtifacts(_)) => 1,
        Message::Run(Task::CommitToBranch(_)) => 2,
        other if other.get_worker() == Worker::Promote => 3,
        Message::Run(_) => 4,
    }
}

pub async fn run(
    engine: Arc<Engine>,
    mut receiver: mpsc::UnboundedReceiver<Message>,
    database: EmbeddedDatabase,
    intervals: ScheduleIntervals,
    shutdown_signal: impl Future<Output = ()>,
) -> std::io::Result<()> {
    let pools: [_; 5] = std::array::from_fn(|_| Arc::new(Semaphore::new(MAX_CONCURRENCY_PER_POOL)));
    let mut ticks = interval(intervals.tick.unsigned_abs());
    let mut sweeps = interval(SWEEP_INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut tasks = JoinSet::new();
    let mut shutdown_signal = Box::pin(shutdown_signal);
    let mut due_at = engine.now();
    loop {
        let engine = engine.clone();
        tokio::select! {
            () = &mut shutdown_signal => break,
            Some(message) = receiver.recv() => {
                let pool = pools[get_pool_index(&message)].clone();
                tasks.spawn(async move {
                    let Ok(_permit) = pool.acquire().await else { return Ok(()) };
                    engine.handle_message(&message, EXECUTION_TIMEOUT).await
                });
            }
            _ = ticks.tick() => {
                // Incremented instead of read from the clock, so that no poll slot is skipped.
                due_at += intervals.tick;
                tasks.spawn(async move { engine.run_schedule(due_at, intervals).await.map(drop) });
            }
            _ = sweeps.tick() => {
                let database = database.clone();
                tasks.spawn_blocking(move || Ok(database.delete_expired_items().map(drop)?));
            }
            Some(result) = tasks.join_next() => {
                if let Ok(Err(error)) = result {
                    error!(error = %error, "background task failed; the scheduler will retry");
                }
            }
        }
    }
    pools.iter().for_each(|pool| pool.close());
    while tasks.join_next().await.is_some() {}
    Ok(())
}
