//! Image references of the form `name[:tag][@digest]`, without normalization.

use std::fmt;

use crate::model::{Image, ImageRepo, PinMode};

#[derive(Clone, Copy)]
pub(super) struct Reference<'a> {
    pub name: &'a str,
    pub version: Version<'a>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version<'a> {
    pub tag: Option<&'a str>,
    pub digest: Option<&'a str>,
}

impl<'a> Reference<'a> {
    pub fn parse(text: &'a str) -> Self {
        let (rest, digest) = text.split_once('@').map_or((text, None), |(a, b)| (a, Some(b)));
        let (name, tag) = match rest.rsplit_once(':') {
            // A colon before the last slash belongs to a port.
            Some((name, tag)) if !tag.contains('/') => (name, Some(tag)),
            _ => (rest, None),
        };
        Self { name, version: Version { tag, digest } }
    }

    pub fn parse_repo(&self) -> Option<ImageRepo> {
        self.name.parse().ok()
    }
}

impl fmt::Display for Reference<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)?;
        self.version.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))?;
        self.version.digest.iter().try_for_each(|digest| write!(f, "@{digest}"))
    }
}

impl<'a> Version<'a> {
    pub fn from_image(image: &'a Image, pin: PinMode) -> Self {
        Self {
            tag: Some(&image.tag),
            digest: (pin == PinMode::Digest).then(|| image.digest.as_str()),
        }
    }

    /// `tag@digest`, or whichever of the two is set.
    pub fn format_version(&self) -> Option<String> {
        match (self.tag, self.digest) {
            (Some(tag), Some(digest)) => Some(format!("{tag}@{digest}")),
            (tag, digest) => tag.or(digest).map(str::to_owned),
        }
    }
}
