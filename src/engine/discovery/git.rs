//! Branches and tags of a Git repository.

use std::{collections::HashMap, sync::Arc};

use super::{
    own_commits::are_own_commits,
    reader::{DiscoveryReport, ReadContext, get_or_init},
};
use crate::{
    clients::git::{Ancestry, RefQuery, Refs, Repository},
    domain::selection::{
        DiscoveryResult, InspectedTags, SelectedArtifact, SelectionRules, SourceBlocks,
        has_path_filters, matches_paths, select_tag,
    },
    model::{Artifact, Commit, CommitId, Constraint, GitSubscription, Observation, OperationError},
};

type CommitRangeCache<T> = HashMap<(CommitId, CommitId), Option<Result<T, OperationError>>>;

#[derive(Clone, Copy, PartialEq)]
enum HeadChange {
    Rewound,
    /// No commits were added except towpath's own.
    PromotionsOnly,
    Advanced,
}

#[derive(Clone)]
struct RefListing {
    repository: Arc<dyn Repository>,
    refs: Arc<Refs>,
}

pub(super) struct GitSource {
    ref_query: RefQuery,
    listing: Option<Result<RefListing, OperationError>>,
    head_changes: CommitRangeCache<HeadChange>,
    changed_paths: CommitRangeCache<Arc<[String]>>,
}

impl GitSource {
    pub fn new(ref_query: RefQuery) -> Self {
        Self {
            ref_query,
            listing: None,
            head_changes: CommitRangeCache::new(),
            changed_paths: CommitRangeCache::new(),
        }
    }

    pub async fn discover_artifacts(
        &mut self,
        context: ReadContext<'_>,
        subscription: &GitSubscription,
        previous: &Observation,
        blocks: &SourceBlocks<'_>,
    ) -> Result<DiscoveryReport, OperationError> {
        let url = &subscription.repo_url;
        let discovery = async {
            let list = async {
                let repository =
                    context.clients.get_git_host(context.connection).await?.get_repository(url)?;
                Ok(RefListing {
                    refs: repository.list_refs(&self.ref_query).await?.into(),
                    repository,
                })
            };
            let listing = get_or_init(&mut self.listing, list).await?;
            match &subscription.semver_constraint {
                Some(constraint) => {
                    self.discover_tag(context, &listing, subscription, constraint, previous, blocks)
                        .await
                }
                None => self
                    .discover_branch(&listing, subscription, previous)
                    .await
                    .map(DiscoveryReport::from),
            }
        };
        discovery
            .await
            .map_err(|error: OperationError| error.with_context(format_args!("reading {url}")))
    }

    async fn discover_branch(
        &mut self,
        listing: &RefListing,
        subscription: &GitSubscription,
        previous: &Observation,
    ) -> Result<DiscoveryResult, OperationError> {
        let repo_url = subscription.repo_url.clone();
        let Some(branch) = subscription.branch.as_ref().or(listing.refs.default_branch.as_ref())
        else {
            return Ok(DiscoveryResult::NoMatch(format!(
                "{repo_url}: it has no default branch yet"
            )));
        };
        let Some(head) = listing.refs.branches.get(branch) else {
            return Ok(DiscoveryResult::NoMatch(format!(
                "{repo_url}: there is no branch {branch}"
            )));
        };
        let mut id = head;
        let mut is_rewind = false;
        if let Some((last_selected, examined)) = get_checkpoint(previous) {
            let head_change = self.classify_head_change(listing, examined, head).await?;
            is_rewind = head_change == HeadChange::Rewound;
            let is_release = head_change == HeadChange::Advanced
                && self.has_relevant_changes(listing, subscription, examined, head).await?;
            if !is_rewind && !is_release {
                id = &last_selected.id;
            }
        }
        let id = id.clone();
        let branch = Some(branch.clone());
        let commit = Commit { repo_url, id, branch, tag: None, health_check_commit: None };
        let selected = SelectedArtifact::new(Artifact::Commit(commit), None);
        Ok(SelectedArtifact { head: Some(head.clone()), is_rewind, ..selected }.into())
    }

    async fn discover_tag(
        &mut self,
        context: ReadContext<'_>,
        listing: &RefListing,
        subscription: &GitSubscription,
        constraint: &Constraint,
        previous: &Observation,
        blocks: &SourceBlocks<'_>,
    ) -> Result<DiscoveryReport, OperationError> {
        let rules = SelectionRules::from_git_constraint(constraint);
        let tags: Vec<String> = listing.refs.tags.keys().cloned().collect();
        let build_commit = |tag: &str| Commit {
            repo_url: subscription.repo_url.clone(),
            id: listing.refs.tags[tag].clone(),
            branch: None,
            tag: Some(tag.to_owned()),
            health_check_commit: None,
        };
        let is_blocked = |tag: &str| blocks.contains(&Artifact::Commit(build_commit(tag)));
        let selection = select_tag(
            &rules,
            &tags,
            &InspectedTags::new(),
            previous.min_rank.as_ref(),
            is_blocked,
        );
        let mut selected = None;
        if let Some(rank) = selection.get_selected_rank() {
            let head = &listing.refs.tags[&rank.tag];
            let commit = match get_checkpoint(previous) {
                Some((last_selected, examined))
                    if !self
                        .has_relevant_changes(listing, subscription, examined, head)
                        .await? =>
                {
                    last_selected.clone()
                }
                _ => build_commit(&rank.tag),
            };
            let tagged = SelectedArtifact::new(Artifact::Commit(commit), Some(rank));
            selected = Some(SelectedArtifact { head: Some(head.clone()), ..tagged });
        }
        Ok(context.build_report(&subscription.repo_url.to_string(), &selection, selected))
    }

    async fn classify_head_change(
        &mut self,
        listing: &RefListing,
        from: &CommitId,
        to: &CommitId,
    ) -> Result<HeadChange, OperationError> {
        if from == to {
            return Ok(HeadChange::PromotionsOnly);
        }
        let fetch = async {
            Ok(match listing.repository.list_commits_since(Some(from), to).await? {
                Ancestry::Unrelated => HeadChange::Rewound,
                Ancestry::Descendant { commits, is_complete: true }
                    if are_own_commits(&*listing.repository, &commits).await? =>
                {
                    HeadChange::PromotionsOnly
                }
                Ancestry::Descendant { .. } => HeadChange::Advanced,
            })
        };
        get_or_init(self.head_changes.entry((from.clone(), to.clone())).or_default(), fetch).await
    }

    /// Compares trees, not commits, so the order in which branches were merged cannot matter.
    async fn has_relevant_changes(
        &mut self,
        listing: &RefListing,
        subscription: &GitSubscription,
        from: &CommitId,
        to: &CommitId,
    ) -> Result<bool, OperationError> {
        if !has_path_filters(subscription) || from == to {
            return Ok(!has_path_filters(subscription));
        }
        let fetch = async { listing.repository.list_changed_paths(from, to).await.map(Arc::from) };
        match get_or_init(self.changed_paths.entry((from.clone(), to.clone())).or_default(), fetch)
            .await
        {
            Ok(paths) => Ok(matches_paths(subscription, &paths)),
            Err(error) if error.is_transient() => Err(error),
            // Too many changes to list, or `from` no longer exists. Assume a change, so that no
            // release is missed.
            Err(_) => Ok(true),
        }
    }
}

/// Returns the last selected and last examined commits. If either is missing, the head is selected.
fn get_checkpoint(previous: &Observation) -> Option<(&Commit, &CommitId)> {
    match (&previous.artifact, &previous.head) {
        (Some(Artifact::Commit(last_selected)), Some(examined)) => Some((last_selected, examined)),
        _ => None,
    }
}
