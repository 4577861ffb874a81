//! `rollout: true`, by the rules of `kubectl rollout status`.

use serde_json::Value;

use super::{find_condition, to_progressing};
use crate::model::{
    Health,
    HealthStatus::{Unhealthy, Unknown},
};

/// The kinds in the `apps` group that have a rollout status.
pub const WORKLOAD_KINDS: [&str; 3] = ["Deployment", "DaemonSet", "StatefulSet"];

pub(super) fn assess_rollout(kind: &str, object: &Value) -> Health {
    let spec = &object["spec"];
    let status = &object["status"];
    if status["observedGeneration"].is_null() {
        return to_progressing("has not been seen by its controller yet");
    }
    let strategy = &spec["updateStrategy"];
    if let Some(strategy_type) = strategy["type"].as_str().filter(|kind| *kind != "RollingUpdate") {
        let reason = format!(
            "has the update strategy {strategy_type:.40}, so it does not roll out; wait for fields"
        );
        return Health::with_issue(Unknown, reason);
    }
    let progress = find_condition(object, "Progressing");
    if progress.is_some_and(|progress| progress["reason"] == "ProgressDeadlineExceeded") {
        return Health::with_issue(Unhealthy, "has exceeded its progress deadline");
    }

    // Kubernetes omits a count of zero.
    let count = |field: &str| status[field].as_i64().unwrap_or(0);
    let check_count = |field: &str, expected: i64, pod_status: &str| {
        (count(field) < expected)
            .then(|| format!("has {} of {expected} pods {pod_status}", count(field)))
    };
    let replicas = spec["replicas"].as_i64().unwrap_or(1);
    let updated_count = count("updatedReplicas");
    let issue = match kind {
        "Deployment" => check_count("updatedReplicas", replicas, "updated")
            .or_else(|| {
                let old_count = count("replicas") - updated_count;
                (old_count > 0).then(|| format!("has {old_count} old pods left"))
            })
            .or_else(|| check_count("availableReplicas", updated_count, "available")),
        "DaemonSet" => {
            let node_count = count("desiredNumberScheduled");
            check_count("updatedNumberScheduled", node_count, "updated")
                .or_else(|| check_count("numberAvailable", node_count, "available"))
        }
        _ => check_count("readyReplicas", replicas, "ready").or_else(
            || match &strategy["rollingUpdate"] {
                Value::Null => (status["updateRevision"] != status["currentRevision"])
                    .then(|| format!("has {updated_count} of {replicas} pods at its new revision")),
                rolling => {
                    let partition = rolling["partition"].as_i64().unwrap_or(0);
                    check_count("updatedReplicas", replicas - partition, "updated")
                }
            },
        ),
    };
    issue.map_or(Health::HEALTHY, to_progressing)
}
