//! GitHub Enterprise Server over real bare repositories: Git's protocol, `/api/graphql` and
//! `/api/v3`. Every repository is private.

mod app;
mod graphql;
mod mutation;
mod rest;
mod webhooks;

use std::sync::{Arc, Mutex};

use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

pub use self::webhooks::Webhook;
use crate::{
    Server,
    git::{
        FilterSupport, Repo, ServerCapabilities,
        hosting::{BufferedRequest, RepoStore, build_auth_challenge, build_router},
    },
};

/// Pull requests are merged and closed through [`Repo`], and deliveries are built by [`Webhook`].
pub struct GitHub {
    server: Server,
    state: Arc<State>,
}

struct State {
    repo_store: RepoStore,
    app: Mutex<app::App>,
    usage: Mutex<Usage>,
}

#[derive(Default)]
struct Usage {
    write_count: usize,
    write_limit: Option<usize>,
    exhausted_until: Option<Timestamp>,
    graphql_requests: Vec<Value>,
}

impl GitHub {
    /// A personal access token.
    pub const TOKEN: &str = "ghp_fake_token";

    pub async fn start() -> Self {
        Self::start_at(0).await
    }

    /// Listens on loopback `port`. See [`Server::start_at`].
    pub async fn start_at(port: u16) -> Self {
        let repo_store = RepoStore::new(ServerCapabilities {
            filters: FilterSupport::NoTreeDepth,
            ..ServerCapabilities::default()
        });
        let state = Arc::new(State { repo_store, app: Mutex::default(), usage: Mutex::default() });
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

    /// Installs the App on an owner, under a new ID each time. Returns an `authSecret` for it.
    pub fn install_app(&self, owner: &str) -> String {
        self.state.app.lock().unwrap().install(owner)
    }

    /// Sets the `lifetime` of new App tokens. The default is one hour.
    pub fn set_token_lifetime(&self, lifetime: SignedDuration) {
        self.state.app.lock().unwrap().token_lifetime = Some(lifetime);
    }

    /// Invalidates all App tokens before their `expires_at`.
    pub fn expire_tokens(&self) {
        self.state.app.lock().unwrap().tokens.clear();
    }

    /// The number of content-creating API requests, which GitHub limits to 80 per minute.
    pub fn count_writes(&self) -> usize {
        self.state.usage.lock().unwrap().write_count
    }

    /// Allows `count` more writes, then responds with the secondary rate limit error.
    pub fn limit_writes(&self, count: usize) {
        let mut usage = self.state.usage.lock().unwrap();
        usage.write_limit = Some(usage.write_count + count);
    }

    /// Exhausts the hourly limit until [`Self::clear_rate_limits`]. The reset is in `reset_in`.
    pub fn exhaust_rate_limit(&self, reset_in: SignedDuration) {
        self.state.usage.lock().unwrap().exhausted_until = Some(Timestamp::now() + reset_in);
    }

    pub fn clear_rate_limits(&self) {
        let mut usage = self.state.usage.lock().unwrap();
        usage.write_limit = None;
        usage.exhausted_until = None;
    }

    /// The `{query, variables}` bodies since the last call.
    pub fn take_graphql_requests(&self) -> Vec<Value> {
        std::mem::take(&mut self.state.usage.lock().unwrap().graphql_requests)
    }
}

/// The principal that a token authenticates.
enum Caller {
    User,
    Installation { owner: String },
}

/// The repositories that `caller` can access.
struct CallerView<'a> {
    repo_store: &'a RepoStore,
    caller: Caller,
}

impl CallerView<'_> {
    fn can_access(&self, name: &str) -> bool {
        match &self.caller {
            Caller::User => true,
            Caller::Installation { owner } => name.to_lowercase().starts_with(&format!("{owner}/")),
        }
    }

    fn find_repo(&self, name: &str) -> Option<Repo> {
        self.repo_store.find_repo(name).filter(|_| self.can_access(name))
    }
}

fn handle_request(state: &State, request: &BufferedRequest) -> Response {
    let view = |token: &str| {
        let caller = match token {
            GitHub::TOKEN => Caller::User,
            _ => Caller::Installation { owner: state.app.lock().unwrap().find_token_owner(token)? },
        };
        Some(CallerView { repo_store: &state.repo_store, caller })
    };
    let Some(route) = request.uri.path().strip_prefix("/api/") else {
        return match request.get_basic_auth().and_then(|(_, token)| view(&token)) {
            Some(view) if view.can_access(&request.uri.path()[1..]) => {
                state.repo_store.serve_git_request(request)
            }
            Some(_) => StatusCode::NOT_FOUND.into_response(),
            None => build_auth_challenge(),
        };
    };
    if request.get_header("user-agent").is_empty() {
        return build_error_response(403, "Please make sure your request has a User-Agent header");
    }
    let route: Vec<_> = route.split('/').collect();
    if let Some(response) = state.app.lock().unwrap().handle_request(request, &route) {
        return response;
    }
    let Some(view) = request.get_bearer_token().and_then(view) else {
        return build_error_response(401, "Bad credentials");
    };
    if let Some(response) =
        state.usage.lock().unwrap().check_rate_limit(request, route == ["graphql"])
    {
        return response;
    }
    match route[..] {
        ["graphql"] => build_response(200, graphql::execute_query(&view, &request.parse_json())),
        ["v3", "repos", owner, name, ref rest @ ..] => view
            .find_repo(&format!("{owner}/{name}"))
            .and_then(|repo| rest::handle_request(&repo, request, rest))
            .unwrap_or_else(|| build_error_response(404, "Not Found")),
        _ => build_error_response(404, "Not Found"),
    }
}

impl Usage {
    /// Counts `request`, or returns an error response if it exceeds a rate limit.
    fn check_rate_limit(
        &mut self,
        request: &BufferedRequest,
        is_graphql: bool,
    ) -> Option<Response> {
        let mut is_write = request.method != "GET";
        if is_graphql {
            let graphql_request = request.parse_json();
            is_write = graphql_request["query"]
                .as_str()
                .is_some_and(|query| query.trim_start().starts_with("mutation"));
            self.graphql_requests.push(graphql_request);
        }
        if let Some(reset) = self.exhausted_until {
            let message = "API rate limit exceeded for user ID 1.";
            let response = match is_graphql {
                true => build_response(
                    200,
                    json!({"errors": [{"type": "RATE_LIMITED", "message": message}]}),
                ),
                false => build_error_response(403, message),
            };
            let headers = [
                ("x-ratelimit-remaining", "0".to_owned()),
                ("x-ratelimit-reset", reset.as_second().to_string()),
            ];
            return Some((headers, response).into_response());
        }
        if is_write && self.write_limit == Some(self.write_count) {
            let response = build_error_response(403, "You have exceeded a secondary rate limit.");
            return Some(([("retry-after", "45")], response).into_response());
        }
        self.write_count += usize::from(is_write);
        None
    }
}

fn build_response(status: u16, body: Value) -> Response {
    (StatusCode::from_u16(status).unwrap(), Json(body)).into_response()
}

fn build_error_response(status: u16, message: &str) -> Response {
    build_response(
        status,
        json!({"message": message, "documentation_url": "https://docs.github.com/rest"}),
    )
}
