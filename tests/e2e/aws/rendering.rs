//! Rendered branches through the `render` function, with the real Kustomize.

use std::collections::BTreeSet;

use base64::{Engine, prelude::BASE64_STANDARD};
use towpath::render::Output;

use super::{
    fixture::{AUTO_PROMOTION_POLICY, AwsFixture, build_environment, build_image_subscription},
    stack::{Stack, template::to_text, triggers::load_sample_event},
};

const RENDER_MECHANISM: &str =
    "gitRepoUpdates: [{repoURL: $REPO, readBranch: main, writeBranch: env/prod, bookkeeper: {}}]";

#[tokio::test(flavor = "multi_thread")]
async fn render_function_renders_branches_without_aws_calls() {
    let fixture = AwsFixture::start(Stack::load_template("5"), &["prod"]).await;
    let stack = &fixture.stack;
    let repo = &fixture.repo;
    let response =
        stack.get_function("Render").invoke(load_sample_event("triggers/render")).await.unwrap();
    let output = Output::from_bytes(
        &BASE64_STANDARD.decode(to_text(&response["output"]["inline"])).unwrap(),
    );
    assert!(output.unwrap().manifests["app"].contains("text: hello"));

    let pod = format!(
        "{{apiVersion: v1, kind: Pod, metadata: {{name: api}}, spec: {{containers: [{{name: api, image: '{}'}}]}}}}\n",
        fixture.registry.get_repo_url("api")
    );
    let base = [("base/pod.yaml", &*pod), ("base/kustomization.yaml", "resources: [pod.yaml]\n")];
    repo.commit("main", "Add the base", &base);
    let digest = fixture.registry.publish_image("api", "1.0.0");
    fixture
        .apply_manifests(&build_environment(
            "prod",
            &build_image_subscription("api"),
            RENDER_MECHANISM,
            AUTO_PROMOTION_POLICY,
        ))
        .await;
    stack.start_workers();
    fixture.wait_until_promoted("prod", "1.0.0").await;
    assert!(repo.read_file("env/prod", "app/api-pod.yaml").contains(&digest));
    let list_s3_calls = || -> BTreeSet<String> {
        let permissions = stack.list_calls("Promote").into_iter().flatten();
        let permissions = permissions.filter(|permission| permission.action.starts_with("s3:"));
        permissions
            .map(|permission| {
                format!("{} {}", permission.action, permission.resource.rsplit('/').next().unwrap())
            })
            .collect()
    };
    assert_eq!(list_s3_calls(), [].into());

    // Even when compressed, this tree and its manifests exceed the invocation payload limit.
    let mut random_data = vec![0; 5 << 20];
    fastrand::Rng::with_seed(5).fill(&mut random_data);
    let random_data = BASE64_STANDARD.encode(random_data);
    let config_map = format!(
        "{{apiVersion: v1, kind: ConfigMap, metadata: {{name: big}}, data: {{noise: '{random_data}'}}}}\n"
    );
    let base = [
        ("base/big.yaml", &*config_map),
        ("base/kustomization.yaml", "resources: [pod.yaml, big.yaml]\n"),
    ];
    repo.commit("main", "Add a large file", &base);
    fixture.push_image("api", "1.1.0").await;
    fixture.wait_until_promoted("prod", "1.1.0").await;
    assert!(repo.read_file("env/prod", "app/big-configmap.yaml").contains(&random_data));
    let expected_calls = ["Put", "Get", "Delete"]
        .map(|verb| ["job", "output"].map(|object| format!("s3:{verb}Object {object}")));
    assert_eq!(list_s3_calls(), expected_calls.concat().into_iter().collect());

    let broken = "resources: [pod.yaml]\nreplicas: [{name: absent, count: 2}]\n";
    repo.commit(
        "main",
        "Break the base",
        &[("base/big.yaml", ""), ("base/kustomization.yaml", broken)],
    );
    let failure = stack.run_towpath("admin", "diff shop/prod").await.unwrap_err();
    assert!(failure.contains("kustomize failed") && failure.contains("absent"), "{failure}");

    assert_eq!(stack.list_calls("Render").len(), 0);
    stack.assert_no_denials_or_leaks().await;
}
