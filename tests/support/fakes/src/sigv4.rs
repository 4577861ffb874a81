//! Verifies AWS Signature Version 4, in the `Authorization` header or in the query.

use std::collections::BTreeMap;

use axum::http::request::Parts;
use hmac::{Hmac, KeyInit, Mac};
use jiff::{Timestamp, civil::DateTime, tz::Offset};
use sha2::{Digest, Sha256};
use url::form_urlencoded;

#[derive(Debug, Clone)]
pub struct AccessKeys {
    pub id: String,
    pub secret: String,
    /// Required with temporary keys.
    pub session_token: Option<String>,
}

/// The unverified signature fields of a request.
pub struct SignatureClaim {
    pub key_id: String,
    pub region: String,
    pub service: String,
    pub time: Timestamp,
    /// `X-Amz-Expires` of a presigned request, in seconds.
    pub lifetime: Option<i64>,
    pub session_token: Option<String>,
    /// Services quote this when a signature does not match.
    pub canonical_request: String,
    date: String,
    scope: String,
    signature: String,
}

impl SignatureClaim {
    /// Returns `None` if `request` is unsigned, or lacks a header listed in `SignedHeaders`.
    pub fn from_request(request: &Parts, body: &[u8]) -> Option<Self> {
        let header = |name: &str| request.headers.get(name)?.to_str().ok();
        let query = request.uri.query().unwrap_or_default();
        let query: Vec<(String, String)> =
            form_urlencoded::parse(query.as_bytes()).into_owned().collect();
        let fields: BTreeMap<&str, &str> = match header("authorization") {
            Some(text) => (text.strip_prefix("AWS4-HMAC-SHA256 ")?.split(','))
                .filter_map(|field| field.trim().split_once('='))
                .chain(header("x-amz-date").map(|date| ("Date", date)))
                .chain(header("x-amz-security-token").map(|token| ("Security-Token", token)))
                .collect(),
            None => (query.iter())
                .filter_map(|(name, value)| Some((name.strip_prefix("X-Amz-")?, value.as_str())))
                .collect(),
        };
        let (key_id, scope) = fields.get("Credential")?.split_once('/')?;
        let [_, region, service, "aws4_request"] = scope.split('/').collect::<Vec<_>>()[..] else {
            return None;
        };
        let date = *fields.get("Date")?;
        let signed_headers = *fields.get("SignedHeaders")?;
        let lifetime = fields.get("Expires").and_then(|seconds| seconds.parse().ok());

        let unsigned = query.iter().filter(|(name, _)| name != "X-Amz-Signature");
        let mut pairs: Vec<_> =
            unsigned.map(|(name, value)| (percent_encode(name), percent_encode(value))).collect();
        pairs.sort();
        let pairs: Vec<_> = pairs.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let lines = signed_headers
            .split(';')
            .map(|name| Some(format!("{name}:{}\n", header(name)?.trim())));
        // Only S3 signs the path without re-encoding, and omits the body of a presigned request.
        let (path, payload) = match (service, header("x-amz-content-sha256")) {
            ("s3", payload_hash) => {
                (request.uri.path().into(), payload_hash.unwrap_or("UNSIGNED-PAYLOAD").into())
            }
            _ => (request.uri.path().replace('%', "%25"), hex::encode(Sha256::digest(body))),
        };
        let method = &request.method;
        let query = pairs.join("&");
        let headers = lines.collect::<Option<String>>()?;
        Some(Self {
            key_id: key_id.into(),
            region: region.into(),
            service: service.into(),
            time: Offset::UTC
                .to_timestamp(DateTime::strptime("%Y%m%dT%H%M%SZ", date).ok()?)
                .ok()?,
            lifetime,
            session_token: fields.get("Security-Token").map(|token| token.to_string()),
            canonical_request: format!(
                "{method}\n{path}\n{query}\n{headers}\n{signed_headers}\n{payload}"
            ),
            date: date.into(),
            scope: scope.into(),
            signature: fields.get("Signature")?.to_string(),
        })
    }

    pub fn is_signed_with(&self, keys: &AccessKeys) -> bool {
        let Self { date, scope, .. } = self;
        let digest = hex::encode(Sha256::digest(&self.canonical_request));
        let text = format!("AWS4-HMAC-SHA256\n{date}\n{scope}\n{digest}");
        let first_key = format!("AWS4{}", keys.secret).into_bytes();
        let signature = scope.split('/').chain([text.as_str()]).fold(first_key, |key, part| {
            let mac = Hmac::<Sha256>::new_from_slice(&key).unwrap();
            mac.chain_update(part).finalize().into_bytes().to_vec()
        });
        hex::encode(signature) == self.signature && self.session_token == keys.session_token
    }
}

fn percent_encode(text: &str) -> String {
    let encode_byte = |byte: u8| match byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    text.bytes().map(encode_byte).collect()
}
