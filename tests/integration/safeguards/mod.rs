//! The wait-for, preflight, prereqs-instances and terraform examples, and their failure modes.

pub mod instances;
pub mod preflight;
pub mod terraform;
pub mod waits;

use fakes::argocd::{App, build_git_source};
use serde_json::json;
use towpath::model::{Diff, Explanation, FindingStatus, PromotionStatus};

use crate::harness::TestContext;

impl TestContext {
    /// Replaces the hosts in `example` with those of the fakes.
    pub fn localize_example(&self, example: &str) -> String {
        let example = example.replace("ghcr.io/acme/api", "$IMAGE");
        self.expand_placeholders(&example).replace("https://github.com", &self.host.server().url())
    }

    /// Adds the application `argocd/<name>`, which deploys `path` from `main`.
    fn add_app(&self, name: &str, environment: &str, repo: &str, path: &str) {
        let app = App::new(&format!("argocd/{name}"), build_git_source(repo, "main", path));
        self.argocd.add_deployed_app(app.authorize(environment));
    }

    async fn get_health_issues(&self, environment: &str) -> String {
        self.get_status(environment).await.current_state.unwrap().health.unwrap().issues.join("\n")
    }

    async fn get_last_promotion(&self, environment: &str) -> PromotionStatus {
        self.list_promotions(environment).await.pop().unwrap().status.progress
    }

    async fn get_latest_state_diff(&self, environment: &str) -> Diff {
        let diff = self.send_command(json!({"command": "diff", "environment": environment})).await;
        serde_json::from_value(diff.unwrap()).unwrap()
    }

    /// Returns the details and remedies of the `explain` steps that match `check` and `standing`.
    async fn get_explain_details(
        &self,
        environment: &str,
        check: &str,
        standing: FindingStatus,
    ) -> String {
        let response =
            self.send_command(json!({"command": "explain", "environment": environment})).await;
        let Explanation { steps, .. } = serde_json::from_value(response.unwrap()).unwrap();
        let steps = steps.into_iter().filter(|s| s.check == check && s.standing == standing);
        steps.map(|step| format!("{} {}\n", step.detail, step.remedy.unwrap_or_default())).collect()
    }
}

/// Asserts that `text` contains each `…`-separated part of `expected`.
#[track_caller]
fn assert_contains_parts(text: impl AsRef<str>, expected: &str) {
    let text = text.as_ref();
    assert!(expected.split('…').all(|part| text.contains(part)), "expected {expected}\nin {text}");
}
