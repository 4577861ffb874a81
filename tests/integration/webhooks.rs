//! Responses and stored deliveries of the webhook handler.

use fakes::github::Webhook;
use serde_json::json;

use crate::harness::{samples::*, *};

#[tokio::test]
async fn unauthenticated_or_malformed_delivery_stores_nothing() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.queue.take_all();
    let mut unsigned = Webhook::from_push(&context.repo, "main", WEBHOOK_SECRET);
    unsigned.headers.retain(|(name, _)| !name.contains("signature"));
    let bearer = [("authorization", format!("Bearer {WEBHOOK_SECRET}"))];

    assert_eq!(
        context
            .send_github_webhook(Webhook::from_push(&context.repo, "main", "guess"))
            .await
            .status,
        401
    );
    assert_eq!(context.send_github_webhook(unsigned).await.status, 401);
    assert_eq!(
        context.post_webhook("registry", &bearer, b"{\"events\": ".to_vec()).await.status,
        400
    );
    assert_eq!(context.post_webhook("registry", &bearer, vec![b' '; 5 << 20]).await.status, 413);
    assert_eq!(context.post_webhook("nobody", &bearer, b"{}".to_vec()).await.status, 404);
    assert_eq!(context.list_items(json!({"command": "deliveries"})).await, [json!(null); 0]);
    assert_eq!(context.queue.take_all(), []);
}

#[tokio::test]
async fn deliveries_list_matches_by_canonical_url() {
    let context = TestContext::new(Backend::SmartHttp).await;
    let mixed_case_url = context.repo.url().replace("acme/config.git", "Acme/Config/");
    let subscriptions =
        format!("{{repos: {{git: [{{repoURL: '{mixed_case_url}', branch: main}}]}}}}");
    context
        .apply_manifests(&format_auto_environment(
            "shop/test",
            &subscriptions,
            "gitRepoUpdates: [{repoURL: $REPO, writeBranch: live}]",
        ))
        .await;
    context.run_pending_tasks().await;
    context.host.server().take_requests();

    context.send_github_webhook(Webhook::from_push(&context.repo, "main", WEBHOOK_SECRET)).await;
    assert_eq!(context.host.server().take_requests(), [""; 0]);
    context.run_pending_tasks().await;
    context.push_image("1.0.0").await;

    let deliveries = context.list_items(json!({"command": "deliveries"})).await;
    let image = context.expand_placeholders("oci:$IMAGE");
    let repo = format!("git:{}/acme/config", context.host.server().address());
    assert_eq!(
        [&deliveries[0]["matched"], &deliveries[0]["unmatched"]],
        [&json!([]), &json!([image])]
    );
    assert_eq!(deliveries[1]["matched"], json!([repo]));
}
