//! A subscription's tag filters and sort order.

use std::collections::HashSet;

use jiff::Timestamp;
use regex::Regex;
use semver::{BuildMetadata, Version};

use super::version::{decode_oci_chart_version, parse_loose_version, parse_version};
use crate::model::{
    CandidateStatus, ChartSubscription, Constraint, ImageMetadata, ImageSubscription, InvalidValue,
    Platform, TagPattern, UpdateStrategy,
};

pub struct SelectionRules {
    pub(super) order: SortOrder,
    pub(super) allow: Option<Regex>,
    ignore: HashSet<String>,
    pub(super) platform: Option<Platform>,
    /// Whether the selected artifact needs a digest, as an image does.
    pub(super) is_image: bool,
}

pub(super) enum SortOrder {
    Version(VersionSyntax, Option<Constraint>),
    Latest,
    Name,
    SingleTag(String),
}

#[derive(Clone, Copy)]
pub(super) enum VersionSyntax {
    Strict,
    Loose,
    OciChart,
}

/// A candidate's rank; the greatest is selected. Fields that a strategy ignores are unset.
#[derive(Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SortKey<'a> {
    /// Without build metadata, and with the number of parts that were written.
    pub version: Option<(Version, usize)>,
    pub built_at: Option<Timestamp>,
    pub first_seen: Option<Timestamp>,
    /// False for `latest`, the least specific of an image's tags.
    pub is_specific: bool,
    pub tag: &'a str,
}

impl SelectionRules {
    /// Fails if the strategy is `SemVer` and `semverConstraint` is not a valid constraint.
    pub fn from_image(subscription: &ImageSubscription) -> Result<Self, InvalidValue> {
        let constraint = subscription.semver_constraint.as_deref();
        let order = match subscription.update_strategy {
            UpdateStrategy::SemVer => {
                let is_strict = subscription.strict_semvers.unwrap_or(true);
                let syntax = if is_strict { VersionSyntax::Strict } else { VersionSyntax::Loose };
                SortOrder::Version(syntax, constraint.map(str::parse).transpose()?)
            }
            UpdateStrategy::Latest => SortOrder::Latest,
            UpdateStrategy::Name => SortOrder::Name,
            UpdateStrategy::Digest => {
                SortOrder::SingleTag(constraint.unwrap_or("latest").to_owned())
            }
        };
        Ok(Self {
            order,
            allow: subscription.allow_tags.as_ref().map(TagPattern::to_regex),
            ignore: subscription.ignore_tags.iter().cloned().collect(),
            platform: subscription.platform.clone(),
            is_image: true,
        })
    }

    pub fn from_chart(subscription: &ChartSubscription) -> Self {
        let is_oci = subscription.registry_url.get_index_base_url().is_none();
        let syntax = if is_oci { VersionSyntax::OciChart } else { VersionSyntax::Strict };
        Self::from_version_syntax(syntax, subscription.semver_constraint.clone())
    }

    pub fn from_git_constraint(constraint: &Constraint) -> Self {
        Self::from_version_syntax(VersionSyntax::Strict, Some(constraint.clone()))
    }

    fn from_version_syntax(syntax: VersionSyntax, constraint: Option<Constraint>) -> Self {
        let order = SortOrder::Version(syntax, constraint);
        Self { order, allow: None, ignore: HashSet::new(), platform: None, is_image: false }
    }

    /// Returns the tag that `Digest` tracks, for which no listing is needed.
    pub fn get_single_tag(&self) -> Option<&str> {
        match &self.order {
            SortOrder::SingleTag(tag) => Some(tag),
            _ => None,
        }
    }

    /// Whether platforms or build times must be read in addition to the digest.
    pub fn needs_metadata(&self) -> bool {
        self.platform.is_some() || self.sorts_by_build_time()
    }

    pub fn sorts_by_build_time(&self) -> bool {
        matches!(self.order, SortOrder::Latest)
    }

    /// Builds the part of the key that depends only on the name of `tag`.
    pub(super) fn build_sort_key<'a>(&self, tag: &'a str) -> SortKey<'a> {
        let version = match self.order {
            SortOrder::Version(VersionSyntax::Strict, _) => {
                parse_version(tag).map(|version| (version, 3))
            }
            SortOrder::Version(VersionSyntax::Loose, _) => parse_loose_version(tag),
            SortOrder::Version(VersionSyntax::OciChart, _) => {
                parse_version(&decode_oci_chart_version(tag)).map(|version| (version, 3))
            }
            _ => None,
        };
        SortKey {
            version: version
                .map(|(v, part_count)| (Version { build: BuildMetadata::EMPTY, ..v }, part_count)),
            is_specific: self.sorts_by_build_time() && tag != "latest",
            tag,
            ..SortKey::default()
        }
    }

    /// Returns the verdict that rejects a tag by its name alone, if any.
    pub(super) fn check_tag(&self, key: &SortKey) -> Option<CandidateStatus> {
        match (&self.order, &key.version) {
            _ if crate::model::is_signature_tag(key.tag) => Some(CandidateStatus::Signature),
            (SortOrder::SingleTag(tag), _) if tag != key.tag => Some(CandidateStatus::NotAllowed),
            (SortOrder::Version(..), None) => Some(CandidateStatus::NotAVersion),
            _ if self.ignore.contains(key.tag) => Some(CandidateStatus::Ignored),
            _ if self.allow.as_ref().is_some_and(|allow| !allow.is_match(key.tag)) => {
                Some(CandidateStatus::NotAllowed)
            }
            (SortOrder::Version(VersionSyntax::OciChart, _), _) if key.tag.starts_with('v') => {
                Some(CandidateStatus::IgnoredByHelm)
            }
            (SortOrder::Version(_, constraint), Some((version, _))) => {
                check_version(constraint.as_ref(), version)
            }
            _ => None,
        }
    }

    pub(super) fn matches_platform(&self, metadata: &ImageMetadata) -> bool {
        let Some(required) = &self.platform else {
            return true;
        };
        metadata.platforms.iter().any(|available| {
            // The default arm64 variant is v8, and most builders omit it.
            let default_variant = (available.architecture == "arm64").then_some("v8");
            let variant = available.variant.as_deref().or(default_variant);
            (&available.os, &available.architecture) == (&required.os, &required.architecture)
                && required.variant.as_deref().is_none_or(|required| variant == Some(required))
        })
    }
}

fn check_version(constraint: Option<&Constraint>, version: &Version) -> Option<CandidateStatus> {
    let is_allowed = |v: &Version| constraint.map_or(v.pre.is_empty(), |rule| rule.matches(v));
    if is_allowed(version) {
        return None;
    }
    let release = Version::new(version.major, version.minor, version.patch);
    Some(if is_allowed(&release) {
        CandidateStatus::Prerelease
    } else {
        CandidateStatus::OutsideConstraint
    })
}
