//! Runs GraphQL documents against the part of GitHub's schema that concerns Git objects.

use graphql_parser::{
    query as ast,
    query::{Definition, OperationDefinition, Selection, SelectionSet, TypeCondition},
};
use serde_json::{Map, Value, json};

use super::{CallerView, mutation::create_commit_on_branch};
use crate::git::{
    Repo,
    plumbing::{Object, TreeEntry},
};

const MAX_TEXT_BYTES: usize = 512_000;

/// An error's `type` and message.
pub struct GraphqlError(pub Option<&'static str>, pub String);

enum Node {
    Query,
    Mutation,
    Created(Repo, String),
    Repository(Repo),
    Ref(Repo, String),
    Git(Repo, Object),
    Entry(Repo, TreeEntry),
}

enum FieldValue {
    Scalar(Value),
    One(Option<Node>),
    Many(Vec<Node>),
}

pub fn execute_query(view: &CallerView, request: &Value) -> Value {
    let document = match ast::parse_query::<String>(request["query"].as_str().unwrap_or_default()) {
        Ok(document) => document,
        Err(error) => return json!({"errors": [{"message": error.to_string()}]}),
    };
    let (root, selections) = match &document.definitions[0] {
        Definition::Operation(OperationDefinition::Query(query)) => {
            (Node::Query, &query.selection_set)
        }
        Definition::Operation(OperationDefinition::Mutation(mutation)) => {
            (Node::Mutation, &mutation.selection_set)
        }
        _ => unimplemented!("the fake supports only one query or mutation"),
    };
    let mut executor = Executor { view, variables: &request["variables"], errors: Vec::new() };
    let mut response = json!({"data": executor.resolve_selections(&root, selections, &[])});
    if !executor.errors.is_empty() {
        response["errors"] = executor.errors.into();
    }
    response
}

struct Executor<'a> {
    view: &'a CallerView<'a>,
    variables: &'a Value,
    errors: Vec<Value>,
}

impl Executor<'_> {
    fn resolve_selections(
        &mut self,
        node: &Node,
        set: &SelectionSet<String>,
        path: &[&str],
    ) -> Map<String, Value> {
        let mut fields = Map::new();
        for selection in &set.items {
            match selection {
                Selection::Field(field) => {
                    let key = field.alias.as_ref().unwrap_or(&field.name);
                    fields.insert(
                        key.clone(),
                        self.execute_field(node, field, &[path, &[key]].concat()),
                    );
                }
                Selection::InlineFragment(fragment) => {
                    if let (Some(TypeCondition::On(name)), Node::Git(_, object)) =
                        (&fragment.type_condition, node)
                        && name.eq_ignore_ascii_case(&object.kind)
                    {
                        fields.extend(self.resolve_selections(node, &fragment.selection_set, path));
                    }
                }
                Selection::FragmentSpread(_) => {
                    unimplemented!("the fake does not support named fragments")
                }
            }
        }
        fields
    }

    fn execute_field(&mut self, node: &Node, field: &ast::Field<String>, path: &[&str]) -> Value {
        let arguments = field.arguments.iter().map(|(name, value)| match value {
            ast::Value::Variable(variable) => (name.clone(), self.variables[variable].clone()),
            ast::Value::String(text) => (name.clone(), text.as_str().into()),
            _ => unimplemented!("the fake supports only variables and strings as arguments"),
        });
        let resolved = resolve_field(self.view, node, &field.name, &arguments.collect());
        let mut select =
            |node| Value::from(self.resolve_selections(&node, &field.selection_set, path));
        match resolved {
            Ok(FieldValue::Scalar(value)) => value,
            Ok(FieldValue::One(node)) => node.map(select).into(),
            Ok(FieldValue::Many(nodes)) => nodes.into_iter().map(&mut select).collect(),
            Err(GraphqlError(kind, message)) => {
                let mut error = json!({"path": path, "message": message});
                kind.inspect(|&kind| error["type"] = kind.into());
                self.errors.push(error);
                Value::Null
            }
        }
    }
}

pub fn find_repository(view: &CallerView, name: &str) -> Result<Repo, GraphqlError> {
    let message = || format!("Could not resolve to a Repository with the name '{name}'.");
    view.find_repo(name).ok_or_else(|| GraphqlError(Some("NOT_FOUND"), message()))
}

fn resolve_field(
    view: &CallerView,
    node: &Node,
    field: &str,
    arguments: &Value,
) -> Result<FieldValue, GraphqlError> {
    use FieldValue::{Many, One, Scalar};
    let text = |name: &str| arguments[name].as_str().unwrap_or_default();
    let object = |repo: &Repo, name: &str| {
        One(repo.bare.read_object(name).map(|git_object| Node::Git(repo.clone(), git_object)))
    };
    let branch = |repo: &Repo, name: &str| {
        One(repo.bare.get_head(name).map(|head| Node::Ref(repo.clone(), head)))
    };
    Ok(match (node, field) {
        (Node::Query, "repository") => One(Some(Node::Repository(find_repository(
            view,
            &format!("{}/{}", text("owner"), text("name")),
        )?))),
        (Node::Mutation, "createCommitOnBranch") => {
            let (repo, commit) = create_commit_on_branch(view, &arguments["input"])?;
            One(Some(Node::Created(repo, commit)))
        }
        (Node::Repository(repo), "defaultBranchRef") => branch(repo, &repo.get_default_branch()),
        (Node::Repository(repo), "ref") => {
            branch(repo, text("qualifiedName").trim_start_matches("refs/heads/"))
        }
        (Node::Repository(repo), "object") => {
            object(repo, &[text("oid"), text("expression")].concat())
        }
        (Node::Created(repo, id), "commit") | (Node::Ref(repo, id), "target") => object(repo, id),
        (Node::Entry(_, entry), "name") => Scalar(entry.name.as_str().into()),
        (Node::Entry(_, entry), "mode") => Scalar(entry.mode.into()),
        (Node::Entry(_, entry), "oid") => Scalar(entry.id.as_str().into()),
        (Node::Entry(_, entry), "object") if entry.mode == 0o160000 => One(None),
        (Node::Entry(repo, entry), "object") => object(repo, &entry.id),
        (Node::Git(repo, Object { id, kind, data }), _) => match (kind.as_str(), field) {
            (_, "oid") => Scalar(id.as_str().into()),
            ("commit", "tree") => object(repo, &format!("{id}^{{tree}}")),
            ("commit", "file") => {
                let message = format!("Could not resolve file for path '{}'.", text("path"));
                let entry = repo
                    .bare
                    .find_entry(id, text("path"))
                    .ok_or(GraphqlError(Some("NOT_FOUND"), message))?;
                One(Some(Node::Entry(repo.clone(), entry)))
            }
            ("tree", "entries") => Many(
                repo.bare
                    .list_entries(id)
                    .into_iter()
                    .map(|entry| Node::Entry(repo.clone(), entry))
                    .collect(),
            ),
            ("blob", "byteSize") => Scalar(data.len().into()),
            ("blob", "isBinary") => Scalar(data.contains(&0).into()),
            ("blob", "isTruncated") => Scalar((data.len() > MAX_TEXT_BYTES).into()),
            ("blob", "text") if data.contains(&0) => Scalar(Value::Null),
            // GitHub does not guarantee that decoding preserves a BOM or invalid UTF-8.
            ("blob", "text") => {
                let decoded = String::from_utf8_lossy(&data[..data.len().min(MAX_TEXT_BYTES)]);
                Scalar(decoded.trim_start_matches('\u{feff}').into())
            }
            _ => unimplemented!("the fake does not support field {field} on a {kind}"),
        },
        _ => unimplemented!("the fake does not support field {field} on this node"),
    })
}
