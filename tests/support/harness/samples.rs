//! Manifest builders for tests. `$REPO`, `$IMAGE` and `$REGISTRY` are substituted on apply.

pub const KUSTOMIZATION: &str = "\
# Owned by the shop team.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
";

/// Subscribes to `$IMAGE` by SemVer.
pub const IMAGE_SUBSCRIPTION: &str = "{repos: {images: [{repoURL: $IMAGE}]}}";

/// `name` is `namespace/name`, or a bare name for a shared resource.
fn format_header(kind: &str, name: &str) -> String {
    let metadata = match name.split_once('/') {
        Some((namespace, name)) => format!("{{namespace: {namespace}, name: {name}}}"),
        None => format!("{{name: {name}}}"),
    };
    format!("---\napiVersion: towpath/v1alpha1\nkind: {kind}\nmetadata: {metadata}\n")
}

pub fn format_resource(kind: &str, name: &str, spec: &str) -> String {
    format!("{}spec: {spec}\n", format_header(kind, name))
}

pub fn format_policy(environment: &str, is_automatic: bool) -> String {
    let (_, name) = environment.split_once('/').unwrap();
    format!(
        "{}environment: {name}\nenableAutoPromotion: {is_automatic}\n",
        format_header("PromotionPolicy", environment)
    )
}

pub fn format_upstream(upstream: &str) -> String {
    format!("{{upstreamEnvs: [{{name: {upstream}}}]}}")
}

/// A `gitRepoUpdates` field that sets `$IMAGE` in env/<name> of `main`.
pub fn format_kustomize_update(name: &str) -> String {
    format!(
        "gitRepoUpdates: [{{repoURL: $REPO, writeBranch: main, kustomize: {{images: [{{image: $IMAGE, path: env/{name}}}]}}}}]"
    )
}

/// An `argoCDAppUpdates` field that syncs argocd/<name>.
pub fn format_app_sync(name: &str) -> String {
    format!("argoCDAppUpdates: [{{appName: {name}, appNamespace: argocd}}]")
}

/// An `argoCDAppUpdates` field that sets `$IMAGE` in the source of argocd/<name>.
pub fn format_app_patch(name: &str) -> String {
    format!(
        "argoCDAppUpdates: [{{appName: {name}, appNamespace: argocd, sourceUpdates: [{{repoURL: $REPO, kustomize: {{images: [$IMAGE]}}}}]}}]"
    )
}

/// `mechanisms` holds the fields of `promotionMechanisms`. With no application among them, the
/// environment is assumed healthy.
pub fn format_environment(name: &str, subscriptions: &str, mechanisms: &str) -> String {
    let verification =
        if mechanisms.contains("appName") { "" } else { ", verification: {assumeHealthy: true}" };
    format_resource(
        "Environment",
        name,
        &format!(
            "{{subscriptions: {subscriptions}, promotionMechanisms: {{{mechanisms}}}{verification}}}"
        ),
    )
}

/// An environment with a policy that promotes automatically.
pub fn format_auto_environment(name: &str, subscriptions: &str, mechanisms: &str) -> String {
    format_environment(name, subscriptions, mechanisms) + &format_policy(name, true)
}

pub fn format_kustomize_and_sync(name: &str) -> String {
    format!("{}, {}", format_kustomize_update(name), format_app_sync(name))
}

pub fn format_pipeline() -> String {
    [
        format_auto_environment(
            "shop/test",
            IMAGE_SUBSCRIPTION,
            &format_kustomize_and_sync("test"),
        ),
        format_auto_environment(
            "shop/stage",
            &format_upstream("test"),
            &format_kustomize_and_sync("stage"),
        ),
        format_environment(
            "shop/prod",
            &format_upstream("stage"),
            &format_kustomize_and_sync("prod"),
        ),
        format_policy("shop/prod", false),
    ]
    .concat()
}
