//! Connections (outbound access to a service) and Receivers (inbound webhook endpoints).

use std::{collections::BTreeMap, path::PathBuf, str::FromStr};

use serde::{Deserialize, Serialize};
use url::Url;

use super::{
    DOCKER_HUB, InvalidValue, Labels, Name, Selector,
    git::{
        convert_ssh_to_https, format_location, is_plain_http, is_valid_url_text, redact_url_error,
        reject_credentials,
    },
    image::canonicalize_location,
    is_within,
    text::{impl_canonical_traits, is_token},
};

/// Metadata of a resource that is shared by all namespaces if `namespace` is unset.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
pub struct SharedMetadata {
    pub name: Name,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<Name>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: Labels,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: Labels,
}

impl SharedMetadata {
    /// Whether a Freeze or Notifier with `selector` applies to an environment in `namespace` with
    /// `labels`. A namespaced one applies only within its namespace.
    pub fn covers_environment(
        &self,
        selector: Option<&Selector>,
        namespace: &Name,
        labels: &Labels,
    ) -> bool {
        self.namespace.as_ref().is_none_or(|own_namespace| own_namespace == namespace)
            && selector.is_none_or(|selector| selector.matches(labels))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
pub struct Connection {
    pub metadata: SharedMetadata,
    pub spec: ConnectionSpec,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ConnectionSpec {
    #[serde(rename = "type")]
    pub service: Service,
    pub url: UrlPrefix,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub provider: Option<Provider>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub auth_secret: Option<SecretRef>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cert_secret: Option<SecretRef>,
    /// The namespaces that may use a shared Connection. Defaults to all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespaces: Option<Vec<Name>>,
    /// Whether writes to GitHub are throttled to comply with its rate limits. Defaults to true.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pace_writes: Option<bool>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Service {
    Git,
    Image,
    Helm,
    ArgoCd,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Provider {
    GitHub,
    Gitea,
    GitLab,
}

impl Provider {
    /// The provider of a well-known `host`, which needs no Connection to specify it.
    pub fn from_host(host: &str) -> Option<Self> {
        match host {
            "github.com" => Some(Self::GitHub),
            "gitlab.com" => Some(Self::GitLab),
            _ => None,
        }
    }
}

/// The location of a secret. The secret value is never stored.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub enum SecretRef {
    SecretsManager(String),
    Ssm(String),
    Env(String),
    File(PathBuf),
}

/// The host and path prefix that a Connection applies to, with or without a scheme.
#[derive(Debug, Clone)]
pub struct UrlPrefix {
    original: String,
    canonical: String,
    http: Option<Url>,
}

impl UrlPrefix {
    /// `host[:port][/path]`, in lower case and without `.git`.
    pub fn canonical(&self) -> &str {
        &self.canonical
    }

    /// The URL, if the input had an `http://` or `https://` scheme.
    pub fn http_url(&self) -> Option<&Url> {
        self.http.as_ref()
    }

    /// Whether `location`, a canonical `host/path`, is at or below this prefix.
    pub fn contains(&self, location: &str) -> bool {
        is_within(&location.to_lowercase(), &self.canonical)
    }
}

impl FromStr for UrlPrefix {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let invalid = || {
            InvalidValue::new(
                text,
                "a URL",
                "write it like https://github.com/acme or ghcr.io/acme",
            )
        };
        let is_http = text.starts_with("http://") || text.starts_with("https://");
        let absolute_url = match (convert_ssh_to_https(text)?, text.split_once("://")) {
            (Some(https), _) => https,
            _ if is_http => text.to_owned(),
            (_, Some(("oci", rest))) => format!("https://{rest}"),
            (_, Some(_)) => return Err(redact_url_error(text, invalid())),
            (_, None) => format!("https://{text}"),
        };
        let url = Url::parse(&absolute_url).map_err(|_| redact_url_error(text, invalid()))?;
        reject_credentials(&url)?;
        if !is_plain_http(&url)
            || !is_valid_url_text(text)
            || !url.username().is_empty()
            || is_token(text)
        {
            return Err(invalid());
        }
        let normalized = canonicalize_location(&format_location(&url)).to_lowercase();
        // `docker login` records Docker Hub as https://index.docker.io/v1/.
        let canonical = match normalized.strip_suffix("/v1") {
            Some(DOCKER_HUB) => DOCKER_HUB,
            _ => normalized.trim_suffix(".git"),
        };
        Ok(Self {
            original: text.to_owned(),
            canonical: canonical.to_owned(),
            http: is_http.then_some(url),
        })
    }
}

impl_canonical_traits!(UrlPrefix);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
pub struct Receiver {
    pub metadata: SharedMetadata,
    pub spec: ReceiverSpec,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct ReceiverSpec {
    pub sender: Sender,
    pub secret: SecretRef,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Sender {
    GitHub,
    Distribution,
    DockerHub,
    Harbor,
    Quay,
    GitLab,
    Gitea,
    Acr,
    Artifactory,
    ArgoCd,
    Generic,
}
