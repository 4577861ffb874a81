//! Validates a Freeze, a Notifier, and the gates of a policy.

use super::{ProblemCollector, ResourceReport, access::check_secret, pipeline::Pipelines};
use crate::model::{Channel, Environment, Freeze, Notifier, PromotionPolicy, Resource};

const MAX_APPROVALS: u8 = 10;
const MAX_REASON_BYTES: usize = 1000;

pub(super) fn check_freeze(Freeze { spec, .. }: &Freeze, report: &mut ResourceReport) {
    for (field, time) in [("spec.from", &spec.from), ("spec.to", &spec.to)] {
        time.find_year_error().into_iter().for_each(|error| report.add_problem(field, error));
    }
    spec.find_window_error().into_iter().for_each(|message| report.add_problem("spec.to", message));
    if spec.reason.as_ref().is_some_and(|reason| reason.len() > MAX_REASON_BYTES) {
        report.add_problem("spec.reason", format!("can be at most {MAX_REASON_BYTES} bytes"));
    }
}

pub(super) fn check_notifier(Notifier { spec, .. }: &Notifier, report: &mut ResourceReport) {
    match (spec.channel, &spec.url, &spec.url_secret) {
        (Channel::Slack, Some(_), _) => {
            report.add_problem("spec.url", "is a secret for Slack; store it, and give urlSecret")
        }
        (_, Some(_), Some(_)) => report.add_problem("spec", "has both url and urlSecret; keep one"),
        (_, None, None) => report.add_problem("spec", "needs url or urlSecret"),
        (_, Some(url), _) if url.http_url().is_none() => {
            report.add_problem("spec.url", "needs its scheme, as in https://example.com/hook")
        }
        _ => {}
    }
    match (spec.channel, &spec.signing_secret) {
        (Channel::Slack, Some(_)) => {
            report.add_problem("spec.signingSecret", "has no effect for Slack; remove it")
        }
        (Channel::Webhook, None) => report
            .add_problem("spec", "needs a signingSecret, so that the receiver can verify requests"),
        _ => {}
    }
    if spec.events.as_ref().is_some_and(Vec::is_empty) {
        report.add_problem(
            "spec.events",
            "is empty; list at least one event, or remove it to send all events",
        );
    }
    for (field, secret) in
        [("spec.urlSecret", &spec.url_secret), ("spec.signingSecret", &spec.signing_secret)]
    {
        secret.iter().for_each(|secret| check_secret(secret, field, report));
    }
}

pub(super) fn check_gates(policy: &PromotionPolicy, report: &mut ResourceReport) {
    if policy.approvals > MAX_APPROVALS {
        report.add_problem(
            "approvals",
            format!("is {}, and can be at most {MAX_APPROVALS}", policy.approvals),
        );
    }
    if policy.health_deadline.is_some() && !policy.auto_rollback {
        report.add_problem("healthDeadline", "has no effect without autoRollback: true");
    }
}

/// Rejects a gate that has no effect on its environment, whichever of the two is in the input.
pub(super) fn check_policies(
    resources: &[&Resource],
    pipelines: &Pipelines,
    collector: &mut ProblemCollector,
) {
    for &resource in resources {
        let Resource::PromotionPolicy(policy) = resource else { continue };
        let Some(node) = pipelines.get(&policy.get_environment()) else { continue };
        let Some((field, message)) = find_ineffective_gate(policy, node.environment) else {
            continue;
        };
        if collector.is_input(resource) {
            collector.open_report(resource).add_problem(field, message);
        } else if node.is_input {
            collector
                .open_report(node.resource)
                .add_problem("spec", format!("`{field}` of {} {message}", resource.get_id()));
        }
    }
}

fn find_ineffective_gate(
    policy: &PromotionPolicy,
    environment: &Environment,
) -> Option<(&'static str, String)> {
    let name = environment.get_name();
    let is_root = environment.spec.subscriptions.repos.is_some();
    let no_upstream = || format!("has no effect, as {name} has no upstream environment");
    match policy {
        PromotionPolicy { soak: Some(_), .. } if is_root => Some(("soak", no_upstream())),
        PromotionPolicy { upstreams: Some(_), .. } if is_root => Some(("upstreams", no_upstream())),
        PromotionPolicy { auto_rollback: true, .. } if !environment.spec.has_health_checks() => {
            Some(("autoRollback", format!("has no effect, as {name} has no health to check")))
        }
        _ => None,
    }
}
