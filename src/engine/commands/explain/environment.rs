//! Explains what happened, or would happen, to a state in one environment.

use super::{find_matching_states, gates::explain_gates};
use crate::{
    domain::{gates, planner},
    engine::commands::{
        context::CommandContext, error::CommandError, safeguards, state_selector::StateSelector,
    },
    model::{
        CurrentState, EnvironmentRecord, Finding, FindingStatus::*, Health, HealthStatus,
        Rejection, State, compute_fingerprint,
    },
    store::{keys, records::StateIndex},
};

const HISTORY_SEARCH_LIMIT: usize = 500;
/// Explains the actual or predicted outcome of `state` in one environment.
pub async fn explain_environment(
    context: &CommandContext<'_>,
    record: &EnvironmentRecord,
    state: &State,
    is_target: bool,
) -> Result<Vec<Finding>, CommandError> {
    let verified =
        keys::state_by_id_key(&StateIndex::Verified(record.environment_uid.clone()), &state.id);
    if !is_target && context.engine.store.get(&verified).await?.is_some() {
        return Ok(vec![Finding::new(&record.name, "health", Passed, "it was Healthy here")]);
    }
    let current = record.current.as_ref().filter(|current| current.state.id == state.id);
    let mut steps = safeguards::explain_preflight(context, record, state).await?;
    steps.extend(current.map_or_default(|_| safeguards::explain_rollout(record)));
    steps.extend(explain_promotion(context, record, state, is_target).await?);
    Ok(steps)
}

fn explain_current_state(
    record: &EnvironmentRecord,
    current: &CurrentState,
    is_target: bool,
) -> Vec<Finding> {
    let name = &record.name;
    let state = current.state.id.as_short();
    let finding =
        |check, finding_status, detail: String| Finding::new(name, check, finding_status, detail);
    let detail = format!("{} put it here at {:.0}", current.promotion, current.since);
    let mut steps = vec![finding("promotion", Passed, detail)];
    let promote_command = format!("towpath promote {name} --state {state}");
    let failure = record
        .get_failure(&current.state)
        .map(|reason| finding("promotion", Stopped, reason.clone()));
    let mechanisms = compute_fingerprint(&record.spec.promotion_mechanisms);
    if let Some(failure) = failure {
        steps.push(failure.with_remedy(format!("correct that, then towpath retry {name}")));
    } else if is_target
        && current
            .mechanisms_fingerprint
            .as_ref()
            .is_some_and(|applied_fingerprint| *applied_fingerprint != mechanisms)
    {
        let reason = "the mechanisms were edited since, and the edit is not written yet";
        steps.push(finding("promotion", Stopped, reason.into()).with_remedy(promote_command));
    }
    let unreported =
        record.spec.get_checks().iter().find(|check| !current.reports.contains_key(check));
    steps.extend(current.state.health.iter().map(|Health { status, issues }| match status {
        HealthStatus::Healthy => finding("health", Passed, "it is current and Healthy".into()),
        _ => {
            let finding_status =
                if is_target && !record.spec.has_health_checks() { Noted } else { Stopped };
            let remedy = unreported.filter(|_| *status == HealthStatus::Progressing);
            Finding {
                remedy: remedy.map(|check| {
                    format!("towpath report {name} --state {state} --check {check} --pass")
                }),
                ..finding(
                    "health",
                    finding_status,
                    format!("it is current and {status:?}: {}", issues.join("; ")),
                )
            }
        }
    }));
    steps
}

/// Explains the promotion of `state`, its health, or what prevents its promotion.
async fn explain_promotion(
    context: &CommandContext<'_>,
    record: &EnvironmentRecord,
    state: &State,
    is_target: bool,
) -> Result<Vec<Finding>, CommandError> {
    let engine = context.engine;
    let name = &record.name;
    let finding =
        |check, finding_status, detail: String| Finding::new(name, check, finding_status, detail);
    if let Some(promotion) =
        record.iter_unfinished_promotions().find(|promotion| promotion.state.id == state.id)
    {
        let active = record.iter_unfinished_promotions().next().unwrap_or(promotion);
        let reason = gates::format_parenthetical(&promotion.status.error);
        return Ok(vec![finding(
            "promotion",
            Stopped,
            format!("{}{reason}", planner::describe_progress(active)),
        )]);
    }
    let state_record = engine.load_state_record(record, &state.id).await?;
    if let Some(current) = record.current.as_ref().filter(|current| current.state.id == state.id) {
        let mut steps = explain_current_state(record, current, is_target);
        steps.extend(state_record.rejection.map(|rejection| {
            let detail = format!("it is not offered downstream because {rejection}");
            finding("rejection", if is_target { Noted } else { Stopped }, detail)
                .with_remedy(gates::format_promote_command(name, state))
        }));
        return Ok(steps);
    }
    let Some(selected) =
        find_matching_states(context, record, StateSelector::State(state.id.as_str())).await?.pop()
    else {
        return Ok(vec![finding(
            "upstream",
            Stopped,
            "no upstream environment has verified it".into(),
        )]);
    };
    if let Some(rejection @ (Rejection::RolledBack | Rejection::Reverted)) =
        state_record.rejection.as_ref().filter(|_| !is_target)
    {
        let remedy = gates::format_promote_command(name, state);
        return Ok(vec![finding("rejection", Stopped, rejection.to_string()).with_remedy(remedy)]);
    }
    if selected.is_from_history && !is_target {
        let history = engine
            .store
            .query_first(&keys::history_range(record.get_history_uid()), HISTORY_SEARCH_LIMIT)
            .await?;
        let last_health = history
            .into_iter()
            .find(|history_record| history_record.entry.state.id == state.id)
            .and_then(|history_record| history_record.entry.state.health);
        if let Some(Health { status, issues }) = last_health {
            return Ok(vec![finding(
                "health",
                Stopped,
                format!("it was {status:?} when it was replaced: {}", issues.join("; ")),
            )]);
        }
    }
    let mut steps = Vec::from_iter(
        selected
            .is_from_history
            .then(|| finding("history", Noted, "it ran here, and was replaced".into())),
    );
    steps.extend(record.failure.iter().map(|reason| {
        match record.get_failure(state) {
            Some(_) => finding("promotion", Stopped, reason.clone())
                .with_remedy(format!("correct that, then towpath retry {name}")),
            None => finding("promotion", Noted, reason.clone()),
        }
    }));
    steps.extend(explain_gates(context, record, &selected, &state_record).await?);
    Ok(steps)
}
