//! The blocks that affect discovery. A blocked artifact is neither a candidate nor a minimum rank.

use crate::model::{Artifact, Block, Observation, SourceId};

/// The blocks of one source, so that checking a tag does not scan those of all others.
pub struct SourceBlocks<'a>(Vec<&'a Block>);

impl<'a> SourceBlocks<'a> {
    pub fn new(blocks: &'a [Block], source: &SourceId) -> Self {
        Self(blocks.iter().filter(|block| block.artifact.get_source_id() == *source).collect())
    }

    pub fn contains(&self, artifact: &Artifact) -> bool {
        self.0.iter().any(|block| block.matches_artifact(artifact))
    }

    /// If the selected artifact is blocked, clears the fields of `baseline` that would exclude
    /// lower ranks. Returns whether it is blocked.
    pub fn clear_blocked_selection(&self, baseline: &mut Observation) -> bool {
        let is_blocked = baseline.artifact().is_some_and(|artifact| self.contains(artifact));
        if is_blocked {
            baseline.min_rank = None;
            baseline.listing_fingerprint = None;
        }
        is_blocked
    }
}
