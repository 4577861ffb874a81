//! The traits that the engine requires of a Git host.

use std::collections::BTreeMap;

use async_trait::async_trait;

use crate::model::{
    Branch, CommitId, FileChanges, Files, OperationError, PullRequestLink, RepoPath,
};

#[async_trait]
pub trait Repository: Send + Sync {
    /// Lists the refs that match `query`. Returns all of them or an error, never a partial list.
    async fn list_refs(&self, query: &RefQuery) -> Result<Refs, OperationError>;

    /// Reads `paths` from one commit. `None` means that the branch does not exist; a commit that
    /// does not exist is a terminal error.
    async fn read_files(
        &self,
        revision: &Revision,
        paths: &[RepoPath],
    ) -> Result<Option<Snapshot>, OperationError>;

    /// Every file, symlink and submodule of a commit, for rendering.
    async fn read_tree(&self, commit: &CommitId) -> Result<Files, OperationError>;

    /// Lists the commits reachable from `head` but not `base`; with no `base`, the latest ones.
    async fn list_commits_since(
        &self,
        base: Option<&CommitId>,
        head: &CommitId,
    ) -> Result<Ancestry, OperationError>;

    /// Returns the first parent of `commit`.
    async fn get_parent(&self, commit: &CommitId) -> Result<Option<CommitId>, OperationError>;

    /// Every path whose content or mode differs between two commits. A rename gives both names.
    async fn list_changed_paths(
        &self,
        from: &CommitId,
        to: &CommitId,
    ) -> Result<Vec<String>, OperationError>;

    /// Creates one commit and moves the branch to it by compare-and-set. It never force-pushes.
    ///
    /// After a terminal error, such as a protected branch, nothing was written. After a transient
    /// error, the commit may have been applied or may still be applied.
    async fn create_commit(&self, commit: &NewCommit) -> Result<PushResult, OperationError>;

    /// Deletes a pull request's branch. Succeeds if the branch does not exist.
    async fn delete_branch(&self, branch: &Branch) -> Result<(), OperationError>;
}

#[derive(Debug, Clone, Default)]
pub struct RefQuery {
    pub default_branch: bool,
    pub branches: Vec<Branch>,
    pub tags: bool,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Refs {
    /// Its head is in `branches`. None in an empty repository.
    pub default_branch: Option<Branch>,
    /// The requested branches that exist.
    pub branches: BTreeMap<Branch, CommitId>,
    /// By short name, with annotated tags peeled to their commits.
    pub tags: BTreeMap<String, CommitId>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Revision {
    DefaultBranch,
    Branch(Branch),
    Commit(CommitId),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Snapshot {
    pub commit: CommitId,
    pub files: Files,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Ancestry {
    /// `head` is `base` or descends from it.
    Descendant {
        /// Newest first.
        commits: Vec<LogEntry>,
        /// False if there were too many to list them all.
        is_complete: bool,
    },
    /// `head` does not contain `base`, or `base` no longer exists.
    Unrelated,
}

#[derive(Debug, Clone, PartialEq)]
pub struct LogEntry {
    pub id: CommitId,
    pub parents: Vec<CommitId>,
    pub message: String,
}

#[derive(Debug, Clone, PartialEq)]
pub struct NewCommit {
    pub branch: Branch,
    pub base: CommitBase,
    /// The commit whose tree `changes` apply to. None means the parent's, or an empty tree.
    pub tree_source: Option<CommitId>,
    pub changes: FileChanges,
    /// The paths in `changes` that are executable, for a host that would otherwise reset the mode.
    pub executables: Vec<RepoPath>,
    /// A subject, a blank line and a body.
    pub message: String,
}

#[derive(Debug, Clone, PartialEq)]
pub enum CommitBase {
    /// The branch must still be at this commit, which becomes the parent.
    Head(CommitId),
    /// The branch must not exist yet.
    NewBranch { parent: Option<CommitId> },
}

impl CommitBase {
    /// The commit that the branch must point to, or `None` if the branch must not exist.
    pub fn expected_head(&self) -> Option<&CommitId> {
        match self {
            Self::Head(head) => Some(head),
            Self::NewBranch { .. } => None,
        }
    }

    pub fn parent(&self) -> Option<&CommitId> {
        match self {
            Self::Head(head) => Some(head),
            Self::NewBranch { parent } => parent.as_ref(),
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum PushResult {
    Committed(CommitId),
    /// With `tree_source`: the resulting tree equals the head's tree, so no commit was created.
    Unchanged,
    /// The branch head does not match `base`, and nothing was written.
    BranchMoved,
}

/// Pull requests on GitHub, Gitea or GitLab.
#[async_trait]
pub trait Forge: Send + Sync {
    /// The newest pull request from `head` into `base`, open or not.
    async fn find_pull_request(
        &self,
        head: &Branch,
        base: &Branch,
    ) -> Result<Option<PullRequest>, OperationError>;

    /// Opens a pull request, or returns the existing open one for the same head and base.
    async fn open_pull_request(
        &self,
        request: &NewPullRequest,
    ) -> Result<PullRequest, OperationError>;

    async fn get_pull_request(&self, number: u64) -> Result<PullRequest, OperationError>;

    /// Closes the pull request and returns its state, which is `Merged` if it was merged first.
    async fn close_pull_request(&self, number: u64) -> Result<PullRequest, OperationError>;

    /// Posts the Markdown `body` on a pull request, open or not, unless it already has that comment.
    async fn add_comment(&self, number: u64, body: &str) -> Result<(), OperationError>;
}

#[derive(Debug, Clone, PartialEq)]
pub struct NewPullRequest {
    pub head: Branch,
    pub base: Branch,
    pub title: String,
    /// Markdown.
    pub body: String,
}

#[derive(Debug, Clone, PartialEq)]
pub struct PullRequest {
    pub number: u64,
    /// The URL of its web page.
    pub url: String,
    pub state: PullRequestState,
    /// The name of the account that merged it, if the host reports one.
    pub merged_by: Option<String>,
    /// Whether the host reports a conflict with the base branch. Hosts compute this asynchronously.
    /// Until then, GitHub and GitLab report none, and Gitea reports one.
    pub may_conflict: bool,
}

impl PullRequest {
    pub fn to_link(&self) -> PullRequestLink {
        PullRequestLink {
            number: self.number,
            url: self.url.clone(),
            merged_by: self.merged_by.clone(),
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum PullRequestState {
    Open,
    /// With the base branch's commit that holds the change, after a merge, squash or rebase.
    Merged(CommitId),
    Closed,
}
