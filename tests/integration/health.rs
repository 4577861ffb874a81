//! Argo CD authorization, sync and health, and the effect of health on downstream environments.

use fakes::{
    HttpFault,
    argocd::{App, AppFault, build_git_source},
};
use serde_json::json;
use towpath::model::{HealthStatus::*, Message, Phase::*, Task};

use crate::harness::{samples::*, *};

#[tokio::test]
async fn unauthorized_application_fails_before_any_write() {
    let context = TestContext::new(Backend::SmartHttp).await;
    context.argocd.add_deployed_app(context.build_app("test").authorize("other/test"));
    context
        .apply_manifests(&format_auto_environment(
            "shop/test",
            IMAGE_SUBSCRIPTION,
            &format_kustomize_and_sync("test"),
        ))
        .await;
    context.release_image("1.0.0").await;

    assert_eq!(context.list_phases("shop/test").await, [Failed]);
    assert!(context.get_error("shop/test").await.contains("towpath/authorized-env"));
    assert_eq!(
        (
            context.list_promotion_commits("main").len(),
            context.argocd.count_sync_requests("argocd/test")
        ),
        (0, 0)
    );
}

#[tokio::test]
async fn previous_release_health_does_not_verify_new_release() {
    for app_fault in
        [AppFault::Degraded, AppFault::Progressing, AppFault::SyncFails, AppFault::SyncHangs]
    {
        let context = TestContext::with_pipeline(Backend::SmartHttp).await;
        let healthy_digest = context.release_image("1.0.0").await;
        context.argocd.inject_fault("1.1.0", app_fault);
        context.release_image("1.1.0").await;
        context.advance_time(minutes(6)).await;
        assert_ne!(context.get_health("shop/test").await, Healthy, "{app_fault:?}");
        assert_eq!(
            context.get_status("shop/stage").await.available_states.len(),
            1,
            "{app_fault:?}"
        );

        // None of these faults blocks a rollback.
        context.promote_version("shop/test", "1.0.0").await.unwrap();
        context.advance_time(minutes(2)).await;
        assert_eq!(context.get_health("shop/test").await, Healthy, "{app_fault:?}");
        assert!(context.argocd.get_live_manifests("argocd/test").contains(&healthy_digest));
    }
}

#[tokio::test]
async fn later_commit_is_accepted_unless_it_reverts_promotion() {
    for (changed_path, expected) in
        [("README.md", Healthy), ("env/test/kustomization.yaml", Unknown)]
    {
        let context = TestContext::new(Backend::SmartHttp).await;
        context.argocd.add_deployed_app(context.build_app("test").with_auto_sync());
        context
            .apply_manifests(&format_auto_environment(
                "shop/test",
                IMAGE_SUBSCRIPTION,
                &format_kustomize_and_sync("test"),
            ))
            .await;
        context.push_image("1.0.0").await;
        context
            .drain_queue_except(|message| {
                matches!(message, Message::Run(Task::SyncApplications(_)))
            })
            .await;
        context.repo.commit("main", "Something else", &[(changed_path, KUSTOMIZATION)]);
        context.advance_time(minutes(12)).await;

        assert_eq!(context.get_health("shop/test").await, expected);
        assert!(context.argocd.count_sync_requests("argocd/test") <= 1);
    }
}

#[tokio::test]
async fn unhealthy_state_is_unavailable_until_recovery() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.release_image("1.0.0").await;
    context.host.server().start_outage();
    context.promote_version("shop/prod", "1.0.0").await.unwrap();

    context.argocd.inject_fault("1.0.0", AppFault::Degraded);
    context.advance_time(minutes(6)).await;
    context.host.server().clear_faults();
    context.advance_time(minutes(6)).await;
    assert_eq!(context.get_health("shop/stage").await, Unhealthy);
    assert_eq!(context.get_status("shop/prod").await.available_states, []);
    assert_eq!(context.list_phases("shop/prod").await, [Cancelled]);

    context.argocd.clear_faults();
    context.advance_time(minutes(6)).await;
    assert_eq!(context.get_status("shop/prod").await.available_states.len(), 1);
}

#[tokio::test]
async fn stable_health_needs_one_list_call_per_poll() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.release_image("1.0.0").await;
    context.advance_time(minutes(10)).await;
    context.argocd.server().take_requests();
    context.host.server().take_requests();
    context.repo.commit("main", "Unrelated", &[("README.md", "hello\n")]);
    context.advance_time(minutes(15)).await;

    assert_eq!(context.argocd.server().take_requests().len(), 3);
    assert_eq!(context.host.server().take_requests(), [""; 0]);
}

#[tokio::test]
async fn argocd_notification_triggers_health_check() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    let secret = context.write_secret("hook", WEBHOOK_SECRET);
    context
        .apply_manifests(&format_resource(
            "Receiver",
            "argocd",
            &format!("{{sender: argocd, secret: {secret}}}"),
        ))
        .await;
    context.release_image("1.0.0").await;
    context.argocd.inject_fault("1.0.0", AppFault::Degraded);
    context.run_pending_tasks().await;
    assert_eq!(context.get_health("shop/test").await, Healthy);

    let body = json!({"app": "test", "namespace": "argocd"}).to_string().into_bytes();
    let response = context
        .post_webhook("argocd", &[("authorization", format!("Bearer {WEBHOOK_SECRET}"))], body)
        .await;
    assert_eq!(response.body["matched"], json!(["app:argocd/test"]));
    context.drain_queue().await;
    assert_eq!(context.get_health("shop/test").await, Unhealthy);
}

#[tokio::test]
async fn environment_without_checks_provides_no_downstream_states() {
    let context = TestContext::new(Backend::SmartHttp).await;
    let unverified_manifest =
        format_auto_environment("shop/test", IMAGE_SUBSCRIPTION, &format_kustomize_update("test"))
            .replace("assumeHealthy: true", "");
    context
        .apply_manifests(
            &(unverified_manifest
                + &format_auto_environment(
                    "shop/stage",
                    &format_upstream("test"),
                    &format_kustomize_update("stage"),
                )),
        )
        .await;
    context.release_image("1.0.0").await;

    assert_eq!(context.get_health("shop/test").await, Unknown);
    assert_eq!(
        context.get_wait_reason("shop/stage").await,
        "no state has been Healthy in shop/test"
    );
}

#[tokio::test]
async fn closed_sync_window_defers_sync_then_deploys_only_latest() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.argocd.close_sync_window("argocd/test");
    context.release_image("1.0.0").await;
    assert!(context.get_wait_reason("shop/test").await.contains("window"));
    context.advance_time(minutes(2)).await;
    let latest_digest = context.release_image("1.0.1").await;

    context.argocd.open_sync_window("argocd/test");
    context.advance_time(minutes(3)).await;
    assert_eq!(context.list_phases("shop/test").await, [Superseded, Completed]);
    assert!(context.argocd.get_live_manifests("argocd/test").contains(&latest_digest));
    assert_eq!(context.list_phases("shop/stage").await, [Completed]);
}

fn build_source_updates(updates: &str) -> String {
    format!(
        "argoCDAppUpdates: [{{appName: test, appNamespace: argocd, sourceUpdates: [{updates}]}}]"
    )
}

#[tokio::test]
async fn source_updates_set_chart_images_and_commit() {
    let context = TestContext::new(Backend::SmartHttp).await;
    context.registry.publish_chart("charts/shop", "2.0.0", b"archive");
    let chart = json!({
        "repoURL": context.expand_placeholders("$REGISTRY/charts"), "chart": "shop", "targetRevision": "1.0.0",
        "helm": {"parameters": [{"name": "replicas", "value": "3"}], "futureField": true},
    });
    let app = App::with_sources(
        "argocd/test",
        [chart, build_git_source(&context.repo.url(), "main", "env/test")],
    );
    context.argocd.add_deployed_app(app.authorize("shop/test").with_auto_sync());
    let subscriptions = "{repos: {images: [{repoURL: $IMAGE}], charts: [{registryURL: 'oci://$REGISTRY/charts', name: shop}]}}";
    let updates = build_source_updates(
        "{repoURL: 'oci://$REGISTRY/charts', chart: shop, updateTargetRevision: true, helm: {images: [{image: $IMAGE, key: image.ref, value: Image}]}}, \
         {repoURL: $REPO, updateTargetRevision: true}",
    );
    let digest = context.registry.publish_image(IMAGE, "1.0.0");
    context
        .apply_manifests(&format_auto_environment(
            "shop/test",
            subscriptions,
            &format!("{}, {updates}", format_kustomize_update("test")),
        ))
        .await;
    context.run_pending_tasks().await;

    let sources = context.argocd.get_app("argocd/test")["spec"]["sources"].take();
    let image = context.expand_placeholders(&format!("$IMAGE:1.0.0@{digest}"));
    let parameters = json!([{"name": "replicas", "value": "3"}, {"name": "image.ref", "value": image, "forceString": true}]);
    assert_eq!(sources[0]["helm"], json!({"parameters": parameters, "futureField": true}));
    assert_eq!(sources[0]["targetRevision"], "2.0.0");
    assert_eq!(sources[1]["targetRevision"], context.repo.get_head("main"));
    assert_eq!(context.get_health("shop/test").await, Healthy);
}

#[tokio::test]
async fn patch_reverted_by_application_set_is_reported() {
    let context = TestContext::new(Backend::SmartHttp).await;
    context.argocd.add_deployed_app(context.build_app("test"));
    context.argocd.set_application_set_owner("argocd/test", "fleet");
    let updates = build_source_updates("{repoURL: $REPO, kustomize: {images: [$IMAGE]}}");
    context
        .apply_manifests(&format_auto_environment("shop/test", IMAGE_SUBSCRIPTION, &updates))
        .await;
    context.release_image("1.0.0").await;

    assert_eq!(context.list_phases("shop/test").await, [Failed]);
    assert!(context.get_error("shop/test").await.contains("ApplicationSet fleet"));
    assert_eq!(context.get_version("shop/test").await, "");
}

#[tokio::test]
async fn multiple_argocd_connections_require_server_field() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    let second_server = fakes::Server::start(|_| Default::default()).await;
    context
        .apply_manifests(&format_resource(
            "Connection",
            "west",
            &format!("{{type: argocd, url: '{}'}}", second_server.url()),
        ))
        .await;
    context.release_image("1.0.0").await;
    assert!(context.get_error("shop/test").await.contains("server"));

    let mechanisms =
        format_kustomize_and_sync("test").replace("appName:", "server: argocd, appName:");
    context
        .apply_manifests(&format_environment("shop/test", IMAGE_SUBSCRIPTION, &mechanisms))
        .await;
    context.run_pending_tasks().await;
    assert_eq!(context.get_health("shop/test").await, Healthy);
    assert_eq!(second_server.take_requests(), [""; 0]);
}

#[tokio::test]
async fn application_tracking_branch_head_is_rejected() {
    let context = TestContext::new(Backend::SmartHttp).await;
    context.argocd.add_app(context.build_app("test"));
    let subscriptions = "{repos: {git: [{repoURL: $REPO, branch: main}]}}";
    context
        .apply_manifests(&format_auto_environment(
            "shop/test",
            subscriptions,
            &format_app_sync("test"),
        ))
        .await;
    context.run_pending_tasks().await;
    assert!(context.get_error("shop/test").await.contains("updateTargetRevision"));
    assert_eq!(context.argocd.get_live_manifests("argocd/test"), "");

    let mechanisms = build_source_updates("{repoURL: $REPO, updateTargetRevision: true}");
    context
        .apply_manifests(&format_auto_environment("shop/test", subscriptions, &mechanisms))
        .await;
    context.run_pending_tasks().await;
    assert_eq!(context.get_health("shop/test").await, Healthy);
}

#[tokio::test]
async fn rollback_sets_hold_when_current_state_is_unavailable() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.release_image("1.0.0").await;
    let digest = context.release_image("1.1.0").await;
    context.argocd.inject_fault(&digest, AppFault::Degraded);
    context.argocd.remove_app("argocd/stage");
    context.advance_time(minutes(6)).await;
    context.argocd.add_app(context.build_app("stage"));
    assert_eq!(context.get_status("shop/stage").await.available_states.len(), 1);

    context.promote_version("shop/stage", "1.0.0").await.unwrap();
    context.argocd.clear_faults();
    context.advance_time(minutes(6)).await;
    assert_eq!(context.get_status("shop/stage").await.available_states.len(), 2);
    assert_eq!(context.get_version("shop/stage").await, "1.0.0");
}

#[tokio::test]
async fn patch_makes_state_current_without_sync() {
    let context = TestContext::new(Backend::SmartHttp).await;
    context.argocd.add_deployed_app(context.build_app("test"));
    let updates = build_source_updates("{repoURL: $REPO, kustomize: {images: [$IMAGE]}}");
    context
        .apply_manifests(&format_auto_environment("shop/test", IMAGE_SUBSCRIPTION, &updates))
        .await;
    context
        .argocd
        .server()
        .fail_when(|request| request.ends_with("/sync").then_some(HttpFault::Status(503)));
    context.release_image("1.0.0").await;

    assert_eq!(context.list_phases("shop/test").await, [Promoting]);
    assert_eq!(context.get_version("shop/test").await, "1.0.0");
}
