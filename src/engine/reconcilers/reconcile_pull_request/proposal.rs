//! Commits a Git update to a head branch and opens its pull request. Every operation is idempotent.

use super::{
    PullRequestError,
    client::{PullRequestClient, get_progress},
};
use crate::{
    clients::git::{
        CommitBase, NewCommit, NewPullRequest, PullRequest, PullRequestState, PushResult, Revision,
    },
    domain::commit_message::{CommitEntry, format_commit_message},
    engine::{
        Engine,
        branch::{BranchJob, EditBase},
        preview,
        reconcilers::{
            active_run::ActiveRun, commit_recovery::BranchHistory, outcome::ReconcileError,
        },
    },
    model::{CommitId, FileChanges, OperationError, PROMOTION_TRAILER, Promotion},
};

pub enum OpenResult {
    Opened(PullRequest),
    /// The base branch already contains the update, at this commit.
    AlreadyApplied(CommitId),
}

impl PullRequestClient {
    /// On the first call, records which pull requests predate the step, and starts the run.
    pub(super) async fn start_step(
        &self,
        active_run: &mut ActiveRun<'_>,
    ) -> Result<(), PullRequestError> {
        if get_progress(active_run.run()).opened_after.is_some() {
            return Ok(());
        }
        let latest = self.forge.find_pull_request(&self.head, &self.base).await?;
        let mut update = active_run.begin_update();
        if let Some(progress) = update.get_review() {
            progress.opened_after = Some(latest.map_or_default(|pull_request| pull_request.number));
        }
        Ok(active_run.start(update).await?)
    }

    pub(super) async fn open_pull_request(
        &self,
        engine: &Engine,
        active_run: &mut ActiveRun<'_>,
    ) -> Result<OpenResult, PullRequestError> {
        let repo = &*self.repo;
        let run = &active_run.run().clone();
        let now = engine.now();
        let job = BranchJob::load(engine, run).await?;
        let (base, edited) = job.compute_edits(&active_run.clients, repo, now).await?;
        BranchHistory::new(repo, base.head(), now)
            .require_fresh_head(&active_run.record, &job.update)
            .await?;
        let Some(base_head) = base.head().cloned() else {
            self.create_base_branch(&run.promotion, &job, &base).await?;
            return Err(ReconcileError::Conflict.into());
        };
        let files = preview::diff_files(repo, &base, &edited.changes).await?;
        if files.is_empty() {
            return Ok(OpenResult::AlreadyApplied(base_head));
        }
        let in_place_values = if job.is_in_place() { &edited.values[..] } else { &[] };
        let commit_entry = CommitEntry::new(
            &run.promotion,
            active_run.record.get_current_state(),
            in_place_values,
        );
        let title = commit_entry.format_subject();
        let body = commit_entry.format_pull_request_body(&files);

        let mut commit =
            base.build_commit(&self.head, edited.changes, format_commit_message(&[commit_entry]));
        commit.base = CommitBase::NewBranch { parent: Some(base_head) };
        let proposed_commit = self.commit_once(active_run, commit).await?;
        let mut update = active_run.begin_update();
        update
            .get_review()
            .into_iter()
            .for_each(|review| review.head_commit = Some(proposed_commit.clone()));
        active_run.save(update).await?;

        let request =
            NewPullRequest { head: self.head.clone(), base: self.base.clone(), title, body };
        Ok(OpenResult::Opened(self.forge.open_pull_request(&request).await?))
    }

    /// A shared head branch may already exist. That of a merged pull request would conflict, so it
    /// is recreated. That of a closed one was retained for its commits, so another name is used. On
    /// any other branch the commit is appended, because towpath never force-pushes.
    async fn commit_once(
        &self,
        active_run: &mut ActiveRun<'_>,
        mut commit: NewCommit,
    ) -> Result<CommitId, PullRequestError> {
        let tip = self
            .repo
            .read_files(&Revision::Branch(self.head.clone()), &[])
            .await?
            .map(|tip| tip.commit);
        if let Some(tip) = &tip {
            if let Some(own_commit) = self.find_own_commit(active_run.run(), tip).await? {
                return Ok(own_commit);
            }
            match self.forge.find_pull_request(&self.head, &self.base).await? {
                Some(PullRequest { state: PullRequestState::Closed, number, .. }) => {
                    let mut update = active_run.begin_update();
                    update.restart_pull_request(number);
                    active_run.save(update).await?;
                    return Err(ReconcileError::Conflict.into());
                }
                Some(PullRequest { state: PullRequestState::Merged(_), .. })
                    if self.repo.delete_branch(&self.head).await.is_ok() =>
                {
                    return Err(ReconcileError::Conflict.into());
                }
                _ => {}
            }
            commit.tree_source = commit.tree_source.or(commit.base.parent().cloned());
            commit.base = CommitBase::Head(tip.clone());
        }
        match (self.repo.create_commit(&commit).await?, tip) {
            (PushResult::Committed(commit), _) | (PushResult::Unchanged, Some(commit)) => {
                Ok(commit)
            }
            _ => Err(ReconcileError::Conflict.into()),
        }
    }

    /// Creates the missing base branch without the state's changes, which are not reviewed yet.
    async fn create_base_branch(
        &self,
        promotion: &Promotion,
        job: &BranchJob<'_>,
        base: &EditBase,
    ) -> Result<(), OperationError> {
        let branch = self.base.clone();
        let commit_base = if job.is_in_place() {
            base.commit_base.clone()
        } else {
            CommitBase::NewBranch { parent: None }
        };
        // The trailer prevents discovery from treating the commit as a release.
        let message =
            format!("{}: start {branch}\n\n{PROMOTION_TRAILER}: none\n", promotion.environment);
        let changes = FileChanges::new();
        let executables = Vec::new();
        self.repo
            .create_commit(&NewCommit {
                branch,
                base: commit_base,
                tree_source: None,
                changes,
                executables,
                message,
            })
            .await
            .map(drop)
    }
}
