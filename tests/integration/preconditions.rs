//! `planHash`, `ifPlan` and `ifCurrent`.

use std::fs;

use serde_json::{Value, json};
use towpath::model::{ErrorCode, Phase};

use crate::harness::{samples::*, *};

pub const FREEZE_SPEC: &str = "{from: '2020-01-01 00:00', to: '2999-01-01 00:00', timeZone: UTC}";

/// Creates a pipeline in which shop/prod runs 1.0.0, and shop/stage runs 1.1.0.
pub async fn create_context() -> TestContext {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.release_image("1.0.0").await;
    context.promote_version("shop/prod", "1.0.0").await.unwrap();
    context.run_pending_tasks().await;
    context.release_image("1.1.0").await;
    context
}

pub async fn hold_stage(context: &TestContext, reason: &str) {
    let request = json!({"command": "hold", "environment": "shop/stage", "reason": reason});
    context.send_command(request).await.unwrap();
}

fn with_field(request: &Value, name: &str, value: impl Into<Value>) -> Value {
    let mut request = request.clone();
    request[name] = value.into();
    request
}

fn build_promote_request() -> Value {
    json!({"command": "promote", "environment": "shop/prod", "version": "1.1.0"})
}

/// Sends `request` as a dry run, and returns it with that plan's hash as `ifPlan`.
async fn review_request(context: &TestContext, request: &Value) -> Value {
    let result = context.send_command(with_field(request, "dryRun", true)).await.unwrap();
    with_field(request, "ifPlan", result["planHash"].as_str().unwrap())
}

/// Asserts that `request` fails a precondition and changes nothing. Returns the message.
async fn assert_precondition_fails(context: &TestContext, request: &Value) -> String {
    let environment = request["environment"].as_str().unwrap();
    let status_before = context.get_status(environment).await;
    let error = context.send_command(request.clone()).await.unwrap_err();
    assert_eq!(error.code, ErrorCode::PreconditionFailed, "{request}: {error}");
    assert_eq!(context.get_status(environment).await, status_before);
    error.message
}

#[tokio::test]
async fn plan_hash_ignores_time_caller_reason_and_selector_syntax() {
    let context = create_context().await;
    let promoter = context.add_promoter("ann").await;
    let request = json!({"command": "promote", "environment": "shop/stage", "version": "1.0.0"});
    let mut request = review_request(&context, &request).await;
    context.advance_time(minutes(6)).await;
    request["version"] = "api=1.0.0".into();
    request["reason"] = "reviewed".into();
    request["requestId"] = "once".into();

    let result = context.send_command_as(&promoter, request.clone()).await.unwrap();
    context.run_pending_tasks().await;

    assert_eq!(context.get_version("shop/stage").await, "1.0.0");
    assert_eq!(context.send_command_as(&promoter, request).await.unwrap(), result);
}

#[tokio::test]
async fn reviewed_promotion_never_becomes_rollback() {
    let context = create_context().await;
    let request = review_request(&context, &build_promote_request()).await;
    context.release_image("1.2.0").await;
    for version in ["1.1.0", "1.2.0"] {
        context.promote_version("shop/prod", version).await.unwrap();
        context.run_pending_tasks().await;
    }

    let message = assert_precondition_fails(&context, &request).await;

    let entries = context.list_items(json!({"command": "audit"})).await;
    assert_eq!(entries.iter().filter(|entry| entry["refused"] == message).count(), 1);

    context.apply_manifests(&format_resource("Freeze", "sale", FREEZE_SPEC)).await;
    assert_eq!(context.send_command(request).await.unwrap_err().code, ErrorCode::Blocked);
}

#[tokio::test]
async fn plan_covers_hold_spec_queue_and_flags() {
    let context = create_context().await;
    let request = review_request(&context, &build_promote_request()).await;
    assert_precondition_fails(&context, &with_field(&request, "force", true)).await;
    assert_precondition_fails(&context, &with_field(&request, "version", "1.0.0")).await;

    // 1.1.0 is no longer the newest state, so promoting it would set a hold.
    context.release_image("1.2.0").await;
    assert_precondition_fails(&context, &request).await;

    let request = review_request(&context, &build_promote_request()).await;
    let mechanisms = format_kustomize_update("prod");
    context
        .apply_manifests(&format_environment("shop/prod", &format_upstream("stage"), &mechanisms))
        .await;
    assert_precondition_fails(&context, &request).await;

    let request = review_request(&context, &build_promote_request()).await;
    context.promote_version("shop/prod", "1.2.0").await.unwrap();
    assert_precondition_fails(&context, &request).await;
}

#[tokio::test]
async fn resume_plan_covers_next_state_and_lifted_hold() {
    let context = create_context().await;
    hold_stage(&context, "migration").await;
    context.release_image("1.2.0").await;
    let resume = json!({"command": "resume", "environment": "shop/stage"});

    let request = review_request(&context, &resume).await;
    context.release_image("1.3.0").await;
    assert_precondition_fails(&context, &request).await;

    let request = review_request(&context, &resume).await;
    hold_stage(&context, "incident").await;
    assert_precondition_fails(&context, &request).await;

    let result = context.send_command(review_request(&context, &resume).await).await.unwrap();
    context.run_pending_tasks().await;
    assert_eq!(result["nextState"]["images"][0]["tag"], "1.3.0");
    assert_eq!(context.get_version("shop/stage").await, "1.3.0");
}

#[tokio::test]
async fn default_diff_shows_state_that_resume_promotes() {
    let context = create_context().await;
    hold_stage(&context, "migration").await;
    context.release_image("1.2.0").await;
    context.release_image("1.3.0").await;
    let block = json!({"command": "block", "environment": "shop/stage", "version": "1.3.0"});
    context.send_command(block).await.unwrap();

    let request = json!({"command": "diff", "environment": "shop/stage"});
    let diff = context.send_command(request).await.unwrap();
    context.resume_environment("shop/stage").await;
    context.run_pending_tasks().await;

    assert_eq!(diff["state"]["images"][0]["tag"], "1.2.0");
    assert!(diff["notes"][0].as_str().unwrap().contains("the newer api 1.3.0"), "{diff}");
    assert_eq!(context.get_version("shop/stage").await, "1.2.0");
}

#[tokio::test]
async fn if_current_checks_current_state_and_preceding_promotion() {
    let context = create_context().await;
    let build_request = |version: &str| with_field(&build_promote_request(), "ifCurrent", version);
    let current_id = context.get_status("shop/prod").await.current_state.unwrap().id;
    for version in ["1.0.0", "api=1.0.0", current_id.as_short()] {
        context.send_command(with_field(&build_request(version), "dryRun", true)).await.unwrap();
    }
    for version in ["1.1.0", "web=1.0.0"] {
        let message = assert_precondition_fails(&context, &build_request(version)).await;
        assert!(message.contains("shop/prod has api 1.0.0"), "{message}");
    }

    context.release_image("1.2.0").await;
    context.promote_version("shop/prod", "1.2.0").await.unwrap();
    let message = assert_precondition_fails(&context, &build_request("1.0.0")).await;
    assert!(message.contains("deploys api 1.2.0 to shop/prod first"), "{message}");
    context.run_pending_tasks().await;
    assert_eq!(context.list_phases("shop/prod").await, [Phase::Completed; 2]);
}

#[tokio::test]
async fn only_one_of_concurrent_confirmations_succeeds() {
    let context = create_context().await;
    let request = review_request(&context, &build_promote_request()).await;

    let (first, second) =
        tokio::join!(context.send_command(request.clone()), context.send_command(request));

    let errors = [first, second].into_iter().filter_map(Result::err);
    assert_eq!(Vec::from_iter(errors.map(|error| error.code)), [ErrorCode::PreconditionFailed]);
}

#[tokio::test]
async fn blank_or_malformed_precondition_is_rejected() {
    let context = create_context().await;
    for name in ["ifPlan", "ifCurrent"] {
        for value in [json!(null), json!(""), json!(" ")] {
            let request = with_field(&build_promote_request(), name, value);
            let error = context.send_command(request).await.unwrap_err();
            assert_eq!(error.code, ErrorCode::InvalidRequest);
            assert!(error.message.contains(name), "{error}");
        }
    }
}

#[tokio::test]
async fn every_command_enforces_or_rejects_preconditions() {
    let context = create_context().await;
    let spec = format!(
        "{{subscriptions: {}, promotionMechanisms: {{{}}}, verification: {{checks: [e2e]}}}}",
        format_upstream("stage"),
        format_kustomize_and_sync("prod")
    );
    context.apply_manifests(&format_resource("Environment", "shop/prod", &spec)).await;
    context.registry.publish_image(IMAGE, "1.0.1");
    let supported = [
        json!({"command": "hold"}),
        json!({"command": "resume"}),
        json!({"command": "promote", "version": "1.1.0"}),
        json!({"command": "cancel"}),
        json!({"command": "retry"}),
        json!({"command": "report", "version": "1.1.0", "check": "e2e", "passed": true}),
        json!({"command": "rollback", "version": "1.0.0"}),
        json!({"command": "hotfix", "set": {"api": "1.0.1"}, "reason": "patch"}),
        json!({"command": "approve", "version": "1.1.0"}),
    ];
    for request in &supported {
        if request["command"] == "approve" {
            context.apply_manifests(&(format_policy("shop/prod", false) + "approvals: 1\n")).await;
        }
        let request = with_field(request, "environment", "shop/prod");
        assert_precondition_fails(&context, &with_field(&request, "ifPlan", "0".repeat(16))).await;
        assert_precondition_fails(&context, &with_field(&request, "ifCurrent", "9.9.9")).await;
        context.send_command(review_request(&context, &request).await).await.unwrap();
        if request["command"] != "promote" {
            context.run_pending_tasks().await;
        }
    }

    for file in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/events/commands")).unwrap() {
        let sample: Value =
            serde_json::from_slice(&fs::read(file.unwrap().path()).unwrap()).unwrap();
        if supported.iter().any(|request| request["command"] == sample["command"]) {
            continue;
        }
        for name in ["ifPlan", "ifCurrent"] {
            let request = with_field(&sample, name, "0".repeat(16));
            let error = context.send_command(request).await.unwrap_err();
            assert!(error.message.contains("does not support `ifPlan`"), "{sample}: {error}");
        }
    }
}
