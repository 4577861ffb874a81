//! Assesses the current state's health, and records the result.

use std::cmp::Reverse;

use futures::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};

use super::{
    PartApplications, Requeue,
    applications::MAX_CONCURRENT_PARTS,
    part::{PartAssessment, PartAssessor},
};
use crate::{
    domain::{
        environment_update::EnvironmentUpdate, health_transition::HealthTiming,
        rollout::RolloutHealth,
    },
    engine::{client_factory::ClientFactory, environment_record::update_watched_applications},
    model::{
        CurrentState, EnvironmentRecord, Health, HealthStatus, OperationError, PartName,
        StateEvent, Task, truncate_text,
    },
    store::Tx,
};

/// After this duration, an inconclusive health status is rechecked only by the Argo CD poll.
const ACTIVE_POLL_WINDOW: SignedDuration = SignedDuration::from_hours(1);
const MAX_ISSUES: usize = 20;
const MAX_PART_ISSUE_CHARS: usize = 200;

pub struct EnvironmentAssessment {
    /// The parts that the state is deployed to, worst health first.
    parts: Vec<PartAssessment>,
    checks: Health,
    /// Why the state cannot be healthy, regardless of `parts` and `checks`.
    precondition_health: Health,
}

impl EnvironmentAssessment {
    fn find_error(&self) -> Option<&OperationError> {
        self.parts.iter().find_map(|part| part.error.as_ref())
    }

    fn get_health(&self) -> Health {
        let parts = self.parts.iter().map(|part| part.health.clone());
        let mut health =
            Health::aggregate(parts.chain([self.checks.clone(), self.precondition_health.clone()]));
        health.issues.truncate(MAX_ISSUES);
        health
    }

    fn list_part_health(&self) -> Vec<(PartName, Health)> {
        self.parts.iter().map(|part| (part.name.clone(), part.health.clone())).collect()
    }

    fn get_timing(&self) -> HealthTiming {
        HealthTiming::aggregate(self.parts.iter().map(|part| part.timing))
    }

    /// Advances or stops a rollout. Returns when to reconcile again.
    pub fn advance_rollout(&self, update: &mut EnvironmentUpdate, may_continue: bool) -> Requeue {
        if update.record.get_run_between_stages().is_none() {
            if update.record.get_run_before_stage().is_some() {
                update.cancel_stage_if_unhealthy(&self.list_part_health(), &self.checks);
            }
            return Requeue::Idle;
        }
        let requeue_at = update.advance_rollout(RolloutHealth {
            parts: self.list_part_health(),
            checks: self.checks.clone(),
            error: self.find_error().cloned(),
            may_continue,
            is_suspended: self.get_timing().is_suspended,
            changed_at: self.get_timing().changed_at,
        });
        // If the rollout ended, requeue immediately to select the next promotion.
        if update.record.run.is_some() { requeue_at.into() } else { Requeue::At(update.now) }
    }
}

/// Returns `None` while the current state, or one of its stages, is still being deployed.
pub async fn assess_environment(
    clients: &ClientFactory<'_>,
    record: &EnvironmentRecord,
    applications: &[PartApplications<'_>],
    now: Timestamp,
) -> Option<EnvironmentAssessment> {
    let current = record.current.as_ref()?;
    if record.has_run_written() && record.get_run_before_stage().is_none() {
        return None;
    }
    let mut assessments = Vec::new();
    let mut unreached = Vec::new();
    for applications in applications {
        match PartAssessor::new(clients, record, applications, now) {
            Some(assessor) => assessments.push(assessor.assess_health()),
            None => unreached.push(applications.part.name.clone()),
        }
    }
    let mut parts: Vec<_> =
        stream::iter(assessments).buffered(MAX_CONCURRENT_PARTS).collect().await;
    parts.sort_by_key(|part| Reverse(part.health.status));
    let checks = if parts.is_empty() {
        Health::HEALTHY
    } else {
        current.assess_reported_checks(record.spec.get_checks())
    };
    Some(EnvironmentAssessment {
        parts,
        checks,
        precondition_health: check_preconditions(record, current, &unreached),
    })
}

fn check_preconditions(
    record: &EnvironmentRecord,
    current: &CurrentState,
    unreached: &[PartName],
) -> Health {
    let promotion = &current.promotion;
    let names = PartName::format_list(unreached);
    let reason = if record.get_run_before_stage().is_some() {
        return Health::with_issue(
            HealthStatus::Progressing,
            format!("it has yet to reach {names}"),
        );
    } else if unreached.iter().any(|name| *name != PartName::Whole) {
        format!("promotion {promotion} did not reach {names}")
    } else if !current.is_fully_written() {
        format!("promotion {promotion} did not finish")
    } else if !record.spec.has_health_checks() && !record.spec.assumes_healthy() {
        "there is nothing to check; name an Argo CD application, or set verification".to_owned()
    } else {
        return Health::HEALTHY;
    };
    Health::with_issue(HealthStatus::Unknown, reason)
}

pub fn record_assessment(
    update: &mut EnvironmentUpdate,
    tx: &mut Tx,
    assessment: &EnvironmentAssessment,
) -> Requeue {
    let EnvironmentUpdate { record, state_events, now, .. } = update;
    let now = *now;
    let Some(current) = &mut record.current else { return Requeue::Idle };
    let health = assessment.get_health();
    let status = health.status;
    let verdict = match status {
        HealthStatus::Healthy => Some(StateEvent::Healthy),
        HealthStatus::Unhealthy => Some(StateEvent::Unhealthy),
        HealthStatus::Progressing | HealthStatus::Unknown => None,
    };
    if let Some(event) = verdict
        && current.last_conclusive_health.replace(status) != Some(status)
    {
        state_events.push((current.state.clone(), event));
    }
    current.state.health = Some(health);
    current.health_error = assessment.find_error().map(ToString::to_string);
    assessment.parts.iter().for_each(|part| record_part_health(current, part));
    let is_soak_check =
        current.health_error.is_none() && std::mem::take(&mut record.is_soak_check_requested);
    // A pending promotion makes this one of the last checks before the state is replaced.
    let confirms_soak = is_soak_check || !record.queue.is_empty() || record.run.is_some();
    let healthy_since = current.healthy_since;
    current.update_timers(status, assessment.get_timing(), confirms_soak, now);
    if is_soak_check || current.healthy_since.is_some_and(|since| Some(since) != healthy_since) {
        tx.enqueue_task(Task::EnqueueDownstream(record.name.clone()));
    }

    let since = current.get_rollout_start();
    let is_recent = now < since + ACTIVE_POLL_WINDOW;
    // Reported checks need no timer: `report` enqueues the environment.
    let needs_timer = |part: &PartAssessment| match (&part.error, part.health.status) {
        // The poll detects an application that changes or recovers, but not Git host recovery.
        (Some(_), _) if part.observed.iter().all(|observed| observed.fingerprint.is_some()) => true,
        (_, HealthStatus::Healthy | HealthStatus::Unhealthy) => false,
        _ => is_recent && !part.observed.is_empty(),
    };
    let mut requeue = Requeue::Idle;
    for part in &assessment.parts {
        requeue = requeue.min(part.deadline.map_or(Requeue::Idle, Requeue::At));
        if needs_timer(part) {
            requeue = requeue.min(Requeue::with_backoff(since, now, SignedDuration::from_secs(2)));
        }
    }
    let observed = assessment.parts.iter().flat_map(|part| part.observed.clone()).collect();
    if update_watched_applications(record, observed) { requeue } else { Requeue::At(now) }
}

fn record_part_health(
    current: &mut CurrentState,
    PartAssessment { name, health, check_state, .. }: &PartAssessment,
) {
    let Some(deployed_part) =
        current.parts.iter_mut().find(|deployed_part| deployed_part.name == *name)
    else {
        current.health_check = check_state.clone();
        return;
    };
    let issue = health.issues.first().and_then(|issue| issue.strip_prefix(&format!("{name}: ")));
    deployed_part.issue = issue.map(|issue| truncate_text(issue.to_owned(), MAX_PART_ISSUE_CHARS));
    deployed_part.health = health.status;
    deployed_part.health_check = check_state.clone();
}
