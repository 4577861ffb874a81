//! Explains every gate between a state and an environment, with remedies that deploy that state.

use crate::{
    domain::{gates, gates::Candidate, ordering::iter_lowered_artifacts, planner},
    engine::{
        commands::{CommandContext, CommandError},
        promotion_creation::SelectedState,
    },
    model::{
        EnvironmentRecord, Finding,
        FindingStatus::{Noted, Passed, Stopped},
        Gate, State, StateRecord,
    },
};

pub async fn explain_gates(
    context: &CommandContext<'_>,
    record: &EnvironmentRecord,
    selected: &SelectedState,
    state_record: &StateRecord,
) -> Result<Vec<Finding>, CommandError> {
    let engine = context.engine;
    let rules = &context.settings.rules;
    let name = &record.name;
    let newest = engine.find_newest_state(record).await?;
    // Discovery skips a blocked release. Once unblocked, the highest one is the newest state again.
    let is_rediscovered = record.spec.subscriptions.repos.is_some()
        && rules.find_block(&selected.state).is_some()
        && newest.as_ref().is_none_or(|newest| {
            iter_lowered_artifacts(&selected.state, &newest.state).next().is_some()
                && iter_lowered_artifacts(&newest.state, &selected.state).next().is_none()
        });
    let first_seen = if is_rediscovered { engine.now() } else { selected.state.first_seen };
    let state = &State { first_seen, ..selected.state.clone() };
    let candidate = Candidate::new_automatic(state);
    let inputs = engine.load_gate_inputs(&[(record, candidate)]).await?.remove(0);
    let mut results = gates::evaluate_gates(record, rules, &candidate, &inputs, engine.now());

    let is_newest =
        is_rediscovered || newest.as_ref().is_some_and(|newest| newest.state.id == state.id);
    let mut resumed = engine.begin_update(record);
    resumed.clear_hold();
    let decision = engine.decide_promotion(&resumed.record, rules, newest).await?;
    let is_next = decision.next_state.as_ref().is_some_and(|next| next.state.id == state.id);
    let is_closed = |gates: &[Gate]| {
        results.iter().any(|(gate, result)| gates.contains(gate) && result.is_err())
    };
    let needs_user = is_closed(&[Gate::Order, Gate::Retry, Gate::Rejection, Gate::Policy])
        || (!is_next && !is_newest);

    // The caller's own approval does not count for a promotion that the caller requests.
    if needs_user {
        let requester = context.caller.get_approver_id();
        let manual = Candidate { requester: Some(&requester), ..candidate };
        let manual_results = gates::evaluate_gates(record, rules, &manual, &inputs, engine.now());
        let approvals = results.iter_mut().find(|(gate, _)| *gate == Gate::Approvals);
        let manual_approvals =
            manual_results.into_iter().find(|(gate, _)| *gate == Gate::Approvals);
        if let Some((approvals, manual_approvals)) = approvals.zip(manual_approvals) {
            *approvals = manual_approvals;
        }
    }
    // A manual return skips these gates, so they are not in its way.
    if needs_user && selected.is_from_history {
        results.retain(|(gate, _)| !matches!(gate, Gate::Upstream | Gate::Soak | Gate::Approvals));
    }
    let is_rollback = planner::is_rollback(record, state, state_record);
    let promote_command = gates::format_promote_command(name, state);
    let override_command = format!("{promote_command} --override --reason WHY");
    let is_closed = |gates: &[Gate]| {
        results.iter().any(|(gate, result)| gates.contains(gate) && result.is_err())
    };
    let manual_command = if is_rollback && state_record.rejection.is_none() {
        gates::format_rollback_command(name, state)
    } else if is_closed(&[Gate::Freeze, Gate::Soak]) {
        override_command
    } else {
        promote_command
    };

    let mut steps = Vec::new();
    for (gate, result) in results {
        let Err(error) = result else {
            steps.push(Finding::new(name, &gate.to_name(), Passed, "open"));
            continue;
        };
        let remedy = match gate {
            Gate::Deletion | Gate::Block | Gate::Upstream | Gate::Approvals => error.remedy,
            Gate::Hold if !needs_user => error.remedy,
            Gate::Soak if error.awaits_check_in.is_some() => None,
            _ => Some(manual_command.clone()),
        };
        steps
            .push(Finding { remedy, ..Finding::new(name, &gate.to_name(), Stopped, error.reason) });
    }
    if steps.iter().all(|step| step.standing == Passed) {
        steps.push(match is_next {
            true => Finding::new(name, "promotion", Passed, "it is about to be promoted"),
            false => {
                let detail = format!("a newer state goes first: {}", decision.describe());
                Finding::new(name, "order", Stopped, detail).with_remedy(&manual_command)
            }
        });
    }
    if steps.iter().any(|step| step.remedy.as_ref() == Some(&manual_command))
        && (is_rollback || !is_newest)
    {
        let effect = match is_rollback {
            true => "a rollback rejects the current state, and holds the environment",
            false => "promoting a state other than the newest holds the environment",
        };
        steps.push(Finding::new(name, "hold", Noted, effect));
    }
    Ok(steps)
}
