//! Decides whether the active promotion continues, waits or ends, for every mechanism.

use jiff::{SignedDuration, Timestamp};

use super::{Evidence, NextAction, Plan};
use crate::{
    domain::gates::{Candidate, check_gates},
    model::{EnvironmentRecord, Outcome, Phase, Promotion, PromotionRun, Step, WaitReason},
};

/// How long a stalled promotion delays an automatic successor, an edit or a deletion.
const STALL_TIMEOUT: SignedDuration = SignedDuration::from_mins(1);
/// A fallback: a completed soak check enqueues the downstream environments.
const SOAK_RECHECK_INTERVAL: SignedDuration = SignedDuration::from_secs(30);

/// Whether the current stage of the active promotion has deployed anything.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WriteStatus {
    NotWritten,
    /// A commit, merge or patch may have taken effect without being recorded.
    Unconfirmed,
    Written,
}

pub fn get_write_status(record: &EnvironmentRecord) -> WriteStatus {
    let Some(run) = &record.run else { return WriteStatus::NotWritten };
    let is_written = !run.branch_writes.is_empty()
        || run.has_patched
        || (run.rollout.is_none() && record.has_run_written());
    match run.step {
        Step::AwaitHealth { .. } => WriteStatus::NotWritten,
        _ if is_written => WriteStatus::Written,
        Step::Sync { synced_count: 1.. } => WriteStatus::Written,
        _ if has_unconfirmed_write(run) => WriteStatus::Unconfirmed,
        _ => WriteStatus::NotWritten,
    }
}

fn has_unconfirmed_write(run: &PromotionRun) -> bool {
    match &run.step {
        Step::Prepare | Step::AwaitHealth { .. } => false,
        Step::Write { intent } => intent.is_some(),
        Step::PullRequest(progress) => progress.opened_after.is_some(),
        Step::Sync { synced_count } => {
            let update = &run.mechanisms.app_updates[*synced_count];
            run.has_started() && !update.source_updates.is_empty()
        }
    }
}

pub(super) fn plan_promotion(
    record: &EnvironmentRecord,
    promotion: &Promotion,
    evidence: &Evidence,
    now: Timestamp,
    plan: &mut Plan,
) -> NextAction {
    let wait = |detail: String| {
        NextAction::Wait(WaitReason::Waiting { promotion: promotion.metadata.name.clone(), detail })
    };
    let gate_error = match get_write_status(record) {
        WriteStatus::Written => None,
        WriteStatus::NotWritten | WriteStatus::Unconfirmed => {
            let candidate = Candidate::from_promotion(promotion);
            check_gates(record, evidence.rules, &candidate, &evidence.active, now).err()
        }
    };
    let Some(run) = &record.run else {
        if promotion
            .status
            .instance
            .as_ref()
            .is_some_and(|name| !record.spec.promotion_mechanisms.has_instance(name))
        {
            return NextAction::Finish(Outcome::EnvironmentEdited);
        }
        return match (gate_error, record.patch_in_flight_until.filter(|until| now < *until)) {
            (Some(error), _) if error.awaits_check_in.is_some() => {
                plan.watch_gate(&error);
                plan.schedule_recheck(Some(now + SOAK_RECHECK_INTERVAL));
                wait(error.to_string())
            }
            (Some(error), _) => NextAction::Finish(Outcome::Blocked(error)),
            (None, Some(until)) => {
                plan.schedule_recheck(Some(until));
                wait(format!("an unanswered Argo CD request could take effect until {until}"))
            }
            (None, None) => NextAction::Continue,
        };
    };

    let paused_after =
        promotion.status.stage.as_ref().filter(|_| record.get_run_between_stages().is_some());
    let outcome = match (find_interruption(record, run, now), gate_error, paused_after) {
        (Some(outcome), ..) => Some(outcome),
        // The fix for a blocked version must not queue behind it.
        (None, Some(error), Some(stage)) => match record.queue.first() {
            Some(next) => Some(Outcome::Superseded { by: next.metadata.name.clone() }),
            None => {
                plan.watch_gate(&error);
                return wait(format!("it is paused after {stage}: {error}"));
            }
        },
        (None, error, _) => error.map(Outcome::Blocked),
    };
    // A rate limit must not delay a queued promotion, a deletion or a cancellation.
    let is_urgent = !record.queue.is_empty() || record.deleting || run.cancel_reason.is_some();
    match (outcome, run.not_before.filter(|until| now < *until && !is_urgent)) {
        (Some(outcome), _) if !has_unconfirmed_write(run) => NextAction::Finish(outcome),
        (_, Some(until)) => {
            plan.schedule_recheck(Some(until));
            NextAction::Wait(describe_progress(promotion))
        }
        (Some(outcome), None) => NextAction::ConfirmThenFinish(outcome),
        (None, None) => NextAction::Continue,
    }
}

/// Finds a request, or a queued promotion, that ends `run` regardless of the gates.
fn find_interruption(
    record: &EnvironmentRecord,
    run: &PromotionRun,
    now: Timestamp,
) -> Option<Outcome> {
    if let Some(reason) = &run.cancel_reason {
        return Some(Outcome::Cancelled { reason: reason.clone() });
    }
    let stalled_since = get_stall_start(run);
    let has_timed_out = stalled_since.is_some_and(|since| now >= since + STALL_TIMEOUT);
    // These can wait indefinitely.
    let yields_to_any = has_timed_out || matches!(run.step, Step::PullRequest(_));
    let yields_to_user = yields_to_any || run.rollout.is_some();
    let successor = record.queue.iter().find(|queued| match queued.is_automatic() {
        true => yields_to_any,
        false => yields_to_user || stalled_since.is_some(),
    });
    if let Some(successor) = successor {
        Some(Outcome::Superseded { by: successor.metadata.name.clone() })
    } else if record.deleting && yields_to_user {
        Some(Outcome::EnvironmentDeleted)
    } else {
        // The run uses the mechanisms that it started with, which the edit may have corrected.
        let is_outdated = run.generation != record.generation && run.promotion.is_automatic();
        let is_failing = has_timed_out && run.promotion.status.error.is_some();
        (is_outdated && is_failing).then_some(Outcome::EnvironmentEdited)
    }
}

/// Since when `run` has been failing, or waiting for Argo CD to accept a sync.
fn get_stall_start(run: &PromotionRun) -> Option<Timestamp> {
    let status = &run.promotion.status;
    if matches!(run.step, Step::Sync { .. }) && status.waiting.is_some() {
        return Some(run.get_wait_start());
    }
    status.times.failing_since
}

pub fn describe_progress(Promotion { metadata, status, .. }: &Promotion) -> WaitReason {
    let promotion = metadata.name.clone();
    match (status.error.clone(), status.waiting.clone(), status.phase) {
        (Some(error), _, _) => WaitReason::Retrying { promotion, error },
        (None, Some(detail), _) => WaitReason::Waiting { promotion, detail },
        (None, None, Phase::Pending) => WaitReason::Starting { promotion },
        (None, None, _) => WaitReason::Running { promotion, stage: status.stage.clone() },
    }
}
