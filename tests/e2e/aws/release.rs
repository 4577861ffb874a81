//! A release from test to prod, and the ECR rule.

use std::collections::BTreeSet;

use fakes::argocd::{App, build_git_source};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    fixture::{
        AUTO_PROMOTION_POLICY, AwsFixture, build_environment, build_image_subscription,
        build_kustomize_update,
    },
    stack::{
        Stack,
        iam::Policy,
        template::{to_list, to_text},
        triggers::load_sample_event,
        users::SIGN_ON_USER,
        wait_until,
    },
};

const GROUP: &str = "---
apiVersion: towpath/v1alpha1
kind: Group
metadata: {name: release}
spec: {members: [{subjectType: User, name: dev@acme.example}]}
";

async fn start_pipeline() -> AwsFixture {
    let fixture = AwsFixture::start(Stack::load_template("1"), &["test", "stage", "prod"]).await;
    let mut manifests = GROUP.to_owned();
    for (name, subscriptions, policy) in [
        ("test", &*build_image_subscription("api"), AUTO_PROMOTION_POLICY),
        ("stage", "{upstreamEnvs: [{name: test}]}", AUTO_PROMOTION_POLICY),
        (
            "prod",
            "{upstreamEnvs: [{name: stage}]}",
            "authorizedPromoters: [{subjectType: Group, name: release}]",
        ),
    ] {
        let source = build_git_source(&fixture.repo.url(), "main", &format!("env/{name}"));
        let qualified_name = format!("shop/{name}");
        fixture
            .argocd
            .add_deployed_app(App::new(&qualified_name, source).authorize(&qualified_name));
        let mechanisms = format!(
            "{}, argoCDAppUpdates: [{{appName: {name}}}]",
            build_kustomize_update(name, "api")
        );
        manifests += &build_environment(name, subscriptions, &mechanisms, policy);
    }
    // A repository with no release yet.
    fixture.registry.publish_image("api", "latest");
    fixture.apply_manifests(&manifests).await;
    fixture.stack.start_workers();
    fixture
}

async fn wait_until_available_in_prod(fixture: &AwsFixture, tag: &str) {
    let check_available = async || {
        (fixture.get_status("prod").await["availableStates"][0]["images"][0]["tag"] == tag)
            .then_some(())
    };
    wait_until("the release is verified in stage", check_available).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn release_is_promoted_from_test_to_prod() {
    let fixture = start_pipeline().await;
    let stack = &fixture.stack;
    stack.run_towpath("intern", "refresh shop/test --wait").await.unwrap();

    // The first release is discovered by webhook, and promoted using only the AWS CLI.
    let digest = fixture.push_image("api", "1.5.0").await;
    wait_until_available_in_prod(&fixture, "1.5.0").await;
    let mut promote = load_sample_event("commands/promote");
    promote["identity"] =
        stack.get_token("dev", &stack.template.get_output("Audience"), "regional").await.into();
    let response = stack.invoke_api_function("dev", &promote).await;
    assert_eq!(
        response["result"]["promotion"]["status"]["requestedBy"], SIGN_ON_USER,
        "{response}"
    );
    promote["identity"] =
        stack.get_token("dev", &stack.template.get_output("Audience"), "legacy").await.into();
    assert_eq!(
        stack.get_function("Api").invoke(&promote).await.unwrap(),
        response,
        "a repeated request returns the same response"
    );
    fixture.wait_until_promoted("prod", "1.5.0").await;
    assert!(fixture.repo.read_file("main", "env/prod/kustomization.yaml").contains(&digest));

    // The second release is discovered by polling, and promoted with `towpath`.
    let digest = fixture.registry.publish_image("api", "1.6.0");
    assert_eq!(stack.invoke_schedule(Timestamp::now()).await["polls"], 2);
    wait_until_available_in_prod(&fixture, "1.6.0").await;
    let diff = stack.run_towpath("dev", "diff shop/prod --version 1.6.0").await.unwrap();
    assert!(diff.contains(&digest), "{diff}");
    stack.run_towpath("dev", "promote shop/prod --version 1.6.0 --wait").await.unwrap();
    assert!(fixture.argocd.get_live_manifests("shop/prod").contains(&digest));
    assert_eq!(fixture.list_promotion_trailers().len(), 6);

    stack.sts.server().take_requests();
    let output = stack.run_towpath("intern", "get environment shop/prod -o json").await.unwrap();
    let prod: Value = serde_json::from_str(&output).unwrap();
    assert_eq!(prod["status"]["currentState"]["health"]["status"], "Healthy");
    assert_eq!(stack.sts.server().take_requests(), [""; 0], "a read needs no identity");

    check_metrics(stack);
    check_grants_are_used(stack);
    stack.assert_no_denials_or_leaks().await;
}

fn check_metrics(stack: &Stack) {
    let logs = stack.read_logs();
    let list_metric_values = |name: &str| {
        let declares_metric =
            |line: &&Value| line["_aws"]["CloudWatchMetrics"][0]["Metrics"][0]["Name"] == name;
        logs.iter()
            .filter(declares_metric)
            .map(|line| line[name].as_u64().unwrap())
            .collect::<Vec<_>>()
    };
    assert_eq!(list_metric_values("PromotionsCompleted"), [1; 6]);
    assert!(!list_metric_values("WebhookToCommit").is_empty());

    let alarm = stack.template.get_properties("OverdueAlarm");
    let line = logs.iter().find(|line| line[to_text(&alarm["MetricName"])].is_u64()).unwrap();
    let declared = &line["_aws"]["CloudWatchMetrics"][0];
    let dimension = &alarm["Dimensions"][0];
    assert_eq!(declared["Namespace"], alarm["Namespace"]);
    assert_eq!(declared["Dimensions"], json!([[dimension["Name"]]]));
    assert_eq!(line[to_text(&dimension["Name"])], dimension["Value"]);
}

/// Least privilege: every DynamoDB action that a role grants must have been used.
fn check_grants_are_used(stack: &Stack) {
    for functions in [&["Webhook"][..], &["Schedule"], &["Reconcile", "Promote", "Api"]] {
        let permissions = functions.iter().flat_map(|id| stack.list_calls(id)).flatten();
        let used_actions: BTreeSet<String> =
            permissions.map(|permission| permission.action).collect();
        let role = to_text(&stack.template.get_properties(functions[0])["Role"]);
        let policy = Policy::from_template(&stack.template, &role);
        let unused =
            |action: &&str| action.starts_with("dynamodb:") && !used_actions.contains(*action);
        let mut unused: Vec<_> = policy.list_granted_actions().filter(unused).collect();
        unused.sort();
        assert_eq!(unused, [""; 0], "{role}");
    }
}

/// Starts no worker, because a worker would connect to the registry named in the event.
#[tokio::test(flavor = "multi_thread")]
async fn ecr_push_enqueues_discovery() {
    let fixture = AwsFixture::start(Stack::load_template("5"), &["test"]).await;
    let stack = &fixture.stack;
    let manifests = build_environment(
        "test",
        &build_image_subscription("shop/api"),
        &build_kustomize_update("test", "shop/api"),
        AUTO_PROMOTION_POLICY,
    );
    let host = "123456789012.dkr.ecr.eu-west-1.amazonaws.com";
    fixture.apply_manifests(&manifests.replace("$REGISTRY", host)).await;
    let get_generation = async || {
        let items = stack.scan_items().await;
        let task =
            items.iter().find(|item| to_text(&item["pk"]["S"]).starts_with(r#"task#{"discover""#));
        to_text(&task.unwrap()["generation"]["N"]).parse::<u32>().unwrap()
    };
    let receive_request = json!({"QueueUrl": stack.template.resolve_reference("ReconcileQueue"), "MaxNumberOfMessages": 10});
    let receive_messages = async || {
        to_list(
            &stack
                .gateway
                .moto
                .call_operation("sqs", "ReceiveMessage", receive_request.clone())
                .await["Messages"],
        )
    };
    let initial_generation = get_generation().await;
    let _ = receive_messages().await;

    let mut event = load_sample_event("triggers/ecr-push");
    let [Ok(delivery)] = &stack.put_event(&event).await[..] else {
        panic!("expected exactly one matching rule")
    };
    assert!(to_text(&delivery["matched"][0]).contains(host), "{delivery}");
    assert_eq!(get_generation().await, initial_generation + 1);
    let [message] = &receive_messages().await[..] else { panic!("expected exactly one message") };
    assert!(to_text(&message["Body"]).contains(host));

    let call_count = stack.list_calls("Webhook").len();
    stack.put_event(&event).await;
    assert_eq!(
        stack.list_calls("Webhook").len() - call_count,
        3,
        "AWS call count of a warm invocation"
    );
    event["detail"]["action-type"] = "DELETE".into();
    assert_eq!(stack.put_event(&event).await, []);
    stack.assert_no_denials_or_leaks().await;
}
