//! Why a promotion ended.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{GateError, Name, Phase};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "code", rename_all = "camelCase")]
pub enum Outcome {
    Completed,
    Failed {
        error: String,
    },
    Superseded {
        by: Name,
    },
    EnvironmentEdited,
    EnvironmentDeleted,
    Blocked(GateError),
    /// A value in Git is not the one that towpath wrote.
    Drifted {
        detail: String,
    },
    Cancelled {
        reason: String,
    },
}

impl Outcome {
    pub fn get_phase(&self) -> Phase {
        match self {
            Self::Completed => Phase::Completed,
            Self::Failed { .. } => Phase::Failed,
            Self::Superseded { .. } | Self::EnvironmentEdited => Phase::Superseded,
            Self::EnvironmentDeleted
            | Self::Blocked(_)
            | Self::Drifted { .. }
            | Self::Cancelled { .. } => Phase::Cancelled,
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Completed => f.write_str("it completed"),
            Self::Failed { error: text } | Self::Cancelled { reason: text } => f.write_str(text),
            Self::Superseded { by } => write!(f, "superseded by {by}"),
            Self::EnvironmentEdited => f.write_str("the environment was edited"),
            Self::EnvironmentDeleted => f.write_str("the environment was deleted"),
            Self::Blocked(error) => error.fmt(f),
            Self::Drifted { detail } => write!(f, "{detail}, so the environment is held"),
        }
    }
}
