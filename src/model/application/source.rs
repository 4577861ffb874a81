//! One source of an application.

use serde_json::Value;

use crate::model::{Branch, ChartName, ChartRegistry, RepoUrl, SourceUrl};

/// Accessor for the fields of one application source.
#[derive(Debug, Clone, Copy)]
pub struct AppSource<'a>(pub &'a Value);

impl<'a> AppSource<'a> {
    /// Empty if the field is unset.
    pub fn get_string(self, field: &str) -> &'a str {
        self.0[field].as_str().unwrap_or_default()
    }

    pub fn is_chart(self) -> bool {
        !self.get_string("chart").is_empty()
    }

    pub fn get_git_repo(self) -> Option<RepoUrl> {
        self.parse_url().filter(|_| !self.is_chart())?.as_git()
    }

    pub fn get_chart(self) -> Option<(ChartRegistry, ChartName)> {
        Some((self.parse_url()?.as_chart_registry()?, self.get_string("chart").parse().ok()?))
    }

    /// Argo CD accepts credentials in `repoURL`, but [`SourceUrl`] rejects them.
    fn parse_url(self) -> Option<SourceUrl> {
        self.get_redacted_url().parse().ok()
    }

    /// `repoURL` with any credentials removed.
    pub fn get_redacted_url(self) -> String {
        let url = self.get_string("repoURL");
        let Some((scheme, rest)) = url.split_once("://") else {
            return url.to_owned();
        };
        let authority = rest.split('/').next().unwrap_or_default();
        format!("{scheme}://{}", &rest[authority.rfind('@').map_or(0, |index| index + 1)..])
    }

    pub fn get_target_revision(self) -> &'a str {
        Some(self.get_string("targetRevision")).filter(|text| !text.is_empty()).unwrap_or("HEAD")
    }

    pub fn tracks_branch(self, branch: &Branch) -> bool {
        self.get_target_revision().parse().is_ok_and(|tracked: Branch| tracked == *branch)
    }

    pub fn tracks_default_branch(self) -> bool {
        self.get_target_revision() == "HEAD"
    }
}
