//! Pull requests. Each host implements [`PullRequestApi`], and this module makes it idempotent.

mod gitea;
mod github;
mod gitlab;
mod rest;

use async_trait::async_trait;
use serde::Deserialize;

pub use self::{
    gitea::create_gitea_forge, github::create_github_forge, gitlab::create_gitlab_forge,
};
use super::{Forge, NewPullRequest, PullRequest, PullRequestState};
use crate::model::{Branch, OperationError};

#[async_trait]
trait PullRequestApi: Send + Sync {
    async fn find_latest_pull_request(
        &self,
        head: &Branch,
        base: &Branch,
    ) -> Result<Option<PullRequest>, OperationError>;
    async fn create_pull_request(
        &self,
        request: &NewPullRequest,
    ) -> Result<PullRequest, OperationError>;
    async fn fetch_pull_request(&self, number: u64) -> Result<PullRequest, OperationError>;
    async fn set_state_closed(&self, number: u64) -> Result<PullRequest, OperationError>;
    /// Returns one page. A comment that it omits can only cause a duplicate.
    async fn list_comments(&self, number: u64) -> Result<Vec<Comment>, OperationError>;
    async fn create_comment(&self, number: u64, body: &str) -> Result<(), OperationError>;
}

#[derive(Deserialize)]
struct Comment {
    body: Option<String>,
}

#[async_trait]
impl<Host: PullRequestApi> Forge for Host {
    async fn find_pull_request(
        &self,
        head: &Branch,
        base: &Branch,
    ) -> Result<Option<PullRequest>, OperationError> {
        match self.find_latest_pull_request(head, base).await? {
            // GitHub's list omits `merged_by`.
            Some(PullRequest {
                number,
                state: PullRequestState::Merged(_),
                merged_by: None,
                ..
            }) => self.fetch_pull_request(number).await.map(Some),
            latest => Ok(latest),
        }
    }

    async fn open_pull_request(
        &self,
        request: &NewPullRequest,
    ) -> Result<PullRequest, OperationError> {
        match self.create_pull_request(request).await {
            Err(error) if !error.is_transient() => {
                let existing = self.find_latest_pull_request(&request.head, &request.base).await?;
                existing
                    .filter(|pull_request| pull_request.state == PullRequestState::Open)
                    .ok_or(error)
            }
            result => result,
        }
    }

    async fn get_pull_request(&self, number: u64) -> Result<PullRequest, OperationError> {
        self.fetch_pull_request(number).await
    }

    async fn close_pull_request(&self, number: u64) -> Result<PullRequest, OperationError> {
        match self.set_state_closed(number).await {
            Err(error) if !error.is_transient() => Some(self.fetch_pull_request(number).await?)
                .filter(|pull_request| pull_request.state != PullRequestState::Open)
                .ok_or(error),
            result => result,
        }
    }

    async fn add_comment(&self, number: u64, body: &str) -> Result<(), OperationError> {
        // Hosts trim a comment.
        let body = escape_quick_actions(body.trim());
        let comments = self.list_comments(number).await?;
        match comments.iter().any(|comment| comment.body.as_ref() == Some(&body)) {
            true => Ok(()),
            false => self.create_comment(number, &body).await,
        }
    }
}

/// GitLab runs a line that starts with a slash, such as `/merge`, as a command. So do some bots on
/// the other hosts.
fn escape_quick_actions(text: &str) -> String {
    format!("\n{}", text.replace('\r', "")).replace("\n/", "\n /")[1..].to_owned()
}

/// Transient, as a host records the merged state before the merge commit.
fn build_missing_merge_commit_error(number: u64) -> OperationError {
    OperationError::transient(format!(
        "pull request {number} is merged, but its commit is not known yet"
    ))
}

/// Hosts reject titles longer than 255 characters.
fn truncate_title(request: &NewPullRequest) -> String {
    request.title.chars().take(255).collect()
}
