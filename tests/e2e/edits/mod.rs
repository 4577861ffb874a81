//! Validates each kind of edit with the real `kustomize` and `helm`.

pub mod workspace;

use fakes::chart_index::ChartIndex;
use serde_json::{Value, json};
use towpath::{
    edit,
    edit::EditInputs,
    model::{Artifact, Chart, Mechanisms, PinMode, State},
};
use workspace::{
    API_IMAGE, DIGEST, Workspace, build_api_state, build_chart_yaml, build_pod, extract_images,
    parse_objects,
};

/// Reads chart archives from the workspace's `packages` directory.
fn apply_update(workspace: &Workspace, mut entry: Value, state: &State, pin: PinMode) {
    entry["repoURL"] = "http://localhost/acme/config".into();
    entry["writeBranch"] = "main".into();
    let mechanisms: Mechanisms =
        serde_json::from_value(json!({"gitRepoUpdates": [entry]})).unwrap();
    let update = &mechanisms.group_updates_by_branch()[0];
    let required_paths = edit::list_required_paths(update);
    let mut files = workspace.read_files();
    files.retain(|path, _| required_paths.contains(path));
    let download = |chart: Chart| {
        let archive =
            workspace.read_file(&format!("packages/{}-{}.tgz", chart.name, chart.version));
        (chart, archive.into())
    };
    let archives: Vec<_> =
        edit::list_required_archives(update, state, &files).into_iter().map(download).collect();
    let inputs = EditInputs { state, pin, archives: &archives, now: jiff::Timestamp::now() };
    workspace.apply_changes(&edit::apply_edits(update, &inputs, &files).unwrap().changes);
}

fn to_crlf_with_bom(text: &str) -> String {
    format!("\u{feff}{}", text.replace('\n', "\r\n"))
}

#[tokio::test]
async fn kustomize_builds_promoted_image() {
    let stale_digest = DIGEST.replace('0', "f");
    let cases = [
        (API_IMAGE, "resources:\n- pod.yaml".to_owned()),
        (API_IMAGE, to_crlf_with_bom("resources:\n    - pod.yaml\nimages: [] # none\n")),
        (API_IMAGE, "{\"resources\": [\"pod.yaml\"]}".to_owned()),
        (
            API_IMAGE,
            format!(
                "resources: [pod.yaml]\nimages:\n- digest: {stale_digest}\n  name: {API_IMAGE}\n"
            ),
        ),
        (
            API_IMAGE,
            format!("resources: [pod.yaml]\nimages:\n- {{name: '{API_IMAGE}', tagSuffix: -x}}\n"),
        ),
        (
            API_IMAGE,
            format!("resources: [pod.yaml]\nimageTags:\n- name: {API_IMAGE}\n  newtag: old\n"),
        ),
        ("api", format!("resources: [pod.yaml]\nimages:\n- name: api\n  newName: {API_IMAGE}\n")),
    ];
    let entry = json!({"kustomize": {"images": [{"image": API_IMAGE, "path": "."}]}});
    for (name, kustomization) in cases {
        let pod = build_pod("a", &format!("{name}:old@{stale_digest}"));
        let workspace =
            Workspace::with_files(&[("kustomization.yaml", &kustomization), ("pod.yaml", &pod)]);
        for (tag, pin, expected) in [
            ("1.20", PinMode::Digest, format!("{API_IMAGE}:1.20@{DIGEST}")),
            ("0071", PinMode::TagOnly, format!("{API_IMAGE}:0071")),
        ] {
            apply_update(&workspace, entry.clone(), &build_api_state(tag), pin);
            let manifests = workspace.run_command("kustomize build .").await.unwrap();
            assert_eq!(extract_images(&manifests), [expected], "{kustomization}");
        }
    }
}

#[tokio::test]
async fn helm_values_round_trip_as_strings() {
    let values =
        "tag:\nlabels:\n  corp.example/build: v1 # c\nsidecars: [{image: a}, {image: b}]\n";
    let workspace = Workspace::with_files(&[
        ("Chart.yaml", &build_chart_yaml("web", "1.0.0")),
        ("values.yaml", &to_crlf_with_bom(values)),
        ("templates/values.yaml", "kind: Values\nvalues: {{ toJson .Values }}\n"),
    ]);
    let build_target = |key, value| json!({"image": API_IMAGE, "valuesFilePath": "values.yaml", "key": key, "value": value});
    let targets = [
        build_target("tag", "Tag"),
        build_target(r"labels.corp\.example/build", "Digest"),
        build_target("sidecars[1].image", "Image"),
    ];
    for tag in
        "7654321 1.20 0071 12e34 on y 20240115_1200 0x1F 0o17 0b-1 2024-01-15 1.2.3 1e3f".split(' ')
    {
        apply_update(
            &workspace,
            json!({"helm": {"images": targets}}),
            &build_api_state(tag),
            PinMode::Digest,
        );
        let expected = json!({
            "tag": tag,
            "labels": {"corp.example/build": DIGEST},
            "sidecars": [{"image": "a"}, {"image": format!("{API_IMAGE}:{tag}@{DIGEST}")}],
        });
        assert_eq!(
            parse_objects(&workspace.run_command("helm template web .").await.unwrap())[0]["values"],
            expected
        );
    }
}

async fn publish_chart(workspace: &Workspace, index: &ChartIndex, name: &str, version: &str) {
    workspace.write_file("source/Chart.yaml", build_chart_yaml(name, version).as_bytes());
    workspace.write_file("source/values.yaml", b"shared: {a: b}\n");
    workspace.write_file(
        "source/templates/pod.yaml",
        build_pod("a", "{{ .Chart.Name }}:{{ .Chart.Version }}").as_bytes(),
    );
    workspace.run_command("helm package source --destination packages").await.unwrap();
    index.publish_chart(
        name,
        version,
        &workspace.read_file(&format!("packages/{name}-{version}.tgz")),
    );
}

#[tokio::test]
async fn helm_accepts_lock_file_and_vendored_archive() {
    let index = ChartIndex::start().await;
    let workspace = Workspace::with_files(&[]);
    let url = index.url();
    for (name, version) in [("db", "1.0.0"), ("cache", "2.0.0"), ("queue", "3.1.0")] {
        publish_chart(&workspace, &index, name, version).await;
    }
    let dependencies = format!(
        "dependencies:
  - {{name: db, version: 1.0.0, repository: '{url}', condition: 'db.on,global.on', enabled: yes}}
  - name: cache
    version: '>=2.0.0 <3.0.0'
    repository: {url}/
    tags: [a&b, fast]
    import-values: [{{parent: imported, child: shared}}]
  - {{name: db, alias: replica, version: ~1.0, repository: '@local'}}
  - {{name: queue, version: 3.10, repository: '{url}'}}
"
    );
    workspace.write_file(
        "app/Chart.yaml",
        (build_chart_yaml("app", "1.0.0") + &dependencies).as_bytes(),
    );
    workspace.run_command(&format!("helm repo add local {url}")).await.unwrap();
    workspace.run_command("helm dependency update app").await.unwrap();
    publish_chart(&workspace, &index, "db", "1.1.0").await;
    publish_chart(&workspace, &index, "cache", "2.5.0").await;

    let chart = json!({"registryURL": url, "name": "db", "version": "1.1.0"});
    let chart = Artifact::Chart(serde_json::from_value(chart).unwrap());
    let entry =
        json!({"helm": {"charts": [{"registryURL": url, "name": "db", "chartPath": "app"}]}});
    apply_update(
        &workspace,
        entry,
        &State::new([chart], jiff::Timestamp::UNIX_EPOCH),
        PinMode::Digest,
    );

    let promoted_files = workspace.read_files();
    let mut images = extract_images(&workspace.run_command("helm template app app").await.unwrap());
    images.sort();
    assert_eq!(images, ["cache:2.0.0", "db:1.1.0", "queue:3.1.0", "replica:1.1.0"]);
    workspace.run_command("helm dependency build app").await.unwrap();
    assert!(
        workspace.read_files().keys().eq(promoted_files.keys()),
        "Helm vendors the same archives"
    );

    let manifest = String::from_utf8(workspace.read_file("app/Chart.yaml")).unwrap();
    workspace.write_file("app/Chart.yaml", manifest.replace("fast", "slow").as_bytes());
    let error = workspace.run_command("helm dependency build app").await.unwrap_err();
    assert!(error.message.contains("out of sync"), "expected a lock digest mismatch: {error}");
}
