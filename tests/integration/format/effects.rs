//! Lists what the engine did between two points in time, as Git, Argo CD and the promotion list show it.

use std::collections::BTreeMap;

use super::{
    fakes::{Fakes, GITHUB_REPOSITORY},
    virtual_engine::{VirtualEngine, get_qualified_name},
};

pub struct EffectTracker<'a> {
    fakes: &'a Fakes,
    engine: &'a VirtualEngine<'a>,
    /// The description of each effect observed so far, by a unique ID.
    observed: BTreeMap<String, String>,
}

impl<'a> EffectTracker<'a> {
    pub async fn new(fakes: &'a Fakes, engine: &'a VirtualEngine<'a>) -> Self {
        let mut tracker = Self { fakes, engine, observed: BTreeMap::new() };
        tracker.take_effects().await;
        tracker
    }

    /// The effects since the last call, sorted. A repeated effect is listed once per occurrence.
    ///
    /// They are `commit REPOSITORY PATH`, `pull request NUMBER`, `patch APP`, `sync APP` and
    /// `promotion ENVIRONMENT`. Commits are listed per file, as batching depends on timing.
    pub async fn take_effects(&mut self) -> Vec<String> {
        let mut effects = self.list_git_effects();
        effects.extend(self.list_argocd_effects());
        for promotion in self.engine.list_resources("Promotion").await {
            let namespace = promotion["metadata"]["namespace"].as_str().unwrap();
            let environment = promotion["spec"]["environment"].as_str().unwrap();
            let description = format!("promotion {namespace}/{environment}");
            effects.insert(get_qualified_name(&promotion), description);
        }
        effects.retain(|id, _| !self.observed.contains_key(id));
        let mut descriptions: Vec<_> = effects.values().cloned().collect();
        descriptions.sort();
        self.observed.extend(effects);
        descriptions
    }

    pub async fn assert_effects(&mut self, step: &str, expected: &[&str]) {
        let mut expected = expected.to_vec();
        expected.sort_unstable();
        assert_eq!(self.take_effects().await, expected, "effects of step: {step}");
    }

    fn list_git_effects(&self) -> BTreeMap<String, String> {
        let mut effects = BTreeMap::new();
        for (name, repository) in &self.fakes.repositories {
            let log = repository.run_git(&["log", "--all", "--name-only", "--format=%x00%H"]);
            for commit in log.split('\0').skip(1) {
                let mut lines = commit.lines().filter(|line| !line.is_empty());
                let commit_id = lines.next().unwrap();
                let mut paths: Vec<_> = lines.collect();
                if paths.is_empty() {
                    paths.push("(empty)");
                }
                for path in paths {
                    effects.insert(format!("{commit_id} {path}"), format!("commit {name} {path}"));
                }
            }
        }
        for pull_request in self.fakes.repositories[GITHUB_REPOSITORY].list_pull_requests() {
            let description = format!("pull request {}", pull_request.number);
            effects.insert(description.clone(), description);
        }
        effects
    }

    fn list_argocd_effects(&self) -> BTreeMap<String, String> {
        let argocd = &self.fakes.argocd;
        let mut effects = BTreeMap::new();
        for name in argocd.list_app_names() {
            let spec = &argocd.get_app(&name)["spec"];
            effects.insert(format!("{name} {spec}"), format!("patch {name}"));
            for index in 0..argocd.count_sync_requests(&name) {
                effects.insert(format!("{name} sync {index}"), format!("sync {name}"));
            }
        }
        effects
    }
}
