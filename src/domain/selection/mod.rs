//! Tag selection. [`select_tag`] both selects a tag and records why each other tag was rejected, so
//! the reasons shown to a user always match the selection.

mod blocks;
mod commits;
mod explain;
mod rules;
#[cfg(test)]
mod tests;
mod tracking;
mod verdicts;
mod version;

use std::collections::HashMap;

use self::rules::SortKey;
pub use self::{
    blocks::SourceBlocks,
    commits::{has_path_filters, is_promotion_commit, matches_paths},
    rules::SelectionRules,
    tracking::{
        DiscoveryContext, DiscoveryResult, REWIND_CONFIRMATION_DELAY, SelectedArtifact,
        get_baseline, update_observation,
    },
    version::{decode_oci_chart_version, parse_loose_version, parse_version},
};
use crate::model::{CandidateStatus, ObservedImage, Rank};

/// The tags that were inspected. `None` is a tag that is listed but has no manifest.
pub type InspectedTags = HashMap<String, Option<ObservedImage>>;

pub struct Selection<'a> {
    rules: &'a SelectionRules,
    candidates: Vec<Candidate<'a>>,
    min_rank: Option<&'a Rank>,
}

struct Candidate<'a> {
    key: SortKey<'a>,
    verdict: CandidateStatus,
}

/// Assigns a verdict to every tag. An image is inspected only if it could be selected, so a
/// selection that is not [decided](Selection::is_decided) lists the tags to inspect before a retry.
/// `is_blocked` is called only for otherwise eligible tags, after their inspection.
pub fn select_tag<'a>(
    rules: &'a SelectionRules,
    tags: &'a [String],
    inspected: &InspectedTags,
    min_rank: Option<&'a Rank>,
    is_blocked: impl Fn(&str) -> bool,
) -> Selection<'a> {
    let min_key = min_rank.map(|min_rank| get_min_key(rules, min_rank, inspected));
    let evaluate_tag = |tag: &'a String| {
        let mut key = rules.build_sort_key(tag);
        let verdict = rules.check_tag(&key).unwrap_or_else(|| {
            let verdict = inspect_tag(rules, &mut key, inspected);
            let has_known_rank =
                verdict == CandidateStatus::Outranked || !rules.sorts_by_build_time();
            let is_below = has_known_rank && min_key.as_ref().is_some_and(|min_key| key < *min_key);
            match verdict {
                _ if is_below => CandidateStatus::BelowMinRank,
                CandidateStatus::Outranked if is_blocked(tag) => CandidateStatus::Blocked,
                _ => verdict,
            }
        });
        Candidate { key, verdict }
    };
    let mut candidates: Vec<Candidate> = tags.iter().map(evaluate_tag).collect();

    let eligible =
        candidates.iter().enumerate().filter(|(_, c)| c.verdict == CandidateStatus::Outranked);
    if let Some((best, _)) = eligible.max_by_key(|(_, candidate)| &candidate.key) {
        candidates.swap(0, best);
        let (best, others) =
            candidates.split_first_mut().expect("candidates contains an eligible tag");
        // With `Latest`, rank is independent of the name, so any uninspected tag could be selected.
        if !rules.sorts_by_build_time() {
            let uninspected =
                others.iter_mut().filter(|other| other.verdict == CandidateStatus::Uninspected);
            uninspected
                .filter(|c| c.key < best.key)
                .for_each(|c| c.verdict = CandidateStatus::Outranked);
        }
        if others.iter().all(|other| other.verdict != CandidateStatus::Uninspected) {
            best.verdict = CandidateStatus::Selected;
        }
    }
    Selection { rules, candidates, min_rank }
}

/// Fills in the timestamps of `key`. Returns `Outranked` for a tag that is still eligible.
fn inspect_tag(
    rules: &SelectionRules,
    key: &mut SortKey,
    inspected: &InspectedTags,
) -> CandidateStatus {
    if !rules.is_image {
        return CandidateStatus::Outranked;
    }
    match inspected.get(key.tag) {
        None => CandidateStatus::Uninspected,
        Some(None) => CandidateStatus::Missing,
        Some(Some(image)) if image.metadata.is_schema_1 => CandidateStatus::DockerSchema1,
        Some(Some(image)) => {
            if rules.sorts_by_build_time() {
                key.built_at = image.metadata.built_at;
                key.first_seen = Some(image.first_seen);
            }
            if rules.matches_platform(&image.metadata) {
                CandidateStatus::Outranked
            } else {
                CandidateStatus::WrongPlatform
            }
        }
    }
}

/// If the last selected tag was moved to an older build, that is an intentional rollback, so the
/// minimum is lowered to that build.
fn get_min_key<'a>(
    rules: &SelectionRules,
    min_rank: &'a Rank,
    inspected: &InspectedTags,
) -> SortKey<'a> {
    let stored = SortKey {
        built_at: min_rank.built_at,
        first_seen: min_rank.first_seen,
        ..rules.build_sort_key(&min_rank.tag)
    };
    let mut current = rules.build_sort_key(&min_rank.tag);
    match inspect_tag(rules, &mut current, inspected) {
        CandidateStatus::Outranked => stored.min(current),
        _ => stored,
    }
}

impl<'a> Selection<'a> {
    pub fn is_decided(&self) -> bool {
        !self.has_status(CandidateStatus::Uninspected)
    }

    pub fn has_status(&self, verdict: CandidateStatus) -> bool {
        self.filter_by_status(verdict).next().is_some()
    }

    pub fn get_selected_tag(&self) -> Option<&'a str> {
        self.filter_by_status(CandidateStatus::Selected).next().map(|selected| selected.key.tag)
    }

    pub fn get_selected_rank(&self) -> Option<Rank> {
        let SortKey { tag, built_at: built, first_seen, .. } =
            self.filter_by_status(CandidateStatus::Selected).next()?.key;
        Some(Rank { tag: tag.to_owned(), built_at: built, first_seen })
    }

    /// Returns the tags that could still be selected, in inspection order.
    pub fn list_uninspected(&self) -> Vec<&'a str> {
        let mut keys: Vec<&SortKey> =
            self.filter_by_status(CandidateStatus::Uninspected).map(|c| &c.key).collect();
        keys.sort_unstable();
        // With `Latest` the order is ascending: among equal build times the later `first_seen`
        // wins, so the result does not depend on how a scan is split into runs.
        if !self.rules.sorts_by_build_time() {
            keys.reverse();
        }
        keys.iter().map(|key| key.tag).collect()
    }

    /// Returns the tags that were rejected only for their platform, highest rank first.
    pub fn list_platform_mismatches(&self) -> Vec<&'a str> {
        self.list_above_selected(CandidateStatus::WrongPlatform)
    }

    /// Returns the tags that were rejected only for a block, highest rank first.
    pub fn list_blocked(&self) -> Vec<&'a str> {
        self.list_above_selected(CandidateStatus::Blocked)
    }

    fn list_above_selected(&self, verdict: CandidateStatus) -> Vec<&'a str> {
        let selected =
            self.filter_by_status(CandidateStatus::Selected).next().map(|selected| &selected.key);
        let mut keys: Vec<&SortKey> = self.filter_by_status(verdict).map(|c| &c.key).collect();
        keys.sort_unstable();
        keys.iter().rev().filter(|key| Some(**key) > selected).map(|key| key.tag).collect()
    }

    /// Returns every tag with its verdict, in the strategy's descending order.
    pub fn list_verdicts(&self) -> Vec<(&'a str, CandidateStatus)> {
        let mut candidates: Vec<&Candidate> = self.candidates.iter().collect();
        candidates.sort_unstable_by(|a, b| b.key.cmp(&a.key));
        candidates.iter().map(|candidate| (candidate.key.tag, candidate.verdict)).collect()
    }

    fn filter_by_status(&self, verdict: CandidateStatus) -> impl Iterator<Item = &Candidate<'a>> {
        self.candidates.iter().filter(move |candidate| candidate.verdict == verdict)
    }

    fn find_best_key(&self, verdict: CandidateStatus) -> Option<&SortKey<'a>> {
        self.filter_by_status(verdict).map(|candidate| &candidate.key).max()
    }
}
