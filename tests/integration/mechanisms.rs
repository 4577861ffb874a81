//! Helm edits, digests, rendered branches and `diff`, through the whole engine.

use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use fakes::git::MergeMethod;
use serde_json::json;
use towpath::{
    model::{Diff, ErrorCode, HealthStatus::*, OperationError, Phase::*},
    render::{Output, RenderJob, Renderer},
};

use crate::harness::{samples::*, *};

const VALUES: &str = "image:\r\n  # Set by the pipeline.\r\n  tag: \"0.9.0\"\r\nreplicas: 2\r\n";
const HELM_TAG_UPDATE: &str = "gitRepoUpdates: [{repoURL: $REPO, writeBranch: main, helm: {images: [{image: $IMAGE, valuesFilePath: values.yaml, key: image.tag, value: Tag}]}}]";

async fn get_diff(context: &TestContext, environment: &str, version: &str) -> Diff {
    let request = json!({"command": "diff", "environment": environment, "version": version});
    serde_json::from_value(context.send_command(request).await.unwrap()).unwrap()
}

#[tokio::test]
async fn diff_matches_later_commit_and_writes_nothing() {
    for backend in BACKENDS {
        let context = TestContext::new(backend).await;
        let padded = format!(
            "{VALUES}{}",
            "# A values file can be longer than GitHub inlines.\r\n".repeat(12_000)
        );
        let head = context.repo.commit("main", "Add values", &[("values.yaml", &padded)]);
        context.argocd.add_deployed_app(context.build_app("test"));
        let app_updates = "argoCDAppUpdates: [{appName: test, appNamespace: argocd, sourceUpdates: [{repoURL: $REPO, updateTargetRevision: true}]}]";
        context
            .apply_manifests(&format_environment(
                "shop/test",
                IMAGE_SUBSCRIPTION,
                &format!("{HELM_TAG_UPDATE}, {app_updates}"),
            ))
            .await;
        context.release_image("1.0.0").await;

        let Diff { branches, applications, .. } = get_diff(&context, "shop/test", "1.0.0").await;
        let patch = &branches[0].files[0].patch;
        assert!(patch.contains("-  tag: \"0.9.0\"\r\n+  tag: \"1.0.0\"\r\n"), "{patch}");
        let change = &applications[0].changes[0];
        assert_eq!(
            (change.before.as_deref(), &*change.after),
            (Some("main"), "(the commit to be written)")
        );
        assert_eq!(
            (context.repo.get_head("main"), context.list_phases("shop/test").await),
            (head, vec![])
        );

        context.promote_version("shop/test", "1.0.0").await.unwrap();
        context.run_pending_tasks().await;
        assert!(context.repo.read_file("main", "values.yaml") == padded.replace("0.9.0", "1.0.0"));
        assert_eq!(get_diff(&context, "shop/test", "1.0.0").await.branches[0].files, []);
    }
}

#[tokio::test]
async fn promotion_diff_excludes_other_files_of_shared_commit() {
    for backend in BACKENDS {
        let context = TestContext::new(backend).await;
        let build_subscriber = |name| {
            format_auto_environment(
                &format!("shop/{name}"),
                IMAGE_SUBSCRIPTION,
                &format_kustomize_update(name),
            )
        };
        context.apply_manifests(&(build_subscriber("test") + &build_subscriber("stage"))).await;
        let before = context.repo.get_head("main");
        context.release_image("1.0.0").await;
        assert_eq!(context.repo.list_commits(&format!("{before}..main")).len(), 1);
        let history_request = json!({"command": "history", "environment": "shop/test"});
        let name =
            context.send_command(history_request).await.unwrap()["items"][0]["promotion"].take();
        context.release_image("1.1.0").await;

        let build_diff_request =
            |environment| json!({"command": "diff", "environment": environment, "promotion": name});
        let Diff { branches, .. } = serde_json::from_value(
            context.send_command(build_diff_request("shop/test")).await.unwrap(),
        )
        .unwrap();
        let [file] = &branches[0].files[..] else { panic!("{branches:?}") };
        assert_eq!(file.path, "env/test/kustomization.yaml");
        assert!(file.patch.contains("+images:") && file.patch.contains("1.0.0"), "{}", file.patch);
        assert_eq!(
            context.send_command(build_diff_request("shop/stage")).await.unwrap_err().code,
            ErrorCode::NotFound
        );
    }
}

#[tokio::test]
async fn moved_tag_is_rejected_unless_forced() {
    let context = TestContext::new(Backend::SmartHttp).await;
    context.repo.commit("main", "Add values", &[("values.yaml", VALUES)]);
    context
        .apply_manifests(&format_auto_environment(
            "shop/test",
            IMAGE_SUBSCRIPTION,
            &format_kustomize_update("test"),
        ))
        .await;
    context
        .apply_manifests(&format_environment(
            "shop/prod",
            &format_upstream("test"),
            HELM_TAG_UPDATE,
        ))
        .await;
    let tested_digest = context.release_image("1.0.0").await;
    let moved_digest = context.registry.publish_image(IMAGE, "1.0.0");

    context.promote_version("shop/prod", "1.0.0").await.unwrap();
    context.run_pending_tasks().await;
    let error = context.get_error("shop/prod").await;
    assert!(error.contains(&tested_digest) && error.contains(&moved_digest), "{error}");
    assert_eq!(context.repo.read_file("main", "values.yaml"), VALUES);

    let forced_request = json!({"command": "promote", "environment": "shop/prod", "version": "1.0.0", "force": true});
    context.send_command(forced_request).await.unwrap();
    context.run_pending_tasks().await;
    assert_eq!(context.list_phases("shop/prod").await, [Failed, Completed]);
}

#[tokio::test]
async fn deleted_image_is_not_deployed() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    let digest = context.release_image("1.0.0").await;
    context.registry.delete_manifest(IMAGE, &digest);
    context.promote_version("shop/prod", "1.0.0").await.unwrap();
    context.run_pending_tasks().await;

    assert!(context.get_error("shop/prod").await.contains("is no longer in the registry"));
    assert_eq!(context.read_kustomization("prod"), KUSTOMIZATION);
}

#[tokio::test]
async fn vendored_dependency_archive_is_replaced() {
    for (backend, old_version) in BACKENDS.into_iter().zip(["1.0.0", "1.1.0+b7"]) {
        let context = TestContext::new(backend).await;
        let chart = context.expand_placeholders("apiVersion: v2\nname: all\nversion: 0.1.0\ndependencies:\n- name: shop\n  version: 1.0.0\n  repository: oci://$REGISTRY/charts\n");
        context.repo.commit(
            "main",
            "Add the umbrella",
            &[
                ("all/Chart.yaml", &chart.replace("1.0.0", old_version)),
                (&format!("all/charts/shop-{old_version}.tgz"), "old"),
            ],
        );
        context.registry.publish_chart("charts/shop", "1.1.0", b"\x1f\x8b\xffnew");
        let chart_fields = "registryURL: 'oci://$REGISTRY/charts', name: shop";
        let mechanisms = format!(
            "gitRepoUpdates: [{{repoURL: $REPO, writeBranch: main, helm: {{charts: [{{{chart_fields}, chartPath: all}}]}}}}]"
        );
        context
            .apply_manifests(&format_auto_environment(
                "shop/test",
                &format!("{{repos: {{charts: [{{{chart_fields}}}]}}}}"),
                &mechanisms,
            ))
            .await;
        context.run_pending_tasks().await;

        assert_eq!(
            context.list_promotion_commits("main"),
            [format!("shop/test: shop {old_version} → 1.1.0")]
        );
        assert_eq!(
            context.repo.read_bytes("main", "all/charts/shop-1.1.0.tgz").unwrap(),
            b"\x1f\x8b\xffnew"
        );
        assert_eq!(
            context.repo.read_bytes("main", &format!("all/charts/shop-{old_version}.tgz")),
            None
        );
    }
}

/// Returns the result that the test sets. The e2e suite runs the real render binaries.
pub struct StubRenderer(Mutex<Result<String, OperationError>>);

#[async_trait]
impl Renderer for StubRenderer {
    async fn render(&self, _: RenderJob) -> Result<Output, OperationError> {
        Ok(Output { manifests: [("app".to_owned(), self.0.lock().unwrap().clone()?)].into() })
    }
}

pub async fn create_render_context(
    backend: Backend,
    bookfile_suffix: &str,
) -> (TestContext, Arc<StubRenderer>) {
    let renderer = Arc::new(StubRenderer(Mutex::new(Ok(String::new()))));
    let context = TestContext::with_renderer(backend, renderer.clone()).await;
    let pod = "apiVersion: v1\nkind: Pod\nmetadata:\n  name: api\nspec:\n  containers:\n  - image: $IMAGE\n";
    *renderer.0.lock().unwrap() = Ok(context.expand_placeholders(pod));
    let bookfile =
        format!("configVersion: v1alpha1\nbranchConfigs:\n- name: env/test\n{bookfile_suffix}");
    context.repo.commit("main", "Add the source", &[("Bookfile.yaml", &bookfile)]);
    context
        .apply_manifests(&format_auto_environment(
            "shop/test",
            IMAGE_SUBSCRIPTION,
            "gitRepoUpdates: [{repoURL: $REPO, writeBranch: env/test, bookkeeper: {}}]",
        ))
        .await;
    (context, renderer)
}

#[tokio::test]
async fn render_commits_manifests_and_writes_nothing_on_error() {
    for backend in BACKENDS {
        let (context, renderer) = create_render_context(backend, "").await;
        let digest = context.release_image("1.0.0").await;
        assert_eq!(
            context.repo.list_files("env/test"),
            [".bookkeeper/metadata.yaml", "app/api-pod.yaml"]
        );
        assert!(
            context
                .repo
                .read_file("env/test", "app/api-pod.yaml")
                .contains(&format!(":1.0.0@{digest}"))
        );
        assert_eq!(context.get_health("shop/test").await, Healthy);

        context.release_image("1.1.0").await;
        let files = get_diff(&context, "shop/test", "1.0.0").await.branches.remove(0).files;
        assert!(
            files
                .iter()
                .any(|file| file.path == "app/api-pod.yaml" && file.patch.contains(&digest))
        );

        *renderer.0.lock().unwrap() = Err(OperationError::terminal("Error: base is missing"));
        context.release_image("1.2.0").await;
        assert!(context.get_error("shop/test").await.ends_with("Error: base is missing"));
        assert_eq!(
            context.list_promotion_commits("env/test"),
            ["shop/test: api 1.0.0", "shop/test: api 1.0.0 → 1.1.0"]
        );
    }
}

#[tokio::test]
async fn bookfile_pull_requests_reuse_head_branch() {
    let (context, _) = create_render_context(Backend::GitHub, "  prs: {enabled: true}\n").await;
    for (number, version) in [(1, "1.0.0"), (2, "1.1.0")] {
        context.release_image(version).await;
        assert_eq!(context.repo.get_pull_request(number).unwrap().head, "prs/bookkeeper/env/test");
        context.repo.merge_pull_request(number, MergeMethod::Squash);
        context.run_pending_tasks().await;
        assert!(context.repo.read_file("env/test", "app/api-pod.yaml").contains(version));
    }
    assert_eq!(context.list_phases("shop/test").await, [Completed; 2]);
}

#[tokio::test]
async fn stale_head_branch_does_not_affect_next_pull_request() {
    for prs in ["{enabled: true}", "{enabled: true, useUniqueBranchNames: true}"] {
        let (context, _) = create_render_context(Backend::GitHub, &format!("  prs: {prs}\n")).await;
        context.release_image("1.0.0").await;
        let head_branch = context.repo.get_pull_request(1).unwrap().head;
        let head_commit = context.repo.get_head(&head_branch);
        context.repo.merge_pull_request(1, MergeMethod::Squash);
        context.run_pending_tasks().await;
        context.repo.set_branch(&head_branch, &head_commit);

        context.release_image("1.1.0").await;
        assert_eq!(
            context.repo.get_pull_request(2).unwrap().head != head_branch,
            prs.contains("Unique")
        );
        context.repo.merge_pull_request(2, MergeMethod::Squash);
        context.run_pending_tasks().await;
        assert_eq!(context.list_phases("shop/test").await, [Completed; 2]);
    }
}

#[tokio::test]
async fn update_that_keeps_old_image_is_rejected() {
    let (context, renderer) = create_render_context(Backend::SmartHttp, "").await;
    *renderer.0.lock().unwrap() =
        Ok("apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: api\n".into());
    context.repo.commit(
        "main",
        "Add values",
        &[("values.yaml", "image:\n  tag: 0.9.0\n  digest: sha256:abc\n")],
    );
    context
        .apply_manifests(&format_auto_environment(
            "shop/stage",
            IMAGE_SUBSCRIPTION,
            HELM_TAG_UPDATE,
        ))
        .await;
    context.release_image("1.0.0").await;

    assert!(
        context
            .get_error("shop/test")
            .await
            .contains("no container in the rendered manifests uses")
    );
    assert!(
        context.get_error("shop/stage").await.contains("`image.digest` would keep the old image")
    );
}
