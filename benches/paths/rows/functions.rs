//! The Lambda binary's cold start and memory.

use std::time::{Duration, Instant};

use super::sources::generate_old_tags;
use crate::{
    baseline,
    harness::TestHarness,
    lambda,
    lambda::{FUNCTIONS, Stack},
    report,
    report::compute_median,
    samples,
    services::{FakeServices, HIGH_LATENCY, Host, LOOPBACK},
};

pub async fn measure_cold_start() {
    let harness = TestHarness::new(FakeServices::new(Host::start_plain().await, 1).await).await;
    harness.apply_manifests(harness.services.build_manual_environment(0, 0)).await;
    let stack = Stack::start(&harness).await;
    let webhook = stack.get_function("webhook");
    for network in [LOOPBACK, HIGH_LATENCY] {
        harness.set_network(network);
        let mut trials = Vec::new();
        for _ in 0..9 {
            let cold_function = webhook.with_variables(webhook.variables.clone());
            let (_, body) = harness.services.publish_image(0);
            let started = Instant::now();
            lambda::deliver_webhook(&cold_function, &body).await;
            trials.push(started.elapsed());
        }
        let label = format!("Lambda cold start → webhook answered, {}", network.name);
        report::print_speedup_check(
            &label,
            10.0,
            compute_median(trials),
            baseline::time_boto3_write(&stack.aws.url()),
        );
    }
}

pub async fn measure_peak_memory() {
    let harness = TestHarness::new(FakeServices::new(Host::start_plain().await, 4).await).await;
    let services = &harness.services;
    let stack = Stack::start(&harness).await;
    stack.cli.apply_manifests(&services.build_pipeline(0..3, 0));
    let (version, notification) = services.publish_image(0);
    lambda::deliver_webhook(stack.get_function("webhook"), &notification).await;
    run_until_healthy(services, &stack, 2, &version).await;
    report_peak_memory("main scenario", 64);

    let resources: String = (0..120_000).map(|n| format!("  - ../../base/{n:0>48}\n")).collect();
    let large_kustomization = samples::KUSTOMIZATION.to_owned() + &resources;
    services.repo.commit("main", "Grow", &[("env/e3/kustomization.yaml", &large_kustomization)]);
    services.registry.set_page_size(1_000);
    services.registry.publish_tags(&services.format_image_name(1), generate_old_tags(99_999));
    let (version, mut notification) = services.publish_image(1);
    services.publish_image(2);
    let other_manifests: String =
        (4..5_000).map(|n| services.build_manual_environment(n, 2)).collect();
    stack.cli.apply_manifests(&(services.build_git_only_environment(3, 1) + &other_manifests));
    notification.resize(towpath::engine::MAX_WEBHOOK_BYTES, b' ');
    lambda::deliver_webhook(stack.get_function("webhook"), &notification).await;
    run_until_healthy(services, &stack, 3, &version).await;
    stack.cli.run_command("get environments -o json");
    report_peak_memory("large inputs", 128);
}

async fn run_until_healthy(
    services: &FakeServices,
    stack: &Stack,
    environment: usize,
    version: &str,
) {
    let started = Instant::now();
    stack.invoke_schedule().await;
    loop {
        stack.drain_queue().await;
        services.argocd.run_until_idle();
        let status = stack.cli.get_status(&format!("shop/e{environment}"));
        if status["currentState"]["health"]["status"] == "Healthy" {
            return services.assert_written(environment, version);
        }
        assert!(started.elapsed() < Duration::from_mins(10), "not Healthy after 10m: {status}");
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

fn report_peak_memory(scenario: &str, limit_mb: usize) {
    for name in FUNCTIONS {
        report::print_limit_check(
            &format!("Peak memory of `{name}`, {scenario}"),
            limit_mb,
            "MB",
            lambda::read_peak_memory_mb(name),
        );
    }
}
