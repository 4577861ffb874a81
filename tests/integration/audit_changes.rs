//! The changed fields that `apply` records in the audit log.

use serde_json::{Value, json};

use crate::harness::{samples::*, *};

/// Applies `manifests`, and returns the `changes` of the newest entry for `subject`.
async fn apply_and_get_changes(context: &TestContext, manifests: &str, subject: &str) -> Value {
    context.run_pending_tasks().await;
    context.apply_manifests(manifests).await;
    let entries = context.list_items(json!({"command": "audit"})).await;
    entries.into_iter().find(|entry| entry["subject"] == subject).unwrap()["changes"].take()
}

#[tokio::test]
async fn apply_records_policy_fields_before_and_after() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    let subject = "PromotionPolicy shop/prod";
    context.run_pending_tasks().await;
    context
        .apply_manifests(&(format_policy("shop/prod", false) + "approvals: 2\nsoak: 1h\n"))
        .await;
    let role = "arn:aws:iam::123456789012:role/AWSReservedSSO_Ops_0123456789abcdef";
    let policy = format!(
        "{}approvals: 1\nauthorizedPromoters: [{{subjectType: Role, name: '{role}'}}]\n",
        format_policy("shop/prod", true)
    );
    assert_eq!(
        apply_and_get_changes(&context, &policy, subject).await,
        json!({"omittedCount": 0, "fields": [
            {"field": "approvals", "before": "2", "after": "1"},
            {"field": "authorizedPromoters[0].name", "after": role},
            {"field": "authorizedPromoters[0].subjectType", "after": "Role"},
            {"field": "enableAutoPromotion", "before": "false", "after": "true"},
            {"field": "soak", "before": "1h"},
        ]})
    );
}

#[tokio::test]
async fn apply_omits_possible_secrets() {
    let context = TestContext::new(Backend::SmartHttp).await;
    let token = "ghp_hunter2hunter2hunter2";
    let spec = format!("{{from: '08:00', to: '09:00', timeZone: UTC, reason: 'leaked {token}'}}");
    let freeze = format_resource("Freeze", "day", &spec).replace(
        "name: day",
        &format!("name: day, annotations: {{password: hunter2, {token}: a}}"),
    );
    let changes = apply_and_get_changes(&context, &freeze, "Freeze day").await;
    assert_eq!(changes["fields"][0], json!({"field": "spec.from", "after": "08:00"}));
    assert_eq!(changes["fields"][1], json!({"field": "spec.reason", "after": "(value not shown)"}));

    let secret = context.write_secret("signing", "key");
    let spec =
        format!("{{type: webhook, url: 'http://$REGISTRY/hunter2', signingSecret: {secret}}}");
    context.apply_manifests(&format_resource("Notifier", "hook", &spec)).await;
    let module =
        "{name: db, source: 'git::$REPO//db', file: db.tf.json, inputs: {password: hunter2}}";
    let environment = format_environment(
        "shop/db",
        "{repos: {git: [{repoURL: $REPO, branch: main}]}}",
        &format!(
            "gitRepoUpdates: [{{repoURL: '$REPO-live', writeBranch: main, terraform: {{modules: [{module}]}}}}]"
        ),
    );
    context.apply_manifests(&environment.replace("assumeHealthy: true", "checks: [applied]")).await;

    let log = json!(context.list_items(json!({"command": "audit"})).await).to_string();
    assert!(log.contains("inputs.password") && log.contains("spec.url"), "{log}");
    assert!(!log.contains("hunter2"), "{log}");
}

#[tokio::test]
async fn changes_are_bounded_and_list_gates_before_metadata() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    let labels: Vec<_> = (0..500).map(|index| format!("label-{index}: value")).collect();
    let policy = format_policy("shop/prod", false)
        .replace("name: prod", &format!("name: prod, labels: {{{}}}", labels.join(", ")))
        + "soak: 1h\n";
    let changes = apply_and_get_changes(&context, &policy, "PromotionPolicy shop/prod").await;
    assert_eq!(changes["fields"][0], json!({"field": "soak", "after": "1h"}));
    assert!(changes.to_string().len() < 5 << 10);
    let field_count = changes["fields"].as_array().unwrap().len();
    assert_eq!(changes["omittedCount"], 501 - field_count);
}
