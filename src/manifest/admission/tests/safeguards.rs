use super::*;

const MODULES: &str = "repos: {git: [{repoURL: 'https://git.example/acme/modules', branch: main}]}";

/// Environment `a`, with `fields` added to its `spec`.
fn format_env_with_spec(subscriptions: &str, mechanisms: &str, fields: &str) -> String {
    format_env("a", subscriptions, mechanisms).replacen(
        "spec: {",
        &format!("spec: {{{fields}, "),
        1,
    )
}

/// Like `assert_rejected`, but also accepts a parse error.
#[track_caller]
fn assert_invalid(input: &str, expected: &str) {
    match parse(&[ManifestFile { name: "f".into(), text: format!("items:\n{input}") }]) {
        Ok(_) => assert_rejected("", input, expected),
        Err(problems) => assert!(
            expected.split('…').all(|part| problems[0].to_string().contains(part)),
            "{problems:?}"
        ),
    }
}

#[test]
fn validates_waits() {
    let wait = |fields: &str| {
        format!("verification: {{waitFor: [{{apiVersion: v1, kind: Pod, {fields}}}]}}")
    };
    let wait_on_app = |fields: &str| wait(&format!("appName: a, name: p, {fields}"));
    for (fields, expected) in [
        (wait_on_app(""), "waitFor[0]: waits for nothing"),
        (
            wait_on_app("conditions: [{type: Ready}], fields: {status.phase: }"),
            "fields: \"status.phase\" needs one value",
        ),
        (wait_on_app("fields: {status: {phase: Up}}"), "like a.b.c: value"),
        (wait_on_app("fields: {a: *}"), "needs quotes"),
        (wait_on_app("conditions: [Ready]"), "a mapping like {type: "),
        (wait_on_app("rollout: true").replace("Pod", "deployment"), "kind: must be spelled"),
        (wait_on_app("rollout: true").replace("v1", "acme.example"), "not an API version"),
        (wait_on_app("rollout: true"), "rollout: applies only to Deployment"),
        (wait_on_app("fields: {status.phase: '('}"), "status.phase: …not a regular expression"),
        (wait_on_app("fields: {status.phase: 'a)|(b'}"), "not a regular expression"),
        (wait_on_app("fields: {status..phase: a}"), "not a field path"),
        (wait_on_app("fields: {'{.status.phase}': a}"), "not a field path"),
        (wait_on_app("conditions: [{type: 'a b'}]"), "conditions[0].type: …not an identifier"),
        (wait("appName: b, name: p, fields: {a: b}"), "appName: is not among"),
        (wait("appName: a, name: 'p-{instance}', fields: {a: b}"), "not a valid name"),
        ("verification: {timeout: 5m}".into(), "timeout: has no effect"),
        ("preflight: ".into(), "write {} to enable it"),
    ] {
        assert_invalid(&format_env_with_spec(NGINX, &format_app("a"), &fields), expected);
    }
    assert_accepted(
        "",
        &format_env_with_spec(
            NGINX,
            &format_app("a"),
            &wait_on_app("conditions: [{type: Ready, status: True}], fields: {a: 1}"),
        ),
    );
    assert_rejected(
        "",
        &format_env_with_spec(
            NGINX,
            &format_git_update("b", &format_kustomize("a")),
            "preflight: {}",
        ),
        "nothing to compare with",
    );
}

#[test]
fn validates_expanded_instances() {
    let format_instanced = |instances: &str, fields: &str| {
        format!("instanced: {{instances: [{instances}], {fields}}}")
    };
    let apps = format_app("'a-{instance}'");
    let with_git =
        |branch: &str, fields: &str| format!("{apps}, {}", format_git_update(branch, fields));
    let format_instance_names =
        |count: usize| (0..count).map(|n| format!("i{n}")).collect::<Vec<_>>().join(", ");
    #[rustfmt::skip]
    let cases = [
        (format_instanced("", &apps), "instances: is empty"),
        (format_instanced("x, x", &apps), "instances[1]: is a duplicate"),
        (format_instanced("x, Y", &apps), "instances[1]: …not a valid name"),
        (format_instanced(&format!("x, {}", "y".repeat(252)), &apps), "instances[1]: cannot replace {instance}"),
        (format_instanced("git", &with_git("b", &format_kustomize("'.{instance}'"))), "instances[0]: …Git reserves .git"),
        (format_instanced("x", &format_app("'a-{tenant}'")), "write it like shop-{instance}"),
        (format_instanced("x", &format_app("a-{instance}")), "needs quotes"),
        (format_instanced("x", &with_git("b", &format_kustomize("'{{instance}}'"))), "one pair of braces"),
        (format_git_update("b", &format_kustomize("'{instance}'")), "only under instanced"),
        (format_app("'{instance}'"), "expands only to an entry of instanced.instances"),
        (format_instanced("x, y", &format_app("a")), "appName: …is {instance} missing?"),
        (format_instanced("x, y", &with_git("b", &format_kustomize("a"))), "images[0]: …is {instance} missing?"),
        (format_instanced("x, y", &with_git("b", "bookkeeper: {}")), "also written by another instance"),
        (format_instanced("x", "argoCDAppUpdates: []"), "instanced.argoCDAppUpdates: is empty"),
        (format_instanced("x", &format!("{apps}, maxParallel: 0")), "must be at least 1"),
        (format_instanced(&format_instance_names(21), &format!("{apps}, maxParallel: 21")), "the limit is 20 at a time"),
        (format_instanced(&format_instance_names(101), &apps), "the limit is 100"),
        (format_instanced(&format_instance_names(100), &with_git("b", &format_kustomize(&format!("'{}{{instance}}'", "p".repeat(500))))), "over 48 KB"),
        (format!("{}, {}", format_instanced("x", &apps), format_app("b")), "has both top-level updates and instanced"),
        (format!("prereqs: {{{}}}", format_app("b")), "prereqs: requires instanced"),
        (format!("prereqs: {{{}}}, {}", format_app("a-x"), format_instanced("x", &apps)), "argoCDAppUpdates[0].appName: …also named"),
    ];
    for (mechanisms, expected) in cases {
        assert_invalid(&format_env("a", NGINX, &mechanisms), expected);
    }
    assert_accepted(
        "",
        &format_env(
            "a",
            NGINX,
            &format_instanced(
                &format_instance_names(100),
                &with_git("'env/{instance}'", "bookkeeper: {}"),
            ),
        ),
    );
    assert_rejected(
        &format_env("a", NGINX, &format_instanced("x, y", &apps)),
        &format_env("b", NGINX, &format_app("a-y")),
        "also named by Environment default/a",
    );
}

#[test]
fn validates_modules() {
    let module = |name: &str, fields: &str| {
        let source = if fields.contains("source") {
            ""
        } else {
            "source: 'https://git.example/acme/modules//db', "
        };
        let file = if fields.contains("file") { "" } else { "file: a/db.tf.json, " };
        format!("{{name: {name}, {source}{file}{fields}}}")
    };
    let format_modules = |modules: &[String]| {
        format_git_update("b", &format!("terraform: {{modules: [{}]}}", modules.join(", ")))
    };
    for (modules, expected) in [
        (vec![], "modules: is empty"),
        (vec![module("1db", "")], "not a Terraform name"),
        (vec![module("db", "file: db.tf")], "file: must be a name that Terraform reads"),
        (vec![module("db", "file: ../db.tf.json")], "resolves outside the root"),
        (vec![module("db", "schema: ../../s.json")], "schema: …resolves outside the root"),
        (
            vec![module("db", "schema: 'https://schemas.example/s'")],
            "schema: must be a JSON file in the module",
        ),
        (vec![module("db", "source: 'https://git.example/acme/modules?ref=v1'")], "omit ?ref="),
        (
            vec![module("db", "source: 'https://git.example/acme/other'")],
            "source: …can never reach",
        ),
        (
            vec![module("db", "inputs: {count: 2}")],
            "inputs.count: is a reserved Terraform argument",
        ),
        (vec![module("db", "providers: {aws: '${a}'}")], "not a provider"),
        (vec![module("db", "outputs: [a], sensitiveOutputs: [a]")], "lists output a twice"),
        (
            vec![module("db", ""), module("db", "file: a/other.tf.json")],
            "module db in a is also declared",
        ),
        (
            vec![module("a", "outputs: [b_c]"), module("a_b", "outputs: [c]")],
            "output a_b_c in a is also declared",
        ),
    ] {
        assert_invalid(&format_env("a", MODULES, &format_modules(&modules)), expected);
    }
    let single_module = format_modules(&[module("db", "")]);
    assert_rejected(
        &format_env("b", MODULES, &format_modules(&[module("other", "")])),
        &format_env("a", MODULES, &single_module),
        "everything in a/db.tf.json",
    );
    assert_rejected(
        "",
        &format_env_with_spec(MODULES, &single_module, "verification: {assumeHealthy: true}"),
        "may never be applied",
    );
    assert_rejected(
        "",
        &format_env("a", MODULES, &format!("{single_module}, {}", format_app("a"))),
        "may never be applied",
    );
    let staged = format!(
        "prereqs: {{{single_module}, {}}}, instanced: {{instances: [x], {}}}",
        format_app("a"),
        format_app("b")
    );
    assert_rejected(
        "",
        &format_env_with_spec(MODULES, &staged, "verification: {checks: [applied]}"),
        "waitFor: needs an entry",
    );
    assert_accepted(
        "",
        &format_env("a", MODULES, &format_modules(&[module("db", ""), module("cache", "")])),
    );
}

#[test]
fn infers_input_types_only_from_canonical_json() {
    let inputs = "{a: [1, -2.5, true, ~, '1', 1.20, 007, no, 1e3, '{instance}', '${instance}']}";
    let module = format!(
        "{{name: db, source: 'git@git.example:acme/modules.git//db', file: db.tf.json, inputs: {inputs}}}"
    );
    let git_update = format_git_update("b", &format!("terraform: {{modules: [{module}]}}"));
    let manifests = parse_manifests(&format_env(
        "a",
        MODULES,
        &format!("instanced: {{instances: [x], {git_update}, {}}}", format_app("a")),
    ));
    let environment = manifests.resources().find_map(|resource| resource.as_environment()).unwrap();
    let mechanisms = environment.spec.promotion_mechanisms.merge_all_parts();
    let module = serde_json::json!(mechanisms.git_repo_updates[0].get_modules()[0]);
    let expected = serde_json::json!([
        1,
        -2.5,
        true,
        null,
        "1",
        "1.20",
        "007",
        "no",
        "1e3",
        "x",
        "${instance}"
    ]);
    assert_eq!(module["inputs"]["a"], expected);
    assert_eq!(module["source"], "git::git@git.example:acme/modules.git//db");
}
