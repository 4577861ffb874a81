//! Tests the renderer with shell scripts as fake tools. `make e2e` runs the real tools.

use std::{assert_matches, fs, io::Write, os::unix::fs::symlink, time::Duration};

use flate2::{Compression, write::GzEncoder};

use super::*;
use crate::{
    edit::tests::{assert_rejected, build_files, parse_repo_path},
    model::Entry,
};

async fn run_script(script: &str, timeout: Duration) -> Result<Vec<u8>, process::ProcessError> {
    let mut command = tokio::process::Command::new("/bin/sh");
    command.args(["-c", script]);
    process::run_process(command, tokio::time::Instant::now() + timeout, 1000).await
}

fn build_job(apps: &[&str], source: Files) -> RenderJob {
    let build_app = |name: &&str| {
        ((*name).to_owned(), Tool::Kustomize { path: parse_repo_path(name), enable_helm: false })
    };
    RenderJob { apps: apps.iter().map(build_app).collect(), source }
}

/// Renders with `program` substituted for Kustomize.
async fn render_with_program(program: &str, job: RenderJob) -> Result<Output, OperationError> {
    let directory = tempfile::tempdir().unwrap();
    symlink(program, directory.path().join("kustomize")).unwrap();
    LocalRenderer::from_directory(directory.path()).render(job).await
}

#[tokio::test]
async fn process_is_killed_on_timeout_or_output_limit() {
    use process::ProcessError::{Failed, OutputLimitExceeded, Timeout};
    let long_timeout = Duration::from_secs(600);
    assert_matches!(run_script("sleep 600; :", Duration::from_millis(1)).await, Err(Timeout));
    assert_matches!(
        run_script("while :; do echo a; done", long_timeout).await,
        Err(OutputLimitExceeded)
    );
    assert_matches!(run_script("echo no >&2; exit 1", long_timeout).await, Err(Failed(stderr)) if stderr == "no");
    let large_stderr_result =
        run_script("head -c 200000 /dev/zero >&2; echo yes", long_timeout).await;
    assert_eq!(large_stderr_result.unwrap(), b"yes\n");
}

#[tokio::test]
async fn error_lists_every_failed_app() {
    let source = build_files(&[
        ("a/Kustomization", ""),
        ("b/Kustomization", "crds: [x]"),
        ("c/Kustomization", ""),
    ]);
    let error =
        render_with_program("/bin/sh", build_job(&["a", "b", "c"], source)).await.unwrap_err();
    let line_prefixes: Vec<_> = error.message.lines().map(|line| &line[..22]).collect();
    assert_eq!(
        line_prefixes,
        ["app a: kustomize faile", "app b: b/Kustomization", "app c: kustomize faile"]
    );
}

#[tokio::test]
async fn error_names_missing_program() {
    let result =
        render_with_program("absent", build_job(&["a"], build_files(&[("a/Kustomization", "")])))
            .await;
    assert_rejected(result, "kustomize is not installed");
}

#[test]
fn writes_only_symlinks_within_tree() {
    let files = build_files(&[
        ("a/file", "text"),
        ("a-b", "-> a"),
        ("in", "-> a-b/file"),
        ("out", "-> .."),
    ]);
    let directory = tempfile::tempdir().unwrap();
    tree::Tree::new(&files).unwrap().write_to(directory.path()).unwrap();
    assert_eq!(fs::read_to_string(directory.path().join("in")).unwrap(), "text");
    assert!(fs::symlink_metadata(directory.path().join("out")).is_err());
}

#[test]
fn job_and_output_round_trip() {
    let mut source = build_files(&[("a", "one\ntwo"), ("empty", ""), ("link", "-> a")]);
    source.insert(
        parse_repo_path("binary"),
        Entry::File { contents: vec![0, 255, 10].into(), executable: true },
    );
    source.insert(parse_repo_path("module"), Entry::Submodule);
    let job = build_job(&["app"], source);
    assert_eq!(RenderJob::from_bytes(&job.to_bytes()).as_ref(), Ok(&job));
    let output = Output { manifests: [("app".to_owned(), "kind: Pod\n".to_owned())].into() };
    assert_eq!(Output::from_bytes(&output.to_bytes()), Ok(output));

    let encoded = job.to_bytes();
    for length in 0..encoded.len() {
        assert_rejected(RenderJob::from_bytes(&encoded[..length]), "could not be unpacked");
    }
}

#[test]
fn decompression_size_is_limited() {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::none());
    encoder.write_all(&vec![0; 49 << 20]).unwrap();
    assert_rejected(Output::from_bytes(&encoder.finish().unwrap()), "larger than 32 MiB");
}
