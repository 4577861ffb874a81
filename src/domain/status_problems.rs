//! Ranks an environment's problems for the one-line summaries of `status` and the dashboard.

use crate::model::{EnvironmentView, HealthStatus};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum StatusProblem<'a> {
    HealthIssue(&'a str),
    Error(&'a str),
}

/// Returns the problems that outrank a hold or a wait reason, most severe first.
pub fn list_problems(view: &EnvironmentView) -> Vec<StatusProblem<'_>> {
    let status = &view.status;
    let health = status.current_state.as_ref().and_then(|state| state.health.as_ref());
    let is_problem = |health_status| match health_status {
        HealthStatus::Healthy => false,
        HealthStatus::Unhealthy => true,
        // Argo CD can report a crash loop as Progressing. An error or an unfinished promotion
        // explains an inconclusive status better than its issue does.
        HealthStatus::Progressing | HealthStatus::Unknown => {
            view.spec.has_health_checks() && status.error.is_none() && status.promotions.is_empty()
        }
    };
    let issue =
        health.filter(|health| is_problem(health.status)).and_then(|health| health.issues.first());
    let issue = issue.map(|issue| StatusProblem::HealthIssue(issue));
    issue.into_iter().chain(status.error.as_deref().map(StatusProblem::Error)).collect()
}
