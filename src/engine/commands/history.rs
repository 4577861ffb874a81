//! `history`: the states that an environment has run, newest first.

use serde_json::{Value, json};

use super::{
    context::CommandContext, error::CommandError, paging::Paging, views::prepend_current_state,
};
use crate::{
    model::{EnvName, Page},
    store::{Record, keys},
};

pub async fn run(
    context: &CommandContext<'_>,
    name: &EnvName,
    paging: Paging<'_>,
) -> Result<Page<Value>, CommandError> {
    let record = context.load_record(name).await?;
    let Page { mut items, mut next } =
        paging.read_page(context, &keys::history_range(record.get_history_uid())).await?;
    if paging.cursor.is_none() {
        items = prepend_current_state(&record, items).collect();
    }
    if items.len() > paging.limit {
        items.truncate(paging.limit);
        next = items.last().map(|history_record| history_record.get_key().into_cursor());
    }
    Ok(Page {
        items: items.into_iter().map(|history_record| json!(history_record.entry)).collect(),
        next,
    })
}
