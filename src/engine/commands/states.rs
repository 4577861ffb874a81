//! `states`: the states available to environments.

use serde_json::{Value, json};

use super::{
    context::CommandContext,
    error::{CommandError, reject_command},
    paging::{Paging, for_each_environment, truncate_page},
    views::list_newest_states,
};
use crate::{
    model::{AvailableState, EnvName, EnvironmentRecord, ErrorCode, Kind, Name, Page},
    store::{Record, keys},
};

pub async fn run(
    context: &CommandContext<'_>,
    namespace: &Option<Name>,
    environment: &Option<EnvName>,
    paging: Paging<'_>,
) -> Result<Page<Value>, CommandError> {
    let to_item = |environment: &EnvName, state| {
        json!(AvailableState { environment: environment.clone(), state })
    };
    let Some(name) = environment else {
        let page = paging
            .read_page(context, &keys::resource_range(Kind::Environment, namespace.as_ref()))
            .await?;
        let newest = |_, record: EnvironmentRecord| async move {
            Ok(list_newest_states(context, &record)
                .await?
                .into_iter()
                .map(|entry| to_item(&record.name, entry.state))
                .collect())
        };
        return for_each_environment(context, page, newest).await;
    };
    if namespace.as_ref().is_some_and(|namespace| *namespace != name.namespace) {
        return Err(reject_command(
            ErrorCode::InvalidRequest,
            format!("environment {name} is not in the requested `namespace`"),
        ));
    }
    let state_indexes =
        context.engine.get_state_indexes(&context.load_record(name).await?.value).await?;
    state_indexes.iter().try_for_each(|state_index| {
        paging.validate_cursor(&keys::state_index_range(state_index)).map(drop)
    })?;
    let page =
        context.engine.list_available_states(&state_indexes, paging.cursor, paging.limit).await?;
    let groups = page
        .items
        .into_iter()
        .map(|entry| (entry.get_key().into_cursor(), vec![to_item(name, entry.state)]));
    Ok(truncate_page(groups, page.next))
}
