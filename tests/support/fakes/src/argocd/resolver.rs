//! Fake repo server: resolves a source to a revision and manifests.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    process::Command,
    sync::Mutex,
};

use serde_json::Value;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ResolvedSource {
    pub revision: String,
    /// Any text that changes when the rendered manifests would.
    pub manifests: String,
}

/// Reads local repositories, given by `repoURL`. The manifests are the text of every file under
/// the source's `path`. A chart's revision is its `targetRevision`.
pub fn create_git_resolver<U: Into<String>, P: Into<PathBuf>>(
    repositories: impl IntoIterator<Item = (U, P)>,
) -> impl Fn(&Value) -> Result<ResolvedSource, String> + Send + 'static {
    let repositories: HashMap<String, PathBuf> =
        repositories.into_iter().map(|(url, path)| (url.into(), path.into())).collect();
    let cache: Mutex<HashMap<(String, String), String>> = Mutex::default();
    move |source| {
        let text = |field: &str| source[field].as_str().filter(|text| !text.is_empty());
        let target = text("targetRevision").unwrap_or("HEAD");
        if let Some(chart) = text("chart") {
            let manifests = format!("chart: {chart}-{target}\n");
            return Ok(ResolvedSource { revision: target.to_owned(), manifests });
        }
        let directory = text("repoURL").and_then(|url| repositories.get(url));
        let directory = directory.ok_or("repository not found")?;
        let revision =
            run_git(directory, &["rev-parse", "--verify", &format!("{target}^{{commit}}")])
                .ok_or_else(|| format!("unable to resolve '{target}' to a commit SHA"))?;
        let revision = revision.trim().to_owned();
        let Some(path) = text("path") else {
            return Ok(ResolvedSource { revision, manifests: String::new() });
        };
        let mut cache = cache.lock().unwrap();
        let key = (revision.clone(), path.to_owned());
        if !cache.contains_key(&key) {
            let lines = run_git(directory, &["grep", "-z", "-I", "-e", "", &revision, "--", path]);
            let lines = lines.ok_or(format!("{path}: app path does not exist"))?;
            cache.insert(key.clone(), join_documents(&lines));
        }
        Ok(ResolvedSource { revision, manifests: cache[&key].clone() })
    }
}

/// Joins `lines` of the form `file\0text` into one YAML document per file.
fn join_documents(lines: &str) -> String {
    let mut documents = String::new();
    let mut previous_file = None;
    for (file, text) in lines.split_inclusive('\n').filter_map(|line| line.split_once('\0')) {
        if previous_file.replace(file).is_some_and(|previous_file| previous_file != file) {
            documents.push_str("---\n");
        }
        documents.push_str(text);
    }
    documents
}

fn run_git(directory: &Path, args: &[&str]) -> Option<String> {
    let output = Command::new("git")
        .envs([("GIT_CONFIG_GLOBAL", "/dev/null"), ("GIT_CONFIG_NOSYSTEM", "1")])
        .arg("-C")
        .arg(directory)
        .args(args)
        .output()
        .expect("failed to run git");
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
}
