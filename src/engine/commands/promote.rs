//! `promote`: requests a promotion of a named state.

use super::{
    context::CommandContext,
    error::{CommandError, reject_command, reject_with_choices},
    promotion_request::{PromotionOptions, submit_promotion},
    pull_request::OnHostError,
    state_selector,
    state_selector::StateSelector,
};
use crate::{
    domain::version_selector::VersionSelector,
    engine::promotion_creation::SelectedState,
    model::{EnvName, EnvironmentRecord, ErrorCode, PromoteResponse},
};

pub async fn run(
    context: &CommandContext<'_>,
    name: &EnvName,
    selector: Option<StateSelector<'_>>,
    options: PromotionOptions,
) -> Result<PromoteResponse, CommandError> {
    let selector = selector.ok_or_else(|| {
        reject_command(ErrorCode::InvalidRequest, "specify the `state` or `version` to promote")
    })?;
    let stored = context.load_refreshed_record(name, OnHostError::Proceed).await?;
    let selected = state_selector::find_state(context, &stored, selector).await?;
    if let StateSelector::Version(version) = selector {
        require_artifact_name(&stored, version, &selected)?;
    }
    submit_promotion(context, &stored, selected, options).await
}

fn require_artifact_name(
    record: &EnvironmentRecord,
    version: &str,
    selected: &SelectedState,
) -> Result<(), CommandError> {
    let selector = VersionSelector::parse(version);
    if !selector.requires_artifact_name(record, &selected.state, selected.is_from_history) {
        return Ok(());
    }
    let message = format!(
        "{version:.128} matches no new state of {}, which has several artifacts; specify ARTIFACT={version:.128} or a state ID",
        record.name
    );
    let choices = vec![state_selector::describe_state(&selected.state)];
    Err(reject_with_choices(ErrorCode::Ambiguous, message, choices))
}
