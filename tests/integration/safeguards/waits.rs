use fakes::HttpFault;
use serde_json::{Value, json};
use towpath::model::{FindingStatus, HealthStatus::*};

use super::assert_contains_parts;
use crate::harness::{Backend, TestContext, minutes, samples::format_policy};

const EXAMPLE: &str = include_str!("../../../examples/wait-for/pipeline.yaml");
const BROKER: &str = "{apiVersion: acme.example/v1, kind: Broker, metadata: {name: orders}}\n";
const WORKERS: &str =
    "{apiVersion: apps/v1, kind: Deployment, metadata: {name: workers}, spec: {replicas: 2}}\n";

/// The workers have rolled out, and the broker has no status.
pub async fn set_up_example(context: &TestContext) {
    let files = [("env/test/broker.yaml", BROKER), ("env/test/workers.yaml", WORKERS)];
    context.repo.commit("main", "Add the objects", &files);
    for name in ["test", "stage"] {
        let app = format!("shop-{name}");
        let environment = format!("shop/{name}");
        context.add_app(&app, &environment, &context.repo.url(), &format!("env/{name}"));
    }
    let status = json!({"observedGeneration": 1, "replicas": 2, "updatedReplicas": 2, "availableReplicas": 2});
    context.argocd.set_live_fields(
        "argocd/shop-test",
        "Deployment/workers",
        json!({"status": status}),
    );
    context.apply_manifests(&context.localize_example(EXAMPLE)).await;
    context.run_pending_tasks().await;
}

pub fn set_broker_phase(context: &TestContext, phase: &str) {
    let ready =
        json!({"type": "Ready", "status": if phase == "Running" { "True" } else { "False" }});
    let status: Value = json!({"status": {"phase": phase, "conditions": [ready]}});
    context.argocd.set_live_fields("argocd/shop-test", "Broker/orders", status);
}

async fn create_context() -> TestContext {
    let context = TestContext::new(Backend::SmartHttp).await;
    set_up_example(&context).await;
    context
}

#[tokio::test]
async fn state_is_promoted_only_after_wait_conditions_match() {
    let context = create_context().await;
    context.release_image("1.0.0").await;
    assert_eq!(context.argocd.get_app("argocd/shop-test")["status"]["health"]["status"], "Healthy");
    assert_eq!(context.get_health("shop/test").await, Progressing);
    assert_contains_parts(
        context.get_health_issues("shop/test").await,
        "Broker orders has no condition Ready yet",
    );

    set_broker_phase(&context, "NotRunning");
    context.advance_time(minutes(1)).await;
    let expected_detail = r#"status.phase at "NotRunning", which does not match Running|Draining"#;
    assert_contains_parts(
        context.get_explain_details("shop/stage", "health", FindingStatus::Stopped).await,
        expected_detail,
    );
    assert_eq!(context.get_version("shop/stage").await, "");
    let notes = context.get_latest_state_diff("shop/test").await.notes.join("\n");
    assert_contains_parts(
        notes,
        "waits up to 10m for Broker orders in shop-test: condition Ready is True",
    );

    set_broker_phase(&context, "Running");
    context.advance_time(minutes(2)).await;
    assert_eq!(context.get_version("shop/stage").await, "1.0.0");
    assert_contains_parts(
        context.get_explain_details("shop/test", "wait", FindingStatus::Passed).await,
        "workers…rolled out",
    );
}

#[tokio::test]
async fn wait_starts_only_after_sync_completes() {
    let context = create_context().await;
    set_broker_phase(&context, "Running");
    context.push_image("1.0.0").await;
    context.drain_queue().await;
    context.argocd.close_sync_window("argocd/shop-test");
    context.advance_time(minutes(20)).await;
    assert_eq!(context.get_health("shop/test").await, Progressing);
    let requests = context.argocd.server().take_requests();
    assert!(!requests.iter().any(|request| request.contains("/resource?")), "{requests:?}");

    context.argocd.open_sync_window("argocd/shop-test");
    context.advance_time(minutes(6)).await;
    assert_eq!(context.get_version("shop/stage").await, "1.0.0");
}

#[tokio::test]
async fn wait_timeout_marks_unhealthy_and_triggers_auto_rollback() {
    let context = create_context().await;
    context
        .apply_manifests(
            &(format_policy("shop/test", true) + "autoRollback: true\nhealthDeadline: 1h\n"),
        )
        .await;
    set_broker_phase(&context, "Running");
    context.release_image("1.0.0").await;

    set_broker_phase(&context, "Stuck");
    context.release_image("1.1.0").await;
    context.advance_time(minutes(9)).await;
    assert_eq!(
        (context.get_version("shop/test").await, context.get_health("shop/test").await),
        ("1.1.0".into(), Progressing)
    );
    context.advance_time(minutes(1)).await;
    let status = context.get_status("shop/test").await;
    let previous_health = status.history[1].state.health.clone().unwrap();
    assert_eq!(
        (context.get_version("shop/test").await, previous_health.status),
        ("1.0.0".into(), Unhealthy)
    );
    assert_contains_parts(
        previous_health.issues.join("\n"),
        r#"after 10m, Broker orders has status.phase at "Stuck""#,
    );
    assert_eq!(context.get_version("shop/stage").await, "1.0.0");
}

#[tokio::test]
async fn missing_or_regressed_object_gets_full_timeout() {
    let context = create_context().await;
    set_broker_phase(&context, "Running");
    context
        .apply_manifests(
            &context.localize_example(&EXAMPLE.replace("name: orders", "name: absent")),
        )
        .await;
    context.release_image("1.0.0").await;
    assert_eq!(context.get_health("shop/test").await, Progressing);
    assert_contains_parts(
        context.get_health_issues("shop/test").await,
        "Broker absent does not exist yet",
    );
    assert_eq!(context.get_error("shop/test").await, "");

    context.apply_manifests(&context.localize_example(EXAMPLE)).await;
    context.advance_time(minutes(70)).await;
    assert_eq!(context.get_health("shop/test").await, Healthy);
    set_broker_phase(&context, "Restarting");
    context.advance_time(minutes(6)).await;
    assert_eq!(context.get_health("shop/test").await, Progressing);
    context.advance_time(minutes(10)).await;
    assert_eq!(context.get_health("shop/test").await, Unhealthy);
    set_broker_phase(&context, "Running");
    context.advance_time(minutes(6)).await;
    assert_eq!(context.get_health("shop/test").await, Healthy);
}

#[tokio::test]
async fn unreadable_object_is_unknown_and_does_not_mask_unhealthy() {
    let context = create_context().await;
    context
        .argocd
        .server()
        .fail_when(|request| request.contains("/resource?").then_some(HttpFault::Status(503)));
    context.release_image("1.0.0").await;
    context.advance_time(minutes(20)).await;
    assert_eq!(context.get_health("shop/test").await, Unknown);
    assert_contains_parts(context.get_error("shop/test").await, "503");

    context.argocd.inject_fault("1.0.0", fakes::argocd::AppFault::Degraded);
    context.advance_time(minutes(6)).await;
    assert_eq!(context.get_health("shop/test").await, Unhealthy);

    context.argocd.clear_faults();
    set_broker_phase(&context, "Running");
    context.argocd.server().clear_faults();
    context.advance_time(minutes(6)).await;
    assert_eq!(context.get_version("shop/stage").await, "1.0.0");
}
