//! The `Towpath-Changes` trailer: a fingerprint of the files that a promotion's commit changes.
//!
//! A message survives an amend or a squash, and the committer also changes when a Git host merges
//! an unmodified pull request. Only the contents show whether a user added something.

use std::fmt;

use bytes::Bytes;
use sha2::{Digest, Sha256};

use crate::model::{CommitId, RepoPath, compute_fingerprint};

const PREFIX: &str = "Towpath-Changes: ";

#[derive(Debug, Clone, PartialEq)]
pub struct ChangeTrailer {
    /// Rules out most modified commits without reading their files.
    pub file_count: usize,
    fingerprint: String,
    /// The commit whose tree the changes were applied to, if not the parent.
    pub tree_source: Option<CommitId>,
}

impl ChangeTrailer {
    /// `changes` has the new contents of each path, or `None` for a deletion.
    pub fn new<'a>(
        changes: impl IntoIterator<Item = (&'a RepoPath, Option<&'a Bytes>)>,
        tree_source: Option<CommitId>,
    ) -> Self {
        let hash_contents = |contents: &Bytes| hex::encode(Sha256::digest(contents));
        let mut hashes: Vec<_> = changes
            .into_iter()
            .map(|(path, contents)| (path, contents.map(hash_contents)))
            .collect();
        hashes.sort_unstable();
        Self { file_count: hashes.len(), fingerprint: compute_fingerprint(&hashes), tree_source }
    }

    /// A squashed commit can have several trailers.
    pub fn parse_all(message: &str) -> impl Iterator<Item = Self> {
        message.lines().filter_map(|line| {
            let mut words = line.strip_prefix(PREFIX)?.split_whitespace();
            let (file_count, fingerprint) = words.next()?.split_once('-')?;
            Some(Self {
                file_count: file_count.parse().ok()?,
                fingerprint: fingerprint.to_owned(),
                tree_source: words.next().map(str::parse).transpose().ok()?,
            })
        })
    }
}

impl fmt::Display for ChangeTrailer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{}-{}", self.file_count, self.fingerprint)?;
        self.tree_source.iter().try_for_each(|commit| write!(f, " {commit}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_trailer(changes: &[(&str, Option<&'static str>)]) -> ChangeTrailer {
        let changes: Vec<(RepoPath, _)> = (changes.iter())
            .map(|(path, text)| (path.parse().unwrap(), text.map(Bytes::from)))
            .collect();
        ChangeTrailer::new(changes.iter().map(|(path, text)| (path, text.as_ref())), None)
    }

    #[test]
    fn fingerprint_depends_on_paths_and_contents_but_not_order() {
        let trailer = build_trailer(&[("a", Some("1")), ("b", None)]);
        assert_eq!(trailer, build_trailer(&[("b", None), ("a", Some("1"))]));
        assert_ne!(trailer, build_trailer(&[("a", Some("2")), ("b", None)]));
        assert_ne!(trailer, build_trailer(&[("a", Some("1")), ("b", Some(""))]));
        assert_ne!(trailer, build_trailer(&[("a", Some("1")), ("c", None)]));
    }

    #[test]
    fn parses_every_well_formed_trailer() {
        let in_place = build_trailer(&[("a", Some("1"))]);
        let copied = ChangeTrailer { tree_source: "a".repeat(40).parse().ok(), ..in_place.clone() };
        let message = format!("Squash\r\n\r\n{in_place}\r\n{PREFIX}x-1\n{PREFIX}1-a b\n{copied}");
        assert_eq!(Vec::from_iter(ChangeTrailer::parse_all(&message)), [in_place, copied]);
    }
}
