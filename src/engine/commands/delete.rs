//! `delete`: removes a resource of any kind.

use super::{
    apply::{delete_unwatched_sources, run_with_lock, update_subscriptions},
    context::CommandContext,
    error::{CommandError, reject_command},
    lookup,
};
use crate::{
    engine::{
        environment_record::{MAX_WATCH_CHANGES_PER_TX, RecordChange, build_removal_tx},
        settings,
    },
    model::{
        DeleteResponse, EnvName, EnvironmentRecord, ErrorCode, Kind, Outcome, Resource, ResourceId,
        Task,
    },
    store::{Record, Tx, keys, records::PromotionName},
};

pub async fn run(
    context: &CommandContext<'_>,
    id: ResourceId,
) -> Result<DeleteResponse, CommandError> {
    let response = DeleteResponse { id, waiting_for: None, notes: Vec::new() };
    if response.id.kind == Kind::Promotion {
        return delete_promotion(context, response).await;
    }
    context.require_admin()?;
    run_with_lock(context, Box::pin(delete_resource(context, response))).await
}

async fn delete_resource(
    context: &CommandContext<'_>,
    response: DeleteResponse,
) -> Result<DeleteResponse, CommandError> {
    let resource = lookup::load_resource(context, &response.id).await?;
    let mut tx = Tx::default();
    tx.delete(resource.get_key());
    match &resource {
        Resource::Environment(environment) => {
            return self::delete_environment(context, &environment.get_name(), response).await;
        }
        Resource::Connection(_) | Resource::Notifier(_) => settings::invalidate_cache(&mut tx),
        Resource::Freeze(_) => {
            settings::invalidate_cache(&mut tx);
            tx.enqueue_task(Task::EnqueueAllEnvironments);
        }
        Resource::PromotionPolicy(policy) => {
            if let Some(stored) = context.engine.load_environment(&policy.get_environment()).await?
            {
                let mut update = context.engine.begin_update(&stored);
                update.record.policy = None;
                return context
                    .commit_change(RecordChange::new(&stored, update, tx), response)
                    .await;
            }
        }
        _ => {}
    }
    let response = context.commit_result(tx, response).await?;
    context.engine.receiver_cache.clear();
    Ok(response)
}

async fn delete_environment(
    context: &CommandContext<'_>,
    name: &EnvName,
    mut response: DeleteResponse,
) -> Result<DeleteResponse, CommandError> {
    let stored = context.load_record(name).await?;
    response.notes = describe_deletion(context, &stored).await?;
    let mut update = context.engine.begin_update(&stored);
    update.record.deleting = true;
    update.end_unstarted_promotions(|_| true, &Outcome::EnvironmentDeleted);
    response.waiting_for =
        update.record.run.as_ref().map(|run| run.promotion.metadata.name.clone());
    let mut tx = Tx::default();
    if response.waiting_for.is_none() && stored.applications.len() <= MAX_WATCH_CHANGES_PER_TX {
        tx = build_removal_tx(&stored, update);
    } else {
        tx.enqueue_task(Task::ReconcileEnvironment(name.clone()));
        tx = RecordChange::new(&stored, update, tx).tx;
    }
    let unwatched_sources = update_subscriptions(&mut tx, name, Some(&stored.spec), None);
    let response = context.commit_result(tx, response).await?;
    if !context.request.dry_run {
        delete_unwatched_sources(context.engine, unwatched_sources).await?;
    }
    Ok(response)
}

async fn describe_deletion(
    context: &CommandContext<'_>,
    record: &EnvironmentRecord,
) -> Result<Vec<String>, CommandError> {
    let name = &record.name;
    let mut notes = Vec::new();
    notes.extend(record.get_current_state().map(|state| {
        format!(
            "{} stays deployed; the current state, history and rejections of {name} return if it is applied again",
            state.format_summary()
        )
    }));
    notes.extend(record.hold.as_ref().map(|hold| format!("the hold is removed: {}", hold.reason)));
    let downstream_count =
        context.engine.store.query_all(&keys::downstream_range(name)).await?.len();
    if downstream_count > 0 {
        notes.push(format!("the states that {name} verified are withdrawn; downstream environments: {downstream_count}"));
    }
    Ok(notes)
}

/// Deleting a promotion that has not started cancels it.
async fn delete_promotion(
    context: &CommandContext<'_>,
    response: DeleteResponse,
) -> Result<DeleteResponse, CommandError> {
    let promotion = lookup::load_promotion(context, &response.id).await?;
    let stored = context.engine.load_environment(&promotion.environment).await?;
    match &stored {
        Some(record) => context.require_promoter(record).await?,
        None => context.require_admin()?,
    }
    let id = promotion.compute_id();
    let name = &promotion.metadata.name;
    let mut tx = Tx::default();
    if let Some(stored) =
        stored.filter(|record| record.iter_unfinished_promotions().any(|p| p.compute_id() == id))
    {
        let mut update = context.engine.begin_update(&stored);
        update.end_unstarted_promotions(
            |p| p.compute_id() == id,
            &Outcome::Cancelled { reason: "it was deleted".to_owned() },
        );
        if update.ended_promotions.is_empty() {
            let message = format!("{name} has started; stop it with `towpath cancel`");
            return Err(reject_command(ErrorCode::Blocked, message));
        }
        update.exclude_state(
            &promotion.state,
            stored.generation,
            format!("promotion {name} was deleted"),
        );
        tx = RecordChange::new(&stored, update, tx).tx;
    }
    tx.delete(promotion.get_key());
    tx.delete(PromotionName::from_promotion(&promotion).get_key());
    context.commit_result(tx, response).await
}
