//! Whether a state is healthy in the Argo CD applications of an environment.
//!
//! Argo CD syncs, compares and assesses health in separate loops, so its `Healthy` or `Degraded`
//! may describe the previous release. Either status is trusted only once the sources, revisions and
//! timestamps all show that it describes the promoted release.

mod revisions;
#[cfg(test)]
mod tests;

use revisions::{ExpectedRevision, RepoAlias, get_expected_revisions};
pub use revisions::{list_ancestry_checks, list_tracked_branches};
use serde_json::Value;

use super::{sources, sources::DeployTarget};
use crate::model::{
    AppName, AppSource, Application, Branch, CommitId, Health, HealthStatus,
    HealthStatus::{Healthy, Progressing, Unhealthy, Unknown},
    Operation, OperationPhase, RepoUrl, WrittenBranch, redact_helm_parameters, truncate_text,
};

/// Argo CD's messages can quote whole manifests, and issues are stored.
const MAX_QUOTED_CHARS: usize = 500;

/// A Git query: whether `revision` descends from `written` and still contains its edits.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AncestryCheck {
    pub repo: RepoUrl,
    pub branch: Branch,
    pub written: CommitId,
    pub revision: CommitId,
}

#[derive(Debug, Clone, PartialEq)]
pub struct HealthAssessment {
    pub health: Health,
    /// Applications whose status may be outdated; refresh them and assess again. An application can
    /// stay stale, as after a revert in Git, so refresh at most once per health check.
    pub stale_apps: Vec<AppName>,
    /// Whether every application has applied this release, so that its live objects belong to it.
    pub is_applied: bool,
}

/// Assesses all of an environment's applications together. `accepted_commits` contains the
/// revisions from [`list_ancestry_checks`] that Git confirmed.
pub fn assess_health(
    apps: &[(Application, DeployTarget)],
    accepted_commits: &[CommitId],
    promotion: &str,
) -> HealthAssessment {
    if apps.is_empty() {
        let health = Health::with_issue(Unknown, "there is no Argo CD application to check");
        return HealthAssessment { health, stale_apps: Vec::new(), is_applied: false };
    }
    let aliases = revisions::resolve_aliases(apps, accepted_commits);
    let untracked = revisions::find_untracked_branches(apps, &aliases);
    let assessors: Vec<AppAssessor> = (apps.iter())
        .map(|(app, target)| AppAssessor {
            app,
            target,
            accepted_commits,
            aliases: &aliases,
            promotion,
        })
        .collect();
    let assessments: Vec<AppAssessment> = assessors.iter().map(AppAssessor::assess).collect();
    let all_describe_release = assessments.iter().all(|assessment| assessment.describes_release);

    let mut healths: Vec<Health> =
        untracked.iter().map(|written| report_untracked_branch(written)).collect();
    let mut stale_apps = Vec::new();
    for (assessor, assessment) in assessors.iter().zip(assessments) {
        let AppAssessor { app, target, .. } = assessor;
        // An application that does not identify the release, such as a child application, may run
        // the previous release for as long as the others do.
        let may_be_previous =
            !untracked.is_empty() || (!all_describe_release && !assessor.identifies_release());
        let status = match assessment.status {
            Healthy => None,
            Unhealthy if may_be_previous => Some(Progressing),
            status => Some(status),
        };
        healths.extend(status.map(|status| Health::with_issue(status, assessment.issue)));
        let may_track = |written: &&WrittenBranch| {
            revisions::iter_alias_candidates(app, target, written).next().is_some()
        };
        if assessment.is_stale || untracked.iter().any(may_track) {
            stale_apps.push(app.get_name());
        }
    }
    let is_applied =
        all_describe_release && untracked.is_empty() && apps.iter().all(|(app, _)| app.is_synced());
    HealthAssessment { health: Health::aggregate(healths), stale_apps, is_applied }
}

fn report_untracked_branch(WrittenBranch { repo, branch, commit }: &WrittenBranch) -> Health {
    let commit = commit.as_short();
    Health::with_issue(
        Unknown,
        format!(
            "no Argo CD application of this environment tracks branch {branch} of {repo} or is at its commit {commit}; list the one that does in argoCDAppUpdates"
        ),
    )
}

struct AppAssessment {
    status: HealthStatus,
    issue: String,
    is_stale: bool,
    /// Whether the application's status is known to describe the promoted release.
    describes_release: bool,
}

impl AppAssessment {
    fn mark_stale(self) -> Self {
        Self { is_stale: true, ..self }
    }

    fn mark_describes_release(self) -> Self {
        Self { describes_release: true, ..self }
    }
}

/// One application and the inputs for assessing it.
struct AppAssessor<'a> {
    app: &'a Application,
    target: &'a DeployTarget<'a>,
    accepted_commits: &'a [CommitId],
    aliases: &'a [RepoAlias],
    promotion: &'a str,
}

impl AppAssessor<'_> {
    fn assess(&self) -> AppAssessment {
        let operation = self.app.get_operation();
        let operation = operation.as_ref();
        (self.check_spec())
            .or_else(|| self.check_sync_operation(operation?))
            .or_else(|| self.check_status_freshness(operation))
            .or_else(|| self.check_comparison_errors())
            .or_else(|| self.check_compared_sources())
            .or_else(|| self.check_sync_status(operation))
            .unwrap_or_else(|| self.assess_live_health())
    }

    fn build_assessment(
        &self,
        status: HealthStatus,
        description: impl AsRef<str>,
    ) -> AppAssessment {
        let issue = format!("Argo CD application {} {}", self.app.get_name(), description.as_ref());
        AppAssessment { status, issue, is_stale: false, describes_release: false }
    }

    fn check_spec(&self) -> Option<AppAssessment> {
        let change = match sources::compute_changes(self.app, self.target) {
            Ok(changes) => changes.into_iter().next()?,
            Err(error) => {
                return Some(AppAssessment {
                    issue: error.message,
                    ..self.build_assessment(Unknown, "")
                });
            }
        };
        let remedy = match self.app.find_manager() {
            Some(manager) => {
                format!("{manager} reverts it: {}", sources::get_revert_remedy(manager))
            }
            None => "promote the state again to set it".to_owned(),
        };
        let field = change.field;
        let expected = change.after;
        let actual = change
            .before
            .map_or("unset".to_owned(), |value| format!("at {}", sanitize_message(&value)));
        Some(
            self.build_assessment(
                Unknown,
                format!("has {field} {actual}, not {expected}; {remedy}"),
            ),
        )
    }

    fn check_sync_operation(&self, operation: &Operation) -> Option<AppAssessment> {
        // The rest of a retry message is the attempt count and a timestamp.
        let retry_cause = operation
            .message
            .split_once(". Retrying attempt")
            .map(|(reason, _)| sanitize_message(reason));
        let build_failure = |status| {
            self.build_assessment(
                status,
                format!("failed to sync: {}", sanitize_message(operation.message)),
            )
        };
        match operation.phase {
            OperationPhase::Succeeded => None,
            OperationPhase::Failed if self.deploys_release(operation) => {
                Some(build_failure(Unhealthy).mark_describes_release())
            }
            OperationPhase::Failed => {
                self.is_own_operation(operation).then(|| build_failure(Unknown))
            }
            _ if operation.message.contains("blocked by sync window") => {
                Some(self.build_assessment(Progressing, "is waiting for a sync window"))
            }
            _ => Some(match retry_cause {
                Some(reason) => self
                    .build_assessment(Progressing, format!("is retrying a failed sync: {reason}")),
                None => self.build_assessment(Progressing, "is syncing"),
            }),
        }
    }

    fn check_status_freshness(&self, operation: Option<&Operation>) -> Option<AppAssessment> {
        let reconciled_at = self.app.status.reconciled_at;
        let finished_at = operation.and_then(|operation| operation.finished_at);
        // Timestamps have 1 s resolution. If they are equal, only `Synced` proves the order.
        let may_predate =
            reconciled_at == finished_at && self.app.status.sync.status == "OutOfSync";
        (reconciled_at.is_none() || reconciled_at < finished_at || may_predate).then(|| {
            self.build_assessment(Progressing, "has not been assessed since its sync").mark_stale()
        })
    }

    fn check_comparison_errors(&self) -> Option<AppAssessment> {
        let mut conditions = self.app.status.conditions.iter();
        let error =
            conditions.find(|c| matches!(&*c.kind, "ComparisonError" | "InvalidSpecError"))?;
        Some(
            self.build_assessment(
                Unknown,
                format!("reports {}: {}", error.kind, sanitize_message(&error.message)),
            )
            .mark_stale(),
        )
    }

    fn check_compared_sources(&self) -> Option<AppAssessment> {
        let sources = self.app.get_sources();
        if self.app.get_compared_sources() != sources {
            return Some(
                self.build_assessment(Progressing, "has not been compared with its new sources")
                    .mark_stale(),
            );
        }
        let (source, expected) =
            self.find_unexpected_revision(sources, self.app.get_compared_revisions())?;
        // Omits the actual revision, which changes with every commit to a shared branch.
        let url = source.get_redacted_url();
        let tracked = source.get_target_revision();
        let problem = match expected {
            ExpectedRevision::Exact(expected_revision) => {
                format!(
                    "reads {url} at {tracked}, which is not at this state's {expected_revision}"
                )
            }
            ExpectedRevision::Written(branches) => {
                let commits: Vec<&str> = branches.iter().map(|w| w.commit.as_short()).collect();
                let hint = match source.tracks_default_branch() {
                    true => "; if HEAD is another branch, name that branch in targetRevision",
                    false => "",
                };
                format!(
                    "reads {url} at {tracked}, where it does not see commit {} or a later one that keeps its changes{hint}",
                    commits.join(" or ")
                )
            }
        };
        Some(self.build_assessment(Unknown, problem).mark_stale())
    }

    fn check_sync_status(&self, operation: Option<&Operation>) -> Option<AppAssessment> {
        let status = &self.app.status;
        if self.app.is_synced() {
            return None;
        }
        if !operation.is_some_and(|operation| self.deploys_release(operation)) {
            return Some(self.build_assessment(Progressing, "has not synced this release"));
        }
        if status.health.status == "Degraded" {
            return Some(self.assess_live_health());
        }
        let problem = match status.resources.iter().find(|resource| resource.requires_pruning) {
            Some(resource) => format!(
                "is out of sync until {} {} is pruned; delete it, or set `prune: true` in argoCDAppUpdates",
                resource.kind, resource.name
            ),
            None => "was synced, but differs from its sources".to_owned(),
        };
        Some(self.build_assessment(Unknown, problem).mark_describes_release())
    }

    fn assess_live_health(&self) -> AppAssessment {
        let assessment = match self.app.status.health.status.as_str() {
            "Healthy" => self.build_assessment(Healthy, "is Healthy"),
            "Degraded" => self.build_assessment(Unhealthy, "is Degraded"),
            "" => self.build_assessment(Progressing, "has no health yet"),
            status @ ("Progressing" | "Suspended") => {
                self.build_assessment(Progressing, format!("is {status}"))
            }
            other => {
                self.build_assessment(Unknown, format!("has health {}", sanitize_message(other)))
            }
        };
        assessment.mark_describes_release()
    }

    fn is_own_operation(&self, operation: &Operation) -> bool {
        operation.promotion == Some(self.promotion)
    }

    /// Whether the outcome of `operation` is the outcome of the promoted release.
    fn deploys_release(&self, operation: &Operation) -> bool {
        // A rollback terminates the running operation, which then ends with
        // "Operation terminated", or "Operation termination had errors".
        let is_excluded = operation.promotion.is_some()
            || operation.is_dry_run
            || operation.message.starts_with("Operation terminat");
        let rewritten = sources::rewrite_sources(self.app, operation.sources, self.target);
        (self.is_own_operation(operation) || !is_excluded)
            && rewritten.is_ok_and(|rewritten| rewritten.changes.is_empty())
            && self.find_unexpected_revision(operation.sources, operation.revisions).is_none()
    }

    /// Returns the first source that resolved to a revision outside the promoted release.
    fn find_unexpected_revision<'s>(
        &self,
        sources: &'s [Value],
        revisions: &[String],
    ) -> Option<(AppSource<'s>, ExpectedRevision<'_>)> {
        let expected = get_expected_revisions(sources, self.target, self.aliases);
        sources.iter().zip(expected).enumerate().find_map(|(index, (source, expected))| {
            let expected = expected?;
            let revision = revisions.get(index);
            let is_expected = revision
                .is_some_and(|revision| expected.allows_revision(revision, self.accepted_commits));
            (!is_expected).then_some((AppSource(source), expected))
        })
    }

    /// Whether any source of the application differs between releases.
    fn identifies_release(&self) -> bool {
        !self.target.update.source_updates.is_empty()
            || get_expected_revisions(self.app.get_sources(), self.target, self.aliases)
                .iter()
                .any(Option::is_some)
    }
}

pub(super) fn sanitize_message(message: &str) -> String {
    let message = redact_helm_parameters(message);
    truncate_text(message.split_whitespace().collect::<Vec<_>>().join(" "), MAX_QUOTED_CHARS)
}
