//! The main workflow: a release is promoted from the registry through test and stage to prod.

use fakes::{argocd::AppFault, github::Webhook};
use towpath::model::{HealthStatus::*, Phase::*};

use crate::harness::{samples::*, *};

#[tokio::test]
async fn image_push_promotes_to_stage_and_awaits_manual_prod() {
    for backend in BACKENDS {
        let context = TestContext::with_pipeline(backend).await;
        context.release_image("1.4.0").await;
        let digest = context.push_image("1.5.0").await;

        // The state is unavailable to shop/stage until Argo CD has deployed it in shop/test.
        context.drain_queue().await;
        assert_eq!(
            (&*context.get_version("shop/test").await, context.get_health("shop/test").await),
            ("1.5.0", Progressing)
        );
        assert_eq!(context.get_version("shop/stage").await, "1.4.0");

        context.run_pending_tasks().await;
        assert_eq!(
            (&*context.get_version("shop/stage").await, context.get_health("shop/stage").await),
            ("1.5.0", Healthy)
        );
        assert_eq!(context.get_version("shop/prod").await, "");
        let expected_prefix =
            "api 1.5.0 is waiting: automatic promotion is off; use `towpath promote shop/prod";
        assert!(context.get_wait_reason("shop/prod").await.starts_with(expected_prefix));

        context.promote_version("shop/prod", "1.5.0").await.unwrap();
        context.run_pending_tasks().await;
        let prod = context.get_status("shop/prod").await;
        assert_eq!((prod.hold, prod.error, prod.waiting), (None, None, None));
        assert_eq!(prod.current_state.unwrap().provenance.unwrap().to_string(), "shop/stage");
        assert_eq!(context.get_health("shop/prod").await, Healthy);
        assert!(context.argocd.get_live_manifests("argocd/prod").contains(&digest));
        assert_eq!(context.argocd.count_sync_requests("argocd/prod"), 1);
        assert_eq!(
            context.list_promotion_commits("main"),
            [
                "shop/test: api 1.4.0",
                "shop/stage: api 1.4.0",
                "shop/test: api 1.4.0 → 1.5.0",
                "shop/stage: api 1.4.0 → 1.5.0",
                "shop/prod: api 1.5.0",
            ]
        );
        assert!(context.read_kustomization("prod").starts_with(KUSTOMIZATION));
        context.repo.run_fsck();
    }
}

#[tokio::test]
async fn git_push_promotes_to_stage() {
    for backend in BACKENDS {
        let context = TestContext::new(backend).await;
        let build_mechanisms = |name: &str| {
            format!("gitRepoUpdates: [{{repoURL: $REPO, writeBranch: deploy/{name}}}]")
        };
        let subscriptions = "{repos: {git: [{repoURL: $REPO, branch: main}]}}";
        context
            .apply_manifests(&format_auto_environment(
                "shop/test",
                subscriptions,
                &build_mechanisms("test"),
            ))
            .await;
        context
            .apply_manifests(&format_auto_environment(
                "shop/stage",
                &format_upstream("test"),
                &build_mechanisms("stage"),
            ))
            .await;
        context.run_pending_tasks().await;

        let pushed_commit =
            context.repo.commit("main", "Raise the limits", &[("limits.yaml", "cpu: 2\n")]);
        assert_eq!(
            context
                .send_github_webhook(Webhook::from_push(&context.repo, "main", WEBHOOK_SECRET))
                .await
                .status,
            202
        );
        context.run_pending_tasks().await;

        let commit =
            context.get_status("shop/stage").await.current_state.unwrap().commits.remove(0);
        assert_eq!(commit.id.as_str(), pushed_commit);
        assert_eq!(
            commit.health_check_commit.unwrap().as_str(),
            context.repo.get_head("deploy/stage")
        );
        assert_eq!(context.repo.read_file("deploy/stage", "limits.yaml"), "cpu: 2\n");
        assert_eq!(context.list_promotion_commits("deploy/stage").len(), 2);
    }
}

#[tokio::test]
async fn poll_discovers_image_without_webhook() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.release_image("1.0.0").await;
    context.registry.publish_image(IMAGE, "1.0.1");
    context.run_pending_tasks().await;
    assert_eq!(context.get_version("shop/test").await, "1.0.0");

    context.advance_time(minutes(6)).await;
    assert_eq!(context.get_version("shop/stage").await, "1.0.1");
}

#[tokio::test]
async fn scheduler_resends_lost_messages() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.push_image("1.0.0").await;
    assert!(!context.queue.take_all().is_empty());

    context.advance_time(minutes(2)).await;
    assert_eq!(context.get_version("shop/stage").await, "1.0.0");
}

#[tokio::test]
async fn duplicate_webhooks_create_one_commit_and_history_entry() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.push_image("1.0.0").await;
    for _ in 0..12 {
        context.send_registry_webhook(IMAGE, "1.0.0").await;
        context.handle_next_message().await;
    }
    context.advance_time(minutes(6)).await;

    assert_eq!(
        context.list_promotion_commits("main"),
        ["shop/test: api 1.0.0", "shop/stage: api 1.0.0"]
    );
    assert_eq!(context.get_status("shop/test").await.history.len(), 1);
    assert_eq!(context.list_phases("shop/test").await, [Completed]);
    assert_eq!(context.argocd.count_sync_requests("argocd/test"), 1);
}

#[tokio::test]
async fn rollback_sets_hold_until_resume() {
    for backend in BACKENDS {
        let context = TestContext::with_pipeline(backend).await;
        let old_digest = context.release_image("1.5.0").await;
        context.release_image("1.6.0").await;

        let response = context.promote_version("shop/stage", "1.5.0").await.unwrap();
        assert_eq!(response["hold"]["reason"], "local admin rolled back to api 1.5.0");
        context.release_image("1.6.1").await;
        context.advance_time(minutes(6)).await;
        assert_eq!(context.get_version("shop/stage").await, "1.5.0");
        assert!(context.argocd.get_live_manifests("argocd/stage").contains(&old_digest));
        assert!(context.get_wait_reason("shop/stage").await.contains("towpath resume shop/stage"));
        assert!(
            context
                .list_promotion_commits("main")
                .contains(&"shop/stage: roll back api 1.6.0 → 1.5.0".into())
        );

        assert_eq!(
            context.resume_environment("shop/stage").await["next"],
            "api 1.6.1 is promoted next"
        );
        context.run_pending_tasks().await;
        let history = context.get_status("shop/stage").await.history;
        let versions: Vec<_> = history.iter().map(|entry| &entry.state.images[0].tag).collect();
        assert_eq!(versions, ["1.6.1", "1.5.0", "1.6.0", "1.5.0"]);
    }
}

#[tokio::test]
async fn unhealthy_release_is_not_promoted_even_after_resume() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.release_image("1.0.0").await;
    context.argocd.inject_fault("1.1.0", AppFault::Degraded);
    context.release_image("1.1.0").await;
    assert_eq!(context.get_health("shop/test").await, Unhealthy);
    assert_eq!(context.get_version("shop/stage").await, "1.0.0");
    assert!(context.promote_version("shop/stage", "1.1.0").await.is_err());

    context.promote_version("shop/test", "1.0.0").await.unwrap();
    context.run_pending_tasks().await;
    let next = context.resume_environment("shop/test").await["next"].to_string();
    assert!(
        next.contains("api 1.1.0 is not promoted again because it was Unhealthy here"),
        "{next}"
    );
    context.run_pending_tasks().await;
    assert_eq!(
        (&*context.get_version("shop/test").await, context.get_health("shop/test").await),
        ("1.0.0", Healthy)
    );

    context.release_image("1.1.1").await;
    assert_eq!(context.get_version("shop/stage").await, "1.1.1");
}

#[tokio::test]
async fn new_environment_promotes_existing_upstream_state() {
    let context = TestContext::new(Backend::SmartHttp).await;
    context
        .apply_manifests(&format_auto_environment(
            "shop/test",
            IMAGE_SUBSCRIPTION,
            &format_kustomize_update("test"),
        ))
        .await;
    context.release_image("1.0.0").await;

    context
        .apply_manifests(&format_auto_environment(
            "shop/stage",
            &format_upstream("test"),
            &format_kustomize_update("stage"),
        ))
        .await;
    context.run_pending_tasks().await;
    assert_eq!(context.get_version("shop/stage").await, "1.0.0");
}
