//! Finds the images that a kustomization uses, based on its local files.
//!
//! Kustomize matches an `images` entry textually. A new entry with an equivalent but different
//! name, or for an unused image, would be committed and have no effect.

use std::{
    collections::{BTreeSet, HashSet},
    sync::LazyLock,
};

use regex::bytes::Regex;

use super::{
    KUSTOMIZATION_NAMES,
    reference::Reference,
    yaml::{Document, Node},
};
use crate::model::{Entry, Files, RepoPath};

/// Fields that can add or rename an image in ways that this module does not analyze.
const OPAQUE_FIELDS: [&str; 9] = [
    "generators",
    "helmChartInflationGenerator",
    "helmCharts",
    "patches",
    "patchesJson6902",
    "patchesStrategicMerge",
    "replacements",
    "transformers",
    "vars",
];
const MAX_DEPTH: usize = 10;
/// Limit on visited files and directories. Exceeding it sets `is_partial`.
const MAX_VISITED_PATHS: usize = 1000;

static IMAGE_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?-u)(?:image|reference)"?\s*:\s*(?:&\S+\s+)?["']?([^\s"',}]+)"#)
        .expect("the pattern is valid")
});

#[derive(Default)]
pub(super) struct ImageUsage {
    /// Without tag or digest.
    pub names: BTreeSet<String>,
    /// Referenced paths that are not in `files`.
    pub unread_paths: BTreeSet<RepoPath>,
    /// Whether `names` may be incomplete.
    pub is_partial: bool,
    visited_paths: HashSet<RepoPath>,
}

impl ImageUsage {
    pub fn from_kustomization(files: &Files, directory: &RepoPath) -> Self {
        let mut usage = Self::default();
        usage.names = usage.visit_path(files, directory, 0);
        usage
    }

    fn visit_path(&mut self, files: &Files, path: &RepoPath, depth: usize) -> BTreeSet<String> {
        let is_within_limits = depth < MAX_DEPTH && self.visited_paths.len() < MAX_VISITED_PATHS;
        let is_new = is_within_limits && self.visited_paths.insert(path.clone());
        let candidates = KUSTOMIZATION_NAMES.iter().filter_map(|name| path.join(name).ok());
        let kustomization = candidates.clone().find_map(|file| match files.get(&file)? {
            Entry::File { contents, .. } => Document::parse(&file, contents).ok(),
            _ => None,
        });
        let names =
            match (files.get(path), kustomization.as_ref().map(Document::require_single_map)) {
                _ if !is_new => None,
                (Some(Entry::File { contents, .. }), _) => Some(extract_image_names(contents)),
                (_, Some(Ok(root))) => Some(self.visit_kustomization(files, path, &root, depth)),
                (None, None) => {
                    self.unread_paths.insert(path.clone());
                    let is_file = [".yaml", ".yml", ".json"]
                        .iter()
                        .any(|extension| path.as_str().ends_with(extension));
                    self.unread_paths.extend(candidates.filter(|_| !is_file));
                    None
                }
                _ => None,
            };
        self.is_partial |= names.is_none();
        names.unwrap_or_default()
    }

    fn visit_kustomization(
        &mut self,
        files: &Files,
        directory: &RepoPath,
        root: &Node,
        depth: usize,
    ) -> BTreeSet<String> {
        let get_field = |name: &str| root.get_field(name).ok().flatten();
        let resources: Vec<Node> = ["resources", "bases", "components"]
            .into_iter()
            .filter_map(get_field)
            .flat_map(|list| list.get_first_items(MAX_VISITED_PATHS + 1))
            .collect();
        // Without resources, it is a component that modifies those of another kustomization.
        self.is_partial |=
            resources.is_empty() || OPAQUE_FIELDS.into_iter().any(|name| get_field(name).is_some());
        let mut names = BTreeSet::new();
        for resource in &resources {
            let local_path = resource.as_text().filter(|text| !text.contains([':', '?']));
            match local_path.and_then(|text| directory.join(text).ok()) {
                Some(path) => names.extend(self.visit_path(files, &path, depth + 1)),
                None => self.is_partial = true,
            }
        }
        for entry in get_field("images").iter().flat_map(Node::get_items) {
            let text = |key| entry.get_field_text(key).ok().flatten();
            if let Some((name, new_name)) = text("name").zip(text("newName")) {
                names.remove(Reference::parse(name).name);
                names.insert(new_name.to_owned());
            }
        }
        names
    }
}

fn extract_image_names(manifests: &[u8]) -> BTreeSet<String> {
    let get_name = |captures: regex::bytes::Captures| {
        Reference::parse(&String::from_utf8_lossy(&captures[1])).name.to_owned()
    };
    IMAGE_PATTERN.captures_iter(manifests).map(get_name).collect()
}
