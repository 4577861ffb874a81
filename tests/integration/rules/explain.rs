//! `explain` names every gate in the way, and its remedy deploys the version that was asked about.

use serde_json::{Value, json};

use super::*;

/// Returns the check and remedy of each stopped step in `environment`.
async fn list_stops(
    context: &TestContext,
    environment: &str,
    version: &str,
) -> Vec<(String, String)> {
    let explanation =
        run_command(context, "explain", environment, json!({"version": version})).await.unwrap();
    let steps = explanation["steps"].as_array().unwrap().iter();
    let get_text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    steps
        .filter(|step| step["standing"] == "stopped")
        .map(|step| (get_text(&step["check"]), get_text(&step["remedy"])))
        .collect()
}

/// Runs a remedy of the form `towpath COMMAND ENVIRONMENT --state ID`.
async fn run_remedy(context: &TestContext, remedy: &str) {
    let ["towpath", command, environment, "--state", state] =
        remedy.split(' ').collect::<Vec<_>>()[..]
    else {
        panic!("unexpected remedy: {remedy}");
    };
    run_command(context, command, environment, json!({"state": state})).await.unwrap();
}

#[tokio::test]
async fn older_blocked_state_lists_every_gate() {
    let context = create_pipeline("approvals: 1\n", &["1.0.0", "1.1.0"]).await;
    run_command(&context, "approve", STAGE, json!({"version": "1.1.0"})).await.unwrap();
    run_command(&context, "block", STAGE, json!({"version": "1.0.0"})).await.unwrap();
    let stops = list_stops(&context, STAGE, "1.0.0").await;
    assert_eq!(
        Vec::from_iter(stops.iter().map(|(check, _)| &**check)),
        ["block", "order", "approvals"]
    );
}

#[tokio::test]
async fn hold_remedy_deploys_requested_version() {
    let context = create_pipeline("", &["1.6.0"]).await;
    run_command(&context, "hold", STAGE, json!({})).await.unwrap();
    for version in ["1.7.0", "1.8.0"] {
        context.release_image(version).await;
    }
    assert_eq!(list_stops(&context, STAGE, "1.8.0").await[0].1, "towpath resume shop/stage");
    run_remedy(&context, &list_stops(&context, STAGE, "1.7.0").await[0].1).await;
    assert_deployed(&context, STAGE, "1.7.0").await;
}

#[tokio::test]
async fn return_needs_no_override_of_soak() {
    let context = create_pipeline("", &["1.0.0", "1.1.0"]).await;
    context.apply_manifests(&(format_policy(STAGE, true) + "soak: 1h\n")).await;
    let stops = list_stops(&context, STAGE, "1.0.0").await;
    assert_eq!(stops.len(), 1, "{stops:?}");
    run_remedy(&context, &stops[0].1).await;
    assert_deployed(&context, STAGE, "1.0.0").await;
}

#[tokio::test]
async fn unblock_is_only_remedy_for_highest_release() {
    let context = create_pipeline("", &["1.0.0"]).await;
    run_command(&context, "hold", TEST, json!({})).await.unwrap();
    context.release_image("1.1.0").await;
    run_command(&context, "block", TEST, json!({"version": "1.1.0"})).await.unwrap();
    run_command(&context, "resume", TEST, json!({})).await.unwrap();

    let explanation =
        run_command(&context, "explain", TEST, json!({"version": "1.1.0"})).await.unwrap();
    let steps = explanation["steps"].as_array().unwrap().iter();
    let remedies: Vec<_> = steps.filter_map(|step| step["remedy"].as_str()).collect();
    assert_eq!(remedies, ["towpath unblock api --version 1.1.0"]);

    context.send_command(json!({"command": "unblock", "version": "1.1.0"})).await.unwrap();
    context.run_pending_tasks().await;
    assert_deployed(&context, TEST, "1.1.0").await;
}

#[tokio::test]
async fn own_approval_does_not_open_gate_for_manual_promotion() {
    let context = create_pipeline("", &[]).await;
    context.apply_manifests(&(format_policy(STAGE, false) + "approvals: 1\n")).await;
    context.release_image("1.0.0").await;
    run_command(&context, "approve", STAGE, json!({"version": "1.0.0"})).await.unwrap();

    let explanation = run_command(&context, "explain", STAGE, json!({})).await.unwrap();
    let summary = explanation["summary"].as_str().unwrap();
    assert!(summary.contains("another promoter must approve"), "{summary}");
}
