//! Assesses the current state's health in one part of an environment: applications, then waits.

use futures::future::{join_all, try_join_all};
use jiff::Timestamp;

use super::PartApplications;
use crate::{
    clients::argocd::Refresh,
    domain::{health, health_transition::HealthTiming, sources::DeployTarget, waits},
    engine::{
        branch::BranchJob,
        client_factory::{ClientFactory, get_connection_id},
    },
    model::{
        AppSource, Application, BranchWrite, CommitId, CurrentState, EnvironmentRecord, Health,
        HealthCheckState, HealthStatus, ObservedApplication, OperationError, PartName,
        RevisionMode, WrittenBranch,
    },
};

pub struct PartAssessment {
    pub name: PartName,
    pub health: Health,
    pub timing: HealthTiming,
    pub check_state: HealthCheckState,
    pub observed: Vec<ObservedApplication>,
    pub error: Option<OperationError>,
    /// When the part's waits time out.
    pub deadline: Option<Timestamp>,
}

pub struct PartAssessor<'a> {
    clients: &'a ClientFactory<'a>,
    record: &'a EnvironmentRecord,
    current: &'a CurrentState,
    applications: &'a PartApplications<'a>,
    branch_writes: &'a [BranchWrite],
    previous_check_state: &'a HealthCheckState,
    now: Timestamp,
}

impl<'a> PartAssessor<'a> {
    /// Returns `None` if the current state is not deployed to the part.
    pub fn new(
        clients: &'a ClientFactory<'a>,
        record: &'a EnvironmentRecord,
        applications: &'a PartApplications<'a>,
        now: Timestamp,
    ) -> Option<Self> {
        let current = record.current.as_ref()?;
        let (branch_writes, previous_check_state) = match &applications.part.name {
            PartName::Whole => current
                .is_fully_written()
                .then_some((&current.branch_writes, &current.health_check))?,
            name => current
                .find_part(name)
                .map(|deployed_part| (&deployed_part.branch_writes, &deployed_part.health_check))?,
        };
        Some(Self {
            clients,
            record,
            current,
            applications,
            branch_writes,
            previous_check_state,
            now,
        })
    }

    pub async fn assess_health(self) -> PartAssessment {
        let mut apps = self.applications.get_all().await.to_vec();
        let mut assessment = PartAssessment {
            name: self.applications.part.name.clone(),
            health: Health::HEALTHY,
            timing: HealthTiming::default(),
            check_state: self.previous_check_state.clone(),
            observed: self.observe_applications(&apps, HealthStatus::Healthy),
            error: None,
            deadline: None,
        };
        if apps.is_empty() || self.is_still_healthy(&assessment) {
            return assessment;
        }
        if let Err(error) = self.check_applications(&mut apps, &mut assessment).await {
            // An unreadable object must not mask a Degraded application.
            let unknown = Health::with_issue(HealthStatus::Unknown, error.to_string());
            assessment.health = Health::aggregate([assessment.health, unknown]);
            assessment.error = Some(error);
        }
        assessment.observed = self.observe_applications(&apps, assessment.health.status);
        assessment.timing =
            HealthTiming::aggregate(apps.iter().flatten().map(HealthTiming::from_application));
        if assessment.name != PartName::Whole {
            assessment
                .health
                .issues
                .iter_mut()
                .for_each(|issue| *issue = format!("{}: {issue}", assessment.name));
        }
        assessment
    }

    /// Each stage's commit changes the revision of all earlier stages. Git is not queried for those
    /// while their application fingerprints are unchanged. The Argo CD poll uses the same rule.
    fn is_still_healthy(&self, assessment: &PartAssessment) -> bool {
        let was_healthy = self
            .current
            .find_part(&assessment.name)
            .is_some_and(|p| p.health == HealthStatus::Healthy);
        self.record.get_run_before_stage().is_some()
            && was_healthy
            && assessment.observed.len() == self.applications.updates().len()
            && assessment
                .observed
                .iter()
                .all(|observed| !observed.has_waits && self.record.applications.contains(observed))
    }

    fn observe_applications(
        &self,
        apps: &[Result<Application, OperationError>],
        status: HealthStatus,
    ) -> Vec<ObservedApplication> {
        let name = &self.record.name;
        // On a shared branch every commit changes the revision, so a healthy state ignores it.
        let shares_branch =
            self.branch_writes.iter().any(|branch_write| branch_write.owned_directories.is_empty());
        let counts_revision = status != HealthStatus::Healthy || !shares_branch;
        let revision_mode =
            if counts_revision { RevisionMode::Include } else { RevisionMode::Ignore };
        let waits = self.applications.part.resolve_waits(self.record.spec.get_waits());
        let pairs = self.applications.updates().iter().zip(apps).enumerate();
        let observed = pairs.filter_map(|(index, (update, app))| {
            let connection = self
                .clients
                .find_argocd_connection(&name.namespace, update.server.as_ref())
                .ok()?;
            Some(ObservedApplication {
                app: update.get_app_name(name),
                connection: get_connection_id(connection),
                includes_revision: counts_revision,
                fingerprint: app
                    .as_ref()
                    .ok()
                    .map(|app| app.to_summary().compute_fingerprint(revision_mode)),
                has_waits: waits.iter().any(|(app_index, _)| *app_index == index),
            })
        });
        observed.collect()
    }

    async fn check_applications(
        &self,
        apps: &mut [Result<Application, OperationError>],
        assessment: &mut PartAssessment,
    ) -> Result<(), OperationError> {
        let environment = &self.record.name;
        let updates = self.applications.updates();
        let state = &self.current.state;
        let pin = self.applications.part.mechanisms.get_pin_mode();
        // A refresh can be slow, so skip it if it would delay a queued promotion.
        let mut can_refresh =
            self.record.queue.is_empty() || self.record.get_run_between_stages().is_some();
        loop {
            let fetched_apps = apps.iter().cloned().collect::<Result<Vec<_>, _>>()?;
            let written = self.get_deployed_branches(&fetched_apps);
            let targets = updates.iter().map(|update| DeployTarget {
                environment,
                update,
                state,
                pin,
                written: &written,
            });
            let pairs: Vec<_> = fetched_apps.into_iter().zip(targets).collect();
            assessment.check_state.accepted = self.find_accepted_revisions(&pairs).await?;
            let app_health = health::assess_health(
                &pairs,
                &assessment.check_state.accepted,
                &self.current.promotion_id,
            );
            if app_health.stale_apps.is_empty() || !std::mem::take(&mut can_refresh) {
                assessment.health = app_health.health;
                if !app_health.is_applied {
                    assessment.check_state.unmet_since = None;
                    return Ok(());
                }
                let mut wait_health =
                    self.check_waits(&pairs, &assessment.check_state.accepted).await?;
                let timeout = self.record.spec.get_timeout();
                assessment.deadline = waits::apply_timeout(
                    &mut wait_health,
                    &mut assessment.check_state.unmet_since,
                    timeout,
                    self.now,
                );
                assessment.health = Health::aggregate([assessment.health.clone(), wait_health]);
                return Ok(());
            }
            let app_slots = updates.iter().zip(apps.iter_mut());
            let stale = app_slots.filter(|(update, _)| {
                app_health.stale_apps.contains(&update.get_app_name(environment))
            });
            let refreshes = stale.map(|(update, app)| async move {
                *app = self.applications.get(update, Refresh::Normal).await
            });
            join_all(refreshes.collect::<Vec<_>>()).await;
        }
    }

    /// Returns the written branches, except Terraform branches verified only by a reported check.
    fn get_deployed_branches(&self, apps: &[Application]) -> Vec<WrittenBranch> {
        let is_checked_externally = |written: &WrittenBranch| {
            let entries = self.applications.part.mechanisms.git_repo_updates.iter();
            let mut branch_entries =
                entries.filter(|e| e.repo_url == written.repo && e.write_branch == written.branch);
            let mut sources = apps.iter().flat_map(Application::get_sources).map(AppSource);
            !self.record.spec.get_checks().is_empty()
                && branch_entries.all(|entry| entry.terraform.is_some())
                && !sources.any(|source| {
                    source.get_git_repo().as_ref() == Some(&written.repo)
                        && (source.tracks_branch(&written.branch) || source.tracks_default_branch())
                })
        };
        let written = self.branch_writes.iter().map(|branch_write| branch_write.written.clone());
        written.filter(|written| !is_checked_externally(written)).collect()
    }

    async fn check_waits(
        &self,
        pairs: &[(Application, DeployTarget<'_>)],
        accepted: &[CommitId],
    ) -> Result<Health, OperationError> {
        let written = self.branch_writes.iter().map(|branch_write| &branch_write.written.commit);
        let promoted = self.current.state.commits.iter().map(|commit| &commit.id);
        let commits = &written.chain(promoted).chain(accepted).cloned().collect::<Vec<_>>();
        let mut checks = Vec::new();
        for (index, wait) in self.applications.part.resolve_waits(self.record.spec.get_waits()) {
            let (app, target) = &pairs[index];
            checks.push(async move {
                let wait = wait.map_err(|error| OperationError::terminal(error.0))?;
                let argocd =
                    self.clients.get_argocd_for_app(target.environment, target.update).await?;
                let object = argocd
                    .get_object(&app.get_name(), &wait, &waits::resolve_namespace(&wait, app))
                    .await?;
                Ok::<_, OperationError>(waits::assess_wait(&wait, object.as_ref(), commits))
            });
        }
        Ok(Health::aggregate(try_join_all(checks).await?))
    }

    /// Returns the application revisions that are not towpath's commits but preserve their changes.
    async fn find_accepted_revisions(
        &self,
        pairs: &[(Application, DeployTarget<'_>)],
    ) -> Result<Vec<CommitId>, OperationError> {
        let mechanisms = &self.applications.part.mechanisms;
        let jobs =
            BranchJob::list_all(&self.record.name.namespace, mechanisms, &self.current.state);
        let ancestry_checks =
            pairs.iter().flat_map(|(app, target)| health::list_ancestry_checks(app, target));
        let mut accepted = Vec::new();
        for check in ancestry_checks.collect::<Vec<_>>() {
            let job = jobs
                .iter()
                .find(|job| *job.update.repo == check.repo && *job.update.branch == check.branch);
            let branch_write = job.and_then(|job| {
                self.branch_writes.iter().find(|write| write.is_on_branch(&job.update))
            });
            let Some((job, branch_write)) =
                job.zip(branch_write).filter(|_| !accepted.contains(&check.revision))
            else {
                continue;
            };
            let repo = self.clients.get_repository(job.namespace, job.update.repo).await?;
            if self.previous_check_state.accepted.contains(&check.revision)
                || job.is_preserved_by(&*repo, branch_write, &check.revision, self.now).await?
            {
                accepted.push(check.revision);
            }
        }
        Ok(accepted)
    }
}
