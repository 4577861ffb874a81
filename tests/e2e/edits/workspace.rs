//! A temporary directory that is both a commit's tree and the real programs' working directory.

use std::{fs, path::Path};

use serde_json::{Value, json};
use tempfile::TempDir;
use towpath::model::{Artifact, Entry, FileChanges, Files, Image, OperationError, State};

pub const API_IMAGE: &str = "localhost:5000/acme/api";
pub const DIGEST: &str = "sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

pub struct Workspace {
    root: TempDir,
    home: TempDir,
}

impl Workspace {
    /// Contents of the form `-> target` create a symlink.
    pub fn with_files(files: &[(&str, &str)]) -> Self {
        let workspace = Self { root: TempDir::new().unwrap(), home: TempDir::new().unwrap() };
        files.iter().for_each(|(name, text)| workspace.write_file(name, text.as_bytes()));
        workspace
    }

    pub fn write_file(&self, name: &str, contents: &[u8]) {
        let path = self.root.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        match contents.strip_prefix(b"-> ") {
            Some(target) => std::os::unix::fs::symlink(str::from_utf8(target).unwrap(), path),
            None => fs::write(path, contents),
        }
        .unwrap();
    }

    pub fn read_file(&self, name: &str) -> Vec<u8> {
        fs::read(self.root.path().join(name)).unwrap()
    }

    pub fn apply_changes(&self, changes: &FileChanges) {
        for (path, change) in changes {
            match change {
                Some(contents) => self.write_file(path.as_str(), contents),
                None => fs::remove_file(self.root.path().join(path.as_str())).unwrap(),
            }
        }
    }

    pub fn read_files(&self) -> Files {
        let mut files = Files::new();
        collect_files(self.root.path(), ".", &mut files);
        files
    }

    /// Runs `command_line`, split at spaces without quoting, and returns its stdout.
    pub async fn run_command(&self, command_line: &str) -> Result<String, OperationError> {
        let mut arguments = command_line.split(' ');
        let mut command = tokio::process::Command::new(arguments.next().unwrap());
        command.args(arguments).current_dir(&self.root).env_clear().env("HOME", self.home.path());
        let output = command.env("PATH", std::env::var_os("PATH").unwrap()).output().await;
        let output = output.unwrap_or_else(|error| panic!("failed to run {command_line}: {error}"));
        if !output.status.success() {
            return Err(OperationError::terminal(String::from_utf8(output.stderr).unwrap()));
        }
        Ok(String::from_utf8(output.stdout).unwrap())
    }
}

fn collect_files(root: &Path, name: &str, files: &mut Files) {
    let path = root.join(name);
    let entry = if let Ok(target) = fs::read_link(&path) {
        Entry::Symlink { target: target.to_str().unwrap().to_owned() }
    } else if let Ok(children) = fs::read_dir(&path) {
        let names: Vec<_> =
            children.map(|child| child.unwrap().file_name().into_string().unwrap()).collect();
        names.iter().for_each(|child| collect_files(root, &format!("{name}/{child}"), files));
        Entry::Directory { names }
    } else {
        Entry::File { contents: fs::read(path).unwrap().into(), executable: false }
    };
    files.insert(name.parse().unwrap(), entry);
}

pub fn build_api_state(tag: &str) -> State {
    let image: Image =
        serde_json::from_value(json!({"repoURL": API_IMAGE, "tag": tag, "digest": DIGEST}))
            .unwrap();
    State::new([Artifact::Image(image)], jiff::Timestamp::UNIX_EPOCH)
}

pub fn build_pod(name: &str, image: &str) -> String {
    format!(
        "apiVersion: v1\nkind: Pod\nmetadata:\n  name: {name}\nspec:\n  containers:\n  - name: main\n    image: {image}\n"
    )
}

pub fn build_chart_yaml(name: &str, version: &str) -> String {
    format!("apiVersion: v2\nname: {name}\nversion: {version}\n")
}

pub fn parse_objects(manifests: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(manifests).unwrap()
}

pub fn extract_images(manifests: &str) -> Vec<String> {
    let get_image =
        |pod: &Value| pod["spec"]["containers"][0]["image"].as_str().unwrap().to_owned();
    parse_objects(manifests).iter().map(get_image).collect()
}
