//! Names of resources.

use std::{fmt, str::FromStr};

use super::text::{InvalidValue, define_validated_string, impl_string_serde};

define_validated_string!(
    /// A DNS subdomain name, as used by Kubernetes.
    Name,
    parse_name
);

fn parse_name(text: &str) -> Result<String, InvalidValue> {
    let is_label = |label: &str| {
        let is_allowed = |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-';
        !label.is_empty()
            && label.bytes().all(is_allowed)
            && !label.starts_with('-')
            && !label.ends_with('-')
    };
    if text.len() <= 253 && text.split('.').all(is_label) {
        return Ok(text.to_owned());
    }
    if text.contains("{instance}") {
        return Err(InvalidValue::new(
            text,
            "a valid name",
            "{instance} expands only to an entry of instanced.instances",
        ));
    }
    Err(InvalidValue::new(
        text,
        "a valid name",
        "use at most 253 lower-case letters, digits, '-' and '.', with a letter or digit at each end",
    ))
}

impl Name {
    pub fn default_namespace() -> Self {
        Self("default".to_owned())
    }
}

/// `namespace/name`: an environment, a promotion or an Argo CD application.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QualifiedName {
    pub namespace: Name,
    pub name: Name,
}

pub type EnvName = QualifiedName;
pub type AppName = QualifiedName;

impl QualifiedName {
    /// Qualifies `name` with `namespace`, which defaults to the namespace of `self`.
    pub fn resolve_name(&self, namespace: Option<&Name>, name: &Name) -> Self {
        Self { namespace: namespace.unwrap_or(&self.namespace).clone(), name: name.clone() }
    }
}

impl FromStr for QualifiedName {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let (namespace, name) = match text.split_once('/') {
            Some((namespace, name)) => (namespace.parse()?, name.parse()?),
            None => (Name::default_namespace(), text.parse()?),
        };
        Ok(Self { namespace, name })
    }
}

impl fmt::Display for QualifiedName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

impl_string_serde!(QualifiedName);
