//! Splits a renderer's output into objects, and assigns each a file name.

use std::collections::{BTreeMap, BTreeSet};

use super::App;
use crate::{
    edit::{file_editor::join_path, yaml::Document},
    model::{OperationError, RepoPath},
};

/// File systems allow 255 bytes for a name.
const MAX_STEM_BYTES: usize = 240;

/// The text of each object in each file.
pub(super) type ObjectsByPath = BTreeMap<RepoPath, Vec<String>>;

struct Object {
    /// `<name>-<kind>`.
    stem: String,
    namespace: Option<String>,
    text: String,
}

pub(super) fn split_into_files(
    app: &App,
    manifests: &str,
) -> Result<ObjectsByPath, OperationError> {
    let mut objects = Vec::new();
    for (index, text) in split_documents(manifests).enumerate() {
        let name = format!("the output of app {}, document {}", app.name, index + 1);
        objects.extend(Object::parse(&name, text)?);
    }
    let mut unique_stems = BTreeSet::new();
    let duplicate_stems: BTreeSet<String> = objects
        .iter()
        .filter(|object| !unique_stems.insert(&object.stem))
        .map(|o| o.stem.clone())
        .collect();

    // Objects with the same name, kind and namespace share a file.
    let mut files = ObjectsByPath::new();
    for Object { stem, namespace, text } in objects {
        let stem = match namespace {
            _ if app.combine_manifests => "all".to_owned(),
            Some(namespace) if duplicate_stems.contains(&stem) => format!("{stem}-{namespace}"),
            _ => stem,
        };
        let name = format!("{}.yaml", &stem[..stem.len().min(MAX_STEM_BYTES)]);
        files.entry(join_path(&app.output_directory, &name)?).or_default().push(text);
    }
    Ok(files)
}

/// A line that starts with `---` followed by whitespace is a document separator in any context, so
/// documents can be parsed, and checked against the limits, one at a time.
pub(super) fn split_documents(manifests: &str) -> impl Iterator<Item = &str> {
    let mut rest = Some(manifests);
    std::iter::from_fn(move || {
        let text = rest.take()?;
        let mut end = 0;
        for line in text.split_inclusive('\n') {
            if line
                .strip_prefix("---")
                .is_some_and(|after| after.chars().next().is_none_or(char::is_whitespace))
            {
                rest = Some(text[end + 3..].trim_start_matches([' ', '\t']));
                break;
            }
            end += line.len();
        }
        Some(text[..end].trim_start_matches(['\r', '\n']))
    })
    .filter(|text| !text.is_empty())
}

impl Object {
    /// Returns `None` for a comment-only document, which Helm can emit.
    fn parse(name: &str, text: &str) -> Result<Option<Self>, OperationError> {
        let file = Document::parse(name, text.as_bytes())?;
        if file.get_roots().is_empty() {
            return Ok(None);
        }
        let root = file.require_single_map()?;
        let Some(kind) = root.get_field_text("kind")? else {
            return Err(file.build_error("has no `kind`, so it is not a Kubernetes object"));
        };
        let metadata = root.get("metadata")?;
        let get_field =
            |key| metadata.as_ref().map_or(Ok(None), |metadata| metadata.get_field_text(key));
        let stem = match get_field("name")?.or(get_field("generateName")?) {
            Some(name) => format!("{name}-{kind}"),
            None => kind.to_owned(),
        };
        let line_break = if text.ends_with('\n') { "" } else { "\n" };
        Ok(Some(Self {
            stem: sanitize_file_name(&stem),
            namespace: get_field("namespace")?.map(sanitize_file_name),
            text: format!("{text}{line_break}"),
        }))
    }
}

fn sanitize_file_name(text: &str) -> String {
    text.replace(|c: char| !c.is_ascii_graphic() || "/\\".contains(c), "_").to_lowercase()
}
