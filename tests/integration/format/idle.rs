//! A small fixture that `towpath serve` opens on the real clock, and the format version check.

use std::{fs, path::PathBuf, time::Duration};

use fakes::{
    argocd,
    argocd::{App, ArgoCd, create_git_resolver},
    git::GitServer,
    installation::Installation,
    registry::Registry,
};
use jiff::Timestamp;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use towpath::store::{FORMAT_VERSION, embedded::EmbeddedDatabase, records::Format};

use super::{answers::assert_same_answer, get_fixture_directory};
use crate::{
    harness::{GIT_TOKEN, IMAGE, WEBHOOK_SECRET, samples::*},
    secrets::assert_no_secrets,
};

/// Their answers change neither with time nor with what is resumed.
const READS: [&str; 8] = [
    "history shop/test",
    "get promotions -e shop/test",
    "get states",
    "get policies",
    "get connections",
    "get receivers",
    "get groups",
    "audit",
];
const SECRETS: [(&str, &str); 4] = [
    ("GIT", GIT_TOKEN),
    ("ARGOCD", argocd::TOKEN),
    ("HOOK", WEBHOOK_SECRET),
    ("REGISTRY", "registry-token-marked"),
];

fn get_directory(format: u32) -> PathBuf {
    get_fixture_directory(format, "idle")
}

fn get_database_path(towpath: &Installation) -> PathBuf {
    fs::create_dir_all(towpath.directory().join(".towpath")).unwrap();
    towpath.directory().join(".towpath/towpath.db")
}

/// With the application of shop/prod, and the manifest of a Connection to it.
async fn start_argocd(variable: &str) -> (ArgoCd, String) {
    let server = ArgoCd::start(create_git_resolver([("", ""); 0]), Timestamp::now).await;
    let chart = json!({"repoURL": "charts.invalid", "chart": "shop", "targetRevision": "1.0.0"});
    server.add_deployed_app(App::new("argocd/prod", chart).authorize("shop/prod"));
    server.run_in_background(Duration::from_millis(100));
    let url = server.server().url();
    let spec = format!("{{type: argocd, url: '{url}', authSecret: {{env: {variable}}}}}");
    (server, format_resource("Connection", "argocd", &spec))
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "writes the fixture of the current format"]
async fn generate_fixture() {
    let (git, registry) = (GitServer::start().await, Registry::start().await);
    let repo = git.create_repo("acme/config", &[("env/test/kustomization.yaml", KUSTOMIZATION)]);
    let (argocd, argocd_connection) = start_argocd("ARGOCD").await;
    let mut towpath = Installation::new(env!("CARGO_BIN_EXE_towpath"));
    SECRETS.iter().for_each(|(name, value)| towpath.set_env_var(name, value));
    towpath.start_server(&["--poll-interval=1000h"]);
    let parameter = "argoCDAppUpdates: [{appName: prod, appNamespace: argocd, sourceUpdates: \
        [{repoURL: charts.invalid, chart: shop, helm: {images: [{image: $IMAGE, key: tag, value: Tag}]}}]}]";
    let manifests = [
        argocd_connection,
        format_resource("Connection", "git", "{type: git, url: '$REPO', authSecret: {env: GIT}}"),
        format_resource(
            "Connection",
            "images",
            "{type: image, url: '$IMAGE', authSecret: {env: REGISTRY}}",
        ),
        format_resource("Receiver", "ci", "{sender: generic, secret: {env: HOOK}}"),
        format_resource("Group", "releasers", "{members: [{subjectType: Role, name: release}]}"),
        format_auto_environment(
            "shop/test",
            "{repos: {images: [{repoURL: $IMAGE, updateStrategy: Latest}]}}",
            &format_kustomize_update("test"),
        ),
        format_environment("shop/prod", &format_upstream("test"), parameter),
    ];
    let image = registry.get_repo_url(IMAGE);
    towpath.apply_manifests(
        &manifests.concat().replace("$REPO", &repo.url()).replace("$IMAGE", &image),
    );
    for version in ["1.0.0", "1.1.0"] {
        registry.publish_image(IMAGE, version);
        let hook = reqwest::Client::builder()
            .no_proxy()
            .build()
            .unwrap()
            .post(towpath.get_webhook_url("ci"));
        hook.bearer_auth(WEBHOOK_SECRET).json(&json!({"image": image})).send().await.unwrap();
        towpath.wait_until_healthy("shop/test", version);
    }
    towpath.run_command("promote shop/prod --version 1.0.0 --wait");
    towpath.run_command("promote shop/test --version 1.0.0 --reason regression --wait");
    argocd.close_sync_window("argocd/prod");
    towpath.run_command("promote shop/prod --version 1.1.0");
    towpath.wait_until("the sync waits", |t| {
        t.get_status("shop/prod").to_string().contains("sync window")
    });

    let answers: Value = READS.iter().map(|read| (*read, towpath.run_json_command(read))).collect();
    let mut serve = towpath.take_serve_process();
    kill_process(Pid::from_child(&serve), Signal::TERM).unwrap();
    assert!(serve.wait().unwrap().success());
    fs::create_dir_all(get_directory(FORMAT_VERSION)).unwrap();
    fs::copy(get_database_path(&towpath), get_directory(FORMAT_VERSION).join("towpath.db"))
        .unwrap();
    fs::write(get_directory(FORMAT_VERSION).join("answers.json"), format!("{answers:#}\n"))
        .unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn serve_opens_each_released_format_and_resumes() {
    for directory in super::RELEASED_FORMATS.map(get_directory) {
        let stored = fs::read(directory.join("towpath.db")).unwrap();
        let private = SECRETS.map(|(_, secret)| secret);
        assert_no_secrets("the fixture", &String::from_utf8_lossy(&stored), &private);
        // Every Connection's secret is left unset, so the fixture's old addresses are never called.
        let mut towpath = Installation::new(env!("CARGO_BIN_EXE_towpath"));
        towpath.set_env_var("NEW_ARGOCD", argocd::TOKEN);
        fs::write(get_database_path(&towpath), stored).unwrap();
        towpath.start_server(&["--poll-interval=1000h"]);

        let answers = fs::read(directory.join("answers.json")).unwrap();
        let answers: serde_json::Map<_, _> = serde_json::from_slice(&answers).unwrap();
        for (read, old) in &answers {
            assert_same_answer(read, &towpath.run_json_command(read), old);
        }
        assert!(towpath.get_status("shop/test")["hold"].to_string().contains("regression"));
        assert_eq!(
            towpath.run_json_command("get promotions -e shop/prod")["items"][0]["status"]["phase"],
            "Promoting"
        );

        let (argocd, connection) = start_argocd("NEW_ARGOCD").await;
        towpath.apply_manifests(&connection);
        towpath.wait_until_healthy("shop/prod", "1.1.0");
        assert!(argocd.get_live_manifests("argocd/prod").contains("1.1.0"));
        towpath.run_command("promote shop/prod --version 1.0.0 --dry-run");
        for command in ["refresh shop/test --wait", "get deliveries", "resume shop/test"] {
            towpath.run_command(command);
        }
        assert!(!towpath.read_log().contains("cannot be read"), "{}", towpath.read_log());
    }
}

#[tokio::test]
async fn serve_rejects_later_format() {
    let towpath = Installation::new(env!("CARGO_BIN_EXE_towpath"));
    let store = EmbeddedDatabase::open(&get_database_path(&towpath)).unwrap().create_store();
    store.put(&Format { version: FORMAT_VERSION + 1 }).await.unwrap();
    let output = towpath.try_run_command("serve --listen=127.0.0.1:0");
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(
        stderr.contains(&format!("format {}", FORMAT_VERSION + 1))
            && stderr.contains("newer release"),
        "{stderr}"
    );
    assert!(store.check_format().await.is_err(), "the directory was changed");
}
