//! Finds and closes a run's pull request, and manages its head branch. Every operation is idempotent.

use std::{collections::BTreeSet, sync::Arc};

use tracing::warn;

use crate::{
    clients::git::{Ancestry, Forge, PullRequest, PullRequestState, RefQuery, Repository},
    domain::{
        commit_message::{format_closing_comment, has_trailer},
        pull_request::MergeConflict,
    },
    engine::{branch::BranchJob, client_factory::ClientFactory},
    model::{Branch, CommitId, OperationError, PromotionRun, PullRequestProgress},
};

pub struct PullRequestClient {
    pub(super) head: Branch,
    pub(super) base: Branch,
    pub(super) repo: Arc<dyn Repository>,
    pub(super) forge: Arc<dyn Forge>,
}

/// The commits that the head and base branches point to.
struct BranchTips {
    head: CommitId,
    base: CommitId,
}

/// Panics unless `run` is at a pull request step.
pub(super) fn get_progress(run: &PromotionRun) -> &PullRequestProgress {
    run.get_pull_request_progress().expect("the run is at a pull request step")
}

impl PullRequestClient {
    pub async fn new(
        clients: &ClientFactory<'_>,
        run: &PromotionRun,
    ) -> Result<Self, OperationError> {
        let BranchJob { namespace, update, .. } = BranchJob::from_run(run);
        Ok(Self {
            head: get_progress(run).head.clone(),
            base: update.branch.clone(),
            repo: clients.get_repository(namespace, update.repo).await?,
            forge: clients.get_forge(namespace, update.repo).await?,
        })
    }

    /// Finds the run's pull request, even if the open response was lost.
    pub async fn find_pull_request(
        &self,
        run: &PromotionRun,
    ) -> Result<Option<PullRequest>, OperationError> {
        let progress = get_progress(run);
        if let Some(link) = &progress.pull_request {
            return self.forge.get_pull_request(link.number).await.map(Some);
        }
        let Some(opened_after) = progress.opened_after else { return Ok(None) };
        let latest = self.forge.find_pull_request(&self.head, &self.base).await?;
        Ok(latest.filter(|pull_request| pull_request.number > opened_after))
    }

    /// Returns `None` unless the host reports a conflict and both branches changed the same path.
    pub(super) async fn find_conflict(
        &self,
        run: &PromotionRun,
        pull_request: &PullRequest,
    ) -> Result<Option<MergeConflict>, OperationError> {
        let proposed = get_progress(run).head_commit.as_ref();
        let Some(proposed) = proposed.filter(|_| pull_request.may_conflict) else {
            return Ok(None);
        };
        let Some(tips) = self.read_tips().await? else { return Ok(None) };
        let fork_point = match self.repo.get_parent(proposed).await {
            // After a force-push, the host may no longer serve `proposed`.
            Err(error) if !error.is_transient() => None,
            result => result?,
        };
        let mut paths = self.repo.list_changed_paths(&tips.base, &tips.head).await?;
        if let Some(fork_point) = &fork_point {
            for tip in [&tips.base, &tips.head] {
                let changed_paths =
                    BTreeSet::from_iter(self.repo.list_changed_paths(fork_point, tip).await?);
                paths.retain(|path| changed_paths.contains(path));
            }
        }
        if paths.is_empty() {
            return Ok(None);
        }
        let has_foreign_commits = self.has_foreign_commits(run, &tips).await?;
        Ok(Some(MergeConflict { base: self.base.clone(), paths, has_foreign_commits }))
    }

    /// Returns `None` if either branch does not exist.
    async fn read_tips(&self) -> Result<Option<BranchTips>, OperationError> {
        let branches = vec![self.head.clone(), self.base.clone()];
        let mut refs = self.repo.list_refs(&RefQuery { branches, ..RefQuery::default() }).await?;
        let tips = refs.branches.remove(&self.head).zip(refs.branches.remove(&self.base));
        Ok(tips.map(|(head, base)| BranchTips { head, base }))
    }

    /// Whether the head branch adds anything to the base branch but the run's own commit.
    async fn has_foreign_commits(
        &self,
        run: &PromotionRun,
        tips: &BranchTips,
    ) -> Result<bool, OperationError> {
        // An amended commit keeps its trailer, so the trailer is used only until the ID is stored.
        let is_own_tip = match &get_progress(run).head_commit {
            Some(proposed) => *proposed == tips.head,
            None => self.find_own_commit(run, &tips.head).await?.as_ref() == Some(&tips.head),
        };
        if !is_own_tip {
            return Ok(true);
        }
        let Some(parent) = self.repo.get_parent(&tips.head).await? else { return Ok(false) };
        Ok(!self.is_ancestor(&parent, &tips.base).await?)
    }

    /// Finds the commit with the run's trailer among the latest commits at `tip`.
    pub(super) async fn find_own_commit(
        &self,
        run: &PromotionRun,
        tip: &CommitId,
    ) -> Result<Option<CommitId>, OperationError> {
        let Ancestry::Descendant { commits, .. } = self.repo.list_commits_since(None, tip).await?
        else {
            return Ok(None);
        };
        let own_commit =
            commits.into_iter().find(|commit| has_trailer(&commit.message, &run.promotion));
        Ok(own_commit.map(|commit| commit.id))
    }

    /// A commit is its own ancestor.
    pub(super) async fn is_ancestor(
        &self,
        ancestor: &CommitId,
        descendant: &CommitId,
    ) -> Result<bool, OperationError> {
        Ok(ancestor == descendant
            || self.repo.list_commits_since(Some(ancestor), descendant).await?
                != Ancestry::Unrelated)
    }

    /// Deletes the head branch, unless it has unmerged commits that towpath did not create. If
    /// towpath closed `pull_request`, also posts the stored `close_reason` as a comment.
    ///
    /// Terminal errors are only logged: they must not change the outcome of the promotion.
    pub async fn clean_up_branch(
        &self,
        run: &PromotionRun,
        pull_request: Option<&PullRequest>,
    ) -> Result<(), OperationError> {
        let log_terminal_error = |result: Result<(), OperationError>| match result {
            Err(error) if !error.is_transient() => {
                warn!(branch = %self.head, %error, "failed to clean up after a pull request");
                Ok(())
            }
            result => result,
        };
        let cleanup = async {
            if pull_request.is_some_and(|found| matches!(found.state, PullRequestState::Merged(_)))
            {
                return self.repo.delete_branch(&self.head).await;
            }
            let tips = self.read_tips().await?;
            let is_retained = match &tips {
                Some(tips) => self.has_foreign_commits(run, tips).await?,
                None => false,
            };
            if let Some((pull_request, reason)) =
                pull_request.zip(get_progress(run).close_reason.as_ref())
            {
                let comment = format_closing_comment(reason, is_retained.then_some(&self.head));
                log_terminal_error(self.forge.add_comment(pull_request.number, &comment).await)?;
            }
            match tips.is_some() && !is_retained {
                true => self.repo.delete_branch(&self.head).await,
                false => Ok(()),
            }
        };
        log_terminal_error(cleanup.await)
    }
}
