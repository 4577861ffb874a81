//! Notes about missing configuration that promotions need. They do not fail an `apply`.

use std::collections::HashSet;

use super::{connection_index::ConnectionIndex, pipeline::Pipelines};
use crate::{
    manifest::Manifests,
    model::{
        EnvName, Environment, Name, PromotionPolicy, Provider, Resource, SubjectType, quote_value,
    },
};

const MAX_NOTES: usize = 100;

pub(super) fn collect_notes(
    manifests: &Manifests,
    resources: &[&Resource],
    pipelines: &Pipelines,
    connection_index: &ConnectionIndex,
) -> Vec<String> {
    let mut collector = NoteCollector {
        pipelines,
        connection_index,
        environments_with_policy: HashSet::new(),
        groups: HashSet::new(),
        notes: Vec::new(),
    };
    for resource in resources {
        match resource {
            Resource::PromotionPolicy(policy) => {
                collector.environments_with_policy.insert(policy.get_environment())
            }
            Resource::Group(group) => collector
                .groups
                .insert((group.metadata.namespace.as_ref(), group.metadata.name.as_str())),
            _ => continue,
        };
    }
    for resource in manifests.resources() {
        match resource {
            Resource::Environment(environment) => {
                collector.check_environment(environment);
                collector.check_connections(environment);
            }
            Resource::PromotionPolicy(policy) => collector.check_policy(resource, policy),
            Resource::Promotion(promotion) => {
                let promotion_name = promotion.metadata.get_qualified_name();
                collector.check_reference(
                    resource,
                    &promotion_name.resolve_name(None, &promotion.spec.environment),
                );
            }
            _ => {}
        }
    }
    let mut notes = collector.notes;
    let mut unique_notes = HashSet::new();
    notes.retain(|note| unique_notes.insert(note.clone()));
    if notes.len() > MAX_NOTES {
        let omitted_count = notes.len() - MAX_NOTES;
        notes.truncate(MAX_NOTES);
        notes.push(format!("and {omitted_count} more"));
    }
    notes
}

struct NoteCollector<'a> {
    pipelines: &'a Pipelines<'a>,
    connection_index: &'a ConnectionIndex<'a>,
    environments_with_policy: HashSet<EnvName>,
    groups: HashSet<(Option<&'a Name>, &'a str)>,
    notes: Vec<String>,
}

impl NoteCollector<'_> {
    fn check_reference(&mut self, referrer: &Resource, environment: &EnvName) {
        if self.pipelines.get(environment).is_none() {
            let id = referrer.get_id();
            self.notes.push(format!("{id} names Environment {environment}, which does not exist"));
        }
    }

    fn check_environment(&mut self, environment: &Environment) {
        let name = environment.get_name();
        let Some(node) = self.pipelines.get(&name) else { return };
        if !self.environments_with_policy.contains(&name) {
            self.notes.push(format!(
                "Environment {name} has no PromotionPolicy, so only an admin can promote to it, by hand"
            ));
        }
        if !node.downstreams.is_empty() {
            self.check_upstream(environment);
        }
        for upstream in environment.get_upstreams() {
            self.check_reference(node.resource, &upstream);
            self.pipelines
                .get(&upstream)
                .inspect(|upstream_node| self.check_upstream(upstream_node.environment));
        }
    }

    fn check_upstream(&mut self, upstream: &Environment) {
        if !upstream.spec.has_health_checks() && !upstream.spec.assumes_healthy() {
            self.notes.push(format!(
                "Environment {} has no health to check, so it passes nothing downstream; \
                 add verification.checks or, unless it pins Terraform modules, argoCDAppUpdates or \
                 verification.assumeHealthy",
                upstream.get_name()
            ));
        }
    }

    fn check_connections(&mut self, environment: &Environment) {
        let namespace = &environment.metadata.namespace;
        let mechanisms = environment.spec.promotion_mechanisms.merge_all_parts();
        for update in mechanisms.group_updates_by_branch() {
            let repo_url = update.repo.canonical();
            let Some(connection) = self.connection_index.find_git_connection(namespace, repo_url)
            else {
                self.notes.push(format!(
                    "namespace {namespace} can use no Connection for {repo_url}; \
                     to write to it, apply one with type: git and an authSecret"
                ));
                continue;
            };
            let default_provider = update.repo.http_url().host_str().and_then(Provider::from_host);
            if update.requires_pull_request()
                && connection.spec.provider.or(default_provider).is_none()
            {
                self.notes.push(format!(
                    "Connection {} needs a provider to open pull requests on {repo_url}",
                    connection.metadata.name
                ));
            }
        }
        for app in &mechanisms.app_updates {
            let error =
                self.connection_index.find_argocd_connection(namespace, app.server.as_ref()).err();
            self.notes.extend(error.map(|error| error.message));
        }
    }

    fn check_policy(&mut self, resource: &Resource, policy: &PromotionPolicy) {
        let name = policy.get_environment();
        self.check_reference(resource, &name);
        let upstream_count =
            self.pipelines.get(&name).map_or_default(|node| node.environment.get_upstreams().len());
        if policy.enable_auto_promotion && policy.upstreams.is_none() && upstream_count > 1 {
            self.notes.push(format!(
                "Environment {name} has several upstream environments, so it is promoted only by hand"
            ));
        }
        for subject in &policy.authorized_promoters {
            let exists = |namespace| self.groups.contains(&(namespace, subject.name.as_str()));
            if subject.subject_type == SubjectType::Group
                && !exists(Some(&name.namespace))
                && !exists(None)
            {
                self.notes.push(format!(
                    "namespace {} has no Group {}, so naming it in authorizedPromoters grants nothing",
                    name.namespace,
                    quote_value(&subject.name)
                ));
            }
        }
    }
}
