//! The revision that each source of an application must resolve to for the promoted release.

use serde_json::Value;

use super::AncestryCheck;
use crate::{
    domain::sources::DeployTarget,
    model::{AppSource, Application, CommitId, OperationPhase, RepoUrl, WrittenBranch},
};

/// The revision that a source must have resolved to.
#[derive(Debug, Clone)]
pub(super) enum ExpectedRevision<'a> {
    /// The commit written to one of these branches, or an accepted descendant.
    Written(Vec<&'a WrittenBranch>),
    /// The state's commit or chart version.
    Exact(&'a str),
}

impl ExpectedRevision<'_> {
    pub fn allows_revision(&self, revision: &str, accepted_commits: &[CommitId]) -> bool {
        match self {
            Self::Written(branches) => {
                let written = branches.iter().map(|written| &written.commit);
                written.chain(accepted_commits).any(|commit| commit.as_str() == revision)
            }
            // Helm accepts a version with or without `v`, and OCI tags encode `+` as `_`.
            Self::Exact(expected) => {
                let normalize = |version: &str| version.trim_start_matches('v').replace('_', "+");
                normalize(expected) == normalize(revision)
            }
        }
    }
}

/// Maps the URL that Argo CD reads a repository from to the different URL that towpath writes to.
#[derive(Debug)]
pub(super) struct RepoAlias {
    source_url: String,
    written_repo: RepoUrl,
}

/// Returns one entry per element of `sources`: `None` if the source is unrelated to the release.
pub(super) fn get_expected_revisions<'a>(
    sources: &[Value],
    target: &DeployTarget<'a>,
    aliases: &[RepoAlias],
) -> Vec<Option<ExpectedRevision<'a>>> {
    let sources: Vec<AppSource> = sources.iter().map(AppSource).collect();
    let resolve_repo = |source: AppSource| {
        let alias = aliases.iter().find(|alias| alias.source_url == source.get_string("repoURL"));
        alias.map(|alias| alias.written_repo.clone()).or_else(|| source.get_git_repo())
    };
    let to_expected = |&source: &AppSource| {
        if let Some((registry, name)) = source.get_chart() {
            return Some(ExpectedRevision::Exact(
                &target.state.find_chart(&registry, &name)?.version,
            ));
        }
        let repo = resolve_repo(source)?;
        let mut siblings =
            sources.iter().filter(|other| resolve_repo(**other).as_ref() == Some(&repo));
        let written: Vec<_> = target.written.iter().filter(|w| w.repo == repo).collect();
        if written.is_empty() {
            let commit = target.state.find_commit(&repo)?;
            let tracks_commit = |source: &AppSource| {
                source.get_target_revision() == commit.id.as_str()
                    || source.tracks_default_branch()
                    || commit.branch.as_ref().is_some_and(|branch| source.tracks_branch(branch))
            };
            let is_checked = tracks_commit(&source) || !siblings.any(tracks_commit);
            return is_checked.then_some(ExpectedRevision::Exact(commit.id.as_str()));
        }
        let list_referenced = |source: &AppSource| -> Vec<&WrittenBranch> {
            written.iter().copied().filter(|written| references_branch(*source, written)).collect()
        };
        // The branch that HEAD points to is unknown. Assume a written branch unless another source
        // references one, as the opposite assumption could accept a stale revision.
        if source.tracks_default_branch() && siblings.all(|other| list_referenced(other).is_empty())
        {
            return Some(ExpectedRevision::Written(written));
        }
        Some(list_referenced(&source))
            .filter(|referenced| !referenced.is_empty())
            .map(ExpectedRevision::Written)
    };
    sources.iter().map(to_expected).collect()
}

/// For each of `sources`, returns the written branches that it may track.
pub fn list_tracked_branches<'a>(
    sources: &[Value],
    target: &DeployTarget<'a>,
) -> Vec<Vec<&'a WrittenBranch>> {
    let branches = |expected| match expected {
        Some(ExpectedRevision::Written(branches)) => branches,
        _ => Vec::new(),
    };
    get_expected_revisions(sources, target, &[]).into_iter().map(branches).collect()
}

fn references_branch(source: AppSource, written: &WrittenBranch) -> bool {
    source.tracks_branch(&written.branch) || source.get_target_revision() == written.commit.as_str()
}

/// Whether one of the application's sources may track `written`.
fn tracks_branch(
    app: &Application,
    target: &DeployTarget,
    written: &WrittenBranch,
    aliases: &[RepoAlias],
) -> bool {
    get_expected_revisions(app.get_sources(), target, aliases).iter().any(|expected| {
        matches!(expected, Some(ExpectedRevision::Written(branches)) if branches.contains(&written))
    })
}

/// Returns the written branches that no source of any application tracks.
pub(super) fn find_untracked_branches<'a>(
    apps: &[(Application, DeployTarget<'a>)],
    aliases: &[RepoAlias],
) -> Vec<&'a WrittenBranch> {
    let mut untracked: Vec<_> = apps.first().map_or_default(|(_, t)| t.written.iter().collect());
    let mut heads = Vec::new();
    for (app, target) in apps {
        let expected = get_expected_revisions(app.get_sources(), target, aliases);
        for (index, (source, expected)) in app.get_sources().iter().zip(expected).enumerate() {
            let Some(ExpectedRevision::Written(mut branches)) = expected else { continue };
            if AppSource(source).tracks_default_branch() {
                let revision = app.get_compared_revisions().get(index).map(String::as_str);
                branches.sort_by_key(|written| Some(written.commit.as_str()) != revision);
                heads.push(branches);
            } else {
                untracked.retain(|written| !branches.contains(written));
            }
        }
    }
    // A repository has one HEAD, which accounts for one branch however many sources track it.
    heads.sort_by_key(|branches| &branches[0].repo);
    heads.dedup_by_key(|branches| &branches[0].repo);
    for branches in heads {
        let head = branches.into_iter().find(|written| untracked.contains(written));
        untracked.retain(|written| Some(*written) != head);
    }
    untracked
}

/// Yields the sources that may track `written` under another URL, each with its compared revision.
pub(super) fn iter_alias_candidates<'a>(
    app: &'a Application,
    target: &'a DeployTarget,
    written: &'a WrittenBranch,
) -> impl Iterator<Item = (AppSource<'a>, &'a str)> {
    let is_written = |repo: RepoUrl| target.written.iter().any(|written| written.repo == repo);
    let sources = app.get_compared_sources().iter().map(AppSource);
    sources.zip(app.get_compared_revisions().iter().map(String::as_str)).filter(
        move |(source, _)| {
            !source.is_chart()
                && !source.get_git_repo().is_some_and(is_written)
                && (source.tracks_default_branch() || references_branch(*source, written))
        },
    )
}

/// Identifies repositories by their commits. Only a written commit identifies a URL's repository
/// exactly, so those are matched first. Each descendant then identifies at most one repository.
pub(super) fn resolve_aliases(
    apps: &[(Application, DeployTarget)],
    accepted_commits: &[CommitId],
) -> Vec<RepoAlias> {
    let mut aliases: Vec<RepoAlias> = Vec::new();
    for descendants in [&[], accepted_commits] {
        for (app, target) in apps {
            for written in target.written {
                if !descendants.is_empty() && tracks_branch(app, target, written, &aliases) {
                    continue;
                }
                let expected = ExpectedRevision::Written(vec![written]);
                let candidate =
                    iter_alias_candidates(app, target, written).find(|(source, revision)| {
                        expected.allows_revision(revision, descendants)
                            && aliases
                                .iter()
                                .all(|alias| alias.source_url != source.get_string("repoURL"))
                    });
                aliases.extend(candidate.map(|(source, _)| RepoAlias {
                    source_url: source.get_string("repoURL").to_owned(),
                    written_repo: written.repo.clone(),
                }));
            }
        }
    }
    aliases
}

/// Returns a check for each revision, other than the written commits, on which the assessment
/// depends. A revision that Git does not have fails its check.
pub fn list_ancestry_checks(app: &Application, target: &DeployTarget) -> Vec<AncestryCheck> {
    let mut observed = vec![(app.get_compared_sources(), app.get_compared_revisions())];
    // A sync's revision matters only if the sync failed or left the application out of sync.
    let relevant_operation = app.get_operation().filter(|operation| {
        operation.phase.is_terminal()
            && (operation.phase == OperationPhase::Failed || !app.is_synced())
    });
    observed.extend(relevant_operation.map(|operation| (operation.sources, operation.revisions)));

    let mut unverified: Vec<(&WrittenBranch, &str)> = Vec::new();
    for (sources, revisions) in observed {
        for (expected, revision) in
            get_expected_revisions(sources, target, &[]).into_iter().zip(revisions)
        {
            if let Some(ExpectedRevision::Written(branches)) =
                expected.filter(|e| !e.allows_revision(revision, &[]))
            {
                unverified.extend(branches.into_iter().map(|written| (written, revision.as_str())));
            }
        }
    }
    for written in target.written.iter().filter(|written| !tracks_branch(app, target, written, &[]))
    {
        unverified.extend(
            iter_alias_candidates(app, target, written).map(|(_, revision)| (written, revision)),
        );
    }

    let mut checks = Vec::new();
    for (written, revision) in unverified {
        let Ok(revision) = revision.parse() else { continue };
        let WrittenBranch { repo, branch, commit } = written.clone();
        let check = AncestryCheck { repo, branch, written: commit, revision };
        if check.revision != check.written && !checks.contains(&check) {
            checks.push(check);
        }
    }
    checks
}
