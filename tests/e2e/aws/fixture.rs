//! Test fixture: a stack connected to a fake registry, Git host and Argo CD.

use std::time::Duration;

use fakes::{
    argocd,
    argocd::{ArgoCd, create_git_resolver},
    git::{GitServer, Repo},
    registry::{NOTIFICATION_TYPE, Registry},
};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::stack::{Stack, template::Template, wait_until};

const GIT_TOKEN: &str = "marked-git-token";
const HOOK_SECRET: &str = "marked-hook-secret";

const CONNECTIONS: &str = "
apiVersion: towpath/v1alpha1
kind: Connection
metadata: {name: git}
spec: {type: git, url: $GIT, authSecret: {secretsManager: towpath/git}}
---
apiVersion: towpath/v1alpha1
kind: Connection
metadata: {name: argocd}
spec: {type: argocd, url: $ARGOCD, authSecret: {ssm: /towpath/argocd}}
---
apiVersion: towpath/v1alpha1
kind: Receiver
metadata: {name: registry}
spec: {sender: distribution, secret: {ssm: /towpath/receivers/registry}}
";

/// Builds `shop/<name>` and its policy. `subscriptions` and `mechanisms` are flow-style YAML.
pub fn build_environment(
    name: &str,
    subscriptions: &str,
    mechanisms: &str,
    policy: &str,
) -> String {
    let format_header = |kind| {
        format!(
            "---\napiVersion: towpath/v1alpha1\nkind: {kind}\nmetadata: {{namespace: shop, name: {name}}}"
        )
    };
    format!(
        "{}\nspec: {{subscriptions: {subscriptions}, promotionMechanisms: {{{mechanisms}}}}}\n\
         {}\nenvironment: {name}\n{policy}\n",
        format_header("Environment"),
        format_header("PromotionPolicy"),
    )
}

pub const AUTO_PROMOTION_POLICY: &str = "enableAutoPromotion: true";

pub fn build_image_subscription(image: &str) -> String {
    format!("{{repos: {{images: [{{repoURL: $REGISTRY/{image}}}]}}}}")
}

/// Builds an update that sets `image` in `env/<name>` on `main`.
pub fn build_kustomize_update(name: &str, image: &str) -> String {
    let images = format!("[{{image: $REGISTRY/{image}, path: env/{name}}}]");
    format!(
        "gitRepoUpdates: [{{repoURL: $REPO, writeBranch: main, kustomize: {{images: {images}}}}}]"
    )
}

pub struct AwsFixture {
    pub stack: Stack,
    pub registry: Registry,
    pub repo: Repo,
    pub argocd: ArgoCd,
    git: GitServer,
}

impl AwsFixture {
    /// The repository has a kustomization in env/<name> for each of `names`.
    pub async fn start(template: Template, names: &[&str]) -> Self {
        let git = GitServer::start().await;
        git.require_token(GIT_TOKEN);
        let paths: Vec<_> =
            names.iter().map(|name| format!("env/{name}/kustomization.yaml")).collect();
        let files: Vec<_> =
            paths.iter().map(|path| (&**path, "resources: [../../base]\n")).collect();
        let repo = git.create_repo("acme/config", &files);
        let resolver = create_git_resolver([(repo.url(), repo.path().to_owned())]);
        let argocd = ArgoCd::start(resolver, Timestamp::now).await;
        argocd.run_in_background(Duration::from_millis(400));

        let stack = Stack::deploy(template).await;
        let moto = &stack.gateway.moto;
        let secret = json!({"Name": "towpath/git", "SecretString": GIT_TOKEN});
        moto.call_operation("secretsmanager", "CreateSecret", secret).await;
        for (name, value) in [("argocd", argocd::TOKEN), ("receivers/registry", HOOK_SECRET)] {
            let name = format!("/towpath/{name}");
            let parameter = json!({"Name": name, "Value": value, "Type": "SecureString"});
            moto.call_operation("ssm", "PutParameter", parameter).await;
        }
        Self { stack, registry: Registry::start().await, repo, argocd, git }
    }

    /// Applies `manifests` together with the Connections and the Receiver.
    pub async fn apply_manifests(&self, manifests: &str) {
        let manifests = (CONNECTIONS.to_owned() + manifests)
            .replace("$GIT", &self.git.url())
            .replace("$ARGOCD", &self.argocd.server().url())
            .replace("$REPO", &self.repo.url())
            .replace("$REGISTRY", &self.registry.host());
        self.stack.apply_manifests(&manifests).await.unwrap();
    }

    /// Pushes `tag`, asserts that its webhook returns 202, and returns the digest.
    pub async fn push_image(&self, image: &str, tag: &str) -> String {
        let digest = self.registry.publish_image(image, tag);
        let bearer = format!("Bearer {HOOK_SECRET}");
        let headers = json!({"authorization": bearer, "content-type": NOTIFICATION_TYPE});
        let body = self.registry.build_notification(image, tag);
        assert_eq!(self.stack.post_webhook("registry", headers, &body).await, 202);
        digest
    }

    pub async fn get_status(&self, name: &str) -> Value {
        let command =
            json!({"command": "get", "kind": "Environment", "namespace": "shop", "name": name});
        self.stack.send_read_command(command).await["status"].take()
    }

    /// Waits until the promotion of `tag` has ended, and returns the state.
    pub async fn wait_until_promoted(&self, name: &str, tag: &str) -> Value {
        let get_promoted_state = async || {
            let mut status = self.get_status(name).await;
            let has_ended = status.get("promotions").is_none();
            let state = status["currentState"].take();
            (has_ended && state["images"][0]["tag"] == tag).then_some(state)
        };
        wait_until(&format!("{tag} is in shop/{name}"), get_promoted_state).await
    }

    /// Returns the trailers on `main`, one per committed promotion.
    pub fn list_promotion_trailers(&self) -> Vec<String> {
        let messages: String = self
            .repo
            .list_commits("main")
            .into_iter()
            .map(|commit| commit.message + "\n")
            .collect();
        messages
            .lines()
            .filter(|line| line.starts_with("Towpath-Promotion: "))
            .map(Into::into)
            .collect()
    }
}
