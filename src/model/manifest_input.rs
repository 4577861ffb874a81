//! The input files of `apply` and their validation problems.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Maximum total size of the files in one `apply`.
pub const MAX_INPUT_BYTES: usize = 5 << 20;
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ManifestFile {
    /// Used only in error locations.
    pub name: String,
    pub text: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Problem {
    pub file: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub field: Option<String>,
    pub message: String,
}

impl Problem {
    /// A problem that has no line or field.
    pub fn from_file_error(file: &str, message: impl fmt::Display) -> Self {
        Self { file: file.to_owned(), line: None, field: None, message: message.to_string() }
    }

    /// The problem reported when `file` makes the total input exceed [`MAX_INPUT_BYTES`].
    pub fn input_too_large(file: &str) -> Self {
        let limit = MAX_INPUT_BYTES >> 20;
        Self::from_file_error(
            file,
            format!("the total input size exceeds {limit} MB; apply fewer files at a time"),
        )
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.file)?;
        self.line.iter().try_for_each(|line| write!(f, ":{line}"))?;
        self.field.iter().try_for_each(|field| write!(f, ": {field}"))?;
        write!(f, ": {}", self.message)
    }
}
