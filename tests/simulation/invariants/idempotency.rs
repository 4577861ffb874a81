//! Invariant: retries are idempotent.

use std::collections::BTreeSet;

use super::{CheckResult, Env, ObservedEnv, SimulationState};
use crate::simulation::requests::RequestKind;

fn find_duplicate<T: Ord + Copy>(items: impl IntoIterator<Item = T>) -> Option<T> {
    let mut visited = BTreeSet::new();
    items.into_iter().find(|item| !visited.insert(*item))
}

pub fn check_one_promotion_per_request(
    _: &SimulationState,
    _: &Env,
    observed: &ObservedEnv,
) -> CheckResult {
    let duplicate = find_duplicate(
        observed
            .promotions
            .iter()
            .filter_map(|promotion| promotion.status.progress.reason.as_ref())
            .filter(|reason| reason.starts_with("request ")),
    );
    require!(duplicate.is_none(), "{duplicate:?} created two promotions");
    Ok(())
}

pub fn check_one_commit_per_promotion(
    state: &SimulationState,
    _: &Env,
    observed: &ObservedEnv,
) -> CheckResult {
    let lines = state
        .observed
        .commits
        .iter()
        .flat_map(|observed_commit| observed_commit.commit.message.lines());
    let duplicate = find_duplicate(lines.filter(|line| line.starts_with("Towpath-Promotion: ")));
    require!(duplicate.is_none(), "two commits have the trailer {duplicate:?}");
    for edit in &observed.edits {
        let Some(promotion_ref) = &edit.promotion else { continue };
        let Some(promotion) = observed.find_promotion(&promotion_ref.name) else { continue };
        let status = &promotion.status.progress;
        let is_recorded =
            status.commits.iter().any(|written| written.commit.as_str() == edit.commit);
        require!(
            is_recorded || !status.phase.has_ended(),
            "{} ended without its commit",
            promotion_ref.name
        );
    }
    Ok(())
}

pub fn check_one_history_entry_per_promotion(
    state: &SimulationState,
    env: &Env,
    observed: &ObservedEnv,
) -> CheckResult {
    let history = observed.status.as_ref().map_or(&[][..], |status| &status.history);
    let duplicate = find_duplicate(history.iter().map(|entry| &entry.promotion));
    require!(duplicate.is_none(), "{duplicate:?} is in the history twice");
    for pair in history.windows(2) {
        // A recreated environment has no current state, so its first promotion adds an entry.
        let was_recreated =
            state.requests.list_since(env.name, pair[1].promoted_at).any(|request| {
                matches!(request.kind, RequestKind::Apply { .. })
                    && request.sent_at <= pair[0].promoted_at
            }) && state.requests.was_deleted(env.name);
        require!(
            pair[0].state.id != pair[1].state.id || was_recreated,
            "consecutive history entries have the same state ID"
        );
        require!(pair[0].position == pair[1].position + 1, "the history has a gap");
    }
    Ok(())
}
