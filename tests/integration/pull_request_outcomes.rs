//! Pull requests that other users merge, modify or conflict with while a promotion is waiting.

use std::time::Duration;

use fakes::{
    HttpFault,
    git::{MERGE_USER, MergeMethod, PullState},
};
use serde_json::{Value, json};
use towpath::{
    engine::Caller,
    model::{ApiError, CommandResponse, ErrorCode, HealthStatus::*, Phase::*, Request},
};

use crate::{
    harness::{samples::*, *},
    mechanisms::create_render_context,
};

const ENVIRONMENT: &str = "shop/test";
const KUSTOMIZATION_PATH: &str = "env/test/kustomization.yaml";
const MERGE_METHODS: [MergeMethod; 3] =
    [MergeMethod::Commit, MergeMethod::Squash, MergeMethod::Rebase];
const IN_PLACE: &str = "writeBranch: main";
const COPIED_TREE: &str = "readBranch: main, writeBranch: live";

/// `branches` holds the branch fields of the Git update.
async fn create_context(branches: &str) -> TestContext {
    let context = TestContext::new(Backend::GitHub).await;
    context.repo.set_branch("live", "main");
    let mechanisms = format_kustomize_update("test")
        .replace(IN_PLACE, &format!("{branches}, pullRequest: {{}}"));
    context
        .apply_manifests(&format_auto_environment(ENVIRONMENT, IMAGE_SUBSCRIPTION, &mechanisms))
        .await;
    context
}

/// Merges the newest pull request without a webhook, and waits for the poll.
async fn merge_latest(context: &TestContext, method: MergeMethod) {
    context.repo.merge_pull_request(context.repo.list_pull_requests().len() as u64, method);
    context.advance_time(minutes(6)).await;
}

/// Deploys 1.0.0 and 1.1.0, and leaves pull request 3 open for 1.2.0.
async fn create_context_with_history(branches: &str) -> TestContext {
    let context = create_context(branches).await;
    for version in ["1.0.0", "1.1.0"] {
        context.release_image(version).await;
        merge_latest(&context, MergeMethod::Squash).await;
    }
    context.release_image("1.2.0").await;
    context
}

async fn run_command(context: &TestContext, mut request: Value) -> Result<Value, ApiError> {
    request["environment"] = ENVIRONMENT.into();
    context.send_command(request).await
}

fn get_summary(response: &Value) -> &str {
    response["promotion"]["status"]["summary"].as_str().unwrap()
}

fn get_head_branch(context: &TestContext, number: u64) -> String {
    context.repo.get_pull_request(number).unwrap().head
}

fn get_state(context: &TestContext, number: u64) -> PullState {
    context.repo.get_pull_request(number).unwrap().state
}

fn replace_text(context: &TestContext, branch: &str, path: &str, from: &str, to: &str) -> String {
    let text = context.repo.read_file(branch, path);
    assert!(text.contains(from), "{text}");
    context.repo.commit(branch, "Edit manually", &[(path, &text.replace(from, to))])
}

#[tokio::test]
async fn rollback_and_its_dry_run_see_merge_before_poll() {
    for dry_runs in [&[false][..], &[true, false]] {
        let context = create_context_with_history(IN_PLACE).await;
        context.repo.merge_pull_request(3, MergeMethod::Squash);
        for dry_run in dry_runs {
            let request = json!({"command": "rollback", "dryRun": dry_run});
            assert_eq!(get_summary(&run_command(&context, request).await.unwrap()), "api 1.1.0");
        }
        assert!(!context.repo.has_branch(&get_head_branch(&context, 3)));
        context.run_pending_tasks().await;
        merge_latest(&context, MergeMethod::Squash).await;

        assert_eq!(context.list_phases(ENVIRONMENT).await, [Completed; 4]);
        assert!(context.read_kustomization("test").contains("1.1.0"));
    }
}

#[tokio::test]
async fn hotfix_promote_and_cancel_see_merge_before_poll() {
    for (request, expected_error) in [
        (json!({"command": "promote", "version": "1.1.0"}), None),
        (json!({"command": "cancel"}), Some("has no unfinished promotion")),
        (
            json!({"command": "hotfix", "set": {"api": "1.2.0"}, "reason": "incident"}),
            Some("match the current state"),
        ),
    ] {
        let context = create_context_with_history(IN_PLACE).await;
        context.repo.merge_pull_request(3, MergeMethod::Squash);
        let result = run_command(&context, request).await;
        match expected_error {
            Some(text) => assert!(result.unwrap_err().message.contains(text)),
            None => assert_eq!(result.unwrap()["promotion"]["status"]["rollback"], true),
        }
        assert_eq!(context.get_version(ENVIRONMENT).await, "1.2.0");
    }
}

#[tokio::test]
async fn retry_sees_closure_before_poll() {
    let context = create_context(IN_PLACE).await;
    context.release_image("1.0.0").await;
    context.repo.close_pull_request(1);
    run_command(&context, json!({"command": "retry"})).await.unwrap();
    context.run_pending_tasks().await;

    assert_eq!(context.list_phases(ENVIRONMENT).await, [Cancelled, Promoting]);
    assert_eq!(get_state(&context, 2), PullState::Open);
    assert_eq!(context.repo.list_comments(1), [""; 0]);
}

#[tokio::test]
async fn unauthorized_command_does_not_contact_git_host() {
    let context = create_context(IN_PLACE).await;
    context.release_image("1.0.0").await;
    context.host.server().take_requests();
    let request = json!({"command": "rollback", "environment": ENVIRONMENT});
    let error = context.send_command_as(&Caller::Anonymous, request).await.unwrap_err();

    assert_eq!(error.code, ErrorCode::Unauthenticated);
    assert_eq!(context.host.server().take_requests(), [""; 0]);
}

#[tokio::test]
async fn git_outage_rejects_only_commands_without_explicit_target() {
    let context = create_context_with_history(IN_PLACE).await;
    context.repo.merge_pull_request(3, MergeMethod::Squash);
    context.host.server().start_outage();
    for request in [
        json!({"command": "rollback"}),
        json!({"command": "retry"}),
        json!({"command": "hotfix", "set": {"api": "1.0.0"}, "reason": "incident"}),
    ] {
        let error = run_command(&context, request).await.unwrap_err();
        assert_eq!(error.code, ErrorCode::Unavailable);
        assert!(error.message.contains("pull/3 was merged"), "{}", error.message);
    }
    run_command(&context, json!({"command": "cancel", "dryRun": true})).await.unwrap();
    run_command(&context, json!({"command": "rollback", "version": "1.0.0"})).await.unwrap();

    context.host.server().clear_faults();
    context.advance_time(minutes(3)).await;
    merge_latest(&context, MergeMethod::Squash).await;
    assert_eq!(context.list_phases(ENVIRONMENT).await, [Completed; 4]);
    assert_eq!(context.get_version(ENVIRONMENT).await, "1.0.0");
}

#[tokio::test]
async fn unresponsive_git_host_does_not_block_explicit_rollback() {
    let context = create_context_with_history(IN_PLACE).await;
    context.host.server().set_latency(Duration::from_hours(1));
    let request = json!({"command": "rollback", "environment": ENVIRONMENT, "version": "1.0.0"});
    let request = Request::from_json(request.to_string().as_bytes()).unwrap();
    let response = context.engine.handle_command(&Caller::TokenHolder, &request, seconds(12)).await;

    let CommandResponse::Result(result) = response else { panic!("{response:?}") };
    assert_eq!(get_summary(&result), "api 1.0.0");
}

#[tokio::test]
async fn unrelated_base_commit_does_not_fail_copied_tree() {
    for method in MERGE_METHODS {
        let context = create_context(COPIED_TREE).await;
        context.release_image("1.0.0").await;
        context.repo.commit("live", "Add a README", &[("README.md", "hello\n")]);
        replace_text(&context, "live", KUSTOMIZATION_PATH, "shop team", "platform team");
        context.advance_time(minutes(2)).await;
        merge_latest(&context, method).await;

        assert_eq!(context.list_phases(ENVIRONMENT).await, [Completed], "{method:?}");
        assert_eq!(context.get_version(ENVIRONMENT).await, "1.0.0");
        assert_eq!(context.get_health(ENVIRONMENT).await, Healthy);
        assert_eq!(context.repo.list_pull_requests().len(), 1);
    }
}

#[tokio::test]
async fn rendered_merge_is_classified_by_its_contents() {
    const POD_PATH: &str = "app/api-pod.yaml";
    for (is_on_base, from, to, expected) in [
        (true, "apiVersion: v1", "apiVersion: v2", (Completed, "1.1.0")),
        (false, "apiVersion: v1", "apiVersion: v2", (Failed, "1.1.0")),
        (false, ":1.1.0", ":9.9.9", (Failed, "1.0.0")),
    ] {
        let (context, _) = create_render_context(Backend::GitHub, "  prs: {enabled: true}\n").await;
        context.release_image("1.0.0").await;
        merge_latest(&context, MergeMethod::Squash).await;
        context.release_image("1.1.0").await;
        let branch = if is_on_base { "env/test".to_owned() } else { get_head_branch(&context, 2) };
        replace_text(&context, &branch, POD_PATH, from, to);
        merge_latest(&context, MergeMethod::Squash).await;

        let phase = context.list_phases(ENVIRONMENT).await[1];
        assert_eq!((phase, &*context.get_version(ENVIRONMENT).await), expected, "{branch}: {to}");
    }
}

#[tokio::test]
async fn state_merged_with_reviewer_changes_is_current_but_unverified() {
    for method in MERGE_METHODS {
        let context = create_context_with_history(COPIED_TREE).await;
        for path in ["first.yaml", "second.yaml"] {
            context.repo.commit(&get_head_branch(&context, 3), "Add a file", &[(path, "a: 1\n")]);
        }
        context.repo.commit("live", "Add a README", &[("README.md", "hello\n")]);
        merge_latest(&context, method).await;

        assert_eq!(context.list_phases(ENVIRONMENT).await, [Completed, Completed, Failed]);
        assert_eq!(context.get_version(ENVIRONMENT).await, "1.2.0");
        assert_ne!(context.get_health(ENVIRONMENT).await, Healthy);
        let error = context.get_error(ENVIRONMENT).await;
        assert!(error.contains("changes to first.yaml, second.yaml, so"), "{method:?}: {error}");
        let request = json!({"command": "rollback", "dryRun": true});
        assert_eq!(get_summary(&run_command(&context, request).await.unwrap()), "api 1.1.0");

        run_command(&context, json!({"command": "retry"})).await.unwrap();
        context.run_pending_tasks().await;
        merge_latest(&context, method).await;
        assert_eq!(context.get_health(ENVIRONMENT).await, Healthy);
        assert_eq!(context.repo.list_files("live"), context.repo.list_files("main"));
    }
}

#[tokio::test]
async fn status_names_version_merged_instead_of_state() {
    for branches in [IN_PLACE, COPIED_TREE] {
        let context = create_context(branches).await;
        context.release_image("1.0.0").await;
        replace_text(&context, &get_head_branch(&context, 1), KUSTOMIZATION_PATH, "1.0.0", "9.9.9");
        let commit = context.repo.merge_pull_request(1, MergeMethod::Squash);
        context.advance_time(minutes(2)).await;

        let status = context.list_promotions(ENVIRONMENT).await.remove(0).status.progress;
        assert_eq!((status.phase, status.commits[0].commit.as_str()), (Failed, &*commit));
        assert_eq!(context.get_version(ENVIRONMENT).await, "");
        let error = context.get_error(ENVIRONMENT).await;
        assert!(error.contains(KUSTOMIZATION_PATH) && error.contains("9.9.9"), "{error}");
    }
}

#[tokio::test]
async fn superseded_pull_request_gets_one_comment_and_retains_reviewer_commits() {
    for has_reviewer_commit in [false, true] {
        let context = create_context(IN_PLACE).await;
        context.release_image("1.0.0").await;
        let head = get_head_branch(&context, 1);
        if has_reviewer_commit {
            context.repo.commit(&head, "Add a flag", &[("flag.yaml", "a: 1\n")]);
        }
        context
            .host
            .server()
            .fail_once("POST /api/v3/repos/acme/config/issues/1", HttpFault::LostResponse);
        context.release_image("1.1.0").await;

        assert_eq!(context.list_phases(ENVIRONMENT).await, [Superseded, Promoting]);
        assert_eq!(context.repo.has_branch(&head), has_reviewer_commit);
        let successor = context.list_promotions(ENVIRONMENT).await.remove(1).metadata.name;
        let [comment] = &context.repo.list_comments(1)[..] else { panic!("expected one comment") };
        assert!(comment.contains(&format!("superseded by {successor} (api 1.1.0)")), "{comment}");
        assert_eq!(comment.contains(&format!("{head} is retained")), has_reviewer_commit);
    }
}

#[tokio::test]
async fn amended_commit_survives_cancellation_and_closure() {
    for is_cancelled in [false, true] {
        let context = create_context(IN_PLACE).await;
        context.release_image("1.0.0").await;
        let head = get_head_branch(&context, 1);
        let message = context.repo.list_commits(&head).remove(0).message;
        context.repo.set_branch(&head, "main");
        let amended = context.repo.commit(&head, &message, &[("flag.yaml", "a: 1\n")]);
        match is_cancelled {
            true => drop(run_command(&context, json!({"command": "cancel"})).await.unwrap()),
            false => context.repo.close_pull_request(1),
        }
        context.advance_time(minutes(2)).await;

        assert_eq!(context.list_phases(ENVIRONMENT).await, [Cancelled]);
        assert_eq!(context.repo.get_head(&head), amended);
        assert_eq!(context.repo.list_comments(1).len(), usize::from(is_cancelled));
    }
}

#[tokio::test]
async fn successor_does_not_reuse_shared_branch_with_reviewer_commits() {
    let (context, _) = create_render_context(Backend::GitHub, "  prs: {enabled: true}\n").await;
    context.release_image("1.0.0").await;
    let head = get_head_branch(&context, 1);
    let commit = context.repo.commit(&head, "Add a flag", &[("flag.yaml", "a: 1\n")]);
    context.release_image("1.1.0").await;
    merge_latest(&context, MergeMethod::Squash).await;

    assert_eq!(context.list_phases(ENVIRONMENT).await, [Superseded, Completed]);
    assert_eq!(context.repo.get_head(&head), commit);
    assert_eq!(context.repo.read_bytes("env/test", "flag.yaml"), None);
}

#[tokio::test]
async fn forbidden_comment_does_not_block_successor() {
    let context = create_context(IN_PLACE).await;
    context.release_image("1.0.0").await;
    let server = context.host.server();
    server.fail_when(|request| request.contains("/comments").then_some(HttpFault::Status(403)));
    context.release_image("1.1.0").await;

    assert_eq!(context.list_phases(ENVIRONMENT).await, [Superseded, Promoting]);
    assert!(!context.repo.has_branch(&get_head_branch(&context, 1)));
}

#[tokio::test]
async fn conflicting_pull_request_is_rebuilt_on_new_base() {
    for (branches, base) in [(IN_PLACE, "main"), (COPIED_TREE, "live")] {
        let context = create_context_with_history(branches).await;
        let commit = replace_text(&context, base, KUSTOMIZATION_PATH, "1.1.0", "1.1.1");
        context.host.server().fail_once("PATCH", HttpFault::LostResponse);
        context.advance_time(minutes(10)).await;

        let pull_requests = context.repo.list_pull_requests();
        let [_, _, closed, rebuilt] = &pull_requests[..] else { panic!("{pull_requests:#?}") };
        assert_eq!((&closed.state, &rebuilt.state), (&PullState::Closed, &PullState::Open));
        assert!(!context.repo.has_branch(&closed.head));
        assert_eq!(context.repo.list_commits(&rebuilt.head)[0].parents, [commit]);
        assert!(rebuilt.body.contains("1.1.1"), "{}", rebuilt.body);
        let conflict = format!("conflicts with {base} in {KUSTOMIZATION_PATH}");
        assert!(context.repo.list_comments(3)[0].contains(&conflict));

        merge_latest(&context, MergeMethod::Rebase).await;
        assert_eq!(context.list_phases(ENVIRONMENT).await, [Completed; 3]);
        assert!(context.repo.read_file(base, KUSTOMIZATION_PATH).contains("1.2.0"));
    }
}

#[tokio::test]
async fn conflicting_rendered_pull_request_is_rebuilt() {
    const POD_PATH: &str = "app/api-pod.yaml";
    let (context, _) = create_render_context(Backend::GitHub, "  prs: {enabled: true}\n").await;
    context.release_image("1.0.0").await;
    merge_latest(&context, MergeMethod::Squash).await;
    context.release_image("1.1.0").await;
    replace_text(&context, "env/test", POD_PATH, ":1.0.0", ":1.0.1");
    context.advance_time(minutes(6)).await;
    assert_eq!(get_state(&context, 2), PullState::Closed);
    merge_latest(&context, MergeMethod::Squash).await;

    assert_eq!(context.list_phases(ENVIRONMENT).await, [Completed; 2]);
    assert!(context.repo.read_file("env/test", POD_PATH).contains(":1.1.0"));
    assert_eq!(context.repo.list_branches(), ["env/test", "main"]);
}

#[tokio::test]
async fn conflict_with_reviewer_commits_is_reported_until_resolved() {
    let context = create_context_with_history(IN_PLACE).await;
    let head = get_head_branch(&context, 3);
    let commit = context.repo.commit(&head, "Add a flag", &[("flag.yaml", "a: 1\n")]);
    replace_text(&context, "main", KUSTOMIZATION_PATH, "1.1.0", "1.1.1");
    context.advance_time(minutes(10)).await;

    let reason = context.get_wait_reason(ENVIRONMENT).await;
    assert!(reason.contains(&format!("3 conflicts with main in {KUSTOMIZATION_PATH}")), "{reason}");
    assert_eq!((get_state(&context, 3), context.repo.get_head(&head)), (PullState::Open, commit));

    replace_text(&context, "main", KUSTOMIZATION_PATH, "1.1.1", "1.1.0");
    context.advance_time(minutes(6)).await;
    assert!(context.get_wait_reason(ENVIRONMENT).await.contains("pull/3 is not merged yet"));
}

#[tokio::test]
async fn status_and_audit_log_name_pull_request_and_merger() {
    // If the open response is lost, the merge is found in the list, which omits the merger.
    for is_response_lost in [false, true] {
        let context = create_context(IN_PLACE).await;
        context.host.server().fail_when(move |request| {
            let is_open_request = request.starts_with("POST") && request.ends_with("/pulls");
            (is_response_lost && is_open_request).then_some(HttpFault::LostResponse)
        });
        context.push_image("1.0.0").await;
        while context.repo.list_pull_requests().is_empty() {
            assert!(context.handle_next_message().await);
        }
        merge_latest(&context, MergeMethod::Squash).await;

        let url = format!("{}/pull/1", context.repo.web_url());
        let expected = json!([{"number": 1, "url": url, "mergedBy": MERGE_USER}]);
        let status = context.list_promotions(ENVIRONMENT).await.remove(0).status.progress;
        assert_eq!(json!(status.pull_requests), expected);
        let entries = context.list_items(json!({"command": "audit"})).await;
        let entry = entries.iter().find(|entry| entry["action"] == "completed").unwrap();
        assert_eq!(entry["pullRequests"], expected);
    }
}
