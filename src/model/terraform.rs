//! Terraform modules that are pinned to a state's commit.

use std::{collections::BTreeMap, fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    CommitId, InvalidValue, RepoPath, RepoUrl,
    text::{define_validated_string, impl_string_serde},
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct TerraformUpdate {
    pub modules: Vec<TerraformModule>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct TerraformModule {
    /// The label of its `module` block.
    pub name: Identifier,
    pub source: ModuleSource,
    /// The `.tf.json` file to write. towpath overwrites the entire file.
    pub file: RepoPath,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub inputs: BTreeMap<Identifier, Input>,
    /// Path of the inputs' JSON Schema, relative to the module directory. Defaults to schema.json
    /// if that file exists.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schema: Option<RepoPath>,
    /// The module outputs to re-export, each as `<module>_<output>`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub outputs: Vec<Identifier>,
    /// Like `outputs`, but marked sensitive so that Terraform does not print them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sensitive_outputs: Vec<Identifier>,
    /// Maps each of the module's providers to a provider configuration.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub providers: BTreeMap<ProviderName, ProviderName>,
}

/// Any JSON value. This is the only field in which unquoted numbers and booleans keep their type.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
pub struct Input(pub Value);

define_validated_string!(
    /// A Terraform identifier.
    Identifier,
    parse_identifier
);

fn parse_identifier(text: &str) -> Result<String, InvalidValue> {
    let is_valid = text.len() <= 128
        && text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    match is_valid {
        true => Ok(text.to_owned()),
        false => Err(InvalidValue::new(
            text,
            "a Terraform name",
            "use at most 128 letters, digits, '_' and '-', starting with a letter",
        )),
    }
}

define_validated_string!(
    /// `aws` or `aws.europe`.
    ProviderName,
    |text: &str| match text.splitn(2, '.').all(|name| parse_identifier(name).is_ok()) {
        true => Ok(text.to_owned()),
        false => Err(InvalidValue::new(text, "a provider", "write it like aws or aws.europe")),
    }
);

/// A directory in a Git repository, in Terraform's syntax: `git::https://host/repo.git//directory`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ModuleSource {
    pub repo: RepoUrl,
    pub directory: RepoPath,
}

impl ModuleSource {
    pub fn format_pinned(&self, commit: &CommitId) -> String {
        format!("{self}?ref={commit}")
    }
}

impl FromStr for ModuleSource {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let address = text.trim_prefix("git::");
        if address.contains(['?', '#', '$', '%']) {
            let remedy = "omit ?ref= and the characters ?, #, $ and %; the state sets the commit";
            return Err(InvalidValue::new(text, "a module source", remedy));
        }
        let host_offset = address.find("://").map_or_default(|scheme| scheme + "://".len());
        let (repo, directory) = match address[host_offset..].split_once("//") {
            Some((repo, directory)) => (&address[..host_offset + repo.len()], directory),
            None => (address, "."),
        };
        Ok(Self { repo: repo.parse()?, directory: directory.parse()? })
    }
}

impl fmt::Display for ModuleSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "git::{}", self.repo)?;
        if self.directory.is_root() { Ok(()) } else { write!(f, "//{}", self.directory) }
    }
}

impl_string_serde!(ModuleSource);
