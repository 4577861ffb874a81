//! `approve`: records the caller's approval of a state.

use super::{
    context::CommandContext,
    error::{CommandError, reject_command},
    state_selector,
    state_selector::StateSelector,
};
use crate::{
    domain::gates,
    engine::environment_record::RecordChange,
    model::{ApproveResponse, EnvName, ErrorCode, StateEvent, Task},
    store::Tx,
};

pub async fn run(
    context: &CommandContext<'_>,
    name: &EnvName,
    selector: Option<StateSelector<'_>>,
) -> Result<ApproveResponse, CommandError> {
    let selector = selector.ok_or_else(|| {
        reject_command(ErrorCode::InvalidRequest, "specify the `state` or `version` to approve")
    })?;
    let stored = context.load_record_as_promoter(name).await?;
    let Some(required_count) =
        stored.policy.as_ref().map(|policy| policy.approvals).filter(|n| *n > 0)
    else {
        return Err(reject_command(
            ErrorCode::InvalidRequest,
            format!("the policy of {name} requires no approvals"),
        ));
    };
    let state = state_selector::find_state(context, &stored, selector).await?.state;
    context.set_audit_state(&state);
    gates::check_block(&context.settings.rules, &state)?;
    let approver = context.caller.get_approver_id();
    let event = StateEvent::Approved { approver };
    let mut state_record = context.engine.load_state_record(&stored, &state.id).await?;
    state_record.apply_event(event.clone());

    let mut update = context.engine.begin_update(&stored);
    update.record_state_event(&state, event);
    let mut tx = Tx::default();
    tx.enqueue_task(Task::ReconcileEnvironment(name.clone()));
    let response =
        ApproveResponse { state, approvers: state_record.approvers, required: required_count };
    context.commit_change(RecordChange::new(&stored, update, tx), response).await
}
