//! Inspects registry tags. Each tag is resolved once per read, and each digest is pulled only once.

use std::{
    collections::{BTreeMap, HashSet},
    sync::OnceLock,
};

use futures::{StreamExt, stream};
use tokio::time::Instant;

use super::{
    catalog::ImageCatalog,
    reader::{ReadContext, ReadPurpose},
};
use crate::{
    clients::registry::{ManifestHead, OciRepository},
    domain::selection::InspectedTags,
    model::{
        Digest, ImageMetadata, ImageRepo, ObservedImage, OperationError, RetryPolicy, SourceId,
    },
};

const MAX_CONCURRENT_REQUESTS: usize = 8;
const MAX_NEW_TAGS_PER_RUN: usize = 1000;
const MAX_NEW_TAGS_PER_EXPLAIN: usize = 64;

#[derive(Default)]
pub(super) struct TagInspector {
    /// The current digest of each tag, without metadata.
    resolved: InspectedTags,
    catalog: Option<ImageCatalog>,
    /// The tags whose catalog entry was verified during this read.
    verified_tags: HashSet<String>,
    new_tag_count: usize,
    /// Docker Hub rate-limits pulls but not HEAD requests, so each has its own limiter.
    head_limiter: RequestLimiter,
    pull_limiter: RequestLimiter,
}

impl TagInspector {
    pub fn get_known_tags(&self, with_metadata: bool) -> &InspectedTags {
        self.catalog
            .as_ref()
            .filter(|_| with_metadata)
            .map_or(&self.resolved, |catalog| &catalog.tags)
    }

    pub fn get_digest(&self, tag: &str) -> Option<&Digest> {
        Some(&self.resolved.get(tag)?.as_ref()?.digest)
    }

    pub fn is_verified(&self, tag: &str) -> bool {
        self.verified_tags.contains(tag)
    }

    /// Whether to defer the rest of a scan to the task's next run. A run with no new tags
    /// continues, because the next run would make no more progress.
    pub fn should_stop(&self, context: ReadContext) -> bool {
        match context.purpose {
            _ if self.new_tag_count == 0 => false,
            ReadPurpose::Discover { scan_deadline, .. } => {
                self.new_tag_count >= MAX_NEW_TAGS_PER_RUN || Instant::now() >= scan_deadline
            }
            ReadPurpose::Explain { .. } => self.new_tag_count >= MAX_NEW_TAGS_PER_EXPLAIN,
            ReadPurpose::Poll => true,
        }
    }

    pub async fn open_catalog(
        &mut self,
        context: ReadContext<'_>,
        repo: &ImageRepo,
        clear_tags: bool,
    ) -> Result<(), OperationError> {
        let catalog = match &mut self.catalog {
            Some(catalog) => catalog,
            none => none
                .insert(ImageCatalog::load(context.engine, SourceId::from_oci_repo(repo)).await?),
        };
        if clear_tags {
            catalog.clear_tags();
        }
        Ok(())
    }

    pub async fn resolve_tags(
        &mut self,
        context: ReadContext<'_>,
        remote: &OciRepository<'_>,
        tags: &[&str],
    ) -> Result<(), OperationError> {
        let unknown = tags.iter().filter(|tag| !self.resolved.contains_key(**tag));
        let requests = unknown.map(|tag| (tag.to_string(), remote.head_manifest(tag))).collect();
        let (heads, outcome) = self.head_limiter.run_requests(requests).await;
        let first_seen = context.engine.now();
        let to_observed_image = |ManifestHead { digest, is_schema_1 }| ObservedImage {
            digest,
            metadata: ImageMetadata { is_schema_1, ..ImageMetadata::default() },
            first_seen,
        };
        self.resolved
            .extend(heads.into_iter().map(|(tag, head)| (tag, head.map(to_observed_image))));
        outcome
    }

    /// Updates the catalog for `tags`. Results obtained before an error are kept.
    pub async fn inspect_tags(
        &mut self,
        context: ReadContext<'_>,
        remote: &OciRepository<'_>,
        repo: &ImageRepo,
        tags: &[&str],
    ) -> Result<(), OperationError> {
        let resolve_result = self.resolve_tags(context, remote, tags).await;
        let catalog = self.catalog.as_mut().expect("open_catalog is called before inspect_tags");
        let resolved = || tags.iter().filter_map(|tag| Some((*tag, self.resolved.get(*tag)?)));

        let mut unknown = BTreeMap::new();
        for (tag, observed) in resolved() {
            match observed {
                Some(observed)
                    if !observed.metadata.is_schema_1
                        && catalog.get_image(&observed.digest).is_none() =>
                {
                    unknown.insert(&observed.digest, tag);
                }
                _ => {}
            }
        }
        let can_pull = !matches!(context.purpose, ReadPurpose::Poll) && resolve_result.is_ok();
        let requests = (unknown.into_iter().filter(|_| can_pull))
            .map(|(digest, tag)| (digest.clone(), pull_metadata(remote, repo, tag, digest)))
            .collect();
        let (pulled, pull_result) = self.pull_limiter.run_requests(requests).await;

        let first_seen = context.engine.now();
        for (tag, observed) in resolved() {
            // A corrupt image is treated as missing, which is not persisted.
            let is_valid = |observed: &&ObservedImage| pulled.get(&observed.digest) != Some(&None);
            let image = observed.as_ref().filter(is_valid).map(|resolved| {
                if resolved.metadata.is_schema_1 {
                    return Some(resolved.clone());
                }
                let digest = &resolved.digest;
                let to_observed_image = |metadata: &ImageMetadata| ObservedImage {
                    digest: digest.clone(),
                    metadata: metadata.clone(),
                    first_seen,
                };
                catalog
                    .get_image(digest)
                    .cloned()
                    .or_else(|| pulled.get(digest)?.as_ref().map(to_observed_image))
            });
            if image == Some(None) {
                // The tag points to an image that was not pulled, so its catalog entry is stale.
                catalog.tags.remove(tag);
                self.new_tag_count += usize::from(!can_pull);
            } else {
                self.new_tag_count += usize::from(catalog.record_tag(tag, image.flatten()));
                self.verified_tags.insert(tag.to_owned());
            }
        }
        if let ReadPurpose::Discover { lease, .. } = context.purpose {
            catalog.save(context.engine, lease).await?;
        }
        resolve_result.and(pull_result)
    }
}

/// Makes every error transient so the task retries: the poll never pulls, so it would not detect
/// recovery.
async fn pull_metadata(
    remote: &OciRepository<'_>,
    repo: &ImageRepo,
    tag: &str,
    digest: &Digest,
) -> Result<Option<ImageMetadata>, OperationError> {
    let metadata = match remote.fetch_image_metadata(digest).await {
        Ok(metadata) => Ok(metadata),
        Err(error) if error.is_transient() => Err(error),
        Err(error) => Err(OperationError::transient(error.message)),
    };
    metadata.map_err(|error| error.with_context(format_args!("inspecting {repo}:{tag}")))
}

/// Runs requests with bounded concurrency. An error aborts the batch, and a rate limit also aborts
/// all later batches.
#[derive(Default)]
struct RequestLimiter {
    rate_limit_error: OnceLock<OperationError>,
}

impl RequestLimiter {
    async fn run_requests<K: Ord, T>(
        &self,
        requests: Vec<(K, impl Future<Output = Result<T, OperationError>>)>,
    ) -> (BTreeMap<K, T>, Result<(), OperationError>) {
        let first_error = OnceLock::new();
        let request_count = requests.len();
        let get_error = || self.rate_limit_error.get().or(first_error.get());
        let attempts: Vec<_> = (requests.into_iter())
            .map(|(key, request)| async {
                if get_error().is_some() {
                    return None;
                }
                let store_error = |error: OperationError| match error.retry {
                    RetryPolicy::After(_) => self.rate_limit_error.set(error),
                    _ => first_error.set(error),
                };
                Some((key, request.await.map_err(store_error).ok()?))
            })
            .collect();
        let responses: Vec<_> =
            stream::iter(attempts).buffer_unordered(MAX_CONCURRENT_REQUESTS).collect().await;
        let responses: BTreeMap<K, T> = responses.into_iter().flatten().collect();
        let error = get_error().filter(|_| responses.len() < request_count).cloned();
        (responses, error.map_or(Ok(()), Err))
    }
}
