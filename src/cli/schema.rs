//! JSON Schema of manifests, derived from the types that `apply` deserializes.

use schemars::{
    JsonSchema, Schema, SchemaGenerator,
    generate::SchemaSettings,
    transform::{RecursiveTransform, RemoveRefSiblings, Transform},
};
use serde_json::{Value, json};

use crate::model::{
    API_VERSION, Connection, Environment, Freeze, Group, Kind, Notifier, PromotionPolicy,
    PromotionRequest, Receiver,
};

type SchemaFn = fn(&mut SchemaGenerator) -> Schema;

const KINDS: [(Kind, SchemaFn); 8] = [
    (Kind::Environment, Environment::json_schema),
    (Kind::PromotionPolicy, PromotionPolicy::json_schema),
    (Kind::Promotion, PromotionRequest::json_schema),
    (Kind::Connection, Connection::json_schema),
    (Kind::Receiver, Receiver::json_schema),
    (Kind::Group, Group::json_schema),
    (Kind::Freeze, Freeze::json_schema),
    (Kind::Notifier, Notifier::json_schema),
];

/// Generates the schema of one document of `kind_filter`, or of any kind for `None`. Uses draft 7,
/// which has the widest editor support.
pub fn generate_schema(kind_filter: Option<Kind>) -> Value {
    let mut generator = SchemaSettings::draft07().into_generator();
    let selected = KINDS
        .into_iter()
        .filter(|(kind, _)| kind_filter.is_none_or(|kind_filter| kind_filter == *kind));
    let documents: Vec<Value> = selected
        .map(|(kind, build_schema)| add_envelope(kind, build_schema(&mut generator)))
        .collect();
    let mut schema = schemars::json_schema!({
        "$schema": generator.settings().meta_schema.clone(),
        "title": "towpath manifest",
        "oneOf": documents,
        "definitions": generator.take_definitions(false),
    });
    RecursiveTransform(reject_unknown_fields).transform(&mut schema);
    RecursiveTransform(reject_null_fields).transform(&mut schema);
    RemoveRefSiblings::default().transform(&mut schema);
    schema.to_value()
}

fn add_envelope(kind: Kind, body: Schema) -> Value {
    let mut document = body.to_value();
    document["title"] = json!(kind);
    document["properties"]["apiVersion"] =
        json!({"enum": [API_VERSION, "kargo.akuity.io/v1alpha1"]});
    document["properties"]["kind"] = json!({"const": kind});
    let required = document["required"].as_array_mut().expect("metadata is required");
    required.extend([json!("apiVersion"), json!("kind")]);
    document
}

/// Matches `apply`, including for types whose unknown fields only the manifest decoder rejects.
fn reject_unknown_fields(schema: &mut Schema) {
    if schema.get("properties").is_some() {
        schema.insert("additionalProperties".into(), false.into());
    }
}

/// Matches `apply`: an optional field may be absent, but not null.
fn reject_null_fields(schema: &mut Schema) {
    if let Some(Value::Array(alternatives)) = schema.get_mut("anyOf") {
        alternatives.retain(|alternative| alternative["type"] != "null");
    }
    if let Some(Value::Array(types)) = schema.get_mut("type") {
        types.retain(|name| name != "null");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::offline::STARTER_PIPELINE;

    /// Minimal validator for the keywords that the schema uses. Panics on any other keyword.
    fn matches_schema(root: &Value, schema: &Value, value: &Value) -> bool {
        let Some(keywords) = schema.as_object() else { return *schema == true };
        let count_matches = |subschemas: &Value| {
            subschemas
                .as_array()
                .unwrap()
                .iter()
                .filter(|subschema| matches_schema(root, subschema, value))
                .count()
        };
        let fields = || value.as_object().into_iter().flatten();
        let is_of_type = |name: &Value| match name.as_str().unwrap() {
            "object" => value.is_object(),
            "array" => value.is_array(),
            "string" => value.is_string(),
            "boolean" => value.is_boolean(),
            "integer" => value.is_i64(),
            _ => value.is_null(),
        };
        keywords.iter().all(|(keyword, rule)| match keyword.as_str() {
            "$ref" => {
                matches_schema(root, root.pointer(&rule.as_str().unwrap()[1..]).unwrap(), value)
            }
            "allOf" => count_matches(rule) == rule.as_array().unwrap().len(),
            "anyOf" => count_matches(rule) > 0,
            "oneOf" => count_matches(rule) == 1,
            "const" => value == rule,
            "enum" => rule.as_array().unwrap().contains(value),
            "type" => rule
                .as_array()
                .map_or_else(|| is_of_type(rule), |types| types.iter().any(is_of_type)),
            "items" => {
                value.as_array().into_iter().flatten().all(|item| matches_schema(root, rule, item))
            }
            "required" => rule
                .as_array()
                .unwrap()
                .iter()
                .all(|key| value.get(key.as_str().unwrap()).is_some()),
            "properties" => fields().all(|(key, field)| {
                rule.get(key).is_none_or(|subschema| matches_schema(root, subschema, field))
            }),
            "additionalProperties" => fields().all(|(key, field)| {
                schema["properties"].get(key).is_some() || matches_schema(root, rule, field)
            }),
            "minimum" => value.as_i64() >= rule.as_i64(),
            "maximum" => value.as_i64() <= rule.as_i64(),
            "$schema" | "definitions" | "title" | "description" | "default" | "format" => true,
            other => panic!("unknown keyword {other}"),
        })
    }

    fn parse_documents(text: &str) -> Vec<Value> {
        text.split("\n---\n").map(|document| serde_saphyr::from_str(document).unwrap()).collect()
    }

    #[test]
    fn schema_accepts_examples_starter_and_docs() {
        let files = [
            include_str!("../../examples/quickstart/pipeline.yaml"),
            include_str!("../../examples/quickstart/connections.yaml"),
            include_str!("../../examples/wait-for/pipeline.yaml"),
            include_str!("../../examples/preflight/pipeline.yaml"),
            include_str!("../../examples/prereqs-instances/pipeline.yaml"),
            include_str!("../../examples/terraform/pipeline.yaml"),
            STARTER_PIPELINE,
        ];
        let doc_manifests = crate::cli::tests::extract_doc_manifests();
        let schema = generate_schema(None);
        for document in files.into_iter().chain(doc_manifests).flat_map(parse_documents) {
            assert!(matches_schema(&schema, &schema, &document), "{document}");
            for (kind, _) in KINDS {
                let kind_schema = generate_schema(Some(kind));
                assert_eq!(
                    matches_schema(&kind_schema, &kind_schema, &document),
                    document["kind"] == json!(kind)
                );
            }
        }
    }

    #[test]
    fn schema_rejects_unknown_fields_and_invalid_values() {
        let schema = generate_schema(None);
        let environment = parse_documents(STARTER_PIPELINE).remove(0);
        for (pointer, field, value) in [
            ("", "specs", json!({})),
            ("", "apiVersion", json!("v1")),
            ("/metadata", "lables", json!({})),
            ("/spec/subscriptions/repos/images/0", "semver", json!("^1")),
            ("/spec/subscriptions/repos/images/0", "updateStrategy", json!("Newest")),
            ("/spec/promotionMechanisms", "pinDigests", json!("yes")),
            ("/spec", "preflight", Value::Null),
            ("/spec/promotionMechanisms", "pinDigests", Value::Null),
            ("/spec/subscriptions/repos/images/0", "allowTags", Value::Null),
        ] {
            let mut document = environment.clone();
            document.pointer_mut(pointer).unwrap()[field] = value;
            assert!(!matches_schema(&schema, &schema, &document), "{field}");
        }
        let mut in_default_namespace = environment;
        in_default_namespace["metadata"] = json!({"name": "test"});
        assert!(matches_schema(&schema, &schema, &in_default_namespace));
    }

    #[test]
    fn schema_accepts_unquoted_expected_values() {
        let schema = generate_schema(None);
        let mut environment = parse_documents(STARTER_PIPELINE).remove(0);
        environment["spec"]["verification"] = json!({"waitFor": [{
            "appName": "test", "apiVersion": "v1", "kind": "Pod", "name": "api",
            "conditions": [{"type": "Ready", "status": true}],
            "fields": {"status.replicas": 3, "status.ready": true, "status.phase": "Running"},
        }]});
        assert!(matches_schema(&schema, &schema, &environment));
    }
}
