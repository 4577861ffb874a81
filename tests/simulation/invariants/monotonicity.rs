//! Invariant: automatic promotion lowers no artifact, and undoes no rollback or revert.

use super::{CheckResult, Env, ObservedEnv, SimulationState, rejections::was_requested};
use crate::simulation::{
    deployments::{Deployment, Trigger},
    requests::RequestKind,
};

pub fn check_no_automatic_downgrade(
    state: &SimulationState,
    _: &Env,
    observed: &ObservedEnv,
) -> CheckResult {
    for (index, deployment) in observed.deployments.iter().enumerate() {
        let Deployment { before, after, written_at, .. } = *deployment;
        if !deployment.is_automatic() || !after.has_tag_below(before) {
            continue;
        }
        // A blocked tag sets no minimum, but its replacement must exceed the tag before it.
        let is_blocked = |tag| state.requests.was_block_sent(tag, written_at);
        let earlier_tags = observed.deployments[..index].iter().rev().map(|d| d.before.api);
        let replaces_blocked_tag = is_blocked(before.api)
            && after.worker >= before.worker
            && earlier_tags.filter(|tag| !is_blocked(*tag)).take(1).all(|tag| after.api > tag);
        require!(replaces_blocked_tag, "lowers an artifact: {deployment:?}");
    }
    Ok(())
}

/// Argo CD can skip a version, but never runs two in the opposite order of their deployments.
pub fn check_cluster_follows_deployments(
    state: &SimulationState,
    _: &Env,
    observed: &ObservedEnv,
) -> CheckResult {
    let deployed = observed.deployments.iter().map(|deployment| deployment.after);
    let mut deployed = std::iter::once(state.pipeline.first_version).chain(deployed);
    for live_version in &observed.version_history {
        require!(
            deployed.any(|version| version == *live_version),
            "the cluster ran {live_version} out of order: {:?}",
            observed.version_history
        );
    }
    Ok(())
}

pub fn check_hold_persists(
    state: &SimulationState,
    env: &Env,
    observed: &ObservedEnv,
) -> CheckResult {
    let since_last_resume = state
        .requests
        .list_since_last_delete(env.name)
        .take_while(|request| request.kind != RequestKind::Resume);
    for request in since_last_resume {
        let reports_hold = request.result.as_ref().is_some_and(|result| !result["hold"].is_null());
        if !request.is_accepted_rollback() && !reports_hold {
            continue;
        }
        require!(observed.is_held(), "the hold of {} is missing", request.id);
        for deployment in observed.deployments.iter().filter(|d| d.is_automatic()) {
            require!(
                Some(deployment.decided_at) <= request.completed_at,
                "ignores the hold of {}: {deployment:?}",
                request.id
            );
        }
    }
    Ok(())
}

/// Neither automatic promotion nor `autoRollback` overwrites a user's commit. A pull request may
/// propose that, because a user merges it.
pub fn check_revert_persists(
    state: &SimulationState,
    env: &Env,
    observed: &ObservedEnv,
) -> CheckResult {
    for [reverted, revert, next] in observed.deployments.array_windows() {
        let is_requested = env.uses_pull_requests || state.requests.find_request(next).is_some();
        if revert.promotion.is_some() || next.promotion.is_none() || is_requested {
            continue;
        }
        let was_sent = |since, is_match: fn(RequestKind) -> bool| {
            let mut requests = state.requests.list_since(env.name, since);
            requests.any(|request| is_match(request.kind) && request.sent_at <= next.written_at)
        };
        let was_resumed = was_sent(revert.written_at, |kind| kind == RequestKind::Resume);
        // A recreated environment has no record of the values that it wrote.
        let was_recreated = state.requests.was_deleted(env.name)
            && was_sent(reverted.decided_at, |kind| matches!(kind, RequestKind::Apply { .. }));
        // A user promoted exactly the version of the revert, which needed no commit.
        let was_adopted =
            was_requested(state, env.name, revert.after, revert.written_at, next.written_at);
        let is_auto_rollback = next.has_trigger(&Trigger::AutoRollback);
        require!(
            was_adopted || (!is_auto_rollback && (was_resumed || was_recreated)),
            "overwrites the user's commit at {}: {next:?}",
            revert.written_at
        );
    }
    Ok(())
}
