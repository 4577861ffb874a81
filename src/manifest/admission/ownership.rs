//! Detects conflicting claims on things that only one resource may own.

use std::collections::{HashMap, HashSet};

use super::{
    ProblemCollector,
    connection_index::ConnectionIndex,
    enumerate_with_paths,
    parts::{iter_app_updates, iter_git_updates},
    pipeline::Pipelines,
};
use crate::model::{
    AppName, Branch, ChartName, ChartRegistry, Connection, EnvName, Identifier, ImageRepo, KeyPath,
    Name, Part, RepoPath, RepoUrl, Resource, Service,
};

#[derive(PartialEq, Eq, Hash)]
enum Claim<'a> {
    /// The server is the Connection's URL if it resolves, otherwise the value of `server`.
    App(Option<String>, AppName),
    Value(&'a RepoUrl, &'a Branch, &'a RepoPath, Value<'a>),
    /// A block name in a directory of Terraform files.
    Block(&'a RepoUrl, &'a Branch, &'a str, Block<'a>),
    Policy(EnvName),
    Hook(&'a Name),
    Prefix(Service, &'a str, NamespaceScope<'a>),
}

#[derive(PartialEq, Eq, Hash)]
enum Value<'a> {
    Image(&'a ImageRepo),
    Key(&'a KeyPath),
    Dependency(&'a ChartRegistry, &'a ChartName),
    WholeFile,
}

#[derive(PartialEq, Eq, Hash)]
enum Block<'a> {
    Module(&'a Identifier),
    Output(String),
}

#[derive(PartialEq, Eq, Hash)]
enum NamespaceScope<'a> {
    Own(&'a Name),
    Listed(&'a Name),
    All,
}

impl Claim<'_> {
    fn format_conflict(&self, owner: &str) -> String {
        match self {
            Self::App(_, app) => {
                format!("Argo CD application {app} is also named by {owner}; name it only once")
            }
            Self::Value(_, branch, path, value) => {
                let value = match value {
                    Value::Image(image) => format!("image {image}"),
                    Value::Key(key) => format!("key {key}"),
                    Value::Dependency(_, name) => format!("dependency {name}"),
                    Value::WholeFile => "everything".to_owned(),
                };
                format!("{value} in {path} on {branch} is also set by {owner}; set it only once")
            }
            Self::Block(_, _, directory, block) => {
                let block = match block {
                    Block::Module(name) => format!("module {name}"),
                    Block::Output(name) => format!("output {name}"),
                };
                format!("{block} in {directory} is also declared by {owner}; rename one")
            }
            Self::Policy(name) => format!("{name} already has {owner}; merge the two policies"),
            Self::Hook(name) => format!("/hooks/{name} already belongs to {owner}; rename one"),
            Self::Prefix(_, prefix, _) => format!(
                "conflicts with {owner} for {prefix}; give one a longer url, or other namespaces"
            ),
        }
    }
}

/// `resources` lists stored resources first, so the later of two claims is the one to reject.
pub(super) fn check_ownership(
    resources: &[&Resource],
    pipelines: &Pipelines,
    connection_index: &ConnectionIndex,
    collector: &mut ProblemCollector,
) {
    let unrestricted_prefixes: HashSet<_> =
        resources.iter().filter_map(|resource| get_unrestricted_prefix(resource)).collect();
    let mut owners: HashMap<Claim, &Resource> = HashMap::new();
    for &resource in resources {
        let claims = match resource {
            Resource::Environment(environment) => {
                let name = environment.get_name();
                let parts = pipelines.get(&name).into_iter().flat_map(|node| &node.parts);
                parts.flat_map(|part| list_part_claims(&name, part, connection_index)).collect()
            }
            Resource::PromotionPolicy(policy) => {
                vec![("environment".into(), Claim::Policy(policy.get_environment()))]
            }
            Resource::Receiver(receiver) => {
                vec![("metadata.name".into(), Claim::Hook(&receiver.metadata.name))]
            }
            Resource::Connection(connection) => {
                list_connection_claims(connection, &unrestricted_prefixes)
            }
            Resource::Group(_)
            | Resource::Freeze(_)
            | Resource::Notifier(_)
            | Resource::Promotion(_) => continue,
        };
        for (field, claim) in claims {
            let Some(&owner) = owners.get(&claim) else {
                owners.insert(claim, resource);
                continue;
            };
            if collector.is_input(resource) {
                let owner = match std::ptr::eq(owner, resource) {
                    true if field.contains(".instanced.") => {
                        "an earlier entry or instance (is {instance} missing?)".into()
                    }
                    true => "an earlier entry".into(),
                    false => owner.get_id().to_string(),
                };
                collector.open_report(resource).add_problem(field, claim.format_conflict(&owner));
            }
        }
    }
}

/// The service and URL prefix of `resource`, if it is a Connection that every namespace may use.
fn get_unrestricted_prefix(resource: &Resource) -> Option<(Service, &str)> {
    let Resource::Connection(Connection { metadata, spec }) = resource else { return None };
    let is_unrestricted = metadata.namespace.is_none() && spec.namespaces.is_none();
    is_unrestricted.then(|| (spec.service, spec.url.canonical()))
}

fn list_connection_claims<'a>(
    connection: &'a Connection,
    unrestricted_prefixes: &HashSet<(Service, &str)>,
) -> Vec<(String, Claim<'a>)> {
    let service = connection.spec.service;
    let prefix = connection.spec.url.canonical();
    let scopes = match (&connection.metadata.namespace, &connection.spec.namespaces) {
        // Argo CD Connections are selected by name, not by prefix.
        _ if service == Service::ArgoCd => Vec::new(),
        (Some(namespace), _) => vec![NamespaceScope::Own(namespace)],
        (None, Some(namespaces)) if !unrestricted_prefixes.contains(&(service, prefix)) => {
            namespaces
                .iter()
                .collect::<HashSet<_>>()
                .into_iter()
                .map(NamespaceScope::Listed)
                .collect()
        }
        (None, _) => vec![NamespaceScope::All],
    };
    let claim = |scope| ("spec.url".to_owned(), Claim::Prefix(service, prefix, scope));
    scopes.into_iter().map(claim).collect()
}

/// One part may write several modules to a file, but no other part may write that file.
fn list_module_claims<'a>(part: &'a Part) -> Vec<(String, Claim<'a>)> {
    let mut claims = Vec::new();
    let mut files = HashSet::new();
    for (field, entry) in iter_git_updates(part) {
        let repo = &entry.repo_url;
        let branch = &entry.write_branch;
        for (field, module) in
            enumerate_with_paths(format!("{field}.terraform.modules"), entry.get_modules())
        {
            let name = &module.name;
            let file = &module.file;
            if files.insert((repo, branch, file)) {
                claims.push((
                    format!("{field}.file"),
                    Claim::Value(repo, branch, file, Value::WholeFile),
                ));
            }
            let directory = file.as_str().rsplit_once('/').map_or(".", |(directory, _)| directory);
            let outputs: HashSet<_> =
                module.outputs.iter().chain(&module.sensitive_outputs).collect();
            let outputs =
                outputs.into_iter().map(|output| Block::Output(format!("{name}_{output}")));
            let claim =
                |block| (format!("{field}.name"), Claim::Block(repo, branch, directory, block));
            claims.extend(outputs.chain([Block::Module(name)]).map(claim));
        }
    }
    claims
}

fn list_part_claims<'a>(
    name: &EnvName,
    part: &'a Part,
    connection_index: &ConnectionIndex,
) -> Vec<(String, Claim<'a>)> {
    let mut claims = list_module_claims(part);
    for (field, entry) in iter_git_updates(part) {
        let mut claim = |field, path, value| {
            claims.push((field, Claim::Value(&entry.repo_url, &entry.write_branch, path, value)));
        };
        if let Some(kustomize) = &entry.kustomize {
            for (field, target) in
                enumerate_with_paths(format!("{field}.kustomize.images"), &kustomize.images)
            {
                claim(field, &target.path, Value::Image(&target.image));
            }
        }
        if let Some(helm) = &entry.helm {
            for (field, target) in
                enumerate_with_paths(format!("{field}.helm.images"), &helm.images)
            {
                claim(field, &target.values_file_path, Value::Key(&target.key));
            }
            for (field, chart) in enumerate_with_paths(format!("{field}.helm.charts"), &helm.charts)
            {
                claim(
                    field,
                    &chart.chart_path,
                    Value::Dependency(&chart.registry_url, &chart.name),
                );
            }
        }
    }
    for (field, app) in iter_app_updates(part) {
        let server =
            match connection_index.find_argocd_connection(&name.namespace, app.server.as_ref()) {
                Ok(connection) => Some(connection.spec.url.canonical().to_owned()),
                Err(_) => app.server.as_ref().map(Name::to_string),
            };
        claims.push((format!("{field}.appName"), Claim::App(server, app.get_app_name(name))));
    }
    claims
}
