//! Explains how a version is discovered: its webhook and its selection.

use jiff::SignedDuration;

use super::version::read_matching_tags;
use crate::{
    domain::{
        deliveries::{DiscoveryTrigger, find_trigger},
        planner,
    },
    engine::commands::{context::CommandContext, error::CommandError, find_closest_matches},
    model::{
        Artifact, Delivery, EnvName, EnvironmentRecord, Finding, FindingStatus::*, SourceId, State,
        SubscriptionTags,
    },
    store::keys,
};

const DELIVERY_SEARCH_LIMIT: usize = 500;
const DELIVERY_RETENTION: SignedDuration = SignedDuration::from_hours(7 * 24);
const DELIVERIES_COMMAND: &str = "towpath get deliveries";
const MAX_SUGGESTIONS: usize = 5;

/// Reports the webhook of each artifact of `state`, or without a state, that of `version`.
pub async fn explain_webhooks(
    context: &CommandContext<'_>,
    root: &EnvironmentRecord,
    state: Option<&State>,
    version: Option<&str>,
) -> Result<Vec<Finding>, CommandError> {
    let deliveries =
        context.engine.store.query_first(&keys::delivery_range(), DELIVERY_SEARCH_LIMIT).await?;
    let name = &root.name;
    let Some(state) = state else {
        let subscriptions = root.spec.get_repo_subscriptions();
        return Ok((subscriptions.iter())
            .map(|s| explain_source_webhook(name, &deliveries, &s.get_source_id(), version))
            .collect());
    };
    let searched_since = (deliveries.get(DELIVERY_SEARCH_LIMIT - 1))
        .map_or(context.engine.now() - DELIVERY_RETENTION, |oldest| oldest.received_at);
    let repos = root.spec.subscriptions.repos.as_ref();
    let quiet_period = repos.and_then(|repos| repos.quiet_period).map_or_default(|span| span.0);
    let explain_artifact = |artifact: Artifact| {
        let release = format!("{} {}", artifact.get_short_name(), artifact.get_version());
        let detail = match find_trigger(&deliveries, &artifact, state.first_seen, quiet_period) {
            DiscoveryTrigger::Webhook(delivery) => {
                let detail = format!("the one for {release} {}", describe_delivery(delivery));
                return Finding::new(name, "webhook", Passed, detail);
            }
            DiscoveryTrigger::LateWebhook(delivery) => format!(
                "{release} was found by the poll before its webhook, which {}",
                describe_delivery(delivery)
            ),
            DiscoveryTrigger::Poll if state.first_seen < searched_since => {
                format!("{release} is older than the deliveries that were searched")
            }
            DiscoveryTrigger::Poll => {
                format!("no recent one names {release}; it was found by the poll or another read")
            }
        };
        Finding::new(name, "webhook", Noted, detail).with_remedy(DELIVERIES_COMMAND)
    };
    Ok(state.iter_artifacts().map(explain_artifact).collect())
}

fn explain_source_webhook(
    name: &EnvName,
    deliveries: &[Delivery],
    source: &SourceId,
    version: Option<&str>,
) -> Finding {
    let location = source.get_location();
    let subject =
        version.map_or(location.to_owned(), |version| format!("{location} {version:.128}"));
    let source = source.to_string();
    let is_match = |delivery: &&Delivery| {
        delivery.matched.contains(&source)
            && version.is_none_or(|version| {
                delivery.versions.iter().any(|pushed| is_same_version(&pushed.version, version))
            })
    };
    match deliveries.iter().find(is_match) {
        Some(delivery) => {
            let detail = format!("the last for {subject} {}", describe_delivery(delivery));
            Finding::new(name, "webhook", Passed, detail)
        }
        None => {
            let detail = format!("no recent one names {subject}, so it waits for the poll");
            Finding::new(name, "webhook", Noted, detail).with_remedy(DELIVERIES_COMMAND)
        }
    }
}

fn describe_delivery(delivery: &Delivery) -> String {
    format!("came at {:.0}: {}", delivery.received_at, delivery.event)
}

fn is_same_version(tag: &str, version: &str) -> bool {
    tag.trim_start_matches('v') == version.trim_start_matches('v')
}

/// Queries the sources only for a version that no state contains.
pub async fn explain_selection(
    context: &CommandContext<'_>,
    root: &EnvironmentRecord,
    state: Option<&State>,
    version: Option<&str>,
) -> Result<Vec<Finding>, CommandError> {
    let name = &root.name;
    let finding =
        |check, finding_status, detail: String| Finding::new(name, check, finding_status, detail);
    let discovery_messages = root.discovery.errors.iter().chain(&root.discovery.notes);
    if let Some(state) = state {
        let selection_finding = finding(
            "selection",
            Passed,
            format!("state {} was first seen at {:.0}", state.id.as_short(), state.first_seen),
        );
        return Ok([selection_finding]
            .into_iter()
            .chain(discovery_messages.map(|note| finding("selection", Noted, note.clone())))
            .collect());
    }
    let mut steps = Vec::new();
    if let Some(version) = version {
        let (subscriptions, version) = read_matching_tags(context, root, version).await?;
        let listed = subscriptions.iter().find_map(|tags| {
            Some((tags, tags.candidates.iter().find(|c| is_same_version(&c.tag, version))?))
        });
        let Some((tags, candidate)) = listed else {
            return Ok(subscriptions
                .iter()
                .map(|tags| explain_missing_version(name, tags, version))
                .collect());
        };
        steps.push(finding("registry", Passed, format!("{} has it", tags.source)));
        steps.extend(tags.notes.iter().map(|note| finding("selection", Noted, note.clone())));
        if !candidate.selected {
            let remedy = candidate.remedy.clone().unwrap_or_else(|| format!("towpath tags {name}"));
            steps.push(finding("selection", Stopped, candidate.reason.clone()).with_remedy(remedy));
            return Ok(steps);
        }
    }
    steps.extend(root.discovery.errors.iter().map(|error| {
        finding("registry", Stopped, error.clone()).with_remedy(format!("towpath tags {name}"))
    }));
    steps.push(match planner::find_discovery_wait(root) {
        Some(reason) => finding("selection", Stopped, reason.to_string()),
        _ => finding(
            "selection",
            Stopped,
            "it would be selected, but the source has not been read since".into(),
        )
        .with_remedy(format!("towpath refresh {name}")),
    });
    Ok(steps)
}

fn explain_missing_version(name: &EnvName, tags: &SubscriptionTags, version: &str) -> Finding {
    let closest_tags = find_closest_matches(
        version,
        tags.candidates.iter().map(|candidate| candidate.tag.clone()),
        MAX_SUGGESTIONS,
    );
    let detail = match &tags.error {
        Some(error) if closest_tags.is_empty() => error.clone(),
        _ => {
            format!("{} does not have it; the nearest are {}", tags.source, closest_tags.join(", "))
        }
    };
    Finding::new(name, "registry", Stopped, detail).with_remedy(format!("towpath tags {name}"))
}
