//! Checks one environment's subscriptions, Git updates and applications.

use futures::{StreamExt, stream};

use super::{Doctor, build_failure_finding};
use crate::{
    clients::{argocd::Refresh, git::RefQuery},
    domain::{checks, sources},
    engine::{
        branch::BranchJob,
        commands::{error::CommandError, tags},
    },
    manifest::admission::{MAX_APPS, MAX_BRANCHES},
    model::{
        AppUpdate, EnvName, EnvironmentRecord, Finding, FindingStatus::*, Mechanisms,
        OperationError, Part, State, SubscriptionTags,
    },
};

const GIT_REMEDY: &str = "correct the repository, the environment's gitRepoUpdates and any inputs there, or the git Connection's secret";
const APP_REMEDY: &str =
    "correct the application, the environment's argoCDAppUpdates, or the argocd Connection";

impl Doctor<'_> {
    pub(super) async fn check_environment(
        &self,
        record: &EnvironmentRecord,
    ) -> Result<Vec<Finding>, CommandError> {
        let (source_findings, target_findings) =
            tokio::try_join!(self.check_sources(record), self.check_targets(record))?;
        Ok([source_findings, target_findings].concat())
    }

    async fn check_sources(
        &self,
        record: &EnvironmentRecord,
    ) -> Result<Vec<Finding>, CommandError> {
        let name = &record.name;
        if record.spec.subscriptions.repos.is_some() {
            let subscriptions = tags::read_tags(self.context, name, 1).await?.subscriptions;
            return Ok(subscriptions
                .into_iter()
                .map(|tags| check_subscription(name, tags))
                .collect());
        }
        let mut findings = Vec::new();
        for upstream in record.get_upstreams() {
            let stopped = |reason: &str| {
                Finding::new(name, "upstream", Stopped, format!("{upstream} {reason}"))
            };
            findings.push(match self.context.engine.load_environment(&upstream).await? {
                None => stopped("does not exist").with_remedy("apply it, or correct upstreamEnvs"),
                Some(upstream_record) if !upstream_record.spec.has_health_checks() && !upstream_record.spec.assumes_healthy() => stopped(
                    "has no health to check, so it passes nothing on",
                )
                .with_remedy(
                    "give it argoCDAppUpdates, verification.checks or verification.assumeHealthy",
                ),
                Some(_) => Finding::new(name, "upstream", Passed, format!("it follows {upstream}")),
            });
        }
        Ok(findings)
    }

    async fn check_targets(
        &self,
        record: &EnvironmentRecord,
    ) -> Result<Vec<Finding>, CommandError> {
        let name = &record.name;
        let mechanisms = &record.spec.promotion_mechanisms;
        let (state, missing_input) = self.build_sample_state(record).await?;
        let parts = mechanisms.get_parts();
        let all_mechanisms = mechanisms.merge_parts(&parts);
        let jobs = BranchJob::list_all(&name.namespace, &all_mechanisms, &state);
        let branches: Vec<_> = jobs
            .into_iter()
            .map(|job| self.check_branch(name, job, missing_input.as_deref()))
            .collect();
        let mut apps = Vec::new();
        for Part { mechanisms, .. } in &parts {
            for update in &mechanisms.app_updates {
                apps.push(self.check_application(
                    name,
                    mechanisms,
                    update,
                    &state,
                    missing_input.as_deref(),
                ));
            }
        }
        let (branches, apps) = tokio::join!(
            stream::iter(branches).buffered(MAX_BRANCHES).collect::<Vec<_>>(),
            stream::iter(apps).buffered(MAX_APPS).collect::<Vec<_>>(),
        );
        Ok([branches, apps].concat())
    }

    /// `missing_input` describes what the job's state lacks. If it is set, the edits are skipped.
    async fn check_branch(
        &self,
        name: &EnvName,
        mut job: BranchJob<'_>,
        missing_input: Option<&str>,
    ) -> Finding {
        let engine = self.context.engine;
        let clients = &self.clients;
        let location = job.describe_branch();
        if let Some(error) = job.update.branch.find_ref_error() {
            return Finding::new(name, "git", Stopped, format!("{location}: {error}"))
                .with_remedy("correct writeBranch");
        }
        let namespace = job.namespace;
        let url = job.update.repo;
        let check = self.run_with_deadline(async {
            let repo = clients.get_repository(namespace, url).await?;
            let mut needs_forge = job.update.requires_pull_request();
            if missing_input.is_some() {
                repo.list_refs(&RefQuery { default_branch: true, ..RefQuery::default() }).await?;
            } else {
                needs_forge |= job.render_manifests(engine, &*repo).await?.is_some();
                job.compute_edits(clients, &*repo, engine.now()).await?;
            }
            if needs_forge {
                clients.get_forge(namespace, url).await?;
            }
            Ok::<_, OperationError>(())
        });
        let has_credential = clients
            .find_git_connection(namespace, url)
            .is_some_and(|c| c.spec.auth_secret.is_some());
        let finding = |status, detail: &str| {
            Finding::new(name, "git", status, format!("{location}: {detail}"))
        };
        match (check.await, missing_input) {
            (Err(error), _) => {
                build_failure_finding(name, "git", error.with_context(&location), GIT_REMEDY)
            }
            (Ok(()), Some(missing_input)) => {
                finding(Noted, &format!("paths and keys not checked, as {missing_input}"))
            }
            (Ok(()), None) if !has_credential => {
                finding(Noted, "its edits can be made, but it would push with no credential")
                    .with_remedy("apply a git Connection with an authSecret that covers it")
            }
            (Ok(()), None) => finding(Passed, "its edits can be made; pushing was not tried"),
        }
    }

    async fn check_application(
        &self,
        name: &EnvName,
        mechanisms: &Mechanisms,
        update: &AppUpdate,
        state: &State,
        missing_input: Option<&str>,
    ) -> Finding {
        let check = self.run_with_deadline(async {
            let app = self.clients.get_application(name, update, Refresh::No).await?;
            if let Some(missing_input) = missing_input {
                app.check_authorization(name)?;
                return Ok(Some(format!("its sources were not checked, as {missing_input}")));
            }
            let changes = checks::plan_source_changes(name, mechanisms, state, update, &app)?;
            Ok(sources::format_revert_warning(&app).filter(|_| !changes.is_empty()))
        });
        let app = update.get_app_name(name);
        let finding = |status, detail: &str| {
            Finding::new(name, "application", status, format!("{app}: {detail}"))
        };
        match check.await {
            Err(error) => build_failure_finding(name, "application", error, APP_REMEDY),
            Ok(Some(warning)) => finding(Noted, &warning),
            Ok(None) => finding(Passed, "it authorizes this environment; syncing was not tried"),
        }
    }
}

fn check_subscription(name: &EnvName, tags: SubscriptionTags) -> Finding {
    let finding = |status, detail: String| Finding::new(name, "subscription", status, detail);
    let SubscriptionTags { source, candidates, error, notes, .. } = tags;
    match (error, candidates.iter().find(|candidate| candidate.selected)) {
        (Some(error), _) => finding(Stopped, error).with_remedy(format!(
            "correct the subscription or its Connection; `towpath tags {name}` lists what it sees"
        )),
        (None, Some(selected)) => finding(Passed, format!("{source} gives {}", selected.tag)),
        (None, None) => finding(Noted, format!("{source} gives nothing now: {}", notes.join("; ")))
            .with_remedy(format!("towpath tags {name}")),
    }
}
