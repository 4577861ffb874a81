//! One handler per page. Each sends its commands and selects a template.

pub mod action;
pub mod approvals;
pub mod environment;
pub mod fleet;
pub mod logs;
pub mod promotion;

use std::{fmt::Display, str::FromStr, sync::Arc};

use axum::{
    extract::{FromRequestParts, Path, State},
    http::request::Parts,
};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};

use super::{Dashboard, render::View};
use crate::{
    model,
    model::{ApiError, EnvironmentView, ErrorCode, Freeze, Kind, QualifiedName},
};

type DashboardState = State<Arc<Dashboard>>;
type PageResult = Result<View, View>;

/// The `{namespace}/{name}` in a page's path.
pub struct NamePath(QualifiedName);

impl<S: Send + Sync> FromRequestParts<S> for NamePath {
    type Rejection = View;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, View> {
        #[derive(serde::Deserialize)]
        struct Segments {
            namespace: model::Name,
            name: model::Name,
        }
        match Path::<Segments>::from_request_parts(parts, state).await {
            Ok(Path(Segments { namespace, name })) => Ok(Self(QualifiedName { namespace, name })),
            Err(_) => Err(render_not_found().await),
        }
    }
}

pub async fn render_not_found() -> View {
    ApiError::new(ErrorCode::NotFound, "there is no such page").into()
}

/// Parses a form field. Returns `None` if it is blank.
fn parse_field<T: FromStr<Err: Display>>(text: &str) -> Result<Option<T>, ApiError> {
    let non_empty = Some(text.trim()).filter(|text| !text.is_empty());
    let to_api_error = |error: T::Err| ApiError::new(ErrorCode::InvalidRequest, error.to_string());
    non_empty.map(str::parse).transpose().map_err(to_api_error)
}

/// Wraps the response for a page section that can fail without failing the whole page.
fn to_section_data<T: Serialize>(response: Result<T, ApiError>) -> Value {
    match response {
        Ok(result) => json!({"result": result}),
        Err(error) => json!({"error": error}),
    }
}

fn iter_known_states(view: &EnvironmentView) -> impl Iterator<Item = &model::State> {
    let history_states = view.status.history.iter().map(|entry| &entry.state);
    view.status.available_states.iter().chain(history_states)
}

/// Returns the active freezes that apply to any of `views`.
async fn list_active_freezes(
    dashboard: &Dashboard,
    views: &[EnvironmentView],
) -> Result<Vec<Value>, ApiError> {
    let describe_if_active = |Freeze { metadata, spec }: Freeze| {
        let until = spec.get_active_window_end(Timestamp::now())?;
        let is_covered = |view: &&EnvironmentView| {
            let selector = spec.selector.as_ref();
            metadata.covers_environment(selector, &view.metadata.namespace, &view.metadata.labels)
        };
        let environment_count = views.iter().filter(is_covered).count();
        (environment_count > 0).then(
            || json!({"name": metadata.name, "until": until, "reason": spec.reason, "environment_count": environment_count}),
        )
    };
    Ok(dashboard
        .client
        .list_resources(Kind::Freeze, None, None)
        .await?
        .into_iter()
        .filter_map(describe_if_active)
        .collect())
}
