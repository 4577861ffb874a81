//! Rollbacks follow the history, and reject what they leave.

use fakes::argocd::AppFault;
use serde_json::{Value, json};
use towpath::model::{ErrorCode, Gate, WaitReason};

use super::*;

#[tokio::test]
async fn rolled_back_state_is_not_offered_downstream() {
    let context = create_pipeline("", &["1.0.0"]).await;
    run_command(&context, "hold", STAGE, json!({})).await.unwrap();
    for version in ["1.1.0", "1.2.0"] {
        context.release_image(version).await;
    }
    run_command(&context, "rollback", TEST, json!({"version": "1.0.0"})).await.unwrap();
    run_command(&context, "resume", STAGE, json!({})).await.unwrap();

    assert_deployed(&context, STAGE, "1.0.0").await;
    for version in ["1.1.0", "1.2.0"] {
        let error = context.promote_version(STAGE, version).await.unwrap_err();
        assert_eq!(error.code, ErrorCode::NotFound, "{version}");
    }
}

#[tokio::test]
async fn rejection_survives_resume_until_promoted_by_name() {
    let context = create_pipeline("", &["1.0.0"]).await;
    run_command(&context, "hold", STAGE, json!({})).await.unwrap();
    context.release_image("1.1.0").await;
    run_command(&context, "rollback", TEST, json!({})).await.unwrap();
    for environment in [TEST, STAGE] {
        run_command(&context, "resume", environment, json!({})).await.unwrap();
    }
    context.advance_time(minutes(10)).await;
    assert_deployed(&context, TEST, "1.0.0").await;
    let reason = context.get_status(TEST).await.wait_reason;
    std::assert_matches!(reason, Some(WaitReason::Gate { error, .. }) if error.gate == Gate::Rejection);
    let error = run_command(&context, "rollback", TEST, json!({"version": "1.1.0"})).await;
    assert_eq!(error.unwrap_err().code, ErrorCode::InvalidRequest);

    let response =
        run_command(&context, "promote", TEST, json!({"version": "1.1.0"})).await.unwrap();
    assert!(response["warnings"].to_string().contains("rolled back here"), "{response}");
    assert_deployed(&context, TEST, "1.1.0").await;
    assert_deployed(&context, STAGE, "1.1.0").await;
}

#[tokio::test]
async fn revert_in_git_rejects_state() {
    let context = create_pipeline("", &["1.0.0"]).await;
    let original = context.read_kustomization("test");
    run_command(&context, "hold", STAGE, json!({})).await.unwrap();
    context.release_image("1.1.0").await;
    context.repo.commit("main", "Revert", &[("env/test/kustomization.yaml", &original)]);
    context.release_image("1.2.0").await;

    run_command(&context, "resume", STAGE, json!({})).await.unwrap();
    assert_deployed(&context, STAGE, "1.0.0").await;
}

#[tokio::test]
async fn older_state_that_never_ran_is_ordinary_promotion() {
    let context = create_pipeline("autoRollback: true\n", &[]).await;
    run_command(&context, "hold", STAGE, json!({})).await.unwrap();
    for version in ["2.0.2", "2.0.3"] {
        context.release_image(version).await;
    }
    run_command(&context, "resume", STAGE, json!({})).await.unwrap();
    context.argocd.inject_fault("2.0.2", AppFault::Degraded);

    let response = run_command(&context, "promote", STAGE, json!({"version": "2.0.2"})).await;
    assert_eq!(response.unwrap()["promotion"]["status"]["rollback"], Value::Null);
    assert_eq!(context.list_promotions(STAGE).await.len(), 3);
    assert_deployed(&context, STAGE, "2.0.3").await;
}

#[tokio::test]
async fn rollback_follows_history_and_not_discovery_order() {
    let context = create_pipeline("", &["1.3.0"]).await;
    context.registry.publish_image(IMAGE, "1.1.0");
    let hotfix = json!({"set": {"api": "1.1.0"}, "reason": "backport"});
    run_command(&context, "hotfix", TEST, hotfix).await.unwrap();

    let response = run_command(&context, "promote", TEST, json!({"version": "1.3.0"})).await;
    assert_eq!(response.unwrap()["promotion"]["status"]["rollback"], Value::Null);
    run_command(&context, "rollback", TEST, json!({"version": "1.1.0"})).await.unwrap();
    assert_deployed(&context, TEST, "1.1.0").await;
}

#[tokio::test]
async fn only_rollback_command_passes_freeze() {
    let context = create_pipeline("", &["1.0.0", "1.1.0"]).await;
    context.apply_manifests(&format_resource("Freeze", "sale", FREEZE)).await;

    let error = context.promote_version(TEST, "1.0.0").await.unwrap_err();
    assert_eq!(error.gate.as_deref(), Some("freeze"));
    assert!(error.message.contains("towpath rollback shop/test --state"), "{error}");
    run_command(&context, "rollback", TEST, json!({})).await.unwrap();
    assert_deployed(&context, TEST, "1.0.0").await;
}

#[tokio::test]
async fn rollback_searches_whole_history() {
    let context = TestContext::new(Backend::SmartHttp).await;
    context.argocd.add_deployed_app(context.build_app("test"));
    let environment = format_auto_environment(TEST, IMAGE_SUBSCRIPTION, &format_app_patch("test"));
    context.apply_manifests(&environment).await;
    context.release_image("1.0.0").await;
    context.argocd.inject_fault(":2.0.", AppFault::Degraded);
    for patch in 0..103 {
        context.release_image(&format!("2.0.{patch}")).await;
    }
    run_command(&context, "rollback", TEST, json!({})).await.unwrap();
    assert!(context.argocd.get_live_manifests("argocd/test").contains(":1.0.0"));
}

#[tokio::test]
async fn recreated_environment_inherits_history_and_rejections() {
    let context = create_pipeline("", &["1.0.0", "1.1.0"]).await;
    run_command(&context, "rollback", STAGE, json!({})).await.unwrap();
    let delete =
        json!({"command": "delete", "kind": "Environment", "namespace": "shop", "name": "stage"});
    let notes = context.send_command(delete).await.unwrap()["notes"].to_string();
    assert!(
        notes.contains("api 1.0.0 stays deployed") && notes.contains("hold is removed"),
        "{notes}"
    );
    context.run_pending_tasks().await;
    context.apply_manifests(&format_pipeline()).await;
    context.advance_time(minutes(6)).await;
    assert!(context.read_kustomization("stage").contains("newTag: 1.0.0"));

    context.release_image("1.2.0").await;
    let history = context.get_status(STAGE).await.history;
    let history: Vec<_> =
        history.iter().map(|entry| (entry.position, &*entry.state.images[0].tag)).collect();
    assert_eq!(history, [(4, "1.2.0"), (3, "1.0.0"), (2, "1.1.0"), (1, "1.0.0")]);
    run_command(&context, "rollback", STAGE, json!({})).await.unwrap();
    assert_deployed(&context, STAGE, "1.0.0").await;
}

#[tokio::test]
async fn direct_rollback_skips_pull_request() {
    let context = TestContext::with_pipeline(Backend::GitHub).await;
    for version in ["1.0.0", "1.1.0"] {
        context.release_image(version).await;
    }
    let mechanisms = format_kustomize_and_sync("stage")
        .replace("writeBranch: main", "writeBranch: main, pullRequest: {}");
    context
        .apply_manifests(&format_environment(STAGE, &format_upstream("test"), &mechanisms))
        .await;
    context.run_pending_tasks().await;
    let dry_run = run_command(&context, "rollback", STAGE, json!({"dryRun": true})).await.unwrap();
    assert_eq!(dry_run["mergeCount"], 1);

    let mut request = json!({"command": "rollback", "environment": STAGE, "direct": true});
    assert_eq!(
        context.send_command(request.clone()).await.unwrap_err().code,
        ErrorCode::InvalidRequest
    );
    request["reason"] = json!("outage");
    let promoter = context.add_promoter("ann").await;
    assert_eq!(
        context.send_command_as(&promoter, request.clone()).await.unwrap_err().code,
        ErrorCode::Forbidden
    );

    assert_eq!(context.send_command(request).await.unwrap()["mergeCount"], 0);
    context.run_pending_tasks().await;
    assert_deployed(&context, STAGE, "1.0.0").await;
    assert_eq!(context.repo.list_pull_requests().len(), 0);
}

#[tokio::test]
async fn recreated_environment_continues_from_current_state() {
    let context = create_pipeline("", &["1.0.0", "1.1.0"]).await;
    context.registry.publish_image(IMAGE, "1.1.1");
    let hotfix = json!({"set": {"api": "1.1.1"}, "reason": "fix"});
    run_command(&context, "hotfix", STAGE, hotfix).await.unwrap();
    let delete =
        json!({"command": "delete", "kind": "Environment", "namespace": "shop", "name": "stage"});
    context.send_command(delete).await.unwrap();
    context.run_pending_tasks().await;
    context.apply_manifests(&format_pipeline()).await;
    context.run_pending_tasks().await;

    assert_deployed(&context, STAGE, "1.1.1").await;
    run_command(&context, "rollback", STAGE, json!({})).await.unwrap();
    assert_deployed(&context, STAGE, "1.1.0").await;
}

#[tokio::test]
async fn reverted_state_is_no_rollback_target_after_manual_promotion() {
    let context = create_pipeline("", &["1.0.0"]).await;
    let original = context.read_kustomization("stage");
    context.release_image("1.1.0").await;
    run_command(&context, "hold", STAGE, json!({})).await.unwrap();
    context.repo.commit("main", "Revert", &[("env/stage/kustomization.yaml", &original)]);
    context.release_image("1.2.0").await;
    run_command(&context, "promote", STAGE, json!({"version": "1.2.0"})).await.unwrap();

    run_command(&context, "rollback", STAGE, json!({})).await.unwrap();
    assert_deployed(&context, STAGE, "1.0.0").await;
}

#[tokio::test]
async fn release_of_other_artifact_does_not_undo_rollback() {
    let context = TestContext::new(Backend::SmartHttp).await;
    context.registry.publish_image("shop/web", "2.0.0");
    let subscriptions = "{repos: {images: [{repoURL: $IMAGE}, {repoURL: $REGISTRY/shop/web}]}}";
    let mechanisms = format_kustomize_update("test")
        .replace("}]}}]", "}, {image: $REGISTRY/shop/web, path: env/test}]}}]");
    context.apply_manifests(&format_auto_environment(TEST, subscriptions, &mechanisms)).await;
    for version in ["1.0.0", "1.1.0"] {
        context.release_image(version).await;
    }
    run_command(&context, "rollback", TEST, json!({})).await.unwrap();
    run_command(&context, "resume", TEST, json!({})).await.unwrap();
    context.registry.publish_image("shop/web", "2.1.0");
    context.advance_time(minutes(6)).await;
    assert!(context.read_kustomization("test").contains("newTag: 1.0.0"));

    context.release_image("1.1.1").await;
    let kustomization = context.read_kustomization("test");
    assert!(kustomization.contains("newTag: 1.1.1") && kustomization.contains("newTag: 2.1.0"));
}

#[tokio::test]
async fn upstream_rollback_does_not_deploy_skipped_state() {
    let context = create_pipeline("", &["1.0.0"]).await;
    run_command(&context, "hold", STAGE, json!({})).await.unwrap();
    for version in ["1.1.0", "1.2.0"] {
        context.release_image(version).await;
    }
    for (command, environment) in
        [("resume", STAGE), ("rollback", STAGE), ("resume", STAGE), ("rollback", TEST)]
    {
        run_command(&context, command, environment, json!({})).await.unwrap();
    }
    assert_deployed(&context, STAGE, "1.0.0").await;
}

#[tokio::test]
async fn promoting_rejected_older_state_rejects_current_one() {
    let context = create_pipeline("", &["1.0.0", "1.1.0"]).await;
    for command in ["rollback", "resume"] {
        run_command(&context, command, TEST, json!({})).await.unwrap();
    }
    context.release_image("1.2.0").await;
    run_command(&context, "promote", TEST, json!({"version": "1.1.0"})).await.unwrap();
    run_command(&context, "resume", TEST, json!({})).await.unwrap();
    assert_deployed(&context, TEST, "1.1.0").await;
}

#[tokio::test]
async fn freeze_stops_queued_and_retried_promotion_of_older_state() {
    let context = create_pipeline("", &["1.0.0", "1.1.0"]).await;
    context.promote_version(TEST, "1.0.0").await.unwrap();
    context.apply_manifests(&format_resource("Freeze", "sale", FREEZE)).await;
    context.run_pending_tasks().await;
    let error = run_command(&context, "retry", TEST, json!({})).await.unwrap_err();
    assert_eq!(error.gate.as_deref(), Some("freeze"));

    assert_deployed(&context, TEST, "1.1.0").await;
    let notes = context.get_status(TEST).await.notes.concat();
    assert!(notes.contains("api 1.1.0 is rejected, but its rollback did not complete"), "{notes}");
}

#[tokio::test]
async fn freeze_stops_queued_promote_of_older_state() {
    let context = create_pipeline("", &["1.0.0", "1.1.0"]).await;
    let promote = json!({"command": "promote", "environment": TEST, "version": "1.0.0"});
    context.send_command(promote).await.unwrap();
    context.apply_manifests(&format_resource("Freeze", "sale", FREEZE)).await;
    context.run_pending_tasks().await;
    assert_deployed(&context, TEST, "1.1.0").await;

    run_command(&context, "rollback", TEST, json!({})).await.unwrap();
    assert_deployed(&context, TEST, "1.0.0").await;
}

#[tokio::test]
async fn recreated_environment_is_not_downgraded_automatically() {
    let context = create_pipeline("", &["1.0.0"]).await;
    let stage =
        format_auto_environment(STAGE, &format_upstream("test"), &format_app_patch("stage"));
    context.apply_manifests(&stage).await;
    context.release_image("1.1.0").await;
    run_command(&context, "rollback", TEST, json!({})).await.unwrap();
    let delete =
        json!({"command": "delete", "kind": "Environment", "namespace": "shop", "name": "stage"});
    context.send_command(delete).await.unwrap();
    context.run_pending_tasks().await;
    context.apply_manifests(&stage).await;
    context.advance_time(minutes(6)).await;

    let spec = context.argocd.get_app("argocd/stage")["spec"].to_string();
    assert!(spec.contains(":1.1.0"), "{spec}");
    assert!(context.get_wait_reason(STAGE).await.contains("1.0.0 is below 1.1.0"));
}
