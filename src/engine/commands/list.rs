//! `list`: a page of resources of one kind.

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;

use super::{
    context::CommandContext,
    error::{CommandError, reject_command},
    freezes::build_freeze_views,
    paging::{MAX_CONCURRENT_READS, Paging, for_each_environment},
    views::{build_environment_view, build_promotion_view, with_kind},
};
use crate::{
    model::{EnvName, ErrorCode, Kind, Labels, Name, Page, Selector},
    store::keys,
};

pub struct ListFilter<'a> {
    pub namespace: &'a Option<Name>,
    pub environment: &'a Option<Name>,
    pub selector: &'a Option<Selector>,
}

pub async fn run(
    context: &CommandContext<'_>,
    kind: Kind,
    filter: ListFilter<'_>,
    include_coverage: bool,
    paging: Paging<'_>,
) -> Result<Page<Value>, CommandError> {
    if include_coverage && kind != Kind::Freeze {
        return Err(reject_command(
            ErrorCode::InvalidRequest,
            format!("`coverage` applies only to freezes, not to {kind}"),
        ));
    }
    let is_selected = |labels: &Labels| filter.selector.as_ref().is_none_or(|s| s.matches(labels));
    if kind == Kind::Promotion {
        let range = match filter.environment {
            Some(name) => keys::environment_promotion_range(&EnvName {
                namespace: filter.namespace.clone().unwrap_or_else(Name::default_namespace),
                name: name.clone(),
            }),
            None => keys::promotion_range(filter.namespace.as_ref()),
        };
        let Page { mut items, next } = paging.read_page(context, &range).await?;
        items.retain(|promotion| is_selected(&promotion.metadata.labels));
        let views: Vec<_> =
            items.into_iter().map(|promotion| build_promotion_view(context, promotion)).collect();
        return Ok(Page {
            items: stream::iter(views).buffered(MAX_CONCURRENT_READS).try_collect().await?,
            next,
        });
    }
    if filter.environment.is_some() {
        return Err(reject_command(
            ErrorCode::InvalidRequest,
            format!("the `environment` filter applies only to promotions, not to {kind}"),
        ));
    }
    let Page { mut items, next } =
        paging.read_page(context, &keys::resource_range(kind, filter.namespace.as_ref())).await?;
    items.retain(|resource| is_selected(resource.labels()));
    if include_coverage {
        return Ok(Page { items: build_freeze_views(context, items).await?, next });
    }
    if kind != Kind::Environment {
        return Ok(Page {
            items: items.into_iter().map(|resource| with_kind(kind, resource)).collect(),
            next,
        });
    }
    let view = |environment, record| async move {
        Ok(vec![build_environment_view(context, environment, record).await?])
    };
    for_each_environment(context, Page { items, next }, view).await
}
