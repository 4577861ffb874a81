//! Queries of externally visible state.

use serde_json::{Value, json};
use towpath::model::{EnvironmentStatus, HealthStatus, Phase, PromotionView};

use super::TestContext;

impl TestContext {
    pub async fn get_status(&self, environment: &str) -> EnvironmentStatus {
        let (namespace, name) = environment.split_once('/').unwrap();
        let request =
            json!({"command": "get", "kind": "Environment", "namespace": namespace, "name": name});
        serde_json::from_value(self.send_command(request).await.unwrap()["status"].take()).unwrap()
    }

    /// The version of the current state's first artifact; empty if there is no current state.
    pub async fn get_version(&self, environment: &str) -> String {
        let current = self.get_status(environment).await.current_state;
        current
            .and_then(|state| Some(state.iter_artifacts().next()?.get_version().to_owned()))
            .unwrap_or_default()
    }

    pub async fn get_health(&self, environment: &str) -> HealthStatus {
        self.get_status(environment).await.current_state.unwrap().health.unwrap().status
    }

    /// Empty if there is none.
    pub async fn get_error(&self, environment: &str) -> String {
        self.get_status(environment).await.error.unwrap_or_default()
    }

    /// Empty if the environment is up to date.
    pub async fn get_wait_reason(&self, environment: &str) -> String {
        self.get_status(environment).await.waiting.unwrap_or_default()
    }

    /// Every item of every page.
    pub async fn list_items(&self, mut request: Value) -> Vec<Value> {
        let mut items = Vec::new();
        loop {
            let mut page = self.send_command(request.clone()).await.unwrap();
            items.append(page["items"].as_array_mut().unwrap());
            request["next"] = page["next"].take();
            if request["next"].is_null() {
                return items;
            }
        }
    }

    /// Oldest first.
    pub async fn list_promotions(&self, environment: &str) -> Vec<PromotionView> {
        let (namespace, name) = environment.split_once('/').unwrap();
        let request = json!({"command": "list", "kind": "Promotion", "namespace": namespace, "environment": name});
        self.list_items(request)
            .await
            .into_iter()
            .rev()
            .map(|item| serde_json::from_value(item).unwrap())
            .collect()
    }

    /// Oldest first.
    pub async fn list_phases(&self, environment: &str) -> Vec<Phase> {
        self.list_promotions(environment)
            .await
            .iter()
            .map(|promotion| promotion.status.progress.phase)
            .collect()
    }

    /// The subjects of towpath's commits on a branch of `$REPO`, oldest first.
    pub fn list_promotion_commits(&self, branch: &str) -> Vec<String> {
        let commits = self
            .repo
            .list_commits(branch)
            .into_iter()
            .filter(|commit| commit.message.contains("\nTowpath-Promotion: "));
        commits.rev().map(|commit| commit.message.lines().next().unwrap().to_owned()).collect()
    }

    /// The kustomization of env/<name> on `main`.
    pub fn read_kustomization(&self, name: &str) -> String {
        self.repo.read_file("main", &format!("env/{name}/kustomization.yaml"))
    }
}
