//! Discovery order and version order. The third order, an environment's own history, is by
//! `position`.

use std::cmp::Ordering;

use super::selection::parse_loose_version;
use crate::model::{Artifact, State};

pub fn is_discovered_after(state: &State, other: &State) -> bool {
    state.id != other.id && state.first_seen > other.first_seen
}

/// By version if a changed artifact has one, and otherwise by discovery.
pub fn is_older(state: &State, other: &State) -> bool {
    let orders: Vec<_> =
        iter_changes(other, state).filter_map(|(from, to)| compare_artifacts(&to, &from)).collect();
    orders.contains(&Ordering::Less)
        || (!orders.contains(&Ordering::Greater) && is_discovered_after(other, state))
}

/// Yields each artifact of `from` that `to` has at a lower version, with its replacement.
pub fn iter_lowered_artifacts<'a>(
    from: &'a State,
    to: &'a State,
) -> impl Iterator<Item = (Artifact, Artifact)> + 'a {
    iter_changes(from, to).filter(|(from, to)| compare_artifacts(to, from) == Some(Ordering::Less))
}

fn iter_changes<'a>(
    from: &'a State,
    to: &'a State,
) -> impl Iterator<Item = (Artifact, Artifact)> + 'a {
    from.iter_artifacts().filter_map(|old| find_counterpart(&old, to).map(|new| (old, new)))
}

/// Whether `artifact` has a higher version than its counterpart in `state`, or has no counterpart.
pub fn is_above(artifact: &Artifact, state: &State) -> bool {
    find_counterpart(artifact, state)
        .is_none_or(|other| compare_artifacts(artifact, &other) == Some(Ordering::Greater))
}

fn find_counterpart(artifact: &Artifact, state: &State) -> Option<Artifact> {
    state.iter_artifacts().find(|other| {
        std::mem::discriminant(other) == std::mem::discriminant(artifact)
            && other.get_location() == artifact.get_location()
    })
}

fn compare_artifacts(artifact: &Artifact, other: &Artifact) -> Option<Ordering> {
    compare_versions(artifact.get_version(), other.get_version())
}

/// `None` if the two are not comparable. A single number is not a version, as it may be a commit ID.
fn compare_versions(text: &str, other: &str) -> Option<Ordering> {
    let parse = |text| Some(parse_loose_version(text).filter(|(_, part_count)| *part_count > 1)?.0);
    let (version, other) = parse(text).zip(parse(other))?;
    let get_core = |version: &semver::Version| (version.major, version.minor, version.patch);
    if get_core(&version) != get_core(&other) || version.pre.is_empty() || other.pre.is_empty() {
        return Some(version.cmp_precedence(&other));
    }
    compare_prereleases(&version.pre, &other.pre)
}

/// SemVer compares suffixes as text, which misorders `r9` and `r13` and orders commit IDs at random.
fn compare_prereleases(text: &str, other: &str) -> Option<Ordering> {
    const STAGES: [&str; 3] = ["alpha", "beta", "rc"];
    let get_stage = |text: &str| STAGES.iter().position(|stage| text.starts_with(stage));
    if let Some((stage, other_stage)) = get_stage(text).zip(get_stage(other))
        && stage != other_stage
    {
        return Some(stage.cmp(&other_stage));
    }
    let get_letters = |text: &str| text.replace(|c: char| c.is_ascii_digit(), "");
    let parse_numbers = |text: &str| -> Option<Vec<u64>> {
        let digit_runs = text.split(|c: char| !c.is_ascii_digit()).filter(|run| !run.is_empty());
        digit_runs.map(|run| run.parse().ok()).collect()
    };
    let is_commit_id = |text: &str| {
        text.split(['.', '-']).any(|word| {
            word.len() >= 7
                && word.bytes().all(|byte| byte.is_ascii_hexdigit())
                && word.bytes().any(|byte| byte.is_ascii_alphabetic())
        })
    };
    let is_comparable = get_letters(text) == get_letters(other) && !is_commit_id(text);
    is_comparable.then_some(parse_numbers(text)?.cmp(&parse_numbers(other)?))
}

#[cfg(test)]
mod tests {
    use std::cmp::Ordering::{Equal, Greater, Less};

    use super::*;

    #[test]
    fn compares_only_comparable_versions() {
        for (version, other, expected) in [
            ("1.4.1", "1.5.0", Some(Less)),
            ("v1.10.0", "1.9.0", Some(Greater)),
            ("1.5", "1.5.0", Some(Equal)),
            ("2024.01.5", "2023.12.1", Some(Greater)),
            ("1.0.0-rc.1", "1.0.0", Some(Less)),
            ("1.0.1-rc.1", "1.0.0", Some(Greater)),
            ("1.0.0-beta.9", "1.0.0-rc.1", Some(Less)),
            ("7.2.4-debian-12-r9", "7.2.4-debian-12-r13", Some(Less)),
            ("1.0.0-f3a91c2", "1.0.0-1bc0d44", None),
            ("1.0.0-a111111", "1.0.0-a222222", None),
            ("1234567", "7654321", None),
            ("latest", "1.0.0", None),
        ] {
            assert_eq!(compare_versions(version, other), expected, "{version} and {other}");
            let reversed = expected.map(Ordering::reverse);
            assert_eq!(compare_versions(other, version), reversed, "{other} and {version}");
        }
    }
}
