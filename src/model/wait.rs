//! `verification.waitFor`: conditions that live objects must meet for a state to be healthy.

use std::{collections::BTreeMap, fmt, str::FromStr, sync::LazyLock};

use regex::{Captures, Regex, RegexBuilder};
use serde::{Deserialize, Serialize};

use super::{
    AppUpdate, CommitId, InvalidValue, KeyPath, Name, NamePattern, Part, PartName, parse_api_group,
    text::{define_validated_string, impl_canonical_traits},
};

/// The JSON Schema types that an editor infers for unquoted values such as `True` or `3`.
#[cfg(feature = "cli")]
const SCALAR_TYPES: [&str; 3] = ["string", "boolean", "integer"];

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct WaitFor {
    /// The environment's Argo CD application that manages the object.
    pub app_name: NamePattern,
    pub api_version: GroupVersion,
    pub kind: ApiIdentifier,
    pub name: NamePattern,
    /// Defaults to the namespace to which the application deploys the object.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<NamePattern>,
    /// Requires all of the object's pods to be updated and available.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub rollout: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<ExpectedCondition>,
    /// For each path, a regex that matches the whole value, or `*` for any value.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[cfg_attr(feature = "cli", schemars(extend("additionalProperties" = {"type": SCALAR_TYPES})))]
    pub fields: BTreeMap<FieldPath, ValuePattern>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct ExpectedCondition {
    #[serde(rename = "type")]
    pub kind: ApiIdentifier,
    /// Defaults to True.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "cli", schemars(extend("type" = SCALAR_TYPES)))]
    pub status: Option<ApiIdentifier>,
}

impl ExpectedCondition {
    pub fn get_status(&self) -> &str {
        self.status.as_ref().map_or("True", ApiIdentifier::as_str)
    }
}

/// A [`WaitFor`] with `{instance}` expanded for one part.
#[derive(Debug, Clone)]
pub struct ResolvedWait<'a> {
    pub spec: &'a WaitFor,
    pub name: Name,
    pub namespace: Option<Name>,
}

impl WaitFor {
    /// `None` if `app_name` refers to an application other than `app`.
    pub fn resolve_for_app(
        &self,
        part: &PartName,
        app: &AppUpdate,
    ) -> Option<Result<ResolvedWait<'_>, InvalidValue>> {
        self.app_name.expand_for_part(part).ok().filter(|name| *name == app.app_name)?;
        let namespace = self.namespace.as_ref().map(|name| name.expand_for_part(part)).transpose();
        let names = self.name.expand_for_part(part).and_then(|name| Ok((name, namespace?)));
        Some(names.map(|(name, namespace)| ResolvedWait { spec: self, name, namespace }))
    }
}

impl Part<'_> {
    /// Resolves the `specs` that apply to this part, each with the index of its application.
    pub fn resolve_waits<'w>(
        &self,
        specs: &'w [WaitFor],
    ) -> Vec<(usize, Result<ResolvedWait<'w>, InvalidValue>)> {
        let apps = self.mechanisms.app_updates.iter().enumerate();
        let resolve_app_waits = |(index, app)| {
            specs
                .iter()
                .filter_map(move |spec| Some((index, spec.resolve_for_app(&self.name, app)?)))
        };
        apps.flat_map(resolve_app_waits).collect()
    }
}

/// `Cluster orders in shop-prod: condition Ready is True`.
impl fmt::Display for WaitFor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rollout = self.rollout.then(|| "it has rolled out".to_owned());
        let conditions =
            self.conditions.iter().map(|c| format!("condition {} is {}", c.kind, c.get_status()));
        let fields = self.fields.iter().map(|(path, pattern)| match pattern.is_any() {
            true => format!("{path} is set"),
            false => format!("{path} matches {pattern}"),
        });
        let clauses: Vec<_> = rollout.into_iter().chain(conditions).chain(fields).collect();
        write!(f, "{} {} in {}: {}", self.kind, self.name, self.app_name, clauses.join(", "))
    }
}

define_validated_string!(
    /// `v1` or `apps/v1`.
    GroupVersion,
    parse_group_version
);

fn parse_group_version(text: &str) -> Result<String, InvalidValue> {
    let has_version = text.rsplit('/').next().is_some_and(|version| !version.contains('.'));
    match has_version && text.splitn(2, '/').all(|segment| segment.parse::<Name>().is_ok()) {
        true => Ok(text.to_owned()),
        false => Err(InvalidValue::new(text, "an API version", "write it like v1 or apps/v1")),
    }
}

impl GroupVersion {
    pub fn get_group(&self) -> &str {
        parse_api_group(&self.0)
    }

    pub fn get_version(&self) -> &str {
        self.0.split_once('/').map_or(&self.0, |(_, version)| version)
    }
}

define_validated_string!(
    /// A kind, or a condition's type or status.
    ApiIdentifier,
    parse_api_identifier
);

fn parse_api_identifier(text: &str) -> Result<String, InvalidValue> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "./_-".contains(c);
    match (1..=316).contains(&text.len()) && text.chars().all(is_allowed) {
        true => Ok(text.to_owned()),
        false => {
            Err(InvalidValue::new(text, "an identifier", "use the exact API value, like Ready"))
        }
    }
}

/// `status.containerStatuses[0].ready` or `metadata.annotations["a.b/c"]`.
#[derive(Debug, Clone)]
pub struct FieldPath {
    original: String,
    canonical: KeyPath,
}

impl FieldPath {
    pub fn segments(&self) -> &[String] {
        self.canonical.segments()
    }
}

impl FromStr for FieldPath {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        static QUOTED_KEY: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r#"\["([^"\\\[\]]+)"\]"#).expect("the regex is valid"));
        let dotted = QUOTED_KEY
            .replace_all(text, |key: &Captures| format!(".{}", key[1].replace('.', r"\.")));
        // Rejects JSONPath syntax, which would otherwise parse as a key that never matches.
        let canonical = dotted.parse().ok().filter(|_| !dotted.contains(['{', '$', '*', ' ']));
        let remedy =
            r#"write it like status.phase, status.pods[0].ready or metadata.labels["a.b/c"]"#;
        let canonical = canonical.ok_or_else(|| InvalidValue::new(text, "a field path", remedy))?;
        Ok(Self { original: text.to_owned(), canonical })
    }
}

impl_canonical_traits!(FieldPath);

define_validated_string!(
    /// A regex that must match an entire value, or `*`. It may contain `{commit}`.
    ValuePattern,
    |text: &str| compile_pattern(text, "").map(|_| text.to_owned())
);

impl ValuePattern {
    pub fn is_any(&self) -> bool {
        self.0 == "*"
    }

    /// `{commit}` matches any of `commits`.
    pub fn matches(&self, value: &str, commits: &[CommitId]) -> bool {
        let is_match = |commit: &str| {
            compile_pattern(&self.0, commit).is_ok_and(|regex| regex.is_match(value))
        };
        match self.0.contains(COMMIT_PLACEHOLDER) {
            true => commits.iter().any(|commit| is_match(commit.as_str())),
            false => is_match(""),
        }
    }
}

const COMMIT_PLACEHOLDER: &str = "{commit}";

fn compile_pattern(text: &str, commit: &str) -> Result<Regex, InvalidValue> {
    let invalid = |remedy: &str| InvalidValue::new(text, "a regular expression", remedy);
    if text.len() > 256 {
        return Err(invalid("use at most 256 bytes"));
    }
    let compile = |pattern: &str| {
        RegexBuilder::new(pattern).size_limit(1 << 20).build().map_err(|error| {
            let error = error.to_string();
            invalid(error.lines().last().unwrap_or_default().trim_start_matches("error: "))
        })
    };
    let pattern = if text == "*" {
        "(?s).*"
    } else {
        &text.replace(COMMIT_PLACEHOLDER, &format!("(?:{commit})"))
    };
    // Compiles the unanchored pattern first, so that `a)|(b` cannot escape the anchors.
    compile(pattern).and_then(|_| compile(&format!(r"\A(?:{pattern})\z")))
}
