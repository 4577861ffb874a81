//! An in-process, file-backed DynamoDB. The SDK calls it directly, so it is not exposed on a
//! socket.

use std::{fmt, path::Path, sync::Arc};

use aws_sdk_dynamodb::{
    Client, Config,
    config::{BehaviorVersion, Credentials, Region, StalledStreamProtectionConfig},
};
use aws_smithy_runtime_api::{
    client::{
        http::{HttpConnector, HttpConnectorFuture, SharedHttpConnector, http_client_fn},
        orchestrator::{HttpRequest, HttpResponse},
        result::ConnectorError,
    },
    http::StatusCode,
};
use aws_smithy_types::body::SdkBody;
use dynoxide::{Database, DynoxideError};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{Store, StoreError, tasks::DUE_INDEX};

const TABLE: &str = "towpath";

/// The `CreateTable` request body. The SAM template declares the same table.
pub fn build_table_definition() -> Value {
    let build_key_schema = |hash: &str, range: &str| {
        json!([
            {"AttributeName": hash, "KeyType": "HASH"},
            {"AttributeName": range, "KeyType": "RANGE"},
        ])
    };
    let build_attribute =
        |name: &str, kind: &str| json!({"AttributeName": name, "AttributeType": kind});
    json!({
        "TableName": TABLE,
        "BillingMode": "PAY_PER_REQUEST",
        "AttributeDefinitions": [
            build_attribute("pk", "S"),
            build_attribute("sk", "S"),
            build_attribute("dueShard", "S"),
            build_attribute("dueAt", "N"),
        ],
        "KeySchema": build_key_schema("pk", "sk"),
        "GlobalSecondaryIndexes": [{
            "IndexName": DUE_INDEX,
            "KeySchema": build_key_schema("dueShard", "dueAt"),
            "Projection": {"ProjectionType": "KEYS_ONLY"},
        }],
    })
}

pub const TTL_ATTRIBUTE: &str = "expiresAt";

#[derive(Clone)]
pub struct EmbeddedDatabase(Arc<Database>);

impl fmt::Debug for EmbeddedDatabase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Embedded")
    }
}

impl From<DynoxideError> for StoreError {
    fn from(error: DynoxideError) -> Self {
        Self::Unavailable(error.to_string())
    }
}

impl EmbeddedDatabase {
    pub fn open(file: &Path) -> Result<Self, StoreError> {
        Self::with_table(Database::new(&file.to_string_lossy())?)
    }

    pub fn in_memory() -> Result<Self, StoreError> {
        Self::with_table(Database::memory()?)
    }

    fn with_table(database: Database) -> Result<Self, StoreError> {
        let table = database.get_table_metadata(TABLE)?;
        if table.is_none() {
            invoke_operation(&build_table_definition().to_string(), |request| {
                database.create_table(request)
            })?;
        }
        if !table.is_some_and(|table| table.ttl_enabled) {
            let ttl = json!({"AttributeName": TTL_ATTRIBUTE, "Enabled": true});
            let request = json!({"TableName": TABLE, "TimeToLiveSpecification": ttl});
            invoke_operation(&request.to_string(), |request| {
                database.update_time_to_live(request)
            })?;
        }
        Ok(Self(Arc::new(database)))
    }

    pub fn create_store(&self) -> Store {
        Store::new(Client::from_conf(Self::build_config(self.clone()).build()), TABLE)
    }

    /// Builds a client configuration that sends every request to `connector`.
    pub fn build_config(
        connector: impl HttpConnector + 'static,
    ) -> aws_sdk_dynamodb::config::Builder {
        let connector = SharedHttpConnector::new(connector);
        Config::builder()
            .behavior_version(BehaviorVersion::latest())
            .region(Region::new("local"))
            .endpoint_url("http://127.0.0.1")
            .credentials_provider(Credentials::new("local", "local", None, None, "embedded"))
            .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
            .http_client(http_client_fn(move |_, _| connector.clone()))
    }

    /// Emulates DynamoDB's automatic TTL deletion.
    pub fn delete_expired_items(&self) -> Result<usize, StoreError> {
        Ok(self.0.sweep_ttl()?)
    }

    /// Handles one request in DynamoDB's JSON protocol and returns the status code and body.
    pub fn handle_request(&self, operation: &str, body: &str) -> (u16, String) {
        let database = &self.0;
        let result = match operation {
            "GetItem" => invoke_operation(body, |request| database.get_item(request)),
            "BatchGetItem" => invoke_operation(body, |request| database.batch_get_item(request)),
            "Query" => invoke_operation(body, |request| database.query(request)),
            "Scan" => invoke_operation(body, |request| database.scan(request)),
            "PutItem" => invoke_operation(body, |request| database.put_item(request)),
            "UpdateItem" => invoke_operation(body, |request| database.update_item(request)),
            "TransactWriteItems" => {
                invoke_operation(body, |request| database.transact_write_items(request))
            }
            other => {
                Err(DynoxideError::ValidationException(format!("unsupported operation {other}")))
            }
        };
        match result {
            Ok(json) => (200, json),
            Err(error) => (error.status_code(), error.to_json()),
        }
    }
}

fn invoke_operation<In: DeserializeOwned, Out: Serialize>(
    body: &str,
    action: impl FnOnce(In) -> Result<Out, DynoxideError>,
) -> Result<String, DynoxideError> {
    let to_serialization_error =
        |error: serde_json::Error| DynoxideError::SerializationException(error.to_string());
    serde_json::to_string(&action(serde_json::from_str(body).map_err(to_serialization_error)?)?)
        .map_err(to_serialization_error)
}

/// Returns the operation name and JSON body of an SDK request.
pub fn parse_request(request: &HttpRequest) -> (String, String) {
    let target = request.headers().get("x-amz-target").unwrap_or_default();
    let body = String::from_utf8_lossy(request.body().bytes().unwrap_or_default());
    (target.rsplit('.').next().unwrap_or_default().to_owned(), body.into_owned())
}

pub fn build_response((status, body): (u16, String)) -> HttpResponse {
    HttpResponse::new(
        StatusCode::try_from(status).expect("the status code is valid"),
        SdkBody::from(body),
    )
}

impl HttpConnector for EmbeddedDatabase {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let embedded = self.clone();
        let (operation, body) = parse_request(&request);
        HttpConnectorFuture::new(async move {
            let response =
                tokio::task::spawn_blocking(move || embedded.handle_request(&operation, &body));
            response
                .await
                .map(build_response)
                .map_err(|error| ConnectorError::other(error.into(), None))
        })
    }
}
