//! Manifests and their digests.

use bytes::Bytes;
use http::{Method, StatusCode, header::CONTENT_TYPE};
use oci_client::manifest::OciManifest;
use reqwest::Response;
use sha2::{Digest as _, Sha256, Sha512};

use super::{MAX_MANIFEST_BYTES, OciRepository, check_response_status};
use crate::{
    clients::http::read_limited_body,
    model::{Digest, OperationError, is_tag},
};

pub(super) struct Manifest {
    digest: Digest,
    body: Bytes,
}

pub struct ManifestHead {
    pub digest: Digest,
    /// Docker schema 1, which current container runtimes cannot pull.
    pub is_schema_1: bool,
}

impl Manifest {
    /// Returns `None` for formats other than OCI and Docker schema 2.
    pub fn parse(&self) -> Option<OciManifest> {
        serde_json::from_slice(&self.body).ok()
    }
}

impl OciRepository<'_> {
    /// The top-level digest, or `None` if there is no such manifest.
    pub async fn resolve_digest(
        &self,
        tag_or_digest: &str,
    ) -> Result<Option<Digest>, OperationError> {
        Ok(self.head_manifest(tag_or_digest).await?.map(|head| head.digest))
    }

    /// `None` if there is no such manifest. Docker Hub does not count `HEAD` as a pull.
    pub async fn head_manifest(
        &self,
        reference: &str,
    ) -> Result<Option<ManifestHead>, OperationError> {
        let head = async {
            let Some(response) = self.request_manifest(Method::HEAD, reference).await? else {
                return Ok(None);
            };
            let digest = match reference.parse().ok().or_else(|| parse_digest_header(&response)) {
                Some(digest) => Some(digest),
                None => self.fetch_manifest(reference).await?.map(|manifest| manifest.digest),
            };
            Ok(digest.map(|digest| ManifestHead { digest, is_schema_1: is_schema_1(&response) }))
        };
        head.await.map_err(|error: OperationError| {
            error.with_context(format_args!("looking up {reference} in {}", self.repo))
        })
    }

    /// Fetches a manifest and verifies it against the requested digest or `Docker-Content-Digest`.
    pub(super) async fn fetch_manifest(
        &self,
        reference: &str,
    ) -> Result<Option<Manifest>, OperationError> {
        let Some(response) = self.request_manifest(Method::GET, reference).await? else {
            return Ok(None);
        };
        let expected = reference.parse().ok().or_else(|| parse_digest_header(&response));
        let body = read_limited_body(response, MAX_MANIFEST_BYTES, "the manifest").await?;
        let digest = compute_digest(expected.as_ref(), &body);
        if expected.is_some_and(|expected| expected != digest) {
            return Err(OperationError::transient("the manifest does not match its digest"));
        }
        Ok(Some(Manifest { digest, body }))
    }

    async fn request_manifest(
        &self,
        method: Method,
        reference: &str,
    ) -> Result<Option<Response>, OperationError> {
        if !is_tag(reference) && reference.parse::<Digest>().is_err() {
            return Err(OperationError::terminal("the reference is neither a tag nor a digest"));
        }
        let response = self.send_request(method, &self.build_url("manifests", reference)).await?;
        match response.status() {
            StatusCode::NOT_FOUND => Ok(None),
            _ => check_response_status(response).await.map(Some),
        }
    }
}

/// The digest of `body`, by the algorithm of `expected`.
pub(super) fn compute_digest(expected: Option<&Digest>, body: &[u8]) -> Digest {
    let digest = match expected.is_some_and(|digest| digest.as_str().starts_with("sha512:")) {
        true => format!("sha512:{}", hex::encode(Sha512::digest(body))),
        false => format!("sha256:{}", hex::encode(Sha256::digest(body))),
    };
    digest.parse().expect("a hex-encoded hash is a valid digest")
}

fn parse_digest_header(response: &Response) -> Option<Digest> {
    response.headers().get("docker-content-digest")?.to_str().ok()?.parse().ok()
}

fn is_schema_1(response: &Response) -> bool {
    let media_type = response.headers().get(CONTENT_TYPE).map_or_default(|value| value.as_bytes());
    media_type.starts_with(b"application/vnd.docker.distribution.manifest.v1+")
}
