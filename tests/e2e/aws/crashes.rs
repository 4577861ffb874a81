//! Kills the workers with SIGKILL during webhook deliveries.

use std::{collections::BTreeSet, time::Duration};

use futures::future::join_all;
use jiff::{SignedDuration, Timestamp};

use super::{
    fixture::{
        AUTO_PROMOTION_POLICY, AwsFixture, build_environment, build_image_subscription,
        build_kustomize_update,
    },
    stack::{Stack, wait_until},
};

const ENVIRONMENT_NAMES: [&str; 4] = ["api", "cart", "search", "web"];
const WORKERS: [&str; 2] = ["Reconcile", "Promote"];
const KILLS_PER_WORKER: usize = 3;

#[tokio::test(flavor = "multi_thread")]
async fn killing_workers_loses_no_acknowledged_webhook() {
    let mut template = Stack::load_template("60");
    for id in WORKERS {
        // The function timeout is also the duration of a killed worker's lease.
        template.json["Resources"][id]["Properties"]["Timeout"] = 12.into();
    }
    let fixture = AwsFixture::start(template, &ENVIRONMENT_NAMES).await;
    let stack = &fixture.stack;

    let manifests = ENVIRONMENT_NAMES.map(|name| {
        build_environment(
            name,
            &build_image_subscription(name),
            &build_kustomize_update(name, name),
            AUTO_PROMOTION_POLICY,
        )
    });
    ENVIRONMENT_NAMES.iter().for_each(|name| drop(fixture.registry.publish_image(name, "latest")));
    fixture.apply_manifests(&manifests.concat()).await;
    // A poll would mask a lost webhook, so every tick uses a minute with no scheduled poll.
    let mut minute = Timestamp::UNIX_EPOCH;
    while stack.invoke_schedule(minute).await["polls"] != 0 {
        minute += SignedDuration::from_mins(1);
    }
    stack.start_workers();
    let schedule_loop = async {
        loop {
            tokio::time::sleep(Duration::from_secs(2)).await;
            stack.invoke_schedule(minute).await;
        }
    };

    let scenario = async {
        let mut random = fastrand::Rng::with_seed(6);
        let mut last_tag = String::new();
        for (round, id) in WORKERS.repeat(KILLS_PER_WORKER).into_iter().enumerate() {
            last_tag = format!("1.{round}.0");
            // Kill the worker a few AWS calls after these pushes, while a task is in progress.
            let kill_at_call_count = stack.list_calls(id).len() + random.usize(2..12);
            let kill_worker = async {
                while stack.list_calls(id).len() < kill_at_call_count {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
                stack.get_function(id).kill_active_sandboxes();
            };
            let pushes =
                join_all(ENVIRONMENT_NAMES.map(|name| fixture.push_image(name, &last_tag)));
            tokio::time::timeout(Duration::from_mins(6), async {
                tokio::join!(kill_worker, pushes)
            })
            .await
            .expect("timed out waiting for the worker's AWS calls");
        }
        for name in ENVIRONMENT_NAMES {
            let state = fixture.wait_until_promoted(name, &last_tag).await;
            let kustomization =
                fixture.repo.read_file("main", &format!("env/{name}/kustomization.yaml"));
            assert!(kustomization.contains(state["images"][0]["digest"].as_str().unwrap()));
        }
        let is_idle = async || {
            stack.scan_items().await.iter().all(|item| item.get("dueAt").is_none()).then_some(())
        };
        wait_until("no task is pending", is_idle).await;
    };
    tokio::select! {
        () = scenario => {}
        () = schedule_loop => {}
    }

    assert!(WORKERS.iter().all(|id| stack.get_function(id).get_kill_count() > 0));
    let trailers = fixture.list_promotion_trailers();
    assert_eq!(
        trailers.iter().collect::<BTreeSet<_>>().len(),
        trailers.len(),
        "duplicate promotion trailers"
    );
    fixture.repo.run_fsck();
    stack.assert_no_denials_or_leaks().await;
}
