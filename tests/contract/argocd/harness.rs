//! One application on a fake or real Argo CD server, with a Git repository as its source.

use std::{
    env,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI64, Ordering},
    },
    time::{Duration, Instant},
};

use fakes::{
    HttpFault, argocd as fake_argocd,
    argocd::{App, AppFault, build_git_source, create_git_resolver},
    git::{GitServer, Repo},
};
use jiff::Timestamp;
use reqwest::Method;
use serde_json::{Value, json};
use towpath::{
    clients::{Access, Credential, argocd::ArgoCd},
    model::AppName,
};

pub const IMAGE: &str = "registry.invalid/api";
/// A container name that Kubernetes rejects.
pub const INVALID_CONTAINER_NAME: &str = "NOT_A_NAME";
/// Argo CD applies this only once the workload is healthy.
pub const SECOND_WAVE: &str = "---
apiVersion: v1
kind: ConfigMap
metadata: {name: NAME, annotations: {argocd.argoproj.io/sync-wave: '1'}}
";

/// Limits of `wait_until`: controller steps on the fake, elapsed time on a real server.
const MAX_STEPS: usize = 50;
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

/// Runs `contract` against the fake, and against the real server if `ARGOCD_URL` is set.
pub async fn run_on_each_server(contract: impl AsyncFn(&TestHarness)) {
    println!("against the fake");
    contract(&TestHarness::with_fake_server().await).await;
    if let Ok(url) = env::var("ARGOCD_URL") {
        println!("against {url}");
        let harness = TestHarness::with_real_server(url).await;
        contract(&harness).await;
        harness.delete_resources().await;
    }
}

pub fn build_access(url: &str, token: &str) -> Access {
    let credential = Credential::Token(token.into());
    Access { url: Some(url.parse().unwrap()), credential, ..Access::default() }
}

pub struct TestHarness {
    pub client: ArgoCd,
    pub url: String,
    pub name: AppName,
    pub repo: Repo,
    pub fake: Option<fake_argocd::ArgoCd>,
    pub admin_token: String,
    http: reqwest::Client,
    clock_seconds: Arc<AtomicI64>,
    is_git_down: Arc<AtomicBool>,
    git: GitServer,
}

impl TestHarness {
    pub async fn with_fake_server() -> Self {
        let mut harness =
            Self::new("http://127.0.0.1".into(), fake_argocd::TOKEN, fake_argocd::TOKEN).await;
        let clock_seconds = harness.clock_seconds.clone();
        let clock = move || Timestamp::from_second(clock_seconds.load(Ordering::Relaxed)).unwrap();
        let resolver = create_git_resolver([(harness.repo.url(), harness.repo.path().to_owned())]);
        let is_git_down = harness.is_git_down.clone();
        let resolver = move |source: &Value| match is_git_down.load(Ordering::Relaxed) {
            true => Err("unexpected client error: status code: 503".to_owned()),
            false => resolver(source),
        };
        let server = fake_argocd::ArgoCd::start(resolver, clock).await;
        server.inject_fault("degraded", AppFault::Degraded);
        server.inject_fault("progressing", AppFault::Progressing);
        server.inject_fault("sync-wave", AppFault::SyncHangs);
        server.inject_fault(INVALID_CONTAINER_NAME, AppFault::SyncFails);
        harness.url = server.server().url();
        harness.client = ArgoCd::new(&build_access(&harness.url, fake_argocd::TOKEN)).unwrap();
        Self { fake: Some(server), ..harness }
    }

    pub async fn with_real_server(url: String) -> Self {
        let token = |name| env::var(name).unwrap_or_else(|_| panic!("ARGOCD_URL requires {name}"));
        let harness = Self::new(url, &token("ARGOCD_TOKEN"), &token("ARGOCD_ADMIN_TOKEN")).await;
        harness.put_project(json!([])).await;
        harness
    }

    async fn new(url: String, token: &str, admin_token: &str) -> Self {
        let name = format!("towpath-{:08x}", fastrand::u32(..));
        let helm_image = format!(r#"{{{{ printf "{IMAGE}:%s" .Values.tag }}}}"#);
        let git = GitServer::start().await;
        let files = [
            ("test/kustomization.yaml", "resources: [workload.yaml]\n"),
            ("test/workload.yaml", &format_workload(&name, &format!("{IMAGE}:1.0.0"))),
            ("chart/Chart.yaml", "{apiVersion: v2, name: shop, version: 1.0.0}\n"),
            ("chart/templates/workload.yaml", &format_workload(&name, &helm_image)),
            ("values/test.yaml", "tag: 1.0.0\n"),
        ];
        Self {
            client: ArgoCd::new(&build_access(&url, token)).unwrap(),
            name: format!("argocd/{name}").parse().unwrap(),
            repo: git.create_repo("team/config", &files),
            fake: None,
            admin_token: admin_token.to_owned(),
            http: reqwest::Client::new(),
            clock_seconds: Arc::new(AtomicI64::new(1_800_000_000)),
            url,
            is_git_down: Arc::default(),
            git,
        }
    }

    /// A Kustomize application on `main` that environment shop/test may deploy.
    pub fn build_app(&self) -> App {
        let source = build_git_source(&self.repo.url(), "main", "test");
        App::new(&self.name.to_string(), source).authorize("shop/test")
    }

    /// The Kustomize application's workload manifest, with image tag `tag`.
    pub fn build_workload(&self, tag: &str) -> String {
        format_workload(self.name.name.as_str(), &format!("{IMAGE}:{tag}"))
    }

    pub fn commit_workload(&self, workload: &str) -> String {
        let workload = workload.replace("name: NAME", &format!("name: {}", self.name.name));
        self.repo.commit("main", "Release", &[("test/workload.yaml", &workload)])
    }

    /// Creates `app`, syncs it and waits until it is healthy.
    pub async fn install_app(&self, mut app: App) {
        match &self.fake {
            Some(server) => server.add_app(app),
            None => {
                app.0["spec"]["project"] = json!(self.name.name);
                self.send_with_retry(Method::POST, "applications", app.0).await;
            }
        }
        self.run_first_sync().await;
    }

    pub async fn install_by_application_set(&self, mut app: App) {
        let name = &self.name.name;
        match &self.fake {
            Some(server) => {
                server.add_app(app);
                server.set_application_set_owner(&self.name.to_string(), name.as_str());
            }
            None => {
                app.0["spec"]["project"] = json!(name);
                let generators = json!([{ "list": { "elements": [{ "only": "one" }] } }]);
                let spec = json!({ "generators": generators, "template": app.0 });
                let application_set = json!({ "metadata": { "name": name }, "spec": spec });
                self.send_with_retry(Method::POST, "applicationsets", application_set).await;
            }
        }
        self.run_first_sync().await;
    }

    async fn run_first_sync(&self) {
        let app = self.wait_for_app(|app| app["status"]["reconciledAt"].is_string()).await;
        if app["spec"]["syncPolicy"].get("automated").is_none() {
            self.send_with_retry(Method::POST, &self.build_app_path("/sync"), json!({})).await;
        }
        self.wait_for_app(|app| app["status"]["operationState"]["phase"] == "Succeeded").await;
        // Argo CD does not detect that a new CRD became healthy, so each poll requests a refresh.
        self.wait_until(async || {
            let (_, app) = self
                .send_request(Method::GET, &self.build_app_path("?refresh=normal"), json!({}))
                .await;
            let sync = &app["status"]["sync"];
            let health = &app["status"]["health"];
            let is_ready = sync["status"] == "Synced" && health["status"] == "Healthy";
            if is_ready { Ok(()) } else { Err(app["status"].to_string()) }
        })
        .await;
    }

    pub fn set_git_down(&self, is_down: bool) {
        self.is_git_down.store(is_down, Ordering::Relaxed);
        self.git.server().fail_when(move |_| is_down.then_some(HttpFault::Status(503)));
    }

    pub async fn set_sync_window(&self, is_open: bool) {
        match (&self.fake, is_open) {
            (Some(server), true) => server.open_sync_window(&self.name.to_string()),
            (Some(server), false) => server.close_sync_window(&self.name.to_string()),
            (None, _) => {
                let deny = json!({
                    "kind": "deny", "schedule": "* * * * *", "duration": "1h", "applications": ["*"],
                });
                self.put_project(if is_open { json!([]) } else { json!([deny]) }).await;
                let can_sync = async || {
                    self.send_request(Method::GET, &self.build_app_path("/syncwindows"), json!({}))
                        .await
                        .1["canSync"]
                        == true
                };
                self.wait_until(
                    async || if can_sync().await == is_open { Ok(()) } else { Err("window") },
                )
                .await;
            }
        }
    }

    async fn put_project(&self, windows: Value) {
        let spec = json!({
            "sourceRepos": [self.repo.url()],
            "destinations": [{ "name": "in-cluster", "namespace": "default" }],
            "clusterResourceWhitelist": [{ "group": "apiextensions.k8s.io", "kind": "*" }],
            "syncWindows": windows,
        });
        let project = json!({ "metadata": { "name": self.name.name }, "spec": spec });
        self.send_with_retry(
            Method::POST,
            "projects",
            json!({ "project": project, "upsert": true }),
        )
        .await;
    }

    /// The manifests that are applied in the cluster.
    pub async fn get_live_manifests(&self) -> String {
        if let Some(server) = &self.fake {
            return server.get_live_manifests(&self.name.to_string());
        }
        let query = "/resource?version=v1&kind=PodTemplate&namespace=default&resourceName=";
        let path = self.build_app_path(&format!("{query}{}", self.name.name));
        self.send_with_retry(Method::GET, &path, json!({})).await["manifest"]
            .as_str()
            .unwrap()
            .to_owned()
    }

    pub async fn get_app_json(&self) -> Value {
        self.send_request(Method::GET, &self.build_app_path(""), json!({})).await.1
    }

    /// Waits until the application's JSON satisfies `predicate`.
    pub async fn wait_for_app(&self, predicate: impl Fn(&Value) -> bool) -> Value {
        self.wait_until(async || {
            let app = self.get_app_json().await;
            if predicate(&app) { Ok(app) } else { Err(app.to_string()) }
        })
        .await
    }

    /// Polls until `check` succeeds. The fake's controller advances one step between polls.
    pub async fn wait_until<T, E: std::fmt::Debug>(
        &self,
        mut check: impl AsyncFnMut() -> Result<T, E>,
    ) -> T {
        let start = Instant::now();
        let is_within_limit = |step_count: &usize| match self.fake {
            Some(_) => *step_count < MAX_STEPS,
            None => start.elapsed() < WAIT_TIMEOUT,
        };
        for _ in (0..).take_while(is_within_limit) {
            if let Ok(value) = check().await {
                return value;
            }
            self.clock_seconds.fetch_add(2, Ordering::Relaxed);
            match &self.fake {
                Some(server) => drop(server.step()),
                None => tokio::time::sleep(Duration::from_millis(250)).await,
            }
        }
        check().await.expect("wait_until timed out")
    }

    pub fn build_app_path(&self, suffix: &str) -> String {
        format!("applications/{}{suffix}", self.name.name)
    }

    pub fn build_request(&self, method: Method, path: &str) -> reqwest::RequestBuilder {
        self.http.request(method, format!("{}/api/v1/{path}", self.url))
    }

    /// Sends a request with `admin_token`, bypassing towpath's client.
    pub async fn send_request(&self, method: Method, path: &str, body: Value) -> (u16, Value) {
        let has_body = method != Method::GET;
        let request = self.build_request(method, path).bearer_auth(&self.admin_token);
        let response = if has_body { request.json(&body) } else { request }.send().await.unwrap();
        (response.status().as_u16(), response.json().await.unwrap())
    }

    /// Retries until the status is 200, because a real server's caches lag behind writes.
    pub async fn send_with_retry(&self, method: Method, path: &str, body: Value) -> Value {
        self.wait_until(async || {
            match self.send_request(method.clone(), path, body.clone()).await {
                (200, response) => Ok(response),
                error => Err(error),
            }
        })
        .await
    }

    pub async fn delete_resources(&self) {
        for kind in ["applicationsets", "applications"] {
            self.send_request(Method::DELETE, &format!("{kind}/{}", self.name.name), json!({}))
                .await;
        }
        self.wait_for_app(|app| app["code"] == 7).await;
        self.send_with_retry(Method::DELETE, &format!("projects/{}", self.name.name), json!({}))
            .await;
    }
}

/// A PodTemplate has an image but starts nothing, so the cluster needs no nodes.
fn format_workload(name: &str, image: &str) -> String {
    format!(
        "apiVersion: v1
kind: PodTemplate
metadata: {{name: {name}}}
template:
  spec:
    containers:
    - name: main
      image: {image}
"
    )
}
