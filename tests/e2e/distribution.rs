//! CNCF distribution on loopback, populated with the real `crane` and `helm`.

use std::{
    fs,
    net::{TcpListener, TcpStream},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;
use tempfile::TempDir;

pub const USER: &str = "ci";
pub const PASSWORD: &str = "marked-secret";
const PASSWORD_BCRYPT: &str = "$2y$04$towpathtowpathtowpathumjXr0s.7sJ5cH5x13lWhHQLHKVpfIOa";

#[derive(Default)]
pub struct Options {
    /// Requires [`USER`] and [`PASSWORD`].
    pub require_login: bool,
    /// Serves TLS with a certificate from a new private CA.
    pub tls: bool,
    /// The URL to post notifications to, and the bearer token to send with them.
    pub webhook: Option<(String, String)>,
}

/// The registry process is killed on drop.
pub struct Distribution {
    server: ServerProcess,
    directory: TempDir,
    tls: bool,
}

impl Distribution {
    pub fn start(options: Options) -> Self {
        let directory = TempDir::new().unwrap();
        let get_path = |name| directory.path().join(name);
        let mut config = json!({
            "version": "0.1",
            "log": {"level": "error", "accesslog": {"disabled": true}},
            "storage": {"filesystem": {"rootdirectory": get_path("data")}, "delete": {"enabled": true}},
            "http": {"secret": "test"},
        });
        if options.require_login {
            fs::write(get_path("htpasswd"), format!("{USER}:{PASSWORD_BCRYPT}\n")).unwrap();
            config["auth"] = json!({"htpasswd": {"realm": "test", "path": get_path("htpasswd")}});
        }
        if options.tls {
            issue_certificate(directory.path());
            config["http"]["tls"] =
                json!({"certificate": get_path("server.pem"), "key": get_path("server.key")});
        }
        if let Some((url, token)) = options.webhook {
            config["notifications"] = json!({"endpoints": [{
                "name": "towpath",
                "url": url,
                "headers": {"Authorization": [format!("Bearer {token}")]},
                "timeout": "5s",
                "threshold": 5,
                "backoff": "200ms",
            }]});
        }
        let server = ServerProcess::start(|address| {
            config["http"]["addr"] = json!(address);
            fs::write(get_path("registry.yml"), config.to_string()).unwrap();
            let mut command = Command::new("docker-registry");
            command.arg("serve").arg(get_path("registry.yml"));
            command
        });
        let auth = BASE64_STANDARD.encode(format!("{USER}:{PASSWORD}"));
        let docker_config = json!({"auths": {&server.address: {"auth": auth}}});
        fs::write(get_path("config.json"), docker_config.to_string()).unwrap();
        Self { server, directory, tls: options.tls }
    }

    /// `127.0.0.1:PORT`.
    pub fn get_host(&self) -> &str {
        &self.server.address
    }

    pub fn get_repo_url(&self, repository: &str) -> String {
        format!("{}/{repository}", self.get_host())
    }

    /// The file exists only with [`Options::tls`].
    pub fn get_ca_path(&self) -> PathBuf {
        self.directory.path().join("ca.pem")
    }

    /// Pushes a new linux/amd64 image and returns its digest.
    pub fn push_image(&self, repository: &str, tag: &str) -> String {
        self.push_platforms(repository, tag, &["linux/amd64"])
    }

    /// Pushes an image index if there are several `platforms`. Returns the top-level digest.
    pub fn push_platforms(&self, repository: &str, tag: &str, platforms: &[&str]) -> String {
        let target = format!("{}:{tag}", self.get_repo_url(repository));
        let images: Vec<String> =
            platforms.iter().map(|platform| self.build_image(platform)).collect();
        match &images[..] {
            [image] => self.run_crane(&format!("copy {image} {target}")),
            _ => self.run_crane(&format!("index append -t {target} -m {}", images.join(","))),
        };
        self.run_crane(&format!("digest {target}"))
    }

    /// Builds in a scratch repository, so the repository under test receives only the final push.
    fn build_image(&self, platform: &str) -> String {
        let now = jiff::Timestamp::now();
        let image = format!("{}:{}", self.get_repo_url("scratch"), now.as_nanosecond());
        let layer = fs::File::create(self.directory.path().join("layer.tar")).unwrap();
        tar::Builder::new(layer).finish().unwrap();
        self.run_crane(&format!("append --oci-empty-base -f layer.tar -t {image}"));
        let label = format!("org.opencontainers.image.created={now}");
        self.run_crane(&format!("mutate {image} --set-platform {platform} --label {label}"));
        image
    }

    /// Runs `crane`, logged in to this registry. `arguments` are split at spaces.
    pub fn run_crane(&self, arguments: &str) -> String {
        run_command(
            build_isolated_command("crane", self.directory.path())
                .env("DOCKER_CONFIG", self.directory.path())
                .env("SSL_CERT_FILE", self.get_ca_path())
                .args(arguments.split(' ')),
        )
    }

    /// Pushes a chart to `oci://HOST/path` and returns its archive.
    pub fn push_chart(&self, path: &str, name: &str, version: &str) -> Vec<u8> {
        let archive = package_chart(self.directory.path(), name, version);
        let transport = if self.tls { "--ca-file=ca.pem" } else { "--plain-http" };
        run_command(
            build_isolated_command("helm", self.directory.path())
                .args(["push", "--registry-config=config.json", transport])
                .arg(&archive)
                .arg(format!("oci://{}", self.get_repo_url(path))),
        );
        fs::read(archive).unwrap()
    }
}

/// A child process that listens on a free loopback port, and is killed on drop.
pub struct ServerProcess {
    pub address: String,
    process: Child,
}

impl ServerProcess {
    pub fn start(command: impl FnOnce(&str) -> Command) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let mut command = command(&address);
        let process = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        let process = process.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let mut server = Self { address, process };
        while TcpStream::connect(&server.address).is_err() {
            assert_eq!(
                server.process.try_wait().unwrap(),
                None,
                "{command:?} exited before listening"
            );
            std::thread::sleep(Duration::from_millis(20));
        }
        server
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Writes `ca.pem`, and `server.pem` and `server.key` for 127.0.0.1.
pub fn issue_certificate(directory: &Path) {
    let request_args = "req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256";
    for subject_args in [
        "-subj /CN=authority -keyout ca.key -out ca.pem",
        "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key \
         -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ] {
        run_command(
            build_isolated_command("openssl", directory)
                .args(request_args.split(' '))
                .args(subject_args.split_whitespace()),
        );
    }
}

/// Packages an empty chart with `helm`, and returns the archive's path in `directory`.
pub fn package_chart(directory: &Path, name: &str, version: &str) -> PathBuf {
    let source = TempDir::new().unwrap();
    let chart = json!({"apiVersion": "v2", "name": name, "version": version});
    fs::write(source.path().join("Chart.yaml"), chart.to_string()).unwrap();
    run_command(build_isolated_command("helm", directory).arg("package").arg(source.path()));
    directory.join(format!("{name}-{version}.tgz"))
}

/// Builds a command that runs in `directory` without the user's environment or configuration.
pub fn build_isolated_command(program: &str, directory: &Path) -> Command {
    let mut command = Command::new(program);
    let path = std::env::var_os("PATH").unwrap();
    command.current_dir(directory).env_clear().env("PATH", path).env("HOME", directory);
    command
}

/// Runs `command`, asserts success, and returns its trimmed stdout.
pub fn run_command(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}
