//! Invariant: status explains each delay.

use towpath::model::{HealthStatus, Phase};

use super::{CheckResult, Env, ObservedEnv, SimulationState};

pub fn check_waits_have_reasons(
    _: &SimulationState,
    _: &Env,
    observed: &ObservedEnv,
) -> CheckResult {
    let Some(status) = &observed.status else { return Ok(()) };
    let latest = status.available_states.first();
    let current = status.current_state.as_ref();
    let is_behind = latest.map(|state| &state.id) != current.map(|state| &state.id);
    let waiting = status.waiting.as_deref().unwrap_or_default();
    require!(
        !waiting.is_empty() || (!is_behind && status.promotions.is_empty()),
        "status.waiting is empty during a delay"
    );
    require!(
        !waiting.contains("retrying") || status.error.is_some(),
        "retrying without status.error"
    );
    if let Some(state) = current {
        let health = state.health.as_ref().ok_or("the current state has no health")?;
        let is_explained = health.status == HealthStatus::Healthy || !health.issues.is_empty();
        require!(is_explained, "health is {:?} with no issues", health.status);
    }
    for promotion in &observed.promotions {
        let name = &promotion.metadata.name;
        let status = &promotion.status.progress;
        let was_stopped = status.phase.has_ended() && status.phase != Phase::Completed;
        require!(!was_stopped || status.error.is_some(), "{name} stopped without status.error");
    }
    Ok(())
}

pub fn check_no_stale_reasons(
    state: &SimulationState,
    env: &Env,
    observed: &ObservedEnv,
) -> CheckResult {
    let Some(status) = &observed.status else { return Ok(()) };
    let mut api_releases = state.pipeline.releases.iter().filter(|(tag, _)| tag.is_api());
    let has_no_tags =
        env.upstreams.is_empty() && api_releases.all(|(_, release)| !release.is_tagged);
    let mut phases = observed.promotions.iter().map(|promotion| promotion.status.progress.phase);
    let has_failed = phases.rfind(|phase| matches!(phase, Phase::Completed | Phase::Failed))
        == Some(Phase::Failed);
    require!(
        status.error.is_some() == (has_no_tags || has_failed),
        "status.error is {:?} while idle, with has_no_tags={has_no_tags} and has_failed={has_failed}",
        status.error
    );
    let waiting = status.waiting.as_deref().unwrap_or_default();
    let reports_pending_work =
        ["about to", "is running", "is retrying"].iter().any(|phrase| waiting.contains(phrase));
    require!(!reports_pending_work, "status.waiting is {waiting:?}, but no task is pending");
    Ok(())
}
