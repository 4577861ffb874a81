//! Why an environment is not at its newest available state.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{EnvName, Gate, GateError, Name, Stage, StateId};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "code", rename_all = "camelCase")]
pub enum WaitReason {
    Discovery,
    QuietPeriod {
        until: Timestamp,
    },
    NoVerifiedState {
        upstreams: Vec<EnvName>,
    },
    Gate {
        state: StateId,
        summary: String,
        #[serde(flatten)]
        error: GateError,
    },
    /// The planner has selected the state, and no promotion exists yet.
    Selected {
        state: StateId,
        summary: String,
    },
    Starting {
        promotion: Name,
    },
    Running {
        promotion: Name,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        stage: Option<Stage>,
    },
    /// The promotion waits for a merge, a sync window, a rate limit or an earlier stage.
    Waiting {
        promotion: Name,
        detail: String,
    },
    Retrying {
        promotion: Name,
        error: String,
    },
}

impl fmt::Display for WaitReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Discovery => f.write_str("not every subscription has given an artifact yet"),
            Self::QuietPeriod { until } => {
                write!(f, "new artifacts wait out the quiet period until {until}")
            }
            Self::NoVerifiedState { upstreams } => {
                let upstreams: Vec<_> = upstreams.iter().map(ToString::to_string).collect();
                write!(f, "no state has been Healthy in {}", upstreams.join(" or "))
            }
            Self::Gate { summary, error, .. }
                if matches!(error.gate, Gate::Order | Gate::Retry | Gate::Rejection) =>
            {
                write!(f, "{summary} {}", error.to_string().trim_prefix("it "))
            }
            Self::Gate { summary, error, .. } => write!(f, "{summary} is waiting: {error}"),
            Self::Selected { summary, .. } => write!(f, "{summary} is about to be promoted"),
            Self::Starting { promotion } => write!(f, "promotion {promotion} is about to start"),
            Self::Running { promotion, stage: Some(stage) } => {
                write!(f, "promotion {promotion} is at {stage}")
            }
            Self::Running { promotion, .. } => write!(f, "promotion {promotion} is running"),
            Self::Waiting { promotion, detail } => {
                write!(f, "promotion {promotion} is waiting: {detail}")
            }
            Self::Retrying { promotion, .. } => write!(f, "promotion {promotion} is retrying"),
        }
    }
}
