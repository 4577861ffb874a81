//! Test utility: examples/quickstart, with fakes for its services and a built `towpath`.

use std::{path::Path, time::Duration};

use jiff::Timestamp;

use crate::{
    argocd,
    argocd::{App, ArgoCd, build_git_source, create_git_resolver},
    git::{GitServer, Repo},
    installation::Installation,
    registry::Registry,
};

pub const PIPELINE: &str = include_str!("../../../../examples/quickstart/pipeline.yaml");
pub const CONNECTIONS: &str = include_str!("../../../../examples/quickstart/connections.yaml");
pub const KUSTOMIZATION: &str = "resources:\n  - ../../base\n";
const ENVIRONMENTS: [&str; 3] = ["test", "stage", "prod"];
const SECRET: &str = "demo";
/// The repository name within the registry.
pub const IMAGE: &str = "acme/api";

/// Its commands block the calling thread, so the fakes need a multi-threaded runtime.
pub struct Quickstart {
    /// Its directory has pipeline.yaml and connections.yaml. Nothing is started or applied yet.
    pub towpath: Installation,
    pub registry: Registry,
    pub repo: Repo,
    pub argocd: ArgoCd,
    pub git: GitServer,
}

impl Quickstart {
    pub async fn new(program: impl AsRef<Path>) -> Self {
        Self::with_environments(program, ENVIRONMENTS).await
    }

    /// Creates a kustomization and an application for each of `names`.
    pub async fn with_environments<const N: usize>(
        program: impl AsRef<Path>,
        names: [&str; N],
    ) -> Self {
        let registry = Registry::start().await;
        let git = GitServer::start().await;
        git.require_token(SECRET);
        let paths = names.map(|name| format!("env/{name}/kustomization.yaml"));
        let repo =
            git.create_repo("acme/config", &paths.each_ref().map(|path| (&**path, KUSTOMIZATION)));
        let resolver = create_git_resolver([(repo.url(), repo.path().to_owned())]);
        let argocd = ArgoCd::start(resolver, Timestamp::now).await;
        for name in names {
            let source = build_git_source(&repo.url(), "main", &format!("env/{name}"));
            argocd.add_deployed_app(
                App::new(&format!("argocd/shop-{name}"), source).authorize(&format!("shop/{name}")),
            );
        }
        argocd.run_in_background(Duration::from_millis(200));

        let mut towpath = Installation::new(program);
        for (name, value) in
            [("GIT_TOKEN", SECRET), ("ARGOCD_TOKEN", argocd::TOKEN), ("WEBHOOK_SECRET", SECRET)]
        {
            towpath.set_env_var(name, value);
        }
        let quickstart = Self { towpath, registry, repo, argocd, git };
        for (file, text) in [("pipeline.yaml", PIPELINE), ("connections.yaml", CONNECTIONS)] {
            quickstart.towpath.write_file(file, &quickstart.replace_hosts(text));
        }
        quickstart
    }

    /// Replaces the quickstart's hosts in `text` with the addresses of the fakes.
    pub fn replace_hosts(&self, text: &str) -> String {
        text.replace("ghcr.io", &self.registry.host())
            .replace("https://github.com", &self.git.url())
            .replace("https://argocd.acme.example", &self.argocd.server().url())
    }

    /// Publishes `tag` of `IMAGE`, sends the registry webhook, and asserts a 202 response.
    pub async fn push_image(&self, tag: &str) {
        assert_eq!(self.try_push_image(tag).await.unwrap().status(), 202);
    }

    /// Publishes `tag` of `IMAGE`, and returns the response to the registry webhook.
    pub async fn try_push_image(&self, tag: &str) -> reqwest::Result<reqwest::Response> {
        self.registry.publish_image(IMAGE, tag);
        let client = reqwest::Client::builder().no_proxy().build()?;
        let webhook = client.post(self.towpath.get_webhook_url("registry")).bearer_auth(SECRET);
        webhook.body(self.registry.build_notification(IMAGE, tag)).send().await
    }
}
