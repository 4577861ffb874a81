//! Derivation of states from artifacts, and state availability.

use serde_json::json;
use towpath::model::{ErrorCode, Phase::*};

use crate::harness::{samples::*, *};

const WEB_IMAGE: &str = "shop/web";

async fn create_two_image_context(repos_suffix: &str) -> TestContext {
    let context = TestContext::new(Backend::SmartHttp).await;
    let subscriptions = format!(
        "{{repos: {{images: [{{repoURL: $IMAGE}}, {{repoURL: $REGISTRY/{WEB_IMAGE}}}]{repos_suffix}}}}}"
    );
    let mechanisms = format_kustomize_update("test").replace(
        "images: [",
        &format!("images: [{{image: $REGISTRY/{WEB_IMAGE}, path: env/test}}, "),
    );
    context
        .apply_manifests(&format_auto_environment("shop/test", &subscriptions, &mechanisms))
        .await;
    context
}

async fn release_web_image(context: &TestContext, tag: &str) {
    context.registry.publish_image(WEB_IMAGE, tag);
    context.send_registry_webhook(WEB_IMAGE, tag).await;
    context.run_pending_tasks().await;
}

#[tokio::test]
async fn state_requires_all_artifacts_and_shared_version_is_ambiguous() {
    let context = create_two_image_context("").await;
    context.release_image("1.0.0").await;
    assert_eq!(
        context.get_wait_reason("shop/test").await,
        "not every subscription has given an artifact yet"
    );
    assert!(context.get_error("shop/test").await.contains(WEB_IMAGE));

    release_web_image(&context, "2.0.0").await;
    release_web_image(&context, "2.1.0").await;
    assert_eq!(
        context.list_promotion_commits("main"),
        ["shop/test: api 1.0.0, web 2.0.0", "shop/test: web 2.0.0 → 2.1.0"]
    );

    let error = context.promote_version("shop/test", "1.0.0").await.unwrap_err();
    assert_eq!((error.code, error.choices.len()), (ErrorCode::Ambiguous, 2));
    let id = error.choices[1].split(' ').next().unwrap();
    let response = context
        .send_command(json!({"command": "promote", "environment": "shop/test", "state": id}))
        .await
        .unwrap();
    assert_eq!(response["promotion"]["status"]["summary"], "api 1.0.0, web 2.0.0");
}

#[tokio::test]
async fn quiet_period_prevents_partial_release() {
    let context = create_two_image_context(", quietPeriod: 1m").await;
    context.release_image("1.0.0").await;
    release_web_image(&context, "1.0.0").await;
    context.run_pending_tasks().await;

    context.release_image("1.1.0").await;
    assert!(context.get_wait_reason("shop/test").await.contains("quiet period"));
    release_web_image(&context, "1.1.0").await;
    context.run_pending_tasks().await;
    assert_eq!(
        context.list_promotion_commits("main"),
        ["shop/test: api 1.0.0, web 1.0.0", "shop/test: api 1.0.0 → 1.1.0, web 1.0.0 → 1.1.0"]
    );
}

#[tokio::test]
async fn multiple_upstreams_provide_states_for_manual_promotion() {
    let context = TestContext::new(Backend::SmartHttp).await;
    let build_subscriptions = |range: &str| {
        format!("{{repos: {{images: [{{repoURL: $IMAGE, semverConstraint: '{range}'}}]}}}}")
    };
    context
        .apply_manifests(&format_auto_environment(
            "shop/test",
            &build_subscriptions("*"),
            &format_kustomize_update("test"),
        ))
        .await;
    context
        .apply_manifests(&format_auto_environment(
            "qa/stage",
            &build_subscriptions("1.x"),
            &format_kustomize_update("stage"),
        ))
        .await;
    context
        .apply_manifests(&format_auto_environment(
            "shop/prod",
            "{upstreamEnvs: [{name: test}, {name: stage, namespace: qa}]}",
            &format_kustomize_update("prod"),
        ))
        .await;
    for version in ["1.0.0", "2.0.0", "1.0.1"] {
        context.release_image(version).await;
    }

    let status = context.get_status("shop/prod").await;
    assert_eq!(
        Vec::from_iter(status.available_states.iter().map(|state| &state.images[0].tag)),
        ["1.0.1", "2.0.0", "1.0.0"]
    );
    assert!(status.waiting.unwrap().contains("several upstream environments"));

    context.promote_version("shop/prod", "1.0.1").await.unwrap();
    context.run_pending_tasks().await;
    let current = context.get_status("shop/prod").await.current_state.unwrap();
    assert_eq!(current.provenance.unwrap().to_string(), "qa/stage");
}

#[tokio::test]
async fn tag_rewind_propagates_downstream() {
    let context = TestContext::new(Backend::SmartHttp).await;
    let subscriptions = "{repos: {images: [{repoURL: $IMAGE, updateStrategy: Digest}]}}";
    context
        .apply_manifests(&format_auto_environment(
            "shop/test",
            subscriptions,
            &format_kustomize_update("test"),
        ))
        .await;
    context
        .apply_manifests(&format_auto_environment(
            "shop/stage",
            &format_upstream("test"),
            &format_kustomize_update("stage"),
        ))
        .await;
    let first_digest = context.release_image("latest").await;
    context.release_image("latest").await;

    context.registry.set_tag(IMAGE, "latest", &first_digest);
    context.send_registry_webhook(IMAGE, "latest").await;
    context.run_pending_tasks().await;
    assert!(context.read_kustomization("stage").contains(&first_digest));
    assert_eq!(context.get_status("shop/stage").await.available_states.len(), 2);
    assert_eq!(context.list_phases("shop/stage").await, [Completed; 3]);
}

#[tokio::test]
async fn changed_mechanisms_reapply_state_without_history_entry() {
    let context = TestContext::new(Backend::SmartHttp).await;
    context
        .apply_manifests(&format_auto_environment(
            "shop/test",
            IMAGE_SUBSCRIPTION,
            &format_kustomize_update("test"),
        ))
        .await;
    context.release_image("1.0.0").await;
    context
        .apply_manifests(&format_auto_environment(
            "shop/test",
            IMAGE_SUBSCRIPTION,
            &format_kustomize_update("stage"),
        ))
        .await;
    context.run_pending_tasks().await;

    assert!(context.read_kustomization("stage").contains("1.0.0"));
    assert_eq!(context.get_status("shop/test").await.history.len(), 1);
}

#[tokio::test]
async fn states_history_and_promotions_are_retained_and_paginated() {
    let context = TestContext::new(Backend::SmartHttp).await;
    context
        .apply_manifests(&format_auto_environment(
            "shop/test",
            IMAGE_SUBSCRIPTION,
            &format_kustomize_update("test"),
        ))
        .await;
    let versions: Vec<_> = (0..13).map(|patch| format!("1.0.{patch}")).collect();
    for version in &versions {
        context.release_image(version).await;
    }
    let status = context.get_status("shop/test").await;
    assert_eq!((status.history.len(), status.available_states.len()), (10, 10));

    for command in ["states", "history"] {
        let items = context
            .list_items(json!({"command": command, "environment": "shop/test", "limit": 4}))
            .await;
        let tags: Vec<_> =
            items.iter().rev().map(|item| item["images"][0]["tag"].as_str().unwrap()).collect();
        assert_eq!(tags, versions, "{command}");
    }
    assert_eq!(
        context.list_items(json!({"command": "list", "kind": "Promotion", "limit": 4})).await.len(),
        13
    );
    assert!(context.promote_version("shop/test", "1.0.0").await.is_ok());
}
