//! Rendered branches: what to render, and how the result is laid out on the branch.
//!
//! A [`Plan`] is read from the source tree, `render` turns it into an [`Output`], and
//! [`RenderedManifests`] computes the changes against the branch's contents at write time.

mod bookfile;
mod images;
mod layout;
mod metadata;
mod plan;
mod rendered;
#[cfg(test)]
mod tests;
mod waves;

pub use metadata::{get_metadata_path, read_source_commit};
pub use plan::{App, Plan, PullRequestBranch, Tool};
pub use rendered::{MAX_OUTPUT_BYTES, Output, RenderedManifests};
