//! Validates the inputs of `kustomize build`. It has no offline mode: any path may be a URL, and a
//! base may be a Git repository. So every reference must first resolve to a path inside the tree.
//!
//! Kustomize keys are case-insensitive and the last duplicate wins, so every case variant and
//! duplicate of a key is checked. An unknown key might reference a file, and is rejected.

use std::collections::BTreeSet;

use super::chart;
use crate::{
    edit::{
        KUSTOMIZATION_NAMES,
        yaml::{Document, Node},
    },
    model::{ChartName, OperationError, RepoPath},
    render::tree::{ResolvedPath, Tree},
};

/// Fields of a kustomization that reference no file.
const NON_PATH_FIELDS: &str = "apiVersion kind metadata buildMetadata namePrefix nameSuffix namespace \
    commonLabels labels commonAnnotations images imageTags replicas vars generatorOptions sortOptions";
/// Likewise for an entry of `helmCharts`. Each is passed to Helm as the value of a flag, if at all.
const NON_PATH_CHART_FIELDS: &str = "version namespace valuesInline valuesMerge includeCRDs skipHooks \
    skipTests apiVersions kubeVersion nameTemplate debug devel";
/// Plugins that are compiled into Kustomize and run no external program.
const BUILT_IN_PLUGINS: &str = "AnnotationsTransformer ConfigMapGenerator HashTransformer \
    IAMPolicyGenerator ImageTagTransformer LabelTransformer NamespaceTransformer \
    PatchJson6902Transformer PatchStrategicMergeTransformer PatchTransformer PrefixSuffixTransformer \
    PrefixTransformer ReplacementTransformer ReplicaCountTransformer SecretGenerator \
    SuffixTransformer ValueAddTransformer";

pub(super) fn check_kustomization(
    tree: &Tree,
    path: &RepoPath,
    enable_helm: bool,
) -> Result<(), OperationError> {
    let mut visited = BTreeSet::new();
    let mut pending = vec![tree.resolve_directory(path)?];
    while let Some(directory) = pending.pop() {
        if visited.insert(directory.clone()) {
            pending.extend(
                KustomizationDirectory { tree, path: &directory, enable_helm }
                    .check_references()?,
            );
        }
    }
    Ok(())
}

/// A directory that contains a kustomization. `path` contains no symlink.
struct KustomizationDirectory<'a> {
    tree: &'a Tree<'a>,
    path: &'a RepoPath,
    enable_helm: bool,
}

impl KustomizationDirectory<'_> {
    /// Returns the base directories that the kustomization references.
    fn check_references(&self) -> Result<Vec<RepoPath>, OperationError> {
        let mut files = Vec::new();
        for path in KUSTOMIZATION_NAMES.iter().filter_map(|name| self.path.join(name).ok()) {
            if let Some(ResolvedPath::File(_, contents)) = self.tree.resolve_path(&path)? {
                files.push(parse_document(path.as_str(), contents)?);
            }
        }
        if files.is_empty() {
            let directory = self.path;
            return Err(OperationError::terminal(format!(
                "{directory} has no kustomization.yaml; add one, or correct the path"
            )));
        }
        let mut bases = Vec::new();
        for root in files.iter().flat_map(Document::get_roots) {
            for (key, value) in list_fields(&root)? {
                match key.as_str() {
                    "resources" | "bases" | "components" => {
                        for item in value.get_items() {
                            bases.extend(self.resolve_base(&item)?);
                        }
                    }
                    "crds" | "configurations" => {
                        check_items(&value, |item| self.resolve_file(item).map(drop))?
                    }
                    "patchesstrategicmerge" => check_items(&value, |item| self.check_patch(item))?,
                    "openapi" => self.check_settings(&value)?,
                    "patches" | "patchesjson6902" | "replacements" | "configmapgenerator"
                    | "secretgenerator" => check_items(&value, |item| self.check_settings(item))?,
                    "generators" | "transformers" | "validators" => {
                        check_items(&value, |item| self.check_plugin(item))?
                    }
                    "helmcharts" => {
                        check_items(&value, |item| self.check_chart_entry(&root, item))?
                    }
                    "helmglobals" => check_allowed_keys(&value, "chartHome")?,
                    _ if is_listed_in(&key, NON_PATH_FIELDS) => {}
                    _ => return Err(build_unsupported_field_error(&value)),
                }
            }
        }
        Ok(bases)
    }

    /// Checks the files that a patch, a generator or a built-in transformer references.
    fn check_settings(&self, settings: &Node) -> Result<(), OperationError> {
        list_fields(settings)?.iter().try_for_each(|(key, value)| match key.as_str() {
            "path" | "env" | "targetfilepath"
                if value.as_text().is_some_and(|text| !text.is_empty()) =>
            {
                self.resolve_file(value).map(drop)
            }
            "envs" => check_items(value, |item| self.resolve_file(item).map(drop)),
            "paths" => check_items(value, |item| self.check_patch(item)),
            "replacements" => check_items(value, |item| self.check_settings(item)),
            "files" => check_items(value, |item| {
                let source = item.as_text().unwrap_or_default();
                let path = self
                    .resolve_path(item, source.split_once('=').map_or(source, |(_, path)| path))?;
                self.tree.get_file_contents(&path).map(drop).map_err(with_node_context(item))
            }),
            _ => Ok(()),
        })
    }

    /// Returns the base directory, or `None` if `item` is a resource file.
    fn resolve_base(&self, item: &Node) -> Result<Option<RepoPath>, OperationError> {
        let text = item.as_text().unwrap_or_default();
        // Kustomize clones these even if a directory has the same name.
        let first_segment = text.split('/').next().unwrap_or_default().to_lowercase();
        if first_segment.contains([':', '@']) || first_segment == "github.com" {
            return Err(build_remote_reference_error(item));
        }
        Ok(
            match self
                .tree
                .resolve_existing_path(&self.resolve_path(item, text)?)
                .map_err(with_node_context(item))?
            {
                ResolvedPath::Directory(directory) => Some(directory),
                ResolvedPath::File(..) => None,
            },
        )
    }

    fn check_patch(&self, item: &Node) -> Result<(), OperationError> {
        if get_inline_yaml(item).is_some() { Ok(()) } else { self.resolve_file(item).map(drop) }
    }

    /// A directory is rejected: its kustomization could generate an arbitrary plugin configuration.
    fn check_plugin(&self, item: &Node) -> Result<(), OperationError> {
        let file = match get_inline_yaml(item) {
            Some(text) => parse_document("the inline configuration", text.as_bytes())
                .map_err(with_node_context(item))?,
            None => {
                let path = self.resolve_file(item)?;
                parse_document(path.as_str(), self.tree.get_file_contents(&path)?)?
            }
        };
        for root in file.get_roots() {
            let has_allowed_values = |key, allowed: &str| {
                let values = find_values(&root, key)?;
                let is_allowed = |value: &Node| {
                    allowed.split(' ').any(|allowed_value| value.as_text() == Some(allowed_value))
                };
                Ok::<_, OperationError>(!values.is_empty() && values.iter().all(is_allowed))
            };
            if !has_allowed_values("apiversion", "builtin")?
                || !has_allowed_values("kind", BUILT_IN_PLUGINS)?
            {
                return Err(item.build_error(
                    "configures a plugin, and none is run while rendering; use Kustomize's \
                     built-in transformers and generators, and `helmCharts` for a chart",
                ));
            }
            self.check_settings(&root).map_err(with_node_context(item))?;
        }
        Ok(())
    }

    fn check_chart_entry(&self, root: &Node, entry: &Node) -> Result<(), OperationError> {
        if !self.enable_helm {
            return Err(entry
                .build_error("needs Helm; set `enableHelm: true` for this app in the Bookfile"));
        }
        let mut chart_homes = Vec::new();
        for globals in find_values(root, "helmglobals")? {
            chart_homes.extend(find_values(&globals, "charthome")?);
        }
        let chart_home = match chart_homes.as_slice() {
            [] => self.resolve_path(entry, "charts")?,
            [chart_home] => self.resolve_path(
                chart_home,
                chart_home.as_text().filter(|text| !text.is_empty()).unwrap_or("charts"),
            )?,
            [_, duplicate, ..] => return Err(duplicate.build_error("is given twice; keep one")),
        };
        let check_values_file =
            |item: &Node| chart::check_values(self.tree, &self.resolve_file(item)?);
        let fields = list_fields(entry)?;
        if let Some((_, repo)) = fields.iter().find(|(key, _)| key == "repo") {
            return Err(repo.build_error(format_args!(
                "names a remote chart, and nothing is fetched while rendering; commit the chart \
                 under {chart_home} and remove `repo`"
            )));
        }
        fields.iter().try_for_each(|(key, value)| {
            let text = value.as_text().unwrap_or_default();
            match key.as_str() {
                "name" => {
                    let directory =
                        text.parse::<ChartName>().and_then(|name| chart_home.join(name.as_str()));
                    let directory = directory
                        .map_err(|error| value.build_error(format_args!("is invalid: {error}")))?;
                    chart::check_chart(self.tree, &directory).map_err(with_node_context(value))
                }
                "releasename" => chart::check_release_name(text).map_err(with_node_context(value)),
                "valuesfile" => check_values_file(value),
                "additionalvaluesfiles" => check_items(value, check_values_file),
                _ if is_listed_in(key, NON_PATH_CHART_FIELDS) => Ok(()),
                _ => Err(build_unsupported_field_error(value)),
            }
        })
    }

    fn resolve_file(&self, item: &Node) -> Result<RepoPath, OperationError> {
        let path = self.resolve_path(item, item.as_text().unwrap_or_default())?;
        self.tree.get_file_contents(&path).map_err(with_node_context(item))?;
        Ok(path)
    }

    fn resolve_path(&self, item: &Node, text: &str) -> Result<RepoPath, OperationError> {
        if text.contains("://") {
            return Err(build_remote_reference_error(item));
        }
        let resolved_path = self.path.join(text).ok().filter(|_| !text.starts_with('/'));
        resolved_path.ok_or_else(|| {
            item.build_error("must be a relative path that stays inside the repository")
        })
    }
}

fn parse_document(name: &str, contents: &[u8]) -> Result<Document, OperationError> {
    let file = Document::parse(name, contents)?;
    if file.is_ambiguous() {
        return Err(file.build_error(
            "has a YAML tag or a Unicode line separator, which parsers read differently; remove it",
        ));
    }
    Ok(file)
}

/// Inline YAML instead of a path. If Kustomize cannot use it, it retries it as a path, so it must
/// not start like a URL. Kustomize itself restricts file paths to the kustomization's directory.
fn get_inline_yaml<'a>(item: &Node<'a>) -> Option<&'a str> {
    item.as_text().filter(|text| {
        let first_token = text.split(char::is_whitespace).next().unwrap_or_default();
        let is_token_char = |c: char| c.is_ascii_alphanumeric() || "-$:".contains(c);
        text.contains(['\n', '{'])
            && (first_token.starts_with(['{', '#']) || first_token.chars().all(is_token_char))
    })
}

/// Lowercases the keys. Non-ASCII keys are rejected, as Go case-folds some letters to ASCII.
fn list_fields<'a>(map: &Node<'a>) -> Result<Vec<(String, Node<'a>)>, OperationError> {
    let lowercase_key = |(key, value): (&str, Node<'a>)| {
        if key.is_ascii() {
            Ok((key.to_ascii_lowercase(), value))
        } else {
            Err(build_unsupported_field_error(&value))
        }
    };
    map.get_entries().into_iter().map(lowercase_key).collect()
}

fn find_values<'a>(map: &Node<'a>, key: &str) -> Result<Vec<Node<'a>>, OperationError> {
    Ok(list_fields(map)?
        .into_iter()
        .filter_map(|(field_key, value)| (field_key == key).then_some(value))
        .collect())
}

fn check_allowed_keys(map: &Node, allowed: &str) -> Result<(), OperationError> {
    let unknown_field = list_fields(map)?.into_iter().find(|(key, _)| !is_listed_in(key, allowed));
    unknown_field.map_or(Ok(()), |(_, value)| Err(build_unsupported_field_error(&value)))
}

fn check_items(
    list: &Node,
    check: impl FnMut(&Node) -> Result<(), OperationError>,
) -> Result<(), OperationError> {
    list.get_items().iter().try_for_each(check)
}

fn is_listed_in(key: &str, names: &str) -> bool {
    names.split(' ').any(|name| name.eq_ignore_ascii_case(key))
}

fn with_node_context(item: &Node) -> impl Fn(OperationError) -> OperationError {
    move |error| item.build_error(format_args!("cannot be used: {error}"))
}

/// The URL is omitted, since it may contain a token.
fn build_remote_reference_error(item: &Node) -> OperationError {
    item.build_error(
        "is remote, and nothing is fetched while rendering; commit a copy and reference its path",
    )
}

fn build_unsupported_field_error(value: &Node) -> OperationError {
    value.build_error("is not a field that can be rendered here; correct or remove it")
}
