//! The output of `explain` and `diff` for stages, waits, preflight and Terraform.

use super::{context::CommandContext, error::CommandError};
use crate::{
    model::{
        EnvironmentRecord, EnvironmentSpec, Finding, FindingStatus::*, HealthStatus, PartName,
        PartStatus, Phase, Promotion, State,
    },
    store::keys,
};

const PROMOTION_SEARCH_LIMIT: usize = 10;
const MAX_LISTED_STAGES: usize = 10;
const TERRAFORM_NOTE: &str = "towpath writes the Terraform files and applies nothing; a reported check or a wait says when they are";

/// Describes the behavior of a promotion that its diff does not show.
pub fn build_notes(spec: &EnvironmentSpec) -> Vec<String> {
    let mut notes = Vec::new();
    if spec.promotion_mechanisms.is_staged() {
        let stages = spec.promotion_mechanisms.get_stages();
        let mut names: Vec<_> =
            stages.iter().take(MAX_LISTED_STAGES).map(|s| PartName::format_list(s)).collect();
        names.extend(
            (stages.len() > names.len())
                .then(|| format!("{} more stages", stages.len() - MAX_LISTED_STAGES)),
        );
        notes.push(format!(
            "in stages, each once those before are Healthy: {}",
            names.join("; then ")
        ));
    }
    notes.extend(
        spec.get_waits()
            .iter()
            .map(|wait| format!("waits up to {} for {wait}", spec.get_timeout())),
    );
    notes.extend(spec.promotion_mechanisms.has_modules().then(|| TERRAFORM_NOTE.to_owned()));
    notes
}

/// Returns the preflight findings of the last promotion of `state`.
pub async fn explain_preflight(
    context: &CommandContext<'_>,
    record: &EnvironmentRecord,
    state: &State,
) -> Result<Vec<Finding>, CommandError> {
    if record.spec.preflight.is_none() {
        return Ok(Vec::new());
    }
    let ended = context
        .engine
        .store
        .query_first(&keys::environment_promotion_range(&record.name), PROMOTION_SEARCH_LIMIT)
        .await?;
    let mut promotions = record.iter_unfinished_promotions().rev().chain(&ended);
    Ok(promotions
        .find(|promotion| promotion.state.id == state.id)
        .map_or_default(build_preflight_findings))
}

fn build_preflight_findings(
    Promotion { environment, state, status, .. }: &Promotion,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    let promote_command = format!("towpath promote {environment} --state {}", state.id.as_short());
    for report in &status.preflight {
        let finding = |finding_status, detail: String| {
            Finding::new(
                environment,
                "preflight",
                finding_status,
                format!("{}: {detail}", report.app),
            )
        };
        findings.extend(report.problems.iter().map(|problem| {
            match status.phase {
                Phase::Failed if !status.preflight_overridden => finding(Stopped, problem.clone())
                    .with_remedy(format!("{promote_command} --override-preflight --reason WHY")),
                _ => finding(Noted, format!("overridden: {problem}")),
            }
        }));
        findings.extend(
            report
                .not_checked
                .iter()
                .map(|skipped_check| finding(Noted, format!("not checked: {skipped_check}"))),
        );
        if report.problems.is_empty() && report.action != crate::model::Action::NotChecked {
            findings.push(finding(
                Passed,
                format!("{}, with no problem in what was checked", report.action),
            ));
        }
    }
    findings
}

/// Reports the current state's health in each part, and the waits that it satisfied.
pub fn explain_rollout(record: &EnvironmentRecord) -> Vec<Finding> {
    let finding = |check, finding_status, detail: String| {
        Finding::new(&record.name, check, finding_status, detail)
    };
    let statuses = record.get_part_statuses();
    let mut findings = Vec::new();
    let filter_by_health = |health| -> Vec<_> {
        statuses.iter().filter(|part| part.health == health).map(PartStatus::get_name).collect()
    };
    let healthy = filter_by_health(Some(HealthStatus::Healthy));
    let unreached = filter_by_health(None);
    if !healthy.is_empty() {
        findings.push(finding(
            "rollout",
            Passed,
            format!("it is Healthy in {}", PartName::format_list(&healthy)),
        ));
    }
    for part in &statuses {
        if let Some(health) = part.health.filter(|health| *health != HealthStatus::Healthy) {
            let issue = part.issue.as_ref().map_or_default(|issue| format!(": {issue}"));
            findings.push(finding(
                "rollout",
                Noted,
                format!("it is {health:?} in {}{issue}", part.get_name()),
            ));
        }
    }
    if !unreached.is_empty() {
        findings.push(finding(
            "rollout",
            Noted,
            format!("it has not reached {}", PartName::format_list(&unreached)),
        ));
    }
    let health = record.get_current_state().and_then(|state| state.health.as_ref());
    if health.is_some_and(|health| health.status == HealthStatus::Healthy) {
        findings.extend(
            record.spec.get_waits().iter().map(|wait| finding("wait", Passed, wait.to_string())),
        );
    }
    findings.extend(
        record
            .spec
            .promotion_mechanisms
            .has_modules()
            .then(|| finding("terraform", Noted, TERRAFORM_NOTE.to_owned())),
    );
    findings
}
