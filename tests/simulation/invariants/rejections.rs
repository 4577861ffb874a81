//! Invariant: a state that was rolled back is not deployed automatically, here or downstream, until
//! it is promoted by name. A state that was reverted is not deployed automatically here.

use jiff::Timestamp;

use super::{CheckResult, Env, ObservedEnv, SimulationState};
use crate::simulation::{
    deployments::{Deployment, Trigger},
    requests::{Request, RequestKind},
    version::Version,
};

pub fn check_rejected_state_not_redeployed(
    state: &SimulationState,
    env: &Env,
    observed: &ObservedEnv,
) -> CheckResult {
    for deployment in observed.deployments.iter().filter(|deployment| deployment.is_automatic()) {
        require!(!is_rejected(state, env.name, deployment), "rejected here: {deployment:?}");
        require!(!is_reverted(state, env, observed, deployment), "reverted here: {deployment:?}");
        let is_offered = |upstream: &str| {
            state.observed.get_env(upstream).healthy_versions.contains(&deployment.after)
                && !is_rejected(state, upstream, deployment)
        };
        require!(env.is_satisfied_by_upstreams(is_offered), "rejected upstream: {deployment:?}");
    }
    Ok(())
}

/// Whether a user's commit replaced the version of `deployment`, and nobody requested it since.
fn is_reverted(
    state: &SimulationState,
    env: &Env,
    observed: &ObservedEnv,
    deployment: &Deployment,
) -> bool {
    let Deployment { after: version, written_at, .. } = *deployment;
    observed.deployments.array_windows().any(|[reverted, revert]| {
        // A deletion discards the values from which a revert is detected.
        let was_deleted = (state.requests.list_since(env.name, reverted.decided_at))
            .any(|request| request.kind == RequestKind::Delete);
        revert.promotion.is_none()
            && !env.uses_pull_requests
            && revert.before == version
            && revert.written_at < written_at
            && !was_deleted
            && !was_requested(state, env.name, version, revert.written_at, written_at)
    })
}

/// Whether `env` had rejected the version of `deployment` when it was decided.
fn is_rejected(state: &SimulationState, env: &str, deployment: &Deployment) -> bool {
    let observed = state.observed.get_env(env);
    let version = deployment.after;
    let by_command = state
        .requests
        .list_for_env(env)
        .filter(|request| request.is_accepted_rollback() && request.get_target() != Some(version))
        .filter(|request| request.deployed_version == Some(version))
        .filter_map(|request| Some((request.sent_at, request.completed_at?)));
    // This adds `autoRollback`, and a state that was written after the rollback was requested.
    let by_write = observed.deployments.array_windows().filter_map(|[previous, rollback]| {
        let is_match = previous.promotion.is_some() && previous.after == version;
        let promotion = rollback.promotion.as_ref().filter(|_| is_match)?;
        let ended_at = observed.find_promotion(&promotion.name)?.status.progress.times.ended?;
        is_rollback(state, rollback).then_some((rollback.decided_at, ended_at))
    });
    by_command.chain(by_write).any(|(started_at, ended_at)| {
        ended_at < deployment.decided_at
            && !was_requested(state, env, version, started_at, deployment.written_at)
    })
}

pub fn is_rollback(state: &SimulationState, deployment: &Deployment) -> bool {
    deployment.has_trigger(&Trigger::AutoRollback)
        || state.requests.find_request(deployment).is_some_and(Request::is_accepted_rollback)
}

/// Whether a requested promotion of `version` could have run between `from` and `to`.
pub fn was_requested(
    state: &SimulationState,
    env: &str,
    version: Version,
    from: Timestamp,
    to: Timestamp,
) -> bool {
    state.requests.list_for_env(env).filter(|request| request.sent_at <= to).any(|request| {
        let ended_at = state.observed.get_env(env).request_end_times.get(&request.id);
        request.may_promote(version) && ended_at.is_none_or(|ended_at| *ended_at >= from)
    })
}

/// Whether a rollback or a revert may have rejected `version` in `env`. A rollback also rejects the
/// states between its target and the current one.
pub fn may_be_rejected(state: &SimulationState, env: &str, version: Version) -> bool {
    let instances = state.list_instances(env);
    let deployments = || instances.iter().flat_map(|instance| &instance.deployments);
    let first_deployed_at = match version == state.pipeline.first_version {
        true => Some(Timestamp::MIN),
        false => deployments().filter(|d| d.after == version).map(|d| d.written_at).min(),
    };
    first_deployed_at.is_some_and(|since| {
        let mut later_deployments = deployments().filter(|d| d.written_at >= since);
        state.requests.list_since(env, since).any(Request::is_accepted_rollback)
            || later_deployments.any(|later| later.promotion.is_none() || is_rollback(state, later))
            || instances[0].last_auto_rollback_at >= Some(since)
    })
}
