//! All transitions of an environment record. An update is stored in one write, conditional on the
//! original record being unchanged, so each transition is atomic.

use jiff::{SignedDuration, Timestamp};

use crate::model::{
    Branch, BranchWrite, CurrentState, EnvironmentRecord, EnvironmentSpec, ExcludedState,
    HealthStatus, HistoryEntry, Hold, OperationError, Outcome, PartName, Phase, Promotion,
    PromotionRun, PullRequestProgress, Rejection, RetryPolicy, Rollout, State, StateEvent, Step,
    compute_fingerprint,
};

/// A promotion raises an alert after continuous transient errors for this duration.
pub const STALL_ALERT_DELAY: SignedDuration = SignedDuration::from_mins(15);
/// How long a request whose response was lost could still take effect.
pub const IN_FLIGHT_WINDOW: SignedDuration = SignedDuration::from_mins(2);
const MAX_EXCLUDED_STATES: usize = 8;

#[derive(Debug, Clone)]
pub struct EnvironmentUpdate {
    pub record: EnvironmentRecord,
    pub now: Timestamp,
    pub created_promotions: Vec<Promotion>,
    pub ended_promotions: Vec<Promotion>,
    /// The state that stopped being current.
    pub retired_entry: Option<HistoryEntry>,
    /// Applied in order to the environment's state records.
    pub state_events: Vec<(State, StateEvent)>,
    pub newly_stalled: Option<Promotion>,
    pub newly_awaiting_approval: Option<State>,
}

impl EnvironmentUpdate {
    pub fn new(record: &EnvironmentRecord, now: Timestamp) -> Self {
        Self {
            record: record.clone(),
            now,
            created_promotions: Vec::new(),
            ended_promotions: Vec::new(),
            retired_entry: None,
            state_events: Vec::new(),
            newly_stalled: None,
            newly_awaiting_approval: None,
        }
    }

    /// Promotions that have not started are decided and checked again under `spec`.
    pub fn set_spec(&mut self, spec: EnvironmentSpec) {
        let record = &mut self.record;
        if compute_fingerprint(&spec.subscriptions)
            != compute_fingerprint(&record.spec.subscriptions)
        {
            let discovery = &mut record.discovery;
            discovery.up_to_date = false;
            discovery.debouncing = None;
            discovery.errors = Vec::new();
            discovery.notes = Vec::new();
            discovery.edited_at = spec.subscriptions.repos.as_ref().map(|_| self.now);
        }
        let all_mechanisms = spec.promotion_mechanisms.merge_all_parts().into_owned();
        let updates = all_mechanisms.group_updates_by_branch();
        let branches: Vec<_> =
            updates.iter().map(|u| compute_fingerprint(&u.to_branch_id())).collect();
        record.value_fingerprints.retain(|branch, _| branches.contains(branch));
        record.spec = spec;
        record.generation += 1;
        if let Some(run) = record.run.take_if(|run| !run.has_started()) {
            record.queue.insert(0, run.promotion);
        }
        self.end_unstarted_promotions(Promotion::is_automatic, &Outcome::EnvironmentEdited);
    }

    /// `promotion` supersedes the automatic promotions that have not started. A rollback also
    /// supersedes the manual ones.
    pub fn enqueue_promotion(&mut self, promotion: Promotion) {
        let is_rollback = promotion.status.rollback;
        self.end_unstarted_promotions(
            |existing| existing.is_automatic() || is_rollback,
            &Outcome::Superseded { by: promotion.metadata.name.clone() },
        );
        self.created_promotions.push(promotion.clone());
        self.record.queue.push(promotion);
    }

    pub fn set_hold(&mut self, actor: String, reason: String) -> &Hold {
        self.record.hold.insert(Hold { since: self.now, by: actor, reason })
    }

    /// Triggers only one notification per state.
    pub fn request_approval(&mut self, state: State) {
        if self.record.approval_requested_for.replace(state.id.clone()).as_ref() != Some(&state.id)
        {
            self.newly_awaiting_approval = Some(state);
        }
    }

    pub fn clear_hold(&mut self) -> Option<Hold> {
        self.record.excluded_states.clear();
        self.record.hold.take()
    }

    pub fn end_unstarted_promotions(
        &mut self,
        predicate: impl Fn(&Promotion) -> bool,
        outcome: &Outcome,
    ) {
        let run = self.record.run.take_if(|run| !run.has_started() && predicate(&run.promotion));
        let queued: Vec<_> =
            self.record.queue.extract_if(.., |promotion| predicate(promotion)).collect();
        for promotion in run.map(|run| run.promotion).into_iter().chain(queued) {
            self.record_end(promotion, outcome.clone());
        }
    }

    /// Returns the run's promotion, or else the first in the queue.
    pub fn get_active_promotion(&mut self) -> Option<&mut Promotion> {
        let EnvironmentRecord { run, queue, .. } = &mut self.record;
        run.as_mut().map(|run| &mut run.promotion).or(queue.first_mut())
    }

    pub fn get_review(&mut self) -> Option<&mut PullRequestProgress> {
        match &mut self.record.run.as_mut()?.step {
            Step::PullRequest(review) => Some(review),
            _ => None,
        }
    }

    pub fn end_active_promotion(&mut self, outcome: Outcome) {
        let has_written = self.record.has_run_written();
        let promotion = match self.record.run.take() {
            Some(run) => {
                // Auto-sync can still deploy the state, so its health must be assessed.
                if let Some(current) = self.record.current.as_mut().filter(|_| has_written) {
                    current.is_sync_incomplete =
                        run.rollout.is_none() && matches!(run.step, Step::Sync { .. });
                    current.completed_at = Some(self.now);
                }
                run.promotion
            }
            None if self.record.queue.is_empty() => return,
            None => self.record.queue.remove(0),
        };
        self.record_end(promotion, outcome);
    }

    fn record_end(&mut self, mut promotion: Promotion, outcome: Outcome) {
        let status = &mut promotion.status;
        status.phase = outcome.get_phase();
        status.error = (outcome != Outcome::Completed).then(|| outcome.to_string());
        status.outcome = Some(outcome);
        status.waiting = None;
        status.times.ended = Some(self.now);
        status.times.failing_since = None;
        self.ended_promotions.push(promotion);
    }

    /// Excludes `state` from automatic promotion under the spec of `generation`, until `resume`.
    pub fn exclude_state(&mut self, state: &State, generation: u64, reason: String) {
        let state = state.to_state_ref();
        let excluded_states = &mut self.record.excluded_states;
        excluded_states.retain(|existing| existing.state != state);
        excluded_states.insert(0, ExcludedState { state, generation, reason, is_resumable: true });
        excluded_states.truncate(MAX_EXCLUDED_STATES);
    }

    pub fn record_state_event(&mut self, state: &State, event: StateEvent) {
        self.state_events.push((state.clone(), event));
    }

    /// A state that is `Unhealthy` is rejected for that reason instead.
    pub fn reject_current_state(&mut self, rejection: Rejection) {
        let Some(current) = &self.record.current else { return };
        let is_unhealthy = current.last_conclusive_health == Some(HealthStatus::Unhealthy);
        let rejection = if is_unhealthy { Rejection::Unhealthy } else { rejection };
        self.state_events.push((current.state.clone(), StateEvent::Rejected(rejection)));
    }

    /// Fails the active promotion if `error` is terminal, and otherwise records `error` for a retry.
    pub fn handle_error(&mut self, error: &OperationError) {
        if error.is_transient() {
            return self.record_error(error);
        }
        let generation = self.record.run.as_ref().map_or(self.record.generation, |r| r.generation);
        let Some(Promotion { metadata, state, .. }) = self.get_active_promotion().cloned() else {
            return;
        };
        self.record.failure = Some(format!("promotion {} failed: {error}", metadata.name));
        self.exclude_state(&state, generation, format!("promotion {} failed", metadata.name));
        self.end_active_promotion(Outcome::Failed { error: error.to_string() });
    }

    pub fn record_error(&mut self, error: &OperationError) {
        let now = self.now;
        if let (Some(run), RetryPolicy::After(delay)) = (&mut self.record.run, error.retry) {
            run.not_before = Some(now + delay);
        }
        let Some(promotion) = self.get_active_promotion() else { return };
        promotion.status.error = Some(error.to_string());
        promotion.status.waiting = None;
        let failing_since = *promotion.status.times.failing_since.get_or_insert(now);
        if now >= failing_since + STALL_ALERT_DELAY && !promotion.is_stall_reported {
            promotion.is_stall_reported = true;
            self.newly_stalled = Some(promotion.clone());
        }
    }

    /// Clears the active promotion's error and sets its `waiting` reason.
    pub fn record_progress(&mut self, waiting: Option<String>) {
        if let Some(Promotion { status, is_stall_reported, .. }) = self.get_active_promotion() {
            *is_stall_reported = false;
            status.error = None;
            status.waiting = waiting;
            status.times.failing_since = None;
        }
    }

    /// Creates a run for the first queued promotion, which has passed its checks except for any
    /// `deferred` instances.
    pub fn begin_run(&mut self, deferred: Vec<PartName>) {
        let mut promotion = self.record.queue.remove(0);
        // Resets the status, as a spec change may have requeued the promotion.
        let status = &mut promotion.status;
        status.times.checked = Some(self.now);
        status.stage = None;
        status.preflight = Vec::new();
        let mechanisms = self.record.spec.promotion_mechanisms.clone();
        // A rollback repairs the broken instances first.
        let deployed_parts = self.record.current.iter().flat_map(|current| &current.parts);
        let urgent: Vec<_> = deployed_parts
            .filter(|part| promotion.status.rollback && part.health != HealthStatus::Healthy)
            .map(|part| part.name.clone())
            .collect();
        let mut rollout = mechanisms
            .is_staged()
            .then(|| Rollout::new(mechanisms.clone(), &urgent, deferred, self.now));
        if let Some((rollout, instance)) = rollout.as_mut().zip(promotion.status.instance.clone()) {
            rollout.stages = vec![vec![PartName::Instance(instance)]];
        }
        self.record.run = Some(PromotionRun {
            promotion,
            mechanisms,
            generation: self.record.generation,
            branch_writes: Vec::new(),
            step: Step::Prepare,
            has_patched: false,
            rendered: Vec::new(),
            not_before: None,
            cancel_reason: None,
            rollout,
        });
        self.begin_stage(1);
    }

    /// After this the promotion may have had side effects, so only its own task can end it.
    pub fn start_promotion(&mut self) {
        if let Some(run) = self.record.run.as_mut().filter(|run| !run.has_started()) {
            run.promotion.status.phase = Phase::Promoting;
            run.promotion.status.times.started = Some(self.now);
        }
    }

    /// Advances to the next Git update, or else to the Argo CD sync, or else completes.
    pub fn advance_step(&mut self) {
        self.record_progress(None);
        let Some(run) = &mut self.record.run else { return };
        let bookfile_branch = run.get_rendered_update().and_then(|r| r.pull_request_branch.clone());
        let build_review_step = |head| Step::PullRequest(PullRequestProgress::new(head));
        run.step = match (run.get_current_update(), bookfile_branch) {
            (Some(_), _) if run.promotion.status.direct => Step::Write { intent: None },
            (Some(_), Some(head)) => build_review_step(head),
            (Some(update), None) if update.requires_pull_request() => {
                build_review_step(build_head_branch(&run.promotion, run.branch_writes.len()))
            }
            (Some(_), None) => Step::Write { intent: None },
            (None, _) if run.mechanisms.app_updates.is_empty() => return self.complete_promotion(),
            (None, _) => Step::Sync { synced_count: 0 },
        };
    }

    /// Records that the branch contains the pending Git update. `has_new_commit` is false if it
    /// already did.
    pub fn finish_branch_update(&mut self, branch_write: BranchWrite, has_new_commit: bool) {
        self.start_promotion();
        let Some(run) = &mut self.record.run else { return };
        // Existing reports that a module was applied refer to the files before this commit.
        if has_new_commit
            && run.get_current_update().is_some_and(|update| update.iter_modules().next().is_some())
        {
            for current in
                self.record.current.iter_mut().filter(|c| c.state.id == run.promotion.state.id)
            {
                current.reports.clear();
                current.has_new_inputs |= current.promotion_id != run.promotion.compute_id();
            }
        }
        let status = &mut run.promotion.status;
        status.commits.extend(has_new_commit.then(|| branch_write.written.clone()));
        status.times.written = Some(self.now);
        run.branch_writes.push(branch_write);
        self.set_current_state();
        self.advance_step();
    }

    /// Records that an application of the current stage is patched or syncing.
    pub fn record_patch(&mut self) {
        self.record.run.iter_mut().for_each(|run| run.has_patched = true);
        if !self.record.has_run_written() {
            self.set_current_state();
        }
    }

    pub fn finish_application(&mut self) {
        self.record_progress(None);
        if let Some(PromotionRun { step: Step::Sync { synced_count: done }, mechanisms, .. }) =
            &mut self.record.run
        {
            *done += 1;
            if *done == mechanisms.app_updates.len() && self.finish_stage() {
                self.complete_promotion();
            }
        }
    }

    /// If the current state is `newest` again, updates its `first_seen`. The next healthy assessment
    /// propagates it downstream with the new timestamp.
    pub fn renew_current_state(&mut self, newest: &State) {
        if let Some(CurrentState { state, last_conclusive_health, .. }) = &mut self.record.current
            && state.id == newest.id
            && state.first_seen < newest.first_seen
        {
            state.first_seen = newest.first_seen;
            last_conclusive_health.take_if(|status| *status == HealthStatus::Healthy);
        }
    }

    fn complete_promotion(&mut self) {
        let Some(run) = self.record.run.take() else { return };
        let is_partial = run.promotion.status.instance.is_some();
        if let Some(current) = &mut self.record.current {
            current.mechanisms_fingerprint =
                (!is_partial).then(|| compute_fingerprint(run.get_plan()));
            current.completed_at = Some(self.now);
        }
        // The keys that are no longer written are known only after the last stage.
        if let Some(rollout) = run.rollout.filter(|_| !is_partial) {
            self.record.value_fingerprints = rollout.value_fingerprints;
        }
        self.record.failure = None;
        self.record_end(run.promotion, Outcome::Completed);
    }
}

/// Returns a pull request head branch that is unique to the promotion's stage and `update_index`.
fn build_head_branch(promotion: &Promotion, update_index: usize) -> Branch {
    let environment = promotion.environment.to_string().replace(['.', '/'], "-");
    let id = compute_fingerprint(&(promotion.compute_stage_id(), update_index));
    format!("towpath/{environment:.80}-{id}")
        .parse()
        .expect("environment names contain only characters valid in a ref")
}
