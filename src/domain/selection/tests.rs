use jiff::Timestamp;
use serde_json::{Value, json};

use super::*;
use crate::model::{CandidateStatus::*, ImageMetadata};

fn build_image_rules(mut fields: Value) -> SelectionRules {
    fields["repoURL"] = json!("shop");
    SelectionRules::from_image(&serde_json::from_value(fields).unwrap()).unwrap()
}

fn build_chart_rules(url: &str) -> SelectionRules {
    SelectionRules::from_chart(
        &serde_json::from_value(json!({"registryURL": url, "name": "shop"})).unwrap(),
    )
}

fn split_tags(text: &str) -> Vec<String> {
    text.split_whitespace().map(str::to_owned).collect()
}

fn to_timestamp(n: i64) -> Timestamp {
    Timestamp::from_second(n).unwrap()
}

fn build_image(platforms: &str, built: Option<i64>, first_seen: i64) -> Option<ObservedImage> {
    let platforms = platforms.split_whitespace().map(|name| name.parse().unwrap()).collect();
    Some(ObservedImage {
        digest: format!("sha256:{first_seen:064}").parse().unwrap(),
        metadata: ImageMetadata {
            platforms,
            built_at: built.map(to_timestamp),
            is_schema_1: false,
        },
        first_seen: to_timestamp(first_seen),
    })
}

fn inspect_all(tags: &[String]) -> InspectedTags {
    tags.iter().map(|tag| (tag.clone(), build_image("linux/amd64", None, 0))).collect()
}

fn build_rank(tag: &str) -> Rank {
    Rank { tag: tag.to_owned(), built_at: None, first_seen: None }
}

#[test]
fn each_strategy_selects_by_its_sort_order() {
    let loose = json!({"strictSemvers": false});
    let prereleases = json!({"semverConstraint": ">=0.0.0-0"});
    for (fields, tags, expected) in [
        (json!({"semverConstraint": ">=2.0.0"}), "2.1.0 4820193", "2.1.0"),
        (json!({}), "3.0.0 3.1.0-beta.1", "3.0.0"),
        (json!({}), "1.9.0 1.10.0 latest 2.0 01.0.0", "1.10.0"),
        (json!({}), "1.2.3 v1.2.3 v1.2.2", "v1.2.3"),
        (json!({"semverConstraint": "1.2.3"}), "1.2.3 1.2.4", "1.2.3"),
        (prereleases.clone(), "2.0.0-rc9 2.0.0-rc10", "2.0.0-rc9"),
        (prereleases.clone(), "2.0.0-rc.9 2.0.0-rc.10", "2.0.0-rc.10"),
        (prereleases, "2.0.0-rc.9 2.0.0", "2.0.0"),
        (loose.clone(), "16 16.2 15.9.9 17-alpine 18.0.0.1", "16.2"),
        (loose.clone(), "16 v16.0 16.0.0", "16.0.0"),
        (loose, "22.10 24.04", "24.04"),
        (json!({"updateStrategy": "Name"}), "1.10 1.9 Z", "Z"),
        (json!({"updateStrategy": "Name", "allowTags": "regexp:^ci-"}), "ci-1 ci-2 main", "ci-2"),
        (json!({"updateStrategy": "Digest"}), "latest main", "latest"),
        (json!({"updateStrategy": "Digest", "semverConstraint": "dev"}), "dev latest", "dev"),
    ] {
        let rules = build_image_rules(fields);
        let mut tags = split_tags(tags);
        for _ in 0..2 {
            let selected =
                select_tag(&rules, &tags, &inspect_all(&tags), None, |_| false).get_selected_rank();
            assert_eq!(selected.unwrap().tag, expected, "{tags:?}");
            tags.reverse();
        }
    }
}

#[test]
fn every_rejected_tag_has_status() {
    let rules = build_image_rules(json!({
        "semverConstraint": "^1", "ignoreTags": ["1.8.0"], "allowTags": "^[^v]", "platform": "linux/amd64",
    }));
    let signature = format!("sha256-{}.sig", "a".repeat(64));
    let expected = [
        ("2.0.0", OutsideConstraint),
        ("1.9.0-rc.1", Prerelease),
        ("1.8.0", Ignored),
        ("v1.7.0", NotAllowed),
        ("1.6.0", WrongPlatform),
        ("1.5.0", Missing),
        ("1.4.0", Selected),
        ("1.3.0", Outranked),
        ("1.2.0", BelowMinRank),
        (&signature, Signature),
        ("latest", NotAVersion),
    ];
    let tags: Vec<String> = expected.iter().rev().map(|(tag, _)| tag.to_string()).collect();
    let inspected = InspectedTags::from([
        ("1.6.0".into(), build_image("linux/arm64", None, 0)),
        ("1.5.0".into(), None),
        ("1.4.0".into(), build_image("linux/arm64 linux/amd64", None, 0)),
    ]);
    let min_rank = build_rank("1.3.0");
    let selection = select_tag(&rules, &tags, &inspected, Some(&min_rank), |_| false);
    assert_eq!(selection.list_verdicts(), expected);
    assert_eq!(selection.list_platform_mismatches(), ["1.6.0"]);
    assert_eq!(selection.explain_withheld(), None);
}

#[test]
fn signatures_are_never_candidates() {
    let rules = build_image_rules(json!({"updateStrategy": "Name"}));
    let signature_tag = |suffix| format!("sha256-{}{suffix}", "0f".repeat(32));
    let mut tags = ["", ".sig", ".att", ".sbom"].map(signature_tag).to_vec();
    tags.push("a".into());
    assert_eq!(
        select_tag(&rules, &tags, &inspect_all(&tags), None, |_| false)
            .get_selected_rank()
            .unwrap()
            .tag,
        "a"
    );
}

#[test]
fn selection_waits_for_uninspected_candidates() {
    let tags = split_tags("1.0.0 2.0.0 10.0.0");
    let inspected = InspectedTags::from([("2.0.0".into(), build_image("", Some(5), 5))]);
    for (strategy, expected) in [("SemVer", vec!["10.0.0"]), ("Latest", vec!["1.0.0", "10.0.0"])] {
        let rules = build_image_rules(json!({"updateStrategy": strategy}));
        let selection = select_tag(&rules, &tags, &inspected, None, |_| false);
        assert_eq!((selection.get_selected_rank(), selection.is_decided()), (None, false));
        assert_eq!(selection.list_uninspected(), expected);
    }
}

#[test]
fn latest_sorts_by_build_time_first_seen_and_name() {
    let rules = build_image_rules(json!({"updateStrategy": "Latest"}));
    let tags = split_tags("a latest");
    for (a, latest, expected, is_tie) in [
        ((Some(1), 9), (Some(2), 1), "latest", false),
        ((Some(0), 1), (Some(0), 2), "latest", true),
        ((None, 2), (None, 1), "a", true),
        ((Some(1), 1), (None, 2), "a", false),
        ((Some(1), 1), (Some(1), 1), "a", true),
    ] {
        let images = [a, latest].map(|(built, first_seen)| build_image("", built, first_seen));
        let inspected = tags.iter().cloned().zip(images).collect();
        let selection = select_tag(&rules, &tags, &inspected, None, |_| false);
        assert_eq!(selection.get_selected_rank().unwrap().tag, expected);
        assert_eq!(selection.get_ordering_warning().is_some(), is_tie);
    }
}

#[test]
fn min_rank_rejects_truncated_listing() {
    let built = Rank {
        built_at: Some(to_timestamp(9)),
        first_seen: Some(to_timestamp(9)),
        ..build_rank("2.4.0")
    };
    for (strategy, min_rank) in
        [("SemVer", build_rank("2.4.0")), ("Name", build_rank("2.4.0")), ("Latest", built)]
    {
        let rules = build_image_rules(json!({"updateStrategy": strategy}));
        let tags = split_tags("2.1.0 2.2.0");
        let selection = select_tag(&rules, &tags, &inspect_all(&tags), Some(&min_rank), |_| false);
        assert_eq!(selection.get_selected_rank(), None);
        let reason = selection.explain_withheld().unwrap();
        assert!(reason.starts_with("2.4.0 is no longer offered, and 2.2.0 would"), "{reason}");
    }
}

#[test]
fn latest_lowers_min_rank_when_tag_moves_to_older_build() {
    let rules = build_image_rules(json!({"updateStrategy": "Latest"}));
    let tags = split_tags("main");
    let min_rank = Rank {
        built_at: Some(to_timestamp(9)),
        first_seen: Some(to_timestamp(9)),
        ..build_rank("main")
    };
    let inspected = InspectedTags::from([("main".into(), build_image("", Some(1), 1))]);
    let selected =
        select_tag(&rules, &tags, &inspected, Some(&min_rank), |_| false).get_selected_rank();
    assert_eq!(selected.unwrap().built_at, Some(to_timestamp(1)));
}

#[test]
fn platform_matches_with_or_without_variant() {
    for (required, available, matches) in [
        ("linux/arm", "linux/arm/v7", true),
        ("linux/arm/v7", "linux/arm/v6", false),
        ("linux/arm/v7", "linux/arm", false),
        ("linux/arm64/v8", "linux/arm64", true),
        ("linux/amd64", "windows/amd64", false),
        ("linux/amd64", "", false),
    ] {
        let metadata = build_image(available, None, 0).unwrap().metadata;
        let rules = build_image_rules(json!({"platform": required}));
        assert_eq!(rules.matches_platform(&metadata), matches, "{required} on {available}");
    }
}

#[test]
fn charts_and_git_tags_use_native_version_syntax() {
    let git = SelectionRules::from_git_constraint(&"^1".parse().unwrap());
    for (rules, expected) in [
        (build_chart_rules("oci://r.example"), [("v1.5.0", IgnoredByHelm), ("1.4.0_b7", Selected)]),
        (build_chart_rules("https://r.example"), [("v1.5.0", Selected), ("1.4.0+b7", Outranked)]),
        (git, [("v1.5.0+b1", Selected), ("release/1.6.0", NotAVersion)]),
    ] {
        let tags = expected.map(|(tag, _)| tag.to_owned());
        assert_eq!(
            select_tag(&rules, &tags, &InspectedTags::new(), None, |_| false).list_verdicts(),
            expected
        );
    }
}

#[test]
fn no_match_reports_closest_tag() {
    for (fields, tags, expected) in [
        (json!({}), "", "nothing has been published"),
        (json!({}), "latest 16.2 9.1 4820193", "16.2, which is not MAJOR.MINOR.PATCH; `strict"),
        (json!({}), "latest", "latest, which is not a version"),
        (json!({}), "latest 1.0.0-rc.1", "1.0.0-rc.1, which is a prerelease"),
        (json!({"semverConstraint": "^2"}), "1.9.0 1.10.0", "1.10.0, which is outside the const"),
        (json!({"allowTags": "^v"}), "1.0.0 main", "1.0.0, which does not match allowTags ^v"),
        (json!({"platform": "linux/s390x"}), "1.0.0 main", "1.0.0, which has no linux/s390x"),
    ] {
        let rules = build_image_rules(fields);
        let tags = split_tags(tags);
        let message =
            select_tag(&rules, &tags, &inspect_all(&tags), None, |_| false).explain_no_match();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn lexically_sorted_prereleases_produce_warning() {
    let rules = build_image_rules(json!({"semverConstraint": ">=0.0.0-0"}));
    for (tags, expects_warning) in
        [("2.0.0-rc9 2.0.0-rc10", true), ("2.0.0-rc.9 2.0.0-rc.10", false)]
    {
        let tags = split_tags(tags);
        assert_eq!(
            select_tag(&rules, &tags, &inspect_all(&tags), None, |_| false)
                .get_ordering_warning()
                .is_some(),
            expects_warning
        );
    }
}

#[test]
fn version_requires_three_components() {
    for tag in ["1.2.3", "v1.2.3", "1.2.3-rc.1+b7"] {
        assert!(parse_version(tag).is_some(), "{tag}");
    }
    for tag in ["", "v", "1.2", "4820193", "vv1.2.3", "1.2.3.4", "1.02.3", "latest"] {
        assert_eq!(parse_version(tag), None, "{tag}");
    }
}
