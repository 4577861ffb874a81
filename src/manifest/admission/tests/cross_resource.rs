use super::*;

fn format_git_subscription(fields: &str) -> String {
    format!("repos: {{images: [{{repoURL: nginx}}], git: [{{{REPO}, {fields}}}]}}")
}

#[test]
fn reports_cycle_once_on_input_resource() {
    let format_downstream =
        |name, upstream| format_env(name, &format_upstream(upstream), &format_app(name));
    assert_rejected("", &format_downstream("a", "a"), "(default/a follows default/a)");
    let stored = format_downstream("b", "a")
        + &format_downstream("c", "b")
        + &format_downstream("below", "c");
    let cycle = "1 …(default/a follows default/c follows default/b follows default/a)";
    assert_rejected(&stored, &format_downstream("a", "c"), cycle);
    assert_accepted(
        &(format_downstream("a", "b") + &format_downstream("b", "a")),
        &format_env("a", NGINX, &format_app("a")),
    );
}

#[test]
fn environment_limit_includes_stored_environments() {
    let format_numbered_env =
        |n| format_env(&format!("e{n}"), NGINX, &format_app(&format!("e{n}")));
    let stored: String =
        (0..crate::manifest::admission::MAX_ENVIRONMENTS).map(format_numbered_env).collect();
    assert_rejected(
        &stored,
        &(format_numbered_env(0) + &format_numbered_env(10_000)),
        "2 …too many environments",
    );
}

#[test]
fn rejects_unreachable_artifact() {
    let root = format_env("root", NGINX, &format_app("root"));
    let chart = "registryURL: 'https://charts.example', name: shop";
    #[rustfmt::skip]
    let cases = [
        (format_git_update("b", "kustomize: {images: [{image: redis, path: a}]}"), "images[0].image: image redis"),
        (format_git_update("b", "helm: {images: [{image: redis, valuesFilePath: v, key: k, value: Tag}]}"), "image redis"),
        (format_git_update("b", &format!("helm: {{charts: [{{{chart}, chartPath: c}}]}}")), "chart shop"),
        (format_source(&format!("{REPO}, kustomize: {{images: [redis]}}")), "image redis"),
        (format_source(&format!("{REPO}, helm: {{images: [{{image: redis, key: k, value: Tag}}]}}")), "image redis"),
        (format_source(&format!("{REPO}, updateTargetRevision: true")), "a commit of"),
        (format_source("repoURL: ghcr.io/acme, chart: shop, updateTargetRevision: true"), "chart shop"),
    ];
    for (mechanisms, expected) in cases {
        let downstream = format_env("a", &format_upstream("root"), &mechanisms);
        assert_rejected(&root, &downstream, &format!("{expected}…can never reach"));
        // While the upstream is missing, its artifacts are unknown.
        assert_accepted("", &downstream);
    }
}

#[test]
fn accepts_equivalent_artifact_url_from_any_upstream() {
    let charts = "repos: {charts: [{registryURL: 'oci://ghcr.io/acme', name: shop}]}";
    let roots =
        format_env("x", NGINX, &format_app("x")) + &format_env("other/y", charts, &format_app("y"));
    let both_upstreams = "upstreamEnvs: [{name: x}, {name: y, namespace: other}]";
    let image = "helm: {images: [{image: docker.io/library/nginx, key: k, value: Tag}]}";
    let chart = format_source(&format!(
        "repoURL: ghcr.io/acme, chart: shop, updateTargetRevision: true, {image}"
    ));
    assert_accepted(&roots, &format_env("a", both_upstreams, &chart));
    let revision_update = format_source(&format!("{REPO}, updateTargetRevision: true"));
    assert_accepted(
        &roots,
        &format_env(
            "a",
            both_upstreams,
            &format!("{}, {revision_update}", format_git_update("b", &format_kustomize("a"))),
        ),
    );
}

#[test]
fn infers_source_type_from_subscriptions() {
    let charts = "repos: {charts: [{registryURL: 'https://h.example/charts', name: shop}]}";
    let update = format_source("repoURL: 'https://h.example/charts', updateTargetRevision: true");
    assert_rejected("", &format_env("a", charts, &update), "chart: is required");
    let update = format_source(&format!("{REPO}, chart: shop, updateTargetRevision: true"));
    assert_rejected(
        "",
        &format_env("a", &format_git_subscription(""), &update),
        "chart: must be omitted",
    );
}

#[test]
fn rejects_edit_that_breaks_stored_downstream() {
    let stored = format_env("root", NGINX, &format_app("root"))
        + &format_env("mid", &format_upstream("root"), &format_app("mid"))
        + &format_env(
            "prod",
            &format_upstream("mid"),
            &format_git_update("main", &format_kustomize("prod")),
        )
        + &format_env("other", NGINX, &format_git_update("main", &format_kustomize("other")));
    let root = |subscriptions: &str| format_env("root", subscriptions, &format_app("root"));
    let expected_prefix = "1 spec.subscriptions: would break Environment default/prod";
    assert_rejected(
        &stored,
        &root("repos: {images: [{repoURL: redis}]}"),
        &format!("{expected_prefix}…nginx"),
    );
    assert_rejected(
        &stored,
        &root(&format_git_subscription("branch: dev")),
        &format!("{expected_prefix}…default/other"),
    );
    assert_accepted(&stored, &root(NGINX));
}

#[test]
fn rejects_write_to_subscribed_branch() {
    let pipeline = |subscription, branch| {
        format_env("a", &format_git_subscription(subscription), &format_app("a"))
            + &format_env("b", &format_upstream("a"), &format_git_update(branch, ""))
    };
    assert_rejected(
        "",
        &pipeline("branch: dev", "dev"),
        "2 …writeBranch: the pipeline subscribes to dev",
    );
    for default in ["main", "master"] {
        assert_rejected("", &pipeline("", default), "or name the subscription's branch");
    }
    assert_accepted("", &pipeline("branch: dev", "main"));
    assert_accepted("", &pipeline("", "env/b"));
    let separate_pipelines =
        format_env("a", &format_git_subscription("branch: main"), &format_app("a"))
            + &format_env("b", NGINX, &format_git_update("main", &format_kustomize("b")));
    assert_accepted("", &separate_pipelines);
}

#[test]
fn rejects_tree_replacement_on_shared_branch() {
    let in_place = format_env("a", NGINX, &format_git_update("live", &format_kustomize("a")));
    assert_accepted(
        &in_place,
        &format_env("b", NGINX, &format_git_update("live", &format_kustomize("b"))),
    );
    for replacer in [
        format_env("b", NGINX, &format_git_update("live", "readBranch: main")),
        format_env("b", NGINX, &format_git_update("live", "bookkeeper: {}")),
        format_env("b", &format_git_subscription(""), &format_git_update("live", "")),
    ] {
        assert_rejected(&in_place, &replacer, "also written by default/a…would replace its tree");
        assert_rejected(&replacer, &in_place, "has its whole tree replaced by default/b");
        assert_rejected("", &(in_place.clone() + &replacer), "2 …also written by default/a");
        assert_accepted(&replacer, &replacer);
    }
}

#[test]
fn rejects_conflicting_claims() {
    let key = |key: &str| {
        format_git_update(
            "main",
            &format!(
                "helm: {{images: [{{image: nginx, valuesFilePath: v, key: '{key}', value: Tag}}]}}"
            ),
        )
    };
    let hook = |name| format_resource("Receiver", name, "spec: {sender: quay, secret: {env: A}}");
    let policy = |name| format_resource("PromotionPolicy", name, "environment: a");
    let prefix =
        |name, rest: &str| format_connection(name, &format!("type: git, url: h.example/a{rest}"));
    #[rustfmt::skip]
    let cases = [
        (format_env("a", NGINX, &format_app("x")), format_env("b", NGINX, &format_app("x")), "application default/x is also named by Environment default/a"),
        (format_env("a", NGINX, &key("s[0].t")), format_env("b", NGINX, &key("s.0.t")), "key s.0.t in v on main is also set"),
        (format_env("a", NGINX, &format_git_update("main", &format_kustomize("p"))), format_env("b", NGINX, &format_git_update("main", &format_kustomize("./p/"))), "image nginx in p"),
        (policy("p"), policy("q"), "default/a already has PromotionPolicy default/p"),
        (hook("shop/quay"), hook("bank/quay"), "/hooks/quay already belongs to Receiver shop/quay"),
        (prefix("c", ""), prefix("d", ".git"), "conflicts with Connection c"),
        (prefix("c", ", namespaces: [x]"), prefix("d", ""), "conflicts with Connection c"),
        (prefix("c", ", namespaces: [x, y]"), prefix("d", ", namespaces: [y]"), "conflicts with Connection c"),
    ];
    for (first, second, expected) in cases {
        assert_rejected(&first, &second, expected);
        assert_rejected("", &(first.clone() + &second), &format!("2 …{expected}"));
        assert_accepted(&first, &first);
        assert_accepted(&(first + &second), &hook("unrelated"));
    }
    assert_accepted(&prefix("c", ""), &(prefix("shop/d", "") + &prefix("e", "/b")));
    assert_accepted(&prefix("c", ", namespaces: [x]"), &prefix("d", ", namespaces: [y]"));
    assert_accepted(&policy("p"), &policy("other/p"));
}

#[test]
fn distinguishes_applications_by_server() {
    let server = |name: &str| {
        format_connection(name, &format!("type: argocd, url: 'https://{name}.example'"))
    };
    let format_env_on_server =
        |name, server| format_env(name, NGINX, &format_app(&format!("x, server: {server}")));
    assert_accepted(
        &(server("eu") + &server("us") + &format_env_on_server("a", "eu")),
        &format_env_on_server("b", "us"),
    );
    assert_rejected(
        &(server("eu") + &format_env_on_server("a", "eu")),
        &format_env("b", NGINX, &format_app("x")),
        "also named",
    );
}

#[test]
fn notes_report_missing_configuration() {
    let promoters = "authorizedPromoters: [{subjectType: Group, name: ops}]";
    let input = format_env(
        "a",
        &format_upstream("root"),
        &format_git_update("main", &format_kustomize("a")),
    ) + &format_env("b", &format_upstream("a"), &format_app("b"))
        + &format_resource("PromotionPolicy", "b", &format!("environment: b, {promoters}"));
    let notes = run_admission("", &input).unwrap();
    let expected = [
        "default/a has no PromotionPolicy",
        "default/a has no health to check",
        "names Environment default/root, which does not exist",
        "no Connection for git.example/acme/config",
        "no Argo CD Connection",
        "no Group \"ops\"",
    ];
    assert_eq!(notes.len(), expected.len(), "{notes:#?}");
    assert!(notes.iter().zip(expected).all(|(note, part)| note.contains(part)), "{notes:#?}");

    let stored = format_env("root", NGINX, &format_app("root"))
        + &format_resource("PromotionPolicy", "a", "environment: a")
        + &format_resource("Group", "ops", "spec: {members: []}")
        + &format_connection("git", "type: git, url: git.example/acme")
        + &format_connection("argocd", "type: argocd, url: 'https://argocd.example'");
    assert_eq!(run_admission(&stored, &input).unwrap(), notes[1..2]);
}

#[test]
fn traverses_chain_of_5000_environments() {
    let format_downstream = |n: usize| {
        format_env(
            &format!("e{n}"),
            &format_upstream(&format!("e{}", n - 1)),
            &format_app(&format!("a{n}")),
        )
    };
    let chain = (1..5000).map(format_downstream).collect::<String>()
        + &format_env(
            "last",
            &format_upstream("e4999"),
            &format_git_update("main", &format_kustomize("a")),
        );
    let root = |subscriptions: &str| format_env("e0", subscriptions, &format_app("a0"));
    assert_rejected(&chain, &root("repos: {images: [{repoURL: redis}]}"), "default/last");
    assert_rejected(&chain, &root(&format_upstream("last")), "4993 more follows default/e0");
    assert_eq!(run_admission("", &(chain + &root(NGINX))).unwrap().len(), 101);
}
