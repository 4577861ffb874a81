use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use super::*;

const ENVIRONMENT: &str = "\
apiVersion: towpath/v1alpha1
kind: Environment
metadata:
  name: test
spec:
  subscriptions:
    repos:
      images:
      - repoURL: nginx
        semverConstraint: 1.20
        ignoreTags: [1.10, 0071, on]
  promotionMechanisms:
    gitRepoUpdates:
    - repoURL: https://git.example/acme/config
      writeBranch: main
      pullRequest: {}
";
const RECEIVER: &str = "\
apiVersion: towpath/v1alpha1
kind: Receiver
metadata: {name: hub}
spec: {sender: github, secret: {env: HOOK}}
";

fn build_file(name: &str, text: &str) -> ManifestFile {
    ManifestFile { name: name.to_owned(), text: text.to_owned() }
}

#[track_caller]
fn parse_resources(text: &str) -> Value {
    json!(parse(&[build_file("a.yaml", text)]).unwrap().resources().collect::<Vec<_>>())
}

#[track_caller]
fn collect_problems(text: &str) -> Vec<String> {
    parse(&[build_file("a.yaml", text)]).unwrap_err().iter().map(Problem::to_string).collect()
}

fn convert_to_json(yaml: &str) -> Value {
    let mut object = parse_resources(yaml)[0].take();
    object["apiVersion"] = json!("towpath/v1alpha1");
    object
}

#[test]
fn unquoted_numbers_keep_source_text() {
    let image = &parse_resources(ENVIRONMENT)[0]["spec"]["subscriptions"]["repos"]["images"][0];
    assert_eq!(image["semverConstraint"], "1.20");
    assert_eq!(image["ignoreTags"], json!(["1.10", "0071", "on"]));
}

#[test]
fn defaults_namespace_except_for_shareable_kinds() {
    assert_eq!(
        parse_resources(ENVIRONMENT)[0]["metadata"],
        json!({"name": "test", "namespace": "default"})
    );
    assert_eq!(parse_resources(RECEIVER)[0]["metadata"], json!({"name": "hub"}));
}

#[test]
fn equivalent_formats_parse_identically() {
    let baseline = format!("{ENVIRONMENT}---\n{RECEIVER}");
    let environment = convert_to_json(ENVIRONMENT);
    let receiver = convert_to_json(RECEIVER);
    let namespace = "apiVersion: v1\nkind: Namespace\nmetadata: {name: shop}\n";
    for text in [
        format!("\u{feff}{}", baseline.replace('\n', "\r\n")),
        format!("# pipeline\n---\n---\n{namespace}---\n{baseline}...\n---\n# the end"),
        baseline.replace("towpath/", "kargo.akuity.io/"),
        baseline.replace("name: test", "name: test\n  annotations:"),
        format!("{environment}\n{receiver:#}"),
        format!("{environment:#}\n---\n{receiver}").replace("  ", "\t"),
        json!({"apiVersion": "v1", "kind": "List", "items": [environment, receiver]}).to_string(),
        json!({"items": [environment, receiver]}).to_string(),
    ] {
        assert_eq!(parse_resources(&text), parse_resources(&baseline), "{text}");
    }
}

#[test]
fn ignores_server_side_fields() {
    let metadata = "  name: test
  uid: 1b
  creationTimestamp: null
  managedFields: [{fieldsV1: {'f:spec': {.: {}}}}]
  annotations: {kubectl.kubernetes.io/last-applied-configuration: '{}'}
";
    let exported = ENVIRONMENT.replace("  name: test\n", metadata) + "status: {history: [{id: 1}]}";
    assert_eq!(parse_resources(&exported), parse_resources(ENVIRONMENT));
}

#[test]
fn resolves_anchors_and_merge_keys() {
    let text = ENVIRONMENT.replace("- repoURL: https", "- &first\n      repoURL: https")
        + "    - {<<: *first, writeBranch: other}\n";
    let second = &parse_resources(&text)[0]["spec"]["promotionMechanisms"]["gitRepoUpdates"][1];
    assert_eq!((&second["writeBranch"], &second["pullRequest"]), (&json!("other"), &json!({})));
}

#[test]
fn each_error_yields_one_problem_with_location() {
    let update = "spec.promotionMechanisms.gitRepoUpdates[0]";
    let image = "spec.subscriptions.repos.images[0]";
    #[rustfmt::skip]
    let cases = [
        ("writeBranch", "writebranch", format!("15: {update}.writebranch: unknown field; did you mean writeBranch?")),
        ("      writeBranch: main\n", "", format!("14: {update}.writeBranch: is required")),
        ("writeBranch: main", "writeBranch:", format!("15: {update}.writeBranch: is empty")),
        ("main", "[main]", format!("15: {update}.writeBranch: expected text, not a list")),
        ("main", "a..b", format!("15: {update}.writeBranch: \"a..b\" is not a branch name")),
        ("pullRequest: {}", "pullRequest:", format!("16: {update}.pullRequest: is empty; write {{}} to enable it")),
        ("pullRequest: {}", "bookkeeper: null", format!("16: {update}.bookkeeper: is empty; write {{}}")),
        ("pullRequest: {}", "kustomize:", format!("16: {update}.kustomize: is empty; give it a value")),
        ("pullRequest: {}", "pullRequest: true", format!("16: {update}.pullRequest: expected {{}}")),
        ("{}", "{draft: true}", format!("16: {update}.pullRequest.draft: unknown field; this takes no settings")),
        ("semverConstraint: 1.20", "updateStrategy: semver", format!("10: {image}.updateStrategy: unknown value; did you mean SemVer?")),
        ("semverConstraint: 1.20", "strictSemvers: 'false'", format!("10: {image}.strictSemvers: expected true or false")),
        ("0071", "~", format!("11: {image}.ignoreTags[1]: is empty")),
        ("1.20", "!=1.20", "10: YAML tags are not supported; quote".into()),
        ("1.20", ">=1.20", "10: not valid YAML or JSON".into()),
        ("pullRequest: {}", "writeBranch: b", "16: the key \"writeBranch\" is given twice".into()),
        ("name: test", "name: Test", "4: metadata.name: \"Test\" is not a valid name".into()),
        ("name: test", "name: test\n  lables: {}", "5: metadata.lables: unknown field; did you mean labels?".into()),
        ("spec:", "zzz: 1\nspec:", "5: zzz: unknown field; use one of metadata, spec".into()),
        ("Environment", "Enviroment", "2: kind: unknown kind \"Enviroment\"; did you mean Environment?".into()),
        ("kind: Environment\n", "", "1: kind: is required".into()),
        ("v1alpha1", "v1", "1: apiVersion: must be towpath/v1alpha1 or kargo.akuity.io/v1alpha1".into()),
        (ENVIRONMENT, "- a", "1: expected a resource".into()),
        (ENVIRONMENT, "kind:\u{a0}Group", "1: expected a resource, but YAML reads this as plain text".into()),
        (ENVIRONMENT, "# nothing", " no resources found".into()),
    ];
    for (from, to, expected) in cases {
        let problems = collect_problems(&ENVIRONMENT.replace(from, to));
        let is_expected = matches!(&problems[..], [problem] if problem.starts_with(&format!("a.yaml:{expected}")));
        assert!(is_expected, "{to}: {problems:#?}");
    }
}

#[test]
fn reports_all_problems_in_one_run() {
    let invalid = ENVIRONMENT
        .replace("test", "Test")
        .replace("nginx", "nginx:1")
        .replace("ignoreTags", "ignoredTags")
        .replace("https", "ftp")
        .replace("main", "-main");
    let files = [
        build_file("a", &invalid),
        build_file("b", &format!("{RECEIVER}---\n{RECEIVER}---\n[")),
        build_file("c", RECEIVER),
    ];
    let problems = parse(&files).unwrap_err();
    let locations: Vec<_> =
        problems.iter().map(|p| format!("{}:{}", p.file, p.line.unwrap())).collect();
    assert_eq!(locations, ["a:4", "a:9", "a:11", "a:14", "a:15", "b:8", "b:11", "c:3"]);
    assert_eq!(problems[7].message, "Receiver hub is already defined at b:3; keep one of them");
}

#[test]
fn line_numbers_continue_across_json_stream() {
    let text = format!("{}\n\n{{\"kind\":\n\"Pod\"}}", convert_to_json(RECEIVER));
    assert!(collect_problems(&text)[0].starts_with("a.yaml:3: kind: unknown kind"));
}

#[test]
fn problem_uses_line_of_closest_existing_field() {
    let manifests = parse(&[build_file("a.yaml", ENVIRONMENT)]).unwrap();
    let line =
        |field| manifests.build_problem(manifests.resources().next().unwrap(), field, "").line;
    assert_eq!(line("spec.subscriptions.repos.images[0].ignoreTags[2]"), Some(11));
    assert_eq!(line("spec.promotionMechanisms.gitRepoUpdates[0].readBranch"), Some(14));
    assert_eq!(line(""), Some(1));
}

#[test]
fn errors_never_echo_secrets() {
    let token = "ghp_hunter2hunter2hunter2";
    for text in [
        RECEIVER.replace("{env: HOOK}", "hunter2"),
        RECEIVER.replace("{env: HOOK}", "{hunter2}"),
        RECEIVER.replace("{env: HOOK}", "{username: me, password: hunter2}"),
        RECEIVER.replace("HOOK", "[hunter2]"),
        RECEIVER.replace("HOOK}", "\"hunter2"),
        RECEIVER.replace("github", "hunter2"),
        RECEIVER.replace("hub}", &format!("{token}}}")),
        format!("{RECEIVER}{token}: 1\n{token}: 2"),
        "kind: Secret\nstringData: {password: hunter2}".into(),
        "hunter2".into(),
    ] {
        let problems = collect_problems(&text).concat();
        assert!(!problems.contains("hunter2"), "{problems}");
    }
}

#[test]
fn rejects_input_over_limits() {
    let chain = |count, link: fn(usize) -> String| {
        let links = (1..count).map(|n| format!("a{n}: &a{n} {}\n", link(n - 1)));
        format!("a0: &a0 [x]\n{}", links.collect::<String>())
    };
    for (text, expected) in [
        ("#".repeat(MAX_INPUT_BYTES + 1), "total input size exceeds 5 MB"),
        (format!("a: {}{}", "[".repeat(100), "]".repeat(100)), "nested more than 64 levels deep"),
        (chain(100, |n| format!("[*a{n}]")), "nested more than 64 levels deep"),
        (chain(40, |n| format!("[*a{n}, *a{n}]")), "with aliases expanded"),
        ("a: &a [*a]".into(), "inside the value that it refers to"),
        (ENVIRONMENT.replace("0071,", &"a,".repeat(30_000)), "at most 48 KB"),
        (ENVIRONMENT.replace("0071,", &"[],".repeat(500)), "these are the first 100"),
    ] {
        let problems = collect_problems(&text);
        assert!(problems.last().unwrap().contains(expected), "{expected}: {problems:#?}");
        assert!(problems.len() <= MAX_PROBLEMS + 1);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn mutated_file_is_rejected_or_round_trips(
        edits in prop::collection::vec((any::<prop::sample::Index>(), "[-:&*!<{}\\[\\]#'~? \n\ta1é]{0,2}"), 1..4),
    ) {
        let mut parts: Vec<String> = ENVIRONMENT.chars().map(String::from).collect();
        edits.into_iter().for_each(|(at, text)| *at.get_mut(&mut parts) = text);
        match parse(&[build_file("a.yaml", &parts.concat())]) {
            Err(problems) => prop_assert!(!problems.is_empty()),
            Ok(manifests) => {
                let resource = manifests.resources().next().unwrap();
                prop_assert_eq!(&serde_json::from_value::<Resource>(json!(resource)).unwrap(), resource);
            }
        }
    }
}
