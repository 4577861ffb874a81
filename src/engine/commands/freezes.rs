//! Adds the covered environments to the Freezes that `get` and `list` return.

use serde_json::Value;

use super::{context::CommandContext, error::CommandError, views::with_kind};
use crate::{
    domain::coverage::{compute_coverage, list_environments},
    model::{FreezeView, Kind, Resource},
    store::keys,
};

pub async fn build_freeze_views(
    context: &CommandContext<'_>,
    freezes: Vec<Resource>,
) -> Result<Vec<Value>, CommandError> {
    let resources =
        context.engine.store.query_all(&keys::resource_range(Kind::Environment, None)).await?;
    let environments = list_environments(&resources);
    let build_view = |resource| {
        let Resource::Freeze(freeze) = resource else { return None };
        let status =
            compute_coverage(&freeze.metadata, freeze.spec.selector.as_ref(), &environments);
        Some(with_kind(Kind::Freeze, FreezeView { freeze, status }))
    };
    Ok(freezes.into_iter().filter_map(build_view).collect())
}
