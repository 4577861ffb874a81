//! Records a pull request that was merged, or that a user closed. Commands use this too, so it
//! needs no lease and writes nothing to the Git host.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::client::{PullRequestClient, get_progress};
use crate::{
    clients::git::{Ancestry, PullRequest, PullRequestState, Revision},
    domain::{
        commit_message::has_trailer,
        environment_update::EnvironmentUpdate,
        pull_request::{MergeDifferences, classify_merge, contains_change, list_wrong_values},
    },
    engine::branch::{BranchJob, build_branch_write, read_source},
    model::{BranchWrite, CommitId, Entry, OperationError, PromotionRun, RepoPath},
};

impl PullRequestClient {
    /// Applies the outcome of `pull_request` to `update`. Returns false, and changes nothing, if
    /// it is still open or towpath closed it.
    pub async fn record_outcome(
        &self,
        run: &PromotionRun,
        pull_request: &PullRequest,
        update: &mut EnvironmentUpdate,
    ) -> Result<bool, OperationError> {
        match &pull_request.state {
            PullRequestState::Merged(commit) => {
                let job = BranchJob::from_run(run);
                let merged = build_branch_write(run, commit.clone());
                let differences = self.compare_merge(run, &merged, update.now).await?;
                let is_tree_in_state =
                    job.update.is_rendered() || job.state.find_commit(job.update.repo).is_some();
                let result = classify_merge(differences, is_tree_in_state);
                update.record_pull_request(pull_request.to_link());
                update.record_merge(&pull_request.url, &job.update.to_branch_id(), merged, &result);
            }
            PullRequestState::Closed if get_progress(run).close_reason.is_none() => {
                update.record_pull_request(pull_request.to_link());
                update.record_closed_pull_request(&pull_request.url);
            }
            PullRequestState::Open | PullRequestState::Closed => return Ok(false),
        }
        Ok(true)
    }

    async fn compare_merge(
        &self,
        run: &PromotionRun,
        merged: &BranchWrite,
        now: Timestamp,
    ) -> Result<MergeDifferences, OperationError> {
        let job = BranchJob::from_run(run);
        let merged_commit = &merged.written.commit;
        let mut differences = MergeDifferences::default();
        if !merged.owned_directories.is_empty() {
            let Some(proposed) = &get_progress(run).head_commit else {
                differences.wrong_values.push("towpath did not create its commits".to_owned());
                return Ok(differences);
            };
            let mut paths = self.repo.list_changed_paths(proposed, merged_commit).await?;
            paths.retain(|path| merged.owned_directories.iter().any(|owned| owned.contains(path)));
            if paths.is_empty() {
                return Ok(differences);
            }
            let fork_point = self.require_parent(proposed).await?;
            differences.reverted_paths =
                self.list_reverted_paths([&fork_point, proposed, merged_commit], &paths).await?;
            let base = self.find_base_before_merge(run, &fork_point, merged_commit).await?;
            let base_paths =
                BTreeSet::from_iter(self.repo.list_changed_paths(&fork_point, &base).await?);
            paths.retain(|path| !base_paths.contains(path));
            differences.modified_paths = paths;
        }
        if !job.update.is_rendered() {
            differences.wrong_values =
                list_wrong_values(job.reapply_edits(&*self.repo, merged_commit, now).await?);
        }
        Ok(differences)
    }

    /// Returns those of `paths` that `proposed` changed, and whose change `merged` lacks.
    async fn list_reverted_paths(
        &self,
        [fork_point, proposed, merged]: [&CommitId; 3],
        paths: &[String],
    ) -> Result<Vec<String>, OperationError> {
        let proposed_paths =
            BTreeSet::from_iter(self.repo.list_changed_paths(fork_point, proposed).await?);
        let mut paths: Vec<RepoPath> = (paths.iter())
            .filter(|path| proposed_paths.contains(*path))
            .filter_map(|path| path.parse().ok())
            .collect();
        if paths.is_empty() {
            return Ok(Vec::new());
        }
        let revisions = [fork_point, proposed, merged].map(|id| Revision::Commit(id.clone()));
        let (original, proposed, merged) = tokio::try_join!(
            read_source(&*self.repo, &revisions[0], &paths),
            read_source(&*self.repo, &revisions[1], &paths),
            read_source(&*self.repo, &revisions[2], &paths)
        )?;
        paths.retain(|path| {
            let contents = [&original, &proposed, &merged].map(|tree| match tree.files.get(path) {
                Some(Entry::File { contents, .. }) => Some(&contents[..]),
                _ => None,
            });
            let [original, Some(proposed), Some(merged)] = contents else { return true };
            !contains_change(original.unwrap_or_default(), proposed, merged)
        });
        Ok(paths.iter().map(RepoPath::to_string).collect())
    }

    /// Returns the last commit of the base branch before the pull request's commits.
    async fn find_base_before_merge(
        &self,
        run: &PromotionRun,
        fork_point: &CommitId,
        merged: &CommitId,
    ) -> Result<CommitId, OperationError> {
        let parent = self.require_parent(merged).await?;
        // After a rebase or a fast-forward, `parent` can be one of the pull request's commits.
        if let Ancestry::Descendant { commits, .. } =
            self.repo.list_commits_since(Some(fork_point), &parent).await?
            && let Some(own_commit) =
                commits.iter().rfind(|commit| has_trailer(&commit.message, &run.promotion))
        {
            return self.require_parent(&own_commit.id).await;
        }
        Ok(parent)
    }

    async fn require_parent(&self, commit: &CommitId) -> Result<CommitId, OperationError> {
        self.repo.get_parent(commit).await?.ok_or_else(|| {
            OperationError::terminal(format!("commit {commit} of the pull request has no parent"))
        })
    }
}
