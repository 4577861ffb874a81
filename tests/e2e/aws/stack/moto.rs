//! Runs moto, which emulates CloudFormation, DynamoDB, SQS, S3, Secrets Manager and SSM.

use std::{fs, path::Path, process::Stdio, sync::Arc};

use bytes::Bytes;
use http::{Method, StatusCode};
use regex::Regex;
use serde_json::{Map, Value, json};
use tokio::{
    process::{Child, Command},
    sync::Mutex,
};
use url::form_urlencoded;

use super::{REGION, STACK, template::Template, wait_until};

const CREATED_RESOURCE_TYPES: [&str; 3] =
    ["AWS::DynamoDB::Table", "AWS::SQS::Queue", "AWS::S3::Bucket"];

pub struct Moto {
    url: String,
    /// Serializes requests, because moto's conditions and transactions are not atomic.
    client: Arc<Mutex<reqwest::Client>>,
    _process: Child,
}

impl Moto {
    pub async fn start(directory: &Path) -> Self {
        let log_path = directory.join("moto.log");
        let process = Command::new("moto_server")
            .args(["--host", "127.0.0.1", "--port", "0"])
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .env("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
            .stdout(Stdio::null())
            .stderr(fs::File::create(&log_path).unwrap())
            .kill_on_drop(true)
            .spawn()
            .expect("moto_server is on PATH");
        let url_pattern = Regex::new(r"Running on (http://127.0.0.1:\d+)\s").unwrap();
        let url = wait_until("moto listens", async || {
            Some(url_pattern.captures(&fs::read_to_string(&log_path).unwrap())?[1].to_owned())
        });
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        Self { url: url.await, client: Arc::new(Mutex::new(client)), _process: process }
    }

    /// The request completes even if the caller is killed in the meantime.
    pub async fn send_request(
        &self,
        service: &str,
        method: Method,
        path: &str,
        headers: Vec<(&'static str, String)>,
        body: Bytes,
    ) -> (StatusCode, Bytes) {
        // moto reads the service and region from the credential scope, and verifies no signature.
        let scope =
            format!("AWS4-HMAC-SHA256 Credential=moto/20300101/{REGION}/{service}/aws4_request");
        let client = self.client.clone();
        let url = format!("{}{path}", self.url);
        let request_task = tokio::spawn(async move {
            let client = client.lock().await;
            let request = client.request(method, url).header("authorization", scope).body(body);
            let request = headers
                .into_iter()
                .fold(request, |builder, (name, value)| builder.header(name, value));
            let response = request.send().await.unwrap();
            (response.status(), response.bytes().await.unwrap())
        });
        request_task.await.unwrap()
    }

    pub async fn call_operation(&self, service: &str, operation: &str, request: Value) -> Value {
        let (prefix, version) = match service {
            "dynamodb" => ("DynamoDB_20120810", "1.0"),
            "sqs" => ("AmazonSQS", "1.0"),
            "ssm" => ("AmazonSSM", "1.1"),
            other => (other, "1.1"),
        };
        let headers = vec![
            ("x-amz-target", format!("{prefix}.{operation}")),
            ("content-type", format!("application/x-amz-json-{version}")),
        ];
        let body = request.to_string().into();
        let (status, body) = self.send_request(service, Method::POST, "/", headers, body).await;
        assert!(status.is_success(), "{operation}: {body:?}");
        serde_json::from_slice(&body).unwrap_or_default()
    }

    async fn call_cloudformation(&self, parameters: &[(&str, &str)]) -> String {
        let form =
            form_urlencoded::Serializer::new(format!("Version=2010-05-15&StackName={STACK}"))
                .extend_pairs(parameters)
                .finish();
        let headers = vec![("content-type", "application/x-www-form-urlencoded".into())];
        let (status, body) =
            self.send_request("cloudformation", Method::POST, "/", headers, form.into()).await;
        assert!(status.is_success(), "{body:?}");
        String::from_utf8(body.into()).unwrap()
    }

    /// Creates the template's table, queues and bucket, and adds their names to `template.values`.
    pub async fn create_resources(&self, template: &mut Template) {
        let mut resources = Map::new();
        let mut outputs = Map::new();
        for id in CREATED_RESOURCE_TYPES.iter().flat_map(|kind| template.list_resource_ids(kind)) {
            resources.insert(id.clone(), template.json["Resources"][&id].clone());
            outputs.insert(format!("{id}.Arn"), json!({"Value": {"Fn::GetAtt": [id, "Arn"]}}));
            outputs.insert(id.clone(), json!({"Value": {"Ref": id}}));
        }
        let body = json!({"Resources": resources, "Outputs": outputs}).to_string();
        self.call_cloudformation(&[("Action", "CreateStack"), ("TemplateBody", &body)]).await;
        let description = self.call_cloudformation(&[("Action", "DescribeStacks")]).await;
        let output_pattern =
            Regex::new(r"<OutputKey>(.+?)</OutputKey>\s*<OutputValue>(.+?)<").unwrap();
        for captures in output_pattern.captures_iter(&description) {
            template.values.insert(captures[1].into(), json!(captures[2]));
        }
        assert!(outputs.keys().all(|key| template.values.contains_key(key)), "{description}");
    }
}
