//! Externally visible state: Git history, Argo CD's live manifests and command responses.

use std::collections::{BTreeMap, BTreeSet};

use fakes::git::{Commit, PullState};
use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use towpath::model::{EnvironmentStatus, EnvironmentView, ErrorCode, PromotionView};

use super::{
    deployments::{Deployment, PromotionRef, Trigger},
    pipeline::{Env, Pipeline},
    version::Version,
};
use crate::harness::TestContext;

pub struct Observations {
    /// The commits added to `main`, oldest first.
    pub commits: Vec<ObservedCommit>,
    /// When the invocation began that caused the latest step.
    pub invocation_started_at: Timestamp,
    /// The `invocation_started_at` of each pull request, by number.
    pull_request_times: BTreeMap<u64, Timestamp>,
    head: String,
    envs: BTreeMap<&'static str, ObservedEnv>,
}

pub struct ObservedCommit {
    pub commit: Commit,
    /// The head of `main` before this commit.
    pub previous_head: String,
    pub paths: Vec<String>,
    pub is_from_pull_request: bool,
}

pub struct ObservedEnv {
    /// None while the environment does not exist.
    pub status: Option<EnvironmentStatus>,
    pub is_prune_enabled: bool,
    /// Oldest first.
    pub promotions: Vec<PromotionView>,
    /// The file that promotions edit, on `main`. `edits` lists every change to it.
    pub file_text: String,
    pub edits: Vec<FileEdit>,
    /// The version in Git or in the application's source. `deployments` lists every change to it.
    pub specified_version: Version,
    pub deployments: Vec<Deployment>,
    /// When the promotion of each request ended, by request ID. It outlives a deletion.
    pub request_end_times: BTreeMap<String, Timestamp>,
    pub last_auto_rollback_at: Option<Timestamp>,
    /// The application's live manifests. `version_history` lists its versions in order.
    pub live_manifests: String,
    pub live_version: Version,
    pub version_history: Vec<Version>,
    /// The versions that the application has run without an injected fault.
    pub healthy_versions: BTreeSet<Version>,
    /// Recorded only in a pipeline with gates.
    healthy_periods: Vec<HealthyPeriod>,
}

/// A period in which Argo CD reported the application as `Healthy`.
struct HealthyPeriod {
    version: Version,
    started_at: Timestamp,
    ended_at: Option<Timestamp>,
}

pub struct FileEdit {
    pub commit: String,
    pub before: String,
    pub after: String,
    /// None if the commit's message names no promotion of this environment.
    pub promotion: Option<PromotionRef>,
}

impl Observations {
    pub fn new(context: &TestContext, pipeline: &Pipeline) -> Self {
        let version = pipeline.first_version;
        let env = |env: &Env| ObservedEnv {
            status: None,
            is_prune_enabled: env.is_prune_enabled,
            promotions: Vec::new(),
            file_text: context.repo.read_file("main", &env.get_file_path()),
            edits: Vec::new(),
            specified_version: version,
            deployments: Vec::new(),
            request_end_times: BTreeMap::new(),
            last_auto_rollback_at: None,
            healthy_periods: Vec::new(),
            live_manifests: context.argocd.get_live_manifests(&env.get_app_name()),
            live_version: version,
            version_history: vec![version],
            healthy_versions: [version].into(),
        };
        let envs = pipeline.envs.iter().map(|config| (config.instance, env(config))).collect();
        Self {
            commits: Vec::new(),
            invocation_started_at: context.clock.now(),
            pull_request_times: BTreeMap::new(),
            head: context.repo.get_head("main"),
            envs,
        }
    }

    /// Returns every instance of `env`. An environment without instances has one.
    pub fn list_instances<'a>(&'a self, pipeline: &Pipeline, env: &str) -> Vec<&'a ObservedEnv> {
        let instances = pipeline.envs.iter().filter(|other| other.name == env);
        instances.map(|other| self.get_env(other.instance)).collect()
    }

    /// `name` is that of an instance, or of an environment to get its first instance.
    pub fn get_env(&self, name: &str) -> &ObservedEnv {
        &self.envs[name]
    }

    /// Returns whether anything changed. Reading a status is expensive, so it is done only for
    /// environments that satisfy `may_have_changed`.
    pub async fn refresh(
        &mut self,
        context: &TestContext,
        pipeline: &Pipeline,
        may_have_changed: impl Fn(&Env) -> bool,
    ) -> bool {
        let mut has_changed = self.refresh_git(context, pipeline);
        for env in &pipeline.envs {
            let observed = self.envs.get_mut(env.instance).unwrap();
            if may_have_changed(env) {
                observed.refresh_status(context, env).await;
                has_changed = true;
            }
            if !env.writes_git {
                has_changed |= observed.refresh_source(context, env, self.invocation_started_at);
            }
            has_changed |= observed.refresh_cluster(context, pipeline, env);
            if pipeline.has_gates && env.upstreams.is_empty() {
                observed.refresh_healthy_periods(context, env);
            }
        }
        has_changed
    }

    fn refresh_git(&mut self, context: &TestContext, pipeline: &Pipeline) -> bool {
        let repo = &context.repo;
        let pull_requests = repo.list_pull_requests();
        for pull_request in &pull_requests {
            self.pull_request_times
                .entry(pull_request.number)
                .or_insert(self.invocation_started_at);
        }
        let head = context.repo.get_head("main");
        if head == self.head {
            return false;
        }
        let commits = repo.list_commits(&format!("{}..{head}", self.head));
        assert!(!commits.is_empty(), "main was force-pushed back to {head}");
        for commit in commits.into_iter().rev() {
            let paths = repo.run_git(&["diff-tree", "-r", "--name-only", &self.head, &commit.id]);
            let paths: Vec<String> = paths.lines().map(str::to_owned).collect();
            let merged = pull_requests.iter().find(|pull_request| {
                    matches!(&pull_request.state, PullState::Merged { commit: id, .. } if *id == commit.id)
                });
            for env in pipeline.envs.iter().filter(|env| paths.contains(&env.get_file_path())) {
                let observed = self.envs.get_mut(env.instance).unwrap();
                let after = repo.read_file(&commit.id, &env.get_file_path());
                let promotion = PromotionRef::from_commit_message(&commit.message, env);
                let decided_at = merged.map_or(self.invocation_started_at, |pull_request| {
                    self.pull_request_times[&pull_request.number]
                });
                let version = Version::from_text(&after);
                observed.record_deployment(context, version, promotion.clone(), decided_at);
                observed.edits.push(FileEdit {
                    commit: commit.id.clone(),
                    before: std::mem::replace(&mut observed.file_text, after.clone()),
                    after,
                    promotion,
                });
            }
            let previous_head = std::mem::replace(&mut self.head, commit.id.clone());
            let is_from_pull_request = merged.is_some();
            self.commits.push(ObservedCommit {
                commit,
                previous_head,
                paths,
                is_from_pull_request,
            });
        }
        true
    }
}

impl ObservedEnv {
    pub fn get_current_version(&self) -> Option<Version> {
        self.status.as_ref()?.current_state.as_ref().map(Version::from_state)
    }

    pub fn find_promotion(&self, name: &str) -> Option<&PromotionView> {
        self.promotions.iter().find(|promotion| promotion.metadata.name.as_str() == name)
    }

    /// Whether a user made the last edit of `file_text`, which may prevent a `Healthy` status.
    pub fn is_manually_edited(&self) -> bool {
        self.edits.last().is_some_and(|edit| edit.promotion.is_none())
    }

    pub fn has_unfinished_promotion(&self) -> bool {
        self.status.as_ref().is_some_and(|status| !status.promotions.is_empty())
    }

    pub fn is_held(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.hold.is_some())
    }

    /// The deployments that are not a user's commit.
    pub fn iter_promoted(&self) -> impl Iterator<Item = &Deployment> {
        self.deployments.iter().filter(|deployment| deployment.promotion.is_some())
    }

    /// The longest period before `time` in which `version` was continuously `Healthy`.
    pub fn get_longest_soak(&self, version: Version, time: Timestamp) -> SignedDuration {
        let periods = self.healthy_periods.iter().filter(|period| period.version == version);
        periods
            .map(|period| {
                period.started_at.duration_until(period.ended_at.unwrap_or(time).min(time))
            })
            .max()
            .unwrap_or_default()
    }

    fn record_deployment(
        &mut self,
        context: &TestContext,
        after: Version,
        promotion: Option<PromotionRef>,
        decided_at: Timestamp,
    ) {
        let before = std::mem::replace(&mut self.specified_version, after);
        if before != after {
            let written_at = context.clock.now();
            self.deployments.push(Deployment { before, after, promotion, decided_at, written_at });
        }
    }

    /// A patch has no message, so it is attributed to the last started promotion of its version.
    fn refresh_source(&mut self, context: &TestContext, env: &Env, decided_at: Timestamp) -> bool {
        let spec = context.argocd.get_app(&env.get_app_name())["spec"].to_string();
        let version = Version::try_from_text(&spec);
        let Some(version) = version.filter(|version| *version != self.specified_version) else {
            return false;
        };
        let promotion = self.promotions.iter().rfind(|promotion| {
            promotion.status.progress.times.started.is_some()
                && Version::from_text(&promotion.status.summary) == version
        });
        // A late patch can outlive its environment. Without a promotion, no gate is waived.
        let promotion = PromotionRef {
            name: promotion.map_or_default(|promotion| promotion.metadata.name.to_string()),
            trigger: Trigger::from_reason(
                promotion.and_then(|promotion| promotion.status.progress.reason.as_deref()),
            ),
        };
        self.record_deployment(context, version, Some(promotion), decided_at);
        true
    }

    fn refresh_healthy_periods(&mut self, context: &TestContext, env: &Env) {
        let app = context.argocd.get_app(&env.get_app_name());
        let healthy = (app["status"]["health"]["status"] == "Healthy").then_some(self.live_version);
        let ongoing = self.healthy_periods.last_mut().filter(|period| period.ended_at.is_none());
        if ongoing.as_ref().map(|period| period.version) != healthy {
            let now = context.clock.now();
            ongoing.into_iter().for_each(|period| period.ended_at = Some(now));
            self.healthy_periods.extend(healthy.map(|version| HealthyPeriod {
                version,
                started_at: now,
                ended_at: None,
            }));
        }
    }

    fn refresh_cluster(&mut self, context: &TestContext, pipeline: &Pipeline, env: &Env) -> bool {
        let manifests = context.argocd.get_live_manifests(&env.get_app_name());
        if manifests == self.live_manifests {
            return false;
        }
        self.live_version = Version::from_text(&manifests);
        self.live_manifests = manifests;
        self.version_history.push(self.live_version);
        self.version_history.dedup();
        self.healthy_versions
            .extend(pipeline.get_fault(self.live_version).is_none().then_some(self.live_version));
        true
    }

    async fn refresh_status(&mut self, context: &TestContext, env: &Env) {
        let request =
            json!({"command": "get", "kind": "Environment", "namespace": "shop", "name": env.name});
        let view: Option<EnvironmentView> = match context.send_command(request).await {
            Ok(view) => Some(serde_json::from_value(view).unwrap()),
            Err(error) if error.code == ErrorCode::NotFound => None,
            Err(error) => panic!("{error:?}"),
        };
        if let Some(view) = &view {
            let mechanisms = view.spec.promotion_mechanisms.merge_all_parts();
            self.is_prune_enabled = mechanisms.app_updates[0].prune == Some(true);
        }
        let status = view.map(|view| view.status);
        if status != self.status {
            self.promotions = context.list_promotions(&env.id()).await;
        }
        for progress in self.promotions.iter().map(|promotion| &promotion.status.progress) {
            match (Trigger::from_reason(progress.reason.as_deref()), progress.times.ended) {
                (Trigger::Request(id), Some(ended_at)) => {
                    self.request_end_times.insert(id, ended_at);
                }
                (Trigger::AutoRollback, _) => {
                    self.last_auto_rollback_at = Some(progress.times.created);
                }
                _ => {}
            }
        }
        self.status = status;
    }
}
