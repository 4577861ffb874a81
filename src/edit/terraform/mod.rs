//! Writes `.tf.json` files that pin Terraform modules to a state's commits.

mod schema;
#[cfg(test)]
mod tests;

use serde_json::{Map, Value, json};

pub use self::schema::{check_inputs, get_module_paths};
use super::{
    EditInputs, ValueEdit,
    file_editor::{FileEditor, get_contents},
};
use crate::model::{Artifact, Commit, OperationError, RepoPath, TerraformModule, strip_bom};

/// The key of a comment in Terraform's JSON.
const COMMENT_KEY: &str = "//";
const OWNERSHIP: &str = "Written by towpath. Edit the Environment, not this file. It holds";

pub(super) fn set_modules(
    editor: &mut FileEditor,
    path: &RepoPath,
    modules: &[&TerraformModule],
    inputs: &EditInputs,
) -> Result<(), OperationError> {
    let old_file = get_contents(editor.files, path)?
        .map(|bytes| parse_generated_file(path, bytes))
        .transpose()?;
    let mut new_file = json!({COMMENT_KEY: ""});
    for module in modules {
        let name = module.name.as_str();
        let repo = &module.source.repo;
        let missing_commit_error =
            || inputs.build_missing_artifact_error(format!("a commit of {repo}"), path);
        let commit = inputs.state.find_commit(repo).ok_or_else(missing_commit_error)?;
        let block = build_module_block(module, commit);
        let before = old_file.as_ref().map(|old_file| &old_file["module"][name]);
        for edit in
            build_value_edits(module, commit, before.filter(|block| block.is_object()), &block)
        {
            editor.record_value_edit(edit);
        }
        new_file["module"][name] = block;
        for (outputs, is_sensitive) in [(&module.outputs, false), (&module.sensitive_outputs, true)]
        {
            for output in outputs {
                let block = &mut new_file["output"][format!("{name}_{output}")];
                block["value"] = format!("${{module.{name}.{output}}}").into();
                if is_sensitive {
                    block["sensitive"] = true.into();
                }
            }
        }
    }
    new_file[COMMENT_KEY] = format_ownership_comment(&new_file).into();
    // Compare parsed values, so that a file that was only reformatted is not rewritten.
    if old_file.as_ref() != Some(&new_file) {
        editor.write_file(path.clone(), format!("{new_file:#}\n").into());
    }
    Ok(())
}

/// Ignores a leading byte order mark, which some editors add.
fn parse_json(bytes: &[u8]) -> serde_json::Result<Value> {
    serde_json::from_slice(strip_bom(bytes))
}

/// Lists every generated block, so that a manually added block is detected instead of dropped.
fn format_ownership_comment(file: &Value) -> String {
    let mut blocks = Vec::new();
    for (kind, labelled) in
        file.as_object().into_iter().flatten().filter(|(key, _)| *key != COMMENT_KEY)
    {
        match labelled.as_object() {
            Some(labelled) => blocks.extend(labelled.keys().map(|label| format!("{kind}.{label}"))),
            None => blocks.push(kind.clone()),
        }
    }
    blocks.sort();
    format!("{OWNERSHIP} {}.", blocks.join(", "))
}

/// Fails if the file may contain manually written blocks.
fn parse_generated_file(path: &RepoPath, bytes: &[u8]) -> Result<Value, OperationError> {
    let is_generated =
        |file: &Value| file.is_object() && file[COMMENT_KEY] == format_ownership_comment(file);
    parse_json(bytes).ok().filter(is_generated).ok_or_else(|| {
        OperationError::terminal(format!(
            "{path} has content that towpath did not generate, which would be overwritten; \
             move your own blocks to another file and delete this one, or give the module another `file`"
        ))
    })
}

fn build_module_block(module: &TerraformModule, commit: &Commit) -> Value {
    let mut block = Map::new();
    if let Some(tag) = &commit.tag {
        block.insert(COMMENT_KEY.into(), format!("{tag} ({})", commit.id.as_short()).into());
    }
    block.insert("source".into(), module.source.format_pinned(&commit.id).into());
    if !module.providers.is_empty() {
        block.insert("providers".into(), json!(module.providers));
    }
    block.extend(
        module.inputs.iter().map(|(name, input)| (name.to_string(), escape_templates(&input.0))),
    );
    block.into()
}

/// Terraform evaluates every JSON string as a template, including keys.
fn escape_templates(value: &Value) -> Value {
    let escape = |text: &str| text.replace("${", "$${").replace("%{", "%%{");
    match value {
        Value::String(text) => escape(text).into(),
        Value::Array(items) => items.iter().map(escape_templates).collect(),
        Value::Object(fields) => {
            fields.iter().map(|(k, field)| (escape(k), escape_templates(field))).collect()
        }
        other => other.clone(),
    }
}

/// One edit for `source` and one for the whole block, so that drift in either is detected.
fn build_value_edits(
    module: &TerraformModule,
    commit: &Commit,
    before: Option<&Value>,
    after: &Value,
) -> [ValueEdit; 2] {
    let build_edit = |key: String, format_value: fn(&Value) -> String| ValueEdit {
        file: module.file.clone(),
        key,
        artifact: Artifact::Commit(commit.clone()).get_short_name().to_owned(),
        before: before.map(format_value),
        after: format_value(after),
        version_before: None,
        version_after: None,
    };
    let source = |block: &Value| block["source"].as_str().unwrap_or_default().to_owned();
    let to_sorted_json = |block: &Value| {
        let mut block = block.clone();
        block.sort_all_objects();
        block.to_string()
    };
    let source_edit = ValueEdit {
        version_before: before.and_then(get_pinned_version),
        version_after: get_pinned_version(after),
        ..build_edit(format!("module.{}.source", module.name), source)
    };
    [source_edit, build_edit(format!("module.{}", module.name), to_sorted_json)]
}

/// The tag in the block's comment if that matches the pinned commit, otherwise the short commit ID.
fn get_pinned_version(block: &Value) -> Option<String> {
    let pinned = format!("{:.7}", block["source"].as_str()?.split_once("?ref=")?.1);
    let tag =
        block[COMMENT_KEY].as_str().and_then(|text| text.strip_suffix(&format!(" ({pinned})")));
    Some(tag.map_or(pinned, str::to_owned))
}
