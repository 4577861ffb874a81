//! A Git subscription ignores towpath's commits, unless a user has changed their contents.

use crate::{
    discovery::build_subscriber,
    discovery_git::refresh_and_get_commit,
    harness::{samples::*, *},
    writing::create_context,
};

const SUBSCRIBER: &str = "shop/subscriber";
const KUSTOMIZATION_PATH: &str = "env/test/kustomization.yaml";

/// Returns the head that the subscriber has selected.
async fn subscribe_to_branch(context: &TestContext, branch: &str) -> String {
    let repos = format!("git: [{{repoURL: $REPO, branch: {branch}}}]");
    context.apply_manifests(&build_subscriber(SUBSCRIBER, &repos)).await;
    refresh_and_get_commit(context, SUBSCRIBER).await
}

/// Replaces the head of `branch` with a user's commit that has its message, its changes and `files`.
fn amend_head(context: &TestContext, branch: &str, files: &[(&str, &str)]) -> String {
    let repo = &context.repo;
    let original = repo.list_commits(branch).remove(0);
    let tree = format!("{}^{{tree}}", repo.commit(branch, "Temporary", files));
    let parent = &original.parents[0];
    let amended = repo.run_git(&["commit-tree", &tree, "-p", parent, "-m", &original.message]);
    repo.set_branch(branch, amended.trim());
    amended.trim().to_owned()
}

#[tokio::test]
async fn promotion_commits_alone_do_not_change_selection() {
    for backend in BACKENDS {
        let context = create_context(backend).await;
        let initial_commit = subscribe_to_branch(&context, "main").await;

        context.release_image("1.0.0").await;
        context.release_image("1.1.0").await;
        // A rebase merge changes the committer, but not the contents.
        amend_head(&context, "main", &[]);
        assert_eq!(context.list_promotion_commits("main").len(), 2);
        assert_eq!(refresh_and_get_commit(&context, SUBSCRIBER).await, initial_commit);

        context.repo.commit("main", "Raise the memory limit", &[("b", "1")]);
        context.release_image("1.2.0").await;
        assert_eq!(context.list_promotion_commits("main").len(), 3);
        let head = context.repo.get_head("main");
        assert_eq!(refresh_and_get_commit(&context, SUBSCRIBER).await, head);
    }
}

#[tokio::test]
async fn amended_promotion_commit_is_selected() {
    for backend in BACKENDS {
        for path in ["base/limits.yaml", KUSTOMIZATION_PATH] {
            let context = create_context(backend).await;
            subscribe_to_branch(&context, "main").await;
            context.release_image("1.0.0").await;

            let contents = context.read_kustomization("test") + "namespace: shop\n";
            let amended = amend_head(&context, "main", &[(path, &contents)]);

            assert_eq!(refresh_and_get_commit(&context, SUBSCRIBER).await, amended, "{path}");
        }
    }
}

#[tokio::test]
async fn user_commit_with_copied_trailer_is_selected() {
    let context = create_context(Backend::SmartHttp).await;
    subscribe_to_branch(&context, "main").await;
    let message = "Add a flag (#7)\n\n* Promote api\n\nTowpath-Promotion: 0123456789abcdef";
    let squashed = context.repo.commit("main", message, &[("flag", "1")]);
    assert_eq!(refresh_and_get_commit(&context, SUBSCRIBER).await, squashed);
}

#[tokio::test]
async fn copied_tree_is_compared_with_its_source() {
    let context = TestContext::new(Backend::SmartHttp).await;
    let update = format_kustomize_update("test")
        .replace("writeBranch: main", "readBranch: main, writeBranch: live");
    context
        .apply_manifests(&format_auto_environment("shop/test", IMAGE_SUBSCRIPTION, &update))
        .await;
    context.release_image("1.0.0").await;
    let initial_commit = subscribe_to_branch(&context, "live").await;

    context.repo.commit("main", "Change the source", &[("b", "1")]);
    context.release_image("1.1.0").await;
    assert_eq!(context.repo.read_file("live", "b"), "1");
    assert_eq!(refresh_and_get_commit(&context, SUBSCRIBER).await, initial_commit);

    context.release_image("1.2.0").await;
    let amended = amend_head(&context, "live", &[("b", "2")]);
    assert_eq!(refresh_and_get_commit(&context, SUBSCRIBER).await, amended);
}
