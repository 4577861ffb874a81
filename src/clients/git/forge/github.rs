//! GitHub's pull requests.

use std::sync::Arc;

use async_trait::async_trait;
use http::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Comment, PullRequestApi, build_missing_merge_commit_error, truncate_title};
use crate::{
    clients::git::{
        Forge, NewPullRequest, PullRequest, PullRequestState, github_api::Api,
        json::encode_url_component,
    },
    model::{Branch, OperationError},
};

pub fn create_github_forge(api: Api) -> Arc<dyn Forge> {
    Arc::new(GitHub(api))
}

struct GitHub(Api);

/// Gitea's response has the same schema.
#[derive(Deserialize)]
pub(super) struct PullRequestResponse {
    number: u64,
    html_url: String,
    state: String,
    /// Lists have no `merged`.
    merged_at: Option<String>,
    /// Before the merge, this is a temporary test merge commit.
    merge_commit_sha: Option<String>,
    merged_by: Option<User>,
    /// Null while GitHub computes it. On Gitea it is false until then, and for any draft.
    mergeable: Option<bool>,
    draft: Option<bool>,
    /// Only GitHub has this field. `dirty` means a conflict, even for a draft.
    mergeable_state: Option<String>,
}

#[derive(Deserialize)]
struct User {
    login: String,
}

impl TryFrom<PullRequestResponse> for PullRequest {
    type Error = OperationError;

    fn try_from(pull_request: PullRequestResponse) -> Result<Self, OperationError> {
        let state = match pull_request.state.as_str() {
            _ if pull_request.merged_at.is_some() => {
                let commit = pull_request.merge_commit_sha.and_then(|sha| sha.parse().ok());
                PullRequestState::Merged(
                    commit.ok_or_else(|| build_missing_merge_commit_error(pull_request.number))?,
                )
            }
            "closed" => PullRequestState::Closed,
            _ => PullRequestState::Open,
        };
        let has_conflict = pull_request.mergeable_state.as_deref() == Some("dirty")
            || pull_request.mergeable == Some(false) && pull_request.draft != Some(true);
        Ok(Self {
            number: pull_request.number,
            url: pull_request.html_url,
            merged_by: pull_request.merged_by.map(|user| user.login),
            may_conflict: has_conflict && state == PullRequestState::Open,
            state,
        })
    }
}

pub(super) fn build_create_body(request: &NewPullRequest) -> Value {
    json!({"title": truncate_title(request), "body": request.body, "head": request.head, "base": request.base})
}

#[async_trait]
impl PullRequestApi for GitHub {
    async fn find_latest_pull_request(
        &self,
        head: &Branch,
        base: &Branch,
    ) -> Result<Option<PullRequest>, OperationError> {
        // Without the owner, GitHub ignores the filter.
        let head = encode_url_component(format!("{}:{head}", self.0.owner));
        let base = encode_url_component(base);
        let path = format!(
            "/pulls?head={head}&base={base}&state=all&sort=created&direction=desc&per_page=1"
        );
        let pull_requests: Vec<PullRequestResponse> =
            self.0.send_rest_request(Method::GET, &path, None).await?.parse_json()?;
        pull_requests.into_iter().next().map(PullRequestResponse::try_into).transpose()
    }

    async fn create_pull_request(
        &self,
        request: &NewPullRequest,
    ) -> Result<PullRequest, OperationError> {
        self.0
            .post_json::<PullRequestResponse>("/pulls", &build_create_body(request))
            .await?
            .try_into()
    }

    async fn fetch_pull_request(&self, number: u64) -> Result<PullRequest, OperationError> {
        self.0
            .send_rest_request(Method::GET, &format!("/pulls/{number}"), None)
            .await?
            .parse_json::<PullRequestResponse>()?
            .try_into()
    }

    async fn set_state_closed(&self, number: u64) -> Result<PullRequest, OperationError> {
        let path = format!("/pulls/{number}");
        let body = json!({"state": "closed"});
        self.0
            .send_rest_request(Method::PATCH, &path, Some(&body))
            .await?
            .parse_json::<PullRequestResponse>()?
            .try_into()
    }

    async fn list_comments(&self, number: u64) -> Result<Vec<Comment>, OperationError> {
        let path = format!("/issues/{number}/comments?per_page=100");
        self.0.send_rest_request(Method::GET, &path, None).await?.parse_json()
    }

    async fn create_comment(&self, number: u64, body: &str) -> Result<(), OperationError> {
        let path = format!("/issues/{number}/comments");
        self.0.post_json::<Comment>(&path, &json!({"body": body})).await.map(drop)
    }
}
