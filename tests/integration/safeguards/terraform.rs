use fakes::{git::Repo, github::Webhook};
use serde_json::{Value, json};
use towpath::model::{FindingStatus, HealthStatus::*, Phase::*};

use super::assert_contains_parts;
use crate::harness::{
    BACKENDS, Backend, TestContext, WEBHOOK_SECRET,
    samples::{format_kustomize_and_sync, format_policy, format_resource},
};

pub const EXAMPLE: &str = include_str!("../../../examples/terraform/pipeline.yaml");

/// Tags a module `version` whose schema lists the `required` inputs, and returns its commit.
pub fn tag_module(modules: &Repo, version: &str, required: &[&str]) -> String {
    let schema = json!({"required": required, "properties": {"size_gb": {"type": "integer"}}});
    let files = [
        ("postgres/main.tf", &*format!("# {version}\n")),
        ("postgres/schema.json", &schema.to_string()),
    ];
    let commit = modules.commit("main", version, &files);
    modules.create_tag(version, "main");
    commit
}

/// Returns the modules repository, which has no tags yet.
pub async fn set_up_example(context: &TestContext, example: &str) -> Repo {
    let modules = context.host.create_repo("acme/modules", &[("README.md", "Modules\n")]);
    context.apply_manifests(&context.localize_example(example)).await;
    context.run_pending_tasks().await;
    modules
}

pub fn build_applied_report(environment: &str, version: &str) -> Value {
    json!({"command": "report", "environment": environment, "version": version, "check": "applied", "passed": true})
}

impl TestContext {
    async fn release_module(&self, modules: &Repo, version: &str, required: &[&str]) -> String {
        let commit = tag_module(modules, version, required);
        self.send_github_webhook(Webhook::from_tag(modules, version, WEBHOOK_SECRET)).await;
        self.run_pending_tasks().await;
        commit
    }

    async fn report_applied_in_test(&self, version: &str) {
        self.send_command(build_applied_report("infra/test", version)).await.unwrap();
        self.run_pending_tasks().await;
    }

    fn read_module(&self, environment: &str) -> Value {
        let file = self.repo.read_file("main", &format!("infra/{environment}/db.tf.json"));
        serde_json::from_str::<Value>(&file).unwrap()["module"]["db"].take()
    }
}

#[tokio::test]
async fn module_is_pinned_and_promoted_after_applied_report() {
    for backend in BACKENDS {
        let context = TestContext::new(backend).await;
        let modules = set_up_example(&context, EXAMPLE).await;
        let commit = context.release_module(&modules, "v1.0.0", &["name"]).await;
        assert_eq!(
            context.read_module("test")["source"],
            format!("git::{}//postgres?ref={commit}", modules.url())
        );
        assert_eq!(
            (context.get_health("infra/test").await, context.get_version("infra/prod").await),
            (Progressing, "".into())
        );
        assert_contains_parts(
            context.get_explain_details("infra/test", "terraform", FindingStatus::Noted).await,
            "applies nothing",
        );

        context.report_applied_in_test("v1.0.0").await;
        let prod = context.read_module("prod");
        assert_eq!(
            (&prod["source"], &prod["size_gb"]),
            (&context.read_module("test")["source"], &json!(500))
        );
        assert_eq!(prod["tags"], json!({"log_path": "/var/log/$${service}"}));
        assert_eq!(context.get_health("infra/prod").await, Progressing);
    }
}

#[tokio::test]
async fn inputs_are_validated_against_schema_at_state_commit() {
    let context = TestContext::new(Backend::SmartHttp).await;
    let modules = set_up_example(&context, EXAMPLE).await;
    context.release_module(&modules, "v1.0.0", &["name"]).await;
    // The schema is read from the tagged commit, not from the branch head.
    modules.commit("main", "Later", &[("postgres/schema.json", r#"{"required": ["zone"]}"#)]);
    context.report_applied_in_test("v1.0.0").await;
    let pinned_module = context.read_module("prod");

    context.release_module(&modules, "v2.0.0", &["name", "backup_days"]).await;
    context.report_applied_in_test("v2.0.0").await;
    let expected_error =
        "module db of infra/prod/db.tf.json at v2.0.0: it needs inputs.backup_days";
    assert_contains_parts(context.get_error("infra/prod").await, expected_error);
    assert_contains_parts(
        context.get_explain_details("infra/prod", "promotion", FindingStatus::Stopped).await,
        expected_error,
    );
    let diff = context.send_command(json!({"command": "diff", "environment": "infra/prod"})).await;
    assert_contains_parts(diff.unwrap_err().message, expected_error);
    assert_eq!(
        (context.list_phases("infra/prod").await, context.read_module("prod")),
        (vec![Completed, Failed], pinned_module)
    );

    let fixed_example =
        EXAMPLE.replace("size_gb: 500\n", "size_gb: 500\n                backup_days: 30\n");
    context.apply_manifests(&context.localize_example(&fixed_example)).await;
    context.run_pending_tasks().await;
    assert_eq!(
        context.list_promotion_commits("main").pop().unwrap(),
        "infra/prod: modules v1.0.0 → v2.0.0"
    );
    assert_eq!(context.read_module("prod")["backup_days"], 30);
}

#[tokio::test]
async fn manual_module_edit_sets_hold() {
    let context = TestContext::new(Backend::SmartHttp).await;
    let modules = set_up_example(&context, EXAMPLE).await;
    context.release_module(&modules, "v1.0.0", &[]).await;
    let path = "infra/test/db.tf.json";
    let edited = context.repo.read_file("main", path).replace("\"size_gb\": 10", "\"size_gb\": 99");
    context.repo.commit("main", "The disk is full", &[(path, &edited)]);
    context.release_module(&modules, "v1.1.0", &[]).await;
    assert_contains_parts(
        context.get_status("infra/test").await.hold.unwrap().reason,
        "module.db in infra/test/db.tf.json was changed",
    );
    assert_eq!(context.repo.read_file("main", path), edited);
}

#[tokio::test]
async fn module_requires_report_despite_healthy_application() {
    let context = TestContext::new(Backend::SmartHttp).await;
    let modules = context.host.create_repo("acme/modules", &[("README.md", "Modules\n")]);
    let infra = context.host.create_repo("acme/infra", &[("README.md", "Infra\n")]);
    tag_module(&modules, "v1.0.0", &[]);
    context.argocd.add_deployed_app(context.build_app("test"));
    let modules = modules.url();
    let infra = infra.url();
    let module_update = format!(
        "[{{repoURL: '{infra}', writeBranch: main, terraform: {{modules: [{{name: db, source: '{modules}//postgres', file: db.tf.json}}]}}}}, "
    );
    let spec = format!(
        "{{subscriptions: {{repos: {{images: [{{repoURL: $IMAGE}}], git: [{{repoURL: '{modules}', semverConstraint: ^1}}]}}}}, \
         promotionMechanisms: {{{}}}, verification: {{checks: [applied]}}}}",
        format_kustomize_and_sync("test").replacen('[', &module_update, 1)
    );
    context
        .apply_manifests(
            &(format_resource("Environment", "shop/test", &spec)
                + &format_policy("shop/test", true)),
        )
        .await;
    context.release_image("1.4.0").await;
    assert_eq!(context.get_health_issues("shop/test").await, "check applied has not been reported");
    context.send_command(build_applied_report("shop/test", "1.4.0")).await.unwrap();
    context.run_pending_tasks().await;
    assert_eq!(context.get_health("shop/test").await, Healthy);
}

#[tokio::test]
async fn changed_inputs_require_new_report() {
    let context = TestContext::new(Backend::SmartHttp).await;
    let modules = set_up_example(&context, EXAMPLE).await;
    context.release_module(&modules, "v1.0.0", &[]).await;
    context.report_applied_in_test("v1.0.0").await;
    assert_eq!(context.get_health("infra/test").await, Healthy);
    let before = context.repo.get_head("main");
    context
        .apply_manifests(&context.localize_example(&EXAMPLE.replace("size_gb: 10", "size_gb: 20")))
        .await;
    context.run_pending_tasks().await;
    assert_eq!(
        (context.read_module("test")["size_gb"].take(), context.get_health("infra/test").await),
        (json!(20), Progressing)
    );
    assert_contains_parts(
        context.get_explain_details("infra/test", "health", FindingStatus::Stopped).await,
        "towpath report infra/test",
    );

    // Simulates a late report from a job that applied the old inputs.
    let report = |commit: Option<&str>| {
        let mut report = build_applied_report("infra/test", "v1.0.0");
        report["commit"] = json!(commit);
        context.send_command(report)
    };
    assert_contains_parts(report(None).await.unwrap_err().message, "with other inputs…--commit");
    assert_contains_parts(
        report(Some(&before)).await.unwrap_err().message,
        "does not contain the current state of infra/test",
    );
    report(Some(&context.repo.commit("main", "Something else", &[("notes", "a")]))).await.unwrap();
    context.run_pending_tasks().await;
    assert_eq!(context.get_health("infra/test").await, Healthy);

    context.send_command(json!({"command": "hold", "environment": "infra/test"})).await.unwrap();
    context.apply_manifests(&context.localize_example(EXAMPLE)).await;
    assert_contains_parts(
        context.get_explain_details("infra/test", "promotion", FindingStatus::Stopped).await,
        "the edit is not written yet",
    );
}
