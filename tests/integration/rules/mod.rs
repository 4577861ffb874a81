//! The planner's rules, through the whole engine.

mod auto_rollback;
mod explain;
mod gates;
mod outages;
mod rollback;

use serde_json::{Value, json};
use towpath::model::ApiError;

use crate::harness::{samples::*, *};

const TEST: &str = "shop/test";
const STAGE: &str = "shop/stage";
const FREEZE: &str = "{from: '2030-01-07 00:00', to: '2030-01-09 00:00', timeZone: UTC}";

/// The sample pipeline, with `stage_policy` appended to the automatic policy of shop/stage.
async fn create_pipeline(stage_policy: &str, releases: &[&str]) -> TestContext {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.apply_manifests(&(format_policy(STAGE, true) + stage_policy)).await;
    for version in releases {
        context.release_image(version).await;
    }
    context
}

/// Sends `command` for `environment` with `fields`, and runs the resulting tasks.
async fn run_command(
    context: &TestContext,
    command: &str,
    environment: &str,
    mut fields: Value,
) -> Result<Value, ApiError> {
    fields["command"] = json!(command);
    fields["environment"] = json!(environment);
    let result = context.send_command(fields).await;
    context.run_pending_tasks().await;
    result
}

/// Checks Git as well as the status, so that the engine's own account is not the only evidence.
async fn assert_deployed(context: &TestContext, environment: &str, version: &str) {
    let kustomization = context.read_kustomization(environment.trim_prefix("shop/"));
    assert!(
        kustomization.contains(&format!("newTag: {version}\n")),
        "{environment}: {kustomization}"
    );
    assert_eq!(context.get_version(environment).await, version, "{environment}");
}
