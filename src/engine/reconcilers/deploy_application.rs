//! Executes the steps from [`sync::decide_next_step`] on one Argo CD application.

use crate::{
    clients::argocd::{ArgoCd, PatchResult, Refresh, SyncResult},
    domain::{
        sync,
        sync::{DeployOutcome, SyncInput, SyncProgress, SyncStep},
    },
    model::OperationError,
};

/// One attempt to update, refresh and sync an application. It is idempotent, also after an error
/// or a lost response.
pub async fn deploy_application(
    client: &ArgoCd,
    input: &SyncInput<'_>,
) -> Result<DeployOutcome, OperationError> {
    let name = input.target.update.get_app_name(input.target.environment);
    let mut app = client.get_application(&name, Refresh::No).await?;
    let mut progress = SyncProgress::Initial;
    loop {
        progress = match sync::decide_next_step(&app, input, progress)? {
            SyncStep::Refresh => SyncProgress::Refreshed,
            SyncStep::Patch { operations, warning } => {
                if let Some(warning) = warning {
                    tracing::warn!("{warning}");
                }
                if client.patch_application(&name, &operations).await? == PatchResult::Conflict {
                    let reason =
                        format!("Argo CD application {name} changed as it was being updated");
                    return Ok(DeployOutcome::Busy(reason));
                }
                SyncProgress::PatchedAndRefreshed
            }
            SyncStep::Sync { prune } => {
                return Ok(match client.sync_application(&name, input.promotion, prune).await? {
                    SyncResult::Accepted => DeployOutcome::Requested,
                    SyncResult::OperationInProgress => {
                        DeployOutcome::Busy(sync::format_busy_message(&app))
                    }
                    SyncResult::WindowClosed => DeployOutcome::WindowClosed(format!(
                        "a sync window blocks Argo CD application {name}"
                    )),
                });
            }
            SyncStep::Terminate(reason) => {
                return client
                    .terminate_operation(&name)
                    .await
                    .map(|()| DeployOutcome::Busy(reason));
            }
            SyncStep::Finish(outcome) => return Ok(outcome),
        };
        app = client.get_application(&name, Refresh::Normal).await?;
    }
}
