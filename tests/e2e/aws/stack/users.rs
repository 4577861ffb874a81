//! Runs the `aws` and `towpath` CLIs with one AWS profile per test user.

use std::{fs, process::Output};

use serde_json::{Value, json};
use tokio::process::Command;

use super::{REGION, STACK, Stack, iam::Policy};

pub const ADMIN: &str = "arn:aws:sts::123456789012:assumed-role/Admin/ops";
pub const SIGN_ON_USER: &str = "arn:aws:sts::123456789012:assumed-role/SignOn/dev@acme.example";
pub const INTERN: &str = "arn:aws:iam::123456789012:user/intern";

fn parse_output(output: Output) -> Result<String, String> {
    let decode = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(decode(output.stdout)) } else { Err(decode(output.stderr)) }
}

impl Stack {
    /// `admin`, `dev` and `intern` have the stack's UserPolicy, and `stranger` has no policy.
    pub(super) fn write_profiles(&self) {
        let user_policy =
            Policy::from_template(&self.template, &self.template.get_output("UserPolicy"));
        let mut config = String::new();
        for (profile, arn, policy) in [
            ("admin", ADMIN, user_policy.clone()),
            ("dev", SIGN_ON_USER, user_policy.clone()),
            ("intern", INTERN, user_policy),
            ("stranger", "arn:aws:iam::123456789012:user/stranger", Policy::default()),
        ] {
            let keys = self.register_principal(arn, policy);
            config += &format!("[profile {profile}]\nregion = {REGION}\n");
            config += &match keys.session_token {
                None => format!(
                    "aws_access_key_id = {}\naws_secret_access_key = {}\n",
                    keys.id, keys.secret
                ),
                Some(session) => {
                    let credentials = json!({
                        "Version": 1,
                        "AccessKeyId": keys.id,
                        "SecretAccessKey": keys.secret,
                        "SessionToken": session,
                    });
                    format!("credential_process = echo '{credentials}'\n")
                }
            };
        }
        fs::write(self.directory.path().join("config"), config).unwrap();
    }

    fn build_command(&self, program: &str, profile: &str) -> Command {
        let mut command = Command::new(program);
        command
            .env_clear()
            .envs(self.build_isolation_variables())
            .env("PATH", std::env::var("PATH").unwrap())
            .env("AWS_CONFIG_FILE", self.directory.path().join("config"))
            .env("AWS_PROFILE", profile)
            .env("AWS_ENDPOINT_URL_LAMBDA", self.server.url())
            .current_dir(self.directory.path())
            .kill_on_drop(true);
        command
    }

    /// Runs `towpath` against the stack, with `arguments` split at spaces. `Err` holds its stderr.
    pub async fn run_towpath(&self, profile: &str, arguments: &str) -> Result<String, String> {
        let mut command = self.build_command(env!("CARGO_BIN_EXE_towpath"), profile);
        command.env("AWS_ENDPOINT_URL_STS", self.sts.server().url()).env("TOWPATH_STACK", STACK);
        parse_output(command.args(arguments.split(' ')).output().await.unwrap())
    }

    pub async fn apply_manifests(&self, manifests: &str) -> Result<String, String> {
        fs::write(self.directory.path().join("pipeline.yaml"), manifests).unwrap();
        self.run_towpath("admin", &format!("--stack {STACK} apply -f pipeline.yaml")).await
    }

    /// `endpoints` is `regional`, or `legacy` for the global host that older CLIs sign.
    pub async fn get_token(&self, profile: &str, audience: &str, endpoints: &str) -> String {
        let mut command = self.build_command("aws", profile);
        command.env("AWS_STS_REGIONAL_ENDPOINTS", endpoints);
        command.args(["eks", "get-token", "--cluster-name", audience]);
        command.args(["--query", "status.token", "--output", "text"]);
        parse_output(command.output().await.expect("aws is on PATH")).unwrap().trim().to_owned()
    }

    pub async fn invoke_api_function(&self, profile: &str, payload: &Value) -> Value {
        fs::write(self.directory.path().join("command.json"), payload.to_string()).unwrap();
        let mut command = self.build_command("aws", profile);
        command.args([
            "lambda",
            "invoke",
            "--function-name",
            &self.template.get_output("ApiFunction"),
        ]);
        command.args(["--payload", "fileb://command.json", "answer.json"]);
        let output = parse_output(command.output().await.expect("aws is on PATH")).unwrap();
        assert!(!output.contains("FunctionError"), "{output}");
        serde_json::from_slice(&fs::read(self.directory.path().join("answer.json")).unwrap())
            .unwrap()
    }
}
