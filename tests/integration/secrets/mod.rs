//! Secrets are sent only to their own service, and are never stored, logged or printed.

mod echo_proxy;
mod namespaces;

use std::{
    fs,
    sync::{Arc, Mutex},
};

use aws_credential_types::Credentials;
use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use fakes::{
    argocd,
    chart_index::ChartIndex,
    github::GitHub,
    gitlab::GitLab,
    installation::Installation,
    registry::{Auth, Registry},
    sts,
};
use jiff::Timestamp;
use serde_json::{Value, json};
use towpath::clients::identity::{Audience, Sts};

use self::echo_proxy::CredentialEchoProxy;
use crate::{
    harness::{Backend, FakeGitHost, GIT_TOKEN, TestContext, WEBHOOK_SECRET, minutes, samples::*},
    limits::spy::restart_with_observer,
};

const PASSWORD: &str = "pass\"word&marked";

/// Panics if `text` contains a secret: plain, escaped, or base64 at any of the three alignments.
#[track_caller]
pub fn assert_no_secrets(location: &str, text: &str, secrets: &[impl AsRef<str>]) {
    let text = text.replace('\\', "");
    for secret in secrets.iter().map(AsRef::as_ref) {
        let encoded = (0..3).map(|skip| {
            let rest = &secret.as_bytes()[skip..];
            BASE64_STANDARD_NO_PAD.encode(&rest[..rest.len() / 3 * 3])
        });
        for encoding in encoded.chain([secret.to_owned()]) {
            if let Some(offset) = text.find(&encoding) {
                let before = &text[text.floor_char_boundary(offset.saturating_sub(300))..offset];
                panic!("{location} contains {secret}: {before}{encoding}");
            }
        }
    }
}

fn build_login_json() -> String {
    json!({"username": "ci", "password": PASSWORD}).to_string()
}

/// One service behind a [`CredentialEchoProxy`], used by the environment shop/test.
struct ProxyFixture {
    context: TestContext,
    proxy: CredentialEchoProxy,
}

impl ProxyFixture {
    /// In `connection` and `environment`, `$PROXY` is the proxy's URL and `$HOST` its address.
    async fn new(
        context: TestContext,
        proxy: CredentialEchoProxy,
        connection: &str,
        secret: &str,
        environment: &str,
    ) -> Self {
        let spec = format!(
            "{{{connection}, url: '$PROXY', authSecret: {}}}",
            context.write_secret("own", secret)
        );
        let manifests = (format_resource("Connection", "shop/own", &spec) + environment)
            .replace("$PROXY", &proxy.server.url())
            .replace("$HOST", &proxy.server.address().to_string());
        context.apply_manifests(&manifests).await;
        Self { context, proxy }
    }

    /// For each of `requests` and each rejection status, restarts the engine and calls `publish`.
    async fn assert_no_leaks(mut self, requests: &[&'static str], publish: impl Fn(&str)) {
        let log = tempfile::NamedTempFile::new().unwrap();
        let logger =
            tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE).with_ansi(false);
        let logger = logger.with_env_filter("trace,aws=off").with_writer(log.reopen().unwrap());
        let _logging = tracing::subscriber::set_default(logger.finish());
        let table_requests = Arc::new(Mutex::new(String::new()));
        let mut responses = String::new();
        let mut secrets = vec![WEBHOOK_SECRET.to_owned()];

        let cases =
            requests.iter().flat_map(|request| [500, 400, 200].map(|status| (*request, status)));
        for (n, (request, status)) in cases.enumerate() {
            let shared_requests = table_requests.clone();
            let version = format!("1.0.{n}");
            restart_with_observer(&mut self.context, move |_, body| {
                shared_requests.lock().unwrap().push_str(body)
            });
            let context = &self.context;
            self.proxy.reject_requests(request, status);
            publish(&version);
            context.push_image(&version).await;
            let send_command = async |command| {
                format!(
                    "{:?}",
                    context
                        .send_command(json!({"command": command, "environment": "shop/test"}))
                        .await
                )
            };
            responses += &send_command("refresh").await;
            context.drain_queue().await;
            for command in ["tags", "diff"] {
                responses += &send_command(command).await;
            }
            responses += &format!("{:?}", context.get_status("shop/test").await);
            let echoed_credentials = self.proxy.stop_rejecting();
            assert!(
                !echoed_credentials.is_empty(),
                "no {request} was rejected with {status}: {responses}"
            );
            secrets.extend(echoed_credentials);
            // Long enough for commit recovery to resolve a write with an unknown outcome.
            context.advance_time(minutes(3)).await;
        }
        secrets.sort();
        secrets.dedup();
        let table_requests = table_requests.lock().unwrap();
        let log = fs::read_to_string(log.path()).unwrap();
        assert_no_secrets("the table", &table_requests, &secrets);
        assert_no_secrets("a response", &responses, &secrets);
        assert_no_secrets("the log", &log, &secrets);
        assert_no_secrets(
            "Git",
            &self.context.repo.run_git(&["log", "--all", "--patch"]),
            &secrets,
        );
        assert!(
            table_requests.contains("[hidden]") && log.contains("webhook received"),
            "{responses}"
        );
    }
}

fn build_proxied_environment(extra_fields: &str) -> String {
    let update = format_kustomize_update("test")
        .replace("$REPO", &format!("'$PROXY/acme/config.git'{extra_fields}"));
    format_auto_environment("shop/test", IMAGE_SUBSCRIPTION, &update)
}

#[tokio::test]
async fn token_echoed_by_git_server_is_redacted() {
    let context = TestContext::new(Backend::SmartHttp).await;
    let proxy = CredentialEchoProxy::start(context.host.server()).await;
    let fixture =
        ProxyFixture::new(context, proxy, "type: git", GIT_TOKEN, &build_proxied_environment(""))
            .await;
    fixture.assert_no_leaks(&["info/refs", "upload-pack", "receive-pack"], |_| {}).await;
}

#[tokio::test]
async fn app_tokens_echoed_by_github_are_redacted() {
    let context = TestContext::new(Backend::GitHub).await;
    let FakeGitHost::GitHub(github) = &context.host else { unreachable!() };
    let app = github.install_app("acme");
    let proxy = CredentialEchoProxy::start(github.server()).await;
    let fixture = ProxyFixture::new(
        context,
        proxy,
        "type: git, provider: github",
        &app,
        &build_proxied_environment(""),
    )
    .await;
    fixture
        .assert_no_leaks(&["acme/config/installation", "access_tokens", "graphql"], |_| {})
        .await;
}

#[tokio::test]
async fn token_echoed_by_gitlab_is_redacted() {
    let context = TestContext::new(Backend::SmartHttp).await;
    let gitlab = GitLab::start().await;
    gitlab.create_repo("acme/config", &[("env/test/kustomization.yaml", KUSTOMIZATION)]);
    let proxy = CredentialEchoProxy::start(gitlab.server()).await;
    let environment = build_proxied_environment(", pullRequest: {}");
    let fixture = ProxyFixture::new(
        context,
        proxy,
        "type: git, provider: gitlab",
        GitLab::TOKEN,
        &environment,
    )
    .await;
    fixture.assert_no_leaks(&["merge_requests"], |_| {}).await;
}

#[tokio::test]
async fn credentials_echoed_by_registry_are_redacted() {
    let context = TestContext::new(Backend::SmartHttp).await;
    let registry = Registry::with_auth(Auth::Bearer("ci", PASSWORD)).await;
    let subscriptions = "{repos: {images: [{repoURL: '$HOST/shop/api', updateStrategy: Latest}]}}";
    let environment = format_environment("shop/test", subscriptions, &format_app_sync("test"));
    let proxy = CredentialEchoProxy::start(registry.server()).await;
    let fixture =
        ProxyFixture::new(context, proxy, "type: image", &build_login_json(), &environment).await;
    let publish = |version: &str| drop(registry.publish_image("shop/api", version));
    fixture
        .assert_no_leaks(&["/token", "tags/list", "GET /v2/shop/api/manifests", "blobs"], publish)
        .await;
}

#[tokio::test]
async fn password_echoed_by_chart_repository_is_redacted() {
    let context = TestContext::new(Backend::SmartHttp).await;
    let charts = ChartIndex::start().await;
    let subscriptions = "{repos: {charts: [{registryURL: '$PROXY', name: shop}]}}";
    let environment = format_environment("shop/test", subscriptions, &format_app_sync("test"));
    let proxy = CredentialEchoProxy::start(charts.server()).await;
    let fixture =
        ProxyFixture::new(context, proxy, "type: helm", &build_login_json(), &environment).await;
    fixture
        .assert_no_leaks(&["index.yaml"], |version| charts.publish_chart("shop", version, b""))
        .await;
}

#[tokio::test]
async fn token_echoed_by_argocd_is_redacted() {
    let context = TestContext::new(Backend::SmartHttp).await;
    context.argocd.add_deployed_app(context.build_app("test"));
    let overrides = "argoCDAppUpdates: [{appName: test, appNamespace: argocd, \
        sourceUpdates: [{repoURL: $REPO, kustomize: {images: [$IMAGE]}}]}]";
    let environment = format_auto_environment("shop/test", IMAGE_SUBSCRIPTION, overrides);
    let proxy = CredentialEchoProxy::start(context.argocd.server()).await;
    let fixture =
        ProxyFixture::new(context, proxy, "type: argocd", argocd::TOKEN, &environment).await;
    fixture.assert_no_leaks(&["GET", "PATCH", "/sync"], |_| {}).await;
}

#[tokio::test]
async fn identity_token_is_not_stored_or_echoed() {
    const SESSION: &str = "session-token-marked";
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    let audience = || Audience::new("111111111111", "eu-west-1", "towpath");
    let now = Timestamp::now();
    let token = audience()
        .create_token(Credentials::new("AKID", "key", Some(SESSION.into()), None, "test"), now);

    let fake_sts = sts::Sts::start(move || now).await;
    let sts_client = Sts::new(audience(), fake_sts.server().url().parse().ok());
    let mut output = format!("{:?}", sts_client.verify_token(&token, now).await.unwrap_err());
    output += &sts_client.verify_token(&token, now + minutes(10)).await.unwrap_err().message;
    fake_sts.server().start_outage();
    output += &sts_client.verify_token(&token, now).await.unwrap_err().message;
    for mut request in [
        json!({"command": "resume", "environment": "shop/test", "requestId": "one"}),
        json!({"command": "promote", "environment": "shop/test", "version": "9"}),
        json!({"command": "promote", "identiy": token}),
        json!({"command": token}),
        json!({"command": "history", "environment": "shop/test", "limit": token}),
    ] {
        request["identity"] = json!(token);
        output += &format!("{:?}", context.send_command(request).await);
    }
    output += &context.database.handle_request("Scan", r#"{"TableName": "towpath"}"#).1;
    assert_no_secrets("a response or the table", &output, &[SESSION, &token.0[..100]]);
}

/// Runs the compiled binary, to cover log lines from dependencies and CLI output.
#[tokio::test(flavor = "multi_thread")]
async fn serve_and_cli_print_no_secrets() {
    let github = GitHub::start().await;
    let registry = Registry::with_auth(Auth::Basic("ci", PASSWORD)).await;
    let repo = github.create_repo("acme/config", &[("env/test/kustomization.yaml", KUSTOMIZATION)]);
    let app = github.install_app("acme");
    let proxy = CredentialEchoProxy::start(github.server()).await;
    let mut towpath = Installation::new(env!("CARGO_BIN_EXE_towpath"));
    let malformed_login = format!("{{\"username\": \"ci\", \"password\": {GIT_TOKEN}");
    for (name, value) in [
        ("APP", &*app),
        ("LOGIN", &build_login_json()),
        ("HOOK", WEBHOOK_SECRET),
        ("BROKEN", &malformed_login),
        ("RUST_LOG", "trace"),
    ] {
        towpath.set_env_var(name, value);
    }
    towpath.start_server(&["--poll-interval=1000h"]);
    let proxy_url = proxy.server.url();
    let image = registry.get_repo_url("shop/api");
    let registry_login = |name, variable| {
        let spec = format!("{{type: image, url: '{image}', authSecret: {{env: {variable}}}}}");
        format_resource("Connection", name, &spec)
    };
    let manifests = [
        format_resource(
            "Connection",
            "git",
            "{type: git, provider: github, url: '$PROXY', authSecret: {env: APP}}",
        ),
        format_resource("Receiver", "ci", "{sender: generic, secret: {env: HOOK}}"),
        registry_login("shop/images", "LOGIN"),
        registry_login("blog/images", "BROKEN"),
        build_proxied_environment(""),
        format_environment("blog/test", IMAGE_SUBSCRIPTION, &format_app_sync("blog")),
    ];
    registry.publish_image("shop/api", "1.0.0");
    towpath.apply_manifests(
        &manifests.concat().replace("$PROXY", &proxy_url).replace("$IMAGE", &image),
    );
    towpath.wait_until_healthy("shop/test", "1.0.0");

    let mut cli_output = String::new();
    proxy.reject_requests("graphql", 400);
    registry.publish_image("shop/api", "1.1.0");
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    for (receiver, token, body, status) in [
        ("ci", WEBHOOK_SECRET, json!({"image": image}), 202),
        ("ci", WEBHOOK_SECRET, json!([WEBHOOK_SECRET]), 400),
        ("ci", GIT_TOKEN, json!({"image": image}), 401),
        ("other", WEBHOOK_SECRET, Value::Null, 404),
    ] {
        let request = client.post(format!("{}?token={token}", towpath.get_webhook_url(receiver)));
        let response = request.bearer_auth(token).json(&body).send().await.unwrap();
        assert_eq!(response.status(), status);
        cli_output += &response.text().await.unwrap();
    }
    towpath.wait_until("shop/test reports a redacted error", |towpath| {
        towpath.get_status("shop/test")["error"].to_string().contains("[hidden]")
    });

    let inline_secret_manifests = [
        format_resource(
            "Connection",
            "a",
            &format!("{{type: git, url: 'https://ci:{GIT_TOKEN}@git.invalid'}}"),
        ),
        format_resource(
            "Connection",
            "b",
            &format!("{{type: git, url: git.invalid, authSecret: {}}}", build_login_json()),
        ),
        format_resource("Receiver", "c", &format!("{{sender: generic, secret: {WEBHOOK_SECRET}}}")),
    ];
    towpath.write_file("pasted.yaml", &inline_secret_manifests.concat());
    for command in [
        "validate -f pasted.yaml",
        "apply -f pasted.yaml",
        "diff shop/test",
        "tags blog/test",
        "refresh blog/test --wait",
        "promote shop/test --version 1.1.0 --wait",
        "get environment shop/test",
        "get environments -o json",
        "get promotions -o json",
        "get connections -o json",
        "get deliveries -o json",
        "audit -o json",
    ] {
        let output = towpath.try_run_command(command);
        cli_output += &String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    }

    let data_directory = towpath.directory().join(".towpath");
    let field = |json: &[u8], name: &str| {
        serde_json::from_slice::<Value>(json).unwrap()[name].as_str().unwrap().to_owned()
    };
    let mut secrets = proxy.stop_rejecting();
    secrets.extend([PASSWORD, WEBHOOK_SECRET, GIT_TOKEN].map(str::to_owned));
    secrets.push(field(app.as_bytes(), "privateKey").lines().nth(1).unwrap()[100..140].to_owned());
    secrets.push(field(&fs::read(data_directory.join("token.json")).unwrap(), "token"));
    assert!(towpath.read_log().contains("\"TRACE\""));
    assert_no_secrets("the log", &towpath.read_log(), &secrets);
    assert_no_secrets("the output", &cli_output, &secrets);
    assert_no_secrets("Git", &repo.run_git(&["log", "--all", "--patch"]), &secrets);
    for file in ["towpath.db", "towpath.db-wal"] {
        assert_no_secrets(
            file,
            &String::from_utf8_lossy(&fs::read(data_directory.join(file)).unwrap()),
            &secrets,
        );
    }
}
