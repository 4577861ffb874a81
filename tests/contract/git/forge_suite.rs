//! The `Forge` contract. These cases run against each fake, and against real Gitea.

use std::{sync::Arc, time::Duration};

use fakes::git::MergeMethod;
use towpath::clients::git::{Forge, GitHost, NewPullRequest, PullRequest, PullRequestState};

use super::suite::{HostedRepo, build_branch_commit, parse_value, push_commit};

/// Passes the name of every case to the macro `$run`.
macro_rules! expand_forge_cases {
    ($run:ident) => {
        $run!(
            forge_suite:
            open_and_close_are_idempotent,
            each_merge_method_reports_merge_commit,
            comment_is_added_once,
            conflict_is_reported_until_resolved
        );
    };
}
pub(crate) use expand_forge_cases;

const BASE: &str = "env/prod";

pub fn create_forge(host: &impl HostedRepo) -> Arc<dyn Forge> {
    GitHost::new(&host.access()).unwrap().get_forge(&parse_value(&host.url())).unwrap()
}

/// Pushes branch `head`, which adds a file named `head`, and then advances the base branch.
pub async fn prepare_pull_request(host: &impl HostedRepo, head: &str) -> NewPullRequest {
    let base = host.commit_files(BASE, &[("base.yaml", head)]);
    push_commit(&*host.create_client(), &build_branch_commit(head, &base, &[(head, "promoted")]))
        .await;
    host.commit_files(BASE, &[("moved.yaml", head)]);
    let title = "shop/prod: api → 1.5.0".into();
    let body = "Asked for, because:\n/close".into();
    NewPullRequest { head: parse_value(head), base: parse_value(BASE), title, body }
}

/// Hosts compute `may_conflict` asynchronously, so it can differ between two reads.
fn clear_conflict(pull_request: PullRequest) -> PullRequest {
    PullRequest { may_conflict: false, ..pull_request }
}

async fn wait_for_conflict_status(forge: &dyn Forge, number: u64, expected: bool) {
    let poll = async {
        while forge.get_pull_request(number).await.unwrap().may_conflict != expected {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    let result = tokio::time::timeout(Duration::from_mins(1), poll).await;
    assert!(result.is_ok(), "may_conflict of pull request {number} did not become {expected}");
}

pub async fn open_and_close_are_idempotent(host: &impl HostedRepo) {
    host.commit_files("main", &[("a", "1")]);
    let forge = create_forge(host);
    let new_pull = prepare_pull_request(host, "towpath/a+b&c").await;
    let find = async || forge.find_pull_request(&new_pull.head, &new_pull.base).await.unwrap();
    assert_eq!(find().await, None);

    let first = clear_conflict(forge.open_pull_request(&new_pull).await.unwrap());
    assert_eq!((&first.state, &first.merged_by), (&PullRequestState::Open, &None));
    assert!(first.url.ends_with(&format!("/{}", first.number)), "{first:?}");
    forge.open_pull_request(&prepare_pull_request(host, "towpath/other").await).await.unwrap();
    assert_eq!(forge.open_pull_request(&new_pull).await.map(clear_conflict).as_ref(), Ok(&first));
    assert_eq!(forge.get_pull_request(first.number).await.map(clear_conflict).as_ref(), Ok(&first));
    assert_eq!(forge.find_pull_request(&new_pull.head, &parse_value("main")).await, Ok(None));

    for _ in 0..2 {
        assert_eq!(
            forge.close_pull_request(first.number).await.unwrap().state,
            PullRequestState::Closed
        );
    }
    assert_eq!(find().await.unwrap().state, PullRequestState::Closed);
    let second = forge.open_pull_request(&new_pull).await.unwrap();
    assert_ne!(second.number, first.number);
    assert_eq!(find().await.map(clear_conflict), Some(clear_conflict(second)));

    assert!(!forge.get_pull_request(999).await.unwrap_err().is_transient());
    let missing_head = NewPullRequest { head: parse_value("absent"), ..new_pull };
    assert!(!forge.open_pull_request(&missing_head).await.unwrap_err().is_transient());
}

pub async fn each_merge_method_reports_merge_commit(host: &impl HostedRepo) {
    host.commit_files("main", &[("a", "1")]);
    let forge = create_forge(host);
    for method in [MergeMethod::Commit, MergeMethod::Squash, MergeMethod::Rebase] {
        let new_pull = prepare_pull_request(host, &format!("towpath/{method:?}")).await;
        let number = forge.open_pull_request(&new_pull).await.unwrap().number;
        let base = parse_value(&host.with_clone(|repo| repo.get_head(BASE)));
        let commit = host.merge_pull_request(number, method).await;
        assert_eq!(host.create_client().get_parent(&parse_value(&commit)).await, Ok(Some(base)));
        assert_eq!(
            host.with_clone(|repo| repo.read_file(&commit, new_pull.head.as_str())),
            "promoted"
        );

        let merged = forge.get_pull_request(number).await.unwrap();
        assert_eq!(merged.state, PullRequestState::Merged(parse_value(&commit)));
        assert_eq!(merged.merged_by.as_deref(), Some(host.get_merge_user()));
        assert!(!merged.may_conflict);
        assert_eq!(forge.close_pull_request(number).await.as_ref(), Ok(&merged));
        host.create_client().delete_branch(&new_pull.head).await.unwrap();
        assert_eq!(forge.find_pull_request(&new_pull.head, &new_pull.base).await, Ok(Some(merged)));
    }
}

pub async fn comment_is_added_once(host: &impl HostedRepo) {
    host.commit_files("main", &[("a", "1")]);
    let forge = create_forge(host);
    let new_pull = prepare_pull_request(host, "towpath/a").await;
    let number = forge.open_pull_request(&new_pull).await.unwrap().number;
    for _ in 0..2 {
        forge.add_comment(number, "Before → after:\n/close\n").await.unwrap();
    }
    assert_eq!(forge.get_pull_request(number).await.unwrap().state, PullRequestState::Open);

    forge.close_pull_request(number).await.unwrap();
    forge.add_comment(number, "Closed.").await.unwrap();
    assert_eq!(host.list_comments(number).await, ["Before → after:\n /close", "Closed."]);
}

pub async fn conflict_is_reported_until_resolved(host: &impl HostedRepo) {
    host.commit_files("main", &[("a", "1")]);
    let forge = create_forge(host);
    let new_pull = prepare_pull_request(host, "towpath/a").await;
    let number = forge.open_pull_request(&new_pull).await.unwrap().number;
    wait_for_conflict_status(&*forge, number, false).await;

    host.commit_files(BASE, &[("towpath/a", "edited")]);
    wait_for_conflict_status(&*forge, number, true).await;
    host.commit_files("towpath/a", &[("towpath/a", "edited")]);
    wait_for_conflict_status(&*forge, number, false).await;
}
