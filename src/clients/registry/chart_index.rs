//! Classic Helm repositories: one `index.yaml` that lists every chart.

use std::{
    cell::Cell,
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use bytes::Bytes;
use http::{
    HeaderMap, StatusCode,
    header::{DATE, ETAG, IF_MODIFIED_SINCE, IF_NONE_MATCH, LAST_MODIFIED},
};
use reqwest::RequestBuilder;
use secrecy::ExposeSecret;
use serde::{Deserialize, Deserializer, de::Error};
use sha2::{Digest, Sha256};
use url::Url;

use super::{
    MAX_CHART_BYTES, MAX_INDEX_BYTES, MAX_INDEX_ITEMS, Registry, build_version_not_found_error,
    check_response_status,
};
use crate::{
    clients::{
        Credential,
        http::{Redactor, is_loopback, read_limited_body, send_request},
    },
    model::{Chart, ChartName, ChartRegistry, OperationError},
};

/// The number of chart versions cached per Connection, at about 300 bytes each.
const MAX_CACHED_VERSIONS: usize = 60_000;
const MAX_VERSION_BYTES: usize = 128;
/// Above this size, indexes are read one at a time, as two could exceed the function's memory.
const LARGE_INDEX_BYTES: u64 = 4 << 20;
static LARGE_INDEX_LOCK: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

/// The fields of an `index.yaml` that are retained.
#[derive(Debug, Deserialize)]
pub struct ChartIndex {
    /// Required, so that an unrelated YAML file does not parse as an empty index.
    #[serde(rename = "apiVersion")]
    _api_version: String,
    /// Helm tolerates a null at each level.
    entries: Option<HashMap<String, CountedItem<Vec<CountedItem<VersionEntry>>>>>,
}

/// A chart, a version or a URL. Each is counted, as a few bytes of input can allocate one.
#[derive(Debug)]
struct CountedItem<T>(Option<T>);

thread_local! {
    /// Item count of the index that this thread is parsing. Derived deserializers take no state.
    static ITEM_COUNT: Cell<usize> = const { Cell::new(0) };
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for CountedItem<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        ITEM_COUNT.set(ITEM_COUNT.get() + 1);
        if ITEM_COUNT.get() > MAX_INDEX_ITEMS {
            let reason = format!("it lists over {MAX_INDEX_ITEMS} charts, versions and URLs");
            return Err(D::Error::custom(reason));
        }
        Option::deserialize(deserializer).map(Self)
    }
}

#[derive(Debug, Deserialize)]
struct VersionEntry {
    version: Option<Box<str>>,
    digest: Option<Box<str>>,
    urls: Option<Box<[CountedItem<Box<str>>]>>,
    removed: Option<bool>,
}

impl ChartIndex {
    /// Returns the distinct versions of `chart` in byte order.
    pub fn list_versions(&self, chart: &ChartName) -> Vec<String> {
        let mut versions: Vec<_> =
            self.iter_entries(chart).map(|(version, _)| version.into()).collect();
        versions.sort_unstable();
        versions.dedup();
        versions
    }

    fn iter_entries(&self, chart: &ChartName) -> impl Iterator<Item = (&str, &VersionEntry)> {
        let chart_entries =
            self.entries.as_ref().and_then(|charts| charts.get(chart.as_str())?.0.as_ref());
        (chart_entries.into_iter().flatten().flat_map(|item| &item.0))
            .filter(|entry| entry.removed != Some(true))
            .filter_map(|entry| Some((entry.version.as_deref()?, entry)))
            .filter(|(version, _)| version.len() <= MAX_VERSION_BYTES)
    }

    fn count_versions(&self) -> usize {
        self.entries.iter().flat_map(HashMap::values).flat_map(|item| &item.0).map(Vec::len).sum()
    }

    /// Parses as a stream, so memory holds only `body` and the retained fields.
    fn parse(body: &[u8]) -> Result<Self, OperationError> {
        ITEM_COUNT.set(0);
        // Transient, as a file that is being replaced can be served partially written.
        let build_parse_error = |reason: String| {
            OperationError::transient(format!("it is not a Helm repository index: {reason:.200}"))
        };
        // `helm repo index --json` writes JSON, which a YAML parser would buffer entirely.
        if body.starts_with(b"{") {
            return serde_json::from_slice(body)
                .map_err(|error| build_parse_error(error.to_string()));
        }
        let options = serde_saphyr::options! {
            with_snippet: false,
            emit_comments: false,
            duplicate_keys: serde_saphyr::DuplicateKeyPolicy::FirstWins,
            budget: serde_saphyr::budget! {
                max_events: MAX_INDEX_BYTES / 4,
                max_nodes: MAX_INDEX_BYTES / 4,
                max_total_scalar_bytes: MAX_INDEX_BYTES,
            },
        };
        serde_saphyr::from_slice_with_options(body, options)
            .map_err(|error| build_parse_error(error.to_string()))
    }
}

#[derive(Clone)]
struct CachedIndex {
    url: Url,
    /// The headers for a conditional request.
    conditional_headers: HeaderMap,
    index: Arc<ChartIndex>,
}

/// Oldest first.
#[derive(Default)]
pub(super) struct IndexCache(std::sync::Mutex<VecDeque<CachedIndex>>);

impl IndexCache {
    fn get(&self, url: &Url) -> Option<CachedIndex> {
        let cache = self.0.lock().expect("the mutex is not poisoned");
        cache.iter().find(|cached| cached.url == *url).cloned()
    }

    fn remove(&self, url: &Url) {
        self.0.lock().expect("the mutex is not poisoned").retain(|cached| cached.url != *url);
    }

    fn insert(&self, new_entry: CachedIndex) {
        self.remove(&new_entry.url);
        let mut cache = self.0.lock().expect("the mutex is not poisoned");
        let mut version_count = new_entry.index.count_versions()
            + cache.iter().map(|cached| cached.index.count_versions()).sum::<usize>();
        while version_count > MAX_CACHED_VERSIONS
            && let Some(oldest) = cache.pop_front()
        {
            version_count -= oldest.index.count_versions();
        }
        cache.push_back(new_entry);
    }
}

impl Registry {
    /// The index of an `http(s)://` repository. It is downloaded again only if it has changed.
    pub async fn fetch_chart_index(
        &self,
        registry: &ChartRegistry,
    ) -> Result<Arc<ChartIndex>, OperationError> {
        let url = build_index_url(registry)?;
        self.read_index(&url)
            .await
            .map_err(|error| error.with_context(format_args!("reading {url}")))
    }

    async fn read_index(&self, url: &Url) -> Result<Arc<ChartIndex>, OperationError> {
        let cached = self.indexes.get(url);
        let conditional_headers =
            cached.as_ref().map_or_default(|cached| cached.conditional_headers.clone());
        let request = self.build_get_request(url, url).headers(conditional_headers);
        let response = send_request(request).await?;
        if let Some(cached) = { cached }.filter(|_| response.status() == StatusCode::NOT_MODIFIED) {
            return Ok(cached.index);
        }
        let response = check_response_status(response).await?;
        self.indexes.remove(url);
        let conditional_headers = build_conditional_headers(response.headers());
        let _guard = match response.content_length() {
            Some(..LARGE_INDEX_BYTES) => None,
            _ => Some(LARGE_INDEX_LOCK.lock().await),
        };
        let redactor = Redactor::from_extensions(response.extensions());
        let body = read_limited_body(response, MAX_INDEX_BYTES, "the index").await?;
        let index = tokio::task::spawn_blocking(move || ChartIndex::parse(&body))
            .await
            .map_err(|_| OperationError::transient("the index could not be parsed"))?
            .map(Arc::new)
            .map_err(|error| redactor.redact_error(error))?;
        if !conditional_headers.is_empty() {
            self.indexes.insert(CachedIndex {
                url: url.clone(),
                conditional_headers,
                index: index.clone(),
            });
        }
        Ok(index)
    }

    pub(super) async fn fetch_indexed_archive(
        &self,
        chart: &Chart,
    ) -> Result<Bytes, OperationError> {
        let index_url = build_index_url(&chart.registry_url)?;
        let index = self.read_index(&index_url).await?;
        let (_, entry) = (index.iter_entries(&chart.name))
            .find(|(version, _)| *version == chart.version)
            .ok_or_else(build_version_not_found_error)?;
        let url = (entry.urls.iter().flatten())
            .filter_map(|url| index_url.join(url.0.as_ref()?).ok())
            .find(|url| matches!(url.scheme(), "http" | "https"))
            .ok_or_else(|| OperationError::terminal("the index entry has no http(s) URL"))?;
        let response = send_request(self.build_get_request(&url, &index_url)).await?;
        let archive =
            read_limited_body(check_response_status(response).await?, MAX_CHART_BYTES, "the chart")
                .await?;
        // The digest is optional in an index.
        let expected_digest =
            entry.digest.as_deref().unwrap_or_default().trim_start_matches("sha256:");
        if !expected_digest.is_empty()
            && !expected_digest.eq_ignore_ascii_case(&hex::encode(Sha256::digest(&archive)))
        {
            return Err(OperationError::transient(
                "the chart does not match its digest in the index",
            ));
        }
        Ok(archive)
    }

    /// The credential is sent only to URLs that the Connection covers. Except on loopback, TLS is
    /// required unless the Connection's URL is `http://`.
    fn build_get_request(&self, url: &Url, index_url: &Url) -> RequestBuilder {
        let request = self.client.get(url.clone());
        let location = format!("{}{}", url.authority(), url.path());
        let is_covered = self.access.url.as_ref().is_some_and(|prefix| {
            let default_scheme = if is_loopback(index_url) { index_url.scheme() } else { "https" };
            let connection_scheme = prefix.http_url().map_or(default_scheme, Url::scheme);
            prefix.contains(&location) && ["https", connection_scheme].contains(&url.scheme())
        });
        match &self.access.credential {
            Credential::Token(token) if is_covered => request.bearer_auth(token.expose_secret()),
            Credential::Password { username, password } if is_covered => {
                request.basic_auth(username, Some(password.expose_secret()))
            }
            _ => request,
        }
    }
}

fn build_index_url(registry: &ChartRegistry) -> Result<Url, OperationError> {
    let base = registry.get_index_base_url();
    let mut url =
        base.ok_or_else(|| OperationError::terminal(format!("{registry} has no index")))?.clone();
    url.set_path(&format!("{}/index.yaml", url.path().trim_end_matches('/')));
    Ok(url)
}

fn build_conditional_headers(response_headers: &HeaderMap) -> HeaderMap {
    // `Last-Modified` has one-second resolution, so it would miss another change in that second.
    let modified = response_headers
        .get(LAST_MODIFIED)
        .filter(|time| Some(*time) != response_headers.get(DATE));
    let condition = (response_headers.get(ETAG).map(|etag| (IF_NONE_MATCH, etag.clone())))
        .or_else(|| modified.map(|time| (IF_MODIFIED_SINCE, time.clone())));
    condition.into_iter().collect()
}
