//! `explain`, the audit log, and the output of `apply --dry-run`.

use fakes::argocd::AppFault;
use serde_json::{Value, json};
use towpath::model::{Explanation, Finding, FindingStatus};

use crate::{
    callers::build_caller,
    harness::{samples::*, *},
};

async fn get_explanation(
    context: &TestContext,
    environment: &str,
    version: Option<&str>,
) -> Explanation {
    let request = json!({"command": "explain", "environment": environment, "version": version});
    serde_json::from_value(context.send_command(request).await.unwrap()).unwrap()
}

async fn find_stopped_step(context: &TestContext, version: &str) -> Finding {
    let steps = get_explanation(context, "shop/prod", Some(version)).await.steps;
    steps
        .iter()
        .find(|step| step.standing == FindingStatus::Stopped)
        .unwrap_or_else(|| panic!("{steps:?}"))
        .clone()
}

#[tokio::test]
async fn explain_reports_first_blocker_and_remedy() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.argocd.inject_fault("1.1.0", AppFault::Degraded);
    context.release_image("1.0.0").await;
    context.release_image("1.1.0").await;
    context.send_command(json!({"command": "hold", "environment": "shop/stage"})).await.unwrap();
    context.release_image("1.2.0").await;
    context.registry.publish_image(IMAGE, "1.3.0");
    context.registry.publish_image(IMAGE, "nightly");
    let state = context.get_status("shop/prod").await.available_states.remove(0).id;

    let promote_command = format!("towpath promote shop/prod --state {}", state.as_short());
    let cases = [
        ("1.3.1", "shop/test", "registry", "the nearest are 1.3.0", "towpath tags shop/test"),
        ("nightly", "shop/test", "selection", "not a version", "towpath tags shop/test"),
        ("1.3.0", "shop/test", "selection", "has not been read since", "towpath refresh shop/test"),
        ("1.2.0", "shop/stage", "hold", "local admin set a hold", "towpath resume shop/stage"),
        ("1.1.0", "shop/test", "health", "it was Unhealthy", ""),
        ("1.0.0", "shop/prod", "policy", "automatic promotion is off", &promote_command),
    ];
    for (version, subject, check, detail, remedy) in cases {
        let step = find_stopped_step(&context, version).await;
        assert_eq!(
            (&*step.subject, &*step.check, step.remedy.as_deref().unwrap_or("")),
            (subject, check, remedy),
            "{step:?}"
        );
        assert!(step.detail.contains(detail), "{step:?}");
    }
    assert_eq!(
        get_explanation(&context, "shop/prod", None).await.summary,
        "api 1.2.0 is stopped at shop/stage: held: local admin set a hold"
    );
}

#[tokio::test]
async fn explain_traces_deployed_version_from_webhook() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.release_image("1.0.0").await;
    let Explanation { summary, steps } =
        get_explanation(&context, "shop/stage", Some("1.0.0")).await;
    assert_eq!(summary, "api 1.0.0 in shop/stage: it is current and Healthy");
    assert_eq!(
        Vec::from_iter(steps.iter().map(|step| &*step.check)),
        ["webhook", "selection", "health", "promotion", "health"]
    );
    assert!(steps.iter().all(|step| step.standing == FindingStatus::Passed));
}

#[tokio::test]
async fn unknown_environment_or_version_suggests_closest_match() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.release_image("1.4.0").await;
    context.release_image("2.0.0").await;
    assert_eq!(
        context.promote_version("shop/stgae", "1.4.0").await.unwrap_err().choices[0],
        "shop/stage"
    );
    assert!(
        context.promote_version("shop/prod", "1.4.1").await.unwrap_err().choices[0]
            .contains("api 1.4.0")
    );
}

#[tokio::test]
async fn audit_log_is_filterable_after_environment_deletion() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    let digest = context.release_image("1.0.0").await;
    let between_releases = context.clock.now();
    context.release_image("1.1.0").await;
    let request = json!({"command": "promote", "environment": "shop/prod", "version": "1.0.0", "reason": "launch"});
    context
        .send_command_as(&build_caller("arn:aws:iam::123456789012:user/eve"), request.clone())
        .await
        .unwrap_err();
    context.run_pending_tasks().await;
    context.send_command(request).await.unwrap();
    context.advance_time(minutes(1)).await;
    context.send_command(json!({"command": "delete", "kind": "Environment", "namespace": "shop", "name": "prod"})).await.unwrap();
    context.run_pending_tasks().await;

    let actions = async |mut filter: Value| {
        filter["command"] = "audit".into();
        filter["limit"] = 2.into();
        let mut actions: Vec<_> = context
            .list_items(filter)
            .await
            .iter()
            .map(|e| e["action"].as_str().unwrap().to_owned())
            .collect();
        actions.sort();
        actions
    };
    assert_eq!(
        actions(json!({"environment": "shop/prod"})).await,
        ["apply", "apply", "completed", "delete", "promote", "promote"]
    );
    assert_eq!(
        actions(json!({"digest": &digest[7..19]})).await,
        ["completed", "completed", "completed", "promote"]
    );
    assert_eq!(
        actions(json!({"environment": "shop/test", "since": between_releases})).await,
        ["completed"]
    );
    assert_eq!(
        actions(json!({"environment": "shop/test", "until": between_releases})).await,
        ["apply", "apply", "completed"]
    );
    let denied_entries = context.list_items(json!({"command": "audit", "actor": "user/eve"})).await;
    assert!(denied_entries[0]["refused"].as_str().unwrap().contains("is not a promoter"));
}

#[tokio::test]
async fn apply_dry_run_shows_diff_and_promotions() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.release_image("1.0.0").await;
    let dry_run = async |text: String| {
        context
            .send_command(
                json!({"command": "apply", "dryRun": true, "files": [{"name": "-", "text": text}]}),
            )
            .await
            .unwrap()
    };
    let response = dry_run(format_policy("shop/prod", true)).await;
    assert!(
        response["resources"][0]["diff"]
            .as_str()
            .unwrap()
            .contains("-enableAutoPromotion: false\n+enableAutoPromotion: true")
    );
    assert_eq!(response["promotions"], json!(["shop/prod: api 1.0.0"]));

    let frozen_manifests = format_policy("shop/prod", true)
        + &format_resource("Freeze", "day", "{from: '08:00', to: '18:00', timeZone: UTC}");
    assert_eq!(dry_run(frozen_manifests).await["promotions"], Value::Null);
}
