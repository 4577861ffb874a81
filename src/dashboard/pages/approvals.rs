//! The states that await approval, and whether the user can approve each.

use axum::extract::State;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::{DashboardState, PageResult, iter_known_states};
use crate::{
    dashboard::{Dashboard, render::View},
    model::{ApiError, ApproveResponse, Command, EnvironmentView, ErrorCode, Kind, StateId},
};

const MAX_CONCURRENT_DRY_RUNS: usize = 8;

pub async fn show_approvals(State(dashboard): DashboardState) -> PageResult {
    let views: Vec<EnvironmentView> =
        dashboard.client.list_resources(Kind::Environment, None, None).await?;
    let mut row_futures = Vec::new();
    for view in &views {
        row_futures.extend(
            view.status
                .awaiting_approval
                .as_ref()
                .map(|id| load_approval_row(&dashboard, view, id)),
        );
    }
    let rows: Vec<Value> =
        stream::iter(row_futures).buffered(MAX_CONCURRENT_DRY_RUNS).try_collect().await?;
    Ok(View::new("approvals.html", json!({"rows": rows})))
}

async fn load_approval_row(
    dashboard: &Dashboard,
    view: &EnvironmentView,
    id: &StateId,
) -> Result<Value, ApiError> {
    let name = view.metadata.get_qualified_name();
    let mut row = json!({
        "environment": name,
        "id": id,
        "state": iter_known_states(view).find(|state| state.id == *id),
        "current": view.status.current_state,
        "user_status": "forbidden",
    });
    if dashboard.forbidden_approvals.0.lock().unwrap().get(&name) == Some(id) {
        return Ok(row);
    }
    let environment = name.clone();
    let state = Some(id.to_string());
    match dashboard
        .client
        .send_dry_run::<ApproveResponse>(Command::Approve { environment, state, version: None })
        .await
    {
        Ok(approved) => {
            let has_approved = has_user_approved(view, &approved);
            row["user_status"] = json!(if has_approved { "approved" } else { "can_approve" });
            row["count"] =
                json!(approved.approvers.len().saturating_sub(usize::from(!has_approved)));
            row["required"] = json!(approved.required);
        }
        Err(error) if error.code == ErrorCode::Forbidden => {
            dashboard.forbidden_approvals.0.lock().unwrap().insert(name, id.clone());
        }
        Err(error) if error.code == ErrorCode::Unavailable => return Err(error),
        Err(error) => row["error"] = json!(error),
    }
    Ok(row)
}

/// A dry run always counts the user's approval, so it already exists if the stored count is equal.
fn has_user_approved(view: &EnvironmentView, approved: &ApproveResponse) -> bool {
    view.status.approval_count == Some(approved.approvers.len())
}
