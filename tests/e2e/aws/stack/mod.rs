//! One deployment of the template on loopback.

mod gateway;
pub mod iam;
mod moto;
mod runtime;
pub mod template;
pub mod triggers;
pub mod users;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::Router;
use fakes::{Server, sigv4::AccessKeys, sts::Sts};
use jiff::Timestamp;
use serde_json::{Value, json};
use tempfile::TempDir;

use self::{
    gateway::Gateway,
    iam::{Permission, Policy},
    moto::Moto,
    runtime::Function,
    template::{Template, to_text},
};

pub const STACK: &str = "towpath";
pub const REGION: &str = "eu-west-1";
/// moto's default account ID.
pub const ACCOUNT: &str = "123456789012";

pub fn format_function_arn(name: &str) -> String {
    iam::format_arn("lambda", &format!("function:{name}"))
}

fn format_session_arn(role: &str) -> String {
    format!("arn:aws:sts::{ACCOUNT}:assumed-role/{role}/lambda")
}

/// Calls `poll` until it returns `Some`. The timeout only prevents a test from hanging.
pub async fn wait_until<T>(description: &str, mut poll: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_mins(6);
    loop {
        if let Some(value) = poll().await {
            return value;
        }
        assert!(Instant::now() < deadline, "timed out waiting until {description}");
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

pub struct Stack {
    pub template: Template,
    pub gateway: Arc<Gateway>,
    pub sts: Sts,
    server: Server,
    directory: TempDir,
}

impl Stack {
    pub fn load_template(poll_minutes: &str) -> Template {
        let mut template = Template::load(&[
            ("Admins", "role/Admin"),
            ("SignOnRoles", "role/SignOn"),
            ("PollMinutes", poll_minutes),
            ("WorkerConcurrency", "3"),
        ]);
        template.values.insert("WebhookUrl.FunctionUrl".into(), json!("https://url.example/"));
        template
    }

    pub async fn deploy(mut template: Template) -> Self {
        let directory = TempDir::new().unwrap();
        let moto = Moto::start(directory.path()).await;
        let sts = Sts::start(Timestamp::now).await;
        moto.create_resources(&mut template).await;
        let keyring = sts.keyring();
        let gateway = Arc::new(Gateway {
            moto,
            keyring,
            policies: Default::default(),
            functions: Default::default(),
            calls: Default::default(),
            denials: Default::default(),
        });
        let routes = Router::new().fallback(gateway::handle_request).with_state(gateway.clone());
        let stack =
            Self { template, gateway, sts, server: Server::start(|_| routes).await, directory };
        let ids = stack.template.list_resource_ids("AWS::Serverless::Function");
        stack
            .gateway
            .functions
            .get_or_init(|| ids.iter().map(|id| stack.create_function(id)).collect());
        stack.write_profiles();
        stack
    }

    /// Restricts a process to loopback. HTTPS is proxied to the gateway, which records a denial.
    fn build_isolation_variables(&self) -> [(&str, String); 4] {
        [
            ("AWS_EC2_METADATA_DISABLED", "true".into()),
            ("HOME", self.directory.path().display().to_string()),
            ("HTTPS_PROXY", self.server.url()),
            ("NO_PROXY", "127.0.0.1".into()),
        ]
    }

    fn register_principal(&self, arn: &str, policy: Policy) -> AccessKeys {
        self.gateway.policies.lock().unwrap().insert(arn.to_owned(), policy);
        self.sts.issue_keys(arn)
    }

    fn create_function(&self, id: &str) -> Arc<Function> {
        let properties = self.template.get_properties(id);
        let name = to_text(&properties["FunctionName"]);
        let role = to_text(&properties["Role"]);
        let keys = self.register_principal(
            &format_session_arn(&role),
            Policy::from_template(&self.template, &role),
        );
        // The helm, kustomize and ytt on the test's PATH replace the Lambda layer.
        let path = properties.get("Layers").map(|_| std::env::var("PATH").unwrap());
        let lambda_variables = [
            ("AWS_LAMBDA_FUNCTION_NAME", name.clone()),
            ("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", to_text(&properties["MemorySize"])),
            ("AWS_LAMBDA_FUNCTION_VERSION", "$LATEST".into()),
            ("AWS_REGION", REGION.into()),
            ("AWS_ACCESS_KEY_ID", keys.id),
            ("AWS_SECRET_ACCESS_KEY", keys.secret),
            ("AWS_SESSION_TOKEN", keys.session_token.unwrap()),
            ("AWS_ENDPOINT_URL", self.server.url()),
            ("AWS_ENDPOINT_URL_STS", self.sts.server().url()),
            ("PATH", path.unwrap_or_else(|| self.directory.path().display().to_string())),
        ];
        let declared = properties["Environment"]["Variables"].as_object().unwrap();
        let variables: BTreeMap<String, String> = (declared.iter())
            .map(|(name, value)| (name.as_str(), to_text(value)))
            .chain(lambda_variables)
            .chain(self.build_isolation_variables())
            .map(|(name, value)| (name.to_owned(), value))
            .collect();
        let timeout = Duration::from_secs(properties["Timeout"].as_u64().unwrap());
        let log_path = self.directory.path().join(format!("{name}.log"));
        Arc::new(Function::new(name, variables, timeout, log_path))
    }

    pub fn get_functions(&self) -> &[Arc<Function>] {
        self.gateway.functions.get().map_or(&[], Vec::as_slice)
    }

    fn get_function_by_name(&self, name: &str) -> Arc<Function> {
        self.get_functions().iter().find(|function| function.name == name).unwrap().clone()
    }

    /// `id` is the function's logical ID in the template.
    pub fn get_function(&self, id: &str) -> Arc<Function> {
        self.get_function_by_name(&to_text(&self.template.resolve_reference(id)))
    }

    /// Invokes the `Api` function directly with a `command` that requires no identity.
    pub async fn send_read_command(&self, command: Value) -> Value {
        // Fail fast: after a denial, a polling caller would only time out.
        self.assert_none_denied();
        let mut response = self.get_function("Api").invoke(command).await.unwrap();
        assert!(response["result"].is_object(), "{response}");
        response["result"].take()
    }

    /// Returns the permissions required by each AWS request of function `id`.
    pub fn list_calls(&self, id: &str) -> Vec<Vec<Permission>> {
        let session = format_session_arn(&to_text(&self.template.get_properties(id)["Role"]));
        let calls = self.gateway.calls.lock().unwrap();
        calls
            .iter()
            .filter(|(signer, _)| *signer == session)
            .map(|(_, permissions)| permissions.clone())
            .collect()
    }

    pub async fn scan_items(&self) -> Vec<Value> {
        let mut items = Vec::new();
        let mut scan = json!({"TableName": self.template.get_output("Table")});
        loop {
            let mut page = self.gateway.moto.call_operation("dynamodb", "Scan", scan.clone()).await;
            items.append(page["Items"].as_array_mut().unwrap());
            let Some(last_key) = page.get("LastEvaluatedKey") else { return items };
            scan["ExclusiveStartKey"] = last_key.clone();
        }
    }

    /// Panics on a line that is not JSON.
    pub fn read_logs(&self) -> Vec<Value> {
        let logs: String =
            self.get_functions().iter().map(|function| function.read_log()).collect();
        logs.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
    }

    fn assert_none_denied(&self) {
        let denials = self.gateway.denials.lock().unwrap().clone();
        assert_eq!(denials, [""; 0]);
    }

    /// Asserts that no call was denied, and that no secret, key or token is in a log or the table.
    pub async fn assert_no_denials_or_leaks(&self) {
        self.assert_none_denied();
        for entry in self.read_logs().into_iter().chain(self.scan_items().await) {
            let entry = entry.to_string();
            for secret in ["marked", "k8s-aws-v1", "X-Amz-", fakes::argocd::TOKEN] {
                assert!(!entry.contains(secret), "{entry}");
            }
        }
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("denied: {:#?}", self.gateway.denials);
            self.get_functions()
                .iter()
                .for_each(|function| eprintln!("--- {}\n{}", function.name, function.read_log()));
        }
    }
}
