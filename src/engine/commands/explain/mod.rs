//! `explain`: traces a version from its source to an environment, and reports the first blocker.

mod environment;
mod gates;
mod source;
mod version;

use std::collections::HashSet;

use self::{
    environment::explain_environment,
    source::{explain_selection, explain_webhooks},
    version::{ResolvedVersion, is_subscribed, resolve_version},
};
use super::{
    context::CommandContext, error::CommandError, state_selector, state_selector::StateSelector,
};
use crate::{
    domain::ordering::is_discovered_after,
    engine::promotion_creation::SelectedState,
    model::{EnvName, EnvironmentRecord, ErrorCode, Explanation, Finding, FindingStatus::*, State},
    store::{keys, records::StateIndex},
};

pub async fn run(
    context: &CommandContext<'_>,
    name: &EnvName,
    version: Option<&str>,
) -> Result<Explanation, CommandError> {
    let path = load_upstream_path(context, name).await?;
    let ResolvedVersion { state, findings: mut steps } = match version {
        Some(version) => resolve_version(context, &path, version).await?,
        None => ResolvedVersion {
            state: find_newest_on_path(context, &path).await?,
            findings: Vec::new(),
        },
    };

    let roots: Vec<_> =
        path.iter().filter(|record| record.spec.subscriptions.repos.is_some()).collect();
    for record in &path {
        if record.spec.subscriptions.repos.is_some() {
            let derived = StateIndex::Derived(record.environment_uid.clone());
            let has_state = match &state {
                Some(state) => context
                    .engine
                    .store
                    .get(&keys::state_by_id_key(&derived, &state.id))
                    .await?
                    .is_some(),
                None => false,
            };
            if state.is_none() && version.is_some_and(|version| !is_subscribed(record, version)) {
                continue;
            }
            // With several root environments, only one needs to have derived the state.
            if state.is_some() && !has_state && (roots.len() > 1 || record.name != *name) {
                continue;
            }
            steps.extend(explain_webhooks(context, record, state.as_ref(), version).await?);
            steps.extend(explain_selection(context, record, state.as_ref(), version).await?);
        }
        if let Some(state) = &state {
            steps.extend(explain_environment(context, record, state, record.name == *name).await?);
        }
    }
    if let Some(missing) = path
        .iter()
        .flat_map(EnvironmentRecord::get_upstreams)
        .find(|upstream| path.iter().all(|record| record.name != *upstream))
    {
        steps.insert(
            0,
            Finding::new(&missing, "upstream", Stopped, "there is no such environment")
                .with_remedy("apply it, or correct upstreamEnvs"),
        );
    }
    // A blocker on one upstream path is irrelevant if the state arrived through another.
    let target = path.last().expect("the path ends at the environment");
    if let Some(state) = &state
        && is_promotable(context, target, state).await?
    {
        let upstream_steps = steps
            .iter_mut()
            .filter(|step| step.standing == Stopped && step.subject != name.to_string());
        upstream_steps.for_each(|step| step.standing = Noted);
    }

    let release = state
        .as_ref()
        .map(State::format_summary)
        .or(version.map(|v| format!("{v:.128}")))
        .unwrap_or("a first release".into());
    let summary = match (steps.iter().find(|step| step.standing == Stopped), steps.last()) {
        (Some(stopped_step), _) => {
            format!("{release} is stopped at {}: {}", stopped_step.subject, stopped_step.detail)
        }
        (None, Some(last_step)) => format!("{release} in {name}: {}", last_step.detail),
        (None, None) => format!("nothing is known about {release}"),
    };
    Ok(Explanation { summary, steps })
}

/// Loads the environment and its transitive upstreams in topological order.
async fn load_upstream_path(
    context: &CommandContext<'_>,
    name: &EnvName,
) -> Result<Vec<EnvironmentRecord>, CommandError> {
    let mut stack = vec![(context.load_record(name).await?.value, false)];
    let mut path = Vec::new();
    let mut visited = HashSet::new();
    while let Some((record, is_expanded)) = stack.pop() {
        if is_expanded {
            path.push(record);
        } else if visited.insert(record.name.clone()) {
            let upstreams = context.engine.load_environments(&record.get_upstreams()).await?;
            stack.push((record, true));
            stack.extend(
                upstreams.into_iter().flatten().rev().map(|upstream| (upstream.value, false)),
            );
        }
    }
    Ok(path)
}

pub async fn find_matching_states(
    context: &CommandContext<'_>,
    record: &EnvironmentRecord,
    selector: StateSelector<'_>,
) -> Result<Vec<SelectedState>, CommandError> {
    match state_selector::find_all_states(context, record, selector).await {
        Err(CommandError::Rejected(error)) if error.code == ErrorCode::NotFound => Ok(Vec::new()),
        other => other,
    }
}

async fn find_newest_on_path(
    context: &CommandContext<'_>,
    path: &[EnvironmentRecord],
) -> Result<Option<State>, CommandError> {
    let mut states = Vec::new();
    for record in path {
        states.extend(context.engine.find_newest_state(record).await?.map(|newest| newest.state));
    }
    Ok(states.into_iter().reduce(|a, b| if is_discovered_after(&b, &a) { b } else { a }))
}

async fn is_promotable(
    context: &CommandContext<'_>,
    record: &EnvironmentRecord,
    state: &State,
) -> Result<bool, CommandError> {
    Ok(!find_matching_states(context, record, StateSelector::State(state.id.as_str()))
        .await?
        .is_empty())
}
