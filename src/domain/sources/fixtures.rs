//! Applications and targets for the tests of sources, sync and health.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::DeployTarget;
use crate::model::{AppUpdate, Application, Artifact, EnvName, PinMode, State, WrittenBranch};

pub const REPO: &str = "https://git.example/team/config.git";
pub const CHARTS: &str = "oci://reg.example/charts";
pub const API: &str = "reg.example:5000/api";
pub const PROMOTION: &str = "promotion-2";

pub const PREVIOUS: &str = "1111111111111111111111111111111111111111";
pub const WRITTEN: &str = "2222222222222222222222222222222222222222";
pub const LATER: &str = "3333333333333333333333333333333333333333";
pub const LATEST: &str = "4444444444444444444444444444444444444444";
/// The commit of [`REPO`] in a state that has one.
pub const TESTED: &str = "5555555555555555555555555555555555555555";

pub fn build_digest() -> String {
    format!("sha256:{}", "d".repeat(64))
}

pub fn build_source(target_revision: &str) -> Value {
    json!({ "repoURL": REPO, "path": "env/test", "targetRevision": target_revision })
}

pub fn merge_fields(mut value: Value, changes: Value) -> Value {
    for (field, change) in changes.as_object().unwrap() {
        value[field] = change.clone();
    }
    value
}

/// Owns the data that a [`DeployTarget`] borrows. Its state has api 1.5.0 and chart shop 2.1.0.
#[derive(Clone)]
pub struct Release {
    environment: EnvName,
    pub update: AppUpdate,
    state: State,
    pub pin: PinMode,
    written: Vec<WrittenBranch>,
}

impl Release {
    pub fn new() -> Self {
        let artifacts = json!([
            { "image": { "repoURL": API, "tag": "1.5.0", "digest": build_digest() } },
            { "image": { "repoURL": "nginx", "tag": "20240115", "digest": build_digest() } },
            { "chart": { "registryURL": CHARTS, "name": "shop", "version": "2.1.0" } },
        ]);
        let artifacts: Vec<Artifact> = serde_json::from_value(artifacts).unwrap();
        Self {
            environment: "shop/test".parse().unwrap(),
            update: serde_json::from_value(json!({ "appName": "shop" })).unwrap(),
            state: State::new(artifacts, Timestamp::UNIX_EPOCH),
            pin: PinMode::TagOnly,
            written: Vec::new(),
        }
    }

    pub fn with_branch(self, branch: &str, commit: &str) -> Self {
        self.with_repo_branch(REPO, branch, commit)
    }

    pub fn with_repo_branch(mut self, repo: &str, branch: &str, commit: &str) -> Self {
        let written = json!({ "repoURL": repo, "branch": branch, "commit": commit });
        self.written.push(serde_json::from_value(written).unwrap());
        self
    }

    pub fn with_commit(mut self) -> Self {
        let commit = json!({ "repoURL": REPO, "id": TESTED, "branch": "main" });
        self.state.commits.push(serde_json::from_value(commit).unwrap());
        self
    }

    /// Adds an entry to `sourceUpdates`, for [`REPO`] unless it names another.
    pub fn with_update(mut self, update: Value) -> Self {
        let update = merge_fields(json!({ "repoURL": REPO }), update);
        self.update.source_updates.push(serde_json::from_value(update).unwrap());
        self
    }

    pub fn to_target(&self) -> DeployTarget<'_> {
        let Self { environment, update, state, pin, written } = self;
        DeployTarget { environment, update, state, pin: *pin, written }
    }
}

/// An application's JSON. It starts Synced and Healthy, with no operation.
#[derive(Clone)]
pub struct App(pub Value);

impl App {
    pub fn new(source: Value, revision: &str) -> Self {
        Self::from_spec(json!({ "source": source }), json!({ "revision": revision }))
    }

    /// Tracks main.
    pub fn from_revision(revision: &str) -> Self {
        Self::new(build_source("main"), revision)
    }

    pub fn from_sources(sources: &[(Value, &str)]) -> Self {
        let (sources, revisions): (Vec<_>, Vec<_>) = sources.iter().cloned().unzip();
        Self::from_spec(json!({ "sources": sources }), json!({ "revisions": revisions }))
    }

    fn from_spec(spec: Value, revisions: Value) -> Self {
        Self(json!({
            "metadata": {
                "name": "shop",
                "namespace": "argocd",
                "resourceVersion": "7",
                "annotations": { "towpath/authorized-env": "shop:test" },
            },
            "spec": spec,
            "status": {
                "sync": merge_fields(revisions, json!({ "status": "Synced", "comparedTo": spec })),
                "health": { "status": "Healthy" },
                "reconciledAt": "2027-01-01T10:00:20Z",
            },
        }))
    }

    /// Sets a field given as `a.b.c`.
    pub fn with_field(mut self, path: &str, value: impl Into<Value>) -> Self {
        *path.split('.').fold(&mut self.0, |json, step| &mut json[step]) = value.into();
        self
    }

    pub fn with_health(self, status: &str) -> Self {
        self.with_field("status.health.status", status)
    }

    pub fn with_out_of_sync(self) -> Self {
        self.with_field("status.sync.status", "OutOfSync")
    }

    pub fn with_set_owner(self) -> Self {
        self.with_field(
            "metadata.ownerReferences",
            json!([{ "kind": "ApplicationSet", "name": "shops" }]),
        )
    }

    /// Adds a sync of the single source. `initiator` is `auto`, `person` or a promotion ID; `phase`
    /// may be `Queued`.
    pub fn with_operation(self, initiator: &str, phase: &str, revision: &str) -> Self {
        let sync = json!({ "source": self.0["spec"]["source"], "revision": revision });
        let request = match initiator {
            "auto" => json!({ "sync": sync, "initiatedBy": { "automated": true } }),
            "person" => json!({ "sync": sync, "initiatedBy": { "username": "admin" } }),
            _ => {
                json!({ "sync": sync, "info": [{ "name": "towpath-promotion", "value": initiator }] })
            }
        };
        let state = json!({ "operation": request, "phase": phase, "message": "hook failed" });
        match phase {
            "Queued" => self.with_field("operation", request),
            "Running" | "Terminating" => {
                self.with_field("operation", request).with_field("status.operationState", state)
            }
            _ => self
                .with_field("status.operationState", state)
                .with_field("status.operationState.finishedAt", "2027-01-01T10:00:10Z"),
        }
    }

    pub fn parse(&self) -> Application {
        serde_json::from_value(self.0.clone()).unwrap()
    }
}
