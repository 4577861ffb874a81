//! Invariant: acknowledged work is durable.

use jiff::Timestamp;
use towpath::model::{HealthStatus, Phase};

use super::{
    CheckResult, Env, ObservedEnv, SimulationState, gates::is_stopped_by_gate,
    rejections::may_be_rejected,
};
use crate::simulation::{requests::RequestKind, version::Version};

pub fn check_acknowledged_promotions_exist(
    state: &SimulationState,
    env: &Env,
    observed: &ObservedEnv,
) -> CheckResult {
    for request in state.requests.list_since_last_delete(env.name) {
        if let Some(result) = request.result.as_ref().filter(|_| request.kind.creates_promotion()) {
            let name = result["promotion"]["metadata"]["name"].as_str().unwrap();
            require!(
                observed.find_promotion(name).is_some(),
                "promotion {name} of {} is missing",
                request.id
            );
        }
    }
    Ok(())
}

/// Only a rollout can fail, when a stage is not healthy because of its release or a user's commit.
pub fn check_no_failed_promotions(
    state: &SimulationState,
    env: &Env,
    observed: &ObservedEnv,
) -> CheckResult {
    let promotions = observed.promotions.iter();
    for promotion in promotions.filter(|item| item.status.progress.phase == Phase::Failed) {
        let version = Version::from_text(&promotion.status.summary);
        let was_reverted = (state.list_instances(env.name).into_iter())
            .flat_map(|instance| &instance.deployments)
            .any(|deployment| deployment.promotion.is_none() && deployment.before == version);
        let is_unhealthy = was_reverted || state.pipeline.get_fault(version).is_some();
        require!(env.has_instances && is_unhealthy, "{} failed", promotion.metadata.name);
    }
    Ok(())
}

pub fn check_latest_release_discovered(
    state: &SimulationState,
    env: &Env,
    observed: &ObservedEnv,
) -> CheckResult {
    let latest = state.pipeline.get_latest_version();
    let mut releases = state.pipeline.releases.iter().rev();
    let unblocked = releases.find(|(tag, _)| tag.is_api() && !state.requests.is_blocked(**tag));
    let Some((&api, release)) = unblocked.filter(|_| env.upstreams.is_empty()) else {
        return Ok(());
    };
    // After a block, discovery can return only to a tag that the registry still has.
    let was_block_sent = state.requests.was_block_sent(latest.api, Timestamp::MAX);
    let expected = Version { api, ..latest };
    require!(
        get_latest_available(observed) == Some(expected) || (was_block_sent && !release.is_tagged),
        "{expected} was not discovered"
    );
    Ok(())
}

pub fn check_commands_applied(
    state: &SimulationState,
    env: &Env,
    observed: &ObservedEnv,
) -> CheckResult {
    let has_unfinished =
        observed.promotions.iter().any(|item| !item.status.progress.phase.has_ended());
    require!(!has_unfinished, "a promotion never ended");
    let succeeded =
        || state.requests.list_for_env(env.name).rev().filter(|item| item.result.is_some());
    match succeeded()
        .map(|item| item.kind)
        .find(|kind| matches!(kind, RequestKind::Apply { .. } | RequestKind::Delete))
    {
        Some(RequestKind::Delete) => {
            require!(observed.status.is_none(), "the environment was not deleted")
        }
        Some(RequestKind::Apply { is_prune_enabled }) => {
            require!(
                observed.status.is_some() && observed.is_prune_enabled == is_prune_enabled,
                "apply of prune: {is_prune_enabled} was lost"
            )
        }
        _ => require!(observed.status.is_some(), "the environment is missing"),
    }
    let Some(status) = &observed.status else { return Ok(()) };
    let refresh = state
        .requests
        .list_since_last_delete(env.name)
        .find(|item| item.kind == RequestKind::Refresh);
    if let Some(result) = refresh.and_then(|request| request.result.as_ref()) {
        let requested_at: Timestamp = result["requestedAt"].as_str().unwrap().parse().unwrap();
        require!(
            status.refreshed_at >= Some(requested_at),
            "the refresh requested at {requested_at} never ran"
        );
    }
    Ok(())
}

pub fn check_latest_state_promoted(
    state: &SimulationState,
    env: &Env,
    observed: &ObservedEnv,
) -> CheckResult {
    let Some((status, latest)) = observed.status.as_ref().zip(get_latest_available(observed))
    else {
        return Ok(());
    };
    let is_known_faulty = state.pipeline.get_fault(latest).is_some()
        && status.history.iter().any(|entry| Version::from_state(&entry.state) == latest);
    let is_superseded = status.current_state.as_ref().is_some_and(|current| {
        let version = Version::from_state(current);
        version == latest
            || latest.has_tag_below(version)
            || current.first_seen >= status.available_states[0].first_seen
    });
    let is_stopped = !env.is_automatic
        || status.hold.is_some()
        || is_known_faulty
        || may_be_rejected(state, env.name, latest)
        || is_stopped_by_gate(state, env, latest);
    require!(is_stopped || is_superseded, "{latest} was never promoted");
    Ok(())
}

pub fn check_current_state_deployed(
    state: &SimulationState,
    env: &Env,
    observed: &ObservedEnv,
) -> CheckResult {
    let Some(current) = observed.get_current_version() else { return Ok(()) };
    if state.is_manually_edited(env.name) {
        return Ok(());
    }
    let last_started = observed.promotions.iter().rfind(|promotion| {
        promotion.status.progress.times.started.is_some()
            && Version::from_text(&promotion.status.summary) == current
    });
    let is_completed =
        last_started.is_some_and(|promotion| promotion.status.progress.phase == Phase::Completed);
    // A rollout that stops leaves its remaining instances unchanged.
    let specified = observed.specified_version;
    require!(
        specified == current || (env.has_instances && !is_completed),
        "{specified} is specified, but {current} is current"
    );
    let is_faulty = state.pipeline.get_fault(current).is_some();
    let expected = if is_faulty { HealthStatus::Unhealthy } else { HealthStatus::Healthy };
    let health = get_health(observed);
    require!(!is_completed || health == Some(expected), "{current} should be {expected:?}");
    require!(
        health != Some(HealthStatus::Healthy) || (observed.live_version == current && !is_faulty),
        "{current} is reported Healthy, but is faulty or not deployed"
    );
    Ok(())
}

pub fn check_health_propagated(
    state: &SimulationState,
    env: &Env,
    observed: &ObservedEnv,
) -> CheckResult {
    let Some(status) = &observed.status else { return Ok(()) };
    for name in env.upstreams {
        let upstream = state.observed.get_env(name);
        let Some(version) = upstream.get_current_version() else { continue };
        let is_available =
            status.available_states.iter().any(|state| Version::from_state(state) == version);
        match get_health(upstream) {
            // The status shows only the newest ten.
            Some(HealthStatus::Healthy) if status.available_states.len() < 10 => require!(
                is_available || may_be_rejected(state, name, version),
                "{version} is Healthy in {name}, but not available"
            ),
            // A second upstream may have verified it before it degraded.
            Some(HealthStatus::Unhealthy) if env.upstreams.len() == 1 => {
                require!(!is_available, "{version} is Unhealthy in {name}, but available")
            }
            _ => {}
        }
    }
    Ok(())
}

fn get_latest_available(observed: &ObservedEnv) -> Option<Version> {
    observed.status.as_ref()?.available_states.first().map(Version::from_state)
}

fn get_health(observed: &ObservedEnv) -> Option<HealthStatus> {
    Some(observed.status.as_ref()?.current_state.as_ref()?.health.as_ref()?.status)
}
