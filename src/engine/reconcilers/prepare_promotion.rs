//! `PreparePromotion`: renders and dry-runs every Git update of a promotion and runs preflight, so
//! that an invalid promotion fails before the first write and rendering never holds a branch lease.

use futures::{StreamExt, TryStreamExt, stream};

use super::{
    active_run::ActiveRun,
    commit_recovery::BranchHistory,
    outcome::{ReconcileResult, Requeue},
};
use crate::{
    clients::argocd::Refresh,
    domain::{checks, environment_update::EnvironmentUpdate, preflight},
    edit::{EditResult, bookkeeper::PullRequestBranch},
    engine::{
        Engine,
        branch::{BranchJob, EditBase},
        client_factory::ClientFactory,
        preflight::{PlannedUpdate, PreflightContext, PreflightPurpose},
    },
    manifest::admission::MAX_BRANCHES,
    model::{
        EnvName, EnvironmentRecord, InvalidValue, OperationError, PromotionRun, RenderedUpdate,
        Rollout,
    },
    store::Lease,
};

pub async fn run(engine: &Engine, lease: &Lease, name: &EnvName) -> ReconcileResult {
    let mut active_run = match ActiveRun::load(engine, lease, name).await? {
        Ok(active_run) => active_run,
        Err(requeue) => return Ok(requeue),
    };
    let mut update = active_run.begin_update();
    let run = active_run.run().clone();
    let preparer = Preparer { engine, clients: &active_run.clients, run: &run };
    match Box::pin(preparer.prepare_updates(&mut update)).await {
        Ok(()) => active_run.save(update).await.map(|()| Requeue::Idle),
        Err(error) => active_run.save_error(update, error).await,
    }
}

struct Preparer<'a> {
    engine: &'a Engine,
    clients: &'a ClientFactory<'a>,
    run: &'a PromotionRun,
}

struct DryRunResult<'a> {
    job: BranchJob<'a>,
    base: EditBase,
    edited: EditResult,
    pull_requests: Option<PullRequestBranch>,
}

/// Ends the promotion and sets a hold if a managed value was edited manually.
fn hold_on_drift(update: &mut EnvironmentUpdate, job: &BranchJob, edited: &EditResult) {
    if update.record.run.is_some() && job.is_in_place() && !job.update.requires_pull_request() {
        update.hold_on_drift(&job.update.to_branch_id(), &edited.values);
    }
}

impl Preparer<'_> {
    async fn prepare_updates(&self, update: &mut EnvironmentUpdate) -> Result<(), OperationError> {
        let run = self.run;
        let promotion = &self.run.promotion;
        let namespace = &promotion.environment.namespace;
        let state = &promotion.state;
        if promotion.status.stage.as_ref().is_some_and(|stage| stage.number == 1) {
            self.dry_run_all_stages(update).await?;
        }
        if run.rollout.as_ref().is_some_and(Rollout::is_stage_deferred) {
            self.check_applications().await?;
        }
        let mut rendered = Vec::new();
        let mut planned_updates = Vec::new();
        for (index, job) in
            BranchJob::list_all(namespace, &run.mechanisms, state).into_iter().enumerate()
        {
            if update.record.run.is_none() {
                break;
            }
            let DryRunResult { job, base, edited, pull_requests } =
                self.dry_run_job(job, &update.record).await?;
            hold_on_drift(update, &job, &edited);
            rendered.extend(self.store_rendered(index, &job, pull_requests).await?);
            if update.record.spec.preflight.is_some() {
                planned_updates.push(PlannedUpdate::new(job, base, edited));
            }
        }
        if update.record.run.is_none() {
            return Ok(());
        }
        if update.record.spec.preflight.is_some() {
            self.run_preflight(&planned_updates, update).await?;
        }
        if let Some(run) = &mut update.record.run {
            run.rendered = rendered;
        }
        update.advance_step();
        Ok(())
    }

    /// Defers rendered updates to their stage: rendering all of them would exceed one invocation.
    async fn dry_run_all_stages(
        &self,
        update: &mut EnvironmentUpdate,
    ) -> Result<(), OperationError> {
        let all_mechanisms = self.run.get_plan().merge_all_parts();
        let promotion = &self.run.promotion;
        let mut jobs = BranchJob::list_all(
            &promotion.environment.namespace,
            &all_mechanisms,
            &promotion.state,
        );
        jobs.retain(|job| !job.update.is_rendered());
        let dry_runs: Vec<_> =
            jobs.into_iter().map(|job| self.dry_run_job(job, &update.record)).collect();
        let dry_runs: Vec<_> = stream::iter(dry_runs).buffered(MAX_BRANCHES).try_collect().await?;
        dry_runs.iter().for_each(|dry_run| hold_on_drift(update, &dry_run.job, &dry_run.edited));
        Ok(())
    }

    /// Validates the applications of a single-part stage.
    async fn check_applications(&self) -> Result<(), OperationError> {
        let PromotionRun { promotion, mechanisms, .. } = self.run;
        for update in &mechanisms.app_updates {
            let app =
                self.clients.get_application(&promotion.environment, update, Refresh::No).await?;
            checks::plan_source_changes(
                &promotion.environment,
                mechanisms,
                &promotion.state,
                update,
                &app,
            )?;
        }
        Ok(())
    }

    async fn dry_run_job<'j>(
        &self,
        mut job: BranchJob<'j>,
        record: &EnvironmentRecord,
    ) -> Result<DryRunResult<'j>, OperationError> {
        let clients = self.clients;
        let location = job.describe_branch();
        let now = self.engine.now();
        let dry_run = async {
            let repo = clients.get_repository(job.namespace, job.update.repo).await?;
            let pull_requests = job.render_manifests(self.engine, &*repo).await?;
            let is_direct = self.run.promotion.status.direct;
            if !is_direct && (pull_requests.is_some() || job.update.requires_pull_request()) {
                clients.get_forge(job.namespace, job.update.repo).await?;
            }
            let (base, edited) = job.compute_edits(clients, &*repo, now).await?;
            BranchHistory::new(&*repo, base.head(), now)
                .require_fresh_head(record, &job.update)
                .await?;
            Ok(DryRunResult { job, base, edited, pull_requests })
        };
        dry_run.await.map_err(|error: OperationError| error.with_context(location))
    }

    async fn store_rendered(
        &self,
        index: usize,
        job: &BranchJob<'_>,
        pull_requests: Option<PullRequestBranch>,
    ) -> Result<Option<RenderedUpdate>, OperationError> {
        let Some(manifests) = &job.rendered else { return Ok(None) };
        let head = pull_requests.map(|kind| match kind {
            PullRequestBranch::Shared => format!("prs/bookkeeper/{}", job.update.branch).parse(),
            PullRequestBranch::Unique => {
                format!("prs/bookkeeper/{}-{index}", self.run.promotion.compute_stage_id()).parse()
            }
        });
        Ok(Some(RenderedUpdate {
            index,
            blob: self.engine.store.put_blob(manifests, self.engine.now()).await?,
            directories: manifests.list_directories(),
            pull_request_branch: head
                .transpose()
                .map_err(|error: InvalidValue| OperationError::terminal(error.0))?,
        }))
    }

    /// Stores the reports on the promotion whether or not preflight passes.
    async fn run_preflight(
        &self,
        planned_updates: &[PlannedUpdate<'_>],
        update: &mut EnvironmentUpdate,
    ) -> Result<(), OperationError> {
        let promotion = &self.run.promotion;
        let status = &self.run.promotion.status;
        let preflight_context = PreflightContext {
            engine: self.engine,
            clients: self.clients,
            environment: &promotion.environment,
            state: &promotion.state,
            planned_updates,
            purpose: PreflightPurpose::Promotion { is_rollback: status.rollback },
        };
        let reports = match preflight_context.run(&self.run.get_current_parts()).await {
            Ok(reports) => reports,
            // An override also applies when preflight itself fails to run.
            Err(error) if status.preflight_overridden => {
                let apps = self.run.mechanisms.app_updates.iter();
                apps.map(|app| {
                    preflight::build_skipped_report(
                        app.get_app_name(&promotion.environment),
                        &error,
                    )
                })
                .collect()
            }
            Err(error) => return Err(error.with_context("preflight")),
        };
        let result = preflight::check_reports(&reports);
        if let Some(promotion) = update.get_active_promotion() {
            promotion.status.preflight.extend(reports);
            preflight::truncate_reports(
                &mut promotion.status.preflight,
                preflight::MAX_STORED_BYTES,
            );
        }
        if status.preflight_overridden { Ok(()) } else { result }
    }
}
