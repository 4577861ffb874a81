//! `reconcile` and `promote`: SQS batches, in which each message succeeds or fails independently.

use std::{collections::BTreeMap, sync::Arc};

use aws_lambda_events::sqs::{SqsBatchResponse, SqsEvent};
use futures::future::join_all;
use jiff::SignedDuration;
use serde_json::{Value, json};
use tracing::{Instrument, error};

use super::{InvocationError, parse_event};
use crate::{
    engine::Engine,
    model::{Message, Worker},
};

const EXPECTED_EVENTS: &str = "batches from its own SQS queue";

pub(super) async fn handle_event(
    engine: &Arc<Engine>,
    worker: Worker,
    event: &str,
    remaining_time: SignedDuration,
) -> Result<Value, InvocationError> {
    // One run covers all duplicates: each was sent after its task was enqueued and has arrived.
    let mut ids_by_body: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for record in parse_event::<SqsEvent>(event, EXPECTED_EVENTS)?.records {
        let (Some("aws:sqs"), Some(message_id), Some(body)) =
            (record.event_source.as_deref(), record.message_id, record.body)
        else {
            return Err(InvocationError::WrongEvent(EXPECTED_EVENTS));
        };
        ids_by_body.entry(body).or_default().push(message_id);
    }
    let futures = ids_by_body.into_iter().map(async |(body, message_ids)| {
        // A separate Tokio task, so that a panic fails only this message.
        let join_handle = tokio::spawn(
            process_message(engine.clone(), worker, body, remaining_time).in_current_span(),
        );
        let reason = join_handle.await.unwrap_or_else(|panic| Err(panic.to_string())).err()?;
        error!(error = reason, messages = message_ids.join(" "), "message failed");
        Some(message_ids)
    });
    let mut response = SqsBatchResponse::default();
    response.set_failures(join_all(futures).await.into_iter().flatten().flatten());
    Ok(json!(response))
}

async fn process_message(
    engine: Arc<Engine>,
    worker: Worker,
    body: String,
    remaining_time: SignedDuration,
) -> Result<(), String> {
    let message: Message = serde_json::from_str(&body).map_err(|_| "invalid message body")?;
    if message.get_worker() != worker {
        return Err("message sent to the wrong queue".to_owned());
    }
    engine.handle_message(&message, remaining_time).await.map_err(|error| error.message)
}
