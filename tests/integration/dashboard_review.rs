//! The dashboard's review and confirmation pages, served in process by the real engine.

use std::sync::Arc;

use axum::{
    Router,
    body::{Body, to_bytes},
    http,
    http::StatusCode,
};
use regex::Regex;
use serde_json::json;
use tower::ServiceExt;
use towpath::{
    api_client::{ApiClient, Transport},
    dashboard::Dashboard,
    engine::Caller,
    model::{CommandResponse, Request},
};

use crate::{
    harness::{samples::*, *},
    preconditions::{FREEZE_SPEC, create_context, hold_stage},
};

/// Only a header value: the router is called directly, without a socket.
const HOST: &str = "127.0.0.1:8788";
const PROMOTE_PATH: &str = "/environments/shop/prod/promote";
const RESUME_PATH: &str = "/environments/shop/stage/resume";

struct EngineTransport(Arc<TestContext>);

#[async_trait::async_trait]
impl Transport for EngineTransport {
    async fn send_request(&self, request: Request) -> anyhow::Result<CommandResponse> {
        Ok(self.0.engine.handle_command(&Caller::TokenHolder, &request, INVOCATION_TIMEOUT).await)
    }
}

struct DashboardClient {
    router: Router,
    cookie: String,
}

impl DashboardClient {
    async fn start() -> (Arc<TestContext>, Self) {
        let context = Arc::new(create_context().await);
        let client = ApiClient::new(Arc::new(EngineTransport(context.clone())));
        let dashboard = Dashboard::new(client, "test", HOST.parse().unwrap());
        let launch_request = http::Request::get(dashboard.get_launch_url()).header("host", HOST);
        let router = dashboard.into_router();
        let response =
            router.clone().oneshot(launch_request.body(Body::empty()).unwrap()).await.unwrap();
        let cookie = response.headers()["set-cookie"].to_str().unwrap().split(';').next().unwrap();
        (context, Self { router, cookie: cookie.to_owned() })
    }

    async fn send_request(&self, method: &str, path: &str, body: String) -> (StatusCode, String) {
        let request = http::Request::builder()
            .method(method)
            .uri(path)
            .header("host", HOST)
            .header("origin", format!("http://{HOST}"))
            .header("cookie", &self.cookie)
            .header("content-type", "application/x-www-form-urlencoded");
        let response =
            self.router.clone().oneshot(request.body(Body::from(body)).unwrap()).await.unwrap();
        let status = response.status();
        let body = to_bytes(response.into_body(), usize::MAX).await.unwrap();
        (status, String::from_utf8(body.into()).unwrap())
    }

    async fn get_page(&self, path: &str) -> String {
        let (status, page) = self.send_request("GET", path, String::new()).await;
        assert_eq!(status, StatusCode::OK, "{page}");
        page
    }

    /// Submits the hidden fields of `page`, with a reason.
    async fn submit_form(&self, path: &str, page: &str) -> (StatusCode, String) {
        let hidden_field = Regex::new(r#"type="hidden" name="(\w+)" value="([^"]*)""#).unwrap();
        let fields =
            hidden_field.captures_iter(page).map(|field| format!("{}={}", &field[1], &field[2]));
        let body = fields.chain(["reason=reviewed".to_owned()]).collect::<Vec<_>>().join("&");
        self.send_request("POST", path, body).await
    }

    /// Asserts that the form of `page` is stale. Returns the new review.
    async fn submit_stale_form(&self, path: &str, page: &str) -> String {
        let (status, new_page) = self.submit_form(path, page).await;
        assert_eq!(status, StatusCode::CONFLICT, "{new_page}");
        assert!(new_page.contains("The plan changed") && new_page.contains(r#"value="reviewed""#));
        new_page
    }
}

#[tokio::test]
async fn stale_promotion_shows_new_review_with_hold_and_rollback() {
    let (context, client) = DashboardClient::start().await;
    let page = client.get_page(PROMOTE_PATH).await;
    assert!(!page.contains("on hold afterwards"), "{page}");

    context.release_image("1.2.0").await;
    let page = client.submit_stale_form(PROMOTE_PATH, &page).await;
    assert!(page.contains("on hold afterwards") && page.contains("newTag: 1.1.0"), "{page}");

    context.promote_version("shop/prod", "1.2.0").await.unwrap();
    context.run_pending_tasks().await;
    let page = client.submit_stale_form(PROMOTE_PATH, &page).await;
    assert_eq!(context.get_version("shop/prod").await, "1.2.0");

    assert_eq!(client.submit_form(PROMOTE_PATH, &page).await.0, StatusCode::SEE_OTHER);
    context.run_pending_tasks().await;
    assert_eq!(context.get_version("shop/prod").await, "1.1.0");

    let previous_id = context.get_status("shop/prod").await.history.pop().unwrap().state.id;
    let page = client.get_page(&format!("{PROMOTE_PATH}?state={previous_id}")).await;
    assert!(page.contains("This is a rollback"), "{page}");

    context.apply_manifests(&format_resource("Freeze", "sale", FREEZE_SPEC)).await;
    let page = client.get_page(&format!("{PROMOTE_PATH}?state={previous_id}")).await;
    assert!(page.contains("The freeze gate stops this"), "{page}");
}

#[tokio::test]
async fn resume_review_shows_next_state_and_lifted_hold() {
    let (context, client) = DashboardClient::start().await;
    hold_stage(&context, "migration").await;
    context.release_image("1.2.0").await;
    context.release_image("1.3.0").await;
    let block = json!({"command": "block", "environment": "shop/stage", "version": "1.3.0"});
    context.send_command(block).await.unwrap();
    let page = client.get_page(RESUME_PATH).await;
    assert!(page.contains("newTag: 1.2.0") && !page.contains("1.3.0"), "{page}");

    hold_stage(&context, "incident").await;
    let page = client.submit_stale_form(RESUME_PATH, &page).await;
    assert!(page.contains("set a hold (incident)"), "{page}");

    context.release_image("1.4.0").await;
    let page = client.submit_stale_form(RESUME_PATH, &page).await;
    assert!(page.contains("newTag: 1.4.0"), "{page}");

    assert_eq!(client.submit_form(RESUME_PATH, &page).await.0, StatusCode::SEE_OTHER);
    context.run_pending_tasks().await;
    assert_eq!(context.get_version("shop/stage").await, "1.4.0");
}

#[tokio::test]
async fn every_action_requires_plan_hash_and_is_idempotent() {
    let (context, client) = DashboardClient::start().await;
    for (action, query) in [
        ("hold", String::new()),
        ("resume", String::new()),
        ("promote", String::new()),
        ("rollback", String::new()),
        (
            "approve",
            format!("?state={}", context.get_status("shop/prod").await.available_states[0].id),
        ),
    ] {
        if action == "approve" {
            context.apply_manifests(&(format_policy("shop/prod", false) + "approvals: 1\n")).await;
        }
        let path = format!("/environments/shop/prod/{action}");
        let page = client.get_page(&format!("{path}{query}")).await;
        let page_without_hash = page.replace("plan_hash", "other");
        assert_eq!(client.submit_form(&path, &page_without_hash).await.0, StatusCode::BAD_REQUEST);
        for _ in 0..2 {
            assert_eq!(client.submit_form(&path, &page).await.0, StatusCode::SEE_OTHER, "{action}");
        }
        context.run_pending_tasks().await;
    }
    let entries = context.list_items(json!({"command": "audit", "actor": "admin"})).await;
    assert_eq!(entries.iter().filter(|entry| entry["action"] == "rollback").count(), 1);
    assert_eq!(context.get_version("shop/prod").await, "1.0.0");
}

#[tokio::test]
async fn promotion_page_lists_approval_given_by_qualified_version() {
    let (context, client) = DashboardClient::start().await;
    context.apply_manifests(&(format_policy("shop/prod", true) + "approvals: 1\n")).await;
    let approve = json!({"command": "approve", "environment": "shop/prod", "version": "api=1.1.0", "reason": "load test passed"});
    context.send_command(approve).await.unwrap();
    // The page lists the approvals that are strictly earlier than the end of the promotion.
    context.clock.advance_to(context.clock.now() + seconds(1));
    context.run_pending_tasks().await;

    let name = context.list_promotions("shop/prod").await.pop().unwrap().metadata.name;
    let page = client.get_page(&format!("/promotions/shop/{name}")).await;

    assert!(
        page.contains("load test passed") && page.contains("it is current and Healthy"),
        "{page}"
    );
}
