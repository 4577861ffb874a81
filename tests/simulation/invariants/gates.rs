//! Invariant: no write to Git or to an application bypasses a gate.

use jiff::Timestamp;

use super::{CheckResult, Env, ObservedEnv, SimulationState};
use crate::simulation::{
    deployments::{Deployment, Trigger},
    pipeline::{FREEZE_WINDOW, SOAK_DURATION},
    requests::RequestKind,
    version::Version,
};

pub fn check_freeze_allows_only_rollbacks(
    state: &SimulationState,
    _: &Env,
    observed: &ObservedEnv,
) -> CheckResult {
    let [from, to] =
        FREEZE_WINDOW.map(|time| format!("2030-01-07T{time}Z").parse::<Timestamp>().unwrap());
    for deployment in observed.iter_promoted().filter(|_| state.pipeline.has_gates) {
        let is_during_freeze = deployment.decided_at >= from && deployment.written_at < to;
        let is_exempt = deployment.has_trigger(&Trigger::AutoRollback)
            || matches!(
                state.requests.find_kind(deployment),
                Some(RequestKind::Rollback(_) | RequestKind::Override(_))
            );
        require!(!is_during_freeze || is_exempt, "written during the freeze: {deployment:?}");
    }
    Ok(())
}

pub fn check_blocked_version_not_written(
    state: &SimulationState,
    _: &Env,
    observed: &ObservedEnv,
) -> CheckResult {
    for deployment @ Deployment { after, decided_at, written_at, .. } in observed.iter_promoted() {
        require!(
            !state.requests.is_blocked_throughout(after.api, *decided_at, *written_at),
            "written after it was blocked: {deployment:?}"
        );
    }
    Ok(())
}

pub fn check_soak_and_approval(
    state: &SimulationState,
    env: &Env,
    observed: &ObservedEnv,
) -> CheckResult {
    for deployment in observed.iter_promoted() {
        let Deployment { after: version, written_at, .. } = *deployment;
        let is_waived = matches!(
            state.requests.find_kind(deployment),
            Some(RequestKind::Hotfix(_) | RequestKind::Override(_))
        );
        if is_waived || (state.is_redeployment(env, deployment) && !deployment.is_automatic()) {
            continue;
        }
        let is_approved = state.requests.list_for_env(env.name).any(|request| {
            request.kind == RequestKind::Approve(version) && request.sent_at <= written_at
        });
        require!(!env.needs_approval || is_approved, "written without approval: {deployment:?}");
        let has_soaked = env.upstreams.iter().any(|upstream| {
            state.observed.get_env(upstream).get_longest_soak(version, written_at) >= SOAK_DURATION
        });
        require!(!env.has_soak || has_soaked, "written before its soak ended: {deployment:?}");
    }
    Ok(())
}

/// Whether a gate may stop `version` in an idle pipeline.
pub fn is_stopped_by_gate(state: &SimulationState, env: &Env, version: Version) -> bool {
    let is_approved = state
        .requests
        .list_since_last_delete(env.name)
        .any(|item| item.kind == RequestKind::Approve(version) && item.result.is_some());
    // A soak or a verification can complete only while the upstream runs the version.
    let runs_in_all_upstreams = env.upstreams.iter().all(|name| {
        let upstream = state.observed.get_env(name);
        upstream.get_current_version() == Some(version)
            && upstream.live_version == version
            && !upstream.is_manually_edited()
            && state.pipeline.get_fault(version).is_none()
    });
    state.requests.is_blocked(version.api)
        || (env.needs_approval && !is_approved)
        || ((env.has_soak || env.needs_all_upstreams) && !runs_in_all_upstreams)
}
