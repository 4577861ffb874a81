//! Image repositories, chart registries, digests and platforms.

use std::{fmt, str::FromStr};

use url::Url;

use super::{
    git::{
        format_location, is_plain_http, is_valid_url_text, redact_url_error, reject_credentials,
    },
    text::{
        InvalidValue, define_validated_string, impl_canonical_traits, impl_string_serde,
        is_lower_hex,
    },
};

pub const DOCKER_HUB: &str = "docker.io";

/// An image repository, without tag or digest. `nginx` equals `docker.io/library/nginx`.
#[derive(Debug, Clone)]
pub struct ImageRepo {
    original: String,
    canonical: String,
}

impl ImageRepo {
    /// `host[:port]/path`.
    pub fn canonical(&self) -> &str {
        &self.canonical
    }

    pub fn get_host(&self) -> &str {
        self.canonical.split_once('/').map_or_default(|(host, _)| host)
    }

    pub fn get_path(&self) -> &str {
        self.canonical.split_once('/').map_or_default(|(_, path)| path)
    }

    /// The last path component, used as the display name.
    pub fn get_short_name(&self) -> &str {
        self.canonical.rsplit('/').next().unwrap_or_default()
    }
}

/// Maps all aliases of a registry host to one name.
pub(super) fn canonicalize_registry_host(host: &str) -> String {
    let host = host.to_lowercase();
    match host.trim_suffix(":443") {
        "index.docker.io" | "registry-1.docker.io" | "registry.hub.docker.com" => DOCKER_HUB.into(),
        other => other.to_owned(),
    }
}

impl FromStr for ImageRepo {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let invalid =
            |remedy| redact_url_error(text, InvalidValue::new(text, "an image repository", remedy));
        if text.contains("://") {
            return Err(invalid("omit the scheme, as in ghcr.io/acme/api"));
        }
        let (host, path) = match text.split_once('/') {
            Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => (host, path),
            _ => (DOCKER_HUB, text),
        };
        if path.contains([':', '@']) {
            return Err(invalid("omit the tag and the digest"));
        }
        let is_alphanumeric = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
        let is_valid_component = |component: &str| {
            component.starts_with(is_alphanumeric)
                && component.ends_with(is_alphanumeric)
                && component.chars().all(|c| is_alphanumeric(c) || "._-".contains(c))
        };
        let is_host = host.chars().all(|c| c.is_ascii_alphanumeric() || ".-:[]".contains(c))
            && Url::parse(&format!("https://{host}")).is_ok();
        if text.len() > 255 || !is_host || !path.split('/').all(is_valid_component) {
            return Err(invalid("write it in lower case, like nginx or ghcr.io/acme/api"));
        }
        let host = canonicalize_registry_host(host);
        let library = if host == DOCKER_HUB && !path.contains('/') { "library/" } else { "" };
        Ok(Self { original: text.to_owned(), canonical: format!("{host}/{library}{path}") })
    }
}

impl_canonical_traits!(ImageRepo);

/// A chart location: an `http(s)://` index or an `oci://` registry.
#[derive(Debug, Clone)]
pub struct ChartRegistry {
    original: String,
    canonical: String,
    index: Option<Url>,
}

impl ChartRegistry {
    /// `host[:port]/path`, without the scheme.
    pub fn canonical(&self) -> &str {
        &self.canonical
    }

    /// URL of the directory that contains `index.yaml`. `None` for an OCI registry.
    pub fn get_index_base_url(&self) -> Option<&Url> {
        self.index.as_ref()
    }

    /// The repository that contains `chart`, if this is an OCI registry.
    pub fn get_oci_repository(&self, chart: &str) -> Option<Result<ImageRepo, InvalidValue>> {
        self.index.is_none().then(|| format!("{}/{chart}", self.canonical).parse())
    }
}

impl FromStr for ChartRegistry {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let invalid = || {
            InvalidValue::new(
                text,
                "a chart registry",
                "write it like https://charts.example.com or oci://ghcr.io/acme/charts",
            )
        };
        let oci = text.strip_prefix("oci://");
        let absolute_url = oci.map_or_else(|| text.to_owned(), |rest| format!("https://{rest}"));
        let url = Url::parse(&absolute_url).map_err(|_| redact_url_error(text, invalid()))?;
        reject_credentials(&url)?;
        if !is_plain_http(&url) || !is_valid_url_text(text) || !url.username().is_empty() {
            return Err(invalid());
        }
        Ok(Self {
            original: text.to_owned(),
            canonical: canonicalize_location(&format_location(&url)),
            index: oci.is_none().then_some(url),
        })
    }
}

/// Canonicalizes the host in `host[:port][/path]`.
pub(super) fn canonicalize_location(location: &str) -> String {
    match location.split_once('/') {
        Some((host, path)) => format!("{}/{path}", canonicalize_registry_host(host)),
        None => canonicalize_registry_host(location),
    }
}

impl_canonical_traits!(ChartRegistry);

define_validated_string!(
    /// The name of a Helm chart.
    ChartName,
    parse_chart_name
);

fn parse_chart_name(text: &str) -> Result<String, InvalidValue> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if text.len() <= 250 && text.starts_with(char::is_alphanumeric) && text.chars().all(is_allowed)
    {
        return Ok(text.to_owned());
    }
    Err(InvalidValue::new(
        text,
        "a chart name",
        "use letters, digits, '.', '_' and '-', and put any path in registryURL",
    ))
}

define_validated_string!(
    /// The digest of a manifest, such as `sha256:…`.
    Digest,
    parse_digest
);

fn parse_digest(text: &str) -> Result<String, InvalidValue> {
    match text.split_once(':') {
        Some(("sha256", hex)) if hex.len() == 64 && is_lower_hex(hex) => Ok(text.to_owned()),
        Some(("sha512", hex)) if hex.len() == 128 && is_lower_hex(hex) => Ok(text.to_owned()),
        _ => Err(InvalidValue::new(text, "a digest", "write sha256: and 64 hex digits")),
    }
}

/// Whether `text` is a valid image tag.
pub fn is_tag(text: &str) -> bool {
    let is_word_char = |c: char| c.is_ascii_alphanumeric() || c == '_';
    text.len() <= 128
        && text.starts_with(is_word_char)
        && text.chars().all(|c| is_word_char(c) || c == '.' || c == '-')
}

/// Whether `tag` identifies a signature, attestation or other referrer of a digest.
pub fn is_signature_tag(tag: &str) -> bool {
    let digest = tag.split_once('.').map_or(tag, |(digest, _)| digest);
    digest.strip_prefix("sha256-").is_some_and(|hex| hex.len() == 64 && is_lower_hex(hex))
}

/// `os/arch[/variant]`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Platform {
    pub os: String,
    pub architecture: String,
    pub variant: Option<String>,
}

impl FromStr for Platform {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "._".contains(c);
        let components: Vec<&str> = text.split('/').collect();
        let is_valid_component = |component: &&str| {
            (1..=32).contains(&component.len()) && component.chars().all(is_allowed)
        };
        if !(2..=3).contains(&components.len()) || !components.iter().all(is_valid_component) {
            return Err(InvalidValue::new(
                text,
                "a platform",
                "write it like linux/amd64 or linux/arm/v7",
            ));
        }
        Ok(Self {
            os: components[0].to_owned(),
            architecture: components[1].to_owned(),
            variant: components.get(2).map(|variant| (*variant).to_owned()),
        })
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.os, self.architecture)?;
        self.variant.iter().try_for_each(|variant| write!(f, "/{variant}"))
    }
}

impl_string_serde!(Platform);
