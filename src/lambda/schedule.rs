//! `schedule`: the EventBridge rule that fires each minute.

use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde_json::{Value, json};
use tracing::info;

use super::{InvocationError, parse_event};
use crate::engine::{
    Engine, ScheduleIntervals, TickSummary,
    metrics::{Metric, emit_metric},
};

const EXPECTED_EVENTS: &str = "scheduled events from EventBridge";

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct ScheduledEvent {
    source: String,
    detail_type: String,
    time: Timestamp,
}

pub(super) async fn handle_event(
    engine: &Engine,
    poll_interval: SignedDuration,
    event: &str,
) -> Result<Value, InvocationError> {
    let ScheduledEvent { source, detail_type, time } = parse_event(event, EXPECTED_EVENTS)?;
    if (source.as_str(), detail_type.as_str()) != ("aws.events", "Scheduled Event") {
        return Err(InvocationError::WrongEvent(EXPECTED_EVENTS));
    }
    let cadence = ScheduleIntervals { tick: SignedDuration::from_mins(1), poll: poll_interval };
    let TickSummary { task_count, poll_count, oldest_overdue } =
        engine.run_schedule(time, cadence).await?;
    emit_metric(Metric::OldestOverdueTask(oldest_overdue));
    info!(
        resent_tasks = task_count,
        polls = poll_count,
        oldest_overdue_s = oldest_overdue.as_secs(),
        "ticked"
    );
    Ok(json!({"resentTasks": task_count, "polls": poll_count}))
}
