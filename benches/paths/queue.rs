//! A fake SQS queue, and a real-time clock that can be advanced.

use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use jiff::{SignedDuration, Timestamp};
use tokio::sync::Notify;
use towpath::{
    clients::queue::Queue,
    model::{Message, OperationError, Worker},
};

use crate::meter::Meter;

#[derive(Clone, Default)]
pub struct Clock(Arc<Mutex<SignedDuration>>);

impl Clock {
    pub fn now(&self) -> Timestamp {
        Timestamp::now() + *self.0.lock().unwrap()
    }

    pub fn advance_to(&self, time: Timestamp) {
        let mut offset = self.0.lock().unwrap();
        *offset = Timestamp::now().duration_until(time).max(*offset);
    }
}

pub struct Sqs {
    clock: Clock,
    meter: Arc<Meter>,
    messages: Mutex<Vec<(Timestamp, Message)>>,
    pub message_added: Notify,
}

impl Sqs {
    pub fn new(clock: Clock, meter: Arc<Meter>) -> Self {
        Self { clock, meter, messages: Mutex::default(), message_added: Notify::new() }
    }

    pub fn add(&self, message: Message, delay_seconds: i64) {
        let due = self.clock.now() + SignedDuration::from_secs(delay_seconds);
        self.messages.lock().unwrap().push((due, message));
        self.message_added.notify_one();
    }

    pub fn take_due(&self, limit: usize, filter: impl Fn(&Message) -> bool) -> Vec<Message> {
        let now = self.clock.now();
        let mut messages = self.messages.lock().unwrap();
        let due = messages.extract_if(.., |(due, message)| *due <= now && filter(message));
        due.take(limit).map(|(_, message)| message).collect()
    }

    pub fn get_next_due_time(&self, filter: impl Fn(&Message) -> bool) -> Option<Timestamp> {
        let messages = self.messages.lock().unwrap();
        messages.iter().filter(|(_, message)| filter(message)).map(|(due, _)| *due).min()
    }
}

#[async_trait]
impl Queue for Sqs {
    /// As on AWS, a call sends up to ten messages to one queue, and `delay` is whole seconds.
    async fn send(
        &self,
        messages: Vec<Message>,
        delay: SignedDuration,
    ) -> Result<(), OperationError> {
        let promote_count = messages.iter().filter(|m| m.get_worker() == Worker::Promote).count();
        let call_count = promote_count.div_ceil(10) + (messages.len() - promote_count).div_ceil(10);
        self.meter.update_usage(|usage| usage.queue_calls += call_count);
        self.meter.simulate_latency().await;
        let delay_seconds = delay.as_secs_f64().ceil() as i64;
        messages.into_iter().for_each(|message| self.add(message, delay_seconds));
        Ok(())
    }
}
