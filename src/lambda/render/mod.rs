//! `render`: runs the render tools for `promote` and `api`. Its role has no read permissions, so
//! payloads too large for an invocation go through S3, with presigned URLs in the request.

mod client;
mod payload;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub(super) use self::client::RenderFunction;
use self::payload::{PresignedUrl, RenderPayload};
use super::{InvocationError, parse_event};
use crate::{
    model::OperationError,
    render::{RenderJob, Renderer},
};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct RenderRequest {
    job: RenderPayload,
    /// The presigned GET URL of a job stored in S3.
    job_url: PresignedUrl,
    /// The presigned PUT URL for output that is too large to return inline.
    output_url: PresignedUrl,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum RenderResponse {
    Output(RenderPayload),
    #[serde(rename = "fault")]
    Error {
        message: String,
        transient: bool,
    },
}

pub(super) async fn handle_event(
    renderer: &dyn Renderer,
    event: &str,
) -> Result<Value, InvocationError> {
    let RenderRequest { job, job_url, output_url } =
        parse_event(event, "render requests from promote and api")?;
    let output = async {
        let job = RenderJob::from_bytes(&job.into_bytes(&job_url).await?)?;
        RenderPayload::from_bytes(renderer.render(job).await?.to_bytes(), &output_url).await
    };
    let to_error_response = |error: OperationError| RenderResponse::Error {
        transient: error.is_transient(),
        message: error.message,
    };
    Ok(json!(output.await.map_or_else(to_error_response, RenderResponse::Output)))
}
