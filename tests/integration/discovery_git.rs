//! Commit selection by Git subscriptions, on both backends.

use crate::{
    discovery::{
        ENV, apply_subscription, build_subscriber, get_latest_state, get_notes,
        get_selected_version, get_tags, refresh_environment,
    },
    harness::{BACKENDS, TestContext, minutes},
};

fn build_git_subscription(fields: &str) -> String {
    format!("git: [{{repoURL: $REPO, {fields}}}]")
}

pub async fn refresh_and_get_commit(context: &TestContext, environment: &str) -> String {
    refresh_environment(context, environment, false).await;
    get_latest_state(context, environment).await.unwrap().commits[0].id.to_string()
}

#[tokio::test]
async fn tracks_default_branch_and_reports_missing_branch() {
    for backend in BACKENDS {
        let context = TestContext::new(backend).await;
        context
            .apply_manifests(&build_subscriber(
                "shop/next",
                &build_git_subscription("branch: next"),
            ))
            .await;
        apply_subscription(&context, &build_git_subscription("")).await;
        assert!(context.get_error("shop/next").await.ends_with("there is no branch next"));

        let head = context.repo.commit("main", "Change", &[("a", "1")]);
        context.advance_time(minutes(6)).await;

        let commit = &get_latest_state(&context, ENV).await.unwrap().commits[0];
        assert_eq!((commit.id.as_str(), commit.branch.clone()), (&*head, "main".parse().ok()));
    }
}

#[tokio::test]
async fn path_filters_select_monorepo_commits() {
    for backend in BACKENDS {
        let context = TestContext::new(backend).await;
        let initial_commit = context.repo.get_head("main");
        context
            .apply_manifests(&build_subscriber(
                "shop/web",
                &build_git_subscription("includePaths: [web]"),
            ))
            .await;
        apply_subscription(
            &context,
            &build_git_subscription("includePaths: [api], excludePaths: ['**/*.md']"),
        )
        .await;

        let web_commit =
            context.repo.commit("main", "Web", &[("web/a", "1"), ("api/README.md", "1")]);
        assert_eq!(refresh_and_get_commit(&context, "shop/web").await, web_commit);
        assert_eq!(refresh_and_get_commit(&context, ENV).await, initial_commit);
        assert!(
            get_tags(&context).await["notes"][0].as_str().unwrap().contains("no followed path")
        );

        let api_commit = context.repo.commit("main", "Api", &[("api/src/a", "1")]);
        assert_eq!(refresh_and_get_commit(&context, ENV).await, api_commit);
        assert_eq!(refresh_and_get_commit(&context, "shop/web").await, web_commit);
    }
}

#[tokio::test]
async fn merge_of_older_commit_selects_merge_commit() {
    for backend in BACKENDS {
        let context = TestContext::new(backend).await;
        let repo = &context.repo;
        let older = repo.commit("feature", "Older", &[("api/older", "1")]);
        let newer = repo.commit("main", "Newer", &[("api/newer", "1")]);
        apply_subscription(&context, &build_git_subscription("includePaths: [api]")).await;

        let tree = repo.run_git(&["merge-tree", "--write-tree", &newer, &older]);
        let merge =
            repo.run_git(&["commit-tree", tree.trim(), "-p", &newer, "-p", &older, "-m", "Merge"]);
        repo.set_branch("main", merge.trim());

        assert_eq!(refresh_and_get_commit(&context, ENV).await, merge.trim());
    }
}

#[tokio::test]
async fn branch_rewind_or_rewrite_requires_confirmation() {
    for backend in BACKENDS {
        let context = TestContext::new(backend).await;
        let base = context.repo.get_head("main");
        let rewritten = context.repo.commit("other", "Rewritten", &[("a", "2")]);
        let mut previous_head = context.repo.commit("main", "Change", &[("a", "1")]);
        apply_subscription(&context, &build_git_subscription("")).await;

        for head in [rewritten, base] {
            context.repo.set_branch("main", &head);
            assert_eq!(refresh_and_get_commit(&context, ENV).await, previous_head);
            assert!(get_notes(&context).await.contains("second look"));

            context.run_pending_tasks().await;
            assert_eq!(get_selected_version(&context, ENV).await, head[..7]);
            previous_head = head;
        }
    }
}

#[tokio::test]
async fn git_tags_match_constraint_and_never_downgrade() {
    for backend in BACKENDS {
        let context = TestContext::new(backend).await;
        context.repo.create_tag("v1.9.0", "main");
        let head = context.repo.commit("main", "Change", &[("a", "1")]);
        context.repo.create_annotated_tag("v1.10.0", "main");
        context.repo.create_tag("v2.0.0", "main");
        apply_subscription(&context, &build_git_subscription("semverConstraint: ^1")).await;
        assert_eq!(get_selected_version(&context, ENV).await, "v1.10.0");

        context.repo.run_git(&["tag", "--delete", "v1.10.0"]);

        assert_eq!(refresh_and_get_commit(&context, ENV).await, head);
        assert!(get_notes(&context).await.contains("v1.9.0 would be a step back"));
    }
}

#[tokio::test]
async fn new_tag_requires_change_in_included_path() {
    for backend in BACKENDS {
        let context = TestContext::new(backend).await;
        context.repo.create_tag("v1.0.0", "main");
        apply_subscription(
            &context,
            &build_git_subscription("semverConstraint: ^1, includePaths: [api]"),
        )
        .await;

        for (tag, path, expected) in [("v1.1.0", "web/a", "v1.0.0"), ("v1.2.0", "api/a", "v1.2.0")]
        {
            context.repo.create_tag(tag, &context.repo.commit("main", "Change", &[(path, "1")]));
            refresh_environment(&context, ENV, false).await;
            assert_eq!(get_selected_version(&context, ENV).await, expected);
        }
    }
}
