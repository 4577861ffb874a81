//! Metadata, rank and selection status of a subscription's candidate tags.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Digest, Platform};

/// Metadata from an image's manifests. Immutable for a given digest.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ImageMetadata {
    /// Excludes attestations. Empty for an artifact that is not an image.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub platforms: Vec<Platform>,
    /// The build time reported by the builder. Reproducible builds report a fixed past date.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "built")]
    pub built_at: Option<Timestamp>,
    /// A schema 1 image is never selected, and its manifest is not parsed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_schema_1: bool,
}

/// The image that a tag referenced when it was last inspected.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ObservedImage {
    pub digest: Digest,
    #[serde(rename = "facts")]
    pub metadata: ImageMetadata,
    /// When the digest was first observed, under any tag.
    pub first_seen: Timestamp,
}

/// An artifact's sort key under its update strategy. The last selected rank becomes `min_rank`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rank {
    pub tag: String,
    /// `built_at` and `first_seen` are set only for the `Latest` strategy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "built")]
    pub built_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_seen: Option<Timestamp>,
}

/// Whether a tag was selected, or the reason that it was not.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CandidateStatus {
    Selected,
    Outranked,
    BelowMinRank,
    Blocked,
    WrongPlatform,
    /// The tag is eligible, but its manifest has not been fetched yet.
    Uninspected,
    Missing,
    DockerSchema1,
    IgnoredByHelm,
    Prerelease,
    OutsideConstraint,
    Ignored,
    NotAllowed,
    NotAVersion,
    Signature,
}

impl fmt::Display for CandidateStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Selected => "picked",
            Self::Outranked => "outranked",
            Self::BelowMinRank => "below the floor",
            Self::Blocked => "blocked",
            Self::WrongPlatform => "wrong platform",
            Self::Uninspected => "not inspected yet",
            Self::Missing => "listed without a manifest",
            Self::DockerSchema1 => "in the unsupported Docker schema 1 format",
            Self::IgnoredByHelm => "ignored by Helm for its leading v",
            Self::Prerelease => "a prerelease",
            Self::OutsideConstraint => "outside the constraint",
            Self::Ignored => "ignored",
            Self::NotAllowed => "not allowed",
            Self::NotAVersion => "not a version",
            Self::Signature => "a signature tag",
        })
    }
}
