//! `cancel`: stops unfinished promotions.

use super::{
    context::CommandContext,
    error::{CommandError, reject_command},
    pull_request::OnHostError,
};
use crate::{
    domain::gates::format_parenthetical,
    engine::environment_record::RecordChange,
    model::{CancelResponse, EnvName, ErrorCode, Name, Outcome},
    store::Tx,
};

/// A cancelled state is excluded from automatic promotion.
pub async fn run(
    context: &CommandContext<'_>,
    name: &EnvName,
    promotion_name: Option<&Name>,
) -> Result<CancelResponse, CommandError> {
    let stored = context.load_refreshed_record(name, OnHostError::Proceed).await?;
    let is_selected = |promotion: &crate::model::Promotion| {
        promotion_name.is_none_or(|promotion_name| promotion.metadata.name == *promotion_name)
    };
    let mut update = context.engine.begin_update(&stored);
    let reason =
        format!("{} cancelled it{}", context.caller, format_parenthetical(&context.request.reason));
    update.end_unstarted_promotions(is_selected, &Outcome::Cancelled { reason: reason.clone() });
    for promotion in stored.iter_unfinished_promotions().filter(|promotion| is_selected(promotion))
    {
        update.exclude_state(&promotion.state, stored.generation, reason.clone());
    }
    let stopping =
        update.record.run.as_mut().filter(|run| is_selected(&run.promotion)).map(|run| {
            run.cancel_reason = Some(reason);
            run.promotion.metadata.name.clone()
        });
    let cancelled: Vec<_> =
        update.ended_promotions.iter().map(|promotion| promotion.metadata.name.clone()).collect();
    if cancelled.is_empty() && stopping.is_none() {
        let name_suffix =
            promotion_name.map_or_default(|promotion_name| format!(" {promotion_name}"));
        return Err(reject_command(
            ErrorCode::NotFound,
            format!("{name} has no unfinished promotion{name_suffix}"),
        ));
    }
    context
        .commit_change(
            RecordChange::new(&stored, update, Tx::default()),
            CancelResponse { cancelled, stopping },
        )
        .await
}
