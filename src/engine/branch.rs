//! Applies one Git update to its branch. Shared by promotion, `diff` and health assessment.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use futures::future::try_join_all;
use jiff::Timestamp;

use super::{Engine, client_factory::ClientFactory};
use crate::{
    clients::git::{Ancestry, CommitBase, NewCommit, RefQuery, Repository, Revision, Snapshot},
    domain::change_trailer::ChangeTrailer,
    edit,
    edit::{
        EditInputs, EditResult, bookkeeper,
        bookkeeper::{Plan, PullRequestBranch, RenderedManifests},
        terraform,
    },
    model::{
        Artifact, Branch, BranchUpdate, BranchWrite, Chart, CommitId, Entry, FileChanges, Files,
        Mechanisms, Name, OperationError, PinMode, PromotionRun, RepoPath, State, WrittenBranch,
    },
    render,
};

/// Maximum number of source references followed from a rendered commit to its source.
const MAX_SOURCE_HOPS: usize = 5;

/// Limit on additional paths read because a kustomization references them.
const MAX_REFERENCED_PATHS: usize = 1000;

/// One Git update, for one state.
pub(super) struct BranchJob<'a> {
    pub namespace: &'a Name,
    pub update: BranchUpdate<'a>,
    pub state: &'a State,
    pub pin: PinMode,
    /// Set by [`Self::render_manifests`] or [`Self::load`].
    pub rendered: Option<RenderedManifests>,
}

/// Snapshot of the branch, with the files that edits are applied to.
#[derive(Clone)]
pub(super) struct EditBase {
    pub commit_base: CommitBase,
    /// The commit whose tree replaces the branch's.
    pub tree_source: Option<CommitId>,
    pub files: Files,
}

impl EditBase {
    pub fn head(&self) -> Option<&CommitId> {
        match &self.commit_base {
            CommitBase::Head(head) => Some(head),
            CommitBase::NewBranch { .. } => None,
        }
    }

    /// `message` must end with its trailers.
    pub fn build_commit(
        &self,
        branch: &Branch,
        changes: FileChanges,
        message: String,
    ) -> NewCommit {
        let is_executable = |path: &&RepoPath| {
            matches!(self.files.get(path), Some(Entry::File { executable: true, .. }))
        };
        let effective_changes = (changes.iter())
            .map(|(path, contents)| (path, contents.as_ref()))
            .filter(|&(path, new)| {
                !matches!(self.files.get(path), Some(Entry::File { contents, .. }) if Some(contents) == new)
            });
        let trailer = ChangeTrailer::new(effective_changes, self.tree_source.clone());
        NewCommit {
            branch: branch.clone(),
            base: self.commit_base.clone(),
            tree_source: self.tree_source.clone(),
            executables: changes.keys().filter(is_executable).cloned().collect(),
            changes,
            message: format!("{}\n{trailer}\n", message.trim_end()),
        }
    }
}

impl<'a> BranchJob<'a> {
    /// `mechanisms` must have no unexpanded instances: those of a part, a stage or all parts.
    pub fn list_all(
        namespace: &'a Name,
        mechanisms: &'a Mechanisms,
        state: &'a State,
    ) -> Vec<Self> {
        let job = |update| Self {
            namespace,
            update,
            state,
            pin: mechanisms.get_pin_mode(),
            rendered: None,
        };
        mechanisms.group_updates_by_branch().into_iter().map(job).collect()
    }

    /// The next pending update of `run`, without its rendered manifests.
    pub fn from_run(run: &'a PromotionRun) -> Self {
        let namespace = &run.promotion.environment.namespace;
        let state = &run.promotion.state;
        Self::list_all(namespace, &run.mechanisms, state).swap_remove(run.branch_writes.len())
    }

    /// The next pending update of `run`, with the manifests that `PreparePromotion` rendered.
    pub async fn load(engine: &Engine, run: &'a PromotionRun) -> Result<Self, OperationError> {
        let mut job = Self::from_run(run);
        if let Some(update) = run.get_rendered_update() {
            let expired_error =
                || OperationError::terminal("the rendered manifests have expired; promote again");
            job.rendered =
                Some(engine.store.get_blob(&update.blob).await?.ok_or_else(expired_error)?);
        }
        Ok(job)
    }

    /// The revision that supplies the tree, or `None` if the written branch does.
    fn get_source_revision(&self) -> Option<Revision> {
        let commit = self.state.find_commit(self.update.repo).map(|commit| commit.id.clone());
        commit.map(Revision::Commit).or(self
            .update
            .get_read_branch()
            .cloned()
            .map(Revision::Branch))
    }

    pub fn is_in_place(&self) -> bool {
        self.get_source_revision().is_none() && !self.update.is_rendered()
    }

    pub fn describe_branch(&self) -> String {
        format!("{} ({})", self.update.repo, self.update.branch)
    }

    /// Reads the branch for `jobs`, which includes `self`. Multiple jobs must all be in-place.
    pub async fn read_base(
        &self,
        repo: &dyn Repository,
        jobs: &[&BranchJob<'_>],
    ) -> Result<EditBase, OperationError> {
        let mut requested_paths: BTreeSet<_> =
            jobs.iter().flat_map(|job| edit::list_required_paths(&job.update)).collect();
        let mut base = self.read_paths(repo, &Vec::from_iter(requested_paths.clone())).await?;
        let Some(commit) =
            base.tree_source.as_ref().or(base.commit_base.parent()).cloned().map(Revision::Commit)
        else {
            return Ok(base);
        };
        let limit = requested_paths.len() + MAX_REFERENCED_PATHS;
        loop {
            let referenced_paths =
                jobs.iter().flat_map(|job| edit::list_additional_paths(&job.update, &base.files));
            let referenced_paths: Vec<_> =
                referenced_paths.filter(|path| requested_paths.insert(path.clone())).collect();
            if referenced_paths.is_empty() || requested_paths.len() > limit {
                return Ok(base);
            }
            base.files.extend(read_source(repo, &commit, &referenced_paths).await?.files);
        }
    }

    /// Writing a commit's tree to its own source branch would revert all later commits. `apply`
    /// rejects that, but cannot resolve the default branch, which is also the source of tags.
    async fn reject_source_branch(&self, repo: &dyn Repository) -> Result<(), OperationError> {
        let Some(commit) = self.state.find_commit(self.update.repo) else { return Ok(()) };
        let ref_query = RefQuery { default_branch: true, ..RefQuery::default() };
        let source_branch = match &commit.branch {
            Some(branch) => Some(branch.clone()),
            None => repo.list_refs(&ref_query).await?.default_branch,
        };
        match source_branch.as_ref() == Some(self.update.branch) {
            true => Err(OperationError::terminal(format!(
                "the pipeline subscribes to branch {}, so writing it would undo later work; set another writeBranch",
                self.update.branch
            ))),
            false => Ok(()),
        }
    }

    async fn read_paths(
        &self,
        repo: &dyn Repository,
        paths: &[RepoPath],
    ) -> Result<EditBase, OperationError> {
        self.reject_source_branch(repo).await?;
        let branch = Revision::Branch(self.update.branch.clone());
        let to_commit_base = |head: Option<Snapshot>, parent| match head {
            Some(head) => CommitBase::Head(head.commit),
            None => CommitBase::NewBranch { parent },
        };
        if self.update.is_rendered() {
            let head = repo.read_files(&branch, &[]).await?;
            let files = match &head {
                Some(head) => repo.read_tree(&head.commit).await?,
                None => Files::new(),
            };
            return Ok(EditBase {
                commit_base: to_commit_base(head, None),
                tree_source: None,
                files,
            });
        }
        if let Some(source) = self.get_source_revision() {
            let (head, Snapshot { commit, files }) =
                tokio::try_join!(repo.read_files(&branch, &[]), read_source(repo, &source, paths))?;
            return Ok(EditBase {
                commit_base: to_commit_base(head, Some(commit.clone())),
                tree_source: Some(commit),
                files,
            });
        }
        Ok(match repo.read_files(&branch, paths).await? {
            Some(head) => EditBase {
                commit_base: CommitBase::Head(head.commit),
                tree_source: None,
                files: head.files,
            },
            None => {
                let Snapshot { commit, files } =
                    read_source(repo, &Revision::DefaultBranch, paths).await?;
                EditBase {
                    commit_base: CommitBase::NewBranch { parent: Some(commit) },
                    tree_source: None,
                    files,
                }
            }
        })
    }

    pub async fn apply_edits(
        &self,
        clients: &ClientFactory<'_>,
        base: &EditBase,
        now: Timestamp,
    ) -> Result<EditResult, OperationError> {
        if let Some(rendered) = &self.rendered {
            let edited =
                rendered.compute_changes(self.state, self.pin, base.head().map(|_| &base.files))?;
            if edited.values.is_empty()
                && self.state.find_commit(self.update.repo).is_none()
                && !self.state.images.is_empty()
            {
                let images: Vec<_> =
                    self.state.images.iter().map(|image| image.repo_url.to_string()).collect();
                return Err(OperationError::terminal(format!(
                    "no container in the rendered manifests uses {}; reference the image in a container",
                    images.join(" or ")
                )));
            }
            return Ok(edited);
        }
        let archives = self.fetch_chart_archives(clients, base).await?;
        let inputs = EditInputs { state: self.state, pin: self.pin, archives: &archives, now };
        edit::apply_edits(&self.update, &inputs, &base.files)
    }

    /// Fetches the vendored charts that the repository lacks at the state's version.
    pub async fn fetch_chart_archives(
        &self,
        clients: &ClientFactory<'_>,
        base: &EditBase,
    ) -> Result<Vec<(Chart, Bytes)>, OperationError> {
        let fetch = async |chart: Chart| {
            clients
                .fetch_chart_archive(self.namespace, &chart)
                .await
                .map(|archive| (chart, archive))
        };
        try_join_all(
            edit::list_required_archives(&self.update, self.state, &base.files)
                .into_iter()
                .map(fetch),
        )
        .await
    }

    /// Reads the branch and computes the edits of this job only.
    pub async fn compute_edits(
        &self,
        clients: &ClientFactory<'_>,
        repo: &dyn Repository,
        now: Timestamp,
    ) -> Result<(EditBase, EditResult), OperationError> {
        let base = self.read_base(repo, &[self]).await?;
        let edited = self.apply_edits(clients, &base, now).await?;
        self.check_modules(clients).await?;
        Ok((base, edited))
    }

    /// Like [`Self::is_intact_in_descendant`], but returns false on a terminal error, because
    /// `commit` may belong to another repository.
    pub async fn is_preserved_by(
        &self,
        repo: &dyn Repository,
        branch_write: &BranchWrite,
        commit: &CommitId,
        now: Timestamp,
    ) -> Result<bool, OperationError> {
        match self.is_intact_in_descendant(repo, branch_write, commit, now).await {
            Err(error) if !error.is_transient() => Ok(false),
            result => result,
        }
    }

    /// Validates each module's inputs against its schema at the state's commit.
    async fn check_modules(&self, clients: &ClientFactory<'_>) -> Result<(), OperationError> {
        let mut files_by_module = BTreeMap::new();
        let mut violations = Vec::new();
        for module in self.update.iter_modules().collect::<Vec<_>>() {
            let url = &module.source.repo;
            let paths = terraform::get_module_paths(module)?;
            let commit =
                self.state.find_commit(url).expect("apply_edits already required this commit");
            let version = Artifact::Commit(commit.clone()).get_version().to_owned();
            let location = format!("module {} of {} at {version}", module.name, module.file);
            let key = (url, paths.clone());
            if !files_by_module.contains_key(&key) {
                let repo = clients.get_repository(self.namespace, url).await?;
                let snapshot =
                    read_source(&*repo, &Revision::Commit(commit.id.clone()), &paths).await;
                files_by_module
                    .insert(key.clone(), snapshot.map_err(|error| error.with_context(url))?.files);
            }
            let result = terraform::check_inputs(module, &files_by_module[&key]);
            violations.extend(result.err().map(|error| error.with_context(location).message));
        }
        if violations.is_empty() {
            Ok(())
        } else {
            Err(OperationError::terminal(violations.join(" | ")))
        }
    }

    /// Renders the manifests if the update is rendered. Returns the Bookfile's pull request mode.
    pub async fn render_manifests(
        &mut self,
        engine: &Engine,
        repo: &dyn Repository,
    ) -> Result<Option<PullRequestBranch>, OperationError> {
        if !self.update.is_rendered() {
            return Ok(None);
        }
        let source = self.get_source_revision().unwrap_or(Revision::DefaultBranch);
        let mut commit = read_source(repo, &source, &[]).await?.commit;
        for _ in 0..MAX_SOURCE_HOPS {
            let files = repo.read_tree(&commit).await?;
            if let Some(original) = bookkeeper::read_source_commit(&files)? {
                commit = original;
                continue;
            }
            let plan = Plan::for_branch(&files, self.update.branch)?;
            let output = engine.renderer.render(render::RenderJob::new(&plan, files)).await?;
            let rendered = self.rendered.insert(RenderedManifests::new(&plan, output, commit)?);
            if self.update.uses_sync_waves() {
                rendered.annotate_waves()?;
            }
            return Ok(plan.pull_requests);
        }
        Err(OperationError::terminal(format!(
            "commit {commit} is rendered output, and no source commit was found within {MAX_SOURCE_HOPS} metadata references"
        )))
    }

    /// `rendered` lists the output directories, if the update is rendered.
    pub fn to_branch_write(&self, commit: CommitId, rendered: Option<&[RepoPath]>) -> BranchWrite {
        let repo = self.update.repo.clone();
        let branch = self.update.branch.clone();
        let owned_directories = match rendered {
            Some(directories) => directories.to_vec(),
            None if self.is_in_place() => Vec::new(),
            None => vec![RepoPath::root()],
        };
        BranchWrite { written: WrittenBranch { repo, branch, commit }, owned_directories }
    }

    /// Whether `other_commit` preserves `branch_write`: its owned directories are unchanged or,
    /// for in-place edits, reapplying the edits changes nothing.
    pub async fn is_intact_in(
        &self,
        repo: &dyn Repository,
        branch_write: &BranchWrite,
        other_commit: &CommitId,
        now: Timestamp,
    ) -> Result<bool, OperationError> {
        if !branch_write.owned_directories.is_empty() {
            let changed =
                repo.list_changed_paths(&branch_write.written.commit, other_commit).await?;
            return Ok(!changed.iter().any(|path| {
                branch_write.owned_directories.iter().any(|directory| directory.contains(path))
            }));
        }
        let reapplied = self.reapply_edits(repo, other_commit, now).await?;
        Ok(reapplied.is_ok_and(|edited| edited.changes.is_empty()))
    }

    /// Applies the edits to the files of `commit`. The outer error is a failure to read them.
    pub async fn reapply_edits(
        &self,
        repo: &dyn Repository,
        commit: &CommitId,
        now: Timestamp,
    ) -> Result<Result<EditResult, OperationError>, OperationError> {
        let revision = Revision::Commit(commit.clone());
        let files =
            read_source(repo, &revision, &edit::list_required_paths(&self.update)).await?.files;
        let inputs = EditInputs { state: self.state, pin: self.pin, archives: &[], now };
        Ok(edit::apply_edits(&self.update, &inputs, &files))
    }

    /// Whether `descendant` descends from `branch_write` and preserves it. Ancestry alone is
    /// insufficient, because a revert is also a descendant.
    pub async fn is_intact_in_descendant(
        &self,
        repo: &dyn Repository,
        branch_write: &BranchWrite,
        descendant: &CommitId,
        now: Timestamp,
    ) -> Result<bool, OperationError> {
        let is_descendant =
            repo.list_commits_since(Some(&branch_write.written.commit), descendant).await?
                != Ancestry::Unrelated;
        Ok(is_descendant && self.is_intact_in(repo, branch_write, descendant, now).await?)
    }
}

/// Reads a revision that must exist.
pub(super) async fn read_source(
    repo: &dyn Repository,
    revision: &Revision,
    paths: &[RepoPath],
) -> Result<Snapshot, OperationError> {
    repo.read_files(revision, paths).await?.ok_or_else(|| {
        OperationError::terminal(match revision {
            Revision::Branch(branch) => {
                format!("there is no branch {branch}; push it or correct readBranch")
            }
            Revision::Commit(commit) => format!("there is no commit {commit}"),
            Revision::DefaultBranch => {
                "the repository is empty; push the manifests first".to_owned()
            }
        })
    })
}

/// Builds the `BranchWrite` for the pending update of `run`, given the `commit` that contains it.
pub(super) fn build_branch_write(run: &PromotionRun, commit: CommitId) -> BranchWrite {
    BranchJob::from_run(run).to_branch_write(
        commit,
        run.get_rendered_update().map(|rendered| &rendered.directories[..]),
    )
}
