//! Tests of `apply_edits` as a promotion calls it, with a mechanism, a state and files.

mod charts;
mod generated;
mod kustomize;
mod values;

use serde_json::{Value, json};

use super::*;
use crate::model::{Artifact, Entry, Mechanisms};

pub(crate) const API: &str = "reg.example/acme/api";

pub(crate) fn parse_repo_path(text: &str) -> RepoPath {
    text.parse().unwrap()
}

/// Contents like `-> target` make a symlink.
pub(crate) fn build_files(entries: &[(&str, &str)]) -> Files {
    let entry = |text: &str| match text.strip_prefix("-> ") {
        Some(target) => Entry::Symlink { target: target.to_owned() },
        None => Entry::File { contents: text.to_owned().into(), executable: false },
    };
    entries.iter().map(|(name, text)| (parse_repo_path(name), entry(text))).collect()
}

/// A deterministic digest for `tag`.
pub(crate) fn derive_digest(tag: &str) -> String {
    format!("sha256:{}", crate::model::compute_fingerprint(&tag).repeat(4))
}

pub(crate) fn build_image_state(tagged_images: &[(&str, &str)]) -> State {
    let image = |(repo, tag): &(&str, &str)| {
        let repo_url = repo.parse().unwrap();
        let digest = derive_digest(tag).parse().unwrap();
        Artifact::Image(Image { repo_url, tag: (*tag).to_owned(), digest })
    };
    State::new(tagged_images.iter().map(image), Timestamp::UNIX_EPOCH)
}

pub(crate) fn get_file_text(files: &Files, name: &str) -> String {
    String::from_utf8(
        file_editor::get_contents(files, &parse_repo_path(name)).unwrap().unwrap().to_vec(),
    )
    .unwrap()
}

#[track_caller]
pub(crate) fn assert_rejected<T>(result: Result<T, OperationError>, expected: &str) {
    let Err(error) = result else { panic!("expected an error containing: {expected}") };
    assert!(error.message.contains(expected), "{:?} does not contain {expected:?}", error.message);
    assert!(!error.is_transient());
}

fn build_mechanisms(mut entry: Value) -> Mechanisms {
    entry["repoURL"] = "https://git.example/acme/config".into();
    entry["writeBranch"] = "main".into();
    serde_json::from_value(json!({"gitRepoUpdates": [entry]})).unwrap()
}

/// Returns only the required paths, in the form that a Git client returns them.
fn read_required_files(tree: &Files, update: &BranchUpdate) -> Files {
    let entry = |requested: &RepoPath| {
        let prefix = if requested.is_root() { String::new() } else { format!("{requested}/") };
        let children =
            tree.keys().filter_map(|path| path.as_str().strip_prefix(&prefix)?.split('/').next());
        let names: Vec<_> = children.map(str::to_owned).collect();
        tree.get(requested).cloned().or((!names.is_empty()).then_some(Entry::Directory { names }))
    };
    list_required_paths(update)
        .into_iter()
        .filter_map(|path| entry(&path).map(|e| (path, e)))
        .collect()
}

/// Applies the edits to `tree`, and asserts that they are idempotent.
pub(crate) fn run_promotion(
    tree: &mut Files,
    entry: &Value,
    state: &State,
    pin: PinMode,
) -> Result<EditResult, OperationError> {
    let mechanisms = build_mechanisms(entry.clone());
    let update = &mechanisms.group_updates_by_branch()[0];
    let mut files = read_required_files(tree, update);
    let download = |chart: Chart| (chart.clone(), format!("archive of {}", chart.version).into());
    let archives: Vec<_> =
        list_required_archives(update, state, &files).into_iter().map(download).collect();
    let now = "2030-01-02T03:04:05Z".parse().unwrap();
    let result = apply_edits(update, &EditInputs { state, pin, archives: &archives, now }, &files)?;

    overlay_changes(&mut files, &result.changes);
    let second_result =
        apply_edits(update, &EditInputs { state, pin, archives: &[], now }, &files).unwrap();
    assert_eq!(second_result.changes, FileChanges::new(), "a second run must change nothing");
    let observed: Vec<_> =
        second_result.values.iter().map(|v| (&v.file, &v.key, v.before.as_ref())).collect();
    let written: Vec<_> = result.values.iter().map(|v| (&v.file, &v.key, Some(&v.after))).collect();
    assert_eq!(observed, written, "the second run's `before` must equal the first run's `after`");

    overlay_changes(tree, &result.changes);
    Ok(result)
}

/// Encodings of the same text: unchanged, CRLF, with a BOM, and without a trailing newline.
pub(crate) const FILE_ENCODINGS: [fn(&str) -> String; 4] = [
    str::to_owned,
    |text| text.replace('\n', "\r\n"),
    |text| format!("\u{feff}{text}"),
    |text| text.trim_end_matches('\n').to_owned(),
];

/// `DIGEST` in `after` is replaced with the digest of `tag`.
#[track_caller]
fn assert_edit(file: &str, entry: &Value, tag: &str, pin: PinMode, before: &str, after: &str) {
    for encode in FILE_ENCODINGS {
        // The line ending of a single-line file cannot be detected.
        let before = format!("# é\n{before}");
        let after = format!("# é\n{after}");
        let mut files = build_files(&[(file, &encode(&before))]);
        let result = run_promotion(&mut files, entry, &build_image_state(&[(API, tag)]), pin);
        assert_eq!(result.err(), None, "{before}");
        assert_eq!(
            get_file_text(&files, file),
            encode(&after.replace("DIGEST", &derive_digest(tag)))
        );
    }
}
