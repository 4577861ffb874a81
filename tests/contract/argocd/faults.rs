//! Cases that need the fake: exact orderings, lost responses and thousands of applications.

use std::assert_matches;

use fakes::{
    HttpFault, argocd as fake_argocd,
    argocd::{App, LastWriter, ResolvedSource, build_git_source},
};
use jiff::Timestamp;
use serde_json::{Value, json};
use towpath::{
    clients::{
        Access, Credential,
        argocd::{ArgoCd, Refresh},
    },
    domain::sync::DeployOutcome,
    model::HealthStatus::{Healthy, Progressing, Unhealthy},
};

use super::{
    harness::{TestHarness, build_access},
    promotion::Promotion,
};

async fn create_deployed_harness() -> TestHarness {
    let harness = TestHarness::with_fake_server().await;
    get_fake(&harness).add_deployed_app(harness.build_app());
    harness
}

fn get_fake(harness: &TestHarness) -> &fake_argocd::ArgoCd {
    harness.fake.as_ref().unwrap()
}

#[tokio::test]
async fn stale_health_is_ignored_during_sync() {
    let harness = create_deployed_harness().await;
    let promotion = Promotion::from_commit(&harness, "degraded");
    promotion.try_deploy().await.unwrap();
    let mut steps = Vec::new();
    for _ in 0..4 {
        let assessment = promotion.assess_health(Refresh::No).await;
        let reports_healthy =
            harness.get_app_json().await["status"]["health"]["status"] == "Healthy";
        steps.push((reports_healthy, assessment.health.status, assessment.stale_apps.len()));
        get_fake(&harness).step();
    }
    let [queued, running] = [(true, Progressing, 0); 2];
    assert_eq!(steps, [queued, running, (true, Progressing, 1), (false, Unhealthy, 0)]);
}

#[tokio::test]
async fn any_failed_call_results_in_one_sync() {
    let http_faults = [
        HttpFault::Status(503),
        HttpFault::RateLimited(5),
        HttpFault::LostResponse,
        HttpFault::AppliedLate,
    ];
    for (call_index, http_fault) in
        (0..4).flat_map(|call_index| http_faults.map(|http_fault| (call_index, http_fault)))
    {
        let harness = create_deployed_harness().await;
        let promotion = Promotion::from_override(&harness, "1.1.0");
        let mut call_indexes = 0..;
        get_fake(&harness)
            .server()
            .fail_when(move |_| (call_indexes.next() == Some(call_index)).then_some(http_fault));

        assert!(
            promotion.try_deploy().await.unwrap_err().is_transient(),
            "{call_index} {http_fault:?}"
        );
        assert_eq!(promotion.try_deploy().await, Ok(DeployOutcome::Requested));
        get_fake(&harness).server().apply_late_requests().await;
        promotion.wait_for_health(Healthy, "").await;
        assert_eq!(
            get_fake(&harness).count_sync_requests(&harness.name.to_string()),
            1,
            "{call_index} {http_fault:?}"
        );
    }
}

#[tokio::test]
async fn delayed_patch_does_not_undo_later_promotion() {
    let harness = create_deployed_harness().await;
    get_fake(&harness).server().fail_once("PATCH", HttpFault::AppliedLate);
    Promotion::from_override(&harness, "1.1.0").try_deploy().await.unwrap_err();
    let later = Promotion::from_override(&harness, "1.2.0");
    later.deploy_and_expect(Healthy, "").await;
    get_fake(&harness).server().apply_late_requests().await;
    assert_eq!(later.assess_health(Refresh::Normal).await.health.status, Healthy);
}

#[tokio::test]
async fn overwritten_patch_is_reapplied() {
    let harness = create_deployed_harness().await;
    let name = harness.name.to_string();
    get_fake(&harness).race_next_patch(&name, LastWriter::Concurrent, |app| {
        app["spec"]["source"]["kustomize"] = json!({ "images": ["redis:8"] });
    });
    let promotion = Promotion::from_override(&harness, "1.1.0");
    assert_matches!(promotion.try_deploy().await, Ok(DeployOutcome::Busy(reason)) if reason.contains("overwrote"));
    assert_eq!(get_fake(&harness).count_sync_requests(&name), 0);
    promotion.deploy_and_expect(Healthy, "").await;
    let deployed = harness.get_live_manifests().await;
    assert!(deployed.contains("redis:8") && deployed.contains("api:1.1.0"), "{deployed}");
}

#[tokio::test]
async fn concurrent_change_returns_busy() {
    type Edit = fn(&mut Value);
    let cases: [(&str, Edit, &str); 2] = [
        ("PATCH", |app| app["spec"]["source"]["name"] = "theirs".into(), "as it was being updated"),
        ("POST", |app| app["operation"] = json!({ "sync": {} }), "another operation"),
    ];
    for (method, edit, expected_text) in cases {
        let harness = create_deployed_harness().await;
        get_fake(&harness).edit_before_request(method, &harness.name.to_string(), edit);
        let outcome = Promotion::from_override(&harness, "1.1.0").try_deploy().await;
        assert_matches!(&outcome, Ok(DeployOutcome::Busy(reason)) if reason.contains(expected_text));
    }
}

#[tokio::test]
async fn unauthorized_application_is_not_modified() {
    let harness = TestHarness::with_fake_server().await;
    get_fake(&harness).add_deployed_app(harness.build_app().authorize("shop/prod"));
    let error = Promotion::from_override(&harness, "1.1.0").try_deploy().await.unwrap_err();
    assert!(error.message.contains(r#"(it names "shop:prod")"#), "{error}");
    let expected_request =
        format!("GET /api/v1/{}", harness.build_app_path("?appNamespace=argocd"));
    assert_eq!(get_fake(&harness).server().take_requests(), [expected_request]);
}

#[tokio::test]
async fn proxy_error_is_not_reported_as_missing_application() {
    let harness = create_deployed_harness().await;
    for status in [302, 403, 404] {
        get_fake(&harness).server().fail_once("GET", HttpFault::Status(status));
        let error = harness.client.get_application(&harness.name, Refresh::No).await.unwrap_err();
        assert!(error.is_transient() && error.message.contains("point directly to"), "{error}");
    }
}

#[tokio::test]
async fn listing_5000_applications_uses_one_request() {
    let resolver =
        |_: &Value| Ok(ResolvedSource { revision: "a".repeat(40), manifests: String::new() });
    let server = fake_argocd::ArgoCd::start(resolver, || Timestamp::UNIX_EPOCH).await;
    let client = ArgoCd::new(&build_access(&server.server().url(), fake_argocd::TOKEN)).unwrap();
    assert_eq!(client.list_applications().await, Ok(vec![]));

    let source = build_git_source("https://git.example/team/config", "main", ".");
    (0..5000).for_each(|n| server.add_app(App::new(&format!("argocd/app-{n}"), source.clone())));
    server.server().take_requests();
    assert_eq!(client.list_applications().await.unwrap().len(), 5000);
    assert_eq!(server.server().take_requests().len(), 1);
}

#[test]
fn connection_provides_page_url_and_requires_token() {
    let app = "argocd/shop".parse().unwrap();
    for url in ["https://ops.example/Argo/", "ops.example/Argo"] {
        let client = ArgoCd::new(&build_access(url, "token")).unwrap();
        assert_eq!(client.build_ui_url(&app), "https://ops.example/Argo/applications/argocd/shop");
    }
    let credential = Credential::Password { username: "admin".into(), password: "secret".into() };
    let error = ArgoCd::new(&Access { credential, ..build_access("ops.example", "") }).unwrap_err();
    assert!(error.message.contains("generate-token"), "{error}");
}
