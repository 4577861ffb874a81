//! Notifiers: event filtering and delivery. Delivery never blocks a promotion.

use fakes::{HttpFault, argocd::AppFault, webhook_sink::WebhookSink};
use serde_json::json;

use crate::harness::{samples::*, *};

const SIGNING_KEY: &str = "signing-key-marked";

async fn create_notifier_context(name: &str, fields: &str) -> (TestContext, WebhookSink) {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    let sink = WebhookSink::start().await;
    let url = context.write_secret("url", &format!("{}/T0/B0/marked", sink.server().url()));
    let key = context.write_secret("key", SIGNING_KEY);
    let spec = format!("{{urlSecret: {url}, {}}}", fields.replace("$KEY", &key));
    context.apply_manifests(&format_resource("Notifier", name, &spec)).await;
    (context, sink)
}

#[tokio::test]
async fn signed_webhook_receives_each_event_once() {
    let (context, sink) =
        create_notifier_context("shop/hook", "type: webhook, signingSecret: $KEY").await;
    context
        .apply_manifests(
            &(format_policy("shop/test", true)
                + "autoRollback: true\n"
                + &format_policy("shop/stage", true)
                + "approvals: 1\n"),
        )
        .await;
    context.argocd.inject_fault("1.1.0", AppFault::Degraded);
    context.release_image("1.0.0").await;
    context.release_image("1.1.0").await;
    context.advance_time(minutes(6)).await;
    context.repo.protect_branch("main");
    context
        .send_command(
            json!({"command": "approve", "environment": "shop/stage", "version": "1.0.0"}),
        )
        .await
        .unwrap();
    context.run_pending_tasks().await;

    let requests = sink.take_requests();
    let events: Vec<_> = requests
        .iter()
        .map(|request| {
            format!("{} {}", request.json["event"], request.json["environment"]).replace('"', "")
        })
        .collect();
    assert_eq!(
        events,
        [
            "promoted shop/test",
            "awaitingApproval shop/stage",
            "promoted shop/test",
            "unhealthy shop/test",
            "rolledBack shop/test",
            "failed shop/stage"
        ]
    );
    assert!(
        requests.iter().all(|request| request.is_signed("x-towpath-signature-256", SIGNING_KEY))
    );
}

#[tokio::test]
async fn slack_filters_events_and_escapes_reason() {
    let (context, sink) =
        create_notifier_context("chat", "type: slack, events: [rolledBack], selector: tier!=edge")
            .await;
    context.release_image("1.0.0").await;
    context.release_image("1.1.0").await;
    context.send_command(json!({"command": "rollback", "environment": "shop/stage", "reason": "<!channel> & co"})).await.unwrap();
    context.run_pending_tasks().await;

    let bodies: Vec<_> = sink.take_requests().into_iter().map(|request| request.json).collect();
    assert_eq!(
        bodies,
        [
            json!({"text": "shop/stage: rolled back to api 1.0.0 by local admin (&lt;!channel&gt; &amp; co)"})
        ]
    );
}

#[tokio::test]
async fn notifier_ignores_other_namespaces() {
    let (context, sink) = create_notifier_context("other/chat", "type: slack").await;
    context.release_image("1.0.0").await;
    assert!(sink.take_requests().is_empty());
}

#[tokio::test]
async fn delivery_retries_without_blocking_and_audits_rejection() {
    let (context, sink) = create_notifier_context("chat", "type: slack").await;
    sink.server().start_outage();
    context.release_image("1.0.0").await;
    assert_eq!(context.get_version("shop/stage").await, "1.0.0");
    sink.server().clear_faults();
    context.advance_time(minutes(3)).await;
    assert_eq!(sink.take_requests().len(), 2);

    sink.server().fail_once("", HttpFault::Status(404));
    context.release_image("1.1.0").await;
    let entries = context.list_items(json!({"command": "audit"})).await;
    let undelivered: Vec<_> = entries
        .iter()
        .filter(|entry| entry["action"] == "notify")
        .map(|entry| &entry["refused"])
        .collect();
    assert_eq!(undelivered, ["Notifier chat: the endpoint answered 404 Not Found"]);
}
