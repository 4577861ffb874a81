//! Validates one environment's `subscriptions`.

use std::{collections::HashSet, hash::Hash};

use super::{
    MAX_SUBSCRIPTIONS, ResourceReport, SUBSCRIPTIONS_FIELD, UPSTREAMS_FIELD, enumerate_with_paths,
};
use crate::model::{
    Branch, Constraint, Environment, ImageSubscription, InvalidValue, RepoSubscriptions,
    UpdateStrategy, is_tag,
};

const REPOS_FIELD: &str = "spec.subscriptions.repos";

pub(super) fn check_subscriptions(environment: &Environment, report: &mut ResourceReport) {
    let upstreams = environment.get_upstreams();
    match (&environment.spec.subscriptions.repos, upstreams.len()) {
        (Some(repos), 0) => check_repos(repos, report),
        (None, 0) => report
            .add_problem(SUBSCRIPTIONS_FIELD, "has no subscriptions; set repos or upstreamEnvs"),
        (Some(_), _) => {
            report.add_problem(SUBSCRIPTIONS_FIELD, "has both repos and upstreamEnvs; keep one")
        }
        (None, count) => {
            check_count(UPSTREAMS_FIELD, count, report);
            reject_duplicates(UPSTREAMS_FIELD, &upstreams, |name| name, report);
        }
    }
}

fn check_count(field: &str, count: usize, report: &mut ResourceReport) {
    if count == 0 {
        report.add_problem(field, "is empty; add an entry under git, images or charts");
    } else if count > MAX_SUBSCRIPTIONS {
        report.add_problem(
            field,
            format!("has {count} entries, and the limit is {MAX_SUBSCRIPTIONS}"),
        );
    }
}

/// A state contains only one version of each artifact.
fn reject_duplicates<'a, T, K: Hash + Eq>(
    field: &str,
    items: &'a [T],
    get_key: impl Fn(&'a T) -> K,
    report: &mut ResourceReport,
) {
    let mut unique_keys = HashSet::new();
    for (field, _) in
        enumerate_with_paths(field, items).filter(|(_, item)| !unique_keys.insert(get_key(item)))
    {
        report.add_problem(field, "duplicates an earlier entry; keep one of them");
    }
}

fn check_repos(repos: &RepoSubscriptions, report: &mut ResourceReport) {
    check_count(REPOS_FIELD, repos.git.len() + repos.images.len() + repos.charts.len(), report);
    let [git, images, charts] =
        ["git", "images", "charts"].map(|list| format!("{REPOS_FIELD}.{list}"));
    reject_duplicates(&git, &repos.git, |git| &git.repo_url, report);
    reject_duplicates(&images, &repos.images, |image| &image.repo_url, report);
    reject_duplicates(&charts, &repos.charts, |chart| (&chart.registry_url, &chart.name), report);

    for (field, git) in enumerate_with_paths(git, &repos.git) {
        if let Some(error) = git.branch.as_ref().and_then(Branch::find_ref_error) {
            report.add_problem(format!("{field}.branch"), error);
        }
        if git.branch.is_some() && git.semver_constraint.is_some() {
            report.add_problem(
                field,
                "has both branch and semverConstraint, which follows tags; keep one",
            );
        }
    }
    for (field, image) in enumerate_with_paths(images, &repos.images) {
        check_image(&field, image, report);
    }
    for (field, chart) in enumerate_with_paths(charts, &repos.charts) {
        if let Some(Err(invalid)) = chart.registry_url.get_oci_repository(chart.name.as_str()) {
            report.add_problem(field, invalid);
        }
    }
}

fn check_image(field: &str, image: &ImageSubscription, report: &mut ResourceReport) {
    use UpdateStrategy::{Digest, Latest, Name, SemVer};

    let strategy = image.update_strategy;
    let unused = [
        (
            "semverConstraint",
            image.semver_constraint.is_some() && matches!(strategy, Latest | Name),
        ),
        ("strictSemvers", image.strict_semvers.is_some() && strategy != SemVer),
        ("allowTags", image.allow_tags.is_some() && strategy == Digest),
        ("ignoreTags", !image.ignore_tags.is_empty() && strategy == Digest),
    ];
    for (name, _) in unused.iter().filter(|(_, is_unused)| *is_unused) {
        let message = format!("has no effect with updateStrategy: {strategy:?}; remove it");
        report.add_problem(format!("{field}.{name}"), message);
    }

    if image.allow_tags.as_ref().is_some_and(|pattern| pattern.as_str().trim() == "regexp:") {
        let message = "has no pattern after regexp:; add one, or remove the field";
        report.add_problem(format!("{field}.allowTags"), message);
    }

    let invalid = image.semver_constraint.as_deref().and_then(|text| match strategy {
        SemVer => text.parse::<Constraint>().err(),
        Digest if !is_tag(text) => Some(InvalidValue::new(
            text,
            "a tag",
            "with updateStrategy: Digest, name the tag to follow",
        )),
        _ => None,
    });
    if let Some(invalid) = invalid {
        report.add_problem(format!("{field}.semverConstraint"), invalid);
    }
    for (field, tag) in enumerate_with_paths(format!("{field}.ignoreTags"), &image.ignore_tags) {
        if !is_tag(tag) {
            report.add_problem(
                field,
                InvalidValue::new(tag, "a tag", "for a pattern, use allowTags"),
            );
        }
    }
}
