//! Generates the `in-flight` fixture: drives `towpath serve` into every phase, then kills it.
//!
//! `input/manifests.yaml` describes the captured state of each environment.

use std::{fs, time::Duration};

use fakes::{HttpFault, argocd::AppFault, git::MergeMethod, installation::Installation};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use towpath::store::{FORMAT_VERSION, embedded::EmbeddedDatabase};

use super::{
    answers::{ANSWERS_FILE, RecordedAnswer, record_answers},
    fakes::{Fakes, GITHUB_REPOSITORY, SECRETS},
    fixture::{DATABASE_FILE, Fixture, Times},
    seed::seed_fakes,
    snapshot::save_fakes,
    stored_items::{filter_items, scan_items},
    transient_items::{add_pending_tasks, add_records},
    virtual_engine::VirtualEngine,
};
use crate::harness::{VirtualClock, WEBHOOK_SECRET, samples};

/// The `soak` of gates/soaking.
const SOAK: SignedDuration = SignedDuration::from_mins(30);
const FREEZE_DURATION: SignedDuration = SignedDuration::from_mins(40);
/// It has a fractional offset and no daylight saving time.
const FREEZE_TIME_ZONE: &str = "Asia/Kolkata";
const ROLLBACK_REQUEST_ID: &str = "rollback-1";

#[tokio::test(flavor = "multi_thread")]
#[ignore = "writes the fixture of the current format; needs kustomize and helm"]
async fn generate_fixture() {
    let fixture = Fixture::new(FORMAT_VERSION);
    let database_path = fixture.directory.join(DATABASE_FILE);
    assert!(
        !database_path.exists(),
        "{} exists; never regenerate a released fixture",
        database_path.display()
    );

    let mut fakes = Fakes::start(Timestamp::now).await;
    seed_fakes(&fakes, &fixture);
    fakes.argocd.run_in_background(Duration::from_millis(100));
    let mut towpath = Installation::new(env!("CARGO_BIN_EXE_towpath"));
    for (name, value) in SECRETS {
        towpath.set_env_var(name, value);
    }
    towpath.start_server(&["--poll-interval=10s"]);

    deploy_first_release(&towpath, &mut fakes, &fixture);
    let freeze_ends_at = apply_freezes(&towpath);
    start_second_release(&towpath, &mut fakes).await;
    let change_answers = send_gate_commands(&towpath, &mut fakes).await;
    wait_until_work_is_pending(&towpath);

    let mut serve = towpath.take_serve_process();
    serve.kill().unwrap();
    serve.wait().unwrap();
    fakes.argocd.run_until_idle();
    save_fakes(&fakes, &fixture);

    let source_path = towpath.directory().join(".towpath").join(DATABASE_FILE);
    {
        let database = EmbeddedDatabase::open(&source_path).unwrap();
        let engine =
            VirtualEngine::new(&database, VirtualClock::new(Timestamp::now()), &fakes.argocd);
        add_pending_tasks(&engine).await;
        add_records(&engine, &database, ROLLBACK_REQUEST_ID).await;
        let answers = record_answers(&engine).await;
        fixture.write_json_lines(ANSWERS_FILE, answers.into_iter().chain(change_answers));
        fixture.write_times(&Times {
            captured_at: engine.engine.now(),
            soak_ends_at: get_soak_start(&database) + SOAK,
            freeze_ends_at,
        });
    }
    assert!(
        !source_path.with_extension("db-wal").exists(),
        "the write-ahead log was not checkpointed"
    );
    fs::copy(source_path, database_path).unwrap();
}

fn deploy_first_release(towpath: &Installation, fakes: &mut Fakes, fixture: &Fixture) {
    for name in ["api", "web", "worker", "batch", "legacy"] {
        fakes.publish_image(&format!("shop/{name}"), "1.0.0");
    }
    fakes.publish_image("shop/legacy", "1.1.0");
    fakes.publish_image("shop/static", "stable");
    fakes.inbox.server().start_outage();
    fakes
        .registry
        .server()
        .fail_when(|request| request.contains("/shop/batch/").then_some(HttpFault::Status(503)));
    fakes.argocd.server().fail_when(fail_application_reads);

    towpath.apply_manifests(&fakes.expand_placeholders(&fixture.read_file("input/manifests.yaml")));
    let deleted_environment = samples::format_auto_environment(
        "gates/deleted",
        &samples::format_upstream("test"),
        &samples::format_kustomize_update("deleted"),
    )
    .replace("$REPO", "$GIT/acme/config.git")
    .replace("$IMAGE", "$REGISTRY/shop/api");
    towpath.apply_manifests(&fakes.expand_placeholders(&deleted_environment));

    wait_until_status_contains(towpath, "settled/merged", "is not merged yet");
    fakes.repositories[GITHUB_REPOSITORY].merge_pull_request(1, MergeMethod::Squash);
    wait_until_status_contains(towpath, "settled/terraform", "currentState");
    towpath.run_command("report settled/terraform --version v1.0.0 --check applied --pass");
    wait_until_status_contains(towpath, "in-flight/reported", "currentState");

    let wait_until_all_healthy = |namespace: &str, names: &[&str], version: &str| {
        for name in names {
            towpath.wait_until_healthy(&format!("{namespace}/{name}"), version);
        }
    };
    wait_until_all_healthy(
        "settled",
        &["kustomize", "helm", "sources", "instances", "waits", "upstreams", "merged", "drift"],
        "1.0.0",
    );
    wait_until_all_healthy("settled", &["copy"], "main");
    wait_until_all_healthy("settled", &["terraform"], "v1.0.0");
    wait_until_all_healthy("settled", &["rendered"], "stable");
    wait_until_all_healthy("settled", &["deleted-tag"], "1.1.0");
    wait_until_all_healthy(
        "in-flight",
        &[
            "prepare",
            "commit-landed",
            "commit-rejected",
            "blob",
            "sync-window",
            "sync-landed",
            "rollout",
        ],
        "1.0.0",
    );
    wait_until_all_healthy(
        "gates",
        &["test", "blocked", "rollback", "hotfix", "unhealthy", "deleted"],
        "1.0.0",
    );
}

/// Returns the end of the Freeze that is in force.
fn apply_freezes(towpath: &Installation) -> Timestamp {
    let end_minute = (Timestamp::now() + FREEZE_DURATION).as_second() / 60;
    let ends_at = Timestamp::from_second(end_minute * 60).unwrap();
    let local_end = ends_at.in_tz(FREEZE_TIME_ZONE).unwrap().strftime("%Y-%m-%d %H:%M").to_string();
    for (name, end) in [("release", &*local_end), ("expired", "2020-01-02 00:00")] {
        let spec = format!(
            "{{selector: tier=prod, from: '2020-01-01 00:00', to: '{end}', timeZone: {FREEZE_TIME_ZONE}, reason: Audit}}"
        );
        towpath.apply_manifests(&samples::format_resource("Freeze", name, &spec));
    }
    ends_at
}

async fn start_second_release(towpath: &Installation, fakes: &mut Fakes) {
    let mut has_pushed = false;
    fakes.git.server().fail_when(move |request| {
        let is_push = request.starts_with("POST") && request.ends_with("git-receive-pack");
        let is_landed_repository = request.contains("/acme/landed");
        if is_landed_repository && is_push && !has_pushed {
            has_pushed = true;
            return Some(HttpFault::LostResponse);
        }
        let is_unavailable = request.contains("/acme/offline")
            || (is_landed_repository && has_pushed)
            || (request.contains("/acme/rejected") && is_push);
        is_unavailable.then_some(HttpFault::Status(503))
    });
    let mut has_synced = false;
    fakes.argocd.server().fail_when(move |request| {
        if has_synced && request.contains("/applications/sync-landed") {
            return Some(HttpFault::Status(503));
        }
        if request.contains("/applications/sync-landed/sync") {
            has_synced = true;
            return Some(HttpFault::LostResponse);
        }
        fail_application_reads(request)
    });
    fakes.argocd.close_sync_window("argocd/sync-window");
    fakes.registry.delete_tag("shop/legacy", "1.1.0");

    fakes.publish_image("shop/review", "1.0.0");
    let digest = fakes.publish_image("shop/api", "1.1.0");
    fakes.argocd.inject_fault(&format!("{digest}\nnamespace: amber\n"), AppFault::Progressing);
    fakes.argocd.inject_fault(&format!("{digest}\nnamespace: unhealthy\n"), AppFault::Degraded);
    let webhook = json!({"image": fakes.registry.get_repo_url("shop/api")});
    post_json(&towpath.get_webhook_url("ci"), WEBHOOK_SECRET, &webhook).await;
    for name in ["test", "rollback", "hotfix", "deleted"] {
        towpath.wait_until_healthy(&format!("gates/{name}"), "1.1.0");
    }
}

/// Returns the commands that were sent with a known `requestId`.
async fn send_gate_commands(towpath: &Installation, fakes: &mut Fakes) -> Vec<RecordedAnswer> {
    towpath.run_command("approve gates/frozen --version 1.1.0");
    wait_until_status_contains(towpath, "gates/cancelled", "\"1.1.0\"");
    towpath.run_command("cancel gates/cancelled");

    towpath.run_command("hold gates/blocked");
    fakes.publish_image("shop/worker", "1.1.0");
    towpath.run_command("refresh gates/blocked --wait");
    towpath.run_command("block gates/blocked --version 1.1.0 --reason regression");
    towpath.run_command("resume gates/blocked");

    fakes.publish_image("shop/api", "1.0.1");
    let token_file = fs::read(towpath.directory().join(".towpath/token.json")).unwrap();
    let endpoint: Value = serde_json::from_slice(&token_file).unwrap();
    let url = format!("http://{}/", endpoint["address"].as_str().unwrap());
    let mut answers = Vec::new();
    for request in [
        json!({"command": "rollback", "environment": "gates/rollback", "reason": "regression", "requestId": ROLLBACK_REQUEST_ID}),
        json!({"command": "hotfix", "environment": "gates/hotfix", "set": {"api": "1.0.1"}, "reason": "timeouts", "requestId": "hotfix-1"}),
    ] {
        let response = post_json(&url, endpoint["token"].as_str().unwrap(), &request).await;
        let result =
            response.get("result").unwrap_or_else(|| panic!("{request}: {response}")).clone();
        answers.push(RecordedAnswer { request, result });
    }
    answers
}

fn wait_until_work_is_pending(towpath: &Installation) {
    for (environment, text) in [
        ("in-flight/discover", "\"error\""),
        ("in-flight/queued", "\"error\""),
        ("in-flight/prepare", "\"error\""),
        ("in-flight/commit-landed", "\"error\""),
        ("in-flight/commit-rejected", "\"error\""),
        ("in-flight/blob", "\"error\""),
        ("in-flight/review", "is not merged yet"),
        ("in-flight/sync-window", "sync window"),
        ("in-flight/sync-landed", "\"error\""),
        ("gates/unhealthy", "autoRollback"),
        ("settled/deleted-tag", "notes"),
    ] {
        wait_until_status_contains(towpath, environment, text);
    }
    towpath.wait_until("amber is synced", |towpath| {
        let status = towpath.get_status("in-flight/rollout");
        status["parts"][0]["health"] == "Healthy" && status["parts"][1]["health"] == "Progressing"
    });
    towpath.wait_until_healthy("gates/rollback", "1.0.0");
    towpath.wait_until_healthy("gates/hotfix", "1.0.1");
    towpath.wait_until_healthy("gates/unhealthy", "1.0.0");
}

/// Keeps the promotions of in-flight/queued and gates/cancelled in phase `Pending`.
fn fail_application_reads(request: &str) -> Option<HttpFault> {
    let paths = ["/applications/queued", "/applications/cancelled"];
    paths.iter().any(|path| request.contains(path)).then_some(HttpFault::Status(503))
}

fn wait_until_status_contains(towpath: &Installation, environment: &str, text: &str) {
    towpath.wait_until(&format!("the status of {environment} contains {text}"), |towpath| {
        towpath.get_status(environment).to_string().contains(text)
    });
}

fn get_soak_start(database: &EmbeddedDatabase) -> Timestamp {
    let items = scan_items(database);
    let upstream = filter_items(&items, "ledger#gates/test").next().unwrap();
    upstream.document["current"]["healthySince"].as_str().unwrap().parse().unwrap()
}

async fn post_json(url: &str, token: &str, body: &Value) -> Value {
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let response = client.post(url).bearer_auth(token).json(body).send().await.unwrap();
    response.error_for_status().unwrap().json().await.unwrap()
}
