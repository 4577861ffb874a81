use super::*;

fn format_list(count: usize, item: impl Fn(usize) -> String) -> String {
    (0..count).map(item).collect::<Vec<_>>().join(", ")
}

#[test]
fn validates_subscriptions() {
    let image = |fields: &str| format!("repos: {{images: [{{repoURL: nginx, {fields}}}]}}");
    let images = |count| {
        format!("repos: {{images: [{}]}}", format_list(count, |n| format!("{{repoURL: i{n}}}")))
    };
    #[rustfmt::skip]
    let cases = [
        (String::new(), "spec.subscriptions: has no subscriptions"),
        ("upstreamEnvs: []".into(), "has no subscriptions"),
        ("repos: {images: []}".into(), "repos: is empty"),
        (format!("{NGINX}, {}", format_upstream("b")), "has both repos and upstreamEnvs"),
        ("upstreamEnvs: [{name: b}, {name: b, namespace: default}]".into(), "upstreamEnvs[1]: duplicates an earlier entry"),
        (format!("upstreamEnvs: [{}]", format_list(21, |n| format!("{{name: u{n}}}"))), "the limit is 20"),
        (images(21), "has 21 entries, and the limit is 20"),
        ("repos: {images: [{repoURL: nginx}, {repoURL: docker.io/library/nginx}]}".into(), "images[1]: duplicates an earlier entry"),
        (format!("repos: {{git: [{{{REPO}}}, {{{REPO}, branch: b}}]}}"), "git[1]: duplicates an earlier entry"),
        (format!("repos: {{git: [{{{REPO}, branch: b, semverConstraint: 1.x}}]}}"), "both branch and semverConstraint"),
        ("repos: {charts: [{registryURL: 'oci://r.example', name: Shop}]}".into(), "charts[0]: …lower case"),
        (image("semverConstraint: latest"), "semverConstraint: \"latest\" is not a version constraint"),
        (image("updateStrategy: Digest, semverConstraint: ^1"), "is not a tag"),
        (image("updateStrategy: Latest, semverConstraint: ^1"), "semverConstraint: has no effect"),
        (image("updateStrategy: Name, strictSemvers: false"), "strictSemvers: has no effect"),
        (image("updateStrategy: Digest, allowTags: a"), "allowTags: has no effect"),
        (image("updateStrategy: Digest, ignoreTags: [a]"), "ignoreTags: has no effect"),
        (image("ignoreTags: [a, 'dev-*']"), "ignoreTags[1]: \"dev-*\" is not a tag"),
    ];
    for (subscriptions, expected) in cases {
        assert_rejected("", &format_env("a", &subscriptions, &format_app("a")), expected);
    }
    for subscriptions in [images(20), image("updateStrategy: Digest, semverConstraint: stable")] {
        assert_accepted("", &format_env("a", &subscriptions, &format_app("a")));
    }
}

#[test]
fn validates_mechanisms() {
    let edit = format_kustomize("a");
    let format_two_updates = |fields: &str| {
        let first = format!("{REPO}, writeBranch: b, {edit}");
        let second = format!("{REPO}, writeBranch: b");
        format!("gitRepoUpdates: [{{{first}}}, {{{second}, {fields}}}]")
    };
    let key = "{image: nginx, key: k, value: Tag}";
    let branches = format_list(11, |n| format!("{{{REPO}, writeBranch: b{n}, {edit}}}"));
    #[rustfmt::skip]
    let cases = [
        ("gitRepoUpdates: []".into(), "promotionMechanisms: does nothing"),
        (format_git_update("b", "kustomize: {images: []}"), "kustomize.images: is empty"),
        (format_git_update("b", "helm: {}"), "helm: is empty"),
        (format_git_update("b", ""), "has nothing to write"),
        (format_git_update("b", &format!("{edit}, bookkeeper: {{}}")), "more than one of"),
        (format_git_update("b", "helm: {images: [{image: nginx, valuesFilePath: ., key: k, value: Tag}]}"), "must name a file"),
        (format_two_updates("readBranch: main"), "[1].readBranch: differs"),
        (format_two_updates("pullRequest: {}"), "[1].pullRequest: differs"),
        (format_two_updates("bookkeeper: {}"), "[1].bookkeeper: differs"),
        (format_two_updates(&edit), "also set by an earlier entry"),
        (format!("gitRepoUpdates: [{branches}]"), "writes 11 branches"),
        (format!("argoCDAppUpdates: [{}]", format_list(21, |n| format!("{{appName: a{n}}}"))), "the limit is 20"),
        (format_source(REPO), "sourceUpdates[0]: does nothing"),
        (format_source(&format!("{REPO}, kustomize: {{images: []}}")), "images: is empty"),
        (format_source(&format!("{REPO}, helm: {{images: []}}")), "images: is empty"),
        (format_source(&format!("{REPO}, helm: {{images: [{key}, {key}]}}")), "[1].key: is already set"),
        (format_source(&format!("{REPO}, helm: {{images: [{key}]}}, kustomize: {{images: [nginx]}}")), "both kustomize and helm"),
        (format_source(&format!("repoURL: ghcr.io/acme, helm: {{images: [{key}]}}")), "chart: is required"),
        (format_source(&format!("repoURL: 'https://h.example/a.git', chart: c, helm: {{images: [{key}]}}")), "chart: must be omitted"),
        (format_source("repoURL: ghcr.io/acme, chart: c, kustomize: {images: [nginx]}"), "does not apply to a chart"),
    ];
    for (mechanisms, expected) in cases {
        assert_rejected("", &format_env("a", NGINX, &mechanisms), expected);
    }
    assert_accepted(
        "",
        &format_env(
            "a",
            NGINX,
            &format_two_updates(&format!("readBranch: b, {}", format_kustomize("b"))),
        ),
    );
}

#[test]
fn validates_connections() {
    #[rustfmt::skip]
    let cases = [
        ("c", "type: image, url: ghcr.io, provider: github", "provider: applies only to type: git"),
        ("c", "type: argocd, url: argocd.example", "url: needs its scheme"),
        ("c", "type: git, url: 'http://h.example', certSecret: {ssm: ca}", "certSecret: has no effect"),
        ("c", "type: git, url: h.example, namespaces: []", "namespaces: is empty"),
        ("shop/c", "type: git, url: h.example, namespaces: [a]", "only to a shared Connection"),
        ("c", "type: git, url: h.example, authSecret: {env: $TOKEN}", "name of an environment variable"),
        ("c", "type: git, url: h.example, authSecret: {file: ''}", "a file's path"),
        ("c", "type: git, url: h.example, authSecret: {env: ghp_0123456789abcdefghij}", "never the secret's value"),
    ];
    for (name, spec, expected) in cases {
        assert_rejected("", &format_connection(name, spec), expected);
    }
}

#[test]
fn validates_subject_names_and_arns() {
    let subject = |kind: &str, name: &str| format!("[{{subjectType: {kind}, name: '{name}'}}]");
    let policy = |kind, name| {
        let body = format!("environment: a, authorizedPromoters: {}", subject(kind, name));
        format_resource("PromotionPolicy", "p", &body)
    };
    for (kind, name) in [
        ("User", "dev+1@acme.example"),
        ("User", "arn:aws-cn:iam::123456789012:user/dev"),
        ("ServiceAccount", "arn:aws:iam::123456789012:role/aws-reserved/sso/Deploy"),
        ("Group", "system:masters"),
    ] {
        assert_accepted("", &policy(kind, name));
    }
    for (kind, name) in [
        ("User", ""),
        ("User", "*"),
        ("User", "arn:aws:iam::123456789012:role/deploy"),
        ("Role", "arn:aws:sts::123456789012:assumed-role/deploy/session"),
        ("Group", "arn:aws:iam::123456789012:group/devs"),
    ] {
        assert_rejected("", &policy(kind, name), "authorizedPromoters[0].name: ");
    }
    let nested =
        format_resource("Group", "g", &format!("spec: {{members: {}}}", subject("Group", "h")));
    assert_rejected("", &nested, "Groups do not nest");
}

#[test]
fn validates_sizes_labels_and_state_ids() {
    let format_group =
        |metadata: &str| format_resource("Group", &format!("g, {metadata}"), "spec: {members: []}");
    assert_rejected(
        "",
        &format_group(&format!("annotations: {{a: {}}}", "x".repeat(50_000))),
        "48 KB",
    );
    assert_rejected("", &format_group("labels: {team: 'a,b'}"), "\"team\" is not a valid label");
    assert_accepted("", &format_group("labels: {tier: 1, empty: ''}"));
    let promotion = format_resource("Promotion", "p", "spec: {environment: a, state: 1.4.0}");
    assert_rejected("", &promotion, "spec.state: is not a state ID");
    let annotated = format!("p, annotations: {{a: {}}}", "x".repeat(5000));
    assert_rejected(
        "",
        &format_resource("Promotion", &annotated, "spec: {environment: a, state: b}"),
        "4 KB",
    );
}
