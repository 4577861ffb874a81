//! The gates, and the reason that one is closed.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::EnvName;

/// In evaluation order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Gate {
    Deletion,
    Block,
    Order,
    Retry,
    Upstream,
    Soak,
    Approvals,
    Hold,
    Rejection,
    Policy,
    Freeze,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GateError {
    pub gate: Gate,
    pub reason: String,
    /// The command that would clear or bypass the gate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
    /// When the gate clears automatically.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub until: Option<Timestamp>,
    /// The upstream environment whose next health check decides the gate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub awaits_check_in: Option<Box<EnvName>>,
}

impl Gate {
    pub fn to_name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl GateError {
    pub fn new(gate: Gate, reason: impl Into<String>) -> Self {
        Self { gate, reason: reason.into(), remedy: None, until: None, awaits_check_in: None }
    }

    pub fn with_remedy(self, remedy: String) -> Self {
        Self { remedy: Some(remedy), ..self }
    }
}

impl fmt::Display for GateError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)?;
        self.remedy.iter().try_for_each(|remedy| write!(f, "; use `{remedy}`"))
    }
}
