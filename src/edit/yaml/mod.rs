//! Edits YAML by replacing the bytes of one value, which preserves comments and layout.
//!
//! The result of every edit is parsed again and compared with the expected values. An edit that
//! would change anything else is rejected.

mod change;
mod node;
mod parse;
mod scalar;
mod semantic_diff;
mod splice;

pub use change::Edit;
pub use node::{Node, NodePath};
pub use parse::Document;
