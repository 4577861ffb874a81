//! Collects the inputs of preflight: the candidate objects, the live objects and the project rules.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, future::join_all, stream};
use serde_json::Value;
use tokio::sync::OnceCell;

use super::{
    Engine,
    branch::{BranchJob, EditBase},
    client_factory::{ClientFactory, get_connection_id},
    write_budget::RATE_LIMITED_MESSAGE,
};
use crate::{
    clients::{
        argocd::{ArgoCd, Refresh},
        git::{CommitBase, NewCommit, PushResult, Revision},
    },
    domain::{
        preflight,
        preflight::{
            LookupResult, PreflightInput, source_revisions,
            source_revisions::{RevisionPlan, SourceRevision},
        },
        rate_limit::{WRITES_PER_TREE, WriteCost},
    },
    edit,
    edit::EditResult,
    model::{
        AppSource, AppUpdate, Application, Branch, BranchId, CommitId, EnvName, OperationError,
        PROMOTION_TRAILER, Part, Preflight, RenderedObjects, State, compute_fingerprint,
    },
};

/// Bounds memory use: each check holds three copies of an application's manifests.
const MAX_CONCURRENT_APPLICATIONS: usize = 4;

/// A Git update that is computed but not yet written.
pub(super) struct PlannedUpdate<'a> {
    job: BranchJob<'a>,
    base: EditBase,
    edited: EditResult,
    /// The preview commit that Argo CD renders instead of the real one.
    preview_commit: OnceCell<Result<CommitId, OperationError>>,
}

impl<'a> PlannedUpdate<'a> {
    pub fn new(job: BranchJob<'a>, base: EditBase, edited: EditResult) -> Self {
        // Drop the rendered manifests: `edited` already contains them.
        Self {
            job: BranchJob { rendered: None, ..job },
            base,
            edited,
            preview_commit: OnceCell::new(),
        }
    }

    /// The commit whose tree the edits are applied to.
    fn get_source_commit(&self) -> Option<&CommitId> {
        self.base.tree_source.as_ref().or(self.base.commit_base.parent())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum PreflightPurpose {
    /// Read-only, so edits that Argo CD would have to render are not previewed.
    Diff,
    Promotion {
        is_rollback: bool,
    },
}

pub(super) struct PreflightContext<'a> {
    pub engine: &'a Engine,
    pub clients: &'a ClientFactory<'a>,
    pub environment: &'a EnvName,
    pub state: &'a State,
    pub planned_updates: &'a [PlannedUpdate<'a>],
    pub purpose: PreflightPurpose,
}

/// Propagates a transient error for retry. A terminal error is reported as "not checked".
fn to_lookup_result<T>(
    result: Result<T, OperationError>,
) -> Result<LookupResult<T>, OperationError> {
    match result {
        Err(error) if error.is_transient() => Err(error),
        result => Ok(result.map_err(|error| error.message)),
    }
}

impl PreflightContext<'_> {
    /// Returns one report for each application of `parts`.
    pub async fn run(&self, parts: &[Part<'_>]) -> Result<Vec<Preflight>, OperationError> {
        let mut checks = Vec::new();
        let mut previewed = BTreeSet::new();
        for part in parts {
            let mechanisms = &*part.mechanisms;
            let mut apps = Vec::new();
            for update in &mechanisms.app_updates {
                let app =
                    self.clients.get_application(self.environment, update, Refresh::No).await?;
                let revision_plan = source_revisions::plan_revisions(
                    self.environment,
                    mechanisms,
                    self.state,
                    update,
                    &app,
                )?;
                apps.push((update, app, revision_plan));
            }
            let is_referenced = |id: SourceRevision| {
                apps.iter().any(|(.., revision_plan)| revision_plan.sources.contains(&id))
            };
            let updates = mechanisms.group_updates_by_branch();
            let unreferenced = updates
                .iter()
                .filter(|update| !is_referenced(SourceRevision::Branch(update.to_branch_id())));
            let unreferenced: Vec<_> = unreferenced
                .map(|u| format!("{} of {}, which no source is known to read", u.branch, u.repo))
                .collect();
            for (update, app, mut revision_plan) in apps {
                revision_plan.unpreviewed.extend_from_slice(&unreferenced);
                if self.purpose != PreflightPurpose::Diff
                    && self.get_plain_objects(&app, &revision_plan).is_none()
                {
                    previewed.extend(revision_plan.iter_branches().cloned());
                }
                checks.push(self.check_application(update, app, revision_plan));
            }
        }
        self.reserve_preview_writes(&previewed).await?;
        stream::iter(checks).buffered(MAX_CONCURRENT_APPLICATIONS).try_collect().await
    }

    /// Reserves the writes for all `branches` at once. Otherwise each retry would consume, for the
    /// first branch, the budget that the second is waiting for.
    async fn reserve_preview_writes(
        &self,
        branches: &BTreeSet<BranchId>,
    ) -> Result<(), OperationError> {
        let mut by_connection = BTreeMap::new();
        for PlannedUpdate { job, edited, .. } in
            branches.iter().map(|branch| self.get_planned_update(branch))
        {
            let connection = self
                .clients
                .find_git_connection(job.namespace, job.update.repo)
                .map(get_connection_id);
            if !edited.changes.is_empty() {
                by_connection.entry(connection).or_insert((job, 0)).1 += WRITES_PER_TREE;
            }
        }
        let for_rollback = self.purpose == PreflightPurpose::Promotion { is_rollback: true };
        for (job, count) in by_connection.into_values() {
            let write_cost = WriteCost { count, is_rollback: for_rollback };
            if let Some(retry_at) =
                self.engine.reserve_writes(self.clients, job, write_cost).await?
            {
                return Err(OperationError::rate_limited(
                    RATE_LIMITED_MESSAGE,
                    self.engine.now().duration_until(retry_at),
                ));
            }
        }
        Ok(())
    }

    /// Returns the objects of a rendered branch, which can be read without a preview commit.
    fn get_plain_objects(
        &self,
        app: &Application,
        revision_plan: &RevisionPlan,
    ) -> Option<Vec<Value>> {
        let ([SourceRevision::Branch(branch)], [source]) =
            (&revision_plan.sources[..], app.get_sources())
        else {
            return None;
        };
        let planned = Some(self.get_planned_update(branch))
            .filter(|planned| planned.job.update.is_rendered())?;
        let mut files = planned.base.files.clone();
        edit::overlay_changes(&mut files, &planned.edited.changes);
        source_revisions::parse_plain_manifests(AppSource(source), &files)
    }

    async fn check_application(
        &self,
        update: &AppUpdate,
        app: Application,
        mut revision_plan: RevisionPlan,
    ) -> Result<Preflight, OperationError> {
        let argocd = self.clients.get_argocd_for_app(self.environment, update).await?;
        let name = app.get_name();
        let actions = if revision_plan.is_patched { &["sync", "update"][..] } else { &["sync"] };
        let (candidate, live, project, permission_results) = tokio::join!(
            self.render_candidate(&argocd, &app, &mut revision_plan),
            argocd.list_managed_objects(&name),
            argocd.get_project_rules(app.get_project()),
            join_all(actions.iter().map(|action| argocd.check_permission(action, &app))),
        );
        let permissions = actions
            .iter()
            .zip(permission_results)
            .map(|(action, is_allowed)| Ok((*action, to_lookup_result(is_allowed)?)));
        Ok(preflight::evaluate_preflight(PreflightInput {
            app: &app,
            update,
            candidate: to_lookup_result(candidate)?.unwrap_or_else(RenderedObjects::Unknown),
            unpreviewed: revision_plan.unpreviewed,
            live: to_lookup_result(live)?,
            project: to_lookup_result(project)?,
            permissions: permissions.collect::<Result<_, OperationError>>()?,
        }))
    }

    fn get_planned_update(&self, branch: &BranchId) -> &PlannedUpdate<'_> {
        let found = self
            .planned_updates
            .iter()
            .find(|planned| planned.job.update.to_branch_id() == *branch);
        found.expect("planned_updates covers every branch of the parts")
    }

    async fn render_candidate(
        &self,
        argocd: &ArgoCd,
        app: &Application,
        revision_plan: &mut RevisionPlan,
    ) -> Result<RenderedObjects, OperationError> {
        if let Some(objects) = self.get_plain_objects(app, revision_plan) {
            return Ok(RenderedObjects::Objects(objects));
        }
        let mut revisions = Vec::new();
        for source_revision in &revision_plan.sources {
            revisions.push(match source_revision {
                SourceRevision::Unchanged => None,
                SourceRevision::Revision(revision) => Some(revision.clone()),
                SourceRevision::Branch(branch) => Some(
                    self.resolve_preview_revision(
                        self.get_planned_update(branch),
                        &mut revision_plan.unpreviewed,
                    )
                    .await?,
                ),
            });
        }
        argocd.render_manifests(app, &revisions).await
    }

    async fn resolve_preview_revision(
        &self,
        planned: &PlannedUpdate<'_>,
        unpreviewed: &mut Vec<String>,
    ) -> Result<String, OperationError> {
        let edits = format!("the edits to {}", planned.job.describe_branch());
        match (planned.get_source_commit(), self.purpose) {
            (Some(source_commit), _) if planned.edited.changes.is_empty() => {
                Ok(source_commit.to_string())
            }
            (_, PreflightPurpose::Promotion { .. }) => {
                let preview =
                    planned.preview_commit.get_or_init(|| self.push_preview(planned)).await;
                let preview = preview
                    .clone()
                    .map_err(|error| error.with_context(format!("failed to preview {edits}")));
                Ok(preview?.to_string())
            }
            (source_commit, PreflightPurpose::Diff) => {
                let description =
                    format!("{edits}, which only a promotion can have Argo CD render");
                let source_commit =
                    source_commit.ok_or_else(|| OperationError::terminal(&description))?;
                unpreviewed.push(description);
                Ok(source_commit.to_string())
            }
        }
    }

    /// Argo CD renders only commits. The preview branch is never deleted or force-pushed, so the
    /// next preflight can always build on the result of a retry or a delayed push.
    async fn push_preview(&self, planned: &PlannedUpdate<'_>) -> Result<CommitId, OperationError> {
        let job = &planned.job;
        let repo = self.clients.get_repository(job.namespace, job.update.repo).await?;
        let branch = build_preview_branch(self.environment, job.update.branch);
        let tip =
            repo.read_files(&Revision::Branch(branch.clone()), &[]).await?.map(|tip| tip.commit);
        // The trailer prevents discovery from treating the commit as a release.
        let message = format!(
            "{}: preview {}\n\nNothing deploys this. Argo CD renders it for preflight.\n\n{PROMOTION_TRAILER}: none\n",
            self.environment,
            self.state.format_summary()
        );
        let source_commit = planned.get_source_commit().cloned();
        let commit_base = tip
            .clone()
            .map_or(CommitBase::NewBranch { parent: source_commit.clone() }, CommitBase::Head);
        let edits = planned.base.build_commit(&branch, planned.edited.changes.clone(), message);
        match (
            repo.create_commit(&NewCommit {
                base: commit_base,
                tree_source: source_commit,
                ..edits
            })
            .await?,
            tip,
        ) {
            (PushResult::Committed(commit), _) | (PushResult::Unchanged, Some(commit)) => {
                Ok(commit)
            }
            _ => {
                Err(OperationError::transient(format!("branch {branch} was updated concurrently")))
            }
        }
    }
}

fn build_preview_branch(environment: &EnvName, written: &Branch) -> Branch {
    let name = environment.to_string().replace(['.', '/'], "-");
    let id = compute_fingerprint(&(environment, written));
    format!("towpath/preflight-{name:.80}-{id}")
        .parse()
        .expect("environment names are valid in Git refs")
}
