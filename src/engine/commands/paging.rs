//! Pagination of the commands that return lists.

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;

use super::{
    context::CommandContext,
    error::{CommandError, reject_command},
};
use crate::{
    model::{Environment, EnvironmentRecord, ErrorCode, Page, Resource},
    store::{Range, Record},
};

const DEFAULT_LIMIT: usize = 100;
const MAX_LIMIT: usize = 500;
/// Lambda limits responses to 6 MB.
const MAX_PAGE_BYTES: usize = 4 << 20;
pub const MAX_CONCURRENT_READS: usize = 16;
#[derive(Clone, Copy)]
pub struct Paging<'a> {
    pub limit: usize,
    pub cursor: Option<&'a str>,
}

impl<'a> Paging<'a> {
    pub fn new(limit: &Option<usize>, next: &'a Option<String>) -> Self {
        Self { limit: limit.unwrap_or(DEFAULT_LIMIT).clamp(1, MAX_LIMIT), cursor: next.as_deref() }
    }

    pub fn validate_cursor<T>(self, range: &Range<T>) -> Result<Self, CommandError> {
        match self.cursor.is_none_or(|cursor| range.contains_cursor(cursor)) {
            true => Ok(self),
            false => Err(reject_command(
                ErrorCode::InvalidRequest,
                "`next` must come from a response to the same command",
            )),
        }
    }

    pub async fn read_page<T: Record>(
        self,
        context: &CommandContext<'_>,
        range: &Range<T>,
    ) -> Result<Page<T>, CommandError> {
        let page = context
            .engine
            .store
            .query_page(range, self.validate_cursor(range)?.cursor, self.limit)
            .await?;
        Ok(Page {
            items: page.items.into_iter().map(|stored| stored.value).collect(),
            next: page.next,
        })
    }
}

/// Ends the page after the group that exceeds [`MAX_PAGE_BYTES`]. Each group has its own cursor.
pub fn truncate_page(
    groups: impl IntoIterator<Item = (String, Vec<Value>)>,
    next: Option<String>,
) -> Page<Value> {
    let mut items = Vec::new();
    let mut byte_count = 0;
    for (cursor, group) in groups {
        byte_count += group.iter().map(|item| item.to_string().len()).sum::<usize>();
        items.extend(group);
        if byte_count > MAX_PAGE_BYTES {
            return Page { items, next: Some(cursor) };
        }
    }
    Page { items, next }
}

pub async fn for_each_environment<F: Future<Output = Result<Vec<Value>, CommandError>>>(
    context: &CommandContext<'_>,
    page: Page<Resource>,
    get_items: impl Fn(Environment, EnvironmentRecord) -> F,
) -> Result<Page<Value>, CommandError> {
    let environments: Vec<_> = page
        .items
        .into_iter()
        .filter_map(|resource| match (resource.get_key().into_cursor(), resource) {
            (cursor, Resource::Environment(environment)) => Some((cursor, environment)),
            _ => None,
        })
        .collect();
    let names: Vec<_> =
        environments.iter().map(|(_, environment)| environment.get_name()).collect();
    let records = context.engine.load_environments(&names).await?;
    let groups: Vec<_> = environments
        .into_iter()
        .zip(records)
        .filter_map(|((cursor, environment), record)| {
            let items = get_items(environment, record?.value);
            Some(async move { Ok::<_, CommandError>((cursor, items.await?)) })
        })
        .collect();
    let groups: Vec<_> = stream::iter(groups).buffered(MAX_CONCURRENT_READS).try_collect().await?;
    Ok(truncate_page(groups, page.next))
}
