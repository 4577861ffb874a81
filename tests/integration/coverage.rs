//! The environments that `apply`, `get`, `list` and `doctor` report for a Freeze or Notifier.

use serde_json::{Value, json};

use crate::harness::{samples::*, *};

fn format_freeze(name: &str, fields: &str) -> String {
    format_resource(
        "Freeze",
        name,
        &format!("{{from: '00:00', to: '23:59', timeZone: UTC, {fields}}}"),
    )
}

fn format_prod(tier: &str) -> String {
    format_environment("shop/prod", &format_upstream("stage"), &format_kustomize_and_sync("prod"))
        .replacen("name: prod", &format!("name: prod, labels: {{tier: {tier}}}"), 1)
}

async fn find_coverage_finding(context: &TestContext, subject: &str) -> Value {
    let findings = context.list_items(json!({"command": "doctor"})).await;
    let is_match = |item: &Value| item["subject"] == subject && item["check"] == "coverage";
    findings.into_iter().find(is_match).unwrap()
}

#[tokio::test]
async fn freeze_reports_covered_environments() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.apply_manifests(&format_prod("prod")).await;
    for (name, fields, detail, standing, environments) in [
        ("a", "selector: tier=prod", "covers shop/prod", "passed", json!(["shop/prod"])),
        (
            "b",
            "selector: tier=prd",
            "covers no environment: none matches tier=prd",
            "noted",
            json!([]),
        ),
        ("shpo/c", "", "covers no environment: none in shpo exists", "noted", json!([])),
    ] {
        let response = context.apply_manifests(&format_freeze(name, fields)).await;
        let subject = format!("Freeze {name}");
        let note = response["notes"][0].as_str().unwrap();
        assert!(note.starts_with(&format!("{subject} {detail}")), "{note}");

        let finding = find_coverage_finding(&context, &subject).await;
        assert_eq!([&finding["detail"], &finding["standing"]], [detail, standing]);

        let metadata = &response["resources"][0];
        let request = json!({"command": "get", "kind": "Freeze", "namespace": metadata["namespace"], "name": metadata["name"]});
        let view = context.send_command(request).await.unwrap();
        assert_eq!(view["status"]["environments"], environments);
        let request = json!({"command": "list", "kind": "Freeze", "coverage": true});
        assert!(context.list_items(request).await.contains(&view));
        let reapplied = context.apply_manifests(&view.to_string()).await;
        assert_eq!(reapplied["resources"][0]["change"], "unchanged");
    }
    let request = json!({"command": "list", "kind": "Group", "coverage": true});
    assert!(context.send_command(request).await.unwrap_err().message.contains("only to freezes"));
}

#[tokio::test]
async fn apply_reports_environment_that_leaves_freeze() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context
        .apply_manifests(&(format_prod("prod") + &format_freeze("a", "selector: tier=prod")))
        .await;
    assert_eq!(context.apply_manifests(&format_prod("prod")).await["notes"], json!([]));
    assert_eq!(
        context.apply_manifests(&format_prod("production")).await["notes"],
        json!(["Freeze a no longer covers shop/prod"])
    );
}

#[tokio::test]
async fn expired_freeze_and_unmatched_notifier_are_reported() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    let secret = context.write_secret("slack", &context.registry.server().url());
    let window = "{from: '2020-01-01 00:00', to: '2020-01-02 00:00', timeZone: UTC}";
    let notifier = format!("{{type: slack, urlSecret: {secret}, selector: tier=prd}}");
    for (kind, spec, expected) in [
        ("Freeze", window, "it ended at 2020-01-02 00:00 UTC"),
        ("Notifier", &notifier, "none matches tier=prd"),
    ] {
        let response = context.apply_manifests(&format_resource(kind, "a", spec)).await;
        assert!(response["notes"][0].as_str().unwrap().contains(expected), "{response}");
        let finding = find_coverage_finding(&context, &format!("{kind} a")).await;
        assert_eq!(finding["detail"], format!("covers no environment: {expected}"));
    }
}
