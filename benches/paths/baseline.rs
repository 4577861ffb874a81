//! Baseline programs that towpath's timings are compared with.

use std::{path::Path, process::Command, time::Duration};

use tempfile::TempDir;

use crate::{
    report::{compute_median, measure_duration},
    services::FakeServices,
};

const BOTO3_WRITE: &str = "import boto3, sys; boto3.client('dynamodb', endpoint_url=sys.argv[1])\
    .put_item(TableName='towpath', Item={'pk': {'S': 'baseline'}, 'sk': {'S': 'baseline'}})";

/// Runs a program with none of the user's settings or credentials.
fn run_program(directory: &Path, program: &str, arguments: &[&str]) -> String {
    let output = Command::new(program)
        .args(arguments)
        .current_dir(directory)
        .env_clear()
        .env("PATH", std::env::var("PATH").unwrap())
        .env("HOME", directory)
        .envs([
            ("GIT_CONFIG_NOSYSTEM", "1"),
            ("GIT_AUTHOR_NAME", "baseline"),
            ("GIT_COMMITTER_NAME", "baseline"),
            ("EMAIL", "baseline@example.com"),
            ("AWS_ACCESS_KEY_ID", "test"),
            ("AWS_SECRET_ACCESS_KEY", "test"),
            ("AWS_DEFAULT_REGION", "eu-west-1"),
            ("AWS_EC2_METADATA_DISABLED", "true"),
        ])
        .output()
        .unwrap_or_else(|error| panic!("{program}: {error}; `make bench` installs it"));
    assert!(output.status.success(), "{program}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Times one promotion by a clone-based tool, excluding removal of the clone.
pub fn time_clone_edit_push(services: &FakeServices) -> Duration {
    compute_median((0..3).map(|_| {
        let directory = TempDir::new().unwrap();
        let overlay = directory.path().join("clone/env/baseline");
        let image = format!("shop/api:{}", services.allocate_version());
        measure_duration(|| {
            run_program(
                directory.path(),
                "git",
                &["clone", "-q", "--depth=1", &services.repo.url(), "clone"],
            );
            run_program(&overlay, "kustomize", &["edit", "set", "image", &image]);
            // Otherwise Git may run a background repack during the next trial.
            run_program(
                &overlay,
                "git",
                &["-c", "maintenance.auto=false", "commit", "-qam", &image],
            );
            run_program(&overlay, "git", &["push", "-q"]);
        })
    }))
}

pub fn time_crane_ls(repository: &str, tag_count: usize) -> Duration {
    let directory = TempDir::new().unwrap();
    let list_tags = || run_program(directory.path(), "crane", &["ls", "--insecure", repository]);
    compute_median(
        (0..5).map(|_| measure_duration(|| assert_eq!(list_tags().lines().count(), tag_count))),
    )
}

pub fn time_boto3_write(endpoint: &str) -> Duration {
    let directory = TempDir::new().unwrap();
    compute_median((0..5).map(|_| {
        measure_duration(|| run_program(directory.path(), "python", &["-c", BOTO3_WRITE, endpoint]))
    }))
}
