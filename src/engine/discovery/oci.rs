//! Discovers images in an OCI repository. A tag is inspected only if it could be selected.

use std::sync::Arc;

use super::{
    inspector::TagInspector,
    reader::{DiscoveryReport, ReadContext, ReadPurpose, get_or_init},
};
use crate::{
    domain::selection::{
        DiscoveryResult, SelectedArtifact, Selection, SelectionRules, SourceBlocks, select_tag,
    },
    model::{
        Artifact, CandidateStatus, Digest, Image, ImageRepo, ImageSubscription, Observation,
        OperationError, Rank, compute_fingerprint,
    },
};

/// Inspection results are persisted after each batch.
const TAGS_PER_BATCH: usize = 64;
/// A build may push one platform under a tag and then replace it with an index, so this many
/// top-ranked tags that lack the platform are rechecked on each read. So are as many blocked
/// tags, which a new build may replace.
const RECHECK_COUNT: usize = 3;

#[derive(Default)]
pub(super) struct OciSource {
    tags: Option<Result<Arc<[String]>, OperationError>>,
    inspector: TagInspector,
}

impl OciSource {
    pub async fn list_tags(
        &mut self,
        context: ReadContext<'_>,
        repo: &ImageRepo,
    ) -> Result<Arc<[String]>, OperationError> {
        let list = async {
            Ok(context.get_registry().await?.get_repository(repo).list_tags().await?.into())
        };
        get_or_init(&mut self.tags, list).await
    }

    pub async fn discover_artifacts(
        &mut self,
        context: ReadContext<'_>,
        subscription: &ImageSubscription,
        previous: &Observation,
        blocks: &SourceBlocks<'_>,
    ) -> Result<DiscoveryReport, OperationError> {
        let repo = &subscription.repo_url;
        let rules = SelectionRules::from_image(subscription)
            .map_err(|error| OperationError::terminal(error.0))?;
        let registry = context.get_registry().await?;
        let remote = registry.get_repository(repo);
        let tags = match rules.get_single_tag() {
            Some(tag) => [tag.to_owned()].into(),
            None => self.list_tags(context, repo).await?,
        };
        let inspector = &mut self.inspector;
        let needs_metadata = rules.needs_metadata();

        let listing_fingerprint = needs_metadata.then(|| compute_fingerprint(&&*tags));
        // If the listing and the selected digest are unchanged, skip reading the catalog.
        if let Some(artifact @ Artifact::Image(image)) = &previous.artifact
            && needs_metadata
            && listing_fingerprint == previous.listing_fingerprint
            && !matches!(context.purpose, ReadPurpose::Explain { .. })
        {
            inspector.resolve_tags(context, &remote, &[&image.tag]).await?;
            if inspector.get_digest(&image.tag) == Some(&image.digest) {
                let selected = SelectedArtifact::new(artifact.clone(), previous.min_rank.clone());
                return Ok(DiscoveryResult::from(SelectedArtifact {
                    listing: listing_fingerprint,
                    ..selected
                })
                .into());
            }
        }
        if needs_metadata {
            inspector.open_catalog(context, repo, previous.reset_requested).await?;
        }

        let mut batch_size = if rules.sorts_by_build_time() { TAGS_PER_BATCH } else { 1 };
        let selection = loop {
            let known_tags = inspector.get_known_tags(needs_metadata);
            let is_blocked = |tag: &str| {
                known_tags.get(tag).and_then(Option::as_ref).is_some_and(|observed| {
                    blocks.contains(&build_artifact(repo, tag, &observed.digest))
                })
            };
            let selection =
                select_tag(&rules, &tags, known_tags, previous.min_rank.as_ref(), is_blocked);
            let pending_tags = if selection.is_decided() {
                list_tags_to_verify(&selection)
                    .chain(find_rewound_tag(&selection, previous, &tags))
                    .filter(|tag| needs_metadata && !inspector.is_verified(tag))
                    .collect()
            } else if needs_metadata && inspector.should_stop(context) {
                Vec::new()
            } else {
                Vec::from_iter(selection.list_uninspected().into_iter().take(batch_size))
            };
            if pending_tags.is_empty() {
                break selection;
            }
            if needs_metadata {
                inspector.inspect_tags(context, &remote, repo, &pending_tags).await?;
            } else {
                inspector.resolve_tags(context, &remote, &pending_tags).await?;
            }
            batch_size = TAGS_PER_BATCH.min(batch_size * 2);
        };

        let selected = selection.get_selected_rank().and_then(|rank| {
            let artifact = build_artifact(repo, &rank.tag, inspector.get_digest(&rank.tag)?);
            let is_final = selection.list_platform_mismatches().is_empty()
                && selection.list_blocked().is_empty()
                && !selection.has_status(CandidateStatus::Missing);
            Some(SelectedArtifact {
                is_rewind: previous
                    .min_rank
                    .as_ref()
                    .is_some_and(|min_rank| get_age_key(&rank) < get_age_key(min_rank)),
                listing: listing_fingerprint.filter(|_| is_final),
                ..SelectedArtifact::new(artifact, Some(rank))
            })
        });
        Ok(context.build_report(&repo.to_string(), &selection, selected))
    }
}

fn build_artifact(repo: &ImageRepo, tag: &str, digest: &Digest) -> Artifact {
    Artifact::Image(Image { repo_url: repo.clone(), tag: tag.to_owned(), digest: digest.clone() })
}

/// Returns the tags whose catalog digests must still be current for `selection` to be valid.
fn list_tags_to_verify<'a>(selection: &Selection<'a>) -> impl Iterator<Item = &'a str> {
    selection
        .list_platform_mismatches()
        .into_iter()
        .take(RECHECK_COUNT)
        .chain(selection.list_blocked().into_iter().take(RECHECK_COUNT))
        .chain(selection.get_selected_tag())
}

fn get_age_key(rank: &Rank) -> impl Ord + use<> {
    (rank.built_at, rank.first_seen)
}

/// Returns the previously selected tag if an older image would replace it. That tag is rechecked,
/// so that a single stale response cannot confirm the rewind.
fn find_rewound_tag<'a>(
    selection: &Selection,
    previous: &Observation,
    tags: &'a [String],
) -> Option<&'a str> {
    let min_rank = previous.min_rank.as_ref().filter(|min_rank| {
        selection
            .get_selected_rank()
            .is_some_and(|selected| get_age_key(&selected) < get_age_key(min_rank))
    })?;
    tags.iter().map(String::as_str).find(|tag| *tag == min_rank.tag)
}
