use serde_json::{Value, json};

use super::*;
use crate::domain::sources::fixtures::merge_fields;

fn build_version(name: &str, field: Value) -> Value {
    json!({"name": name, "served": true, "schema": {"openAPIV3Schema": {"properties": {"a": field}}}})
}

fn build_crd(versions: impl IntoIterator<Item = Value>) -> Value {
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "things.acme.example"},
        "spec": {"group": "acme.example", "names": {"kind": "Thing"}, "scope": "Namespaced", "versions": Vec::from_iter(versions)},
        "status": {"storedVersions": ["v1"]},
    })
}

#[test]
fn schema_may_only_loosen() {
    let nested = |field: Value| json!({"items": {"additionalProperties": field}});
    #[rustfmt::skip]
    let cases = [
        (json!({"properties": {"b": {}}}), json!({}), "a.b is removed"),
        (json!({}), json!({"properties": {"b": {"default": 1}}}), ""),
        (json!({}), json!({"required": ["b"]}), "a.b becomes required"),
        (json!({"required": ["b"]}), json!({"required": []}), ""),
        (json!({"type": "string"}), json!({"type": "integer"}), r#"a changes type from "string" to "integer""#),
        (json!({}), json!({"default": ""}), r#"a gains default """#),
        (json!({"default": false}), json!({}), "a loses default false"),
        (json!({"default": {"x": 1, "y": 2}}), json!({"default": {"y": 2.0, "x": 1}}), ""),
        (json!({}), json!({"enum": ["x"]}), r#"a gains enum ["x"]"#),
        (json!({"enum": ["x", "y"]}), json!({"enum": ["x", "z"]}), r#"a no longer allows "y""#),
        (json!({"enum": ["x"]}), json!({"enum": ["y", "x"]}), ""),
        (json!({"enum": ["x"]}), json!({}), ""),
        (json!({}), json!({"minimum": -5}), "a gains minimum -5"),
        (json!({"minLength": 1}), json!({"minLength": 2}), "a changes minLength from 1 to 2"),
        (json!({"minItems": 2, "maximum": 5}), json!({"maximum": 6}), ""),
        (json!({}), json!({"maxProperties": 3}), "a gains maxProperties 3"),
        (json!({"maxItems": 3}), json!({"maxItems": 2}), "a changes maxItems from 3 to 2"),
        (json!({"pattern": "x"}), json!({}), r#"a loses pattern "x""#),
        (json!({"nullable": true}), json!({}), "a loses nullable true"),
        (json!({}), json!({"nullable": false, "format": "", "x-kubernetes-validations": [], "examples": [1]}), ""),
        (json!({"description": "old"}), json!({"description": "new"}), ""),
        (json!({}), json!({"x-kubernetes-validations": [{"rule": "no"}]}), r#"a gains x-kubernetes-validations [{"rule":"no"}]"#),
        (json!({"additionalProperties": true}), json!({}), "a changes its additionalProperties"),
        (nested(json!({})), nested(json!({"format": "uri"})), r#"a[*].* gains format "uri""#),
    ];
    for (before, after, expected) in cases {
        let actual = crd::find_unsafe_changes(
            &build_crd([build_version("v1", before)]),
            &build_crd([build_version("v1", after)]),
        );
        assert_eq!(actual.concat().trim_start_matches("in v1, "), expected);
    }
}

#[test]
fn unsafe_version_and_scope_changes_are_reported() {
    let [v1, v2] = [("v1", "string"), ("v2", "integer")]
        .map(|(name, kind)| build_version(name, json!({"type": kind})));
    let alpha = build_version("v2alpha1", json!({"type": "string", "maxLength": 3}));
    let live = build_crd([v1.clone()]);
    let find_problems = |change: Value, versions: &[&Value]| {
        let mut new = build_crd(versions.iter().copied().cloned());
        new["spec"] = merge_fields(new["spec"].take(), change);
        crd::find_unsafe_changes(&live, &new).join("; ")
    };
    assert!(find_problems(json!({"scope": "Cluster"}), &[&v1]).contains("its scope changes"));
    assert_eq!(
        find_problems(json!({}), &[&v2]),
        "version v1 is removed, though objects may be stored in it"
    );
    assert!(find_problems(json!({}), &[&v2, &v1]).starts_with("from v1 to v2, a changes type"));
    assert_eq!(find_problems(json!({"conversion": {"strategy": "Webhook"}}), &[&v1, &v2]), "");
    assert_eq!(find_problems(json!({}), &[&v1, &alpha]), "");
    let two_version_crd = build_crd([v1.clone(), v2]);
    assert_eq!(crd::find_unsafe_changes(&two_version_crd, &two_version_crd), [""; 0]);
    assert_eq!(crd::find_unsafe_changes(&two_version_crd, &build_crd([v1])), [""; 0]);
}

fn build_object(api_version: &str, kind: &str, fields: Value) -> Value {
    merge_fields(
        json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "a"}}),
        fields,
    )
}

fn build_managed_object(target: &Value, live: Value, modified: bool) -> ManagedObject {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    ManagedObject {
        group: crate::model::parse_api_group(&text(&live["apiVersion"])).to_owned(),
        kind: text(&live["kind"]),
        namespace: if live["kind"] == "CustomResourceDefinition" { "" } else { "shop" }.to_owned(),
        name: text(&live["metadata"]["name"]),
        target_state: target.clone(),
        live_state: live,
        modified,
    }
}

fn run_preflight(
    objects: &[Value],
    live: Vec<ManagedObject>,
    project: Value,
    prune: bool,
) -> Preflight {
    let spec = json!({"destination": {"server": "https://k8s", "namespace": "shop"}});
    let app = json!({"metadata": {"name": "shop", "namespace": "argocd"}, "spec": spec});
    let permissive_project = json!({"destinations": [{"server": "*", "namespace": "*"}], "clusterResourceWhitelist": [{"group": "*", "kind": "*"}]});
    evaluate_preflight(PreflightInput {
        app: &serde_json::from_value(app).unwrap(),
        update: &serde_json::from_value(json!({"appName": "shop", "prune": prune})).unwrap(),
        candidate: RenderedObjects::Objects(objects.to_vec()),
        unpreviewed: Vec::new(),
        live: Ok(live),
        project: Ok(serde_json::from_value(merge_fields(permissive_project, project)).unwrap()),
        permissions: Vec::new(),
    })
}

#[test]
fn reports_only_release_changes_and_drift() {
    let pod = |spec: Value| build_object("v1", "Pod", json!({"spec": spec}));
    let deployed = pod(json!({"cpu": "1000m", "size": 1, "extra": {"on": true}}));
    let live =
        pod(json!({"cpu": "1", "size": 1, "extra": {"on": true, "default": 1}, "dns": "Default"}));
    let live = merge_fields(live, json!({"status": {"up": true}}));
    for (spec, has_drifted, expected) in [
        (deployed["spec"].clone(), false, vec![]),
        (json!({"cpu": "1000m", "size": 2, "none": {}}), false, vec!["spec.size", "spec.extra.on"]),
        (deployed["spec"].clone(), true, vec!["spec.cpu"]),
    ] {
        let actual = run_preflight(
            &[pod(spec)],
            vec![build_managed_object(&deployed, live.clone(), has_drifted)],
            json!({}),
            false,
        );
        assert_eq!(
            Vec::from_iter(actual.changes.iter().flat_map(|change| &change.fields)),
            expected
        );
        assert_eq!(actual.action == Action::Unchanged, expected.is_empty());
    }
}

#[test]
fn skips_secrets_and_hooks_and_rejects_crd_pruning() {
    let secret = |value: &str| build_object("v1", "Secret", json!({"data": {"key": value}}));
    let hook =
        json!({"metadata": {"name": "a", "annotations": {"argocd.argoproj.io/hook": "PreSync"}}});
    let objects = [secret("marked"), build_object("batch/v1", "Job", hook)];
    let live = || {
        vec![
            build_managed_object(&secret("++++"), secret("++++"), false),
            build_managed_object(&build_crd([]), build_crd([]), false),
        ]
    };
    let unpruned_report = run_preflight(&objects, live(), json!({}), false);
    assert_eq!(
        (unpruned_report.action, &unpruned_report.problems[..]),
        (Action::Unchanged, &[][..])
    );
    assert_eq!(unpruned_report.not_checked, ["the values of Secret shop/a, which Argo CD hides"]);
    assert_eq!(unpruned_report.changes[0].change, ObjectChangeKind::Abandon);
    assert!(
        run_preflight(&objects, live(), json!({}), true).problems[0].contains("would be pruned")
    );
    assert!(
        run_preflight(&[build_crd([])], Vec::new(), json!({}), true).not_checked[0]
            .contains("is new to this application")
    );
}

#[test]
fn project_rules_match_argocd() {
    let config_map = build_object("v1", "ConfigMap", json!({}));
    let role = build_object("rbac.authorization.k8s.io/v1", "ClusterRole", json!({}));
    let custom_resource = build_object("acme.example/v1", "Thing", json!({}));
    let other_namespace = build_object(
        "v1",
        "ConfigMap",
        json!({"metadata": {"name": "a", "namespace": "kube-system"}}),
    );
    let with_destinations = |rules: Value| json!({"destinations": rules});
    let no_cluster_kinds = json!({"clusterResourceWhitelist": []});
    #[rustfmt::skip]
    let cases = [
        (vec![config_map.clone()], no_cluster_kinds.clone(), "", ""),
        (vec![role.clone()], no_cluster_kinds.clone(), "not allow rbac.authorization.k8s.io/ClusterRole", ""),
        (vec![role.clone()], json!({"clusterResourceWhitelist": [{"group": "*", "kind": "Cluster*", "name": "a*"}]}), "", ""),
        (vec![role], json!({"clusterResourceBlacklist": [{"group": "*", "kind": "*", "name": "a"}]}), "not allow", ""),
        (vec![config_map.clone()], json!({"namespaceResourceBlacklist": [{"group": "", "kind": "ConfigMap"}]}), "not allow ConfigMap", ""),
        (vec![config_map.clone()], json!({"namespaceResourceWhitelist": [{"group": "apps", "kind": "*"}]}), "not allow ConfigMap", ""),
        (vec![custom_resource], no_cluster_kinds, "", "depends on whether that has a namespace"),
        (vec![other_namespace.clone()], with_destinations(json!([{"server": "https://*", "namespace": "sho?"}])), r#"namespace "kube-system""#, ""),
        (vec![other_namespace], with_destinations(json!([{"server": "*", "namespace": "*"}, {"server": "*", "namespace": "!kube-*"}])), "kube-system", ""),
        (vec![config_map.clone()], with_destinations(json!([{"server": "https://other", "namespace": "*"}])), "of cluster https://k8s", ""),
        (vec![config_map.clone()], with_destinations(json!([{"name": "prod", "namespace": "shop"}])), "", "one names the cluster by name"),
        (vec![config_map.clone()], with_destinations(json!([{"name": "prod", "namespace": "other"}])), "not allow namespace", ""),
        (vec![config_map], json!({"permitOnlyProjectScopedClusters": true}), "", "project default's own"),
    ];
    for (objects, project, problem, not_checked) in cases {
        let actual = run_preflight(&objects, Vec::new(), project.clone(), false);
        for (lines, expected) in [(&actual.problems, problem), (&actual.not_checked, not_checked)] {
            assert!(
                lines.len() == usize::from(!expected.is_empty())
                    && lines.concat().contains(expected),
                "{project}: {actual:?}"
            );
        }
    }
}

#[test]
fn truncation_keeps_problems_and_counts_omitted() {
    let config_maps = (0..2000)
        .map(|n| build_object("v1", "ConfigMap", json!({"metadata": {"name": format!("m{n}")}})));
    let long_report = run_preflight(&Vec::from_iter(config_maps), Vec::new(), json!({}), false);
    let failed_report = run_preflight(&[], Vec::new(), json!({"destinations": []}), false);
    let mut reports = [long_report, failed_report];
    truncate_reports(&mut reports, MAX_STORED_BYTES);
    assert_eq!(
        (reports[0].changes.len() + reports[0].left_out, reports[1].problems.len()),
        (2000, 1)
    );
    assert!(json!(reports).to_string().len() < MAX_STORED_BYTES + 1000);
}
