//! Stage transitions of a rollout, and the conditions that stop it.

use jiff::{SignedDuration, Timestamp};

use super::environment_update::EnvironmentUpdate;
use crate::model::{
    BranchWrite, CurrentState, DeployedPart, Health, HealthCheckState, HealthStatus,
    OperationError, PartName, PromotionRun, Stage, Step,
};

/// The maximum delay before retrying a stage whose health could not be read.
const MAX_RETRY_DELAY: SignedDuration = SignedDuration::from_mins(5);

/// The health of a promotion that is between two stages.
pub struct RolloutHealth {
    /// The health of each part that the state is deployed to.
    pub parts: Vec<(PartName, Health)>,
    /// The health of the reported checks. Before the last stage, only a failure counts.
    pub checks: Health,
    /// The error that prevented assessing a part.
    pub error: Option<OperationError>,
    /// Whether the planner allows the next stage.
    pub may_continue: bool,
    /// Whether a part is paused deliberately, which stops the stage's timeout.
    pub is_suspended: bool,
    /// The latest change of an application's health.
    pub changed_at: Option<Timestamp>,
}

fn get_first_issue(health: &Health) -> String {
    health.issues.first().cloned().unwrap_or_default()
}

fn find_failure<'a>(
    parts: impl IntoIterator<Item = &'a Health>,
    checks: &'a Health,
) -> Option<String> {
    parts
        .into_iter()
        .chain([checks])
        .find(|health| health.status == HealthStatus::Unhealthy)
        .map(get_first_issue)
}

impl CurrentState {
    /// Merges the same promotion's `previous` stages, keeping the newest commit on each branch.
    pub(super) fn merge_earlier_stages(&mut self, previous: &mut Self) {
        let branch_key =
            |write: &BranchWrite| (write.written.repo.clone(), write.written.branch.clone());
        previous
            .branch_writes
            .retain(|old| self.branch_writes.iter().all(|new| branch_key(new) != branch_key(old)));
        self.branch_writes.append(&mut previous.branch_writes);
        self.parts.append(&mut previous.parts);
    }
}

impl EnvironmentUpdate {
    pub(super) fn begin_stage(&mut self, stage_number: usize) {
        let Some(run) = &mut self.record.run else { return };
        if let Some(rollout) = &mut run.rollout {
            if stage_number > 1 {
                rollout.stages.remove(0);
            }
            rollout.stage_started_at = self.now;
            let stage_count = stage_number - 1 + rollout.stages.len();
            let name = PartName::format_list(rollout.get_current_parts());
            run.promotion.status.stage =
                Some(Stage { number: stage_number, count: stage_count, name });
            run.mechanisms = run.get_plan().merge_parts(&run.get_current_parts());
        }
        run.step = Step::Prepare;
        run.has_patched = false;
        run.branch_writes = Vec::new();
        run.rendered = Vec::new();
        let updates = run.mechanisms.group_updates_by_branch();
        let needs_preparing = updates.len() > 1
            || updates.iter().any(|u| u.is_rendered() || u.iter_modules().next().is_some())
            || run
                .rollout
                .as_ref()
                .is_some_and(|rollout| stage_number == 1 || rollout.is_stage_deferred())
            || self.record.spec.preflight.is_some();
        if needs_preparing { self.record_progress(None) } else { self.advance_step() }
    }

    /// Records that the stage is written and synced. Returns whether it was the last stage.
    pub(super) fn finish_stage(&mut self) -> bool {
        let Some(run) = self.record.run.as_mut().filter(|run| run.rollout.is_some()) else {
            return true;
        };
        let deployed_parts = run.get_current_parts().into_iter().map(|part| DeployedPart {
            branch_writes: part.filter_branch_writes(&run.branch_writes),
            name: part.name,
            health_check: HealthCheckState::default(),
            health: HealthStatus::Progressing,
            issue: None,
        });
        let deployed_parts: Vec<_> = deployed_parts.collect();
        let is_last = run.promotion.status.stage.as_ref().is_none_or(|s| s.number == s.count);
        run.step = Step::AwaitHealth { unhealthy_since: None, healthy_since: None };
        self.set_current_state();
        if let Some(current) = &mut self.record.current {
            current.parts.extend(deployed_parts);
        }
        is_last
    }

    /// Cancels a stage that is awaiting a merge or retrying, if an earlier stage is `Unhealthy`.
    /// Only the stage's own task can end it, so this only sets `cancel_reason`.
    pub fn cancel_stage_if_unhealthy(&mut self, parts: &[(PartName, Health)], checks: &Health) {
        let Some(reason) = find_failure(parts.iter().map(|(_, health)| health), checks) else {
            return;
        };
        let is_cancellable =
            |run: &&mut PromotionRun| !run.promotion.status.rollback && run.cancel_reason.is_none();
        let Some(run) = self.record.run.as_mut().filter(is_cancellable) else { return };
        let reason = run.cancel_reason.insert(format!("the rollout stopped: {reason}")).clone();
        let state = run.promotion.state.clone();
        let generation = run.generation;
        self.exclude_state(&state, generation, reason);
    }

    /// Starts the next stage, ends the rollout, or waits. Returns the time of the next check.
    ///
    /// A rollback keeps the stage order and waits, but an unhealthy part does not stop it.
    /// Otherwise one broken instance would leave all later instances on the faulty release.
    pub fn advance_rollout(&mut self, rollout_health: RolloutHealth) -> Option<Timestamp> {
        let now = self.now;
        let timeout = self.record.spec.get_timeout();
        let run = self.record.run.as_mut()?;
        let (Step::AwaitHealth { unhealthy_since, healthy_since }, Some(rollout)) =
            (&mut run.step, &run.rollout)
        else {
            return None;
        };
        let stage = run.promotion.status.stage.clone()?;
        let is_rollback = run.promotion.status.rollback;
        let mut unhealthy_parts = rollout_health.parts;
        unhealthy_parts.retain(|(name, health)| match health.status {
            HealthStatus::Healthy => false,
            status => {
                !is_rollback
                    || (status != HealthStatus::Unhealthy
                        && rollout.get_current_parts().contains(name))
            }
        });
        let is_timing = !unhealthy_parts.is_empty() && !rollout_health.is_suspended;
        *unhealthy_since = is_timing.then(|| unhealthy_since.unwrap_or(now));
        let bake_time = rollout.plan.instanced.as_ref().and_then(|instanced| instanced.bake_time);
        // Health that changed and recovered between two checks restarts the bake.
        let recovered_at = rollout_health.changed_at.map(|at| at.min(now));
        let is_baking = bake_time.is_some() && !is_rollback && unhealthy_parts.is_empty();
        *healthy_since = healthy_since.or(Some(now)).max(recovered_at).filter(|_| is_baking);
        let bake_end = healthy_since.zip(bake_time).map(|(since, bake_time)| since + bake_time.0);
        let deadline = unhealthy_since.map(|since| since + timeout.0);
        let is_timed_out = deadline.is_some_and(|deadline| now >= deadline);
        let (names, healths): (Vec<_>, Vec<_>) = unhealthy_parts.into_iter().unzip();
        let failure = find_failure(&healths, &rollout_health.checks).filter(|_| !is_rollback);
        let to_stop_error = |reason: String| {
            OperationError::terminal(format!("the rollout stopped after {stage}: {reason}"))
        };

        if let Some(reason) = failure {
            self.handle_error(&to_stop_error(reason));
        } else if let Some(error) = rollout_health.error.filter(|_| !is_rollback) {
            self.handle_error(&error);
            return Some(now + MAX_RETRY_DELAY);
        } else if !rollout_health.may_continue {
            return None;
        } else if let Some(health) = healths.first().filter(|_| !(is_timed_out && is_rollback)) {
            if is_timed_out {
                self.handle_error(&to_stop_error(format!(
                    "after {timeout}, {}",
                    get_first_issue(health)
                )));
            } else {
                let reason = format!(
                    "the next stage waits for {} to be Healthy",
                    PartName::format_list(&names)
                );
                self.record_progress(Some(reason));
                return deadline;
            }
        } else if let Some(until) = bake_end.filter(|until| now < *until) {
            self.record_progress(Some(format!("{stage} bakes until {until:.0}")));
            return Some(until);
        } else {
            self.begin_stage(stage.number + 1);
        }
        None
    }
}
