//! `ReconcileEnvironment`: derives a state, assesses health, and checks and starts the next
//! promotion.

mod applications;
mod checks;
mod health;
mod part;

use jiff::SignedDuration;

use self::applications::PartApplications;
use super::outcome::{ReconcileError, ReconcileResult, Requeue};
use crate::{
    domain::{
        derivation::{DerivationResult, derive_state},
        environment_update::EnvironmentUpdate,
        gates::GateRules,
        planner,
        planner::{AutoRollbackDecision, NextAction},
    },
    engine::{
        Engine,
        environment_record::{
            MAX_WATCH_CHANGES_PER_TX, RecordChange, build_removal_tx, update_watched_applications,
        },
        evidence::PromotionDecision,
        promotion_creation::{SelectedState, create_promotion, reject_abandoned_states},
    },
    model::{
        ENGINE_ACTOR, EnvName, EnvironmentRecord, OperationError, RetryPolicy, Task, WaitReason,
    },
    store::{
        Lease, StoreError, Stored, Tx, keys,
        records::{StateIndex, StateIndexEntry},
    },
};

pub async fn run(engine: &Engine, lease: &Lease, name: &EnvName) -> ReconcileResult {
    let (Some(stored), clients) =
        tokio::try_join!(engine.load_environment(name), engine.load_clients())?
    else {
        return Ok(Requeue::Idle);
    };
    let rules = &clients.settings.rules;
    let mut update = engine.begin_update(&stored);
    let mut tx = Tx::default();
    if stored.get_run_between_stages().is_some()
        && let NextAction::Finish(outcome) = engine.plan_step(&stored, rules).await?.action
    {
        // Saved immediately, so that a slow Argo CD server cannot delay a cancellation.
        update.end_active_promotion(outcome);
        engine.save_change(lease, RecordChange::new(&stored, update, tx)).await?;
        return Ok(Requeue::Idle);
    }
    if stored.deleting {
        return finalize_deletion(engine, lease, &stored, update).await;
    }

    let (newest, mut requeue) = resolve_newest_state(engine, &mut update, &mut tx).await?;
    newest.iter().for_each(|newest| update.renew_current_state(&newest.state));
    let now = update.now;
    update.record.patch_in_flight_until.take_if(|until| *until <= now);
    let PromotionDecision { mut plan, next_state } =
        engine.decide_promotion(&update.record, rules, newest).await?;
    plan.awaiting_approval.take().into_iter().for_each(|(state, _)| update.request_approval(state));
    requeue = requeue.min(plan.recheck_at.into());
    request_soak_checks(engine, lease, &plan.soak_checks).await?;
    if let Some(next_state) = next_state {
        let mut promotion = create_promotion(engine, &update, next_state, None).await?;
        let discovery = &update.record.discovery;
        if discovery.latest != stored.discovery.latest {
            promotion.status.times.noticed = discovery.triggered_at;
        }
        update.enqueue_promotion(promotion);
        plan = engine.plan_step(&update.record, rules).await?;
        requeue = requeue.min(plan.recheck_at.into());
    }

    // The other steps belong to their own tasks.
    let owns_step = update.record.run.is_none() || update.record.get_run_between_stages().is_some();
    let may_continue = owns_step && plan.action == NextAction::Continue;
    match plan.action {
        NextAction::Finish(outcome) if owns_step => {
            update.end_active_promotion(outcome);
            requeue = Requeue::At(now);
        }
        NextAction::Wait(WaitReason::Waiting { detail, .. }) if owns_step => {
            update.record_progress(Some(detail))
        }
        _ => {}
    }
    let is_ready = may_continue && update.record.run.is_none();
    let applications = PartApplications::list_by_part(&clients, &update.record);
    let run_checks = async {
        let promotion = update.record.queue.first().filter(|_| is_ready)?;
        Some(checks::run(&clients, &update.record, promotion, &applications).await)
    };
    let assess_health =
        health::assess_environment(&clients, &update.record, &applications, update.now);
    let (check_result, assessment) = tokio::join!(run_checks, assess_health);
    drop(applications);

    let is_assessed = assessment.is_some();
    if let Some(assessment) = assessment {
        requeue = requeue.min(health::record_assessment(&mut update, &mut tx, &assessment));
        requeue = requeue.min(assessment.advance_rollout(&mut update, may_continue));
    }
    match check_result {
        Some(Ok(deferred)) => update.begin_run(deferred),
        Some(Err(error)) => requeue = requeue.min(handle_check_error(&mut update, &error)),
        None => {}
    }

    if is_assessed {
        requeue = requeue.min(roll_back_if_due(engine, rules, &mut update).await?);
    }

    let mut change = RecordChange::new(&stored, update, tx);
    change.tx.remove_enqueued_task(&Task::ReconcileEnvironment(name.clone()));
    engine.save_change(lease, change).await?;
    Ok(requeue)
}

/// A soak ends only with a health check, which each of `upstreams` runs in its own task.
async fn request_soak_checks(
    engine: &Engine,
    lease: &Lease,
    upstreams: &[EnvName],
) -> Result<(), StoreError> {
    for stored in engine.load_environments(upstreams).await?.into_iter().flatten() {
        if !stored.is_soak_check_requested {
            let mut update = engine.begin_update(&stored);
            update.record.is_soak_check_requested = true;
            let mut tx = Tx::default();
            tx.enqueue_task(Task::ReconcileEnvironment(stored.name.clone()));
            engine.save_change(lease, RecordChange::new(&stored, update, tx)).await?;
        }
    }
    Ok(())
}

/// Removes a deleted environment once it has no running promotion.
async fn finalize_deletion(
    engine: &Engine,
    lease: &Lease,
    stored: &Stored<EnvironmentRecord>,
    mut update: EnvironmentUpdate,
) -> ReconcileResult {
    if update.record.run.is_some() {
        return Ok(Requeue::Idle);
    }
    if stored.applications.len() <= MAX_WATCH_CHANGES_PER_TX {
        engine.commit(Some(lease), build_removal_tx(stored, update)).await?;
        return Ok(Requeue::Idle);
    }
    update_watched_applications(&mut update.record, Vec::new());
    engine.save_change(lease, RecordChange::new(stored, update, Tx::default())).await?;
    Ok(Requeue::At(engine.now()))
}

/// Returns the newest available state, deriving it if the environment has subscriptions.
async fn resolve_newest_state(
    engine: &Engine,
    update: &mut EnvironmentUpdate,
    tx: &mut Tx,
) -> Result<(Option<StateIndexEntry>, Requeue), ReconcileError> {
    let record = &mut update.record;
    let Some(repos) = &record.spec.subscriptions.repos else {
        record.discovery.refreshed_at = record.discovery.refresh_requested_at;
        return Ok((engine.find_newest_state(record).await?, Requeue::Idle));
    };
    let watches = repos.iter().map(|subscription| keys::watch_key(&record.name, &subscription));
    let watches = engine.store.get_many(watches.collect::<Vec<_>>()).await?;
    let observations: Vec<_> =
        watches.into_iter().map(|watch| watch.map_or_default(|w| w.value.observation)).collect();
    let state_index = StateIndex::Derived(record.environment_uid.clone());
    Ok(match derive_state(&mut record.discovery, &observations, repos.quiet_period, update.now) {
        DerivationResult::Incomplete => (None, Requeue::Idle),
        DerivationResult::QuietUntil(at) => (None, Requeue::At(at)),
        DerivationResult::Unchanged(state) => {
            (Some(StateIndexEntry { index: state_index, state }), Requeue::Idle)
        }
        DerivationResult::Newest(state) => {
            engine.index_state(tx, state_index.clone(), state.clone()).await?;
            (Some(StateIndexEntry { index: state_index, state }), Requeue::Idle)
        }
    })
}

async fn roll_back_if_due(
    engine: &Engine,
    rules: &GateRules,
    update: &mut EnvironmentUpdate,
) -> Result<Requeue, StoreError> {
    let reason = match planner::plan_auto_rollback(&update.record, update.now) {
        AutoRollbackDecision::NotNeeded => return Ok(Requeue::Idle),
        AutoRollbackDecision::RecheckAt(at) => return Ok(Requeue::At(at)),
        AutoRollbackDecision::RollBack(reason) => reason,
    };
    update.record.current.iter_mut().for_each(|current| current.can_auto_rollback = false);
    let Some(state) = engine.find_rollback_target(&update.record, rules).await? else {
        return Ok(Requeue::Idle);
    };
    reject_abandoned_states(engine, update, &state).await?;
    update.set_hold(
        ENGINE_ACTOR.to_owned(),
        format!("autoRollback went back to {}, as {reason}", state.format_summary()),
    );
    let mut promotion =
        create_promotion(engine, update, SelectedState::from_history(state), None).await?;
    promotion.requester = Some(ENGINE_ACTOR.to_owned());
    let status = &mut promotion.status;
    status.requested_by = Some(ENGINE_ACTOR.to_owned());
    status.reason = Some(reason);
    status.rollback = true;
    update.enqueue_promotion(promotion);
    Ok(Requeue::At(update.now))
}

/// Requeues instead of returning `error`, so that retry backoff never delays an enqueue that could
/// trigger a rollback.
fn handle_check_error(update: &mut EnvironmentUpdate, error: &OperationError) -> Requeue {
    let now = update.now;
    update.handle_error(error);
    let failing_since =
        update.get_active_promotion().and_then(|promotion| promotion.status.times.failing_since);
    match error.retry {
        RetryPolicy::Never => Requeue::At(now),
        RetryPolicy::After(delay) => Requeue::At(now + delay),
        _ => Requeue::with_backoff(failing_since.unwrap_or(now), now, SignedDuration::from_secs(2)),
    }
}
