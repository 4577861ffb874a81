//! Runs real `git` on a bare repository, isolated from the user's configuration.
//!
//! Simulations call this very often, so refs are read as files and objects through one long-lived
//! `git cat-file`. Nothing here ever packs refs.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    path::{Path, PathBuf},
    process::{Child, ChildStdout, Command, Stdio},
    sync::Mutex,
};

const CONFIG: &str = "[core]\nbare = true\nfsync = none\nfilesRefLockTimeout = 60000\n\
    [gc]\nauto = 0\n[maintenance]\nauto = false\n\
    [http]\nreceivepack = true\n[receive]\nautogc = false\nfsckObjects = true\n";
const TEST_USER: [&str; 2] = ["Test User", "test@example.com"];
pub(crate) const ZERO_OID: &str = "0000000000000000000000000000000000000000";

/// A commit's change to one path.
#[derive(Debug, Clone)]
pub enum Change {
    File(Vec<u8>),
    Executable(Vec<u8>),
    Symlink(String),
    /// The commit ID that the submodule points to.
    Submodule(String),
    Delete,
}

pub(crate) struct Object {
    pub id: String,
    pub kind: String,
    pub data: Vec<u8>,
}

pub(crate) struct TreeEntry {
    pub name: String,
    pub mode: u32,
    pub id: String,
}

pub(crate) fn build_git_command() -> Command {
    let mut git = Command::new("git");
    git.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    git.env("GIT_CONFIG_NOSYSTEM", "1").env("GIT_CONFIG_GLOBAL", "/dev/null");
    git.envs(["GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL"].into_iter().zip(TEST_USER));
    git.envs(["GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL"].into_iter().zip(TEST_USER));
    git.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    git
}

pub(crate) fn run_with_stdin(command: &mut Command, input: &[u8]) -> std::process::Output {
    let mut child = command.spawn().expect("failed to run git");
    let mut stdin = child.stdin.take().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    })
}

/// Returns stdout on success, and stderr on failure.
fn run_command(command: &mut Command, input: &[u8]) -> Result<String, String> {
    let output = run_with_stdin(command, input);
    let text = |bytes| String::from_utf8_lossy(bytes).trim_end().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

pub(crate) struct BareRepo {
    pub path: PathBuf,
    reader: Mutex<Option<(Child, BufReader<ChildStdout>)>>,
}

impl BareRepo {
    pub fn create(path: &Path) -> Self {
        for directory in ["objects", "refs/heads", "hooks"] {
            fs::create_dir_all(path.join(directory)).unwrap();
        }
        fs::write(path.join("HEAD"), "ref: refs/heads/main\n").unwrap();
        fs::write(path.join("config"), CONFIG).unwrap();
        Self { path: path.to_owned(), reader: Mutex::default() }
    }

    fn build_command(&self, arguments: &[&str]) -> Command {
        let mut git = build_git_command();
        git.env("GIT_DIR", &self.path).args(arguments);
        git
    }

    pub fn run_git(&self, arguments: &[&str], input: &[u8]) -> Result<String, String> {
        run_command(&mut self.build_command(arguments), input)
    }

    /// Runs `steps` on one temporary index, and returns the resulting tree ID.
    pub fn build_tree(&self, steps: &[(&[&str], &[u8])]) -> Result<String, String> {
        let directory = tempfile::tempdir_in(&self.path).unwrap();
        let run_step = |arguments, input| {
            run_command(
                self.build_command(arguments).env("GIT_INDEX_FILE", directory.path().join("index")),
                input,
            )
        };
        steps.iter().try_for_each(|(arguments, input)| run_step(arguments, input).map(drop))?;
        run_step(&["write-tree"], b"")
    }

    pub fn commit_tree(
        &self,
        tree: &str,
        parents: &[&str],
        message: &str,
    ) -> Result<String, String> {
        let mut arguments = vec!["commit-tree", tree];
        arguments.extend(parents.iter().flat_map(|parent| ["-p", parent]));
        self.run_git(&arguments, message.as_bytes())
    }

    pub fn get_head(&self, branch: &str) -> Option<String> {
        let id = fs::read_to_string(self.path.join("refs/heads").join(branch)).ok()?;
        Some(id.trim_end().to_owned())
    }

    pub fn get_default_branch(&self) -> String {
        let head = fs::read_to_string(self.path.join("HEAD")).unwrap();
        head.trim_end().trim_start_matches("ref: refs/heads/").to_owned()
    }

    /// Compare-and-set. If `old` is `None`, the branch must not exist.
    pub fn move_branch(&self, branch: &str, old: Option<&str>, new: &str) -> Result<(), String> {
        self.run_git(
            &["update-ref", &format!("refs/heads/{branch}"), new, old.unwrap_or(ZERO_OID)],
            b"",
        )
        .map(drop)
    }

    /// `name` is any expression that `git rev-parse` accepts, such as `main:a/b.yaml`.
    pub fn read_object(&self, name: &str) -> Option<Object> {
        let mut reader = self.reader.lock().unwrap();
        let (child, output) = reader.get_or_insert_with(|| {
            let mut command = self.build_command(&["cat-file", "--batch"]);
            let mut child = command.stderr(Stdio::null()).spawn().expect("failed to run git");
            let output = BufReader::new(child.stdout.take().unwrap());
            (child, output)
        });
        child.stdin.as_mut().unwrap().write_all(format!("{name}\n").as_bytes()).unwrap();
        let mut header = String::new();
        output.read_line(&mut header).unwrap();
        let [id, kind, size] = header.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let mut data = vec![0; size.parse::<usize>().ok()? + 1];
        output.read_exact(&mut data).unwrap();
        data.pop();
        Some(Object { id: id.to_owned(), kind: kind.to_owned(), data })
    }

    pub fn list_entries(&self, tree: &str) -> Vec<TreeEntry> {
        let data = self.read_object(tree).filter(|tree| tree.kind == "tree").map(|tree| tree.data);
        let mut rest = data.as_deref().unwrap_or_default();
        let mut entries = Vec::new();
        while let Some(end) = rest.iter().position(|&byte| byte == 0) {
            let entry_header = String::from_utf8_lossy(&rest[..end]);
            let (mode, name) = entry_header.split_once(' ').unwrap();
            let mode = u32::from_str_radix(mode, 8).unwrap();
            let id = hex::encode(&rest[end + 1..end + 21]);
            entries.push(TreeEntry { name: name.to_owned(), mode, id });
            rest = &rest[end + 21..];
        }
        entries
    }

    pub fn find_entry(&self, revision: &str, path: &str) -> Option<TreeEntry> {
        let (directory, name) = path.rsplit_once('/').unwrap_or(("", path));
        self.list_entries(&format!("{revision}:{directory}"))
            .into_iter()
            .find(|entry| entry.name == name)
    }

    /// Writes `commits` as a chain on `parent`, and returns the last ID. Updates no ref.
    pub fn write_commits(
        &self,
        parent: Option<&str>,
        commits: &[(&str, &[(&str, Change)])],
    ) -> String {
        fn write_data(stream: &mut Vec<u8>, bytes: &[u8]) {
            stream.extend([format!("data {}\n", bytes.len()).as_bytes(), bytes, b"\n"].concat());
        }
        let [name, email] = TEST_USER;
        let now = jiff::Timestamp::now().as_second();
        let mut from = parent.map(|parent| format!("from {parent}\n"));
        let mut stream = Vec::new();
        for (message, changes) in commits {
            stream.extend(
                format!("commit refs/scratch\nmark :1\ncommitter {name} <{email}> {now} +0000\n")
                    .bytes(),
            );
            write_data(&mut stream, format!("{}\n", message.trim_end()).as_bytes());
            stream.extend(from.take().unwrap_or_default().bytes());
            for (path, change) in *changes {
                let path = format!("\"{}\"", path.replace('\\', "\\\\").replace('"', "\\\""));
                let (line, contents) = match change {
                    Change::File(contents) => ("M 100644 inline".into(), Some(&contents[..])),
                    Change::Executable(contents) => ("M 100755 inline".into(), Some(&contents[..])),
                    Change::Symlink(target) => ("M 120000 inline".into(), Some(target.as_bytes())),
                    Change::Submodule(commit) => (format!("M 160000 {commit}"), None),
                    Change::Delete => ("D".into(), None),
                };
                stream.extend(format!("{line} {path}\n").bytes());
                contents.inspect(|contents| write_data(&mut stream, contents));
            }
        }
        stream.extend(b"\nget-mark :1\nreset refs/scratch\n");
        self.run_git(&["fast-import", "--quiet"], &stream).unwrap()
    }
}

impl Drop for BareRepo {
    fn drop(&mut self) {
        // `wait` closes the child's stdin, which makes it exit.
        if let Ok(Some((child, _))) = self.reader.get_mut() {
            let _ = child.wait();
        }
    }
}
