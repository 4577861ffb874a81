//! Reports which environments a Freeze or Notifier applies to, so that one without effect is noticed.

use std::collections::HashMap;

use jiff::Timestamp;

use crate::model::{
    Coverage, Finding, FindingStatus::*, Freeze, Kind, Metadata, Notifier, Resource, Selector,
    SharedMetadata,
};

const SCOPE_REMEDY: &str = "correct its selector or namespace, or label the environments";

pub fn list_environments<'a>(
    resources: impl IntoIterator<Item = &'a Resource>,
) -> Vec<&'a Metadata> {
    let environments = resources.into_iter().filter_map(Resource::as_environment);
    environments.map(|environment| &environment.metadata).collect()
}

pub fn compute_coverage(
    metadata: &SharedMetadata,
    selector: Option<&Selector>,
    environments: &[&Metadata],
) -> Coverage {
    let mut names: Vec<_> = (environments.iter())
        .filter(|env| metadata.covers_environment(selector, &env.namespace, &env.labels))
        .map(|environment| environment.get_qualified_name())
        .collect();
    let environment_count = names.len();
    names.sort_unstable();
    names.truncate(Coverage::MAX_NAMES);
    Coverage { environment_count, environments: names }
}

pub fn check_freeze(
    Freeze { metadata, spec }: &Freeze,
    environments: &[&Metadata],
    now: Timestamp,
) -> Finding {
    let id = metadata.to_resource_id(Kind::Freeze);
    if spec.has_expired(now) {
        let detail = format!("covers no environment: it ended at {} {}", spec.to, spec.time_zone);
        return Finding::new(id, "coverage", Noted, detail)
            .with_remedy("correct `from` and `to`, or delete it");
    }
    check_coverage(Kind::Freeze, metadata, spec.selector.as_ref(), environments)
}

/// Returns a finding only if the Notifier covers no environment.
pub fn check_notifier(
    Notifier { metadata, spec }: &Notifier,
    environments: &[&Metadata],
) -> Option<Finding> {
    let finding = check_coverage(Kind::Notifier, metadata, spec.selector.as_ref(), environments);
    // Without a scope, only the absence of all environments makes the coverage empty.
    let has_scope = spec.selector.is_some() || metadata.namespace.is_some();
    (has_scope && finding.standing != Passed).then_some(finding)
}

fn check_coverage(
    kind: Kind,
    metadata: &SharedMetadata,
    selector: Option<&Selector>,
    environments: &[&Metadata],
) -> Finding {
    let id = metadata.to_resource_id(kind);
    let coverage = compute_coverage(metadata, selector, environments);
    if !coverage.is_empty() {
        return Finding::new(id, "coverage", Passed, format!("covers {coverage}"));
    }
    let namespace = metadata.namespace.as_ref().map_or_default(|name| format!(" in {name}"));
    let cause = selector.map_or("exists".to_owned(), |selector| format!("matches {selector}"));
    Finding::new(id, "coverage", Noted, format!("covers {coverage}: none{namespace} {cause}"))
        .with_remedy(SCOPE_REMEDY)
}

/// Returns the notes of an `apply` of `input`: what each Freeze in it covers, and which environments
/// a stored Freeze stops covering. `retained` is `stored` without the resources that `input` replaces.
pub fn list_apply_notes(
    input: &[&Resource],
    stored: &[Resource],
    retained: &[&Resource],
    now: Timestamp,
) -> Vec<String> {
    let environments = list_environments(retained.iter().chain(input).copied());
    let findings = input.iter().filter_map(|resource| match resource {
        Resource::Freeze(freeze) => Some(check_freeze(freeze, &environments, now)),
        Resource::Notifier(notifier) => check_notifier(notifier, &environments),
        _ => None,
    });
    let format_note = |Finding { subject, detail, remedy, .. }| {
        format!("{subject} {detail}{}", remedy.map_or_default(|remedy| format!("; {remedy}")))
    };
    let mut notes: Vec<_> = findings.map(format_note).collect();

    let updated: HashMap<_, _> = (list_environments(input.iter().copied()).into_iter())
        .map(|environment| ((&environment.namespace, &environment.name), environment))
        .collect();
    let stored_environments = list_environments(stored);
    for resource in retained {
        let Resource::Freeze(Freeze { metadata, spec }) = resource else { continue };
        let selector = spec.selector.as_ref();
        let is_uncovered_now = |old: &&Metadata| {
            (updated.get(&(&old.namespace, &old.name))).is_some_and(|new| {
                !metadata.covers_environment(selector, &new.namespace, &new.labels)
            })
        };
        let uncovered: Vec<_> =
            stored_environments.iter().copied().filter(is_uncovered_now).collect();
        let lost_coverage = compute_coverage(metadata, selector, &uncovered);
        if !lost_coverage.is_empty() && !spec.has_expired(now) {
            notes.push(format!("{} no longer covers {lost_coverage}", resource.get_id()));
        }
    }
    notes
}
