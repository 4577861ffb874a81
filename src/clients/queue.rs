//! The message queue that triggers workers: SQS on Lambda, a channel under `serve`.

use async_trait::async_trait;
use aws_config::SdkConfig;
use aws_sdk_sqs::{Client, types::SendMessageBatchRequestEntry};
use futures::{StreamExt, stream};
use jiff::SignedDuration;

use super::aws::describe_error;
use crate::model::{Message, OperationError, Worker};

/// The maximum SQS message delay. The scheduler sends messages for tasks that are due later.
pub const MAX_DELAY: SignedDuration = SignedDuration::from_mins(15);
const MESSAGES_PER_BATCH: usize = 10;
const MAX_CONCURRENT_BATCHES: usize = 16;

#[async_trait]
pub trait Queue: Send + Sync {
    /// Sends each message to its worker, to arrive no sooner than `delay`.
    async fn send(
        &self,
        messages: Vec<Message>,
        delay: SignedDuration,
    ) -> Result<(), OperationError>;
}

pub struct Sqs {
    client: Client,
    reconcile_url: String,
    promote_url: String,
}

impl Sqs {
    pub fn new(aws: &SdkConfig, reconcile_url: String, promote_url: String) -> Self {
        Self { client: Client::new(aws), reconcile_url, promote_url }
    }

    async fn send_batch(
        &self,
        url: &str,
        batch: &[Message],
        delay_seconds: i32,
    ) -> Result<(), OperationError> {
        let build_entry = |(index, message): (usize, &Message)| {
            SendMessageBatchRequestEntry::builder()
                .id(index.to_string())
                .message_body(serde_json::to_string(message).expect("messages serialize"))
                .delay_seconds(delay_seconds)
                .build()
                .expect("the ID and body are set")
        };
        let entries = batch.iter().enumerate().map(build_entry).collect();
        let request = self.client.send_message_batch().queue_url(url).set_entries(Some(entries));
        let reason = match request.send().await {
            Ok(output) => output.failed().first().map(|failure| failure.code().to_owned()),
            Err(error) => Some(describe_error(&error)),
        };
        reason.map_or(Ok(()), |reason| {
            Err(OperationError::transient(format!("SQS SendMessageBatch failed: {reason}")))
        })
    }
}

#[async_trait]
impl Queue for Sqs {
    /// Every batch is sent, even if another fails.
    async fn send(
        &self,
        messages: Vec<Message>,
        delay: SignedDuration,
    ) -> Result<(), OperationError> {
        // Rounded up: a message delivered before its task is due would be dropped.
        let delay_seconds =
            delay.clamp(SignedDuration::ZERO, MAX_DELAY).as_secs_f64().ceil() as i32;
        let (reconcile, promote): (Vec<_>, Vec<_>) =
            messages.into_iter().partition(|message| message.get_worker() == Worker::Reconcile);
        let mut sends = Vec::new();
        for (url, messages) in [(&self.promote_url, &promote), (&self.reconcile_url, &reconcile)] {
            let batches = messages.chunks(MESSAGES_PER_BATCH);
            sends.extend(batches.map(|batch| self.send_batch(url, batch, delay_seconds)));
        }
        let results: Vec<_> =
            stream::iter(sends).buffer_unordered(MAX_CONCURRENT_BATCHES).collect().await;
        results.into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{clients::aws::testing::FakeAwsService, model::Task};

    fn build_messages(count: usize, task: fn(crate::model::EnvName) -> Task) -> Vec<Message> {
        (0..count).map(|n| Message::Run(task(format!("shop/e{n}").parse().unwrap()))).collect()
    }

    #[tokio::test]
    async fn batches_by_worker_and_rounds_delay_up() {
        let service =
            FakeAwsService::start(|_| (200, json!({"Successful": [], "Failed": []}))).await;
        let queue = Sqs::new(&service.aws, "reconcile".into(), "promote".into());
        let messages = [
            build_messages(21, Task::ReconcileEnvironment),
            build_messages(1, Task::SyncApplications),
        ]
        .concat();
        queue.send(messages, SignedDuration::from_millis(1001)).await.unwrap();

        let summarize_request = |request: &Value| {
            let entries = request["Entries"].as_array().unwrap();
            assert!(entries.iter().all(|entry| entry["DelaySeconds"] == 2));
            format!("{} {}", request["QueueUrl"].as_str().unwrap(), entries.len())
        };
        let mut batches: Vec<_> = service.get_requests().iter().map(summarize_request).collect();
        batches.sort();
        assert_eq!(batches, ["promote 1", "reconcile 1", "reconcile 10", "reconcile 10"]);
    }

    #[tokio::test]
    async fn failed_entry_in_successful_batch_is_error() {
        let failed_entries = json!([{"Id": "0", "Code": "InternalError", "SenderFault": false}]);
        let service = FakeAwsService::start(move |_| {
            (200, json!({"Successful": [], "Failed": failed_entries}))
        })
        .await;
        let queue = Sqs::new(&service.aws, "reconcile".into(), "promote".into());
        let result =
            queue.send(build_messages(200, Task::ReconcileEnvironment), SignedDuration::ZERO).await;
        assert!(result.unwrap_err().message.contains("InternalError"));
        assert_eq!(service.get_requests().len(), 20);
    }
}
