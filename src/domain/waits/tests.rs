use serde_json::json;

use super::*;
use crate::model::{HealthStatus, PartName, WaitFor};

fn build_wait_for(mut fields: Value) -> WaitFor {
    for (key, value) in
        [("appName", "shop"), ("apiVersion", "apps/v1"), ("kind", "Thing"), ("name", "a")]
    {
        fields.as_object_mut().unwrap().entry(key).or_insert(value.into());
    }
    serde_json::from_value(fields).unwrap()
}

fn resolve_wait(wait_for: &WaitFor) -> ResolvedWait<'_> {
    let app = serde_json::from_value(json!({"appName": "shop"})).unwrap();
    wait_for.resolve_for_app(&PartName::Whole, &app).unwrap().unwrap()
}

#[track_caller]
fn assert_health(fields: Value, object: Value, status: HealthStatus, issue: &str) {
    let health = assess_wait(
        &resolve_wait(&build_wait_for(fields)),
        Some(&object),
        &["a".repeat(40).parse().unwrap()],
    );
    assert!(
        health.status == status && health.issues.concat().contains(issue),
        "{object}: {health:?}"
    );
}

#[test]
fn field_pattern_matches_entire_value() {
    let revision = |digit: &str| format!("main@sha1:{}", digit.repeat(40));
    let object = json!({
        "metadata": {"annotations": {"a.b/c": "on"}, "ours": revision("a"), "theirs": revision("b")},
        "status": {"phase": "NotReady", "pods": [{"ready": true}], "count": 3, "gone": null, "log": "a\nReady"},
    });
    for (path, pattern, status, issue) in [
        ("status.phase", "NotReady", Healthy, ""),
        ("status.phase", "Ready", Progressing, r#"has status.phase at "NotReady""#),
        ("status.phase", "Not|Ready", Progressing, ""),
        ("status.log", "(?m)Ready", Progressing, r#""a\nReady""#),
        ("status.pods[0].ready", "true", Healthy, ""),
        ("status.pods[1].ready", "true", Progressing, "has no status.pods[1].ready yet"),
        ("metadata.ours", "main@sha1:{commit}", Healthy, ""),
        ("metadata.theirs", "main@sha1:{commit}", Progressing, "main@sha1:bbb"),
        ("status.count", "[1-9]", Healthy, ""),
        (r#"metadata.annotations["a.b/c"]"#, "on", Healthy, ""),
        ("status.pods", "*", Healthy, ""),
        ("status.gone", "*", Progressing, "has no"),
        ("status.pods", ".*", Unknown, "a list or a map"),
    ] {
        assert_health(json!({"fields": {path: pattern}}), object.clone(), status, issue);
    }
}

#[test]
fn condition_requires_current_generation() {
    let ready = || json!({"conditions": [{"type": "Ready"}]});
    let object = |status: Value| json!({"metadata": {"generation": 2}, "status": status});
    let with_condition = |condition: Value| object(json!({"conditions": [condition]}));
    for (object, status, issue) in [
        (
            with_condition(json!({"type": "Ready", "status": "True", "observedGeneration": 2})),
            Healthy,
            "",
        ),
        (with_condition(json!({"type": "Ready", "status": "True"})), Healthy, ""),
        (
            with_condition(json!({"type": "Ready", "status": "True", "observedGeneration": 1})),
            Progressing,
            "previous",
        ),
        (
            with_condition(json!({"type": "Ready", "status": "False", "message": "no\nquorum"})),
            Progressing,
            "(no quorum)",
        ),
        (
            with_condition(json!({"type": "Other", "status": "True"})),
            Progressing,
            "no condition Ready",
        ),
        (
            object(
                json!({"observedGeneration": "1", "conditions": [{"type": "Ready", "status": "True"}]}),
            ),
            Progressing,
            "previous",
        ),
        (json!("not an object"), Progressing, "no condition"),
    ] {
        assert_health(ready(), object, status, issue);
    }
    let stale = object(json!({"observedGeneration": 1, "phase": "Up"}));
    assert_health(json!({"fields": {"status.phase": "Up"}}), stale, Progressing, "previous");
}

#[test]
fn rollout_status_matches_kubectl() {
    let three_replicas = json!({"replicas": 3});
    let on_delete = json!({"updateStrategy": {"type": "OnDelete"}});
    let partitioned = json!({"replicas": 3, "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"partition": 2}}});
    let deadline_exceeded = json!([{"type": "Progressing", "reason": "ProgressDeadlineExceeded"}]);
    #[rustfmt::skip]
    let cases = [
        ("Deployment", &three_replicas, json!({"replicas": 3, "updatedReplicas": 3, "availableReplicas": 3}), Healthy, ""),
        ("Deployment", &json!({"replicas": 0}), json!({}), Healthy, ""),
        ("Deployment", &three_replicas, json!({"replicas": 3, "updatedReplicas": 1}), Progressing, "1 of 3 pods updated"),
        ("Deployment", &three_replicas, json!({"replicas": 4, "updatedReplicas": 3, "availableReplicas": 3}), Progressing, "1 old pods"),
        ("Deployment", &three_replicas, json!({"replicas": 3, "updatedReplicas": 3}), Progressing, "0 of 3 pods available"),
        ("Deployment", &three_replicas, json!({"conditions": deadline_exceeded}), Unhealthy, "progress deadline"),
        ("Deployment", &three_replicas, json!({"conditions": deadline_exceeded, "observedGeneration": 1}), Progressing, "previous generation"),
        ("Deployment", &three_replicas, json!({"observedGeneration": null}), Progressing, "not been seen"),
        ("DaemonSet", &json!({}), json!({"desiredNumberScheduled": 2, "updatedNumberScheduled": 2, "numberAvailable": 2}), Healthy, ""),
        ("DaemonSet", &json!({}), json!({"desiredNumberScheduled": 2, "updatedNumberScheduled": 2, "numberAvailable": 1}), Progressing, "available"),
        ("DaemonSet", &on_delete, json!({}), Unknown, "OnDelete"),
        ("StatefulSet", &partitioned, json!({"readyReplicas": 3, "updatedReplicas": 1}), Healthy, ""),
        ("StatefulSet", &partitioned, json!({"readyReplicas": 3}), Progressing, "0 of 1 pods updated"),
        ("StatefulSet", &three_replicas, json!({"readyReplicas": 2}), Progressing, "2 of 3 pods ready"),
        ("StatefulSet", &three_replicas, json!({"readyReplicas": 3, "updateRevision": "b", "currentRevision": "a"}), Progressing, "new revision"),
    ];
    for (kind, spec, mut status, expected, issue) in cases {
        status.as_object_mut().unwrap().entry("observedGeneration").or_insert(2.into());
        let object = json!({"metadata": {"generation": 2}, "spec": spec, "status": status});
        assert_health(json!({"kind": kind, "rollout": true}), object, expected, issue);
    }
}

#[test]
fn namespace_resolves_from_application() {
    let app = json!({
        "metadata": {"name": "shop", "namespace": "argocd"},
        "spec": {"destination": {"namespace": "home"}},
        "status": {"resources": [{"group": "apps", "kind": "Thing", "name": "a"}]},
    });
    let app = serde_json::from_value(app).unwrap();
    for (fields, expected) in
        [(json!({}), ""), (json!({"name": "b"}), "home"), (json!({"namespace": "own"}), "own")]
    {
        assert_eq!(resolve_namespace(&resolve_wait(&build_wait_for(fields)), &app), expected);
    }
}
