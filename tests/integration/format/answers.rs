//! Records the results of commands, and compares a later release's results with them.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::virtual_engine::{VirtualEngine, get_qualified_name};

pub const ANSWERS_FILE: &str = "answers.jsonl";

#[derive(Serialize, Deserialize)]
pub struct RecordedAnswer {
    pub request: Value,
    pub result: Value,
}

pub async fn record_answers(engine: &VirtualEngine<'_>) -> Vec<RecordedAnswer> {
    let mut requests = vec![
        json!({"command": "blocks"}),
        json!({"command": "deliveries"}),
        json!({"command": "audit", "limit": 500}),
    ];
    for kind in ["PromotionPolicy", "Connection", "Receiver", "Group", "Freeze", "Notifier"] {
        requests.push(json!({"command": "list", "kind": kind}));
    }
    for environment in engine.list_resources("Environment").await {
        let qualified_name = get_qualified_name(&environment);
        let (namespace, name) = qualified_name.split_once('/').unwrap();
        requests.extend([
            json!({"command": "get", "kind": "Environment", "namespace": namespace, "name": name}),
            json!({"command": "list", "kind": "Promotion", "namespace": namespace, "environment": name}),
        ]);
    }
    let mut answers = Vec::new();
    for request in requests {
        let result = engine.send_command(request.clone()).await;
        answers.push(RecordedAnswer { request, result });
    }
    answers
}

/// A later release may add fields and reword a `waiting` message. `path` labels a mismatch.
pub fn assert_same_answer(path: &str, actual: &Value, expected: &Value) {
    match (actual, expected) {
        (Value::Object(_), Value::Object(fields)) => {
            for (name, expected) in fields {
                assert_same_answer(&format!("{path}.{name}"), &actual[name], expected);
            }
        }
        (Value::Array(actual), Value::Array(expected)) => {
            assert_eq!(actual.len(), expected.len(), "length of {path}");
            for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
                assert_same_answer(&format!("{path}[{index}]"), actual, expected);
            }
        }
        (Value::String(_), Value::String(_)) if path.ends_with(".waiting") => {}
        _ => assert_eq!(actual, expected, "{path}"),
    }
}
