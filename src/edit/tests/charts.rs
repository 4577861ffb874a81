use super::*;

const REGISTRY: &str = "http://localhost:8879/charts";
/// The digest that Helm's test suite expects for a dependency on alpine 0.1.0 from `REGISTRY`.
const HELM_DIGEST: &str = "sha256:fb239e836325c5fa14b29d1540a13b7d3ba13151b67fe719f820e0ef6d66aaaf";

fn promote_chart(
    files: &mut Files,
    name: &str,
    version: &str,
) -> Result<EditResult, OperationError> {
    let registry_url = REGISTRY.parse().unwrap();
    let version = version.to_owned();
    let chart = Chart { registry_url, name: name.parse().unwrap(), version };
    let entry =
        json!({"helm": {"charts": [{"registryURL": REGISTRY, "name": name, "chartPath": "c"}]}});
    run_promotion(
        files,
        &entry,
        &State::new([Artifact::Chart(chart)], Timestamp::UNIX_EPOCH),
        PinMode::Digest,
    )
}

fn format_dependencies(dependencies: &[(&str, &str)]) -> String {
    let entry = |(name, version): &(&str, &str)| {
        format!("- name: {name}\n  repository: {REGISTRY}\n  version: {version}\n")
    };
    format!("dependencies:\n{}", dependencies.iter().map(entry).collect::<String>())
}

fn format_lock(dependencies: &[(&str, &str)]) -> String {
    format!(
        "{}digest: sha256:old\ngenerated: \"2020-01-01T00:00:00Z\"\n",
        format_dependencies(dependencies)
    )
}

#[test]
fn lock_digest_matches_helm() {
    for encode in FILE_ENCODINGS {
        let old = [("alpine", "0.0.9")];
        let new = [("alpine", "0.1.0")];
        let mut files = build_files(&[
            ("c/Chart.yaml", &encode(&format_dependencies(&old))),
            ("c/Chart.lock", &encode(&format_lock(&old))),
        ]);
        promote_chart(&mut files, "alpine", "0.1.0").unwrap();
        assert_eq!(get_file_text(&files, "c/Chart.yaml"), encode(&format_dependencies(&new)));
        let lock_trailer = format!("digest: {HELM_DIGEST}\ngenerated: \"2030-01-02T03:04:05Z\"\n");
        assert_eq!(
            get_file_text(&files, "c/Chart.lock"),
            encode(&(format_dependencies(&new) + &lock_trailer))
        );
    }
}

#[test]
fn resolves_repository_alias_from_lock() {
    let old = [("alpine", "0.0.9")];
    let manifest = format_dependencies(&old).replace(REGISTRY, "'@local'");
    let mut files =
        build_files(&[("c/Chart.yaml", &manifest), ("c/Chart.lock", &format_lock(&old))]);
    promote_chart(&mut files, "alpine", "0.1.0").unwrap();
    assert!(get_file_text(&files, "c/Chart.lock").contains(HELM_DIGEST));
}

#[test]
fn already_locked_version_is_noop() {
    for required in ["1.2.0", "^1.0.0"] {
        let manifest = format_dependencies(&[("db", required)]);
        let lock = format_lock(&[("db", "1.2.0")]);
        let result = promote_chart(
            &mut build_files(&[("c/Chart.yaml", &manifest), ("c/Chart.lock", &lock)]),
            "db",
            "1.2.0",
        );
        assert_eq!(result.unwrap().changes, FileChanges::new());
    }
}

#[test]
fn updates_all_aliases_and_preserves_other_dependencies() {
    let manifest = |version| {
        format_dependencies(&[("db", version), ("cache", "~2.0"), ("db", version)])
            + "  alias: replica\n"
    };
    let locked = |version| [("db", version), ("cache", "2.0.7"), ("db", version)];
    let mut files = build_files(&[
        ("c/Chart.yaml", &manifest("1.0.0")),
        ("c/Chart.lock", &format_lock(&locked("1.0.0"))),
    ]);
    let result = promote_chart(&mut files, "db", "1.1.0").unwrap();
    assert_eq!(get_file_text(&files, "c/Chart.yaml"), manifest("1.1.0"));
    assert!(
        get_file_text(&files, "c/Chart.lock").starts_with(&format_dependencies(&locked("1.1.0")))
    );
    let keys: Vec<_> = result.values.iter().map(|value| value.key.as_str()).collect();
    assert_eq!(keys, ["dependencies[db].version", "dependencies[replica].version"]);
}

#[test]
fn replaces_only_vendored_archives() {
    let manifest = format_dependencies(&[("db", "1.0.0"), ("db-ha", "1.0.0"), ("cache", "1.0.0")]);
    let mut files = build_files(&[
        ("c/Chart.yaml", &manifest),
        ("c/charts/db-1.0.0.tgz", ""),
        ("c/charts/db-ha-1.0.0.tgz", ""),
    ]);
    promote_chart(&mut files, "db", "1.1.0+b7").unwrap();
    promote_chart(&mut files, "cache", "2.0.0").unwrap();
    let paths: Vec<_> = files.keys().map(RepoPath::as_str).collect();
    assert_eq!(paths, ["c/Chart.yaml", "c/charts/db-1.1.0+b7.tgz", "c/charts/db-ha-1.0.0.tgz"]);
    assert_eq!(get_file_text(&files, "c/charts/db-1.1.0+b7.tgz"), "archive of 1.1.0+b7");
}

#[test]
fn errors_include_remedy() {
    let manifest = format_dependencies(&[("redis", "1.0.0"), ("cache", "3.0.0")]);
    let with_file = |name, text: &str| build_files(&[("c/Chart.yaml", &manifest), (name, text)]);
    let stale_lock = format_lock(&[("redis", "1.0.0"), ("cache", "2.0.0")]);
    for (mut files, name, expected) in [
        (with_file("x", ""), "reids", "has no dependency reids; did you mean redis?"),
        (
            with_file("c/Chart.yaml", &manifest.replace("8879", "1")),
            "redis",
            "from a repository other than",
        ),
        (
            with_file("c/Chart.lock", &format_lock(&[("redis", "1.0.0")])),
            "redis",
            "run `helm dependency update`",
        ),
        (
            with_file("c/Chart.lock", &stale_lock),
            "redis",
            "`dependencies.1` is out of sync with Chart.yaml",
        ),
        (with_file("c/charts/redis/Chart.yaml", ""), "redis", "c/charts/redis is an unpacked copy"),
        (with_file("c/charts", "-> ../charts"), "redis", "c/charts is a symlink"),
        (build_files(&[("c/Chart.yml", "")]), "redis", "did you mean Chart.yml?"),
    ] {
        assert_rejected(promote_chart(&mut files, name, "1.1.0"), expected);
    }
}
