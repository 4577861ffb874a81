//! API edge cases, requested without towpath's client, to verify that the fake matches Argo CD.

use reqwest::Method;
use serde_json::{Value, json};

use super::{harness::run_on_each_server, start_stuck_sync};

fn build_patch_body(operations: Value) -> Value {
    json!({ "patch": operations.to_string(), "patchType": "json" })
}

#[tokio::test]
async fn errors_have_expected_codes_and_messages() {
    run_on_each_server(async |harness| {
        harness.install_app(harness.build_app().with_auto_sync()).await;
        let assert_error = async |method, path: &str, body, status, code, expected_text| {
            let (actual_status, response) = harness.send_request(method, path, body).await;
            assert_eq!((actual_status, &response["code"]), (status, &json!(code)), "{response}");
            assert!(
                response["message"].as_str().unwrap().contains::<&str>(expected_text),
                "{response}"
            );
        };
        let app = harness.build_app_path("");
        let sync = harness.build_app_path("/sync");
        let operation = harness.build_app_path("/operation");
        let stale = json!([{ "op": "test", "path": "/metadata/resourceVersion", "value": "0" }]);
        let head_revision = json!({ "revision": harness.repo.get_head("main") });
        let invalid_patch = json!({ "patch": "{}", "patchType": "odd" });
        let cases = [
            (Method::GET, "applications/absent", json!({}), 403, 7, "permission denied"),
            (Method::GET, "applications/absent?project=default", json!({}), 404, 5, "not found"),
            (
                Method::PATCH,
                &app,
                build_patch_body(stale),
                500,
                2,
                "testing value /metadata/resourceVersion",
            ),
            (Method::PATCH, &app, json!({ "patch": "[]" }), 500, 13, "required field"),
            (Method::PATCH, &app, invalid_patch, 400, 3, "not supported"),
            (Method::POST, &sync, head_revision, 400, 9, "auto-sync currently set to main"),
            (Method::DELETE, &operation, json!({}), 400, 3, "No operation is in progress"),
        ];
        for (method, path, body, status, code, expected_text) in cases {
            assert_error(method, path, body, status, code, expected_text).await;
        }

        let with_charset =
            harness.build_request(Method::POST, &sync).bearer_auth(&harness.admin_token);
        let with_charset = with_charset.header("content-type", "application/json; charset=utf-8");
        assert_eq!(with_charset.body("{}").send().await.unwrap().status(), 415);
        assert_eq!(harness.build_request(Method::GET, &app).send().await.unwrap().status(), 401);

        start_stuck_sync(harness).await;
        assert_error(Method::POST, &sync, json!({}), 400, 9, "another operation is already in")
            .await;
        harness.send_with_retry(Method::DELETE, &operation, json!({})).await;
        let ended = harness.wait_for_app(|app| app.get("operation").is_none()).await;
        let state = &ended["status"]["operationState"];
        assert_eq!(
            (&state["phase"], &state["message"]),
            (&json!("Failed"), &json!("Operation terminated"))
        );
    })
    .await;
}

#[tokio::test]
async fn sync_is_queued_and_list_omits_unsupported_fields() {
    run_on_each_server(async |harness| {
        harness.install_app(harness.build_app()).await;
        let fields = "items.metadata.name,items.status.sync.status,items.status.reconciledAt";
        let list = harness
            .send_with_retry(Method::GET, &format!("applications?fields={fields}"), json!({}))
            .await;
        let mut items = list["items"].as_array().unwrap().iter();
        let item =
            items.find(|item| item["metadata"]["name"] == harness.name.name.as_str()).unwrap();
        assert!(item["status"]["sync"]["status"].is_string());
        assert_eq!((item["status"].get("reconciledAt"), item.get("spec")), (None, None));

        let queued = harness
            .send_with_retry(Method::POST, &harness.build_app_path("/sync"), json!({}))
            .await;
        assert_eq!(queued["operation"]["sync"]["revision"], harness.repo.get_head("main"));
        assert_eq!(queued["operation"]["sync"]["source"], queued["spec"]["source"]);
        assert_eq!(queued["status"].get("operationState"), None);
    })
    .await;
}
