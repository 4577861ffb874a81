use jiff::Timestamp;

use super::*;
use crate::{
    edit::tests::{
        FILE_ENCODINGS, assert_rejected, build_files, get_file_text, parse_repo_path, run_promotion,
    },
    model::{Entry, Files, PinMode, State},
};

const SOURCE: &str = "git::https://git.example/acme/modules.git//db";
const FILE: &str = "prod/db.tf.json";

fn build_module(fields: Value) -> Value {
    let mut module = json!({"name": "db", "source": SOURCE, "file": FILE});
    module.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    module
}

fn pin_module(files: &mut Files, fields: Value) -> Result<crate::edit::EditResult, OperationError> {
    let commit = json!({"repoURL": "https://git.example/acme/modules", "id": "a".repeat(40), "tag": "v1.0.0"});
    let state = State::new(
        [Artifact::Commit(serde_json::from_value(commit).unwrap())],
        Timestamp::UNIX_EPOCH,
    );
    run_promotion(
        files,
        &json!({"terraform": {"modules": [build_module(fields)]}}),
        &state,
        PinMode::Digest,
    )
}

#[test]
fn generated_file_pins_commit_and_escapes_inputs() {
    let mut files = Files::new();
    let inputs = json!({"size": 3, "note": "${file(\"/etc/passwd\")} %{if} $${a} $ {", "by": {"${k}": [null, true]}});
    let fields = json!({"inputs": inputs, "outputs": ["host"], "sensitiveOutputs": ["key"], "providers": {"aws": "aws.eu"}});
    pin_module(&mut files, fields).unwrap();
    let expected = json!({
        "//": format!("{OWNERSHIP} module.db, output.db_host, output.db_key."),
        "module": {"db": {
            "//": "v1.0.0 (aaaaaaa)",
            "source": format!("{SOURCE}?ref={}", "a".repeat(40)),
            "providers": {"aws": "aws.eu"},
            "by": {"$${k}": [null, true]},
            "note": "$${file(\"/etc/passwd\")} %%{if} $$${a} $ {",
            "size": 3,
        }},
        "output": {"db_host": {"value": "${module.db.host}"}, "db_key": {"value": "${module.db.key}", "sensitive": true}},
    });
    assert_eq!(get_file_text(&files, FILE), format!("{expected:#}\n"));
}

#[test]
fn overwrites_only_generated_files() {
    let mut files = Files::new();
    pin_module(&mut files, json!({})).unwrap();
    let generated = get_file_text(&files, FILE);
    for encode in FILE_ENCODINGS {
        assert_eq!(
            pin_module(&mut build_files(&[(FILE, &encode(&generated))]), json!({}))
                .unwrap()
                .changes
                .len(),
            0
        );
    }
    for foreign in [
        r#"{"module": {"db": {}}}"#,
        "not JSON",
        &generated.replacen('{', r#"{"locals": {"a": 1},"#, 1),
        &generated.replacen("\"db\": {", r#""mine": {}, "db": {"#, 1),
    ] {
        assert_rejected(
            pin_module(&mut build_files(&[(FILE, foreign)]), json!({})),
            "towpath did not generate",
        );
    }
}

fn validate_inputs(schema: Option<&str>, fields: Value) -> Result<(), OperationError> {
    let mut files = build_files(schema.map(|text| ("db/schema.json", text)).as_slice());
    files.insert(parse_repo_path("db"), Entry::Directory { names: vec!["main.tf".into()] });
    check_inputs(&serde_json::from_value(build_module(fields)).unwrap(), &files)
}

#[test]
fn reports_every_invalid_input() {
    let schema = json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "required": ["backup_days"],
        "additionalProperties": false,
        "properties": {"backup_days": {}, "disks": {"items": {"$ref": "#/definitions/disk"}}},
        "definitions": {"disk": {"properties": {"size": {"type": "integer"}, "copy": {"$ref": "#/definitions/disk"}}}},
    });
    for encode in FILE_ENCODINGS {
        let schema = encode(&format!("{schema:#}\n"));
        let validate_invalid = || {
            validate_inputs(
                Some(&schema),
                json!({"inputs": {"disks": [{"size": "big"}], "zone": "a"}}),
            )
        };
        assert_rejected(validate_invalid(), "it needs inputs.backup_days");
        assert_rejected(validate_invalid(), "it does not take inputs.zone");
        assert_rejected(validate_invalid(), "inputs.disks.0.size: want integer, but got string");
        assert_eq!(validate_inputs(Some(&schema), json!({"inputs": {"backup_days": 1}})), Ok(()));
    }
}

#[test]
fn rejects_external_refs_and_oversized_schemas() {
    let exponential_defs = (0..40).map(|n| {
        let next = json!({"$ref": format!("#/$defs/d{}", n + 1)});
        (format!("d{n}"), json!({"allOf": [next, next]}))
    });
    let exponential_defs: Value = exponential_defs.chain([("d40".to_owned(), json!({}))]).collect();
    for (schema, expected) in [
        (json!({"$ref": "https://schemas.invalid/a.json"}), "only local references"),
        (json!({"properties": {"a": {"$ref": "file:///etc/passwd"}}}), "only local references"),
        (json!({"$ref": "other.json#/a"}), "only local references"),
        (json!({"$schema": "file:///etc/passwd"}), "not a valid JSON Schema"),
        (json!({"type": "whole"}), "not a valid JSON Schema"),
        (json!({"pattern": "("}), "not a valid JSON Schema"),
        (json!({"$ref": "#"}), "reference cycle"),
        (json!({"$ref": "#/$defs/d0", "$defs": exponential_defs}), "over the limit"),
        (json!({"title": "x".repeat(1 << 20)}), "larger than the limit"),
    ] {
        assert_rejected(validate_inputs(Some(&schema.to_string()), json!({})), expected);
    }
    assert_rejected(validate_inputs(Some("{"), json!({})), "db/schema.json is not JSON");
    assert_rejected(
        validate_inputs(None, json!({"schema": "schema.json"})),
        "there is no db/schema.json",
    );
    assert_rejected(
        validate_inputs(None, json!({"source": format!("{SOURCE}x")})),
        "`dbx` contains no .tf file",
    );
    assert_eq!(validate_inputs(None, json!({})), Ok(()));
    let recursive =
        json!({"$id": "https://schemas.invalid/db", "properties": {"copy": {"$ref": "#"}}});
    assert_eq!(validate_inputs(Some(&recursive.to_string()), json!({})), Ok(()));
}
