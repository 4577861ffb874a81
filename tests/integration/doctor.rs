//! `doctor`: its findings, its authorization, and that it is read-only.

use std::sync::Arc;

use async_trait::async_trait;
use fakes::argocd::{App, build_git_source};
use secrecy::SecretString;
use serde_json::{Value, json};
use towpath::{
    clients::secrets::{LocalSecrets, Secrets},
    engine::{Caller, Engine, EngineDependencies},
    model::{ErrorCode, Finding, FindingStatus, Kind, OperationError, SecretRef},
    render::LocalRenderer,
};

use crate::harness::{samples::*, *};

fn parse_findings(items: Vec<Value>) -> Vec<Finding> {
    serde_json::from_value(items.into()).unwrap()
}

async fn run_doctor(context: &TestContext) -> Vec<Finding> {
    parse_findings(context.list_items(json!({"command": "doctor", "limit": 2})).await)
}

fn get_finding<'a>(findings: &'a [Finding], subject: &str, check: &str) -> &'a Finding {
    let mut matches =
        findings.iter().filter(|finding| finding.subject == subject && finding.check == check);
    let finding =
        matches.next().unwrap_or_else(|| panic!("no {check} of {subject}: {findings:#?}"));
    assert_eq!(matches.next(), None);
    finding
}

fn list_stopped_checks(findings: &[Finding]) -> Vec<(&str, &str)> {
    let stopped = findings.iter().filter(|finding| finding.standing == FindingStatus::Stopped);
    stopped.map(|finding| (&*finding.subject, &*finding.check)).collect()
}

#[tokio::test]
async fn valid_pipeline_passes_without_states_or_writes() {
    for backend in BACKENDS {
        let context = TestContext::with_pipeline(backend).await;
        context.registry.publish_image(IMAGE, "1.0.0");
        let head = context.repo.get_head("main");
        let audit_entries = context.list_items(json!({"command": "audit"})).await;
        context.argocd.server().take_requests();
        context.queue.take_all();

        let findings = run_doctor(&context).await;
        assert_eq!(list_stopped_checks(&findings), [], "{findings:#?}");
        for name in ["shop/test", "shop/stage", "shop/prod"] {
            for check in ["git", "application"] {
                assert_eq!(get_finding(&findings, name, check).standing, FindingStatus::Passed);
            }
        }
        assert!(
            get_finding(&findings, "shop/test", "subscription").detail.ends_with("gives 1.0.0")
        );
        assert_eq!(
            get_finding(&findings, "Connection argocd", "login").standing,
            FindingStatus::Passed
        );
        assert_eq!(
            get_finding(&findings, "Receiver github", "delivery").standing,
            FindingStatus::Noted
        );

        assert_eq!(context.repo.get_head("main"), head);
        assert_eq!(context.list_items(json!({"command": "audit"})).await, audit_entries);
        assert_eq!(context.queue.take_all(), []);
        assert_eq!(context.get_status("shop/test").await.available_states, []);
        let requests = context.argocd.server().take_requests();
        assert!(
            requests
                .iter()
                .all(|request| request.starts_with("GET ") && !request.contains("refresh")),
            "{requests:?}"
        );
    }
}

#[tokio::test]
async fn misconfigurations_are_reported_with_remedies() {
    let context = TestContext::new(Backend::SmartHttp).await;
    context.repo.commit("main", "Add values", &[("values.yaml", "image: {tag: old}\n")]);
    context.argocd.add_app(App::new(
        "argocd/test",
        build_git_source(&context.repo.url(), "main", "env/test"),
    ));
    let invalid_key_update = "gitRepoUpdates: [{repoURL: $REPO, writeBranch: main, helm: {images: \
        [{image: $IMAGE, valuesFilePath: values.yaml, key: image.tga, value: Tag}]}}]";
    let unset_secret = "{env: TOWPATH_NEVER_SET}";
    let empty_secret = context.write_secret("empty", "");
    let non_url_secret = context.write_secret("slack", "marked-and-no-url");
    let manifests = [
        format_environment(
            "shop/test",
            IMAGE_SUBSCRIPTION,
            &format!("{}, {}", format_kustomize_update("tset"), format_app_sync("test")),
        ),
        format_environment(
            "shop/stage",
            &format_upstream("test"),
            &format!("{invalid_key_update}, {}", format_app_sync("absent")),
        ),
        format_environment(
            "shop/prod",
            &format_upstream("stgae"),
            &format_kustomize_update("prod"),
        ),
        format_resource(
            "Connection",
            "own",
            &format!("{{type: image, url: $REGISTRY/x, authSecret: {unset_secret}}}"),
        ),
        format_resource("Receiver", "ci", &format!("{{sender: generic, secret: {empty_secret}}}")),
        format_resource(
            "Notifier",
            "chat",
            &format!("{{type: slack, urlSecret: {non_url_secret}}}"),
        ),
    ];
    context.apply_manifests(&manifests.concat()).await;

    let findings = run_doctor(&context).await;
    let expected = [
        ("Connection own", "settings", "TOWPATH_NEVER_SET is not set"),
        ("Receiver ci", "secret", "is empty"),
        ("Notifier chat", "secret", "does not contain a valid URL"),
        ("shop/prod", "upstream", "shop/stgae does not exist"),
        ("shop/stage", "git", "tga"),
        ("shop/stage", "application", "has no application argocd/absent"),
        ("shop/test", "subscription", IMAGE),
        ("shop/test", "git", "env/tset"),
        ("shop/test", "application", "towpath/authorized-env: shop:test"),
    ];
    assert_eq!(
        list_stopped_checks(&findings),
        expected.map(|(subject, check, _)| (subject, check)),
        "{findings:#?}"
    );
    for (subject, check, detail) in expected {
        let finding = get_finding(&findings, subject, check);
        assert!(finding.detail.contains(detail) && finding.remedy.is_some(), "{finding:?}");
    }
    let unchecked = get_finding(&findings, "shop/prod", "git");
    assert!(unchecked.standing == FindingStatus::Noted && unchecked.detail.contains("not checked"));
    assert!(!format!("{findings:?}").contains("marked"));
}

#[tokio::test]
async fn checks_git_before_discovery_and_detects_revoked_token() {
    let context = TestContext::new(Backend::SmartHttp).await;
    let mechanisms = "gitRepoUpdates: [{repoURL: $REPO, writeBranch: env/test}]";
    let subscriptions = "{repos: {git: [{repoURL: $REPO, branch: main}]}}";
    context.apply_manifests(&format_environment("shop/test", subscriptions, mechanisms)).await;
    assert_eq!(
        get_finding(&run_doctor(&context).await, "shop/test", "git").standing,
        FindingStatus::Passed
    );
    assert!(!context.repo.has_branch("env/test"));

    context.write_secret("git", "revoked");
    context.write_secret("argocd", "revoked");
    assert_eq!(
        list_stopped_checks(&run_doctor(&context).await),
        [("Connection argocd", "login"), ("shop/test", "subscription"), ("shop/test", "git")]
    );
}

#[tokio::test]
async fn promoter_sees_only_authorized_environments() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    let promoter = context.add_promoter("ada").await;
    let mut page = context.send_command_as(&promoter, json!({"command": "doctor"})).await.unwrap();
    let findings: Vec<Finding> = serde_json::from_value(page["items"].take()).unwrap();
    for finding in &findings {
        let is_unchecked = finding.standing == FindingStatus::Noted && finding.check == "access";
        assert_eq!(is_unchecked, finding.subject != "shop/stage", "{finding:?}");
    }
    assert_eq!(get_finding(&findings, "shop/stage", "git").standing, FindingStatus::Passed);

    let prod_request = json!({"command": "doctor", "environment": "shop/prod"});
    assert_eq!(
        context.send_command_as(&promoter, prod_request).await.unwrap_err().code,
        ErrorCode::Forbidden
    );
    let anonymous_result =
        context.send_command_as(&Caller::Anonymous, json!({"command": "doctor"})).await;
    assert_eq!(anonymous_result.unwrap_err().code, ErrorCode::Unauthenticated);
}

/// Cannot read Receiver secrets, like the `api` function's IAM role.
struct RestrictedSecrets;

fn is_receiver_secret(secret: &SecretRef) -> bool {
    matches!(secret, SecretRef::File(path) if path.ends_with("hook"))
}

#[async_trait]
impl Secrets for RestrictedSecrets {
    fn validate_secret_ref(&self, secret: &SecretRef, owner: Kind) -> Option<String> {
        (is_receiver_secret(secret) != (owner == Kind::Receiver)).then(|| "not here".into())
    }

    async fn read(&self, secret: &SecretRef) -> Result<SecretString, OperationError> {
        assert!(!is_receiver_secret(secret));
        LocalSecrets.read(secret).await
    }
}

#[tokio::test]
async fn inaccessible_receiver_secret_is_reported_as_unchecked() {
    let mut context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.release_image("1.0.0").await;
    let clock = context.clock.clone();
    context.engine = Engine::new(EngineDependencies {
        store: context.database.create_store(),
        queue: context.queue.clone(),
        secrets: Arc::new(RestrictedSecrets),
        renderer: Arc::new(LocalRenderer::from_path_variable()),
        clock: Arc::new(move || clock.now()),
        aws: None,
    });
    let findings = run_doctor(&context).await;
    let secret = get_finding(&findings, "Receiver registry", "secret");
    assert!(secret.standing == FindingStatus::Noted && secret.detail.starts_with("not checked"));
    assert_eq!(
        get_finding(&findings, "Receiver registry", "delivery").standing,
        FindingStatus::Passed
    );
    assert_eq!(list_stopped_checks(&findings), []);
}
