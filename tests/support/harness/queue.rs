//! SQS on the virtual clock.

use std::sync::Mutex;

use async_trait::async_trait;
use jiff::{SignedDuration, Timestamp};
use towpath::{
    clients::queue::{MAX_DELAY, Queue},
    model::{Message, OperationError},
};

use super::VirtualClock;

pub struct VirtualQueue {
    clock: VirtualClock,
    /// In the order in which they were sent.
    messages: Mutex<Vec<(Timestamp, Message)>>,
}

impl VirtualQueue {
    pub fn new(clock: VirtualClock) -> Self {
        Self { clock, messages: Mutex::default() }
    }

    pub fn take_due(&self) -> Option<Message> {
        self.take_due_except(|_| false)
    }

    pub fn take_due_except(&self, is_excluded: impl Fn(&Message) -> bool) -> Option<Message> {
        let now = self.clock.now();
        let mut messages = self.messages.lock().unwrap();
        let index = messages
            .iter()
            .position(|(due_at, message)| *due_at <= now && !is_excluded(message))?;
        Some(messages.remove(index).1)
    }

    pub fn get_next_due_time(&self) -> Option<Timestamp> {
        self.messages.lock().unwrap().iter().map(|(due_at, _)| *due_at).min()
    }

    /// Removes and returns every message, to simulate message loss.
    pub fn take_all(&self) -> Vec<Message> {
        self.messages.lock().unwrap().drain(..).map(|(_, message)| message).collect()
    }
}

#[async_trait]
impl Queue for VirtualQueue {
    async fn send(
        &self,
        messages: Vec<Message>,
        delay: SignedDuration,
    ) -> Result<(), OperationError> {
        assert!(delay <= MAX_DELAY, "SQS would reject a delay of {delay:#}");
        let due_at = self.clock.now() + delay;
        self.messages.lock().unwrap().extend(messages.into_iter().map(|message| (due_at, message)));
        Ok(())
    }
}
