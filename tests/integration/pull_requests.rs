//! Promotion by pull request.

use fakes::{
    HttpFault,
    argocd::AppFault,
    git::{MergeMethod, PullState},
    github::Webhook,
};
use serde_json::json;
use towpath::model::{HealthStatus::*, Phase::*};

use crate::harness::{samples::*, *};

/// Creates shop/test, which copies branch main to branch live by pull request.
async fn create_copied_tree_context() -> TestContext {
    let context = TestContext::new(Backend::GitHub).await;
    let mechanisms = "gitRepoUpdates: [{repoURL: $REPO, writeBranch: live, pullRequest: {}}]";
    context
        .apply_manifests(&format_auto_environment(
            "shop/test",
            "{repos: {git: [{repoURL: $REPO, branch: main}]}}",
            mechanisms,
        ))
        .await;
    context.run_pending_tasks().await;
    context
}

/// Creates a pipeline in which shop/stage is promoted automatically by pull request.
async fn create_context() -> TestContext {
    let context = TestContext::with_pipeline(Backend::GitHub).await;
    let mechanisms = format_kustomize_and_sync("stage")
        .replace("writeBranch: main", "writeBranch: main, pullRequest: {}");
    context
        .apply_manifests(&format_environment("shop/stage", &format_upstream("test"), &mechanisms))
        .await;
    context
}

async fn merge_pull_request(context: &TestContext, number: u64, merge_method: MergeMethod) {
    context.repo.merge_pull_request(number, merge_method);
    let response = context
        .send_github_webhook(Webhook::from_pull_request(&context.repo, number, WEBHOOK_SECRET))
        .await;
    assert_eq!(response.body["matched"].as_array().unwrap().len(), 1);
    context.run_pending_tasks().await;
}

#[tokio::test]
async fn promotion_syncs_after_merge() {
    for merge_method in [MergeMethod::Commit, MergeMethod::Squash, MergeMethod::Rebase] {
        let context = create_context().await;
        let digest = context.release_image("1.0.0").await;
        let pull_request = context.repo.list_pull_requests().remove(0);
        assert_eq!((&*pull_request.title, &*pull_request.base), ("shop/stage: api 1.0.0", "main"));
        assert!(
            pull_request.body.contains("It was healthy in shop/test."),
            "{}",
            pull_request.body
        );
        assert!(
            pull_request.body.contains("+++ b/env/stage/kustomization.yaml"),
            "{}",
            pull_request.body
        );
        assert!(context.get_wait_reason("shop/stage").await.contains("is not merged yet"));
        assert_eq!(
            (
                &*context.get_version("shop/stage").await,
                context.argocd.count_sync_requests("argocd/stage")
            ),
            ("", 0)
        );

        context.repo.commit("main", "Meanwhile", &[("README.md", "hello\n")]);
        merge_pull_request(&context, pull_request.number, merge_method).await;
        assert_eq!(context.list_phases("shop/stage").await, [Completed]);
        assert_eq!(context.get_health("shop/stage").await, Healthy);
        assert!(context.argocd.get_live_manifests("argocd/stage").contains(&digest));
        assert_eq!(context.repo.list_branches(), ["main"]);
    }
}

#[tokio::test]
async fn poll_detects_merge_without_webhook() {
    let context = create_context().await;
    context.release_image("1.0.0").await;
    context.repo.merge_pull_request(1, MergeMethod::Squash);
    context.advance_time(minutes(2)).await;
    assert_eq!(context.get_version("shop/stage").await, "1.0.0");
}

#[tokio::test]
async fn closed_pull_request_cancels_promotion_permanently() {
    let context = create_context().await;
    context.release_image("1.0.0").await;
    context.repo.close_pull_request(1);
    context.advance_time(minutes(12)).await;

    assert_eq!(context.list_phases("shop/stage").await, [Cancelled]);
    assert_eq!(context.repo.list_pull_requests().len(), 1);
    assert!(context.get_wait_reason("shop/stage").await.contains("was closed without merging"));
}

#[tokio::test]
async fn newer_release_or_rollback_closes_pull_request() {
    let context = create_context().await;
    context.release_image("1.0.0").await;
    merge_pull_request(&context, 1, MergeMethod::Squash).await;
    context.release_image("1.1.0").await;
    context.release_image("1.2.0").await;
    context.promote_version("shop/stage", "1.0.0").await.unwrap();
    context.run_pending_tasks().await;

    // The branch still contains 1.0.0, so the rollback needs no pull request.
    assert_eq!(
        context.list_phases("shop/stage").await,
        [Completed, Superseded, Superseded, Completed]
    );
    let states: Vec<_> = context
        .repo
        .list_pull_requests()
        .into_iter()
        .skip(1)
        .map(|pull_request| pull_request.state)
        .collect();
    assert_eq!(states, [PullState::Closed, PullState::Closed]);
    assert_eq!(context.repo.list_branches(), ["main"]);
}

#[tokio::test]
async fn health_checks_continue_and_unavailable_state_closes_pull_request() {
    let context = create_context().await;
    context.release_image("1.0.0").await;
    merge_pull_request(&context, 1, MergeMethod::Squash).await;
    context.release_image("1.1.0").await;

    context.argocd.inject_fault("1.0.0", AppFault::Degraded);
    context.advance_time(minutes(6)).await;
    assert_eq!(
        (context.get_health("shop/stage").await, context.list_phases("shop/stage").await),
        (Unhealthy, vec![Completed, Promoting])
    );

    context.argocd.inject_fault("1.1.0", AppFault::Degraded);
    context.advance_time(minutes(11)).await;
    assert_eq!(context.list_phases("shop/stage").await, [Completed, Cancelled]);
    assert_eq!(context.repo.get_pull_request(2).unwrap().state, PullState::Closed);
}

#[tokio::test]
async fn merged_pull_request_is_found_after_lost_response() {
    let context = create_context().await;
    let mut pending_fault = Some(HttpFault::LostResponse);
    context.host.server().fail_when(move |request| {
        pending_fault.take_if(|_| request.starts_with("POST") && request.ends_with("/pulls"))
    });
    context.push_image("1.0.0").await;
    while context.repo.list_pull_requests().is_empty() {
        context.advance_time(seconds(1)).await;
    }
    context.repo.merge_pull_request(1, MergeMethod::Squash);
    context.run_pending_tasks().await;

    assert_eq!(context.repo.list_pull_requests().len(), 1);
    assert_eq!(
        context.list_promotions("shop/stage").await[0].status.progress.pull_requests[0].number,
        1
    );
    assert_eq!(context.get_health("shop/stage").await, Healthy);
}

#[tokio::test]
async fn version_changed_in_review_fails_promotion() {
    let context = create_context().await;
    context.release_image("1.0.0").await;
    let head = context.repo.list_pull_requests().remove(0).head;
    let path = "env/stage/kustomization.yaml";
    let edited = context.repo.read_file(&head, path).replace("1.0.0", "9.9.9");
    context.repo.commit(&head, "Take another", &[(path, &edited)]);
    merge_pull_request(&context, 1, MergeMethod::Squash).await;

    assert_eq!(context.list_phases("shop/stage").await, [Failed]);
    assert!(context.get_error("shop/stage").await.contains("does not contain the state"));
}

#[tokio::test]
async fn missing_base_branch_is_created_empty() {
    let context = create_copied_tree_context().await;
    assert_eq!(context.repo.list_files("live"), [""; 0]);

    merge_pull_request(&context, 1, MergeMethod::Commit).await;
    assert_eq!(context.repo.list_files("live"), context.repo.list_files("main"));
}

#[tokio::test]
async fn environment_deletion_closes_pull_request() {
    let context = create_context().await;
    context.release_image("1.0.0").await;
    context.send_command(json!({"command": "delete", "kind": "Environment", "namespace": "shop", "name": "stage"})).await.unwrap();
    context.run_pending_tasks().await;

    assert_eq!(context.repo.get_pull_request(1).unwrap().state, PullState::Closed);
    assert_eq!(
        context.list_items(json!({"command": "list", "kind": "Environment"})).await.len(),
        2
    );
}

#[tokio::test]
async fn copied_tree_changed_in_review_fails_promotion() {
    let context = create_copied_tree_context().await;
    context.repo.commit(
        &context.repo.list_pull_requests()[0].head,
        "Slip this in",
        &[("extra.yaml", "a: 1\n")],
    );
    merge_pull_request(&context, 1, MergeMethod::Squash).await;

    assert_eq!(
        (context.list_phases("shop/test").await, &*context.get_version("shop/test").await),
        (vec![Failed], &context.repo.get_head("main")[..7])
    );
}

#[tokio::test]
async fn failed_promotion_closes_pull_request() {
    let context = create_context().await;
    context.release_image("1.0.0").await;
    context
        .host
        .server()
        .fail_once("GET /api/v3/repos/acme/config/pulls/1", HttpFault::Status(404));
    context.advance_time(minutes(2)).await;

    assert_eq!(context.list_phases("shop/stage").await, [Failed]);
    assert_eq!(context.repo.get_pull_request(1).unwrap().state, PullState::Closed);
}

#[tokio::test]
async fn submodule_update_opens_pull_request() {
    let context = TestContext::new(Backend::GitHub).await;
    let commit_submodule = |digit: &str| {
        context.repo.commit_changes(
            "main",
            "Move the module",
            &[("module", fakes::git::Change::Submodule(digit.repeat(40)))],
        )
    };
    context.repo.set_branch("live", &commit_submodule("1"));
    commit_submodule("2");
    let mechanisms = "gitRepoUpdates: [{repoURL: $REPO, writeBranch: live, pullRequest: {}}]";
    context
        .apply_manifests(&format_auto_environment(
            "shop/test",
            "{repos: {git: [{repoURL: $REPO, branch: main}]}}",
            mechanisms,
        ))
        .await;
    context.run_pending_tasks().await;
    assert!(context.repo.list_pull_requests()[0].body.contains("module changes"));
}
