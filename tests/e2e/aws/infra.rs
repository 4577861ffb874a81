//! Static checks of the SAM template.

use std::{env, fs, process::Command};

use axum::Router;
use fakes::Server;
use jiff::Timestamp;
use serde_json::json;
use tempfile::TempDir;
use towpath::store::embedded::{TTL_ATTRIBUTE, build_table_definition};

use super::stack::{
    REGION, Stack, format_function_arn,
    iam::{Permission, Policy, format_arn},
    template::{TEMPLATE_PATH, Template, to_list, to_text},
};

const FUNCTIONS: [&str; 6] = ["Webhook", "Reconcile", "Promote", "Schedule", "Api", "Render"];

fn load_function_policy(template: &Template, function: &str) -> Policy {
    Policy::from_template(template, &to_text(&template.get_properties(function)["Role"]))
}

#[test]
fn template_passes_cfn_lint() {
    let mut lint = Command::new("cfn-lint");
    lint.args(["--regions", REGION, "--template", TEMPLATE_PATH])
        .env("AWS_EC2_METADATA_DISABLED", "true");
    let output = lint.output().expect("cfn-lint is on PATH");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
}

/// cfn-lint does not apply the SAM transform, so it misses collisions with generated names.
#[tokio::test]
async fn template_passes_sam_validate() {
    let home = TempDir::new().unwrap();
    let stub_server = Server::start(|_| Router::new()).await;
    // Suppresses SAM's version check. The timestamp must be serialized as a float.
    let settings = json!({"lastVersionCheck": Timestamp::now().as_second() as f64});
    fs::create_dir(home.path().join(".aws-sam")).unwrap();
    fs::write(home.path().join(".aws-sam/metadata.json"), settings.to_string()).unwrap();
    let mut sam = tokio::process::Command::new("sam");
    sam.args(["validate", "--region", REGION, "--template-file", TEMPLATE_PATH])
        .env_clear()
        .envs([("PATH", env::var("PATH").unwrap()), ("HOME", home.path().display().to_string())])
        .envs([("SAM_CLI_TELEMETRY", "0"), ("AWS_EC2_METADATA_DISABLED", "true")])
        .envs([("AWS_ACCESS_KEY_ID", "test"), ("AWS_SECRET_ACCESS_KEY", "test")])
        .envs([("AWS_ENDPOINT_URL", stub_server.url()), ("HTTPS_PROXY", stub_server.url())]);
    let output = sam.output().await.expect("sam is on PATH");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(stub_server.take_requests(), [""; 0]);
}

/// The linters do not detect an incorrect runtime.
#[test]
fn functions_have_expected_runtime_and_dedicated_roles() {
    let template = Stack::load_template("5");
    assert_eq!(template.list_resource_ids("AWS::Serverless::Function"), FUNCTIONS);
    for id in FUNCTIONS {
        let function = template.get_properties(id);
        assert_eq!(function["Runtime"], "provided.al2023");
        assert_eq!(function["Architectures"], json!(["arm64"]));
        assert_eq!(function["Role"], format!("{id}Role"));
    }
}

#[test]
fn table_matches_embedded_definition_and_is_retained() {
    let template = Stack::load_template("5");
    let mut expected = build_table_definition();
    expected.as_object_mut().unwrap().remove("TableName");
    expected["TimeToLiveSpecification"] = json!({"AttributeName": TTL_ATTRIBUTE, "Enabled": true});
    expected["PointInTimeRecoverySpecification"] = json!({"PointInTimeRecoveryEnabled": true});
    assert_eq!(template.get_properties("Table"), expected);
    assert_eq!(template.json["Resources"]["Table"]["DeletionPolicy"], "Retain");
}

#[test]
fn workers_can_consume_queue_and_invoke_recursively() {
    let template = Stack::load_template("5");
    for id in ["Reconcile", "Promote"] {
        let worker = template.get_properties(id);
        let queue = to_text(&worker["Events"]["Messages"]["Properties"]["Queue"]);
        assert_eq!(worker["RecursiveLoop"], "Allow");
        assert_eq!(
            template.get_properties(&queue)["VisibilityTimeout"],
            6 * worker["Timeout"].as_u64().unwrap()
        );
        for action in ["sqs:ReceiveMessage", "sqs:DeleteMessage", "sqs:GetQueueAttributes"] {
            assert!(
                load_function_policy(&template, id).is_allowed(&Permission::new(
                    action,
                    &queue,
                    &[]
                )),
                "{id} {action}"
            );
        }
    }
}

#[test]
fn public_invocation_requires_function_url() {
    let template = Stack::load_template("5");
    for id in template.list_resource_ids("AWS::Lambda::Permission") {
        let permission = template.get_properties(&id);
        assert_eq!(permission["FunctionName"], template.resolve_reference("Webhook"));
        assert!(
            permission["Action"] == "lambda:InvokeFunctionUrl"
                || permission["InvokedViaFunctionUrl"] == true
        );
    }
}

#[test]
fn roles_have_least_privilege() {
    let template = Stack::load_template("5");
    let table_permission =
        |action: &str, key| Permission::new(&format!("dynamodb:{action}"), "Table", &[key]);
    let secret_permission = |name: &str| {
        Permission::new(
            "secretsmanager:GetSecretValue",
            format_arn("secretsmanager", &format!("secret:{name}")),
            &[],
        )
    };
    let parameter_permission = |name: &str| {
        Permission::new("ssm:GetParameter", format_arn("ssm", &format!("parameter/{name}")), &[])
    };
    let invoke_permission =
        |name| Permission::new("lambda:InvokeFunction", format_function_arn(name), &[]);
    let engine_functions = ["Reconcile", "Promote", "Api"];
    for (permission, expected) in [
        (secret_permission("towpath/receivers/github"), &["Webhook"][..]),
        (parameter_permission("towpath/receivers/github"), &["Webhook"]),
        (secret_permission("towpath/github"), &engine_functions),
        (parameter_permission("towpath/ca"), &engine_functions),
        (secret_permission("towpath-dev/github"), &[]),
        (table_permission("GetItem", "ledger#shop/prod"), &engine_functions),
        (table_permission("PutItem", "ledger#shop/prod"), &engine_functions),
        (
            table_permission("GetItem", "pull#git.example/acme/config"),
            &["Webhook", "Reconcile", "Promote", "Api"],
        ),
        (table_permission("Query", "applications"), &["Webhook", "Reconcile", "Promote", "Api"]),
        (table_permission("DeleteItem", "resource#Environment"), &engine_functions),
        (table_permission("PutItem", "resource#Connection"), &["Api"]),
        (table_permission("PutItem", "resource#PromotionPolicy"), &["Api"]),
        (table_permission("PutItem", "resource#Notifier"), &["Api"]),
        (table_permission("DeleteItem", "resource#Freeze"), &["Api"]),
        (table_permission("DeleteItem", "blocks"), &["Api"]),
        (table_permission("PutItem", "audit"), &engine_functions),
        (table_permission("DeleteItem", "audit"), &["Api"]),
        (table_permission("Scan", "*"), &[]),
        (Permission::new("ecr:GetAuthorizationToken", "*", &[]), &engine_functions),
        (Permission::new("s3:GetObject", "RenderBucket/job", &[]), &["Promote", "Api"]),
        (invoke_permission("towpath-render"), &["Promote", "Api"]),
        (invoke_permission("towpath-api"), &[]),
        (Permission::new("logs:PutLogEvents", "Logs", &[]), &FUNCTIONS),
    ] {
        let allowed = FUNCTIONS
            .into_iter()
            .filter(|id| load_function_policy(&template, id).is_allowed(&permission));
        assert_eq!(allowed.collect::<Vec<_>>(), expected, "{permission:?}");
    }
    let render_policy = load_function_policy(&template, "Render");
    assert_eq!(
        render_policy.list_granted_actions().collect::<Vec<_>>(),
        ["logs:CreateLogStream", "logs:PutLogEvents"]
    );
    for id in FUNCTIONS {
        assert!(
            load_function_policy(&template, id)
                .list_granted_actions()
                .all(|action| !action.contains('*')),
            "{id}"
        );
    }
}

#[test]
fn only_functions_with_outbound_calls_use_vpc() {
    let list_vpc_functions = |template: Template| {
        let has_subnets =
            |id: &&str| !to_list(&template.get_properties(id)["VpcConfig"]["SubnetIds"]).is_empty();
        FUNCTIONS.into_iter().filter(has_subnets).collect::<Vec<_>>()
    };
    assert_eq!(list_vpc_functions(Template::load(&[])), [""; 0]);
    let vpc_parameters = [("Subnets", "subnet-1,subnet-2"), ("SecurityGroups", "sg-1")];
    assert_eq!(
        list_vpc_functions(Template::load(&vpc_parameters)),
        ["Reconcile", "Promote", "Api"]
    );
}
