//! An outage delays acknowledged work and raises an alert, but does not end it.

use fakes::webhook_sink::WebhookSink;
use serde_json::json;
use towpath::model::HealthStatus;

use super::*;

#[tokio::test]
async fn rollback_resumes_after_long_outage_and_alerts_once() {
    let context = create_pipeline("", &["1.0.0", "1.1.0"]).await;
    let sink = WebhookSink::start().await;
    let key = context.write_secret("key", "signing-key-marked");
    let spec = format!(
        "{{type: webhook, url: '{}/alerts', signingSecret: {key}, events: [stalled]}}",
        sink.server().url()
    );
    context.apply_manifests(&format_resource("Notifier", "pager", &spec)).await;
    context.host.server().start_outage();
    run_command(&context, "rollback", STAGE, json!({})).await.unwrap();
    context.advance_time(minutes(20)).await;
    context.clock.advance_to(context.clock.now() + minutes(12 * 60));
    context.advance_time(minutes(5)).await;

    let alerts: Vec<_> =
        sink.take_requests().into_iter().map(|request| request.json["event"].clone()).collect();
    assert_eq!(alerts, ["stalled"]);
    context.host.server().clear_faults();
    context.advance_time(minutes(5)).await;
    assert_deployed(&context, STAGE, "1.0.0").await;
    assert_eq!(context.get_health(STAGE).await, HealthStatus::Healthy);
}
