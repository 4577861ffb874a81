//! The graph of environments, and the artifacts that can reach each one.

use std::{
    collections::{BTreeMap, HashMap},
    fmt::Display,
    rc::Rc,
};

use super::{ProblemCollector, SUBSCRIPTIONS_FIELD, UPSTREAMS_FIELD, parts};
use crate::model::{
    Branch, ChartName, ChartRegistry, EnvName, Environment, ImageRepo, Part, RepoUrl, Resource,
};

/// A subscription of an environment or of one of its ancestors.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) enum SubscriptionKey {
    Image(ImageRepo),
    Chart(ChartRegistry, ChartName),
    AnyChart(ChartRegistry),
    Commit(RepoUrl),
    /// `None` is the default branch.
    Branch(RepoUrl, Option<Branch>),
    /// An upstream environment is missing, so any artifact may be reachable.
    Unknown,
}

/// A sparse bit set, which keeps merging cheap where pipelines join.
type SparseBitSet = BTreeMap<usize, u64>;

pub(super) struct PipelineNode<'a> {
    pub resource: &'a Resource,
    pub environment: &'a Environment,
    pub parts: Vec<Part<'a>>,
    pub is_input: bool,
    pub downstreams: Vec<usize>,
    upstreams: Vec<usize>,
    subscriptions: Rc<SparseBitSet>,
    /// The nearest node in the input among this node and its ancestors.
    input_ancestor: Option<usize>,
}

pub(super) struct Pipelines<'a> {
    pub nodes: Vec<PipelineNode<'a>>,
    index_by_name: HashMap<EnvName, usize>,
    bit_by_key: HashMap<SubscriptionKey, usize>,
}

impl<'a> Pipelines<'a> {
    /// Also reports cycles to `collector`.
    pub fn new(resources: &[&'a Resource], collector: &mut ProblemCollector) -> Self {
        let build_node = |&resource: &&'a Resource| match resource {
            Resource::Environment(environment) => Some(PipelineNode {
                resource,
                environment,
                parts: parts::expand_parts(environment),
                is_input: collector.is_input(resource),
                downstreams: Vec::new(),
                upstreams: Vec::new(),
                subscriptions: Rc::default(),
                input_ancestor: None,
            }),
            _ => None,
        };
        let nodes: Vec<PipelineNode> = resources.iter().filter_map(build_node).collect();
        let index_by_name =
            nodes.iter().enumerate().map(|(i, s)| (s.environment.get_name(), i)).collect();
        let mut pipelines = Self { nodes, index_by_name, bit_by_key: HashMap::new() };
        (0..pipelines.nodes.len()).for_each(|index| pipelines.link_node(index));
        let pending_upstreams = pipelines.propagate_subscriptions();
        pipelines.reject_cycles(&pending_upstreams, collector);
        pipelines
    }

    pub fn get(&self, name: &EnvName) -> Option<&PipelineNode<'a>> {
        self.index_by_name.get(name).map(|&index| &self.nodes[index])
    }

    pub fn is_subscribed(&self, node: &PipelineNode, key: &SubscriptionKey) -> bool {
        let is_set = |bit: &usize| {
            node.subscriptions.get(&(bit / 64)).is_some_and(|w| w >> (bit % 64) & 1 == 1)
        };
        self.bit_by_key.get(key).is_some_and(is_set)
    }

    pub fn can_receive(&self, node: &PipelineNode, key: &SubscriptionKey) -> bool {
        self.is_subscribed(node, key) || self.is_subscribed(node, &SubscriptionKey::Unknown)
    }

    /// Reports a problem with `field` of `node`, or on its `input_ancestor` if `node` is stored.
    pub fn add_problem(
        &self,
        node: &PipelineNode,
        field: &str,
        message: impl Display,
        collector: &mut ProblemCollector,
    ) {
        if node.is_input {
            collector.open_report(node.resource).add_problem(field, message);
        } else if let Some(input_ancestor) = node.input_ancestor {
            let name = node.environment.get_name();
            let message = format!("would break Environment {name} downstream: {field}: {message}");
            collector
                .open_report(self.nodes[input_ancestor].resource)
                .add_problem(SUBSCRIPTIONS_FIELD, message);
        }
    }

    fn link_node(&mut self, index: usize) {
        let environment = self.nodes[index].environment;
        let mut keys = list_subscription_keys(environment);
        for name in environment.get_upstreams() {
            match self.index_by_name.get(&name) {
                Some(&upstream) => {
                    self.nodes[index].upstreams.push(upstream);
                    self.nodes[upstream].downstreams.push(index);
                }
                None => keys.push(SubscriptionKey::Unknown),
            }
        }
        // Empty subscriptions are already reported; avoid a further problem for every mechanism.
        if keys.is_empty() && self.nodes[index].upstreams.is_empty() {
            keys.push(SubscriptionKey::Unknown);
        }
        keys.into_iter().for_each(|key| self.add_subscription(index, key));
    }

    fn add_subscription(&mut self, index: usize, key: SubscriptionKey) {
        let next_bit = self.bit_by_key.len();
        let bit = *self.bit_by_key.entry(key).or_insert(next_bit);
        *Rc::make_mut(&mut self.nodes[index].subscriptions).entry(bit / 64).or_default() |=
            1 << (bit % 64);
    }

    /// Visits nodes in topological order. Returns each node's count of unvisited upstreams, which
    /// is zero except in or downstream of a cycle.
    fn propagate_subscriptions(&mut self) -> Vec<usize> {
        let mut pending_upstreams: Vec<usize> =
            self.nodes.iter().map(|node| node.upstreams.len()).collect();
        let mut ready: Vec<usize> =
            (0..pending_upstreams.len()).filter(|&i| pending_upstreams[i] == 0).collect();
        while let Some(index) = ready.pop() {
            if self.nodes[index].is_input {
                self.nodes[index].input_ancestor = Some(index);
            }
            let subscriptions = self.nodes[index].subscriptions.clone();
            let input_ancestor = self.nodes[index].input_ancestor;
            for downstream in self.nodes[index].downstreams.clone() {
                let node = &mut self.nodes[downstream];
                node.input_ancestor = node.input_ancestor.or(input_ancestor);
                if node.subscriptions.is_empty() {
                    node.subscriptions = subscriptions.clone();
                } else if node.subscriptions != subscriptions {
                    let merged = Rc::make_mut(&mut node.subscriptions);
                    subscriptions.iter().for_each(|(&word_index, word)| {
                        *merged.entry(word_index).or_default() |= word
                    });
                }
                pending_upstreams[downstream] -= 1;
                if pending_upstreams[downstream] == 0 {
                    ready.push(downstream);
                }
            }
        }
        for index in (0..pending_upstreams.len()).filter(|&i| pending_upstreams[i] > 0) {
            self.add_subscription(index, SubscriptionKey::Unknown);
        }
        pending_upstreams
    }

    /// From a node with pending upstreams, a traversal of such upstreams always reaches a cycle.
    fn reject_cycles(&self, pending_upstreams: &[usize], collector: &mut ProblemCollector) {
        let mut is_visited = vec![false; pending_upstreams.len()];
        for start in (0..pending_upstreams.len()).filter(|&i| pending_upstreams[i] > 0) {
            let mut path = Vec::new();
            let mut next = Some(start);
            while let Some(index) = next.filter(|&index| !is_visited[index]) {
                is_visited[index] = true;
                path.push(index);
                next = self.nodes[index]
                    .upstreams
                    .iter()
                    .copied()
                    .find(|&upstream| pending_upstreams[upstream] > 0);
            }
            let Some(cycle_start) = path.iter().position(|&index| Some(index) == next) else {
                continue;
            };
            let cycle = &mut path[cycle_start..];
            let Some(input_offset) = cycle.iter().position(|&i| self.nodes[i].is_input) else {
                continue;
            };
            cycle.rotate_left(input_offset);
            let name = |&index: &usize| self.nodes[index].environment.get_name().to_string();
            let mut names: Vec<String> = cycle.iter().take(8).map(name).collect();
            if cycle.len() > names.len() {
                names.push(format!("{} more", cycle.len() - names.len()));
            }
            names.push(name(&cycle[0]));
            let message = format!("makes a cycle ({}); remove one link", names.join(" follows "));
            collector
                .open_report(self.nodes[cycle[0]].resource)
                .add_problem(UPSTREAMS_FIELD, message);
        }
    }
}

fn list_subscription_keys(environment: &Environment) -> Vec<SubscriptionKey> {
    let Some(repos) = &environment.spec.subscriptions.repos else { return Vec::new() };
    let mut keys: Vec<_> =
        repos.images.iter().map(|i| SubscriptionKey::Image(i.repo_url.clone())).collect();
    for chart in &repos.charts {
        keys.push(SubscriptionKey::Chart(chart.registry_url.clone(), chart.name.clone()));
        keys.push(SubscriptionKey::AnyChart(chart.registry_url.clone()));
    }
    for git in &repos.git {
        keys.push(SubscriptionKey::Commit(git.repo_url.clone()));
        // Tags are assumed to be on the default branch, where a write would revert later commits.
        keys.push(SubscriptionKey::Branch(git.repo_url.clone(), git.branch.clone()));
    }
    keys
}
