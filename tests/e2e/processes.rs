//! Tests the `towpath serve` process under SIGKILL, SIGTERM, a second instance and a full disk.
//! Polling is disabled, so only a persisted webhook can trigger a release.

use std::{assert_matches, fs, os::unix::fs::PermissionsExt, process::ExitStatus, time::Duration};

use fakes::{
    git::{GitServer, Repo},
    installation::Installation,
    registry::Registry,
};
use futures::{StreamExt, stream};
use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};
use serde_json::json;

pub const NO_POLL_ARGS: &[&str] = &["--poll-interval=1000h"];
pub const HOOK_SECRET: &str = "hook-secret-marked";
/// Each environment subscribes to its own image, so one webhook cannot mask the loss of another.
const ENVIRONMENT_COUNT: usize = 16;

/// The resource is in namespace `shop`, unless `kind` is `Receiver`.
pub fn build_resource(kind: &str, name: &str, fields: &str) -> String {
    let namespace = if kind == "Receiver" { "" } else { ", namespace: shop" };
    format!(
        "---\n{{apiVersion: towpath/v1alpha1, kind: {kind}, metadata: {{name: {name}{namespace}}}, {fields}}}\n"
    )
}

pub fn build_auto_environment(name: &str, spec: &str) -> String {
    let policy = format!("environment: {name}, enableAutoPromotion: true");
    build_resource("Environment", name, &format!("spec: {{{spec}}}"))
        + &build_resource("PromotionPolicy", name, &policy)
}

/// Starts `towpath serve` with the generic Receiver `ci`.
pub fn start_server(variables: &[(&str, &str)]) -> Installation {
    let mut towpath = Installation::new(env!("CARGO_BIN_EXE_towpath"));
    towpath.set_env_var("HOOK", HOOK_SECRET);
    variables.iter().for_each(|(name, value)| towpath.set_env_var(name, value));
    towpath.start_server(NO_POLL_ARGS);
    towpath.apply_manifests(&build_resource(
        "Receiver",
        "ci",
        "spec: {sender: generic, secret: {env: HOOK}}",
    ));
    towpath
}

pub fn build_webhook_request(url: &str) -> reqwest::RequestBuilder {
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    client.post(url).bearer_auth(HOOK_SECRET)
}

/// Returns the HTTP status, or `None` if there was no response.
pub async fn send_webhook(url: &str, image: &str) -> Option<u16> {
    let response = build_webhook_request(url).json(&json!({"image": image})).send().await;
    response.ok().map(|response| response.status().as_u16())
}

/// Kills the process on drop, so that a failed test does not leak it.
pub struct ProcessGuard(pub std::process::Child);

impl ProcessGuard {
    fn terminate(mut self, signal: Signal) -> ExitStatus {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
        self.0.wait().unwrap()
    }

    /// With a limit of zero, every file write fails, including log writes.
    fn set_file_size_limit(&self, bytes: Option<u64>) {
        let limit = Rlimit { current: bytes, maximum: None };
        prlimit(Some(Pid::from_child(&self.0)), Resource::Fsize, limit).unwrap();
    }
}

impl Drop for ProcessGuard {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

struct ServerFixture {
    towpath: Installation,
    registry: Registry,
    repo: Repo,
    _git: GitServer,
}

impl ServerFixture {
    async fn start() -> Self {
        let git = GitServer::start().await;
        let registry = Registry::start().await;
        let towpath = start_server(&[]);
        let paths: Vec<_> =
            (0..ENVIRONMENT_COUNT).map(|index| format!("e{index}/kustomization.yaml")).collect();
        let files: Vec<_> = paths.iter().map(|path| (&**path, "resources: []\n")).collect();
        let repo = git.create_repo("acme/config", &files);
        let manifests = (0..ENVIRONMENT_COUNT).map(|index| {
            registry.publish_image(&format!("e{index}"), "1.0.0");
            let image = registry.get_repo_url(&format!("e{index}"));
let repo = repo.url();
            let spec = format!(
                "subscriptions: {{repos: {{images: [{{repoURL: '{image}'}}]}}}}, verification: {{assumeHealthy: true}}, \
                 promotionMechanisms: {{gitRepoUpdates: [{{repoURL: '{repo}', writeBranch: main, \
                 kustomize: {{images: [{{image: '{image}', path: e{index}}}]}}}}]}}"
            );
            build_auto_environment(&format!("e{index}"), &spec)
        });
        towpath.apply_manifests(&manifests.collect::<String>());
        let fixture = Self { towpath, registry, repo, _git: git };
        fixture.assert_released(&Vec::from_iter(0..ENVIRONMENT_COUNT), "1.0.0");
        fixture
    }

    async fn publish_release(&self, index: usize, version: &str) -> Option<u16> {
        self.registry.publish_image(&format!("e{index}"), version);
        send_webhook(
            &self.towpath.get_webhook_url("ci"),
            &self.registry.get_repo_url(&format!("e{index}")),
        )
        .await
    }

    /// Publishes `version` for all environments concurrently, and calls `inject_fault` after
    /// `fault_threshold` acknowledged webhooks. Returns the indexes of all acknowledged ones.
    async fn publish_burst(
        &self,
        version: &str,
        fault_threshold: usize,
        inject_fault: impl FnOnce(),
    ) -> Vec<usize> {
        let deliveries = (0..ENVIRONMENT_COUNT)
            .map(async |index| (index, self.publish_release(index, version).await));
        let mut responses = stream::iter(deliveries).buffer_unordered(4);
        let mut acknowledged = Vec::new();
        let mut inject_fault = Some(inject_fault);
        while let Some((index, status)) = responses.next().await {
            assert_matches!(status, Some(202 | 503) | None);
            acknowledged.extend((status == Some(202)).then_some(index));
            if let Some(inject_fault) =
                inject_fault.take_if(|_| acknowledged.len() == fault_threshold)
            {
                inject_fault();
            }
        }
        assert!(acknowledged.len() >= fault_threshold);
        acknowledged
    }

    fn assert_released(&self, environments: &[usize], version: &str) {
        for index in environments {
            self.towpath.wait_until_healthy(&format!("shop/e{index}"), version);
            assert!(
                self.repo
                    .read_file("main", &format!("e{index}/kustomization.yaml"))
                    .contains(version)
            );
        }
    }

    fn assert_no_duplicate_commits(&self) {
        let log = self.repo.run_git(&["log", "--format=%B", "main"]);
        let mut trailers =
            Vec::from_iter(log.lines().filter(|line| line.starts_with("Towpath-Promotion")));
        trailers.sort_unstable();
        assert!(
            trailers.len() > ENVIRONMENT_COUNT
                && trailers.windows(2).all(|pair| pair[0] != pair[1])
        );
        self.repo.run_fsck();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn acknowledged_webhooks_survive_sigkill_and_sigterm() {
    let mut fixture = ServerFixture::start().await;
    let faults = [(Signal::KILL, 1), (Signal::KILL, 7), (Signal::KILL, 16), (Signal::TERM, 9)];
    for (round, (signal, fault_threshold)) in faults.into_iter().enumerate() {
        let version = format!("1.{}.0", round + 1);
        let serve = ProcessGuard(fixture.towpath.take_serve_process());
        let inject_fault = || assert_eq!(serve.terminate(signal).success(), signal == Signal::TERM);
        let acknowledged = fixture.publish_burst(&version, fault_threshold, inject_fault).await;
        assert_eq!(
            fixture.towpath.directory().join(".towpath/token.json").exists(),
            signal == Signal::KILL
        );
        assert!(
            String::from_utf8_lossy(&fixture.towpath.try_run_command("get groups").stderr)
                .contains("is running")
        );
        fixture.towpath.start_server(NO_POLL_ARGS);
        fixture.assert_released(&acknowledged, &version);
    }
    fixture.assert_no_duplicate_commits();
}

#[tokio::test(flavor = "multi_thread")]
async fn restart_does_not_wait_for_stale_lease() {
    let mut fixture = ServerFixture::start().await;
    for (signal, version) in [(Signal::KILL, "1.1.0"), (Signal::TERM, "1.2.0")] {
        let server = fixture.registry.server();
        server.set_latency(Duration::from_hours(1));
        server.take_requests();
        assert_eq!(fixture.publish_release(0, version).await, Some(202));
        fixture
            .towpath
            .wait_until("the task holds its lease", |_| !server.take_requests().is_empty());
        let status = ProcessGuard(fixture.towpath.take_serve_process()).terminate(signal);
        assert_eq!(status.success(), signal == Signal::TERM);
        server.set_latency(Duration::ZERO);
        fixture.towpath.start_server(NO_POLL_ARGS);
        // The timeout of this wait is shorter than the lease duration.
        fixture.assert_released(&[0], version);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn full_disk_rejects_webhooks_and_keeps_acknowledged_ones() {
    let mut fixture = ServerFixture::start().await;
    let serve = ProcessGuard(fixture.towpath.take_serve_process());
    serve.set_file_size_limit(Some(0));
    assert_eq!(fixture.publish_release(0, "1.1.0").await, Some(503));
    assert!(!fixture.towpath.try_run_command("refresh shop/e0").status.success());
    fixture.assert_released(&[0], "1.0.0");
    serve.set_file_size_limit(None);
    assert_eq!(fixture.publish_release(0, "1.1.0").await, Some(202));
    fixture.assert_released(&[0], "1.1.0");

    let acknowledged =
        fixture.publish_burst("1.2.0", 5, || serve.set_file_size_limit(Some(0))).await;
    assert!(acknowledged.len() < ENVIRONMENT_COUNT);
    serve.terminate(Signal::KILL);
    fixture.towpath.start_server(NO_POLL_ARGS);
    fixture.assert_released(&acknowledged, "1.2.0");
    fixture.assert_no_duplicate_commits();
}

#[test]
fn second_serve_on_same_directory_fails() {
    let towpath = start_server(&[]);
    let output = towpath.try_run_command("serve --listen=127.0.0.1:0");
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("another `towpath serve` is using"));
    towpath.run_command("get receivers ci");
}

#[tokio::test(flavor = "multi_thread")]
async fn only_owner_can_read_data_or_send_commands() {
    for exists in [false, true] {
        let mut towpath = Installation::new(env!("CARGO_BIN_EXE_towpath"));
        let data = towpath.directory().join(".towpath");
        if exists {
            fs::create_dir(&data).unwrap();
            fs::set_permissions(&data, fs::Permissions::from_mode(0o755)).unwrap();
        }
        towpath.start_server(NO_POLL_ARGS);
        let files = fs::read_dir(&data).unwrap().map(|entry| entry.unwrap().path());
        let private_paths: Vec<_> = files.chain((!exists).then(|| data.clone())).collect();
        assert!(private_paths.contains(&data.join("towpath.db-wal")));
        for path in private_paths {
            assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o077, 0, "{path:?}");
        }

        let endpoint: serde_json::Value =
            serde_json::from_slice(&fs::read(data.join("token.json")).unwrap()).unwrap();
        let command_url = format!("http://{}/", endpoint["address"].as_str().unwrap());
        for (url, status) in
            [(command_url, 401), (towpath.get_webhook_url("").replace("hooks/", ""), 404)]
        {
            let response = build_webhook_request(&url)
                .json(&json!({"command": "audit"}))
                .send()
                .await
                .unwrap();
            assert_eq!(response.status(), status);
        }
    }
}
