//! The identity of a command's caller.

use std::fmt;

use crate::domain::access::Identity;

#[derive(Debug, Clone, PartialEq)]
pub enum Caller {
    /// Has permission to invoke the function, but sent no identity.
    Anonymous,
    /// Sent an identity that failed verification, with the reason.
    Rejected(String),
    /// Presented the token from the data directory of `serve`, and is therefore an admin.
    TokenHolder,
    /// Sent an identity that STS verified.
    Aws(Identity),
}

impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Anonymous => f.write_str("anonymous"),
            Self::Rejected(_) => f.write_str("unverified"),
            Self::TokenHolder => f.write_str("local admin"),
            Self::Aws(identity) => identity.principal.fmt(f),
        }
    }
}

impl Caller {
    /// The ID under which the caller's approvals are counted.
    pub(super) fn get_approver_id(&self) -> String {
        match self {
            Self::Aws(identity) => identity.get_approver_id(),
            other => other.to_string(),
        }
    }
}
