//! Checks and enqueues a manual promotion. The commands differ only in how they select the state.

use super::{
    context::CommandContext,
    error::{CommandError, reject_command, reject_with_choices},
};
use crate::{
    domain::{environment_update::EnvironmentUpdate, gates, gates::Candidate, planner},
    engine::{
        environment_record::RecordChange,
        promotion_creation::{SelectedState, create_promotion, reject_abandoned_states},
    },
    model::{EnvironmentRecord, ErrorCode, Gate, Metadata, Name, PartName, PromoteResponse},
    store::{Stored, Tx},
};

/// Bounds the size of an environment record.
const MAX_QUEUE_LENGTH: usize = 5;
#[derive(Default)]
pub struct PromotionOptions {
    pub metadata: Option<Metadata>,
    /// Waives the registry checks.
    pub force: bool,
    /// Waives freezes, the soak and approvals.
    pub override_gates: bool,
    /// Waives the problems that preflight finds.
    pub override_preflight: bool,
    pub hotfix: bool,
    /// Set by the `rollback` command, the only one that passes a freeze without an override.
    pub rollback: bool,
    /// Waives the pull requests of a rollback.
    pub direct: bool,
    pub instance: Option<Name>,
}

pub async fn submit_promotion(
    context: &CommandContext<'_>,
    stored: &Stored<EnvironmentRecord>,
    selected: SelectedState,
    options: PromotionOptions,
) -> Result<PromoteResponse, CommandError> {
    context.set_audit_state(&selected.state);
    let (update, response) = enqueue_promotion(context, stored, selected, options).await?;
    context.commit_change(RecordChange::new(stored, update, Tx::default()), response).await
}

/// Returns an update with the promotion queued and any resulting hold set. The caller must already
/// be authorized as a promoter.
pub async fn enqueue_promotion(
    context: &CommandContext<'_>,
    record: &EnvironmentRecord,
    selected: SelectedState,
    options: PromotionOptions,
) -> Result<(EnvironmentUpdate, PromoteResponse), CommandError> {
    if options.override_gates || options.override_preflight || options.hotfix || options.direct {
        context.require_admin()?;
        context.require_reason()?;
    }
    if options.override_preflight && record.spec.preflight.is_none() {
        let message = format!("{} has no preflight to override", record.name);
        return Err(reject_command(ErrorCode::InvalidRequest, message));
    }
    let mechanisms = &record.spec.promotion_mechanisms;
    if let Some(instance) = options.instance.as_ref().filter(|name| !mechanisms.has_instance(name))
    {
        let instances = mechanisms.instanced.iter().flat_map(|instanced| &instanced.instances);
        let message = format!("{} has no instance {instance}", record.name);
        return Err(reject_with_choices(
            ErrorCode::NotFound,
            message,
            instances.map(Name::to_string).collect(),
        ));
    }
    let stages = match options.instance.clone() {
        Some(instance) => vec![vec![PartName::Instance(instance)]],
        None => mechanisms.get_stages(),
    };
    let merge_count = if options.direct { 0 } else { mechanisms.count_pull_requests(&stages) };
    let engine = context.engine;
    let mut update = context.engine.begin_update(record);
    let mut promotion = create_promotion(engine, &update, selected, options.metadata).await?;
    promotion.requester = Some(context.caller.get_approver_id());
    let status = &mut promotion.status;
    status.requested_by = Some(context.caller.to_string());
    status.reason = context.request.reason.clone();
    status.forced = options.force;
    status.overridden = options.override_gates;
    status.hotfix = options.hotfix;
    status.direct = options.direct;
    status.instance = options.instance;
    status.preflight_overridden = options.override_preflight;
    let (state_record, newest) = tokio::try_join!(
        engine.load_state_record(record, &promotion.state.id),
        engine.find_newest_state(record)
    )?;
    if options.rollback {
        planner::check_rollback_target(record, &promotion.state, &state_record).map_err(
            |reason| {
                reject_command(
                    ErrorCode::InvalidRequest,
                    format!("{reason}; use `towpath promote`"),
                )
            },
        )?;
    }
    promotion.is_implicit_rollback = !options.rollback
        && !options.hotfix
        && planner::is_rollback(record, &promotion.state, &state_record);
    promotion.status.rollback = options.rollback || promotion.is_implicit_rollback;

    let candidate = Candidate::from_promotion(&promotion);
    let inputs = engine.load_gate_inputs(&[(record, candidate)]).await?.remove(0);
    match gates::check_gates(record, &context.settings.rules, &candidate, &inputs, update.now) {
        // The promotion waits in the queue for that check.
        Err(error) if error.awaits_check_in.is_some() => {}
        Err(error)
            if error.gate == Gate::Freeze
                && promotion.status.rollback
                && state_record.rejection.is_none() =>
        {
            return Err(error
                .with_remedy(gates::format_rollback_command(&record.name, &promotion.state))
                .into());
        }
        result => result?,
    }
    if promotion.status.rollback {
        reject_abandoned_states(engine, &mut update, &promotion.state).await?;
    }

    // A rollback always sets a hold, even if the state it replaces is currently withdrawn.
    let state = &promotion.state;
    let status = &promotion.status;
    if status.rollback || newest.is_none_or(|newest| newest.state.id != state.id) {
        let verb = if status.rollback {
            "rolled back to"
        } else if status.hotfix {
            "hotfixed it to"
        } else {
            "promoted"
        };
        let message = format!(
            "{} {verb} {}{}",
            context.caller,
            state.format_summary(),
            gates::format_parenthetical(&status.reason)
        );
        update.set_hold(context.caller.to_string(), message);
    }
    update.enqueue_promotion(promotion.clone());
    if update.record.queue.len() > MAX_QUEUE_LENGTH {
        let message = format!(
            "{MAX_QUEUE_LENGTH} promotions are already queued for {}; wait for them to finish or cancel them",
            record.name
        );
        return Err(reject_command(ErrorCode::Blocked, message));
    }
    let summary = promotion.state.format_summary();
    let rejection = state_record.rejection.map(|rejection| {
        format!("{summary} is rejected because {rejection}; this promotion lifts the rejection")
    });
    let failure = record.get_failure(&promotion.state).map(|failure| format!("the last {failure}"));
    let warnings = rejection.into_iter().chain(failure).collect();
    let hold = update.record.hold.clone();
    let response = PromoteResponse { promotion: promotion.into(), merge_count, warnings, hold };
    Ok((update, response))
}
