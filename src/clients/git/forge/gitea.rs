//! Gitea's pull requests.

use std::sync::Arc;

use async_trait::async_trait;
use http::{Method, StatusCode};
use reqwest::Client;
use serde::Deserialize;
use serde_json::json;
use url::Url;

use super::{
    Comment, PullRequestApi,
    github::{PullRequestResponse, build_create_body},
    rest::RestClient,
};
use crate::{
    clients::git::{
        Forge, NewPullRequest, PullRequest, json::encode_url_component, login::Login,
        repository_path::parse_owner_and_name,
    },
    model::{Branch, OperationError},
};

const MAX_PAGES: usize = 40;

pub fn create_gitea_forge(
    client: Client,
    repo_url: &Url,
    login: Login,
) -> Result<Arc<dyn Forge>, OperationError> {
    let (prefix, owner, name) = parse_owner_and_name(repo_url).ok_or_else(|| {
        OperationError::terminal(format!(
            "{repo_url} is not a Gitea repository; it must end in /OWNER/NAME"
        ))
    })?;
    let origin = repo_url.origin().ascii_serialization();
    let base_url = format!("{origin}{prefix}/api/v1/repos/{owner}/{name}");
    Ok(Arc::new(Gitea(RestClient { service: "Gitea", client, base_url, login })))
}

struct Gitea(RestClient);

#[derive(Deserialize)]
struct PullRequestListItem {
    head: BranchRef,
    base: BranchRef,
    #[serde(flatten)]
    pull_request: PullRequestResponse,
}

#[derive(Deserialize)]
struct BranchRef {
    /// The branch name. `ref` no longer holds it after the branch is deleted.
    label: String,
    repo_id: i64,
}

#[async_trait]
impl PullRequestApi for Gitea {
    /// Gitea's lookup returns an arbitrary pull request between two branches, and its list (newest
    /// first) cannot be filtered by head. So the list is searched only if the lookup finds one.
    async fn find_latest_pull_request(
        &self,
        head: &Branch,
        base: &Branch,
    ) -> Result<Option<PullRequest>, OperationError> {
        let lookup_result = self
            .0
            .send_request(
                Method::GET,
                &format!("/pulls/{}/{}", encode_url_component(base), encode_url_component(head)),
                None,
            )
            .await?;
        if lookup_result.status == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        let lookup_result: PullRequestResponse = lookup_result.parse_json()?;
        for page in 1..=MAX_PAGES {
            let query = format!(
                "/pulls?state=all&base_branch={}&limit=50&page={page}",
                encode_url_component(base)
            );
            let listing: Vec<PullRequestListItem> =
                self.0.send_request(Method::GET, &query, None).await?.parse_json()?;
            if listing.is_empty() {
                break;
            }
            if let Some(item) = listing.into_iter().find(|listing| {
                (listing.head.label.as_str(), listing.base.label.as_str())
                    == (head.as_str(), base.as_str())
                    && listing.head.repo_id == listing.base.repo_id
            }) {
                return item.pull_request.try_into().map(Some);
            }
        }
        lookup_result.try_into().map(Some)
    }

    async fn create_pull_request(
        &self,
        request: &NewPullRequest,
    ) -> Result<PullRequest, OperationError> {
        self.0
            .send_request(Method::POST, "/pulls", Some(build_create_body(request)))
            .await?
            .parse_json::<PullRequestResponse>()?
            .try_into()
    }

    async fn fetch_pull_request(&self, number: u64) -> Result<PullRequest, OperationError> {
        self.0
            .send_request(Method::GET, &format!("/pulls/{number}"), None)
            .await?
            .parse_json::<PullRequestResponse>()?
            .try_into()
    }

    async fn set_state_closed(&self, number: u64) -> Result<PullRequest, OperationError> {
        let body = Some(json!({"state": "closed"}));
        self.0
            .send_request(Method::PATCH, &format!("/pulls/{number}"), body)
            .await?
            .parse_json::<PullRequestResponse>()?
            .try_into()
    }

    async fn list_comments(&self, number: u64) -> Result<Vec<Comment>, OperationError> {
        let path = format!("/issues/{number}/comments");
        self.0.send_request(Method::GET, &path, None).await?.parse_json()
    }

    async fn create_comment(&self, number: u64, body: &str) -> Result<(), OperationError> {
        let path = format!("/issues/{number}/comments");
        let body = Some(json!({"body": body}));
        self.0.send_request(Method::POST, &path, body).await?.into_bytes().map(drop)
    }
}
