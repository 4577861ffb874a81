//! Each resource is on one line, so a problem's line number identifies its resource.

mod cross_resource;
mod safeguards;
mod single_resource;

use crate::{
    manifest::{Manifests, parse},
    model::ManifestFile,
};

const REPO: &str = "repoURL: 'https://git.example/acme/config'";
const NGINX: &str = "repos: {images: [{repoURL: nginx}]}";

/// `name` may start with `namespace/`.
fn format_resource(kind: &str, name: &str, body: &str) -> String {
    let metadata = match name.split_once('/') {
        Some((namespace, name)) => format!("namespace: {namespace}, name: {name}"),
        None => format!("name: {name}"),
    };
    format!("- {{apiVersion: towpath/v1alpha1, kind: {kind}, metadata: {{{metadata}}}, {body}}}\n")
}

fn format_env(name: &str, subscriptions: &str, mechanisms: &str) -> String {
    let spec = format!("subscriptions: {{{subscriptions}}}, promotionMechanisms: {{{mechanisms}}}");
    format_resource("Environment", name, &format!("spec: {{{spec}}}"))
}

fn format_connection(name: &str, spec: &str) -> String {
    format_resource("Connection", name, &format!("spec: {{{spec}}}"))
}

fn format_upstream(upstream: &str) -> String {
    format!("upstreamEnvs: [{{name: {upstream}}}]")
}

fn format_app(name: &str) -> String {
    format!("argoCDAppUpdates: [{{appName: {name}}}]")
}

fn format_source(fields: &str) -> String {
    format!("argoCDAppUpdates: [{{appName: a, sourceUpdates: [{{{fields}}}]}}]")
}

fn format_git_update(branch: &str, fields: &str) -> String {
    format!("gitRepoUpdates: [{{{REPO}, writeBranch: {branch}, {fields}}}]")
}

fn format_kustomize(path: &str) -> String {
    format!("kustomize: {{images: [{{image: nginx, path: {path}}}]}}")
}

fn parse_manifests(resources: &str) -> Manifests {
    let text = format!("items:\n{resources}");
    parse(&[ManifestFile { name: "f".into(), text }]).unwrap_or_else(|p| panic!("{p:#?}"))
}

/// Formats each problem as `N field: message`, where N is the resource's position in `input`.
fn run_admission(stored: &str, input: &str) -> Result<Vec<String>, Vec<String>> {
    let stored: Vec<_> = match stored {
        "" => Vec::new(),
        _ => parse_manifests(stored).resources().cloned().collect(),
    };
    super::check_manifests(&parse_manifests(input), &stored).map_err(|problems| {
        let describe = |p: crate::model::Problem| {
            format!("{} {}: {}", p.line.unwrap() - 1, p.field.unwrap_or_default(), p.message)
        };
        problems.into_iter().map(describe).collect()
    })
}

/// Expects exactly one problem, containing each `…`-separated fragment of `expected`.
#[track_caller]
fn assert_rejected(stored: &str, input: &str, expected: &str) {
    let problems = run_admission(stored, input).expect_err(input);
    let is_expected =
        problems.len() == 1 && expected.split('…').all(|part| problems[0].contains(part));
    assert!(is_expected, "{input}expected {expected}\nfound {problems:#?}");
}

#[track_caller]
fn assert_accepted(stored: &str, input: &str) {
    assert_eq!(run_admission(stored, input).err(), None, "{input}");
}
