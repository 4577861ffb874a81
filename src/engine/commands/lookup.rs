//! Loads a resource or a promotion by name.

use super::{
    context::CommandContext,
    error::{CommandError, reject_command},
};
use crate::{
    model::{ErrorCode, Kind, Name, Promotion, QualifiedName, Resource, ResourceId},
    store::keys,
};

pub fn build_resource_id(kind: Kind, namespace: &Option<Name>, name: &Name) -> ResourceId {
    let default = || (!kind.can_be_shared()).then(Name::default_namespace);
    ResourceId { kind, namespace: namespace.clone().or_else(default), name: name.clone() }
}

pub fn build_not_found_error(id: &ResourceId) -> CommandError {
    reject_command(ErrorCode::NotFound, format!("there is no {id}"))
}

pub async fn load_resource(
    context: &CommandContext<'_>,
    id: &ResourceId,
) -> Result<Resource, CommandError> {
    Ok(context
        .engine
        .store
        .get(&keys::resource_key(id))
        .await?
        .ok_or_else(|| build_not_found_error(id))?
        .value)
}

/// Returns the stored snapshot, which is written only when the promotion is created or ends.
pub async fn find_promotion(
    context: &CommandContext<'_>,
    name: &QualifiedName,
) -> Result<Option<Promotion>, CommandError> {
    let store = &context.engine.store;
    let Some(name) = store.get(&keys::promotion_name_key(name)).await? else { return Ok(None) };
    Ok(store.get(&keys::promotion_key(&name)).await?.map(|stored| stored.value))
}

pub async fn load_promotion(
    context: &CommandContext<'_>,
    id: &ResourceId,
) -> Result<Promotion, CommandError> {
    let namespace = id.namespace.clone().unwrap_or_else(Name::default_namespace);
    find_promotion(context, &QualifiedName { namespace, name: id.name.clone() })
        .await?
        .ok_or_else(|| build_not_found_error(id))
}
