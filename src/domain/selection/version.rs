//! Parses tags as versions.

use semver::Version;

/// `MAJOR.MINOR.PATCH` as SemVer defines it, with or without `v`.
pub fn parse_version(tag: &str) -> Option<Version> {
    Version::parse(tag.trim_prefix('v')).ok()
}

/// Also accepts `16.2`, `16` and `24.04`. Returns the version and its number of components.
pub fn parse_loose_version(tag: &str) -> Option<(Version, usize)> {
    let text = tag.trim_prefix('v');
    let (core, suffix) = text.split_at(text.find(['-', '+']).unwrap_or(text.len()));
    let parts: Vec<u64> = core.split('.').map(|part| part.parse().ok()).collect::<Option<_>>()?;
    let part = |index| parts.get(index).copied().unwrap_or(0);
    let version = format!("{}.{}.{}{suffix}", part(0), part(1), part(2)).parse().ok()?;
    (parts.len() <= 3).then_some((version, parts.len()))
}

/// Helm writes `+` as `_` in a registry, where `+` is not allowed.
pub fn decode_oci_chart_version(tag: &str) -> String {
    tag.replace('_', "+")
}
