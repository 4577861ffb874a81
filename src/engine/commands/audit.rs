//! `audit`: reads the log, newest first.

use super::{context::CommandContext, error::CommandError, paging::Paging};
use crate::{
    model::{AuditEntry, AuditFilter, Page},
    store::{Record, keys},
};

/// Bounds the reads of one call, so a response may have fewer than `limit` items and a `next`.
const MAX_PAGES_PER_CALL: usize = 10;
const PAGE_SIZE: usize = 1000;

pub async fn run(
    context: &CommandContext<'_>,
    filter: AuditFilter,
    paging: Paging<'_>,
) -> Result<Page<AuditEntry>, CommandError> {
    let range = keys::audit_range();
    let mut cursor = paging
        .validate_cursor(&range)?
        .cursor
        .map(str::to_owned)
        .or(filter.until.map(keys::format_audit_cursor));
    let page_size = if filter == AuditFilter::default() { paging.limit } else { PAGE_SIZE };
    let mut items = Vec::new();
    for _ in 0..MAX_PAGES_PER_CALL {
        let page = context.engine.store.query_page(&range, cursor.as_deref(), page_size).await?;
        for entry in page.items.into_iter().map(|stored| stored.value) {
            if filter.since.is_some_and(|since| entry.at < since) {
                return Ok(Page { items, next: None });
            }
            let next = Some(entry.get_key().into_cursor());
            items.extend(filter.matches(&entry).then_some(entry));
            if items.len() == paging.limit {
                return Ok(Page { items, next });
            }
        }
        cursor = page.next;
        if cursor.is_none() {
            break;
        }
    }
    Ok(Page { items, next: cursor })
}
