//! Tests for the types that are parsed from strings.

use std::{
    fmt::{Debug, Display},
    str::FromStr,
};

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

fn parse_valid<T: FromStr<Err = InvalidValue>>(text: &str) -> T {
    text.parse().unwrap()
}

#[track_caller]
fn assert_rejected<T: FromStr + Debug>(texts: &[&str]) {
    for text in texts {
        assert!(text.parse::<T>().is_err(), "{text:?}");
    }
}

#[test]
fn repo_url_forms_canonicalize_equally() {
    for text in [
        "https://git.example/Team/my-cfg.v2.git",
        "https://GIT.example:443/team/my-cfg.v2/",
        "https://account@git.example/team/my-cfg.v2",
        "git@git.example:team/my-cfg.v2.git",
        "git@git.example:/team/my-cfg.v2",
        "ssh://git@git.example:2222/team/my-cfg.v2.git",
    ] {
        let repo: RepoUrl = parse_valid(text);
        assert_eq!(repo.canonical(), "git.example/team/my-cfg.v2");
        assert_eq!((repo.http_url().scheme(), repo.http_url().username()), ("https", ""));
        assert_eq!(repo.to_string(), text);
    }
    assert_eq!(
        parse_valid::<RepoUrl>("git@h.example:Team/Cfg.git").http_url().path(),
        "/Team/Cfg.git"
    );
    assert_rejected::<RepoUrl>(&[
        "",
        "acme/config",
        "https://git.example",
        "file:///etc/x",
        "https://h/a b",
        "https://h/a#b",
        "git@h:a?b",
    ]);
}

#[test]
fn image_repo_forms_canonicalize_equally() {
    for (text, canonical) in [
        ("nginx", "docker.io/library/nginx"),
        ("index.docker.io/nginx", "docker.io/library/nginx"),
        ("acme/my-api.v2", "docker.io/acme/my-api.v2"),
        ("GHCR.io:443/acme/a/b_c", "ghcr.io/acme/a/b_c"),
        ("localhost/api", "localhost/api"),
        ("[::1]:5000/api", "[::1]:5000/api"),
    ] {
        assert_eq!(parse_valid::<ImageRepo>(text).canonical(), canonical);
    }
    assert_rejected::<ImageRepo>(&[
        "",
        "nginx:1",
        "a@sha256:0",
        "https://ghcr.io/a",
        "Acme/api",
        "a//b",
    ]);
}

#[test]
fn url_prefix_matches_whole_segments() {
    for text in [
        "https://github.com/Acme/",
        "github.com/acme",
        "git@github.com:acme",
        "oci://github.com/acme",
    ] {
        let prefix: UrlPrefix = parse_valid(text);
        assert!(
            prefix.contains("github.com/acme") && prefix.contains("github.com/Acme/x"),
            "{text}"
        );
        assert!(
            !prefix.contains("github.com/acme-evil/x") && !prefix.contains("github.com"),
            "{text}"
        );
    }
    assert!(
        parse_valid::<UrlPrefix>("https://index.docker.io/v1/").contains("docker.io/library/nginx")
    );
    assert!(!parse_valid::<UrlPrefix>("git.example").contains("git.example:3000/a"));
}

#[test]
fn url_credentials_are_rejected_and_redacted() {
    for text in [
        "https://me:hunter2@host.example/a",
        "https://me:hunter2@host.example:port/a",
        "me:hunter2@host.example/a",
        "oci://me:hunter2@host.example/a",
        "ssh://me:hunter2@host.example/a",
        "https://glpat-hunter2hunter2hunter2@host.example/a",
        "https://host.example/a?token=hunter2",
    ] {
        for error in [
            text.parse::<RepoUrl>().unwrap_err(),
            text.parse::<ImageRepo>().unwrap_err(),
            text.parse::<ChartRegistry>().unwrap_err(),
            text.parse::<UrlPrefix>().unwrap_err(),
            text.parse::<SourceUrl>().unwrap_err(),
        ] {
            assert!(!error.0.contains("hunter2"), "{error}");
        }
    }
}

#[test]
fn key_paths_split_into_segments() {
    for (text, segments) in [
        ("image.tag", &["image", "tag"][..]),
        ("sidecars[1].image", &["sidecars", "1", "image"]),
        ("sidecars.1.image", &["sidecars", "1", "image"]),
        ("a[0][2]", &["a", "0", "2"]),
        (r"labels.corp\.example/build", &["labels", "corp.example/build"]),
    ] {
        assert_eq!(parse_valid::<KeyPath>(text).segments(), segments);
    }
    assert_rejected::<KeyPath>(&[
        "", ".a", "a.", "a..b", "a[", "a[x]", "a[0]b", "[0]", "a\\", "a\nb",
    ]);
}

#[test]
fn repo_paths_cannot_escape_root() {
    for (text, normalized) in
        [("./env//prod/", "env/prod"), ("a/../b", "b"), ("./", "."), ("a b", "a b")]
    {
        assert_eq!(parse_valid::<RepoPath>(text).as_str(), normalized);
    }
    assert_rejected::<RepoPath>(&["", "/etc", "..", "a/../..", ".git/config", "a/.GIT", "a\0"]);
}

#[test]
fn validates_branches_names_platforms_and_durations() {
    assert_eq!(parse_valid::<Branch>("refs/heads/env/eu-1.prod").as_str(), "env/eu-1.prod");
    assert_rejected::<Branch>(&[
        "",
        "a b",
        "a..b",
        "-a",
        "a/",
        "a.lock",
        "HEAD",
        "refs/heads/refs/heads/a",
    ]);
    assert_eq!(parse_valid::<EnvName>("eu-1.prod").to_string(), "default/eu-1.prod");
    assert_rejected::<EnvName>(&["", "Prod", "a_b", "-a", "a..b", "a/b/c", "/a", &"a".repeat(254)]);
    assert_rejected::<Platform>(&["linux", "linux/", "Linux/amd64", "a/b/c/d"]);
    assert_rejected::<Span>(&["", "10", "-1s", "9000h"]);
}

#[test]
fn detects_signature_tags() {
    let digest = format!("sha256-{}", "a".repeat(64));
    for suffix in ["", ".sig", ".att", ".sbom"] {
        assert!(is_signature_tag(&format!("{digest}{suffix}")));
    }
    assert!(!is_signature_tag("sha256-abc.sig") && !is_signature_tag("1.2.sig"));
}

/// Asserts that a parsed value is unchanged after it is formatted and parsed again.
fn assert_round_trip<T: FromStr<Err = InvalidValue> + Display + PartialEq + Debug>(
    text: &str,
) -> Option<T> {
    let value: T = text.parse().ok()?;
    assert_eq!(value.to_string().parse().as_ref(), Ok(&value));
    Some(value)
}

#[rustfmt::skip]
const FRAGMENTS: &[&str] = &[
    "https://", "oci://", "ssh://", "git@", "h.example", "docker.io", ":443", "/", "/", "a", "B", ".",
    "..", ".git", ":", "@", "refs/heads/", "[", "]", "0", "1", "18446744073709551615", "\\", "-", " ",
    "^", "~", ">=", "||", "x", "*", "+", "é", "İ", "%", "{", "}", ",", "(", "s", "h",
];

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn parsing_never_panics_and_round_trips(
        prefix in prop::sample::select(&["", "", "", "https://h.example/", "git@h:", "1.2", "a["][..]),
        fragments in prop::collection::vec(prop::sample::select(FRAGMENTS), 0..6),
    ) {
        let text = &format!("{prefix}{}", fragments.concat());
        assert_round_trip::<RepoUrl>(text);
        assert_round_trip::<UrlPrefix>(text);
        assert_round_trip::<SourceUrl>(text);
        assert_round_trip::<Branch>(text);
        assert_round_trip::<RepoPath>(text);
        assert_round_trip::<KeyPath>(text);
        assert_round_trip::<EnvName>(text);
        assert_round_trip::<Platform>(text);
        assert_round_trip::<Span>(text);
        assert_round_trip::<TagPattern>(text);
        assert_round_trip::<PathGlob>(text).map(|glob| glob.to_glob().compile_matcher());
        assert_round_trip::<ChartRegistry>(text).map(|registry| registry.get_oci_repository("shop"));
        assert_round_trip::<Constraint>(text).map(|range| range.matches(&semver::Version::new(1, 2, 0)));
        if let Some(image) = assert_round_trip::<ImageRepo>(text) {
            prop_assert_eq!(image.canonical().parse(), Ok(image));
        }
    }
}

#[test]
fn redacts_helm_parameters_in_argocd_messages() {
    for (message, expected) in [
        (
            "`helm template . --set a=b c --set-string d=`e` --x` failed: why",
            "`helm template . [parameters hidden]` failed: why",
        ),
        ("`helm template . --set-string a=cut sho", "`helm template . [parameters hidden]"),
        ("`kustomize build` failed: why", "`kustomize build` failed: why"),
    ] {
        assert_eq!(redact_helm_parameters(message), expected);
    }
}
