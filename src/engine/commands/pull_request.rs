//! Brings an environment's record up to date with its pull request before a command decides.

use jiff::SignedDuration;
use tracing::warn;

use super::{
    context::CommandContext,
    error::{CommandError, reject_command},
};
use crate::{
    engine::{environment_record::RecordChange, reconcilers::PullRequestClient},
    model::{EnvName, EnvironmentRecord, ErrorCode, OperationError},
    store::{Stored, Tx},
};

const MAX_HOST_TIMEOUT: SignedDuration = SignedDuration::from_secs(10);

/// What a command does if the state of the pull request cannot be read.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum OnHostError {
    /// For a command whose target is explicit, so that an outage cannot block it.
    Proceed,
    /// For a command that derives its target from the current state or the last promotion.
    Reject,
}

impl CommandContext<'_> {
    /// Like [`Self::load_record_as_promoter`], but first records the outcome of a pull request
    /// that was merged or closed since the last poll.
    ///
    /// A dry run records it too. The outcome is a fact that the next poll would store, and the
    /// command reads the history and promotion items that it changes.
    pub async fn load_refreshed_record(
        &self,
        name: &EnvName,
        on_host_error: OnHostError,
    ) -> Result<Stored<EnvironmentRecord>, CommandError> {
        let engine = self.engine;
        let stored = self.load_record_as_promoter(name).await?;
        let Some(run) = &stored.run else { return Ok(stored) };
        let Some(progress) = run.get_pull_request_progress() else { return Ok(stored) };
        let clients = engine.load_clients().await?;
        let mut update = engine.begin_update(&stored);
        let read_outcome = async {
            let client = PullRequestClient::new(&clients, run).await?;
            let Some(pull_request) = client.find_pull_request(run).await? else { return Ok(None) };
            let has_outcome = client.record_outcome(run, &pull_request, &mut update).await?;
            Ok(has_outcome.then_some((client, pull_request)))
        };
        let (client, pull_request) = match self.run_host_request(Box::pin(read_outcome)).await {
            Ok(Some(finished)) => finished,
            Ok(None) => return Ok(stored),
            Err(error) if on_host_error == OnHostError::Proceed => {
                warn!(environment = %name, %error, "failed to read the pull request");
                return Ok(stored);
            }
            Err(error) => {
                let url = progress.pull_request.as_ref().map_or("a pull request", |link| &link.url);
                let message = format!(
                    "cannot determine whether {url} was merged: {error}; repeat the command later, \
                     or name a version with `towpath rollback {name} --to` or `towpath promote`"
                );
                return Err(reject_command(ErrorCode::Unavailable, message));
            }
        };
        let change = RecordChange::new(&stored, update, Tx::default());
        let saved = engine.save_changes(None, vec![change]).await?.pop().flatten();
        let saved = saved.ok_or(CommandError::Conflict)?;
        let cleanup = Box::pin(client.clean_up_branch(run, Some(&pull_request)));
        if let Err(error) = self.run_host_request(cleanup).await {
            warn!(environment = %name, %error, "failed to delete the pull request's branch");
        }
        Ok(saved)
    }

    /// Bounds `request`, so that an unresponsive host leaves time for the command itself.
    async fn run_host_request<T>(
        &self,
        request: impl Future<Output = Result<T, OperationError>>,
    ) -> Result<T, OperationError> {
        let timeout = (self.time_left / 4).min(MAX_HOST_TIMEOUT);
        tokio::time::timeout(timeout.unsigned_abs(), request).await.unwrap_or_else(|_| {
            Err(OperationError::transient(format!("the Git host timed out after {timeout:#}")))
        })
    }
}
