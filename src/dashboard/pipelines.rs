//! Groups environments into pipelines and stages, and summarizes each environment.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::{
    domain::{
        ordering::is_discovered_after,
        status_problems::{StatusProblem, list_problems},
    },
    model::{EnvName, EnvironmentView, HealthStatus, Hold, State},
};

/// The summary of an environment.
#[derive(Serialize)]
pub struct Card {
    pub id: EnvName,
    pub upstreams: Vec<EnvName>,
    /// The repositories and charts that it subscribes to.
    pub sources: Vec<String>,
    pub version: Option<String>,
    pub health: Option<HealthStatus>,
    /// How many of the available states are newer than the current one.
    pub behind: usize,
    pub blocker: Option<String>,
    pub is_failing: bool,
    pub is_promoting: bool,
    pub needs_approval: bool,
    pub hold: Option<Hold>,
}

impl Card {
    pub fn from_view(view: &EnvironmentView) -> Self {
        let id = view.metadata.get_qualified_name();
        let status = &view.status;
        let current = status.current_state.as_ref();
        let health = current.and_then(|state| state.health.as_ref());
        let is_unhealthy = health.is_some_and(|health| health.status == HealthStatus::Unhealthy);
        let problems = list_problems(view).into_iter().map(|problem| match problem {
            StatusProblem::HealthIssue(message) | StatusProblem::Error(message) => {
                message.to_owned()
            }
        });
        let problems = problems.reduce(|first, second| format!("{first}; {second}"));
        let is_newer_state =
            |state: &&State| current.is_none_or(|current| is_discovered_after(state, current));
        let newer_count = status.available_states.iter().filter(is_newer_state).count();
        let waiting = status.waiting.as_ref().filter(|_| newer_count > 0 || current.is_none());
        let sources = view.spec.get_repo_subscriptions().into_iter();
        Self {
            upstreams: view.spec.get_upstreams(&id),
            id,
            sources: sources
                .map(|subscription| subscription.get_source_id().get_location().to_owned())
                .collect(),
            version: current.map(State::format_summary),
            health: health.map(|health| health.status),
            behind: newer_count,
            blocker: problems.or(waiting.cloned()),
            is_failing: is_unhealthy || status.error.is_some(),
            is_promoting: !status.promotions.is_empty(),
            needs_approval: status.awaiting_approval.is_some(),
            hold: status.hold.clone(),
        }
    }
}

/// Environments connected by subscriptions. Each is in a later stage than its upstreams.
#[derive(Serialize)]
pub struct Pipeline {
    pub sources: BTreeSet<String>,
    pub stages: Vec<Vec<Card>>,
}

impl Pipeline {
    pub fn iter_cards(&self) -> impl Iterator<Item = &Card> {
        self.stages.iter().flatten()
    }
}

/// Ignores upstreams that are not in `cards`.
pub fn group_into_pipelines(mut cards: Vec<Card>) -> Vec<Pipeline> {
    cards.sort_by(|a, b| a.id.cmp(&b.id));
    let position = |id: &EnvName| cards.binary_search_by(|card| card.id.cmp(id)).ok();
    let edges: Vec<(usize, usize)> = (0..cards.len())
        .flat_map(|to| cards[to].upstreams.iter().filter_map(position).map(move |from| (from, to)))
        .collect();

    // Each pass propagates depths and groups by at least one edge. The bound terminates a cycle.
    let mut depth = vec![0; cards.len()];
    let mut group = Vec::from_iter(0..cards.len());
    for _ in 0..cards.len() {
        let mut has_converged = true;
        for &(from, to) in &edges {
            has_converged &= depth[to] > depth[from] && group[to] == group[from];
            depth[to] = depth[to].max(depth[from] + 1);
            let min_group = group[from].min(group[to]);
            group[from] = min_group;
            group[to] = min_group;
        }
        if has_converged {
            break;
        }
    }

    let mut groups: BTreeMap<usize, BTreeMap<usize, Vec<Card>>> = BTreeMap::new();
    for (index, card) in cards.into_iter().enumerate() {
        groups.entry(group[index]).or_default().entry(depth[index]).or_default().push(card);
    }
    let to_pipeline = |stages: BTreeMap<usize, Vec<Card>>| Pipeline {
        sources: stages.values().flatten().flat_map(|card| card.sources.clone()).collect(),
        stages: stages.into_values().collect(),
    };
    groups.into_values().map(to_pipeline).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `b<a,c` is an environment `b` with the upstreams `a` and `c`.
    fn format_pipelines(environments: &str) -> Vec<String> {
        let card = |text: &str| {
            let mut names = text.split(['<', ',']).map(|name| name.parse().unwrap());
            Card {
                id: names.next().unwrap(),
                upstreams: names.collect(),
                sources: Vec::new(),
                version: None,
                health: None,
                behind: 0,
                blocker: None,
                is_failing: false,
                is_promoting: false,
                needs_approval: false,
                hold: None,
            }
        };
        let names = |stage: &Vec<Card>| stage.iter().map(|card| card.id.name.as_str()).collect();
        let stages = |pipeline: Pipeline| {
            pipeline.stages.iter().map(names).collect::<Vec<String>>().join(" ")
        };
        group_into_pipelines(environments.split(' ').map(card).collect())
            .into_iter()
            .map(stages)
            .collect()
    }

    #[test]
    fn environment_sorts_after_all_upstreams() {
        assert_eq!(format_pipelines("a<b,c b<d c<d d"), ["d bc a"]);
        assert_eq!(format_pipelines("a b<a c<a,b"), ["a b c"]);
        assert_eq!(format_pipelines("a b c<a,b x y<x"), ["ab c", "x y"]);
    }

    #[test]
    fn missing_upstream_or_cycle_drops_no_environment() {
        assert_eq!(format_pipelines("a<gone b<a"), ["a b"]);
        assert_eq!(format_pipelines("a<b b<a"), ["a b"]);
    }
}
