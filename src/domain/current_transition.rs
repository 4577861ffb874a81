//! Replaces an environment's current state.

use std::collections::BTreeMap;

use jiff::SignedDuration;

use super::environment_update::EnvironmentUpdate;
use crate::model::{
    CurrentState, Health, HealthCheckState, HealthStatus, PartName, PromotionRun, Rejection,
    StateEvent, Trigger, compute_fingerprint,
};

impl EnvironmentUpdate {
    /// Makes the run's state current. Called after each side effect of the run.
    pub fn set_current_state(&mut self) {
        let Some(run) = self.record.run.clone() else { return };
        let promotion = &run.promotion;
        if !self.record.has_run_written() {
            let is_manual = promotion.get_trigger() == Trigger::Manual;
            self.record
                .rollbacks
                .retain(|rollback| !(is_manual && rollback.is_undone_by(&promotion.state)));
            self.record_state_event(
                &promotion.state,
                StateEvent::Deployed { at: self.now, is_manual },
            );
        }
        let mut current = self.build_current_state(&run);
        match self.record.current.take() {
            None => {}
            Some(previous) if previous.state.id == current.state.id => {
                current.inherit_from(previous, &run)
            }
            Some(previous) => {
                current.position += 1;
                self.retire_state(&previous);
                if promotion.status.hotfix {
                    self.record_state_event(&previous.state, StateEvent::Hotfixed);
                }
                // The state may have become current after the rollback was requested.
                if promotion.status.rollback {
                    self.record_state_event(
                        &previous.state,
                        StateEvent::Rejected(Rejection::RolledBack),
                    );
                }
            }
        }
        self.record.current = Some(current);
    }

    /// Moves `previous` to the history.
    fn retire_state(&mut self, previous: &CurrentState) {
        self.retired_entry = Some(previous.to_history_entry());
        let event = match previous.last_conclusive_health {
            Some(HealthStatus::Unhealthy) => StateEvent::Rejected(Rejection::Unhealthy),
            _ => StateEvent::Replaced { longest_soak: previous.get_confirmed_soak() },
        };
        self.record_state_event(&previous.state, event);
    }

    fn build_current_state(
        &self,
        PromotionRun { promotion, branch_writes, .. }: &PromotionRun,
    ) -> CurrentState {
        let mut state = promotion.state.clone();
        for commit in &mut state.commits {
            let write = branch_writes.iter().find(|write| write.written.repo == commit.repo_url);
            commit.health_check_commit = write.map(|write| write.written.commit.clone());
        }
        let issue = format!("promotion {} has not been judged yet", promotion.metadata.name);
        state.health = Some(Health::with_issue(HealthStatus::Progressing, issue));
        CurrentState {
            state,
            position: self.record.get_history_end(),
            since: self.now,
            promotion_id: promotion.compute_id(),
            promotion: promotion.metadata.name.clone(),
            mechanisms_fingerprint: None,
            completed_at: None,
            branch_writes: branch_writes.clone(),
            health_check: HealthCheckState::default(),
            parts: Vec::new(),
            last_conclusive_health: None,
            health_error: None,
            healthy_since: None,
            healthy_until: None,
            unhealthy_since: None,
            paused_since: None,
            paused_duration: SignedDuration::ZERO,
            longest_soak: SignedDuration::ZERO,
            was_ever_healthy: false,
            has_new_inputs: false,
            is_sync_incomplete: false,
            is_resyncing: false,
            is_rollback: promotion.status.rollback,
            is_auto_rollback: promotion.get_trigger() == Trigger::AutoRollback,
            can_auto_rollback: !promotion.status.rollback,
            reports: BTreeMap::new(),
        }
    }
}

impl CurrentState {
    /// Deploying the same state again preserves its soak and reports. With nothing to write, it also
    /// preserves its history entry and its healthy period.
    fn inherit_from(&mut self, mut previous: Self, run: &PromotionRun) {
        let is_same_promotion = previous.promotion_id == self.promotion_id;
        // A rollback of one instance leaves the others as an earlier rollback deployed them.
        let instance = run.promotion.status.instance.clone().map(PartName::Instance);
        if !is_same_promotion {
            previous.parts.retain(|part| Some(&part.name) != instance.as_ref());
        }
        if is_same_promotion || instance.is_some() {
            self.merge_earlier_stages(&mut previous);
        }
        self.has_new_inputs = previous.has_new_inputs;
        self.longest_soak = previous.get_confirmed_soak();
        self.can_auto_rollback = previous.can_auto_rollback && !previous.was_ever_healthy;
        let was_deployed = match is_same_promotion {
            true => previous.is_resyncing,
            false => previous.mechanisms_fingerprint == Some(compute_fingerprint(run.get_plan())),
        };
        if was_deployed && run.promotion.status.commits.is_empty() {
            self.is_resyncing = true;
            self.since = previous.since;
            self.promotion = previous.promotion;
            self.healthy_since = previous.healthy_since;
            self.healthy_until = previous.healthy_until;
        }
        self.reports = previous.reports;
    }
}
