//! Validates a module's inputs against the JSON Schema in the module's directory.

use boon::{CompileError, Compiler, ErrorKind, Schemas, SchemeUrlLoader, ValidationError};
use serde_json::{Value, json};

use crate::{
    edit::file_editor::{get_contents, list_directory},
    model::{Files, OperationError, RepoPath, TerraformModule},
};

const DEFAULT_SCHEMA: &str = "schema.json";
const MAX_SCHEMA_BYTES: usize = 1 << 20;
/// Counted with every `$ref` expanded. Validation time and stack use grow with these limits.
const MAX_VALUES: usize = 100_000;
const MAX_DEPTH: usize = 64;

/// The module's directory and schema file, which [`check_inputs`] needs from the state's commit.
pub fn get_module_paths(module: &TerraformModule) -> Result<[RepoPath; 2], OperationError> {
    let directory = &module.source.directory;
    let schema = directory.join(module.schema.as_ref().map_or(DEFAULT_SCHEMA, RepoPath::as_str));
    Ok([directory.clone(), schema.map_err(|invalid| OperationError::terminal(invalid.0))?])
}

/// The error lists every invalid input.
pub fn check_inputs(module: &TerraformModule, files: &Files) -> Result<(), OperationError> {
    let [directory, path] = get_module_paths(module)?;
    let is_terraform_file = |name: &String| {
        [".tf", ".tf.json", ".tofu"].iter().any(|extension| name.ends_with(extension))
    };
    if !list_directory(files, &directory)?.unwrap_or_default().iter().any(is_terraform_file) {
        return Err(OperationError::terminal(format!(
            "directory `{directory}` contains no .tf file; name the module's directory after // in `source`"
        )));
    }
    let bytes = match get_contents(files, &path)? {
        Some(bytes) => bytes,
        None if module.schema.is_none() => return Ok(()),
        None => {
            return Err(OperationError::terminal(format!("there is no {path}; correct `schema`")));
        }
    };
    let schema_error = |reason: String| {
        OperationError::terminal(format!("{path} {reason}; correct it in the module"))
    };
    if bytes.len() > MAX_SCHEMA_BYTES {
        return Err(schema_error(format!(
            "is larger than the limit of {} MB",
            MAX_SCHEMA_BYTES >> 20
        )));
    }
    let schema =
        super::parse_json(bytes).map_err(|error| schema_error(format!("is not JSON: {error}")))?;
    SchemaVisitor { root: &schema, reference_stack: Vec::new(), value_count: 0 }
        .visit_value(&schema, 0)
        .map_err(schema_error)?;

    let mut compiler = Compiler::new();
    let mut schemas = Schemas::new();
    // With no scheme registered, it reads neither files nor the network.
    compiler.use_loader(Box::new(SchemeUrlLoader::new()));
    let location = "towpath:///schema.json";
    let invalid = |error: CompileError| {
        let detail = format!("{error:#}").replace(location, "");
        let words: Vec<_> = detail.split_whitespace().collect();
        schema_error(format!("is not a valid JSON Schema: {:.500}", words.join(" ")))
    };
    compiler.add_resource(location, schema).map_err(invalid)?;
    let compiled = compiler.compile(location, &mut schemas).map_err(invalid)?;
    schemas.validate(&json!(module.inputs), compiled).map_err(|error| {
        let mut messages = Vec::new();
        collect_errors(&error, &mut messages);
        OperationError::terminal(format!("{}; correct the module's `inputs`", messages.join("; ")))
    })
}

/// Appends the leaf errors to `messages`, each with the path of its input.
fn collect_errors(error: &ValidationError, messages: &mut Vec<String>) {
    let input_path = format!("inputs{}", error.instance_location).replace('/', ".");
    match &error.kind {
        ErrorKind::Required { want } => {
            messages.extend(want.iter().map(|name| format!("it needs {input_path}.{name}")));
        }
        ErrorKind::AdditionalProperties { got } => {
            messages.extend(got.iter().map(|name| format!("it does not take {input_path}.{name}")));
        }
        // Listing each alternative's errors would imply that all alternatives must match.
        ErrorKind::AnyOf | ErrorKind::OneOf(None) => {
            messages.push(format!("{input_path} matches none of the schema's alternatives"));
        }
        kind if error.causes.is_empty() => messages.push(format!("{input_path}: {kind}")),
        _ => error.causes.iter().for_each(|cause| collect_errors(cause, messages)),
    }
}

/// Resolves every `$ref`, to reject external references and to limit the expanded size.
struct SchemaVisitor<'a> {
    root: &'a Value,
    /// The references that are being followed.
    reference_stack: Vec<&'a str>,
    value_count: usize,
}

impl<'a> SchemaVisitor<'a> {
    fn visit_value(&mut self, value: &'a Value, depth: usize) -> Result<(), String> {
        self.value_count += 1;
        if self.value_count > MAX_VALUES || depth > MAX_DEPTH {
            return Err(format!(
                "is over the limit of {MAX_VALUES} values or {MAX_DEPTH} levels, with each $ref expanded"
            ));
        }
        for item in value.as_array().into_iter().flatten() {
            self.visit_value(item, depth + 1)?;
        }
        for (key, field) in value.as_object().into_iter().flatten() {
            match (key.as_str(), field.as_str()) {
                ("$ref" | "$dynamicRef" | "$recursiveRef", Some(reference)) => {
                    self.visit_reference(reference, depth)?
                }
                // A nested `$id` changes the base URI of the references below it.
                ("$id", Some(_)) if !std::ptr::eq(value, self.root) => {
                    return Err("has an $id in a nested schema".to_owned());
                }
                _ => self.visit_value(field, depth + 1)?,
            }
        }
        Ok(())
    }

    fn visit_reference(&mut self, reference: &'a str, depth: usize) -> Result<(), String> {
        let pointer = reference.strip_prefix('#').map(percent_encoding::percent_decode_str);
        let target = pointer.and_then(|pointer| self.root.pointer(&pointer.decode_utf8_lossy()));
        let target = target.ok_or_else(|| {
            let quoted_reference = crate::model::quote_value(reference);
            format!("refers to {quoted_reference}, but only local references are supported, like #/$defs/name")
        })?;
        if !self.reference_stack.contains(&reference) {
            self.reference_stack.push(reference);
            self.visit_value(target, depth + 1)?;
            self.reference_stack.pop();
        }
        Ok(())
    }
}
