//! The syntax of every `version` field: `VERSION`, or comma-separated `ARTIFACT=VERSION` terms.

use crate::model::{Artifact, EnvironmentRecord, State, matches_location};

/// The minimum number of hex digits that abbreviate a state ID or a commit ID.
pub const MIN_ID_PREFIX_LENGTH: usize = 7;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct VersionTerm<'a> {
    /// `None` matches every artifact.
    pub artifact: Option<&'a str>,
    pub version: &'a str,
}

impl<'a> VersionTerm<'a> {
    /// Also accepts `ARTIFACT VERSION`, the format in which towpath prints a state.
    fn parse_qualified(text: &'a str) -> Option<Self> {
        let (artifact, version) = text.split_once('=').or_else(|| text.trim().split_once(' '))?;
        let artifact = artifact.trim();
        let version = version.trim();
        (!artifact.is_empty() && !version.is_empty())
            .then_some(Self { artifact: Some(artifact), version })
    }

    pub fn matches_location(&self, location: &str) -> bool {
        self.artifact.is_none_or(|name| matches_location(location, name))
    }

    pub fn matches_artifact(&self, artifact: &Artifact) -> bool {
        artifact.has_version(self.version) && self.matches_location(&artifact.get_location())
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct VersionSelector<'a> {
    /// Never empty.
    pub terms: Vec<VersionTerm<'a>>,
}

impl<'a> VersionSelector<'a> {
    /// Never fails: `text` that names no artifact is a bare version.
    pub fn parse(text: &'a str) -> Self {
        let terms: Option<_> = text.split(',').map(VersionTerm::parse_qualified).collect();
        // A Git tag can contain a comma.
        let parse_single_term = || {
            let bare_term = VersionTerm { artifact: None, version: text.trim() };
            vec![VersionTerm::parse_qualified(text).unwrap_or(bare_term)]
        };
        Self { terms: terms.unwrap_or_else(parse_single_term) }
    }

    /// Whether every term matches an artifact of `state`.
    pub fn matches_state(&self, state: &State) -> bool {
        let is_satisfied = |term: &VersionTerm| {
            state.iter_artifacts().any(|artifact| term.matches_artifact(&artifact))
        };
        self.terms.iter().all(is_satisfied)
    }

    /// Whether any term matches `artifact`.
    pub fn matches_artifact(&self, artifact: &Artifact) -> bool {
        self.terms.iter().any(|term| term.matches_artifact(artifact))
    }

    /// Whether promoting `state` requires an artifact name that this selector lacks. If the
    /// intended artifact's version is not released yet, a bare version can match an earlier
    /// release of another artifact.
    pub fn requires_artifact_name(
        &self,
        record: &EnvironmentRecord,
        state: &State,
        is_from_history: bool,
    ) -> bool {
        let current = record.get_current_state();
        let is_bare = self.terms.iter().all(|term| term.artifact.is_none());
        let has_several_artifacts =
            current.into_iter().chain([state]).any(|state| state.iter_artifacts().count() > 1);
        let is_older = current.is_some_and(|current| state.first_seen < current.first_seen);
        is_bare && has_several_artifacts && (is_from_history || is_older)
    }
}

/// Whether `text` has the syntax of a state ID or a commit ID, possibly abbreviated.
pub fn is_id_prefix(text: &str) -> bool {
    text.len() >= MIN_ID_PREFIX_LENGTH && crate::model::is_lower_hex(text)
}

/// Whether `text` is a version selector that matches `state`, or a prefix of its ID.
pub fn matches_version_or_id(state: &State, text: &str) -> bool {
    VersionSelector::parse(text).matches_state(state)
        || is_id_prefix(text) && state.id.as_str().starts_with(text)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Image;

    #[test]
    fn selector_matches_only_named_artifacts() {
        let build_image = |repo_url: &str, tag: &str| {
            Artifact::Image(Image {
                repo_url: repo_url.parse().unwrap(),
                tag: tag.to_owned(),
                digest: format!("sha256:{}", "0".repeat(64)).parse().unwrap(),
            })
        };
        let images =
            [build_image("ghcr.io/acme/api", "1.3.0"), build_image("ghcr.io/acme/web", "v1.4.0")];
        let state = State::new(images, jiff::Timestamp::UNIX_EPOCH);
        for (text, expected) in [
            ("1.4.0", true),
            ("web=1.4.0", true),
            ("acme/web=v1.4.0", true),
            ("api 1.3.0", true),
            ("api=sha256:0000000", true),
            ("api=1.3.0,web=1.4.0", true),
            (&state.format_summary(), true),
            (state.id.as_short(), true),
            (&state.id.as_str()[..6], false),
            ("api=1.4.0", false),
            ("pi=1.3.0", false),
            ("api=1.3.0,web=1.3.0", false),
            ("api=1.3.0,1.4.0", false),
            ("api=", false),
            ("=1.3.0", false),
            ("", false),
        ] {
            assert_eq!(matches_version_or_id(&state, text), expected, "{text}");
        }
    }

    #[test]
    fn qualified_version_can_contain_separators() {
        let expected = VersionTerm { artifact: Some("config"), version: "a=b,c" };
        assert_eq!(VersionSelector::parse("config=a=b,c").terms, [expected]);
    }
}
