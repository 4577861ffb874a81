//! GitLab's merge requests.

use std::sync::Arc;

use async_trait::async_trait;
use http::Method;
use reqwest::Client;
use serde::Deserialize;
use serde_json::json;
use url::Url;

use super::{
    Comment, PullRequestApi, build_missing_merge_commit_error, escape_quick_actions,
    rest::RestClient, truncate_title,
};
use crate::{
    clients::git::{
        Forge, NewPullRequest, PullRequest, PullRequestState, json::encode_url_component,
        login::Login, repository_path::get_project_path,
    },
    model::{Branch, CommitId, OperationError},
};

pub fn create_gitlab_forge(client: Client, repo_url: &Url, login: Login) -> Arc<dyn Forge> {
    // The API does not accept Basic authentication. The Git password is an access token.
    let login = match login {
        Login::Password { password, .. } => Login::Token(password),
        login => login,
    };
    let origin = repo_url.origin().ascii_serialization();
    let project = encode_url_component(get_project_path(repo_url).trim_start_matches('/'));
    let base_url = format!("{origin}/api/v4/projects/{project}/merge_requests");
    Arc::new(GitLab(RestClient { service: "GitLab", client, base_url, login }))
}

struct GitLab(RestClient);

#[derive(Deserialize)]
struct MergeRequest {
    iid: u64,
    web_url: String,
    state: String,
    source_project_id: Option<u64>,
    target_project_id: Option<u64>,
    sha: Option<CommitId>,
    merge_commit_sha: Option<CommitId>,
    squash_commit_sha: Option<CommitId>,
    /// Before the merge, this is the user who enabled auto-merge.
    merge_user: Option<User>,
    has_conflicts: Option<bool>,
}

#[derive(Deserialize)]
struct User {
    username: String,
}

impl TryFrom<MergeRequest> for PullRequest {
    type Error = OperationError;

    fn try_from(request: MergeRequest) -> Result<Self, OperationError> {
        let state = match request.state.as_str() {
            "merged" => {
                // A fast-forward has no merge commit.
                let commit = request.merge_commit_sha.or(request.squash_commit_sha).or(request.sha);
                PullRequestState::Merged(
                    commit.ok_or_else(|| build_missing_merge_commit_error(request.iid))?,
                )
            }
            "closed" => PullRequestState::Closed,
            _ => PullRequestState::Open,
        };
        let merge_user =
            request.merge_user.filter(|_| matches!(state, PullRequestState::Merged(_)));
        Ok(Self {
            number: request.iid,
            url: request.web_url,
            merged_by: merge_user.map(|user| user.username),
            may_conflict: request.has_conflicts == Some(true) && state == PullRequestState::Open,
            state,
        })
    }
}

#[async_trait]
impl PullRequestApi for GitLab {
    async fn find_latest_pull_request(
        &self,
        head: &Branch,
        base: &Branch,
    ) -> Result<Option<PullRequest>, OperationError> {
        let head = encode_url_component(head);
        let base = encode_url_component(base);
        let query = format!(
            "?source_branch={head}&target_branch={base}&order_by=created_at&sort=desc&per_page=100"
        );
        let merge_requests: Vec<MergeRequest> =
            self.0.send_request(Method::GET, &query, None).await?.parse_json()?;
        // A fork may have a branch of the same name.
        let same_project_request = merge_requests.into_iter().find(|merge_request| {
            merge_request.source_project_id == merge_request.target_project_id
        });
        same_project_request.map(MergeRequest::try_into).transpose()
    }

    async fn create_pull_request(
        &self,
        request: &NewPullRequest,
    ) -> Result<PullRequest, OperationError> {
        let body = json!({
            "title": truncate_title(request),
            "description": escape_quick_actions(&request.body),
            "source_branch": request.head,
            "target_branch": request.base,
        });
        self.0
            .send_request(Method::POST, "", Some(body))
            .await?
            .parse_json::<MergeRequest>()?
            .try_into()
    }

    async fn fetch_pull_request(&self, number: u64) -> Result<PullRequest, OperationError> {
        self.0
            .send_request(Method::GET, &format!("/{number}"), None)
            .await?
            .parse_json::<MergeRequest>()?
            .try_into()
    }

    async fn set_state_closed(&self, number: u64) -> Result<PullRequest, OperationError> {
        let body = Some(json!({"state_event": "close"}));
        self.0
            .send_request(Method::PUT, &format!("/{number}"), body)
            .await?
            .parse_json::<MergeRequest>()?
            .try_into()
    }

    async fn list_comments(&self, number: u64) -> Result<Vec<Comment>, OperationError> {
        let path = format!("/{number}/notes?order_by=created_at&sort=desc&per_page=100");
        self.0.send_request(Method::GET, &path, None).await?.parse_json()
    }

    async fn create_comment(&self, number: u64, body: &str) -> Result<(), OperationError> {
        let path = format!("/{number}/notes");
        let body = Some(json!({"body": body}));
        self.0.send_request(Method::POST, &path, body).await?.into_bytes().map(drop)
    }
}
