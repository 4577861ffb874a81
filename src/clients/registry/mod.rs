//! Image registries and chart repositories.
//!
//! oci-client parses the protocol's documents, and downloads and verifies blobs. Listings,
//! manifests and logins use direct requests, because oci-client reads only a listing's first page,
//! drops `Retry-After`, sets no size limit, and caches its first login permanently.

mod blobs;
mod chart_index;
mod ecr;
mod image_metadata;
mod listing;
mod login;
mod manifests;
mod repository;

use bytes::Bytes;
use http::StatusCode;
use oci_client::{errors::OciEnvelope, manifest::OciManifest};
use reqwest::{Client, Response};

pub use self::{chart_index::ChartIndex, manifests::ManifestHead, repository::OciRepository};
use self::{chart_index::IndexCache, login::LoginCache};
use super::{
    Access,
    http::{Redactor, build_status_error, create_client, read_limited_body},
};
use crate::model::{Chart, Digest, ImageRepo, OperationError};

pub const MAX_TAGS: usize = 100_000;
pub const MAX_TAG_PAGES: usize = 2_000;
pub const MAX_TAG_PAGE_BYTES: usize = 16 << 20;
pub const MAX_MANIFEST_BYTES: usize = 4 << 20;
pub const MAX_IMAGE_CONFIG_BYTES: usize = 4 << 20;
pub const MAX_INDEX_BYTES: usize = 64 << 20;
/// Charts, versions and URLs together. A real index of the largest size has a fifth of this.
pub const MAX_INDEX_ITEMS: usize = 500_000;
pub const MAX_CHART_BYTES: usize = 20 << 20;
/// For tokens and error messages.
const MAX_SMALL_RESPONSE_BYTES: usize = 1 << 20;

const CHART_LAYER_MEDIA_TYPE: &str = "application/vnd.cncf.helm.chart.content.v1.tar+gzip";

/// The registries of one Connection. Reuse it: it caches connections, logins and indexes.
pub struct Registry {
    access: Access,
    client: Client,
    logins: LoginCache,
    indexes: IndexCache,
}

impl Registry {
    /// With `aws`, an ECR registry that `access` has no credential for is read as that identity.
    pub fn new(
        access: &Access,
        aws: Option<&aws_config::SdkConfig>,
    ) -> Result<Self, OperationError> {
        let client = create_client(access)?;
        Ok(Self {
            logins: LoginCache::new(access, client.clone(), aws)?,
            access: access.clone(),
            client,
            indexes: IndexCache::default(),
        })
    }

    /// A handle for several reads of one repository. It makes no request.
    pub fn get_repository<'a>(&'a self, repo: &'a ImageRepo) -> OciRepository<'a> {
        OciRepository::new(self, repo)
    }

    /// The top-level digest, or `None` if there is no such manifest. Docker Hub counts no pull.
    pub async fn resolve_digest(
        &self,
        repo: &ImageRepo,
        tag_or_digest: &str,
    ) -> Result<Option<Digest>, OperationError> {
        self.get_repository(repo).resolve_digest(tag_or_digest).await
    }

    /// Downloads a chart's `.tgz` and verifies it against the digest in its index or manifest.
    pub async fn fetch_chart_archive(&self, chart: &Chart) -> Result<Bytes, OperationError> {
        let archive = match chart.registry_url.get_oci_repository(chart.name.as_str()) {
            Some(Ok(repo)) => self.fetch_oci_archive(&repo, &chart.version).await,
            Some(Err(error)) => Err(OperationError::terminal(error.0)),
            None => self.fetch_indexed_archive(chart).await,
        };
        let Chart { registry_url, name, version } = chart;
        archive.map_err(|error| {
            error.with_context(format_args!(
                "downloading chart {name} {version} from {registry_url}"
            ))
        })
    }

    async fn fetch_oci_archive(
        &self,
        repo: &ImageRepo,
        version: &str,
    ) -> Result<Bytes, OperationError> {
        let repository = self.get_repository(repo);
        let manifest = repository.fetch_manifest(&version.replace('+', "_")).await?;
        let layers = match manifest.ok_or_else(build_version_not_found_error)?.parse() {
            Some(OciManifest::Image(manifest)) => manifest.layers,
            _ => Vec::new(),
        };
        let layer = layers.iter().find(|layer| layer.media_type == CHART_LAYER_MEDIA_TYPE);
        let layer = layer
            .ok_or_else(|| OperationError::terminal("the tagged artifact is not a Helm chart"))?;
        let archive = repository.fetch_blob(layer, MAX_CHART_BYTES, "the chart").await?;
        archive.ok_or_else(|| {
            OperationError::terminal("the chart's archive blob is missing; push the chart again")
        })
    }
}

fn build_version_not_found_error() -> OperationError {
    OperationError::terminal("the chart version does not exist")
}

/// Returns a successful `response` unchanged, or an error with the registry's message.
async fn check_response_status(response: Response) -> Result<Response, OperationError> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let headers = response.headers().clone();
    let redactor = Redactor::from_extensions(response.extensions());
    let origin = response.url().origin().ascii_serialization();
    let mut message = format!("{origin} answered {status}");
    if matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
        // The body is omitted, as it may echo the credential.
        message
            .push_str("; check the name, and that a Connection has a credential with read access");
    } else if let Ok(body) =
        read_limited_body(response, MAX_SMALL_RESPONSE_BYTES, "the error response").await
        && let Ok(OciEnvelope { errors }) = serde_json::from_slice(&body)
        && let Some(error) = errors.first()
    {
        let detail = redactor.redact_text(&error.message).replace(char::is_control, " ");
        message.push_str(&format!(" ({detail:.200})"));
    }
    Err(build_status_error(status, &headers, message))
}
