//! Invariant: a release is promoted by digest, after it was healthy upstream.

use towpath::model::HealthStatus;

use super::{CheckResult, Env, ObservedEnv, SimulationState, rejections::is_rollback};
use crate::simulation::{requests::RequestKind, version::Version};

pub fn check_healthy_status_accurate(
    _: &SimulationState,
    _: &Env,
    observed: &ObservedEnv,
) -> CheckResult {
    for state in observed.status.iter().flat_map(|status| &status.current_state) {
        let is_healthy =
            state.health.as_ref().is_some_and(|health| health.status == HealthStatus::Healthy);
        let version = Version::from_state(state);
        require!(
            !is_healthy || observed.healthy_versions.contains(&version),
            "{version} is reported Healthy but never was"
        );
    }
    Ok(())
}

pub fn check_only_healthy_versions_downstream(
    state: &SimulationState,
    env: &Env,
    observed: &ObservedEnv,
) -> CheckResult {
    let was_healthy = |upstream: &str, version| {
        state.observed.get_env(upstream).healthy_versions.contains(&version)
    };
    let available =
        observed.status.iter().flat_map(|status| &status.available_states).map(Version::from_state);
    for version in available.filter(|_| !env.upstreams.is_empty()) {
        require!(
            env.upstreams.iter().any(|upstream| was_healthy(upstream, version)),
            "{version} is available, but was never healthy upstream"
        );
    }
    for deployment in observed.iter_promoted() {
        let version = deployment.after;
        let is_verified = match state.requests.find_kind(deployment) {
            Some(RequestKind::Hotfix(tag)) => version.iter_tags().any(|other| other == tag),
            Some(RequestKind::Override(_)) => true,
            _ => env.is_satisfied_by_upstreams(|upstream| was_healthy(upstream, version)),
        };
        let is_return = !deployment.is_automatic() && state.is_redeployment(env, deployment);
        require!(is_verified || is_return, "never healthy upstream: {deployment:?}");
    }
    Ok(())
}

/// Only a rollback writes the second instance before the first has run the version without a fault.
pub fn check_earlier_stage_healthy(
    state: &SimulationState,
    env: &Env,
    observed: &ObservedEnv,
) -> CheckResult {
    let first_instance = state.observed.get_env(env.name);
    for deployment in observed.iter_promoted().filter(|_| env.instance != env.name) {
        require!(
            first_instance.healthy_versions.contains(&deployment.after)
                || is_rollback(state, deployment),
            "never healthy in the first instance: {deployment:?}"
        );
    }
    Ok(())
}

pub fn check_live_digest(state: &SimulationState, _: &Env, observed: &ObservedEnv) -> CheckResult {
    for tag in observed.live_version.iter_tags() {
        let digest = &state.pipeline.releases[&tag].digest;
        require!(observed.live_manifests.contains(digest), "{tag} runs without its digest");
    }
    Ok(())
}
