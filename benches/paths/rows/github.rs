//! Calls to GitHub's API.

use fakes::github::GitHub;
use jiff::{SignedDuration, Timestamp};

use crate::{
    harness::TestHarness,
    report,
    services::{FakeServices, Host},
};

async fn create_github_harness(environment_count: usize) -> TestHarness {
    TestHarness::new(
        FakeServices::new(Host::GitHub(GitHub::start().await), environment_count).await,
    )
    .await
}

pub async fn count_calls_per_commit() {
    let mut harness = create_github_harness(1).await;
    harness.apply_manifests(harness.services.build_pipeline(0..1, 0)).await;
    harness.push_image(0).await;
    harness.run_pending_tasks().await;
    for (scenario, prepare) in
        [("warm", (|_| ()) as fn(&mut TestHarness)), ("cold", TestHarness::restart)]
    {
        prepare(&mut harness);
        harness.services.add_unrelated_commit();
        harness.services.host.server().take_requests();
        let head = harness.services.read_head();
        let version = harness.push_image(0).await;
        harness.run_until(|harness| harness.services.read_head() != head).await;
        let call_count = harness.services.host.server().take_requests().len();
        report::print_limit_check(
            &format!("Webhook → commit on GitHub, {scenario}"),
            2,
            "API calls",
            call_count,
        );
        harness.services.assert_written(0, &version);
        harness.run_pending_tasks().await;
    }
}

/// Pushes 120 times a minute for two minutes, then 600 times in an hour. Both exceed rate limits.
pub async fn measure_write_rate() {
    const IMAGE_COUNT: usize = 10;
    let mut harness = create_github_harness(IMAGE_COUNT).await;
    let mut latest_versions: Vec<_> =
        (0..IMAGE_COUNT).map(|image| harness.services.publish_image(image).0).collect();
    harness
        .apply_manifests(
            (0..IMAGE_COUNT).map(|n| harness.services.build_git_only_environment(n, n)).collect(),
        )
        .await;
    let mut write_times: Vec<Timestamp> = Vec::new();
    let intervals_ms = std::iter::repeat_n(500, 240).chain(std::iter::repeat_n(6_000, 600));
    let mut time = harness.services.clock.now();
    for interval_ms in intervals_ms {
        let image = fastrand::usize(..IMAGE_COUNT);
        latest_versions[image] = harness.push_image(image).await;
        time += SignedDuration::from_millis(interval_ms);
        harness.advance_time_to(time).await;
        let Host::GitHub(github) = &harness.services.host else { unreachable!() };
        write_times.resize(github.count_writes(), harness.services.clock.now());
    }
    harness.run_pending_tasks().await;
    latest_versions
        .iter()
        .enumerate()
        .for_each(|(n, version)| harness.services.assert_written(n, version));
    for (unit, minutes, limit) in [("writes a minute", 1, 80), ("writes an hour", 60, 500)] {
        let count_in_window = |start: &Timestamp| {
            let window = *start..*start + SignedDuration::from_mins(minutes);
            write_times.iter().filter(|time| window.contains(time)).count()
        };
        let max_write_count = write_times.iter().map(count_in_window).max().unwrap();
        report::print_limit_check("GitHub, while pushes keep coming", limit, unit, max_write_count);
    }
}
