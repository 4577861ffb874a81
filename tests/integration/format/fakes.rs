//! The external services of the `in-flight` fixture.

use std::collections::BTreeMap;

use fakes::{
    argocd,
    argocd::{ArgoCd, create_git_resolver},
    chart_index::ChartIndex,
    git::{GitServer, Repo},
    github::GitHub,
    registry::{Auth, Registry},
    webhook_sink::WebhookSink,
};
use jiff::Timestamp;

use crate::harness::{GIT_TOKEN, WEBHOOK_SECRET};

/// Stored IDs hash URLs, so the ports are fixed. They are below the ephemeral range.
const FIRST_PORT: u16 = 21801;
const GIT_REPOSITORIES: [&str; 5] =
    ["acme/config", "acme/source", "acme/offline", "acme/landed", "acme/rejected"];
pub const GITHUB_REPOSITORY: &str = "acme/reviewed";
pub const SIGNING_KEY: &str = "signing-key-marked";
/// The environment variables that the manifests reference.
pub const SECRETS: [(&str, &str); 5] = [
    ("GIT", GIT_TOKEN),
    ("GITHUB", GitHub::TOKEN),
    ("ARGOCD", argocd::TOKEN),
    ("HOOK", WEBHOOK_SECRET),
    ("SIGNING", SIGNING_KEY),
];

pub struct Fakes {
    pub git: GitServer,
    pub github: GitHub,
    pub registry: Registry,
    pub charts: ChartIndex,
    pub argocd: ArgoCd,
    pub inbox: WebhookSink,
    pub repositories: BTreeMap<&'static str, Repo>,
    /// Repository and tag, in publication order, which determines the digests.
    pub published_images: Vec<(String, String)>,
}

impl Fakes {
    /// Concurrent callers wait for `FIRST_PORT`, so they run one at a time.
    pub async fn start(clock: impl Fn() -> Timestamp + Send + 'static) -> Self {
        let git = GitServer::start_at(FIRST_PORT).await;
        git.require_token(GIT_TOKEN);
        let github = GitHub::start_at(FIRST_PORT + 1).await;
        let mut repositories =
            BTreeMap::from(GIT_REPOSITORIES.map(|name| (name, git.create_repo(name, &[]))));
        repositories.insert(GITHUB_REPOSITORY, github.create_repo(GITHUB_REPOSITORY, &[]));
        let resolver = create_git_resolver(
            repositories
                .values()
                .map(|repo| (repo.url(), repo.path().to_owned()))
                .collect::<Vec<_>>(),
        );
        let registry = Registry::start_at(FIRST_PORT + 2, Auth::Open).await;
        registry.publish_chart("charts/cache", "1.0.0", b"cache");
        let charts = ChartIndex::start_at(FIRST_PORT + 3).await;
        charts.publish_chart("shop", "1.0.0", b"shop");
        Self {
            git,
            github,
            registry,
            charts,
            argocd: ArgoCd::start_at(FIRST_PORT + 4, resolver, clock).await,
            inbox: WebhookSink::start_at(FIRST_PORT + 5).await,
            repositories,
            published_images: Vec::new(),
        }
    }

    /// Returns the digest.
    pub fn publish_image(&mut self, repository: &str, tag: &str) -> String {
        self.published_images.push((repository.to_owned(), tag.to_owned()));
        self.registry.publish_image(repository, tag)
    }

    pub fn expand_placeholders(&self, text: &str) -> String {
        text.replace("$GITHUB", &self.github.url())
            .replace("$GIT", &self.git.url())
            .replace("$REGISTRY", &self.registry.host())
            .replace("$CHARTS", &self.charts.url())
            .replace("$ARGOCD", &self.argocd.server().url())
            .replace("$INBOX", &self.inbox.server().url())
    }
}
