//! Fake OCI registry, based on the distribution specification and on hosted registries' behavior.

mod api;
mod content;

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex, MutexGuard},
};

use axum::Router;
use bytes::Bytes;
use serde_json::json;

pub(crate) use self::api::encode_basic_auth;
pub use self::content::Build;
use self::content::Repository;
use crate::Server;

/// The content type of [`Registry::build_notification`].
pub const NOTIFICATION_TYPE: &str = "application/vnd.docker.distribution.events.v2+json";

/// The authentication scheme that the registry requires.
#[derive(Debug, Clone, Default)]
pub enum Auth {
    #[default]
    Open,
    /// A user name and password on every request.
    Basic(&'static str, &'static str),
    /// A token for one repository, which the token service issues for this username and password.
    Bearer(&'static str, &'static str),
    /// A token that anyone may fetch, as for public images on Docker Hub and GHCR.
    AnonymousBearer,
}

#[derive(Default)]
struct State {
    url: String,
    auth: Auth,
    repositories: HashMap<String, Repository>,
    build_count: i64,
    page_size: usize,
    /// Each valid token and its scope.
    tokens: HashSet<(String, String)>,
    issued_token_count: usize,
    token_lifetime_seconds: Option<u32>,
    pull_count: usize,
    pull_limit: Option<usize>,
    omits_digests: bool,
    link_base: String,
    blob_base: Option<String>,
}

pub struct Registry {
    server: Server,
    state: Arc<Mutex<State>>,
}

impl Registry {
    pub async fn start() -> Self {
        Self::with_auth(Auth::Open).await
    }

    pub async fn with_auth(auth: Auth) -> Self {
        Self::start_at(0, auth).await
    }

    /// Listens on loopback `port`. See [`Server::start_at`].
    pub async fn start_at(port: u16, auth: Auth) -> Self {
        let state = Arc::new(Mutex::new(State { auth, page_size: 100, ..State::default() }));
        let routes = Router::new().fallback(api::handle_request).with_state(state.clone());
        let server = Server::start_at(port, |_| routes).await;
        state.lock().unwrap().url = server.url();
        Self { server, state }
    }

    pub fn server(&self) -> &Server {
        &self.server
    }

    /// `127.0.0.1:PORT`.
    pub fn host(&self) -> String {
        self.server.address().to_string()
    }

    /// `127.0.0.1:PORT/repository`, as a subscription names it.
    pub fn get_repo_url(&self, repository: &str) -> String {
        format!("{}/{repository}", self.host())
    }

    /// Pushes a new linux/amd64 image, built after every earlier one. Returns its digest.
    pub fn publish_image(&self, repository: &str, tag: &str) -> String {
        self.publish_build(repository, tag, &Build::default())
    }

    /// Returns the top-level digest.
    pub fn publish_build(&self, repository: &str, tag: &str, build: &Build) -> String {
        let serial = {
            let mut state = self.lock_state();
            state.build_count += 1;
            state.build_count
        };
        self.edit_repository(repository, |repository| {
            let digest = repository.add_build(build, serial);
            repository.set_tag(tag, &digest);
            digest
        })
    }

    /// Pushes an image in Docker schema 1, which is served whatever `Accept` says.
    pub fn publish_schema_1(&self, repository: &str, tag: &str) {
        self.edit_repository(repository, |repository| {
            let digest = repository.add_schema_1(tag);
            repository.set_tag(tag, &digest);
        });
    }

    /// Pushes a chart as Helm does. `repository` ends with the chart's name.
    pub fn publish_chart(&self, repository: &str, version: &str, archive: &[u8]) -> String {
        self.edit_repository(repository, |repository| {
            let digest = repository.add_chart(version, Bytes::copy_from_slice(archive));
            repository.set_tag(&version.replace('+', "_"), &digest);
            digest
        })
    }

    /// Adds `tags` for one new image, which is much faster than publishing an image per tag.
    pub fn publish_tags(&self, repository: &str, tags: impl IntoIterator<Item = String>) {
        let mut tags = tags.into_iter();
        let digest = self.publish_image(repository, &tags.next().expect("tags must not be empty"));
        self.edit_repository(repository, |repository| {
            tags.for_each(|tag| repository.set_tag(&tag, &digest))
        });
    }

    /// Points a new or existing tag at `digest`.
    pub fn set_tag(&self, repository: &str, tag: &str, digest: &str) {
        self.edit_repository(repository, |repository| repository.set_tag(tag, digest));
    }

    /// Removes a tag. Its manifest can still be read by digest.
    pub fn delete_tag(&self, repository: &str, tag: &str) {
        self.edit_repository(repository, |repository| {
            repository.tags.remove(tag);
            repository.listed_tags.retain(|listed_tag| listed_tag != tag);
        });
    }

    /// Removes a manifest. Its tags stay in the listing, and return 404.
    pub fn delete_manifest(&self, repository: &str, digest: &str) {
        self.edit_repository(repository, |repository| repository.manifests.remove(digest));
    }

    /// Omits `tag` from listings, as a lagging replica does, until [`Self::unhide_tag`].
    pub fn hide_tag(&self, repository: &str, tag: &str) {
        self.edit_repository(repository, |repository| {
            repository.hidden_tags.insert(tag.to_owned())
        });
    }

    pub fn unhide_tag(&self, repository: &str, tag: &str) {
        self.edit_repository(repository, |repository| repository.hidden_tags.remove(tag));
    }

    /// Changes a byte of every blob, as faulty storage would.
    pub fn corrupt_blobs(&self, repository: &str) {
        self.edit_repository(repository, |repository| {
            for blob in repository.blobs.values_mut() {
                *blob = [&[!blob[0]], &blob[1..]].concat().into();
            }
        });
    }

    pub fn get_digest(&self, repository: &str, tag: &str) -> Option<String> {
        self.lock_state().repositories.get(repository)?.tags.get(tag).cloned()
    }

    /// The body that CNCF distribution posts when `tag` is pushed.
    pub fn build_notification(&self, repository: &str, tag: &str) -> Vec<u8> {
        let state = self.lock_state();
        let stored = &state.repositories[repository];
        let digest = &stored.tags[tag];
        let manifest = &stored.manifests[digest];
        let event = json!({
            "id": format!("00000000-0000-4000-8000-{}", &digest[7..19]),
            "timestamp": "2026-01-01T00:00:00Z",
            "action": "push",
            "target": {
                "mediaType": manifest.media_type,
                "size": manifest.body.len(),
                "length": manifest.body.len(),
                "digest": digest,
                "repository": repository,
                "url": format!("{}/v2/{repository}/manifests/{digest}", state.url),
                "tag": tag,
            },
            "request": {"host": self.host(), "method": "PUT", "addr": "127.0.0.1:1"},
            "actor": {},
            "source": {"addr": self.host()},
        });
        json!({"events": [event]}).to_string().into_bytes()
    }

    /// Caps the tags per page, regardless of the client's `n`. The default is 100.
    pub fn set_page_size(&self, page_size: usize) {
        self.lock_state().page_size = page_size;
    }

    /// The number of manifest GETs, which Docker Hub counts as pulls.
    pub fn count_pulls(&self) -> usize {
        self.lock_state().pull_count
    }

    /// Responds to a manifest GET with 429 once [`Self::count_pulls`] has reached `limit`.
    pub fn limit_pulls(&self, limit: Option<usize>) {
        self.lock_state().pull_limit = limit;
    }

    /// Rejects every token issued so far.
    pub fn revoke_tokens(&self) {
        self.lock_state().tokens.clear();
    }

    /// Sets `expires_in` in token responses to `seconds`. By default it is omitted.
    pub fn set_token_lifetime(&self, seconds: u32) {
        self.lock_state().token_lifetime_seconds = Some(seconds);
    }

    /// Sends no `Docker-Content-Digest`, as older registries do.
    pub fn omit_digest_headers(&self) {
        self.lock_state().omits_digests = true;
    }

    /// Makes `Link` absolute, starting with `base`. By default it is relative.
    pub fn set_link_base_url(&self, base: &str) {
        self.lock_state().link_base = base.to_owned();
    }

    /// Redirects blob requests to the same path under `base`, as to a storage service.
    pub fn redirect_blobs_to(&self, base: &str) {
        self.lock_state().blob_base = Some(base.to_owned());
    }

    fn edit_repository<T>(&self, repository: &str, edit: impl FnOnce(&mut Repository) -> T) -> T {
        edit(self.lock_state().repositories.entry(repository.to_owned()).or_default())
    }

    fn lock_state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}
