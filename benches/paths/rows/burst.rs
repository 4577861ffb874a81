//! Many concurrent promotions to one branch.

use std::{sync::atomic::Ordering::Relaxed, time::Instant};

use futures::future::join_all;
use serde_json::json;
use towpath::model::{Message, Task};

use crate::{
    baseline,
    harness::TestHarness,
    meter::COMMITTED_COUNT,
    report,
    services::{FakeServices, HIGH_LATENCY, Host, LOOPBACK},
};

const ENVIRONMENT_COUNT: usize = 200;
const FILE_COUNT: usize = 5_000;

pub async fn run() {
    for (scenario, image_count) in
        [("One push → 200 environments", 1), ("200 images at once", ENVIRONMENT_COUNT)]
    {
        let services = FakeServices::new(Host::start_plain().await, ENVIRONMENT_COUNT + 1).await;
        services.repo.commit_many_files("main", FILE_COUNT - ENVIRONMENT_COUNT);
        (0..image_count).for_each(|image| drop(services.publish_image(image)));
        let mut harness = TestHarness::new(services).await;
        harness
            .apply_manifests(
                (0..ENVIRONMENT_COUNT)
                    .map(|n| harness.services.build_pipeline(n..n + 1, n % image_count))
                    .collect(),
            )
            .await;
        harness.run_pending_tasks().await;
        for network in [LOOPBACK, HIGH_LATENCY] {
            harness.set_network(network);
            let sequential_baseline =
                baseline::time_clone_edit_push(&harness.services) * ENVIRONMENT_COUNT as u32;
            let head = harness.services.read_head();
            let expected_committed = COMMITTED_COUNT.load(Relaxed) + ENVIRONMENT_COUNT;
            let (versions, notifications): (Vec<_>, Vec<_>) =
                (0..image_count).map(|image| harness.services.publish_image(image)).unzip();
            let started = Instant::now();
            join_all(notifications.into_iter().map(|body| harness.deliver_webhook(body))).await;
            harness.run_until(|_| COMMITTED_COUNT.load(Relaxed) >= expected_committed).await;
            let label = format!("{scenario}, {}", network.name);
            report::print_speedup_check(&label, 20.0, started.elapsed(), sequential_baseline);
            report::print_limit_check(
                &label,
                5,
                "commits",
                harness.services.repo.list_commits(&format!("{}..main", head.trim())).len(),
            );
            harness.set_network(LOOPBACK);
            harness.run_pending_tasks().await;
            (0..ENVIRONMENT_COUNT)
                .for_each(|n| harness.services.assert_written(n, &versions[n % image_count]));
        }
        if image_count == 1 {
            measure_rollback_priority(&mut harness).await;
        }
    }
}

/// Enqueues a rollback after two full commit batches, and reports which commit contains it.
async fn measure_rollback_priority(harness: &mut TestHarness) {
    let (rollback_version, _) = harness.services.publish_image(1);
    harness
        .apply_manifests(harness.services.build_git_only_environment(ENVIRONMENT_COUNT, 1))
        .await;
    harness.run_pending_tasks().await;
    harness.push_image(1).await;
    harness.run_pending_tasks().await;

    harness.is_paused = |message| matches!(message, Message::Run(Task::CommitToBranch(_)));
    harness.push_image(0).await;
    harness.run_pending_tasks().await;
    let environment = format!("shop/e{ENVIRONMENT_COUNT}");
    harness
        .send_command(
            json!({"command": "promote", "environment": environment, "version": rollback_version}),
        )
        .await;
    harness.run_pending_tasks().await;
    let head = harness.services.read_head();
    harness.is_paused = |_| false;
    harness.run_pending_tasks().await;

    let repo = &harness.services.repo;
    let file = format!("env/e{ENVIRONMENT_COUNT}/kustomization.yaml");
    let commits = repo.list_commits(&format!("{}..main", head.trim()));
    let commit_index = commits
        .iter()
        .rev()
        .position(|c| repo.read_file(&c.id, &file).contains(&rollback_version))
        .unwrap();
    let measured = format!("Commit {} of {}", commit_index + 1, commits.len());
    report::print_check(
        "A rollback behind 200 promotions",
        "The next commit",
        measured,
        commit_index == 0,
    );
}
