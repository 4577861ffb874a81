//! Invariant: only the intended bytes change, and nothing is force-pushed.

use super::{CheckResult, Env, ObservedEnv, SimulationState};
use crate::simulation::version::Version;

pub fn check_no_force_push(state: &SimulationState, _: &Env, _: &ObservedEnv) -> CheckResult {
    for entry in &state.observed.commits {
        require!(
            entry.commit.parents == [entry.previous_head.clone()],
            "{} was force-pushed",
            entry.commit.id
        );
    }
    Ok(())
}

pub fn check_only_tag_and_digest_change(
    state: &SimulationState,
    _: &Env,
    observed: &ObservedEnv,
) -> CheckResult {
    for entry in &state.observed.commits {
        let trailer_count = entry.commit.message.matches("Towpath-Promotion: ").count();
        let edits =
            state.pipeline.envs.iter().flat_map(|env| &state.observed.get_env(env.instance).edits);
        let edit_count =
            edits.filter(|edit| edit.commit == entry.commit.id && edit.promotion.is_some()).count();
        let is_exact = edit_count == trailer_count && entry.paths.len() == trailer_count;
        // A user's commit made the same change while the pull request was open.
        let is_empty_merge = entry.is_from_pull_request && entry.paths.is_empty();
        require!(
            trailer_count == 0 || is_exact || is_empty_merge,
            "{:?} changes {:?}",
            entry.commit.message,
            entry.paths
        );
    }
    for edit in &observed.edits {
        let Some(promotion_ref) = &edit.promotion else { continue };
        let intended = observed
            .find_promotion(&promotion_ref.name)
            .map_or(&edit.after, |entry| &entry.status.summary);
        let expected = state.pipeline.replace_version(&edit.before, Version::from_text(intended));
        require!(edit.after == expected, "actual file:\n{}expected:\n{expected}", edit.after);
    }
    Ok(())
}
