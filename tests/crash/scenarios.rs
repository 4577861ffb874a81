//! One scenario per mechanism. No fault is injected before [`ScenarioRun::new`].

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use async_trait::async_trait;
use fakes::{git::MergeMethod, github::Webhook};
use serde_json::json;
use towpath::{
    model::{HealthStatus::Healthy, OperationError},
    render,
    render::{Output, Renderer},
};

use super::{
    safeguards,
    scenario_runner::{InjectedFault, ScenarioResult, ScenarioRun},
};
use crate::harness::{
    Backend,
    Backend::{GitHub, SmartHttp},
    IMAGE, TestContext, WEBHOOK_SECRET,
    samples::*,
    worker_pool::Job,
};

#[derive(Debug, Clone, Copy)]
enum ScenarioKind {
    Pipeline,
    Rollback,
    Helm,
    CopiedTree,
    Rendered,
    PullRequest,
    SourcePatch,
    Wait,
    Preflight,
    Instances,
    InterruptedInstances,
    Terraform,
}

#[derive(Clone, Copy)]
pub struct Scenario(ScenarioKind, Backend);

pub const SCENARIOS: [Scenario; 18] = [
    Scenario(ScenarioKind::Pipeline, SmartHttp),
    Scenario(ScenarioKind::Pipeline, GitHub),
    Scenario(ScenarioKind::Rollback, SmartHttp),
    Scenario(ScenarioKind::Rollback, GitHub),
    Scenario(ScenarioKind::Helm, SmartHttp),
    Scenario(ScenarioKind::Helm, GitHub),
    Scenario(ScenarioKind::CopiedTree, SmartHttp),
    Scenario(ScenarioKind::CopiedTree, GitHub),
    Scenario(ScenarioKind::Rendered, SmartHttp),
    Scenario(ScenarioKind::Rendered, GitHub),
    Scenario(ScenarioKind::PullRequest, GitHub),
    Scenario(ScenarioKind::SourcePatch, SmartHttp),
    Scenario(ScenarioKind::Wait, SmartHttp),
    Scenario(ScenarioKind::Preflight, SmartHttp),
    Scenario(ScenarioKind::Preflight, GitHub),
    Scenario(ScenarioKind::Instances, SmartHttp),
    Scenario(ScenarioKind::InterruptedInstances, SmartHttp),
    Scenario(ScenarioKind::Terraform, GitHub),
];

impl Scenario {
    pub async fn run_scenario(self, fault: Option<InjectedFault>) -> ScenarioResult {
        let renderer = Arc::new(SinglePodRenderer::default());
        let context = TestContext::with_renderer(self.1, renderer.clone()).await;
        renderer.0.set(context.expand_placeholders(POD)).unwrap();
        match self.0 {
            ScenarioKind::Pipeline => run_pipeline_scenario(context, fault).await,
            ScenarioKind::Rollback => run_rollback_scenario(context, fault).await,
            ScenarioKind::Helm => run_helm_scenario(context, fault).await,
            ScenarioKind::CopiedTree => run_copied_tree_scenario(context, fault).await,
            ScenarioKind::Rendered => run_rendered_scenario(context, fault).await,
            ScenarioKind::PullRequest => run_pull_request_scenario(context, fault).await,
            ScenarioKind::SourcePatch => run_source_patch_scenario(context, fault).await,
            ScenarioKind::Wait => safeguards::run_wait_scenario(context, fault).await,
            ScenarioKind::Preflight => safeguards::run_preflight_scenario(context, fault).await,
            ScenarioKind::Instances => safeguards::run_instances_scenario(context, fault).await,
            ScenarioKind::InterruptedInstances => {
                safeguards::run_interrupted_scenario(context, fault).await
            }
            ScenarioKind::Terraform => safeguards::run_terraform_scenario(context, fault).await,
        }
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} on {:?}", self.0, self.1)
    }
}

async fn set_up_pipeline(context: &TestContext, applications: &[&str], manifests: &str) {
    applications.iter().for_each(|name| context.argocd.add_deployed_app(context.build_app(name)));
    context.apply_manifests(manifests).await;
    context.run_pending_tasks().await;
}

pub fn publish_release(run: &ScenarioRun, tag: &str) -> Job {
    run.context().registry.publish_image(IMAGE, tag);
    Job::from_image_push(run.context(), tag)
}

fn build_promote_job(version: &str) -> Job {
    Job::Command(json!({"command": "promote", "environment": "shop/test", "version": version}))
}

async fn assert_deployed(run: &ScenarioRun, name: &str, version: &str) {
    let context = run.context();
    assert!(context.argocd.get_live_manifests(&format!("argocd/{name}")).contains(version));
    assert_eq!(context.get_health(&format!("shop/{name}")).await, Healthy);
}

/// A webhook, a Kustomize edit, a sync, and promotion to the next environment.
async fn run_pipeline_scenario(
    context: TestContext,
    fault: Option<InjectedFault>,
) -> ScenarioResult {
    let test = format_auto_environment(
        "shop/test",
        IMAGE_SUBSCRIPTION,
        &format_kustomize_and_sync("test"),
    );
    let stage = format_auto_environment(
        "shop/stage",
        &format_upstream("test"),
        &format_kustomize_and_sync("stage"),
    );
    set_up_pipeline(&context, &["test", "stage"], &(test + &stage)).await;

    let mut run = ScenarioRun::new(context, fault);
    run.send_job(publish_release(&run, "1.0.0")).await;
    assert_deployed(&run, "stage", "1.0.0").await;
    run.finish(&["shop/test", "shop/stage"], &["argocd/test", "argocd/stage"]).await
}

/// A rollback, a release that the rollback's hold blocks, and `resume`.
async fn run_rollback_scenario(
    context: TestContext,
    fault: Option<InjectedFault>,
) -> ScenarioResult {
    context.registry.publish_image(IMAGE, "1.0.0");
    set_up_pipeline(
        &context,
        &[],
        &format_auto_environment("shop/test", IMAGE_SUBSCRIPTION, &format_kustomize_update("test")),
    )
    .await;
    context.release_image("1.1.0").await;

    let mut run = ScenarioRun::new(context, fault);
    run.send_job(build_promote_job("1.0.0")).await;
    run.send_job(publish_release(&run, "1.2.0")).await;
    assert!(run.context().read_kustomization("test").contains("1.0.0"));
    run.send_job(Job::Command(json!({"command": "resume", "environment": "shop/test"}))).await;
    assert!(run.context().read_kustomization("test").contains("1.2.0"));
    run.finish(&["shop/test"], &[]).await
}

/// `apply` of an environment that sets Helm values and an umbrella chart's vendored dependency.
async fn run_helm_scenario(context: TestContext, fault: Option<InjectedFault>) -> ScenarioResult {
    let chart = context.expand_placeholders(
        "apiVersion: v2\nname: all\nversion: 0.1.0\ndependencies:\n\
         - name: shop\n  version: 1.0.0\n  repository: oci://$REGISTRY/charts\n",
    );
    let files = [
        ("all/Chart.yaml", &*chart),
        ("all/charts/shop-1.0.0.tgz", "old"),
        ("all/values.yaml", "image:\n  tag: 0.9.0\n"),
    ];
    context.repo.commit("main", "Add the umbrella", &files);
    context.registry.publish_image(IMAGE, "2.0.0");
    context.registry.publish_chart("charts/shop", "1.1.0", b"\x1f\x8b\xffnew");
    let chart_fields = "registryURL: 'oci://$REGISTRY/charts', name: shop";
    let manifests = format_auto_environment(
        "shop/test",
        &format!("{{repos: {{images: [{{repoURL: $IMAGE}}], charts: [{{{chart_fields}}}]}}}}"),
        &format!(
            "gitRepoUpdates: [{{repoURL: $REPO, writeBranch: main, helm: {{charts: [{{{chart_fields}, chartPath: all}}], \
             images: [{{image: $IMAGE, valuesFilePath: all/values.yaml, key: image.tag, value: Tag}}]}}}}]"
        ),
    );

    let mut run = ScenarioRun::new(context, fault);
    run.send_job(Job::from_manifests(run.context(), &manifests)).await;
    let repo = &run.context().repo;
    assert_eq!(repo.read_file("main", "all/values.yaml"), "image:\n  tag: 2.0.0\n");
    assert!(repo.read_bytes("main", "all/charts/shop-1.1.0.tgz").is_some());
    run.finish(&["shop/test"], &[]).await
}

/// A push to one branch, whose tree is copied to another.
async fn run_copied_tree_scenario(
    context: TestContext,
    fault: Option<InjectedFault>,
) -> ScenarioResult {
    let subscriptions = "{repos: {git: [{repoURL: $REPO, branch: main}]}}";
    let mechanisms = "gitRepoUpdates: [{repoURL: $REPO, writeBranch: live}]";
    set_up_pipeline(
        &context,
        &[],
        &format_auto_environment("shop/test", subscriptions, mechanisms),
    )
    .await;
    context.repo.commit("main", "Scale up", &[("replicas.yaml", "replicas: 3\n")]);
    let push = Job::from_github_webhook(Webhook::from_push(&context.repo, "main", WEBHOOK_SECRET));

    let mut run = ScenarioRun::new(context, fault);
    run.send_job(push).await;
    assert_eq!(run.context().repo.read_file("live", "replicas.yaml"), "replicas: 3\n");
    run.finish(&["shop/test"], &[]).await
}

const POD: &str =
    "apiVersion: v1\nkind: Pod\nmetadata:\n  name: api\nspec:\n  containers:\n  - image: $IMAGE\n";

/// Renders a pod that runs `$IMAGE`, whose URL is known only after `TestContext` has started.
#[derive(Default)]
struct SinglePodRenderer(OnceLock<String>);

#[async_trait]
impl Renderer for SinglePodRenderer {
    async fn render(&self, _: render::RenderJob) -> Result<Output, OperationError> {
        let pod = self.0.get().unwrap();
        Ok(Output { manifests: [("app".to_owned(), pod.to_owned())].into() })
    }
}

/// The first commit of a rendered branch.
async fn run_rendered_scenario(
    context: TestContext,
    fault: Option<InjectedFault>,
) -> ScenarioResult {
    let bookfile = "configVersion: v1alpha1\nbranchConfigs:\n- name: env/test\n";
    context.repo.commit("main", "Add the source", &[("Bookfile.yaml", bookfile)]);
    let mechanisms = "gitRepoUpdates: [{repoURL: $REPO, writeBranch: env/test, bookkeeper: {}}]";
    set_up_pipeline(
        &context,
        &[],
        &format_auto_environment("shop/test", IMAGE_SUBSCRIPTION, mechanisms),
    )
    .await;

    let mut run = ScenarioRun::new(context, fault);
    run.send_job(publish_release(&run, "1.0.0")).await;
    assert!(run.context().repo.read_file("env/test", "app/api-pod.yaml").contains("kind: Pod"));
    run.finish(&["shop/test"], &[]).await
}

/// A manual promotion by pull request, and its merge.
async fn run_pull_request_scenario(
    context: TestContext,
    fault: Option<InjectedFault>,
) -> ScenarioResult {
    context.registry.publish_image(IMAGE, "1.0.0");
    let mechanisms = format_kustomize_and_sync("test").replace("main,", "main, pullRequest: {},");
    set_up_pipeline(
        &context,
        &["test"],
        &format_environment("shop/test", IMAGE_SUBSCRIPTION, &mechanisms),
    )
    .await;

    let mut run = ScenarioRun::new(context, fault);
    run.send_job_until(build_promote_job("1.0.0"), |context| {
        context.repo.get_pull_request(1).is_some()
    })
    .await;
    let repo = run.context().repo.clone();
    repo.merge_pull_request(1, MergeMethod::Squash);
    run.send_job(Job::from_github_webhook(Webhook::from_pull_request(&repo, 1, WEBHOOK_SECRET)))
        .await;
    assert_deployed(&run, "test", "1.0.0").await;
    run.finish(&["shop/test"], &["argocd/test"]).await
}

/// A release that only polling discovers, patched into an application's source.
async fn run_source_patch_scenario(
    context: TestContext,
    fault: Option<InjectedFault>,
) -> ScenarioResult {
    set_up_pipeline(
        &context,
        &["test"],
        &format_auto_environment("shop/test", IMAGE_SUBSCRIPTION, &format_app_patch("test")),
    )
    .await;
    context.registry.publish_image(IMAGE, "1.0.0");

    let mut run = ScenarioRun::new(context, fault);
    run.run_poll().await;
    run.run_poll().await;
    assert_deployed(&run, "test", "1.0.0").await;
    run.finish(&["shop/test"], &["argocd/test"]).await
}
