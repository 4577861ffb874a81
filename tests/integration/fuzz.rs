//! Mutation fuzzing of valid input. Set `PROPTEST_CASES` or `PROPTEST_RNG_SEED` for more cases.

use std::{
    fmt::{Debug, Display},
    str::FromStr,
};

use fakes::mutation::mutate_sample;
use jiff::Timestamp;
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};
use towpath::{
    edit,
    edit::EditInputs,
    manifest,
    manifest::admission,
    model::{ManifestFile, *},
};

const URLS: &[&str] = &[
    "https://git.example:8443/acme/config.git",
    "git@git.example:acme/config.git",
    "ssh://git@git.example:22/acme/config",
    "http://[::1]:5000/acme/api",
    "oci://registry.example/acme/charts",
    "registry.example:5000/acme/api",
    "docker.io/library/nginx",
];
#[rustfmt::skip]
const URL_TOKENS: &[&str] =
    &["/", ":", "@", ".", "..", ".git", "%2e", "%2F", "\\", "?", "#", "//", "é", "İ", "A", ":443", "[", "0x7f", "xn--"];
const CONSTRAINTS: &[&str] =
    &["^1.2.3", ">=1.2 <2 || ~3.x", "1.2 - 1.4.5", "!=v1.0.0-rc.1+b7, *", "~>0.0"];
#[rustfmt::skip]
const CONSTRAINT_TOKENS: &[&str] =
    &["18446744073709551615", "0", ".", "x", "-", "+", " ", ",", "||", "^", "~", ">", "<", "=", "é"];
const KEY_PATHS: &[&str] = &["image.tag", "sidecars[0].image", r"annotations.a\.b/c.0"];

const MANIFESTS: &[&str] = &[
    include_str!("../../examples/quickstart/pipeline.yaml"),
    include_str!("../../examples/quickstart/connections.yaml"),
    include_str!("../../examples/wait-for/pipeline.yaml"),
    include_str!("../../examples/preflight/pipeline.yaml"),
    include_str!("../../examples/prereqs-instances/pipeline.yaml"),
    include_str!("../../examples/terraform/pipeline.yaml"),
];
#[rustfmt::skip]
const YAML_TOKENS: &[&str] = &[
    "\n", "\r\n", "\r", " ", "  ", "\t", "- ", ": ", "? ", ",", "[", "]", "{", "}", "'", "\"", "\\", " # c", "|\n", ">-\n",
    "&a ", "*a", "<<: ", "!!str ", "---\n", "...\n", "~", "é", "\u{85}", "\u{2028}", "\u{feff}", "%", "test", "stage",
];
const VALUES_FILES: &[&str] = &[
    "# Values.\nname: shop\nimage:\n  repository: api\n  tag: old # pinned\nlist:\n  - a\n  - b: 1\n",
    "base: &a {x: y}\nimage: {<<: *a, tag: 'old', pull: Always}\nnote: |\n  tag: text\n",
    "---\nimage:\n  tag:\n  other: \"a\n    b\"\n",
    "image:\n  tag: >-\n    old\n\nlast: [1, {a: b}]",
];
const KUSTOMIZATIONS: &[&str] = &[
    "resources:\n  - ../base # shared\n",
    "images:\n- name: api\n  newName: registry.example/api\n  newTag: '1'\n  digest: sha256:0\nnamespace: a\n",
    "{images: [{name: other}, {name: registry.example/api, newTag: old}], resources: []}\n",
    "images: []\nresources: &a\n  - b\n",
];
const IMAGE: &str = "registry.example/api";
const TAG: &str = "1.10";

fn mutate_text(seed: u64, samples: &[&str], tokens: &[&str]) -> String {
    String::from_utf8_lossy(&mutate_sample(seed, samples, tokens)).into_owned()
}

/// Parses `text` and asserts that the value round-trips through `Display`, its stored form.
fn assert_round_trip<T: FromStr<Err = InvalidValue> + Display + PartialEq + Debug>(
    text: &str,
) -> Option<T> {
    let value: T = text.parse().ok()?;
    assert_eq!(value.to_string().parse().as_ref(), Ok(&value), "{text:?}");
    Some(value)
}

/// Returns the file contents after one edit, or `None` if the edit is rejected.
fn apply_edit(path: &str, tool: &Value, contents: &[u8]) -> Option<Vec<u8>> {
    let mut update = tool.clone();
    update["repoURL"] = json!(URLS[0]);
    update["writeBranch"] = json!("main");
    let mechanisms: Mechanisms =
        serde_json::from_value(json!({"gitRepoUpdates": [update]})).unwrap();
    let image =
        json!({"image": {"repoURL": IMAGE, "tag": TAG, "digest": format!("sha256:{:064}", 1)}});
    let state = State::new([serde_json::from_value(image).unwrap()], Timestamp::UNIX_EPOCH);
    let inputs = EditInputs {
        state: &state,
        pin: PinMode::Digest,
        archives: &[],
        now: Timestamp::UNIX_EPOCH,
    };
    let path: RepoPath = path.parse().unwrap();
    let contents = contents.to_vec().into();
    let mut files = Files::from_iter([(path.clone(), Entry::File { contents, executable: false })]);
    let changes =
        edit::apply_edits(&mechanisms.group_updates_by_branch()[0], &inputs, &files).ok()?.changes;
    edit::overlay_changes(&mut files, &changes);
    let Entry::File { contents, .. } = &files[&path] else { panic!("{path} is no longer a file") };
    Some(contents.to_vec())
}

/// Asserts that a successful edit is idempotent and changes only `field` of the parsed YAML.
/// Returns the new value of `field`, or `None` if the edit is rejected or `before` does not parse.
fn assert_edits_only(field: &str, path: &str, tool: &Value, before: &[u8]) -> Option<Value> {
    let after = apply_edit(path, tool, before)?;
    let failure_message = format!(
        "{:?} became {:?}",
        String::from_utf8_lossy(before),
        String::from_utf8_lossy(&after)
    );
    assert!(apply_edit(path, tool, &after).as_ref() == Some(&after), "{failure_message}");
    let mut old: serde_json::Map<String, Value> = serde_saphyr::from_slice(before).ok()?;
    let mut new: serde_json::Map<String, Value> =
        serde_saphyr::from_slice(&after).expect(&failure_message);
    // Kustomize field names are case-insensitive.
    let key =
        new.keys().find(|key| key.eq_ignore_ascii_case(field)).expect(&failure_message).clone();
    let _ = old.remove(&key);
    let value = new.remove(&key);
    assert_eq!(old, new, "{failure_message}");
    value
}

fn build_tag_update() -> Value {
    let target =
        json!({"image": IMAGE, "valuesFilePath": "v.yaml", "key": "image.tag", "value": "Tag"});
    json!({"helm": {"images": [target]}})
}

#[test]
fn final_block_scalar_is_edited_only_with_strip_chomping() {
    assert_eq!(apply_edit("v.yaml", &build_tag_update(), b"image:\n  tag: >\n    old"), None);
    let image =
        assert_edits_only("image", "v.yaml", &build_tag_update(), b"image:\n  tag: >-\n    old");
    assert_eq!(image.unwrap()["tag"], TAG);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..ProptestConfig::default()
    })]

    #[test]
    fn parsed_url_matches_request_url(seed: u64) {
        let text = mutate_text(seed, URLS, URL_TOKENS);
        assert_round_trip::<UrlPrefix>(&text);
        assert_round_trip::<SourceUrl>(&text);
        assert_round_trip::<ChartRegistry>(&text).map(|registry| registry.get_oci_repository("shop"));
        if let Some(repo) = assert_round_trip::<RepoUrl>(&text) {
            let request_url = repo.http_url();
            prop_assert!(repo.canonical().starts_with(&format!("{}/", request_url.authority())), "{text:?}");
        }
        if let Some(image) = assert_round_trip::<ImageRepo>(&text) {
            // The canonical form selects the Connection, so the request URL must match it.
            let request_url = url::Url::parse(&format!("https://{}/v2/{}/", image.get_host(), image.get_path()));
            prop_assert_eq!(request_url.map(|url| url.path().to_owned()), Ok(format!("/v2/{}/", image.get_path())), "{:?}", text);
        }
    }

    #[test]
    fn parsed_constraint_evaluates_all_versions(seed: u64) {
        if let Some(constraint) = assert_round_trip::<Constraint>(&mutate_text(seed, CONSTRAINTS, CONSTRAINT_TOKENS)) {
            let disjunction: Result<Constraint, _> = format!("{constraint} || {constraint}").parse();
            for version in ["0.0.0", "1.2.3-rc.1", "1.3.0", "18446744073709551615.0.0"] {
                let version = version.parse().unwrap();
                let is_match = constraint.matches(&version);
                prop_assert!(disjunction.iter().all(|disjunction| disjunction.matches(&version) == is_match));
            }
        }
    }

    #[test]
    fn parsed_key_path_is_not_empty(seed: u64) {
        let key = assert_round_trip::<KeyPath>(&mutate_text(seed, KEY_PATHS, &[".", "[", "]", "\\", "0", "é", " "]));
        prop_assert!(key.is_none_or(|key| !key.segments().is_empty()));
    }

    #[test]
    fn valid_manifests_round_trip(seed: u64) {
        let file = ManifestFile { name: "a.yaml".into(), text: mutate_text(seed, MANIFESTS, YAML_TOKENS) };
        let result = manifest::parse(&[file]).and_then(|parsed| admission::check_manifests(&parsed, &[]).map(|_| parsed));
        match result {
            Err(problems) => prop_assert!(!problems.is_empty()),
            Ok(manifests) => for resource in manifests.resources() {
                prop_assert_eq!(&serde_json::from_value::<Resource>(json!(resource)).unwrap(), resource);
            },
        }
    }

    #[test]
    fn values_edit_changes_only_target_value(seed: u64) {
        let before = mutate_sample(seed, VALUES_FILES, YAML_TOKENS);
        if let Some(image) = assert_edits_only("image", "v.yaml", &build_tag_update(), &before) {
            prop_assert_eq!(&image["tag"], TAG, "{:?}", String::from_utf8_lossy(&before));
        }
    }

    #[test]
    fn kustomization_edit_changes_only_images(seed: u64) {
        let tool = json!({"kustomize": {"images": [{"image": IMAGE, "path": "."}]}});
        let before = mutate_sample(seed, KUSTOMIZATIONS, YAML_TOKENS);
        if let Some(images) = assert_edits_only("images", "kustomization.yaml", &tool, &before) {
            prop_assert!(images.to_string().contains(&format!("\"{TAG}\"")), "{images}");
        }
    }
}
