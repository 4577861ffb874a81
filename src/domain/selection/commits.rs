//! Filters the commits that are relevant to a Git subscription.

use std::iter::successors;

use globset::GlobMatcher;

use crate::model::{GitSubscription, PROMOTION_TRAILER, PathGlob};

/// Whether `message` has a promotion trailer. A user may have amended the commit since.
pub fn is_promotion_commit(message: &str) -> bool {
    let is_trailer = |line: &str| line.split_once(": ").is_some_and(|t| t.0 == PROMOTION_TRAILER);
    message.lines().skip(1).any(is_trailer)
}

pub fn has_path_filters(subscription: &GitSubscription) -> bool {
    !subscription.include_paths.is_empty() || !subscription.exclude_paths.is_empty()
}

/// Whether any of `paths` is included and not excluded.
pub fn matches_paths(subscription: &GitSubscription, paths: &[String]) -> bool {
    let compile = |globs: &[PathGlob]| -> Vec<GlobMatcher> {
        globs.iter().map(|glob| glob.to_glob().compile_matcher()).collect()
    };
    let include = compile(&subscription.include_paths);
    let exclude = compile(&subscription.exclude_paths);
    paths.iter().any(|path| {
        (include.is_empty() || matches_path_or_ancestor(&include, path))
            && !matches_path_or_ancestor(&exclude, path)
    })
}

/// A glob that matches a directory also matches all of its descendants. `.` is the root.
fn matches_path_or_ancestor(globs: &[GlobMatcher], path: &str) -> bool {
    let mut ancestors = successors(Some(path), |path| Some(path.rsplit_once('/')?.0));
    globs.iter().any(|glob| glob.glob().glob() == ".")
        || ancestors.any(|ancestor| globs.iter().any(|glob| glob.is_match(ancestor)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn path_must_be_included_and_not_excluded() {
        for (include, exclude, path, expected) in [
            ("services/api", "", "services/api/src/main.rs", true),
            ("./services/api/", "", "services/api/Dockerfile", true),
            ("services/api", "", "services/api-gateway/Dockerfile", false),
            ("services/*/chart", "", "services/web/chart/values.yaml", true),
            ("*.yaml", "", "services/a.yaml", false),
            ("**/*.yaml", "", "a.yaml", true),
            ("services", "**/*.md", "services/api/README.md", false),
            ("", "docs", "docs/a/b.png", false),
            ("", "docs", "src/docs", true),
            (".", "docs", "src/a", true),
        ] {
            let list = |globs: &'static str| globs.split_whitespace().collect::<Vec<_>>();
            let subscription = serde_json::from_value(json!({
                "repoURL": "https://git.example/team/mono",
                "includePaths": list(include),
                "excludePaths": list(exclude),
            }));
            let is_match = matches_paths(&subscription.unwrap(), &[path.to_owned()]);
            assert_eq!(is_match, expected, "{path} in {include:?} but not {exclude:?}");
        }
    }

    #[test]
    fn only_trailer_identifies_promotion_commit() {
        for (message, expected) in [
            ("Promote shop\n\nTowpath-Promotion: a1\n", true),
            ("Promote (#7)\r\n\r\nTowpath-Promotion: a1\r\n\r\nCo-authored-by: x", true),
            ("Revert \"Promote shop\"\n\nThis reverts commit 1234567.", false),
            ("Towpath-Promotion: explain it in the README", false),
            ("Docs\n\nMention the Towpath-Promotion: trailer", false),
        ] {
            assert_eq!(is_promotion_commit(message), expected, "{message}");
        }
    }
}
