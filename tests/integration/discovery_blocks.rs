//! Discovery skips a blocked version. The clock never advances here, so no poll takes part.

use fakes::registry::Build;
use serde_json::json;

use crate::{
    discovery::*,
    harness::{IMAGE, TestContext},
};

async fn block_version(context: &TestContext, version: &str) {
    let request = json!({"command": "block", "environment": ENV, "version": version});
    context.send_command(request).await.unwrap();
    context.drain_queue().await;
}

async fn unblock_version(context: &TestContext, artifact: &str, version: &str) {
    let request = json!({"command": "unblock", "artifact": artifact, "version": version});
    context.send_command(request).await.unwrap();
    context.drain_queue().await;
}

#[tokio::test]
async fn blocked_version_is_no_floor_whether_deleted_or_not() {
    for is_deleted in [true, false] {
        let context = create_context().await;
        context.registry.publish_image(IMAGE, "20240101.0.0");
        apply_subscription(&context, &build_image_subscription("")).await;
        block_version(&context, "20240101.0.0").await;
        assert!(get_notes(&context).await.contains("20240101.0.0 is blocked"));
        assert_eq!(context.get_error(ENV).await, "");
        if is_deleted {
            context.registry.delete_tag(IMAGE, "20240101.0.0");
        }

        context.push_image("1.1.0").await;
        context.drain_queue().await;

        assert_eq!(get_selected_version(&context, ENV).await, "1.1.0");
        assert_eq!(get_notes(&context).await, "");
        assert!(!does_poll_enqueue_task(&context).await);
    }
}

#[tokio::test]
async fn block_and_unblock_change_selection_for_every_source_type() {
    for (repos, artifact) in [
        (build_image_subscription(""), "api"),
        (build_image_subscription("platform: linux/amd64"), "api"),
        (build_image_subscription("updateStrategy: Name"), "api"),
        (build_image_subscription("updateStrategy: Latest"), "api"),
        ("charts: [{registryURL: 'oci://$REGISTRY/charts', name: shop}]".into(), "shop"),
        ("git: [{repoURL: $REPO, semverConstraint: ^1}]".into(), "config"),
    ] {
        let context = create_context().await;
        apply_subscription(&context, &repos).await;
        for version in ["1.0.0", "1.1.0"] {
            context.registry.publish_image(IMAGE, version);
            context.registry.publish_chart("charts/shop", version, version.as_bytes());
            context
                .repo
                .create_tag(version, &context.repo.commit("main", "Bump", &[("a", version)]));
            refresh_environment(&context, ENV, false).await;
            assert_eq!(get_selected_version(&context, ENV).await, version, "{repos}");
        }

        block_version(&context, "1.1.0").await;
        assert_eq!(get_selected_version(&context, ENV).await, "1.0.0", "{repos}");
        assert_eq!(get_tags(&context).await["candidates"][1]["reason"], "blocked", "{repos}");

        unblock_version(&context, artifact, "1.1.0").await;
        assert_eq!(get_selected_version(&context, ENV).await, "1.1.0", "{repos}");
    }
}

#[tokio::test]
async fn blocked_digest_is_skipped_under_another_tag() {
    let context = create_context().await;
    let digest = context.registry.publish_image(IMAGE, "1.0.0");
    apply_subscription(&context, &build_image_subscription("")).await;
    block_version(&context, "1.0.0").await;

    context.registry.set_tag(IMAGE, "2.0.0", &digest);
    context.push_image("1.0.1").await;
    context.drain_queue().await;

    assert_eq!(get_selected_version(&context, ENV).await, "1.0.1");
}

#[tokio::test]
async fn moving_tag_is_selected_again_after_new_build() {
    for fields in ["updateStrategy: Digest", "updateStrategy: Latest"] {
        let context = create_context().await;
        context.registry.publish_image(IMAGE, "latest");
        apply_subscription(&context, &build_image_subscription(fields)).await;
        block_version(&context, "latest").await;

        let build = Build::with_platforms(&["linux/amd64", "linux/arm64"]);
        let digest = context.registry.publish_build(IMAGE, "latest", &build);
        assert!(does_poll_enqueue_task(&context).await, "{fields}");

        let state = get_latest_state(&context, ENV).await.unwrap();
        assert_eq!(state.images[0].digest.as_str(), digest, "{fields}");
    }
}
