//! Validates the inputs of `helm template`. It downloads no dependency, and templates cannot read
//! the environment, a cluster or DNS. That leaves its arguments, symlinks, and values schema
//! references, which it resolves to any URL or file, even from inside a dependency's archive.

use std::{collections::BTreeSet, io, io::Read};

use flate2::read::MultiGzDecoder;
use serde_json::Value;

use crate::{
    model::{OperationError, RepoPath, strip_bom},
    render::tree::Tree,
};

const SCHEMA_FILE_NAME: &str = "values.schema.json";
/// The total for all archives of a chart.
const MAX_UNPACKED_BYTES: u64 = 100 << 20;
const MAX_ARCHIVE_DEPTH: usize = 8;
/// The dialects that are built into Helm. It would download any other.
const BUILT_IN_DIALECTS: [&str; 6] = [
    "json-schema.org/schema",
    "json-schema.org/draft-04/schema",
    "json-schema.org/draft-06/schema",
    "json-schema.org/draft-07/schema",
    "json-schema.org/draft/2019-09/schema",
    "json-schema.org/draft/2020-12/schema",
];

pub(super) fn check_chart(tree: &Tree, chart: &RepoPath) -> Result<(), OperationError> {
    let mut remaining_bytes = MAX_UNPACKED_BYTES;
    for (path, contents) in tree.walk_directory(tree.resolve_directory(chart)?)? {
        check_file(path.as_str(), contents, 0, &mut remaining_bytes)
            .map_err(|error| error.with_context(path))?;
    }
    Ok(())
}

pub(super) fn check_values(tree: &Tree, path: &RepoPath) -> Result<(), OperationError> {
    // Helm parses this argument as a CSV line, and any of its fields may be a URL.
    if path.as_str().contains([',', '"']) {
        return Err(OperationError::terminal(format!(
            "Helm would read {path} as a list of files; rename it"
        )));
    }
    tree.get_file_contents(path).map(drop)
}

/// Helm would parse a name that starts with a dash as a flag.
pub(super) fn check_release_name(name: &str) -> Result<(), OperationError> {
    let is_lowercase_alphanumeric = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    if name.starts_with(is_lowercase_alphanumeric)
        && name.chars().all(|c| is_lowercase_alphanumeric(c) || ".-".contains(c))
    {
        return Ok(());
    }
    Err(OperationError::terminal(format!(
        "{name:?} is not a release name; use a-z, 0-9, '.' and '-'"
    )))
}

fn check_file(
    path: &str,
    contents: &[u8],
    depth: usize,
    remaining_bytes: &mut u64,
) -> Result<(), OperationError> {
    let segments: Vec<_> =
        path.split(['/', '\\']).filter(|segment| !matches!(*segment, "" | ".")).collect();
    // Helm drops a byte order mark from every file of a chart.
    let contents = strip_bom(contents);
    match segments.last() {
        _ if segments.contains(&"..") => Err(OperationError::terminal(
            "the path contains `..`, which points outside its archive",
        )),
        Some(&SCHEMA_FILE_NAME) if !contents.is_empty() => match serde_json::from_slice(contents) {
            Ok(schema) => check_schema(&schema),
            Err(error) => Err(OperationError::terminal(format!("invalid JSON: {error}"))),
        },
        // Helm unpacks only files that start with the gzip magic number.
        Some(name) if name.ends_with(".tgz") && contents.starts_with(b"\x1f\x8b") => {
            check_archive(contents, depth + 1, remaining_bytes)
        }
        _ => Ok(()),
    }
}

fn check_archive(
    compressed: &[u8],
    depth: usize,
    remaining_bytes: &mut u64,
) -> Result<(), OperationError> {
    let build_corrupt_error =
        |error: io::Error| OperationError::terminal(format!("the archive is corrupt: {error}"));
    let mut decompressed = Vec::new();
    MultiGzDecoder::new(compressed)
        .take(*remaining_bytes + 1)
        .read_to_end(&mut decompressed)
        .map_err(build_corrupt_error)?;
    *remaining_bytes = remaining_bytes
        .checked_sub(decompressed.len() as u64)
        .filter(|_| depth <= MAX_ARCHIVE_DEPTH)
        .ok_or_else(|| {
            OperationError::terminal(format!(
                "a chart's archives may unpack to {} MiB and nest {MAX_ARCHIVE_DEPTH} deep",
                MAX_UNPACKED_BYTES >> 20
            ))
        })?;
    for entry in
        tar::Archive::new(decompressed.as_slice()).entries().map_err(build_corrupt_error)?
    {
        let mut entry = entry.map_err(build_corrupt_error)?;
        if is_ambiguous(&mut entry).map_err(build_corrupt_error)? {
            return Err(OperationError::terminal(
                "the archive has sparse files or duplicate PAX keys; create it with `helm package`",
            ));
        }
        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let mut contents = Vec::new();
        entry.read_to_end(&mut contents).map_err(build_corrupt_error)?;
        check_file(&path, &contents, depth, remaining_bytes)
            .map_err(|error| error.with_context(&path))?;
    }
    Ok(())
}

/// Whether Helm's tar reader and the `tar` crate could disagree on the entry's name or size.
fn is_ambiguous(entry: &mut tar::Entry<&[u8]>) -> io::Result<bool> {
    let mut keys = BTreeSet::new();
    for extension in entry.pax_extensions()?.into_iter().flatten() {
        let key = extension?.key_bytes();
        if key.starts_with(b"GNU.sparse") || !keys.insert(key) {
            return Ok(true);
        }
    }
    Ok(entry.header().entry_type().is_gnu_sparse())
}

fn check_schema(schema: &Value) -> Result<(), OperationError> {
    let is_built_in = |url: &str| {
        let location = url.strip_prefix("http://").or_else(|| url.strip_prefix("https://"));
        location.is_some_and(|location| BUILT_IN_DIALECTS.contains(&location.trim_suffix('#')))
    };
    match schema {
        Value::Array(items) => items.iter().try_for_each(check_schema),
        Value::Object(fields) => fields.iter().try_for_each(|(key, value)| {
            let is_local = match (key.as_str(), value.as_str()) {
                ("$ref" | "$dynamicRef" | "$recursiveRef", Some(reference)) => {
                    reference.starts_with('#')
                }
                ("$schema", Some(dialect)) => is_built_in(dialect),
                _ => return check_schema(value),
            };
            is_local.then_some(()).ok_or_else(|| {
                OperationError::terminal(format!(
                    "its `{key}` points outside the file, and nothing is fetched while rendering; \
                     copy the referenced definitions into the schema"
                ))
            })
        }),
        _ => Ok(()),
    }
}
