//! The six invariants, the gates and rejections, one module each. Register each check in a list below.

/// Returns the formatted error from a check unless `$condition` holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}

mod durability;
mod gates;
mod idempotency;
mod minimal_edits;
mod monotonicity;
mod rejections;
mod status_reasons;
mod verification;

use std::fmt;

use super::{
    deployments::Deployment,
    observations::{Observations, ObservedEnv},
    pipeline::{Env, Pipeline},
    requests::Requests,
};

type CheckResult = Result<(), String>;
/// Runs for each instance of each environment.
type Check = fn(&SimulationState, &Env, &ObservedEnv) -> CheckResult;

/// Checked after every step.
const STEP_INVARIANTS: &[Check] = &[
    durability::check_acknowledged_promotions_exist,
    durability::check_no_failed_promotions,
    idempotency::check_one_promotion_per_request,
    idempotency::check_one_commit_per_promotion,
    idempotency::check_one_history_entry_per_promotion,
    monotonicity::check_no_automatic_downgrade,
    monotonicity::check_cluster_follows_deployments,
    monotonicity::check_hold_persists,
    monotonicity::check_revert_persists,
    rejections::check_rejected_state_not_redeployed,
    verification::check_healthy_status_accurate,
    verification::check_only_healthy_versions_downstream,
    verification::check_live_digest,
    verification::check_earlier_stage_healthy,
    minimal_edits::check_no_force_push,
    minimal_edits::check_only_tag_and_digest_change,
    status_reasons::check_waits_have_reasons,
    gates::check_freeze_allows_only_rollbacks,
    gates::check_blocked_version_not_written,
    gates::check_soak_and_approval,
];

/// Checked once fault injection has stopped and no task is pending.
const IDLE_INVARIANTS: &[Check] = &[
    durability::check_latest_release_discovered,
    durability::check_commands_applied,
    durability::check_latest_state_promoted,
    durability::check_current_state_deployed,
    durability::check_health_propagated,
    status_reasons::check_no_stale_reasons,
];

pub struct SimulationState<'a> {
    pub pipeline: &'a Pipeline,
    pub observed: &'a Observations,
    pub requests: &'a Requests,
}

impl SimulationState<'_> {
    pub fn list_instances(&self, env: &str) -> Vec<&ObservedEnv> {
        self.observed.list_instances(self.pipeline, env)
    }

    pub fn is_manually_edited(&self, env: &str) -> bool {
        self.list_instances(env).iter().any(|instance| instance.is_manually_edited())
    }

    /// Whether `env` specified the version of `deployment` before that deployment.
    fn is_redeployment(&self, env: &Env, deployment: &Deployment) -> bool {
        let instances = self.list_instances(env.name);
        instances.iter().flat_map(|instance| &instance.deployments).any(|earlier| {
            earlier.written_at <= deployment.written_at && earlier.before == deployment.after
        })
    }
}

pub fn check_step_invariants(state: &SimulationState) {
    run_checks(STEP_INVARIANTS, state);
}

pub fn check_idle_invariants(state: &SimulationState) {
    run_checks(STEP_INVARIANTS, state);
    run_checks(IDLE_INVARIANTS, state);
}

fn run_checks(checks: &[Check], state: &SimulationState) {
    for env in &state.pipeline.envs {
        for check in checks {
            if let Err(violation) = check(state, env, state.observed.get_env(env.instance)) {
                panic!("invariant violated in {}: {violation}\n{state}", env.instance);
            }
        }
    }
}

impl fmt::Display for SimulationState<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for env in &self.pipeline.envs {
            let observed = self.observed.get_env(env.instance);
            writeln!(
                f,
                "{} runs {}, and its current state is {:?}",
                env.instance,
                observed.live_version,
                observed.get_current_version()
            )?;
            if let Some(status) = &observed.status {
                let health = status.current_state.as_ref().and_then(|state| state.health.as_ref());
                writeln!(
                    f,
                    "  {health:?}, waiting {:?}, error {:?}",
                    status.waiting, status.error
                )?;
            }
            for deployment in &observed.deployments {
                writeln!(f, "  {} {deployment}", deployment.written_at)?;
            }
            for promotion in &observed.promotions {
                let name = &promotion.metadata.name;
                let summary = &promotion.status.summary;
                let progress = &promotion.status.progress;
                let phase = progress.phase;
                let reason = &progress.reason;
                let error = &progress.error;
                let created_at = progress.times.created;
                writeln!(
                    f,
                    "  {created_at} {name}, {summary}, for {reason:?}: {phase:?} {error:?}"
                )?;
            }
        }
        Ok(())
    }
}
