//! What users write and read. Text is parsed once, at the boundary, into these types. No I/O.

mod application;
mod candidate;
mod connection;
mod constraint;
mod environment;
mod fault;
mod git;
mod image;
mod key_path;
pub mod manifest;
mod mechanism;
mod name;
mod policy;
mod resource;
mod state;
mod subscription;
#[cfg(test)]
mod tests;
mod text;
mod tree;

pub use application::*;
pub use candidate::*;
pub use connection::*;
pub use constraint::*;
pub use environment::*;
pub use fault::*;
pub use git::*;
pub use image::*;
pub use key_path::*;
pub use mechanism::*;
pub use name::*;
pub use policy::*;
pub use resource::*;
pub use state::*;
pub use subscription::*;
pub use text::{Invalid, Span, fingerprint};
pub(crate) use text::{is_token, quoted};
pub use tree::*;
