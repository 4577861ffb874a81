//! Rendered branches with real `kustomize`, `helm` and `ytt`.

use axum::Router;
use fakes::Server;
use towpath::{
    edit::bookkeeper::{Plan, RenderedManifests},
    model::{OperationError, PinMode},
    render::{LocalRenderer, Output, RenderJob, Renderer},
};

use crate::edits::workspace::{
    API_IMAGE, DIGEST, Workspace, build_api_state, build_chart_yaml, build_pod, extract_images,
    parse_objects,
};

fn build_bookfile(apps: &[&str]) -> String {
    let apps = apps.join(", ");
    format!(
        "configVersion: v1alpha1\nbranchConfigs:\n- pattern: env/(.+)\n  appConfigs: {{{apps}}}\n"
    )
}

/// Returns the contents of branch `env/prod` after a first promotion.
async fn render_branch(source: &Workspace) -> Result<Workspace, OperationError> {
    let plan = Plan::for_branch(&source.read_files(), &"env/prod".parse().unwrap())?;
    let job = RenderJob::from_bytes(&RenderJob::new(&plan, source.read_files()).to_bytes())?;
    let output =
        Output::from_bytes(&LocalRenderer::from_path_variable().render(job).await?.to_bytes())?;
    let rendered = RenderedManifests::new(&plan, output, "1".repeat(40).parse().unwrap())?;
    let branch = Workspace::with_files(&[]);
    branch.apply_changes(
        &rendered.compute_changes(&build_api_state("1.20"), PinMode::Digest, None)?.changes,
    );
    Ok(branch)
}

fn read_text(workspace: &Workspace, name: &str) -> String {
    String::from_utf8(workspace.read_file(name)).unwrap()
}

#[tokio::test]
async fn each_renderer_uses_promoted_image() {
    let apps = [
        "plain: {configManagement: {kustomize: {}}}",
        "chart: {configManagement: {helm: {releaseName: web, chartPath: mixed/charts/web}}}",
        "mixed: {configManagement: {kustomize: {path: mixed, enableHelm: true}}}",
        "ytt: {configManagement: {ytt: {paths: [ytt/base, 'ytt/${1}.yaml']}}, combineManifests: true}",
    ];
    let helm_kustomization =
        "helmCharts: [{name: web, releaseName: in, valuesInline: {size: s}}]\n";
    let source = Workspace::with_files(&[
        ("Bookfile.yaml", &build_bookfile(&apps)),
        ("base/kustomization.yaml", "resources: [pod.yaml]\n"),
        ("base/pod.yaml", &build_pod("api", API_IMAGE)),
        ("env/prod/kustomization.yaml", "resources: [linked]\nnamePrefix: prod-\n"),
        ("env/prod/linked", "-> ../../base"),
        ("env/prod/values.yaml", "size: large\n"),
        ("mixed/charts/web/Chart.yaml", &build_chart_yaml("web", "1.0.0")),
        ("mixed/charts/web/values.yaml", "size: small\n"),
        (
            "mixed/charts/web/values.schema.json",
            r#"{"$schema": "http://json-schema.org/draft-07/schema#"}"#,
        ),
        (
            "mixed/charts/web/templates/pod.yaml",
            &build_pod("{{ .Release.Name }}-{{ .Values.size }}", API_IMAGE),
        ),
        ("mixed/charts/web/templates/off.yaml", "# switched off\n"),
        (
            "mixed/charts/web/crds/a.yaml",
            "apiVersion: v1\nkind: CustomResourceDefinition\nmetadata: {name: a}\n",
        ),
        ("mixed/kustomization.yaml", helm_kustomization),
        (
            "ytt/base/pod.yaml",
            &format!(
                "#@ load(\"@ytt:data\", \"data\")\n---\n{}",
                build_pod("#@ data.values.name", API_IMAGE)
            ),
        ),
        ("ytt/base/linked.yaml", "-> ../../base/pod.yaml"),
        ("ytt/prod.yaml", "#@data/values\n---\nname: from-ytt\n"),
    ]);
    let branch = render_branch(&source).await.unwrap();
    let promoted_image = format!("{API_IMAGE}:1.20@{DIGEST}");
    for file in ["plain/prod-api-pod.yaml", "chart/web-large-pod.yaml", "mixed/in-s-pod.yaml"] {
        assert_eq!(extract_images(&read_text(&branch, file)), [promoted_image.as_str()], "{file}");
    }
    assert!(read_text(&branch, "chart/a-customresourcedefinition.yaml").contains("name: a"));
    let combined = read_text(&branch, "ytt/all.yaml");
    assert_eq!(extract_images(&combined), [promoted_image.as_str(); 2]);
    assert_eq!(parse_objects(&combined)[1]["metadata"]["name"], "from-ytt");
}

#[tokio::test]
async fn image_substitution_matches_kustomize() {
    let build_workload = |kind: &str| {
        let spec = format!(
            "{{initContainers: [{{image: '{API_IMAGE}@{DIGEST}'}}], containers: [{{image: '{API_IMAGE}-2:1'}}, \
             {{image: '{API_IMAGE}:1'}}], volumes: [{{image: {{reference: '{API_IMAGE}'}}}}]}}"
        );
        format!(
            "---\napiVersion: v1\nkind: {kind}\nmetadata: {{name: a}}\nspec: {{image: '{API_IMAGE}', template: {{spec: {spec}}}}}\n"
        )
    };
    let source = Workspace::with_files(&[
        (
            "Bookfile.yaml",
            &build_bookfile(&["a: {configManagement: {kustomize: {}}, combineManifests: true}"]),
        ),
        ("env/prod/kustomization.yaml", "resources: [all.yaml]\n"),
        (
            "env/prod/all.yaml",
            &["Deployment", "Rollout", "CustomResourceDefinition"].map(build_workload).concat(),
        ),
        (
            "kustomization.yaml",
            &format!(
                "resources: [env/prod]\nimages: [{{name: '{API_IMAGE}', newTag: '1.20', digest: '{DIGEST}'}}]"
            ),
        ),
    ]);
    let rendered = read_text(&render_branch(&source).await.unwrap(), "a/all.yaml");
    assert_eq!(rendered, source.run_command("kustomize build .").await.unwrap());
}

#[tokio::test]
async fn render_error_includes_each_renderer_message() {
    let apps = [
        "a: {configManagement: {helm: {releaseName: a}}}",
        "b: {configManagement: {kustomize: {}}}",
        "c: {configManagement: {ytt: {paths: [ytt.yaml]}}}",
        "d: {configManagement: {ytt: {paths: [pod.yaml]}}}",
    ];
    let source = Workspace::with_files(&[
        ("Bookfile.yaml", &build_bookfile(&apps)),
        ("base/Chart.yaml", &build_chart_yaml("web", "1.0.0")),
        ("base/templates/a.yaml", "{{ required \"size is required\" .Values.size }}"),
        ("env/prod/values.yaml", ""),
        ("env/prod/kustomization.yaml", "resources: [a.yaml]\n"),
        ("env/prod/a.yaml", "apiVersion: v1\nkind: Pod\n"),
        ("ytt.yaml", "a: #@ nowhere\n"),
        ("pod.yaml", &build_pod("a", API_IMAGE)),
    ]);
    let Err(error) = render_branch(&source).await else { panic!("expected a render error") };
    for expected in [
        "app a: helm failed",
        "size is required",
        "app b: kustomize failed",
        "missing metadata.name",
        "app c: ytt failed",
        "undefined: nowhere",
    ] {
        assert!(error.message.contains(expected), "{error}");
    }
    assert!(!error.is_transient() && !error.message.contains("towpath-render-"), "{error}");
}

#[tokio::test]
async fn remote_references_are_rejected_before_rendering() {
    let server = Server::start(|_| Router::new()).await;
    let helm = "a: {configManagement: {helm: {releaseName: a}}}";
    let kustomize = "a: {configManagement: {kustomize: {}}}";
    let schema = "base/values.schema.json";
    let kustomization = "env/prod/kustomization.yaml";
    for (app, file, contents) in [
        (helm, schema, r#"{"$ref": "URL"}"#),
        (helm, schema, r#"{"$schema": "URL"}"#),
        (kustomize, kustomization, "Crds: ['URL']"),
        (kustomize, kustomization, "configMapGenerator: [{name: a, files: ['key=URL']}]"),
        (
            kustomize,
            kustomization,
            "transformers:\n- |\n  apiVersion: builtin\n  kind: PatchTransformer\n  metadata: {name: a}\n  path: URL\n",
        ),
    ] {
        let source = Workspace::with_files(&[
            ("Bookfile.yaml", &build_bookfile(&[app])),
            ("base/Chart.yaml", &build_chart_yaml("web", "1.0.0")),
            ("env/prod/values.yaml", ""),
            (file, &contents.replace("URL", &format!("{}/file", server.url()))),
        ]);
        let Err(error) = render_branch(&source).await else {
            panic!("expected a render error for {contents}")
        };
        assert!(error.message.contains("nothing is fetched while rendering"), "{error}");
        assert_eq!(server.take_requests(), [""; 0]);

        // The tools confirm that each case is a remote reference. Helm 4.2 fetches it too.
        if app == helm {
            let error = source.run_command("helm template a base").await.unwrap_err();
            assert!(
                error.to_string().contains("external schema $ref resolution"),
                "{contents}: {error}"
            );
        } else {
            source.run_command("kustomize build env/prod").await.unwrap_err();
            assert!(
                server.take_requests().contains(&"GET /file".to_owned()),
                "expected a fetch for {contents}"
            );
        }
    }
}

#[tokio::test]
async fn helm_downloads_no_dependency() {
    let server = Server::start(|_| Router::new()).await;
    let dependency =
        format!("dependencies: [{{name: db, version: 1.0.0, repository: '{}'}}]", server.url());
    let source = Workspace::with_files(&[
        ("Bookfile.yaml", &build_bookfile(&["a: {configManagement: {helm: {releaseName: a}}}"])),
        ("base/Chart.yaml", &(build_chart_yaml("web", "1.0.0") + &dependency)),
        ("env/prod/values.yaml", ""),
    ]);
    let Err(error) = render_branch(&source).await else { panic!("expected a render error") };
    assert!(error.message.contains("missing in charts/ directory: db"), "{error}");
    assert_eq!(server.take_requests(), [""; 0]);
}
