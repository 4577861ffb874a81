use fakes::{
    HttpFault,
    argocd::AppFault,
    git::{MergeMethod, PullState, Repo},
};
use serde_json::json;
use towpath::model::{FindingStatus, HealthStatus, HealthStatus::*, Message, Phase::*, Task};

use super::assert_contains_parts;
use crate::harness::{
    BACKENDS, Backend, TestContext, minutes,
    samples::{
        KUSTOMIZATION, format_auto_environment, format_kustomize_update, format_policy,
        format_upstream,
    },
};

pub const EXAMPLE: &str = include_str!("../../../examples/prereqs-instances/pipeline.yaml");
const TENANTS: [&str; 5] = ["amber", "birch", "cedar", "dune", "elm"];
const PROD: &str = "shop/prod";

/// Returns the platform repository. Each kustomization ends with a unique `namespace`, which
/// injected application faults match on.
pub async fn set_up_example(context: &TestContext, tenants: &[&str], example: &str) -> Repo {
    let file = |directory: &str, name: &str| {
        (
            format!("{directory}/kustomization.yaml"),
            format!("{KUSTOMIZATION}images: []\nnamespace: {name}\n"),
        )
    };
    let (path, text) = file("migrations", "migrations");
    let platform_repo = context.host.create_repo("acme/platform", &[(&path, &text)]);
    context.add_app("shop-migrations", PROD, &platform_repo.url(), "migrations");
    let files: Vec<_> = tenants.iter().map(|name| file(&format!("tenants/{name}"), name)).collect();
    context.repo.commit(
        "main",
        "Add tenants",
        &Vec::from_iter(files.iter().map(|(a, b)| (&**a, &**b))),
    );
    for name in tenants {
        context.add_app(
            &format!("shop-{name}"),
            PROD,
            &context.repo.url(),
            &format!("tenants/{name}"),
        );
    }
    let instance_list = format!("[{}]", tenants.join(", "));
    context
        .apply_manifests(
            &context
                .localize_example(example)
                .replace("[amber, birch, cedar, dune, elm]", &instance_list),
        )
        .await;
    context.run_pending_tasks().await;
    platform_repo
}

/// Sets up the example with 1.0.0 Healthy in all parts.
async fn create_context(backend: Backend) -> (TestContext, Repo) {
    let context = TestContext::new(backend).await;
    let platform_repo = set_up_example(&context, &TENANTS, EXAMPLE).await;
    context.release_image("1.0.0").await;
    assert_eq!(context.get_health(PROD).await, Healthy);
    (context, platform_repo)
}

impl TestContext {
    /// Returns the version deployed by the migrations application and by each tenant's.
    fn get_deployed_versions(&self) -> Vec<String> {
        let version = |name: &str| {
            let deployed = self.argocd.get_live_manifests(&format!("argocd/shop-{name}"));
            deployed.split("newTag: ").nth(1).unwrap().lines().next().unwrap().to_owned()
        };
        ["migrations"].into_iter().chain(TENANTS).map(version).collect()
    }

    async fn get_part_healths(&self) -> Vec<Option<HealthStatus>> {
        self.get_status(PROD).await.parts.iter().map(|part| part.health).collect()
    }

    /// Pushes `tag` and injects `app_fault` only into the application that uses `namespace`.
    async fn release_with_fault(&self, tag: &str, namespace: &str, app_fault: AppFault) {
        let digest = self.push_image(tag).await;
        self.argocd.inject_fault(&format!("{digest}\nnamespace: {namespace}\n"), app_fault);
        self.run_pending_tasks().await;
    }

    async fn run_prod_command(&self, command: &str) {
        self.send_command(json!({"command": command, "environment": PROD})).await.unwrap();
    }
}

#[tokio::test]
async fn rollout_runs_prereqs_then_instance_batches() {
    for backend in BACKENDS {
        let (context, platform_repo) = create_context(backend).await;
        context
            .apply_manifests(&format_auto_environment(
                "shop/next",
                &format_upstream("prod"),
                &format_kustomize_update("stage"),
            ))
            .await;
        context.release_with_fault("1.1.0", "migrations", AppFault::Progressing).await;
        assert_eq!(
            context.get_deployed_versions(),
            ["1.1.0", "1.0.0", "1.0.0", "1.0.0", "1.0.0", "1.0.0"]
        );
        assert_contains_parts(
            &platform_repo.list_commits("main")[0].message,
            "shop/prod (prereqs): api 1.0.0 → 1.1.0",
        );
        assert_contains_parts(
            context.get_wait_reason(PROD).await,
            "the next stage waits for prereqs to be Healthy",
        );
        assert_eq!(
            context.get_part_healths().await,
            [Some(Progressing), None, None, None, None, None]
        );
        assert_contains_parts(
            context.get_explain_details(PROD, "rollout", FindingStatus::Noted).await,
            "not reached instances amber, birch",
        );
        assert_eq!(context.get_version("shop/next").await, "1.0.0");

        context.argocd.clear_faults();
        context.advance_time(minutes(2)).await;
        assert_eq!(context.get_deployed_versions(), ["1.1.0"; 6]);
        assert_eq!(context.get_part_healths().await, [Some(Healthy); 6]);
        let commits = context.list_promotion_commits("main");
        let stages = ["instances amber, birch", "instances cedar, dune", "instance elm"];
        let expected = stages.map(|stage| format!("shop/prod ({stage}): api 1.0.0 → 1.1.0"));
        assert_eq!(commits[commits.len() - 4..][..3], expected);
        assert_eq!(context.get_version("shop/next").await, "1.1.0");
        assert_eq!(context.list_phases(PROD).await, [Completed; 2]);
        assert_eq!(context.get_status(PROD).await.history.len(), 2);
    }
}

#[tokio::test]
async fn diff_shows_all_stages_and_invalid_instance_prevents_writes() {
    let (context, platform_repo) = create_context(Backend::SmartHttp).await;
    context.run_prod_command("hold").await;
    context.release_image("1.1.0").await;
    let diff = context.get_latest_state_diff(PROD).await;
    assert_eq!(Vec::from_iter(diff.branches.iter().map(|branch| branch.files.len())), [1, 5]);
    assert_contains_parts(
        &diff.notes[0],
        "prereqs; then instances amber, birch; then…instance elm",
    );
    let findings = context.list_items(json!({"command": "doctor"})).await;
    assert_eq!(
        findings
            .iter()
            .filter(|f| f["check"] == "application" && f["standing"] == "passed")
            .count(),
        6
    );

    context.repo.commit("main", "Break elm", &[("tenants/elm/kustomization.yaml", "images: [")]);
    let before = platform_repo.get_head("main");
    context.resume_environment(PROD).await;
    context.run_pending_tasks().await;
    assert_contains_parts(context.get_error(PROD).await, "tenants/elm/kustomization.yaml");
    assert_eq!(
        (platform_repo.get_head("main"), context.get_version(PROD).await),
        (before, "1.0.0".into())
    );
}

#[tokio::test]
async fn unhealthy_instance_stops_rollout_until_retry() {
    let (context, _) = create_context(Backend::SmartHttp).await;
    context.release_with_fault("1.1.0", "birch", AppFault::Degraded).await;
    context.advance_time(minutes(10)).await;
    assert_eq!(
        context.get_deployed_versions(),
        ["1.1.0", "1.1.0", "1.1.0", "1.0.0", "1.0.0", "1.0.0"]
    );
    assert_eq!(
        (context.list_phases(PROD).await, context.get_health(PROD).await),
        (vec![Completed, Failed], Unhealthy)
    );
    assert_eq!(
        context.get_part_healths().await,
        [Some(Healthy), Some(Healthy), Some(Unhealthy), None, None, None]
    );
    let expected =
        "stopped after stage 2 of 4…instance birch: …is Degraded…towpath retry shop/prod";
    assert_contains_parts(
        context.get_explain_details(PROD, "promotion", FindingStatus::Stopped).await,
        expected,
    );

    // Recovery of the instance does not complete the rollout.
    context.argocd.clear_faults();
    context.advance_time(minutes(6)).await;
    assert_eq!(context.get_health(PROD).await, Unknown);
    assert_contains_parts(
        context.get_health_issues(PROD).await,
        "did not reach instances cedar, dune, elm",
    );
    context.run_prod_command("retry").await;
    context.run_pending_tasks().await;
    assert_eq!(
        (context.get_deployed_versions(), context.get_health(PROD).await),
        (vec!["1.1.0".into(); 6], Healthy)
    );
}

#[tokio::test]
async fn failure_of_completed_instance_stops_rollout() {
    let (context, _) = create_context(Backend::SmartHttp).await;
    context.apply_manifests(&(format_policy(PROD, true) + "autoRollback: true\n")).await;
    context.release_with_fault("1.1.0", "cedar", AppFault::Progressing).await;
    let amber_manifests = context.argocd.get_live_manifests("argocd/shop-amber");
    context.argocd.inject_fault(&amber_manifests, AppFault::Degraded);
    context.advance_time(minutes(3)).await;
    assert_eq!(context.list_phases(PROD).await, [Completed, Failed, Completed]);
    assert_eq!(
        (context.get_deployed_versions(), context.get_health(PROD).await),
        (vec!["1.0.0".into(); 6], Healthy)
    );
    assert!(
        !context
            .list_promotion_commits("main")
            .iter()
            .any(|subject| subject.contains("elm): api 1.0.0 → 1.1.0"))
    );
}

#[tokio::test]
async fn rollback_interrupts_wait_and_ignores_unhealthy_instance() {
    let (context, _) = create_context(Backend::SmartHttp).await;
    context.release_with_fault("1.1.0", "dune", AppFault::Progressing).await;
    assert_eq!(
        context.get_deployed_versions(),
        ["1.1.0", "1.1.0", "1.1.0", "1.1.0", "1.1.0", "1.0.0"]
    );
    context.argocd.inject_fault("namespace: amber\n", AppFault::Degraded);
    context.run_prod_command("rollback").await;
    context.run_pending_tasks().await;
    assert_eq!(context.list_phases(PROD).await, [Completed, Superseded, Completed]);
    assert_eq!(
        (context.get_deployed_versions(), context.get_health(PROD).await),
        (vec!["1.0.0".into(); 6], Unhealthy)
    );
    assert!(context.get_status(PROD).await.hold.is_some());
}

#[tokio::test]
async fn rollback_interrupts_stage_before_commit() {
    let (context, _) = create_context(Backend::SmartHttp).await;
    let is_tenant_commit = |message: &Message| matches!(message, Message::Run(Task::CommitToBranch(id)) if id.repo.ends_with("config"));
    context.push_image("1.1.0").await;
    for _ in 0..10 {
        context.drain_queue_except(is_tenant_commit).await;
        context.argocd.step();
        context.clock.advance_to(context.clock.now() + crate::harness::seconds(1));
    }
    assert_contains_parts(
        context.get_wait_reason(PROD).await,
        "is at stage 2 of 4 (instances amber, birch)",
    );
    let head = context.repo.get_head("main");
    context.run_prod_command("rollback").await;
    context.run_pending_tasks().await;
    assert_eq!(
        (context.repo.get_head("main"), context.get_deployed_versions()),
        (head, vec!["1.0.0".into(); 6])
    );
}

#[tokio::test]
async fn hold_pauses_rollout_and_fix_supersedes_blocked_version() {
    let (context, _) = create_context(Backend::SmartHttp).await;
    context.release_with_fault("1.1.0", "migrations", AppFault::Progressing).await;
    context.run_prod_command("hold").await;
    context.argocd.clear_faults();
    context.advance_time(minutes(30)).await;
    assert_contains_parts(
        context.get_wait_reason(PROD).await,
        "paused after stage 1 of 4 (prereqs): held",
    );

    context
        .send_command(json!({"command": "block", "environment": PROD, "version": "1.1.0"}))
        .await
        .unwrap();
    context.resume_environment(PROD).await;
    context.run_pending_tasks().await;
    assert_contains_parts(context.get_wait_reason(PROD).await, "paused…was blocked by");
    assert_eq!(context.get_deployed_versions()[1], "1.0.0");
    context.release_image("1.1.1").await;
    assert_eq!(context.list_phases(PROD).await, [Completed, Superseded, Completed]);
    assert_eq!(context.get_deployed_versions(), ["1.1.1"; 6]);
}

#[tokio::test]
async fn stage_timeout_unblocks_next_release() {
    let (context, _) = create_context(Backend::SmartHttp).await;
    context.release_with_fault("1.1.0", "amber", AppFault::Progressing).await;
    context.release_image("1.2.0").await;
    context.advance_time(minutes(13)).await;
    assert_eq!(context.list_phases(PROD).await, [Completed, Promoting, Pending]);
    context.advance_time(minutes(3)).await;
    assert_eq!(context.list_phases(PROD).await, [Completed, Failed, Completed]);
    assert_contains_parts(
        context.list_promotions(PROD).await[1].status.progress.error.as_ref().unwrap(),
        "after 15m, instance amber",
    );
}

#[tokio::test]
async fn manual_instance_revert_is_detected_and_preserved() {
    let (context, _) = create_context(Backend::SmartHttp).await;
    let path = "tenants/amber/kustomization.yaml";
    let old_contents = context.repo.read_file("main", path);
    context.release_image("1.1.0").await;
    context.repo.commit("main", "Revert amber", &[(path, &old_contents)]);
    context.advance_time(minutes(10)).await;
    assert_eq!(
        context.get_part_healths().await[..3],
        [Some(Healthy), Some(Unknown), Some(Healthy)]
    );

    context.release_image("1.2.0").await;
    assert_contains_parts(
        context.get_status(PROD).await.hold.unwrap().reason,
        "tenants/amber…was changed in Git to 1.0.0",
    );
    assert_eq!(
        (context.repo.read_file("main", path), &*context.get_deployed_versions()[0]),
        (old_contents, "1.1.0")
    );
}

#[tokio::test]
async fn wait_for_expands_instance_placeholder() {
    let verification = "  verification:\n    waitFor:\n    - {appName: 'shop-{instance}', apiVersion: v1, kind: Pod, \
                 name: 'db-{instance}', fields: {status.phase: Running}}\n  promotionMechanisms:";
    let context = TestContext::new(Backend::SmartHttp).await;
    set_up_example(&context, &TENANTS, &EXAMPLE.replace("  promotionMechanisms:", verification))
        .await;
    for name in ["amber", "birch", "cedar"] {
        let pod = format!(
            "{{apiVersion: v1, kind: Pod, metadata: {{name: db-{name}}}, status: {{phase: Running}}}}\n"
        );
        context.repo.commit("main", "Add a pod", &[(&format!("tenants/{name}/pod.yaml"), &pod)]);
    }
    context.release_image("1.0.0").await;
    assert_eq!(context.get_part_healths().await[3..], [Some(Healthy), Some(Progressing), None]);
    assert_contains_parts(
        context.get_health_issues(PROD).await,
        "instance dune: Pod db-dune does not exist yet",
    );
}

#[tokio::test]
async fn max_instances_stay_within_dynamodb_limits() {
    let mut context = TestContext::new(Backend::SmartHttp).await;
    let peaks = crate::limits::PeakSizes::install(&mut context);
    let names: Vec<_> = (0..100).map(|n| format!("t{n}")).collect();
    let example = EXAMPLE.replace("maxParallel: 2", "maxParallel: 20");
    set_up_example(&context, &Vec::from_iter(names.iter().map(String::as_str)), &example).await;
    context.release_image("1.0.0").await;
    assert_eq!(
        (context.get_health(PROD).await, context.list_promotion_commits("main").len()),
        (Healthy, 5)
    );

    let delete =
        json!({"command": "delete", "kind": "Environment", "namespace": "shop", "name": "prod"});
    context.send_command(delete).await.unwrap();
    context.drain_queue().await;
    let table = context.database.handle_request("Scan", r#"{"TableName": "towpath"}"#).1;
    assert!(!table.contains("argocd/shop-t"), "application index items remain after deletion");
    peaks.lock().unwrap().assert_within(100);
}

#[tokio::test]
async fn rollback_defers_unreachable_instance_and_can_be_repeated() {
    let (context, _) = create_context(Backend::SmartHttp).await;
    context.release_image("1.1.0").await;
    context.release_image("1.2.0").await;
    let fail_amber_requests =
        |request: &str| request.contains("shop-amber").then_some(HttpFault::Status(503));
    context.argocd.server().fail_when(fail_amber_requests);
    context.run_prod_command("rollback").await;
    context.run_pending_tasks().await;
    assert_eq!(
        context.get_deployed_versions(),
        ["1.1.0", "1.2.0", "1.1.0", "1.1.0", "1.1.0", "1.1.0"]
    );
    assert!(context.repo.read_file("main", "tenants/amber/kustomization.yaml").contains("1.2.0"));
    assert_eq!(
        context.get_last_promotion(PROD).await.stage.unwrap().to_string(),
        "stage 5 of 5 (instance amber)"
    );

    context.run_prod_command("cancel").await;
    context.run_pending_tasks().await;
    context.argocd.server().clear_faults();
    context.run_prod_command("rollback").await;
    context.run_pending_tasks().await;
    assert_eq!(
        (context.get_deployed_versions(), context.get_health(PROD).await),
        (vec!["1.1.0".into(); 6], Healthy)
    );
    assert!(context.get_last_promotion(PROD).await.rollback);
}

#[tokio::test]
async fn unhealthy_instance_or_block_closes_stage_pull_request() {
    for is_blocked in [false, true] {
        let context = TestContext::new(Backend::GitHub).await;
        let manifests = EXAMPLE.replace("config.git\n", "config.git\n          pullRequest: {}\n");
        set_up_example(&context, &TENANTS, &manifests).await;
        context.release_image("1.0.0").await;
        context.repo.merge_pull_request(1, MergeMethod::Squash);
        context.advance_time(minutes(2)).await;
        assert_contains_parts(context.get_wait_reason(PROD).await, "pull/2 is not merged yet");

        if is_blocked {
            context
                .send_command(json!({"command": "block", "environment": PROD, "version": "1.0.0"}))
                .await
                .unwrap();
        } else {
            context.argocd.inject_fault("namespace: amber\n", AppFault::Degraded);
        }
        context.advance_time(minutes(12)).await;
        let states: Vec<_> = context
            .repo
            .list_pull_requests()
            .into_iter()
            .map(|pull_request| pull_request.state)
            .collect();
        assert_eq!(
            (&states[1..], context.list_phases(PROD).await),
            (&[PullState::Closed][..], vec![Cancelled])
        );
        assert_eq!(context.get_health(PROD).await, if is_blocked { Unknown } else { Unhealthy });
    }
}

#[tokio::test]
async fn preview_branches_share_github_rate_limit() {
    let context = TestContext::new(Backend::GitHub).await;
    let manifests = EXAMPLE
        .replace(
            "config.git\n          writeBranch: main",
            "config.git\n          writeBranch: 'env/{instance}'",
        )
        .replace("  promotionMechanisms:", "  preflight: {}\n  promotionMechanisms:");
    set_up_example(&context, &TENANTS, &manifests).await;
    for name in TENANTS {
        context.repo.set_branch(&format!("env/{name}"), "main");
        let set_target_revision = |app: &mut serde_json::Value| {
            app["spec"]["source"]["targetRevision"] = format!("env/{name}").into()
        };
        context.argocd.edit_app(&format!("argocd/shop-{name}"), set_target_revision);
    }
    // The third release exceeds the rate limiter's burst capacity.
    for tag in ["1.0.0", "1.1.0", "1.2.0"] {
        context.release_image(tag).await;
    }
    context.advance_time(minutes(6)).await;
    assert_eq!(
        (context.get_deployed_versions(), context.get_health(PROD).await),
        (vec!["1.2.0".into(); 6], Healthy)
    );
    assert_eq!(context.get_last_promotion(PROD).await.preflight.len(), 6);
}

#[tokio::test]
async fn rollback_repairs_broken_instance_first() {
    let (context, _) = create_context(Backend::SmartHttp).await;
    context.release_with_fault("1.1.0", "elm", AppFault::Degraded).await;
    let commit_count = context.list_promotion_commits("main").len();
    context.run_prod_command("rollback").await;
    context.run_pending_tasks().await;

    let commits = context.list_promotion_commits("main");
    let first_commit = &commits[commit_count];
    assert!(first_commit.contains("(instances elm, amber): roll back"), "{commits:?}");
    assert_eq!(context.get_deployed_versions(), ["1.0.0"; 6]);
}

#[tokio::test]
async fn rollback_of_one_instance_leaves_others_until_finished() {
    let (context, _) = create_context(Backend::SmartHttp).await;
    context.release_image("1.1.0").await;
    let build_request =
        |instance: &str| json!({"command": "rollback", "environment": PROD, "instance": instance});
    assert_eq!(context.send_command(build_request("oak")).await.unwrap_err().choices, TENANTS);
    for instance in ["birch", "dune"] {
        context.send_command(build_request(instance)).await.unwrap();
        context.advance_time(minutes(6)).await;
    }
    assert_eq!(
        context.get_deployed_versions(),
        ["1.1.0", "1.1.0", "1.0.0", "1.1.0", "1.0.0", "1.1.0"]
    );
    assert_eq!(
        context.get_part_healths().await,
        [None, None, Some(Healthy), None, Some(Healthy), None]
    );

    context.run_prod_command("rollback").await;
    context.run_pending_tasks().await;
    assert_eq!(context.get_deployed_versions(), ["1.0.0"; 6]);
    assert_eq!(context.get_health(PROD).await, Healthy);
}

#[tokio::test]
async fn bake_time_spaces_stages_except_in_rollback() {
    let context = TestContext::new(Backend::SmartHttp).await;
    let example = EXAMPLE.replace("maxParallel: 2", "maxParallel: 3\n      bakeTime: 5m");
    set_up_example(&context, &TENANTS, &example).await;
    context.release_image("1.0.0").await;
    context.advance_time(minutes(15)).await;

    context.release_image("1.1.0").await;
    for (elapsed_minutes, expected_count) in [(4, 1), (1, 4), (4, 4), (1, 6)] {
        context.advance_time(minutes(elapsed_minutes)).await;
        let versions = context.get_deployed_versions();
        assert_eq!(versions.iter().filter(|version| *version == "1.1.0").count(), expected_count);
    }
    context.run_prod_command("rollback").await;
    context.run_pending_tasks().await;
    assert_eq!(context.get_deployed_versions(), ["1.0.0"; 6]);
}
