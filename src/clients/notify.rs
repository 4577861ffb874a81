//! Posts a notification to Slack, or as signed JSON to any URL.

use std::time::Duration;

use hmac::{Hmac, KeyInit, Mac};
use reqwest::{header::CONTENT_TYPE, redirect};
use secrecy::{ExposeSecret, SecretString};
use serde_json::json;
use sha2::Sha256;
use url::Url;

use super::{Access, http};
use crate::model::{Channel, Notification, OperationError};

const TIMEOUT: Duration = Duration::from_secs(10);

/// Errors include neither the URL path nor the response body, as either may be a secret.
pub async fn post_notification(
    channel: Channel,
    url: &SecretString,
    key: Option<&SecretString>,
    notification: &Notification,
) -> Result<(), OperationError> {
    let url = Url::parse(url.expose_secret())
        .map_err(|_| OperationError::transient("urlSecret does not contain a valid URL"))?;
    let body = match channel {
        // Unescaped, a reason could mention a whole channel or hide a link.
        Channel::Slack => json!({"text": notification.text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")}),
        Channel::Webhook => json!(notification),
    }
    .to_string();
    let client = http::create_client_builder(&Access::default())?
        .timeout(TIMEOUT)
        .redirect(redirect::Policy::none());
    let mut request = client
        .build()
        .map_err(http::convert_transport_error)?
        .post(url)
        .header(CONTENT_TYPE, "application/json");
    if let Some(key) = key {
        let mac = Hmac::<Sha256>::new_from_slice(key.expose_secret().as_bytes())
            .expect("HMAC accepts keys of any length");
        let signature = hex::encode(mac.chain_update(&body).finalize().into_bytes());
        request = request.header("x-towpath-signature-256", format!("sha256={signature}"));
    }
    let response = request.body(body).send().await.map_err(http::convert_transport_error)?;
    match response.status() {
        status if status.is_success() => Ok(()),
        status => Err(http::build_status_error(
            status,
            response.headers(),
            format!("the endpoint answered {status}"),
        )),
    }
}
