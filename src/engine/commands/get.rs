//! `get`: one resource with its status.

use serde_json::Value;

use super::{
    context::CommandContext,
    error::CommandError,
    freezes::build_freeze_views,
    lookup::{build_not_found_error, load_promotion, load_resource},
    views::{build_environment_view, build_promotion_view, with_kind},
};
use crate::model::{EnvName, Kind, Resource, ResourceId};

pub async fn run(context: &CommandContext<'_>, id: &ResourceId) -> Result<Value, CommandError> {
    if id.kind == Kind::Promotion {
        return build_promotion_view(context, load_promotion(context, id).await?).await;
    }
    if let (Kind::Environment, Some(namespace)) = (id.kind, id.namespace.clone()) {
        let record =
            context.load_record(&EnvName { namespace, name: id.name.clone() }).await?.value;
        let Resource::Environment(environment) = load_resource(context, id).await? else {
            return Err(build_not_found_error(id));
        };
        return build_environment_view(context, environment, record).await;
    }
    let resource = load_resource(context, id).await?;
    if id.kind == Kind::Freeze {
        return Ok(build_freeze_views(context, vec![resource]).await?.remove(0));
    }
    Ok(with_kind(id.kind, resource))
}
