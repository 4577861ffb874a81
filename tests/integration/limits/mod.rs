//! Items and transactions stay within DynamoDB's limits at any scale.
//! `TOWPATH_FULL_SIZE=1` runs the first two tests with 5,000 environments and 10,000 promotions.

pub mod spy;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
};

use fakes::argocd::{App, build_git_source};
use serde_json::{Value, json};

use crate::harness::{Backend, IMAGE, TestContext, minutes, samples::*};

#[derive(Debug, Clone, Default)]
pub struct PeakSizes {
    /// Size of the largest item in bytes, by partition key prefix.
    item_bytes: BTreeMap<String, usize>,
    action_count: usize,
}

impl PeakSizes {
    pub fn install(context: &mut TestContext) -> Arc<Mutex<Self>> {
        let peaks = Arc::new(Mutex::new(Self::default()));
        let shared_peaks = peaks.clone();
        spy::restart_with_observer(context, move |operation, body| {
            if matches!(operation, "PutItem" | "TransactWriteItems") {
                shared_peaks.lock().unwrap().record_request(&serde_json::from_str(body).unwrap());
            }
        });
        peaks
    }

    fn record_request(&mut self, request: &Value) {
        let actions = request["TransactItems"].as_array().map_or(&[][..], Vec::as_slice);
        self.action_count = self.action_count.max(actions.len());
        let puts = actions.iter().map(|action| &action["Put"]).chain([request]);
        for item in puts.filter_map(|put| put["Item"].as_object()) {
            let bytes =
                item.iter().map(|(name, value)| name.len() + get_attribute_text(value).len()).sum();
            let peak = self.item_bytes.entry(get_key_prefix(&item["pk"])).or_default();
            *peak = usize::max(*peak, bytes);
        }
    }

    pub fn assert_within(&self, kilobytes: usize) {
        println!("{self:?}");
        assert!(
            self.action_count <= 100
                && self.item_bytes.values().all(|bytes| *bytes < kilobytes * 1000)
        );
    }

    /// Allows 100 bytes for extra counter digits and fractional seconds in timestamps.
    fn assert_no_larger_than(&self, earlier: &Self) {
        for (kind, bytes) in &earlier.item_bytes {
            assert!(self.item_bytes[kind] <= bytes + 100, "{kind} grew: {earlier:?} to {self:?}");
        }
    }
}

fn get_attribute_text(attribute: &Value) -> &str {
    attribute["S"].as_str().or(attribute["N"].as_str()).unwrap()
}

fn get_key_prefix(partition: &Value) -> String {
    get_attribute_text(partition).split('#').next().unwrap().to_owned()
}

fn select_size(default_size: usize, full_size: usize) -> usize {
    if std::env::var_os("TOWPATH_FULL_SIZE").is_some() { full_size } else { default_size }
}

/// Releases to `count` environments. Half subscribe to the image, and half to the first one.
async fn run_fan_out(count: usize) -> PeakSizes {
    let mut context = TestContext::new(Backend::SmartHttp).await;
    let peaks = PeakSizes::install(&mut context);
    let names: Vec<_> = (0..count).map(|n| format!("e{n:04}")).collect();
    let paths: Vec<_> = names.iter().map(|name| format!("env/{name}/kustomization.yaml")).collect();
    let files: Vec<_> = paths.iter().map(|path| (&**path, KUSTOMIZATION)).collect();
    context.repo.commit("main", "Add environments", &files);
    let manifests = names.iter().enumerate().map(|(n, name)| {
        let source = if n % 2 == 0 { IMAGE_SUBSCRIPTION } else { &format_upstream(&names[0]) };
        format_auto_environment(&format!("shop/{name}"), source, &format_kustomize_update(name))
    });
    context.apply_manifests(&manifests.collect::<String>()).await;
    context.release_image("1.0.0").await;
    let updated_files = context.repo.run_git(&["grep", "-l", "1.0.0", "main"]);
    assert_eq!(updated_files.lines().count(), count);
    peaks.lock().unwrap().clone()
}

#[tokio::test]
async fn item_size_is_independent_of_environment_count() {
    let small_peaks = run_fan_out(4).await;
    let large_peaks = run_fan_out(select_size(110, 5000)).await;
    large_peaks.assert_within(10);
    large_peaks.assert_no_larger_than(&small_peaks);
}

#[tokio::test]
async fn item_size_is_independent_of_promotion_count() {
    let mut context = TestContext::new(Backend::SmartHttp).await;
    let peaks = PeakSizes::install(&mut context);
    let chart = json!({"repoURL": "charts.invalid", "chart": "shop", "targetRevision": "1.0.0"});
    context.argocd.add_deployed_app(App::new("argocd/test", chart).authorize("shop/test"));
    let parameter = "argoCDAppUpdates: [{appName: test, appNamespace: argocd, sourceUpdates: \
        [{repoURL: charts.invalid, chart: shop, helm: {images: [{image: $IMAGE, key: tag, value: Tag}]}}]}]";
    context
        .apply_manifests(&format_auto_environment("shop/test", IMAGE_SUBSCRIPTION, parameter))
        .await;

    let count = select_size(45, 10_000);
    let mut early_peaks = None;
    for n in 1..=count {
        context.push_image(&format!("1.0.{n}")).await;
        context.argocd.run_until_idle();
        context.drain_queue().await;
        context.clock.advance_to(context.clock.now() + minutes(1));
        context.registry.delete_tag(IMAGE, &format!("1.0.{n}"));
        // By now each bounded list is full.
        if n == 30 {
            early_peaks = Some(peaks.lock().unwrap().clone());
        }
    }
    let history =
        context.list_items(json!({"command": "history", "environment": "shop/test"})).await;
    assert_eq!(history.len(), count);
    let peaks = peaks.lock().unwrap();
    peaks.assert_within(10);
    peaks.assert_no_larger_than(&early_peaks.unwrap());
}

/// Binary-searches for the largest size below `upper_bound` that `apply` accepts.
async fn find_max_accepted_size(
    context: &TestContext,
    manifest: impl Fn(usize) -> String,
    upper_bound: usize,
) -> usize {
    let mut accepted = 1;
    let mut rejected = upper_bound;
    while rejected - accepted > 1 {
        let size = accepted.midpoint(rejected);
        let files =
            json!([{"name": "large.yaml", "text": context.expand_placeholders(&manifest(size))}]);
        match context
            .send_command(json!({"command": "apply", "files": files, "dryRun": true}))
            .await
        {
            Ok(_) => accepted = size,
            Err(_) => rejected = size,
        }
    }
    assert!(rejected < upper_bound, "apply accepted every size below {upper_bound}");
    accepted
}

#[tokio::test]
async fn largest_spec_and_states_fit_with_full_queue() {
    let mut context = TestContext::new(Backend::SmartHttp).await;
    let peaks = PeakSizes::install(&mut context);
    let pad = |prefix: &str, length: usize| format!("{prefix:x<length$}");
    let namespace = pad("shop", 253);
    let name = pad("test", 253);
    let environment = format!("{namespace}/{name}");
    let images = |prefix: &str| -> Vec<_> {
        // The first name is short, so that many keys that reference it fit in the spec.
        (0..20).map(|n| pad(&format!("{prefix}{n}"), if n == 0 { 0 } else { 235 })).collect()
    };
    let apps =
        |prefix: &str| -> Vec<_> { (0..20).map(|n| pad(&format!("{prefix}{n}"), 253)).collect() };
    let manifest = |prefix: &str, key_count: usize| {
        let repos = images(prefix).into_iter().map(|image| format!("$REGISTRY/{image}"));
        let repos: Vec<_> =
            repos.map(|url| json!({"repoURL": url, "updateStrategy": "Name"})).collect();
        let branches = (0..10).map(|branch| {
            let key = |n| json!({"image": repos[0]["repoURL"], "valuesFilePath": format!("v{branch}"), "key": format!("k{n}"), "value": "Tag"});
            let helm = json!({"images": (0..key_count).map(key).collect::<Vec<_>>()});
            json!({"repoURL": "$REPO", "writeBranch": pad(&format!("b{branch}"), 240), "helm": helm})
        });
        let syncs =
            apps(prefix).into_iter().map(|app| json!({"appName": app, "appNamespace": "argocd"}));
        let mechanisms = json!({
            "gitRepoUpdates": branches.collect::<Vec<_>>(),
            "argoCDAppUpdates": syncs.collect::<Vec<_>>(),
        });
        let spec = json!({"subscriptions": {"repos": {"images": repos}}, "promotionMechanisms": mechanisms});
        format_resource("Environment", &environment, &spec.to_string())
    };
    let values: String = (0..100).map(|n| format!("k{n}: none\n")).collect();
    let paths: Vec<_> = (0..10).map(|branch| format!("v{branch}")).collect();
    context.repo.commit("main", "Values", &Vec::from_iter(paths.iter().map(|p| (&**p, &*values))));
    for app in apps("a") {
        let source = build_git_source(&context.repo.url(), "main", "env/test");
        context
            .argocd
            .add_deployed_app(App::new(&format!("argocd/{app}"), source).authorize(&environment));
    }
    for image in images("a") {
        context.registry.publish_image(&image, &pad("0", 128));
    }
    let key_count =
        find_max_accepted_size(&context, |key_count| manifest("a", key_count), 64).await;
    context.apply_manifests(&manifest("a", key_count)).await;
    for n in 1..=7 {
        context.registry.publish_image("a0", &pad(&n.to_string(), 128));
        context.send_registry_webhook("a0", &pad(&n.to_string(), 128)).await;
        context.drain_queue().await;
    }

    let states = context.get_status(&environment).await.available_states;
    let promotion = |n: usize, padding: usize| {
        let name = pad(&format!("p{n}"), 253);
        let metadata = json!({"namespace": namespace, "name": name, "annotations": {"note": pad("", padding)}});
        let spec = json!({"environment": pad("test", 253), "state": states[6 - n].id});
        json!({"apiVersion": "towpath/v1alpha1", "kind": "Promotion", "metadata": metadata, "spec": spec}).to_string()
    };
    let padding = find_max_accepted_size(&context, |bytes| promotion(0, bytes), 1 << 16).await;
    for n in 0..7 {
        context.apply_manifests(&promotion(n, padding)).await;
        match n {
            0 => context.run_pending_tasks().await,
            1 => {
                // This promotion stays in progress while every source returns an error.
                context
                    .drain_queue_except(|message| {
                        format!("{message:?}").contains("SyncApplications(")
                    })
                    .await;
                context.registry.server().fail_when(|_| Some(fakes::HttpFault::Status(404)));
                context
                    .send_command(json!({"command": "refresh", "environment": environment}))
                    .await
                    .unwrap();
                context
                    .drain_queue_except(|message| {
                        format!("{message:?}").contains("SyncApplications(")
                    })
                    .await;
            }
            _ => {}
        }
    }
    let status = context.get_status(&environment).await;
    // One promotion is running, and the queue is full.
    assert_eq!((status.promotions.len(), status.history.len()), (6, 2), "{:?}", status.error);

    // The largest transactions: every source and application is replaced, and then all is deleted.
    context.apply_manifests(&manifest("b", key_count)).await;
    let delete =
        json!({"command": "delete", "kind": "Environment", "namespace": namespace, "name": name});
    context.send_command(delete).await.unwrap();
    context.run_pending_tasks().await;
    assert_eq!(
        context.list_items(json!({"command": "list", "kind": "Environment"})).await.len(),
        0
    );
    peaks.lock().unwrap().assert_within(300);
}

#[tokio::test]
async fn ttl_is_set_only_on_transient_items() {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.release_image("1.0.0").await;
    context.release_image("1.1.0").await;
    let resume = json!({"command": "resume", "environment": "shop/test", "requestId": "one"});
    context.send_command(resume).await.unwrap();
    context.advance_time(minutes(70)).await;

    let scan = context.database.handle_request("Scan", r#"{"TableName": "towpath"}"#).1;
    let scan: Value = serde_json::from_str(&scan).unwrap();
    assert_eq!(scan["LastEvaluatedKey"], Value::Null);
    let mut lifetimes = BTreeSet::new();
    for item in scan["Items"].as_array().unwrap() {
        // Webhooks use a source's discovery task item to detect that the source has subscribers.
        let is_in_use = get_attribute_text(&item["pk"]).to_lowercase().contains("\"discover\"")
            || item.get("dueAt").is_some();
        let kind = if is_in_use { "task in use".to_owned() } else { get_key_prefix(&item["pk"]) };
        let seconds_remaining = |expires_at| {
            get_attribute_text(expires_at).parse::<i64>().unwrap() - context.clock.now().as_second()
        };
        lifetimes.insert((
            kind,
            item.get("expiresAt").map(|expires_at| seconds_remaining(expires_at) / 86_400 + 1),
        ));
    }
    let expiring = lifetimes.iter().filter_map(|(kind, days)| Some((&**kind, (*days)?)));
    assert_eq!(Vec::from_iter(expiring), [("deliveries", 7), ("receipt", 1), ("task", 30)]);
    for (kind, is_permanent) in [
        ("archive", true),
        ("promotions", true),
        ("audit", true),
        ("task", false),
        ("deliveries", false),
    ] {
        assert_eq!(lifetimes.contains(&(kind.to_owned(), None)), is_permanent, "{kind}");
    }
}
