//! Runs every sample in events/triggers and events/commands through the Lambda handlers.

use std::{collections::BTreeSet, fs, path::Path, sync::Arc};

use async_trait::async_trait;
use aws_credential_types::Credentials;
use base64::{Engine as _, prelude::BASE64_STANDARD};
use fakes::sts;
use hmac::{Hmac, KeyInit, Mac};
use secrecy::SecretString;
use serde_json::{Value, json};
use towpath::{
    clients::{
        identity::{Audience, Sts},
        secrets::{LocalSecrets, Secrets},
    },
    engine::{Engine, EngineDependencies},
    lambda::{Authenticator, Function, InvocationError},
    model::{Kind, Message, OperationError, Request, SecretRef, Task, Worker},
    render::LocalRenderer,
};

use crate::{
    authorization::{ADMIN, build_trust_config},
    harness::{Backend, IMAGE, INVOCATION_TIMEOUT, TestContext, WEBHOOK_SECRET, minutes, samples},
};

/// Each sample in events/triggers, and the only function that accepts it.
const TRIGGERS: [(&str, &str); 6] = [
    ("ecr-push", "webhook"),
    ("function-url", "webhook"),
    ("render", "render"),
    ("schedule", "schedule"),
    ("sqs-promote", "promote"),
    ("sqs-reconcile", "reconcile"),
];

fn get_events_directory() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/events"))
}

fn list_samples(directory: &str) -> BTreeSet<String> {
    let files = fs::read_dir(get_events_directory().join(directory)).unwrap();
    files.map(|file| file.unwrap().path().file_stem().unwrap().to_str().unwrap().into()).collect()
}

fn build_audience() -> Audience {
    Audience::new("123456789012", "eu-west-1", "towpath")
}

struct Stack {
    context: TestContext,
    engine: Arc<Engine>,
    sts: sts::Sts,
}

impl Stack {
    /// Creates a pipeline in which 1.5.0 is deployed to shop/stage.
    async fn new(secrets: impl Secrets + 'static) -> Self {
        let context = TestContext::with_pipeline(Backend::SmartHttp).await;
        let spec =
            format!("{{sender: generic, secret: {}}}", context.write_secret("ci", WEBHOOK_SECRET));
        context.apply_manifests(&samples::format_resource("Receiver", "ci", &spec)).await;
        context.release_image("1.5.0").await;
        let clock = context.clock.clone();
        let now = move || clock.now();
        let engine = Arc::new(Engine::new(EngineDependencies {
            store: context.database.create_store(),
            queue: context.queue.clone(),
            secrets: Arc::new(secrets),
            renderer: Arc::new(LocalRenderer::from_path_variable()),
            clock: Arc::new(now.clone()),
            aws: None,
        }));
        Self { context, engine, sts: sts::Sts::start(now).await }
    }

    /// Loads sample `name`, substituting the test's registry host, secret and admin token.
    fn load_sample(&self, name: &str) -> Value {
        let keys = self.sts.issue_keys(ADMIN);
        let credentials = Credentials::new(keys.id, keys.secret, keys.session_token, None, "test");
        let text = (fs::read_to_string(get_events_directory().join(format!("{name}.json")))
            .unwrap())
        .replace("SECRET", WEBHOOK_SECRET)
        .replace("registry.example", &self.context.registry.host())
        .replace(
            "k8s-aws-v1.TOKEN",
            &build_audience().create_token(credentials, self.engine.now()).0,
        );
        serde_json::from_str(&text).unwrap()
    }

    async fn invoke_function(
        &self,
        function: &str,
        event: &Value,
    ) -> Result<Value, InvocationError> {
        let engine = self.engine.clone();
        let function = match function {
            "webhook" => Function::Webhook(engine),
            "reconcile" => Function::Worker(engine, Worker::Reconcile),
            "promote" => Function::Worker(engine, Worker::Promote),
            "schedule" => Function::Schedule(engine, minutes(1)),
            "render" => {
                Function::Render(Arc::new(LocalRenderer::from_directory(get_events_directory())))
            }
            _ => {
                let sts = Sts::new(build_audience(), self.sts.server().url().parse().ok());
                Function::Api(engine, Box::new(Authenticator { sts, trust: build_trust_config() }))
            }
        };
        function.invoke(&event.to_string(), INVOCATION_TIMEOUT).await
    }

    async fn invoke_trigger(&self, name: &str) -> Value {
        let (_, function) = TRIGGERS.iter().find(|(sample, _)| *sample == name).unwrap();
        self.invoke_function(function, &self.load_sample(&format!("triggers/{name}")))
            .await
            .unwrap()
    }

    async fn enqueue_task(&self, task: &Task) {
        self.context.database.create_store().enqueue_task(task, self.engine.now()).await.unwrap();
    }

    async fn is_pending(&self, task: &Task) -> bool {
        self.context.database.create_store().is_task_pending(task).await.unwrap()
    }
}

#[test]
fn all_commands_and_triggers_have_samples() {
    // The error for an unknown command lists all valid commands.
    let error_message =
        serde_json::from_value::<Request>(json!({"command": "?"})).unwrap_err().to_string();
    let commands = error_message.split('`').skip(3).step_by(2).map(str::to_owned).collect();
    assert_eq!(list_samples("commands"), commands);
    assert_eq!(list_samples("triggers"), TRIGGERS.map(|(sample, _)| sample.to_owned()).into());
}

#[tokio::test]
async fn sample_commands_succeed() {
    let stack = Stack::new(LocalSecrets).await;
    let expected = [
        ("apply", "/resources/0/change", "created"),
        ("audit", "/items/0/action", "apply"),
        ("deliveries", "/items/0/receiver", "registry"),
        ("diff", "/branches/0/files/0/path", "env/prod/kustomization.yaml"),
        ("get", "/status/currentState/images/0/tag", "1.5.0"),
        ("history", "/items/0/images/0/tag", "1.5.0"),
        ("list", "/next", "shop/stage"),
        ("states", "/items/0/provenance", "stage"),
        ("tags", "/subscriptions/0/candidates/0/tag", "1.5.0"),
        ("explain", "/summary", "automatic promotion is off"),
        ("doctor", "/items/1/standing", "passed"),
        ("refresh", "/requestedAt", "2030-01-07"),
        ("promote", "/promotion/status/requestedBy", ADMIN),
        ("cancel", "/cancelled/0", "prod-to-"),
        ("retry", "/promotion/status/summary", "api 1.5.0"),
        ("hotfix", "/promotion/status/summary", "api 1.5.1"),
        ("rollback", "/promotion/status/summary", "api 1.5.0"),
        ("block", "/blocks/0/artifact/image/tag", "1.5.1"),
        ("blocks", "/blocks/0/reason", "Corrupts the cart"),
        ("unblock", "/blocks/0/artifact/image/tag", "1.5.1"),
        ("hold", "/hold/reason", "Database migration"),
        ("resume", "/next", ""),
        ("approve", "/approvers/0", "role/Admin"),
        ("report", "/state/images/0/tag", "1.5.0"),
        ("promoteMany", "/items/0/unchanged", "api 1.5.0"),
        ("delete", "/kind", "PromotionPolicy"),
    ];
    assert_eq!(list_samples("commands"), expected.map(|(name, ..)| name.to_owned()).into());
    let context = &stack.context;
    for (name, pointer, text) in expected {
        match name {
            "hotfix" => drop(context.registry.publish_image(IMAGE, "1.5.1")),
            "approve" => drop(context.apply_manifests(&build_gated_prod_manifests()).await),
            _ => {}
        }
        let mut sample = stack.load_sample(&format!("commands/{name}"));
        assert_eq!(sample["command"], name);
        if sample.as_object_mut().unwrap().remove("ifPlan").is_some() {
            let mut dry_run = sample.clone();
            dry_run["dryRun"] = true.into();
            let response = stack.invoke_function("api", &dry_run).await.unwrap();
            sample["ifPlan"] = response["result"]["planHash"].clone();
        }
        let response = stack.invoke_function("api", &sample).await.unwrap();
        let actual = response["result"].pointer(pointer).and_then(Value::as_str);
        assert!(actual.is_some_and(|actual| actual.contains(text)), "{name}: {response}");
        if matches!(name, "cancel" | "retry" | "hotfix" | "rollback") {
            context.run_pending_tasks().await;
        }
    }
    assert_eq!(context.get_version("shop/prod").await, "1.5.0");
}

/// Builds shop/prod with a label, a reported check and one required approval.
fn build_gated_prod_manifests() -> String {
    let subscriptions = samples::format_upstream("stage");
    let mechanisms = samples::format_kustomize_and_sync("prod");
    let spec = format!(
        "{{subscriptions: {subscriptions}, promotionMechanisms: {{{mechanisms}}}, verification: {{checks: [e2e]}}}}"
    );
    samples::format_resource("Environment", "shop/prod", &spec)
        .replace("name: prod}", "name: prod, labels: {tier: prod}}")
        + &samples::format_policy("shop/prod", false)
        + "approvals: 1\n"
}

#[tokio::test]
async fn sample_triggers_succeed() {
    let stack = Stack::new(LocalSecrets).await;
    let context = &stack.context;
    context.registry.publish_image(IMAGE, "1.6.0");
    assert_eq!(stack.invoke_trigger("function-url").await["statusCode"], 202);
    context.run_pending_tasks().await;
    assert_eq!(context.get_version("shop/test").await, "1.6.0");

    let unmatched = stack.invoke_trigger("ecr-push").await["unmatched"].to_string();
    assert!(unmatched.contains("123456789012.dkr.ecr.eu-west-1.amazonaws.com/shop/api"));

    let environment_id = "shop/test".parse().unwrap();
    let tasks = [
        Task::ReconcileEnvironment(Clone::clone(&environment_id)),
        Task::SyncApplications(environment_id),
    ];
    for (sample, task) in ["sqs-reconcile", "sqs-promote"].into_iter().zip(&tasks) {
        stack.enqueue_task(task).await;
        assert_eq!(stack.invoke_trigger("schedule").await, json!({"resentTasks": 1, "polls": 2}));
        assert_eq!(stack.invoke_trigger(sample).await, json!({"batchItemFailures": []}));
        assert!(!stack.is_pending(task).await);
    }

    // Only the e2e suite has the real render binaries, and it also runs this sample.
    let error = &stack.invoke_trigger("render").await["fault"];
    assert!(error["message"].as_str().unwrap().starts_with("app app: kustomize is not installed"));
}

#[tokio::test]
async fn function_rejects_wrong_event_type() {
    let stack = Stack::new(LocalSecrets).await;
    let samples = TRIGGERS.map(|(name, expected_function)| {
        (stack.load_sample(&format!("triggers/{name}")), expected_function)
    });
    let other_events =
        [(stack.load_sample("commands/promote"), "api"), (json!({}), ""), (json!(7), "")];
    stack.context.queue.take_all();
    for (event, expected_function) in samples.into_iter().chain(other_events) {
        for function in ["webhook", "reconcile", "promote", "schedule", "api", "render"] {
            if function == expected_function {
                continue;
            }
            let is_rejected = match stack.invoke_function(function, &event).await {
                Err(failure) => matches!(failure, InvocationError::WrongEvent(_)),
                Ok(response) if function == "api" => response["error"]["code"] == "InvalidRequest",
                Ok(response) => response["batchItemFailures"][0].is_object(),
            };
            assert!(is_rejected, "{function} accepted {event}");
        }
    }
    assert_eq!(stack.context.queue.take_all(), []);
}

struct PanickingSecrets;

#[async_trait]
impl Secrets for PanickingSecrets {
    fn validate_secret_ref(&self, _: &SecretRef, _: Kind) -> Option<String> {
        None
    }

    async fn read(&self, _: &SecretRef) -> Result<SecretString, OperationError> {
        panic!("injected panic in Secrets::read")
    }
}

#[tokio::test]
async fn poison_message_or_panic_does_not_fail_batch() {
    let stack = Stack::new(PanickingSecrets).await;
    let task = Task::EnqueueDownstream("shop/test".parse().unwrap());
    stack.enqueue_task(&task).await;
    let valid_body = json!(Message::Run(task.clone())).to_string();
    let bodies = [
        ("garbage", "{"),
        ("good", &valid_body),
        ("panics", r#"{"pollApplications": {"kind": "Connection", "name": "argocd"}}"#),
        ("repeat", &valid_body),
        ("stray", r#"{"run": {"sync": "shop/test"}}"#),
    ];
    let records =
        bodies.map(|(id, body)| json!({"eventSource": "aws:sqs", "messageId": id, "body": body}));
    let response = stack.invoke_function("reconcile", &json!({"Records": records})).await.unwrap();
    let failures = response["batchItemFailures"].as_array().unwrap().iter();
    let failed_ids: BTreeSet<_> = failures.map(|f| f["itemIdentifier"].as_str().unwrap()).collect();
    assert_eq!(failed_ids, ["garbage", "panics", "stray"].into());
    assert!(!stack.is_pending(&task).await);
}

#[tokio::test]
async fn function_url_routes_and_decodes_before_signature_check() {
    let stack = Stack::new(LocalSecrets).await;
    let form = "payload=%7B%22zen%22%3A%22ping%22%7D";
    let mac = Hmac::<sha2::Sha256>::new_from_slice(WEBHOOK_SECRET.as_bytes()).unwrap();
    let signature =
        format!("sha256={}", hex::encode(mac.chain_update(form).finalize().into_bytes()));
    let encoded = BASE64_STANDARD.encode(form);
    for (method, path, body, status) in [
        ("POST", "/hooks/github", &*encoded, 202),
        ("POST", "/hooks/github", "e30=", 401),
        ("POST", "/hooks/github", "!", 400),
        ("POST", "/hooks/nobody", &encoded, 404),
        ("GET", "/hooks/github", "", 405),
        ("POST", "/", &encoded, 404),
        ("GET", "/healthz", "", 200),
    ] {
        let mut event = stack.load_sample("triggers/function-url");
        event["requestContext"]["http"]["method"] = method.into();
        event["headers"] = json!({"x-github-event": "ping", "x-hub-signature-256": signature});
        event["rawPath"] = path.into();
        event["body"] = body.into();
        event["isBase64Encoded"] = true.into();
        let response = stack.invoke_function("webhook", &event).await.unwrap();
        assert_eq!(response["statusCode"], status, "{method} {path}: {response}");
    }
}

#[tokio::test]
async fn sts_outage_rejects_writes_and_allows_reads() {
    let stack = Stack::new(LocalSecrets).await;
    stack.sts.server().start_outage();
    let response =
        stack.invoke_function("api", &stack.load_sample("commands/promote")).await.unwrap();
    assert_eq!(response["error"]["code"], "Unavailable");
    assert_eq!(stack.context.list_phases("shop/prod").await, []);
    assert!(
        stack.invoke_function("api", &stack.load_sample("commands/get")).await.unwrap()["result"]
            .is_object()
    );
}
