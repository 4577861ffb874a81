//! Freezes, blocks, soak, approvals and upstream quorums.

use serde_json::{Value, json};
use towpath::model::{ErrorCode, Message, Phase::*, Task};

use crate::{
    callers::build_caller,
    harness::{samples::*, *},
};

/// Creates shop/test and shop/stage without Argo CD. `gates` is appended to shop/stage's policy.
async fn create_context(gates: &str) -> TestContext {
    let context = TestContext::new(Backend::SmartHttp).await;
    context
        .apply_manifests(&format_auto_environment(
            "shop/test",
            IMAGE_SUBSCRIPTION,
            &format_kustomize_update("test"),
        ))
        .await;
    let stage = format_auto_environment(
        "shop/stage",
        &format_upstream("test"),
        &format_kustomize_update("stage"),
    );
    context
        .apply_manifests(
            &(stage.replacen("name: stage}", "name: stage, labels: {tier: prod}}", 1) + gates),
        )
        .await;
    context
}

/// The clock starts on Monday at 09:00 UTC, which is 10:00 in Berlin.
fn build_freeze(from: &str, to: &str) -> String {
    let spec = format!(
        "{{selector: tier=prod, from: '{from}', to: '{to}', timeZone: Europe/Berlin, reason: sale}}"
    );
    format_resource("Freeze", "sale", &spec)
}

fn build_promote_request(version: &str) -> Value {
    json!({"command": "promote", "environment": "shop/stage", "version": version})
}

#[tokio::test]
async fn freeze_defers_promotion_then_promotes_only_latest() {
    let context = create_context("").await;
    context.release_image("1.0.0").await;
    context.apply_manifests(&build_freeze("Mon 10:00", "Mon 10:40")).await;
    context.release_image("1.1.0").await;
    context.release_image("1.2.0").await;
    assert_eq!(context.get_version("shop/test").await, "1.2.0");
    assert_eq!(
        context.get_wait_reason("shop/stage").await,
        "api 1.2.0 is waiting: Freeze sale lasts until 2030-01-07T09:40:00Z (sale)"
    );
    let error = context.promote_version("shop/stage", "1.2.0").await.unwrap_err();
    assert_eq!((error.code, error.gate.as_deref()), (ErrorCode::Blocked, Some("freeze")));

    context.advance_time(minutes(37)).await;
    assert_eq!(context.get_version("shop/stage").await, "1.0.0");
    context.advance_time(minutes(2)).await;
    assert_eq!(
        (&*context.get_version("shop/stage").await, context.list_phases("shop/stage").await),
        ("1.2.0", vec![Completed; 2])
    );
}

#[tokio::test]
async fn freeze_is_rechecked_before_commit_and_ends_on_delete() {
    let context = create_context("").await;
    context.release_image("1.0.0").await;
    context.apply_manifests(&format_policy("shop/stage", false)).await;
    context.release_image("1.1.0").await;
    context.apply_manifests(&format_policy("shop/stage", true)).await;
    context
        .drain_queue_except(|message| matches!(message, Message::Run(Task::CommitToBranch(_))))
        .await;
    context.apply_manifests(&build_freeze("09:00", "17:00")).await;
    context.run_pending_tasks().await;
    assert_eq!(context.list_phases("shop/stage").await, [Completed, Cancelled]);

    context
        .send_command(json!({"command": "delete", "kind": "Freeze", "name": "sale"}))
        .await
        .unwrap();
    context.run_pending_tasks().await;
    assert_eq!(context.get_version("shop/stage").await, "1.1.0");
}

#[tokio::test]
async fn rollback_and_admin_override_bypass_freeze() {
    let context = create_context("").await;
    context.release_image("1.0.0").await;
    context.release_image("1.1.0").await;
    context.apply_manifests(&build_freeze("09:00", "17:00")).await;
    context.release_image("1.2.0").await;
    context
        .send_command(json!({"command": "rollback", "environment": "shop/stage"}))
        .await
        .unwrap();
    context.run_pending_tasks().await;
    assert_eq!(context.get_version("shop/stage").await, "1.0.0");

    let mut request = build_promote_request("1.2.0");
    request["override"] = true.into();
    assert_eq!(
        context.send_command(request.clone()).await.unwrap_err().code,
        ErrorCode::InvalidRequest
    );
    request["reason"] = "fixes checkout".into();
    assert_eq!(
        context
            .send_command_as(&context.add_promoter("ada").await, request.clone())
            .await
            .unwrap_err()
            .code,
        ErrorCode::Forbidden
    );
    context.send_command(request).await.unwrap();
    context.run_pending_tasks().await;
    assert_eq!(context.get_version("shop/stage").await, "1.2.0");
    let entries = context.list_items(json!({"command": "audit", "actor": "admin"})).await;
    assert!(entries.iter().any(
        |entry| entry["action"] == "promote --override" && entry["reason"] == "fixes checkout"
    ));
}

#[tokio::test]
async fn soak_completes_without_external_event() {
    let context = create_context("soak: 10m\n").await;
    context.release_image("1.0.0").await;
    assert!(
        context
            .get_wait_reason("shop/stage")
            .await
            .contains("soaks in shop/test until 2030-01-07T09:10:00Z")
    );
    assert_eq!(
        context.promote_version("shop/stage", "1.0.0").await.unwrap_err().gate.unwrap(),
        "soak"
    );

    context.advance_time(minutes(9)).await;
    assert_eq!(context.get_version("shop/stage").await, "");
    context.advance_time(seconds(20)).await;
    assert_eq!(context.get_version("shop/stage").await, "1.0.0");
}

#[tokio::test]
async fn soak_counts_only_time_deployed_upstream() {
    for (replaced_after, expected) in [(3, ""), (12, "1.0.0")] {
        let context = create_context("soak: 10m\n").await;
        context
            .send_command(json!({"command": "hold", "environment": "shop/stage"}))
            .await
            .unwrap();
        context.release_image("1.0.0").await;
        context.advance_time(minutes(replaced_after)).await;
        context.release_image("1.1.0").await;
        context.advance_time(minutes(8)).await;

        context.resume_environment("shop/stage").await;
        context.run_pending_tasks().await;
        assert_eq!(context.get_version("shop/stage").await, expected);
        context.advance_time(minutes(2)).await;
        assert_eq!(context.get_version("shop/stage").await, "1.1.0");
    }
}

#[tokio::test]
async fn unhealthy_period_resets_soak() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.apply_manifests(&(format_policy("shop/stage", true) + "soak: 15m\n")).await;
    context.release_image("1.0.0").await;
    context.argocd.inject_fault("1.0.0", fakes::argocd::AppFault::Degraded);
    context.advance_time(minutes(6)).await;
    context.argocd.clear_faults();
    context.advance_time(minutes(13)).await;
    assert_eq!(context.get_version("shop/stage").await, "");
    context.advance_time(minutes(9)).await;
    assert_eq!(context.get_version("shop/stage").await, "1.0.0");
}

#[tokio::test]
async fn upstream_quorum_enables_auto_promotion() {
    for (quorum, expected_during_hold) in [("any", "1.0.0"), ("all", "")] {
        let context = create_context("").await;
        context
            .apply_manifests(&format_auto_environment(
                "shop/prod",
                "{upstreamEnvs: [{name: test}, {name: stage}]}",
                &format_kustomize_update("prod"),
            ))
            .await;
        context
            .apply_manifests(
                &(format_policy("shop/prod", true) + &format!("upstreams: {quorum}\n")),
            )
            .await;
        context
            .send_command(json!({"command": "hold", "environment": "shop/stage"}))
            .await
            .unwrap();
        context.release_image("1.0.0").await;
        assert_eq!(context.get_version("shop/prod").await, expected_during_hold);

        context.resume_environment("shop/stage").await;
        context.run_pending_tasks().await;
        assert_eq!(context.list_phases("shop/prod").await, [Completed]);
    }
}

#[tokio::test]
async fn approvals_require_distinct_principals_per_state() {
    let context = create_context("").await;
    context.apply_manifests(&(format_policy("shop/stage", true) + "approvals: 2\nauthorizedPromoters: [{subjectType: Role, name: release}, {subjectType: User, name: ada}]\n")).await;
    context.release_image("1.0.0").await;
    context.release_image("1.1.0").await;
    let approve = json!({"command": "approve", "environment": "shop/stage", "version": "1.0.0"});
    for session in ["one", "two"] {
        context
            .send_command_as(
                &build_caller(&format!("arn:aws:sts::123456789012:assumed-role/release/{session}")),
                approve.clone(),
            )
            .await
            .unwrap();
    }
    let unauthorized_caller = build_caller("arn:aws:iam::123456789012:user/eve");
    assert_eq!(
        context.send_command_as(&unauthorized_caller, approve.clone()).await.unwrap_err().code,
        ErrorCode::Forbidden
    );
    context.run_pending_tasks().await;
    assert_eq!(context.get_version("shop/stage").await, "");

    context
        .send_command_as(&build_caller("arn:aws:iam::123456789012:user/ada"), approve)
        .await
        .unwrap();
    context.run_pending_tasks().await;
    let status = context.get_status("shop/stage").await;
    assert_eq!(context.get_version("shop/stage").await, "1.0.0");
    assert_eq!(status.awaiting_approval.as_ref(), Some(&status.available_states[0].id));
    assert!(status.waiting.unwrap().contains("api 1.1.0 is waiting: it has 0 of 2 approvals"));
}

#[tokio::test]
async fn self_approval_and_downgrade_do_not_bypass_approvals() {
    let context = create_context("").await;
    let promoter = context.add_promoter("ada").await;
    context
        .apply_manifests(
            &(format_policy("shop/stage", false)
                + "approvals: 1\nauthorizedPromoters: [{subjectType: User, name: ada}]\n"),
        )
        .await;
    context.release_image("1.0.0").await;
    context.release_image("1.1.0").await;
    let approve = json!({"command": "approve", "environment": "shop/stage", "version": "1.1.0"});
    context.send_command_as(&promoter, approve.clone()).await.unwrap();
    assert!(
        context
            .send_command_as(&promoter, build_promote_request("1.1.0"))
            .await
            .unwrap_err()
            .message
            .contains("the requester's own does not count")
    );

    context.send_command(approve).await.unwrap();
    context.send_command_as(&promoter, build_promote_request("1.1.0")).await.unwrap();
    context.run_pending_tasks().await;
    assert_eq!(context.get_version("shop/stage").await, "1.1.0");
    assert_eq!(
        context
            .send_command_as(&promoter, build_promote_request("1.0.0"))
            .await
            .unwrap_err()
            .gate
            .unwrap(),
        "approvals"
    );
}

#[tokio::test]
async fn blocked_version_is_not_promoted_until_unblocked() {
    let context = create_context("").await;
    context.release_image("1.0.0").await;
    context.send_command(json!({"command": "hold", "environment": "shop/stage"})).await.unwrap();
    context.release_image("1.1.0").await;
    context.release_image("1.2.0").await;
    context.send_command(json!({"command": "block", "environment": "shop/test", "version": "1.2.0", "reason": "leaks memory"})).await.unwrap();
    context.resume_environment("shop/stage").await;
    context.run_pending_tasks().await;

    assert_eq!(context.get_version("shop/stage").await, "1.1.0");
    let error = context.promote_version("shop/stage", "1.2.0").await.unwrap_err();
    assert_eq!(
        error.message,
        "api 1.2.0 was blocked by local admin (leaks memory); use `towpath unblock api --version 1.2.0`"
    );
    let rebuilt_digest = context.release_image("1.2.0").await;
    assert!(!context.read_kustomization("test").contains(&rebuilt_digest));

    context
        .send_command(json!({"command": "unblock", "artifact": "api", "version": "1.2.0"}))
        .await
        .unwrap();
    context.run_pending_tasks().await;
    assert!(context.read_kustomization("stage").contains(&rebuilt_digest));
    assert_eq!(
        context.send_command(json!({"command": "blocks"})).await.unwrap()["blocks"],
        json!([])
    );
}

#[tokio::test]
async fn unblock_remedy_uses_digest_for_ambiguous_tag() {
    let context = TestContext::new(Backend::SmartHttp).await;
    let subscriptions =
        "{repos: {images: [{repoURL: $IMAGE, updateStrategy: Digest, semverConstraint: latest}]}}";
    context
        .apply_manifests(&format_environment(
            "shop/test",
            subscriptions,
            &format_kustomize_update("test"),
        ))
        .await;
    let digests = [context.release_image("latest").await, context.release_image("latest").await];
    for digest in &digests {
        let block = json!({"command": "block", "environment": "shop/test", "version": digest});
        context.send_command(block).await.unwrap();
    }
    let error = context.promote_version("shop/test", &digests[0]).await.unwrap_err();
    let remedy =
        context.expand_placeholders(&format!("`towpath unblock $IMAGE --version {}`", digests[0]));
    assert!(error.message.ends_with(&remedy), "{error}");
}

#[tokio::test]
async fn quorum_suppresses_manual_promotion_note() {
    let context = create_context("").await;
    let subscriptions = "{upstreamEnvs: [{name: test}, {name: stage}]}";
    let prod =
        format_auto_environment("shop/prod", subscriptions, &format_kustomize_update("prod"));
    for (quorum, has_note) in [("", true), ("upstreams: all\n", false)] {
        let notes = context.apply_manifests(&(prod.clone() + quorum)).await["notes"].to_string();
        assert_eq!(notes.contains("only by hand"), has_note, "{notes}");
    }
}

#[tokio::test]
async fn malformed_or_ineffective_gate_is_rejected() {
    let context = create_context("").await;
    let cases = [
        (format_policy("shop/stage", true) + "soak: a while\n", "soak"),
        (format_policy("shop/test", true) + "soak: 10m\n", "soak"),
        (format_policy("shop/stage", true) + "upstreams: most\n", "upstreams"),
        (format_policy("shop/stage", true) + "autoRollback: true\n", "autoRollback"),
        (format_policy("shop/stage", true) + "healthDeadline: 5m\n", "healthDeadline"),
        (build_freeze("Fri 18:00", "08:00"), "spec.to"),
        (build_freeze("Fri 6pm", "Mon 08:00"), "spec.from"),
        (build_freeze("18:00", "08:00").replace("Berlin", "Atlantis"), "spec.timeZone"),
        (
            format_resource("Notifier", "chat", "{type: slack, url: 'https://hooks.example/x'}"),
            "spec.url",
        ),
    ];
    for (manifest, field) in cases {
        let problems = context.try_apply_manifests(&manifest).await.unwrap_err().problems;
        assert_eq!(problems[0].field.as_deref(), Some(field), "{problems:?}");
    }
}
