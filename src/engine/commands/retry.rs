//! `retry`: requests a failed or cancelled promotion again.

use super::{
    context::CommandContext,
    error::{CommandError, reject_command},
    promotion_request::{PromotionOptions, submit_promotion},
    pull_request::OnHostError,
    state_selector,
    state_selector::StateSelector,
};
use crate::{
    model::{EnvName, ErrorCode, Phase, PromoteResponse},
    store::keys,
};

/// Requests the state of the last promotion again, if that promotion failed or was cancelled.
pub async fn run(
    context: &CommandContext<'_>,
    name: &EnvName,
    options: PromotionOptions,
) -> Result<PromoteResponse, CommandError> {
    let stored = context.load_refreshed_record(name, OnHostError::Reject).await?;
    let last_promotion =
        context.engine.store.query_first(&keys::environment_promotion_range(name), 1).await?.pop();
    let Some(last_promotion) = last_promotion.filter(|last_promotion| {
        matches!(last_promotion.status.phase, Phase::Failed | Phase::Cancelled)
    }) else {
        return Err(reject_command(
            ErrorCode::NotFound,
            format!("the last promotion of {name} neither failed nor was cancelled"),
        ));
    };
    if last_promotion.status.hotfix {
        return Err(reject_command(
            ErrorCode::InvalidRequest,
            format!("the last promotion of {name} was a hotfix; run `towpath hotfix` again"),
        ));
    }
    submit_promotion(
        context,
        &stored,
        state_selector::find_state(
            context,
            &stored,
            StateSelector::State(last_promotion.state.id.as_str()),
        )
        .await?,
        PromotionOptions {
            rollback: last_promotion.is_emergency_rollback(),
            direct: last_promotion.status.direct,
            instance: last_promotion.status.instance,
            ..options
        },
    )
    .await
}
