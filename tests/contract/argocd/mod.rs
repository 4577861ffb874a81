//! Argo CD contract tests. They run against the fake, and also against a real server when
//! `ARGOCD_URL` is set: see docs/internals/reliability.md.

mod faults;
mod harness;
mod objects;
mod promotion;
mod wire;

use std::assert_matches;

use fakes::argocd::{App, build_git_source};
use harness::{
    IMAGE, INVALID_CONTAINER_NAME, SECOND_WAVE, TestHarness, build_access, run_on_each_server,
};
use promotion::{Promotion, build_digest};
use reqwest::Method;
use serde_json::{Value, json};
use towpath::{
    clients::argocd::{ArgoCd, Refresh},
    domain::sync::DeployOutcome,
    model::{
        HealthStatus::{Healthy, Progressing, Unhealthy, Unknown},
        RevisionMode,
    },
};

/// Runs `contract` on a healthy application, with auto-sync off and then on.
async fn run_in_both_sync_modes(contract: impl AsyncFn(&TestHarness)) {
    for configure in [|app| app, App::with_auto_sync] {
        run_on_each_server(async |harness| {
            harness.install_app(configure(harness.build_app())).await;
            contract(harness).await;
        })
        .await;
    }
}

fn get_latest_operation(app: &Value) -> &Value {
    app.get("operation").unwrap_or(&app["status"]["operationState"]["operation"])
}

/// Starts a sync that blocks indefinitely on a workload that never becomes healthy.
async fn start_stuck_sync(harness: &TestHarness) {
    let commit = harness.commit_workload(&(harness.build_workload("progressing") + SECOND_WAVE));
    let stuck = Promotion::new(harness, "progressing").with_commit(&commit);
    assert_eq!(stuck.deploy().await, Ok(DeployOutcome::Requested));
    let is_waiting = |message: &str| message.starts_with("waiting for healthy state");
    harness
        .wait_for_app(|app| {
            app["status"]["operationState"]["message"].as_str().is_some_and(is_waiting)
        })
        .await;
    stuck.wait_for_health(Progressing, "is syncing").await;
}

#[tokio::test]
async fn commit_is_synced_once_and_becomes_healthy() {
    run_in_both_sync_modes(async |harness| {
        let promotion = Promotion::from_commit(harness, "1.1.0");
        promotion.deploy_and_expect(Healthy, "").await;
        assert!(harness.get_live_manifests().await.contains("api:1.1.0"));

        let before = harness.get_app_json().await;
        let is_automatic = before["spec"]["syncPolicy"]["automated"].is_object();
        assert_eq!(get_latest_operation(&before)["initiatedBy"]["automated"] == true, is_automatic);
        assert_eq!(promotion.try_deploy().await, Ok(DeployOutcome::Requested));
        let after = harness.get_app_json().await;
        assert_eq!(after["status"]["operationState"], before["status"]["operationState"]);
    })
    .await;
}

#[tokio::test]
async fn degraded_release_and_rollback_report_correct_health() {
    run_in_both_sync_modes(async |harness| {
        Promotion::from_commit(harness, "degraded")
            .deploy_and_expect(Unhealthy, "is Degraded")
            .await;
        Promotion::from_commit(harness, "1.0.0")
            .into_rollback()
            .deploy_and_expect(Healthy, "")
            .await;
        Promotion::from_override(harness, "degraded")
            .deploy_and_expect(Unhealthy, "is Degraded")
            .await;
        Promotion::from_override(harness, "1.0.0")
            .into_rollback()
            .deploy_and_expect(Healthy, "")
            .await;
        Promotion::from_override(harness, "progressing")
            .deploy_and_expect(Progressing, "is Progressing")
            .await;
    })
    .await;
}

#[tokio::test]
async fn failed_sync_is_unhealthy_despite_healthy_workload() {
    run_on_each_server(async |harness| {
        harness.install_app(harness.build_app()).await;
        let invalid = harness.build_workload("1.1.0").replace("main", INVALID_CONTAINER_NAME);
        let promotion =
            Promotion::new(harness, "1.1.0").with_commit(&harness.commit_workload(&invalid));
        promotion.deploy_and_expect(Unhealthy, "failed to sync: one or more").await;
        assert_eq!(harness.get_app_json().await["status"]["health"]["status"], "Healthy");
        Promotion::from_commit(harness, "1.0.0")
            .into_rollback()
            .deploy_and_expect(Healthy, "")
            .await;
    })
    .await;
}

#[tokio::test]
async fn render_failure_is_unhealthy() {
    run_in_both_sync_modes(async |harness| {
        harness.repo.commit_changes("main", "Remove", &[("test", fakes::git::Change::Delete)]);
        let promotion =
            Promotion::new(harness, "1.1.0").with_commit(&harness.repo.get_head("main"));
        promotion.deploy_and_expect(Unhealthy, "app path does not exist").await;
        harness.commit_workload(&harness.build_workload("1.0.0"));
    })
    .await;
}

#[tokio::test]
async fn rollback_terminates_retrying_sync() {
    run_on_each_server(async |harness| {
        harness.install_app(harness.build_app().with_auto_sync()).await;
        let invalid = harness.build_workload("1.1.0").replace("main", INVALID_CONTAINER_NAME);
        let promotion =
            Promotion::new(harness, "1.1.0").with_commit(&harness.commit_workload(&invalid));
        promotion.deploy_and_expect(Progressing, "is retrying a failed sync: one or more").await;
        Promotion::from_commit(harness, "0.9.0")
            .into_rollback()
            .deploy_and_expect(Healthy, "")
            .await;
        assert!(harness.get_live_manifests().await.contains("api:0.9.0"));
    })
    .await;
}

#[tokio::test]
async fn stuck_sync_blocks_promotion_but_not_rollback() {
    run_in_both_sync_modes(async |harness| {
        start_stuck_sync(harness).await;
        let outcome = Promotion::from_commit(harness, "1.2.0").try_deploy().await;
        assert_matches!(outcome, Ok(DeployOutcome::Busy(reason)) if reason.contains("another operation"));
        assert_eq!(harness.get_app_json().await["status"]["operationState"]["phase"], "Running");

        Promotion::from_commit(harness, "1.0.0").into_rollback().deploy_and_expect(Healthy, "").await;
        assert!(harness.get_live_manifests().await.contains("api:1.0.0"));
    })
    .await;
}

#[tokio::test]
async fn later_commits_affect_health_only_on_revert() {
    run_in_both_sync_modes(async |harness| {
        let promotion = Promotion::from_commit(harness, "1.1.0");
        promotion.deploy_and_expect(Healthy, "").await;
        let synced = harness.get_app_json().await["status"]["operationState"].clone();

        let later_commit =
            harness.repo.commit("main", "Promote prod", &[("prod/version", "1.1.0")]);
        let assessment = promotion.assess_health(Refresh::Normal).await;
        assert_eq!((assessment.health.status, assessment.stale_apps), (Healthy, vec![]));
        let status = &harness.get_app_json().await["status"];
        assert_eq!(
            (&status["sync"]["revision"], &status["operationState"]),
            (&json!(later_commit), &synced)
        );

        harness.commit_workload(&harness.build_workload("1.0.0"));
        promotion.assess_health(Refresh::Hard).await;
        promotion.wait_for_health(Unknown, "a later one that keeps its changes").await;
    })
    .await;
}

#[tokio::test]
async fn override_preserves_other_images_and_detects_drift() {
    run_on_each_server(async |harness| {
        let mut app = harness.build_app();
        let kustomize = |images: &[&str]| {
            json!({ "images": images, "commonAnnotations": { "note": "<a> & b" } })
        };
        app.0["spec"]["source"]["kustomize"] = kustomize(&["redis:7"]);
        harness.install_app(app).await;

        let promotion = Promotion::from_override(harness, "1.1.0");
        promotion.deploy_and_expect(Healthy, "").await;
        let pinned = format!("{IMAGE}:1.1.0@{}", build_digest());
        assert!(harness.get_live_manifests().await.contains(&pinned));
        assert_eq!(harness.get_app_json().await["spec"]["source"]["kustomize"], kustomize(&["redis:7", &pinned]));

        let edit = json!({ "spec": { "source": { "kustomize": kustomize(&["redis:8"]) } } });
        let edit = json!({ "patchType": "merge", "patch": edit.to_string() });
        harness.send_with_retry(Method::PATCH, &harness.build_app_path(""), edit).await;
        assert_eq!(promotion.assess_health(Refresh::Normal).await.health.status, Unknown);
    })
    .await;
}

#[tokio::test]
async fn all_matching_sources_are_updated() {
    for configure in [|app| app, App::with_auto_sync] {
        run_on_each_server(async |harness| {
            let mut chart = build_git_source(&harness.repo.url(), "main", "chart");
            chart["helm"] = json!({ "valueFiles": ["$values/values/test.yaml"] });
            let values =
                json!({ "repoURL": harness.repo.url(), "targetRevision": "main", "ref": "values" });
            let app = App::with_sources(&harness.name.to_string(), [chart, values]);
            harness.install_app(configure(app.authorize("shop/test"))).await;

            let commit_release = |tag: &str| {
                let values = format!("tag: {tag}\n");
                harness.repo.commit("main", "Release", &[("values/test.yaml", &values)])
            };
            Promotion::new(harness, "1.1.0")
                .with_commit(&commit_release("1.1.0"))
                .deploy_and_expect(Healthy, "")
                .await;
            assert!(harness.get_live_manifests().await.contains("1.1.0"));

            let commit = commit_release("1.2.0");
            let helm = json!({ "images": [{ "image": IMAGE, "key": "tag", "value": "Tag" }] });
            let update = json!({ "updateTargetRevision": true, "helm": helm });
            Promotion::new(harness, "20240115")
                .with_commit(&commit)
                .with_source_update(update)
                .deploy_and_expect(Healthy, "")
                .await;
            // The chart would print a number as `%!s(int64=20240115)`.
            let deployed = harness.get_live_manifests().await;
            assert!(deployed.contains("20240115") && !deployed.contains("%!"), "{deployed}");
            let app = harness.get_app_json().await;
            assert_eq!(app["status"]["sync"]["revisions"], json!([commit, commit]));
            assert_eq!(app["spec"]["sources"][1].get("helm"), None);
            wait_for_consistent_fingerprints(harness).await;
        })
        .await;
    }
}

#[tokio::test]
async fn sync_includes_promotion_id_and_prune_flag() {
    run_on_each_server(async |harness| {
        harness.install_app(harness.build_app()).await;
        let mut promotion = Promotion::from_commit(harness, "1.1.0");
        promotion.update.prune = Some(true);
        promotion.deploy_and_expect(Healthy, "").await;
        let app = harness.get_app_json().await;
        let info = json!([{ "name": "towpath-promotion", "value": promotion.id }]);
        assert_eq!(get_latest_operation(&app)["info"], info);
        assert_eq!(get_latest_operation(&app)["sync"]["prune"], true);
    })
    .await;
}

#[tokio::test]
async fn promotion_waits_for_sync_window() {
    run_in_both_sync_modes(async |harness| {
        harness.set_sync_window(false).await;
        let promotion = Promotion::from_commit(harness, "1.1.0");
        assert_matches!(promotion.deploy().await, Ok(DeployOutcome::WindowClosed(_)));
        promotion.wait_for_health(Progressing, "").await;
        assert!(harness.get_live_manifests().await.contains("api:1.0.0"));
        harness.set_sync_window(true).await;
        promotion.deploy_and_expect(Healthy, "").await;
    })
    .await;
}

#[tokio::test]
async fn reverted_override_names_application_set() {
    run_on_each_server(async |harness| {
        harness.install_by_application_set(harness.build_app()).await;
        let expected_text = format!("ApplicationSet {} revert", harness.name.name);
        let promotion = Promotion::from_override(harness, "1.1.0");
        // The revert may happen before or after the client reads the patch back.
        match promotion.deploy().await {
            Err(error) => {
                assert!(error.message.contains(&expected_text) && !error.is_transient(), "{error}")
            }
            Ok(deployed) => assert_eq!(deployed, DeployOutcome::Requested),
        }
        promotion.wait_for_health(Unknown, &expected_text).await;
    })
    .await;
}

#[tokio::test]
async fn unknown_revision_fails_permanently_without_changes() {
    run_on_each_server(async |harness| {
        harness.install_app(harness.build_app()).await;
        let promotion = Promotion::new(harness, "1.1.0").with_commit(&"a".repeat(40));
        let promotion = promotion.with_source_update(json!({ "updateTargetRevision": true }));
        let error = promotion.deploy().await.unwrap_err();
        assert!(error.message.contains("is invalid") && !error.is_transient(), "{error}");
        assert_eq!(harness.get_app_json().await["spec"]["source"]["targetRevision"], "main");
    })
    .await;
}

#[tokio::test]
async fn git_outage_is_transient_despite_status_400() {
    run_on_each_server(async |harness| {
        harness.install_app(harness.build_app()).await;
        let git_promotion = Promotion::from_commit(harness, "1.1.0");
        let override_promotion = Promotion::from_override(harness, "1.2.0");
        harness.set_git_down(true);
        for (promotion, expected_text) in
            [(&git_promotion, "not sync"), (&override_promotion, "not update")]
        {
            let error = promotion.deploy().await.unwrap_err();
            assert!(error.is_transient() && error.message.contains(expected_text), "{error}");
        }
        harness.set_git_down(false);
        git_promotion.deploy_and_expect(Healthy, "").await;
    })
    .await;
}

#[tokio::test]
async fn missing_application_and_invalid_token_are_reported() {
    run_on_each_server(async |harness| {
        for name in ["argocd/absent", "shop/absent"] {
            let error = harness
                .client
                .get_application(&name.parse().unwrap(), Refresh::No)
                .await
                .unwrap_err();
            assert!(error.message.contains(&format!("has no application {name}")), "{error}");
            assert!(error.message.contains("appNamespace") && !error.is_transient());
        }
        let unauthorized_client =
            ArgoCd::new(&build_access(&harness.url, "expired-token")).unwrap();
        let error = unauthorized_client.list_applications().await.unwrap_err();
        assert!(error.message.contains("rejected the token") && error.is_transient(), "{error}");
        assert!(!format!("{error:?} {unauthorized_client:?}").contains("expired-token"));
    })
    .await;
}

/// Returns the fingerprints with and without the revision, once `list` and `get` agree on them.
async fn wait_for_consistent_fingerprints(harness: &TestHarness) -> [String; 2] {
    harness
        .wait_until(async || {
            let fetched = harness
                .client
                .get_application(&harness.name, Refresh::Normal)
                .await
                .unwrap()
                .to_summary();
            let listed = harness
                .client
                .list_applications()
                .await
                .unwrap()
                .into_iter()
                .find(|app| app.name == harness.name);
            let [fetched, listed] = [fetched, listed.unwrap()].map(|app| {
                [RevisionMode::Include, RevisionMode::Ignore]
                    .map(|count| app.compute_fingerprint(count))
            });
            if fetched == listed { Ok(fetched) } else { Err((fetched, listed)) }
        })
        .await
}

#[tokio::test]
async fn list_fingerprint_detects_changes_and_can_ignore_revision() {
    run_on_each_server(async |harness| {
        harness.install_app(harness.build_app()).await;
        let [with_revision, without_revision] = wait_for_consistent_fingerprints(harness).await;
        harness.repo.commit("main", "Promote prod", &[("prod/version", "1.1.0")]);
        let after_commit = wait_for_consistent_fingerprints(harness).await;
        assert_ne!(after_commit[0], with_revision);
        assert_eq!(after_commit[1], without_revision);

        Promotion::from_commit(harness, "degraded").deploy_and_expect(Unhealthy, "").await;
        assert_ne!(wait_for_consistent_fingerprints(harness).await[1], without_revision);
    })
    .await;
}
