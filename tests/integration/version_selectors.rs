//! `ARTIFACT=VERSION`, state IDs and ancestor commits as the `version` of commands.

use serde_json::{Value, json};
use towpath::model::{ApiError, ErrorCode};

use crate::harness::{samples::*, *};

const WEB_IMAGE: &str = "shop/web";

async fn release_web_image(context: &TestContext, tag: &str) {
    context.registry.publish_image(WEB_IMAGE, tag);
    context.send_registry_webhook(WEB_IMAGE, tag).await;
    context.run_pending_tasks().await;
}

/// shop/test runs api 1.3.0 and web 2.0.0. It first ran api 1.0.0 and web 1.4.0.
async fn create_context() -> TestContext {
    let context = TestContext::new(Backend::SmartHttp).await;
    let subscriptions =
        format!("{{repos: {{images: [{{repoURL: $IMAGE}}, {{repoURL: $REGISTRY/{WEB_IMAGE}}}]}}}}");
    let format_mechanisms = |name: &str| {
        let web_update = format!("images: [{{image: $REGISTRY/{WEB_IMAGE}, path: env/{name}}}, ");
        format_kustomize_update(name).replace("images: [", &web_update)
    };
    let test = format_auto_environment("shop/test", &subscriptions, &format_mechanisms("test"));
    let prod =
        format_environment("shop/prod", &format_upstream("test"), &format_mechanisms("prod"));
    context.apply_manifests(&(test + &prod)).await;
    context.release_image("1.0.0").await;
    release_web_image(&context, "1.4.0").await;
    release_web_image(&context, "2.0.0").await;
    context.release_image("1.3.0").await;
    context
}

async fn send_version_command(
    context: &TestContext,
    command: &str,
    version: &str,
) -> Result<Value, ApiError> {
    context
        .send_command(json!({"command": command, "environment": "shop/test", "version": version}))
        .await
}

async fn get_explanation_summary(context: &TestContext, version: &str) -> String {
    let explanation = send_version_command(context, "explain", version).await.unwrap();
    explanation["summary"].as_str().unwrap().to_owned()
}

#[tokio::test]
async fn bare_version_never_promotes_earlier_state_with_several_artifacts() {
    let context = create_context().await;
    // A bare version still selects a new state. The matching state has never run in shop/prod.
    context.promote_version("shop/prod", "1.3.0").await.unwrap();
    context.run_pending_tasks().await;

    for environment in ["shop/test", "shop/prod"] {
        let error = context.promote_version(environment, "1.4.0").await.unwrap_err();
        assert_eq!(error.code, ErrorCode::Ambiguous);
        assert!(error.message.contains("ARTIFACT=1.4.0"), "{error}");
        assert!(error.choices[0].contains("api 1.0.0, web 1.4.0"), "{error:?}");
        let error = context.promote_version(environment, "api=1.4.0").await.unwrap_err();
        assert_eq!(error.code, ErrorCode::NotFound);
    }

    context.release_image("1.4.0").await;
    for (version, expected_summary) in
        [("api=1.4.0", "api 1.4.0, web 2.0.0"), ("web=1.4.0", "api 1.0.0, web 1.4.0")]
    {
        let result = context.promote_version("shop/prod", version).await.unwrap();
        assert_eq!(result["promotion"]["status"]["summary"], expected_summary);
    }
}

#[tokio::test]
async fn commands_accept_qualified_versions() {
    let context = create_context().await;
    context.release_image("1.4.0").await;
    for (command, version, pointer, expected) in [
        ("diff", "web=1.4.0", "/state/images/0/tag", "1.0.0"),
        ("diff", "api=1.0.0,web=2.0.0", "/state/images/1/tag", "2.0.0"),
        ("rollback", "api=1.3.0", "/promotion/status/summary", "api 1.3.0, web 2.0.0"),
        ("block", "web=1.4.0", "/blocks/0/artifact/image/repoURL", WEB_IMAGE),
        ("block", "api=1.4.0", "/blocks/0/artifact/image/repoURL", IMAGE),
    ] {
        let result = send_version_command(&context, command, version).await.unwrap();
        assert!(result.pointer(pointer).unwrap().as_str().unwrap().ends_with(expected), "{result}");
    }

    let unblock = async |version| {
        context.send_command(json!({"command": "unblock", "version": version})).await
    };
    assert_eq!(unblock("1.4.0").await.unwrap_err().code, ErrorCode::Ambiguous);
    let result = unblock("web=1.4.0").await.unwrap();
    assert_eq!(
        result["blocks"][0]["artifact"]["image"]["repoURL"],
        context.registry.get_repo_url(WEB_IMAGE)
    );
}

#[tokio::test]
async fn explain_accepts_summary_and_state_id() {
    let context = create_context().await;
    let id = context.get_status("shop/test").await.current_state.unwrap().id;
    for version in ["api 1.3.0", "api=1.3.0", "api 1.3.0, web 2.0.0", id.as_short(), id.as_str()] {
        assert_eq!(
            get_explanation_summary(&context, version).await,
            "api 1.3.0, web 2.0.0 in shop/test: it is current and Healthy"
        );
    }

    // Only web has the tag 1.4.0 so far.
    let summary = get_explanation_summary(&context, "api=1.4.0").await;
    assert!(summary.contains("shop/api does not have it"), "{summary}");
    context.registry.publish_image(IMAGE, "1.4.0");
    let summary = get_explanation_summary(&context, "api=1.4.0").await;
    assert!(summary.contains("has not been read since"), "{summary}");
    for version in ["apu=1.3.0", "api=1.3.0,web=1.4.0"] {
        let error = send_version_command(&context, "explain", version).await.unwrap_err();
        assert_eq!(error.code, ErrorCode::NotFound, "{error}");
    }
}

#[tokio::test]
async fn explain_finds_ancestor_of_deployed_commit() {
    for backend in BACKENDS {
        let context = TestContext::new(backend).await;
        let ancestor = context.repo.commit("main", "First change", &[("a", "1")]);
        context.repo.set_branch("feature", &ancestor);
        let unmerged = context.repo.commit("feature", "Unmerged change", &[("b", "1")]);
        context.repo.commit("main", "Second change", &[("a", "2")]);
        let head = context.repo.commit("main", "Third change", &[("a", "3")]);
        let subscriptions = "{repos: {git: [{repoURL: $REPO, branch: main}]}}";
        let mechanisms =
            "gitRepoUpdates: [{repoURL: $REPO, readBranch: main, writeBranch: env/test}]";
        context
            .apply_manifests(&format_auto_environment("shop/test", subscriptions, mechanisms))
            .await;
        context.run_pending_tasks().await;

        for version in [&ancestor, &ancestor[..7], &format!("config={ancestor}")] {
            assert_eq!(
                get_explanation_summary(&context, version).await,
                format!("config {} in shop/test: it is current and Healthy", &head[..7])
            );
        }
        for version in [&unmerged, &unmerged[..7], &"0123456789".repeat(4)] {
            let summary = get_explanation_summary(&context, version).await;
            assert!(summary.contains("is stopped at shop/test"), "{summary}");
        }
    }
}
