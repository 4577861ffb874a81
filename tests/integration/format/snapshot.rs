//! Saves the state of the fakes in the fixture's `fakes` directory, and restores it.

use fakes::{
    argocd::App,
    git::{MergeMethod, PullRequest, PullState},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    fakes::{Fakes, GITHUB_REPOSITORY},
    fixture::Fixture,
};

const IMAGES_FILE: &str = "fakes/images.jsonl";
const APPLICATIONS_FILE: &str = "fakes/applications.jsonl";
const PULL_REQUESTS_FILE: &str = "fakes/pull-requests.jsonl";

#[derive(Serialize, Deserialize)]
struct SavedImage {
    repository: String,
    tag: String,
    /// None if the tag was deleted.
    digest: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct SavedApplication {
    application: Value,
    deployed: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SavedPullRequest {
    number: u64,
    head: String,
    base: String,
    title: String,
    body: String,
    /// None if it is open.
    squash_commit: Option<String>,
}

impl From<PullRequest> for SavedPullRequest {
    fn from(PullRequest { number, head, base, title, body, state }: PullRequest) -> Self {
        let squash_commit = match state {
            PullState::Open => None,
            PullState::Merged { commit, method: MergeMethod::Squash } => Some(commit),
            other => panic!("pull request {number} has unsupported state {other:?}"),
        };
        Self { number, head, base, title, body, squash_commit }
    }
}

impl From<SavedPullRequest> for PullRequest {
    fn from(saved: SavedPullRequest) -> Self {
        let SavedPullRequest { number, head, base, title, body, squash_commit } = saved;
        let state = squash_commit.map_or(PullState::Open, |commit| PullState::Merged {
            commit,
            method: MergeMethod::Squash,
        });
        Self { number, head, base, title, body, state }
    }
}

fn get_history_path(repository: &str) -> String {
    format!("fakes/{repository}.fast-export")
}

pub fn save_fakes(fakes: &Fakes, fixture: &Fixture) {
    for (name, repository) in &fakes.repositories {
        fixture.write_file(&get_history_path(name), &repository.export_history());
    }
    let pull_requests = fakes.repositories[GITHUB_REPOSITORY].list_pull_requests();
    fixture.write_json_lines(
        PULL_REQUESTS_FILE,
        pull_requests.into_iter().map(SavedPullRequest::from),
    );

    let images = fakes.published_images.iter().cloned().map(|(repository, tag)| {
        let digest = fakes.registry.get_digest(&repository, &tag);
        SavedImage { repository, tag, digest }
    });
    fixture.write_json_lines(IMAGES_FILE, images);

    let applications = fakes.argocd.list_app_names().into_iter().map(|name| SavedApplication {
        application: fakes.argocd.get_app(&name),
        deployed: fakes.argocd.get_live_manifests(&name),
    });
    fixture.write_json_lines(APPLICATIONS_FILE, applications);
}

pub fn restore_fakes(fakes: &mut Fakes, fixture: &Fixture) {
    for (name, repository) in &fakes.repositories {
        repository.import_history(&fixture.read_file(&get_history_path(name)));
    }
    let pull_requests: Vec<SavedPullRequest> = fixture.read_json_lines(PULL_REQUESTS_FILE);
    fakes.repositories[GITHUB_REPOSITORY]
        .set_pull_requests(pull_requests.into_iter().map(PullRequest::from).collect());

    for SavedImage { repository, tag, digest } in fixture.read_json_lines(IMAGES_FILE) {
        let actual_digest = fakes.publish_image(&repository, &tag);
        match digest {
            Some(digest) => assert_eq!(
                actual_digest, digest,
                "the fake registry changed the digest of {repository}:{tag}"
            ),
            None => fakes.registry.delete_tag(&repository, &tag),
        }
    }

    for SavedApplication { application, deployed } in fixture.read_json_lines(APPLICATIONS_FILE) {
        fakes.argocd.restore_app(App(application), deployed);
    }
}
