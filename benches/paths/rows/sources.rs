//! Sources with many subscribers, deliveries or tags.

use futures::{StreamExt, stream};

use crate::{
    baseline,
    harness::TestHarness,
    installed, report,
    report::{compute_median, measure_duration},
    services::{FakeServices, HIGH_LATENCY, Host, LOOPBACK},
};

fn take_listing_count(services: &FakeServices) -> usize {
    let requests = services.registry.server().take_requests();
    requests.iter().filter(|line| line.contains("/tags/list") && !line.contains("last=")).count()
}

pub async fn measure_many_subscribers() {
    let mut harness = TestHarness::new(FakeServices::new(Host::start_plain().await, 0).await).await;
    harness.services.publish_image(0);
    harness
        .apply_manifests(
            (0..1_000).map(|n| harness.services.build_manual_environment(n, 0)).collect(),
        )
        .await;
    harness.run_pending_tasks().await;
    harness.push_image(0).await;
    harness.meter.take_usage();
    harness.push_image(0).await;
    let usage = harness.meter.take_usage();
    let call_count = usage.table_calls + usage.queue_calls;
    report::print_limit_check("Webhook answer, warm, 1000 subscribers", 3, "AWS calls", call_count);
    take_listing_count(&harness.services);
    harness.run_pending_tasks().await;
    let listing_count = take_listing_count(&harness.services);
    report::print_check(
        "One source with 1000 subscribers",
        "One listing",
        listing_count,
        listing_count == 1,
    );

    let services = &harness.services;
    let client = installed::build_http_client();
    let installation = installed::start_server(services);
    installation.apply_manifests(&services.build_manual_environment(0, 0));
    let deliveries = (0..1_000)
        .map(|_| installed::deliver_webhook(&client, &installation, services.publish_image(0).1));
    let results: Vec<bool> = stream::iter(deliveries).buffer_unordered(250).collect().await;
    let accepted = results.into_iter().filter(|accepted| *accepted).count();
    report::print_check(
        "1000 deliveries to `serve`, 250 at once",
        "All accepted",
        accepted,
        accepted == 1_000,
    );
}

/// Distinct versions in random order, all below those of [`FakeServices::allocate_version`].
pub fn generate_old_tags(count: usize) -> Vec<String> {
    let mut tags: Vec<_> = (0..count).map(|n| format!("0.{n}.{}", fastrand::u8(..))).collect();
    fastrand::shuffle(&mut tags);
    tags
}

pub async fn measure_many_tags() {
    const TAG_COUNT: usize = 10_000;
    let services = FakeServices::new(Host::start_plain().await, 1).await;
    services.registry.set_page_size(1_000);
    services
        .registry
        .publish_tags(&services.format_image_name(0), generate_old_tags(TAG_COUNT - 1));
    let (latest_version, _) = services.publish_image(0);
    let installation = installed::start_server(&services);
    installation.apply_manifests(&services.build_manual_environment(0, 0));
    installation.run_command("refresh shop/e0 --wait");
    for network in [LOOPBACK, HIGH_LATENCY] {
        services.set_network(network);
        let crane_duration = baseline::time_crane_ls(
            &services.registry.get_repo_url(&services.format_image_name(0)),
            TAG_COUNT,
        );
        take_listing_count(&services);
        let select_tag = || {
            assert!(installation.run_command("tags shop/e0 --limit 1").contains(&latest_version))
        };
        let measured = compute_median((0..5).map(|_| measure_duration(select_tag)));
        assert_eq!(take_listing_count(&services), 5, "expected one tag listing per trial");
        report::print_speedup_check(
            &format!("`towpath tags` among {TAG_COUNT}, {}", network.name),
            1.0,
            measured,
            crane_duration,
        );
    }
}
