use serde_json::json;

use super::*;
use crate::domain::sources::fixtures::*;

const MIRROR: &str = "https://mirror.example/config";

/// Assesses `apps` as the engine does. Ancestry checks pass only for [`LATER`] and [`LATEST`].
fn assess_apps(apps: &[App], release: &Release) -> HealthAssessment {
    let apps: Vec<_> = apps.iter().map(|app| (app.parse(), release.to_target())).collect();
    let checks = apps.iter().flat_map(|(app, target)| list_ancestry_checks(app, target));
    let accepted_commits: Vec<CommitId> = (checks.map(|check| check.revision))
        .filter(|revision| [LATER, LATEST].contains(&revision.as_str()))
        .collect();
    assess_health(&apps, &accepted_commits, PROMOTION)
}

/// Each case is an application, its expected status, and a substring of its expected issue.
#[track_caller]
fn assert_cases<const N: usize>(release: &Release, cases: [(App, HealthStatus, &str); N]) {
    for (row, (app, status, expected_issue)) in cases.into_iter().enumerate() {
        let health = assess_apps(&[app], release).health;
        assert_eq!(health.status, status, "row {row}: {health:?}");
        assert_eq!(health.issues.is_empty(), status == Healthy, "row {row}: {health:?}");
        assert!(health.issues.join("\n").contains(expected_issue), "row {row}: {health:?}");
    }
}

fn build_main_release() -> Release {
    Release::new().with_branch("main", WRITTEN)
}

fn build_synced_app() -> App {
    App::from_revision(WRITTEN).with_operation(PROMOTION, "Succeeded", WRITTEN)
}

fn build_mirror_app(revision: &str) -> App {
    App::new(merge_fields(build_source("main"), json!({ "repoURL": MIRROR })), revision)
}

fn with_reconciled_at(app: App, second: u8) -> App {
    app.with_field("status.reconciledAt", format!("2027-01-01T10:00:{second:02}Z"))
}

#[test]
fn deployed_release_uses_argocd_health() {
    assert_cases(
        &build_main_release(),
        [
            (build_synced_app(), Healthy, ""),
            (with_reconciled_at(build_synced_app(), 10), Healthy, ""),
            (build_synced_app().with_health("Degraded"), Unhealthy, "argocd/shop is Degraded"),
            (
                build_synced_app().with_health("Degraded").with_out_of_sync(),
                Unhealthy,
                "is Degraded",
            ),
            (build_synced_app().with_health("Progressing"), Progressing, "is Progressing"),
            (build_synced_app().with_health("Suspended"), Progressing, "is Suspended"),
            (build_synced_app().with_health(""), Progressing, "no health yet"),
            (build_synced_app().with_health("Missing"), Unknown, "Missing"),
            (build_synced_app().with_health("Splendid"), Unknown, "Splendid"),
        ],
    );
}

#[test]
fn stale_or_empty_status_is_not_healthy() {
    let condition = |kind| json!([{ "type": kind, "message": "path\n  not found" }]);
    let prunable_resources = json!([{ "kind": "Job", "name": "old", "requiresPruning": true }]);
    assert_cases(
        &build_main_release(),
        [
            (
                App::from_revision(WRITTEN).with_operation(PROMOTION, "Queued", WRITTEN),
                Progressing,
                "is syncing",
            ),
            (
                App::from_revision(WRITTEN).with_operation("auto", "Running", WRITTEN),
                Progressing,
                "is syncing",
            ),
            (
                build_synced_app().with_operation("person", "Queued", WRITTEN),
                Progressing,
                "is syncing",
            ),
            (with_reconciled_at(build_synced_app(), 9), Progressing, "not been assessed"),
            (
                App::from_revision(WRITTEN).with_field("status", json!({})),
                Progressing,
                "not been assessed",
            ),
            (
                App::from_revision(WRITTEN).with_operation(PROMOTION, "Failed", WRITTEN),
                Unhealthy,
                "sync: hook failed",
            ),
            (
                App::from_revision(WRITTEN).with_operation("auto", "Error", WRITTEN),
                Unhealthy,
                "failed to sync",
            ),
            (
                App::from_revision(WRITTEN).with_operation(PROMOTION, "Failed", PREVIOUS),
                Unknown,
                "failed to sync",
            ),
            (
                build_synced_app().with_field("status.conditions", condition("ComparisonError")),
                Unknown,
                "path not",
            ),
            (
                build_synced_app().with_field("status.conditions", condition("InvalidSpecError")),
                Unknown,
                "path not",
            ),
            (
                build_synced_app()
                    .with_field("status.conditions", condition("OrphanedResourceWarning")),
                Healthy,
                "",
            ),
            (
                build_synced_app().with_field("spec.source.path", "moved"),
                Progressing,
                "its new sources",
            ),
            (App::from_revision(PREVIOUS), Unknown, "does not see commit 2222222"),
            (
                App::from_revision(WRITTEN).with_out_of_sync(),
                Progressing,
                "has not synced this release",
            ),
            (build_synced_app().with_out_of_sync(), Unknown, "differs from its sources"),
            (
                build_synced_app()
                    .with_out_of_sync()
                    .with_field("status.resources", prunable_resources),
                Unknown,
                "Job old is pruned",
            ),
        ],
    );
}

#[test]
fn rollback_ignores_health_of_replaced_release() {
    let build_degraded_app = |initiator, phase| {
        App::from_revision(WRITTEN)
            .with_health("Degraded")
            .with_operation(initiator, phase, PREVIOUS)
    };
    let terminated = App::from_revision(WRITTEN)
        .with_health("Degraded")
        .with_operation("auto", "Failed", WRITTEN);
    let terminated = terminated.with_field("status.operationState.message", "Operation terminated");
    assert_cases(
        &build_main_release(),
        [
            (App::from_revision(PREVIOUS).with_health("Degraded"), Unknown, "does not see"),
            (
                App::from_revision(PREVIOUS).with_operation("auto", "Failed", PREVIOUS),
                Unknown,
                "does not see",
            ),
            (build_degraded_app("auto", "Running"), Progressing, "is syncing"),
            (
                build_degraded_app("auto", "Failed").with_out_of_sync(),
                Progressing,
                "has not synced",
            ),
            (
                build_degraded_app("promotion-1", "Succeeded").with_out_of_sync(),
                Progressing,
                "has not synced",
            ),
            (terminated.with_out_of_sync(), Progressing, "has not synced"),
            (
                with_reconciled_at(build_synced_app().with_health("Degraded"), 9),
                Progressing,
                "not been assessed",
            ),
            (
                with_reconciled_at(
                    build_synced_app().with_health("Degraded").with_out_of_sync(),
                    10,
                ),
                Progressing,
                "assessed",
            ),
            (build_mirror_app(PREVIOUS).with_health("Degraded"), Unknown, "no Argo CD application"),
            // The faulty release applied nothing, so the rollback target is still running.
            (App::from_revision(WRITTEN).with_operation("auto", "Failed", PREVIOUS), Healthy, ""),
        ],
    );
}

#[test]
fn overrides_distinguish_releases_at_same_revision() {
    let release = Release::new().with_update(json!({ "kustomize": { "images": [API] } }));
    let images = |tag| json!({ "images": [format!("{API}:{tag}")] });
    let running = |tag| {
        App::new(merge_fields(build_source("main"), json!({ "kustomize": images(tag) })), WRITTEN)
    };
    let patched =
        running("1.6.0").with_health("Degraded").with_operation("auto", "Failed", WRITTEN);
    let patched = patched.with_field("spec.source.kustomize", images("1.5.0"));
    let compared =
        patched.clone().with_field("status.sync.comparedTo.source.kustomize", images("1.5.0"));
    assert_cases(
        &release,
        [
            (running("1.5.0"), Healthy, ""),
            (
                running("1.5.0").with_operation("auto", "Failed", WRITTEN),
                Unhealthy,
                "failed to sync",
            ),
            (running("1.6.0"), Unknown, "at reg.example:5000/api:1.6.0, not"),
            (running("1.6.0").with_health("Degraded"), Unknown, "promote the state again"),
            (running("1.6.0").with_set_owner(), Unknown, "ApplicationSet shops reverts it"),
            (patched, Progressing, "its new sources"),
            (compared.with_out_of_sync(), Progressing, "has not synced"),
            (build_mirror_app(WRITTEN), Unknown, "no source is"),
        ],
    );
}

#[test]
fn accepts_confirmed_descendant_on_shared_branch() {
    assert_cases(
        &build_main_release(),
        [
            (
                App::from_revision(LATER).with_operation(PROMOTION, "Succeeded", WRITTEN),
                Healthy,
                "",
            ),
            // The written commit changed none of its manifests, so nothing was synced.
            (App::from_revision(LATEST).with_operation("auto", "Succeeded", PREVIOUS), Healthy, ""),
            (
                App::from_revision(LATEST).with_operation("auto", "Failed", LATER),
                Unhealthy,
                "failed to sync",
            ),
            (
                App::from_revision(TESTED).with_operation(PROMOTION, "Succeeded", WRITTEN),
                Unknown,
                "keeps its changes",
            ),
        ],
    );
}

#[test]
fn ancestry_checks_cover_only_relevant_revisions() {
    let multi_source_app =
        App::from_sources(&[(build_source("main"), LATER), (build_source("v1"), PREVIOUS)]);
    let cases = [
        (build_synced_app(), vec![]),
        (App::from_revision(LATER).with_operation("auto", "Succeeded", PREVIOUS), vec![LATER]),
        (App::from_revision(LATER).with_operation("auto", "Failed", LATER), vec![LATER]),
        (
            App::from_revision(LATER).with_operation("auto", "Failed", PREVIOUS),
            vec![LATER, PREVIOUS],
        ),
        (multi_source_app, vec![LATER]),
        (build_mirror_app(WRITTEN), vec![]),
        (build_mirror_app(LATER), vec![LATER]),
        (App::from_revision("main"), vec![]),
    ];
    for (row, (app, expected)) in cases.into_iter().enumerate() {
        let checks = list_ancestry_checks(&app.parse(), &build_main_release().to_target());
        assert!(
            checks.iter().all(|c| c.written.as_str() == WRITTEN && c.branch.as_str() == "main")
        );
        let revisions: Vec<&str> = checks.iter().map(|c| c.revision.as_str()).collect();
        assert_eq!(revisions, expected, "row {row}");
    }
}

#[test]
fn sources_are_matched_by_url_and_tracked_branch() {
    let ssh = merge_fields(
        build_source("refs/heads/main"),
        json!({ "repoURL": "git@git.example:Team/config" }),
    );
    let values = json!({ "repoURL": REPO, "targetRevision": "main", "ref": "values" });
    let with_second_source =
        |other| App::from_sources(&[(build_source("main"), WRITTEN), (other, PREVIOUS)]);
    assert_cases(
        &build_main_release(),
        [
            (App::new(ssh.clone(), WRITTEN), Healthy, ""),
            (App::new(ssh, PREVIOUS), Unknown, "does not see"),
            (App::new(build_source(WRITTEN), WRITTEN), Healthy, ""),
            (App::new(build_source(""), LATER), Healthy, ""),
            (App::new(build_source("HEAD"), PREVIOUS), Unknown, "if HEAD is another branch"),
            (App::new(build_source("release"), PREVIOUS), Unknown, "tracks branch main of"),
            (with_second_source(values), Unknown, "does not see"),
            (with_second_source(build_source("v1.0.0")), Healthy, ""),
            (with_second_source(build_source("HEAD")), Healthy, ""),
            (
                with_second_source(merge_fields(
                    build_source("main"),
                    json!({ "repoURL": MIRROR }),
                )),
                Healthy,
                "",
            ),
        ],
    );
}

#[test]
fn repository_alias_is_resolved_by_commit() {
    assert_cases(
        &build_main_release(),
        [
            (build_mirror_app(WRITTEN), Healthy, ""),
            (build_mirror_app(LATER), Healthy, ""),
            (build_mirror_app(WRITTEN).with_health("Degraded"), Unhealthy, "is Degraded"),
            (
                build_mirror_app(PREVIOUS),
                Unknown,
                "tracks branch main of https://git.example/team/config",
            ),
        ],
    );
    let partially_synced = assess_apps(
        &[build_mirror_app(WRITTEN), build_mirror_app(PREVIOUS)],
        &build_main_release(),
    );
    assert_eq!(partially_synced.health.status, Unknown);
}

#[test]
fn every_written_branch_must_be_tracked() {
    let two_repos =
        build_main_release().with_repo_branch("https://git.example/other", "main", TESTED);
    assert_cases(
        &two_repos,
        [
            (build_synced_app(), Unknown, "git.example/other"),
            (build_mirror_app(LATER), Unknown, ""),
        ],
    );
    let two_branches = build_main_release().with_branch("infra", TESTED);
    assert_cases(
        &two_branches,
        [
            (
                App::from_sources(&[
                    (build_source("main"), WRITTEN),
                    (build_source("infra"), TESTED),
                ]),
                Healthy,
                "",
            ),
            (App::new(build_source("HEAD"), WRITTEN), Unknown, "tracks branch infra"),
            (App::new(build_source("HEAD"), LATER), Unknown, "tracks branch"),
        ],
    );
    let head_tracking_apps =
        [App::new(build_source("HEAD"), LATER), App::new(build_source("infra"), TESTED)];
    assert_eq!(assess_apps(&head_tracking_apps, &two_branches).health, Health::HEALTHY);
}

#[test]
fn application_revisions_must_match_state() {
    let chart =
        json!({ "repoURL": "reg.example/charts", "chart": "shop", "targetRevision": "2.x" });
    assert_cases(
        &Release::new().with_commit(),
        [
            (App::from_revision(TESTED), Healthy, ""),
            (App::from_revision(LATER), Unknown, "not at this state's 5555555"),
            (App::new(build_source("v1"), PREVIOUS), Unknown, "not at this state's"),
            (
                App::from_sources(&[
                    (build_source(TESTED), TESTED),
                    (build_source("v1"), PREVIOUS),
                ]),
                Healthy,
                "",
            ),
            (App::new(chart.clone(), "2.1.0"), Healthy, ""),
            (App::new(chart, "2.2.0"), Unknown, "not at this state's 2.1.0"),
        ],
    );
    let copied = Release::new().with_commit().with_branch("env/test", WRITTEN);
    assert_cases(&copied, [(App::new(build_source("env/test"), WRITTEN), Healthy, "")]);
}

#[test]
fn reports_worst_status_and_issue_per_application() {
    let web = |app: App| app.with_field("metadata.name", "web");
    let health = assess_apps(
        &[
            build_synced_app().with_health("Suspended"),
            web(build_synced_app().with_health("Degraded")),
        ],
        &build_main_release(),
    )
    .health;
    assert_eq!(health.status, Unhealthy);
    assert_eq!(
        health.issues,
        [
            "Argo CD application argocd/shop is Suspended",
            "Argo CD application argocd/web is Degraded"
        ]
    );
    assert_eq!(assess_apps(&[], &build_main_release()).health.status, Unknown);
}

#[test]
fn child_is_unhealthy_only_after_parent_syncs() {
    let child = App::new(json!({ "repoURL": MIRROR, "targetRevision": "v1" }), PREVIOUS);
    let status = |parent| {
        assess_apps(&[parent, child.clone().with_health("Degraded")], &build_main_release())
            .health
            .status
    };
    assert_eq!(status(App::from_revision(WRITTEN).with_out_of_sync()), Progressing);
    assert_eq!(status(build_synced_app()), Unhealthy);
}

#[test]
fn requests_refresh_only_for_stale_status() {
    let cases = [
        (with_reconciled_at(build_synced_app(), 9), true),
        (build_synced_app().with_field("spec.source.path", "moved"), true),
        (App::from_revision(PREVIOUS), true),
        (build_mirror_app(PREVIOUS), true),
        (build_synced_app(), false),
        (App::from_revision(LATER), false),
        (build_synced_app().with_health("Progressing"), false),
        (App::from_revision(WRITTEN).with_operation(PROMOTION, "Running", WRITTEN), false),
    ];
    for (row, (app, is_stale)) in cases.into_iter().enumerate() {
        assert_eq!(
            assess_apps(&[app], &build_main_release()).stale_apps.len(),
            usize::from(is_stale),
            "row {row}"
        );
    }
}

#[test]
fn issues_are_stable_across_assessments() {
    let retrying = |attempt| {
        let message = format!("hook failed. Retrying attempt #{attempt} at 10:0{attempt}AM.");
        let app = App::from_revision(WRITTEN).with_operation("auto", "Running", WRITTEN);
        app.with_field("status.operationState.message", message)
    };
    let issues = |app| assess_apps(&[app], &build_main_release()).health.issues;
    assert_eq!(issues(retrying(1)), issues(retrying(2)));
    assert!(issues(retrying(1))[0].ends_with("is retrying a failed sync: hook failed"));
    assert_eq!(issues(App::from_revision(PREVIOUS)), issues(App::from_revision(TESTED)));
}
