//! Input that would silently disable a check: blank fields, short years and remote-tracking refs.

use serde_json::json;
use towpath::{
    manifest::{admission::check_manifests, parse},
    model::{ManifestFile, Resource},
};

use crate::harness::samples::*;

fn list_problems(text: &str) -> Vec<String> {
    let text = text.replace("$REPO", "https://git.example/acme/config").replace("$IMAGE", "nginx");
    let result = parse(&[ManifestFile { name: "f".into(), text }])
        .and_then(|manifests| check_manifests(&manifests, &[]));
    result.err().unwrap_or_default().iter().map(ToString::to_string).collect()
}

#[track_caller]
fn assert_one_problem(text: &str, field: &str, message: &str) {
    let problems = list_problems(text);
    let is_expected = matches!(
        &problems[..],
        [problem] if problem.contains(&format!("{field}: ")) && problem.contains(message)
    );
    assert!(is_expected, "{text}\nexpected {field}: {message}\nfound {problems:#?}");
}

fn format_image_subscriber(fields: &str) -> String {
    let subscriptions = format!("{{repos: {{images: [{{repoURL: $IMAGE, {fields}}}]}}}}");
    format_environment("shop/test", &subscriptions, &format_app_sync("test"))
}

fn format_writer(fields: &str) -> String {
    let update = format_kustomize_update("test").replace("writeBranch: main", fields);
    format_environment("shop/test", IMAGE_SUBSCRIPTION, &update)
}

#[test]
fn blank_field_is_rejected() {
    let connection =
        format_resource("Connection", "git", "{type: git, url: 'https://git.example'}");
    for blank in ["", "null", "~", "''", "' '"] {
        for field in ["soak", "upstreams", "healthDeadline"] {
            let policy = format!("{}{field}: {blank}\n", format_policy("shop/prod", true));
            assert_one_problem(&policy, field, "is empty");
        }
        for field in ["semverConstraint", "allowTags", "platform", "strictSemvers"] {
            let environment = format_image_subscriber(&format!("{field}: {blank}"));
            assert_one_problem(&environment, field, "is empty");
        }
        let namespaced = connection.replace("name: git", &format!("name: git, namespace: {blank}"));
        assert_one_problem(&namespaced, "metadata.namespace", "is empty");
    }
    for field in ["approvals", "autoRollback", "authorizedPromoters"] {
        let policy = format!("{}{field}:\n", format_policy("shop/prod", true));
        assert_one_problem(&policy, field, "is empty");
    }
    let environment = format_image_subscriber("");
    assert_eq!(list_problems(&environment), [""; 0]);
    for (from, to, field) in [
        ("namespace: shop", "namespace: ", "metadata.namespace"),
        ("namespace: shop", "labels: {tier: }", "metadata.labels.tier"),
        ("namespace: shop", "labels: ", "metadata.labels"),
        ("{subscriptions", "{verification: {checks: }, subscriptions", "verification.checks"),
        ("repoURL: $IMAGE, ", "repoURL: $IMAGE, ignoreTags: ", "ignoreTags"),
        ("repoURL: $IMAGE, ", "repoURL: $IMAGE, updateStrategy: ", "updateStrategy"),
    ] {
        assert_one_problem(&environment.replace(from, to), field, "is empty");
    }
    assert_one_problem(&format_image_subscriber("allowTags: 'regexp:'"), "allowTags", "no pattern");
}

#[test]
fn terraform_input_accepts_null_but_not_blank() {
    let example = include_str!("../../examples/terraform/pipeline.yaml");
    let (before, after) = example.split_once(" inputs:\n").unwrap();
    let indent = &after[..after.len() - after.trim_start().len()];
    let add_input = |value: &str| format!("{before} inputs:\n{indent}extra: {value}\n{after}");
    assert_eq!(list_problems(&add_input("null")), [""; 0]);
    for value in ["", "{nested: }"] {
        assert_one_problem(&add_input(value), "inputs.extra", "has an empty value");
    }
}

#[test]
fn freeze_requires_four_digit_year() {
    let format_freeze = |from: &str, to: &str| {
        format_resource("Freeze", "sale", &format!("{{from: '{from}', to: '{to}', timeZone: UTC}}"))
    };
    assert_eq!(list_problems(&format_freeze("2027-01-08T00:00", "2027-01-09 00:00")), [""; 0]);
    for from in ["27-01-08 00:00", "08-01-27 00:00", "227-01-08 00:00"] {
        assert_one_problem(&format_freeze(from, "2027-01-09 00:00"), "spec.from", "four digits");
    }
    assert_eq!(list_problems(&format_freeze("27-01-08 00:00", "27-01-09 00:00")).len(), 2);
}

#[test]
fn remote_tracking_ref_is_rejected_as_branch() {
    for name in ["origin/main", "remotes/origin/main", "refs/remotes/fork/main", "heads/main"] {
        let writer = format_writer(&format!("writeBranch: {name}"));
        assert_one_problem(&writer, "writeBranch", "write main");
        let reader = format_writer(&format!("writeBranch: live, readBranch: {name}"));
        assert_one_problem(&reader, "readBranch", "write main");
        let subscriptions = format!("{{repos: {{git: [{{repoURL: $REPO, branch: {name}}}]}}}}");
        let subscriber = format_environment("shop/test", &subscriptions, &format_app_sync("test"));
        assert_one_problem(&subscriber, "git[0].branch", "write main");
    }
    assert_one_problem(&format_writer("writeBranch: refs/tags/v1"), "writeBranch", "name a branch");
    for name in ["refs/heads/main", "env/origin", "origin", "original/main"] {
        assert_eq!(list_problems(&format_writer(&format!("writeBranch: {name}"))), [""; 0]);
    }
}

#[test]
fn stored_resources_load_although_apply_rejects_them() {
    let metadata = json!({"namespace": "shop", "name": "old"});
    let window = json!({"from": "27-01-08 00:00", "to": "27-01-09 00:00", "timeZone": "UTC"});
    let update = json!({"repoURL": "https://git.example/a/b", "writeBranch": "origin/main"});
    let image = json!({"repoURL": "nginx", "updateStrategy": "Name", "allowTags": ""});
    for stored in [
        json!({"kind": "Freeze", "metadata": metadata, "spec": window}),
        json!({"kind": "Environment", "metadata": metadata, "spec": {
            "subscriptions": {"repos": {"images": [image]}},
            "promotionMechanisms": {"gitRepoUpdates": [update]},
        }}),
    ] {
        assert_eq!(json!(serde_json::from_value::<Resource>(stored.clone()).unwrap()), stored);
    }
}
