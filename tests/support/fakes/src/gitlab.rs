//! GitLab: Git's protocol and the merge request API, behind one access token.

use std::sync::Arc;

use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};

use crate::{
    Server,
    git::{
        MERGE_USER, MergeMethod, PullRequest, PullState, Repo, ServerCapabilities,
        hosting::{BufferedRequest, RepoStore, build_auth_challenge, build_router},
        pulls::OpenPullError,
    },
};

/// Merge requests are merged and closed through [`Repo`].
pub struct GitLab {
    server: Server,
    repo_store: Arc<RepoStore>,
}

impl GitLab {
    pub const TOKEN: &str = "glpat-fake-token";

    pub async fn start() -> Self {
        let repo_store = Arc::new(RepoStore::new(ServerCapabilities::default()));
        Self {
            server: Server::start(|_| build_router(repo_store.clone(), handle_request)).await,
            repo_store,
        }
    }

    pub fn server(&self) -> &Server {
        &self.server
    }

    pub fn url(&self) -> String {
        self.server.url()
    }

    /// The name may have subgroups, as in `acme/platform/config`.
    pub fn create_repo(&self, name: &str, files: &[(&str, &str)]) -> Repo {
        self.repo_store.create_repo(self.server.address(), name, files)
    }
}

fn handle_request(repo_store: &RepoStore, request: &BufferedRequest) -> Response {
    let Some(route) = request.uri.path().strip_prefix("/api/v4/projects/") else {
        let is_authorized =
            request.get_basic_auth().is_some_and(|(_, password)| password == GitLab::TOKEN);
        return if is_authorized {
            repo_store.serve_git_request(request)
        } else {
            build_auth_challenge()
        };
    };
    let (status, body) =
        match request.get_bearer_token().unwrap_or(request.get_header("private-token")) {
            GitLab::TOKEN => handle_merge_request_api(repo_store, route, request)
                .unwrap_or((404, json!({"message": "404 Not found"}))),
            _ => (401, json!({"message": "401 Unauthorized"})),
        };
    (StatusCode::from_u16(status).unwrap(), Json(body)).into_response()
}

fn handle_merge_request_api(
    repo_store: &RepoStore,
    route: &str,
    request: &BufferedRequest,
) -> Option<(u16, Value)> {
    let route: Vec<_> = route.split('/').collect();
    let repo = repo_store.find_repo(&route[0].replace("%2F", "/"))?;
    let body = request.parse_json();
    Some(match (request.method.as_str(), &route[1..]) {
        ("GET", ["merge_requests"]) => {
            let matches = |name, branch: &str| {
                request.get_query_param(name).is_none_or(|requested| requested == branch)
            };
            let pulls = repo.list_pull_requests().into_iter().rev();
            let pulls = pulls.filter(|pull| {
                matches("source_branch", &pull.head) && matches("target_branch", &pull.base)
            });
            (200, pulls.map(|pull| serialize_merge_request(&repo, &pull)).collect())
        }
        ("POST", ["merge_requests"]) => {
            let [head, base, title, description] =
                ["source_branch", "target_branch", "title", "description"]
                    .map(|name| body[name].as_str().unwrap_or_default());
            match repo.open_pull_request(head, base, title, description) {
                Ok(pull) => {
                    run_quick_actions(&repo, pull.number, description);
                    (201, serialize_merge_request(&repo, &repo.get_pull_request(pull.number)?))
                }
                Err(OpenPullError::NoSuchBranch) => {
                    (400, json!({"message": ["Source branch does not exist"]}))
                }
                Err(OpenPullError::AlreadyOpen(number)) => {
                    let message = format!(
                        "Another open merge request already exists for this source branch: !{number}"
                    );
                    (409, json!({"message": [message]}))
                }
            }
        }
        (method @ ("GET" | "PUT"), ["merge_requests", number]) => {
            let number = repo.get_pull_request(number.parse().ok()?)?.number;
            if method == "PUT" && body["state_event"] == "close" {
                repo.close_pull_request(number);
            }
            (200, serialize_merge_request(&repo, &repo.get_pull_request(number)?))
        }
        ("GET", ["merge_requests", number, "notes"]) => {
            let number = repo.get_pull_request(number.parse().ok()?)?.number;
            let notes = repo.list_comments(number).into_iter().rev();
            (200, notes.map(|body| json!({"body": body})).collect())
        }
        ("POST", ["merge_requests", number, "notes"]) => {
            let number = repo.get_pull_request(number.parse().ok()?)?.number;
            let note = body["body"].as_str()?;
            run_quick_actions(&repo, number, note);
            repo.add_comment(number, note);
            (201, json!({"body": note}))
        }
        _ => return None,
    })
}

fn run_quick_actions(repo: &Repo, number: u64, text: &str) {
    if text.lines().any(|line| line.trim_end() == "/close") {
        repo.close_pull_request(number);
    }
}

/// A squash or a rebase is fast-forwarded, and so has no merge commit.
fn serialize_merge_request(repo: &Repo, pull: &PullRequest) -> Value {
    let mut pull_json = json!({
        "id": 1000 + pull.number,
        "iid": pull.number,
        "web_url": format!("{}/-/merge_requests/{}", repo.web_url(), pull.number),
        "title": pull.title,
        "description": pull.body,
        "source_branch": pull.head,
        "target_branch": pull.base,
        "source_project_id": 1,
        "target_project_id": 1,
        "sha": repo.bare.get_head(&pull.head),
        "merge_commit_sha": null,
        "squash_commit_sha": null,
        "merge_user": null,
        "has_conflicts": repo.has_conflict(pull),
    });
    pull_json["state"] = match &pull.state {
        PullState::Open => "opened",
        PullState::Closed => "closed",
        PullState::Merged { commit, method } => {
            let field = match method {
                MergeMethod::Commit => "merge_commit_sha",
                MergeMethod::Squash => "squash_commit_sha",
                MergeMethod::Rebase => "sha",
            };
            pull_json[field] = commit.as_str().into();
            pull_json["merge_user"] = json!({"username": MERGE_USER});
            "merged"
        }
    }
    .into();
    pull_json
}
