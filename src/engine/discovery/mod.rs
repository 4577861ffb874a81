//! Reads artifact sources. The reconciler, the poll and `towpath tags` share [`SourceReader`], and
//! differ only in how they use the result.

mod catalog;
mod git;
mod inspector;
mod oci;
mod own_commits;
mod reader;

pub use self::reader::{DiscoveryReport, ReadPurpose, SourceReader, format_source};
