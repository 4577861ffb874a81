//! Permissions of AWS principals. A denied command is audited and has no other effect.

use serde_json::{Value, json};
use towpath::{
    domain::access::TrustConfig,
    engine::Caller,
    model::{Account, ErrorCode, Phase},
};

use crate::harness::{Backend, TestContext, samples};

pub const ADMIN: &str = "arn:aws:sts::123456789012:assumed-role/Admin/ops";
const DEPLOYER: &str = "arn:aws:sts::123456789012:assumed-role/Deployer/job-7";
const UNPRIVILEGED_USER: &str = "arn:aws:iam::123456789012:user/intern";

pub fn build_trust_config() -> TrustConfig {
    TrustConfig {
        default_account: Account { partition: "aws".into(), id: "123456789012".into() },
        admins: vec!["role/Admin".parse().unwrap()],
        session_roles: vec!["role/SignOn".parse().unwrap()],
    }
}

fn identify_caller(arn: &str) -> Caller {
    Caller::Aws(build_trust_config().resolve_identity(arn.parse().unwrap()))
}

fn build_prod_policy(promoters: &str) -> String {
    samples::format_policy("shop/prod", false) + &format!("authorizedPromoters: [{promoters}]\n")
}

/// Creates a pipeline in which 1.4.0 is available to shop/prod.
async fn create_context(promoters: &str) -> TestContext {
    let context = TestContext::with_pipeline(Backend::SmartHttp).await;
    context.apply_manifests(&build_prod_policy(promoters)).await;
    context.release_image("1.4.0").await;
    context
}

fn build_apply_request(text: &str) -> Value {
    json!({"command": "apply", "files": [{"name": "a.yaml", "text": text}]})
}

fn build_promote_request(environment: &str) -> Value {
    json!({"command": "promote", "environment": environment, "version": "1.4.0"})
}

/// Sends `request` as a dry run, and returns its error code if it fails.
async fn get_dry_run_error_code(
    context: &TestContext,
    caller: &Caller,
    mut request: Value,
) -> Option<ErrorCode> {
    request["dryRun"] = true.into();
    context.send_command_as(caller, request).await.err().map(|error| error.code)
}

async fn build_promotion_manifest(context: &TestContext) -> String {
    let state = &context.get_status("shop/prod").await.available_states[0].id;
    samples::format_resource(
        "Promotion",
        "shop/by-hand",
        &format!("{{environment: prod, state: '{state}'}}"),
    )
}

#[tokio::test]
async fn commands_require_matching_permission() {
    let context = create_context("{subjectType: ServiceAccount, name: Deployer}").await;
    let promotion = build_promotion_manifest(&context).await;
    let build_request =
        |command: &str, environment: &str| json!({"command": command, "environment": environment});
    // In ascending privilege order: each caller has all permissions of the preceding ones.
    let callers = [
        Caller::Anonymous,
        identify_caller(UNPRIVILEGED_USER),
        identify_caller(DEPLOYER),
        identify_caller(ADMIN),
    ];
    let authenticated_rank = 0;
    let promoter_rank = 2;
    let admin_rank = 3;
    for (request, min_rank) in [
        (json!({"command": "list", "kind": "Environment"}), authenticated_rank),
        (build_request("history", "shop/prod"), authenticated_rank),
        (build_request("refresh", "shop/prod"), authenticated_rank),
        (json!({"command": "refresh", "environment": "shop/prod", "reset": true}), promoter_rank),
        (build_request("diff", "shop/prod"), promoter_rank),
        (build_request("resume", "shop/prod"), promoter_rank),
        (build_promote_request("shop/prod"), promoter_rank),
        (build_apply_request(&promotion), promoter_rank),
        (build_request("resume", "shop/stage"), admin_rank),
        (build_apply_request(&build_prod_policy("")), admin_rank),
        (build_apply_request(&(promotion.clone() + &build_prod_policy(""))), admin_rank),
        (
            json!({"command": "delete", "kind": "Environment", "namespace": "shop", "name": "prod"}),
            admin_rank,
        ),
    ] {
        for (rank, caller) in callers.iter().enumerate() {
            let error_code =
                if rank == 0 { ErrorCode::Unauthenticated } else { ErrorCode::Forbidden };
            let expected = (rank < min_rank).then_some(error_code);
            assert_eq!(
                get_dry_run_error_code(&context, caller, request.clone()).await,
                expected,
                "{caller}: {request}"
            );
        }
        let rejected = Caller::Rejected("it has expired".into());
        assert_eq!(
            get_dry_run_error_code(&context, &rejected, request).await,
            Some(ErrorCode::Unauthenticated)
        );
    }
}

#[tokio::test]
async fn denied_command_is_audited_and_changes_nothing() {
    let context = create_context("{subjectType: Role, name: Deployer}").await;
    let status = context.get_status("shop/prod").await;
    let head = context.repo.get_head("main");
    for request in [
        build_promote_request("shop/prod"),
        build_apply_request(&build_promotion_manifest(&context).await),
    ] {
        let error = context
            .send_command_as(&identify_caller(UNPRIVILEGED_USER), request)
            .await
            .unwrap_err();
        assert!(error.message.contains("PromotionPolicy shop/prod does not name it"), "{error}");
        context.run_pending_tasks().await;
        let entry = &context.list_items(json!({"command": "audit"})).await[0];
        assert_eq!(
            (&entry["actor"], &entry["refused"]),
            (&json!(UNPRIVILEGED_USER), &json!(error.message))
        );
    }
    assert_eq!(
        (context.get_status("shop/prod").await, context.repo.get_head("main")),
        (status, head)
    );
}

#[tokio::test]
async fn promotion_records_requester_and_cancel_requires_promoter() {
    let context = create_context("{subjectType: Role, name: Deployer}").await;
    let response = context
        .send_command_as(&identify_caller(DEPLOYER), build_promote_request("shop/prod"))
        .await
        .unwrap();
    let name = &response["promotion"]["metadata"]["name"];
    let cancel =
        json!({"command": "delete", "kind": "Promotion", "namespace": "shop", "name": name});
    assert_eq!(
        get_dry_run_error_code(&context, &identify_caller(UNPRIVILEGED_USER), cancel.clone()).await,
        Some(ErrorCode::Forbidden)
    );
    assert_eq!(get_dry_run_error_code(&context, &identify_caller(DEPLOYER), cancel).await, None);

    context.run_pending_tasks().await;
    assert_eq!(context.list_phases("shop/prod").await, [Phase::Completed]);
    assert!(context.repo.list_commits("main")[0].message.contains(DEPLOYER));
}

#[tokio::test]
async fn group_and_policy_changes_apply_immediately() {
    let context = create_context("{subjectType: Group, name: release}").await;
    let sso_user =
        identify_caller("arn:aws:sts::123456789012:assumed-role/SignOn/dev@acme.example");
    let group = |name: &str, member: &str| {
        let spec = format!("{{members: [{{subjectType: User, name: {member}}}]}}");
        build_apply_request(&samples::format_resource("Group", name, &spec))
    };
    let delete = |kind: &str, name: &str| json!({"command": "delete", "kind": kind, "namespace": "shop", "name": name});
    for (change, can_promote) in [
        (group("bank/release", "dev@acme.example"), false),
        (group("release", "dev@acme.example"), true),
        (group("shop/release", "ops@acme.example"), false),
        (delete("Group", "release"), true),
        (delete("PromotionPolicy", "prod"), false),
    ] {
        context.send_command(change.clone()).await.unwrap();
        let error_code =
            get_dry_run_error_code(&context, &sso_user, build_promote_request("shop/prod")).await;
        assert_eq!(error_code, (!can_promote).then_some(ErrorCode::Forbidden), "after {change}");
    }
}
