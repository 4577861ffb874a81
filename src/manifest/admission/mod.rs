//! Semantic validation of resources, individually and against the stored resources.
//!
//! Problems are reported only on the input: a conflict that involves only stored resources does
//! not fail an `apply`.

mod access;
mod artifact_flow;
mod connection_index;
mod mechanisms;
mod operations;
mod ownership;
mod parts;
mod pipeline;
mod subscriptions;
mod terraform;
#[cfg(test)]
mod tests;
mod verification;
mod warnings;

use std::fmt::Display;

use self::{connection_index::ConnectionIndex, pipeline::Pipelines};
use super::{MAX_RESOURCE_BYTES, Manifests, Problems, format_resource_size_error};
use crate::model::{Problem, Resource, quote_value};

/// Subscriptions or upstream environments of one environment.
pub const MAX_SUBSCRIPTIONS: usize = 20;
/// Branches that one environment writes in one stage.
pub const MAX_BRANCHES: usize = 10;
/// Argo CD applications of one environment, in one stage.
pub const MAX_APPS: usize = 20;

/// Bounded because every `apply` reads and validates all environments.
pub const MAX_ENVIRONMENTS: usize = 10_000;
/// As JSON. An environment's unfinished promotions share one item with two copies of its spec.
const MAX_PROMOTION_BYTES: usize = 4 << 10;

/// Validates `manifests` against `stored`, in which they replace the resources with the same ID.
/// On success, returns notes about missing configuration that promotions need.
pub fn check_manifests(
    manifests: &Manifests,
    stored: &[Resource],
) -> Result<Vec<String>, Vec<Problem>> {
    let retained = stored.iter().filter(|resource| !manifests.contains(&resource.get_id()));
    let resources: Vec<&Resource> = retained.chain(manifests.resources()).collect();
    let mut collector = ProblemCollector { manifests, problems: Problems::default() };

    for resource in manifests.resources() {
        check_resource(&mut collector.open_report(resource));
    }
    let mut environments = resources.iter().filter(|r| matches!(r, Resource::Environment(_)));
    if let Some(first_over_limit) =
        environments.nth(MAX_ENVIRONMENTS).filter(|r| collector.is_input(r))
    {
        let message = format!("there are too many environments; the limit is {MAX_ENVIRONMENTS}");
        collector.open_report(first_over_limit).add_problem("", message);
    }
    let connection_index = ConnectionIndex::new(&resources);
    let pipelines = Pipelines::new(&resources, &mut collector);
    artifact_flow::check_artifact_flow(&pipelines, &mut collector);
    ownership::check_ownership(&resources, &pipelines, &connection_index, &mut collector);
    operations::check_policies(&resources, &pipelines, &mut collector);
    collector.problems.into_result(())?;
    Ok(warnings::collect_notes(manifests, &resources, &pipelines, &connection_index))
}

fn check_resource(report: &mut ResourceReport) {
    let resource = report.resource;
    let json_size = serde_json::to_vec(resource).map_or(usize::MAX, |json| json.len());
    if json_size > MAX_RESOURCE_BYTES {
        return report.add_problem("", format_resource_size_error());
    }
    check_labels(report);
    match resource {
        Resource::Environment(environment) => {
            subscriptions::check_subscriptions(environment, report);
            let spec = &environment.spec;
            let parts = parts::expand_parts(environment);
            parts::check_instances(&spec.promotion_mechanisms, &parts, report);
            parts::check_placeholders(&parts, report);
            mechanisms::check_mechanisms(&spec.promotion_mechanisms, &parts, report);
            verification::check_verification(spec, &parts, report);
        }
        Resource::Connection(connection) => access::check_connection(connection, report),
        Resource::Receiver(receiver) => {
            access::check_secret(&receiver.spec.secret, "spec.secret", report);
        }
        Resource::Group(group) => access::check_group(group, report),
        Resource::Freeze(freeze) => operations::check_freeze(freeze, report),
        Resource::Notifier(notifier) => operations::check_notifier(notifier, report),
        Resource::PromotionPolicy(policy) => {
            access::check_policy(policy, report);
            operations::check_gates(policy, report);
        }
        Resource::Promotion(promotion) => {
            if json_size > MAX_PROMOTION_BYTES {
                let limit = format!("a Promotion can be at most {} KB", MAX_PROMOTION_BYTES >> 10);
                report.add_problem(
                    "metadata",
                    format!("{limit}; shorten its labels and annotations"),
                );
            }
            let state = &promotion.spec.state;
            let is_hex = state.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'));
            if !is_hex || !(1..=64).contains(&state.len()) {
                report.add_problem(
                    "spec.state",
                    "is not a state ID; `towpath get states` lists them",
                );
            }
        }
    }
}

/// Applies Kubernetes' label rules, which exclude the characters of the selector syntax.
fn check_labels(report: &mut ResourceReport) {
    let is_valid_segment = |text: &str| {
        let is_alphanumeric = |c: char| c.is_ascii_alphanumeric();
        text.len() <= 63
            && text.starts_with(is_alphanumeric)
            && text.ends_with(is_alphanumeric)
            && text.chars().all(|c| is_alphanumeric(c) || "-_.".contains(c))
    };
    for (key, value) in report.resource.labels() {
        let is_valid_key = match key.split_once('/') {
            Some((prefix, name)) => {
                prefix.parse::<crate::model::Name>().is_ok() && is_valid_segment(name)
            }
            None => is_valid_segment(key),
        };
        if !is_valid_key || !(value.is_empty() || is_valid_segment(value)) {
            let remedy = "give its name and value at most 63 letters, digits, '-', '_' and '.'";
            report.add_problem(
                "metadata.labels",
                format!("{} is not a valid label; {remedy}", quote_value(key)),
            );
        }
    }
}

struct ProblemCollector<'a> {
    manifests: &'a Manifests,
    problems: Problems,
}

impl<'a> ProblemCollector<'a> {
    fn is_input(&self, resource: &Resource) -> bool {
        self.manifests.contains(&resource.get_id())
    }

    fn open_report<'f>(&'f mut self, resource: &'f Resource) -> ResourceReport<'f> {
        ResourceReport { resource, manifests: self.manifests, problems: &mut self.problems }
    }
}

/// Collects the problems of one input resource.
struct ResourceReport<'a> {
    resource: &'a Resource,
    manifests: &'a Manifests,
    problems: &'a mut Problems,
}

impl ResourceReport<'_> {
    fn add_problem(&mut self, field: impl AsRef<str>, message: impl Display) {
        self.problems.push(self.manifests.build_problem(self.resource, field.as_ref(), message));
    }
}

/// Pairs each item of the list at `field` with its path, `field[index]`.
fn enumerate_with_paths<T>(field: impl Display, items: &[T]) -> impl Iterator<Item = (String, &T)> {
    items.iter().enumerate().map(move |(index, item)| (format!("{field}[{index}]"), item))
}

const SUBSCRIPTIONS_FIELD: &str = "spec.subscriptions";
const UPSTREAMS_FIELD: &str = "spec.subscriptions.upstreamEnvs";
const MECHANISMS_FIELD: &str = "spec.promotionMechanisms";
