//! `resume`: removes a hold.

use super::{context::CommandContext, error::CommandError};
use crate::{
    domain::environment_update::EnvironmentUpdate,
    engine::environment_record::RecordChange,
    model::{EnvName, EnvironmentRecord, ResumeResponse, Task},
    store::Tx,
};

pub async fn run(
    context: &CommandContext<'_>,
    name: &EnvName,
) -> Result<ResumeResponse, CommandError> {
    let stored = context.load_record_as_promoter(name).await?;
    let (update, response) = plan_resume(context, &stored).await?;
    let mut tx = Tx::default();
    tx.enqueue_task(Task::ReconcileEnvironment(name.clone()));
    let change = RecordChange::new(&stored, update, tx);
    let next_state = response.next_state.clone();
    context.commit_change_for_state(change, next_state.as_ref(), response).await
}

/// Returns the update that removes the hold, and what automatic promotion does after it.
pub async fn plan_resume(
    context: &CommandContext<'_>,
    record: &EnvironmentRecord,
) -> Result<(EnvironmentUpdate, ResumeResponse), CommandError> {
    let engine = context.engine;
    let mut update = engine.begin_update(record);
    let lifted = update.clear_hold();
    let newest = engine.find_newest_state(record).await?;
    let decision = engine.decide_promotion(&update.record, &context.settings.rules, newest).await?;
    let next_state = decision.next_state.as_ref().map(|next| next.state.clone());
    Ok((update, ResumeResponse { lifted, next: decision.describe(), next_state }))
}
