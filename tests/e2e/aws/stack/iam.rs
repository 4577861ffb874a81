//! Derives the IAM permissions that a request requires, and evaluates the template's policies.

use axum::http::request::Parts;
use regex::Regex;
use serde_json::Value;

use super::{
    ACCOUNT, REGION, format_function_arn,
    template::{Template, to_list, to_text},
};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Permission {
    pub action: String,
    pub resource: String,
    /// The partition keys of a DynamoDB request.
    pub leading_keys: Vec<String>,
}

impl Permission {
    pub fn new(action: &str, resource: impl Into<String>, leading_keys: &[&str]) -> Self {
        let leading_keys = leading_keys.iter().map(|key| key.to_string()).collect();
        Self { action: action.into(), resource: resource.into(), leading_keys }
    }

    /// An unrecognized request maps to an action that no policy grants.
    pub fn from_request(service: &str, request: &Parts, body: &[u8]) -> Vec<Self> {
        let target = request.headers.get("x-amz-target").map(|target| target.to_str().unwrap());
        let operation = target.and_then(|target| target.rsplit('.').next());
        let json: Value =
            operation.and_then(|_| serde_json::from_slice(body).ok()).unwrap_or_default();
        let path = request.uri.path();
        let get_field = |name: &str| to_text(&json[name]);
        let function_name = path.strip_prefix("/2015-03-31/functions/");
        let function_name = function_name.and_then(|rest| rest.strip_suffix("/invocations"));
        let (action, resource) =
            match (service, operation.unwrap_or(request.method.as_str()), function_name) {
                ("dynamodb", operation, _) => return list_dynamodb_permissions(operation, &json),
                ("sqs", "SendMessageBatch", _) => (
                    "SendMessage",
                    format_arn("sqs", get_field("QueueUrl").rsplit('/').next().unwrap()),
                ),
                // Secrets Manager adds six characters to a name.
                ("secretsmanager", action, _) => (
                    action,
                    format_arn(service, &format!("secret:{}-a1B2c3", get_field("SecretId"))),
                ),
                ("ssm", action, _) => {
                    (action, format_arn(service, &format!("parameter{}", get_field("Name"))))
                }
                ("s3", "PUT", _) => ("PutObject", format!("arn:aws:s3:::{}", &path[1..])),
                ("s3", "GET", _) => ("GetObject", format!("arn:aws:s3:::{}", &path[1..])),
                ("s3", "DELETE", _) => ("DeleteObject", format!("arn:aws:s3:::{}", &path[1..])),
                ("lambda", "POST", Some(name)) => ("InvokeFunction", format_function_arn(name)),
                (_, other, _) => (other, path.to_owned()),
            };
        vec![Self::new(&format!("{service}:{action}"), resource, &[])]
    }
}

pub fn format_arn(service: &str, resource: &str) -> String {
    format!("arn:aws:{service}:{REGION}:{ACCOUNT}:{resource}")
}

fn list_dynamodb_permissions(operation: &str, request: &Value) -> Vec<Permission> {
    let build_permission = |action: &str, table: &str, keys: &[&str]| {
        Permission::new(
            &format!("dynamodb:{action}"),
            format_arn("dynamodb", &format!("table/{table}")),
            keys,
        )
    };
    let build_item_permission = |action: &str, request: &Value| {
        let pointers = ["/Key/pk/S", "/Item/pk/S", "/ExpressionAttributeValues/:pk/S"];
        let key = pointers.iter().find_map(|pointer| request.pointer(pointer)?.as_str());
        let table = to_text(&request["TableName"]);
        match request["IndexName"].as_str() {
            Some(index) => build_permission(action, &format!("{table}/index/{index}"), &[]),
            None => build_permission(action, &table, &[key.unwrap_or("*")]),
        }
    };
    match operation {
        "TransactWriteItems" => (to_list(&request["TransactItems"]).iter())
            .flat_map(|item| item.as_object().unwrap())
            .map(|(kind, request)| build_item_permission(&format!("{kind}Item"), request))
            .collect(),
        "BatchGetItem" => (request["RequestItems"].as_object().unwrap().iter())
            .map(|(table, table_request)| {
                let keys = table_request["Keys"].as_array().unwrap().iter();
                let keys: Vec<_> = keys.filter_map(|key| key["pk"]["S"].as_str()).collect();
                build_permission(operation, table, &keys)
            })
            .collect(),
        _ => vec![build_item_permission(operation, request)],
    }
}

#[derive(Clone)]
struct Statement {
    is_allow: bool,
    actions: Vec<String>,
    resources: Regex,
    /// Whether all (`true`) or any (`false`) of a request's keys must match, and the pattern.
    key_condition: Option<(bool, Regex)>,
}

#[derive(Clone, Default)]
pub struct Policy(Vec<Statement>);

fn compile_wildcards(patterns: &Value) -> Regex {
    let pattern = |pattern: &Value| regex::escape(&to_text(pattern)).replace(r"\*", ".*");
    let patterns: Vec<String> = to_list(patterns).iter().map(pattern).collect();
    Regex::new(&format!("^(?:{})$", patterns.join("|"))).unwrap()
}

impl Policy {
    /// `id` is the logical ID of a role or a managed policy.
    pub fn from_template(template: &Template, id: &str) -> Self {
        let properties = template.get_properties(id);
        let managed = to_list(&properties["ManagedPolicyArns"]);
        let managed = managed.iter().map(|id| template.get_properties(&to_text(id)));
        let policies = managed.chain(to_list(&properties["Policies"])).chain([properties.clone()]);
        let statements =
            policies.flat_map(|policy| to_list(&policy["PolicyDocument"]["Statement"]));
        let parse_statement = |statement: Value| {
            let conditions = statement["Condition"].as_object().into_iter().flatten();
            let mut conditions = conditions.map(|(operator, key_condition)| {
                let patterns = key_condition
                    .get("dynamodb:LeadingKeys")
                    .expect("the condition key is dynamodb:LeadingKeys");
                match operator.as_str() {
                    "ForAllValues:StringLike" => (true, compile_wildcards(patterns)),
                    "ForAnyValue:StringLike" => (false, compile_wildcards(patterns)),
                    other => panic!("unsupported condition operator {other}"),
                }
            });
            let key_condition = conditions.next();
            assert!(conditions.next().is_none(), "multiple conditions are unsupported");
            Statement {
                is_allow: statement["Effect"] == "Allow",
                actions: to_list(&statement["Action"]).iter().map(to_text).collect(),
                resources: compile_wildcards(&statement["Resource"]),
                key_condition,
            }
        };
        Self(statements.map(parse_statement).collect())
    }

    pub fn is_allowed(&self, permission: &Permission) -> bool {
        let applies = |statement: &&Statement| {
            let mut keys = permission.leading_keys.iter();
            statement.actions.contains(&permission.action)
                && statement.resources.is_match(&permission.resource)
                && match &statement.key_condition {
                    Some((true, pattern)) => keys.all(|key| pattern.is_match(key)),
                    Some((false, pattern)) => keys.any(|key| pattern.is_match(key)),
                    None => true,
                }
        };
        let effects = self.0.iter().filter(applies).map(|statement| statement.is_allow);
        effects.reduce(|a, b| a && b).unwrap_or(false)
    }

    pub fn list_granted_actions(&self) -> impl Iterator<Item = &str> {
        self.0
            .iter()
            .filter(|statement| statement.is_allow)
            .flat_map(|statement| &statement.actions)
            .map(String::as_str)
    }
}
