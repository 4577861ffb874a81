//! Recognizes towpath's unmodified commits. Selecting one could cause a loop between pipelines.

use futures::{StreamExt, TryStreamExt, stream};

use crate::{
    clients::git::{LogEntry, Repository, Revision},
    domain::{change_trailer::ChangeTrailer, selection::is_promotion_commit},
    model::{Entry, OperationError, RepoPath},
};

/// Each commit costs requests. A longer range counts as a release, so that none is missed.
const MAX_VERIFIED_COMMITS: usize = 100;
const MAX_TRAILERS_PER_COMMIT: usize = 8;
const MAX_CONCURRENT_COMMITS: usize = 8;

/// Whether each of `commits` contains only changes that towpath wrote.
pub(super) async fn are_own_commits(
    repository: &dyn Repository,
    commits: &[LogEntry],
) -> Result<bool, OperationError> {
    if commits.len() > MAX_VERIFIED_COMMITS
        || !commits.iter().all(|commit| is_promotion_commit(&commit.message))
    {
        return Ok(false);
    }
    let checks: Vec<_> = commits.iter().map(|commit| is_own_commit(repository, commit)).collect();
    let results = stream::iter(checks).buffer_unordered(MAX_CONCURRENT_COMMITS);
    match results.try_all(std::future::ready).await {
        // The changes are too large to list, or a trailer's tree source does not exist.
        Err(error) if !error.is_transient() => Ok(false),
        result => result,
    }
}

async fn is_own_commit(
    repository: &dyn Repository,
    commit: &LogEntry,
) -> Result<bool, OperationError> {
    let Some(parent) = commit.parents.first() else { return Ok(false) };
    for trailer in ChangeTrailer::parse_all(&commit.message).take(MAX_TRAILERS_PER_COMMIT) {
        let base = trailer.tree_source.as_ref().unwrap_or(parent);
        let paths = repository.list_changed_paths(base, &commit.id).await?;
        if paths.len() == trailer.file_count
            && matches_trailer(repository, commit, &paths, &trailer).await?
        {
            return Ok(true);
        }
    }
    // The commit that creates a pull request's base branch is empty.
    Ok(repository.list_changed_paths(parent, &commit.id).await?.is_empty())
}

async fn matches_trailer(
    repository: &dyn Repository,
    commit: &LogEntry,
    paths: &[String],
    trailer: &ChangeTrailer,
) -> Result<bool, OperationError> {
    let paths: Vec<RepoPath> = paths.iter().filter_map(|path| path.parse().ok()).collect();
    let snapshot = repository.read_files(&Revision::Commit(commit.id.clone()), &paths).await?;
    let files = snapshot.map_or_default(|snapshot| snapshot.files);
    let changes = paths.iter().map(|path| match files.get(path) {
        Some(Entry::File { contents, .. }) => (path, Some(contents)),
        _ => (path, None),
    });
    Ok(ChangeTrailer::new(changes, trailer.tree_source.clone()) == *trailer)
}
