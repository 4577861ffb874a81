//! The environment page: current state, available states, history and `explain` output.

use axum::extract::{Query, State};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    DashboardState, NamePath, PageResult, list_active_freezes, parse_field, to_section_data,
};
use crate::{
    dashboard::{pipelines::Card, render::View},
    domain::{connections, ordering::is_discovered_after},
    model::{AppUpdate, Command, Connection, EnvName, EnvironmentView, Kind},
};

const HISTORY_PAGE_SIZE: Option<usize> = Some(10);
const PROMOTION_PAGE_SIZE: Option<usize> = Some(10);

#[derive(Deserialize)]
pub struct EnvironmentQuery {
    /// The version to explain.
    #[serde(default)]
    version: String,
    /// The cursor of the history page.
    next: Option<String>,
}

pub async fn show_environment(
    State(dashboard): DashboardState,
    NamePath(name): NamePath,
    Query(query): Query<EnvironmentQuery>,
) -> PageResult {
    let explain =
        Command::Explain { environment: name.clone(), version: parse_field(&query.version)? };
    let history =
        Command::History { environment: name.clone(), limit: HISTORY_PAGE_SIZE, next: query.next };
    let promotions = Command::List {
        kind: Kind::Promotion,
        namespace: Some(name.namespace.clone()),
        environment: Some(name.name.clone()),
        selector: None,
        coverage: false,
        limit: PROMOTION_PAGE_SIZE,
        next: None,
    };
    let (view, history, promotions, connections, explanation) = tokio::join!(
        dashboard.client.get_resource::<EnvironmentView>(Kind::Environment, &name),
        dashboard.client.send_command::<Value>(history),
        dashboard.client.send_command::<Value>(promotions),
        dashboard.client.list_resources::<Connection>(Kind::Connection, None, None),
        dashboard.client.send_command::<Value>(explain),
    );
    let view = view?;
    let connections = connections?;
    let freezes = list_active_freezes(&dashboard, std::slice::from_ref(&view)).await?;
    let mechanisms = view.spec.promotion_mechanisms.merge_all_parts();
    let updates = mechanisms.app_updates.iter();
    let current = view.status.current_state.as_ref();
    let available = view.status.available_states.iter().map(|state| {
        json!({"state": state, "is_newer": current.is_none_or(|current| is_discovered_after(state, current))})
    });
    let data = json!({
        "card": Card::from_view(&view),
        "environment": view,
        "available": available.collect::<Vec<_>>(),
        "applications": updates.map(|app| describe_application(&name, app, &connections)).collect::<Vec<_>>(),
        "waits": view.spec.get_waits().iter().map(ToString::to_string).collect::<Vec<_>>(),
        "modules": mechanisms.git_repo_updates.iter().flat_map(|entry| entry.get_modules()).collect::<Vec<_>>(),
        "history": history?,
        "promotions": promotions?,
        "explanation": to_section_data(explanation),
        "version": query.version,
        "freezes": freezes,
    });
    Ok(View::new("environment.html", data))
}

fn describe_application(
    environment: &EnvName,
    update: &AppUpdate,
    all_connections: &[Connection],
) -> Value {
    let app = update.get_app_name(environment);
    let connection = connections::find_argocd_connection(
        all_connections,
        &environment.namespace,
        update.server.as_ref(),
    );
    let server = connection.ok().and_then(|connection| connection.spec.url.http_url());
    let url =
        server.map(|url| format!("{}/applications/{app}", url.as_str().trim_end_matches('/')));
    json!({"name": app, "url": url})
}
