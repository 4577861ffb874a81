//! The promotion page: its changes, gates, approvals and step durations.

use axum::{extract::State, http::HeaderMap};
use serde_json::{Value, json};

use super::{DashboardState, NamePath, PageResult, iter_known_states, to_section_data};
use crate::{
    api_client::MAX_PAGE_SIZE,
    dashboard::{Dashboard, render::View},
    domain::version_selector::matches_version_or_id,
    model,
    model::{
        ApiError, AuditEntry, Command, EnvName, EnvironmentView, HistoryEntry, Kind, Page, Phase,
        PromotionView, StepTimes,
    },
};

/// Sent when a page auto-refreshes. A diff reads Git, so it is computed only on the first load.
const UPDATE_HEADER: &str = "towpath-update";

pub async fn show_promotion(
    State(dashboard): DashboardState,
    NamePath(name): NamePath,
    headers: HeaderMap,
) -> PageResult {
    let promotion: PromotionView = dashboard.client.get_resource(Kind::Promotion, &name).await?;
    let environment = name.resolve_name(None, &promotion.spec.environment);
    let history =
        Command::History { environment: environment.clone(), limit: MAX_PAGE_SIZE, next: None };
    // A promotion outlives its environment, and is then shown without the view and history.
    let (view, history) = tokio::join!(
        dashboard.client.get_resource::<EnvironmentView>(Kind::Environment, &environment),
        dashboard.client.send_command::<Page<HistoryEntry>>(history)
    );
    let view = ignore_not_found(view)?;
    let history = ignore_not_found(history)?;
    let history = history.map_or_default(|page| page.items);

    let status = &promotion.status.progress;
    let position = history.iter().position(|entry| entry.promotion == name.name);
    let replaced = match position {
        Some(position) => history.get(position + 1),
        None => history.iter().find(|entry| entry.promoted_at <= status.times.created),
    };
    let history_states = history.iter().map(|entry| &entry.state);
    let state = history_states
        .chain(view.iter().flat_map(iter_known_states))
        .find(|state| state.id.as_str() == promotion.spec.state)
        .cloned();

    let mut approvals = None;
    let mut explanation = None;
    if let Some(state) = &state {
        approvals = Some(to_section_data(
            list_approvals(&dashboard, &environment, state, &status.times).await,
        ));
        let version = Some(state.id.to_string());
        let explain = Command::Explain { environment: environment.clone(), version };
        explanation = Some(to_section_data(dashboard.client.send_command::<Value>(explain).await));
    }
    let is_unwritten = status.phase != Phase::Completed && status.times.written.is_none();
    let mut diff = None;
    if view.is_some() && !headers.contains_key(UPDATE_HEADER) {
        let command = Command::Diff {
            environment: environment.clone(),
            state: is_unwritten.then(|| promotion.spec.state.clone()),
            version: None,
            promotion: (!is_unwritten).then(|| name.name.clone()),
        };
        diff = Some(to_section_data(dashboard.client.send_command::<Value>(command).await));
    }
    let data = json!({
        "promotion": promotion,
        "environment": environment,
        "entry": position.map(|position| &history[position]),
        "is_current": position == Some(0),
        "has_ended": status.phase.has_ended(),
        "replaced": replaced,
        "diff": diff,
        "approvals": approvals,
        "explanation": explanation,
    });
    Ok(View::new("promotion.html", data))
}

fn ignore_not_found<T>(response: Result<T, ApiError>) -> Result<Option<T>, ApiError> {
    match response {
        Err(error) if error.code == model::ErrorCode::NotFound => Ok(None),
        response => response.map(Some),
    }
}

/// Reads approvals from the audit log, which has each one's actor, time and reason.
async fn list_approvals(
    dashboard: &Dashboard,
    environment: &EnvName,
    state: &model::State,
    times: &StepTimes,
) -> Result<Vec<AuditEntry>, ApiError> {
    let build_command = |_, next| Command::Audit {
        since: Some(state.first_seen),
        until: times.ended,
        environment: Some(environment.clone()),
        actor: None,
        digest: None,
        limit: MAX_PAGE_SIZE,
        next,
    };
    let mut entries: Vec<AuditEntry> =
        dashboard.client.collect_pages(None, build_command).await?.items;
    entries.retain(|entry| {
        let state_or_version = entry.subject.split_once(' ').unwrap_or_default().1;
        entry.action == "approve"
            && entry.refused.is_none()
            && entry.digests == entry.clone().with_environment(environment, Some(state)).digests
            && matches_version_or_id(state, state_or_version)
    });
    Ok(entries)
}
