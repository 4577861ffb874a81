//! Commands that run without a server.

use std::{
    fs::File,
    io::{ErrorKind, Write},
    path::Path,
};

use clap::CommandFactory;
use clap_complete::Shell;
use serde::de::IgnoredAny;
use serde_json::json;

use super::{args::Cli, console::Console, failure::Failure, input, options::FileArgs};
use crate::{
    manifest,
    manifest::admission,
    model::{ManifestFile, Name, Resource},
};

pub const STARTER_PIPELINE: &str = include_str!("starter.yaml");

fn reject_namespace_flag(namespace: Option<&Name>) -> Result<(), Failure> {
    const MESSAGE: &str = "-n does not apply to manifests; set metadata.namespace in them";
    namespace.map_or(Ok(()), |_| Err(Failure::usage(MESSAGE)))
}

pub fn read_files(
    files: &FileArgs,
    namespace: Option<&Name>,
) -> Result<Vec<ManifestFile>, Failure> {
    reject_namespace_flag(namespace)?;
    Ok(input::read_manifest_files(files)?)
}

pub fn validate_manifests(
    files: &FileArgs,
    namespace: Option<&Name>,
    console: &mut Console,
) -> Result<(), Failure> {
    let manifests = manifest::parse(&read_files(files, namespace)?)?;
    let notes = admission::check_manifests(&manifests, &[])?;
    let ids: Vec<_> = manifests.resources().map(Resource::get_id).collect();
    let format_lines = |_: IgnoredAny| ids.iter().map(|id| format!("{id} is valid")).collect();
    console.print_result(&json!({"resources": ids, "notes": notes}), format_lines)?;
    console.print_notes(&notes);
    Ok(())
}

pub fn write_starter_pipeline(
    path: &Path,
    namespace: Option<&Name>,
    console: &mut Console,
) -> Result<(), Failure> {
    reject_namespace_flag(namespace)?;
    let name = path.display().to_string();
    let write_result =
        File::create_new(path).and_then(|mut file| file.write_all(STARTER_PIPELINE.as_bytes()));
    write_result.map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => Failure::failed(format!(
            "{name} already exists; pass another path with `towpath init FILE`"
        )),
        _ => Failure::failed(format!("failed to write {name}: {error}")),
    })?;
    let hint =
        format!("Put your own URLs in it, then `towpath apply -f {name}` and `towpath doctor`");
    console
        .print_result(&json!({"file": name}), |_: IgnoredAny| vec![format!("Wrote {name}"), hint])
}

pub fn print_completions(shell: Shell, console: &mut Console) -> Result<(), Failure> {
    // Buffer the script, because the generator panics on a broken pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "towpath", &mut script);
    console.print(&String::from_utf8_lossy(&script))
}
