//! Runs the main release scenario with the built `towpath` against the fake Argo CD. The ignored
//! tests run it against the server at `ARGOCD_URL`. See docs/internals/reliability.md.

#[path = "../contract/argocd/harness.rs"]
#[expect(dead_code, reason = "the contract suite uses the rest")]
mod harness;

use fakes::{
    argocd,
    argocd::{App, build_git_source},
    installation::Installation,
    registry::Registry,
};
use reqwest::Method;
use serde_json::{Value, json};
use tokio::{runtime::Handle, task::block_in_place};

use self::harness::{IMAGE, TestHarness};
use crate::processes::{build_auto_environment, build_resource, send_webhook, start_server};

/// shop/test and shop/stage are Kustomize applications, and shop/prod is a chart with its values in
/// a second source. All three track one branch.
struct Scenario<'a> {
    harness: &'a TestHarness,
    towpath: Installation,
    registry: Registry,
    image: String,
}

impl<'a> Scenario<'a> {
    async fn start(harness: &'a TestHarness, configure: fn(App) -> App) -> Self {
        let token = match harness.fake {
            Some(_) => argocd::TOKEN.to_owned(),
            None => std::env::var("ARGOCD_TOKEN").unwrap(),
        };
        let registry = Registry::start().await;
        let towpath = start_server(&[("ARGOCD", &token)]);
        let scenario =
            Self { harness, towpath, image: registry.get_repo_url("shop/api"), registry };
        let repo = harness.repo.url();
        let image = &scenario.image;
        let prod_app = harness.name.name.as_str();

        harness.repo.commit("main", "Add prod", &[("chart/prod.yaml", "tag: 0.1.0\n")]);
        let mut chart = build_git_source(&repo, "main", "chart");
        chart["helm"] = json!({"valueFiles": ["$values/chart/prod.yaml"]});
        let values = json!({"repoURL": repo, "targetRevision": "main", "ref": "values"});
        let app = App::with_sources(&harness.name.to_string(), [chart, values]);
        harness.install_app(configure(app.authorize("shop/prod"))).await;

        let build_spec = |environment: &str, subscription: &str, edit: &str| {
            format!(
                "subscriptions: {{{subscription}}}, promotionMechanisms: {{\
                 gitRepoUpdates: [{{repoURL: '{repo}', writeBranch: main, {edit}}}], \
                 argoCDAppUpdates: [{{appName: {}, appNamespace: argocd}}]}}",
                scenario.format_app_name(environment)
            )
        };
        let connection =
            format!("spec: {{type: argocd, url: '{}', authSecret: {{env: ARGOCD}}}}", harness.url);
        let mut manifests = build_resource("Connection", "argocd", &connection);
        let image_subscription =
            format!("repos: {{images: [{{repoURL: '{image}', updateStrategy: Name}}]}}");
        for (name, subscription) in
            [("test", &*image_subscription), ("stage", "upstreamEnvs: [{name: test}]")]
        {
            let workload = harness
                .build_workload("0.1.0")
                .replace(prod_app, &scenario.format_app_name(name))
                .replace(IMAGE, image);
            let files = [
                ("kustomization.yaml", "resources: [workload.yaml]\n"),
                ("workload.yaml", &workload),
            ];
            for (file, text) in files {
                harness.repo.commit(
                    "main",
                    "Add an environment",
                    &[(&format!("env/{name}/{file}"), text)],
                );
            }
            let source = build_git_source(&repo, "main", &format!("env/{name}"));
            let app = App::new(&format!("argocd/{}", scenario.format_app_name(name)), source);
            let mut app = configure(app.authorize(&format!("shop/{name}")));
            app.0["spec"]["project"] = json!(prod_app);
            match &harness.fake {
                Some(server) => server.add_app(app),
                None => drop(harness.send_with_retry(Method::POST, "applications", app.0).await),
            }
            let edit = format!("kustomize: {{images: [{{image: '{image}', path: env/{name}}}]}}");
            manifests += &build_auto_environment(name, &build_spec(name, subscription, &edit));
        }
        let edit = format!(
            "helm: {{images: [{{image: '{image}', valuesFilePath: chart/prod.yaml, key: tag, value: Tag}}]}}"
        );
        let manual_spec = build_spec("prod", "upstreamEnvs: [{name: stage}]", &edit);
        scenario.towpath.apply_manifests(
            &(manifests
                + &build_resource("Environment", "prod", &format!("spec: {{{manual_spec}}}"))),
        );
        scenario
    }

    fn format_app_name(&self, environment: &str) -> String {
        match environment {
            "prod" => self.harness.name.name.to_string(),
            _ => format!("{}-{environment}", self.harness.name.name),
        }
    }

    async fn push_image(&self, tag: &str) {
        self.registry.publish_image("shop/api", tag);
        assert_eq!(send_webhook(&self.towpath.get_webhook_url("ci"), &self.image).await, Some(202));
    }

    /// Waits until towpath reports `health` for `tag`, then asserts that Argo CD deployed it.
    async fn wait_until_deployed(&self, environment: &str, tag: &str, health: &str) {
        let has_expected_state = |towpath: &Installation| {
            // One failed poll advances the fake's controller and clock by one step.
            let mut poll_results = [Err(()), Ok(())].into_iter();
            Handle::current()
                .block_on(self.harness.wait_until(async || poll_results.next().unwrap()));
            let current = towpath.get_status(&format!("shop/{environment}"))["currentState"].take();
            current["images"][0]["tag"] == tag && current["health"]["status"] == health
        };
        block_in_place(|| {
            self.towpath
                .wait_until(&format!("{environment} is {health} at {tag}"), has_expected_state)
        });
        let app = self.format_app_name(environment);
        let deployed = match &self.harness.fake {
            Some(server) => server.get_live_manifests(&format!("argocd/{app}")),
            None => {
                let query = "version=v1&kind=PodTemplate&namespace=default&resourceName";
                let path = format!("applications/{app}/resource?{query}={app}");
                self.harness.send_with_retry(Method::GET, &path, json!({})).await.to_string()
            }
        };
        assert!(deployed.contains(tag), "{environment} runs {deployed}");
    }

    async fn run_scenario(&self) {
        let towpath = &self.towpath;
        for tag in ["1.4.0", "1.5.0"] {
            self.push_image(tag).await;
            self.wait_until_deployed("test", tag, "Healthy").await;
            self.wait_until_deployed("stage", tag, "Healthy").await;
            assert_ne!(towpath.get_status("shop/prod")["currentState"]["images"][0]["tag"], tag);
            towpath.run_command(&format!("promote shop/prod --version {tag}"));
            self.wait_until_deployed("prod", tag, "Healthy").await;
        }
        for environment in ["prod", "stage"] {
            towpath.run_command(&format!("promote shop/{environment} --version 1.4.0"));
            self.wait_until_deployed(environment, "1.4.0", "Healthy").await;
        }
        self.push_image("1.5.1").await;
        self.wait_until_deployed("test", "1.5.1", "Healthy").await;
        self.push_image("1.6.0-degraded").await;
        self.wait_until_deployed("test", "1.6.0-degraded", "Unhealthy").await;
        assert_ne!(towpath.get_status("shop/stage")["hold"], Value::Null);
        self.wait_until_deployed("stage", "1.4.0", "Healthy").await;
        towpath.run_command("resume shop/stage");
        self.wait_until_deployed("stage", "1.5.1", "Healthy").await;

        let log = self.harness.repo.run_git(&[
            "log",
            "--reverse",
            "--format=%s",
            "--grep=^shop/",
            "main",
        ]);
        let commits = log
            .lines()
            .map(|line| (&line[5..line.find(':').unwrap()], line.rsplit(' ').next().unwrap()));
        #[rustfmt::skip]
        assert_eq!(Vec::from_iter(commits), [
            ("test", "1.4.0"), ("stage", "1.4.0"), ("prod", "1.4.0"),
            ("test", "1.5.0"), ("stage", "1.5.0"), ("prod", "1.5.0"),
            ("prod", "1.4.0"), ("stage", "1.4.0"),
            ("test", "1.5.1"), ("test", "1.6.0-degraded"), ("stage", "1.5.1"),
        ]);
    }
}

async fn run_against_fake(configure: fn(App) -> App) {
    let harness = TestHarness::with_fake_server().await;
    Scenario::start(&harness, configure).await.run_scenario().await;
}

async fn run_against_real_server(configure: fn(App) -> App) {
    let url = std::env::var("ARGOCD_URL").expect("ARGOCD_URL must name a disposable Argo CD");
    let harness = TestHarness::with_real_server(url).await;
    let scenario = Scenario::start(&harness, configure).await;
    scenario.run_scenario().await;
    for app in ["test", "stage"].map(|environment| scenario.format_app_name(environment)) {
        harness.send_with_retry(Method::DELETE, &format!("applications/{app}"), json!({})).await;
    }
    harness.delete_resources().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn promotes_and_rolls_back_on_fake_with_towpath_sync() {
    run_against_fake(|app| app).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn promotes_and_rolls_back_on_fake_with_auto_sync() {
    run_against_fake(App::with_auto_sync).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "requires an Argo CD server at ARGOCD_URL"]
async fn promotes_and_rolls_back_on_real_server_with_towpath_sync() {
    run_against_real_server(|app| app).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "requires an Argo CD server at ARGOCD_URL"]
async fn promotes_and_rolls_back_on_real_server_with_auto_sync() {
    run_against_real_server(App::with_auto_sync).await;
}
