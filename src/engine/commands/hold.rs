//! `hold`: suspends automatic promotion.

use super::{context::CommandContext, error::CommandError};
use crate::{
    domain::gates::format_parenthetical,
    engine::environment_record::RecordChange,
    model::{EnvName, HoldResponse, Outcome},
    store::Tx,
};

pub async fn run(
    context: &CommandContext<'_>,
    name: &EnvName,
) -> Result<HoldResponse, CommandError> {
    let stored = context.load_record_as_promoter(name).await?;
    let mut update = context.engine.begin_update(&stored);
    let reason =
        format!("{} set a hold{}", context.caller, format_parenthetical(&context.request.reason));
    update.end_unstarted_promotions(
        |promotion| promotion.is_automatic(),
        &Outcome::Cancelled { reason: reason.clone() },
    );
    let hold = update.set_hold(context.caller.to_string(), reason).clone();
    context
        .commit_change(RecordChange::new(&stored, update, Tx::default()), HoldResponse { hold })
        .await
}
