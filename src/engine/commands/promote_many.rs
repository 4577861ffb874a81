//! `promoteMany`: promotes each selected environment to its upstream's current state.

use futures::{StreamExt, stream};
use serde_json::{Value, json};

use super::{
    context::CommandContext,
    error::{CommandError, reject_command},
    paging::Paging,
    promotion_request::{PromotionOptions, enqueue_promotion},
    state_selector,
    state_selector::StateSelector,
};
use crate::{
    domain::ordering::is_older,
    engine::environment_record::RecordChange,
    model::{
        ApiError, EnvName, ErrorCode, Gate, GateError, HealthStatus, Kind, Name, Page,
        PromoteManyItem, PromoteManyOutcome, Resource, Selector,
    },
    store::{Tx, keys},
};

pub struct PromoteManyArgs<'a> {
    pub namespace: &'a Option<Name>,
    pub selector: &'a Selector,
    pub from: &'a Name,
    pub overriding: bool,
}

/// Each environment succeeds or fails independently. A rerun skips those already promoted.
pub async fn run(
    context: &CommandContext<'_>,
    arguments: PromoteManyArgs<'_>,
    paging: Paging<'_>,
) -> Result<Value, CommandError> {
    context.require_identity()?;
    let Page { items, next } = paging
        .read_page(context, &keys::resource_range(Kind::Environment, arguments.namespace.as_ref()))
        .await?;
    let environments = items.iter().filter_map(Resource::as_environment);
    let selected_names = environments
        .filter(|e| arguments.selector.matches(&e.metadata.labels))
        .map(|e| e.get_name());
    let arguments = &arguments;
    let promotions = selected_names.map(|environment| async move {
        let outcome = context
            .retry_on_conflict(|| Box::pin(promote_environment(context, &environment, arguments)))
            .await;
        if let Err(error) = &outcome {
            context.audit_rejection(error, Some(&environment)).await;
        }
        PromoteManyItem { outcome: outcome.unwrap_or_else(PromoteManyOutcome::Error), environment }
    });
    let items: Vec<_> = stream::iter(promotions.collect::<Vec<_>>()).buffered(8).collect().await;
    context.commit_result(Tx::default(), json!(Page { items, next })).await
}

async fn promote_environment(
    context: &CommandContext<'_>,
    name: &EnvName,
    arguments: &PromoteManyArgs<'_>,
) -> Result<PromoteManyOutcome, CommandError> {
    let stored = context.load_record_as_promoter(name).await?;
    let mut upstreams = stored.get_upstreams();
    upstreams.retain(|upstream| upstream.name == *arguments.from);
    let [upstream] = &upstreams[..] else {
        return Err(reject_command(
            ErrorCode::InvalidRequest,
            format!(
                "{name} does not have exactly one upstream environment named {}",
                arguments.from
            ),
        ));
    };
    let source = context.load_record(upstream).await?;
    let Some(state) = source.get_current_state() else {
        return Err(reject_command(
            ErrorCode::NotFound,
            format!("{upstream} has no current state"),
        ));
    };
    let deployed = stored
        .current
        .as_ref()
        .filter(|current| current.mechanisms_fingerprint.is_some())
        .map(|current| &current.state);
    if stored
        .iter_unfinished_promotions()
        .next_back()
        .map(|last| &last.state)
        .or(deployed)
        .is_some_and(|last| last.id == state.id)
    {
        return Ok(PromoteManyOutcome::Unchanged(state.format_summary()));
    }
    let build_blocked_error = |message: String| ApiError {
        gate: Some("upstream".to_owned()),
        ..ApiError::new(ErrorCode::Blocked, message)
    };
    if source
        .current
        .as_ref()
        .is_none_or(|current| current.last_conclusive_health != Some(HealthStatus::Healthy))
    {
        return Err(build_blocked_error(format!(
            "{} is not Healthy in {upstream}",
            state.format_summary()
        ))
        .into());
    }
    let selected =
        state_selector::find_state(context, &stored, StateSelector::State(state.id.as_str()))
            .await?;
    // A selector does not name the state, so it neither lifts a rejection nor goes back.
    for environment in [&source, &stored] {
        if let Some(rejection) =
            context.engine.load_state_record(environment, &state.id).await?.rejection
        {
            let summary = state.format_summary();
            let message =
                format!("{summary} is rejected in {} because {rejection}", environment.name);
            return Err(GateError::new(Gate::Rejection, message).into());
        }
    }
    let pending_states = stored.iter_unfinished_promotions().map(|promotion| &promotion.state);
    if pending_states.chain(stored.get_current_state()).any(|other| is_older(state, other)) {
        return Err(build_blocked_error(format!(
            "{upstream} runs {}, which is older; use `towpath rollback {name}`",
            state.format_summary()
        ))
        .into());
    }
    let (update, response) = enqueue_promotion(
        context,
        &stored,
        selected,
        PromotionOptions { override_gates: arguments.overriding, ..PromotionOptions::default() },
    )
    .await?;
    let mut tx = Tx::default();
    tx.put(&context.build_audit_entry(None).with_environment(name, Some(state)));
    if !context.request.dry_run
        && context
            .engine
            .save_changes(None, vec![RecordChange::new(&stored, update, tx)])
            .await?
            .remove(0)
            .is_none()
    {
        return Err(CommandError::Conflict);
    }
    Ok(PromoteManyOutcome::Promotion(response.promotion.into()))
}
