//! The three simulated environments, configured from the seed, and their releases.

use std::collections::BTreeMap;

use fakes::argocd::AppFault;
use fastrand::Rng;
use jiff::SignedDuration;

use super::version::{Tag, Version};
use crate::harness::{Backend, TestContext, samples::*};

/// Start and end of the freeze in a pipeline with gates, early in the first fault phase.
pub const FREEZE_WINDOW: [&str; 2] = ["09:01", "09:03"];
pub const SOAK_DURATION: SignedDuration = SignedDuration::from_secs(30);
const INSTANCES: [&str; 2] = ["prod", "prod-east"];
const WORKER_IMAGE: &str = "$REGISTRY/shop/worker";

pub struct Release {
    pub digest: String,
    pub is_tagged: bool,
    /// The fault of every application that deploys this release. Only api releases have one.
    pub fault: Option<AppFault>,
}

/// An environment with instances has one `Env` for each of them.
#[derive(Debug, Clone, Default)]
pub struct Env {
    pub name: &'static str,
    /// The name of the directory and the application. Equal to `name` for the first instance.
    pub instance: &'static str,
    pub has_instances: bool,
    pub upstreams: &'static [&'static str],
    /// Whether the policy has `upstreams: all` rather than `any`.
    pub needs_all_upstreams: bool,
    pub is_automatic: bool,
    /// If false, promotions patch the application's source.
    pub writes_git: bool,
    /// Whether Git updates edit Helm values instead of a kustomization.
    pub uses_helm: bool,
    pub uses_pull_requests: bool,
    pub has_worker: bool,
    pub has_auto_sync: bool,
    pub has_auto_rollback: bool,
    /// The field that `apply_env` changes.
    pub is_prune_enabled: bool,
    pub has_soak: bool,
    pub needs_approval: bool,
}

impl Env {
    pub fn id(&self) -> String {
        format!("shop/{}", self.name)
    }

    pub fn get_app_name(&self) -> String {
        format!("argocd/{}", self.instance)
    }

    pub fn get_file_path(&self) -> String {
        format!("env/{}/{}", self.instance, self.get_file_name())
    }

    fn get_file_name(&self) -> &'static str {
        if self.uses_helm { "values.yaml" } else { "kustomization.yaml" }
    }

    /// Whether as many upstreams as the policy requires satisfy `predicate`.
    pub fn is_satisfied_by_upstreams(&self, predicate: impl Fn(&str) -> bool) -> bool {
        let match_count = self.upstreams.iter().filter(|name| predicate(name)).count();
        match_count == self.upstreams.len() || (match_count > 0 && !self.needs_all_upstreams)
    }

    pub fn format_manifests(&self) -> String {
        let quorum = if self.needs_all_upstreams { "all" } else { "any" };
        let policy_fields = [
            (self.has_soak, format!("soak: {SOAK_DURATION:#}\n")),
            (self.needs_approval, "approvals: 1\n".into()),
            (self.has_auto_rollback, "autoRollback: true\nhealthDeadline: 5m\n".into()),
            (self.upstreams.len() > 1, format!("upstreams: {quorum}\n")),
        ];
        let policy_fields: String = policy_fields
            .into_iter()
            .filter_map(|(is_enabled, text)| is_enabled.then_some(text))
            .collect();
        format_environment(&self.id(), &self.format_subscriptions(), &self.format_mechanisms())
            + &format_policy(&self.id(), self.is_automatic)
            + &policy_fields
    }

    /// Returns the comma-separated results of `format_item` for the URL of each image.
    fn format_images(&self, format_item: impl Fn(&str) -> String) -> String {
        let images = ["$IMAGE"].into_iter().chain(self.has_worker.then_some(WORKER_IMAGE));
        images.map(format_item).collect::<Vec<_>>().join(", ")
    }

    fn format_subscriptions(&self) -> String {
        if self.upstreams.is_empty() {
            let images = self.format_images(|image| format!("{{repoURL: {image}}}"));
            return format!("{{repos: {{images: [{images}]}}}}");
        }
        let names: Vec<_> = self.upstreams.iter().map(|name| format!("{{name: {name}}}")).collect();
        format!("{{upstreamEnvs: [{}]}}", names.join(", "))
    }

    fn format_mechanisms(&self) -> String {
        let name = if self.has_instances { "{instance}" } else { self.name };
        let app =
            format!("prune: {}, appName: '{name}', appNamespace: argocd", self.is_prune_enabled);
        if !self.writes_git {
            let images = self.format_images(str::to_owned);
            return format!(
                "argoCDAppUpdates: [{{{app}, sourceUpdates: [{{repoURL: $REPO, kustomize: {{images: [{images}]}}}}]}}]"
            );
        }
        let images = self.format_images(|image| {
            if !self.uses_helm {
                return format!("{{image: {image}, path: 'env/{name}'}}");
            }
            let key = if image == WORKER_IMAGE { "worker" } else { "api" };
            let fields = format!("image: {image}, valuesFilePath: 'env/{name}/values.yaml'");
            format!(
                "{{{fields}, key: {key}.tag, value: Tag}}, {{{fields}, key: {key}.digest, value: Digest}}"
            )
        });
        let tool = if self.uses_helm { "helm" } else { "kustomize" };
        let pull_request = if self.uses_pull_requests { "pullRequest: {}, " } else { "" };
        let updates = format!(
            "gitRepoUpdates: [{{repoURL: $REPO, writeBranch: main, {pull_request}{tool}: {{images: [{images}]}}}}], argoCDAppUpdates: [{{{app}}}]"
        );
        match self.has_instances {
            true => format!("instanced: {{instances: {INSTANCES:?}, maxParallel: 1, {updates}}}"),
            false => updates,
        }
    }
}

pub struct Pipeline {
    pub envs: Vec<Env>,
    pub has_gates: bool,
    /// What every application initially runs.
    pub first_version: Version,
    pub releases: BTreeMap<Tag, Release>,
}

impl Pipeline {
    /// No manifest is applied yet.
    pub fn new(context: &TestContext, rng: &mut Rng, backend: Backend, has_gates: bool) -> Self {
        let has_worker = rng.u8(..3) == 0;
        let first_version =
            Version { api: Tag::FIRST_API, worker: has_worker.then_some(Tag::FIRST_WORKER) };
        let envs = sample_envs(rng, backend, has_gates, has_worker);
        let mut pipeline = Self { envs, has_gates, first_version, releases: BTreeMap::new() };

        let mut kustomization = format!("{KUSTOMIZATION}images:\n");
        let mut values = "# Owned by the shop team.\nreplicas:   2\n".to_owned();
        for tag in first_version.iter_tags() {
            pipeline.publish_release(context, tag);
            let name = tag.get_artifact_name();
            let digest = &pipeline.releases[&tag].digest;
            kustomization += &context.expand_placeholders(&format!(
                "-   name: $REGISTRY/shop/{name}  # Set by the pipeline.\n    newTag: '{tag}'\n    digest: {digest}\n"
            ));
            values += &format!(
                "{name}:\n    tag: '{tag}'  # Set by the pipeline.\n    digest: {digest}\n"
            );
        }
        for env in &pipeline.envs {
            let text = if env.uses_helm { &values } else { &kustomization };
            context.repo.commit("main", "Pin the images", &[(&env.get_file_path(), text)]);
        }
        for env in &pipeline.envs {
            let app = context.build_app(env.instance).authorize(&env.id());
            context.argocd.add_deployed_app(if env.has_auto_sync {
                app.with_auto_sync()
            } else {
                app
            });
        }
        pipeline
    }

    pub fn format_manifests(&self) -> String {
        let [from, to] = FREEZE_WINDOW;
        let freeze = format_resource(
            "Freeze",
            "simulation",
            &format!("{{from: '{from}', to: '{to}', timeZone: UTC}}"),
        );
        self.envs
            .iter()
            .filter(|env| env.instance == env.name)
            .map(Env::format_manifests)
            .chain(self.has_gates.then_some(freeze))
            .collect()
    }

    pub fn get_latest_version(&self) -> Version {
        let find_latest =
            |is_api| self.releases.keys().copied().rfind(|tag| tag.is_api() == is_api);
        Version { api: find_latest(true).unwrap(), worker: find_latest(false) }
    }

    pub fn get_fault(&self, version: Version) -> Option<AppFault> {
        self.releases[&version.api].fault
    }

    pub fn publish_release(&mut self, context: &TestContext, tag: Tag) {
        let digest = context.registry.publish_image(&tag.get_repository(), &tag.to_string());
        self.releases.insert(tag, Release { digest, fault: None, is_tagged: true });
    }

    /// `tag` must not be `Tag::FIRST_API`, which stays in the files of a patched application.
    pub fn inject_fault(&mut self, context: &TestContext, tag: Tag, fault: AppFault) {
        context.argocd.inject_fault(&tag.to_string(), fault);
        self.releases.get_mut(&tag).unwrap().fault = Some(fault);
    }

    /// `file` with its tags and digests set to those of `version`, and no other byte changed.
    pub fn replace_version(&self, file: &str, version: Version) -> String {
        let changes = Version::from_text(file).iter_tags().zip(version.iter_tags());
        changes.fold(file.to_owned(), |file, (old_tag, tag)| {
            file.replace(&old_tag.to_string(), &tag.to_string())
                .replace(&self.releases[&old_tag].digest, &self.releases[&tag].digest)
        })
    }
}

fn sample_envs(rng: &mut Rng, backend: Backend, has_gates: bool, has_worker: bool) -> Vec<Env> {
    let mut sample_env = |name, upstreams| Env {
        name,
        instance: name,
        uses_helm: rng.u8(..4) == 0,
        upstreams,
        is_automatic: true,
        writes_git: true,
        has_worker,
        has_auto_sync: rng.u8(..3) == 0,
        has_auto_rollback: rng.u8(..4) == 0,
        ..Env::default()
    };
    let test = sample_env("test", &[]);
    let stage = Env { has_soak: has_gates, ..sample_env("stage", &["test"]) };
    let prod = sample_env("prod", &[]);
    // When prod also subscribes to test, it shares commits with stage.
    let upstreams = rng.choice([&["test"][..], &["stage"], &["test", "stage"]]).unwrap();
    let writes_git = rng.u8(..3) > 0;
    let prod = Env {
        upstreams,
        needs_all_upstreams: upstreams.len() > 1 && rng.bool(),
        is_automatic: rng.u8(..3) > 0,
        writes_git,
        uses_pull_requests: writes_git && backend == Backend::GitHub && rng.u8(..3) > 0,
        uses_helm: writes_git && prod.uses_helm,
        has_instances: writes_git && rng.u8(..3) == 0,
        needs_approval: has_gates,
        ..prod
    };
    let second_instance =
        prod.has_instances.then(|| Env { instance: INSTANCES[1], ..prod.clone() });
    [test, stage, prod].into_iter().chain(second_instance).collect()
}
