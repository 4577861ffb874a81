//! Crash scenarios for waits, preflight, instances and Terraform modules.

use fakes::{argocd::AppFault, github::Webhook};
use serde_json::json;
use towpath::model::HealthStatus::Healthy;

use super::{
    scenario_runner::{InjectedFault, ScenarioResult, ScenarioRun},
    scenarios::publish_release,
};
use crate::{
    harness::{IMAGE, TestContext, WEBHOOK_SECRET, worker_pool::Job},
    safeguards::{instances, preflight, terraform, waits},
};

const INSTANCE_APPS: [&str; 3] =
    ["argocd/shop-migrations", "argocd/shop-amber", "argocd/shop-birch"];

/// A release that is promoted downstream once its wait conditions are met.
pub async fn run_wait_scenario(
    context: TestContext,
    fault: Option<InjectedFault>,
) -> ScenarioResult {
    waits::set_up_example(&context).await;
    waits::set_broker_phase(&context, "Running");

    let mut run = ScenarioRun::new(context, fault);
    run.send_job(publish_release(&run, "1.0.0")).await;
    assert_eq!(run.context().get_version("shop/stage").await, "1.0.0");
    run.finish(&["shop/test", "shop/stage"], &["argocd/shop-test"]).await
}

/// An edit that is checked on a preview branch, and then committed.
pub async fn run_preflight_scenario(
    context: TestContext,
    fault: Option<InjectedFault>,
) -> ScenarioResult {
    preflight::set_up_in_place_edit(&context).await;

    let mut run = ScenarioRun::new(context, fault);
    run.send_job(publish_release(&run, "1.0.0")).await;
    assert_eq!(run.context().get_health("shop/test").await, Healthy);
    run.finish(&["shop/test"], &["argocd/test"]).await
}

/// The prereqs, and then two instances sequentially on one branch.
pub async fn run_instances_scenario(
    context: TestContext,
    fault: Option<InjectedFault>,
) -> ScenarioResult {
    let serial_manifests = instances::EXAMPLE.replace("maxParallel: 2", "maxParallel: 1");
    let platform =
        instances::set_up_example(&context, &["amber", "birch"], &serial_manifests).await;

    let mut run = ScenarioRun::new(context, fault);
    run.send_job(publish_release(&run, "1.0.0")).await;
    assert_eq!(
        (run.context().get_health("shop/prod").await, platform.list_commits("main").len()),
        (Healthy, 2)
    );
    run.finish(&["shop/prod"], &INSTANCE_APPS).await
}

/// A rollback while a rollout waits for its prereqs.
pub async fn run_interrupted_scenario(
    context: TestContext,
    fault: Option<InjectedFault>,
) -> ScenarioResult {
    context.registry.publish_image(IMAGE, "1.0.0");
    instances::set_up_example(&context, &["amber", "birch"], instances::EXAMPLE).await;
    context.argocd.inject_fault("1.1.0", AppFault::Progressing);
    context.release_image("1.1.0").await;

    let mut run = ScenarioRun::new(context, fault);
    run.send_job(Job::Command(json!({"command": "rollback", "environment": "shop/prod"}))).await;
    assert_eq!(run.context().get_version("shop/prod").await, "1.0.0");
    run.finish(&["shop/prod"], &INSTANCE_APPS).await
}

/// A module's tag, the report that it was applied, and the next environment.
pub async fn run_terraform_scenario(
    context: TestContext,
    fault: Option<InjectedFault>,
) -> ScenarioResult {
    let modules = terraform::set_up_example(&context, terraform::EXAMPLE).await;
    terraform::tag_module(&modules, "v1.0.0", &["name"]);

    let mut run = ScenarioRun::new(context, fault);
    run.send_job(Job::from_github_webhook(Webhook::from_tag(&modules, "v1.0.0", WEBHOOK_SECRET)))
        .await;
    run.send_job(Job::Command(terraform::build_applied_report("infra/test", "v1.0.0"))).await;
    assert_eq!(run.context().get_version("infra/prod").await, "v1.0.0");
    run.finish(&["infra/test", "infra/prod"], &[]).await
}
