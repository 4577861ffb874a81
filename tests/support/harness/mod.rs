//! The real engine with fake services. Nothing runs until the test advances the virtual clock.

pub mod calls;
pub mod case_runner;
mod queries;
pub mod queue;
pub mod samples;
pub mod worker_pool;

use std::{
    fs,
    sync::{Arc, Mutex},
};

use fakes::{
    Server, argocd,
    argocd::{App, ArgoCd, build_git_source, create_git_resolver},
    git::{GitServer, Repo},
    github::{GitHub, Webhook},
    registry::{NOTIFICATION_TYPE, Registry},
};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tempfile::TempDir;
use towpath::{
    clients::secrets::LocalSecrets,
    engine::{Caller, Engine, EngineDependencies, ScheduleIntervals, WebhookResponse},
    model::{ApiError, CommandResponse, Message, Request},
    render::{LocalRenderer, Renderer},
    store::embedded::EmbeddedDatabase,
    webhooks,
};

use self::queue::VirtualQueue;

pub const WEBHOOK_SECRET: &str = "hook-secret-marked";
pub const GIT_TOKEN: &str = "git-token-marked";
/// The repository name, within the registry, that `$IMAGE` expands to.
pub const IMAGE: &str = "shop/api";
pub const INVOCATION_TIMEOUT: SignedDuration = SignedDuration::from_mins(2);
const CADENCE: ScheduleIntervals =
    ScheduleIntervals { tick: SignedDuration::from_mins(1), poll: SignedDuration::from_mins(5) };

pub fn seconds(count: i64) -> SignedDuration {
    SignedDuration::from_secs(count)
}

pub fn minutes(count: i64) -> SignedDuration {
    SignedDuration::from_mins(count)
}

/// The Git back end that the engine uses.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Backend {
    SmartHttp,
    GitHub,
}

pub const BACKENDS: [Backend; 2] = [Backend::SmartHttp, Backend::GitHub];

pub enum FakeGitHost {
    SmartHttp(GitServer),
    GitHub(GitHub),
}

impl FakeGitHost {
    pub fn server(&self) -> &Server {
        match self {
            Self::SmartHttp(host) => host.server(),
            Self::GitHub(host) => host.server(),
        }
    }

    pub fn create_repo(&self, name: &str, files: &[(&str, &str)]) -> Repo {
        match self {
            Self::SmartHttp(host) => host.create_repo(name, files),
            Self::GitHub(host) => host.create_repo(name, files),
        }
    }
}

#[derive(Clone)]
pub struct VirtualClock(Arc<Mutex<Timestamp>>);

impl VirtualClock {
    pub fn new(start_time: Timestamp) -> Self {
        Self(Arc::new(Mutex::new(start_time)))
    }

    pub fn now(&self) -> Timestamp {
        *self.0.lock().unwrap()
    }

    pub fn advance_to(&self, time: Timestamp) {
        let mut now = self.0.lock().unwrap();
        *now = time.max(*now);
    }
}

pub struct TestContext {
    pub engine: Engine,
    pub clock: VirtualClock,
    pub queue: Arc<VirtualQueue>,
    pub database: EmbeddedDatabase,
    pub registry: Registry,
    pub host: FakeGitHost,
    /// `$REPO`, with a kustomization in env/test, env/stage and env/prod of `main`.
    pub repo: Repo,
    pub argocd: ArgoCd,
    renderer: Arc<dyn Renderer>,
    secrets_directory: TempDir,
}

impl TestContext {
    /// With Connections for Git and Argo CD, and the Receivers `registry` and `github`.
    pub async fn new(backend: Backend) -> Self {
        Self::with_renderer(backend, Arc::new(LocalRenderer::from_path_variable())).await
    }

    pub async fn with_renderer(backend: Backend, renderer: Arc<dyn Renderer>) -> Self {
        let (host, provider, token) = match backend {
            Backend::GitHub => {
                (FakeGitHost::GitHub(GitHub::start().await), "provider: github,", GitHub::TOKEN)
            }
            Backend::SmartHttp => {
                let host = GitServer::start().await;
                host.require_token(GIT_TOKEN);
                (FakeGitHost::SmartHttp(host), "", GIT_TOKEN)
            }
        };
        let kustomizations =
            ["test", "stage", "prod"].map(|name| format!("env/{name}/kustomization.yaml"));
        let repo = host.create_repo(
            "acme/config",
            &kustomizations.each_ref().map(|path| (&**path, samples::KUSTOMIZATION)),
        );
        let clock = VirtualClock::new("2030-01-07T09:00:00Z".parse().unwrap());
        // Argo CD can also read acme/platform, if a test creates it.
        let get_repo_path = |name: &str| repo.path().with_file_name(format!("{name}.git"));
        let repositories = ["config", "platform"]
            .map(|name| (repo.url().replace("config", name), get_repo_path(name)));
        let resolver = create_git_resolver(repositories);
        let argocd_clock = clock.clone();
        let argocd = ArgoCd::start(resolver, move || argocd_clock.now()).await;
        let database = EmbeddedDatabase::in_memory().unwrap();
        let queue = Arc::new(VirtualQueue::new(clock.clone()));
        let engine = create_engine(&database, &queue, &clock, &renderer);
        let registry = Registry::start().await;
        let secrets_directory = TempDir::new().unwrap();
        let context = Self {
            engine,
            clock,
            queue,
            database,
            registry,
            host,
            repo,
            argocd,
            renderer,
            secrets_directory,
        };

        let git = context.write_secret("git", token);
        let argocd = context.write_secret("argocd", argocd::TOKEN);
        let webhook_secret = context.write_secret("hook", WEBHOOK_SECRET);
        let git_url = context.host.server().url();
        let argocd_url = context.argocd.server().url();
        context
            .apply_manifests(
                &[
                    samples::format_resource(
                        "Connection",
                        "git",
                        &format!("{{type: git, url: '{git_url}', {provider} authSecret: {git}}}"),
                    ),
                    samples::format_resource(
                        "Connection",
                        "argocd",
                        &format!("{{type: argocd, url: '{argocd_url}', authSecret: {argocd}}}"),
                    ),
                    samples::format_resource(
                        "Receiver",
                        "registry",
                        &format!("{{sender: distribution, secret: {webhook_secret}}}"),
                    ),
                    samples::format_resource(
                        "Receiver",
                        "github",
                        &format!("{{sender: github, secret: {webhook_secret}}}"),
                    ),
                ]
                .concat(),
            )
            .await;
        context
    }

    /// `$IMAGE` is promoted automatically to shop/test and shop/stage, and manually to shop/prod.
    pub async fn with_pipeline(backend: Backend) -> Self {
        let context = Self::new(backend).await;
        for name in ["test", "stage", "prod"] {
            context.argocd.add_deployed_app(context.build_app(name));
        }
        context.apply_manifests(&samples::format_pipeline()).await;
        context.run_pending_tasks().await;
        context
    }

    /// `argocd/<name>`, which reads env/<name> of `main` and which shop/<name> may deploy.
    pub fn build_app(&self, name: &str) -> App {
        let source = build_git_source(&self.repo.url(), "main", &format!("env/{name}"));
        App::new(&format!("argocd/{name}"), source).authorize(&format!("shop/{name}"))
    }

    /// Writes `value` to a file, and returns a secret reference to it.
    pub fn write_secret(&self, name: &str, value: &str) -> String {
        let path = self.secrets_directory.path().join(name);
        fs::write(&path, format!("{value}\n")).unwrap();
        format!("{{file: '{}'}}", path.display())
    }

    /// Simulates a cold start: keeps the table and discards every cache.
    pub fn restart_engine(&mut self) {
        self.engine = create_engine(&self.database, &self.queue, &self.clock, &self.renderer);
    }

    pub async fn send_command_as(
        &self,
        caller: &Caller,
        request: Value,
    ) -> Result<Value, ApiError> {
        let request = Request::from_json(request.to_string().as_bytes())?;
        match self.engine.handle_command(caller, &request, INVOCATION_TIMEOUT).await {
            CommandResponse::Result(result) => Ok(result),
            CommandResponse::Error(error) => Err(error),
        }
    }

    pub async fn send_command(&self, request: Value) -> Result<Value, ApiError> {
        self.send_command_as(&Caller::TokenHolder, request).await
    }

    /// Substitutes `$REPO`, `$IMAGE` and `$REGISTRY` in `text`.
    pub fn expand_placeholders(&self, text: &str) -> String {
        text.replace("$REPO", &self.repo.url())
            .replace("$IMAGE", &self.registry.get_repo_url(IMAGE))
            .replace("$REGISTRY", &self.registry.host())
    }

    pub async fn try_apply_manifests(&self, manifests: &str) -> Result<Value, ApiError> {
        let files = json!([{"name": "pipeline.yaml", "text": self.expand_placeholders(manifests)}]);
        self.send_command(json!({"command": "apply", "files": files})).await
    }

    pub async fn apply_manifests(&self, manifests: &str) -> Value {
        self.try_apply_manifests(manifests).await.unwrap()
    }

    pub async fn promote_version(
        &self,
        environment: &str,
        version: &str,
    ) -> Result<Value, ApiError> {
        self.send_command(
            json!({"command": "promote", "environment": environment, "version": version}),
        )
        .await
    }

    pub async fn resume_environment(&self, environment: &str) -> Value {
        self.send_command(json!({"command": "resume", "environment": environment})).await.unwrap()
    }

    pub async fn post_webhook(
        &self,
        receiver: &str,
        headers: &[(&'static str, String)],
        body: Vec<u8>,
    ) -> WebhookResponse {
        self.engine.handle_webhook(receiver, &build_webhook_request(headers, body)).await
    }

    pub fn build_registry_webhook(&self, repository: &str, tag: &str) -> webhooks::Request {
        let headers = [
            ("authorization", format!("Bearer {WEBHOOK_SECRET}")),
            ("content-type", NOTIFICATION_TYPE.to_owned()),
        ];
        build_webhook_request(&headers, self.registry.build_notification(repository, tag))
    }

    /// Sends the registry's notification of a push.
    pub async fn send_registry_webhook(&self, repository: &str, tag: &str) -> WebhookResponse {
        self.engine.handle_webhook("registry", &self.build_registry_webhook(repository, tag)).await
    }

    pub async fn send_github_webhook(&self, webhook: Webhook) -> WebhookResponse {
        self.post_webhook("github", &webhook.headers, webhook.body).await
    }

    /// Pushes a tag of `$IMAGE` and delivers its webhook. Returns the digest.
    pub async fn push_image(&self, tag: &str) -> String {
        let digest = self.registry.publish_image(IMAGE, tag);
        assert_eq!(self.send_registry_webhook(IMAGE, tag).await.status, 202);
        digest
    }

    /// [`Self::push_image`], and then [`Self::run_pending_tasks`].
    pub async fn release_image(&self, tag: &str) -> String {
        let digest = self.push_image(tag).await;
        self.run_pending_tasks().await;
        digest
    }

    /// Handles the next message that is due, if there is one.
    pub async fn handle_next_message(&self) -> bool {
        let Some(message) = self.queue.take_due() else { return false };
        self.engine.handle_message(&message, INVOCATION_TIMEOUT).await.unwrap();
        true
    }

    /// Handles every message that is due, without advancing the clock or Argo CD.
    pub async fn drain_queue(&self) {
        for _ in 0..200_000 {
            if !self.handle_next_message().await {
                return;
            }
        }
        panic!("the queue still has due messages after handling 200,000");
    }

    /// Like [`Self::drain_queue`], but leaves messages that satisfy `is_excluded` in the queue.
    pub async fn drain_queue_except(&self, is_excluded: impl Fn(&Message) -> bool) {
        while let Some(message) = self.queue.take_due_except(&is_excluded) {
            self.engine.handle_message(&message, INVOCATION_TIMEOUT).await.unwrap();
        }
    }

    /// Runs the engine and Argo CD for 45 virtual seconds, without scheduler ticks.
    pub async fn run_pending_tasks(&self) {
        self.run_until(self.clock.now() + seconds(45)).await;
    }

    /// Advances the clock by `duration`, with a scheduler tick each minute and polls every five.
    pub async fn advance_time(&self, duration: SignedDuration) {
        let end_time = self.clock.now() + duration;
        loop {
            let tick = worker_pool::get_next_tick(self.clock.now());
            self.run_until(tick.min(end_time)).await;
            if tick > end_time {
                return;
            }
            self.engine.run_schedule(tick, CADENCE).await.unwrap();
        }
    }

    async fn run_until(&self, end_time: Timestamp) {
        loop {
            self.drain_queue().await;
            // Argo CD's timestamps have one-second resolution, so each step takes one second.
            let next = match self.argocd.step() {
                true => Some(self.clock.now() + seconds(1)),
                false => self.queue.get_next_due_time(),
            };
            match next.filter(|next| *next <= end_time) {
                Some(next) => self.clock.advance_to(next),
                None => return self.clock.advance_to(end_time),
            }
        }
    }
}

fn build_webhook_request(headers: &[(&'static str, String)], body: Vec<u8>) -> webhooks::Request {
    let header =
        |(name, value): &(&'static str, String)| (name.parse().unwrap(), value.parse().unwrap());
    let headers = headers.iter().map(header).collect();
    webhooks::Request { headers, query: String::new(), body: body.into() }
}

fn create_engine(
    database: &EmbeddedDatabase,
    queue: &Arc<VirtualQueue>,
    clock: &VirtualClock,
    renderer: &Arc<dyn Renderer>,
) -> Engine {
    let clock = clock.clone();
    Engine::new(EngineDependencies {
        store: database.create_store(),
        queue: queue.clone(),
        secrets: Arc::new(LocalSecrets),
        renderer: renderer.clone(),
        clock: Arc::new(move || clock.now()),
        aws: None,
    })
}
