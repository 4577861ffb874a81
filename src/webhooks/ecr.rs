//! ECR's events, which arrive through EventBridge and are authenticated by IAM.

use serde::Deserialize;

use super::{Event, WebhookError, event::Push};

pub fn parse_event(event: &serde_json::Value) -> Result<Event, WebhookError> {
    let Envelope { source, detail_type, account, region, detail } = Envelope::deserialize(event)?;
    if (source.as_str(), detail_type.as_str()) != ("aws.ecr", "ECR Image Action") {
        return Ok(Event::ignored(&detail_type));
    }
    let Detail { action_type, result, repository_name, image_tag } = Detail::deserialize(detail)?;
    if (action_type.as_str(), result.as_str()) != ("PUSH", "SUCCESS") {
        return Ok(Event::ignored(&format!("{action_type} {result}")));
    }
    let domain_suffix = if region.starts_with("cn-") { ".cn" } else { "" };
    let repo = format!("{account}.dkr.ecr.{region}.amazonaws.com{domain_suffix}/{repository_name}");
    Ok(Event::from_image_pushes([Push::new(&repo, image_tag.as_deref())]))
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Envelope {
    source: String,
    detail_type: String,
    account: String,
    region: String,
    detail: serde_json::Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Detail {
    action_type: String,
    result: String,
    repository_name: String,
    image_tag: Option<String>,
}
