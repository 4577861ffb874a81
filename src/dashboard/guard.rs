//! Authenticates the browser that opened the launch URL, and rejects cross-site requests.

use std::{net::SocketAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{
        HeaderMap, Method, StatusCode,
        header::{COOKIE, HOST, ORIGIN, SET_COOKIE},
    },
    middleware::Next,
    response::{IntoResponse, Redirect, Response},
};
use serde_json::json;
use subtle::ConstantTimeEq;

use super::{Dashboard, render::View};

pub struct SessionGuard {
    address: SocketAddr,
    launch_token: String,
    session: String,
}

fn matches_secret(actual: &str, secret: &str) -> bool {
    actual.as_bytes().ct_eq(secret.as_bytes()).into()
}

impl SessionGuard {
    pub fn new(address: SocketAddr) -> Self {
        let generate_secret = || uuid::Uuid::new_v4().simple().to_string();
        Self { address, launch_token: generate_secret(), session: generate_secret() }
    }

    pub fn get_launch_url(&self) -> String {
        format!("http://{}/?token={}", self.address, self.launch_token)
    }

    /// Browsers share cookies between ports, so the cookie name includes the port.
    fn format_cookie(&self) -> String {
        format!("towpath-{}={}", self.address.port(), self.session)
    }

    /// Any other host name could be a DNS rebinding attack on loopback.
    fn is_own_host(&self, host: &str) -> bool {
        host == self.address.to_string() || host == format!("localhost:{}", self.address.port())
    }

    fn has_session(&self, headers: &HeaderMap) -> bool {
        let lines = headers.get_all(COOKIE).iter().map(|line| line.as_bytes());
        let mut cookies = lines.flat_map(|line| line.split(|byte| *byte == b';'));
        cookies.any(|cookie| cookie.trim_ascii().ct_eq(self.format_cookie().as_bytes()).into())
    }
}

fn reject_request(status: StatusCode, message: &str) -> Response {
    View::new("locked.html", json!({"message": message})).with_status(status).into_response()
}

pub async fn authorize_request(
    State(dashboard): State<Arc<Dashboard>>,
    request: Request,
    next: Next,
) -> Response {
    match intercept_request(&dashboard.guard, &request) {
        Some(response) => response,
        None => next.run(request).await,
    }
}

fn intercept_request(guard: &SessionGuard, request: &Request) -> Option<Response> {
    let headers = request.headers();
    let host = headers.get(HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
    if !guard.is_own_host(host) {
        return Some(reject_request(StatusCode::FORBIDDEN, "This is not the dashboard's address."));
    }
    // SameSite ignores ports, so the cookie alone would authorize a form on any local page.
    let is_read = matches!(*request.method(), Method::GET | Method::HEAD);
    let is_own_origin = headers.get(ORIGIN).map(|origin| *origin == format!("http://{host}"));
    if !is_own_origin.unwrap_or(is_read) {
        return Some(reject_request(StatusCode::FORBIDDEN, "This request came from another site."));
    }
    let token = request.uri().query().and_then(|query| query.strip_prefix("token="));
    if is_read && token.is_some_and(|token| matches_secret(token, &guard.launch_token)) {
        let cookie = format!("{}; Path=/; HttpOnly; SameSite=Strict", guard.format_cookie());
        return Some(([(SET_COOKIE, cookie)], Redirect::to("/")).into_response());
    }
    let message = "This browser has not opened the launch link.";
    (!guard.has_session(headers)).then(|| reject_request(StatusCode::UNAUTHORIZED, message))
}
