use serde_json::{Value, json};

use super::{fixtures::*, *};

/// Returns the rewritten sources, after asserting that a second rewrite changes nothing.
fn rewrite_and_verify(app: &App, release: &Release) -> Vec<Value> {
    let app = app.parse();
    let sources = rewrite_sources(&app, app.get_sources(), &release.to_target()).unwrap().sources;
    assert_eq!(rewrite_sources(&app, &sources, &release.to_target()).unwrap().changes, []);
    sources
}

fn get_error_message(app: &App, release: &Release) -> String {
    let error = compute_changes(&app.parse(), &release.to_target()).unwrap_err();
    assert!(!error.is_transient());
    error.message
}

fn build_chart_source(url: &str, name: &str) -> Value {
    json!({ "repoURL": url, "chart": name, "targetRevision": "2.0.0" })
}

fn build_helm_tag_update(key: &str) -> Value {
    json!({ "helm": { "images": [{ "image": "nginx", "key": key, "value": "Tag" }] } })
}

#[test]
fn kustomize_update_preserves_names_and_other_overrides() {
    let cases = [
        (API, "", "reg.example:5000/api:1.5.0"),
        (API, "reg.example:5000/api", "reg.example:5000/api:1.5.0"),
        (API, "redis:7 reg.example:5000/api:1.4.0", "redis:7 reg.example:5000/api:1.5.0"),
        (API, "reg.example:5000/api:1.4.0@sha256:0ld", "reg.example:5000/api:1.5.0"),
        (API, "reg.example:5000/api@sha256:0ld", "reg.example:5000/api:1.5.0"),
        (API, "reg.example:5000/web:1", "reg.example:5000/web:1 reg.example:5000/api:1.5.0"),
        (API, "api=reg.example:5000/api:1.4.0", "api=reg.example:5000/api:1.5.0"),
        ("nginx", "nginx=mirror.example/nginx:1", "nginx=mirror.example/nginx:20240115"),
        ("nginx", "docker.io/library/nginx:1", "docker.io/library/nginx:20240115"),
        ("nginx", "a=nginx:1 b=nginx:2", "a=nginx:20240115 b=nginx:20240115"),
        ("nginx", "nginx-exporter:1", "nginx-exporter:1 nginx:20240115"),
    ];
    for (image, before, after) in cases {
        let with_images = |images: &str| {
            let images: Vec<&str> = images.split_whitespace().collect();
            merge_fields(
                build_source("main"),
                json!({ "kustomize": { "images": images, "namePrefix": "a-" } }),
            )
        };
        let release = Release::new().with_update(json!({ "kustomize": { "images": [image] } }));
        let app = App::new(with_images(before), WRITTEN);
        assert_eq!(rewrite_and_verify(&app, &release), [with_images(after)], "{before}");
    }
}

#[test]
fn tag_and_digest_change_together() {
    let mut release = Release::new().with_update(json!({ "kustomize": { "images": ["nginx"] } }));
    release.pin = PinMode::Digest;
    let app = App::from_revision(WRITTEN)
        .with_field("spec.source.kustomize.images", json!(["nginx:1@sha256:0ld"]));
    let change = SourceChange {
        field: "spec.source.kustomize.images[nginx]".into(),
        before: Some("nginx:1@sha256:0ld".into()),
        after: format!("nginx:20240115@{}", build_digest()),
    };
    assert_eq!(compute_changes(&app.parse(), &release.to_target()).unwrap(), [change]);
}

#[test]
fn helm_update_forces_strings_and_preserves_other_fields() {
    let helm = |tag: Value| {
        let parameters = json!([{ "name": "replicas", "value": "3" }, tag]);
        let helm = json!({ "parameters": parameters, "valuesObject": { "a": [1] } });
        merge_fields(build_source("main"), json!({ "helm": helm, "fieldOfTheFuture": true }))
    };
    let release = Release::new().with_update(build_helm_tag_update("image.tag"));
    let expected = helm(json!({ "name": "image.tag", "value": "20240115", "forceString": true }));
    for (value, field) in [("1", "[image.tag]"), ("20240115", "[image.tag].forceString")] {
        let app = App::new(helm(json!({ "name": "image.tag", "value": value })), WRITTEN);
        assert_eq!(rewrite_and_verify(&app, &release), std::slice::from_ref(&expected));
        let changes = compute_changes(&app.parse(), &release.to_target()).unwrap();
        let fields: Vec<_> = changes.into_iter().map(|change| change.field).collect();
        assert_eq!(fields, [format!("spec.source.helm.parameters{field}")]);
    }
}

#[test]
fn keys_use_helm_set_syntax() {
    let cases = [
        ("sidecars.0.tag", "sidecars[0].tag"),
        ("sidecars[1][2].tag", "sidecars[1][2].tag"),
        (r"labels.corp\.example/build", r"labels.corp\.example/build"),
        ("a=b,c", r"a\=b\,c"),
    ];
    for (key, name) in cases {
        let sources = rewrite_and_verify(
            &App::from_revision(WRITTEN),
            &Release::new().with_update(build_helm_tag_update(key)),
        );
        let parameter = json!({ "name": name, "value": "20240115", "forceString": true });
        assert_eq!(sources[0]["helm"]["parameters"], json!([parameter]));
    }
}

#[test]
fn target_revision_prefers_single_written_commit() {
    let release = || Release::new().with_update(json!({ "updateTargetRevision": true }));
    let cases = [
        (release().with_commit(), TESTED),
        (release().with_branch("env/test", WRITTEN), WRITTEN),
        (release().with_commit().with_branch("env/test", WRITTEN), WRITTEN),
        (release().with_commit().with_branch("a", WRITTEN).with_branch("b", LATER), TESTED),
        (
            release().with_commit().with_repo_branch("https://git.example/other", "a", WRITTEN),
            TESTED,
        ),
    ];
    for (release, revision) in cases {
        assert_eq!(
            rewrite_and_verify(&App::from_revision(PREVIOUS), &release),
            [build_source(revision)]
        );
    }
}

#[test]
fn equivalent_source_urls_match() {
    let release = Release::new().with_commit().with_update(json!({ "updateTargetRevision": true }));
    for url in [
        "git@git.example:team/config.git",
        "ssh://git@git.example/team/config",
        "https://GIT.example/Team/config/",
        "https://bot:secret@git.example/team/config",
    ] {
        let app = App::from_revision(PREVIOUS).with_field("spec.source.repoURL", url);
        assert_eq!(
            rewrite_and_verify(&app, &release),
            [merge_fields(build_source(TESTED), json!({ "repoURL": url }))]
        );
    }
}

#[test]
fn chart_is_selected_by_registry_and_name() {
    let update = json!({ "repoURL": CHARTS, "chart": "shop", "updateTargetRevision": true });
    let sources = [
        build_chart_source("reg.example/charts", "shop"),
        build_chart_source(CHARTS, "db"),
        build_chart_source("reg.example/x", "shop"),
    ];
    let app = App::from_sources(&sources.map(|source| (source, "2.0.0")));
    let sources = rewrite_and_verify(&app, &Release::new().with_update(update));
    let versions: Vec<_> = sources.iter().map(|source| &source["targetRevision"]).collect();
    assert_eq!(versions, ["2.1.0", "2.0.0", "2.0.0"]);
}

#[test]
fn shared_url_updates_all_revisions_but_only_rendered_parameters() {
    let values = |revision| json!({ "repoURL": REPO, "targetRevision": revision, "ref": "values" });
    let overlay = |revision| {
        merge_fields(build_source(revision), json!({ "kustomize": { "namePrefix": "a" } }))
    };
    let app = App::from_sources(
        &[build_source("main"), values("main"), overlay("main")].map(|s| (s, PREVIOUS)),
    );
    let update =
        merge_fields(build_helm_tag_update("tag"), json!({ "updateTargetRevision": true }));
    let parameters = json!([{ "name": "tag", "value": "20240115", "forceString": true }]);
    let chart = merge_fields(build_source(TESTED), json!({ "helm": { "parameters": parameters } }));
    assert_eq!(
        rewrite_and_verify(&app, &Release::new().with_commit().with_update(update)),
        [chart, values(TESTED), overlay(TESTED)]
    );
}

#[test]
fn source_list_takes_precedence_over_source() {
    let app = App::from_sources(&[(build_source("main"), WRITTEN)])
        .with_field("spec.source", build_chart_source(CHARTS, "shop"));
    let release = Release::new().with_update(build_helm_tag_update("tag"));
    let changes = compute_changes(&app.parse(), &release.to_target()).unwrap();
    assert_eq!(changes[0].field, "spec.sources[0].helm.parameters[tag]");
}

#[test]
fn last_conflicting_update_wins() {
    let full_image_update =
        json!({ "helm": { "images": [{ "image": API, "key": "tag", "value": "Image" }] } });
    let release =
        Release::new().with_update(build_helm_tag_update("tag")).with_update(full_image_update);
    let sources = rewrite_and_verify(&App::from_revision(WRITTEN), &release);
    assert_eq!(sources[0]["helm"]["parameters"][0]["value"], "reg.example:5000/api:1.5.0");
}

#[test]
fn inapplicable_update_is_error() {
    let overrides = |image| json!({ "kustomize": { "images": [image] } });
    let helm_app = App::from_revision(WRITTEN).with_field("spec.source.helm.releaseName", "shop");
    let cases = [
        (
            App::from_revision(WRITTEN),
            json!({ "repoURL": "https://git.example/other" }),
            "no source is",
        ),
        (
            App::from_revision(WRITTEN),
            json!({ "repoURL": CHARTS, "chart": "shop" }),
            "no source is chart shop",
        ),
        (App::new(build_chart_source(REPO, "shop"), "2.0.0"), json!({}), "one of: chart shop of"),
        (App::from_revision(WRITTEN), overrides("redis"), "the state contains no image redis"),
        (
            App::from_revision(WRITTEN),
            json!({ "updateTargetRevision": true }),
            "exactly one branch",
        ),
        (helm_app, overrides("nginx"), "is rendered with kustomize"),
        (
            App::from_revision(WRITTEN).with_field("spec.sourceHydrator", json!({})),
            json!({}),
            "sourceHydrator",
        ),
    ];
    for (app, update, expected_message) in cases {
        let message = get_error_message(&app, &Release::new().with_update(update));
        assert!(message.starts_with("Argo CD application argocd/shop: "), "{message}");
        assert!(message.contains(expected_message), "{message}");
    }
}

#[test]
fn error_omits_source_url_credentials() {
    let app = App::from_revision(WRITTEN)
        .with_field("spec.source.repoURL", "https://bot:hunter2@git.example/other");
    let message = get_error_message(&app, &Release::new().with_update(json!({})));
    assert!(message.ends_with("one of: https://git.example/other"), "{message}");
}

#[test]
fn revert_warning_names_manager() {
    let tracked = json!({ "argocd.argoproj.io/tracking-id": "root:argoproj.io/Application:a/b" });
    let cases = [
        (App::from_revision(WRITTEN), None),
        (App::from_revision(WRITTEN).with_set_owner(), Some("ApplicationSet shops")),
        (
            App::from_revision(WRITTEN).with_field("metadata.annotations", tracked),
            Some("parent application root"),
        ),
    ];
    for (app, manager) in cases {
        let app = app.parse();
        let warning = format_revert_warning(&app);
        assert_eq!(warning.as_deref().and_then(|text| text.split(" manages").next()), manager);
    }
}
