use super::*;

const FILE: &str = "env/kustomization.yaml";

fn build_mechanism(images: &[&str]) -> Value {
    let images: Vec<_> =
        images.iter().map(|image| json!({"image": image, "path": "env"})).collect();
    json!({"kustomize": {"images": images}})
}

/// `API` in `before` and `after` is replaced with the image repository.
#[track_caller]
fn assert_image_edit(pin: PinMode, before: &str, after: &str) {
    let before = before.replace("API", API);
    let after = after.replace("API", API);
    assert_edit(FILE, &build_mechanism(&[API]), "v2", pin, &before, &after);
}

fn try_edit(entries: &[(&str, &str)]) -> Result<EditResult, OperationError> {
    run_promotion(
        &mut build_files(entries),
        &build_mechanism(&[API]),
        &build_image_state(&[(API, "v2")]),
        PinMode::Digest,
    )
}

#[test]
fn new_entry_matches_file_layout() {
    for (before, after) in [
        ("namespace: a\n", "namespace: a\nimages:\n- name: API\n  newTag: v2\n"),
        ("namespace:\n", "namespace:\nimages:\n- name: API\n  newTag: v2\n"),
        (
            "resources:\n    -   a # why\n\n# end\n",
            "resources:\n    -   a # why\nimages:\n    -   name: API\n        newTag: v2\n\n# end\n",
        ),
        ("  a: b\n", "  a: b\n  images:\n  - name: API\n    newTag: v2\n"),
        ("---\na: b\n...\n", "---\na: b\nimages:\n- name: API\n  newTag: v2\n...\n"),
        ("images:\na: b\n", "images:\n- name: API\n  newTag: v2\na: b\n"),
        ("images:\n", "images:\n- name: API\n  newTag: v2\n"),
        ("images: # none\n", "images: # none\n- name: API\n  newTag: v2\n"),
        ("images: [] # none\n", "images: # none\n- name: API\n  newTag: v2\n"),
        ("images: null\n", "images:\n- name: API\n  newTag: v2\n"),
        ("images: ~\n", "images:\n- name: API\n  newTag: v2\n"),
        (
            "images:\n  - name: web # ours\na: b\n",
            "images:\n  - name: web # ours\n  - name: API\n    newTag: v2\na: b\n",
        ),
        ("images:\n- {name: web}\n", "images:\n- {name: web}\n- name: API\n  newTag: v2\n"),
        ("images:\n-\n  name: web\n", "images:\n-\n  name: web\n- name: API\n  newTag: v2\n"),
        ("images: [{name: web}, ]\n", "images: [{name: web}, {name: API, newTag: v2}, ]\n"),
        ("{a: b}\n", "{a: b, images: [{name: API, newTag: v2}]}\n"),
        ("{}\n", "{images: [{name: API, newTag: v2}]}\n"),
        ("{images: []}\n", "{images: [{name: API, newTag: v2}]}\n"),
        ("{images: null}\n", "{images: [{name: API, newTag: v2}]}\n"),
        ("a: |-\n  text\n", "a: |-\n  text\nimages:\n- name: API\n  newTag: v2\n"),
    ] {
        assert_image_edit(PinMode::TagOnly, before, after);
    }
}

#[test]
fn preserves_trailing_block_scalar() {
    for last_entry in ["patch: |\n  text", "patch: |+\n  text\n\n"] {
        let result = try_edit(&[(FILE, &format!("a: b\n{last_entry}"))]).unwrap();
        let images =
            format!("images:\n- name: {API}\n  newTag: v2\n  digest: {}", derive_digest("v2"));
        assert_eq!(
            result.changes[&parse_repo_path(FILE)],
            Some(format!("a: b\n{images}\n{last_entry}").into())
        );
    }
}

#[test]
fn matches_entry_by_name_or_new_name() {
    for entry in [
        "images:\n- name: API\n  newTag: TAG # pinned\n",
        "images:\n- name: api\n  newName: API\n  newTag: 'TAG'\n",
        "images:\n- name: API\n  newName: mirror.example/api\n  newTag: \"TAG\"\n",
        "images:\n- {name: 'REG.example:443/acme/api', newTag: TAG}\n",
        "images:\n- name: API:old\n  newtag: TAG\n",
        "imageTags:\n- name: API\n  newTag: TAG\n",
        "images:\n- {name: a, newName: API, newTag: TAG}\n- {name: API-2, newTag: v1}\n- {name: API, newTag: TAG}\n",
    ] {
        assert_image_edit(
            PinMode::TagOnly,
            &entry.replace("TAG", "v1"),
            &entry.replace("TAG", "v2"),
        );
    }
}

#[test]
fn writes_tag_and_digest() {
    for (before, after) in [
        ("- name: API\n", "- name: API\n  newTag: v2\n  digest: DIGEST\n"),
        ("- name: API\n  newTag:\n", "- name: API\n  newTag: v2\n  digest: DIGEST\n"),
        ("- digest: old\n  name: API\n", "- digest: DIGEST\n  name: API\n  newTag: v2\n"),
        ("- {name: API, newTag: 1}\n", "- {name: API, newTag: v2, digest: DIGEST}\n"),
    ] {
        assert_image_edit(
            PinMode::Digest,
            &format!("images:\n{before}"),
            &format!("images:\n{after}"),
        );
    }
}

#[test]
fn tag_only_pin_removes_stale_digest() {
    for (before, after) in [
        ("- name: API\n  digest: old # c\n  newTag: v1\n", "- name: API\n  newTag: v2\n"),
        ("- name: API\n  digest: old\n", "- name: API\n  newTag: v2\n"),
        ("- name: API\n  newTag: v1\n  digest: ''\n", "- name: API\n  newTag: v2\n"),
        ("- digest: old\n  name: API\n", "- name: API\n  newTag: v2\n"),
        ("- {digest: old, name: API}\n", "- {name: API, newTag: v2}\n"),
        ("- {name: API, newTag: v1, digest: old}\n", "- {name: API, newTag: v2}\n"),
    ] {
        assert_image_edit(
            PinMode::TagOnly,
            &format!("images:\n{before}"),
            &format!("images:\n{after}"),
        );
    }
}

#[test]
fn repeated_updates_do_not_duplicate_entries() {
    let entry =
        |name, tag| format!("- name: {name}\n  newTag: {tag}\n  digest: {}\n", derive_digest(tag));
    let file = |tag| format!("images:\n{}{}", entry(API, tag), entry("web", "w1"));
    let mut files = build_files(&[(FILE, &file("v1"))]);
    for (old, new) in [("v1", "v2"), ("v2", "v3")] {
        let result = run_promotion(
            &mut files,
            &build_mechanism(&[API, API]),
            &build_image_state(&[(API, new)]),
            PinMode::Digest,
        );
        assert_eq!(get_file_text(&files, FILE), file(new));
        let value = ValueEdit {
            file: parse_repo_path(FILE),
            key: format!("images[name={API}]"),
            artifact: "api".into(),
            before: Some(format!("{old}@{}", derive_digest(old))),
            after: format!("{new}@{}", derive_digest(new)),
            version_before: Some(old.into()),
            version_after: Some(new.into()),
        };
        assert_eq!(result.unwrap().values, [value]);
    }
}

#[test]
fn finds_every_kustomization_file_name() {
    for name in KUSTOMIZATION_NAMES {
        let file = format!("env/{name}");
        assert!(
            try_edit(&[(&file, "a: b\n")]).unwrap().changes.contains_key(&parse_repo_path(&file))
        );
    }
}

#[test]
fn errors_include_location() {
    let shared_anchor =
        format!("images:\n- {{name: {API}, newTag: &v v1}}\n- {{name: web, newTag: *v}}\n");
    let cases: [(&[(&str, &str)], &str); 10] = [
        (&[("other/kustomization.yaml", "")], "there is no directory env"),
        (&[("env/kustomisation.yaml", "")], "does not exist; did you mean kustomisation.yaml?"),
        (&[(FILE, "a: b"), ("env/Kustomization", "a: b")], "keep one"),
        (&[(FILE, "-> ../base/kustomization.yaml")], "is a symlink to ../base/"),
        (&[("env", "-> base")], "env is a symlink to base"),
        (&[(FILE, "# nothing\n")], "env/kustomization.yaml is empty"),
        (&[(FILE, "a: b\nc: d: e\n")], "env/kustomization.yaml, line 2: invalid YAML"),
        (&[(FILE, "a: b\nimages: api\n")], "line 2: `images` must be a list"),
        (&[(FILE, "images:\n- api\n")], "`images.0` has no `name`"),
        (&[(FILE, &shared_anchor)], "would also change `images.1.newTag`, through a YAML anchor"),
    ];
    for (entries, expected) in cases {
        assert_rejected(try_edit(entries), expected);
    }
}

#[test]
fn rejects_state_without_image() {
    let mut files = build_files(&[(FILE, "a: b\n")]);
    let result = run_promotion(
        &mut files,
        &build_mechanism(&[API]),
        &build_image_state(&[("web", "v2")]),
        PinMode::Digest,
    );
    assert_rejected(result, &format!("{FILE} requires image {API}, which state"));
}

#[test]
fn rejects_entry_matching_two_images() {
    let mut files = build_files(&[(FILE, &format!("images:\n- {{name: web, newName: {API}}}\n"))]);
    let state = build_image_state(&[(API, "v2"), ("web", "w2")]);
    assert_rejected(
        run_promotion(&mut files, &build_mechanism(&[API, "web"]), &state, PinMode::Digest),
        "matches both",
    );
}
