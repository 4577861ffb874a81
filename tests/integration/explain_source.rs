//! The webhook and selection steps of `explain`.

use fakes::github::Webhook;
use serde_json::json;
use towpath::model::{
    Explanation, Finding,
    FindingStatus::{Noted, Passed, Stopped},
};

use crate::{discovery::*, harness::*};

/// Returns the last step named `check`.
async fn get_step(context: &TestContext, version: &str, check: &str) -> Finding {
    let request = json!({"command": "explain", "environment": ENV, "version": version});
    let explanation: Explanation =
        serde_json::from_value(context.send_command(request).await.unwrap()).unwrap();
    explanation.steps.into_iter().rfind(|step| step.check == check).unwrap()
}

#[tokio::test]
async fn version_is_explained_by_its_own_webhook() {
    let context = create_context().await;
    apply_subscription(&context, &build_image_subscription("")).await;
    context.release_image("1.6.0").await;
    for version in ["1.6.1", "1.6.2"] {
        context.registry.publish_image(IMAGE, version);
        context.advance_time(minutes(6)).await;
    }
    context.send_registry_webhook(IMAGE, "1.6.2").await;
    context.run_pending_tasks().await;
    context.release_image("1.6.13").await;
    context.registry.publish_image(IMAGE, "1.7.0");

    for (version, standing, expected) in [
        ("1.6.0", Passed, "api:1.6.0"),
        ("1.6.1", Noted, "found by the poll"),
        ("1.6.2", Noted, "found by the poll before its webhook"),
        ("1.7.0", Noted, "waits for the poll"),
    ] {
        let step = get_step(&context, version, "webhook").await;
        assert_eq!(step.standing, standing, "{step:?}");
        assert!(step.detail.contains(expected) && !step.detail.contains("1.6.13"), "{step:?}");
    }
}

#[tokio::test]
async fn commit_is_explained_by_its_own_webhook() {
    let context = create_context().await;
    apply_subscription(&context, "git: [{repoURL: $REPO, branch: main}]").await;
    let mut pushes = Vec::new();
    for contents in ["1", "2"] {
        let commit = context.repo.commit("main", "Change", &[("a", contents)]);
        context
            .send_github_webhook(Webhook::from_push(&context.repo, "main", WEBHOOK_SECRET))
            .await;
        pushes.push((commit, context.clock.now()));
        context.run_pending_tasks().await;
    }
    let deliveries = context.list_items(json!({"command": "deliveries"})).await;
    assert_eq!(deliveries[1]["versions"][0]["version"], pushes[0].0);
    for (commit, received_at) in pushes {
        let step = get_step(&context, &commit, "webhook").await;
        assert!(step.detail.contains(&format!("came at {received_at:.0}")), "{step:?}");
    }
}

#[tokio::test]
async fn rejected_tag_names_setting_and_remedy() {
    let context = create_context().await;
    context.registry.publish_image(IMAGE, "1.4.0");
    let fields = "semverConstraint: ^1, ignoreTags: [1.5.0], allowTags: '0$'";
    apply_subscription(&context, &build_image_subscription(fields)).await;
    for version in ["1.2.0", "1.3.0", "1.5.0", "1.6.1", "1.7.0-rc.0", "2.0.0"] {
        context.registry.publish_image(IMAGE, version);
    }
    for (version, detail, remedy) in [
        ("1.3.0", "below the floor 1.4.0", "exclude the tags above 1.3.0"),
        ("2.0.0", "outside the constraint ^1", "make semverConstraint admit 2.0.0"),
        ("1.7.0-rc.0", "a prerelease, which the constraint ^1 excludes", ">=0.0.0-0"),
        ("1.6.1", "not allowed by allowTags 0$", "make allowTags match 1.6.1"),
        ("1.5.0", "ignored", "remove 1.5.0 from ignoreTags"),
    ] {
        let step = get_step(&context, version, "selection").await;
        assert_eq!((step.standing, &*step.detail), (Stopped, detail));
        assert!(step.remedy.as_ref().unwrap().contains(remedy), "{step:?}");
    }

    // A reset is the remedy only for the tag that it would select.
    context.registry.delete_tag(IMAGE, "1.4.0");
    assert!(!get_step(&context, "1.2.0", "selection").await.remedy.unwrap().contains("--reset"));
    let remedy = get_step(&context, "1.3.0", "selection").await.remedy.unwrap();
    assert_eq!(remedy, "towpath refresh shop/test --reset");
    refresh_environment(&context, ENV, true).await;
    assert_eq!(get_selected_version(&context, ENV).await, "1.3.0");
}
