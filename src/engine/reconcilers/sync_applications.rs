//! `SyncApplications`: patches, refreshes and syncs a promotion's Argo CD applications in order.

use jiff::SignedDuration;
use tracing::info;

use super::{
    active_run::ActiveRun,
    deploy_application::deploy_application,
    outcome::{ReconcileResult, Requeue},
};
use crate::{
    clients::argocd::Refresh,
    domain::{
        environment_update::IN_FLIGHT_WINDOW,
        sources,
        sources::DeployTarget,
        sync::{DeployOutcome, SyncInput},
    },
    engine::Engine,
    model::{
        AppUpdate, EnvName, OperationError, Outcome, Promotion, PromotionRun, Step, WrittenBranch,
    },
    store::Lease,
};

pub async fn run(engine: &Engine, lease: &Lease, name: &EnvName) -> ReconcileResult {
    let mut active_run = match ActiveRun::load(engine, lease, name).await? {
        Ok(active_run) => active_run,
        Err(requeue) => return Ok(requeue),
    };
    while let Some(run @ PromotionRun { step: Step::Sync { synced_count }, .. }) =
        &active_run.record.run.clone()
    {
        let app_update = &run.mechanisms.app_updates[*synced_count];
        if let Some(outcome) = active_run.termination.clone() {
            return confirm_patch(&mut active_run, run, app_update, outcome).await;
        }
        active_run.start(active_run.begin_update()).await?;
        let result = deploy_update(&active_run, run, app_update).await;
        let mut update = active_run.begin_update();
        if result == Ok(DeployOutcome::Requested)
            || (!run.has_patched && is_patched(&active_run, run, app_update).await == Ok(true))
        {
            update.record_patch();
        }
        let (reason, min_delay) = match result {
            Ok(DeployOutcome::Requested) => {
                let environment = name.to_string();
                let app = app_update.get_app_name(name).to_string();
                info!(
                    environment,
                    state = run.promotion.state.id.as_short(),
                    app,
                    "sync requested"
                );
                update.finish_application();
                active_run.save(update).await?;
                continue;
            }
            Ok(DeployOutcome::Busy(reason)) => (reason, SignedDuration::from_secs(2)),
            Ok(DeployOutcome::WindowClosed(reason)) => (reason, SignedDuration::from_mins(1)),
            Err(error) => {
                if error.is_transient() && !app_update.source_updates.is_empty() {
                    // Argo CD has no compare-and-set, so a patch that timed out could overwrite a later one.
                    update.record.patch_in_flight_until = Some(update.now + IN_FLIGHT_WINDOW);
                }
                return active_run.save_error(update, error).await;
            }
        };
        let now = update.now;
        update.record_progress(Some(reason));
        active_run.save(update).await?;
        // The promotion is now stalled, so a queued promotion may supersede it.
        return Ok(match active_run.follow_plan().await? {
            Some(requeue) => requeue,
            None if active_run.termination.is_some() => Requeue::At(now),
            None => Requeue::with_backoff(run.get_wait_start(), now, min_delay),
        });
    }
    Ok(Requeue::Idle)
}

/// Ends the promotion with `outcome`, after recording any patch that took effect. Sends no patch.
async fn confirm_patch(
    active_run: &mut ActiveRun<'_>,
    run: &PromotionRun,
    app_update: &AppUpdate,
    outcome: Outcome,
) -> ReconcileResult {
    let is_patched = is_patched(active_run, run, app_update).await;
    let mut update = active_run.begin_update();
    let in_flight_until = update.record.patch_in_flight_until.filter(|until| update.now < *until);
    // Only a gate can wait for certainty. A successor or a user must not wait for Argo CD.
    let is_gate = matches!(outcome, Outcome::Blocked(_));
    match (is_patched, in_flight_until) {
        (Ok(true), _) if is_gate => {
            let now = update.now;
            update.record_patch();
            return active_run.save(update).await.map(|()| Requeue::At(now));
        }
        (Ok(true), _) => update.record_patch(),
        (Err(error), _) if is_gate && error.is_transient() => {
            return active_run.save_error(update, error).await;
        }
        (_, Some(until)) if is_gate => {
            update.record_progress(Some(format!(
                "{outcome}; an unanswered Argo CD request could take effect until {until}"
            )));
            return active_run.save(update).await.map(|()| Requeue::At(until));
        }
        _ => {}
    }
    update.end_active_promotion(outcome);
    active_run.save(update).await.map(|()| Requeue::Idle)
}

fn build_target<'a>(
    run: &'a PromotionRun,
    update: &'a AppUpdate,
    written: &'a [WrittenBranch],
) -> DeployTarget<'a> {
    let Promotion { environment, state, .. } = &run.promotion;
    DeployTarget { environment, update, state, pin: run.mechanisms.get_pin_mode(), written }
}

async fn deploy_update(
    active_run: &ActiveRun<'_>,
    run: &PromotionRun,
    update: &AppUpdate,
) -> Result<DeployOutcome, OperationError> {
    let promotion = &run.promotion;
    let written = run.get_written_branches(update);
    let input = SyncInput {
        target: build_target(run, update, &written),
        promotion: &promotion.compute_id(),
        is_rollback: promotion.status.rollback,
    };
    let client = active_run.clients.get_argocd_for_app(&promotion.environment, update).await?;
    deploy_application(&client, &input).await
}

/// A patch is a write even if no sync follows, as auto-sync can deploy it.
async fn is_patched(
    active_run: &ActiveRun<'_>,
    run: &PromotionRun,
    update: &AppUpdate,
) -> Result<bool, OperationError> {
    if update.source_updates.is_empty() {
        return Ok(false);
    }
    let app =
        active_run.clients.get_application(&run.promotion.environment, update, Refresh::No).await?;
    let written = run.get_written_branches(update);
    Ok(sources::compute_changes(&app, &build_target(run, update, &written))?.is_empty())
}
