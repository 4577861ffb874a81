//! Decides whether a manual promotion is a rollback, from the environment's own history.

use crate::{
    domain::ordering::is_older,
    model::{EnvironmentRecord, State, StateRecord},
};

/// Whether `promote` of `target` is a rollback: a return to an older state that ran well here.
pub fn is_rollback(record: &EnvironmentRecord, target: &State, state_record: &StateRecord) -> bool {
    let has_run_well = state_record.is_verified || !record.spec.has_health_checks();
    let is_return =
        has_run_well && iter_deployed_states(record).any(|state| is_older(target, state));
    state_record.deployed_at.is_some() && (is_return || is_unfinished_rollback(record, target))
}

/// Fails with the reason that `rollback` cannot return to `target`.
pub fn check_rollback_target(
    record: &EnvironmentRecord,
    target: &State,
    state_record: &StateRecord,
) -> Result<(), String> {
    let name = &record.name;
    let summary = target.format_summary();
    let is_current = iter_deployed_states(record).all(|state| state.id == target.id);
    if state_record.deployed_at.is_none() || (is_current && !is_unfinished_rollback(record, target))
    {
        return Err(format!("{summary} did not run in {name} before the current state"));
    }
    match &state_record.rejection {
        Some(rejection) => Err(format!("{summary} is rejected in {name} because {rejection}")),
        None => Ok(()),
    }
}

/// A started promotion may already have written its state.
fn iter_deployed_states(record: &EnvironmentRecord) -> impl Iterator<Item = &State> {
    let started = record.run.iter().filter(|run| run.has_started()).map(|run| &run.promotion.state);
    started.chain(record.get_current_state())
}

fn is_unfinished_rollback(record: &EnvironmentRecord, target: &State) -> bool {
    record.get_unfinished_rollback().is_some_and(|state| state.id == target.id)
}
