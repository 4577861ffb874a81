//! Resources with their status, as commands return them.

use crate::model::State;
use serde::Serialize;
use serde_json::{Value, json};

use super::{context::CommandContext, error::CommandError};
use crate::{
    domain::gates,
    model::{
        API_VERSION, Environment, EnvironmentRecord, EnvironmentStatus, EnvironmentView, Kind,
        Promotion, PromotionView,
    },
    store::{
        Record, keys,
        records::{HistoryRecord, StateIndexEntry},
    },
};

const STATUS_LIST_LIMIT: usize = 10;
pub fn with_kind(kind: Kind, body: impl Serialize) -> Value {
    let mut object = json!({"apiVersion": API_VERSION, "kind": kind});
    if let (Value::Object(object), Value::Object(body)) = (&mut object, json!(body)) {
        object.extend(body);
    }
    object
}

/// The progress of an unfinished promotion is read from its environment record.
pub async fn build_promotion_view(
    context: &CommandContext<'_>,
    mut promotion: Promotion,
) -> Result<Value, CommandError> {
    if !promotion.status.phase.has_ended() {
        let record = context.engine.load_environment(&promotion.environment).await?;
        let unfinished = record.and_then(|record| {
            record
                .iter_unfinished_promotions()
                .find(|p| p.compute_id() == promotion.compute_id())
                .cloned()
        });
        promotion = match unfinished {
            Some(unfinished) => unfinished,
            None => context
                .engine
                .store
                .get(&promotion.get_key())
                .await?
                .map_or(promotion, |ended| ended.value),
        };
    }
    Ok(with_kind(Kind::Promotion, PromotionView::from(promotion)))
}

pub async fn list_newest_states(
    context: &CommandContext<'_>,
    record: &EnvironmentRecord,
) -> Result<Vec<StateIndexEntry>, CommandError> {
    let state_indexes = context.engine.get_state_indexes(record).await?;
    Ok(context.engine.list_available_states(&state_indexes, None, STATUS_LIST_LIMIT).await?.items)
}

pub async fn build_environment_view(
    context: &CommandContext<'_>,
    environment: Environment,
    record: EnvironmentRecord,
) -> Result<Value, CommandError> {
    let history = async {
        match record.get_history_end() > 1 {
            true => Ok(context
                .engine
                .store
                .query_first(&keys::history_range(record.get_history_uid()), STATUS_LIST_LIMIT)
                .await?),
            false => Ok(Vec::new()),
        }
    };
    let (available, history) = tokio::try_join!(list_newest_states(context, &record), history)?;
    let decision = context
        .engine
        .decide_promotion(&record, &context.settings.rules, available.first().cloned())
        .await?;
    let wait_reason = decision.get_wait_reason(&record);
    let (awaiting_approval, approval_count) =
        decision.plan.awaiting_approval.map(|(state, count)| (state.id, count)).unzip();
    let is_abandoned = |state: &&State| {
        record.rollbacks.iter().any(|rollback| rollback.abandoned.state == state.id)
    };
    let abandoned = record.get_current_state().filter(is_abandoned);
    let rejection_note = abandoned.filter(|_| record.iter_unfinished_promotions().next().is_none()).map(|state| {
        format!(
            "{} is rejected, but its rollback did not complete; roll back again, or keep it with `{}`",
            state.format_summary(),
            gates::format_promote_command(&record.name, state)
        )
    });
    let status = EnvironmentStatus {
        waiting: wait_reason.as_ref().map(ToString::to_string),
        wait_reason,
        awaiting_approval,
        approval_count,
        available_states: available.into_iter().map(|entry| entry.state).collect(),
        history: prepend_current_state(&record, history)
            .map(|history| history.entry)
            .take(STATUS_LIST_LIMIT)
            .collect(),
        current_state: record.get_current_state().cloned(),
        parts: record.get_part_statuses(),
        promotions: record
            .iter_unfinished_promotions()
            .map(|promotion| promotion.metadata.name.clone())
            .collect(),
        error: record.format_errors(),
        hold: record.hold,
        notes: record.discovery.notes.into_iter().chain(rejection_note).collect(),
        refreshed_at: record.discovery.refreshed_at,
        deleting: record.deleting,
    };
    let Environment { metadata, spec } = environment;
    Ok(with_kind(Kind::Environment, EnvironmentView { metadata, spec, status }))
}

/// Returns the history as of `record`, even if `history` was read later.
pub fn prepend_current_state(
    record: &EnvironmentRecord,
    history: Vec<HistoryRecord>,
) -> impl Iterator<Item = HistoryRecord> + use<> {
    let current = record.current.as_ref().map(|current| HistoryRecord {
        environment_uid: record.get_history_uid().clone(),
        entry: current.to_history_entry(),
    });
    let current_position = record.get_history_end();
    current
        .into_iter()
        .chain(history.into_iter().filter(move |history| history.entry.position < current_position))
}
