//! Real Gitea on loopback: offline, on SQLite, in a temporary directory.

use std::{
    env, fs,
    net::TcpListener,
    os::unix::{
        fs::{MetadataExt, chown},
        process::CommandExt,
    },
    path::PathBuf,
    process::{Child, Command},
    time::Duration,
};

use fakes::git::{MergeMethod, Repo};
use reqwest::{Client, Method, StatusCode};
use serde_json::{Value, json};
use tempfile::TempDir;
use towpath::{
    clients::{Access, Credential},
    model::Provider,
};

pub const USER: &str = "acme";
pub const PASSWORD: &str = "gitea-test-password";
const NOBODY_ID: u32 = 65534;
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_POLL_ATTEMPTS: usize = 1200;

const SETTINGS: &str = "
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
SQLITE_TIMEOUT = 60000
[security]
INSTALL_LOCK = true
PASSWORD_HASH_ALGO = pbkdf2_v1
[repository]
DEFAULT_BRANCH = main
[webhook]
ALLOWED_HOST_LIST = loopback
[cron.update_checker]
ENABLED = false
[actions]
ENABLED = false
[picture]
DISABLE_GRAVATAR = true
ENABLE_FEDERATED_AVATAR = false
[oauth2]
ENABLED = false
[log]
LEVEL = warn
[server]
HTTP_ADDR = 127.0.0.1
OFFLINE_MODE = true
DISABLE_SSH = true
";

/// The Gitea process is killed on drop.
pub struct Gitea {
    /// `http://127.0.0.1:PORT`.
    pub url: String,
    /// Access token of [`USER`], with all scopes.
    pub token: String,
    client: Client,
    process: Child,
    directory: TempDir,
}

impl Gitea {
    pub async fn start() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let home = directory.path();
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let url = format!("http://127.0.0.1:{port}");
        // Gitea does not run as root, and another user may lack access to its install directory.
        let is_root = home.metadata().unwrap().uid() == 0;
        let installed_path = find_gitea_binary();
        let program = home.join("gitea");
        let settings_path = home.join("app.ini");
        assert!(Command::new("cp").args([&installed_path, &program]).status().unwrap().success());
        fs::write(&settings_path, format!("{SETTINGS}HTTP_PORT = {port}\nROOT_URL = {url}/\n"))
            .unwrap();
        if is_root {
            [home, &settings_path]
                .iter()
                .for_each(|path| chown(path, Some(NOBODY_ID), Some(NOBODY_ID)).unwrap());
        }
        let build_command = |arguments: &str| {
            let mut command = Command::new(&program);
            command
                .env_clear()
                .env("PATH", env::var_os("PATH").unwrap())
                .env("HOME", home)
                .env("USER", "gitea");
            command
                .current_dir(home)
                .arg("--work-path")
                .arg(home)
                .arg("--config")
                .arg(&settings_path);
            command.args(arguments.split(' '));
            if is_root {
                command.uid(NOBODY_ID).gid(NOBODY_ID);
            }
            command
        };
        run_command(build_command("migrate"));
        run_command(build_command(&format!(
            "admin user create --username {USER} --password {PASSWORD} --email {USER}@example.com --must-change-password=false"
        )));
        let token = run_command(build_command(&format!(
            "admin user generate-access-token --username {USER} --scopes all --raw"
        )));
        let token = token.lines().last().unwrap().to_owned();
        let log = fs::File::create(home.join("log.txt")).unwrap();
        let process =
            build_command("web").stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        let mut server = Self { url, token, client: Client::new(), process, directory };
        server.wait_until_ready().await;
        server
    }

    async fn wait_until_ready(&mut self) {
        for _ in 0..MAX_POLL_ATTEMPTS {
            let response = self.client.get(format!("{}/api/healthz", self.url)).send().await;
            if response.is_ok_and(|response| response.status().is_success()) {
                return;
            }
            if self.process.try_wait().unwrap().is_some() {
                break;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        panic!(
            "Gitea did not start: {}",
            fs::read_to_string(self.directory.path().join("log.txt")).unwrap()
        );
    }

    pub fn build_access(&self) -> Access {
        let credential = Credential::Token(self.token.as_str().into());
        Access {
            url: self.url.parse().ok(),
            provider: Some(Provider::Gitea),
            credential,
            ca_pem: None,
        }
    }

    /// Calls `path` under `/api/v1` and asserts a success status.
    pub async fn call_api(&self, method: Method, path: &str, body: Value) -> Value {
        let (status, response) = self.try_call_api(method, path, &body).await;
        assert!(status.is_success(), "{path} returned {status}: {response}");
        response
    }

    async fn try_call_api(&self, method: Method, path: &str, body: &Value) -> (StatusCode, Value) {
        let request = self.client.request(method, format!("{}/api/v1{path}", self.url));
        let response = request.bearer_auth(&self.token).json(body).send().await.unwrap();
        (response.status(), response.json().await.unwrap_or_default())
    }

    /// Creates the private repository `acme/NAME`, and commits `files`, if any, to `main`.
    pub async fn create_repo(&self, name: &str, files: &[(&str, &str)]) -> GiteaRepo<'_> {
        self.call_api(Method::POST, "/user/repos", json!({"name": name, "private": true})).await;
        let repo = GiteaRepo {
            gitea: self,
            clone: Repo::create_local(&self.url, &format!("{USER}/{name}")),
        };
        if !files.is_empty() {
            repo.with_clone(|clone| clone.commit("main", "Initial commit", files));
            self.wait_until_not_empty(name).await;
        }
        repo
    }

    /// Gitea processes the first push asynchronously, and until then returns 404 for pull requests.
    async fn wait_until_not_empty(&self, name: &str) {
        for _ in 0..MAX_POLL_ATTEMPTS {
            let repo =
                self.call_api(Method::GET, &format!("/repos/{USER}/{name}"), Value::Null).await;
            if repo["empty"] == false {
                return;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        panic!("timed out waiting for Gitea to process the first push to {name}");
    }
}

impl Drop for Gitea {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn find_gitea_binary() -> PathBuf {
    let path = env::var_os("PATH").unwrap();
    let mut candidates = env::split_paths(&path).map(|directory| directory.join("gitea"));
    candidates
        .find(|candidate| candidate.is_file())
        .expect("gitea is on PATH; `make e2e` installs it")
}

fn run_command(mut command: Command) -> String {
    let output = command.output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success(), "{command:?}: {stdout}{stderr}");
    stdout
}

pub struct GiteaRepo<'a> {
    pub gitea: &'a Gitea,
    clone: Repo,
}

impl GiteaRepo<'_> {
    pub fn url(&self) -> String {
        self.clone.url()
    }

    /// Fetches into a local clone, runs `action`, and pushes branches and tags if any changed.
    pub fn with_clone<T>(&self, action: impl FnOnce(&Repo) -> T) -> T {
        let remote = self.url().replace("://", &format!("://{USER}:{}@", self.gitea.token));
        let sync = |direction| {
            let refs = ["+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*"];
            self.clone.run_git(&[direction, "--quiet", "--prune", &remote, refs[0], refs[1]])
        };
        sync("fetch");
        let refs_before = self.clone.run_git(&["for-each-ref"]);
        let result = action(&self.clone);
        if self.clone.run_git(&["for-each-ref"]) != refs_before {
            sync("push");
        }
        result
    }

    async fn post(&self, path: &str, body: Value) {
        self.gitea
            .call_api(Method::POST, &format!("/repos/{}{path}", self.clone.name()), body)
            .await;
    }

    /// Sends Gitea's own signed `push` and `pull_request` events to a loopback URL.
    pub async fn add_webhook(&self, url: &str, secret: &str) {
        let config = json!({"url": url, "content_type": "json", "secret": secret});
        let events = ["push", "pull_request"];
        self.post(
            "/hooks",
            json!({"type": "gitea", "active": true, "events": events, "config": config}),
        )
        .await;
    }

    pub async fn protect_branch(&self, branch: &str) {
        self.post("/branch_protections", json!({"rule_name": branch, "enable_push": false})).await;
    }

    /// The comments on pull request `number`, oldest first.
    pub async fn list_comments(&self, number: u64) -> Vec<String> {
        let path = format!("/repos/{}/issues/{number}/comments", self.clone.name());
        let comments = self.gitea.call_api(Method::GET, &path, Value::Null).await;
        let get_body = |comment: &Value| comment["body"].as_str().unwrap().to_owned();
        comments.as_array().unwrap().iter().map(get_body).collect()
    }

    /// Returns the base branch's new head.
    pub async fn merge_pull_request(&self, number: u64, method: MergeMethod) -> String {
        let style = match method {
            MergeMethod::Commit => "merge",
            MergeMethod::Squash => "squash",
            MergeMethod::Rebase => "rebase",
        };
        let pull = format!("/repos/{}/pulls/{number}", self.clone.name());
        for _ in 0..MAX_POLL_ATTEMPTS {
            let (status, response) = self
                .gitea
                .try_call_api(Method::POST, &format!("{pull}/merge"), &json!({"Do": style}))
                .await;
            // Gitea checks mergeability asynchronously.
            if !response["message"]
                .as_str()
                .is_some_and(|message| message.contains("try again later"))
            {
                assert!(
                    status.is_success(),
                    "merge of pull request {number} returned {status}: {response}"
                );
                let pull = self.gitea.call_api(Method::GET, &pull, Value::Null).await;
                return self
                    .with_clone(|clone| clone.get_head(pull["base"]["ref"].as_str().unwrap()));
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        panic!("timed out waiting for pull request {number} to become mergeable");
    }

    /// Runs `git fsck` on Gitea's bare repository.
    pub fn run_fsck(&self) {
        let repositories = self.gitea.directory.path().join("data/gitea-repositories");
        let bare_path = repositories.join(format!("{}.git", self.clone.name().to_lowercase()));
        self.clone.run_git(&[
            "--git-dir",
            bare_path.to_str().unwrap(),
            "fsck",
            "--strict",
            "--no-dangling",
        ]);
    }
}
