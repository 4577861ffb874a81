//! How the time of each command and page grows from 500 environments to 5,000.

use std::time::{Duration, Instant};

use axum::Router;
use fakes::{Server, installation::Installation};
use http::{StatusCode, header};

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

/// Maximum duration ratio for a command that covers all environments.
const MAX_RATIO_ALL: f64 = 12.0;
/// Maximum ratio for a single-environment command: constant time plus a margin for noise.
const MAX_RATIO_SINGLE: f64 = 1.5;

/// Each command must be repeatable. [`build_target_manifests`] defines the environments.
const COMMANDS: &[(&str, f64)] = &[
    ("validate -f all.yaml", MAX_RATIO_ALL),
    ("apply -f all.yaml", MAX_RATIO_ALL),
    ("get environments", MAX_RATIO_ALL),
    ("get states", MAX_RATIO_ALL),
    ("get promotions", MAX_RATIO_ALL),
    ("get policies", MAX_RATIO_ALL),
    ("audit", MAX_RATIO_ALL),
    ("status", MAX_RATIO_ALL),
    ("promote -l tier=prod --from e0 --dry-run", MAX_RATIO_ALL),
    ("delete environment shop/e1 --dry-run", MAX_RATIO_ALL),
    ("get deliveries", MAX_RATIO_SINGLE),
    ("get environment shop/e0", MAX_RATIO_SINGLE),
    ("history shop/e0", MAX_RATIO_SINGLE),
    ("explain shop/e1 --version $NEW", MAX_RATIO_SINGLE),
    ("tags shop/e0", MAX_RATIO_SINGLE),
    ("diff shop/e1", MAX_RATIO_SINGLE),
    ("doctor shop/e0", MAX_RATIO_SINGLE),
    ("promote shop/e1 --version $NEW --dry-run", MAX_RATIO_SINGLE),
    ("rollback shop/e0 --dry-run", MAX_RATIO_SINGLE),
    ("hotfix shop/e0 --set app0=$OLD --reason slow --dry-run", MAX_RATIO_SINGLE),
    ("approve shop/approved --version $NEW --dry-run", MAX_RATIO_SINGLE),
    ("report shop/e2 --version $NEW --check e2e --pass --dry-run", MAX_RATIO_SINGLE),
    ("retry shop/failing --dry-run", MAX_RATIO_SINGLE),
    ("cancel shop/stuck --dry-run", MAX_RATIO_SINGLE),
    ("hold shop/e0 --reason slow --dry-run", MAX_RATIO_SINGLE),
    ("resume shop/e0 --dry-run", MAX_RATIO_SINGLE),
    ("block shop/e0 --version $NEW --reason slow --dry-run", MAX_RATIO_SINGLE),
    ("unblock app1 --version $BLOCKED --dry-run", MAX_RATIO_SINGLE),
    // Last, because it starts background tasks.
    ("refresh shop/e0", MAX_RATIO_SINGLE),
];

const PAGES: &[(&str, f64)] = &[
    ("/", MAX_RATIO_ALL),
    ("/pipelines/shop/e0", MAX_RATIO_ALL),
    ("/approvals", MAX_RATIO_ALL),
    ("/environments/shop/e0", MAX_RATIO_SINGLE),
    ("/environments/shop/e0/rollback", MAX_RATIO_SINGLE),
    ("/promotions/shop/$PROMOTION", MAX_RATIO_SINGLE),
    ("/audit", MAX_RATIO_SINGLE),
    ("/deliveries", MAX_RATIO_SINGLE),
];

type Timing = (String, f64, Duration);

pub async fn run() {
    for (interface, on_lambda) in [("`serve`", false), ("`api`", true)] {
        let small = measure_commands(500, on_lambda).await;
        let large = measure_commands(5_000, on_lambda).await;
        for ((label, max_ratio, small), (.., large)) in small.into_iter().zip(large) {
            report::print_growth_check(
                &format!("{label} through {interface}, 5000 against 500"),
                max_ratio,
                large,
                small,
            );
        }
    }
}

/// Environments that the commands target. All use image 0, and e1 is promoted manually.
fn build_target_manifests(services: &FakeServices, failing_host: &Server) -> String {
    let automatic = |name: &str, directory: &str| {
        samples::format_auto_environment(
            &format!("shop/{name}"),
            IMAGE_SUBSCRIPTION,
            &samples::format_kustomize_update(directory),
        )
    };
    let downstream = samples::format_environment(
        "shop/e3",
        &samples::format_upstream("e0"),
        &samples::format_kustomize_update("e3"),
    );
    let manifests = [
        automatic("e0", "e0"),
        services.build_manual_environment(1, 0),
        automatic("e2", "e2").replace("assumeHealthy: true", "checks: [e2e]"),
        downstream.replace("name: e3}", "name: e3, labels: {tier: prod}}"),
        automatic("approved", "approved") + "approvals: 1\n",
        automatic("failing", "absent"),
        automatic("stuck", "stuck").replace("$REPO", &format!("{}/config.git", failing_host.url())),
    ];
    services.expand_placeholders(manifests.concat(), 0)
}

async fn measure_commands(environment_count: usize, on_lambda: bool) -> Vec<Timing> {
    let mut harness = TestHarness::new(FakeServices::new(Host::start_plain().await, 4).await).await;
    let failing_host = Server::start(|_| Router::new().fallback(StatusCode::BAD_GATEWAY)).await;
    // Each source has ten subscribers, so the source count scales with the environment count.
    let versions: Vec<_> =
        (0..environment_count / 10).map(|image| harness.services.publish_image(image).0).collect();
    let other_manifests: String = (7..environment_count)
        .map(|n| harness.services.build_manual_environment(n, n / 10))
        .collect();
    let (stack, server);
    let installation: &Installation = if on_lambda {
        stack = Stack::start(&harness).await;
        &stack.cli
    } else {
        server = installed::start_server(&harness.services);
        &server
    };
    installation.write_file(
        "all.yaml",
        &(build_target_manifests(&harness.services, &failing_host) + &other_manifests),
    );
    let mut timings = vec![(
        "First `apply`".to_owned(),
        MAX_RATIO_ALL,
        measure_duration(|| installation.run_command("apply -f all.yaml")),
    )];

    wait_for_promotion(&mut harness, installation, &versions[0]).await;
    installation.wait_until("every environment has a state", |installation| {
        std::thread::sleep(Duration::from_secs(1));
        installation.run_json_command("get states")["items"].as_array().unwrap().len()
            >= environment_count
    });
    let (new_version, _) = harness.services.publish_image(0);
    installation.run_command("refresh shop/e0");
    wait_for_promotion(&mut harness, installation, &new_version).await;
    installation.run_command(&format!("block shop/e10 --version {} --reason slow", versions[1]));
    harness.run_until(TestHarness::is_idle).await;
    // A block enqueues all environments; the refresh is queued after them.
    if !on_lambda {
        std::thread::sleep(Duration::from_secs(1));
        installation.run_command("refresh shop/e0 --wait");
        timings.extend(measure_pages(installation).await);
    }

    for &(command, max_ratio) in COMMANDS {
        let command_line = command
            .replace("$OLD", &versions[0])
            .replace("$BLOCKED", &versions[1])
            .replace("$NEW", &new_version);
        let duration = compute_median(
            (0..get_trial_count(max_ratio))
                .map(|_| measure_duration(|| installation.run_command(&command_line))),
        );
        timings.push((format!("`{}`", command.split(" --").next().unwrap()), max_ratio, duration));
    }
    timings
}

fn get_trial_count(max_ratio: f64) -> usize {
    if max_ratio == MAX_RATIO_SINGLE { 15 } else { 3 }
}

/// `serve` runs its own tasks. Tasks enqueued by `api` run on the harness's engine.
async fn wait_for_promotion(harness: &mut TestHarness, installation: &Installation, version: &str) {
    let min_end_time = harness.services.clock.now() + jiff::SignedDuration::from_secs(3);
    harness
        .run_until(|harness| harness.is_idle() && harness.services.clock.now() > min_end_time)
        .await;
    harness
        .run_until(|harness| {
            let is_writing = harness
                .queue
                .get_next_due_time(|message| harness.services.is_commit_task(message))
                .is_some();
            harness.is_idle() && !is_writing
        })
        .await;
    installation.wait_until_healthy("shop/e0", version);
}

async fn measure_pages(installation: &Installation) -> Vec<Timing> {
    let dashboard_url =
        std::fs::read_to_string(installation.directory().join(".towpath/dashboard.url")).unwrap();
    let client = installed::build_http_client();
    let dashboard_url = dashboard_url.trim().parse::<reqwest::Url>().unwrap();
    let login_response = client.get(dashboard_url.clone()).send().await.unwrap();
    let cookie =
        login_response.headers()[header::SET_COOKIE].to_str().unwrap().split(';').next().unwrap();
    let promotion = installation.get_status("shop/e0")["history"][0]["promotion"].take();
    let mut timings = Vec::new();
    for &(page, max_ratio) in PAGES {
        let url =
            dashboard_url.join(&page.replace("$PROMOTION", promotion.as_str().unwrap())).unwrap();
        let mut durations = Vec::new();
        for _ in 0..get_trial_count(max_ratio) {
            let started = Instant::now();
            let response = client.get(url.clone()).header(header::COOKIE, cookie).send().await;
            response.unwrap().error_for_status().unwrap().bytes().await.unwrap();
            durations.push(started.elapsed());
        }
        timings.push((
            format!("The page `{}`", page.replace("$PROMOTION", "NAME")),
            max_ratio,
            compute_median(durations),
        ));
    }
    timings
}
