//! Parses the template and evaluates its CloudFormation intrinsic functions.

use std::collections::HashMap;

use regex::{Captures, Regex};
use serde_json::{Value, json};
use serde_saphyr::granit_parser::{Event, Parser, ScalarKind};

use super::{ACCOUNT, REGION, STACK};

pub const TEMPLATE_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/infra/template.yaml");

pub struct Template {
    pub json: Value,
    /// Parameter values and attributes of created resources, such as `Table` and `Table.Arn`.
    pub values: HashMap<String, Value>,
}

pub fn to_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// The template may give one value where a list is allowed.
pub fn to_list(value: &Value) -> Vec<Value> {
    match value {
        Value::Array(items) => items.clone(),
        Value::Null => Vec::new(),
        item => vec![item.clone()],
    }
}

/// Parses the next node, expanding tags such as `!Ref`. Returns `None` at the end of a collection.
fn parse_node<'a>(events: &mut impl Iterator<Item = Event<'a>>) -> Option<Value> {
    let event = events.find(|event| {
        event.is_node() || matches!(event, Event::SequenceEnd { .. } | Event::MappingEnd { .. })
    })?;
    let value = match &event {
        Event::Scalar { value, style, .. } if style.kind() == ScalarKind::Plain => {
            serde_json::from_str(value).unwrap_or_else(|_| json!(value))
        }
        Event::Scalar { value, .. } => json!(value),
        Event::SequenceStart { .. } => std::iter::from_fn(|| parse_node(events)).collect(),
        Event::MappingStart { .. } => {
            std::iter::from_fn(|| Some((to_text(&parse_node(events)?), parse_node(events)?)))
                .collect()
        }
        _ => return None,
    };
    Some(match event.tag().map(|tag| tag.suffix()) {
        None => value,
        Some("Ref") => json!({"Ref": value}),
        Some("GetAtt") => json!({"Fn::GetAtt": to_text(&value).split('.').collect::<Vec<_>>()}),
        Some(function) => json!({format!("Fn::{function}"): value}),
    })
}

impl Template {
    pub fn load(parameters: &[(&str, &str)]) -> Self {
        let yaml = std::fs::read_to_string(TEMPLATE_PATH).unwrap();
        let json =
            parse_node(&mut Parser::new_from_str(&yaml).map(|event| event.unwrap().0)).unwrap();
        let mut values = HashMap::from([
            ("AWS::AccountId".into(), json!(ACCOUNT)),
            ("AWS::NoValue".into(), Value::Null),
            ("AWS::Partition".into(), json!("aws")),
            ("AWS::Region".into(), json!(REGION)),
            ("AWS::StackId".into(), json!(STACK)),
            ("AWS::StackName".into(), json!(STACK)),
        ]);
        for (name, declared) in json["Parameters"].as_object().unwrap() {
            let argument = parameters.iter().find(|(argument, _)| argument == name);
            let value =
                argument.map_or_else(|| to_text(&declared["Default"]), |(_, v)| v.to_string());
            let is_list = declared["Type"] == "CommaDelimitedList";
            values.insert(
                name.clone(),
                if is_list { value.split(',').collect() } else { json!(value) },
            );
        }
        Self { json, values }
    }

    pub fn list_resource_ids(&self, resource_type: &str) -> Vec<String> {
        let resources = self.json["Resources"].as_object().unwrap().iter();
        resources
            .filter(|(_, resource)| resource["Type"] == resource_type)
            .map(|(id, _)| id.clone())
            .collect()
    }

    /// Returns the evaluated properties of `id`. A function's properties are merged over `Globals`.
    pub fn get_properties(&self, id: &str) -> Value {
        fn merge_values(base: &mut Value, overlay: Value) {
            match (base, overlay) {
                (Value::Object(base), Value::Object(overlay)) => {
                    overlay.into_iter().for_each(|(key, overlay)| {
                        merge_values(base.entry(key).or_insert(Value::Null), overlay)
                    });
                }
                (base, overlay) => *base = overlay,
            }
        }
        let resource = &self.json["Resources"][id];
        let mut properties = match resource["Type"].as_str().expect(id) {
            "AWS::Serverless::Function" => self.evaluate_node(&self.json["Globals"]["Function"]),
            _ => Value::Null,
        };
        merge_values(&mut properties, self.evaluate_node(&resource["Properties"]));
        properties
    }

    pub fn get_output(&self, name: &str) -> String {
        to_text(&self.evaluate_node(&self.json["Outputs"][name]["Value"]))
    }

    /// A resource that moto does not create resolves to its logical ID: `ApiRole.Arn` is `ApiRole`.
    pub fn resolve_reference(&self, name: &str) -> Value {
        if let Some(value) = self.values.get(name) {
            return value.clone();
        }
        let (id, attribute) = name.split_once('.').unwrap_or((name, ""));
        let resource = self.json["Resources"].get(id).expect(name);
        if resource["Type"] != "AWS::Serverless::Function" {
            return json!(id);
        }
        let name = to_text(&self.evaluate_node(&resource["Properties"]["FunctionName"]));
        json!(if attribute.is_empty() { name } else { super::format_function_arn(&name) })
    }

    fn evaluate_node(&self, node: &Value) -> Value {
        let fields = match node {
            Value::Object(fields) => fields,
            Value::Array(items) => {
                return items
                    .iter()
                    .map(|item| self.evaluate_node(item))
                    .filter(|item| !item.is_null())
                    .collect();
            }
            scalar => return scalar.clone(),
        };
        let Some((function, arguments)) =
            fields.iter().find(|(key, _)| *key == "Ref" || key.starts_with("Fn::"))
        else {
            return fields
                .iter()
                .map(|(key, value)| (key.clone(), self.evaluate_node(value)))
                .collect();
        };
        let evaluate_argument = |index: usize| self.evaluate_node(&arguments[index]);
        match function.as_str() {
            "Ref" => self.resolve_reference(&to_text(arguments)),
            "Fn::GetAtt" => self.resolve_reference(&format!(
                "{}.{}",
                to_text(&arguments[0]),
                to_text(&arguments[1])
            )),
            "Fn::Sub" => {
                let substitute =
                    |captures: &Captures| to_text(&self.resolve_reference(&captures[1]));
                json!(
                    Regex::new(r"\$\{(.+?)\}")
                        .unwrap()
                        .replace_all(&to_text(arguments), substitute)
                )
            }
            "Fn::If" => {
                let is_true =
                    self.evaluate_node(&self.json["Conditions"][to_text(&arguments[0])]) == true;
                evaluate_argument(if is_true { 1 } else { 2 })
            }
            "Fn::Not" => json!(evaluate_argument(0) == false),
            "Fn::Equals" => json!(evaluate_argument(0) == evaluate_argument(1)),
            "Fn::Join" => {
                json!(
                    to_list(&evaluate_argument(1))
                        .iter()
                        .map(to_text)
                        .collect::<Vec<_>>()
                        .join(&to_text(&arguments[0]))
                )
            }
            other => panic!("unsupported intrinsic function {other}"),
        }
    }
}
