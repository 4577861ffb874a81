//! `createCommitOnBranch`: it resets modes, and makes an empty commit when nothing changes.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::{
    CallerView,
    graphql::{GraphqlError, find_repository},
};
use crate::git::{Change, Repo};

pub fn create_commit_on_branch(
    view: &CallerView,
    input: &Value,
) -> Result<(Repo, String), GraphqlError> {
    let text = |pointer| input.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
    let reject = |kind, message: String| Err(GraphqlError(Some(kind), message));
    let repo = find_repository(view, text("/branch/repositoryNameWithOwner"))?;
    let branch = text("/branch/branchName");
    let expected = text("/expectedHeadOid");
    match repo.bare.get_head(branch) {
        None => {
            return reject("NOT_FOUND", format!("Could not resolve to a ref named '{branch}'."));
        }
        Some(head) if head != expected => {
            let message = format!(
                "Expected branch to point to \"{expected}\" but it did not.  Pull and try again."
            );
            return reject("STALE_DATA", message);
        }
        Some(_) if repo.is_protected(branch) => {
            let message =
                "protected branch rules not met: Changes must be made through a pull request.";
            return reject("BRANCH_PROTECTION_RULE_VIOLATION", message.into());
        }
        Some(_) => {}
    }
    let list_changes = |name| input["fileChanges"][name].as_array().into_iter().flatten();
    let mut changes = Vec::new();
    for path in list_changes("deletions").filter_map(|deletion| deletion["path"].as_str()) {
        if repo.get_mode(expected, path).is_none_or(|mode| mode == 0o040000) {
            let message = format!(
                "A path was requested for deletion which does not exist as of commit oid `{expected}`"
            );
            return reject("NOT_FOUND", message);
        }
        changes.push((path, Change::Delete));
    }
    for addition in list_changes("additions") {
        let contents =
            addition["contents"].as_str().and_then(|text| BASE64_STANDARD.decode(text).ok());
        match (addition["path"].as_str(), contents) {
            (Some(path), Some(contents)) if changes.iter().all(|(other, _)| *other != path) => {
                changes.push((path, Change::File(contents)));
            }
            _ => {
                return reject(
                    "UNPROCESSABLE",
                    "Paths must be unique, and contents valid Base64".into(),
                );
            }
        }
    }
    let message = format!("{}\n\n{}", text("/message/headline"), text("/message/body"));
    let commit = repo.bare.write_commits(Some(expected), &[(&message, &changes)]);
    if repo.bare.move_branch(branch, Some(expected), &commit).is_err() {
        let head = repo.bare.get_head(branch).unwrap_or_default();
        return Err(GraphqlError(
            None,
            format!("Ref refs/heads/{branch} is at {head} but expected {expected}"),
        ));
    }
    Ok((repo, commit))
}
