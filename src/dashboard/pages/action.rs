//! A two-step action: a preview with the dry run and diff, then the command itself with a reason.

use axum::{
    Form,
    extract::{Path, Query, State},
    response::Redirect,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{DashboardState, NamePath, PageResult, render_not_found, to_section_data};
use crate::{
    dashboard::{
        Dashboard,
        render::{View, to_status_code},
    },
    model::{
        ApiError, Command, EnvName, EnvironmentView, ErrorCode, Kind, PLAN_HASH_FIELD, Request,
    },
};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Action {
    Promote,
    Rollback,
    Approve,
    Hold,
    Resume,
}

impl Action {
    fn to_command(self, environment: &EnvName, state: Option<String>) -> Command {
        let environment = environment.clone();
        let version = None;
        let force = false;
        let override_gates = false;
        let override_preflight = false;
        match self {
            Self::Promote => Command::Promote {
                environment,
                state,
                version,
                force,
                overriding: override_gates,
                overriding_preflight: override_preflight,
            },
            Self::Rollback => Command::Rollback {
                direct: false,
                instance: None,
                environment,
                state,
                version,
                force,
                overriding_preflight: override_preflight,
            },
            Self::Approve => Command::Approve { environment, state, version },
            Self::Hold => Command::Hold { environment },
            Self::Resume => Command::Resume { environment },
        }
    }
}

#[derive(Deserialize)]
pub struct ActionPath {
    action: String,
}

impl ActionPath {
    async fn parse_action(&self) -> Result<Action, View> {
        match serde_json::from_value(json!(self.action)) {
            Ok(action) => Ok(action),
            Err(_) => Err(render_not_found().await),
        }
    }
}

#[derive(Deserialize)]
pub struct StateQuery {
    state: Option<String>,
}

#[derive(Deserialize)]
pub struct ConfirmationForm {
    /// The state whose diff was shown, even if a newer state has arrived since.
    state: Option<String>,
    reason: String,
    /// Generated with the form, so that submitting it twice is idempotent.
    request_id: String,
    /// The hash of the dry run that was shown.
    plan_hash: Option<String>,
}

pub async fn show_preview(
    State(dashboard): DashboardState,
    NamePath(name): NamePath,
    Path(action_path): Path<ActionPath>,
    Query(StateQuery { state }): Query<StateQuery>,
) -> PageResult {
    let request_id = uuid::Uuid::new_v4().to_string();
    let form = ConfirmationForm { state, reason: String::new(), request_id, plan_hash: None };
    render_preview(&dashboard, &name, action_path.parse_action().await?, form, None).await
}

pub async fn confirm_action(
    State(dashboard): DashboardState,
    NamePath(name): NamePath,
    Path(action_path): Path<ActionPath>,
    Form(form): Form<ConfirmationForm>,
) -> Result<Redirect, View> {
    let action = action_path.parse_action().await?;
    let request = Request {
        request_id: Some(form.request_id.clone()),
        reason: Some(form.reason.trim().to_owned()),
        if_plan: form.plan_hash.clone(),
        ..action.to_command(&name, form.state.clone()).into()
    };
    let response = match form.reason.trim() {
        "" => {
            Err(ApiError::new(ErrorCode::InvalidRequest, "give a reason; it goes in the audit log"))
        }
        _ if form.plan_hash.is_none() => Err(ApiError::new(
            ErrorCode::InvalidRequest,
            "the form has no `plan_hash`; review this page and confirm again",
        )),
        _ => dashboard.client.send_request::<Value>(request).await,
    };
    match response {
        Ok(result) => Ok(Redirect::to(&match result["promotion"]["metadata"]["name"].as_str() {
            Some(promotion) => format!("/promotions/{}/{promotion}", name.namespace),
            None => format!("/environments/{name}"),
        })),
        Err(error) => {
            let status = to_status_code(&error);
            Err(render_preview(&dashboard, &name, action, form, Some(error))
                .await?
                .with_status(status))
        }
    }
}

async fn render_preview(
    dashboard: &Dashboard,
    name: &EnvName,
    action: Action,
    form: ConfirmationForm,
    failure: Option<ApiError>,
) -> PageResult {
    let get_view = || dashboard.client.get_resource::<EnvironmentView>(Kind::Environment, name);
    let requested_state = match (action, form.state) {
        (Action::Hold | Action::Resume, _) => None,
        (Action::Promote, None) => {
            get_view().await?.status.available_states.first().map(|state| state.id.to_string())
        }
        (Action::Approve, None) => {
            get_view().await?.status.awaiting_approval.map(|id| id.to_string())
        }
        (_, state) => state,
    };
    let dry_run = dashboard
        .client
        .send_dry_run::<Value>(action.to_command(name, requested_state.clone()))
        .await;
    // Read after the dry run, so that a change between the two invalidates the hash.
    let view = get_view().await?;
    let get_result_field =
        |pointer: &str| Some(dry_run.as_ref().ok()?.pointer(pointer)?.as_str()?.to_owned());
    // Only the dry run resolves the state of a resume, or of a rollback without an explicit state.
    let state = get_result_field("/promotion/spec/state")
        .or_else(|| get_result_field("/nextState/id"))
        .or(requested_state);
    // During an outage there is no new review, so the form is sent again with the reviewed hash.
    let plan_hash = get_result_field(&format!("/{PLAN_HASH_FIELD}")).or(form.plan_hash);
    let has_diff = dry_run.as_ref().err().is_none_or(|error| error.code == ErrorCode::Blocked);
    let mut diff = None;
    if has_diff && state.is_some() {
        let environment = name.clone();
        let state = state.clone();
        diff = Some(to_section_data(
            dashboard
                .client
                .send_command::<Value>(Command::Diff {
                    environment,
                    state,
                    version: None,
                    promotion: None,
                })
                .await,
        ));
    }
    let data = json!({
        "action": action,
        "environment": name,
        "current": view.status.current_state,
        "state": state,
        "dry_run": to_section_data(dry_run),
        "diff": diff,
        "reason": form.reason,
        "request_id": form.request_id,
        "plan_hash": plan_hash,
        "failure": failure,
    });
    Ok(View::new("action.html", data))
}
