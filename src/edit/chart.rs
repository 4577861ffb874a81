//! Sets dependencies of an umbrella chart: in `Chart.yaml`, `Chart.lock` and `charts/`.

use super::{
    EditInputs, ValueEdit,
    chart_lock::{Dependency, compute_digest},
    file_editor::{FileEditor, join_path, list_directory},
    suggestion::find_closest_match,
    yaml::{Document, Edit, Node},
};
use crate::model::{
    Chart, ChartRegistry, Constraint, Files, HelmDependency, OperationError, RepoPath,
};

const MANIFEST_FILE: &str = "Chart.yaml";
const LOCK_FILE: &str = "Chart.lock";
pub(super) const VENDOR_DIRECTORY: &str = "charts";
pub(super) const ENTRY_NAMES: [&str; 3] = [MANIFEST_FILE, LOCK_FILE, VENDOR_DIRECTORY];

pub(super) fn set_dependencies(
    editor: &mut FileEditor,
    directory: &RepoPath,
    targets: &[&HelmDependency],
    inputs: &EditInputs,
) -> Result<(), OperationError> {
    let manifest_path = join_path(directory, MANIFEST_FILE)?;
    let lock_path = join_path(directory, LOCK_FILE)?;
    let manifest = editor.open_document(&manifest_path)?;
    let lock = editor
        .files
        .contains_key(&lock_path)
        .then(|| editor.open_document(&lock_path))
        .transpose()?;
    let mut required = DependencyList::from_document(&manifest)?;
    let mut locked = lock.as_ref().map(DependencyList::from_document).transpose()?;
    if let Some(locked) = &locked {
        required.align_with_lock(locked)?;
    }

    for target in targets {
        let chart =
            inputs.state.find_chart(&target.registry_url, &target.name).ok_or_else(|| {
                inputs.build_missing_artifact_error(
                    format!("chart {} of {}", target.name, target.registry_url),
                    &manifest_path,
                )
            })?;
        for index in required.find_matching_indexes(target)? {
            let entry = &required.entries[index];
            let pinned = locked.as_ref().map(|locked| locked.entries[index].version.as_str());
            // If the version is a range, the lock file determines the deployed version.
            let before = pinned.filter(|pinned| satisfies_constraint(&entry.version, pinned));
            let before = before.unwrap_or(&entry.version).to_owned();
            let effective_name = if entry.alias.is_empty() { &entry.name } else { &entry.alias };
            let previous_version = Some(before.clone()).filter(|version| !version.is_empty());
            editor.record_value_edit(ValueEdit {
                file: manifest_path.clone(),
                key: format!("dependencies[{effective_name}].version"),
                artifact: chart.name.to_string(),
                before: previous_version.clone(),
                after: chart.version.clone(),
                version_before: previous_version,
                version_after: Some(chart.version.clone()),
            });
            if before != chart.version {
                required.set_version(index, &chart.version)?;
            }
            if let Some(locked) = &mut locked {
                locked.set_version(index, &chart.version)?;
            }
        }
        let in_use = &locked.as_ref().unwrap_or(&required).entries;
        update_vendored_archive(
            editor,
            &join_path(directory, VENDOR_DIRECTORY)?,
            chart,
            in_use,
            inputs,
        )?;
    }

    let lock_edits = locked.map(|locked| locked.into_lock_edits(&required, inputs)).transpose()?;
    let edits = required.edits;
    editor.save_document(&manifest_path, manifest, &edits)?;
    lock.zip(lock_edits)
        .map_or(Ok(()), |(lock, edits)| editor.save_document(&lock_path, lock, &edits))
}

/// The `dependencies` of `Chart.yaml` or `Chart.lock`. `entries` already reflects `edits`.
struct DependencyList<'a> {
    root: Node<'a>,
    nodes: Vec<Node<'a>>,
    entries: Vec<Dependency>,
    edits: Vec<Edit>,
}

impl<'a> DependencyList<'a> {
    fn from_document(file: &'a Document) -> Result<Self, OperationError> {
        let root = file.require_single_map()?;
        let nodes = root.get_field("dependencies")?.map_or_default(|list| list.get_items());
        let entries = nodes.iter().map(Dependency::from_node).collect::<Result<_, _>>()?;
        Ok(Self { root, nodes, entries, edits: Vec::new() })
    }

    /// Helm locks dependencies in declaration order, and resolves `@name` to a URL before hashing.
    fn align_with_lock(&mut self, locked: &DependencyList) -> Result<(), OperationError> {
        if !self.entries.iter().map(|e| &e.name).eq(locked.entries.iter().map(|e| &e.name)) {
            return Err(build_stale_lock_error(&locked.root));
        }
        for (entry, locked) in self.entries.iter_mut().zip(&locked.entries) {
            if entry.repository.starts_with('@') || entry.repository.starts_with("alias:") {
                entry.repository.clone_from(&locked.repository);
            }
        }
        Ok(())
    }

    fn find_matching_indexes(&self, target: &HelmDependency) -> Result<Vec<usize>, OperationError> {
        let name = target.name.as_str();
        let registry = &target.registry_url;
        let with_same_name =
            || self.entries.iter().enumerate().filter(|(_, entry)| entry.name == name);
        let indexes: Vec<usize> = with_same_name()
            .filter(|(_, entry)| entry.repository.parse::<ChartRegistry>().as_ref() == Ok(registry))
            .map(|(index, _)| index)
            .collect();
        if !indexes.is_empty() {
            return Ok(indexes);
        }
        if let Some((index, _)) = with_same_name().next() {
            return Err(self.nodes[index].build_error(format_args!(
                "has {name} from a repository other than {registry}; set its `repository` and \
                 the mechanism's `registryURL` to the same URL"
            )));
        }
        let aliased = self.entries.iter().find(|entry| entry.alias == name);
        let names = self.entries.iter().map(|entry| entry.name.as_str());
        let remedy = match aliased
            .map(|entry| entry.name.as_str())
            .or_else(|| find_closest_match(name, names))
        {
            Some(suggestion) => format!("did you mean {suggestion}?"),
            None => "add it under `dependencies`, or correct the chart's `name`".to_owned(),
        };
        Err(self.root.build_error(format_args!("has no dependency {name}; {remedy}")))
    }

    fn set_version(&mut self, index: usize, version: &str) -> Result<(), OperationError> {
        if self.entries[index].version != version {
            version.clone_into(&mut self.entries[index].version);
            self.edits.push(build_upsert_edit(&self.nodes[index], "version", version.to_owned())?);
        }
        Ok(())
    }

    /// The edits to `Chart.lock`, including a new digest if either file changes.
    fn into_lock_edits(
        mut self,
        required: &DependencyList,
        inputs: &EditInputs,
    ) -> Result<Vec<Edit>, OperationError> {
        if self.edits.is_empty() && required.edits.is_empty() {
            return Ok(Vec::new());
        }
        // A new digest would stop Helm from detecting an external change that was never locked.
        for ((locked, node), required_entry) in
            self.entries.iter().zip(&self.nodes).zip(&required.entries)
        {
            let is_repository_changed = locked.repository.trim_end_matches('/')
                != required_entry.repository.trim_end_matches('/');
            if is_repository_changed
                || !satisfies_constraint(&required_entry.version, &locked.version)
            {
                return Err(build_stale_lock_error(node));
            }
        }
        self.edits.push(build_upsert_edit(
            &self.root,
            "digest",
            compute_digest(&required.entries, &self.entries),
        )?);
        self.edits.push(build_upsert_edit(&self.root, "generated", inputs.now.to_string())?);
        Ok(self.edits)
    }
}

fn build_upsert_edit(map: &Node, key: &'static str, value: String) -> Result<Edit, OperationError> {
    Ok(match map.get_field(key)? {
        Some(old) => Edit::Set(old.path(), value),
        None => Edit::Insert(map.path(), key, value),
    })
}

fn build_stale_lock_error(locked: &Node) -> OperationError {
    locked.build_error(
        "is out of sync with Chart.yaml; run `helm dependency update` and commit the result",
    )
}

fn satisfies_constraint(range: &str, version: &str) -> bool {
    range == version
        || range.is_empty()
        || matches!((range.parse::<Constraint>(), parse_semver(version)), (Ok(range), Some(version)) if range.matches(&version))
}

/// Chart versions may omit the minor or patch number.
fn parse_semver(version: &str) -> Option<semver::Version> {
    let version = version.trim_prefix('v');
    ["", ".0", ".0.0"].iter().find_map(|suffix| format!("{version}{suffix}").parse().ok())
}

/// The versions of `chart` that have an archive among `names`, the listing of `charts/`.
fn list_archived_versions<'a>(names: &'a [String], chart: &Chart) -> Vec<&'a str> {
    let version = |name: &'a String| {
        name.strip_prefix(chart.name.as_str())?.strip_prefix('-')?.strip_suffix(".tgz")
    };
    names.iter().filter_map(version).filter(|version| parse_semver(version).is_some()).collect()
}

pub(super) fn is_archive_missing(directory: &RepoPath, chart: &Chart, files: &Files) -> bool {
    let names = join_path(directory, VENDOR_DIRECTORY)
        .and_then(|vendor_directory| list_directory(files, &vendor_directory));
    let versions = list_archived_versions(names.ok().flatten().unwrap_or_default(), chart);
    !versions.is_empty() && !versions.contains(&chart.version.as_str())
}

/// Replaces the archive of `chart`, if the repository vendors it.
fn update_vendored_archive(
    editor: &mut FileEditor,
    directory: &RepoPath,
    chart: &Chart,
    in_use: &[Dependency],
    inputs: &EditInputs,
) -> Result<(), OperationError> {
    let Chart { name, version, .. } = chart;
    let names = list_directory(editor.files, directory)?.unwrap_or_default();
    if names.iter().any(|entry| entry == name.as_str()) {
        return Err(OperationError::terminal(format!(
            "{directory}/{name} is an unpacked copy of the chart, which Helm would continue to use; \
             replace it with the archive that `helm dependency update` downloads"
        )));
    }
    let get_archive_path = |version: &str| join_path(directory, &format!("{name}-{version}.tgz"));
    let versions = list_archived_versions(names, chart);
    for old in &versions {
        // The same name may also come from another registry.
        // An exact version matches one archive, although semver ignores build metadata.
        let uses_old_version = |entry: &Dependency| {
            if semver::Version::parse(entry.version.trim_start_matches('v')).is_ok() {
                entry.version == *old
            } else {
                satisfies_constraint(&entry.version, old)
            }
        };
        if !in_use.iter().any(|entry| entry.name == name.as_str() && uses_old_version(entry)) {
            editor.delete_file(get_archive_path(old)?);
        }
    }
    if versions.is_empty() || versions.contains(&version.as_str()) {
        return Ok(());
    }
    let downloaded = inputs.archives.iter().find(|(other, _)| other == chart);
    let Some((_, contents)) = downloaded.filter(|_| parse_semver(version).is_some()) else {
        return Err(OperationError::terminal(format!(
            "{directory} vendors {name}, but no archive of version {version} is available"
        )));
    };
    editor.write_file(get_archive_path(version)?, contents.clone());
    Ok(())
}
