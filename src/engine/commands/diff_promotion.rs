//! `diff --promotion`: what a promotion's commits changed, read back from Git.

use super::{
    context::CommandContext,
    error::{CommandError, reject_command},
    lookup,
};
use crate::{
    clients::git::{CommitBase, Repository, Revision},
    edit,
    engine::{
        branch::{BranchJob, EditBase, read_source},
        preview,
    },
    model::{
        BranchDiff, CommitId, Diff, Entry, EnvName, ErrorCode, FileDiff, Files, Name,
        OperationError, RepoPath, WrittenBranch,
    },
};

pub async fn run(
    context: &CommandContext<'_>,
    environment: &EnvName,
    name: &Name,
) -> Result<Diff, CommandError> {
    let record = context.load_record_as_promoter(environment).await?;
    let promotion = match record
        .iter_unfinished_promotions()
        .find(|unfinished| unfinished.metadata.name == *name)
    {
        Some(unfinished) => Some(unfinished.clone()),
        None => lookup::find_promotion(context, &environment.resolve_name(None, name)).await?,
    };
    let Some(promotion) = promotion.filter(|found| found.environment == *environment) else {
        return Err(reject_command(
            ErrorCode::NotFound,
            format!("{environment} has no promotion {name}"),
        ));
    };
    let clients = context.engine.load_clients().await?;
    let state = promotion.state;
    let all_mechanisms = record.spec.promotion_mechanisms.merge_all_parts();
    let jobs = BranchJob::list_all(&environment.namespace, &all_mechanisms, &state);
    let mut branches = Vec::new();
    for WrittenBranch { repo, branch, commit } in promotion.status.commits {
        let targets_branch =
            |job: &&BranchJob| *job.update.repo == repo && *job.update.branch == branch;
        let branch_jobs: Vec<_> = jobs.iter().filter(targets_branch).collect();
        let files = async {
            let repository = clients.get_repository(&environment.namespace, &repo).await?;
            diff_commit(&*repository, &commit, &branch_jobs).await
        };
        let files =
            files.await.map_err(|error| error.with_context(format!("{repo} ({branch})")))?;
        if !files.is_empty() {
            branches.push(BranchDiff { repo, branch, files });
        }
    }
    let preflight = promotion.status.preflight;
    Ok(Diff { state, branches, applications: Vec::new(), preflight, notes: Vec::new() })
}

/// An in-place commit may include other environments' files, which the caller must not see.
async fn diff_commit(
    repo: &dyn Repository,
    commit: &CommitId,
    branch_jobs: &[&BranchJob<'_>],
) -> Result<Vec<FileDiff>, OperationError> {
    let parent = repo.get_parent(commit).await?;
    let in_place_parent =
        parent.as_ref().filter(|_| branch_jobs.iter().all(|job| job.is_in_place()));
    let Some(parent) = in_place_parent else {
        let commit_base = parent.map_or(CommitBase::NewBranch { parent: None }, CommitBase::Head);
        let base = EditBase { commit_base, tree_source: Some(commit.clone()), files: Files::new() };
        return preview::diff_files(repo, &base, &Default::default()).await;
    };
    let changed = repo.list_changed_paths(parent, commit).await?;
    let paths: Vec<RepoPath> = (changed.iter().filter_map(|path| path.parse().ok()))
        .filter(|path| branch_jobs.iter().any(|job| edit::can_change(&job.update, path)))
        .collect();
    let [before, after] = [parent, commit].map(|id| Revision::Commit(id.clone()));
    let (before, mut after) =
        tokio::try_join!(read_source(repo, &before, &paths), read_source(repo, &after, &paths))?;
    let changes = paths.into_iter().map(|path| match after.files.remove(&path) {
        Some(Entry::File { contents, .. }) => (path, Some(contents)),
        _ => (path, None),
    });
    let base = EditBase {
        commit_base: CommitBase::Head(before.commit),
        tree_source: None,
        files: before.files,
    };
    preview::diff_files(repo, &base, &changes.collect()).await
}
