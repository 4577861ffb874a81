//! The reason that each tag was not selected, with the setting responsible and a remedy.

use super::{Selection, rules::SortOrder};
use crate::model::{CandidateStatus, CandidateStatus::*, EnvName, TagVerdict};

impl Selection<'_> {
    /// Returns every tag, in the strategy's descending order.
    pub fn explain_verdicts(&self, environment: &EnvName) -> Vec<TagVerdict> {
        let selected_tag = self.get_selected_tag();
        // A reset selects the highest eligible tag, so it is a remedy for that tag only.
        let reset_tag =
            self.find_best_key(BelowMinRank).filter(|_| selected_tag.is_none()).map(|key| key.tag);
        let explain_verdict = |(tag, status): (&str, CandidateStatus)| {
            let remedy = match status {
                Selected => return TagVerdict::from_selected(tag),
                BelowMinRank if Some(tag) == reset_tag => {
                    Some(format!("towpath refresh {environment} --reset"))
                }
                _ => self.format_remedy(tag, status, environment),
            };
            let reason = self.format_reason(status, selected_tag);
            TagVerdict { tag: tag.to_owned(), selected: false, reason, remedy }
        };
        self.list_verdicts().into_iter().map(explain_verdict).collect()
    }

    fn format_reason(&self, status: CandidateStatus, selected_tag: Option<&str>) -> String {
        let rules = self.rules;
        let setting = match (status, &rules.order) {
            (Outranked, _) => selected_tag.map(|tag| format!(" by {tag}")),
            (BelowMinRank, _) => self.min_rank.map(|min_rank| format!(" {}", min_rank.tag)),
            (OutsideConstraint, SortOrder::Version(_, Some(constraint))) => {
                Some(format!(" {constraint}"))
            }
            (Prerelease, SortOrder::Version(_, Some(constraint))) => {
                Some(format!(", which the constraint {constraint} excludes"))
            }
            (NotAllowed, _) => rules.allow.as_ref().map(|allow| format!(" by allowTags {allow}")),
            (WrongPlatform, _) => {
                rules.platform.as_ref().map(|platform| format!(": no {platform} image"))
            }
            _ => None,
        };
        format!("{status}{}", setting.unwrap_or_default())
    }

    fn format_remedy(
        &self,
        tag: &str,
        status: CandidateStatus,
        environment: &EnvName,
    ) -> Option<String> {
        let edit_subscription = |edit: &str| format!("{edit} in the subscription of {environment}");
        Some(match status {
            Outranked | BelowMinRank => format!(
                "publish it as a newer version, or {}",
                edit_subscription(&format!("exclude the tags above {tag}"))
            ),
            OutsideConstraint => edit_subscription(&format!("make semverConstraint admit {tag}")),
            Prerelease => edit_subscription("set a semverConstraint such as >=0.0.0-0"),
            NotAllowed => edit_subscription(&format!("make allowTags match {tag}")),
            Ignored => edit_subscription(&format!("remove {tag} from ignoreTags")),
            WrongPlatform => {
                format!(
                    "push an image for that platform, or {}",
                    edit_subscription("change platform")
                )
            }
            Blocked => "publish a new version; `towpath get blocks` gives the reason".to_owned(),
            Missing | DockerSchema1 => "push it again with a current builder".to_owned(),
            IgnoredByHelm => "publish the chart without the leading v".to_owned(),
            Selected | Uninspected | NotAVersion | Signature => return None,
        })
    }
}
