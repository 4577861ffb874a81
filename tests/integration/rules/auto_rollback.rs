//! When `autoRollback` acts, and when it must not.

use fakes::argocd::AppFault;
use serde_json::json;
use towpath::model::{HealthStatus, Message, Task};

use super::*;

/// shop/test is healthy on 1.0.0, and rolls back within three minutes.
async fn create_context() -> TestContext {
    let context = create_pipeline("", &["1.0.0"]).await;
    let policy = format_policy(TEST, true) + "autoRollback: true\nhealthDeadline: 3m\n";
    context.apply_manifests(&policy).await;
    context
}

fn degrade_version(context: &TestContext, version: &str) {
    context.argocd.inject_fault(version, AppFault::Degraded);
    context.argocd.reconcile_all();
}

#[tokio::test]
async fn failure_inside_deadline_counts_when_seen_after_it() {
    let context = create_context().await;
    context.release_image("1.1.0").await;
    degrade_version(&context, "1.1.0");
    context.clock.advance_to(context.clock.now() + minutes(20));
    context.advance_time(minutes(1)).await;
    assert_deployed(&context, TEST, "1.0.0").await;
}

#[tokio::test]
async fn failure_after_deadline_is_not_rolled_back() {
    let context = create_context().await;
    context.release_image("1.1.0").await;
    context.advance_time(minutes(3)).await;
    degrade_version(&context, "1.1.0");
    context.advance_time(minutes(10)).await;
    assert_deployed(&context, TEST, "1.1.0").await;
}

#[tokio::test]
async fn stalled_later_promotion_does_not_prevent_rollback() {
    let context = create_context().await;
    context.release_image("1.1.0").await;
    context.host.server().start_outage();
    context.release_image("1.2.0").await;
    degrade_version(&context, "1.1.0");
    context.advance_time(minutes(3)).await;
    context.host.server().clear_faults();
    context.advance_time(minutes(6)).await;
    assert_deployed(&context, TEST, "1.0.0").await;
}

#[tokio::test]
async fn manual_fix_in_git_is_not_overwritten() {
    let context = create_context().await;
    context.argocd.inject_fault("1.1.0", AppFault::Progressing);
    context.release_image("1.1.0").await;
    let fixed = context.read_kustomization("test").replace("1.1.0", "1.1.1-fix");
    context.repo.commit("main", "Fix", &[("env/test/kustomization.yaml", &fixed)]);
    context.advance_time(minutes(10)).await;

    assert_eq!(context.read_kustomization("test"), fixed);
    assert!(context.get_status(TEST).await.hold.unwrap().reason.contains("1.1.1-fix"));
}

#[tokio::test]
async fn suspended_canary_stops_deadline() {
    let context = create_context().await;
    context.argocd.inject_fault("1.1.0", AppFault::Suspended);
    context.release_image("1.1.0").await;
    context.advance_time(minutes(30)).await;
    assert_deployed(&context, TEST, "1.1.0").await;

    context.argocd.clear_faults();
    context.argocd.inject_fault("1.1.0", AppFault::Progressing);
    context.argocd.reconcile_all();
    context.advance_time(minutes(2)).await;
    assert_deployed(&context, TEST, "1.1.0").await;
    context.advance_time(minutes(10)).await;
    assert_deployed(&context, TEST, "1.0.0").await;
}

#[tokio::test]
async fn cancelled_sync_is_assessed_before_rollback() {
    let context = create_context().await;
    context.argocd.add_deployed_app(context.build_app("test").with_auto_sync());
    context.push_image("1.1.0").await;
    context
        .drain_queue_except(|message| matches!(message, Message::Run(Task::SyncApplications(_))))
        .await;
    context.argocd.server().start_outage();
    context.run_pending_tasks().await;
    run_command(&context, "cancel", TEST, json!({})).await.unwrap();
    context.advance_time(minutes(20)).await;
    context.argocd.server().clear_faults();
    context.advance_time(minutes(20)).await;

    assert_deployed(&context, TEST, "1.1.0").await;
    assert_eq!(context.get_health(TEST).await, HealthStatus::Healthy);
}

#[tokio::test]
async fn rollback_after_auto_rollback_must_name_target() {
    let context = create_context().await;
    context.release_image("1.1.0").await;
    context.argocd.inject_fault("1.2.0", AppFault::Degraded);
    context.release_image("1.2.0").await;
    assert_deployed(&context, TEST, "1.1.0").await;

    let error = run_command(&context, "rollback", TEST, json!({})).await.unwrap_err();
    assert!(error.message.contains("autoRollback has already returned"), "{error}");
    run_command(&context, "rollback", TEST, json!({"version": "1.0.0"})).await.unwrap();
    assert_deployed(&context, TEST, "1.0.0").await;
}

#[tokio::test]
async fn manual_fix_found_by_automatic_promotion_is_not_overwritten() {
    let context = create_context().await;
    context.argocd.inject_fault("1.1.0", AppFault::Progressing);
    context.release_image("1.1.0").await;
    let fixed = context.read_kustomization("test").replace("1.1.0", "1.1.1-fix");
    context.repo.commit("main", "Fix", &[("env/test/kustomization.yaml", &fixed)]);
    context.release_image("1.2.0").await;
    context.advance_time(minutes(10)).await;

    assert_eq!(context.read_kustomization("test"), fixed);
}
