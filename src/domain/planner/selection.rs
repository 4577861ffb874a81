//! Selects the state for automatic promotion: the newest that passes every gate, so that releases
//! that have not soaked or been approved do not starve an older, eligible one.

use jiff::Timestamp;

use super::{Evidence, NextAction, Plan};
use crate::{
    domain::{
        gates::{Candidate, evaluate_gates},
        ordering::{is_discovered_after, iter_lowered_artifacts},
    },
    model::{EnvironmentRecord, Gate, GateError, State, WaitReason, compute_fingerprint},
};

pub(super) fn select_candidate(
    record: &EnvironmentRecord,
    evidence: &Evidence,
    now: Timestamp,
    plan: &mut Plan,
) {
    if let Some(reason) = find_discovery_wait(record) {
        plan.action = NextAction::Wait(reason);
        return;
    }
    if evidence.candidates.is_empty() {
        let upstreams = record.get_upstreams();
        plan.action = NextAction::Wait(WaitReason::NoVerifiedState { upstreams });
        return;
    }
    let last_queued = record.iter_unfinished_promotions().next_back().map(|last| &last.state);
    for (index, (state, inputs)) in evidence.candidates.iter().enumerate() {
        if is_deployed(record, state)
            || last_queued.is_some_and(|queued| !can_follow(state, queued, evidence))
            || (index > 0 && !is_fallback_candidate(record, state))
        {
            return;
        }
        let candidate = Candidate::new_automatic(state);
        let results = evaluate_gates(record, evidence.rules, &candidate, inputs, now);
        let errors: Vec<_> = results.into_iter().filter_map(|(_, result)| result.err()).collect();
        let Some(first_error) = errors.first() else {
            plan.action = NextAction::Promote { index };
            return;
        };
        errors.iter().for_each(|error| plan.watch_gate(error));
        if first_error.gate == Gate::Approvals {
            plan.awaiting_approval.get_or_insert_with(|| (state.clone(), inputs.approvers.len()));
        }
        if index == 0 {
            plan.action = NextAction::Wait(WaitReason::Gate {
                state: state.id.clone(),
                summary: state.format_summary(),
                error: first_error.clone(),
            });
        }
        if !should_try_older(record, &errors, plan) {
            return;
        }
    }
    plan.needs_older_candidates = true;
}

/// Why an environment with subscriptions has no state for them yet.
pub fn find_discovery_wait(record: &EnvironmentRecord) -> Option<WaitReason> {
    let discovery = &record.discovery;
    let repos = record.spec.subscriptions.repos.as_ref().filter(|_| !discovery.up_to_date)?;
    Some(match discovery.debouncing.as_ref().zip(repos.quiet_period) {
        Some((pending, period)) => WaitReason::QuietPeriod { until: pending.first_seen + period.0 },
        None => WaitReason::Discovery,
    })
}

fn is_deployed(record: &EnvironmentRecord, state: &State) -> bool {
    record.current.as_ref().is_some_and(|current| {
        let fingerprint = compute_fingerprint(&record.spec.promotion_mechanisms);
        current.state.id == state.id && current.mechanisms_fingerprint == Some(fingerprint)
    })
}

/// A lower version must not supersede a queued promotion, unless that promotion is blocked.
fn can_follow(state: &State, queued: &State, evidence: &Evidence) -> bool {
    is_discovered_after(state, queued)
        && (iter_lowered_artifacts(queued, state).next().is_none()
            || evidence.rules.find_block(queued).is_some())
}

/// A state discovered before a subscription edit may be one that the edit excludes.
fn is_fallback_candidate(record: &EnvironmentRecord, state: &State) -> bool {
    record.discovery.edited_at.is_none_or(|edited_at| state.first_seen >= edited_at)
        && record
            .get_current_state()
            .is_none_or(|current| current.id == state.id || is_discovered_after(state, current))
}

fn should_try_older(record: &EnvironmentRecord, errors: &[GateError], plan: &Plan) -> bool {
    let is_closed = |gates: &[Gate]| errors.iter().any(|error| gates.contains(&error.gate));
    // After a failure or a rejection, a state that was skipped here would be a release that nobody
    // selected.
    if is_closed(&[Gate::Deletion, Gate::Retry, Gate::Rejection]) {
        return false;
    }
    // These close for every state, so the search continues only to find one that can be approved.
    let requires_approvals = record.policy.as_ref().is_some_and(|policy| policy.approvals > 0);
    let is_state_specific = !matches!(errors[0].gate, Gate::Hold | Gate::Policy | Gate::Freeze);
    !is_closed(&[Gate::Hold, Gate::Policy, Gate::Freeze])
        || (is_state_specific && requires_approvals && plan.awaiting_approval.is_none())
}
