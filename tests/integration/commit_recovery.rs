//! The search for a commit whose response was lost, on a branch that has advanced far since.

use fakes::HttpFault;
use towpath::model::Phase::{Completed, Failed};

use crate::{
    harness::{samples::*, *},
    writing::{create_context, inject_commit_fault},
};

/// Starts a promotion whose commit gets `http_fault`, and stops before the retry.
async fn interrupt_commit(http_fault: HttpFault) -> TestContext {
    let context = create_context(Backend::SmartHttp).await;
    context.push_image("1.0.0").await;
    inject_commit_fault(&context, http_fault);
    context.drain_queue().await;
    context
}

fn revert_edit(context: &TestContext) {
    context.repo.commit("main", "Revert", &[("env/test/kustomization.yaml", KUSTOMIZATION)]);
}

#[tokio::test]
async fn applied_commit_is_found_beyond_first_listing() {
    let context = interrupt_commit(HttpFault::LostResponse).await;
    let written_commit = context.repo.get_head("main");
    revert_edit(&context);
    context.repo.create_empty_commits("main", 2100);
    context.run_pending_tasks().await;

    let promotion = context.list_promotions("shop/test").await.remove(0).status.progress;
    assert_eq!(
        (promotion.phase, promotion.commits[0].commit.as_str()),
        (Completed, &*written_commit)
    );
    assert_eq!(context.read_kustomization("test"), KUSTOMIZATION);
}

#[tokio::test]
async fn unapplied_commit_is_repeated_after_complete_search() {
    let context = interrupt_commit(HttpFault::Status(502)).await;
    context.repo.create_empty_commits("main", 1100);
    context.run_pending_tasks().await;

    assert_eq!(context.list_phases("shop/test").await, [Completed]);
    assert_eq!(context.list_promotion_commits("main"), ["shop/test: api 1.0.0"]);
}

#[tokio::test]
async fn outcome_is_unclear_if_history_exceeds_search_limit() {
    let context = interrupt_commit(HttpFault::LostResponse).await;
    // Rewritten history is listed in pages of 100 commits.
    let root = context.repo.run_git(&["commit-tree", "main~1^{tree}", "-m", "Rewritten"]);
    context.repo.set_branch("main", root.trim());
    let head = context.repo.create_empty_commits("main", 2100);
    context.advance_time(minutes(3)).await;

    assert_eq!(context.list_phases("shop/test").await, [Failed]);
    let error = context.get_error("shop/test").await;
    assert!(error.contains("it is unclear whether") && error.contains("Towpath-Promotion: "));
    assert_eq!(context.repo.get_head("main"), head);
}
