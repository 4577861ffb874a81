//! Git writes on both backends: tree selection, batching, races and lost responses.

use fakes::{HttpFault, git::Change};
use towpath::model::{Message, Phase::*, Task};

use crate::harness::{samples::*, *};

pub async fn create_context(backend: Backend) -> TestContext {
    let context = TestContext::new(backend).await;
    context
        .apply_manifests(&format_auto_environment(
            "shop/test",
            IMAGE_SUBSCRIPTION,
            &format_kustomize_update("test"),
        ))
        .await;
    context.run_pending_tasks().await;
    context
}

/// Creates environments e0, e1, …, each with its own directory on `main`.
async fn create_context_with_environments(
    backend: Backend,
    environment_count: usize,
) -> TestContext {
    let context = TestContext::new(backend).await;
    let paths: Vec<_> =
        (0..environment_count).map(|n| format!("env/e{n}/kustomization.yaml")).collect();
    context.repo.commit(
        "main",
        "Add the fleet",
        &Vec::from_iter(paths.iter().map(|path| (&**path, KUSTOMIZATION))),
    );
    let build_manifest = |n| {
        format_auto_environment(
            &format!("shop/e{n}"),
            IMAGE_SUBSCRIPTION,
            &format_kustomize_update(&format!("e{n}")),
        )
    };
    context.apply_manifests(&(0..environment_count).map(build_manifest).collect::<String>()).await;
    context.run_pending_tasks().await;
    context
}

fn is_commit_task(message: &Message) -> bool {
    matches!(message, Message::Run(Task::CommitToBranch(_)))
}

/// GitHub reads are POST requests, like the commit. Adding the first `images` entry also reads
/// the kustomization's base.
fn count_reads_before_commit(context: &TestContext) -> usize {
    match context.host {
        FakeGitHost::GitHub(_) if context.read_kustomization("test") == KUSTOMIZATION => 2,
        FakeGitHost::GitHub(_) => 1,
        FakeGitHost::SmartHttp(_) => 0,
    }
}

/// Injects `http_fault` into the request that creates the next commit.
pub fn inject_commit_fault(context: &TestContext, http_fault: HttpFault) {
    let mut requests_before = count_reads_before_commit(context);
    let mut pending_fault = Some(http_fault);
    context.host.server().fail_when(move |request| {
        let is_possible_write = request.starts_with("POST") && !request.contains("upload-pack");
        let is_due = is_possible_write && requests_before == 0;
        requests_before = requests_before.saturating_sub(usize::from(is_possible_write));
        pending_fault.take_if(|_| is_due)
    });
}

#[tokio::test]
async fn batch_shares_one_commit_and_isolates_failure() {
    for backend in BACKENDS {
        let context = create_context_with_environments(backend, 20).await;
        context.repo.commit("main", "Break one", &[("env/e7/kustomization.yaml", "images: [")]);
        context.release_image("1.0.0").await;

        assert_eq!(context.list_promotion_commits("main"), ["19 environments: api 1.0.0"]);
        assert_eq!(
            context.repo.list_commits("main")[0].message.matches("Towpath-Promotion: ").count(),
            19
        );
        assert_eq!(context.list_phases("shop/e7").await, [Failed]);
        assert!(context.get_error("shop/e7").await.contains("env/e7/kustomization.yaml"));
        assert_eq!(context.list_phases("shop/e19").await, [Completed]);
    }
}

#[tokio::test]
async fn in_place_github_commit_needs_two_requests() {
    let context = create_context(Backend::GitHub).await;
    context.release_image("1.0.0").await;
    context.host.server().take_requests();
    context.release_image("1.0.1").await;
    assert_eq!(context.host.server().take_requests(), ["POST /api/graphql"; 2]);
}

#[tokio::test]
async fn rollback_has_priority_in_branch_queue() {
    let context = create_context_with_environments(Backend::SmartHttp, 120).await;
    context.release_image("1.0.0").await;
    context.release_image("1.1.0").await;
    context.push_image("1.2.0").await;
    context.drain_queue_except(is_commit_task).await;

    context.promote_version("shop/e119", "1.0.0").await.unwrap();
    context.drain_queue_except(is_commit_task).await;
    context.handle_next_message().await;
    assert!(
        context.repo.list_commits("main")[0]
            .message
            .contains("shop/e119: roll back api 1.1.0 → 1.0.0")
    );
    context.run_pending_tasks().await;
    assert_eq!(
        context.list_phases("shop/e119").await,
        [Completed, Completed, Superseded, Completed]
    );
    assert_eq!(context.get_version("shop/e118").await, "1.2.0");
}

#[tokio::test]
async fn concurrent_push_is_preserved_and_edit_is_reapplied() {
    for backend in BACKENDS {
        let context = create_context(backend).await;
        context.push_image("1.0.0").await;
        let repo = context.repo.clone();
        let mut post_count = 0;
        let read_count = count_reads_before_commit(&context);
        context.host.server().fail_when(move |request| {
            post_count +=
                usize::from(request.starts_with("POST") && !request.contains("upload-pack"));
            if post_count == read_count + 1 {
                post_count += 1;
                let edited = format!("{KUSTOMIZATION}namespace: shop\n");
                repo.commit(
                    "main",
                    "Set the namespace",
                    &[("env/test/kustomization.yaml", &edited)],
                );
            }
            None
        });
        context.run_pending_tasks().await;

        assert_eq!(context.list_promotion_commits("main"), ["shop/test: api 1.0.0"]);
        assert!(context.read_kustomization("test").contains("namespace: shop\n"));
        assert_eq!(context.repo.list_commits("main")[1].message, "Set the namespace");
    }
}

#[tokio::test]
async fn commit_with_lost_response_is_not_repeated() {
    for backend in BACKENDS {
        let context = create_context(backend).await;
        context.push_image("1.0.0").await;
        inject_commit_fault(&context, HttpFault::LostResponse);
        context.drain_queue().await;
        let written_commit = context.repo.get_head("main");
        assert_eq!(context.list_phases("shop/test").await, [Promoting]);
        // Reapplying the edit would change the file again and undo this manual revert.
        context.repo.commit("main", "Revert", &[("env/test/kustomization.yaml", KUSTOMIZATION)]);
        context.run_pending_tasks().await;

        assert_eq!(context.list_promotion_commits("main").len(), 1);
        let promotion = context.list_promotions("shop/test").await.remove(0).status.progress;
        assert_eq!(
            (promotion.phase, promotion.commits[0].commit.as_str()),
            (Completed, &*written_commit)
        );
    }
}

#[tokio::test]
async fn delayed_commit_cannot_undo_rollback() {
    for backend in BACKENDS {
        let context = create_context(backend).await;
        context.release_image("1.0.0").await;
        context.push_image("1.1.0").await;
        inject_commit_fault(&context, HttpFault::AppliedLate);
        context.drain_queue().await;

        // Git still contains 1.0.0, but the rollback must wait for the delayed commit.
        context.promote_version("shop/test", "1.0.0").await.unwrap();
        context.run_pending_tasks().await;
        assert_eq!(context.list_phases("shop/test").await, [Completed, Promoting, Pending]);
        context.host.server().apply_late_requests().await;
        context.run_pending_tasks().await;

        assert_eq!(context.list_phases("shop/test").await, [Completed; 3]);
        assert!(context.read_kustomization("test").contains("1.0.0"));
        assert_eq!(context.get_version("shop/test").await, "1.0.0");
    }
}

#[tokio::test]
async fn protected_branch_or_missing_kustomization_fails_without_retry() {
    for backend in BACKENDS {
        let context = create_context(backend).await;
        context
            .apply_manifests(&format_auto_environment(
                "shop/typo",
                IMAGE_SUBSCRIPTION,
                &format_kustomize_update("tset"),
            ))
            .await;
        context.repo.protect_branch("main");
        let head = context.repo.get_head("main");
        context.release_image("1.0.0").await;
        context.advance_time(minutes(11)).await;

        for (environment, cause) in [("shop/test", "protect"), ("shop/typo", "env/tset")] {
            assert_eq!(context.list_phases(environment).await, [Failed]);
            let error = context.get_error(environment).await;
            assert!(error.to_lowercase().contains(cause), "{error}");
            assert_eq!(context.get_version(environment).await, "");
            assert!(context.get_wait_reason(environment).await.contains("is not promoted again"));
        }
        assert_eq!(context.repo.get_head("main"), head);

        // A spec change or `resume` allows another attempt.
        context.repo.unprotect_branch("main");
        context
            .apply_manifests(&format_environment(
                "shop/typo",
                IMAGE_SUBSCRIPTION,
                &format_kustomize_update("stage"),
            ))
            .await;
        context.resume_environment("shop/test").await;
        context.run_pending_tasks().await;
        for environment in ["shop/test", "shop/typo"] {
            assert_eq!(context.list_phases(environment).await, [Failed, Completed]);
            assert_eq!(context.get_error(environment).await, "");
        }
    }
}

#[tokio::test]
async fn manual_git_rollback_sets_hold() {
    let context = create_context(Backend::SmartHttp).await;
    context.release_image("1.5.0").await;
    let reverted_contents = context.read_kustomization("test");
    context.release_image("1.6.0").await;
    context.repo.commit("main", "Go back", &[("env/test/kustomization.yaml", &reverted_contents)]);
    context.advance_time(minutes(6)).await;
    context.release_image("1.6.1").await;

    assert_eq!(context.read_kustomization("test"), reverted_contents);
    let hold = context.get_status("shop/test").await.hold.unwrap();
    assert!(hold.reason.contains("was changed in Git to 1.5.0"), "{}", hold.reason);

    context.resume_environment("shop/test").await;
    context.run_pending_tasks().await;
    assert!(context.read_kustomization("test").contains("1.6.1"));
}

#[tokio::test]
async fn first_automatic_write_never_downgrades() {
    let context = create_context(Backend::SmartHttp).await;
    let newer_contents = context.expand_placeholders("images:\n- name: $IMAGE\n  newTag: 2.0.0\n");
    context.repo.commit(
        "main",
        "Deploy by hand",
        &[("env/test/kustomization.yaml", &newer_contents)],
    );
    context.release_image("1.9.0").await;

    assert_eq!(context.read_kustomization("test"), newer_contents);
    assert!(
        context.get_wait_reason("shop/test").await.contains("is at 2.0.0, which is above 1.9.0")
    );
}

#[tokio::test]
async fn read_branch_copy_keeps_modes_and_missing_branch_is_created() {
    for backend in BACKENDS {
        let context = TestContext::new(backend).await;
        let special_files = [
            ("run.sh", Change::Executable(b"#!/bin/sh\n".to_vec())),
            ("link", Change::Symlink("run.sh".into())),
        ];
        context.repo.commit_changes("main", "Add tools", &special_files);
        context.repo.commit("copied", "Left over", &[("stale.yaml", "old\n")]);
        let build_mechanisms =
            |branches: &str| format_kustomize_update("test").replace("writeBranch: main", branches);
        context
            .apply_manifests(&format_auto_environment(
                "shop/copy",
                IMAGE_SUBSCRIPTION,
                &build_mechanisms("readBranch: main, writeBranch: copied"),
            ))
            .await;
        context
            .apply_manifests(&format_auto_environment(
                "shop/edit",
                IMAGE_SUBSCRIPTION,
                &build_mechanisms("writeBranch: edited"),
            ))
            .await;
        context.release_image("1.0.0").await;
        context.repo.commit("main", "Add a file", &[("later.yaml", "new\n")]);
        context.release_image("1.0.1").await;

        for branch in ["copied", "edited"] {
            assert!(
                context.repo.read_file(branch, "env/test/kustomization.yaml").contains("1.0.1")
            );
            assert_eq!(context.repo.get_mode(branch, "run.sh"), Some(0o100755));
            assert_eq!(context.repo.get_mode(branch, "link"), Some(0o120000));
            assert_eq!(context.list_promotion_commits(branch).len(), 2);
        }
        assert_eq!(context.repo.list_files("copied"), context.repo.list_files("main"));
        assert_eq!(context.repo.read_bytes("edited", "later.yaml"), None);
        assert_eq!(context.read_kustomization("test"), KUSTOMIZATION);
        context.repo.run_fsck();
    }
}

#[tokio::test]
async fn invalid_second_branch_fails_before_first_write() {
    let context = TestContext::new(Backend::SmartHttp).await;
    let entry = |branch, path| {
        format!(
            "{{repoURL: $REPO, writeBranch: {branch}, kustomize: {{images: [{{image: $IMAGE, path: {path}}}]}}}}"
        )
    };
    let build_mechanisms = |second_path| {
        format!("gitRepoUpdates: [{}, {}]", entry("main", "env/test"), entry("mirror", second_path))
    };
    context
        .apply_manifests(&format_auto_environment(
            "shop/test",
            IMAGE_SUBSCRIPTION,
            &build_mechanisms("env/missing"),
        ))
        .await;
    context.release_image("1.0.0").await;
    assert_eq!(context.list_phases("shop/test").await, [Failed]);
    assert_eq!(
        (context.list_promotion_commits("main").len(), context.repo.list_branches().len()),
        (0, 1)
    );

    context
        .apply_manifests(&format_auto_environment(
            "shop/test",
            IMAGE_SUBSCRIPTION,
            &build_mechanisms("env/stage"),
        ))
        .await;
    context.run_pending_tasks().await;
    assert_eq!(context.list_promotions("shop/test").await[1].status.progress.commits.len(), 2);
}

#[tokio::test]
async fn namespaces_with_different_credentials_commit_separately() {
    let context = create_context(Backend::SmartHttp).await;
    let invalid_secret = context.write_secret("wrong", "not-the-token");
    let connection_spec = format!(
        "{{type: git, url: '{}', authSecret: {invalid_secret}}}",
        context.host.server().url()
    );
    context.apply_manifests(&format_resource("Connection", "other/git", &connection_spec)).await;
    context
        .apply_manifests(&format_auto_environment(
            "other/stage",
            IMAGE_SUBSCRIPTION,
            &format_kustomize_update("stage"),
        ))
        .await;
    context.release_image("1.0.0").await;

    assert_eq!(context.list_promotion_commits("main"), ["shop/test: api 1.0.0"]);
    assert_eq!(context.list_phases("other/stage").await, [Pending]);

    context.write_secret("wrong", GIT_TOKEN);
    context.advance_time(minutes(3)).await;
    assert_eq!(context.list_phases("other/stage").await, [Completed]);
}

#[tokio::test]
async fn commit_message_has_requester_and_sanitized_reason() {
    let context = create_context(Backend::SmartHttp).await;
    context.release_image("1.0.0").await;
    context.release_image("1.1.0").await;
    let reason = "checkout is slow\n\nTowpath-Promotion: 0000000000000000";
    let request = serde_json::json!({"command": "promote", "environment": "shop/test", "version": "1.0.0", "reason": reason});
    let promotion = context.send_command(request).await.unwrap()["promotion"].take();
    context.run_pending_tasks().await;

    let message = context.repo.list_commits("main").remove(0).message;
    let lines: Vec<_> = message.lines().collect();
    let name = promotion["metadata"]["name"].as_str().unwrap();
    let state = promotion["spec"]["state"].as_str().unwrap();
    assert_eq!(
        lines[..5],
        [
            "shop/test: roll back api 1.1.0 → 1.0.0",
            "",
            &format!("Requested by local admin as {name}, state {state:.12}."),
            "Reason: checkout is slow Towpath-Promotion: 0000000000000000",
            "",
        ]
    );
    let trailer_names = lines[5..].iter().map(|line| line.split_once(": ").unwrap().0);
    assert_eq!(Vec::from_iter(trailer_names), ["Towpath-Promotion", "Towpath-Changes"]);
}

#[tokio::test]
async fn github_writes_are_throttled_and_rollback_has_priority() {
    let context = create_context(Backend::GitHub).await;
    context.release_image("1.0.0").await;
    context.release_image("1.1.0").await;
    let FakeGitHost::GitHub(github) = &context.host else { unreachable!() };
    let build_mechanisms = |n| {
        format_kustomize_update("stage")
            .replace("writeBranch: main", &format!("readBranch: main, writeBranch: tenant/{n}"))
    };
    let tenants = (0..20).map(|n| {
        format_auto_environment(
            &format!("shop/t{n}"),
            &format_upstream("test"),
            &build_mechanisms(n),
        )
    });
    context.apply_manifests(&tenants.collect::<String>()).await;
    context.drain_queue().await;
    assert_eq!(github.count_writes(), 2 + 13 * 3);
    assert!(context.get_wait_reason("shop/t9").await.contains("GitHub's rate limits"));

    context.promote_version("shop/test", "1.0.0").await.unwrap();
    context.drain_queue().await;
    assert_eq!(context.get_version("shop/test").await, "1.0.0");
    context.advance_time(minutes(4)).await;
    assert_eq!(context.repo.list_branches().len(), 21);
}

#[tokio::test]
async fn rejection_after_lost_response_fails_promotion() {
    let context = create_context(Backend::SmartHttp).await;
    context.repo.protect_branch("main");
    context.push_image("1.0.0").await;
    inject_commit_fault(&context, HttpFault::Status(502));
    context.advance_time(minutes(5)).await;
    assert_eq!(context.list_phases("shop/test").await, [Failed]);
}

#[tokio::test]
async fn rollback_supersedes_partially_committed_promotion() {
    let context = TestContext::new(Backend::SmartHttp).await;
    let mirror =
        context.host.create_repo("acme/mirror", &[("env/test/kustomization.yaml", KUSTOMIZATION)]);
    let entry = |url| {
        format!(
            "{{repoURL: '{url}', writeBranch: main, kustomize: {{images: [{{image: $IMAGE, path: env/test}}]}}}}"
        )
    };
    let mechanisms =
        format!("gitRepoUpdates: [{}, {}]", entry(context.repo.url()), entry(mirror.url()));
    context
        .apply_manifests(&format_auto_environment("shop/test", IMAGE_SUBSCRIPTION, &mechanisms))
        .await;
    context.release_image("1.0.0").await;
    context.host.server().fail_when(|request| {
        request.contains("mirror.git/git-receive-pack").then_some(HttpFault::Status(503))
    });
    context.release_image("1.1.0").await;
    assert!(context.read_kustomization("test").contains("1.1.0"));

    context.promote_version("shop/test", "1.0.0").await.unwrap();
    context.advance_time(minutes(3)).await;
    assert_eq!(context.list_phases("shop/test").await, [Completed, Superseded, Completed]);
    assert!(context.read_kustomization("test").contains("1.0.0"));
}

#[tokio::test]
async fn new_images_entry_uses_manifest_name_and_rejects_unused_image() {
    for backend in BACKENDS {
        let context = TestContext::new(backend).await;
        let image_url = context.expand_placeholders("$IMAGE").replace("127.0.0.1", "localhost");
        let pod = format!(
            "kind: Pod\nspec:\n  containers:\n  - image: {}:0.1\n",
            image_url.replace("localhost", "LOCALHOST")
        );
        context.repo.commit(
            "main",
            "Add the base",
            &[("base/kustomization.yaml", "resources: [pod.yaml]\n"), ("base/pod.yaml", &pod)],
        );
        context
            .apply_manifests(
                &format_auto_environment(
                    "shop/test",
                    IMAGE_SUBSCRIPTION,
                    &format_kustomize_update("test"),
                )
                .replace("$IMAGE", &image_url),
            )
            .await;
        context
            .apply_manifests(&format_auto_environment(
                "shop/stage",
                IMAGE_SUBSCRIPTION,
                &format_kustomize_update("stage"),
            ))
            .await;
        context.registry.publish_image(IMAGE, "1.0.0");
        context.run_pending_tasks().await;

        assert!(
            context.read_kustomization("test").contains("name: LOCALHOST:"),
            "{}",
            context.get_error("shop/test").await
        );
        assert!(context.get_error("shop/stage").await.contains("builds nothing that uses"));
        assert_eq!(context.read_kustomization("stage"), KUSTOMIZATION);
    }
}

#[tokio::test]
async fn default_branch_is_not_overwritten_by_ancestor() {
    for extra_fields in ["", ", semverConstraint: 1.x"] {
        let context = TestContext::new(Backend::SmartHttp).await;
        context.repo.set_branch("trunk", "main");
        context.repo.set_default_branch("trunk");
        context.repo.create_tag("1.0.0", "trunk");
        let head = context.repo.commit("trunk", "Later work", &[("later.yaml", "a: 1\n")]);
        let subscription = format!("{{repos: {{git: [{{repoURL: $REPO{extra_fields}}}]}}}}");
        context
            .apply_manifests(&format_auto_environment(
                "shop/test",
                &subscription,
                "gitRepoUpdates: [{repoURL: $REPO, writeBranch: trunk}]",
            ))
            .await;
        context.run_pending_tasks().await;

        assert!(context.get_error("shop/test").await.contains("would undo later work"));
        assert_eq!(context.repo.get_head("trunk"), head);
    }
}
