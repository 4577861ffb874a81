//! Creates and parses tokens in the format of `aws eks get-token`.

use std::{collections::BTreeMap, time::Duration};

use aws_credential_types::Credentials;
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use http::Method;
use jiff::{SignedDuration, Timestamp, civil::DateTime, tz::Offset};
use url::{Url, form_urlencoded};

use crate::{
    clients::aws::{Presigner, format_regional_host},
    model::{IdentityToken, OperationError},
};

pub(super) const PREFIX: &str = "k8s-aws-v1.";
pub(super) const AUDIENCE_HEADER: &str = "x-k8s-aws-id";
const GLOBAL_HOST: &str = "sts.amazonaws.com";
const MAX_TOKEN_BYTES: usize = 16 << 10;
const MAX_AGE: SignedDuration = SignedDuration::from_mins(5);
/// How far ahead a signer's clock may be.
const MAX_CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(1);

const ACTION_PARAMETERS: [(&str, &str); 2] =
    [("Action", "GetCallerIdentity"), ("Version", "2011-06-15")];
const SIGNATURE_PARAMETERS: [&str; 6] = [
    "X-Amz-Algorithm",
    "X-Amz-Credential",
    "X-Amz-Date",
    "X-Amz-Expires",
    "X-Amz-SignedHeaders",
    "X-Amz-Signature",
];
const SESSION_TOKEN_PARAMETER: &str = "X-Amz-Security-Token";

/// The stack that a token is valid for.
#[derive(Debug, Clone, PartialEq)]
pub struct Audience {
    pub(super) name: String,
    region: String,
}

/// An STS request rebuilt from a token's signature. It has no `Debug`, as it is a credential.
pub(super) struct SignedRequest {
    pub host: String,
    pub url: Url,
}

impl Audience {
    pub fn new(account: &str, region: &str, stack: &str) -> Self {
        Self { name: format!("towpath-{account}-{region}-{stack}"), region: region.to_owned() }
    }

    pub fn create_token(&self, credentials: Credentials, now: Timestamp) -> IdentityToken {
        let region = &self.region;
        let lifetime = Duration::from_mins(1);
        let presigner = Presigner { credentials, service: "sts", region, now, lifetime };
        let unsigned_url = build_sts_url(&format_regional_host("sts", region));
        let url = presigner.sign(&Method::GET, unsigned_url, &[(AUDIENCE_HEADER, &self.name)]);
        IdentityToken(format!("{PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(url.as_str())))
    }

    pub(super) fn format_token_hint(&self) -> String {
        let Self { name, region } = self;
        format!("generate a token with `aws eks get-token --region {region} --cluster-name {name}`")
    }

    pub(super) fn parse_token(
        &self,
        token: &IdentityToken,
        now: Timestamp,
    ) -> Result<SignedRequest, OperationError> {
        self.extract_signed_request(token.0.trim(), now).map_err(|reason| {
            OperationError::terminal(format!("the identity {reason}; {}", self.format_token_hint()))
        })
    }

    fn extract_signed_request(
        &self,
        token: &str,
        now: Timestamp,
    ) -> Result<SignedRequest, &'static str> {
        let encoded = token.strip_prefix(PREFIX).filter(|_| token.len() <= MAX_TOKEN_BYTES);
        let decoded = encoded.and_then(|text| BASE64_URL_SAFE_NO_PAD.decode(text).ok());
        let signed_url = decoded.ok_or("is not a token")?;

        // Full prefixes are compared, so URL parsing cannot affect which host is called.
        let global_host = (!self.region.starts_with("cn-")).then(|| GLOBAL_HOST.to_owned());
        let (host, query) =
            (global_host.into_iter().chain([format_regional_host("sts", &self.region)]))
                .find_map(|host| {
                    let query = signed_url.strip_prefix(format!("https://{host}/?").as_bytes())?;
                    Some((host, query))
                })
                .ok_or("is not signed for STS in this stack's region")?;

        let mut parameters = BTreeMap::new();
        for (name, value) in form_urlencoded::parse(query) {
            if parameters.insert(name, value).is_some() {
                return Err("repeats a parameter");
            }
        }
        if !ACTION_PARAMETERS
            .iter()
            .all(|(name, value)| parameters.remove(*name).as_deref() == Some(*value))
        {
            return Err("is not a GetCallerIdentity request");
        }
        if !parameters
            .keys()
            .all(|name| SIGNATURE_PARAMETERS.contains(&&**name) || name == SESSION_TOKEN_PARAMETER)
        {
            return Err("has a query parameter that is not a signature parameter");
        }
        if !SIGNATURE_PARAMETERS.iter().all(|name| parameters.contains_key(*name)) {
            return Err("is not signed");
        }
        if parameters["X-Amz-SignedHeaders"] != format!("host;{AUDIENCE_HEADER}") {
            return Err("does not sign exactly the headers host and x-k8s-aws-id");
        }
        let signed_at = DateTime::strptime("%Y%m%dT%H%M%SZ", &*parameters["X-Amz-Date"])
            .and_then(|time| Offset::UTC.to_timestamp(time))
            .map_err(|_| "has an invalid X-Amz-Date")?;
        match signed_at.duration_until(now) {
            age if age > MAX_AGE => return Err("is over five minutes old"),
            age if age < -MAX_CLOCK_SKEW => {
                return Err("has an X-Amz-Date in the future, so check the system clock");
            }
            _ => {}
        }
        let mut url = build_sts_url(&host);
        url.query_pairs_mut().extend_pairs(parameters);
        Ok(SignedRequest { host, url })
    }
}

fn build_sts_url(host: &str) -> Url {
    Url::parse_with_params(&format!("https://{host}/"), ACTION_PARAMETERS)
        .expect("the region is a valid DNS label")
}
