//! `hotfix`: promotes the current state with some artifacts replaced, skipping the upstreams.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use super::{
    context::CommandContext,
    error::{CommandError, reject_command},
    promotion_request,
    promotion_request::PromotionOptions,
    pull_request::OnHostError,
};
use crate::{
    clients::git::{RefQuery, Revision},
    engine::{
        branch::read_source, client_factory::ClientFactory, promotion_creation::SelectedState,
    },
    model::{
        Artifact, Chart, Commit, EnvName, EnvironmentRecord, ErrorCode, Image, Name,
        PromoteResponse, State, is_tag,
    },
    store::keys,
};

pub async fn run(
    context: &CommandContext<'_>,
    name: &EnvName,
    versions: &BTreeMap<String, String>,
    options: PromotionOptions,
) -> Result<PromoteResponse, CommandError> {
    context.require_admin()?;
    context.require_reason()?;
    let stored = context.load_refreshed_record(name, OnHostError::Reject).await?;
    let clients = context.engine.load_clients().await?;
    let Some(current) = stored.get_current_state() else {
        return Err(reject_command(
            ErrorCode::NotFound,
            format!("{name} has no current state to fix"),
        ));
    };
    let mut artifacts: Vec<Artifact> =
        current.clone().strip_environment_fields().iter_artifacts().collect();
    for (artifact_name, version) in versions {
        let choices = artifacts.iter().map(Artifact::get_location).collect();
        let mut matches: Vec<_> =
            artifacts.iter_mut().filter(|artifact| artifact.matches_name(artifact_name)).collect();
        let [artifact] = &mut matches[..] else {
            let code = if matches.is_empty() { ErrorCode::NotFound } else { ErrorCode::Ambiguous };
            return Err(super::reject_with_choices(
                code,
                format!(
                    "{artifact_name:.300} does not match exactly one artifact of the current state"
                ),
                choices,
            ));
        };
        let message = format!("{} has no version {version:.128}", artifact.get_location());
        **artifact = resolve_artifact(&clients, &name.namespace, artifact, version)
            .await?
            .ok_or_else(|| reject_command(ErrorCode::NotFound, message))?;
    }
    let state = State::new(artifacts, compute_first_seen(context, &stored, current).await?);
    if state.id == current.id {
        return Err(reject_command(
            ErrorCode::InvalidRequest,
            "the versions in `set` match the current state; specify a different version",
        ));
    }
    let selected = SelectedState { state, verified_in: None, is_from_history: false };
    promotion_request::submit_promotion(
        context,
        &stored,
        selected,
        PromotionOptions { hotfix: true, ..options },
    )
    .await
}

/// Orders a hotfix just after `base` and the earlier hotfixes of it, and so before later releases.
async fn compute_first_seen(
    context: &CommandContext<'_>,
    record: &EnvironmentRecord,
    base: &State,
) -> Result<Timestamp, CommandError> {
    const STEP: SignedDuration = SignedDuration::from_millis(1);
    const HISTORY_SEARCH_LIMIT: usize = 100;
    let range = keys::history_range(record.get_history_uid());
    let history = context.engine.store.query_first(&range, HISTORY_SEARCH_LIMIT).await?;
    let mut first_seen = base.first_seen + STEP;
    while history.iter().any(|earlier| earlier.entry.state.first_seen == first_seen) {
        first_seen += STEP;
    }
    Ok(first_seen)
}

/// `version` is an image's tag, a chart's version, or a commit's full ID, tag or branch.
async fn resolve_artifact(
    clients: &ClientFactory<'_>,
    namespace: &Name,
    current_artifact: &Artifact,
    version: &str,
) -> Result<Option<Artifact>, CommandError> {
    Ok(match current_artifact.clone() {
        Artifact::Image(_) if !is_tag(version) => None,
        Artifact::Image(Image { repo_url, .. }) => {
            let registry =
                clients.get_registry(clients.find_image_connection(namespace, &repo_url)).await?;
            let digest = registry.resolve_digest(&repo_url, version).await?;
            digest
                .map(|digest| Artifact::Image(Image { repo_url, tag: version.to_owned(), digest }))
        }
        Artifact::Chart(_) if crate::domain::selection::parse_version(version).is_none() => None,
        Artifact::Chart(chart) => {
            let chart = Chart { version: version.to_owned(), ..chart };
            clients.fetch_chart_archive(namespace, &chart).await?;
            Some(Artifact::Chart(chart))
        }
        Artifact::Commit(Commit { repo_url, .. }) => {
            let repo = clients.get_repository(namespace, &repo_url).await?;
            let build_commit = |id, branch, tag| {
                Artifact::Commit(Commit {
                    repo_url: repo_url.clone(),
                    id,
                    branch,
                    tag,
                    health_check_commit: None,
                })
            };
            if let Ok(id) = version.parse() {
                return Ok(Some(build_commit(
                    read_source(&*repo, &Revision::Commit(id), &[]).await?.commit,
                    None,
                    None,
                )));
            }
            let ref_query = RefQuery {
                default_branch: false,
                branches: version.parse().into_iter().collect(),
                tags: true,
            };
            let mut refs = repo.list_refs(&ref_query).await?;
            let tagged = refs
                .tags
                .remove(version)
                .map(|id| build_commit(id, None, Some(version.to_owned())));
            tagged.or_else(|| {
                ref_query.branches.first().and_then(|name| {
                    Some(build_commit(refs.branches.remove(name)?, Some(name.clone()), None))
                })
            })
        }
    })
}
