//! `apply`, `delete`, `refresh`, and behavior common to all commands.

use serde_json::{Value, json};
use towpath::model::{ErrorCode, Message, Phase::*, Task};

use crate::harness::{samples::*, *};

fn build_delete_request(kind: &str, name: &str) -> Value {
    json!({"command": "delete", "kind": kind, "namespace": "shop", "name": name})
}

async fn list_names(context: &TestContext, request: Value) -> Vec<String> {
    context
        .list_items(request)
        .await
        .iter()
        .map(|item| item["metadata"]["name"].as_str().unwrap().to_owned())
        .collect()
}

fn get_changes(response: &Value) -> Vec<&str> {
    response["resources"]
        .as_array()
        .unwrap()
        .iter()
        .map(|r| r["change"].as_str().unwrap())
        .collect()
}

#[tokio::test]
async fn apply_is_idempotent_and_reports_missing_upstream() {
    let context = TestContext::new(Backend::SmartHttp).await;
    let manifest = format_environment(
        "shop/stage",
        &format_upstream("test"),
        &format_kustomize_update("stage"),
    );
    let first = context.apply_manifests(&manifest).await;
    assert_eq!(get_changes(&first), ["created"]);
    assert!(first["notes"].to_string().contains("shop/test"), "{first}");
    assert_eq!(get_changes(&context.apply_manifests(&manifest).await), ["unchanged"]);
    assert_eq!(
        get_changes(&context.apply_manifests(&manifest.replace("$REPO", "$REPO/")).await),
        ["configured"]
    );
}

#[tokio::test]
async fn invalid_resource_rejects_entire_apply() {
    let context = TestContext::new(Backend::SmartHttp).await;
    let cases = [
        (format_resource("Receiver", "ci", "{sender: generic, secret: {ssm: /ci}}"), "spec.secret"),
        (
            format_resource("Promotion", "shop/now", "{environment: test, state: abcdef012345}"),
            "spec",
        ),
        (format_resource("Group", "release", "{membres: []}"), "spec.membres"),
    ];
    for (invalid_manifest, field) in cases {
        let error = context
            .try_apply_manifests(&(format_pipeline() + &invalid_manifest))
            .await
            .unwrap_err();
        let problem = &error.problems[0];
        assert_eq!((error.code, &*problem.file), (ErrorCode::InvalidManifest, "pipeline.yaml"));
        assert_eq!((problem.line, problem.field.as_deref()), (Some(38), Some(field)));
        assert_eq!(
            list_names(&context, json!({"command": "list", "kind": "Environment"})).await,
            [""; 0]
        );
    }
}

#[tokio::test]
async fn dry_run_changes_nothing() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.release_image("1.0.0").await;
    context.release_image("1.1.0").await;
    let take_snapshot = async || {
        (
            context.get_status("shop/stage").await,
            context.list_items(json!({"command": "audit"})).await,
        )
    };
    let before = take_snapshot().await;

    let files = json!([{"name": "-", "text": format_policy("shop/stage", false)}]);
    for mut request in [
        json!({"command": "promote", "environment": "shop/stage", "version": "1.0.0"}),
        json!({"command": "apply", "files": files}),
        json!({"command": "refresh", "environment": "shop/stage"}),
        build_delete_request("Environment", "stage"),
    ] {
        request["dryRun"] = true.into();
        context.send_command(request).await.unwrap();
    }
    context.run_pending_tasks().await;
    assert_eq!(take_snapshot().await, before);
}

#[tokio::test]
async fn repeated_request_id_returns_first_response() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.release_image("1.0.0").await;
    let request = json!({"command": "promote", "environment": "shop/prod", "version": "1.0.0", "requestId": "a1", "reason": "approved"});
    let first = context.send_command(request.clone()).await.unwrap();
    context.run_pending_tasks().await;

    assert_eq!(context.send_command(request).await.unwrap(), first);
    assert_eq!(context.list_phases("shop/prod").await, [Completed]);
    let entries = context.list_items(json!({"command": "audit"})).await;
    let entry = entries.iter().find(|entry| entry["action"] == "promote").unwrap();
    assert_eq!([&entry["subject"], &entry["reason"]], ["shop/prod 1.0.0", "approved"]);
    let conflicting_request =
        json!({"command": "resume", "environment": "shop/prod", "requestId": "a1"});
    assert_eq!(
        context.send_command(conflicting_request).await.unwrap_err().code,
        ErrorCode::InvalidRequest
    );
}

#[tokio::test]
async fn applied_promotion_is_immutable() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.release_image("1.0.0").await;
    context.release_image("1.1.0").await;
    let states = context.get_status("shop/prod").await.available_states;
    let build_promotion = |index: usize| {
        format_resource(
            "Promotion",
            "shop/launch",
            &format!("{{environment: prod, state: '{}'}}", states[index].id),
        )
    };
    assert_eq!(get_changes(&context.apply_manifests(&build_promotion(0)).await), ["created"]);
    context.run_pending_tasks().await;

    assert_eq!(get_changes(&context.apply_manifests(&build_promotion(0)).await), ["unchanged"]);
    assert!(
        context.try_apply_manifests(&build_promotion(1)).await.unwrap_err().problems[0]
            .message
            .contains("cannot be changed")
    );
    assert_eq!(
        (&*context.get_version("shop/prod").await, context.list_phases("shop/prod").await),
        ("1.1.0", vec![Completed])
    );
}

#[tokio::test]
async fn auto_promotion_toggle_cancels_and_restarts_promotion() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.push_image("1.0.0").await;
    context
        .drain_queue_except(|message| matches!(message, Message::Run(Task::CommitToBranch(_))))
        .await;
    context.send_command(build_delete_request("PromotionPolicy", "test")).await.unwrap();
    context.run_pending_tasks().await;
    assert_eq!(
        (context.list_phases("shop/test").await, context.list_promotion_commits("main")),
        (vec![Cancelled], vec![])
    );

    context.apply_manifests(&format_policy("shop/test", true)).await;
    context.run_pending_tasks().await;
    assert_eq!(context.get_version("shop/test").await, "1.0.0");
}

#[tokio::test]
async fn delete_cancels_pending_promotion() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.host.server().start_outage();
    context.release_image("1.0.0").await;
    let name = context.get_status("shop/test").await.promotions.remove(0);
    context.send_command(build_delete_request("Promotion", name.as_str())).await.unwrap();
    context.host.server().clear_faults();
    context.advance_time(minutes(6)).await;

    assert_eq!(
        (context.list_phases("shop/test").await, context.list_promotion_commits("main")),
        (vec![], vec![])
    );
}

#[tokio::test]
async fn delete_waits_for_promotion_and_recreate_keeps_only_history() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.release_image("1.0.0").await;
    context.push_image("1.1.0").await;
    context
        .drain_queue_except(|message| matches!(message, Message::Run(Task::SyncApplications(_))))
        .await;
    context.promote_version("shop/test", "1.0.0").await.unwrap();

    assert!(context.send_command(build_delete_request("Environment", "test")).await.unwrap()["waitingFor"].is_string());
    assert_eq!(
        context.promote_version("shop/test", "1.0.0").await.unwrap_err().code,
        ErrorCode::Blocked
    );
    assert!(context.try_apply_manifests(&format_pipeline()).await.is_err());
    context.run_pending_tasks().await;
    assert_eq!(context.list_phases("shop/test").await, [Completed, Completed, Cancelled]);
    assert_eq!(context.send_registry_webhook(IMAGE, "1.1.0").await.body["matched"], json!([]));

    context.apply_manifests(&format_pipeline()).await;
    context.run_pending_tasks().await;
    let status = context.get_status("shop/test").await;
    assert_eq!((status.hold, status.history.len(), status.available_states.len()), (None, 2, 1));
}

#[tokio::test]
async fn refresh_reads_sources_and_sets_refreshed_at() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.registry.publish_image(IMAGE, "1.0.0");
    for environment in ["shop/test", "shop/test", "shop/prod"] {
        let response = context
            .send_command(json!({"command": "refresh", "environment": environment}))
            .await
            .unwrap();
        let is_done = async || {
            json!(context.get_status(environment).await.refreshed_at) == response["requestedAt"]
        };
        while !is_done().await {
            assert!(context.handle_next_message().await);
        }
        assert_eq!(context.get_status("shop/test").await.available_states.len(), 1);
    }
}

#[tokio::test]
async fn lists_are_filtered_by_namespace_and_label() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    let labelled_manifest =
        format_environment("other/edge", IMAGE_SUBSCRIPTION, &format_kustomize_update("edge"))
            .replace("name: edge}", "name: edge, labels: {tier: edge}}");
    context.apply_manifests(&labelled_manifest).await;
    let build_list_request = |filter: (&str, &str)| json!({"command": "list", "kind": "Environment", filter.0: filter.1, "limit": 2});
    assert_eq!(
        list_names(&context, build_list_request(("namespace", "shop"))).await,
        ["prod", "stage", "test"]
    );
    assert_eq!(list_names(&context, build_list_request(("selector", "tier=edge"))).await, ["edge"]);
    assert_eq!(list_names(&context, build_list_request(("selector", "tier!=edge"))).await.len(), 3);
}

#[tokio::test]
async fn invalid_request_returns_error_code() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.release_image("1.0.0").await;
    let cases = [
        (json!({"command": "deploy"}), ErrorCode::InvalidRequest),
        (
            json!({"command": "resume", "environment": "shop/test", "dryrun": true}),
            ErrorCode::InvalidRequest,
        ),
        (json!({"command": "promote", "environment": "shop/prod"}), ErrorCode::InvalidRequest),
        (
            json!({"command": "promote", "environment": "shop/prod", "state": ""}),
            ErrorCode::InvalidRequest,
        ),
        (
            json!({"command": "history", "environment": "shop/test", "next": "x"}),
            ErrorCode::InvalidRequest,
        ),
        (json!({"command": "resume", "environment": "shop/tset"}), ErrorCode::NotFound),
        (
            json!({"command": "promote", "environment": "shop/prod", "version": "9.0.0"}),
            ErrorCode::NotFound,
        ),
        (build_delete_request("Group", "nobody"), ErrorCode::NotFound),
    ];
    for (request, code) in cases {
        assert_eq!(
            context.send_command(request.clone()).await.unwrap_err().code,
            code,
            "{request}"
        );
    }
}
