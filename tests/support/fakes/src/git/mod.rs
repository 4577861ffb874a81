//! A plain Git host: real `git http-backend` over bare repositories.

pub(crate) mod hosting;
pub(crate) mod plumbing;
pub(crate) mod pulls;
mod repo;

use std::sync::{Arc, Mutex};

use axum::response::Response;

use self::hosting::{BufferedRequest, RepoStore, build_auth_challenge, build_router};
pub use self::{
    hosting::{FilterSupport, ServerCapabilities},
    plumbing::Change,
    pulls::{MERGE_USER, MergeMethod, PullRequest, PullState},
    repo::{Commit, Repo},
};
use crate::Server;

/// Anyone may read and push until [`Self::require_password`] or [`Self::require_token`].
pub struct GitServer {
    server: Server,
    state: Arc<State>,
}

struct State {
    repo_store: RepoStore,
    /// The required username, if any, and password.
    login: Mutex<Option<(Option<String>, String)>>,
}

impl GitServer {
    pub async fn start() -> Self {
        Self::start_at(0).await
    }

    /// Listens on loopback `port`. See [`Server::start_at`].
    pub async fn start_at(port: u16) -> Self {
        let state = Arc::new(State {
            repo_store: RepoStore::new(ServerCapabilities::default()),
            login: Mutex::default(),
        });
        Self {
            server: Server::start_at(port, |_| build_router(state.clone(), handle_request)).await,
            state,
        }
    }

    pub fn server(&self) -> &Server {
        &self.server
    }

    pub fn url(&self) -> String {
        self.server.url()
    }

    /// Creates repository `name`, such as `acme/config`, with `files`, if any, committed on `main`.
    pub fn create_repo(&self, name: &str, files: &[(&str, &str)]) -> Repo {
        self.state.repo_store.create_repo(self.server.address(), name, files)
    }

    pub fn require_password(&self, username: &str, password: &str) {
        *self.state.login.lock().unwrap() = Some((Some(username.to_owned()), password.to_owned()));
    }

    /// Requires `token` as the password, with any username.
    pub fn require_token(&self, token: &str) {
        *self.state.login.lock().unwrap() = Some((None, token.to_owned()));
    }

    pub fn set_capabilities(&self, capabilities: ServerCapabilities) {
        *self.state.repo_store.capabilities.lock().unwrap() = capabilities;
    }
}

fn handle_request(state: &State, request: &BufferedRequest) -> Response {
    let is_authorized = state.login.lock().unwrap().as_ref().is_none_or(|(username, password)| {
        request.get_basic_auth().is_some_and(|credentials| {
            credentials.1 == *password
                && username.as_ref().is_none_or(|username| credentials.0 == *username)
        })
    });
    if is_authorized { state.repo_store.serve_git_request(request) } else { build_auth_challenge() }
}
