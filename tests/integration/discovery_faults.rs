//! A failing source keeps its selection, reports the error, and does not block other sources.

use fakes::{
    HttpFault,
    registry::{Auth, Registry},
};
use serde_json::json;

use crate::{
    discovery::{
        ENV, apply_subscription, build_image_subscription, build_subscriber, create_context,
        does_poll_enqueue_task, get_selected_version, get_tags, refresh_environment,
        take_request_counts,
    },
    harness::{IMAGE, TestContext, minutes, samples},
};

async fn apply_image_connection(context: &TestContext, name: &str, host: &str, password: &str) {
    let login = json!({"username": "ci", "password": password}).to_string();
    let secret = context.write_secret(&name.replace('/', "-"), &login);
    let spec = format!("{{type: image, url: '{host}', authSecret: {secret}}}");
    context.apply_manifests(&samples::format_resource("Connection", name, &spec)).await;
}

#[tokio::test]
async fn failed_page_keeps_selection_and_is_retried() {
    let context = create_context().await;
    context.registry.publish_image(IMAGE, "1.0.0");
    apply_subscription(&context, &build_image_subscription("")).await;
    context.registry.publish_tags(IMAGE, (1..250).map(|n| format!("1.0.{n}")));
    let fail_last_page = |line: &str| line.contains("cursor200").then_some(HttpFault::Status(502));
    context.registry.server().fail_when(fail_last_page);

    refresh_environment(&context, ENV, false).await;
    assert_eq!(get_selected_version(&context, ENV).await, "1.0.0");
    assert!(context.get_error(ENV).await.contains("502"));
    assert!(context.get_status(ENV).await.refreshed_at.is_some());
    assert!(get_tags(&context).await["error"].as_str().unwrap().contains("502"));

    context.registry.server().clear_faults();
    context.run_pending_tasks().await;
    assert_eq!(
        [get_selected_version(&context, ENV).await, context.get_error(ENV).await],
        ["1.0.249", ""]
    );
}

#[tokio::test]
async fn rate_limited_scan_backs_off_and_keeps_progress() {
    let context = create_context().await;
    for n in 0..30 {
        context.registry.publish_image(IMAGE, &format!("ci-{n}"));
    }
    context.registry.limit_pulls(Some(20));
    apply_subscription(&context, &build_image_subscription("updateStrategy: Latest")).await;
    assert_eq!(get_selected_version(&context, ENV).await, "");
    assert!(context.get_error(ENV).await.contains("rate limited"));
    take_request_counts(&context);

    context.registry.limit_pulls(None);
    refresh_environment(&context, ENV, false).await;
    context.advance_time(minutes(9)).await;
    assert_eq!(take_request_counts(&context), [0, 0, 0]);

    context.advance_time(minutes(2)).await;
    assert_eq!(
        [get_selected_version(&context, ENV).await, context.get_error(ENV).await],
        ["ci-29", ""]
    );
    assert_eq!(context.registry.count_pulls(), 30);
}

#[tokio::test]
async fn new_connection_resets_rate_limit_backoff() {
    let context = create_context().await;
    context.registry.publish_image(IMAGE, "1.0.0");
    context.registry.server().fail_once("/tags/", HttpFault::RateLimited(21_600));
    apply_subscription(&context, &build_image_subscription("")).await;
    assert!(context.get_error(ENV).await.contains("rate limited"));

    apply_image_connection(&context, "hub", &context.registry.host(), "paid").await;
    context.drain_queue().await;

    assert_eq!(get_selected_version(&context, ENV).await, "1.0.0");
}

#[tokio::test]
async fn poll_enqueues_task_only_after_repository_exists() {
    let context = create_context().await;
    apply_subscription(&context, &build_image_subscription("")).await;
    assert!(context.get_error(ENV).await.contains("404"));
    assert!(!does_poll_enqueue_task(&context).await);

    context.registry.publish_image(IMAGE, "1.0.0");

    assert!(does_poll_enqueue_task(&context).await);
    assert_eq!(
        [get_selected_version(&context, ENV).await, context.get_error(ENV).await],
        ["1.0.0", ""]
    );
}

#[tokio::test]
async fn connection_failures_are_isolated_by_namespace() {
    let context = create_context().await;
    let private_registry = Registry::with_auth(Auth::Bearer("ci", "right")).await;
    private_registry.publish_image(IMAGE, "1.0.0");
    apply_image_connection(&context, "shop/registry", &private_registry.host(), "right").await;
    apply_image_connection(&context, "mistaken/registry", &private_registry.host(), "wrong").await;
    let repos = format!("images: [{{repoURL: '{}'}}]", private_registry.get_repo_url(IMAGE));
    let names = [ENV, "mistaken/test", "anonymous/test"];
    context.apply_manifests(&names.map(|name| build_subscriber(name, &repos)).concat()).await;
    context.drain_queue().await;

    private_registry.revoke_tokens();
    private_registry.publish_image(IMAGE, "1.1.0");
    context.advance_time(minutes(6)).await;

    assert_eq!(
        [get_selected_version(&context, ENV).await, context.get_error(ENV).await],
        ["1.1.0", ""]
    );
    for name in &names[1..] {
        assert_eq!(get_selected_version(&context, name).await, "");
        assert!(context.get_error(name).await.contains("401"));
    }
}

#[tokio::test]
async fn stale_tag_response_does_not_select_older_build() {
    let context = create_context().await;
    let publish_build = |tag, day| {
        context.registry.publish_build(
            IMAGE,
            tag,
            &fakes::registry::Build::with_time(&format!("2029-01-0{day}T00:00:00Z")),
        )
    };
    let stale_digest = publish_build("main", 1);
    let _ = publish_build("v1", 5);
    let latest_digest = publish_build("main", 9);
    apply_subscription(&context, &build_image_subscription("updateStrategy: Latest")).await;

    context.registry.set_tag(IMAGE, "main", &stale_digest);
    publish_build("v0", 2);
    context.send_registry_webhook(IMAGE, "v0").await;
    context.drain_queue().await;
    context.registry.set_tag(IMAGE, "main", &latest_digest);
    publish_build("v00", 3);
    context.run_pending_tasks().await;
    assert_eq!(get_selected_version(&context, ENV).await, "main");
}

#[tokio::test]
async fn corrupt_image_is_skipped_and_retried() {
    let context = create_context().await;
    context.registry.publish_build(
        IMAGE,
        "old",
        &fakes::registry::Build::with_time("2029-01-01T00:00:00Z"),
    );
    apply_subscription(&context, &build_image_subscription("updateStrategy: Latest")).await;
    context
        .registry
        .server()
        .fail_when(|request| request.contains("/blobs/").then_some(HttpFault::Status(404)));
    context.registry.publish_build(
        IMAGE,
        "new",
        &fakes::registry::Build::with_time("2029-01-02T00:00:00Z"),
    );
    refresh_environment(&context, ENV, false).await;
    assert_eq!(
        [get_selected_version(&context, ENV).await, context.get_error(ENV).await],
        ["old", ""]
    );

    context.registry.server().clear_faults();
    context.advance_time(minutes(6)).await;
    assert_eq!(get_selected_version(&context, ENV).await, "new");
}
