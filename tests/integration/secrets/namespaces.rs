//! A Connection is usable only in its own namespace, regardless of the engine's caches.

use fakes::{
    argocd,
    chart_index::ChartIndex,
    github::GitHub,
    registry::{Auth, Registry},
};
use serde_json::json;

use super::{PASSWORD, build_login_json};
use crate::harness::{BACKENDS, Backend, GIT_TOKEN, TestContext, samples::*};

/// Replaces the shared Connection `name` with one that only `bank` may use.
async fn scope_connection_to_bank(context: &TestContext, name: &str, fields: &str, secret: &str) {
    let delete = json!({"command": "delete", "kind": "Connection", "name": name});
    context.send_command(delete).await.ok();
    let spec = format!("{{{fields}, authSecret: {}}}", context.write_secret(name, secret));
    context.apply_manifests(&format_resource("Connection", &format!("bank/{name}"), &spec)).await;
}

#[tokio::test]
async fn cached_discovery_is_isolated_by_namespace() {
    let context = TestContext::new(Backend::SmartHttp).await;
    let charts = ChartIndex::start().await;
    let registry = Registry::with_auth(Auth::Bearer("ci", PASSWORD)).await;
    registry.publish_image("private", "7.7.7");
    charts.require_login("ci", PASSWORD);
    charts.publish_chart("private", "7.7.7", b"");
    let image = registry.get_repo_url("private");
    let index = charts.url();
    let git = context.host.server().url();
    scope_connection_to_bank(
        &context,
        "images",
        &format!("type: image, url: '{image}'"),
        &build_login_json(),
    )
    .await;
    scope_connection_to_bank(
        &context,
        "charts",
        &format!("type: helm, url: '{index}'"),
        &build_login_json(),
    )
    .await;
    scope_connection_to_bank(&context, "git", &format!("type: git, url: '{git}'"), GIT_TOKEN).await;

    for (name, source, version) in [
        ("image", format!("images: [{{repoURL: '{image}', updateStrategy: Latest}}]"), "7.7.7"),
        ("chart", format!("charts: [{{registryURL: '{index}', name: private}}]"), "7.7.7"),
        ("git", "git: [{repoURL: $REPO}]".to_owned(), &context.repo.get_head("main")[..7]),
    ] {
        for (namespace, is_allowed) in [("bank", true), ("blog", false)] {
            let id = format!("{namespace}/{name}");
            let subscriptions = format!("{{repos: {{{source}}}}}");
            context
                .apply_manifests(&format_environment(
                    &id,
                    &subscriptions,
                    &format_app_sync(&format!("{namespace}-{name}")),
                ))
                .await;
            context.run_pending_tasks().await;
            let tags = context.send_command(json!({"command": "tags", "environment": id})).await;
            let observed = format!("{tags:?} {:?}", context.get_status(&id).await);
            assert_eq!(observed.contains(version), is_allowed, "{observed}");
            assert_eq!(context.get_error(&id).await.contains("401"), !is_allowed, "{observed}");
        }
    }
}

#[tokio::test]
async fn commit_batch_excludes_other_namespaces() {
    for backend in BACKENDS {
        let context = TestContext::new(backend).await;
        let (provider, token) = match backend {
            Backend::GitHub => (", provider: github", GitHub::TOKEN),
            Backend::SmartHttp => ("", GIT_TOKEN),
        };
        let fields = format!("type: git, url: '{}'{provider}", context.host.server().url());
        scope_connection_to_bank(&context, "git", &fields, token).await;
        let environments =
            [("bank", "test"), ("blog", "stage"), ("bank", "prod")].map(|(namespace, name)| {
                format_auto_environment(
                    &format!("{namespace}/{name}"),
                    IMAGE_SUBSCRIPTION,
                    &format_kustomize_update(name),
                )
            });
        context.apply_manifests(&environments.concat()).await;
        context.push_image("1.0.0").await;
        context
            .drain_queue_except(|message| format!("{message:?}").contains("CommitToBranch("))
            .await;
        context.run_pending_tasks().await;

        assert_eq!(context.list_promotion_commits("main").len(), 1);
        assert!(
            ["test", "prod"].iter().all(|name| context.read_kustomization(name).contains("1.0.0"))
        );
        assert_eq!(context.read_kustomization("stage"), KUSTOMIZATION);
        assert!(context.get_error("blog/stage").await.contains("add a Connection"));
        if backend == Backend::SmartHttp {
            let diff =
                context.send_command(json!({"command": "diff", "environment": "blog/stage"})).await;
            assert!(diff.unwrap_err().message.contains("401"));
        }
    }
}

#[tokio::test]
async fn argocd_connection_of_other_namespace_is_rejected() {
    let context = TestContext::new(Backend::SmartHttp).await;
    let fields = format!("type: argocd, url: '{}'", context.argocd.server().url());
    scope_connection_to_bank(&context, "argocd", &fields, argocd::TOKEN).await;
    context.argocd.add_deployed_app(context.build_app("test"));
    let mechanisms = format_app_sync("test").replace("appName:", "server: argocd, appName:");
    context
        .apply_manifests(&format_auto_environment("shop/test", IMAGE_SUBSCRIPTION, &mechanisms))
        .await;
    context.release_image("1.0.0").await;
    assert!(context.get_error("shop/test").await.contains("can use no Argo CD Connection"));
    assert_eq!(context.argocd.server().take_requests(), [""; 0]);
}
