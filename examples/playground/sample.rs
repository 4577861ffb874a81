//! The quickstart pipeline on a running `serve`, with a fake registry and a fake Argo CD.

use fakes::{
    argocd::AppFault,
    quickstart::{CONNECTIONS, KUSTOMIZATION, PIPELINE, Quickstart},
};

const BRANCHES: &str = include_str!("branches.yaml");
const ENVIRONMENTS: [&str; 5] = ["test", "stage", "prod", "perf", "prod-eu"];

pub struct Sample {
    pub quickstart: Quickstart,
}

impl Sample {
    /// Applies test, stage and prod. A version that ends in `.13` is unhealthy once deployed.
    pub async fn start(program: &str) -> Self {
        let mut quickstart = Quickstart::with_environments(program, ENVIRONMENTS).await;
        quickstart.argocd.inject_fault(".13\n", AppFault::Degraded);
        quickstart.towpath.start_server(&["--poll-interval=3s"]);
        let sample = Self { quickstart };
        sample.apply_manifests(&format!("{CONNECTIONS}---\n{PIPELINE}"));
        sample
    }

    fn apply_manifests(&self, manifests: &str) {
        self.quickstart.towpath.apply_manifests(&self.quickstart.replace_hosts(manifests));
    }

    /// Adds perf in parallel with stage, and prod-eu, which requires both and an approval.
    pub fn add_branches(&self) {
        self.apply_manifests(BRANCHES);
    }

    /// Adds `count` services of three environments each, with one release that is not yet promoted.
    pub fn add_services(&self, count: usize) {
        self.quickstart.registry.publish_image("acme/service", "2.0.0");
        let mut manifests = Vec::new();
        let mut paths = Vec::new();
        for namespace in (1..=count).map(|number| format!("team-{number:03}")) {
            for (name, subscriptions) in [
                ("test", "repos: {images: [{repoURL: ghcr.io/acme/service}]}"),
                ("stage", "upstreamEnvs: [{name: test}]"),
                ("prod", "upstreamEnvs: [{name: stage}]"),
            ] {
                manifests.push(format!(
                    "apiVersion: towpath/v1alpha1
kind: Environment
metadata: {{namespace: {namespace}, name: {name}, labels: {{tier: {name}}}}}
spec:
  subscriptions: {{{subscriptions}}}
  verification: {{assumeHealthy: true}}
  promotionMechanisms:
    gitRepoUpdates:
      - repoURL: https://github.com/acme/fleet.git
        writeBranch: main
        kustomize: {{images: [{{image: ghcr.io/acme/service, path: {namespace}/{name}}}]}}
"
                ));
                paths.push(format!("{namespace}/{name}/kustomization.yaml"));
            }
        }
        let files: Vec<_> = paths.iter().map(|path| (&**path, KUSTOMIZATION)).collect();
        self.quickstart.git.create_repo("acme/fleet", &files);
        self.apply_manifests(&manifests.join("---\n"));
    }

    /// Pushes an image, and sends the registry's webhook.
    pub async fn publish_image(&self, tag: &str) -> reqwest::Result<()> {
        self.quickstart.try_push_image(tag).await?.error_for_status()?;
        Ok(())
    }

    /// The dashboard's launch URL, which `serve` writes to its data directory.
    pub fn read_dashboard_url(&self) -> String {
        let file = self.quickstart.towpath.directory().join(".towpath/dashboard.url");
        std::fs::read_to_string(file).expect("serve writes dashboard.url").trim().to_owned()
    }
}
