//! Invalid events, identities and configuration, tested against the real Lambda processes.

use aws_credential_types::Credentials;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use towpath::clients::identity::Audience;

use super::{
    fixture::{AwsFixture, build_environment, build_image_subscription, build_kustomize_update},
    stack::{
        ACCOUNT, REGION, STACK, Stack,
        template::{to_list, to_text},
        triggers::load_sample_event,
        users::{ADMIN, INTERN},
        wait_until,
    },
};

#[tokio::test(flavor = "multi_thread")]
async fn invalid_input_is_rejected_without_blocking_tasks() {
    let fixture = AwsFixture::start(Stack::load_template("5"), &["prod"]).await;
    fixture.registry.publish_image("api", "1.5.0");
    let policy = "authorizedPromoters: [{subjectType: Role, name: Deployer}]";
    fixture
        .apply_manifests(&build_environment(
            "prod",
            &build_image_subscription("api"),
            &build_kustomize_update("prod", "api"),
            policy,
        ))
        .await;

    // No worker runs yet, so nothing else changes the table.
    let items_before = scan_non_audit_items(&fixture.stack).await;
    assert_wrong_event_rejected(&fixture.stack).await;
    assert_invalid_identity_rejected_and_audited(&fixture.stack).await;
    assert_out_of_scope_secret_rejected(&fixture.stack).await;
    assert_cli_reports_access_errors(&fixture.stack).await;
    assert_missing_variable_fails_init(&fixture.stack).await;
    assert_eq!(
        fixture
            .stack
            .post_webhook("registry", json!({"authorization": "Bearer guess"}), b"{}")
            .await,
        401
    );
    assert_eq!(scan_non_audit_items(&fixture.stack).await, items_before);

    assert_only_poison_message_dead_lettered(&fixture).await;
    fixture.stack.assert_no_denials_or_leaks().await;
    assert_newer_table_format_fails_init(&fixture.stack).await;
}

async fn scan_non_audit_items(stack: &Stack) -> Vec<Value> {
    stack.scan_items().await.into_iter().filter(|item| item["pk"]["S"] != "audit").collect()
}

async fn assert_wrong_event_rejected(stack: &Stack) {
    for (id, event) in [
        ("Webhook", "triggers/sqs-reconcile"),
        ("Reconcile", "triggers/function-url"),
        ("Promote", "commands/promote"),
        ("Schedule", "triggers/ecr-push"),
        ("Render", "triggers/schedule"),
    ] {
        let function_error =
            stack.get_function(id).invoke(load_sample_event(event)).await.unwrap_err();
        assert_eq!(function_error["errorType"], "WrongEvent", "{id}");
        let filter =
            Stack::load_template("5").get_properties("ErrorsFilter")["FilterPattern"].take();
        assert!(to_text(&filter).contains(r#"$.level = "ERROR""#));
        assert!(
            stack.get_function(id).read_log().contains(r#""level":"ERROR""#),
            "{id} logged no ERROR line for the alarm"
        );
    }
    let response =
        stack.invoke_api_function("intern", &load_sample_event("triggers/sqs-promote")).await;
    assert_eq!(response["error"]["code"], "InvalidRequest");
}

async fn assert_invalid_identity_rejected_and_audited(stack: &Stack) {
    let keys = stack.sts.issue_keys(ADMIN);
    let build_token = |secret: &str, minutes_old| {
        let credentials =
            Credentials::new(&keys.id, secret, keys.session_token.clone(), None, "test");
        let signed_at = Timestamp::now() - SignedDuration::from_mins(minutes_old);
        Some(Audience::new(ACCOUNT, REGION, STACK).create_token(credentials, signed_at).0)
    };
    let audience = stack.template.get_output("Audience");
    let cluster_token = stack.get_token("admin", "production", "regional").await;
    let intern_token = stack.get_token("intern", &audience, "regional").await;
    for (identity, code, actor, expected_message) in [
        (None, "Unauthenticated", "anonymous", "needs an identity"),
        (build_token("guess", 0), "Unauthenticated", "unverified", "SignatureDoesNotMatch"),
        (build_token(&keys.secret, 6), "Unauthenticated", "unverified", "five minutes"),
        (Some(cluster_token), "Unauthenticated", "unverified", &audience),
        (Some(intern_token), "Forbidden", INTERN, "does not name it"),
    ] {
        let mut promote = load_sample_event("commands/promote");
        promote["identity"] = json!(identity);
        let error = stack.get_function("Api").invoke(promote).await.unwrap()["error"].take();
        assert!(
            error["code"] == code && to_text(&error["message"]).contains(expected_message),
            "{error}"
        );
        let entry = &stack.send_read_command(load_sample_event("commands/audit")).await["items"][0];
        assert_eq!((&entry["actor"], &entry["refused"]), (&json!(actor), &error["message"]));
    }
}

async fn assert_out_of_scope_secret_rejected(stack: &Stack) {
    let header = "apiVersion: towpath/v1alpha1\nkind: Receiver\nmetadata: {name: ci}";
    for secret in ["{env: AWS_SESSION_TOKEN}", "{secretsManager: towpath/git}"] {
        let failure = stack
            .apply_manifests(&format!("{header}\nspec: {{sender: generic, secret: {secret}}}\n"))
            .await;
        assert!(failure.unwrap_err().contains("towpath/receivers/NAME"));
    }
}

async fn assert_cli_reports_access_errors(stack: &Stack) {
    for (profile, arguments, expected_message) in [
        ("intern", "delete environment shop/prod", "is not an admin"),
        ("stranger", "get environments", "UserPolicy"),
        ("absent", "get environments", "AWS_PROFILE"),
    ] {
        let failure = stack.run_towpath(profile, arguments).await.unwrap_err();
        assert!(failure.contains(expected_message), "{failure}");
    }
    assert_eq!(std::mem::take(&mut *stack.gateway.denials.lock().unwrap()).len(), 1);
}

async fn assert_missing_variable_fails_init(stack: &Stack) {
    for id in ["Schedule", "Api"] {
        let function = stack.get_function(id);
        let declared = stack.template.get_properties(id)["Environment"]["Variables"].take();
        for name in
            declared.as_object().unwrap().keys().filter(|key| *key != "TOWPATH_SIGN_ON_ROLES")
        {
            let mut variables = function.variables.clone();
            variables.remove(name);
            let function_error = function.with_variables(variables).invoke("{}").await.unwrap_err();
            assert_eq!(function_error["errorMessage"], format!("the variable {name} is not set"));
        }
    }
}

async fn assert_only_poison_message_dead_lettered(fixture: &AwsFixture) {
    let Stack { template, gateway, .. } = &fixture.stack;
    let moto = &gateway.moto;
    let queue = template.resolve_reference("ReconcileQueue");
    let short_timeout_request =
        json!({"QueueUrl": queue, "Attributes": {"VisibilityTimeout": "2"}});
    moto.call_operation("sqs", "SetQueueAttributes", short_timeout_request).await;
    // The poison message is in the first batch, together with the messages that `apply` sent.
    moto.call_operation("sqs", "SendMessage", json!({"QueueUrl": queue, "MessageBody": "poison"}))
        .await;
    fixture.stack.start_workers();

    let receive_request =
        json!({"QueueUrl": template.get_output("DeadLetterQueue"), "MaxNumberOfMessages": 10});
    let dead_letters = wait_until("the dead-letter queue has a message", async || {
        Some(to_list(&moto.call_operation("sqs", "ReceiveMessage", receive_request.clone()).await["Messages"]))
            .filter(|messages| !messages.is_empty())
    });
    assert_eq!(
        dead_letters.await.iter().map(|message| &message["Body"]).collect::<Vec<_>>(),
        ["poison"]
    );
    let is_discovered =
        async || fixture.get_status("prod").await["availableStates"].get(0).map(drop);
    wait_until("the rest of the batch has run", is_discovered).await;
}

async fn assert_newer_table_format_fails_init(stack: &Stack) {
    let item =
        json!({"pk": {"S": "meta"}, "sk": {"S": "format"}, "doc": {"S": r#"{"version":99}"#}});
    let put_request = json!({"TableName": stack.template.get_output("Table"), "Item": item});
    stack.gateway.moto.call_operation("dynamodb", "PutItem", put_request).await;
    let api = stack.get_function("Api");
    let function_error = api.with_variables(api.variables.clone()).invoke("{}").await.unwrap_err();
    assert!(to_text(&function_error["errorMessage"]).contains("format 99"), "{function_error}");
}
