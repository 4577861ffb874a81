//! The dashboard of a built `towpath`, in Chromium and over plain HTTP.

#[path = "../../examples/playground/sample.rs"]
mod sample;

use std::{
    io::{BufRead, BufReader},
    os::unix::fs::PermissionsExt,
    process::{Child, Stdio},
};

use reqwest::{Client, RequestBuilder, redirect::Policy};
use sample::Sample;
use serde_json::json;

use crate::browser::{Browser, ENTER_KEY};

const PROGRAM: &str = env!("CARGO_BIN_EXE_towpath");
const XSS_PAYLOAD: &str = r#""><img id=planted src=x><script>document.title='ran'</script>"#;
const FREEZE: &str = "
apiVersion: towpath/v1alpha1
kind: Freeze
metadata: {name: sale}
spec: {from: '2020-01-01 00:00', to: '2999-01-01 00:00', timeZone: UTC, reason: <i id=planted>sale}
";
const TWO_APPROVALS: &str = "
apiVersion: towpath/v1alpha1
kind: PromotionPolicy
metadata: {namespace: team-001, name: test}
environment: test
approvals: 2
";

/// A running `towpath ui`.
struct UiProcess(Child);

impl UiProcess {
    /// Returns the process and the launch link that it prints.
    fn start(sample: &Sample) -> (Self, String) {
        let mut command = sample.quickstart.towpath.build_command(&["ui", "--port=0"]);
        let mut ui = Self(command.stdout(Stdio::piped()).spawn().unwrap());
        let mut link = String::new();
        BufReader::new(ui.0.stdout.as_mut().unwrap()).read_line(&mut link).unwrap();
        (ui, link.trim().to_owned())
    }
}

impl Drop for UiProcess {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn get_origin(link: &str) -> &str {
    link.split_once("/?token=").unwrap().0
}

async fn submit_reason(browser: &Browser, reason: &str) {
    browser.type_into("#reason", &format!("{reason}{ENTER_KEY}")).await;
}

async fn assert_no_injected_markup(browser: &Browser) {
    let expression = "[document.querySelectorAll('#planted').length, document.title == 'ran']";
    assert_eq!(browser.evaluate(expression).await, json!([0, false]));
}

#[tokio::test(flavor = "multi_thread")]
async fn browser_promotes_approves_and_rolls_back() {
    let (sample, browser) = tokio::join!(Sample::start(PROGRAM), Browser::start());
    let towpath = &sample.quickstart.towpath;
    sample.add_branches();
    sample.publish_image("1.4.0").await.unwrap();
    let (ui, link) = UiProcess::start(&sample);
    let origin = get_origin(&link);
    let visit = async |path: &str| browser.open_url(&format!("{origin}{path}")).await;

    visit("/").await;
    browser.wait_for_text("main", "has not opened the launch link").await;
    browser.open_url(&link).await;
    browser.wait_for_text("h1", "Fleet").await;
    assert_eq!(browser.evaluate("[location.search, document.cookie]").await, json!(["", ""]));

    towpath.wait_until_healthy("shop/stage", "1.4.0");
    browser.click("a[href$='prod']").await;
    browser.click("a[href*='promote?']").await;
    browser.wait_for_text(".added", "newTag: 1.4.0").await;
    submit_reason(&browser, XSS_PAYLOAD).await;
    browser.wait_for_text("#phase", "Completed").await;
    browser.wait_for_text("main", XSS_PAYLOAD).await;
    assert_no_injected_markup(&browser).await;
    towpath.wait_until_healthy("shop/prod", "1.4.0");

    visit("/approvals").await;
    browser.wait_for_text("#mine", "shop/prod-eu").await;
    visit("/environments/shop/prod-eu/promote").await;
    browser.wait_for_text("[role=alert]", "it has 0 of 1 approvals").await;
    assert_eq!(browser.evaluate("document.querySelector('#reason')").await, json!(null));
    visit("/approvals").await;
    browser.click("#mine a[href*='approve?']").await;
    browser.wait_for_text(".added", "newTag: 1.4.0").await;
    submit_reason(&browser, "load test passed").await;
    browser.wait_for_text("#current", "Healthy").await;
    browser.click("#history a[href*='promotions']").await;
    browser.wait_for_text("#approvals", "load test passed").await;
    browser.wait_for_text("#diff .added", "newTag: 1.4.0").await;

    // The page updates automatically, and preserves input text, focus and the expanded section.
    visit("/environments/shop/stage").await;
    browser.click("#steps summary").await;
    browser.type_into("#version", "half typed").await;
    sample.publish_image("1.5.0").await.unwrap();
    browser.wait_for_text("#current", "1.5.0").await;
    let ui_state_expression =
        "[document.activeElement.value, document.querySelector('#steps').open, scrollY > 0]";
    assert_eq!(browser.evaluate(ui_state_expression).await, json!(["half typed", true, true]));

    towpath.apply_manifests(FREEZE);
    browser.click("a[href$='rollback']").await;
    browser.wait_for_text(".removed", "newTag: 1.5.0").await;
    submit_reason(&browser, XSS_PAYLOAD).await;
    browser.wait_for_text("#phase", "Completed").await;
    towpath.wait_until_healthy("shop/stage", "1.4.0");
    for (path, text) in [
        ("/", "<i id=planted>sale"),
        ("/?q=stage&only=held", XSS_PAYLOAD),
        ("/?labels=\"><b>", "a label selector"),
        ("/pipelines/shop/prod", XSS_PAYLOAD),
        ("/audit?environment=shop/stage", XSS_PAYLOAD),
        ("/deliveries", "acme/api"),
        ("/environments/shop/nowhere", "there is no environment"),
        ("/environments/shop/stage/promote", "Freeze sale lasts until"),
        ("/environments/shop/stage", XSS_PAYLOAD),
    ] {
        visit(path).await;
        browser.wait_for_text("main", text).await;
        assert_no_injected_markup(&browser).await;
    }

    browser.click("a[href$='resume']").await;
    submit_reason(&browser, "fixed").await;
    browser.click("a[href$='hold']").await;
    submit_reason(&browser, "audit week").await;
    browser.wait_for_text(".notice", "set a hold (audit week)").await;

    // Another port is same-site, so the browser sends the cookie with a form posted from it.
    browser.open_url(&towpath.get_webhook_url("").replace("hooks/", "healthz")).await;
    let form = format!(
        "<form method=post action={origin}/environments/shop/stage/resume>\
         <input name=reason value=x><input name=request_id value=x><button>Go</button></form>"
    );
    browser.evaluate(&format!("document.body.innerHTML = '{form}'")).await;
    browser.click("button").await;
    browser.wait_for_text("main", "came from another site").await;
    assert!(towpath.get_status("shop/stage")["hold"].is_object());

    visit("/").await;
    drop(ui);
    browser.wait_for_text("#live-status", "Not updating").await;
}

async fn send_request(request: RequestBuilder) -> (u16, String) {
    let response = request.send().await.unwrap();
    let policy = response.headers()["content-security-policy"].to_str().unwrap();
    assert!(policy.starts_with("default-src 'none'") && !policy.contains("unsafe"));
    (response.status().as_u16(), response.text().await.unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn dashboard_requires_token_host_and_origin() {
    let sample = Sample::start(PROGRAM).await;
    sample.add_services(2);
    let towpath = &sample.quickstart.towpath;
    let link = sample.read_dashboard_url();
    let (origin, token) = link.split_once("/?token=").unwrap();
    let metadata = towpath.directory().join(".towpath/dashboard.url").metadata().unwrap();
    assert_eq!(metadata.permissions().mode() & 0o077, 0);

    let http = Client::builder().no_proxy().redirect(Policy::none()).build().unwrap();
    let launch_response = http.get(&link).send().await.unwrap();
    let (cookie, flags) =
        launch_response.headers()["set-cookie"].to_str().unwrap().split_once(';').unwrap();
    assert!(flags.contains("HttpOnly") && flags.contains("SameSite=Strict"));
    let get = |path: &str| http.get(format!("{origin}{path}"));
    let post = |path: &str| {
        http.post(format!("{origin}{path}"))
            .header("content-type", "application/x-www-form-urlencoded")
    };
    let get_plan_hash = |command: &str| {
        let mut result = towpath.run_json_command(&format!("{command} --dry-run"));
        result["planHash"].take().as_str().unwrap().to_owned()
    };
    let hold_hash = get_plan_hash("hold shop/prod");
    let hold = |reason: &str| {
        post("/environments/shop/prod/hold")
            .body(format!("request_id=once&plan_hash={hold_hash}&reason={reason}"))
    };
    let authenticate =
        |request: RequestBuilder| request.header("cookie", cookie).header("origin", origin);

    for (status, request) in [
        (401, get("/")),
        (401, get("/audit")),
        (401, get("/?token=")),
        (401, get("/?token=wrong")),
        (401, get("/").header("cookie", format!("{cookie}0"))),
        (401, hold("x").header("origin", origin)),
        (403, authenticate(get("/")).header("host", "other.example")),
        (403, http.get(&link).header("host", "other.example")),
        (403, hold("x").header("cookie", cookie)),
        (403, hold("x").header("cookie", cookie).header("origin", "null")),
        (403, hold("x").header("cookie", cookie).header("origin", "http://other.example")),
    ] {
        let (actual_status, page) = send_request(request).await;
        assert_eq!(actual_status, status, "{page}");
        assert!(!page.contains("shop") && !page.contains(token), "{page}");
    }
    assert_eq!(send_request(authenticate(hold("+"))).await.0, 400);
    assert_eq!(send_request(authenticate(get("/environments/shop/prod/delete"))).await.0, 404);
    assert!(towpath.get_status("shop/prod")["hold"].is_null());

    for _ in 0..2 {
        assert_eq!(send_request(authenticate(hold("twice"))).await.0, 303);
    }
    assert_eq!(towpath.run_json_command("audit").to_string().matches("twice").count(), 1);
    for (query, included, excluded) in [
        ("namespace=team-001", "team-001", "team-002"),
        ("labels=tier%3Dprod", "team-002", "shop"),
        ("q=TEAM-002", "team-002", "team-001"),
        ("only=held", "shop", "team-001"),
    ] {
        let (_, page) = send_request(authenticate(get(&format!("/?{query}")))).await;
        let lists_namespace = |namespace| page.contains(&format!("/pipelines/{namespace}"));
        assert!(lists_namespace(included) && !lists_namespace(excluded), "{query}: {page}");
    }

    towpath.apply_manifests(TWO_APPROVALS);
    towpath.wait_until("team-001/test awaits approval", |towpath| {
        towpath.get_status("team-001/test")["awaitingApproval"].is_string()
    });
    assert!(send_request(authenticate(get("/approvals"))).await.1.contains("0 of 2 approvals"));
    let approve = post("/environments/team-001/test/approve");
    let state = towpath.get_status("team-001/test")["awaitingApproval"].take();
    let state = state.as_str().unwrap();
    let plan_hash = get_plan_hash(&format!("approve team-001/test --state {state}"));
    let form = format!("request_id=a&reason=b&state={state}&plan_hash={plan_hash}");
    assert_eq!(send_request(authenticate(approve.body(form))).await.0, 303);
    let (_, page) = send_request(authenticate(get("/approvals"))).await;
    assert!(page.contains("1 of 2 approvals, with yours") && page.contains("Nothing waits"));

    assert!(!towpath.read_log().contains(token) && towpath.read_log().contains("dashboard.url"));
}
