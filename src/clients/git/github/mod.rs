//! The GitHub API back end, whose commits GitHub signs. An in-place edit takes two requests.
//!
//! Refs, history and full trees use the Git protocol with the same token: it does not count against
//! the API rate limit, and has none of the API's limits, such as 300 files per comparison.

mod read;
mod write;

use async_trait::async_trait;

use super::{
    Ancestry, NewCommit, PushResult, RefQuery, Refs, Repository, Revision, Snapshot,
    github_api::Api, smart::SmartHttp,
};
use crate::model::{Branch, CommitId, Files, OperationError, RepoPath};

pub struct GitHubRepository {
    api: Api,
    git: SmartHttp,
}

impl GitHubRepository {
    pub fn new(api: Api, git: SmartHttp) -> Self {
        Self { api, git }
    }
}

#[async_trait]
impl Repository for GitHubRepository {
    async fn list_refs(&self, query: &RefQuery) -> Result<Refs, OperationError> {
        self.git.list_refs(query).await
    }

    async fn read_files(
        &self,
        revision: &Revision,
        paths: &[RepoPath],
    ) -> Result<Option<Snapshot>, OperationError> {
        self.read_snapshot(revision, paths).await
    }

    async fn read_tree(&self, commit: &CommitId) -> Result<Files, OperationError> {
        self.git.read_tree(commit).await
    }

    async fn list_commits_since(
        &self,
        base: Option<&CommitId>,
        head: &CommitId,
    ) -> Result<Ancestry, OperationError> {
        self.git.list_commits_since(base, head).await
    }

    async fn get_parent(&self, commit: &CommitId) -> Result<Option<CommitId>, OperationError> {
        self.git.get_parent(commit).await
    }

    async fn list_changed_paths(
        &self,
        from: &CommitId,
        to: &CommitId,
    ) -> Result<Vec<String>, OperationError> {
        self.git.list_changed_paths(from, to).await
    }

    async fn create_commit(&self, commit: &NewCommit) -> Result<PushResult, OperationError> {
        match self.try_commit(commit).await {
            Err(error) => self.git.classify_rejection(commit, error).await,
            result => result,
        }
    }

    async fn delete_branch(&self, branch: &Branch) -> Result<(), OperationError> {
        self.git.delete_branch(branch).await
    }
}
