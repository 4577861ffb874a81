//! How instances, waits, preflight and Terraform modules scale with input size.

use std::time::{Duration, Instant};

use fakes::{
    argocd::{App, build_git_source},
    installation::Installation,
};

use crate::{
    harness::TestHarness,
    installed,
    lambda::Stack,
    report,
    report::{compute_median, measure_duration},
    samples,
    samples::IMAGE_SUBSCRIPTION,
    services::{FakeServices, Host},
};

/// Maximum duration ratio for ten times the input.
const MAX_RATIO: f64 = 12.0;

/// Returns the manifest of shop/large for the given input size.
type Setup = fn(&FakeServices, usize) -> String;

/// Input name, smaller size, setup function, and a marker that `diff` prints once per element.
const CASES: [(&str, usize, Setup, &str); 3] = [
    ("instances", 10, set_up_instances, "newTag"),
    ("objects in preflight", 200, set_up_objects, ": update "),
    ("modules", 10, set_up_modules, "?ref="),
];

pub async fn run() {
    let label = "A rollout in five stages with waits, 100 instances against 10";
    report::print_growth_check(
        label,
        MAX_RATIO,
        measure_rollout(100).await,
        measure_rollout(10).await,
    );
    for (input_name, small_count, setup, marker) in CASES {
        let large_count = small_count * 10;
        let small_durations = measure_diffs(setup, small_count, marker).await;
        let large_durations = measure_diffs(setup, large_count, marker).await;
        for (interface, index) in [("`serve`", 0), ("`api`", 1)] {
            let label = format!(
                "`diff` through {interface}, {large_count} {input_name} against {small_count}"
            );
            report::print_growth_check(
                &label,
                MAX_RATIO,
                large_durations[index],
                small_durations[index],
            );
        }
    }
}

fn add_app(services: &FakeServices, name: &str, revision: &str) {
    let source = build_git_source(&services.repo.url(), revision, &format!("env/{name}"));
    services
        .argocd
        .add_deployed_app(App::new(&format!("argocd/{name}"), source).authorize("shop/large"));
}

fn set_up_instances(services: &FakeServices, count: usize) -> String {
    let names: Vec<_> = (0..count).map(|n| format!("e{n}")).collect();
    let pod = "{apiVersion: v1, kind: Pod, metadata: {name: db}, status: {phase: Running}}\n";
    let paths: Vec<_> = names.iter().map(|name| format!("env/{name}/pod.yaml")).collect();
    services.repo.commit(
        "main",
        "Add pods",
        &Vec::from_iter(paths.iter().map(|label| (&**label, pod))),
    );
    names.iter().for_each(|name| add_app(services, name, "main"));
    let updates = samples::format_kustomize_and_sync("X").replace("env/X", "'env/{instance}'");
    let updates = updates.replace("appName: X", "appName: '{instance}'");
    let wait = "{appName: '{instance}', apiVersion: v1, kind: Pod, name: db, fields: {status.phase: Running}}";
    let spec = format!(
        "{{subscriptions: {IMAGE_SUBSCRIPTION}, verification: {{waitFor: [{wait}]}}, promotionMechanisms: \
         {{instanced: {{instances: [{}], maxParallel: {}, {updates}}}}}}}",
        names.join(", "),
        count / 5
    );
    samples::format_resource("Environment", "shop/large", &spec)
}

/// Every object changes in the commit that is previewed.
fn set_up_objects(services: &FakeServices, count: usize) -> String {
    let commit = || {
        let value = fastrand::u64(..);
        let object = |n| {
            format!(
                "---\n{{apiVersion: v1, kind: ConfigMap, metadata: {{name: m{n}}}, data: {{a: v{value}}}}}\n"
            )
        };
        services.repo.commit(
            "main",
            "Change all",
            &[("env/e0/maps.yaml", &String::from_iter((0..count).map(object)))],
        )
    };
    add_app(services, "e0", &commit());
    commit();
    let spec = "{subscriptions: {repos: {git: [{repoURL: $REPO, branch: main}]}}, preflight: {}, \
                promotionMechanisms: {argoCDAppUpdates: [{appName: e0, appNamespace: argocd, \
                sourceUpdates: [{repoURL: $REPO, updateTargetRevision: true}]}]}}";
    samples::format_resource("Environment", "shop/large", spec)
}

fn set_up_modules(services: &FakeServices, count: usize) -> String {
    let schema = r#"{"required": ["size"], "properties": {"size": {"type": "integer"}}}"#;
    services.repo.commit("main", "Add a module", &[("db/main.tf", ""), ("db/schema.json", schema)]);
    let module = |n| {
        let size = fastrand::u16(..);
        format!(
            "{{name: db{n}, source: '$REPO//db', file: live/db{n}.tf.json, inputs: {{size: {size}}}}},"
        )
    };
    let spec = format!(
        "{{subscriptions: {{repos: {{git: [{{repoURL: $REPO, branch: main}}]}}}}, promotionMechanisms: \
         {{gitRepoUpdates: [{{repoURL: $REPO, writeBranch: live, terraform: {{modules: [{}]}}}}]}}}}",
        String::from_iter((0..count).map(module))
    );
    samples::format_resource("Environment", "shop/large", &spec)
}

async fn create_harness(setup: Setup, size: usize) -> (TestHarness, String) {
    let harness = TestHarness::new(FakeServices::new(Host::start_plain().await, 100).await).await;
    let manifest = harness.services.expand_placeholders(setup(&harness.services, size), 0);
    harness.apply_manifests(manifest.clone()).await;
    (harness, manifest)
}

/// Idle periods are skipped, so this measures only processing time, including that of the fakes.
async fn measure_rollout(count: usize) -> Duration {
    let (mut harness, _) = create_harness(set_up_instances, count).await;
    harness.apply_manifests(samples::format_policy("shop/large", true)).await;
    let started = Instant::now();
    let version = harness.push_image(0).await;
    harness
        .advance_time_to(harness.services.clock.now() + jiff::SignedDuration::from_mins(1))
        .await;
    let duration = started.elapsed();
    assert!(
        harness
            .services
            .argocd
            .get_live_manifests(&format!("argocd/e{}", count - 1))
            .contains(&version)
    );
    duration
}

async fn measure_diffs(setup: Setup, size: usize, marker: &str) -> [Duration; 2] {
    let (mut harness, manifest) = create_harness(setup, size).await;
    harness.push_image(0).await;
    harness.run_pending_tasks().await;
    let server = installed::start_server(&harness.services);
    let stack = Stack::start(&harness).await;
    server.apply_manifests(&manifest);
    server.run_command("refresh shop/large --wait");
    for diff in
        [&server, &stack.cli].map(|installation| installation.run_command("diff shop/large"))
    {
        assert_eq!(diff.matches(marker).count(), size, "{diff}");
    }
    let measure_diff = |installation: &Installation| {
        compute_median(
            (0..5).map(|_| measure_duration(|| installation.run_command("diff shop/large"))),
        )
    };
    [measure_diff(&server), measure_diff(&stack.cli)]
}
