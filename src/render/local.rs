//! Renders with programs on this machine, over a temporary copy of the tree.

use std::{env, fs, io, path, path::PathBuf, time::Duration};

use async_trait::async_trait;
use tempfile::TempDir;
use tokio::{process::Command, task::spawn_blocking, time::Instant};

use super::{Output, RenderJob, Renderer, guard, process, process::ProcessError, tree::Tree};
use crate::{
    edit::bookkeeper::{MAX_OUTPUT_BYTES, Tool},
    model::{Files, OperationError, RepoPath},
};

/// The total for all apps of a job.
const JOB_TIMEOUT: Duration = Duration::from_secs(60);
/// Divided among a job's failed apps, so that every app's message fits in one error.
const MAX_MESSAGE_CHARS: usize = 1800;

#[derive(Debug, Clone)]
pub struct LocalRenderer {
    search_directories: Vec<PathBuf>,
}

impl LocalRenderer {
    /// Programs are resolved on `PATH` when a job needs them.
    pub fn from_path_variable() -> Self {
        let search_directories =
            env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
        Self { search_directories }
    }

    pub fn from_directory(directory: impl Into<PathBuf>) -> Self {
        Self { search_directories: vec![directory.into()] }
    }

    fn find_program(&self, name: &str) -> Result<PathBuf, OperationError> {
        let mut candidates = self
            .search_directories
            .iter()
            .filter_map(|directory| path::absolute(directory.join(name)).ok());
        candidates.find(|candidate| candidate.is_file()).ok_or_else(|| {
            OperationError::terminal(format!(
                "{name} is not installed where towpath renders; install it there"
            ))
        })
    }

    fn build_command(
        &self,
        tool: &Tool,
        scratch: &ScratchDirectory,
    ) -> Result<Command, OperationError> {
        let mut command = Command::new(self.find_program(get_program_name(tool))?);
        // Without an isolated `HOME`, Helm would load plugins and settings from outside it.
        command.env_clear().env("HOME", &scratch.home).env("TMPDIR", &scratch.home);
        command.current_dir(&scratch.home);
        // Absolute, so that no path is parsed as a flag, a URL or a chart in a registry.
        let to_absolute_path = |path: &RepoPath| scratch.tree.join(path.as_str());
        match tool {
            Tool::Kustomize { path, enable_helm } => {
                command.arg("build").arg(to_absolute_path(path));
                if *enable_helm {
                    command
                        .args(["--enable-helm", "--helm-command"])
                        .arg(self.find_program("helm")?);
                }
            }
            Tool::Helm { release, chart, values } => {
                command
                    .args(["template", release])
                    .arg(to_absolute_path(chart))
                    .arg("--include-crds");
                for path in values {
                    command.arg("--values").arg(to_absolute_path(path));
                }
            }
            Tool::Ytt { paths } => {
                command.arg("--allow-symlink-destination").arg(&scratch.tree);
                for path in paths {
                    command.arg("--file").arg(to_absolute_path(path));
                }
            }
        }
        Ok(command)
    }

    async fn run_tool(
        &self,
        tool: &Tool,
        scratch: &ScratchDirectory,
        deadline: Instant,
        remaining_bytes: usize,
    ) -> Result<String, OperationError> {
        let name = get_program_name(tool);
        let process_error = match process::run_process(
            self.build_command(tool, scratch)?,
            deadline,
            remaining_bytes,
        )
        .await
        {
            Ok(output) => {
                let build_utf8_error =
                    |_| OperationError::terminal(format!("{name} printed text that is not UTF-8"));
                return String::from_utf8(output).map_err(build_utf8_error);
            }
            Err(process_error) => process_error,
        };
        Err(match process_error {
            ProcessError::Failed(message) => {
                let message = message.replace(&format!("{}/", scratch.tree.display()), "");
                OperationError::terminal(format!("{name} failed: {message}"))
            }
            ProcessError::Timeout => OperationError::terminal(format!(
                "{name} was killed: rendering a branch's apps exceeded the timeout of {:?}",
                JOB_TIMEOUT
            )),
            ProcessError::OutputLimitExceeded => OperationError::terminal(format!(
                "{name} was killed: a branch's manifests exceeded the limit of {} MiB",
                MAX_OUTPUT_BYTES >> 20
            )),
            ProcessError::Io(error) => convert_io_error(&format!("could not run {name}"), &error),
        })
    }
}

#[async_trait]
impl Renderer for LocalRenderer {
    async fn render(
        &self,
        RenderJob { apps, source }: RenderJob,
    ) -> Result<Output, OperationError> {
        let prepared = spawn_blocking(move || prepare_job(apps, &source)).await;
        let (scratch, apps) =
            prepared.map_err(|error| OperationError::transient(error.to_string()))??;
        let deadline = Instant::now() + JOB_TIMEOUT;
        let mut output = Output::default();
        let mut failures = Vec::new();
        let mut remaining_bytes = MAX_OUTPUT_BYTES;
        for (name, check_result) in apps {
            let result = match check_result {
                Ok(tool) => self.run_tool(&tool, &scratch, deadline, remaining_bytes).await,
                Err(error) => Err(error),
            };
            match result {
                Ok(manifests) => {
                    remaining_bytes -= manifests.len();
                    output.manifests.insert(name, manifests);
                }
                Err(error) => failures.push((name, error)),
            }
        }
        if failures.is_empty() { Ok(output) } else { Err(combine_errors(&failures)) }
    }
}

type CheckedApps = Vec<(String, Result<Tool, OperationError>)>;

fn prepare_job(
    apps: Vec<(String, Tool)>,
    source: &Files,
) -> Result<(ScratchDirectory, CheckedApps), OperationError> {
    let tree = Tree::new(source)?;
    let check_app = |(name, tool): (String, Tool)| {
        (name, guard::check_tool_inputs(&tree, &tool).map(|()| tool))
    };
    let scratch = ScratchDirectory::from_tree(&tree)
        .map_err(|e| convert_io_error("could not unpack the tree", &e))?;
    Ok((scratch, apps.into_iter().map(check_app).collect()))
}

fn get_program_name(tool: &Tool) -> &'static str {
    match tool {
        Tool::Kustomize { .. } => "kustomize",
        Tool::Helm { .. } => "helm",
        Tool::Ytt { .. } => "ytt",
    }
}

/// A full disk is transient. A path that the file system rejects is terminal.
fn convert_io_error(context: &str, error: &io::Error) -> OperationError {
    use io::ErrorKind::{AlreadyExists, InvalidFilename, NotADirectory, PermissionDenied};
    let message = format!("{context}: {error}");
    match error.kind() {
        AlreadyExists | InvalidFilename | NotADirectory | PermissionDenied => {
            OperationError::terminal(message)
        }
        _ => OperationError::transient(message),
    }
}

fn combine_errors(failures: &[(String, OperationError)]) -> OperationError {
    let chars_per_app = MAX_MESSAGE_CHARS / failures.len();
    let format_failure = |(name, error): &(String, OperationError)| {
        let line = format!("app {name}: {error}");
        let max_chars = chars_per_app.max(name.len() + 4);
        line.char_indices()
            .nth(max_chars)
            .map_or_else(|| line.clone(), |(end_index, _)| format!("{}…", &line[..end_index]))
    };
    let message = failures.iter().map(format_failure).collect::<Vec<_>>().join("\n");
    let is_transient = failures.iter().all(|(_, error)| error.is_transient());
    if is_transient {
        OperationError::transient(message)
    } else {
        OperationError::terminal(message)
    }
}

/// A temporary directory that is removed on drop.
struct ScratchDirectory {
    tree: PathBuf,
    home: PathBuf,
    _temp_directory: TempDir,
}

impl ScratchDirectory {
    fn from_tree(source: &Tree) -> io::Result<Self> {
        let directory = TempDir::with_prefix("towpath-render-")?;
        let root = directory.path().canonicalize()?;
        let tree = root.join("tree");
        let home = root.join("home");
        fs::create_dir(&tree)?;
        fs::create_dir(&home)?;
        source.write_to(&tree)?;
        Ok(Self { tree, home, _temp_directory: directory })
    }
}
