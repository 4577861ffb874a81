//! The [`Renderer`] that invokes the `render` function.

use std::{sync::OnceLock, time::Duration};

use async_trait::async_trait;
use aws_config::{SdkConfig, timeout::TimeoutConfig};
use aws_credential_types::provider::ProvideCredentials;
use aws_sdk_lambda::{Client, config::Builder};
use http::Method;
use jiff::Timestamp;
use serde_json::Value;
use url::Url;

use super::{
    RenderRequest, RenderResponse,
    payload::{PresignedUrl, RenderPayload, delete_object},
};
use crate::{
    clients::aws::{Presigner, describe_error, format_regional_host},
    model::OperationError,
    render::{Output, RenderJob, Renderer},
    store::generate_id,
};

/// Longer than the function's own timeout.
const INVOKE_TIMEOUT: Duration = Duration::from_secs(100);
const PRESIGNED_URL_TTL: Duration = Duration::from_mins(5);

pub struct RenderFunction {
    aws: SdkConfig,
    region: String,
    name: String,
    bucket_url: Url,
    lambda: OnceLock<Client>,
}

impl RenderFunction {
    pub fn new(
        aws: &SdkConfig,
        name: String,
        bucket: &str,
        s3_endpoint: Option<Url>,
    ) -> Result<Self, String> {
        let region = aws.region().map_or_default(ToString::to_string);
        let bucket = match s3_endpoint {
            Some(endpoint) => endpoint.join(&format!("{bucket}/")),
            None => format!("https://{bucket}.{}/", format_regional_host("s3", &region)).parse(),
        };
        let bucket = bucket.map_err(|_| "TOWPATH_RENDER_BUCKET is not a valid bucket name")?;
        Ok(Self { aws: aws.clone(), region, name, bucket_url: bucket, lambda: OnceLock::new() })
    }

    async fn create_presigner(&self) -> Result<Presigner<'_>, OperationError> {
        let build_credentials_error =
            || OperationError::transient("the function has no AWS credentials");
        let provider = self.aws.credentials_provider().ok_or_else(build_credentials_error)?;
        let credentials =
            provider.provide_credentials().await.map_err(|_| build_credentials_error())?;
        let region = &self.region;
        let now = Timestamp::now();
        Ok(Presigner { credentials, service: "s3", region, now, lifetime: PRESIGNED_URL_TTL })
    }

    async fn invoke(&self, request: &RenderRequest) -> Result<RenderPayload, OperationError> {
        let lambda = self.lambda.get_or_init(|| {
            let timeouts = TimeoutConfig::builder().operation_attempt_timeout(INVOKE_TIMEOUT);
            Client::from_conf(Builder::from(&self.aws).timeout_config(timeouts.build()).build())
        });
        let build_invoke_error = |reason: &str| {
            OperationError::transient(format!("the function {} failed: {reason}", self.name))
        };
        let payload = serde_json::to_vec(request).expect("a render request serializes");
        let result = lambda.invoke().function_name(&self.name).payload(payload.into()).send().await;
        let payload = result
            .map_err(|error| build_invoke_error(&describe_error(&error)))?
            .payload
            .unwrap_or_default();
        match serde_json::from_slice(payload.as_ref()) {
            Ok(RenderResponse::Output(output)) => Ok(output),
            Ok(RenderResponse::Error { message, transient: true }) => {
                Err(OperationError::transient(message))
            }
            Ok(RenderResponse::Error { message, .. }) => Err(OperationError::terminal(message)),
            // Lambda's error payload: the function timed out, ran out of memory or crashed.
            Err(_) => {
                let report: Value = serde_json::from_slice(payload.as_ref()).unwrap_or_default();
                Err(build_invoke_error(
                    report["errorMessage"].as_str().unwrap_or("invalid response"),
                ))
            }
        }
    }
}

#[async_trait]
impl Renderer for RenderFunction {
    async fn render(&self, job: RenderJob) -> Result<Output, OperationError> {
        let presigner = self.create_presigner().await?;
        let id = generate_id();
        let presign_url = |method: Method, object: &str| {
            let url = self
                .bucket_url
                .join(&format!("{id}/{object}"))
                .expect("the object key is a valid path");
            PresignedUrl(presigner.sign(&method, url, &[]))
        };
        let job_bytes = tokio::task::spawn_blocking(move || job.to_bytes()).await;
        let job_bytes = job_bytes.map_err(|error| OperationError::transient(error.to_string()))?;
        let request = RenderRequest {
            job: RenderPayload::from_bytes(job_bytes, &presign_url(Method::PUT, "job")).await?,
            job_url: presign_url(Method::GET, "job"),
            output_url: presign_url(Method::PUT, "output"),
        };
        let output = self.invoke(&request).await;
        if matches!(request.job, RenderPayload::Stored) {
            delete_object(presign_url(Method::DELETE, "job")).await;
        }
        let was_stored = matches!(output, Ok(RenderPayload::Stored));
        let bytes = output?.into_bytes(&presign_url(Method::GET, "output")).await;
        if was_stored {
            delete_object(presign_url(Method::DELETE, "output")).await;
        }
        Output::from_bytes(&bytes?)
    }
}
