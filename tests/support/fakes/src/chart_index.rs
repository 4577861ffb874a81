//! A classic Helm repository: `index.yaml` and archives under `/charts`, on a static file server.

use std::{
    collections::{BTreeMap, HashMap},
    fmt::Write,
    sync::{Arc, Mutex},
};

use axum::{
    Router, extract,
    extract::Path,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use bytes::Bytes;
use sha2::{Digest, Sha256};

use crate::{Server, registry::encode_basic_auth};

#[derive(Default)]
struct State {
    authorization: Option<String>,
    /// By chart, each version with the digest of its archive.
    charts: BTreeMap<String, Vec<(String, String)>>,
    files: HashMap<String, Bytes>,
    revision: usize,
    archive_base: String,
    download_count: usize,
}

pub struct ChartIndex {
    server: Server,
    state: Arc<Mutex<State>>,
}

impl ChartIndex {
    pub async fn start() -> Self {
        Self::start_at(0).await
    }

    /// Listens on loopback `port`. See [`Server::start_at`].
    pub async fn start_at(port: u16) -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        state.lock().unwrap().write_index();
        let routes =
            Router::new().route("/charts/{file}", get(serve_file)).with_state(state.clone());
        Self { server: Server::start_at(port, |_| routes).await, state }
    }

    pub fn server(&self) -> &Server {
        &self.server
    }

    /// A subscription's `registryURL`.
    pub fn url(&self) -> String {
        format!("{}/charts", self.server.url())
    }

    pub fn require_login(&self, user: &str, password: &str) {
        self.state.lock().unwrap().authorization = Some(encode_basic_auth(user, password));
    }

    pub fn publish_chart(&self, chart: &str, version: &str, archive: &[u8]) {
        self.put_file(&format!("{chart}-{version}.tgz"), archive.to_vec());
        let mut state = self.state.lock().unwrap();
        let entry = (version.to_owned(), hex::encode(Sha256::digest(archive)));
        state.charts.entry(chart.to_owned()).or_default().insert(0, entry);
        state.write_index();
    }

    pub fn delete_chart(&self, chart: &str, version: &str) {
        let mut state = self.state.lock().unwrap();
        state
            .charts
            .get_mut(chart)
            .unwrap()
            .retain(|(listed_version, _)| listed_version != version);
        state.write_index();
    }

    /// Replaces the file `name`, which may be `index.yaml`, without regenerating the index.
    pub fn put_file(&self, name: &str, body: impl Into<Bytes>) {
        let mut state = self.state.lock().unwrap();
        state.files.insert(name.to_owned(), body.into());
        state.revision += 1;
    }

    /// Lists archives under `base`. By default their URLs are relative.
    pub fn set_archive_base_url(&self, base: &str) {
        let mut state = self.state.lock().unwrap();
        state.archive_base = format!("{base}/");
        state.write_index();
    }

    /// The number of 200 responses for `index.yaml`.
    pub fn count_index_downloads(&self) -> usize {
        self.state.lock().unwrap().download_count
    }
}

impl State {
    fn write_index(&mut self) {
        let mut index = "apiVersion: v1\nentries:\n".to_owned();
        for (chart, versions) in &self.charts {
            writeln!(index, "  {chart}:").unwrap();
            for (version, digest) in versions {
                let url = format!("{}{chart}-{version}.tgz", self.archive_base);
                writeln!(index, "  - apiVersion: v2\n    digest: {digest}\n    name: {chart}")
                    .unwrap();
                writeln!(index, "    urls:\n    - {url}\n    version: {version}").unwrap();
            }
        }
        index.push_str("generated: \"2026-01-01T00:00:00Z\"\n");
        self.files.insert("index.yaml".to_owned(), index.into());
        self.revision += 1;
    }
}

async fn serve_file(
    extract::State(state): extract::State<Arc<Mutex<State>>>,
    Path(file): Path<String>,
    headers: HeaderMap,
) -> Response {
    let mut state = state.lock().unwrap();
    let has_header =
        |name, expected: &String| headers.get(name).is_some_and(|value| value == expected);
    if state.authorization.as_ref().is_some_and(|login| !has_header(header::AUTHORIZATION, login)) {
        return StatusCode::UNAUTHORIZED.into_response();
    }
    let Some(body) = state.files.get(&file).cloned() else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let etag = format!("\"{}\"", state.revision);
    if has_header(header::IF_NONE_MATCH, &etag) {
        return StatusCode::NOT_MODIFIED.into_response();
    }
    state.download_count += usize::from(file == "index.yaml");
    ([(header::ETAG, etag)], body).into_response()
}
