use std::sync::Arc;

use async_trait::async_trait;
use fakes::{
    HttpFault,
    argocd::{App, build_git_source},
    github::Webhook,
};
use serde_json::{Value, json};
use towpath::{
    model::{
        Action, Entry, ErrorCode, FindingStatus, HealthStatus::Healthy, OperationError, Phase::*,
        Preflight,
    },
    render,
    render::{Output, Renderer},
};

use super::assert_contains_parts;
use crate::{
    callers::build_caller,
    harness::{
        BACKENDS, Backend, TestContext, WEBHOOK_SECRET, minutes,
        samples::{IMAGE_SUBSCRIPTION, format_app_sync, format_auto_environment, format_policy},
    },
};

const EXAMPLE: &str = include_str!("../../../examples/preflight/pipeline.yaml");
const PROD: &str = "platform/prod";
const SIZE_FIELD: &str = "size: {type: integer}";

/// Returns the source's operator.yaml unchanged.
struct PassthroughRenderer;

#[async_trait]
impl Renderer for PassthroughRenderer {
    async fn render(&self, job: render::RenderJob) -> Result<Output, OperationError> {
        let Entry::File { contents, .. } = &job.source()[&"operator.yaml".parse().unwrap()] else {
            panic!("operator.yaml is not a regular file");
        };
        Ok(Output {
            manifests: [("app".to_owned(), String::from_utf8_lossy(contents).into())].into(),
        })
    }
}

/// `fields` are the schema properties of the Broker CRD's `spec`.
fn build_operator_manifests(replicas: u8, fields: &str) -> String {
    format!(
        "apiVersion: apps/v1
kind: Deployment
metadata: {{name: operator}}
spec: {{replicas: {replicas}}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {{name: brokers.acme.example}}
spec:
  group: acme.example
  names: {{kind: Broker}}
  scope: Namespaced
  versions:
  - {{name: v1, served: true, storage: true, schema: {{openAPIV3Schema: {{properties: {{spec: {{properties: {{{fields}}}}}}}}}}}}}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{name: operator}}
"
    )
}

impl TestContext {
    async fn push_operator(&self, manifests: &str) {
        self.repo.commit("main", "Release", &[("operator.yaml", manifests)]);
        self.send_github_webhook(Webhook::from_push(&self.repo, "main", WEBHOOK_SECRET)).await;
        self.run_pending_tasks().await;
    }

    async fn get_preflight_report(&self, environment: &str) -> Preflight {
        self.get_last_promotion(environment).await.preflight.remove(0)
    }
}

/// Sets up the example with its first release installed.
async fn create_context() -> TestContext {
    let context =
        TestContext::with_renderer(Backend::SmartHttp, Arc::new(PassthroughRenderer)).await;
    let bookfile = "configVersion: v1alpha1\nbranchConfigs:\n- name: env/prod\n";
    context.repo.commit(
        "main",
        "Add the source",
        &[("Bookfile.yaml", bookfile), ("operator.yaml", &build_operator_manifests(1, SIZE_FIELD))],
    );
    let source = build_git_source(&context.repo.url(), "env/prod", "app");
    context.argocd.add_app(App::new("argocd/broker-operator", source).authorize(PROD));
    context.apply_manifests(&context.localize_example(EXAMPLE)).await;
    context.run_pending_tasks().await;
    context
}

fn format_changes(report: &Preflight) -> Vec<String> {
    report.changes.iter().map(ToString::to_string).collect()
}

fn build_override_request(command: &str) -> Value {
    json!({"command": command, "environment": PROD, "overridePreflight": true, "reason": "no Broker sets it"})
}

#[tokio::test]
async fn reports_install_upgrade_and_unchanged_by_phase() {
    let context = create_context().await;
    let install = context.get_preflight_report(PROD).await;
    assert_eq!((install.action, context.get_health(PROD).await), (Action::Install, Healthy));
    let expected_changes = [
        "identity: create ServiceAccount default/operator",
        "crds: create CustomResourceDefinition brokers.acme.example",
        "deploy: create Deployment default/operator",
    ];
    assert_eq!(format_changes(&install), expected_changes);
    let read_manifest =
        |file: &str| context.repo.read_file("env/prod", &format!("app/{file}.yaml"));
    assert_contains_parts(
        read_manifest("operator-serviceaccount"),
        r#"argocd.argoproj.io/sync-wave: "-7""#,
    );
    assert!(!read_manifest("operator-deployment").contains("sync-wave"));

    context.push_operator(&build_operator_manifests(2, SIZE_FIELD)).await;
    let upgrade = context.get_preflight_report(PROD).await;
    assert_eq!(
        format_changes(&upgrade),
        ["deploy: update Deployment default/operator (spec.replicas)"]
    );
    assert_eq!((upgrade.action, upgrade.not_checked), (Action::Upgrade, vec![]));
    assert_contains_parts(
        context.get_explain_details(PROD, "preflight", FindingStatus::Passed).await,
        "broker-operator: upgrade",
    );

    assert_eq!(context.get_latest_state_diff(PROD).await.preflight[0].action, Action::Unchanged);
    assert_eq!(context.repo.list_branches(), ["env/prod", "main"]);
}

#[tokio::test]
async fn failure_lists_all_problems_and_writes_nothing() {
    let context = create_context().await;
    let head = context.repo.get_head("env/prod");
    context.argocd.deny_permission("applications, sync");
    context
        .argocd
        .set_project(json!({"destinations": [{"name": "in-cluster", "namespace": "elsewhere"}]}));
    context.push_operator(&build_operator_manifests(1, "size: {type: string, maxLength: 9}")).await;

    assert_eq!(
        (context.list_phases(PROD).await, context.repo.get_head("env/prod")),
        (vec![Completed, Failed], head)
    );
    let expected_problems = "may not sync it…does not allow apiextensions.k8s.io/CustomResourceDefinition\
               …does not allow namespace \"default\"…spec.size changes type…spec.size gains maxLength 9";
    assert_contains_parts(
        context.get_error(PROD).await,
        &format!("preflight found 5 problems…{expected_problems}"),
    );
    assert_contains_parts(
        context.get_latest_state_diff(PROD).await.preflight[0].problems.join("\n"),
        expected_problems,
    );
    let details = context.get_explain_details(PROD, "preflight", FindingStatus::Stopped).await;
    assert_contains_parts(
        details,
        &format!("{expected_problems}…--override-preflight --reason WHY"),
    );
}

#[tokio::test]
async fn rollback_is_checked_and_override_requires_admin_and_reason() {
    let context = create_context().await;
    context
        .push_operator(&build_operator_manifests(
            1,
            &format!("{SIZE_FIELD}, zone: {{type: string}}"),
        ))
        .await;
    context
        .apply_manifests(
            &(format_policy(PROD, true)
                + "authorizedPromoters: [{subjectType: User, name: ana}]\n"),
        )
        .await;
    context.send_command(json!({"command": "rollback", "environment": PROD})).await.unwrap();
    context.run_pending_tasks().await;
    assert_contains_parts(context.get_error(PROD).await, "in v1, spec.zone is removed");

    // `override` bypasses gates, but not preflight.
    context
        .send_command(
            json!({"command": "retry", "environment": PROD, "override": true, "reason": "now"}),
        )
        .await
        .unwrap();
    context.run_pending_tasks().await;
    assert_eq!(context.list_phases(PROD).await, [Completed, Completed, Failed, Failed]);
    let promoter = build_caller("arn:aws:iam::123456789012:user/ana");
    assert_eq!(
        context
            .send_command_as(&promoter, build_override_request("rollback"))
            .await
            .unwrap_err()
            .code,
        ErrorCode::Forbidden
    );
    let request_without_reason =
        json!({"command": "rollback", "environment": PROD, "overridePreflight": true});
    assert_eq!(
        context.send_command(request_without_reason).await.unwrap_err().code,
        ErrorCode::InvalidRequest
    );

    context.send_command(build_override_request("rollback")).await.unwrap();
    context.run_pending_tasks().await;
    assert!(!context.argocd.get_live_manifests("argocd/broker-operator").contains("zone"));
    assert_contains_parts(
        context.get_preflight_report(PROD).await.problems.concat(),
        "spec.zone is removed",
    );
    let audit = context.list_items(json!({"command": "audit", "environment": PROD})).await;
    assert!(
        audit.iter().any(|e| e["action"] == "rollback --override-preflight"
            && e["reason"] == "no Broker sets it")
    );
}

#[tokio::test]
async fn denied_read_is_skipped_and_outage_is_retried() {
    let context = create_context().await;
    context.argocd.deny_permission("projects, get");
    let fail_managed_resources =
        |request: &str| request.contains("managed-resources").then_some(HttpFault::Status(503));
    context.argocd.server().fail_when(fail_managed_resources);
    context.push_operator(&build_operator_manifests(2, SIZE_FIELD)).await;
    assert_eq!(context.list_phases(PROD).await, [Completed, Pending]);
    assert_contains_parts(context.get_error(PROD).await, "preflight: …503");

    context.argocd.server().clear_faults();
    context.advance_time(minutes(3)).await;
    assert_eq!(context.list_phases(PROD).await, [Completed; 2]);
    let expected_note = "not checked: what project default allows: …`projects, get, default`";
    assert_contains_parts(
        context.get_explain_details(PROD, "preflight", FindingStatus::Noted).await,
        expected_note,
    );

    context.argocd.server().fail_when(fail_managed_resources);
    context.send_command(build_override_request("rollback")).await.unwrap();
    context.run_pending_tasks().await;
    assert_eq!(
        (context.list_phases(PROD).await[2], context.get_preflight_report(PROD).await.action),
        (Completed, Action::NotChecked)
    );
}

/// shop/test sets an image in a plain manifest on `main`, so only Argo CD can render the result.
pub async fn set_up_in_place_edit(context: &TestContext) {
    let pod =
        "apiVersion: v1\nkind: Pod\nmetadata:\n  name: api\nspec:\n  containers:\n  - image: old\n";
    context.repo.commit("main", "Add the pod", &[("env/test/pod.yaml", pod)]);
    context.argocd.add_deployed_app(context.build_app("test"));
    let edit = "gitRepoUpdates: [{repoURL: $REPO, writeBranch: main, helm: {images: [{image: $IMAGE, \
                valuesFilePath: env/test/pod.yaml, key: 'spec.containers[0].image', value: Image}]}}]";
    let manifests = format_auto_environment(
        "shop/test",
        IMAGE_SUBSCRIPTION,
        &format!("{edit}, {}", format_app_sync("test")),
    );
    context.apply_manifests(&manifests.replace("spec: {", "spec: {preflight: {}, ")).await;
    context.run_pending_tasks().await;
}

#[tokio::test]
async fn in_place_edit_uses_preview_branch() {
    for backend in BACKENDS {
        let context = TestContext::new(backend).await;
        set_up_in_place_edit(&context).await;
        for tag in ["1.0.0", "1.1.0"] {
            context.release_image(tag).await;
            let report = context.get_preflight_report("shop/test").await;
            assert_eq!(
                format_changes(&report),
                ["deploy: update Pod default/api (spec.containers[0].image)"]
            );
            assert_eq!(
                (report.not_checked, context.get_health("shop/test").await),
                (vec![], Healthy)
            );
        }
        let [main, preview] = &context.repo.list_branches()[..] else {
            panic!("{:?}", context.repo.list_branches())
        };
        assert_eq!(
            (
                context.list_promotion_commits(main).len(),
                context.list_promotion_commits(preview).len()
            ),
            (2, 2)
        );

        context.send_command(json!({"command": "hold", "environment": "shop/test"})).await.unwrap();
        context.release_image("1.2.0").await;
        let heads = context.repo.run_git(&["show-ref"]);
        let diff = context.get_latest_state_diff("shop/test").await;
        assert_eq!(
            (diff.preflight[0].action, context.repo.run_git(&["show-ref"])),
            (Action::NotChecked, heads)
        );
        assert_contains_parts(&diff.preflight[0].not_checked[0], "the edits to …only a promotion");

        context.repo.commit("main", "Slip", &[("env/test/other.yaml", "kind: [")]);
        context.resume_environment("shop/test").await;
        context.run_pending_tasks().await;
        assert_contains_parts(
            context.get_error("shop/test").await,
            "Argo CD cannot render its manifests",
        );
        assert_eq!(context.get_version("shop/test").await, "1.1.0");
    }
}

#[tokio::test]
async fn previews_new_revision_but_not_application_override() {
    let context = TestContext::new(Backend::SmartHttp).await;
    let initial_commit = context.repo.commit(
        "main",
        "Add",
        &[("env/test/operator.yaml", &build_operator_manifests(1, SIZE_FIELD))],
    );
    let source = build_git_source(&context.repo.url(), &initial_commit, "env/test");
    context.argocd.add_deployed_app(App::new("argocd/test", source).authorize("shop/test"));
    context.registry.publish_image(crate::harness::IMAGE, "1.0.0");
    context.repo.commit(
        "main",
        "Drop the field",
        &[("env/test/operator.yaml", &build_operator_manifests(1, ""))],
    );
    let manifests = format_auto_environment(
        "shop/test",
        "{repos: {images: [{repoURL: $IMAGE}], git: [{repoURL: $REPO, branch: main}]}}",
        "argoCDAppUpdates: [{appName: test, appNamespace: argocd, sourceUpdates: \
         [{repoURL: $REPO, updateTargetRevision: true, kustomize: {images: [$IMAGE]}}]}]",
    );
    context.argocd.deny_permission("applications, update");
    context.apply_manifests(&manifests.replace("spec: {", "spec: {preflight: {}, ")).await;
    context.run_pending_tasks().await;
    let report = context.get_preflight_report("shop/test").await;
    assert_contains_parts(report.problems.join("\n"), "may not update it…spec.size is removed");
    assert_contains_parts(report.not_checked.join("\n"), "the new spec.source.kustomize.images");
    assert_eq!(
        context.argocd.get_app("argocd/test")["spec"]["source"]["targetRevision"],
        initial_commit
    );
}
