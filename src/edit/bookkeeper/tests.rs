use super::*;
use crate::{
    edit::{
        EditResult, overlay_changes,
        tests::{
            API, FILE_ENCODINGS, assert_rejected, build_files, build_image_state, derive_digest,
            get_file_text, parse_repo_path,
        },
    },
    model::{CommitId, Files, OperationError, PinMode},
};

const METADATA: &str = ".bookkeeper/metadata.yaml";

fn build_plan(branch_configs: &str) -> Result<Plan, OperationError> {
    let bookfile = format!("configVersion: v1alpha1\nbranchConfigs: {branch_configs}\n");
    Plan::for_branch(&build_files(&[("Bookfile.yaml", &bookfile)]), &"env/prod".parse().unwrap())
}

fn build_plan_with_apps(apps: &str) -> Result<Plan, OperationError> {
    build_plan(&format!("[{{name: env/prod, appConfigs: {{{apps}}}}}]"))
}

fn build_commit_id(digit: &str) -> CommitId {
    digit.repeat(40).parse().unwrap()
}

fn render_manifests(
    plan: &Plan,
    manifests: &str,
    source: &str,
) -> Result<RenderedManifests, OperationError> {
    let manifests = plan.apps.iter().map(|app| (app.name.clone(), manifests.to_owned())).collect();
    let stored = serde_json::to_string(&RenderedManifests::new(
        plan,
        Output { manifests },
        build_commit_id(source),
    )?);
    Ok(serde_json::from_str(&stored.unwrap()).unwrap())
}

/// Renders the default app onto `branch`.
fn write_branch(
    branch: &mut Files,
    manifests: &str,
    tagged_images: &[(&str, &str)],
) -> Result<EditResult, OperationError> {
    let rendered = render_manifests(&build_plan("[]")?, manifests, "1")?;
    let result = rendered.compute_changes(
        &build_image_state(tagged_images),
        PinMode::TagOnly,
        Some(&*branch).filter(|b| !b.is_empty()),
    )?;
    overlay_changes(branch, &result.changes);
    Ok(result)
}

fn format_pod(name: &str, images: &[&str]) -> String {
    let containers: String = images.iter().map(|image| format!("  - image: {image}\n")).collect();
    format!("kind: Pod\nmetadata:\n  name: {name}\nspec:\n  containers:\n{containers}")
}

fn list_paths(files: &Files) -> Vec<&str> {
    files.keys().map(|path| path.as_str()).filter(|path| *path != METADATA).collect()
}

#[test]
fn defaults_to_one_kustomize_app() {
    let tool = Tool::Kustomize { path: parse_repo_path("env/prod"), enable_helm: false };
    let app = App {
        name: "app".into(),
        tool,
        output_directory: parse_repo_path("app"),
        combine_manifests: false,
    };
    let default = Ok(Plan { apps: vec![app], pull_requests: None });
    assert_eq!(Plan::for_branch(&Files::new(), &"env/prod".parse().unwrap()), default);
    assert_eq!(build_plan("[{name: env/test, prs: {enabled: true}}]"), default);
    assert_eq!(build_plan("[{name: env/prod}]"), default);
    assert_eq!(build_plan_with_apps("app: {configManagement: {kustomize: {}}}"), default);
}

#[test]
fn applies_tool_defaults_and_expands_captures() {
    let plan = build_plan(
        r#"[{name: other}, {pattern: 'v/(\w+)', prs: {enabled: true}, appConfigs: {
            a: {configManagement: {helm: {releaseName: "r${1}"}}, outputPath: "out/${1}"},
            b: {configManagement: {ytt: {}}},
            c: {configManagement: {kustomize: {path: "${0}/x", enableHelm: true}}}}},
            {name: env/prod}]"#,
    );
    let Plan { apps, pull_requests } = plan.unwrap();
    assert_eq!(
        (pull_requests, &apps[0].output_directory),
        (Some(PullRequestBranch::Shared), &parse_repo_path("out/prod"))
    );
    let values = vec![parse_repo_path("env/prod/values.yaml")];
    let tools = [
        Tool::Helm { release: "r${1}".into(), chart: parse_repo_path("base"), values },
        Tool::Ytt { paths: vec![parse_repo_path("base"), parse_repo_path("env/prod")] },
        Tool::Kustomize { path: parse_repo_path("v/prod/x"), enable_helm: true },
    ];
    assert_eq!(apps.into_iter().map(|app| app.tool).collect::<Vec<_>>(), tools);
}

#[test]
fn json_bookfile_takes_precedence() {
    let json = "{\n\t\"configVersion\": \"v1alpha1\",\n\t\"branchConfigs\": [{\"pattern\": \".\",\n\
        \t\t\"prs\": {\"enabled\": true, \"useUniqueBranchNames\": true}}]\n}\n";
    for encode in FILE_ENCODINGS {
        let source =
            build_files(&[("Bookfile.json", &encode(json)), ("Bookfile.yaml", "not: read")]);
        let plan = Plan::for_branch(&source, &"prod".parse().unwrap()).unwrap();
        assert_eq!(plan.pull_requests, Some(PullRequestBranch::Unique));
    }
}

#[test]
fn invalid_bookfile_error_includes_location() {
    let ytt = "configManagement: {ytt: {}}";
    for (result, expected) in [
        (build_plan("[{name: a, apps: {}}]"), "unknown field `apps`"),
        (build_plan("[{name: a, apps: {}}]"), "line 2"),
        (build_plan("[{}]"), "Bookfile.yaml: branchConfigs[0]: `name` or `pattern` is required"),
        (build_plan("[{pattern: '('}]"), "unclosed group"),
        (build_plan("[{pattern: '(a{1000}){1000}'}]"), "exceeds size limit"),
        (build_plan_with_apps("a: {}"), "app a: `configManagement` needs exactly one of"),
        (build_plan_with_apps("a: {configManagement: {ytt: {}, kustomize: {}}}"), "exactly one of"),
        (build_plan_with_apps("a: {configManagement: {helm: {}}}"), "releaseName"),
        (
            build_plan_with_apps(&format!("a: {{{ytt}, outputPath: ../a}}")),
            "resolves outside the root",
        ),
        (build_plan_with_apps(&format!("a: {{{ytt}, outputPath: '${{1}}'}}")), "uses a group"),
        (build_plan_with_apps(&format!("a: {{{ytt}, outputPath: .bookkeeper}}")), "is reserved"),
        (
            build_plan_with_apps(&format!("a: {{{ytt}}}, b: {{{ytt}, outputPath: a/b}}")),
            "overlapping directories",
        ),
    ] {
        assert_rejected(result, expected);
    }
    for text in ["branchConfigs: []", "configVersion: v2"] {
        let result =
            Plan::for_branch(&build_files(&[("Bookfile.yaml", text)]), &"a".parse().unwrap());
        assert_rejected(result, if text.contains("v2") { "v1alpha1" } else { "configVersion" });
    }
}

#[test]
fn splits_objects_and_preserves_duplicate_names() {
    let role =
        |namespace: &str| format!("kind: Role\nmetadata: {{name: a, namespace: {namespace}}}\n");
    let script = "# Source: x\nkind: ConfigMap\nmetadata: {name: ../Up}\ndata:\n  a: |\n    ---\n";
    let manifests = format!(
        "---\n# empty\n---\n{}--- \n{}---\n{script}---\n{}",
        role("x"),
        role("y"),
        role("y")
    );
    let mut branch = Files::new();
    write_branch(&mut branch, &manifests, &[]).unwrap();
    assert_eq!(
        list_paths(&branch),
        ["app/.._up-configmap.yaml", "app/a-role-x.yaml", "app/a-role-y.yaml"]
    );
    assert_eq!(get_file_text(&branch, "app/.._up-configmap.yaml"), script);
    assert_eq!(get_file_text(&branch, "app/a-role-y.yaml"), format!("{0}---\n{0}", role("y")));
    assert_eq!(read_source_commit(&branch), Ok(Some(build_commit_id("1"))));
    assert_eq!(read_source_commit(&Files::new()), Ok(None));
}

#[test]
fn combines_manifests_at_root() {
    let plan = build_plan_with_apps(
        "a: {configManagement: {ytt: {}}, outputPath: ., combineManifests: true}",
    );
    let manifests = format!("{}---\n{}", format_pod("a", &["x"]), format_pod("b", &["y"]));
    let rendered = render_manifests(&plan.unwrap(), &manifests, "1").unwrap();
    let mut branch = build_files(&[
        ("old.yaml", ""),
        (METADATA, &format!("sourceCommit: {}", build_commit_id("a"))),
    ]);
    let result =
        rendered.compute_changes(&build_image_state(&[]), PinMode::Digest, Some(&branch)).unwrap();
    overlay_changes(&mut branch, &result.changes);
    assert_eq!(
        (list_paths(&branch), get_file_text(&branch, "all.yaml")),
        (vec!["all.yaml"], manifests)
    );
}

#[test]
fn rewrites_only_output_directory() {
    let mut branch = build_files(&[("README.md", ""), ("apples/a.yaml", "")]);
    write_branch(&mut branch, &format_pod("old", &["x"]), &[]).unwrap();
    branch.extend(build_files(&[("app/deep/by-hand.yaml", "not: [yaml")]));
    write_branch(&mut branch, &format_pod("new", &["x"]), &[]).unwrap();
    assert_eq!(list_paths(&branch), ["README.md", "app/new-pod.yaml", "apples/a.yaml"]);
}

#[test]
fn recorded_images_persist_until_overridden() {
    const REPO_WITH_PORT: &str = "localhost:5000/web";
    let source =
        format_pod("a", &[API, &format!("{REPO_WITH_PORT}:old@sha256:00"), "nginx:1", "other:1"]);
    let mut branch = Files::new();
    write_branch(&mut branch, &source, &[(API, "v1"), (REPO_WITH_PORT, "w1")]).unwrap();
    let result = write_branch(
        &mut branch,
        &source,
        &[(API, "v2"), ("docker.io/library/nginx", "2"), ("unused", "1")],
    );
    let expected = format_pod(
        "a",
        &[&format!("{API}:v2"), &format!("{REPO_WITH_PORT}:w1"), "nginx:2", "other:1"],
    );
    assert_eq!(get_file_text(&branch, "app/a-pod.yaml"), expected);
    let values = result.unwrap().values;
    let transitions: Vec<_> = values
        .iter()
        .map(|v| (v.artifact.as_str(), v.before.as_deref(), v.after.as_str()))
        .collect();
    assert_eq!(transitions, [("api", Some("v1"), "v2"), ("nginx", Some("1"), "2")]);
}

#[test]
fn substitutes_same_fields_as_kustomize() {
    let file = |image: &str| {
        format!(
            "kind: Rollout\nspec:\n  image: {API}\n  deep:\n  - initContainers: [{{image: '{image}'}}]\n    \
             volumes: [{{image: {{reference: '{image}'}}}}]\n---\n\
             kind: CustomResourceDefinition\ncontainers: [{{image: {API}}}]\n"
        )
    };
    let plan =
        build_plan_with_apps("a: {configManagement: {ytt: {}}, combineManifests: true}").unwrap();
    let result = render_manifests(&plan, &file(API), "1").unwrap().compute_changes(
        &build_image_state(&[(API, "v2")]),
        PinMode::Digest,
        None,
    );
    let pinned = file(&format!("{API}:v2@{}", derive_digest("v2")));
    assert_eq!(result.unwrap().changes[&parse_repo_path("a/all.yaml")], Some(pinned.into()));
}

#[test]
fn metadata_only_change_is_noop() {
    let mut branch = Files::new();
    write_branch(&mut branch, &format_pod("a", &[API]), &[(API, "v1")]).unwrap();
    let rerendered =
        render_manifests(&build_plan("[]").unwrap(), &format_pod("a", &[API]), "2").unwrap();
    let result = rerendered.compute_changes(
        &build_image_state(&[("unused", "1")]),
        PinMode::TagOnly,
        Some(&branch),
    );
    assert_eq!(result, Ok(EditResult::default()));
}

#[test]
fn never_overwrites_unrendered_files() {
    let valid_metadata = format!("sourceCommit: {}\n", build_commit_id("a"));
    let invalid_metadata = format!("{valid_metadata}imageSubstitutions: [nginx]\n");
    let cases: [(&[(&str, &str)], &str); 4] = [
        (
            &[("app/mine.yaml", "")],
            "it was not rendered, and rendering would replace app/mine.yaml",
        ),
        (
            &[(METADATA, &valid_metadata), ("app", "-> x")],
            "app on the rendered branch is not a directory",
        ),
        (&[(METADATA, &valid_metadata), ("app/a-pod.yaml", "-> x")], "is a symlink"),
        (&[(METADATA, &invalid_metadata)], "\"nginx\" is not an image with a tag"),
    ];
    for (entries, expected) in cases {
        assert_rejected(
            write_branch(&mut build_files(entries), &format_pod("a", &[API]), &[]),
            expected,
        );
    }
}

#[test]
fn rejects_missing_or_invalid_output() {
    let plan = build_plan("[]").unwrap();
    assert_rejected(
        RenderedManifests::new(&plan, Output::default(), build_commit_id("1")),
        "app app was not rendered",
    );
    assert_rejected(
        render_manifests(&plan, "kind: A\n---\na: b\n", "1"),
        "app app, document 2 has no `kind`",
    );
}

#[test]
fn annotates_waves_by_phase_unless_already_set() {
    const WAVE: &str = "argocd.argoproj.io/sync-wave";
    #[rustfmt::skip]
    let cases = [
        ("v1", "Namespace", "", Some("-9")),
        ("v1", "ConfigMap", "  annotations:\n", Some("-6")),
        ("v1", "Secret", "  annotations: {}\n", Some("-6")),
        ("networking.k8s.io/v1", "Ingress", "  annotations:\n    a: b # kept\n", Some("2")),
        ("v1", "Service", "  annotations: {argocd.argoproj.io/sync-wave: '5'}\n", Some("5")),
        ("v1", "ServiceAccount", "  annotations: {helm.sh/hook-weight: '5'}\n", None),
        ("v1", "PersistentVolumeClaim", "", None),
        ("apps/v1", "Deployment", "", None),
        ("serving.knative.dev/v1", "Service", "", None),
    ];
    for (api_version, kind, annotations, wave) in cases {
        let object = format!(
            "apiVersion: {api_version}\nkind: {kind}\nmetadata:\n{annotations}  name: a\nspec: {{}}\n"
        );
        let mut rendered = render_manifests(&build_plan("[]").unwrap(), &object, "1").unwrap();
        rendered.annotate_waves().unwrap();
        let changes = rendered
            .compute_changes(&build_image_state(&[]), PinMode::Digest, None)
            .unwrap()
            .changes;
        let text = changes[&parse_repo_path(&format!("app/a-{}.yaml", kind.to_lowercase()))]
            .clone()
            .unwrap();
        let object: serde_json::Value = serde_saphyr::from_slice(&text).unwrap();
        assert_eq!(object["metadata"]["annotations"][WAVE].as_str(), wave, "{kind}");
    }
}
