//! Parses every webhook example that GitHub publishes in `@octokit/webhooks-examples`.

use std::{env, fs, path::PathBuf};

use hmac::{Hmac, KeyInit, Mac};
use serde_json::Value;
use towpath::{
    model::{Sender, SourceId},
    webhooks,
    webhooks::{Hint, Request},
};

const SECRET: &str = "shared with GitHub";
const EVENTS: [&str; 5] = ["ping", "push", "package", "registry_package", "pull_request"];

/// Returns the event name and body of each example, for github.com and Enterprise Server.
fn load_examples() -> Vec<(String, Value)> {
    let default_directory = || PathBuf::from(env!("CARGO_MANIFEST_DIR")).join(".peers");
    let peers_directory =
        env::var_os("TOWPATH_PEERS").map_or_else(default_directory, PathBuf::from);
    let package = peers_directory.join("node_modules/@octokit/webhooks-examples");
    let editions = fs::read_dir(package).expect("`make e2e` installs @octokit/webhooks-examples");
    let mut examples = Vec::new();
    for edition in editions.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()) {
        let index = fs::read(edition.join("index.json")).unwrap();
        for event in serde_json::from_slice::<Vec<Value>>(&index).unwrap() {
            let name = event["name"].as_str().unwrap();
            let bodies = event["examples"].as_array().unwrap();
            examples.extend(bodies.iter().map(|body| (name.to_owned(), body.clone())));
        }
    }
    examples
}

fn parse_hints(event: &str, body: String) -> Vec<Hint> {
    let mac = Hmac::<sha2::Sha256>::new_from_slice(SECRET.as_bytes()).unwrap();
    let signature =
        format!("sha256={}", hex::encode(mac.chain_update(&body).finalize().into_bytes()));
    let mut request = Request { body: body.into(), ..Request::default() };
    request.headers.insert("x-github-event", event.parse().unwrap());
    request.headers.insert("x-hub-signature-256", signature.parse().unwrap());
    let result = webhooks::parse_delivery(Sender::GitHub, &SECRET.into(), &request);
    result.unwrap_or_else(|rejection| panic!("{event}: {rejection}")).hints
}

/// Derives the expected hint from different fields than the webhook parser reads.
fn build_expected_hint(event: &str, body: &Value) -> Option<Hint> {
    let repo = || body["repository"]["html_url"].as_str().unwrap().parse().unwrap();
    match event {
        "push" => Some(Hint::Source(SourceId::from_git_repo(&repo()))),
        "pull_request" if body["action"] == "closed" => {
            let number = body["pull_request"]["number"].as_u64().unwrap();
            Some(Hint::PullRequest { repo: repo(), number })
        }
        "package" | "registry_package" if body[event]["registry"]["type"] == "CONTAINER" => {
            let image = format!("ghcr.io/{}", body[event]["namespace"].as_str().unwrap());
            Some(Hint::Source(SourceId::from_oci_repo(&image.to_lowercase().parse().unwrap())))
        }
        _ => None,
    }
}

#[test]
fn github_examples_parse_as_json_and_form() {
    let examples = load_examples();
    for name in EVENTS.iter().filter(|name| **name != "registry_package") {
        assert!(examples.iter().any(|(event, _)| event == name), "no example of {name}");
    }
    for (event, body) in &examples {
        let json = body.to_string();
        let expected = Vec::from_iter(build_expected_hint(event, body));
        if EVENTS.contains(&event.as_str()) {
            let form: String = url::form_urlencoded::byte_serialize(json.as_bytes()).collect();
            assert_eq!(
                parse_hints(event, format!("payload={form}")),
                expected,
                "{event} as a form"
            );
        }
        assert_eq!(parse_hints(event, json), expected, "{event}");
    }
}
