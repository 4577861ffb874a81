//! Metrics, emitted as `tracing` events under their own target. On Lambda a subscriber writes them
//! in CloudWatch's embedded metric format.

use jiff::SignedDuration;

use crate::model::Phase;

pub const TARGET: &str = "metric";

/// Each metric name is billed monthly, so there is no dimension for the environment.
pub enum Metric {
    PromotionEnded(Phase),
    WebhookToCommit(SignedDuration),
    OldestOverdueTask(SignedDuration),
}

pub fn emit_metric(metric: Metric) {
    let (name, unit, value) = match metric {
        Metric::PromotionEnded(phase) => (format!("Promotions{phase:?}"), "Count", 1),
        Metric::WebhookToCommit(latency) => {
            ("WebhookToCommit".to_owned(), "Milliseconds", latency.as_millis() as i64)
        }
        Metric::OldestOverdueTask(age) => {
            ("OldestOverdueTask".to_owned(), "Seconds", age.as_secs())
        }
    };
    tracing::info!(target: TARGET, name, unit, value);
}
