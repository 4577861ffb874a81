//! Whether an AppProject allows an application's kinds and destinations, by Argo CD's own rules.

use std::{cell::RefCell, collections::HashMap};

use globset::{Glob, GlobMatcher};

use super::objects::{Inventory, ObjectId};
use crate::model::{Application, Destination, KindPattern, Preflight, ProjectRules};

pub(super) fn check_project(
    app: &Application,
    rules: &ProjectRules,
    inventory: &Inventory,
    report: &mut Preflight,
) {
    let project = Project { rules, destination: app.get_destination(), globs: RefCell::default() };
    let name = app.get_project();
    if rules.permit_only_project_scoped_clusters {
        report.not_checked.push(format!("whether the cluster is one of project {name}'s own"));
    }
    let mut namespaces = vec![project.destination.namespace.as_str()];
    for (id, desired) in &inventory.desired {
        let kind =
            if id.group.is_empty() { id.kind.clone() } else { format!("{}/{}", id.group, id.kind) };
        let scopes =
            desired.is_namespaced.map_or([true, false], |is_namespaced| [is_namespaced; 2]);
        match scopes.map(|is_namespaced| project.allows_kind(id, is_namespaced)) {
            [true, true] => {}
            [false, false] => report.problems.push(format!(
                "project {name} does not allow {kind}; allow it there, or take it out of the manifests"
            )),
            _ => report.not_checked.push(format!(
                "whether project {name} allows {kind}, which depends on whether that has a namespace"
            )),
        }
        match desired.is_namespaced {
            Some(true) => namespaces.push(&id.namespace),
            None if id.namespace != project.destination.namespace => report
                .not_checked
                .push(format!("whether project {name} allows the namespace of {id}")),
            _ => {}
        }
    }
    namespaces.sort_unstable();
    namespaces.dedup();
    let cluster =
        [&project.destination.server, &project.destination.name].map(String::as_str).concat();
    for namespace in namespaces {
        let destination = format!("namespace {namespace:?} of cluster {cluster}");
        match project.allows_destination(namespace) {
            Some(true) => {}
            Some(false) => report.problems.push(format!(
                "project {name} does not allow {destination}; add it to the project's destinations"
            )),
            None => report.not_checked.push(format!(
                "whether project {name} allows {destination}, as one names the cluster by name and the other by server"
            )),
        }
    }
}

struct Project<'a> {
    rules: &'a ProjectRules,
    destination: Destination,
    globs: RefCell<HashMap<String, Option<GlobMatcher>>>,
}

#[derive(Clone, Copy, PartialEq)]
enum RuleEffect {
    Allow,
    Deny,
    NoMatch,
}

impl Project<'_> {
    fn matches_glob(&self, pattern: &str, text: &str) -> bool {
        let mut globs = self.globs.borrow_mut();
        let compile = || Some(Glob::new(pattern).ok()?.compile_matcher());
        let glob = globs.entry(pattern.to_owned()).or_insert_with(compile);
        pattern == text || glob.as_ref().is_some_and(|glob| glob.is_match(text))
    }

    fn matches_negatable_glob(&self, pattern: &str, text: &str) -> bool {
        match pattern.strip_prefix('!') {
            Some(denied) => !self.matches_glob(denied, text),
            None => self.matches_glob(pattern, text),
        }
    }

    fn allows_kind(&self, id: &ObjectId, is_namespaced: bool) -> bool {
        let is_listed = |list: &[KindPattern]| {
            list.iter().any(|KindPattern { group, kind, name }| {
                self.matches_glob(group, &id.group)
                    && self.matches_glob(kind, &id.kind)
                    && (name.is_empty() || self.matches_glob(name, &id.name))
            })
        };
        let rules = self.rules;
        if is_namespaced {
            let allowed = &rules.namespace_resource_whitelist;
            (allowed.is_empty() || is_listed(allowed))
                && !is_listed(&rules.namespace_resource_blacklist)
        } else {
            is_listed(&rules.cluster_resource_whitelist)
                && !is_listed(&rules.cluster_resource_blacklist)
        }
    }

    /// `None` if the result depends on mapping the cluster's name to its server URL, which only
    /// Argo CD can do.
    fn allows_destination(&self, namespace: &str) -> Option<bool> {
        let rule_effects: Vec<_> = self
            .rules
            .destinations
            .iter()
            .map(|rule| self.list_rule_effects(rule, namespace))
            .collect();
        let is_certain = |effect| {
            rule_effects.iter().any(|effects| effects.iter().all(|candidate| *candidate == effect))
        };
        let is_possible = |effect| rule_effects.iter().any(|effects| effects.contains(&effect));
        if is_certain(RuleEffect::Deny) || !is_possible(RuleEffect::Allow) {
            return Some(false);
        }
        (is_certain(RuleEffect::Allow) && !is_possible(RuleEffect::Deny)).then_some(true)
    }

    /// Returns every effect that `rule` could have.
    fn list_rule_effects(&self, rule: &Destination, namespace: &str) -> Vec<RuleEffect> {
        let list_match_results = |pattern: &str, actual: &str| match (pattern, actual) {
            ("", _) => vec![false],
            ("*", _) => vec![true],
            (_, "") => vec![true, false],
            _ => vec![self.matches_negatable_glob(pattern, actual)],
        };
        let matches_namespace = self.matches_negatable_glob(&rule.namespace, namespace);
        let denies = |pattern: &str, is_matched: bool| !is_matched && pattern.starts_with('!');
        let mut effects = Vec::new();
        for matches_name in list_match_results(&rule.name, &self.destination.name) {
            for matches_server in list_match_results(&rule.server, &self.destination.server) {
                effects.push(if (matches_name || matches_server) && matches_namespace {
                    RuleEffect::Allow
                } else if denies(&rule.name, matches_name)
                    || (denies(&rule.server, matches_server) && matches_namespace)
                    || (denies(&rule.namespace, matches_namespace) && matches_server)
                {
                    RuleEffect::Deny
                } else {
                    RuleEffect::NoMatch
                });
            }
        }
        effects
    }
}
