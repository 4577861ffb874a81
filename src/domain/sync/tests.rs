use serde_json::json;

use super::*;
use crate::domain::sources::fixtures::*;

fn decide_step(
    app: &App,
    release: &Release,
    progress: SyncProgress,
    is_rollback: bool,
) -> Result<SyncStep, OperationError> {
    decide_next_step(
        &app.parse(),
        &SyncInput { target: release.to_target(), promotion: PROMOTION, is_rollback },
        progress,
    )
}

fn get_step_name(step: SyncStep) -> &'static str {
    match step {
        SyncStep::Patch { .. } => "patch",
        SyncStep::Refresh => "refresh",
        SyncStep::Sync { prune: false } => "sync",
        SyncStep::Sync { prune: true } => "prune",
        SyncStep::Terminate(_) => "terminate",
        SyncStep::Finish(DeployOutcome::Requested) => "done",
        SyncStep::Finish(_) => "busy",
    }
}

fn build_override_release() -> Release {
    Release::new().with_update(json!({ "kustomize": { "images": [API] } }))
}

#[test]
fn latest_operation_determines_step_after_refresh() {
    // Initiator, phase and revision; then the expected step for a promotion and for a rollback.
    let cases = [
        (PROMOTION, "Queued", WRITTEN, "done", "done"),
        (PROMOTION, "Running", WRITTEN, "done", "done"),
        (PROMOTION, "Succeeded", WRITTEN, "done", "done"),
        (PROMOTION, "Failed", WRITTEN, "done", "done"),
        ("auto", "Queued", WRITTEN, "done", "done"),
        ("auto", "Running", WRITTEN, "done", "done"),
        ("auto", "Running", LATER, "done", "done"),
        ("auto", "Succeeded", WRITTEN, "done", "done"),
        ("auto", "Failed", WRITTEN, "sync", "sync"),
        ("auto", "Terminating", WRITTEN, "busy", "busy"),
        ("auto", "Succeeded", PREVIOUS, "sync", "sync"),
        ("auto", "Queued", PREVIOUS, "busy", "busy"),
        ("auto", "Running", PREVIOUS, "busy", "terminate"),
        ("auto", "Terminating", PREVIOUS, "busy", "busy"),
        ("promotion-1", "Running", PREVIOUS, "busy", "terminate"),
        ("promotion-1", "Error", PREVIOUS, "sync", "sync"),
        ("promotion-1", "Succeeded", WRITTEN, "sync", "sync"),
        ("person", "Running", WRITTEN, "busy", "busy"),
    ];
    let release = Release::new().with_branch("main", WRITTEN);
    for (initiator, phase, revision, promotion_step, rollback_step) in cases {
        let app = App::from_revision(LATER).with_operation(initiator, phase, revision);
        let step = |is_rollback| {
            get_step_name(
                decide_step(&app, &release, SyncProgress::Refreshed, is_rollback).unwrap(),
            )
        };
        assert_eq!(
            (step(false), step(true)),
            (promotion_step, rollback_step),
            "{initiator} {phase} {revision}"
        );
    }
}

#[test]
fn operation_with_old_overrides_is_different_release() {
    let app = App::from_revision(WRITTEN).with_operation("auto", "Running", WRITTEN);
    let app = app.with_field("spec.source.kustomize.images", json!([format!("{API}:1.5.0")]));
    let step =
        decide_step(&app, &build_override_release(), SyncProgress::PatchedAndRefreshed, true);
    assert_eq!(get_step_name(step.unwrap()), "terminate");
}

#[test]
fn incomplete_auto_sync_requires_new_sync() {
    let synced = App::from_revision(WRITTEN).with_operation("auto", "Succeeded", WRITTEN);
    let mut release = Release::new();
    let drifted = synced.clone().with_out_of_sync();
    assert_eq!(
        get_step_name(decide_step(&drifted, &release, SyncProgress::Refreshed, false).unwrap()),
        "sync"
    );
    release.update.prune = Some(true);
    assert_eq!(
        get_step_name(decide_step(&synced, &release, SyncProgress::Refreshed, false).unwrap()),
        "prune"
    );
}

#[test]
fn prune_field_overrides_automated_policy() {
    let cases = [
        (None, json!(null), "sync"),
        (None, json!({}), "sync"),
        (None, json!({ "prune": true }), "prune"),
        (None, json!({ "prune": true, "enabled": false }), "sync"),
        (Some(false), json!({ "prune": true }), "sync"),
        (Some(true), json!(null), "prune"),
    ];
    for (field, automated, expected) in cases {
        let mut release = Release::new();
        release.update.prune = field;
        let app =
            App::from_revision(WRITTEN).with_field("spec.syncPolicy.automated", automated.clone());
        let step = decide_step(&app, &release, SyncProgress::Refreshed, false).unwrap();
        assert_eq!(get_step_name(step), expected, "{field:?} {automated}");
    }
}

#[test]
fn initial_step_patches_or_refreshes_unless_sync_exists() {
    let decide_initial =
        |app: &App, release| decide_step(app, &release, SyncProgress::Initial, false).unwrap();
    assert_eq!(decide_initial(&App::from_revision(WRITTEN), Release::new()), SyncStep::Refresh);
    assert_eq!(
        get_step_name(decide_initial(
            &App::from_revision(WRITTEN).with_operation(PROMOTION, "Queued", WRITTEN),
            build_override_release()
        )),
        "done"
    );

    let source = merge_fields(
        build_source("main"),
        json!({ "kustomize": { "images": [format!("{API}:1.5.0")] } }),
    );
    let operations = json!([
        { "op": "test", "path": "/metadata/resourceVersion", "value": "7" },
        { "op": "replace", "path": "/spec/source", "value": source },
    ]);
    assert_eq!(
        decide_initial(&App::from_revision(WRITTEN), build_override_release()),
        SyncStep::Patch { operations, warning: None }
    );
}

#[test]
fn reverted_patch_is_retried_unless_managed() {
    let decide_after_patch = |app: App| {
        decide_step(&app, &build_override_release(), SyncProgress::PatchedAndRefreshed, false)
    };
    assert_eq!(get_step_name(decide_after_patch(App::from_revision(WRITTEN)).unwrap()), "busy");
    let error = decide_after_patch(App::from_revision(WRITTEN).with_set_owner()).unwrap_err();
    assert!(!error.is_transient());
    assert!(
        error.message.starts_with("ApplicationSet shops reverted spec.source.kustomize.images")
    );
}

#[test]
fn unauthorized_application_is_rejected() {
    let cases = [
        (json!({ "towpath/authorized-env": "shop:test" }), true),
        (json!({ "kargo.akuity.io/authorized-env": "shop:test\n" }), true),
        (json!({}), false),
        (json!({ "towpath/authorized-env": "shop:prod" }), false),
        (json!({ "towpath/authorized-env": "other:test" }), false),
        (json!({ "towpath/authorized-env": "shop:test2" }), false),
        (json!({ "towpath/authorized-env": "*:*" }), false),
    ];
    for (annotations, is_allowed) in cases {
        let app =
            App::from_revision(WRITTEN).with_field("metadata.annotations", annotations.clone());
        match decide_step(&app, &build_override_release(), SyncProgress::Initial, true) {
            Ok(_) => assert!(is_allowed, "{annotations}"),
            Err(error) => {
                assert!(!is_allowed && !error.is_transient(), "{annotations}");
                assert!(error.message.ends_with("`towpath/authorized-env: shop:test`"));
            }
        }
    }
}
