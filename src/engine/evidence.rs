//! Loads the planner's evidence, and makes a write conditional on it.

use std::collections::{BTreeSet, HashMap, hash_map::Entry};

use super::{Engine, settings::Settings};
use crate::{
    domain::{
        gates::{Candidate, GateInputs, GateRules, UpstreamVerification},
        ordering::{is_discovered_after, iter_lowered_artifacts},
        planner,
        planner::{Evidence, NextAction, Plan, WriteStatus},
    },
    model::{EnvName, EnvironmentRecord, EnvironmentUid, Quorum, State, WaitReason},
    store::{
        Key, StoreError, Tx, keys,
        records::{StateIndex, StateIndexEntry, StateIndexIdEntry},
    },
};

const CANDIDATE_PAGE_SIZE: usize = 100;

pub(super) struct PromotionDecision {
    pub plan: Plan,
    /// The state of `NextAction::Promote`.
    pub next_state: Option<StateIndexEntry>,
}

impl PromotionDecision {
    /// Why the newest available state is not current. An unfinished promotion takes precedence.
    pub fn get_wait_reason(&self, record: &EnvironmentRecord) -> Option<WaitReason> {
        match (record.iter_unfinished_promotions().next(), &self.next_state, &self.plan.action) {
            (Some(promotion), ..) => Some(planner::describe_progress(promotion)),
            (_, Some(StateIndexEntry { state, .. }), _) => Some(WaitReason::Selected {
                state: state.id.clone(),
                summary: state.format_summary(),
            }),
            (.., NextAction::Wait(reason)) => Some(reason.clone()),
            _ => None,
        }
    }

    pub fn describe(self) -> String {
        match (self.next_state, self.plan.action) {
            (Some(next), _) => format!("{} is promoted next", next.state.format_summary()),
            (_, NextAction::Wait(reason)) => reason.to_string(),
            (_, NextAction::Idle) => "the newest available state is already current".to_owned(),
            _ => "a promotion is in progress".to_owned(),
        }
    }
}

impl Engine {
    /// Plans with `newest` as the first candidate, loading older states while they matter.
    pub(super) async fn decide_promotion(
        &self,
        record: &EnvironmentRecord,
        rules: &GateRules,
        newest: Option<StateIndexEntry>,
    ) -> Result<PromotionDecision, StoreError> {
        let active = self.load_active_inputs(&[record]).await?.remove(0);
        let mut evidence = Evidence { rules, active, candidates: Vec::new() };
        let mut entries = Vec::from_iter(newest);
        // The outer `None` is the end of the index, and the inner `None` its start.
        let mut next_page = Some(None::<String>);
        loop {
            let states = entries[evidence.candidates.len()..].iter().map(|entry| &entry.state);
            let requests: Vec<_> =
                states.clone().map(|state| (record, Candidate::new_automatic(state))).collect();
            evidence
                .candidates
                .extend(states.cloned().zip(self.load_gate_inputs(&requests).await?));

            let plan = planner::plan_next_action(record, &evidence, self.now());
            let Some(cursor) = next_page.filter(|_| plan.needs_older_candidates) else {
                let next_state = match plan.action {
                    NextAction::Promote { index } => Some(entries.swap_remove(index)),
                    _ => None,
                };
                return Ok(PromotionDecision { plan, next_state });
            };
            let indexes = self.get_state_indexes(record).await?;
            let page = self
                .list_available_states(&indexes, cursor.as_deref(), CANDIDATE_PAGE_SIZE)
                .await?;
            let newest = entries[0].state.clone();
            entries.extend(
                page.items.into_iter().filter(|entry| is_discovered_after(&newest, &entry.state)),
            );
            next_page = page.next.map(Some);
        }
    }

    /// Plans only the active promotion of each of `records`.
    pub(super) async fn plan_steps(
        &self,
        records: &[&EnvironmentRecord],
        rules: &GateRules,
    ) -> Result<Vec<Plan>, StoreError> {
        let inputs = self.load_active_inputs(records).await?;
        let plans = records.iter().zip(inputs).map(|(record, active)| {
            let evidence = Evidence { rules, active, candidates: Vec::new() };
            planner::plan_next_action(record, &evidence, self.now())
        });
        Ok(plans.collect())
    }

    pub(super) async fn plan_step(
        &self,
        record: &EnvironmentRecord,
        rules: &GateRules,
    ) -> Result<Plan, StoreError> {
        Ok(self.plan_steps(&[record], rules).await?.remove(0))
    }

    async fn load_active_inputs(
        &self,
        records: &[&EnvironmentRecord],
    ) -> Result<Vec<GateInputs>, StoreError> {
        let candidates: Vec<_> =
            records.iter().map(|record| Some((*record, get_gated_candidate(record)?))).collect();
        let requests: Vec<_> = candidates.iter().flatten().copied().collect();
        let mut inputs = self.load_gate_inputs(&requests).await?.into_iter();
        Ok(candidates
            .iter()
            .map(|candidate| candidate.and_then(|_| inputs.next()).unwrap_or_default())
            .collect())
    }

    /// One result for each of `requests`, in order. Reads only what the applicable gates use.
    pub(super) async fn load_gate_inputs(
        &self,
        requests: &[(&EnvironmentRecord, Candidate<'_>)],
    ) -> Result<Vec<GateInputs>, StoreError> {
        let upstream_names: Vec<_> = requests
            .iter()
            .map(|(record, candidate)| list_gating_upstreams(record, candidate))
            .collect();
        let names = Vec::from_iter(BTreeSet::from_iter(upstream_names.concat()));
        let upstreams = self.load_environments(&names).await?;
        let upstreams: HashMap<_, _> =
            upstreams.iter().flatten().map(|upstream| (&upstream.name, &upstream.value)).collect();

        let mut state_keys = Vec::new();
        let mut verification_keys = Vec::new();
        for ((record, candidate), names) in requests.iter().zip(&upstream_names) {
            let state = candidate.state;
            state_keys
                .extend(needs_state_record(record, candidate).then_some((*record, &state.id)));
            verification_keys
                .extend(candidate.verified_in.map(|uid| build_verification_key(uid, state)));
            for upstream in names.iter().filter_map(|name| upstreams.get(name)) {
                state_keys.push((upstream, &state.id));
                verification_keys.push(build_verification_key(&upstream.environment_uid, state));
            }
        }
        let (state_records, verified_entries) = tokio::try_join!(
            self.load_state_records(&state_keys),
            self.store.get_many(verification_keys)
        )?;

        // The results are consumed in the order in which their keys were added.
        let mut state_records = state_records.into_iter();
        let mut verified_entries = verified_entries.into_iter();
        let mut take_is_verified = || verified_entries.next().flatten().is_some();
        let mut all_inputs = Vec::new();
        for ((record, candidate), names) in requests.iter().zip(upstream_names) {
            let mut inputs = GateInputs::default();
            if let Some(own) =
                needs_state_record(record, candidate).then(|| state_records.next()).flatten()
            {
                inputs.approvers = own.approvers;
                inputs.rejection = own.rejection;
                inputs.was_deployed = own.deployed_at.is_some();
                inputs.is_hotfixed = own.is_hotfixed;
            }
            inputs.is_withdrawn = candidate.verified_in.is_some() && !take_is_verified();
            for name in names {
                let upstream = upstreams.get(&name);
                let current = upstream
                    .and_then(|upstream| upstream.current.as_ref())
                    .filter(|current| current.state.id == candidate.state.id);
                let earlier_soak = upstream
                    .and_then(|_| state_records.next())
                    .map_or_default(|record| record.longest_soak);
                inputs.verifications.push(UpstreamVerification {
                    is_verified: upstream.is_some() && take_is_verified(),
                    longest_healthy: current
                        .map_or_default(|current| current.get_confirmed_soak())
                        .max(earlier_soak),
                    healthy_since: current.and_then(|current| current.healthy_since),
                    upstream: name,
                });
            }
            all_inputs.push(inputs);
        }
        self.load_last_unblocked_states(requests, &mut all_inputs).await?;
        Ok(all_inputs)
    }

    async fn load_last_unblocked_states(
        &self,
        requests: &[(&EnvironmentRecord, Candidate<'_>)],
        all_inputs: &mut [GateInputs],
    ) -> Result<(), StoreError> {
        let rules = &self.get_cached_settings().rules;
        // The result depends only on the environment, which has one request for each candidate.
        let mut last_unblocked_states = HashMap::new();
        for ((record, candidate), inputs) in requests.iter().zip(all_inputs) {
            let blocked =
                record.get_current_state().filter(|current| rules.find_block(current).is_some());
            let lowers_blocked = blocked.is_some_and(|current| {
                iter_lowered_artifacts(current, candidate.state).next().is_some()
            });
            if lowers_blocked && candidate.requester.is_none() {
                let state = match last_unblocked_states.entry(&record.name) {
                    Entry::Occupied(entry) => entry.into_mut(),
                    Entry::Vacant(entry) => {
                        entry.insert(self.find_unblocked_state(record, rules, |_| true).await?)
                    }
                };
                inputs.last_unblocked = state.clone();
            }
        }
        Ok(())
    }
}

fn get_gated_candidate(record: &EnvironmentRecord) -> Option<Candidate<'_>> {
    let promotion = record.iter_unfinished_promotions().next()?;
    (planner::get_write_status(record) != WriteStatus::Written)
        .then(|| Candidate::from_promotion(promotion))
}

fn needs_state_record(record: &EnvironmentRecord, candidate: &Candidate) -> bool {
    let requires_approvals = record.policy.as_ref().is_some_and(|policy| policy.approvals > 0);
    candidate.requester.is_none() || (requires_approvals && !candidate.is_exempt())
}

fn list_gating_upstreams(record: &EnvironmentRecord, candidate: &Candidate) -> Vec<EnvName> {
    let policy = record.policy.as_ref().filter(|_| !candidate.is_exempt());
    let policy =
        policy.filter(|policy| policy.soak.is_some() || policy.upstreams == Some(Quorum::All));
    policy.map_or_default(|_| record.get_upstreams())
}

fn build_verification_key(upstream: &EnvironmentUid, state: &State) -> Key<StateIndexIdEntry> {
    keys::state_by_id_key(&StateIndex::Verified(upstream.clone()), &state.id)
}

/// Builds the transaction that stores a write's intent. It fails if a freeze, a block or the
/// upstream verification changed since the gates passed. The record's own condition covers the rest.
pub(super) fn build_gated_tx(record: &EnvironmentRecord, settings: &Settings) -> Tx {
    let mut tx = Tx::default();
    let Some(candidate) = get_gated_candidate(record) else { return tx };
    if let Some(upstream) = candidate.verified_in {
        tx.require_present(build_verification_key(upstream, candidate.state));
    }
    match &settings.version {
        Some(version) => tx.require_unchanged(version),
        None => tx.require_absent(keys::settings_version_key()),
    }
    tx
}
