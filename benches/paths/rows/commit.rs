//! Latency from webhook delivery to the commit on the Git server.

use std::time::{Duration, Instant};

use crate::{
    baseline,
    harness::TestHarness,
    installed, report,
    report::compute_median,
    services::{FakeServices, HIGH_LATENCY, Host, LOOPBACK},
};

const TRIAL_COUNT: usize = 5;
/// Repository file count, and the minimum speedup over the baseline.
const SIZES: [(usize, f64); 3] = [(10, 1.0), (5_000, 5.0), (50_000, 25.0)];
const SCENARIOS: [&str; 4] =
    ["`serve`, loopback, warm", "loopback, cold", "distant, warm", "distant, cold"];

pub async fn measure_by_repository_size() {
    let mut durations_by_size = Vec::new();
    for (file_count, min_speedup) in SIZES {
        let services = FakeServices::new(Host::start_plain().await, 2).await;
        services.repo.commit_many_files("main", file_count - 3);
        // Hosts keep their repositories packed.
        services.repo.run_git(&["repack", "-adq"]);
        let serve_duration = measure_through_serve(&services).await;
        let mut harness = TestHarness::new(services).await;
        harness.apply_manifests(harness.services.build_pipeline(1..2, 1)).await;
        harness.push_image(1).await;
        harness.run_pending_tasks().await;

        let loopback_baseline = baseline::time_clone_edit_push(&harness.services);
        let cold_duration = measure_in_process(&mut harness, TestHarness::restart).await;
        harness.set_network(HIGH_LATENCY);
        let high_latency_baseline = baseline::time_clone_edit_push(&harness.services);
        let durations = [
            serve_duration,
            cold_duration,
            measure_in_process(&mut harness, |_| ()).await,
            measure_in_process(&mut harness, TestHarness::restart).await,
        ];
        harness.set_network(LOOPBACK);
        if file_count == 5_000 {
            count_calls(&mut harness).await;
        }
        for ((scenario, measured), baseline) in SCENARIOS.iter().zip(durations).zip([
            loopback_baseline,
            loopback_baseline,
            high_latency_baseline,
            high_latency_baseline,
        ]) {
            if min_speedup > 1.0 {
                report::print_speedup_check(
                    &format!("Webhook → commit, {file_count} files: {scenario}"),
                    min_speedup,
                    measured,
                    baseline,
                );
            }
        }
        durations_by_size.push(durations);
    }
    for (index, scenario) in SCENARIOS.iter().enumerate() {
        let label = format!("Webhook → commit, 50000 files against 10: {scenario}");
        report::print_growth_check(
            &label,
            2.0,
            durations_by_size[2][index],
            durations_by_size[0][index],
        );
    }
}

async fn measure_in_process(harness: &mut TestHarness, prepare: fn(&mut TestHarness)) -> Duration {
    let mut trials = Vec::new();
    for _ in 0..TRIAL_COUNT {
        prepare(harness);
        harness.services.add_unrelated_commit();
        let head = harness.services.read_head();
        let (version, notification) = harness.services.publish_image(1);
        let started = Instant::now();
        harness.deliver_webhook(notification).await;
        harness.run_until(|harness| harness.services.read_head() != head).await;
        trials.push(started.elapsed());
        harness.services.assert_written(1, &version);
        harness.run_pending_tasks().await;
    }
    compute_median(trials)
}

/// Nearly all calls are sequential, so their count explains the `HIGH_LATENCY` durations.
async fn count_calls(harness: &mut TestHarness) {
    for (scenario, prepare) in
        [("cold", TestHarness::restart as fn(&mut TestHarness)), ("warm", |_| ())]
    {
        prepare(harness);
        let take_request_counts = |services: &FakeServices| {
            [services.registry.server(), services.argocd.server(), services.host.server()]
                .map(|server| server.take_requests().len())
        };
        harness.services.add_unrelated_commit();
        take_request_counts(&harness.services);
        harness.meter.take_usage();
        let head = harness.services.read_head();
        harness.push_image(1).await;
        harness.run_until(|harness| harness.services.read_head() != head).await;
        let [registry, argocd, git] = take_request_counts(&harness.services);
        let aws_usage = harness.meter.take_usage();
        let table = aws_usage.table_calls;
        let queue = aws_usage.queue_calls;
        report::print_note(
            &format!("Calls from webhook to commit, {scenario}"),
            &format!(
                "{table} DynamoDB, {queue} SQS, {registry} registry, {argocd} Argo CD, {git} Git"
            ),
        );
        harness.run_pending_tasks().await;
    }
}

async fn measure_through_serve(services: &FakeServices) -> Duration {
    let installation = installed::start_server(services);
    let client = installed::build_http_client();
    installation.apply_manifests(&services.build_pipeline(0..1, 0));
    let mut trials = Vec::new();
    for _ in 0..=TRIAL_COUNT {
        services.add_unrelated_commit();
        let head = services.read_head();
        let (version, notification) = services.publish_image(0);
        let started = Instant::now();
        assert!(installed::deliver_webhook(&client, &installation, notification).await);
        while services.read_head() == head {
            assert!(started.elapsed() < Duration::from_mins(2), "{}", installation.read_log());
            std::thread::sleep(Duration::from_micros(500));
        }
        trials.push(started.elapsed());
        services.assert_written(0, &version);
        installation.wait_until("shop/e0 is healthy at the new version", |installation| {
            services.argocd.run_until_idle();
            installation.run_command("refresh shop/e0");
            let current = installation.get_status("shop/e0")["currentState"].take();
            current["health"]["status"] == "Healthy" && current["images"][0]["tag"] == *version
        });
    }
    // The first trial is a warm-up.
    compute_median(trials.split_off(1))
}
