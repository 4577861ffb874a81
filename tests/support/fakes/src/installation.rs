//! Test utility: runs a built `towpath` binary in a temporary directory.

use std::{
    fs,
    fs::File,
    net::{SocketAddr, TcpListener},
    path::{Path, PathBuf},
    process::{Child, Command, Output},
    thread::sleep,
    time::{Duration, Instant},
};

use serde_json::Value;
use tempfile::TempDir;

/// Long enough that only a hang exceeds it.
const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

/// Kills its `serve` process on drop.
pub struct Installation {
    program: PathBuf,
    directory: TempDir,
    /// Chosen before `serve` starts, so that senders can be set up first and a restart keeps it.
    address: SocketAddr,
    env_vars: Vec<(String, String)>,
    serve_process: Option<Child>,
}

impl Installation {
    pub fn new(program: impl AsRef<Path>) -> Self {
        Self {
            program: fs::canonicalize(program).expect("towpath binary not found"),
            directory: TempDir::new().unwrap(),
            address: TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap(),
            env_vars: vec![("PATH".into(), std::env::var("PATH").unwrap())],
            serve_process: None,
        }
    }

    /// The working directory. The data directory is `.towpath` inside it.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn get_webhook_url(&self, receiver: &str) -> String {
        format!("http://{}/hooks/{receiver}", self.address)
    }

    pub fn set_env_var(&mut self, name: &str, value: &str) {
        self.env_vars.push((name.to_owned(), value.to_owned()));
    }

    pub fn build_command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        command
            .current_dir(self.directory())
            .env_clear()
            .envs(self.env_vars.clone())
            .args(arguments);
        command
    }

    /// Starts `serve` with additional `arguments`, and waits until it accepts commands.
    pub fn start_server(&mut self, arguments: &[&str]) {
        let log =
            File::options().create(true).append(true).open(self.directory().join("serve.log"));
        let mut serve = self.build_command(&[
            "serve",
            "--log-format=json",
            &format!("--listen={}", self.address),
        ]);
        let mut serve = serve.args(arguments).stderr(log.unwrap()).spawn().unwrap();
        self.wait_until("serve accepts commands", |installation| {
            assert_eq!(
                serve.try_wait().unwrap(),
                None,
                "serve exited: {}",
                installation.read_log()
            );
            installation.try_run_command("get groups").status.success()
        });
        self.serve_process = Some(serve);
    }

    /// The running `serve`, to be signalled or waited for.
    pub fn take_serve_process(&mut self) -> Child {
        self.serve_process.take().expect("serve is not running")
    }

    /// The `serve` log, with one JSON object per line.
    pub fn read_log(&self) -> String {
        fs::read_to_string(self.directory().join("serve.log")).unwrap_or_default()
    }

    /// `arguments` are split at spaces.
    pub fn try_run_command(&self, arguments: &str) -> Output {
        self.build_command(&arguments.split(' ').collect::<Vec<_>>()).output().unwrap()
    }

    /// Returns the command's stdout. Panics if it fails.
    pub fn run_command(&self, arguments: &str) -> String {
        let Output { status, stdout, stderr } = self.try_run_command(arguments);
        assert!(
            status.success(),
            "towpath {arguments}: {}\n{}",
            String::from_utf8_lossy(&stderr),
            self.read_log()
        );
        String::from_utf8(stdout).unwrap()
    }

    pub fn write_file(&self, file: &str, text: &str) {
        fs::write(self.directory().join(file), text).unwrap();
    }

    pub fn apply_manifests(&self, manifests: &str) -> String {
        self.write_file("applied.yaml", manifests);
        self.run_command("apply -f applied.yaml")
    }

    pub fn run_json_command(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run_command(&format!("{arguments} -o json"))).unwrap()
    }

    pub fn get_status(&self, environment: &str) -> Value {
        self.run_json_command(&format!("get environment {environment}"))["status"].take()
    }

    pub fn wait_until(&self, description: &str, mut condition: impl FnMut(&Self) -> bool) {
        let start_time = Instant::now();
        while !condition(self) {
            if start_time.elapsed() > WAIT_TIMEOUT {
                let environments = self.try_run_command("get environments -o yaml").stdout;
                panic!(
                    "timed out waiting until {description}\n{}\n{}",
                    self.read_log(),
                    String::from_utf8_lossy(&environments)
                );
            }
            sleep(Duration::from_millis(100));
        }
    }

    /// Waits until the current state is healthy and mentions `version`, a tag or a commit.
    pub fn wait_until_healthy(&self, environment: &str, version: &str) {
        self.wait_until(&format!("{environment} is healthy at {version}"), |installation| {
            let current = installation.get_status(environment)["currentState"].take();
            current["health"]["status"] == "Healthy"
                && current.to_string().contains(&format!("\"{version}\""))
        });
    }
}

impl Drop for Installation {
    fn drop(&mut self) {
        if let Some(mut serve) = self.serve_process.take() {
            let _ = serve.kill();
            let _ = serve.wait();
        }
    }
}
