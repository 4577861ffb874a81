//! Renders page data to escaped HTML, and sets the headers common to all responses.

use std::sync::Arc;

use axum::{
    Extension, extract,
    extract::Path,
    http::{HeaderValue, StatusCode, header},
    response::{Html, IntoResponse, Response},
};
use jiff::Timestamp;
use minijinja::{Environment, Value, value::Serde};
use serde_json::json;
use url::Url;

use super::Dashboard;
use crate::model::{ApiError, Artifact, ErrorCode, RepoUrl, State};

const CSP_HEADER_VALUE: &str = "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; \
    connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

macro_rules! embed_templates {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("templates/", $name)))),*] };
}

/// A template and its data. [`finalize_response`] renders it, so that a handler can return one as
/// its error.
#[derive(Clone)]
pub struct View {
    template: &'static str,
    data: Arc<serde_json::Value>,
    status: StatusCode,
}

impl View {
    pub fn new(template: &'static str, data: serde_json::Value) -> Self {
        Self { template, data: Arc::new(data), status: StatusCode::OK }
    }

    pub fn with_status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }
}

impl IntoResponse for View {
    fn into_response(self) -> Response {
        (self.status, Extension(self)).into_response()
    }
}

impl From<ApiError> for View {
    fn from(error: ApiError) -> Self {
        Self::new("error.html", json!({"error": error})).with_status(to_status_code(&error))
    }
}

pub fn to_status_code(error: &ApiError) -> StatusCode {
    match error.code {
        ErrorCode::InvalidRequest | ErrorCode::InvalidManifest | ErrorCode::Ambiguous => {
            StatusCode::BAD_REQUEST
        }
        ErrorCode::NotFound => StatusCode::NOT_FOUND,
        ErrorCode::Unauthenticated | ErrorCode::Forbidden => StatusCode::FORBIDDEN,
        ErrorCode::Blocked | ErrorCode::PreconditionFailed => StatusCode::CONFLICT,
        ErrorCode::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        ErrorCode::Failed => StatusCode::BAD_GATEWAY,
    }
}

pub struct Templates(Environment<'static>);

impl Templates {
    pub fn new(installation: &str) -> Self {
        let mut environment = Environment::new();
        for (name, source) in embed_templates!(
            "action.html",
            "approvals.html",
            "audit.html",
            "deliveries.html",
            "environment.html",
            "error.html",
            "fleet.html",
            "layout.html",
            "locked.html",
            "parts.html",
            "pipeline.html",
            "promotion.html"
        ) {
            environment
                .add_template(name, source)
                .expect("embedded templates are parsed by a test");
        }
        environment.add_global("installation", installation.to_owned());
        environment.add_filter("format_state", |state: Serde<State>| state.0.format_summary());
        environment.add_filter("describe_artifacts", |state: Serde<State>| {
            Value::from(Serde(describe_artifacts(&state.0)))
        });
        environment.add_filter("build_commit_url", |repo: Serde<RepoUrl>, id: String| {
            build_commit_url(&repo.0, &id)
        });
        environment.add_filter("format_relative_time", |timestamp: Serde<Timestamp>| {
            format_relative_time(timestamp.0, Timestamp::now())
        });
        environment.add_filter("format_utc", |timestamp: Serde<Timestamp>| {
            timestamp.0.strftime("%F %T UTC").to_string()
        });
        environment.add_filter(
            "to_seconds_since",
            |timestamp: Serde<Timestamp>, start: Serde<Timestamp>| {
                timestamp.0.duration_since(start.0).as_secs_f64()
            },
        );
        environment.add_test("web_url", |url: String| is_web_url(&url));
        Self(environment)
    }

    fn render(&self, view: &View) -> Result<String, minijinja::Error> {
        self.0.get_template(view.template)?.render(Serde(&*view.data))
    }
}

pub async fn finalize_response(
    dashboard: extract::State<Arc<Dashboard>>,
    mut response: Response,
) -> Response {
    if let Some(view) = response.extensions_mut().remove::<View>() {
        response = match dashboard.templates.render(&view) {
            Ok(page) => (view.status, Html(page)).into_response(),
            Err(error) => {
                let message = format!("failed to render template {}: {error}", view.template);
                (StatusCode::INTERNAL_SERVER_ERROR, message).into_response()
            }
        };
    }
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, CSP_HEADER_VALUE),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        // With `no-referrer`, browsers would submit the dashboard's forms with `Origin: null`.
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

pub async fn serve_asset(Path(name): Path<String>) -> Response {
    let (content_type, text) = match name.as_str() {
        "style.css" => ("text/css; charset=utf-8", include_str!("assets/style.css")),
        "live.js" => ("text/javascript; charset=utf-8", include_str!("assets/live.js")),
        "icon.svg" => ("image/svg+xml", include_str!("assets/icon.svg")),
        _ => return StatusCode::NOT_FOUND.into_response(),
    };
    ([(header::CONTENT_TYPE, content_type)], text).into_response()
}

fn describe_artifacts(state: &State) -> Vec<serde_json::Value> {
    let describe = |artifact: Artifact| {
        let (exact_id, url) = match &artifact {
            Artifact::Image(image) => (Some(image.digest.to_string()), None),
            Artifact::Commit(commit) => (
                Some(commit.id.to_string()),
                Some(build_commit_url(&commit.repo_url, commit.id.as_str())),
            ),
            Artifact::Chart(_) => (None, None),
        };
        json!({
            "location": artifact.get_location(),
            "version": artifact.get_version(),
            "exact_id": exact_id,
            "url": url,
        })
    };
    state.iter_artifacts().map(describe).collect()
}

/// GitHub, GitLab and Gitea all serve a commit's page at this path.
fn build_commit_url(repo: &RepoUrl, id: &str) -> String {
    let url = repo.http_url();
    let path = url.path().trim_end_matches('/').trim_end_matches(".git");
    format!("{}{path}/commit/{id}", url.origin().ascii_serialization())
}

fn is_web_url(text: &str) -> bool {
    Url::parse(text).is_ok_and(|url| matches!(url.scheme(), "http" | "https"))
}

fn format_relative_time(timestamp: Timestamp, now: Timestamp) -> String {
    let minutes = now.duration_since(timestamp).as_mins();
    let amount = match minutes.abs() {
        0 if timestamp > now => return "in a moment".into(),
        0 => return "just now".into(),
        minutes @ ..120 => format!("{minutes} min"),
        minutes @ ..2880 => format!("{} hours", minutes / 60),
        minutes => format!("{} days", minutes / 1440),
    };
    if minutes > 0 { format!("{amount} ago") } else { format!("in {amount}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn error_markup_is_escaped() {
        let view = View::from(ApiError::new(ErrorCode::Failed, "<img src=x>"));
        let page = Templates::new("<b>stack</b>").render(&view).unwrap();
        assert!(page.contains("&lt;img src=x&gt;"), "{page}");
        assert!(!page.contains("<img src=x") && !page.contains("<b>stack"), "{page}");
    }

    #[test]
    fn only_http_urls_become_links() {
        let templates = Templates::new("");
        let render_link = |url: &str| {
            let source = "{% from 'parts.html' import render_external_link %}\
                {{ render_external_link(url, 'text') }}";
            templates.0.render_named_str("link.html", source, Serde(json!({"url": url}))).unwrap()
        };
        assert!(render_link("https://git.example/pull/1").starts_with("<a href="));
        for url in ["javascript:alert(1)", " JavaScript:1", "data:text/html,x", "//host", ""] {
            assert_eq!(render_link(url), "text");
        }
    }

    #[test]
    fn commit_url_points_to_commit_page() {
        for repo in ["https://github.com/acme/config.git", "https://github.com/acme/config/"] {
            let url = build_commit_url(&repo.parse().unwrap(), "abc");
            assert_eq!(url, "https://github.com/acme/config/commit/abc");
        }
    }

    #[test]
    fn times_are_formatted_relative_to_now() {
        let to_timestamp = |seconds| Timestamp::from_second(seconds).unwrap();
        for (seconds, expected) in
            [(-59, "just now"), (-300, "5 min ago"), (7200, "in 2 hours"), (-259_200, "3 days ago")]
        {
            assert_eq!(format_relative_time(to_timestamp(seconds), to_timestamp(0)), expected);
        }
    }
}
