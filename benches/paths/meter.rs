//! Counts the engine's AWS calls and adds latency to them.

use std::{
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use aws_smithy_runtime_api::client::{
    http::{HttpConnector, HttpConnectorFuture},
    orchestrator::HttpRequest,
};
use serde_json::{Value, json};
use towpath::store::embedded::{EmbeddedDatabase, build_response, parse_request};
use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

/// Lambda allocates one full vCPU at this memory size, and a proportional share below it.
const MB_PER_VCPU: f64 = 1769.0;

pub static LOG_BYTES: AtomicUsize = AtomicUsize::new(0);
/// Number of promotions that have logged `committed`.
pub static COMMITTED_COUNT: AtomicUsize = AtomicUsize::new(0);

#[derive(Debug, Default)]
pub struct Usage {
    pub table_calls: usize,
    pub queue_calls: usize,
    pub messages: usize,
    pub invocations: usize,
    pub gb_seconds: f64,
    pub read_units: f64,
    pub write_units: usize,
}

#[derive(Debug, Default)]
pub struct Meter {
    usage: Mutex<Usage>,
    pub latency: Mutex<Duration>,
    /// Computing item sizes is slow, so only the `bill` benchmark enables it.
    pub is_counting_units: AtomicBool,
}

impl Meter {
    pub fn update_usage(&self, update: impl FnOnce(&mut Usage)) {
        update(&mut self.usage.lock().unwrap());
    }

    pub fn take_usage(&self) -> Usage {
        std::mem::take(&mut self.usage.lock().unwrap())
    }

    pub async fn simulate_latency(&self) {
        let latency = *self.latency.lock().unwrap();
        if !latency.is_zero() {
            // Tokio's timer would round each wait up to the next millisecond.
            tokio::task::spawn_blocking(move || std::thread::sleep(latency)).await.unwrap();
        }
    }

    /// Bills `future` as one invocation, scaling its CPU time by the vCPU share of `megabytes`.
    pub async fn meter_invocation<T>(&self, megabytes: f64, future: impl Future<Output = T>) -> T {
        let started = Instant::now();
        let mut future = Box::pin(future);
        let mut cpu_time = Duration::ZERO;
        let result = std::future::poll_fn(|context| {
            let poll_started = Instant::now();
            let poll = future.as_mut().poll(context);
            cpu_time += poll_started.elapsed();
            poll
        })
        .await;
        let billed_duration = started.elapsed() + cpu_time.mul_f64(MB_PER_VCPU / megabytes - 1.0);
        self.update_usage(|usage| {
            usage.invocations += 1;
            usage.gb_seconds += billed_duration.as_secs_f64() * megabytes / 1024.0;
        });
        result
    }
}

#[derive(Debug, Clone)]
pub struct MeteredTable {
    pub database: EmbeddedDatabase,
    pub meter: Arc<Meter>,
}

impl MeteredTable {
    pub async fn handle_request(self, operation: String, body: String) -> (u16, String) {
        self.meter.update_usage(|usage| usage.table_calls += 1);
        self.meter.simulate_latency().await;
        let response = move || {
            if !self.meter.is_counting_units.load(Relaxed) {
                return self.database.handle_request(&operation, &body);
            }
            let request: Value = serde_json::from_str(&body).unwrap();
            let actions = get_write_actions(&operation, &request);
            let old_items: Vec<_> = actions.iter().map(|action| self.get_item(action)).collect();
            let response = self.database.handle_request(&operation, &body);
            let multiplier = if operation == "TransactWriteItems" { 2 } else { 1 };
            let write_units: usize = (actions.iter().zip(&old_items))
                .map(|(action, old)| compute_write_units(old, &self.get_item(action), multiplier))
                .sum();
            let read_units = compute_read_units(
                &operation,
                &request,
                &serde_json::from_str(&response.1).unwrap(),
            );
            self.meter.update_usage(|usage| {
                usage.write_units += write_units;
                usage.read_units += read_units;
            });
            response
        };
        tokio::task::spawn_blocking(response).await.unwrap()
    }

    /// Returns the current value of the item that `action` writes.
    fn get_item(&self, action: &Value) -> Value {
        let key_attributes = action.get("Key").unwrap_or(&action["Item"]);
        let key = json!({"pk": key_attributes["pk"], "sk": key_attributes["sk"]});
        let get_request = json!({"TableName": action["TableName"], "Key": key}).to_string();
        let response = self.database.handle_request("GetItem", &get_request).1;
        serde_json::from_str::<Value>(&response).unwrap()["Item"].take()
    }
}

fn get_write_actions<'a>(operation: &str, request: &'a Value) -> Vec<&'a Value> {
    match operation {
        "PutItem" | "UpdateItem" => vec![request],
        "TransactWriteItems" => (request["TransactItems"].as_array().unwrap().iter())
            .flat_map(|item| item.as_object().unwrap().values())
            .collect(),
        _ => Vec::new(),
    }
}

/// A write is billed by the larger of the old and the new item, even if its condition fails.
/// A changed `dueAt` adds an index delete, an index insert, or both.
fn compute_write_units(old: &Value, new: &Value, multiplier: usize) -> usize {
    let is_indexed = |item: &&Value| old["dueAt"] != new["dueAt"] && !item["dueAt"].is_null();
    let index_writes = [old, new].into_iter().filter(is_indexed).count();
    multiplier * compute_item_size(old).max(compute_item_size(new)).div_ceil(1024).max(1)
        + index_writes
}

fn compute_read_units(operation: &str, request: &Value, response: &Value) -> f64 {
    let units = |bytes: usize| bytes.div_ceil(4096).max(1);
    let sizes = |items: &Value| {
        items.as_array().into_iter().flatten().map(compute_item_size).collect::<Vec<_>>()
    };
    let units = match operation {
        "GetItem" => units(compute_item_size(&response["Item"])),
        "Query" | "Scan" => units(sizes(&response["Items"]).iter().sum()),
        "BatchGetItem" => {
            let found_sizes = sizes(&response["Responses"]["towpath"]);
            let missing_count =
                sizes(&request["RequestItems"]["towpath"]["Keys"]).len() - found_sizes.len();
            found_sizes.into_iter().map(units).sum::<usize>() + missing_count
        }
        _ => 0,
    };
    let is_full_cost = operation != "Query" || request["ConsistentRead"] == true;
    units as f64 * if is_full_cost { 1.0 } else { 0.5 }
}

/// The table holds only strings and numbers.
fn compute_item_size(item: &Value) -> usize {
    let attributes = item.as_object().into_iter().flatten();
    let value_size =
        |value: &Value| value["S"].as_str().or(value["N"].as_str()).map_or_default(str::len);
    attributes.map(|(name, value)| name.len() + value_size(value)).sum()
}

impl HttpConnector for MeteredTable {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let table = self.clone();
        let (operation, body) = parse_request(&request);
        HttpConnectorFuture::new(async move {
            Ok(build_response(table.handle_request(operation, body).await))
        })
    }
}

/// Installs a subscriber that counts log output, in the Lambda functions' JSON format.
pub fn init_log_counter() {
    let json_layer =
        fmt::layer().json().flatten_event(true).with_current_span(false).with_target(false);
    tracing_subscriber::registry()
        .with(Targets::new().with_target("towpath", Level::INFO))
        .with(json_layer.with_writer(|| LogCounter))
        .init();
}

struct LogCounter;

impl io::Write for LogCounter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(line);
        LOG_BYTES.fetch_add(line.len(), Relaxed);
        COMMITTED_COUNT.fetch_add(text.matches(r#""message":"committed""#).count(), Relaxed);
        // Warnings are not printed: some benchmarks fail promotions intentionally.
        if text.contains(r#""level":"ERROR""#) {
            eprint!("{text}");
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
