//! The overview of all pipelines, and the graph of one pipeline.

use std::collections::BTreeSet;

use axum::extract::{Query, State};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    DashboardState, NamePath, PageResult, iter_known_states, list_active_freezes, parse_field,
};
use crate::{
    dashboard::{
        graph,
        pipelines::{Card, group_into_pipelines},
        render::{View, to_status_code},
    },
    model::{ApiError, EnvironmentView, ErrorCode, HealthStatus, Kind},
};

const MAX_RECENT_STATES: usize = 10;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Filter {
    q: String,
    namespace: String,
    labels: String,
    only: String,
}

/// The environment categories that the fleet page counts and can filter by.
const CATEGORIES: [&str; 5] = ["healthy", "failing", "behind", "approval", "held"];

fn is_in_category(card: &Card, category: &str) -> bool {
    match category {
        "healthy" => card.health == Some(HealthStatus::Healthy),
        "failing" => card.is_failing,
        "behind" => card.behind > 0,
        "approval" => card.needs_approval,
        "held" => card.hold.is_some(),
        _ => true,
    }
}

fn matches_search(card: &Card, text: &str) -> bool {
    let id = card.id.to_string();
    let mut fields =
        [&id].into_iter().chain(&card.version).chain(&card.blocker).chain(&card.sources);
    fields.any(|value| value.to_lowercase().contains(text))
}

pub async fn show_fleet(
    State(dashboard): DashboardState,
    Query(filter): Query<Filter>,
) -> PageResult {
    let to_error_view = |error: ApiError| {
        View::new("fleet.html", json!({"filter": filter, "error": error}))
            .with_status(to_status_code(&error))
    };
    let namespace = parse_field(&filter.namespace).map_err(to_error_view)?;
    let selector = parse_field(&filter.labels).map_err(to_error_view)?;
    let views: Vec<EnvironmentView> =
        dashboard.client.list_resources(Kind::Environment, namespace, selector).await?;
    let freezes = list_active_freezes(&dashboard, &views).await?;
    let namespaces: BTreeSet<_> = views.iter().map(|view| &view.metadata.namespace).collect();

    // A match shows its entire pipeline, as the connected environments provide its context.
    let mut pipelines = group_into_pipelines(views.iter().map(Card::from_view).collect());
    let text = filter.q.trim().to_lowercase();
    pipelines.retain(|pipeline| pipeline.iter_cards().any(|card| matches_search(card, &text)));
    let cards = || pipelines.iter().flat_map(|pipeline| pipeline.iter_cards());
    let count = |category| cards().filter(|card| is_in_category(card, category)).count();
    let visible_pipelines: Vec<_> = pipelines
        .iter()
        .filter(|pipeline| pipeline.iter_cards().any(|card| is_in_category(card, &filter.only)))
        .collect();
    let data = json!({
        "filter": filter,
        "namespaces": namespaces,
        "total": cards().count(),
        "counters": CATEGORIES.map(|category| (category, count(category))),
        "freezes": freezes,
        "held": cards().filter(|card| card.hold.is_some()).collect::<Vec<_>>(),
        "pipelines": visible_pipelines,
    });
    Ok(View::new("fleet.html", data))
}

/// Shows the pipeline that contains the environment `name`. It may span namespaces.
pub async fn show_pipeline(
    State(dashboard): DashboardState,
    NamePath(name): NamePath,
) -> PageResult {
    let mut views: Vec<EnvironmentView> =
        dashboard.client.list_resources(Kind::Environment, None, None).await?;
    let pipeline = group_into_pipelines(views.iter().map(Card::from_view).collect())
        .into_iter()
        .find(|pipeline| pipeline.iter_cards().any(|card| card.id == name))
        .ok_or_else(|| {
            ApiError::new(ErrorCode::NotFound, format!("there is no environment {name}"))
        })?;
    let members: Vec<_> = pipeline.iter_cards().map(|card| &card.id).collect();
    let position = |view: &EnvironmentView| {
        let name = view.metadata.get_qualified_name();
        members.iter().position(|member| **member == name)
    };
    views.retain(|view| position(view).is_some());
    views.sort_by_cached_key(position);
    let freezes = list_active_freezes(&dashboard, &views).await?;
    let data = json!({
        "pipeline": pipeline,
        "graph": graph::compute_layout(&pipeline),
        "states": build_state_rows(&views),
        "freezes": freezes,
        "held": pipeline.iter_cards().filter(|card| card.hold.is_some()).collect::<Vec<_>>(),
    });
    Ok(View::new("pipeline.html", data))
}

/// Returns a row for each recent or deployed state, with the environments that run it and those
/// that it can be promoted to.
fn build_state_rows(views: &[EnvironmentView]) -> Vec<Value> {
    let mut states: Vec<_> = views.iter().flat_map(iter_known_states).collect();
    states.sort_by_key(|state| std::cmp::Reverse((state.first_seen, state.id.as_str())));
    let mut visited_ids = BTreeSet::new();
    states.retain(|state| visited_ids.insert(state.id.as_str()));
    let mut rows = Vec::new();
    for (index, state) in states.into_iter().enumerate() {
        let mut running = Vec::new();
        let mut ready = Vec::new();
        for EnvironmentView { metadata, status, .. } in views {
            let current = status.current_state.as_ref();
            if current.is_some_and(|current| current.id == state.id) {
                running.push(metadata.get_qualified_name());
            } else if status.available_states.iter().any(|available| available.id == state.id)
                && current.is_none_or(|current| {
                    crate::domain::ordering::is_discovered_after(state, current)
                })
            {
                ready.push(metadata.get_qualified_name());
            }
        }
        if index < MAX_RECENT_STATES || !running.is_empty() {
            rows.push(json!({"state": state, "running": running, "ready": ready}));
        }
    }
    rows
}
