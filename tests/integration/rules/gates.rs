//! Gates hold until something is written, and automatic promotion lowers nothing.

use fakes::{HttpFault, argocd::AppFault};
use serde_json::json;
use towpath::model::{Gate, HealthStatus, Outcome};

use super::*;

#[tokio::test]
async fn gates_stop_patch_that_is_being_retried() {
    for gate in [Gate::Block, Gate::Hold, Gate::Freeze] {
        let context = TestContext::new(Backend::SmartHttp).await;
        context.argocd.add_deployed_app(context.build_app("test"));
        let environment =
            format_auto_environment(TEST, IMAGE_SUBSCRIPTION, &format_app_patch("test"));
        context.apply_manifests(&environment).await;
        context.release_image("1.0.0").await;
        context
            .argocd
            .server()
            .fail_when(|request| request.starts_with("PATCH").then_some(HttpFault::Status(503)));
        context.release_image("1.1.0").await;

        match gate {
            Gate::Block => {
                run_command(&context, "block", TEST, json!({"version": "1.1.0"})).await.unwrap()
            }
            Gate::Hold => run_command(&context, "hold", TEST, json!({})).await.unwrap(),
            _ => context.apply_manifests(&format_resource("Freeze", "sale", FREEZE)).await,
        };
        context.argocd.server().clear_faults();
        context.advance_time(minutes(10)).await;

        assert!(
            !context.argocd.get_app("argocd/test")["spec"].to_string().contains("1.1.0"),
            "{gate:?}"
        );
        let promotions = context.list_promotions(TEST).await;
        let outcomes: Vec<_> =
            promotions.into_iter().map(|view| view.status.progress.outcome).collect();
        std::assert_matches!(&outcomes[..], [Some(Outcome::Completed), Some(Outcome::Blocked(error))] if error.gate == gate);
    }
}

#[tokio::test]
async fn lower_hotfix_upstream_is_not_promoted_automatically() {
    let context = create_pipeline("", &["1.5.0"]).await;
    context.registry.publish_image(IMAGE, "1.0.0");
    let hotfix = json!({"set": {"api": "1.0.0"}, "reason": "bisect"});
    run_command(&context, "hotfix", TEST, hotfix).await.unwrap();
    context.advance_time(minutes(6)).await;

    assert_deployed(&context, TEST, "1.0.0").await;
    assert_deployed(&context, STAGE, "1.5.0").await;
    assert!(context.get_wait_reason(STAGE).await.contains("api 1.0.0 is below 1.5.0"));
}

#[tokio::test]
async fn soak_ends_with_fresh_health_check() {
    let context = create_pipeline("soak: 2m\n", &["1.0.0"]).await;
    context.argocd.inject_fault("1.0.0", AppFault::Degraded);
    context.argocd.reconcile_all();
    // No scheduler tick runs, so no poll sees the degradation.
    for _ in 0..4 {
        context.run_pending_tasks().await;
    }
    assert_eq!(context.list_phases(STAGE).await, []);
    assert_eq!(context.get_health(TEST).await, HealthStatus::Unhealthy);
}

#[tokio::test]
async fn degradation_between_checks_restarts_soak() {
    let context = create_pipeline("soak: 2m\n", &["1.0.0"]).await;
    context.argocd.inject_fault("1.0.0", AppFault::Degraded);
    context.argocd.reconcile_all();
    context.run_pending_tasks().await;
    context.argocd.clear_faults();
    context.argocd.reconcile_all();
    for _ in 0..2 {
        context.run_pending_tasks().await;
    }
    assert_eq!(context.list_phases(STAGE).await, []);
    context.run_pending_tasks().await;
    assert_deployed(&context, STAGE, "1.0.0").await;
}

#[tokio::test]
async fn promoting_current_state_keeps_soak_and_history() {
    let context = create_pipeline("soak: 2m\n", &["1.0.0"]).await;
    let before = context.get_status(TEST).await.history;
    run_command(&context, "promote", TEST, json!({"version": "1.0.0"})).await.unwrap();
    assert_eq!(context.get_status(TEST).await.history, before);
    context.run_pending_tasks().await;
    assert_deployed(&context, STAGE, "1.0.0").await;
}

#[tokio::test]
async fn approved_state_is_promoted_behind_many_newer_ones() {
    let context = TestContext::new(Backend::SmartHttp).await;
    context.argocd.add_deployed_app(context.build_app("test"));
    let environment = format_auto_environment(TEST, IMAGE_SUBSCRIPTION, &format_app_patch("test"));
    context.apply_manifests(&(environment + "approvals: 1\n")).await;
    for patch in 0..103 {
        context.release_image(&format!("1.0.{patch}")).await;
    }
    run_command(&context, "approve", TEST, json!({"version": "1.0.0"})).await.unwrap();
    assert_eq!(context.get_version(TEST).await, "1.0.0");
}

#[tokio::test]
async fn approval_count_is_of_newest_approvable_state() {
    let context = create_pipeline("approvals: 2\n", &["3.0.0"]).await;
    let approved =
        run_command(&context, "approve", STAGE, json!({"version": "3.0.0"})).await.unwrap();
    context.release_image("3.0.1").await;
    run_command(&context, "block", STAGE, json!({"version": "3.0.1"})).await.unwrap();

    let status = context.get_status(STAGE).await;
    assert_eq!(json!(status.awaiting_approval), approved["state"]["id"]);
    assert_eq!(status.approval_count, Some(1));
    let error = run_command(&context, "approve", STAGE, json!({"version": "3.0.1"})).await;
    assert_eq!(error.unwrap_err().gate.as_deref(), Some("block"));
}

#[tokio::test]
async fn block_neither_rolls_back_nor_stops_later_releases() {
    let context = create_pipeline("", &["1.0.0", "20240101.0.0"]).await;
    run_command(&context, "block", TEST, json!({"version": "20240101.0.0"})).await.unwrap();
    context.advance_time(minutes(6)).await;
    for environment in [TEST, STAGE] {
        assert_deployed(&context, environment, "20240101.0.0").await;
    }
    context.release_image("1.1.0").await;
    for environment in [TEST, STAGE] {
        assert_deployed(&context, environment, "1.1.0").await;
    }
}

#[tokio::test]
async fn own_approval_error_says_who_must_act() {
    let context = create_pipeline("", &[]).await;
    context.apply_manifests(&(format_policy(STAGE, false) + "approvals: 1\n")).await;
    context.release_image("1.0.0").await;
    let error = context.promote_version(STAGE, "1.0.0").await.unwrap_err();
    assert!(error.remedy.unwrap().starts_with("towpath approve shop/stage"));

    run_command(&context, "approve", STAGE, json!({"version": "1.0.0"})).await.unwrap();
    let error = context.promote_version(STAGE, "1.0.0").await.unwrap_err();
    assert!(error.message.contains("another promoter must approve or request it"), "{error}");
    assert_eq!(error.remedy, None);
}

#[tokio::test]
async fn blocking_later_version_does_not_undo_hotfix() {
    let context = create_pipeline("", &["1.5.0"]).await;
    context.registry.publish_image(IMAGE, "1.5.0-hotfix.1");
    let hotfix = json!({"set": {"api": "1.5.0-hotfix.1"}, "reason": "fix"});
    run_command(&context, "hotfix", STAGE, hotfix).await.unwrap();
    run_command(&context, "resume", STAGE, json!({})).await.unwrap();
    run_command(&context, "hold", TEST, json!({})).await.unwrap();
    context.release_image("1.6.0").await;
    run_command(&context, "block", TEST, json!({"version": "1.6.0"})).await.unwrap();
    context.advance_time(minutes(6)).await;
    assert_deployed(&context, STAGE, "1.5.0-hotfix.1").await;
}

#[tokio::test]
async fn blocking_unversioned_tag_does_not_roll_back() {
    let context = TestContext::new(Backend::SmartHttp).await;
    let subscriptions = "{repos: {images: [{repoURL: $IMAGE, updateStrategy: Latest}]}}";
    context
        .apply_manifests(&format_auto_environment(
            TEST,
            subscriptions,
            &format_kustomize_update("test"),
        ))
        .await;
    for tag in ["first", "second"] {
        context.release_image(tag).await;
    }
    run_command(&context, "block", TEST, json!({"version": "second"})).await.unwrap();
    context.advance_time(minutes(6)).await;
    assert_deployed(&context, TEST, "second").await;
}

#[tokio::test]
async fn second_hotfix_of_same_base_is_promoted_downstream() {
    let context = create_pipeline("", &["1.5.0"]).await;
    for version in ["1.5.1", "1.5.2"] {
        context.registry.publish_image(IMAGE, version);
        let hotfix = json!({"set": {"api": version}, "reason": "fix"});
        run_command(&context, "hotfix", TEST, hotfix).await.unwrap();
        assert_deployed(&context, STAGE, version).await;
        run_command(&context, "rollback", TEST, json!({})).await.unwrap();
    }
}
