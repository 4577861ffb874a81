//! A minimal version of the engine's promotion logic: deploy a release, then assess its health.

use std::cell::RefCell;

use jiff::Timestamp;
use serde_json::{Value, json};
use towpath::{
    clients::argocd::Refresh,
    domain::{
        health::{AncestryCheck, HealthAssessment, assess_health, list_ancestry_checks},
        sources::DeployTarget,
        sync::{DeployOutcome, SyncInput},
    },
    engine::deploy_application,
    model::{
        AppUpdate, EnvName, Health, HealthStatus, OperationError, PinMode, State, WrittenBranch,
    },
};

use super::harness::{IMAGE, TestHarness};

pub struct Promotion<'a> {
    harness: &'a TestHarness,
    pub id: String,
    pub update: AppUpdate,
    pub is_rollback: bool,
    environment: EnvName,
    state: State,
    written_branches: Vec<WrittenBranch>,
    /// Every assessed status in order, without consecutive duplicates.
    observed_statuses: RefCell<Vec<HealthStatus>>,
}

pub fn build_digest() -> String {
    format!("sha256:{}", "d".repeat(64))
}

impl<'a> Promotion<'a> {
    /// A promotion of the image at `tag` that has changed nothing yet.
    pub fn new(harness: &'a TestHarness, tag: &str) -> Self {
        let image = json!({ "image": { "repoURL": IMAGE, "tag": tag, "digest": build_digest() } });
        let update =
            json!({ "appName": harness.name.name, "appNamespace": harness.name.namespace });
        Self {
            harness,
            id: format!("promotion-{:08x}", fastrand::u32(..)),
            update: serde_json::from_value(update).unwrap(),
            is_rollback: false,
            environment: "shop/test".parse().unwrap(),
            state: State::new([serde_json::from_value(image).unwrap()], Timestamp::UNIX_EPOCH),
            written_branches: Vec::new(),
            observed_statuses: RefCell::default(),
        }
    }

    /// Commits the workload at `tag`.
    pub fn from_commit(harness: &'a TestHarness, tag: &str) -> Self {
        Self::new(harness, tag).with_commit(&harness.commit_workload(&harness.build_workload(tag)))
    }

    /// Sets `tag` as a Kustomize override.
    pub fn from_override(harness: &'a TestHarness, tag: &str) -> Self {
        Self::new(harness, tag).with_source_update(json!({ "kustomize": { "images": [IMAGE] } }))
    }

    pub fn with_commit(mut self, commit: &str) -> Self {
        let written =
            json!({ "repoURL": self.harness.repo.url(), "branch": "main", "commit": commit });
        self.written_branches.push(serde_json::from_value(written).unwrap());
        self
    }

    pub fn with_source_update(mut self, mut update: Value) -> Self {
        update["repoURL"] = self.harness.repo.url().into();
        self.update.source_updates.push(serde_json::from_value(update).unwrap());
        self
    }

    pub fn into_rollback(self) -> Self {
        Self { is_rollback: true, ..self }
    }

    fn build_target(&self) -> DeployTarget<'_> {
        let Self { environment, update, state, written_branches: written, .. } = self;
        DeployTarget { environment, update, state, pin: PinMode::Digest, written }
    }

    pub async fn try_deploy(&self) -> Result<DeployOutcome, OperationError> {
        let input = SyncInput {
            target: self.build_target(),
            promotion: &self.id,
            is_rollback: self.is_rollback,
        };
        deploy_application(&self.harness.client, &input).await
    }

    /// Retries `try_deploy` while Argo CD is busy, and assesses health before each attempt.
    pub async fn deploy(&self) -> Result<DeployOutcome, OperationError> {
        let attempt = async || {
            self.assess_health(Refresh::No).await;
            match self.try_deploy().await {
                Ok(DeployOutcome::Busy(reason)) => Err(reason),
                outcome => Ok(outcome),
            }
        };
        self.harness.wait_until(attempt).await
    }

    pub async fn assess_health(&self, refresh: Refresh) -> HealthAssessment {
        let app = self.harness.client.get_application(&self.harness.name, refresh).await.unwrap();
        let repo = &self.harness.repo;
        let contains_changes = |AncestryCheck { written, revision, .. }: &AncestryCheck| {
            let workload = |commit: &str| repo.read_file(commit, "test/workload.yaml");
            repo.is_ancestor(written.as_str(), revision.as_str())
                && workload(written.as_str()) == workload(revision.as_str())
        };
        let required_comparisons = list_ancestry_checks(&app, &self.build_target()).into_iter();
        let accepted: Vec<_> = required_comparisons
            .filter(contains_changes)
            .map(|comparison| comparison.revision)
            .collect();
        let assessment = assess_health(&[(app, self.build_target())], &accepted, &self.id);
        let mut statuses = self.observed_statuses.borrow_mut();
        statuses.push(assessment.health.status);
        statuses.dedup();
        assessment
    }

    /// Waits for `status` with an issue that contains `expected_text`. Refreshes a stale status.
    pub async fn wait_for_health(&self, status: HealthStatus, expected_text: &str) -> Health {
        let check = async || {
            let mut assessment = self.assess_health(Refresh::No).await;
            if !assessment.stale_apps.is_empty() {
                assessment = self.assess_health(Refresh::Normal).await;
            }
            let health = assessment.health;
            let is_match =
                health.status == status && health.issues.concat().contains(expected_text);
            if is_match { Ok(health) } else { Err(health) }
        };
        self.harness.wait_until(check).await
    }

    /// Deploys and waits for `status`. Panics on any other `Healthy` or `Unhealthy` result.
    pub async fn deploy_and_expect(&self, status: HealthStatus, expected_text: &str) {
        assert_eq!(self.deploy().await, Ok(DeployOutcome::Requested));
        self.wait_for_health(status, expected_text).await;
        let is_opposite = |observed: &&HealthStatus| {
            matches!(observed, HealthStatus::Healthy | HealthStatus::Unhealthy)
                && **observed != status
        };
        assert_eq!(
            self.observed_statuses.borrow().iter().find(is_opposite),
            None,
            "{:?}",
            self.observed_statuses
        );
    }
}
