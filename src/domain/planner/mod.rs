//! Decides what an environment does next, from stored data only. Reconcilers act on the result,
//! and status, `explain` and dry runs display it.

mod active;
mod auto_rollback;
mod direction;
mod selection;
#[cfg(test)]
mod tests;

use jiff::Timestamp;

pub use self::{
    active::{WriteStatus, describe_progress, get_write_status},
    auto_rollback::{AutoRollbackDecision, plan_auto_rollback},
    direction::{check_rollback_target, is_rollback},
    selection::find_discovery_wait,
};
use super::gates::{GateInputs, GateRules};
use crate::model::{EnvName, EnvironmentRecord, GateError, Outcome, State, WaitReason};

/// The stored data that a decision reads, other than the environment record.
pub struct Evidence<'a> {
    pub rules: &'a GateRules,
    /// The gate inputs of the active promotion.
    pub active: GateInputs,
    /// Available states, newest first. Empty for a task that only executes a step.
    pub candidates: Vec<(State, GateInputs)>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum NextAction {
    Idle,
    /// Create an automatic promotion of `Evidence::candidates[index]`.
    Promote {
        index: usize,
    },
    /// Run the active promotion's checks or current step.
    Continue,
    Wait(WaitReason),
    /// Resolve the active promotion's unconfirmed write. Finish only if it had no effect.
    ConfirmThenFinish(Outcome),
    Finish(Outcome),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Plan {
    pub action: NextAction,
    /// When the passage of time can change the action.
    pub recheck_at: Option<Timestamp>,
    /// The upstream environments that must check health for a soak to end.
    pub soak_checks: Vec<EnvName>,
    /// The newest candidate whose first closed gate is approvals, and its approval count.
    pub awaiting_approval: Option<(State, usize)>,
    /// Whether a state older than all of `Evidence::candidates` could change the plan.
    pub needs_older_candidates: bool,
}

pub fn plan_next_action(record: &EnvironmentRecord, evidence: &Evidence, now: Timestamp) -> Plan {
    let mut plan = Plan {
        action: NextAction::Idle,
        recheck_at: None,
        soak_checks: Vec::new(),
        awaiting_approval: None,
        needs_older_candidates: false,
    };
    selection::select_candidate(record, evidence, now, &mut plan);
    if !matches!(plan.action, NextAction::Promote { .. })
        && let Some(promotion) = record.iter_unfinished_promotions().next()
    {
        plan.action = active::plan_promotion(record, promotion, evidence, now, &mut plan);
    }
    plan
}

impl Plan {
    fn schedule_recheck(&mut self, at: Option<Timestamp>) {
        self.recheck_at = self.recheck_at.into_iter().chain(at).min();
    }

    /// Arranges for a new plan when the gate of `error` can open by itself.
    fn watch_gate(&mut self, error: &GateError) {
        self.schedule_recheck(error.until);
        let upstream = error.awaits_check_in.as_deref().cloned();
        self.soak_checks.extend(upstream.filter(|name| !self.soak_checks.contains(name)));
    }
}
