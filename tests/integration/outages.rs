//! Service outages: the status reports the error, and tasks resume after recovery.

use fakes::{HttpFault, Server};
use towpath::model::{HealthStatus::*, Phase::*};

use crate::harness::*;

#[tokio::test]
async fn promotion_resumes_after_service_outage() {
    let services: [fn(&TestContext) -> &Server; 3] = [
        |context| context.registry.server(),
        |context| context.host.server(),
        |context| context.argocd.server(),
    ];
    for service in services {
        let context = TestContext::with_pipeline(Backend::SmartHttp).await;
        context.release_image("1.0.0").await;
        service(&context).start_outage();
        context.push_image("1.1.0").await;
        context.advance_time(minutes(10)).await;
        let error = context.get_error("shop/test").await;
        assert!(error.contains("503"), "{error}");
        assert_eq!(context.get_version("shop/test").await, "1.0.0");

        service(&context).clear_faults();
        context.advance_time(minutes(7)).await;
        for environment in ["shop/test", "shop/stage"] {
            assert_eq!(context.get_error(environment).await, "");
            assert_eq!(
                (&*context.get_version(environment).await, context.get_health(environment).await),
                ("1.1.0", Healthy)
            );
            assert_eq!(context.list_phases(environment).await, [Completed; 2]);
        }
    }
}

#[tokio::test]
async fn promotion_completes_after_day_of_errors() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.host.server().start_outage();
    context.release_image("1.0.0").await;
    context.clock.advance_to(context.clock.now() + minutes(24 * 60));
    context.advance_time(minutes(5)).await;
    assert_eq!(context.list_phases("shop/test").await, [Pending]);

    context.host.server().clear_faults();
    context.advance_time(minutes(5)).await;
    assert_eq!(context.list_phases("shop/test").await, [Completed]);
}

#[tokio::test]
async fn rate_limited_promotion_backs_off_without_blocking_others() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.host.server().fail_once("", HttpFault::RateLimited(600));
    context.release_image("1.0.0").await;
    context.apply_manifests(&samples::format_auto_environment("other/test", samples::IMAGE_SUBSCRIPTION, "gitRepoUpdates: [{repoURL: $REPO, writeBranch: main, helm: {images: [{image: $IMAGE, valuesFilePath: values.yaml, key: tag, value: Tag}]}}]")).await;
    context.repo.commit("main", "Add values", &[("values.yaml", "tag: none\n")]);
    context.advance_time(minutes(8)).await;
    assert_eq!(context.list_promotion_commits("main"), ["other/test: api none → 1.0.0"]);

    context.advance_time(minutes(2)).await;
    assert_eq!(context.list_phases("shop/test").await, [Completed]);
}

#[tokio::test]
async fn task_is_reclaimed_after_lease_expiry() {
    let mut context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.push_image("1.0.0").await;
    let towpath::model::Message::Run(task) = context.queue.take_due().unwrap() else {
        panic!("expected Message::Run")
    };
    let store = context.database.create_store();
    let now = context.clock.now();
    assert!(store.claim_task(&task, now, now + minutes(2)).await.unwrap().is_some());
    context.restart_engine();

    context.send_registry_webhook(IMAGE, "1.0.0").await;
    context.advance_time(seconds(100)).await;
    assert_eq!(context.get_version("shop/test").await, "");
    context.advance_time(minutes(2)).await;
    assert_eq!(context.get_version("shop/test").await, "1.0.0");
}
