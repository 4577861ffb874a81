//! Human-readable explanations of a selection.

use super::{
    Selection,
    rules::{SortKey, SortOrder, VersionSyntax},
    version::parse_loose_version,
};
use crate::model::CandidateStatus;

/// Ordered from the closest match to the furthest.
const REJECTION_VERDICTS: [CandidateStatus; 10] = [
    CandidateStatus::WrongPlatform,
    CandidateStatus::Missing,
    CandidateStatus::DockerSchema1,
    CandidateStatus::IgnoredByHelm,
    CandidateStatus::Prerelease,
    CandidateStatus::OutsideConstraint,
    CandidateStatus::Ignored,
    CandidateStatus::NotAllowed,
    CandidateStatus::NotAVersion,
    CandidateStatus::Signature,
];

impl Selection<'_> {
    /// Returns a message if only a block or `min_rank` prevents selecting a tag.
    pub fn explain_withheld(&self) -> Option<String> {
        if !self.is_decided() || self.has_status(CandidateStatus::Selected) {
            return None;
        }
        if let Some(blocked) = self.find_best_key(CandidateStatus::Blocked) {
            return Some(format!(
                "{} is blocked, and no other tag is eligible; publish a new version",
                blocked.tag
            ));
        }
        let min_rank = self.min_rank?;
        let best_key = self.find_best_key(CandidateStatus::BelowMinRank)?;
        Some(format!(
            "{} is no longer offered, and {} would be a step back; `towpath refresh --reset` allows that",
            min_rank.tag, best_key.tag
        ))
    }

    /// Explains why no tag was selected, naming the closest match.
    pub fn explain_no_match(&self) -> String {
        if let Some(tag) = self.rules.get_single_tag()
            && self.has_status(CandidateStatus::Missing)
        {
            return format!("there is no tag {tag}");
        }
        let closest_match = REJECTION_VERDICTS
            .iter()
            .find_map(|&verdict| Some((self.find_closest_match(verdict)?, verdict)));
        match closest_match {
            Some((key, verdict)) => format!(
                "nothing matches among {} listed; the nearest is {}, which {}",
                self.candidates.len(),
                key.tag,
                self.describe_rejection(key.tag, verdict)
            ),
            None => "nothing has been published".to_owned(),
        }
    }

    fn find_closest_match(&self, verdict: CandidateStatus) -> Option<&SortKey<'_>> {
        let keys = self.filter_by_status(verdict).map(|candidate| &candidate.key);
        match verdict {
            CandidateStatus::NotAVersion => keys.max_by_key(|key| {
                (
                    parse_loose_version(key.tag).map(|(version, part_count)| (part_count, version)),
                    key.tag,
                )
            }),
            _ => keys.max(),
        }
    }

    fn describe_rejection(&self, tag: &str, verdict: CandidateStatus) -> String {
        let rules = self.rules;
        match (verdict, &rules.order, &rules.allow, &rules.platform) {
            (CandidateStatus::WrongPlatform, _, _, Some(platform)) => {
                format!("has no {platform} image")
            }
            (CandidateStatus::NotAllowed, _, Some(allow), _) => {
                format!("does not match allowTags {allow}")
            }
            (CandidateStatus::OutsideConstraint, SortOrder::Version(_, Some(constraint)), ..) => {
                format!("is outside the constraint {constraint}")
            }
            (CandidateStatus::NotAVersion, SortOrder::Version(VersionSyntax::Strict, _), ..)
                if rules.is_image && parse_loose_version(tag).is_some() =>
            {
                "is not MAJOR.MINOR.PATCH; `strictSemvers: false` admits it".to_owned()
            }
            (CandidateStatus::Prerelease, ..) => {
                "is a prerelease; a constraint such as >=0.0.0-0 admits those".to_owned()
            }
            (CandidateStatus::Ignored, ..) => "is in ignoreTags".to_owned(),
            _ => format!("is {verdict}"),
        }
    }

    /// Returns a warning if a tie-break or lexical prerelease order determined the selected tag.
    pub fn get_ordering_warning(&self) -> Option<String> {
        let selected = self.find_best_key(CandidateStatus::Selected)?;
        let outranked_keys = self
            .filter_by_status(CandidateStatus::Outranked)
            .chain(self.filter_by_status(CandidateStatus::BelowMinRank));
        let outranked_keys = outranked_keys.map(|candidate| &candidate.key);
        if self.rules.sorts_by_build_time() {
            let tied = outranked_keys.filter(|key| key.built_at == selected.built_at);
            let runner_up = tied.max()?;
            let reason =
                if runner_up.first_seen == selected.first_seen { "name" } else { "first sighting" };
            return Some(format!(
                "{} and {} have the same build time, so the later {reason} decided",
                selected.tag, runner_up.tag
            ));
        }
        let (prefix, number) = split_prerelease_number(selected)?;
        let is_higher = |key: &&SortKey| {
            split_prerelease_number(key).is_some_and(|other| other.0 == prefix && other.1 > number)
        };
        Some(format!(
            "{} outranks {}, as SemVer compares them as text; put a dot before the number",
            selected.tag,
            outranked_keys.filter(is_higher).max()?.tag
        ))
    }
}

/// Splits `2.0.0-rc10` into `2.0.0-rc` and 10.
fn split_prerelease_number(key: &SortKey) -> Option<(String, u64)> {
    let (version, _) = key.version.as_ref().filter(|(version, _)| !version.pre.is_empty())?;
    let text = version.to_string();
    let prefix = text.trim_end_matches(|c: char| c.is_ascii_digit());
    Some((prefix.to_owned(), text[prefix.len()..].parse().ok()?))
}
