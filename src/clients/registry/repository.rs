//! Requests to one OCI repository, with its login attached and renewed.

use http::{Method, StatusCode, header::ACCEPT};
use oci_client::manifest::{
    IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
};
use reqwest::Response;
use url::Url;

use super::{Registry, blobs::BlobClient, login::Login};
use crate::{
    clients::{
        Access,
        http::{is_loopback, send_request},
    },
    model::{DOCKER_HUB, ImageRepo, OperationError},
};

/// Without all four, a registry hides an OCI tag, or returns one platform's image for an index.
const MANIFEST_TYPES: [&str; 4] = [
    OCI_IMAGE_INDEX_MEDIA_TYPE,
    IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
    IMAGE_MANIFEST_MEDIA_TYPE,
];

pub struct OciRepository<'a> {
    pub(super) registry: &'a Registry,
    pub(super) repo: &'a ImageRepo,
    /// `scheme://host/v2/NAME/`.
    pub(super) base_url: Url,
    pub(super) blobs: BlobClient,
}

impl<'a> OciRepository<'a> {
    pub(super) fn new(registry: &'a Registry, repo: &'a ImageRepo) -> Self {
        let base_url = build_base_url(&registry.access, repo);
        Self { registry, repo, base_url, blobs: BlobClient::default() }
    }

    pub(super) fn build_url(&self, kind: &str, name: &str) -> Url {
        let mut url = self.base_url.clone();
        url.set_path(&format!("{}{kind}/{name}", self.base_url.path()));
        url
    }

    /// Returns a response of any status. After a 401 or 403, renews the login and retries once.
    pub(super) async fn send_request(
        &self,
        method: Method,
        url: &Url,
    ) -> Result<Response, OperationError> {
        let is_registry = |url: &Url| url.origin() == self.base_url.origin();
        if !is_registry(url) {
            return self.send_with_login(None, method, url).await;
        }
        let login = self.registry.logins.get_login(self.repo).await?;
        let response = self.send_with_login(login.as_ref(), method.clone(), url).await?;
        // ECR returns 403 for an expired login. A challenge from a redirect target is not the
        // registry's, so the password must not be sent in response to it.
        let is_rejected =
            matches!(response.status(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
        if !is_rejected || !is_registry(response.url()) {
            return Ok(response);
        }
        match self.registry.logins.renew_login(self.repo, login.as_ref(), &response).await? {
            Some(renewed) => self.send_with_login(Some(&renewed), method, url).await,
            None => Ok(response),
        }
    }

    async fn send_with_login(
        &self,
        login: Option<&Login>,
        method: Method,
        url: &Url,
    ) -> Result<Response, OperationError> {
        let mut request = self.registry.client.request(method, url.clone());
        if url.path().contains("/manifests/") {
            request = request.header(ACCEPT, MANIFEST_TYPES.join(", "));
        }
        if let Some(login) = login {
            request = login.authenticate_request(request);
        }
        send_request(request).await
    }
}

fn build_base_url(access: &Access, repo: &ImageRepo) -> Url {
    let host = if repo.get_host() == DOCKER_HUB { "registry-1.docker.io" } else { repo.get_host() };
    let build_url = |scheme: &str| {
        Url::parse(&format!("{scheme}://{host}/v2/{}/", repo.get_path()))
            .expect("a repository's host and path were checked when it was parsed")
    };
    let prefix = access.url.as_ref().filter(|prefix| prefix.contains(repo.canonical()));
    match prefix.and_then(|prefix| prefix.http_url()) {
        Some(connection_url) => build_url(connection_url.scheme()),
        None if is_loopback(&build_url("http")) => build_url("http"),
        None => build_url("https"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_or_connection_disables_tls() {
        for (connection, repo, expected) in [
            (None, "nginx", "https://registry-1.docker.io/v2/library/nginx/"),
            (None, "reg.example:5000/a/b", "https://reg.example:5000/v2/a/b/"),
            (None, "localhost:5000/a", "http://localhost:5000/v2/a/"),
            (None, "[::1]:5000/a", "http://[::1]:5000/v2/a/"),
            (Some("127.0.0.1:5000"), "127.0.0.1:5000/a", "http://127.0.0.1:5000/v2/a/"),
            (Some("https://127.0.0.1:5000"), "127.0.0.1:5000/a", "https://127.0.0.1:5000/v2/a/"),
            (Some("http://reg.example"), "reg.example/a", "http://reg.example/v2/a/"),
            (Some("http://reg.example"), "other.example/a", "https://other.example/v2/a/"),
        ] {
            let url = connection.map(|url| url.parse().unwrap());
            let access = Access { url, ..Access::default() };
            assert_eq!(build_base_url(&access, &repo.parse().unwrap()).as_str(), expected);
        }
    }
}
