//! Resumes the `in-flight` fixture at its capture time, and checks every effect of every step.
//!
//! A failure means that this release would misread or repeat the work of an existing installation.
//! Fix the release or add a migration; do not regenerate the fixture.

use std::collections::BTreeMap;

use fakes::git::MergeMethod;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    answers::{ANSWERS_FILE, RecordedAnswer, assert_same_answer},
    effects::EffectTracker,
    fakes::{Fakes, GITHUB_REPOSITORY, SIGNING_KEY},
    fixture::Fixture,
    snapshot::restore_fakes,
    stored_items::{StoredItem, filter_items, scan_items},
    virtual_engine::{VirtualEngine, get_qualified_name},
};
use crate::harness::VirtualClock;

/// Longer than the poll interval, a lease and the maximum backoff.
const SETTLE_TIME: SignedDuration = SignedDuration::from_mins(6);
/// A task due beyond the queue's maximum delay starts at the next scheduler tick.
const GATE_TIMEOUT: SignedDuration = SignedDuration::from_secs(65);
const OPEN_PULL_REQUEST: u64 = 2;

#[derive(Clone, Copy, PartialEq)]
enum Startup {
    /// Breaks all leases and runs every pending task at once.
    Serve,
    /// Relies on the stored due times and lease expiry.
    Lambda,
}

#[tokio::test]
async fn serve_resumes_stored_work_without_repeating_it() {
    for format in super::RELEASED_FORMATS {
        Box::pin(replay_fixture(&Fixture::new(format), Startup::Serve)).await;
    }
}

#[tokio::test]
async fn lambda_resumes_stored_work_without_repeating_it() {
    for format in super::RELEASED_FORMATS {
        Box::pin(replay_fixture(&Fixture::new(format), Startup::Lambda)).await;
    }
}

async fn replay_fixture(fixture: &Fixture, startup: Startup) {
    let times = fixture.read_times();
    let clock = VirtualClock::new(times.captured_at);
    let argocd_clock = clock.clone();
    let mut fakes = Fakes::start(move || argocd_clock.now()).await;
    restore_fakes(&mut fakes, fixture);
    let data_directory = TempDir::new().unwrap();
    let database = fixture.open_database_copy(&data_directory);
    let captured_items = scan_items(&database);
    database.create_store().check_format().await.unwrap();

    let engine = VirtualEngine::new(&database, clock, &fakes.argocd);
    let tracker = EffectTracker::new(&fakes, &engine).await;
    let mut replay = Replay { fixture, fakes: &fakes, engine: &engine, tracker };
    replay.check_answers().await;
    if startup == Startup::Serve {
        engine.engine.recover_tasks().await.unwrap();
    }
    replay.finish_pending_work().await;
    assert_notifications_delivered(&fakes, &captured_items);
    assert_environment_purged(&captured_items, &scan_items(&database));
    replay.merge_pull_request().await;
    replay.wait_for_soak(times.soak_ends_at).await;
    replay.wait_for_freeze(times.freeze_ends_at).await;
    replay.reconcile_all_environments().await;
    replay.open_manual_gates().await;
    replay.publish_next_release().await;

    for item in scan_items(&database) {
        let is_overdue = item.due_at.is_some_and(|time| time + SETTLE_TIME < engine.clock.now());
        assert!(!is_overdue, "{} is overdue: no worker runs it", item.partition_key);
    }
}

struct Replay<'a> {
    fixture: &'a Fixture,
    fakes: &'a Fakes,
    engine: &'a VirtualEngine<'a>,
    tracker: EffectTracker<'a>,
}

impl Replay<'_> {
    /// The requests include two changes, which their stored `requestId` must deduplicate.
    async fn check_answers(&mut self) {
        for RecordedAnswer { request, result } in self.fixture.read_json_lines(ANSWERS_FILE) {
            let path = request.to_string();
            assert_same_answer(&path, &self.engine.send_command(request).await, &result);
        }
        self.tracker.assert_effects("repeat the recorded requests", &[]).await;
    }

    async fn finish_pending_work(&mut self) {
        let landed_commit = self.fakes.repositories["acme/landed"].get_head("main");
        self.engine.advance_time(SETTLE_TIME).await;
        // in-flight/commit-landed needs no commit, and in-flight/sync-landed no sync.
        let expected = [
            "promotion in-flight/discover",
            "commit acme/config env/discover/kustomization.yaml",
            "commit acme/config env/queued/kustomization.yaml",
            "sync argocd/queued",
            "commit acme/config env/prepare/kustomization.yaml",
            "commit acme/offline env/prepare/kustomization.yaml",
            "sync argocd/commit-landed",
            "commit acme/rejected env/commit-rejected/kustomization.yaml",
            "commit acme/rejected .bookkeeper/metadata.yaml",
            "commit acme/rejected app/api-pod.yaml",
            "sync argocd/sync-window",
            "commit acme/config env/birch/kustomization.yaml",
            "sync argocd/birch",
            "promotion in-flight/downstream",
            "commit acme/config env/downstream/kustomization.yaml",
        ];
        self.tracker.assert_effects("finish the pending work", &expected).await;

        for name in [
            "queued",
            "prepare",
            "commit-landed",
            "commit-rejected",
            "blob",
            "sync-window",
            "sync-landed",
            "rollout",
            "downstream",
        ] {
            self.assert_healthy(&format!("in-flight/{name}"), "1.1.0").await;
        }
        for name in ["queued", "commit-landed", "sync-window", "sync-landed", "amber", "birch"] {
            let deployed = self.fakes.argocd.get_live_manifests(&format!("argocd/{name}"));
            assert!(deployed.contains("newTag: 1.1.0"), "argocd/{name}: {deployed}");
        }
        let rendered =
            self.fakes.repositories["acme/rejected"].read_file("rendered", "app/api-pod.yaml");
        assert!(rendered.contains("shop/api:1.1.0@"), "{rendered}");

        // With a changed promotion ID the edit would be a no-op, and the commit would go unrecorded.
        let promotion = self.get_latest_promotion("in-flight/commit-landed").await;
        assert_eq!(promotion["status"]["commits"][0]["commit"], landed_commit);
    }

    async fn merge_pull_request(&mut self) {
        self.fakes.repositories[GITHUB_REPOSITORY]
            .merge_pull_request(OPEN_PULL_REQUEST, MergeMethod::Squash);
        self.engine.advance_time(SETTLE_TIME).await;
        let expected = ["commit acme/reviewed env/review/kustomization.yaml"];
        self.tracker.assert_effects("merge the pull request", &expected).await;
        self.assert_healthy("in-flight/review", "1.0.0").await;
    }

    /// Polls skip an environment whose inputs are unchanged, which would hide a changed fingerprint.
    async fn reconcile_all_environments(&mut self) {
        let text = self.fakes.expand_placeholders(&self.fixture.read_file("input/manifests.yaml"));
        let request =
            json!({"command": "apply", "files": [{"name": "manifests.yaml", "text": text}]});
        for resource in self.engine.send_command(request).await["resources"].as_array().unwrap() {
            assert_eq!(resource["change"], "unchanged", "{resource}");
        }
        let environments = self.engine.list_resources("Environment").await;
        let names: Vec<_> = environments.iter().map(get_qualified_name).collect();
        for name in &names {
            self.engine.send_command(json!({"command": "refresh", "environment": name})).await;
        }
        self.engine.advance_time(SETTLE_TIME).await;
        self.tracker.assert_effects("reapply and refresh every environment", &[]).await;

        for name in names.iter().filter(|name| !name.starts_with("gates/")) {
            let status = self.engine.get_status(name).await;
            assert_eq!(status["currentState"]["health"]["status"], "Healthy", "{name}: {status}");
            for field in ["waiting", "error", "hold"] {
                assert_eq!(status[field], Value::Null, "{field} of {name}");
            }
        }
    }

    async fn wait_for_soak(&mut self, ends_at: Timestamp) {
        self.engine.advance_time_to(ends_at - SignedDuration::from_millis(1)).await;
        self.tracker.assert_effects("wait until 1 ms before the soak ends", &[]).await;
        let request = json!({"command": "promote", "environment": "gates/soaking", "version": "1.1.0", "dryRun": true});
        let response = self.engine.try_send_command(&request).await;
        assert_eq!(response["error"]["gate"], "soak", "{response}");
        self.engine.advance_time(GATE_TIMEOUT).await;
        self.assert_promoted_once("soaking", "1.1.0").await;
    }

    /// The promotion also needs the stored approval.
    async fn wait_for_freeze(&mut self, ends_at: Timestamp) {
        self.engine.advance_time_to(ends_at - SignedDuration::from_millis(1)).await;
        self.tracker.assert_effects("wait until 1 ms before the Freeze ends", &[]).await;
        self.engine.advance_time(GATE_TIMEOUT).await;
        self.assert_promoted_once("frozen", "1.1.0").await;
    }

    async fn open_manual_gates(&mut self) {
        self.engine
            .send_command(json!({"command": "resume", "environment": "gates/rollback"}))
            .await;
        self.engine.advance_time(SignedDuration::from_secs(5)).await;
        self.tracker.assert_effects("resume after a rollback", &[]).await;

        for (name, version, request) in [
            (
                "unapproved",
                "1.1.0",
                json!({"command": "approve", "environment": "gates/unapproved", "version": "1.1.0"}),
            ),
            (
                "blocked",
                "1.1.0",
                json!({"command": "unblock", "artifact": "worker", "version": "1.1.0"}),
            ),
            (
                "rollback",
                "1.1.0",
                json!({"command": "promote", "environment": "gates/rollback", "version": "1.1.0"}),
            ),
            (
                "soaked",
                "1.0.0",
                json!({"command": "promote", "environment": "gates/soaked", "version": "1.0.0"}),
            ),
        ] {
            self.engine.send_command(request).await;
            self.engine.advance_time(SignedDuration::from_secs(5)).await;
            self.assert_promoted_once(name, version).await;
        }
        self.engine
            .send_command(json!({"command": "resume", "environment": "gates/unhealthy"}))
            .await;
        self.engine.advance_time(SignedDuration::from_secs(5)).await;
        self.tracker.assert_effects("resume with an Unhealthy state excluded", &[]).await;
    }

    /// Stored subscriptions still discover artifacts, and stored value fingerprints detect only real drift.
    async fn publish_next_release(&mut self) {
        let config = &self.fakes.repositories["acme/config"];
        let path = "env/drift/kustomization.yaml";
        let edited = config.read_file("main", path).replace("newTag: 1.0.0", "newTag: 0.9.0");
        config.commit("main", "Roll back manually", &[(path, &edited)]);
        let source = &self.fakes.repositories["acme/source"];
        source.commit("main", "Scale up", &[("app/settings.yaml", "replicas: 2\n")]);
        source.create_tag("v1.1.0", "main");
        self.fakes.registry.publish_image("shop/web", "1.1.0");
        self.engine.advance_time(SETTLE_TIME).await;

        let mut promotions = self.tracker.take_effects().await;
        promotions.retain(|effect| effect.starts_with("promotion "));
        let expected_phases = BTreeMap::from([
            ("settled/copy", "Completed"),
            ("settled/drift", "Cancelled"),
            ("settled/helm", "Completed"),
            ("settled/instances", "Completed"),
            ("settled/kustomize", "Completed"),
            ("settled/merged", "Promoting"),
            ("settled/sources", "Completed"),
            ("settled/terraform", "Completed"),
            ("settled/upstreams", "Completed"),
            ("settled/waits", "Completed"),
        ]);
        let expected: Vec<_> =
            expected_phases.keys().map(|name| format!("promotion {name}")).collect();
        assert_eq!(promotions, expected);
        for (name, phase) in expected_phases {
            let promotion = self.get_latest_promotion(name).await;
            assert_eq!(promotion["status"]["phase"], phase, "{promotion}");
        }
        assert_eq!(config.read_file("main", path), edited);
    }

    async fn assert_promoted_once(&mut self, name: &str, version: &str) {
        let environment = format!("gates/{name}");
        let promotion = format!("promotion {environment}");
        let commit = format!("commit acme/config env/{name}/kustomization.yaml");
        self.tracker
            .assert_effects(&format!("open the gate of {environment}"), &[&promotion, &commit])
            .await;
        self.assert_healthy(&environment, version).await;
    }

    async fn assert_healthy(&self, environment: &str, version: &str) {
        let state = self.engine.get_status(environment).await["currentState"].take();
        assert_eq!(state["images"][0]["tag"], version, "{environment}: {state}");
        assert_eq!(state["health"]["status"], "Healthy", "{environment}: {state}");
        let promotion = self.get_latest_promotion(environment).await;
        assert_eq!(promotion["status"]["phase"], "Completed", "{promotion}");
    }

    async fn get_latest_promotion(&self, environment: &str) -> Value {
        let (namespace, name) = environment.split_once('/').unwrap();
        let request = json!({"command": "list", "kind": "Promotion", "namespace": namespace, "environment": name});
        self.engine.send_command(request).await["items"][0].take()
    }
}

fn assert_notifications_delivered(fakes: &Fakes, captured_items: &[StoredItem]) {
    let mut expected: Vec<_> = filter_items(captured_items, "notice#")
        .map(|item| item.document["notice"].clone())
        .collect();
    let mut received = Vec::new();
    for request in fakes.inbox.take_requests() {
        assert!(request.is_signed("x-towpath-signature-256", SIGNING_KEY), "{}", request.json);
        received.push(request.json);
    }
    expected.sort_by_key(|body| body["id"].to_string());
    received.sort_by_key(|body| body["id"].to_string());
    assert_same_answer("notifications", &received.into(), &expected.into());
}

fn assert_environment_purged(captured_items: &[StoredItem], current_items: &[StoredItem]) {
    let task = filter_items(captured_items, r#"task#{"purge":"#).next().unwrap();
    let partition_key = format!("archive#{}", task.partition_key.split('"').nth(3).unwrap());
    assert_ne!(filter_items(captured_items, &partition_key).count(), 0);
    assert_eq!(filter_items(current_items, &partition_key).count(), 0, "items in {partition_key}");
}
