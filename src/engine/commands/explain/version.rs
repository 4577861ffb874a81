//! Resolves the `version` of `explain` to a state: by artifact version, by state ID, or as an
//! ancestor of a state's commit.

use std::collections::HashSet;

use super::find_matching_states;
use crate::{
    clients::git::{Ancestry, Repository},
    domain::version_selector::{VersionSelector, VersionTerm, is_id_prefix},
    engine::commands::{
        context::CommandContext,
        error::{CommandError, reject_command, reject_with_choices},
        state_selector::StateSelector,
        tags,
    },
    model::{
        CommitId, EnvironmentRecord, ErrorCode, Finding, FindingStatus::*, OperationError, State,
        StateId, Subscription, SubscriptionTags,
    },
};

#[derive(Default)]
pub struct ResolvedVersion {
    pub state: Option<State>,
    /// The results of the commit ancestry search, if one was needed.
    pub findings: Vec<Finding>,
}

/// `path` is in topological order, and ends at the environment to explain.
pub async fn resolve_version(
    context: &CommandContext<'_>,
    path: &[EnvironmentRecord],
    version: &str,
) -> Result<ResolvedVersion, CommandError> {
    let mut selectors = vec![StateSelector::Version(version)];
    selectors.extend(is_id_prefix(version).then_some(StateSelector::State(version)));
    // A selector that matches nothing reads the entire history, so the likelier one goes first.
    if version.parse::<StateId>().is_ok() {
        selectors.reverse();
    }
    for selector in selectors {
        let mut states = Vec::new();
        for record in path {
            states.extend(find_matching_states(context, record, selector).await?);
        }
        // Of equally new states, the first is from the environment that is furthest upstream.
        let newest = states.into_iter().rev().max_by_key(|selected| selected.state.first_seen);
        if let Some(newest) = newest {
            return Ok(ResolvedVersion { state: Some(newest.state), findings: Vec::new() });
        }
    }
    let [term] = VersionSelector::parse(version).terms[..] else {
        let message =
            format!("no state has all of {version:.300}; explain each ARTIFACT=VERSION separately");
        return Err(reject_command(ErrorCode::NotFound, message));
    };
    if let Some(artifact) = term.artifact
        && !path.iter().any(|record| is_subscribed(record, version))
    {
        let subscriptions = path.iter().flat_map(|record| record.spec.get_repo_subscriptions());
        return Err(reject_with_choices(
            ErrorCode::NotFound,
            format!("the pipeline subscribes to no artifact named {artifact:.300}"),
            subscriptions.map(|subscription| get_artifact_location(&subscription)).collect(),
        ));
    }
    match is_id_prefix(term.version) {
        true => find_descendant_state(context, path, term).await,
        false => Ok(ResolvedVersion::default()),
    }
}

fn get_artifact_location(subscription: &Subscription) -> String {
    match subscription {
        Subscription::Chart(chart) => format!("{}/{}", chart.registry_url.canonical(), chart.name),
        _ => subscription.get_source_id().get_location().to_owned(),
    }
}

/// Whether `record` subscribes to the artifact that `version` names, or to any if it names none.
pub fn is_subscribed(record: &EnvironmentRecord, version: &str) -> bool {
    let term = VersionSelector::parse(version).terms[0];
    let subscriptions = record.spec.get_repo_subscriptions();
    subscriptions
        .iter()
        .any(|subscription| term.matches_location(&get_artifact_location(subscription)))
}

/// Returns the tags of the subscriptions that `version` can refer to, and its bare version.
pub async fn read_matching_tags<'a>(
    context: &CommandContext<'_>,
    root: &EnvironmentRecord,
    version: &'a str,
) -> Result<(Vec<SubscriptionTags>, &'a str), CommandError> {
    let term = VersionSelector::parse(version).terms[0];
    let all_tags = tags::read_tags(context, &root.name, usize::MAX).await?.subscriptions;
    let matching_tags = all_tags
        .into_iter()
        .zip(root.spec.get_repo_subscriptions())
        .filter(|(_, subscription)| term.matches_location(&get_artifact_location(subscription)))
        .map(|(tags, _)| tags);
    Ok((matching_tags.collect(), term.version))
}

/// Finds the state furthest along `path` that has a descendant of the commit `term.version`.
async fn find_descendant_state(
    context: &CommandContext<'_>,
    path: &[EnvironmentRecord],
    term: VersionTerm<'_>,
) -> Result<ResolvedVersion, CommandError> {
    let clients = context.engine.load_clients().await?;
    let mut findings = Vec::new();
    let mut visited_commits = HashSet::new();
    let mut failed_repos = HashSet::new();
    for record in path.iter().rev() {
        let newest = context.engine.find_newest_state(record).await?.map(|newest| newest.state);
        for state in [record.get_current_state(), newest.as_ref()].into_iter().flatten() {
            for commit in &state.commits {
                let location = commit.repo_url.canonical();
                if !term.matches_location(location)
                    || failed_repos.contains(location)
                    || !visited_commits.insert(commit.id.to_string())
                {
                    continue;
                }
                let search = async {
                    let repo =
                        clients.get_repository(&record.name.namespace, &commit.repo_url).await?;
                    has_ancestor(&*repo, &commit.id, term.version).await
                };
                match search.await {
                    Ok(false) => {}
                    Ok(true) => {
                        let detail = format!(
                            "{} is an ancestor of {} in {location}",
                            term.version,
                            commit.id.as_short()
                        );
                        findings.push(Finding::new(&record.name, "commit", Passed, detail));
                        let state = Some(state.clone().strip_environment_fields());
                        return Ok(ResolvedVersion { state, findings });
                    }
                    Err(error) => {
                        let detail = format!("could not read the history of {location}: {error}");
                        findings.push(Finding::new(&record.name, "commit", Noted, detail));
                        failed_repos.insert(location.to_owned());
                    }
                }
            }
        }
    }
    if !visited_commits.is_empty() && term.version.parse::<CommitId>().is_err() {
        let name = &path.last().expect("the path ends at the environment").name;
        let detail = "an abbreviated commit ID is searched only among recent commits";
        findings.push(
            Finding::new(name, "commit", Noted, detail)
                .with_remedy(format!("towpath explain {name} --version FULL_COMMIT_ID")),
        );
    }
    Ok(ResolvedVersion { state: None, findings })
}

/// Git hosts resolve only full IDs, so an abbreviated `id` is compared with the latest commits.
async fn has_ancestor(
    repo: &dyn Repository,
    head: &CommitId,
    id: &str,
) -> Result<bool, OperationError> {
    let full_id = id.parse::<CommitId>().ok();
    Ok(match repo.list_commits_since(full_id.as_ref(), head).await? {
        Ancestry::Unrelated => false,
        Ancestry::Descendant { commits, .. } => {
            full_id.is_some() || commits.iter().any(|commit| commit.id.as_str().starts_with(id))
        }
    })
}
