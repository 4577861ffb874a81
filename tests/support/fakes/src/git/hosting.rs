//! Repositories in a temporary directory, served by `git http-backend`. Used by every Git fake.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use axum::{
    body::Body,
    http::{HeaderMap, Method, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use tempfile::TempDir;

use super::{
    Repo,
    plumbing::{build_git_command, run_with_stdin},
};

/// The partial-clone filters that a server supports.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub enum FilterSupport {
    #[default]
    All,
    /// Rejects `tree:N` for N > 0, and `combine`.
    NoTreeDepth,
    BlobsOnly,
    Off,
}

/// Protocol features that vary between Git servers.
#[derive(Debug, Clone, Copy, Default)]
pub struct ServerCapabilities {
    pub filters: FilterSupport,
    /// Rejects a `want` for an object that no ref points to.
    pub advertised_only: bool,
    /// Does not support protocol version 2.
    pub version_0: bool,
}

pub(crate) struct RepoStore {
    directory: Arc<TempDir>,
    repos: Mutex<HashMap<String, Repo>>,
    pub capabilities: Mutex<ServerCapabilities>,
}

impl RepoStore {
    pub fn new(capabilities: ServerCapabilities) -> Self {
        let directory = Arc::new(tempfile::tempdir().unwrap());
        Self { directory, repos: Mutex::default(), capabilities: Mutex::new(capabilities) }
    }

    pub fn create_repo(&self, address: SocketAddr, name: &str, files: &[(&str, &str)]) -> Repo {
        let repo = Repo::create(self.directory.clone(), format!("http://{address}"), name);
        if !files.is_empty() {
            repo.commit("main", "Initial commit", files);
        }
        self.repos.lock().unwrap().insert(name.to_lowercase(), repo.clone());
        repo
    }

    /// Ignores case and a `.git` suffix in `name`, as most hosts do.
    pub fn find_repo(&self, name: &str) -> Option<Repo> {
        self.repos.lock().unwrap().get(name.to_lowercase().trim_end_matches(".git")).cloned()
    }

    /// Handles a smart HTTP request. The caller must authorize `request` first.
    pub fn serve_git_request(&self, request: &BufferedRequest) -> Response {
        let services = ["/info/refs", "/git-upload-pack", "/git-receive-pack"];
        let Some((repo, service)) = services.into_iter().find_map(|service| {
            Some((self.find_repo(&request.uri.path().strip_suffix(service)?[1..])?, service))
        }) else {
            return (StatusCode::NOT_FOUND, "Repository not found.").into_response();
        };
        let capabilities = *self.capabilities.lock().unwrap();
        if capabilities.advertised_only
            && service == "/git-upload-pack"
            && let Some(id) = find_unadvertised_want(&repo, &request.body)
        {
            let error_line = format!("ERR upload-pack: not our ref {id}");
            return format!("{:04x}{error_line}", error_line.len() + 4).into_response();
        }
        let settings: &[_] = match capabilities.filters {
            FilterSupport::All => &["uploadpack.allowFilter=true"],
            FilterSupport::NoTreeDepth => &[
                "uploadpack.allowFilter=true",
                "uploadpackfilter.tree.maxDepth=0",
                "uploadpackfilter.combine.allow=false",
            ],
            FilterSupport::BlobsOnly => {
                &["uploadpack.allowFilter=true", "uploadpackfilter.tree.allow=false"]
            }
            FilterSupport::Off => &[],
        };
        let mut backend = build_git_command();
        backend
            .args(settings.iter().flat_map(|setting| ["-c", setting]))
            .arg("http-backend")
            .env("GIT_PROJECT_ROOT", repo.path())
            .env("GIT_HTTP_EXPORT_ALL", "1")
            .env("PATH_INFO", service)
            .env("REQUEST_METHOD", request.method.as_str())
            .env("QUERY_STRING", request.uri.query().unwrap_or_default())
            .env("CONTENT_TYPE", request.get_header("content-type"))
            .env("HTTP_CONTENT_ENCODING", request.get_header("content-encoding"))
            .env(
                "GIT_PROTOCOL",
                if capabilities.version_0 { "" } else { request.get_header("git-protocol") },
            );
        parse_cgi_response(run_with_stdin(&mut backend, &request.body).stdout.into())
    }
}

fn find_unadvertised_want(repo: &Repo, request_body: &[u8]) -> Option<String> {
    let advertised = repo.run_git(&["for-each-ref", "--format=%(objectname)"]);
    let request_body = String::from_utf8_lossy(request_body);
    let mut wants = request_body.split("want ").skip(1).filter_map(|rest| rest.get(..40));
    wants.find(|id| !advertised.contains(id)).map(str::to_owned)
}

fn parse_cgi_response(output: Bytes) -> Response {
    let Some(end) = output.windows(4).position(|window| window == b"\r\n\r\n") else {
        return StatusCode::INTERNAL_SERVER_ERROR.into_response();
    };
    let mut response = Response::builder();
    for line in String::from_utf8_lossy(&output[..end]).lines() {
        response = match line.split_once(": ").unwrap() {
            ("Status", status) => response.status(&status[..3]),
            (name, value) => response.header(name, value),
        };
    }
    response.body(Body::from(output.slice(end + 4..))).unwrap()
}

/// An HTTP request with its body read into memory.
pub(crate) struct BufferedRequest {
    pub method: Method,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl BufferedRequest {
    pub fn get_header(&self, name: &str) -> &str {
        self.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }

    pub fn get_query_param(&self, name: &str) -> Option<String> {
        let mut pairs = url::form_urlencoded::parse(self.uri.query()?.as_bytes());
        pairs.find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
    }

    pub fn parse_json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    /// The username and password.
    pub fn get_basic_auth(&self) -> Option<(String, String)> {
        let pair = BASE64_STANDARD
            .decode(self.get_header("authorization").strip_prefix("Basic ")?)
            .ok()?;
        let (username, password) = str::from_utf8(&pair).ok()?.split_once(':')?;
        Some((username.to_owned(), password.to_owned()))
    }

    pub fn get_bearer_token(&self) -> Option<&str> {
        self.get_header("authorization").strip_prefix("Bearer ")
    }
}

/// Routes every request to `handler`, on a thread where it may block on `git`.
pub(crate) fn build_router<State: Send + Sync + 'static>(
    state: Arc<State>,
    handler: fn(&State, &BufferedRequest) -> Response,
) -> axum::Router {
    axum::Router::new().fallback(move |method, uri, headers, body| async move {
        let request = BufferedRequest { method, uri, headers, body };
        let result = tokio::task::spawn_blocking(move || handler(&state, &request)).await;
        result.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
    })
}

pub(crate) fn build_auth_challenge() -> Response {
    (StatusCode::UNAUTHORIZED, [("www-authenticate", "Basic realm=\"Git\"")]).into_response()
}
