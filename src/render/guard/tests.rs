use flate2::{Compression, write::GzEncoder};

use super::*;
use crate::{
    edit::tests::{assert_rejected, build_files, parse_repo_path},
    model::{Entry, Files},
};

fn check_kustomize(text: &str, extra_files: &[(&str, &str)]) -> Result<(), OperationError> {
    let mut files = build_files(&[
        ("env/kustomization.yaml", text),
        ("env/a.yaml", ""),
        ("env/charts/web/Chart.yaml", ""),
        ("base/Kustomization", "resources: [../env]"),
    ]);
    files.extend(build_files(extra_files));
    check_tool_inputs(
        &Tree::new(&files)?,
        &Tool::Kustomize { path: parse_repo_path("env"), enable_helm: true },
    )
}

fn check_helm(mut files: Files, release: &str, values: &str) -> Result<(), OperationError> {
    files.extend(build_files(&[("chart/Chart.yaml", ""), (values, "")]));
    let tool = Tool::Helm {
        release: release.into(),
        chart: parse_repo_path("chart"),
        values: vec![parse_repo_path(values)],
    };
    check_tool_inputs(&Tree::new(&files)?, &tool)
}

fn build_archive(name: &str, contents: &[u8]) -> Vec<u8> {
    let mut builder = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    let mut header = tar::Header::new_gnu();
    header.set_size(contents.len() as u64);
    builder.append_data(&mut header, name, contents).unwrap();
    builder.into_inner().unwrap().finish().unwrap()
}

#[test]
fn accepts_local_references() {
    let text = r#"
        resources: [a.yaml, ../base, ../link]
        commonAnnotations: {docs: "https://docs.example"}
        patches: [{path: a.yaml}, {patch: "- {op: remove, path: /spec}", target: {kind: Pod}}]
        patchesStrategicMerge: [a.yaml, "kind: Pod\nurl: https://docs.example", "{kind: Pod}"]
        configMapGenerator: [{name: c, files: [a.yaml, key=a.yaml], literals: ["u=https://docs.example"]}]
        transformers: ["apiVersion: builtin\nkind: PatchTransformer\npath: a.yaml"]
        helmGlobals: {chartHome: charts}
        helmCharts: [{name: web, releaseName: web, valuesFile: a.yaml, valuesInline: {repo: x}}]"#;
    assert_eq!(
        check_kustomize(text, &[("link", "-> env/../base"), ("unused", "-> /outside")]),
        Ok(())
    );
}

#[test]
fn rejects_url_in_every_path_field() {
    for field in [
        "resources: [URL]",
        "bases: [URL]",
        "components: [URL]",
        "Resources: [URL]",
        "resources: [a.yaml]\nresources: [URL]",
        "resources: [a.yaml]\n<<: {resources: [URL]}",
        "crds: [URL]",
        "configurations: [URL]",
        "openapi: {path: URL}",
        "patches: [{PATH: URL}]",
        "patchesJson6902: [{path: URL}]",
        "patchesStrategicMerge: [URL]",
        "patchesStrategicMerge: [\"URL#\\nkind: Pod\"]",
        "replacements: [{path: URL}]",
        "configMapGenerator: [{files: [key=URL]}]",
        "secretGenerator: [{envs: [URL]}]",
        "secretGenerator: [{env: URL}]",
        "generators: [URL]",
        "validators: [URL]",
        "transformers: ['{apiVersion: builtin, kind: PatchTransformer, path: URL}']",
        "transformers: ['{apiVersion: builtin, kind: PatchStrategicMergeTransformer, paths: [URL]}']",
        "transformers: ['{apiVersion: builtin, kind: ReplacementTransformer, replacements: [{path: URL}]}']",
        "transformers: ['{apiVersion: builtin, kind: ValueAddTransformer, targetFilePath: URL}']",
        "helmCharts: [{name: web, valuesFile: URL}]",
        "helmCharts: [{name: web, additionalValuesFiles: [URL]}]",
        "helmCharts: [{name: web, repo: URL}]",
    ] {
        let text = field.replace("URL", "https://files.example/a.yaml");
        assert_rejected(check_kustomize(&text, &[]), "nothing is fetched while rendering");
        let nested_files = [
            ("env/charts/web/kustomization.yml", text.as_str()),
            ("env/charts/web/a.yaml", ""),
            ("env/charts/web/charts/web/a", ""),
        ];
        assert_rejected(
            check_kustomize("resources: [charts/web]", &nested_files),
            "env/charts/web/kustomization.yml",
        );
    }
}

#[test]
fn rejects_git_base_despite_matching_directory() {
    for base in ["github.com/acme/base", "git@git.example:acme/base", "gh:acme/base", "git::x/base"]
    {
        let directory = format!("env/{base}/kustomization.yaml");
        assert_rejected(
            check_kustomize(&format!("resources: ['{base}']"), &[(&directory, "")]),
            "is remote",
        );
    }
}

#[test]
fn rejects_plugins_path_traversal_and_unknown_fields() {
    let extra_files = [
        ("env/exec.yaml", "apiVersion: acme.example/v1\nkind: PatchTransformer"),
        ("env/helm.yaml", "apiVersion: builtin\nkind: HelmChartInflationGenerator"),
        ("env/up", "-> ../../outside"),
        ("env/absolute", "-> /outside"),
        ("env/loop", "-> loop"),
    ];
    for (text, expected) in [
        ("generators: [exec.yaml]", "configures a plugin"),
        ("generators: [helm.yaml]", "configures a plugin"),
        ("transformers: [../base]", "base is a directory"),
        ("helmGlobals: {configHome: charts}", "`helmGlobals.configHome` is not a field"),
        ("helmChartInflationGenerator: []", "is not a field"),
        ("helmCharts: [{name: web, releaseName: --help}]", "is not a release name"),
        ("helmCharts: [{name: ../../base}]", "is not a chart name"),
        ("helmCharts: [{name: absent}]", "env/charts/absent does not exist"),
        ("helmGlobals: {chartHome: /outside}\nhelmCharts: [{name: web}]", "stays inside"),
        ("resources: [../../outside]", "stays inside the repository"),
        ("resources: [/outside]", "stays inside the repository"),
        ("resources: [up/a.yaml]", "resolves outside the repository"),
        ("resources: [absolute]", "resolves outside the repository"),
        ("resources: [loop]", "symlink loop"),
        ("resources: [b.yaml]", "line 1: `resources.0` cannot be used: env/b.yaml does not exist"),
        ("resources: [charts]", "env/charts has no kustomization.yaml"),
        ("configMapGenerator: [{file\u{17f}: [a.yaml]}]", "is not a field"),
        ("resources: [!!binary YS55YW1s]", "parsers read differently"),
        ("# a\u{2028}resources: [a.yaml]", "parsers read differently"),
    ] {
        assert_rejected(check_kustomize(text, &extra_files), expected);
    }
}

#[test]
fn rejects_external_schema_references() {
    let build_schema_trees = |schema: &str| {
        let archive_bytes = build_archive(
            "db/charts/lib-1.0.0.tgz",
            &build_archive("lib/values.schema.json", schema.as_bytes()),
        );
        let entry = Entry::File { contents: archive_bytes.into(), executable: false };
        [
            build_files(&[("chart/values.schema.json", schema)]),
            build_files(&[
                ("chart/charts/db", "-> ../../db"),
                ("db/values.schema.json", "-> ../s"),
                ("s", schema),
            ]),
            Files::from([(parse_repo_path("chart/charts/db-1.0.0.tgz"), entry)]),
        ]
    };
    let local_schema =
        r##"{"$schema": "http://json-schema.org/draft-07/schema#", "items": {"$ref": "#/a"}}"##;
    for files in build_schema_trees(&format!("\u{feff}{local_schema}")) {
        assert_eq!(check_helm(files, "web", "values.yaml"), Ok(()));
    }
    for schema in [
        r#"{"anyOf": [{"$ref": "https://files.example/s.json"}]}"#,
        r#"{"\u0024ref": "other.json"}"#,
        r#"{"$dynamicRef": "file:///outside"}"#,
        r#"{"$schema": "https://files.example/dialect"}"#,
    ] {
        for files in build_schema_trees(schema) {
            assert_rejected(check_helm(files, "web", "values.yaml"), "points outside the file");
        }
    }
}

#[test]
fn rejects_unsafe_helm_and_ytt_inputs() {
    assert_rejected(check_helm(Files::new(), "--help", "values.yaml"), "is not a release name");
    assert_rejected(check_helm(Files::new(), "web", "a,/outside"), "as a list of files");
    let traversal_files =
        build_files(&[("chart/templates/a.yaml", "-> /outside"), ("a=/outside", "")]);
    assert_rejected(
        check_helm(traversal_files.clone(), "web", "values.yaml"),
        "resolves outside the repository",
    );
    let submodule = Files::from([(parse_repo_path("chart/charts/db"), Entry::Submodule)]);
    assert_rejected(check_helm(submodule, "web", "values.yaml"), "needs a submodule");
    let nested = (0..9).fold(Vec::new(), |inner, _| build_archive("a/charts/a.tgz", &inner));
    let nested = Files::from([(
        parse_repo_path("chart/a.tgz"),
        Entry::File { contents: nested.into(), executable: false },
    )]);
    assert_rejected(check_helm(nested, "web", "values.yaml"), "nest 8 deep");

    let check_ytt = |name| {
        check_tool_inputs(
            &Tree::new(&traversal_files)?,
            &Tool::Ytt { paths: vec![parse_repo_path(name)] },
        )
    };
    assert_rejected(check_ytt("chart"), "resolves outside the repository");
    assert_rejected(check_ytt("a=/outside"), "as `name=path`");
}
