//! Image and chart selection by subscriptions, and the request count of discovery.

use fakes::{chart_index::ChartIndex, registry::Build};
use serde_json::{Value, json};
use towpath::model::{Message, State, Task};

use crate::harness::{Backend, IMAGE, TestContext, minutes, samples};

pub const ENV: &str = "shop/test";

/// Builds an environment that subscribes to `repos` and is never promoted.
pub fn build_subscriber(name: &str, repos: &str) -> String {
    let app = name.replace('/', "-");
    samples::format_environment(
        name,
        &format!("{{repos: {{{repos}}}}}"),
        &samples::format_app_sync(&app),
    )
}

/// Builds a `repos` entry for `$IMAGE` with additional `fields`.
pub fn build_image_subscription(fields: &str) -> String {
    format!("images: [{{repoURL: $IMAGE, {fields}}}]")
}

pub async fn create_context() -> TestContext {
    TestContext::new(Backend::SmartHttp).await
}

pub async fn apply_subscription(context: &TestContext, repos: &str) {
    context.apply_manifests(&build_subscriber(ENV, repos)).await;
    context.drain_queue().await;
}

pub async fn refresh_environment(context: &TestContext, environment: &str, reset: bool) {
    let request = json!({"command": "refresh", "environment": environment, "reset": reset});
    context.send_command(request).await.unwrap();
    context.drain_queue().await;
}

pub async fn get_latest_state(context: &TestContext, environment: &str) -> Option<State> {
    context.get_status(environment).await.available_states.into_iter().next()
}

/// The newest available version; empty if there is none.
pub async fn get_selected_version(context: &TestContext, environment: &str) -> String {
    let artifact = get_latest_state(context, environment)
        .await
        .and_then(|state| state.iter_artifacts().next());
    artifact.map_or_default(|artifact| artifact.get_version().to_owned())
}

pub async fn get_notes(context: &TestContext) -> String {
    context.get_status(ENV).await.notes.join("\n")
}

pub async fn get_tags(context: &TestContext) -> Value {
    let response = context.send_command(json!({"command": "tags", "environment": ENV})).await;
    response.unwrap()["subscriptions"][0].take()
}

/// Polls `$IMAGE`, and returns whether the poll enqueued a task.
pub async fn does_poll_enqueue_task(context: &TestContext) -> bool {
    let source = serde_json::from_value(json!(context.expand_placeholders("oci:$IMAGE"))).unwrap();
    context.engine.handle_message(&Message::PollSources(vec![source]), minutes(1)).await.unwrap();
    let has_task = context.handle_next_message().await;
    context.drain_queue().await;
    has_task
}

/// Counts registry requests since the last call: listing pages, HEAD requests, and all others.
pub fn take_request_counts(context: &TestContext) -> [usize; 3] {
    let request_lines = context.registry.server().take_requests();
    let count = |needle| request_lines.iter().filter(|line| line.contains(needle)).count();
    let page_count = count("/tags/list");
    let head_count = count("HEAD ");
    [page_count, head_count, request_lines.len() - page_count - head_count]
}

async fn get_selected_digest(context: &TestContext) -> String {
    get_latest_state(context, ENV).await.unwrap().images[0].digest.to_string()
}

#[tokio::test]
async fn semver_selects_highest_release_across_pages() {
    let context = create_context().await;
    let tags = ["4820193", "3.1.0-beta.1", "1.9.0"].map(String::from);
    context
        .registry
        .publish_tags(IMAGE, tags.into_iter().chain((0..246).map(|n| format!("1.0.{n}"))));
    let expected_digest = context.registry.publish_image(IMAGE, "1.10.0");

    apply_subscription(&context, &build_image_subscription("")).await;

    assert_eq!(
        (get_selected_version(&context, ENV).await, get_selected_digest(&context).await),
        ("1.10.0".into(), expected_digest)
    );
    assert_eq!(take_request_counts(&context), [3, 1, 0]);
}

#[tokio::test]
async fn platform_filters_tags_and_keeps_index_digest() {
    let context = create_context().await;
    let multi_platform_build =
        Build::with_platforms(&["linux/amd64", "linux/arm64"]).with_attestation();
    let index = context.registry.publish_build(IMAGE, "1.0.0", &multi_platform_build);
    context.registry.publish_build(IMAGE, "1.1.0", &Build::default().with_attestation());

    apply_subscription(&context, &build_image_subscription("platform: linux/arm64")).await;
    assert_eq!(get_selected_digest(&context).await, index);

    // The build finishes, and replaces its first push with an index.
    let final_digest = context.registry.publish_build(IMAGE, "1.1.0", &multi_platform_build);
    assert!(does_poll_enqueue_task(&context).await);
    assert_eq!(get_selected_digest(&context).await, final_digest);
}

#[tokio::test]
async fn unchanged_repository_needs_only_listing_and_one_head() {
    for (fields, page_count) in [
        ("", 1),
        ("platform: linux/amd64", 1),
        ("updateStrategy: Name", 1),
        ("updateStrategy: Latest", 1),
        ("updateStrategy: Digest", 0),
    ] {
        let mut context = create_context().await;
        for tag in ["1.0.0", "latest", "1.1.0"] {
            context.registry.publish_image(IMAGE, tag);
        }
        apply_subscription(&context, &build_image_subscription(fields)).await;
        context.restart_engine();
        take_request_counts(&context);

        assert!(!does_poll_enqueue_task(&context).await, "{fields}");
        assert_eq!(take_request_counts(&context), [page_count, 1, 0], "{fields}");
        refresh_environment(&context, ENV, false).await;
        assert_eq!(take_request_counts(&context), [page_count, 1, 0], "{fields}");
    }
}

#[tokio::test]
async fn digest_is_pulled_once_across_tags_and_subscribers() {
    let mut context = create_context().await;
    context.registry.publish_image(IMAGE, "z");
    apply_subscription(&context, &build_image_subscription("updateStrategy: Latest")).await;

    let second_digest = context.registry.publish_image(IMAGE, "b");
    assert!(does_poll_enqueue_task(&context).await);
    context.restart_engine();
    context.registry.set_tag(IMAGE, "a", &second_digest);
    context
        .apply_manifests(&build_subscriber(
            "shop/other",
            &build_image_subscription("updateStrategy: Name, platform: linux/amd64"),
        ))
        .await;
    refresh_environment(&context, ENV, true).await;

    assert_eq!(
        [
            get_selected_version(&context, ENV).await,
            get_selected_version(&context, "shop/other").await
        ],
        ["b", "z"]
    );
    assert_eq!(context.registry.count_pulls(), 2);
}

#[tokio::test]
async fn equal_build_times_select_last_discovered_image() {
    let mut context = create_context().await;
    let reproducible = Build::with_time("1970-01-01T00:00:00Z");
    context.registry.publish_build(IMAGE, "fff", &reproducible);
    apply_subscription(&context, &build_image_subscription("updateStrategy: Latest")).await;
    context.registry.publish_build(IMAGE, "aaa", &reproducible);

    for _ in 0..2 {
        context.advance_time(minutes(6)).await;
        assert_eq!(get_selected_version(&context, ENV).await, "aaa");
        context.restart_engine();
    }
    assert_eq!(context.get_status(ENV).await.available_states.len(), 2);
    assert!(get_tags(&context).await["notes"][0].as_str().unwrap().contains("same build time"));
}

#[tokio::test]
async fn large_initial_scan_resumes_across_invocations() {
    let mut context = create_context().await;
    context.registry.set_page_size(1000);
    for build in 0..100 {
        context.registry.publish_tags(IMAGE, (0..100).map(|n| format!("ci-{build}-{n}")));
    }
    context.registry.publish_image(IMAGE, "ci-5-newest");
    context
        .apply_manifests(&build_subscriber(
            ENV,
            &build_image_subscription("updateStrategy: Latest"),
        ))
        .await;

    while !get_notes(&context).await.contains("still to be inspected") {
        assert!(context.handle_next_message().await);
    }
    assert_eq!(get_selected_version(&context, ENV).await, "");
    context.restart_engine();
    context.drain_queue().await;

    assert_eq!(
        [get_selected_version(&context, ENV).await, get_notes(&context).await],
        ["ci-5-newest", ""]
    );
    let [_, head_count, _] = take_request_counts(&context);
    // One for each tag, and one for each image's config.
    assert!(head_count <= 10_002 + 101, "{head_count}");
    assert_eq!(context.registry.count_pulls(), 101);
    assert!(!does_poll_enqueue_task(&context).await);
    assert_eq!(take_request_counts(&context), [11, 1, 0]);
}

#[tokio::test]
async fn subscribers_share_one_tag_listing() {
    let context = create_context().await;
    context.registry.publish_image(IMAGE, "1.0.0");
    let constraint = |n| build_image_subscription(&format!("semverConstraint: '<{}'", 2 + n % 10));
    let manifests: String =
        (0..1000).map(|n| build_subscriber(&format!("shop/e{n}"), &constraint(n))).collect();
    context.apply_manifests(&manifests).await;
    context.queue.take_all();
    take_request_counts(&context);

    context.push_image("1.1.0").await;
    context.handle_next_message().await;

    assert_eq!(take_request_counts(&context), [1, 1, 0]);
    assert_eq!(context.queue.take_all().len(), 1000);
    for name in ["shop/e0", "shop/e500", "shop/e999"] {
        let reconcile_message = Message::Run(Task::ReconcileEnvironment(name.parse().unwrap()));
        context.engine.handle_message(&reconcile_message, minutes(1)).await.unwrap();
        assert_eq!(get_selected_version(&context, name).await, "1.1.0");
    }
}

#[tokio::test]
async fn incomplete_listing_does_not_downgrade_until_reset() {
    for fields in ["", "updateStrategy: Name", "updateStrategy: Latest"] {
        let mut context = create_context().await;
        context.registry.publish_image(IMAGE, "2.2.0");
        context.registry.publish_image(IMAGE, "2.4.0");
        apply_subscription(&context, &build_image_subscription(fields)).await;
        context.registry.hide_tag(IMAGE, "2.4.0");
        context.restart_engine();

        assert!(does_poll_enqueue_task(&context).await && !does_poll_enqueue_task(&context).await);
        assert_eq!(get_selected_version(&context, ENV).await, "2.4.0");
        assert!(get_notes(&context).await.contains("2.2.0 would be a step back"));

        refresh_environment(&context, ENV, true).await;
        assert_eq!(
            [get_selected_version(&context, ENV).await, get_notes(&context).await],
            ["2.2.0", ""]
        );
    }
}

#[tokio::test]
async fn docker_schema_1_tag_is_skipped_with_reason() {
    for fields in ["updateStrategy: SemVer", "updateStrategy: Latest", "platform: linux/amd64"] {
        let context = create_context().await;
        context.registry.publish_image(IMAGE, "1.0.0");
        context.registry.publish_schema_1(IMAGE, "2.0.0");
        apply_subscription(&context, &build_image_subscription(fields)).await;

        assert_eq!(get_selected_version(&context, ENV).await, "1.0.0", "{fields}");
        let tags =
            context.send_command(json!({"command": "tags", "environment": ENV})).await.unwrap();
        assert!(tags.to_string().contains("unsupported Docker schema 1"), "{fields}: {tags}");
    }
}

#[tokio::test]
async fn tag_rewind_requires_confirmation() {
    for fields in ["updateStrategy: Digest", "updateStrategy: Latest"] {
        let context = create_context().await;
        let old_digest = context.registry.publish_image(IMAGE, "latest");
        apply_subscription(&context, &build_image_subscription(fields)).await;
        let new_digest = context.release_image("latest").await;

        for (later_digest, expected) in [(&new_digest, &new_digest), (&old_digest, &old_digest)] {
            context.registry.set_tag(IMAGE, "latest", &old_digest);
            refresh_environment(&context, ENV, false).await;
            assert_eq!(get_selected_digest(&context).await, new_digest);
            assert!(get_notes(&context).await.contains("second look"));

            context.registry.set_tag(IMAGE, "latest", later_digest);
            context.run_pending_tasks().await;
            assert_eq!(
                [&get_selected_digest(&context).await, &get_notes(&context).await],
                [expected, ""],
                "{fields}"
            );
        }
    }
}

#[tokio::test]
async fn no_match_reports_closest_tag_and_poll_enqueues_nothing() {
    let context = create_context().await;
    let deleted_digest = context.registry.publish_image(IMAGE, "2.0.0");
    context.registry.delete_manifest(IMAGE, &deleted_digest);
    context.registry.publish_image(IMAGE, "1.9.0");
    for (fields, expected) in [
        ("semverConstraint: ^3", "2.0.0, which is outside the constraint ^3"),
        ("semverConstraint: ^2", "2.0.0, which is listed without a manifest"),
        ("updateStrategy: Latest, platform: linux/s390x", "1.9.0, which has no linux/s390x image"),
        ("updateStrategy: Digest", "there is no tag latest"),
    ] {
        apply_subscription(&context, &build_image_subscription(fields)).await;
        let error = context.get_error(ENV).await;
        assert!(error.contains(IMAGE) && error.ends_with(expected), "{error}");
        assert!(!does_poll_enqueue_task(&context).await, "{fields}");
    }
}

#[tokio::test]
async fn tags_lists_selected_tag_then_rejection_reasons() {
    let context = create_context().await;
    context.registry.publish_image(IMAGE, "2.0.0-rc9");
    apply_subscription(
        &context,
        &build_image_subscription("semverConstraint: '>=1.0.0-0 <3', ignoreTags: [2.1.0]"),
    )
    .await;
    context
        .registry
        .publish_tags(IMAGE, ["main", "3.0.0", "2.1.0", "2.0.0-rc10"].map(String::from));

    let tags = get_tags(&context).await;

    let row = |row: &Value| format!("{} {}", row["tag"], row["reason"]).replace('"', "");
    assert_eq!(
        tags["candidates"].as_array().unwrap().iter().map(row).collect::<Vec<_>>(),
        [
            "2.0.0-rc9 ",
            "3.0.0 outside the constraint >=1.0.0-0 <3",
            "2.1.0 ignored",
            "2.0.0-rc10 below the floor 2.0.0-rc9",
            "main not a version"
        ]
    );
    assert!(tags["notes"][0].as_str().unwrap().starts_with("2.0.0-rc9 outranks 2.0.0-rc10"));
}

#[tokio::test]
async fn oci_chart_restores_plus_and_skips_v_prefix() {
    let context = create_context().await;
    context.registry.publish_chart("charts/shop", "1.4.0+b7", b"one");
    context.registry.publish_chart("charts/shop", "v1.5.0", b"two");

    apply_subscription(&context, "charts: [{registryURL: 'oci://$REGISTRY/charts', name: shop}]")
        .await;

    assert_eq!(get_selected_version(&context, ENV).await, "1.4.0+b7");
    let reason = &get_tags(&context).await["candidates"][1]["reason"];
    assert_eq!(reason, "ignored by Helm for its leading v");
}

#[tokio::test]
async fn chart_index_is_shared_and_downloaded_only_on_change() {
    let context = create_context().await;
    let index = ChartIndex::start().await;
    index.publish_chart("api", "1.0.0", b"api");
    index.publish_chart("web", "v2.0.0", b"web");
    let chart = |name| format!("charts: [{{registryURL: '{}', name: {name}}}]", index.url());
    context
        .apply_manifests(
            &(build_subscriber(ENV, &chart("api")) + &build_subscriber("shop/web", &chart("web"))),
        )
        .await;
    context.advance_time(minutes(11)).await;
    assert_eq!(index.count_index_downloads(), 1);

    index.publish_chart("api", "1.1.0", b"api");
    context.advance_time(minutes(6)).await;

    assert_eq!(
        [
            get_selected_version(&context, ENV).await,
            get_selected_version(&context, "shop/web").await
        ],
        ["1.1.0", "v2.0.0"]
    );
    assert_eq!(index.count_index_downloads(), 2);
}

#[tokio::test]
async fn poll_messages_batch_all_sources() {
    use crate::harness::Backend;

    let context = TestContext::new(Backend::SmartHttp).await;
    let publish =
        |tag| (0..25).for_each(|n| drop(context.registry.publish_image(&format!("app{n}"), tag)));
    let environment = |n| {
        let image = context.registry.get_repo_url(&format!("app{n}"));
        let mechanisms = samples::format_kustomize_update(&format!("e{n}"));
        samples::format_environment(&format!("shop/e{n}"), samples::IMAGE_SUBSCRIPTION, &mechanisms)
            .replace("$IMAGE", &image)
    };
    publish("1.0.0");
    context.apply_manifests(&(0..25).map(environment).collect::<String>()).await;
    context.run_pending_tasks().await;
    publish("1.1.0");

    let cadence = towpath::engine::ScheduleIntervals { tick: minutes(1), poll: minutes(1) };
    context.engine.run_schedule(context.clock.now(), cadence).await.unwrap();
    let mut polls = context.queue.take_all();
    polls.retain(|message| matches!(message, Message::PollSources(_)));
    assert_eq!(polls.len(), 3);
    for poll in &polls {
        context.engine.handle_message(poll, minutes(1)).await.unwrap();
    }
    assert_eq!(context.queue.take_all().len(), 25, "expected one discovery task per source");
}
