//! The Argo CD endpoints that waits and preflight read.

use std::assert_matches;

use serde_json::{Value, json};
use towpath::{
    clients::argocd::Refresh,
    domain::preflight::{PreflightInput, evaluate_preflight},
    model::{Action, PartName, Preflight, RenderedObjects, WaitFor},
};

use super::harness::{TestHarness, run_on_each_server};

/// A CRD outlives its application, so each test uses a unique API group.
fn build_crd(harness: &TestHarness, size: Value) -> String {
    let group = format!("{}.example", harness.name.name);
    let spec = json!({"type": "object", "properties": {"size": size}});
    let schema = json!({"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}});
    let crd = json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("things.{group}")},
        "spec": {
            "group": group,
            "names": {"kind": "Thing", "plural": "things"},
            "scope": "Namespaced",
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
        },
    });
    format!("---\n{crd}\n")
}

/// Commits `manifests` to a branch that the application does not track, and checks that commit.
async fn run_preflight(harness: &TestHarness, manifests: &str) -> Preflight {
    harness.repo.set_branch("preview", "main");
    let commit = harness.repo.commit(
        "preview",
        "Preview",
        &[("test/workload.yaml", manifests), ("note", "new")],
    );
    let client = &harness.client;
    let app = harness.client.get_application(&harness.name, Refresh::No).await.unwrap();
    evaluate_preflight(PreflightInput {
        app: &app,
        update: &serde_json::from_value(json!({"appName": harness.name.name})).unwrap(),
        candidate: client.render_manifests(&app, &[Some(commit)]).await.unwrap(),
        unpreviewed: Vec::new(),
        live: Ok(client.list_managed_objects(&harness.name).await.unwrap()),
        project: Ok(client.get_project_rules(app.get_project()).await.unwrap()),
        permissions: vec![("sync", Ok(client.check_permission("sync", &app).await.unwrap()))],
    })
}

#[tokio::test]
async fn reads_live_object_and_returns_none_if_missing() {
    run_on_each_server(async |harness| {
        harness.install_app(harness.build_app()).await;
        let app = serde_json::from_value(json!({"appName": "a"})).unwrap();
        for (name, exists) in [(harness.name.name.as_str(), true), ("absent", false)] {
            let wait_spec =
                json!({"appName": "a", "apiVersion": "v1", "kind": "PodTemplate", "name": name});
            let wait_spec: WaitFor = serde_json::from_value(wait_spec).unwrap();
            let wait = wait_spec.resolve_for_app(&PartName::Whole, &app).unwrap().unwrap();
            let live_object =
                harness.client.get_object(&harness.name, &wait, "default").await.unwrap();
            assert_eq!(
                live_object.map(|object| object["metadata"]["name"].clone()),
                exists.then(|| json!(name))
            );
        }
    })
    .await;
}

#[tokio::test]
async fn preflight_compares_revision_with_live_objects() {
    run_on_each_server(async |harness| {
        let installed = harness.build_workload("1.0.0") + &build_crd(harness, json!({"type": "number", "minimum": 1}));
        harness.commit_workload(&installed);
        harness.install_app(harness.build_app()).await;
        let unchanged = run_preflight(harness, &installed).await;
        assert_eq!((unchanged.action, unchanged.problems, unchanged.not_checked), (Action::Unchanged, vec![], vec![]));

        // The API server drops these, so they are never in the live CRD.
        let equivalent_schema = json!({"type": "number", "minimum": 1.0, "nullable": false, "required": []});
        assert_eq!(run_preflight(harness, &(harness.build_workload("1.0.0") + &build_crd(harness, equivalent_schema))).await.problems, [""; 0]);

        let next = harness.build_workload("1.1.0") + &build_crd(harness, json!({"type": "number", "minimum": 2}));
        let report = run_preflight(harness, &next).await;
        let fields: Vec<_> = report.changes.iter().flat_map(|change| &change.fields).collect();
        let minimum_path = "spec.versions[0].schema.openAPIV3Schema.properties.spec.properties.size.minimum";
        assert_eq!(fields, [minimum_path, "template.spec.containers[0].image"]);
        assert_matches!(&report.problems[..], [problem] if problem.contains("spec.size changes minimum from 1"));

        let broken = run_preflight(harness, "kind: [").await;
        assert!(broken.problems.concat().starts_with("Argo CD cannot render"), "{broken:?}");
    })
    .await;
}

#[tokio::test]
async fn git_outage_is_not_reported_as_render_failure() {
    run_on_each_server(async |harness| {
        harness.install_app(harness.build_app()).await;
        let app = harness.client.get_application(&harness.name, Refresh::No).await.unwrap();
        let revision = [Some(harness.repo.commit("preview", "Preview", &[("test/new.yaml", "")]))];
        harness.set_git_down(true);
        assert!(harness.client.render_manifests(&app, &revision).await.is_err_and(|error| error.is_transient()));
        harness.set_git_down(false);
        assert_matches!(harness.client.render_manifests(&app, &revision).await, Ok(RenderedObjects::Objects(objects)) if objects.len() == 1);
    })
    .await;
}
