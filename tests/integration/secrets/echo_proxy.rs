//! A proxy that can reject requests and echo their credentials in the response.

use std::sync::{Arc, Mutex};

use axum::{
    Router,
    body::{Body, to_bytes},
    extract::Request,
    response::Response,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use fakes::Server;
use serde_json::json;

#[derive(Default)]
struct ProxyState {
    /// Substring of `METHOD /path` that selects requests to reject, and the response status.
    reject_rule: Option<(&'static str, u16)>,
    echoed_credentials: Vec<String>,
}

pub struct CredentialEchoProxy {
    pub server: Server,
    state: Arc<Mutex<ProxyState>>,
}

impl CredentialEchoProxy {
    pub async fn start(upstream: &Server) -> Self {
        let state = Arc::<Mutex<ProxyState>>::default();
        let upstream = upstream.url();
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let shared_state = state.clone();
        let routes = |proxy_address| {
            Router::new().fallback(async move |request: Request| {
                let (head, body) = request.into_parts();
                let body = to_bytes(body, usize::MAX).await.unwrap();
                if let Some(rejection) = shared_state.lock().unwrap().build_rejection(&head) {
                    return rejection;
                }
                let upstream_request =
                    client.request(head.method, format!("{upstream}{}", head.uri));
                let response =
                    upstream_request.headers(head.headers).body(body).send().await.unwrap();
                let mut response = http::Response::from(response).map(Body::new);
                // The registry's token service is behind the proxy too.
                if let Some(challenge) = response.headers_mut().get_mut("www-authenticate") {
                    let proxy_challenge = challenge
                        .to_str()
                        .unwrap()
                        .replace(&upstream, &format!("http://{proxy_address}"));
                    *challenge = proxy_challenge.parse().unwrap();
                }
                response
            })
        };
        Self { server: Server::start(routes).await, state }
    }

    pub fn reject_requests(&self, needle: &'static str, status: u16) {
        self.state.lock().unwrap().reject_rule = Some((needle, status));
    }

    /// Stops rejecting requests, and returns the echoed credentials, both as sent and decoded.
    pub fn stop_rejecting(&self) -> Vec<String> {
        std::mem::take(&mut *self.state.lock().unwrap()).echoed_credentials
    }
}

impl ProxyState {
    fn build_rejection(&mut self, request: &http::request::Parts) -> Option<Response> {
        let line = format!("{} {}", request.method, request.uri.path());
        let (_, status) = self.reject_rule.filter(|(needle, _)| line.contains(needle))?;
        let header = request.headers.get("authorization")?.to_str().unwrap();
        let (scheme, value) = header.split_once(' ').unwrap();
        let secret = match scheme {
            "Basic" => {
                let login = String::from_utf8(BASE64_STANDARD.decode(value).unwrap()).unwrap();
                login.split_once(':').unwrap().1.to_owned()
            }
            _ => value.to_owned(),
        };
        let message = format!("you sent {secret} as {header}");
        self.echoed_credentials.extend([value.to_owned(), secret]);

        // One body for all clients: it has the message in each field that any of them parses.
        let errors = json!([{"code": "DENIED", "type": "FORBIDDEN", "message": message}]);
        let json = json!({"code": 3, "message": message, "errors": errors, "entries": message, "id": message});
        let packet = |text: String| format!("{:04x}{text}0000", text.len() + 4);
        let (media_type, body) = match status {
            200 if line.ends_with("receive-pack") => {
                ("", packet(format!("ng refs/heads/main {message}")))
            }
            200 if line.contains(".git/") => {
                ("application/x-git-upload-pack-advertisement", packet(format!("ERR {message}")))
            }
            _ => ("text/plain", json.to_string()),
        };
        let response = Response::builder().status(status).header("content-type", media_type);
        Some(response.body(body.into()).unwrap())
    }
}
