//! Rollback, hotfix, cancel, retry, bulk promotion, reported checks and automatic rollback.

use fakes::{HttpFault, argocd::AppFault};
use serde_json::{Value, json};
use towpath::model::{ErrorCode, HealthStatus::*, Phase::*};

use crate::harness::{samples::*, *};

fn build_request(environment: &str, command: &str) -> Value {
    json!({"command": command, "environment": environment})
}

#[tokio::test]
async fn rollback_selects_previous_healthy_states() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.argocd.inject_fault("1.2.0", AppFault::Degraded);
    for version in ["1.0.0", "1.1.0", "1.2.0", "1.3.0"] {
        context.release_image(version).await;
    }
    for expected in ["1.1.0", "1.0.0"] {
        assert!(
            context.send_command(build_request("shop/test", "rollback")).await.unwrap()["hold"]
                .is_object()
        );
        context.run_pending_tasks().await;
        assert_eq!(context.get_version("shop/test").await, expected);
    }
    assert_eq!(
        context.send_command(build_request("shop/test", "rollback")).await.unwrap_err().code,
        ErrorCode::NotFound
    );
    let forward_request =
        json!({"command": "rollback", "environment": "shop/test", "version": "1.3.0"});
    assert_eq!(
        context.send_command(forward_request).await.unwrap_err().code,
        ErrorCode::InvalidRequest
    );
}

#[tokio::test]
async fn hotfix_bypasses_upstream_and_sets_hold() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.release_image("1.0.0").await;
    let digest = context.registry.publish_image(IMAGE, "1.0.0-fix.1");
    let hotfix = |tag: &str, reason: &str| json!({"command": "hotfix", "environment": "shop/stage", "set": {"api": tag}, "reason": reason});
    assert_eq!(
        context.send_command(hotfix("1.0.0-fix.1", " ")).await.unwrap_err().code,
        ErrorCode::InvalidRequest
    );
    assert_eq!(
        context.send_command(hotfix("1.0.0-fix.2", "urgent")).await.unwrap_err().code,
        ErrorCode::NotFound
    );
    let promoter = context.add_promoter("ada").await;
    assert_eq!(
        context.send_command_as(&promoter, hotfix("1.0.0-fix.1", "urgent")).await.unwrap_err().code,
        ErrorCode::Forbidden
    );

    context.send_command(hotfix("1.0.0-fix.1", "urgent")).await.unwrap();
    context.run_pending_tasks().await;
    context.release_image("1.1.0").await;
    assert!(context.argocd.get_live_manifests("argocd/stage").contains(&digest));
    assert_eq!(
        context.get_status("shop/stage").await.hold.unwrap().reason,
        "local admin hotfixed it to api 1.0.0-fix.1 (urgent)"
    );
}

#[tokio::test]
async fn hotfix_accepts_commit_from_other_branch() {
    let context = TestContext::new(Backend::SmartHttp).await;
    let mechanisms = "gitRepoUpdates: [{repoURL: $REPO, writeBranch: live}]";
    context
        .apply_manifests(&format_auto_environment(
            "shop/test",
            "{repos: {git: [{repoURL: $REPO, branch: main}]}}",
            mechanisms,
        ))
        .await;
    context.run_pending_tasks().await;
    context.repo.commit("fix", "Mend", &[("fix.yaml", "a: 1\n")]);
    context.send_command(json!({"command": "hotfix", "environment": "shop/test", "set": {"config": "fix"}, "reason": "urgent"})).await.unwrap();
    context.run_pending_tasks().await;
    assert_eq!(context.repo.read_file("live", "fix.yaml"), "a: 1\n");
}

#[tokio::test]
async fn promotion_stays_cancelled_until_retry() {
    for (failing_request, response_field) in [("", "cancelled"), ("receive-pack", "stopping")] {
        let context = TestContext::with_pipeline(Backend::SmartHttp).await;
        context.host.server().fail_when(move |request| {
            request.contains(failing_request).then_some(HttpFault::Status(503))
        });
        context.release_image("1.0.0").await;
        assert!(
            context.send_command(build_request("shop/test", "cancel")).await.unwrap()
                [response_field]
                .to_string()
                .contains("test-to-")
        );
        context.host.server().clear_faults();
        context.advance_time(minutes(6)).await;
        assert_eq!(
            (context.list_phases("shop/test").await, context.list_promotion_commits("main")),
            (vec![Cancelled], vec![])
        );

        context.send_command(build_request("shop/test", "retry")).await.unwrap();
        context.run_pending_tasks().await;
        assert_eq!(context.get_version("shop/stage").await, "1.0.0");
        for command in ["retry", "cancel"] {
            assert_eq!(
                context.send_command(build_request("shop/test", command)).await.unwrap_err().code,
                ErrorCode::NotFound
            );
        }
    }
}

#[tokio::test]
async fn promote_many_returns_result_per_environment() {
    let context = TestContext::new(Backend::SmartHttp).await;
    for service in ["cart", "idle", "mail", "pay"] {
        let build_mechanisms = |name: &str| {
            format!(
                "gitRepoUpdates: [{{repoURL: $REPO, readBranch: main, writeBranch: {service}/{name}}}]"
            )
        };
        let prod = format_environment(
            &format!("{service}/prod"),
            &format_upstream("stage"),
            &build_mechanisms("prod"),
        )
        .replace("name: prod}", "name: prod, labels: {tier: prod}}");
        let stage = format_environment(
            &format!("{service}/stage"),
            IMAGE_SUBSCRIPTION,
            &build_mechanisms("stage"),
        );
        context
            .apply_manifests(
                &(prod + &stage + &format_policy(&format!("{service}/stage"), service != "idle")),
            )
            .await;
    }
    context.release_image("1.0.0").await;
    context.promote_version("mail/prod", "1.0.0").await.unwrap();
    context
        .apply_manifests(&format_resource(
            "Freeze",
            "pay/audit",
            "{from: '08:00', to: '18:00', timeZone: UTC}",
        ))
        .await;

    let results = context
        .list_items(
            json!({"command": "promoteMany", "selector": "tier=prod", "from": "stage", "limit": 3}),
        )
        .await;
    context.run_pending_tasks().await;
    assert_eq!(results[0]["promotion"]["status"]["summary"], "api 1.0.0");
    assert_eq!(results[1]["error"]["message"], "idle/stage has no current state");
    assert_eq!(results[2], json!({"environment": "mail/prod", "unchanged": "api 1.0.0"}));
    assert_eq!(results[3]["error"]["gate"], "freeze");
    assert_eq!(
        [context.get_version("cart/prod").await, context.get_version("pay/prod").await],
        ["1.0.0", ""]
    );
}

async fn create_context_with_check(policy_suffix: &str) -> TestContext {
    let context = TestContext::new(Backend::SmartHttp).await;
    let test_manifest =
        format_auto_environment("shop/test", IMAGE_SUBSCRIPTION, &format_kustomize_update("test"))
            .replace("assumeHealthy: true", "checks: [e2e]");
    context
        .apply_manifests(
            &(test_manifest
                + policy_suffix
                + &format_auto_environment(
                    "shop/stage",
                    &format_upstream("test"),
                    &format_kustomize_update("stage"),
                )),
        )
        .await;
    context
}

fn build_report_request(version: &str, passed: bool) -> Value {
    json!({"command": "report", "environment": "shop/test", "version": version, "check": "e2e", "passed": passed})
}

#[tokio::test]
async fn reported_check_sets_health_of_named_state() {
    let context = create_context_with_check("").await;
    context.release_image("1.0.0").await;
    context.release_image("1.1.0").await;
    assert_eq!(
        context.send_command(build_report_request("1.0.0", true)).await.unwrap_err().code,
        ErrorCode::InvalidRequest
    );
    assert_eq!(context.get_health("shop/test").await, Progressing);

    for (passed, health, downstream) in [(false, Unhealthy, ""), (true, Healthy, "1.1.0")] {
        context.send_command(build_report_request("1.1.0", passed)).await.unwrap();
        context.run_pending_tasks().await;
        assert_eq!(
            (context.get_health("shop/test").await, &*context.get_version("shop/stage").await),
            (health, downstream)
        );
    }
}

#[tokio::test]
async fn unhealthy_new_state_is_rolled_back_once() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.apply_manifests(&(format_policy("shop/test", true) + "autoRollback: true\n")).await;
    context.release_image("0.9.0").await;
    context.release_image("1.0.0").await;
    context.argocd.inject_fault("newTag: \"1.", AppFault::Degraded);
    context.argocd.inject_fault("newTag: 1.", AppFault::Degraded);
    context.release_image("1.1.0").await;
    context.advance_time(minutes(20)).await;

    // The rollback target is also Unhealthy, but there is no second rollback.
    assert_eq!(
        (&*context.get_version("shop/test").await, context.get_health("shop/test").await),
        ("1.0.0", Unhealthy)
    );
    assert_eq!(
        context.get_status("shop/test").await.hold.unwrap().reason,
        "autoRollback went back to api 1.0.0, as api 1.1.0 turned Unhealthy"
    );
}

#[tokio::test]
async fn health_deadline_rolls_back_only_new_states() {
    let context = create_context_with_check("autoRollback: true\nhealthDeadline: 5m\n").await;
    for version in ["1.0.0", "1.1.0"] {
        context.release_image(version).await;
        context.send_command(build_report_request(version, true)).await.unwrap();
        context.advance_time(minutes(6)).await;
    }
    for passed in [false, true] {
        context.send_command(build_report_request("1.1.0", passed)).await.unwrap();
        context.run_pending_tasks().await;
    }
    assert_eq!(context.get_version("shop/test").await, "1.1.0");

    context.release_image("1.2.0").await;
    context.advance_time(minutes(4)).await;
    assert_eq!(context.get_version("shop/test").await, "1.2.0");
    context.advance_time(seconds(30)).await;
    assert_eq!(context.get_version("shop/test").await, "1.1.0");
}

#[tokio::test]
async fn argocd_outage_does_not_trigger_rollback() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context
        .apply_manifests(
            &(format_policy("shop/test", true) + "autoRollback: true\nhealthDeadline: 1m\n"),
        )
        .await;
    context.release_image("1.0.0").await;
    context.push_image("1.1.0").await;
    context.drain_queue().await;
    context.argocd.server().start_outage();
    context.advance_time(minutes(3)).await;
    context.argocd.server().clear_faults();
    context.advance_time(minutes(3)).await;
    assert_eq!(
        (&*context.get_version("shop/test").await, context.get_health("shop/test").await),
        ("1.1.0", Healthy)
    );
}

#[tokio::test]
async fn rollback_of_next_release_restores_hotfix() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.release_image("1.4.0").await;
    context.promote_version("shop/prod", "1.4.0").await.unwrap();
    context.release_image("1.5.0").await;
    context.registry.publish_image(IMAGE, "1.4.1");
    context.send_command(json!({"command": "hotfix", "environment": "shop/prod", "set": {"api": "1.4.1"}, "reason": "urgent"})).await.unwrap();
    context.run_pending_tasks().await;

    assert_eq!(
        context.promote_version("shop/prod", "1.5.0").await.unwrap()["promotion"]["status"]["rollback"],
        Value::Null
    );
    context.run_pending_tasks().await;
    context.send_command(build_request("shop/prod", "rollback")).await.unwrap();
    context.run_pending_tasks().await;
    assert_eq!(context.get_version("shop/prod").await, "1.4.1");
}

#[tokio::test]
async fn health_deadline_excludes_closed_sync_window() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context
        .apply_manifests(
            &(format_policy("shop/test", true) + "autoRollback: true\nhealthDeadline: 1m\n"),
        )
        .await;
    context.release_image("1.0.0").await;
    context.argocd.close_sync_window("argocd/test");
    context.release_image("1.1.0").await;
    context.advance_time(minutes(4)).await;
    context.argocd.open_sync_window("argocd/test");
    context.advance_time(minutes(2)).await;
    assert_eq!(
        (&*context.get_version("shop/test").await, context.get_health("shop/test").await),
        ("1.1.0", Healthy)
    );
}
