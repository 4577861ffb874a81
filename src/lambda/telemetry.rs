//! JSON logs, and metrics in CloudWatch's embedded metric format.

use std::{fmt::Debug, io, io::Write};

use jiff::Timestamp;
use serde_json::{Map, Value, json};
use tracing::{
    Event, Level, Subscriber,
    field::{Field, Visit},
};
use tracing_subscriber::{Layer, filter::Targets, fmt, layer::Context, prelude::*};

use crate::engine::metrics;

/// The log level is fixed: at lower levels, libraries log full requests, including tokens.
pub(super) fn init_telemetry(stack: String) {
    let logs = fmt::layer().json().flatten_event(true).with_current_span(false).with_target(false);
    let log_filter = Targets::new().with_default(Level::WARN).with_target("towpath", Level::INFO);
    let metric_filter = Targets::new().with_target(metrics::TARGET, Level::INFO);
    tracing_subscriber::registry()
        .with(logs.with_filter(log_filter))
        .with(MetricsLayer { stack }.with_filter(metric_filter))
        .init();
}

struct MetricsLayer {
    stack: String,
}

impl<S: Subscriber> Layer<S> for MetricsLayer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut fields = FieldVisitor::default();
        event.record(&mut fields);
        if let Some(record) = self.build_metric_record(&fields.0) {
            let _ = writeln!(io::stdout().lock(), "{record}");
        }
    }
}

impl MetricsLayer {
    fn build_metric_record(&self, fields: &Map<String, Value>) -> Option<Value> {
        let name = fields.get("name")?.as_str()?;
        let metrics = json!([{
            "Namespace": "towpath",
            "Dimensions": [["Stack"]],
            "Metrics": [{"Name": name, "Unit": fields.get("unit")?}],
        }]);
        Some(json!({
            "_aws": {"Timestamp": Timestamp::now().as_millisecond(), "CloudWatchMetrics": metrics},
            "Stack": self.stack,
            name: fields.get("value")?,
        }))
    }
}

#[derive(Default)]
struct FieldVisitor(Map<String, Value>);

impl Visit for FieldVisitor {
    fn record_i64(&mut self, field: &Field, value: i64) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}
