//! Tests the built `towpath` with CNCF distribution and Gitea, triggered by their real webhooks.
//! Argo CD is a fake that deploys the output of the real `kustomize`.

use std::{path::Path, time::Duration};

use fakes::{
    argocd,
    argocd::{App, ArgoCd, ResolvedSource, build_git_source},
    git::MergeMethod,
    installation::Installation,
};
use jiff::Timestamp;
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    distribution,
    distribution::{Distribution, Options, build_isolated_command, run_command},
    gitea,
    gitea::{Gitea, GiteaRepo},
};

const PIPELINE: &str = include_str!("../../examples/quickstart/pipeline.yaml");
const CONNECTIONS: &str = include_str!("../../examples/quickstart/connections.yaml");
const SECRET: &str = "hook-secret-marked";
const IMAGE: &str = "acme/api";
const ENVIRONMENTS: [&str; 3] = ["test", "stage", "prod"];

struct Scenario<'a> {
    towpath: Installation,
    registry: Distribution,
    repo: GiteaRepo<'a>,
    argocd: ArgoCd,
}

/// Emulates Argo CD's repo server: fetch, check out and build.
fn resolve_source(
    work_directory: &Path,
    remote: &str,
    source: &Value,
) -> Result<ResolvedSource, String> {
    let run_git = |arguments: &[&str]| {
        run_command(build_isolated_command("git", work_directory).args(arguments))
    };
    run_git(&["init", "--quiet"]);
    let branch = source["targetRevision"].as_str().unwrap();
    let is_commit = branch.len() == 40;
    if !is_commit && run_git(&["ls-remote", remote, branch]).is_empty() {
        return Err(format!("unable to resolve '{branch}' to a commit SHA"));
    }
    run_git(&["fetch", "--quiet", remote, branch]);
    run_git(&["checkout", "--quiet", "FETCH_HEAD"]);
    // For a source without a path, only the revision is resolved.
    let run_kustomize = |path| {
        run_command(build_isolated_command("kustomize", work_directory).args(["build", path]))
    };
    let manifests = source["path"].as_str().map_or_default(run_kustomize);
    Ok(ResolvedSource { revision: run_git(&["rev-parse", "HEAD"]), manifests })
}

impl<'a> Scenario<'a> {
    async fn start(gitea: &'a Gitea) -> Self {
        let mut towpath = Installation::new(env!("CARGO_BIN_EXE_towpath"));
        let notify = Some((towpath.get_webhook_url("registry"), SECRET.to_owned()));
        let registry = Distribution::start(Options {
            require_login: true,
            webhook: notify,
            ..Options::default()
        });
        let image = registry.get_repo_url(IMAGE);
        let pod = format!(
            "apiVersion: v1\nkind: Pod\nmetadata:\n  name: api\nspec:\n  containers:\n  - name: api\n    image: {image}\n"
        );
        let overlays = ENVIRONMENTS.map(|name| format!("env/{name}/kustomization.yaml"));
        let mut files =
            vec![("base/kustomization.yaml", "resources: [pod.yaml]\n"), ("base/pod.yaml", &pod)];
        files.extend(
            overlays.iter().map(|path| (&**path, "# An overlay.\nresources:\n  - ../../base\n")),
        );
        let repo = gitea.create_repo("config", &files).await;
        repo.add_webhook(&towpath.get_webhook_url("github"), SECRET).await;

        let work_directory = TempDir::new().unwrap();
        let remote = repo.url().replace("://", &format!("://{}:{}@", gitea::USER, gitea.token));
        let argocd = ArgoCd::start(
            move |source| resolve_source(work_directory.path(), &remote, source),
            Timestamp::now,
        )
        .await;
        argocd.run_in_background(Duration::from_millis(200));

        let login =
            serde_json::json!({"username": distribution::USER, "password": distribution::PASSWORD})
                .to_string();
        for (name, value) in [
            ("GIT_TOKEN", &*gitea.token),
            ("ARGOCD_TOKEN", argocd::TOKEN),
            ("WEBHOOK_SECRET", SECRET),
            ("REGISTRY_LOGIN", &login),
        ] {
            towpath.set_env_var(name, value);
        }
        // Nothing here may depend on the poll.
        towpath.start_server(&["--poll-interval=1000h"]);
        let connections = CONNECTIONS
            .replace("https://github.com/acme", &format!("{}/acme\n  provider: gitea", gitea.url))
            .replace("sender: github", "sender: gitea")
            .replace("https://argocd.acme.example", &argocd.server().url());
        towpath.apply_manifests(&format!(
            "{connections}---\napiVersion: towpath/v1alpha1\nkind: Connection\nmetadata: {{name: registry}}\n\
             spec: {{type: image, url: '{}', authSecret: {{env: REGISTRY_LOGIN}}}}\n",
            registry.get_host()
        ));
        Self { towpath, registry, repo, argocd }
    }

    fn add_app(&self, name: &str, branch: &str, path: &str) {
        let source = build_git_source(&self.repo.url(), branch, path);
        self.argocd.add_app(
            App::new(&format!("argocd/shop-{name}"), source).authorize(&format!("shop/{name}")),
        );
    }

    fn apply_manifests(&self, manifests: &str) {
        let localized = manifests
            .replace("ghcr.io", self.registry.get_host())
            .replace("https://github.com", &self.repo.gitea.url);
        self.towpath.apply_manifests(&localized);
    }

    fn assert_deployed(&self, name: &str, tag: &str, digest: &str) {
        self.towpath.wait_until_healthy(&format!("shop/{name}"), tag);
        let deployed = self.argocd.get_live_manifests(&format!("argocd/shop-{name}"));
        let image = format!("image: {}:{tag}@{digest}", self.registry.get_repo_url(IMAGE));
        assert!(deployed.contains(&image), "{deployed}");
    }

    fn list_commit_subjects(&self, branch: &str) -> Vec<String> {
        let log = self.repo.with_clone(|clone| clone.list_commits(branch));
        log.iter()
            .rev()
            .skip(1)
            .map(|commit| commit.message.lines().next().unwrap().to_owned())
            .collect()
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn image_push_is_promoted_to_prod_and_rollback_sets_hold() {
    let gitea = Gitea::start().await;
    let scenario = Scenario::start(&gitea).await;
    let towpath = &scenario.towpath;
    ENVIRONMENTS.iter().for_each(|name| scenario.add_app(name, "main", &format!("env/{name}")));
    scenario.apply_manifests(PIPELINE);

    let old_digest = scenario.registry.push_image(IMAGE, "1.4.0");
    scenario.assert_deployed("stage", "1.4.0", &old_digest);
    assert_eq!(towpath.get_status("shop/prod")["currentState"], Value::Null);
    towpath.run_command("promote shop/prod --version 1.4.0 --wait");
    scenario.assert_deployed("prod", "1.4.0", &old_digest);

    let index_digest =
        scenario.registry.push_platforms(IMAGE, "1.5.0", &["linux/amd64", "linux/arm64"]);
    scenario.assert_deployed("stage", "1.5.0", &index_digest);
    towpath.run_command("promote shop/stage --version 1.4.0 --wait");
    let fixed_digest = scenario.registry.push_image(IMAGE, "1.5.1");
    scenario.assert_deployed("test", "1.5.1", &fixed_digest);
    towpath.run_command("refresh shop/stage --wait");
    scenario.assert_deployed("stage", "1.4.0", &old_digest);
    towpath.run_command("resume shop/stage");
    scenario.assert_deployed("stage", "1.5.1", &fixed_digest);

    assert_eq!(
        scenario.list_commit_subjects("main"),
        [
            "shop/test: api 1.4.0",
            "shop/stage: api 1.4.0",
            "shop/prod: api 1.4.0",
            "shop/test: api 1.4.0 → 1.5.0",
            "shop/stage: api 1.4.0 → 1.5.0",
            "shop/stage: roll back api 1.5.0 → 1.4.0",
            "shop/test: api 1.5.0 → 1.5.1",
            "shop/stage: api 1.4.0 → 1.5.1",
        ]
    );
    scenario.repo.run_fsck();

    // A release can be traced through the log by its state ID.
    let log = towpath.read_log();
    let state = towpath.get_status("shop/prod")["currentState"]["id"].take();
    let lines = log
        .lines()
        .filter(|line| line.contains(&state.as_str().unwrap()[..12]) && line.contains("shop/test"));
    let steps = [
        "state derived",
        "promotion created",
        "committed",
        "sync requested",
        "promotion ended",
        "Healthy",
    ];
    let mut lines = lines.peekable();
    for step in steps {
        while lines.next_if(|line| !line.contains(step)).is_some() {}
        assert!(lines.peek().is_some(), "{step} is missing from {log}");
    }
    assert!(log.contains("webhook received"));
    for secret in [SECRET, &gitea.token, distribution::PASSWORD, argocd::TOKEN] {
        assert!(!log.contains(secret));
    }
}

const RENDERED_BY_PULL_REQUEST: &str = "
apiVersion: towpath/v1alpha1
kind: Environment
metadata: {namespace: shop, name: test}
spec:
  subscriptions:
    repos:
      git: [{repoURL: 'https://github.com/acme/config.git', branch: main}]
      images: [{repoURL: 'ghcr.io/acme/api'}]
  promotionMechanisms:
    gitRepoUpdates:
      - {repoURL: 'https://github.com/acme/config.git', writeBranch: env/test, bookkeeper: {}}
  verification: {assumeHealthy: true}
---
apiVersion: towpath/v1alpha1
kind: Environment
metadata: {namespace: shop, name: prod}
spec:
  subscriptions:
    upstreamEnvs: [{name: test}]
  promotionMechanisms:
    gitRepoUpdates:
      - repoURL: 'https://github.com/acme/config.git'
        writeBranch: live
        pullRequest: {}
        kustomize: {images: [{image: 'ghcr.io/acme/api', path: env/prod}]}
    argoCDAppUpdates: [{appName: shop-prod, appNamespace: argocd}]
---
{apiVersion: towpath/v1alpha1, kind: PromotionPolicy, metadata: {namespace: shop, name: test}, environment: test, enableAutoPromotion: true}
";

#[tokio::test(flavor = "multi_thread")]
async fn git_push_is_rendered_and_promoted_by_pull_request() {
    let gitea = Gitea::start().await;
    let scenario = Scenario::start(&gitea).await;
    let towpath = &scenario.towpath;
    scenario.repo.with_clone(|clone| clone.set_branch("live", "main"));
    scenario.repo.protect_branch("live").await;
    scenario.add_app("prod", "live", "env/prod");
    let digest = scenario.registry.push_image(IMAGE, "1.0.0");
    scenario.apply_manifests(RENDERED_BY_PULL_REQUEST);
    towpath.wait_until_healthy("shop/test", "1.0.0");

    let kustomization = "resources: [pod.yaml]\ncommonAnnotations: {owner: shop}\n";
    let commit_id = scenario.repo.with_clone(|clone| {
        clone.commit("main", "Name the owner", &[("base/kustomization.yaml", kustomization)])
    });
    towpath.wait_until_healthy("shop/test", &commit_id);
    let rendered =
        scenario.repo.with_clone(|clone| clone.read_file("env/test", "app/api-pod.yaml"));
    assert!(rendered.contains("owner: shop") && rendered.contains(&digest), "{rendered}");

    assert!(
        towpath
            .run_command(&format!("diff shop/prod --version {commit_id}"))
            .contains("+commonAnnotations")
    );
    towpath.run_command(&format!("promote shop/prod --version {commit_id}"));
    towpath.wait_until("the pull request is open", |towpath| {
        towpath.get_status("shop/prod")["waiting"].to_string().contains("/pulls/1")
    });
    scenario.repo.merge_pull_request(1, MergeMethod::Squash).await;
    scenario.assert_deployed("prod", "1.0.0", &digest);
    assert!(scenario.argocd.get_live_manifests("argocd/shop-prod").contains("owner: shop"));
    assert!(
        towpath.run_json_command("get deliveries").to_string().contains("\"matched\":[\"pull:")
    );
    for command in ["audit", "audit -o csv"] {
        let output = towpath.run_command(command);
        assert!(output.contains("/pulls/1 (merged by acme)"), "{output}");
    }
    scenario.repo.run_fsck();
}
