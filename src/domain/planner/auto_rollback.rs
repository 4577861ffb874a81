//! Decides whether `autoRollback` reverts the current state.

use jiff::{SignedDuration, Timestamp};

use crate::model::{EnvironmentRecord, HealthStatus, Promotion};

/// The last health check of a healthy state starts this long before the deadline.
const FINAL_CHECK_MARGIN: SignedDuration = SignedDuration::from_secs(2);
/// How long a promotion that is making progress, and may be the fix, postpones the decision.
const PROMOTION_RECHECK_INTERVAL: SignedDuration = SignedDuration::from_secs(10);

#[derive(Debug, Clone, PartialEq)]
pub enum AutoRollbackDecision {
    NotNeeded,
    /// Assess health and decide again at this time.
    RecheckAt(Timestamp),
    /// Roll back immediately, for this reason.
    RollBack(String),
}

/// Requires a fresh health assessment in `record`. It triggers at most once, only for a new state,
/// and never because Argo CD was unreachable.
pub fn plan_auto_rollback(record: &EnvironmentRecord, now: Timestamp) -> AutoRollbackDecision {
    let window = record.policy.as_ref().and_then(|policy| policy.auto_rollback_within);
    let Some((current, window)) = record.current.as_ref().zip(window) else {
        return AutoRollbackDecision::NotNeeded;
    };
    let is_rolling_back =
        record.iter_unfinished_promotions().any(|promotion| promotion.status.rollback);
    if !current.can_auto_rollback
        || is_rolling_back
        || record.has_run_written()
        || !record.spec.has_health_checks()
    {
        return AutoRollbackDecision::NotNeeded;
    }
    let summary = current.state.format_summary();
    let deadline = current.get_rollout_start() + window.0 + current.paused_duration;
    let final_check_at = deadline - FINAL_CHECK_MARGIN;
    let is_unhealthy = current
        .state
        .health
        .as_ref()
        .is_some_and(|health| health.status == HealthStatus::Unhealthy);
    let has_failed_in_window = current.unhealthy_since.is_some_and(|since| since <= deadline);
    let reason = if is_unhealthy && (has_failed_in_window || !current.was_ever_healthy) {
        format!("{summary} turned Unhealthy")
    } else if current.was_ever_healthy && now < final_check_at {
        return AutoRollbackDecision::RecheckAt(final_check_at);
    } else if current.was_ever_healthy || current.paused_since.is_some() {
        return AutoRollbackDecision::NotNeeded;
    } else if now < deadline {
        return AutoRollbackDecision::RecheckAt(deadline);
    } else {
        format!("{summary} was not Healthy within {window}")
    };
    let is_progressing =
        |Promotion { status, .. }: &Promotion| status.error.is_none() && status.waiting.is_none();
    match record.iter_unfinished_promotions().next().is_some_and(is_progressing) {
        true => AutoRollbackDecision::RecheckAt(now + PROMOTION_RECHECK_INTERVAL),
        false => AutoRollbackDecision::RollBack(reason),
    }
}
