//! Decisions about a promotion's pull request: what a merge delivered, and how to handle a conflict.

use std::{collections::HashMap, fmt};

use jiff::{SignedDuration, Timestamp};

use super::environment_update::EnvironmentUpdate;
use crate::{
    edit::EditResult,
    model::{
        Branch, BranchId, BranchWrite, OperationError, Outcome, PullRequestLink,
        PullRequestProgress, Step, ValueFingerprints,
    },
};

/// Gitea also reports a conflict while it is checking for one, so a report must last this long.
pub const CONFLICT_CONFIRMATION_DELAY: SignedDuration = SignedDuration::from_secs(30);
const MAX_LISTED_ITEMS: usize = 5;

/// How the files after a merge differ from the commit that towpath proposed.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct MergeDifferences {
    /// Describes each edited key that does not have the state's value.
    pub wrong_values: Vec<String>,
    /// The paths that lack a proposed change.
    pub reverted_paths: Vec<String>,
    /// The owned paths that were changed in the pull request, and not on the base branch.
    pub modified_paths: Vec<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum MergeResult {
    Intact,
    /// Git contains the state, with unverified changes to these paths.
    Modified(Vec<String>),
    /// Git does not contain the state. Each item describes one difference.
    StateMissing(Vec<String>),
}

/// `is_tree_in_state` is false if the state consists only of the edited values.
pub fn classify_merge(differences: MergeDifferences, is_tree_in_state: bool) -> MergeResult {
    let MergeDifferences { wrong_values, reverted_paths, mut modified_paths } = differences;
    if !wrong_values.is_empty() {
        return MergeResult::StateMissing(wrong_values);
    }
    if is_tree_in_state && !reverted_paths.is_empty() {
        let describe_path = |path| format!("{path} lacks the proposed change");
        return MergeResult::StateMissing(reverted_paths.iter().map(describe_path).collect());
    }
    modified_paths.extend(reverted_paths);
    modified_paths.sort();
    modified_paths.dedup();
    match modified_paths.is_empty() {
        true => MergeResult::Intact,
        false => MergeResult::Modified(modified_paths),
    }
}

/// Describes what the merged files contain instead of the state. `reapplied` is the result of
/// applying the promotion's edits to those files.
pub fn list_wrong_values(reapplied: Result<EditResult, OperationError>) -> Vec<String> {
    let edited = match reapplied {
        Ok(edited) => edited,
        Err(error) => return vec![error.message],
    };
    let mut descriptions = Vec::new();
    for path in edited.changes.keys() {
        let previous_count = descriptions.len();
        for edit in edited.values.iter().filter(|edit| edit.file == *path) {
            if edit.before.as_ref() != Some(&edit.after) {
                let value = edit.before.as_deref().unwrap_or("unset");
                descriptions.push(format!("{} in {path} is {value:.200}", edit.key));
            }
        }
        if descriptions.len() == previous_count {
            descriptions.push(format!("{path} lacks the proposed change"));
        }
    }
    descriptions
}

/// Whether `merged` has every line that `proposed` added to `original`, and none that it removed.
pub fn contains_change(original: &[u8], proposed: &[u8], merged: &[u8]) -> bool {
    let mut line_counts: HashMap<&[u8], [usize; 3]> = HashMap::new();
    for (index, contents) in [original, proposed, merged].into_iter().enumerate() {
        for line in contents.split(|byte| *byte == b'\n') {
            line_counts.entry(line).or_default()[index] += 1;
        }
    }
    line_counts.into_values().all(|[original, proposed, merged]| {
        proposed == original
            || match proposed > original {
                true => merged >= proposed,
                false => merged <= proposed,
            }
    })
}

/// A conflict between a pull request and its base branch, as observed at one poll.
#[derive(Debug, Clone, PartialEq)]
pub struct MergeConflict {
    pub base: Branch,
    /// The paths that both branches changed.
    pub paths: Vec<String>,
    /// Whether the head branch has commits that towpath did not create.
    pub has_foreign_commits: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum OpenPullRequestAction {
    AwaitMerge,
    /// Poll again at this time, to confirm the conflict.
    ConfirmConflict(Timestamp),
    /// A rebuild would discard other users' commits.
    AwaitResolution(MergeConflict),
    /// Close the pull request, and open another from the current base branch.
    Rebuild(MergeConflict),
}

/// `conflict_since` is the time of the first of the consecutive polls that observed a conflict.
pub fn plan_open_pull_request(
    conflict: Option<MergeConflict>,
    conflict_since: Option<Timestamp>,
    now: Timestamp,
) -> OpenPullRequestAction {
    let confirmed_at = conflict_since.unwrap_or(now) + CONFLICT_CONFIRMATION_DELAY;
    match conflict {
        None => OpenPullRequestAction::AwaitMerge,
        Some(_) if now < confirmed_at => OpenPullRequestAction::ConfirmConflict(confirmed_at),
        Some(conflict) if conflict.has_foreign_commits => {
            OpenPullRequestAction::AwaitResolution(conflict)
        }
        Some(conflict) => OpenPullRequestAction::Rebuild(conflict),
    }
}

impl OpenPullRequestAction {
    pub fn format_wait_reason(&self, url: &str) -> String {
        match self {
            Self::AwaitMerge | Self::ConfirmConflict(_) => format!("{url} is not merged yet"),
            Self::AwaitResolution(conflict) => format!(
                "{url} {conflict}, and has commits that towpath did not create; resolve the \
                 conflict in the pull request, or close it and run `towpath retry`"
            ),
            Self::Rebuild(conflict) => format!("{url} {conflict}, and is being rebuilt"),
        }
    }
}

impl fmt::Display for MergeConflict {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "conflicts with {} in {}", self.base, format_list(&self.paths))
    }
}

fn format_list(items: &[String]) -> String {
    match items.split_at_checked(MAX_LISTED_ITEMS) {
        Some((listed, omitted)) if !omitted.is_empty() => {
            format!("{} and {} more", listed.join(", "), omitted.len())
        }
        _ => items.join(", "),
    }
}

/// Returns a name for the branch that replaces `head`, the branch of pull request `number`.
fn build_replacement_branch(head: &Branch, number: u64) -> Branch {
    let stem = match head.as_str().rsplit_once("-r") {
        Some((stem, suffix)) if suffix.parse::<u64>().is_ok() => stem,
        _ => head.as_str(),
    };
    format!("{}-r{number}", &stem[..stem.floor_char_boundary(230)])
        .parse()
        .expect("a prefix of a branch name is valid with this suffix")
}

impl EnvironmentUpdate {
    /// Stores `link` as the pull request of the current step, and lists it in the status.
    pub fn record_pull_request(&mut self, link: PullRequestLink) {
        let Some(run) = &mut self.record.run else { return };
        let Step::PullRequest(progress) = &mut run.step else { return };
        let links = &mut run.promotion.status.pull_requests;
        links.retain(|existing| Some(existing) != progress.pull_request.as_ref());
        links.push(link.clone());
        progress.pull_request = Some(link);
    }

    /// Restarts the step on a new head branch, as that of the closed pull request `number` may
    /// still exist. The status drops the replaced link, so that rebuilds cannot grow the record.
    pub fn restart_pull_request(&mut self, number: u64) {
        let Some(run) = &mut self.record.run else { return };
        let Step::PullRequest(progress) = &mut run.step else { return };
        let links = &mut run.promotion.status.pull_requests;
        links.retain(|existing| Some(existing) != progress.pull_request.as_ref());
        *progress = PullRequestProgress {
            opened_after: Some(number),
            ..PullRequestProgress::new(build_replacement_branch(&progress.head, number))
        };
    }

    /// Cancels the promotion, because a user closed its pull request at `url`.
    pub fn record_closed_pull_request(&mut self, url: &str) {
        let Some(run) = self.record.run.clone() else { return };
        let reason = format!("{url} was closed without merging");
        self.exclude_state(&run.promotion.state, run.generation, reason.clone());
        self.end_active_promotion(Outcome::Cancelled { reason });
    }

    /// Records that the pull request at `url` was merged into `branch` as `merged`. The state
    /// becomes current whenever Git contains it, even if the promotion fails.
    pub fn record_merge(
        &mut self,
        url: &str,
        branch: &BranchId,
        merged: BranchWrite,
        result: &MergeResult,
    ) {
        self.record_values(branch, ValueFingerprints::new());
        let failure = match result {
            MergeResult::Intact => return self.finish_branch_update(merged, true),
            MergeResult::Modified(paths) => format!(
                "{url} was merged with other changes to {}, so the state is in Git but is not \
                 verified; run `towpath retry` to remove them, or `towpath rollback`",
                format_list(paths)
            ),
            MergeResult::StateMissing(differences) => format!(
                "{url} was modified before it was merged, and {} does not contain the state: {}; \
                 run `towpath retry`, or promote another version",
                branch.branch,
                format_list(differences)
            ),
        };
        let Some(run) = &mut self.record.run else { return };
        run.promotion.status.commits.push(merged.written.clone());
        run.promotion.status.times.written = Some(self.now);
        if matches!(result, MergeResult::Modified(_)) {
            run.branch_writes.push(merged);
            self.set_current_state();
        }
        self.handle_error(&OperationError::terminal(failure));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn to_strings(items: &[&str]) -> Vec<String> {
        items.iter().map(|item| (*item).to_owned()).collect()
    }

    #[test]
    fn classify_merge_separates_missing_state_from_additional_changes() {
        use MergeResult::*;
        let reverted = StateMissing(to_strings(&["a lacks the proposed change"]));
        for (wrong_values, reverted_paths, modified_paths, is_tree_in_state, expected) in [
            (&[][..], &[][..], &[][..], true, Intact),
            (&[], &[], &["b"], true, Modified(to_strings(&["b"]))),
            (&[], &["a"], &["b"], true, reverted),
            (&[], &["a"], &["a", "b"], false, Modified(to_strings(&["a", "b"]))),
            (&["tag is 9"], &[], &["b"], false, StateMissing(to_strings(&["tag is 9"]))),
        ] {
            let differences = MergeDifferences {
                wrong_values: to_strings(wrong_values),
                reverted_paths: to_strings(reverted_paths),
                modified_paths: to_strings(modified_paths),
            };
            assert_eq!(classify_merge(differences, is_tree_in_state), expected);
        }
    }

    #[test]
    fn contains_change_ignores_only_other_lines() {
        for (merged, expected) in [
            ("tag: 2\nreplicas: 1\n", true),
            ("tag: 2\nreplicas: 5\nport: 80\n", true),
            ("tag: 1\nreplicas: 1\n", false),
            ("tag: 3\nreplicas: 1\n", false),
            ("tag: 2\ntag: 1\nreplicas: 1\n", false),
        ] {
            let original = b"tag: 1\nreplicas: 1\n";
            let proposed = b"tag: 2\nreplicas: 1\n";
            assert_eq!(
                contains_change(original, proposed, merged.as_bytes()),
                expected,
                "{merged}"
            );
        }
    }

    #[test]
    fn conflict_is_handled_only_after_confirmation() {
        use OpenPullRequestAction::*;
        let now = Timestamp::UNIX_EPOCH + SignedDuration::from_hours(1);
        let confirmed_since = Some(now - CONFLICT_CONFIRMATION_DELAY);
        let build_conflict = |has_foreign_commits| MergeConflict {
            base: "main".parse().unwrap(),
            paths: to_strings(&["a"]),
            has_foreign_commits,
        };
        let confirmation = ConfirmConflict(now + CONFLICT_CONFIRMATION_DELAY);
        for (conflict, conflict_since, expected) in [
            (None, confirmed_since, AwaitMerge),
            (Some(build_conflict(false)), None, confirmation.clone()),
            (Some(build_conflict(true)), Some(now), confirmation),
            (Some(build_conflict(false)), confirmed_since, Rebuild(build_conflict(false))),
            (Some(build_conflict(true)), confirmed_since, AwaitResolution(build_conflict(true))),
        ] {
            assert_eq!(plan_open_pull_request(conflict, conflict_since, now), expected);
        }
    }

    #[test]
    fn replacement_branch_name_is_bounded() {
        for (head, expected) in [
            ("towpath/shop-prod-0a1b".to_owned(), "towpath/shop-prod-0a1b-r12".to_owned()),
            ("towpath/shop-rc-0a1b-r7".to_owned(), "towpath/shop-rc-0a1b-r12".to_owned()),
            ("é".repeat(127), "é".repeat(115) + "-r12"),
        ] {
            assert_eq!(build_replacement_branch(&head.parse().unwrap(), 12).as_str(), expected);
        }
    }
}
