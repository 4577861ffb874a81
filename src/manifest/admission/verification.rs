//! Validates an environment's `verification` and `preflight`.

use super::{ResourceReport, enumerate_with_paths};
use crate::{
    domain::waits::WORKLOAD_KINDS,
    model::{EnvironmentSpec, Part, WaitFor},
};

const MAX_CHECKS: usize = 20;
const MAX_WAITS: usize = 20;
/// Conditions and fields of one wait.
const MAX_PREDICATES: usize = 20;
/// The total for all instances. Every health assessment reads each object.
const MAX_OBJECTS: usize = 200;
const WAIT_FOR_FIELD: &str = "spec.verification.waitFor";
const ASSUME_HEALTHY_FIELD: &str = "spec.verification.assumeHealthy";

pub(super) fn check_verification(
    spec: &EnvironmentSpec,
    parts: &[Part],
    report: &mut ResourceReport,
) {
    if spec.get_checks().len() > MAX_CHECKS {
        report.add_problem(
            "spec.verification.checks",
            format!("has {} checks, and the limit is {MAX_CHECKS}", spec.get_checks().len()),
        );
    }
    if spec.assumes_healthy() && spec.has_health_checks() {
        report.add_problem(
            ASSUME_HEALTHY_FIELD,
            "has no effect with an Argo CD application or a check; remove it",
        );
    }
    if spec.preflight.is_some() && !spec.has_applications() {
        report.add_problem("spec.preflight", "has nothing to compare with; add argoCDAppUpdates");
    }
    if let Some(timeout) = spec.verification.as_ref().and_then(|v| v.timeout) {
        let field = "spec.verification.timeout";
        if spec.get_waits().is_empty() && !spec.promotion_mechanisms.is_staged() {
            report.add_problem(field, "has no effect without waitFor or instances; remove it");
        } else if timeout.0.is_zero() {
            report.add_problem(field, "must be greater than 0, like 10m");
        }
    }
    if spec.get_waits().len() > MAX_WAITS {
        return report.add_problem(
            WAIT_FOR_FIELD,
            format!("has {} entries, and the limit is {MAX_WAITS}", spec.get_waits().len()),
        );
    }
    for (field, wait) in enumerate_with_paths(WAIT_FOR_FIELD, spec.get_waits()) {
        check_wait(&field, wait, parts, report);
    }
    let object_count: usize =
        parts.iter().map(|part| part.resolve_waits(spec.get_waits()).len()).sum();
    if object_count > MAX_OBJECTS {
        report.add_problem(
            WAIT_FOR_FIELD,
            format!("expands to {object_count} objects, and the limit is {MAX_OBJECTS}"),
        );
    }
    check_terraform(spec, parts, report);
}

fn check_wait(field: &str, wait: &WaitFor, parts: &[Part], report: &mut ResourceReport) {
    match wait.conditions.len() + wait.fields.len() {
        0 if !wait.rollout => {
            report.add_problem(field, "waits for nothing; add rollout, conditions or fields")
        }
        ..=MAX_PREDICATES => {}
        _ => report
            .add_problem(field, format!("can have at most {MAX_PREDICATES} conditions and fields")),
    }
    let supports_rollout =
        wait.api_version.get_group() == "apps" && WORKLOAD_KINDS.contains(&wait.kind.as_str());
    if !wait.kind.as_str().starts_with(|c: char| c.is_ascii_uppercase()) {
        report.add_problem(
            format!("{field}.kind"),
            "must be spelled as in the object's manifest, like Deployment",
        );
    } else if wait.rollout && !supports_rollout {
        let message = format!(
            "applies only to {} of apps/v1; use conditions or fields",
            WORKLOAD_KINDS.join(", ")
        );
        report.add_problem(format!("{field}.rollout"), message);
    }
    let expanded_waits: Vec<_> =
        parts.iter().flat_map(|part| part.resolve_waits(std::slice::from_ref(wait))).collect();
    if expanded_waits.is_empty() && !parts.is_empty() {
        let apps = parts.iter().flat_map(|part| &part.mechanisms.app_updates);
        let app_names: Vec<_> = apps.take(5).map(|app| app.app_name.as_str()).collect();
        let message =
            format!("is not among this environment's argoCDAppUpdates: [{}]", app_names.join(", "));
        report.add_problem(format!("{field}.appName"), message);
    }
    if let Some(invalid) = expanded_waits.into_iter().find_map(|(_, wait)| wait.err()) {
        report.add_problem(field, invalid);
    }
}

/// towpath does not run Terraform, so health requires a check or wait that observes the result.
fn check_terraform(spec: &EnvironmentSpec, parts: &[Part], report: &mut ResourceReport) {
    let has_modules = |part: &&Part| part.mechanisms.has_modules();
    if parts.iter().filter(has_modules).all(|part| !part.resolve_waits(spec.get_waits()).is_empty())
    {
        return;
    }
    // A report applies to the whole environment, so it cannot gate a single stage.
    if spec.promotion_mechanisms.is_staged() {
        let message = "needs an entry for each of prereqs and instanced that has Terraform modules, to detect when they are applied";
        return report.add_problem(WAIT_FOR_FIELD, message);
    }
    if !spec.get_checks().is_empty() {
        return;
    }
    let message = "would mark a Terraform module as healthy although it may never be applied; \
               add verification.checks or verification.waitFor";
    if spec.assumes_healthy() {
        report.add_problem(ASSUME_HEALTHY_FIELD, format!("{message} instead"));
    } else if spec.has_applications() {
        report.add_problem(
            "spec.promotionMechanisms",
            format!("has applications whose health {message}"),
        );
    }
}
