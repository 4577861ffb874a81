//! Records JSON POST requests at any path. Fakes Slack's incoming webhooks and generic endpoints.

use std::sync::{Arc, Mutex};

use axum::{Router, body::Bytes, http::HeaderMap, routing::post};
use hmac::{Hmac, KeyInit, Mac};
use serde_json::Value;
use sha2::Sha256;

use crate::Server;

pub struct RecordedRequest {
    pub json: Value,
    headers: HeaderMap,
    body: Bytes,
}

impl RecordedRequest {
    /// Whether `header` holds `sha256=` and the body's HMAC under `key`.
    pub fn is_signed(&self, header: &str, key: &str) -> bool {
        let mac = Hmac::<Sha256>::new_from_slice(key.as_bytes()).unwrap().chain_update(&self.body);
        let expected = format!("sha256={}", hex::encode(mac.finalize().into_bytes()));
        self.headers.get(header).is_some_and(|actual| actual == &expected)
    }
}

pub struct WebhookSink {
    server: Server,
    requests: Arc<Mutex<Vec<RecordedRequest>>>,
}

impl WebhookSink {
    pub async fn start() -> Self {
        Self::start_at(0).await
    }

    /// Listens on loopback `port`. See [`Server::start_at`].
    pub async fn start_at(port: u16) -> Self {
        let requests = Arc::<Mutex<Vec<RecordedRequest>>>::default();
        let recorded_requests = requests.clone();
        let handler = async move |headers: HeaderMap, body: Bytes| {
            let json = serde_json::from_slice(&body).unwrap();
            recorded_requests.lock().unwrap().push(RecordedRequest { json, headers, body });
            "ok"
        };
        Self {
            server: Server::start_at(port, |_| Router::new().route("/{*path}", post(handler)))
                .await,
            requests,
        }
    }

    pub fn server(&self) -> &Server {
        &self.server
    }

    /// The requests received since the last call.
    pub fn take_requests(&self) -> Vec<RecordedRequest> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}
