//! Formats commit messages and pull request bodies.

use std::fmt::Write;

use crate::{
    edit::ValueEdit,
    model::{Artifact, Branch, FileDiff, Promotion, State},
};

/// GitHub rejects a pull request body over 65,536 characters.
const MAX_BODY_DIFF_BYTES: usize = 40_000;

/// One promotion's entry in a commit message.
pub struct CommitEntry<'a> {
    pub promotion: &'a Promotion,
    /// `api 1.4.0 → 1.5.0`.
    pub change: String,
}

impl<'a> CommitEntry<'a> {
    /// `in_place_edits` are the edits made directly to the branch's files, if any. Their old values
    /// are more accurate than `previous`, so they take precedence.
    pub fn new(
        promotion: &'a Promotion,
        previous: Option<&State>,
        in_place_edits: &[ValueEdit],
    ) -> Self {
        let describe_change = |artifact: Artifact| {
            let name = artifact.get_short_name();
            let after = artifact.get_version();
            let edit = in_place_edits.iter().find(|edit| edit.artifact == name);
            let previous_artifact = previous
                .into_iter()
                .flat_map(State::iter_artifacts)
                .find(|a| a.get_short_name() == name);
            let is_unchanged = match edit {
                Some(edit) => edit.before.as_ref() == Some(&edit.after),
                None => previous_artifact.as_ref() == Some(&artifact),
            };
            let before = match edit {
                Some(edit) => edit.version_before.as_deref(),
                None => previous_artifact.as_ref().map(Artifact::get_version),
            };
            (!is_unchanged).then(|| match before.filter(|before| *before != after) {
                Some(before) => format!("{name} {:.128} → {after}", to_single_line(before)),
                None => format!("{name} {after}"),
            })
        };
        let changes: Vec<_> =
            promotion.state.iter_artifacts().filter_map(describe_change).collect();
        let change = match &changes[..] {
            [] => promotion.state.format_summary(),
            [first, rest @ ..] if rest.len() > 2 => format!("{first} and {} more", rest.len()),
            changes => changes.join(", "),
        };
        Self { promotion, change }
    }

    pub fn format_subject(&self) -> String {
        let verb = if self.promotion.status.rollback { "roll back " } else { "" };
        let stage = self.promotion.status.stage.as_ref().map(|stage| format!(" ({})", stage.name));
        format!(
            "{}{}: {verb}{}",
            self.promotion.environment,
            stage.unwrap_or_default(),
            self.change
        )
    }

    fn format_details(&self) -> Vec<String> {
        let Promotion { metadata, state, status, .. } = self.promotion;
        let origin = match &status.requested_by {
            Some(requester) => format!("Requested by {}", to_single_line(requester)),
            None => "Promoted automatically".to_owned(),
        };
        let mut lines =
            vec![format!("{origin} as {}, state {}.", metadata.name, state.id.as_short())];
        lines.extend(
            state.provenance.iter().map(|upstream| format!("It was healthy in {upstream}.")),
        );
        lines.extend(
            status.reason.iter().map(|reason| format!("Reason: {}", to_single_line(reason))),
        );
        lines
    }

    /// All text from users or files is inside code blocks, so it is not interpreted as Markdown.
    pub fn format_pull_request_body(&self, files: &[FileDiff]) -> String {
        let mut diff = String::new();
        let mut omitted_count = 0;
        for file in files {
            match diff.len() + file.patch.len() <= MAX_BODY_DIFF_BYTES {
                true => diff.push_str(&file.patch),
                false => omitted_count += 1,
            }
        }
        let mut body = format!(
            "Merging this promotes `{}`. Closing it cancels the promotion.\n\n{}\n{}",
            self.promotion.environment,
            format_code_block(
                "text",
                &format!("{}\n{}\n", self.change, self.format_details().join("\n"))
            ),
            format_code_block("diff", &diff),
        );
        if omitted_count > 0 {
            let _ = writeln!(body, "\n{omitted_count} more changed files are not shown here.");
        }
        body
    }
}

pub fn format_commit_message(entries: &[CommitEntry]) -> String {
    let mut paragraphs = match entries {
        [entry] => vec![entry.format_subject(), entry.format_details().join("\n")],
        _ => {
            let common_entry = entries
                .first()
                .filter(|first| entries.iter().all(|entry| entry.change == first.change));
            let subject = match common_entry {
                Some(first) => format!("{} environments: {}", entries.len(), first.change),
                None => format!("Promote {} environments", entries.len()),
            };
            let format_paragraph = |entry: &CommitEntry| {
                format!("{}\n{}", entry.format_subject(), entry.format_details().join("\n"))
            };
            std::iter::once(subject).chain(entries.iter().map(format_paragraph)).collect()
        }
    };
    let trailers: Vec<_> = entries.iter().map(|entry| entry.promotion.format_trailer()).collect();
    paragraphs.push(trailers.join("\n"));
    paragraphs.join("\n\n") + "\n"
}

pub fn has_trailer(message: &str, promotion: &Promotion) -> bool {
    let trailer = promotion.format_trailer();
    message.lines().any(|line| line.trim() == trailer)
}

/// Collapses whitespace, so that user input cannot start a new line such as a trailer.
fn to_single_line(text: &str) -> String {
    let words = text.split(|c: char| c.is_whitespace() || c.is_control());
    words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
}

fn format_code_block(language: &str, text: &str) -> String {
    let max_backtick_count = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(max_backtick_count.max(2) + 1);
    format!("{fence}{language}\n{text}{fence}\n")
}

/// Formats the comment on a pull request that towpath closed. `retained_branch` is its head branch,
/// if that is not deleted.
pub fn format_closing_comment(reason: &str, retained_branch: Option<&Branch>) -> String {
    let mut details = format!("Reason: {}\n", to_single_line(reason));
    if let Some(branch) = retained_branch {
        let _ = writeln!(
            details,
            "Branch {branch} is retained, because it has commits that towpath did not create."
        );
    }
    format!("towpath closed this pull request.\n\n{}", format_code_block("text", &details))
}
