//! Helpers shared by the AWS clients: host names, presigned URLs and error formatting.

use std::time::Duration;

use aws_credential_types::Credentials;
use aws_sdk_sqs::error::ProvideErrorMetadata;
use aws_sigv4::{
    http_request::{
        PercentEncodingMode, SignableBody, SignableRequest, SignatureLocation, SigningSettings,
        UriPathNormalizationMode, sign,
    },
    sign::v4::SigningParams,
};
use http::Method;
use jiff::Timestamp;
use url::Url;

use super::http::get_root_cause;

/// Returns a host name such as `sts.eu-west-1.amazonaws.com`.
pub fn format_regional_host(service: &str, region: &str) -> String {
    let china_suffix = if region.starts_with("cn-") { ".cn" } else { "" };
    format!("{service}.{region}.amazonaws.com{china_suffix}")
}

/// Returns the service's error message or code, or else the root cause of the transport error.
pub fn describe_error(error: &(impl ProvideErrorMetadata + std::error::Error + 'static)) -> String {
    error.message().or(error.code()).map_or_else(|| get_root_cause(error), str::to_owned)
}

/// Signs requests in the query string, so that another process can send them.
pub struct Presigner<'a> {
    pub credentials: Credentials,
    pub service: &'a str,
    pub region: &'a str,
    pub now: Timestamp,
    pub lifetime: Duration,
}

impl Presigner<'_> {
    pub fn sign(&self, method: &Method, mut url: Url, headers: &[(&str, &str)]) -> Url {
        let mut settings = SigningSettings::default();
        let mut body = SignableBody::empty();
        settings.signature_location = SignatureLocation::QueryParams;
        settings.expires_in = Some(self.lifetime);
        if self.service == "s3" {
            settings.percent_encoding_mode = PercentEncodingMode::Single;
            settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
            body = SignableBody::UnsignedPayload;
        }
        let identity = self.credentials.clone().into();
        let params = SigningParams::builder()
            .identity(&identity)
            .name(self.service)
            .region(self.region)
            .time(self.now.try_into().expect("the current time fits in a SystemTime"))
            .settings(settings)
            .build()
            .expect("every parameter is set");
        let signed =
            SignableRequest::new(method.as_str(), url.as_str(), headers.iter().copied(), body)
                .and_then(|request| sign(request, &params.into()))
                .expect("the URL and headers are valid for signing");
        url.query_pairs_mut().extend_pairs(signed.output().params());
        url
    }
}

/// The size limit of a Lambda invocation's request and response payloads.
pub const MAX_PAYLOAD_BYTES: usize = 6 << 20;
/// Matches the function names in the template, so callers need no lookup.
pub fn format_function_name(stack: &str, function: &str) -> String {
    format!("{stack}-{function}")
}

#[cfg(test)]
pub(super) mod testing {
    use std::sync::{Arc, Mutex};

    use aws_config::SdkConfig;
    use axum::{Router, body::Bytes};
    use fakes::Server;
    use http::StatusCode;
    use serde_json::Value;

    use super::Credentials;

    /// A fake AWS JSON-protocol service on loopback that records its requests.
    pub struct FakeAwsService {
        pub aws: SdkConfig,
        requests: Arc<Mutex<Vec<Value>>>,
        _server: Server,
    }

    impl FakeAwsService {
        pub async fn start(
            handler: impl Fn(&Value) -> (u16, Value) + Clone + Send + Sync + 'static,
        ) -> Self {
            let requests = Arc::new(Mutex::new(Vec::new()));
            let request_log = requests.clone();
            let respond = async move |body: Bytes| {
                let request = serde_json::from_slice(&body).unwrap();
                let (status, body) = handler(&request);
                request_log.lock().unwrap().push(request);
                (StatusCode::from_u16(status).unwrap(), body.to_string())
            };
            let server = Server::start(|_| Router::new().fallback(respond)).await;
            let aws = aws_config::from_env()
                .region("eu-west-1")
                .credentials_provider(Credentials::new("test", "test", None, None, "test"))
                .endpoint_url(server.url());
            Self { aws: aws.load().await, requests, _server: server }
        }

        pub fn get_requests(&self) -> Vec<Value> {
            self.requests.lock().unwrap().clone()
        }
    }
}
