//! `rollback`: returns an environment to a state that it ran before.

use super::{
    context::CommandContext,
    error::{CommandError, reject_command},
    promotion_request::{PromotionOptions, submit_promotion},
    pull_request::OnHostError,
    state_selector,
    state_selector::StateSelector,
};
use crate::{
    engine::promotion_creation::SelectedState,
    model::{EnvName, ErrorCode, PromoteResponse},
};

pub async fn run(
    context: &CommandContext<'_>,
    name: &EnvName,
    selector: Option<StateSelector<'_>>,
    options: PromotionOptions,
) -> Result<PromoteResponse, CommandError> {
    let on_host_error = selector.map_or(OnHostError::Reject, |_| OnHostError::Proceed);
    let stored = context.load_refreshed_record(name, on_host_error).await?;
    let selected = match (selector, stored.get_unfinished_rollback()) {
        (Some(selector), _) => state_selector::find_state(context, &stored, selector).await?,
        // Repeat the unfinished rollback: an even older state would be a release nobody selected.
        (None, Some(state)) => {
            SelectedState::from_history(state.clone().strip_environment_fields())
        }
        // The user may not know of the automatic rollback, and would go two states back.
        (None, None)
            if let Some(current) = stored
                .current
                .as_ref()
                .filter(|current| current.is_auto_rollback && stored.hold.is_some()) =>
        {
            let message = format!(
                "autoRollback has already returned {name} to {}; to go further back, specify a state with --to",
                current.state.format_summary()
            );
            return Err(reject_command(ErrorCode::InvalidRequest, message));
        }
        (None, None) => {
            let not_found = || {
                reject_command(
                    ErrorCode::NotFound,
                    format!("no earlier state was Healthy in {name}; specify one with --to"),
                )
            };
            SelectedState::from_history(
                context
                    .engine
                    .find_rollback_target(&stored, &context.settings.rules)
                    .await?
                    .ok_or_else(not_found)?,
            )
        }
    };
    submit_promotion(context, &stored, selected, PromotionOptions { rollback: true, ..options })
        .await
}
