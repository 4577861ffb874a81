use std::{assert_matches, fs, path::PathBuf};

use hmac::{Hmac, KeyInit, Mac};
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use super::*;

const SECRET: &str = "s3cret+/=";

/// The file name, the event header value, and the expected output of `format_event`.
#[rustfmt::skip]
const SAMPLES: &[(&str, &str, &str)] = &[
    ("acr-ping", "", "ping ->"),
    ("acr-push", "", "push of acme.azurecr.io/acme/api:1.5.0 -> oci:acme.azurecr.io/acme/api"),
    ("argocd-notification", "", "application argocd/shop-prod changed -> app:argocd/shop-prod"),
    ("artifactory-push", "", "push of acme.jfrog.io/docker-local/api:1.5.0 -> oci:acme.jfrog.io/docker-local/api oci:acme-docker-local.jfrog.io/api"),
    ("distribution-blob", "", "no manifest was pushed ->"),
    ("distribution-pull", "", "no manifest was pushed ->"),
    ("distribution-push", "", "push of registry.example.com:5000/acme/api:1.5.0 -> oci:registry.example.com:5000/acme/api"),
    ("dockerhub-push", "", "push of docker.io/acme/api:1.5.0 -> oci:docker.io/acme/api"),
    ("ecr-delete", "", "DELETE SUCCESS ->"),
    ("ecr-push", "", "push of 123456789012.dkr.ecr.eu-west-1.amazonaws.com/acme/api:1.5.0 -> oci:123456789012.dkr.ecr.eu-west-1.amazonaws.com/acme/api"),
    ("generic-chart", "", "notice of index:charts.example.com/stable -> index:charts.example.com/stable"),
    ("generic-chart-oci", "", "notice of oci:ghcr.io/acme/charts/shop -> oci:ghcr.io/acme/charts/shop"),
    ("generic-git", "", "notice of git:github.com/acme/config -> git:github.com/acme/config"),
    ("generic-image", "", "notice of oci:ghcr.io/acme/api -> oci:ghcr.io/acme/api"),
    ("gitea-package-chart", "package", "push of chart shop 1.5.0 -> index:git.example.com:3000/api/packages/Acme/helm"),
    ("gitea-package-image", "package", "push of git.example.com:3000/acme/api:1.5.0 -> oci:git.example.com:3000/acme/api"),
    ("gitea-pull-request", "pull_request", "pull request 7: closed -> git.example.com:3000/acme/config#7 git.example.com/acme/config#7"),
    ("gitea-push", "push", "push to main -> git:git.example.com:3000/acme/config git:git.example.com/acme/config"),
    ("github-package", "package", "push of ghcr.io/acme/api:1.5.0 -> oci:ghcr.io/acme/api"),
    ("github-package-signature", "package", "push of a signature ->"),
    ("github-ping", "ping", "ping ->"),
    ("github-pull-request-closed", "pull_request", "pull request 7: closed -> github.com/acme/config#7"),
    ("github-pull-request-opened", "pull_request", "pull request 7: opened ->"),
    ("github-push", "push", "push to main -> git:github.com/acme/config"),
    ("github-push-tag", "push", "push of tag v1.5.0 -> git:github.com/acme/config"),
    ("github-registry-package", "registry_package", "push to ghcr.io/acme/api -> oci:ghcr.io/acme/api"),
    ("gitlab-merge-request", "Merge Request Hook", "pull request 7: merge -> gitlab.com/acme/platform/config#7"),
    ("gitlab-push", "Push Hook", "push to main -> git:gitlab.com/acme/platform/config"),
    ("gitlab-tag-push", "Tag Push Hook", "push of tag v1.5.0 -> git:gitlab.com/acme/platform/config"),
    ("harbor-cloudevents", "", "push of harbor.example.com/acme/api:1.5.0 -> oci:harbor.example.com/acme/api"),
    ("harbor-pull", "", "PULL_ARTIFACT ->"),
    ("harbor-push", "", "push of harbor.example.com/acme/api:1.5.0 -> oci:harbor.example.com/acme/api"),
    ("quay-push", "", "push of quay.io/acme/api:1.5.0 -> oci:quay.io/acme/api"),
];

fn get_sample_directory() -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("events/webhooks")
}

fn load_sample(name: &str) -> Vec<u8> {
    fs::read(get_sample_directory().join(format!("{name}.json"))).unwrap()
}

/// `None` for ECR.
fn parse_sender(name: &str) -> Option<Sender> {
    serde_json::from_value(json!(name.split('-').next())).ok()
}

fn load_webhook_samples() -> impl Iterator<Item = (Sender, &'static str, Vec<u8>)> {
    SAMPLES
        .iter()
        .filter_map(|(name, event, _)| Some((parse_sender(name)?, *event, load_sample(name))))
}

fn compute_signature(secret: &str, bytes: &[u8]) -> String {
    let mac = Hmac::<sha2::Sha256>::new_from_slice(secret.as_bytes()).unwrap();
    hex::encode(mac.chain_update(bytes).finalize().into_bytes())
}

fn build_request(headers: &[(&'static str, &str)], query: &str, body: &[u8]) -> Request {
    let header = |(name, value): &(&str, &str)| (name.parse().unwrap(), value.parse().unwrap());
    let headers = headers.iter().map(header).collect();
    Request { headers, query: query.to_owned(), body: body.to_vec().into() }
}

/// Builds a request with the headers and authentication that `sender` uses.
fn build_delivery(sender: Sender, secret: &str, event: &str, body: &[u8]) -> Request {
    let signature = compute_signature(secret, body);
    let hub_signature = format!("sha256={signature}");
    let bearer = format!("Bearer {secret}");
    let headers = match sender {
        Sender::GitHub => vec![("x-github-event", event), ("x-hub-signature-256", &hub_signature)],
        Sender::Gitea => vec![("x-gitea-event", event), ("x-gitea-signature", &signature)],
        Sender::GitLab => vec![("x-gitlab-event", event), ("x-gitlab-token", secret)],
        Sender::Artifactory => vec![("x-jfrog-event-auth", &*signature)],
        Sender::Harbor => vec![("authorization", secret)],
        Sender::DockerHub | Sender::Quay => {
            return build_request(&[], &format!("token={secret}"), body);
        }
        _ => vec![("authorization", &*bearer)],
    };
    build_request(&headers, "", body)
}

fn receive_request(sender: Sender, request: &Request) -> Result<Event, WebhookError> {
    parse_delivery(sender, &SECRET.into(), request)
}

fn deliver_body(name: &str, event: &str, body: &[u8]) -> Result<Event, WebhookError> {
    match parse_sender(name) {
        Some(sender) => receive_request(sender, &build_delivery(sender, SECRET, event, body)),
        None => ecr::parse_event(&serde_json::from_slice(body)?),
    }
}

fn format_event(event: Event) -> String {
    let hints = event.hints.iter().map(|hint| match hint {
        Hint::Source(source) => format!(" {source}"),
        Hint::PullRequest { repo, number } => format!(" {}#{number}", repo.canonical()),
        Hint::Application(app) => format!(" app:{app}"),
    });
    format!("{} ->{}", event.description, hints.collect::<String>())
}

#[test]
fn parses_every_sample() {
    for (name, event, expected) in SAMPLES {
        assert_eq!(
            format_event(deliver_body(name, event, &load_sample(name)).unwrap()),
            *expected,
            "{name}"
        );
    }
    assert_eq!(
        fs::read_dir(get_sample_directory()).unwrap().count(),
        SAMPLES.len(),
        "a sample file has no entry in SAMPLES"
    );
}

#[test]
fn rejects_invalid_secret_before_parsing() {
    for (sender, event, body) in load_webhook_samples() {
        for body in [&body[..], b"not json"] {
            for wrong_secret in ["", "s3cret", "s3cret+/=x"] {
                let wrong_request = build_delivery(sender, wrong_secret, event, body);
                assert_eq!(
                    receive_request(sender, &wrong_request),
                    Err(WebhookError::Unauthenticated),
                    "{sender:?}"
                );
            }
            assert_eq!(
                receive_request(sender, &build_request(&[], "", body)),
                Err(WebhookError::Unauthenticated)
            );
            for blank in ["", " "] {
                let matching = build_delivery(sender, blank, event, body);
                assert_eq!(
                    parse_delivery(sender, &blank.into(), &matching),
                    Err(WebhookError::Unauthenticated)
                );
            }
        }
    }
}

#[test]
fn signature_covers_body_and_is_required() {
    for sender in [Sender::GitHub, Sender::Gitea, Sender::Artifactory] {
        let altered =
            Request { body: "{ }".into(), ..build_delivery(sender, SECRET, "ping", b"{}") };
        assert_eq!(receive_request(sender, &altered), Err(WebhookError::Unauthenticated));
        let token = build_request(&[], &format!("token={SECRET}"), b"{}");
        assert_eq!(receive_request(sender, &token), Err(WebhookError::Unauthenticated));
    }
}

#[test]
fn verifies_github_test_vector() {
    let signature = "757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17";
    let secret = Secret::new("It's a Secret to Everybody").unwrap();
    assert!(secret.verify_signature(b"Hello, World!", Some(signature)));
    assert!(!secret.verify_signature(b"Hello, World!", Some(&signature[..32])));
}

#[test]
fn accepts_token_in_header_or_query() {
    let body = load_sample("generic-git");
    for request in [
        build_request(&[("authorization", "bearer  s3cret+/=")], "", &body),
        build_request(&[], "a=b&token=s3cret%2B%2F%3D", &body),
    ] {
        assert_eq!(receive_request(Sender::Generic, &request).unwrap().hints.len(), 1);
    }
}

#[test]
fn parses_form_encoded_payload() {
    let json = load_sample("github-push");
    let form = format!("payload={}", form_urlencoded::byte_serialize(&json).collect::<String>());
    let expected = deliver_body("github", "push", &json).unwrap();
    assert_eq!(deliver_body("github", "push", form.as_bytes()).unwrap(), expected);
    let gitea =
        Request { body: form.into(), ..build_delivery(Sender::Gitea, SECRET, "push", &json) };
    assert_eq!(receive_request(Sender::Gitea, &gitea).unwrap(), expected);
}

#[test]
fn malformed_body_error_omits_content() {
    for (name, event, _) in SAMPLES {
        let error = deliver_body(name, event, b"{\"hunter2").unwrap_err();
        assert_matches!(&error, WebhookError::Malformed(message) if !message.contains("hunter2"));
    }
    let wrong_type = deliver_body("distribution", "", br#"{"events": "hunter2"}"#).unwrap_err();
    assert!(!wrong_type.to_string().contains("hunter2"), "{wrong_type}");
    for body in [r#"{}"#, r#"{"imgae": "nginx"}"#, r#"{"git": "nowhere"}"#, r#"{"image": 1}"#] {
        assert_matches!(
            deliver_body("generic", "", body.as_bytes()),
            Err(WebhookError::Malformed(_))
        );
    }
}

#[test]
fn push_matches_canonical_repo_url() {
    let subscribed =
        crate::model::SourceId::from_git_repo(&"git@git.example:team/cfg.git".parse().unwrap());
    for reference in ["main", "refs/heads/main"] {
        let body =
            json!({"ref": reference, "repository": {"clone_url": "https://git.example/Team/cfg"}});
        let event = deliver_body("github", "push", body.to_string().as_bytes()).unwrap();
        assert_eq!(event.hints, [Hint::Source(subscribed.clone())]);
        assert_eq!(event.description, "push to main");
    }
}

#[test]
fn artifactory_hints_include_virtual_repository() {
    let mut request =
        build_delivery(Sender::Artifactory, SECRET, "", &load_sample("artifactory-push"));
    request.query = "virtual=docker".into();
    let actual = format_event(receive_request(Sender::Artifactory, &request).unwrap());
    assert!(actual.contains(" oci:acme.jfrog.io/docker/api"), "{actual}");
}

#[test]
fn truncates_large_batch_and_skips_unknown_event() {
    let push = |n| {
        let target = json!({"mediaType": "application/vnd.oci.image.index.v1+json", "repository": format!("r{}", n / 2)});
        json!({"action": "push", "target": target, "request": {"host": "r.example"}})
    };
    let events: Vec<Value> =
        [json!({"action": "mount"})].into_iter().chain((0..400).map(push)).collect();
    let event =
        deliver_body("distribution", "", json!({"events": events}).to_string().as_bytes()).unwrap();
    assert_eq!(event.hints.len(), MAX_HINTS);
    assert_ne!(event.hints[0], event.hints[1]);
}

/// Replaces the `skip`th value of `json`, counting depth first.
fn replace_nth_value(json: &mut Value, skip: &mut usize, replacement: &Value) {
    let is_target = *skip == 0;
    *skip = skip.wrapping_sub(1);
    match json {
        _ if is_target => *json = replacement.clone(),
        Value::Array(items) => {
            items.iter_mut().for_each(|item| replace_nth_value(item, skip, replacement))
        }
        Value::Object(map) => {
            map.values_mut().for_each(|item| replace_nth_value(item, skip, replacement))
        }
        _ => {}
    }
}

fn assert_bounded(result: Result<Event, WebhookError>) {
    match result {
        Ok(Event { description, hints, versions }) => {
            assert!(versions.len() <= MAX_HINTS);
            assert!(hints.len() <= MAX_HINTS && description.chars().count() <= 120);
            assert!(!description.contains(char::is_control));
        }
        Err(error) => assert_ne!(error, WebhookError::Unauthenticated),
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn mutated_bytes_never_panic(
        (name, event, _) in prop::sample::select(SAMPLES),
        edits in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let mut body = load_sample(name);
        edits.into_iter().for_each(|(index, byte)| *index.get_mut(&mut body) = byte);
        assert_bounded(deliver_body(name, event, &body));
    }

    #[test]
    fn mutated_values_never_panic(
        (name, event, _) in prop::sample::select(SAMPLES),
        mut skip in 0_usize..16,
        replacement in prop_oneof![
            prop::sample::select(vec![json!(null), json!(-1), json!([]), json!({}), json!("a:b")]),
            "(https://)?[a-c:/@.é\n\u{1b}]{0,200}".prop_map(Value::from),
        ],
    ) {
        let mut body: Value = serde_json::from_slice(&load_sample(name)).unwrap();
        replace_nth_value(&mut body, &mut skip, &replacement);
        assert_bounded(deliver_body(name, event, body.to_string().as_bytes()));
    }
}
