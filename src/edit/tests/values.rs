use super::*;

pub(super) const FILE: &str = "values.yaml";

pub(super) fn build_mechanism(keys: &[&str], value: &str) -> Value {
    let image = |key| json!({"image": API, "valuesFilePath": FILE, "key": key, "value": value});
    json!({"helm": {"images": keys.iter().map(image).collect::<Vec<_>>()}})
}

#[track_caller]
fn assert_tag_edit(key: &str, tag: &str, before: &str, after: &str) {
    assert_edit(FILE, &build_mechanism(&[key], "Tag"), tag, PinMode::Digest, before, after);
}

fn try_edit(key: &str, text: &str) -> Result<EditResult, OperationError> {
    run_promotion(
        &mut build_files(&[(FILE, text)]),
        &build_mechanism(&[key], "Tag"),
        &build_image_state(&[(API, "v2")]),
        PinMode::Digest,
    )
}

#[test]
fn quotes_tags_that_parse_as_non_strings() {
    let non_string_tags =
        "7654321 1.20 0071 12e34 1e-3 on No y null true 20240115_1200 0x1F 0o17 0b11 1. 2024-01-15";
    for tag in non_string_tags.split(' ') {
        assert_tag_edit("tag", tag, "tag: v1\n", &format!("tag: \"{tag}\"\n"));
        assert_tag_edit("tag", tag, "tag: 'v1'\n", &format!("tag: '{tag}'\n"));
    }
    assert_tag_edit("tag", "1.20", "tag: 1.20\n", "tag: \"1.20\"\n");
    for tag in ["1.2.3", "v1.20", "12e34f", "1.20-alpine", "online", "2024-01-15-1"] {
        assert_tag_edit("tag", tag, "tag: v1\n", &format!("tag: {tag}\n"));
    }
}

#[test]
fn replaces_every_scalar_style_in_place() {
    for (before, after) in [
        ("tag:\nb: c\n", "tag: v2\nb: c\n"),
        ("tag:   # none\n", "tag: v2   # none\n"),
        ("tag: ~\n", "tag: v2\n"),
        ("tag: null\n", "tag: v2\n"),
        ("tag: \"\"  # c\n", "tag: \"v2\"  # c\n"),
        ("'tag' :\t'v''1'\n", "'tag' :\t'v2'\n"),
        ("tag:\n    v1\n", "tag:\n    v2\n"),
        ("tag: >- # v1\n  v1\nb: c\n", "tag: >- # v1\n  v2\nb: c\n"),
        ("tag: !!str 1\n", "tag: !!str v2\n"),
        ("tag: &unused v1\n", "tag: &unused v2\n"),
        ("{tag: , b: c}\n", "{tag: v2 , b: c}\n"),
        ("{\"tag\":\"v1\"}\n", "{\"tag\":\"v2\"}\n"),
        ("a: b\n---\ntag: v1\n---\n", "a: b\n---\ntag: v2\n---\n"),
    ] {
        assert_tag_edit("tag", "v2", before, after);
    }
}

#[test]
fn writes_image_and_digest_values() {
    let edit = |value, pin, after: &str| {
        assert_edit(FILE, &build_mechanism(&["a"], value), "v2", pin, "a: old\n", after);
    };
    edit("Image", PinMode::Digest, &format!("a: {API}:v2@DIGEST\n"));
    edit("Image", PinMode::TagOnly, &format!("a: {API}:v2\n"));
    edit("Digest", PinMode::TagOnly, "a: DIGEST\n");

    let mut files = build_files(&[(FILE, "a: localhost:5000/api:v1@sha256:00\n")]);
    let result = run_promotion(
        &mut files,
        &build_mechanism(&["a"], "Image"),
        &build_image_state(&[(API, "v2")]),
        PinMode::Digest,
    );
    let value = &result.unwrap().values[0];
    assert_eq!(
        (value.version_before.as_deref(), value.version_after.as_deref()),
        (Some("v1"), Some("v2"))
    );
}

#[test]
fn repeated_updates_change_only_target_value() {
    let file =
        |tag: &str| format!("# top\n\nimage:\n\n  tag: {tag}   # c\n\nnotes: |+\n  tag: v0\n\n");
    let mut files = build_files(&[(FILE, &file("v0"))]);
    for tag in (1..=100).map(|n| format!("v{n}")) {
        run_promotion(
            &mut files,
            &build_mechanism(&["image.tag"], "Tag"),
            &build_image_state(&[(API, &tag)]),
            PinMode::Digest,
        )
        .unwrap();
        assert_eq!(get_file_text(&files, FILE), file(&tag));
    }
}

#[test]
fn resolves_dotted_keys_and_list_indexes() {
    let labels = "labels:\n  corp.example/build: v1\n";
    assert_tag_edit(r"labels.corp\.example/build", "v2", labels, &labels.replace("v1", "v2"));
    assert_rejected(
        try_edit("labels.corp.example/build", labels),
        r"mean `labels.corp\.example/build`?",
    );

    let sidecars = "sidecars:\n- image: a\n- image: v1\n";
    assert_tag_edit("sidecars[1].image", "v2", sidecars, &sidecars.replace("v1", "v2"));
    assert_tag_edit("sidecars.1.image", "v2", sidecars, &sidecars.replace("v1", "v2"));
    assert_rejected(
        try_edit("sidecars[2].image", sidecars),
        "is a list of length 2 (indexes start at 0)",
    );
}

#[test]
fn rejects_side_effects_through_anchors() {
    let file =
        "base: &base\n  tag: v0\nown:\n  <<: *base\n  tag: v1\nheir:\n  <<: *base\nsame: *base\n";
    assert_tag_edit("own.tag", "v2", file, &file.replace("v1", "v2"));
    assert_rejected(
        try_edit("heir.tag", file),
        "would also change `base.tag`, through a YAML anchor",
    );
    assert_rejected(try_edit("same.tag", file), "would also change `base.tag`");
    assert_rejected(try_edit("base.tag", file), "would also change `heir.tag`");
}

#[test]
fn updates_shared_anchor_when_all_keys_are_targets() {
    let mechanism = build_mechanism(&["a", "b"], "Tag");
    assert_edit(FILE, &mechanism, "v2", PinMode::Digest, "a: &v v1\nb: *v\n", "a: &v v2\nb: *v\n");
}

#[test]
fn errors_include_location() {
    for (key, text, expected) in [
        (
            "image.tga",
            "a: b\nimage:\n  tag: v1\n",
            "line 3: `image` has no key `tga`; did you mean `image.tag`?",
        ),
        ("image.tag", "image: nginx\n", "`image` has no key `tag`; add it"),
        ("image", "image: {tag: v1}\n", "is a map or list"),
        ("tag", "tag: v0\ntag: v1\n", "line 2: `tag` is given twice"),
        ("tag", "tag: v0\n---\ntag: v1\n", "is in two documents"),
        ("tag", "tag: !!int 1\n", "has a YAML tag"),
        ("tag", "tag: |\n  v1\n  v0\n", "cannot be edited in its current layout"),
        ("tag", "", "values.yaml is empty"),
        ("tag", "tag: v1\na: &a [*a]\n", "line 2: an alias refers to the value that contains it"),
        ("tag", "a:\n\ttag: v1\n", "line 2: invalid YAML"),
        ("tag", "a:\u{a0}b\ntag: v1\n", "line 1: invalid YAML: a no-break space"),
        ("tag", "-> other.yaml", "values.yaml is a symlink to other.yaml"),
    ] {
        assert_rejected(try_edit(key, text), expected);
    }
    assert_rejected(yaml::Document::parse(FILE, b"\xff\xfet\0"), "save it as UTF-8");
}

#[test]
fn rejects_files_over_limits() {
    let build_exponential_aliases = |leaf: &str| {
        let level = |n: usize| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9));
        format!("a0: &a0 {leaf}\n{}", (1..30).map(level).collect::<String>())
    };
    let chain: String = (1..200).map(|n| format!("a{n}: &a{n} [*a{}]\n", n - 1)).collect();
    assert_rejected(try_edit("tag", &"#".repeat((8 << 20) + 1)), "larger than 8 MiB");
    assert_rejected(try_edit("tag", &"- ".repeat(200)), "nested more than 128 levels deep");
    assert_rejected(
        try_edit("tag", &format!("a0: &a0 x\n{chain}")),
        "nested more than 128 levels deep",
    );
    assert_rejected(try_edit("tag", &build_exponential_aliases("x")), "with its aliases expanded");
    assert_rejected(
        try_edit("tag", &build_exponential_aliases(&"x".repeat(20_000))),
        "line 4: with its aliases",
    );
}
