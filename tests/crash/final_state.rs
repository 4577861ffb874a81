//! The externally visible state at the end of a scenario, as text.

use fakes::git::PullState;
use towpath::model::EnvironmentStatus;

use crate::harness::{TestContext, calls::mask_unstable_ids};

pub async fn format_final_state(
    context: &TestContext,
    environments: &[&str],
    applications: &[&str],
) -> String {
    let repo = &context.repo;
    let mut lines = Vec::new();
    for branch in repo.list_branches() {
        for commit in repo.list_commits(&branch) {
            lines.push(format!("commit on {branch}: {:?}", commit.message));
        }
        for path in repo.list_files(&branch) {
            let bytes = repo.read_bytes(&branch, &path).unwrap();
            lines.push(format!("file {branch}:{path}\n{}", String::from_utf8_lossy(&bytes)));
        }
    }
    for pull in repo.list_pull_requests() {
        let is_merged = matches!(pull.state, PullState::Merged { .. });
        lines.push(format!("pull request {:?}, merged: {is_merged}", pull.title));
    }
    for name in environments {
        for promotion in context.list_promotions(name).await {
            let summary = promotion.status.summary;
            let status = promotion.status.progress;
            let commit_count = status.commits.len();
            let pull_request_count = status.pull_requests.len();
            lines.push(format!(
                "{name} promotion of {summary}: {:?} {:?}, reason {:?}, {commit_count} commits, {pull_request_count} pull requests",
                status.phase, status.error, status.reason
            ));
            lines.extend(status.preflight.iter().map(|report| format!("{name} {report:?}")));
        }
        let EnvironmentStatus { available_states, history, hold, error, waiting, parts, .. } =
            context.get_status(name).await;
        lines.extend(
            available_states
                .iter()
                .map(|state| format!("{name} available {}", state.format_summary())),
        );
        for entry in history {
            let summary = entry.state.format_summary();
            let health = entry.state.health;
            lines.push(format!("{name} history {}: {summary}, {health:?}", entry.position));
        }
        lines.extend(parts.iter().map(|part| format!("{name} {part:?}")));
        let hold = hold.map(|hold| hold.reason);
        lines.push(format!("{name} hold {hold:?}, error {error:?}, waiting {waiting:?}"));
    }
    for app in applications {
        lines.push(format!("syncs of {app}: {}", context.argocd.count_sync_requests(app)));
        lines.push(format!("deployed in {app}:\n{}", context.argocd.get_live_manifests(app)));
    }
    mask_unstable_ids(&lines.join("\n"))
}
