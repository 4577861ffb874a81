//! Monthly AWS cost, extrapolated from one metered hour at full scale.

use std::sync::atomic::Ordering::Relaxed;

use jiff::SignedDuration;
use towpath::engine::ScheduleIntervals;

use crate::{
    harness::TestHarness,
    meter::{COMMITTED_COUNT, LOG_BYTES},
    report,
    services::{FakeServices, HIGH_LATENCY, Host, SECRETS},
};

const SOURCE_COUNT: usize = 200;
const STAGE_COUNT: usize = 3;
/// 21 promotions an hour are 504 a day.
const RELEASES_PER_HOUR: usize = 7;
const HOURS_PER_MONTH: f64 = 730.0;
const MILLION: f64 = 1e6;
const CADENCE: ScheduleIntervals =
    ScheduleIntervals { tick: SignedDuration::from_mins(1), poll: SignedDuration::from_mins(5) };

// Estimates for usage that this process cannot measure.
/// Size of Lambda's start and report log lines per invocation, in JSON format.
const PLATFORM_LOG_BYTES: usize = 700;
/// Requests from Lambda's polling of the two queues.
const IDLE_POLLS_PER_MONTH: f64 = 2.0 * 650_000.0;
/// Three functions with two processes each cache one secret for two minutes.
const SECRET_READS_PER_HOUR: f64 = 6.0 * 30.0;
/// `OldestOverdueTask`, `WebhookToCommit` and `PromotionsCompleted`.
const CUSTOM_METRICS: f64 = 3.0;
const TABLE_GB: f64 = 0.25;

pub async fn run() {
    let services = FakeServices::new(Host::start_plain().await, SOURCE_COUNT * STAGE_COUNT).await;
    (0..SOURCE_COUNT).for_each(|image_index| drop(services.publish_image(image_index)));
    let mut harness = TestHarness::new(services).await;
    let pipeline = |image_index| {
        harness
            .services
            .build_pipeline(image_index * STAGE_COUNT..(image_index + 1) * STAGE_COUNT, image_index)
    };
    harness.apply_manifests((0..SOURCE_COUNT).map(pipeline).collect()).await;
    for _ in 0..STAGE_COUNT {
        harness.run_pending_tasks().await;
    }
    // Warm-up: the first polls detect a change in every application since its last sync.
    simulate_minutes(&mut harness, 10, 0).await;

    harness.set_network(HIGH_LATENCY);
    harness.meter.is_counting_units.store(true, Relaxed);
    harness.meter.take_usage();
    let log_bytes_before = LOG_BYTES.load(Relaxed);
    let committed_before = COMMITTED_COUNT.load(Relaxed);
    simulate_minutes(&mut harness, 60, RELEASES_PER_HOUR).await;
    assert_eq!(COMMITTED_COUNT.load(Relaxed) - committed_before, RELEASES_PER_HOUR * STAGE_COUNT);

    let usage = harness.meter.take_usage();
    let monthly = |count: usize| count as f64 * HOURS_PER_MONTH;
    let log_bytes =
        LOG_BYTES.load(Relaxed) - log_bytes_before + usage.invocations * PLATFORM_LOG_BYTES;
    let alarm_count = include_str!("../../../infra/template.yaml").matches("AlarmName:").count();
    let secret_reads = SECRET_READS_PER_HOUR * HOURS_PER_MONTH;
    let line_items = [
        ("Lambda calls", monthly(usage.invocations), 0.20 / MILLION),
        ("Lambda GB-seconds", usage.gb_seconds * HOURS_PER_MONTH, 0.000_013_333_4),
        ("DynamoDB read units", usage.read_units * HOURS_PER_MONTH, 0.125 / MILLION),
        ("DynamoDB write units", monthly(usage.write_units), 0.625 / MILLION),
        ("DynamoDB MB, with backups", TABLE_GB * 1e3, 0.45 / 1e3),
        ("SQS requests", monthly(usage.queue_calls + 2 * usage.messages), 0.40 / MILLION),
        ("SQS idle polls", IDLE_POLLS_PER_MONTH, 0.40 / MILLION),
        ("log MB", monthly(log_bytes) / MILLION, 0.53 / 1e3),
        ("alarms, of one metric each", alarm_count as f64, 0.10),
        ("custom metrics", CUSTOM_METRICS, 0.30),
        ("SSM secrets, decrypted by KMS", secret_reads, 0.03 / 10_000.0),
    ];
    let total: f64 = line_items.iter().map(|(_, count, price)| count * price).sum();
    let label = "Monthly bill: 600 environments, 200 sources, 500 promotions a day";
    report::print_check(label, "Under $5", format!("${total:.2}"), total < 5.0);
    println!("\n| Each month | Count | Cost |\n|---|---|---|");
    for (line_item, count, price) in line_items {
        println!("| {line_item} | {count:.0} | ${:.2} |", count * price);
    }
    let secrets_manager_cost = SECRETS.len() as f64 * 0.40 + secret_reads * 0.05 / 10_000.0;
    println!(
        "| Secrets Manager, only if chosen over SSM; not in the total | 3 | ${secrets_manager_cost:.2} |"
    );
    println!("| A NAT gateway, only for a private network; not in the total | 1 | about $33 |");
}

/// Runs the scheduler every minute, and pushes a release every eighth, up to `release_count`.
async fn simulate_minutes(harness: &mut TestHarness, minutes: usize, release_count: usize) {
    let mut tick_time = harness.services.clock.now();
    for minute in 0..minutes {
        harness
            .meter
            .meter_invocation(128.0, harness.engine.run_schedule(tick_time, CADENCE))
            .await
            .unwrap();
        if minute % 8 == 0 && minute / 8 < release_count {
            harness.push_image(fastrand::usize(..SOURCE_COUNT)).await;
        }
        tick_time += CADENCE.tick;
        harness.advance_time_to(tick_time).await;
    }
}
