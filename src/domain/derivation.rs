//! Derives a state from the latest observation of each subscription.

use jiff::{SignedDuration, Timestamp};

use crate::model::{DiscoveryStatus, Observation, Span, State, StateRef};

#[derive(Debug, Clone, PartialEq)]
pub enum DerivationResult {
    /// A subscription has no artifact yet.
    Incomplete,
    /// The artifacts changed, and must remain unchanged until this time.
    QuietUntil(Timestamp),
    Unchanged(State),
    /// A new state, or a previous state that is the newest again.
    Newest(State),
}

pub fn derive_state(
    discovery: &mut DiscoveryStatus,
    observations: &[Observation],
    quiet_period: Option<Span>,
    now: Timestamp,
) -> DerivationResult {
    discovery.errors =
        observations.iter().filter_map(|observation| observation.error.clone()).collect();
    discovery.notes =
        observations.iter().filter_map(|observation| observation.skip_reason.clone()).collect();
    if !observations.iter().any(|observation| observation.refresh_requested) {
        discovery.refreshed_at = discovery.refresh_requested_at;
    }
    let result = compute_next_state(discovery, observations, quiet_period, now);
    discovery.up_to_date =
        matches!(result, DerivationResult::Unchanged(_) | DerivationResult::Newest(_));
    if let DerivationResult::Newest(state) = &result {
        discovery.latest = Some(state.to_state_ref());
        discovery.triggered_at =
            observations.iter().filter_map(|observation| observation.triggered_at).max();
    }
    result
}

fn compute_next_state(
    discovery: &mut DiscoveryStatus,
    observations: &[Observation],
    quiet_period: Option<Span>,
    now: Timestamp,
) -> DerivationResult {
    let pending_state = discovery.debouncing.take();
    let artifacts: Option<Vec<_>> =
        observations.iter().map(|observed| observed.artifact().cloned()).collect();
    let Some(artifacts) = artifacts else { return DerivationResult::Incomplete };
    let mut state = State::new(artifacts, now);
    if let Some(newest) = &discovery.latest {
        if newest.state == state.id {
            return DerivationResult::Unchanged(State { first_seen: newest.first_seen, ..state });
        }
        // Keeps `first_seen` monotonic despite clock skew between machines.
        state.first_seen = now.max(newest.first_seen + SignedDuration::from_millis(1));
    }
    let since = pending_state
        .filter(|observed| observed.state == state.id)
        .map_or(now, |observed| observed.first_seen);
    match quiet_period.map(|period| since + period.0).filter(|until| now < *until) {
        Some(until) => {
            discovery.debouncing = Some(StateRef { state: state.id, first_seen: since });
            DerivationResult::QuietUntil(until)
        }
        None => DerivationResult::Newest(state),
    }
}
