//! Git access without a clone. Two back ends implement [`Repository`] and share a contract suite.

mod contract;
mod forge;
mod github;
mod github_api;
mod host;
mod json;
mod login;
mod object;
mod repository_path;
mod smart;

pub use contract::*;
pub use host::GitHost;
