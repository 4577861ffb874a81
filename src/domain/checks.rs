//! Checks of applications and images that every promotion runs before it writes.

use super::{sources, sources::DeployTarget};
use crate::model::{
    AppSource, AppUpdate, Application, BranchUpdate, EnvName, FieldDiff, ImageRepo, ImageValue,
    Mechanisms, OperationError, PinMode, State, WrittenBranch,
};

/// Substitutes for commits that are not written yet.
const PLACEHOLDER_COMMIT: &str = "0000000000000000000000000000000000000000";

pub(super) fn build_placeholder_branches(mechanisms: &Mechanisms) -> Vec<WrittenBranch> {
    let to_placeholder = |update: &BranchUpdate| WrittenBranch {
        repo: update.repo.clone(),
        branch: update.branch.clone(),
        commit: PLACEHOLDER_COMMIT.parse().expect("the placeholder is a valid commit ID"),
    };
    mechanisms.group_updates_by_branch().iter().map(to_placeholder).collect()
}

/// Checks that `app` authorizes `environment`, and returns the fields that would be patched.
pub fn plan_source_changes(
    environment: &EnvName,
    mechanisms: &Mechanisms,
    state: &State,
    update: &AppUpdate,
    app: &Application,
) -> Result<Vec<FieldDiff>, OperationError> {
    app.check_authorization(environment)?;
    let written = build_placeholder_branches(mechanisms);
    let target = DeployTarget {
        environment,
        update,
        state,
        pin: mechanisms.get_pin_mode(),
        written: &written,
    };
    let to_field_diff = |change: sources::SourceChange| FieldDiff {
        field: change.field,
        before: change.before,
        after: change.after.replace(PLACEHOLDER_COMMIT, "(the commit to be written)"),
    };
    let rewritten = sources::rewrite_sources(app, app.get_sources(), &target)?;
    rewritten
        .sources
        .iter()
        .try_for_each(|source| reject_floating_revision(app, AppSource(source), &target))?;
    Ok(rewritten.changes.into_iter().map(to_field_diff).collect())
}

/// Syncing a source that tracks the subscribed branch would deploy its tip, which may be untested.
fn reject_floating_revision(
    app: &Application,
    source: AppSource,
    target: &DeployTarget,
) -> Result<(), OperationError> {
    let unwritten_repo = source
        .get_git_repo()
        .filter(|repo| target.written.iter().all(|written| written.repo != *repo));
    let Some(commit) = unwritten_repo.and_then(|repo| target.state.find_commit(&repo)) else {
        return Ok(());
    };
    if source.tracks_default_branch()
        || commit.branch.as_ref().is_some_and(|branch| source.tracks_branch(branch))
    {
        return Err(OperationError::terminal(format!(
            "Argo CD application {} follows a branch of {}, so a sync would deploy its tip and not \
             commit {}; add a sourceUpdate with updateTargetRevision",
            app.get_name(),
            commit.repo_url,
            commit.id.as_short()
        )));
    }
    Ok(())
}

/// Whether any update writes the tag of `image` without a digest, so that the deployed image
/// depends on what the tag resolves to.
pub fn is_written_by_tag(mechanisms: &Mechanisms, image: &ImageRepo) -> bool {
    let is_unpinned = mechanisms.get_pin_mode() == PinMode::TagOnly;
    let lacks_digest = |values: Vec<ImageValue>| {
        let is_tag_only = |value: &ImageValue| *value == ImageValue::Tag || is_unpinned;
        values.iter().any(is_tag_only) && !values.contains(&ImageValue::Digest)
    };
    let is_by_tag_in_git = mechanisms.git_repo_updates.iter().any(|update| {
        let is_kustomized =
            update.kustomize.iter().flat_map(|k| &k.images).any(|k| k.image == *image);
        let values = update.helm.iter().flat_map(|helm| &helm.images).filter(|v| v.image == *image);
        (is_unpinned && (is_kustomized || update.bookkeeper.is_some()))
            || lacks_digest(values.map(|v| v.value).collect())
    });
    let mut sources = mechanisms.app_updates.iter().flat_map(|update| &update.source_updates);
    is_by_tag_in_git
        || sources.any(|source| {
            let is_kustomized = source.kustomize.iter().any(|k| k.images.contains(image));
            let values =
                source.helm.iter().flat_map(|helm| &helm.images).filter(|v| v.image == *image);
            (is_unpinned && is_kustomized) || lacks_digest(values.map(|v| v.value).collect())
        })
}
