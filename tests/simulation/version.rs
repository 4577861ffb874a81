//! The versions of the simulated artifacts.

use std::{fmt, sync::LazyLock};

use regex::Regex;
use towpath::model::State;

/// `1.N.0` for the api image, and `2.N.0` for the worker image. N has at least two digits, so that
/// no tag is a substring of another.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tag {
    major: u32,
    minor: u32,
}

impl Tag {
    pub const FIRST_API: Self = Self { major: 1, minor: 10 };
    pub const FIRST_WORKER: Self = Self { major: 2, minor: 10 };

    pub fn get_next(self) -> Self {
        Self { minor: self.minor + 1, ..self }
    }

    pub fn is_api(self) -> bool {
        self.major == Self::FIRST_API.major
    }

    pub fn get_artifact_name(self) -> &'static str {
        if self.is_api() { "api" } else { "worker" }
    }

    pub fn get_repository(self) -> String {
        format!("shop/{}", self.get_artifact_name())
    }

    pub fn parse_all(text: &str) -> Vec<Self> {
        static TAG: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"([12])\.([0-9]{2,})\.0").unwrap());
        TAG.captures_iter(text)
            .map(|parts| Self {
                major: parts[1].parse().unwrap(),
                minor: parts[2].parse().unwrap(),
            })
            .collect()
    }
}

/// The tags of one state.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    pub api: Tag,
    /// `None` in a pipeline with one artifact.
    pub worker: Option<Tag>,
}

impl Version {
    /// Parses the last tag of each image, because an application's overrides follow its files.
    pub fn try_from_text(text: &str) -> Option<Self> {
        let tags = Tag::parse_all(text);
        let find_last = |is_api| tags.iter().copied().rfind(|tag| tag.is_api() == is_api);
        Some(Self { api: find_last(true)?, worker: find_last(false) })
    }

    pub fn from_text(text: &str) -> Self {
        Self::try_from_text(text).unwrap_or_else(|| panic!("no version in {text}"))
    }

    pub fn from_state(state: &State) -> Self {
        let tags: Vec<_> = state.images.iter().map(|image| image.tag.as_str()).collect();
        Self::from_text(&tags.join(" "))
    }

    pub fn iter_tags(self) -> impl Iterator<Item = Tag> {
        std::iter::once(self.api).chain(self.worker)
    }

    /// Whether any artifact has a lower tag than in `other`.
    pub fn has_tag_below(self, other: Self) -> bool {
        self.api < other.api || self.worker < other.worker
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.0", self.major, self.minor)
    }
}

impl fmt::Debug for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.api)?;
        self.worker.iter().try_for_each(|worker| write!(f, "/{worker}"))
    }
}

impl fmt::Debug for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
