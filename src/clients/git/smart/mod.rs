//! The smart HTTP back end, for any Git host. It needs no `git` binary, clone or disk.
//!
//! Round trips dominate latency. Reading a branch that this client wrote last takes one, and the
//! next commit takes one more.

mod cache;
mod commit_builder;
mod history;
mod pack;
mod session;
#[cfg(test)]
mod tests;
mod transport;
mod trees;
mod wire;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, atomic::AtomicBool},
};

use async_trait::async_trait;

pub use self::{
    cache::Cache,
    pack::{MAX_UNPACKED_BYTES, build_unpack_limit_error},
    transport::Transport,
};
use self::{
    session::Session,
    wire::{ObjectFilter, PushReport},
};
use super::{
    Ancestry, NewCommit, PushResult, RefQuery, Refs, Repository, Revision, Snapshot,
    object::{Object, Oid},
};
use crate::model::{Branch, CommitId, Files, OperationError, RepoPath};

/// Every pull request has its own branch, so the number of cached heads must be bounded.
const MAX_CACHED_HEADS: usize = 1000;

pub struct SmartHttp {
    transport: Transport,
    cache: Arc<Cache>,
    /// Identifies this repository in `cache`.
    repository_index: usize,
    /// The head of each branch when it was last read or written.
    heads: Mutex<HashMap<Branch, Oid>>,
    /// Set if the server rejects requests for trees and blobs by ID.
    requires_full_fetch: AtomicBool,
}

impl SmartHttp {
    pub fn new(transport: Transport, cache: Arc<Cache>, repository_index: usize) -> Self {
        Self {
            transport,
            cache,
            repository_index,
            heads: Mutex::default(),
            requires_full_fetch: false.into(),
        }
    }

    fn cache_object(&self, object: &Object) {
        self.cache.insert(self.repository_index, object);
    }

    fn get_cached_object(&self, id: Oid) -> Option<Object> {
        self.cache.get(self.repository_index, id)
    }

    /// Returns the previously cached head.
    fn cache_head(&self, branch: Branch, head: Oid) -> Option<Oid> {
        let mut heads = self.heads.lock().unwrap();
        if heads.len() >= MAX_CACHED_HEADS {
            heads.clear();
        }
        heads.insert(branch, head)
    }

    async fn fetch_head(&self, branch: &Branch) -> Result<Option<CommitId>, OperationError> {
        let query = RefQuery { branches: vec![branch.clone()], ..RefQuery::default() };
        Ok(self.list_refs(&query).await?.branches.remove(branch))
    }

    /// Distinguishes a concurrent update from other rejections. Messages vary by host, so matching
    /// them is only a fast path: otherwise the branch head is fetched and compared.
    pub async fn classify_rejection(
        &self,
        new_commit: &NewCommit,
        rejection: OperationError,
    ) -> Result<PushResult, OperationError> {
        const CONFLICT_PATTERNS: [&str; 4] = [
            "but expected",
            "Expected branch to point to",
            "incorrect old value",
            "eference already exists",
        ];
        const REF_LOCKED_PATTERNS: [&str; 4] =
            [".lock': File exists", "failed to update ref", "failed to lock", "cannot be updated"];
        if rejection.is_transient() {
            return Err(rejection);
        }
        // A hook's output is arbitrary, and a name conflict with another branch is permanent.
        let is_permanent =
            ["declined", "cannot create"].iter().any(|pattern| rejection.message.contains(pattern));
        let matches_any = |patterns: &[&str]| {
            !is_permanent && patterns.iter().any(|pattern| rejection.message.contains(pattern))
        };
        if matches_any(&CONFLICT_PATTERNS) {
            return Ok(PushResult::BranchMoved);
        }
        match self.fetch_head(&new_commit.branch).await {
            Ok(head) if head.as_ref() != new_commit.base.expected_head() => {
                Ok(PushResult::BranchMoved)
            }
            Err(error) if error.is_transient() => Err(error),
            _ if matches_any(&REF_LOCKED_PATTERNS) => {
                Err(OperationError::transient(rejection.message))
            }
            _ => Err(rejection),
        }
    }

    async fn try_commit(&self, new_commit: &NewCommit) -> Result<PushResult, OperationError> {
        let Some((id, objects)) = Session::new(self).build_commit(new_commit).await? else {
            return Ok(PushResult::Unchanged);
        };
        let old_id = new_commit.base.expected_head().map_or(Ok(Oid::ZERO), Oid::try_from)?;
        self.push_branch(&new_commit.branch, old_id, id, &pack::encode_pack(&objects)).await?;
        objects.iter().for_each(|object| self.cache_object(object));
        self.cache_head(new_commit.branch.clone(), id);
        Ok(PushResult::Committed(id.into()))
    }

    async fn push_branch(
        &self,
        branch: &Branch,
        old_id: Oid,
        new_id: Oid,
        pack: &[u8],
    ) -> Result<(), OperationError> {
        const SERVER_ERROR_PATTERNS: [&str; 4] =
            ["unpacker error", "internal server error", "internal api", "no space left"];
        let PushReport::Rejected(reason) =
            self.transport.push(&format_ref_name(branch), old_id, new_id, pack).await?
        else {
            return Ok(());
        };
        let message = format!("the Git server rejected the push to {branch}: {reason}");
        match SERVER_ERROR_PATTERNS.iter().any(|pattern| reason.to_lowercase().contains(pattern)) {
            true => Err(OperationError::transient(message)),
            false => Err(OperationError::terminal(message)),
        }
    }
}

#[async_trait]
impl Repository for SmartHttp {
    async fn list_refs(&self, query: &RefQuery) -> Result<Refs, OperationError> {
        let mut prefixes: Vec<_> = query.branches.iter().map(format_ref_name).collect();
        prefixes.extend(query.default_branch.then(|| "HEAD".to_owned()));
        prefixes.extend(query.tags.then(|| "refs/tags/".to_owned()));
        if prefixes.is_empty() {
            return Ok(Refs::default());
        }
        let listing = self.transport.list_refs(&prefixes).await?;
        let head =
            listing.head.filter(|name| query.default_branch && listing.refs.contains_key(name));
        let default_branch: Option<Branch> = head.and_then(|name| name.parse().ok());
        let branches = query.branches.iter().chain(&default_branch).filter_map(|branch| {
            Some((branch.clone(), (*listing.refs.get(&format_ref_name(branch))?).into()))
        });
        let tags = listing.refs.iter().filter(|_| query.tags).filter_map(|(name, &id)| {
            Some((name.strip_prefix("refs/tags/")?.to_owned(), id.into()))
        });
        Ok(Refs { branches: branches.collect(), tags: tags.collect(), default_branch })
    }

    async fn read_files(
        &self,
        revision: &Revision,
        paths: &[RepoPath],
    ) -> Result<Option<Snapshot>, OperationError> {
        let resolved = match revision {
            Revision::Commit(id) => Some((None, id.clone())),
            Revision::Branch(branch) => {
                self.fetch_head(branch).await?.map(|id| (Some(branch.clone()), id))
            }
            Revision::DefaultBranch => {
                let query = RefQuery { default_branch: true, ..RefQuery::default() };
                self.list_refs(&query)
                    .await?
                    .branches
                    .pop_first()
                    .map(|(name, id)| (Some(name), id))
            }
        };
        let Some((branch, commit)) = resolved else {
            return Ok(None);
        };
        let id = Oid::try_from(&commit)?;
        let mut session = Session::new(self);
        if let Some(previous) = branch.and_then(|branch| self.cache_head(branch, id)) {
            session.prefetch_new_commits(previous, id).await?;
        }
        session.open_commits(&[id], ObjectFilter::RootTreeOnly).await?;
        Ok(Some(Snapshot { commit, files: session.read_files(id, paths).await? }))
    }

    async fn read_tree(&self, commit: &CommitId) -> Result<Files, OperationError> {
        let id = commit.try_into()?;
        let mut session = Session::new(self);
        session.fetch_snapshots(vec![id], ObjectFilter::Unfiltered).await?;
        session.read_all_files(id).await
    }

    async fn list_commits_since(
        &self,
        base: Option<&CommitId>,
        head: &CommitId,
    ) -> Result<Ancestry, OperationError> {
        Session::new(self)
            .get_ancestry(base.map(Oid::try_from).transpose()?, head.try_into()?)
            .await
    }

    async fn get_parent(&self, commit: &CommitId) -> Result<Option<CommitId>, OperationError> {
        let id = commit.try_into()?;
        let mut session = Session::new(self);
        session.open_commits(&[id], ObjectFilter::RootTreeOnly).await?;
        Ok(session.get_commit(id)?.parents.first().map(|&parent| parent.into()))
    }

    async fn list_changed_paths(
        &self,
        from: &CommitId,
        to: &CommitId,
    ) -> Result<Vec<String>, OperationError> {
        let from = from.try_into()?;
        let to = to.try_into()?;
        let mut session = Session::new(self);
        session.open_commits(&[from, to], ObjectFilter::RootTreeOnly).await?;
        session.list_changed_paths(from, to).await
    }

    async fn create_commit(&self, commit: &NewCommit) -> Result<PushResult, OperationError> {
        match self.try_commit(commit).await {
            Err(rejection) => self.classify_rejection(commit, rejection).await,
            result => result,
        }
    }

    async fn delete_branch(&self, branch: &Branch) -> Result<(), OperationError> {
        let Some(head) = self.fetch_head(branch).await? else {
            return Ok(());
        };
        let Err(rejection) = self.push_branch(branch, (&head).try_into()?, Oid::ZERO, &[]).await
        else {
            return Ok(());
        };
        match self.fetch_head(branch).await? {
            None => Ok(()),
            Some(current_head) if current_head == head => Err(rejection),
            Some(_) => Err(OperationError::transient(rejection.message)),
        }
    }
}

pub fn format_ref_name(branch: &Branch) -> String {
    format!("refs/heads/{branch}")
}
