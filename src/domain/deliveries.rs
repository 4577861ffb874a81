//! Finds the webhook delivery that announced a version.

use jiff::{SignedDuration, Timestamp};

use super::selection::decode_oci_chart_version;
use crate::model::{Artifact, Delivery, PushedVersion};

/// The time allowed between a delivery and the discovery that it triggers.
const MAX_DISCOVERY_DELAY: SignedDuration = SignedDuration::from_mins(1);

#[derive(Debug, PartialEq)]
pub enum DiscoveryTrigger<'a> {
    /// The delivery names the version, or names none and directly precedes the discovery.
    Webhook(&'a Delivery),
    /// The delivery names the version, but arrived after the discovery.
    LateWebhook(&'a Delivery),
    /// No delivery announced the version.
    Poll,
}

/// `deliveries` is sorted newest first. `first_seen` is the time of a state with `artifact`, which
/// is derived `quiet_period` after the discovery.
pub fn find_trigger<'a>(
    deliveries: &'a [Delivery],
    artifact: &Artifact,
    first_seen: Timestamp,
    quiet_period: SignedDuration,
) -> DiscoveryTrigger<'a> {
    let location = artifact.get_location();
    let source = artifact.get_source_id().to_string();
    let is_own_version = |pushed: &PushedVersion| match artifact {
        _ if pushed.location != location => false,
        Artifact::Chart(_) => artifact.has_version(&decode_oci_chart_version(&pushed.version)),
        _ => artifact.has_version(&pushed.version),
    };
    let names_artifact = |delivery: &&Delivery| delivery.versions.iter().any(is_own_version);
    let is_unversioned_trigger = |delivery: &&Delivery| {
        delivery.versions.is_empty()
            && delivery.matched.contains(&source)
            && first_seen <= delivery.received_at + quiet_period + MAX_DISCOVERY_DELAY
    };
    let (later, earlier) =
        deliveries.split_at(deliveries.partition_point(|d| d.received_at > first_seen));
    if let Some(delivery) =
        earlier.iter().find(names_artifact).or_else(|| earlier.iter().find(is_unversioned_trigger))
    {
        return DiscoveryTrigger::Webhook(delivery);
    }
    later.iter().rfind(names_artifact).map_or(DiscoveryTrigger::Poll, DiscoveryTrigger::LateWebhook)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn delivery_without_version_counts_only_directly_before_discovery() {
        let chart =
            json!({"registryURL": "https://charts.example", "name": "api", "version": "1.0.0"});
        let artifact = Artifact::Chart(serde_json::from_value(chart).unwrap());
        let first_seen = Timestamp::from_second(1000).unwrap();
        for (received_second, quiet_seconds, is_trigger) in
            [(999, 0, true), (900, 0, false), (900, 90, true), (1001, 0, false)]
        {
            let deliveries = [Delivery {
                id: "1".into(),
                received_at: Timestamp::from_second(received_second).unwrap(),
                receiver: "ci".into(),
                event: "notice".into(),
                matched: vec![artifact.get_source_id().to_string()],
                unmatched: Vec::new(),
                versions: Vec::new(),
            }];
            let quiet_period = SignedDuration::from_secs(quiet_seconds);
            let expected = match is_trigger {
                true => DiscoveryTrigger::Webhook(&deliveries[0]),
                false => DiscoveryTrigger::Poll,
            };
            let trigger = find_trigger(&deliveries, &artifact, first_seen, quiet_period);
            assert_eq!(trigger, expected, "received at {received_second}");
        }
    }
}
