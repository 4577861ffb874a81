//! Validates the Terraform modules of one `gitRepoUpdates` entry.

use std::collections::HashSet;

use super::{ResourceReport, enumerate_with_paths};
use crate::{edit::terraform::get_module_paths, model::TerraformUpdate};

/// The `module` block arguments that Terraform reserves.
const RESERVED_ARGUMENTS: [&str; 8] =
    ["count", "depends_on", "for_each", "lifecycle", "locals", "providers", "source", "version"];

pub(super) fn check_modules(field: &str, terraform: &TerraformUpdate, report: &mut ResourceReport) {
    if terraform.modules.is_empty() {
        report.add_problem(format!("{field}.modules"), "is empty; name at least one module");
    }
    for (field, module) in enumerate_with_paths(format!("{field}.modules"), &terraform.modules) {
        let name = module.file.as_str().rsplit('/').next().unwrap_or_default();
        let stem = name.strip_suffix(".tf.json").filter(|_| !name.starts_with('.'));
        if stem.is_none() {
            report.add_problem(
                format!("{field}.file"),
                "must be a name that Terraform reads, like db.tf.json",
            );
        }
        let is_json =
            get_module_paths(module).is_ok_and(|[_, path]| path.as_str().ends_with(".json"));
        if !is_json {
            report.add_problem(
                format!("{field}.schema"),
                "must be a JSON file in the module, like schema.json",
            );
        }
        for name in module.inputs.keys().filter(|name| RESERVED_ARGUMENTS.contains(&name.as_str()))
        {
            report.add_problem(
                format!("{field}.inputs.{name}"),
                "is a reserved Terraform argument, not an input; remove it",
            );
        }
        let mut unique_outputs = HashSet::new();
        let mut outputs = module.outputs.iter().chain(&module.sensitive_outputs);
        if let Some(name) = outputs.find(|name| !unique_outputs.insert(*name)) {
            report.add_problem(
                format!("{field}.outputs"),
                format!("lists output {name} twice; keep one"),
            );
        }
    }
}
