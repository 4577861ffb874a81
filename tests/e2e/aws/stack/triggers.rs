//! Emulates the event sources in the template: queues, rules and the Function URL.

use std::{sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::{
    Stack,
    gateway::Gateway,
    runtime::{Function, InvocationResult},
    template::{to_list, to_text},
};

pub fn load_sample_event(name: &str) -> Value {
    let path = format!("{}/events/{name}.json", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

fn matches_pattern(pattern: &Value, event: &Value) -> bool {
    match pattern.as_object() {
        Some(fields) => fields.iter().all(|(key, pattern)| matches_pattern(pattern, &event[key])),
        None => to_list(pattern).contains(event),
    }
}

impl Stack {
    /// Returns each function with an event source of `source_type`, and that source's properties.
    fn list_event_sources(&self, source_type: &str) -> Vec<(Arc<Function>, Value)> {
        let mut sources = Vec::new();
        for id in self.template.list_resource_ids("AWS::Serverless::Function") {
            let properties = self.template.get_properties(&id);
            let events = properties["Events"]
                .as_object()
                .into_iter()
                .flat_map(|event_map| event_map.values());
            let matching_events = events.filter(|event| event["Type"] == source_type);
            sources.extend(
                matching_events.map(|event| (self.get_function(&id), event["Properties"].clone())),
            );
        }
        sources
    }

    /// Until this is called, messages stay in their queues and no worker runs.
    pub fn start_workers(&self) {
        for (function, source) in self.list_event_sources("SQS") {
            let queues = self.template.list_resource_ids("AWS::SQS::Queue");
            let is_source = |id: &&String| {
                self.template.resolve_reference(&format!("{id}.Arn")) == source["Queue"]
            };
            let url = self.template.resolve_reference(queues.iter().find(is_source).unwrap());
            tokio::spawn(poll_queue(self.gateway.clone(), function, source, url));
        }
    }

    pub async fn invoke_schedule(&self, time: Timestamp) -> Value {
        let [(function, source)] = &self.list_event_sources("Schedule")[..] else {
            panic!("expected exactly one schedule")
        };
        assert_eq!(source["Schedule"], "rate(1 minute)");
        let mut event = load_sample_event("triggers/schedule");
        event["time"] = json!(time);
        function.invoke(event).await.unwrap()
    }

    /// Publishes `event` to EventBridge, and returns the invocation result for each matching rule.
    pub async fn put_event(&self, event: &Value) -> Vec<InvocationResult> {
        let mut outcomes = Vec::new();
        for (function, rule) in self.list_event_sources("EventBridgeRule") {
            if matches_pattern(&rule["Pattern"], event) {
                outcomes.push(function.invoke(event).await);
            }
        }
        outcomes
    }

    /// Posts to the `WebhookUrl` output with `receiver` appended, and returns the HTTP status.
    pub async fn post_webhook(&self, receiver: &str, headers: Value, body: &[u8]) -> u64 {
        let target = to_text(&self.template.get_properties("WebhookUrl")["TargetFunctionArn"]);
        let function = self.get_function_by_name(target.rsplit(':').next().unwrap());
        let url: url::Url = (self.template.get_output("WebhookUrl") + receiver).parse().unwrap();
        let mut event = load_sample_event("triggers/function-url");
        event["requestContext"]["http"]["path"] = url.path().into();
        event["rawPath"] = url.path().into();
        event["headers"] = headers;
        event["body"] = BASE64_STANDARD.encode(body).into();
        event["isBase64Encoded"] = true.into();
        function.invoke(event).await.unwrap()["statusCode"].as_u64().unwrap()
    }
}

/// Emulates an event source mapping. Undeleted messages reappear after the visibility timeout.
async fn poll_queue(gateway: Arc<Gateway>, function: Arc<Function>, source: Value, url: Value) {
    let concurrency = to_text(&source["ScalingConfig"]["MaximumConcurrency"]).parse().unwrap();
    let semaphore = Arc::new(Semaphore::new(concurrency));
    let reports_item_failures =
        to_list(&source["FunctionResponseTypes"]).contains(&json!("ReportBatchItemFailures"));
    let receive_request = json!({"QueueUrl": url, "MaxNumberOfMessages": source["BatchSize"], "AttributeNames": ["All"]});
    loop {
        let permit = semaphore.clone().acquire_owned().await.unwrap();
        let messages = to_list(
            &gateway.moto.call_operation("sqs", "ReceiveMessage", receive_request.clone()).await["Messages"],
        );
        if messages.is_empty() {
            tokio::time::sleep(Duration::from_millis(250)).await;
            continue;
        }
        let record = |message: &Value| {
            let mut record = load_sample_event("triggers/sqs-reconcile")["Records"][0].take();
            record["eventSourceARN"] = source["Queue"].clone();
            for field in ["messageId", "receiptHandle", "body", "attributes"] {
                record[field] = message[field[..1].to_uppercase() + &field[1..]].clone();
            }
            record["md5OfBody"] = message["MD5OfBody"].clone();
            record
        };
        let event = json!({"Records": messages.iter().map(record).collect::<Vec<_>>()});
        let gateway = gateway.clone();
        let function = function.clone();
        let url = url.clone();
        tokio::spawn(async move {
            let _permit = permit;
            let Ok(response) = function.invoke(event).await else { return };
            let failed = if reports_item_failures {
                to_list(&response["batchItemFailures"])
            } else {
                Vec::new()
            };
            let processed: Vec<Value> = (messages.iter())
                .filter(|message| {
                    !failed.contains(&json!({"itemIdentifier": message["MessageId"]}))
                })
                .map(|message| json!({"Id": message["MessageId"], "ReceiptHandle": message["ReceiptHandle"]}))
                .collect();
            if !processed.is_empty() {
                let delete_request = json!({"QueueUrl": url, "Entries": processed});
                gateway.moto.call_operation("sqs", "DeleteMessageBatch", delete_request).await;
            }
        });
    }
}
