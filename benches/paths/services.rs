//! Fake registry, Git host and Argo CD, and the manifests that reference them.

use std::{
    fs,
    ops::Range,
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use fakes::{
    Server, argocd,
    argocd::{App, ArgoCd, build_git_source, create_git_resolver},
    git::{GitServer, Repo},
    github::GitHub,
    registry::{NOTIFICATION_TYPE, Registry},
};
use towpath::model::{Message, Task};

use crate::{queue::Clock, samples};

pub const HOOK_HEADERS: [(&str, &str); 2] =
    [("authorization", "Bearer hook-secret"), ("content-type", NOTIFICATION_TYPE)];
pub const SECRETS: [(&str, &str); 3] =
    [("git", GitHub::TOKEN), ("argocd", argocd::TOKEN), ("receivers/hook", "hook-secret")];

/// Latency added to each round trip.
#[derive(Clone, Copy)]
pub struct Network {
    pub name: &'static str,
    pub service_latency: Duration,
    pub aws_latency: Duration,
}

pub const LOOPBACK: Network =
    Network { name: "loopback", service_latency: Duration::ZERO, aws_latency: Duration::ZERO };
pub const HIGH_LATENCY: Network = Network {
    name: "distant",
    service_latency: Duration::from_millis(30),
    aws_latency: Duration::from_millis(5),
};

pub enum Host {
    Plain(GitServer),
    GitHub(GitHub),
}

impl Host {
    pub async fn start_plain() -> Self {
        Self::Plain(GitServer::start().await)
    }

    pub fn server(&self) -> &Server {
        match self {
            Self::Plain(host) => host.server(),
            Self::GitHub(host) => host.server(),
        }
    }
}

/// Environment `n` is shop/e<n>. It writes env/e<n> of `main`, which argocd/e<n> reads.
pub struct FakeServices {
    pub host: Host,
    pub repo: Repo,
    pub registry: Registry,
    pub argocd: ArgoCd,
    pub clock: Clock,
    /// Random, so that image names differ between runs.
    image_prefix: String,
    version_counter: AtomicU32,
}

impl FakeServices {
    pub async fn new(host: Host, environment_count: usize) -> Self {
        let names = (0..environment_count).map(|n| format!("e{n}")).chain(["baseline".to_owned()]);
        let overlay = |name| {
            let text = format!("{}namespace: n{}\n", samples::KUSTOMIZATION, fastrand::u64(..));
            (format!("env/{name}/kustomization.yaml"), text)
        };
        let files: Vec<_> = names.map(overlay).collect();
        let files: Vec<_> = files.iter().map(|(path, text)| (&**path, &**text)).collect();
        let repo = match &host {
            Host::Plain(host) => host.create_repo("acme/config", &files),
            Host::GitHub(host) => host.create_repo("acme/config", &files),
        };
        let clock = Clock::default();
        let resolver = create_git_resolver([(repo.url(), repo.path().to_owned())]);
        let argocd_clock = clock.clone();
        Self {
            argocd: ArgoCd::start(resolver, move || argocd_clock.now()).await,
            registry: Registry::start().await,
            image_prefix: format!("team{}", fastrand::u32(..)),
            version_counter: fastrand::u32(..1000).into(),
            host,
            repo,
            clock,
        }
    }

    pub fn set_network(&self, network: Network) {
        for server in [self.host.server(), self.registry.server(), self.argocd.server()] {
            server.set_latency(network.service_latency);
        }
    }

    pub fn format_image_name(&self, image: usize) -> String {
        format!("{}/app{image}", self.image_prefix)
    }

    pub fn allocate_version(&self) -> String {
        format!("1.{}.0", self.version_counter.fetch_add(1, Ordering::Relaxed))
    }

    /// Pushes a new version of an image, and returns it with the registry's notification.
    pub fn publish_image(&self, image: usize) -> (String, Vec<u8>) {
        let image = self.format_image_name(image);
        let version = self.allocate_version();
        self.registry.publish_image(&image, &version);
        let notification = self.registry.build_notification(&image, &version);
        (version, notification)
    }

    pub fn add_unrelated_commit(&self) {
        let text = fastrand::u64(..).to_string();
        self.repo.commit("main", "Change something else", &[("env/baseline/notes", &text)]);
    }

    /// Reads the ref file directly, which is cheap enough to poll every millisecond.
    pub fn read_head(&self) -> String {
        fs::read_to_string(self.repo.path().join("refs/heads/main")).unwrap()
    }

    pub fn assert_written(&self, environment: usize, version: &str) {
        let text = self.repo.read_file("main", &format!("env/e{environment}/kustomization.yaml"));
        assert!(text.contains(version), "e{environment} is not at {version}");
    }

    /// Builds the Connections and the Receiver. `secret` maps a name in [`SECRETS`] to a reference.
    pub fn build_connections(&self, secret: impl Fn(&str) -> String) -> String {
        let provider = if matches!(self.host, Host::GitHub(_)) { "provider: github," } else { "" };
        let connection = |name: &str, server: &Server, extra_fields: &str| {
            let url = server.url();
            let secret = secret(name);
            let spec =
                format!("{{type: {name}, url: '{url}', {extra_fields} authSecret: {secret}}}");
            samples::format_resource("Connection", name, &spec)
        };
        let receiver = format!("{{sender: distribution, secret: {}}}", secret("receivers/hook"));
        connection("git", self.host.server(), provider)
            + &connection("argocd", self.argocd.server(), "")
            + &samples::format_resource("Receiver", "registry", &receiver)
    }

    pub fn is_commit_task(&self, message: &Message) -> bool {
        matches!(message, Message::Run(Task::CommitToBranch(branch)) if branch.repo.ends_with("acme/config"))
    }

    pub fn expand_placeholders(&self, manifests: String, image: usize) -> String {
        let image = self.registry.get_repo_url(&self.format_image_name(image));
        manifests.replace("$REPO", &self.repo.url()).replace("$IMAGE", &image)
    }

    /// Builds an environment that subscribes to `image` and has no automatic promotion.
    pub fn build_manual_environment(&self, n: usize, image: usize) -> String {
        let name = format!("shop/e{n}");
        let mechanisms = samples::format_kustomize_update(&format!("e{n}"));
        self.expand_placeholders(
            samples::format_environment(&name, samples::IMAGE_SUBSCRIPTION, &mechanisms),
            image,
        )
    }

    pub fn build_git_only_environment(&self, n: usize, image: usize) -> String {
        self.build_manual_environment(n, image)
            + &samples::format_policy(&format!("shop/e{n}"), true)
    }

    /// Builds automatically promoted environments and adds their applications. The first subscribes
    /// to `image`, and each of the others to its predecessor.
    pub fn build_pipeline(&self, environments: Range<usize>, image: usize) -> String {
        let first = environments.start;
        let stage = |n: usize| {
            let name = format!("e{n}");
            let full_name = format!("shop/e{n}");
            let source = build_git_source(&self.repo.url(), "main", &format!("env/{name}"));
            self.argocd.add_deployed_app(
                App::new(&format!("argocd/{name}"), source).authorize(&full_name),
            );
            let subscriptions = match n == first {
                true => samples::IMAGE_SUBSCRIPTION.to_owned(),
                false => samples::format_upstream(&format!("e{}", n - 1)),
            };
            samples::format_auto_environment(
                &full_name,
                &subscriptions,
                &samples::format_kustomize_and_sync(&name),
            )
        };
        self.expand_placeholders(environments.map(stage).collect(), image)
    }
}
