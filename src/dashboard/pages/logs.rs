//! The audit log and the webhook deliveries, a page at a time.

use axum::extract::{Query, State};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{DashboardState, PageResult, parse_field, to_section_data};
use crate::{dashboard::render::View, model::Command};

const PAGE_SIZE: Option<usize> = Some(50);

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Filter {
    environment: String,
    actor: String,
    digest: String,
    next: Option<String>,
}

pub async fn show_audit_log(
    State(dashboard): DashboardState,
    Query(filter): Query<Filter>,
) -> PageResult {
    let load_page = async {
        let command = Command::Audit {
            since: None,
            until: None,
            environment: parse_field(&filter.environment)?,
            actor: parse_field(&filter.actor)?,
            digest: parse_field(&filter.digest)?,
            limit: PAGE_SIZE,
            next: filter.next.clone(),
        };
        dashboard.client.send_command::<Value>(command).await
    };
    let page = to_section_data(load_page.await);
    Ok(View::new("audit.html", json!({"page": page, "filter": filter})))
}

pub async fn show_deliveries(
    State(dashboard): DashboardState,
    Query(filter): Query<Filter>,
) -> PageResult {
    let page: Value = dashboard
        .client
        .send_command(Command::Deliveries { limit: PAGE_SIZE, next: filter.next })
        .await?;
    Ok(View::new("deliveries.html", json!({"page": page})))
}
