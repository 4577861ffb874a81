//! Tests the registry client against CNCF distribution and the real output of `crane` and `helm`.

use std::{fs, path::Path};

use axum::{Router, body::Bytes, http::HeaderMap, routing::post};
use fakes::{Server, chart_index::ChartIndex};
use serde_json::Value;
use tempfile::TempDir;
use towpath::{
    clients::{Access, Credential, registry::Registry},
    model::{Chart, ImageRepo},
};

use crate::distribution::{
    Distribution, Options, PASSWORD, ServerProcess, USER, build_isolated_command,
    issue_certificate, package_chart, run_command,
};

fn start_private_registry() -> Distribution {
    Distribution::start(Options { require_login: true, tls: true, webhook: None })
}

fn build_access(url: &str, ca_file: Option<&Path>) -> Access {
    Access {
        url: Some(url.parse().unwrap()),
        credential: Credential::Password { username: USER.into(), password: PASSWORD.into() },
        ca_pem: ca_file.map(|file| fs::read_to_string(file).unwrap()),
        provider: None,
    }
}

fn build_registry_access(registry: &Distribution) -> Access {
    build_access(&format!("https://{}", registry.get_host()), Some(&registry.get_ca_path()))
}

fn build_chart(registry: &str) -> Chart {
    let registry_url = registry.parse().unwrap();
    let name = "shop".parse().unwrap();
    Chart { registry_url, name, version: "1.4.0+b7".to_owned() }
}

#[tokio::test]
async fn reads_single_and_multi_platform_images_with_login_and_private_ca() {
    let registry = start_private_registry();
    let images = [("1.0.0", vec!["linux/arm/v7"]), ("1.1.0", vec!["linux/amd64", "linux/arm64"])]
        .map(|(tag, platforms)| {
            (tag, registry.push_platforms("team/shop", tag, &platforms), platforms)
        });
    // A CA bundle in which the issuing CA is the second certificate.
    let mut access = build_registry_access(&registry);
    let unrelated_ca = TempDir::new().unwrap();
    issue_certificate(unrelated_ca.path());
    let unrelated_ca = fs::read_to_string(unrelated_ca.path().join("ca.pem")).unwrap();
    access.ca_pem = access.ca_pem.map(|pem| unrelated_ca + &pem);
    let client = Registry::new(&access, None).unwrap();
    let repo: ImageRepo = registry.get_repo_url("team/shop").parse().unwrap();
    let repository = client.get_repository(&repo);

    assert_eq!(repository.list_tags().await.unwrap(), ["1.0.0", "1.1.0"]);
    assert_eq!(repository.resolve_digest("2.0.0").await, Ok(None));
    let mut last_built = None;
    for (tag, pushed_digest, platforms) in images {
        let digest = repository.resolve_digest(tag).await.unwrap().unwrap();
        assert_eq!(digest.as_str(), pushed_digest);
        let metadata = repository.fetch_image_metadata(&digest).await.unwrap().unwrap();
        assert_eq!(
            metadata.platforms.iter().map(ToString::to_string).collect::<Vec<_>>(),
            platforms
        );
        assert!(metadata.built_at > last_built);
        last_built = metadata.built_at;
    }
}

#[tokio::test]
async fn error_distinguishes_missing_ca_from_missing_login() {
    let registry = start_private_registry();
    let repo = registry.get_repo_url("shop").parse().unwrap();
    for (access, expected) in [
        (Access { ca_pem: None, ..build_registry_access(&registry) }, "certificate"),
        (Access { credential: Credential::None, ..build_registry_access(&registry) }, "401"),
    ] {
        let error =
            Registry::new(&access, None).unwrap().resolve_digest(&repo, "1").await.unwrap_err();
        assert!(error.message.contains(expected), "{error}");
    }
}

#[tokio::test]
async fn reads_oci_chart_pushed_by_helm() {
    let registry = start_private_registry();
    let archive = registry.push_chart("charts", "shop", "1.4.0+b7");
    let client = Registry::new(&build_registry_access(&registry), None).unwrap();
    let repo = registry.get_repo_url("charts/shop").parse().unwrap();

    assert_eq!(client.get_repository(&repo).list_tags().await.unwrap(), ["1.4.0_b7"]);
    let chart = build_chart(&format!("oci://{}/charts", registry.get_host()));
    assert_eq!(client.fetch_chart_archive(&chart).await.unwrap(), archive);
}

#[tokio::test]
async fn reads_helm_index_with_private_ca_or_login() {
    let directory = TempDir::new().unwrap();
    let read_file = |name| fs::read(directory.path().join(name)).unwrap();
    package_chart(directory.path(), "shop", "1.3.0");
    package_chart(directory.path(), "shop", "1.4.0+b7");
    issue_certificate(directory.path());
    let tls_server = ServerProcess::start(|address| {
        let mut command = build_isolated_command("openssl", directory.path());
        command.args("s_server -WWW -cert server.pem -key server.key -accept".split(' '));
        command.arg(address);
        command
    });
    let authenticated_index = ChartIndex::start().await;
    authenticated_index.require_login(USER, PASSWORD);
    authenticated_index.put_file("shop-1.4.0+b7.tgz", read_file("shop-1.4.0+b7.tgz"));

    for format in ["--json=false", "--json"] {
        run_command(
            build_isolated_command("helm", directory.path()).args(["repo", "index", format, "."]),
        );
        authenticated_index.put_file("index.yaml", read_file("index.yaml"));
        for url in [format!("https://{}", tls_server.address), authenticated_index.url()] {
            let access = build_access(&url, Some(&directory.path().join("ca.pem")));
            let client = Registry::new(&access, None).unwrap();
            let chart = build_chart(&url);
            let index = client.fetch_chart_index(&chart.registry_url).await.unwrap();
            assert_eq!(index.list_versions(&chart.name), ["1.3.0", "1.4.0+b7"]);
            assert_eq!(
                client.fetch_chart_archive(&chart).await.unwrap(),
                read_file("shop-1.4.0+b7.tgz")
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn fake_notification_fields_match_distribution() {
    let (sender, mut received) = tokio::sync::mpsc::unbounded_channel();
    let handler = move |headers: HeaderMap, body: Bytes| async move {
        let _ = sender.send((headers, serde_json::from_slice::<Value>(&body).unwrap()));
    };
    let webhook_server = Server::start(|_| Router::new().route("/", post(handler))).await;
    let notify = Some((webhook_server.url(), "token".to_owned()));
    let registry = Distribution::start(Options { webhook: notify, ..Options::default() });
    let digest = registry.push_image("shop", "1.0.0");
    let fake_registry = fakes::registry::Registry::start().await;
    fake_registry.publish_image("shop", "1.0.0");
    let fake_notification: Value =
        serde_json::from_slice(&fake_registry.build_notification("shop", "1.0.0")).unwrap();

    let (headers, real_event) = loop {
        let next = tokio::time::timeout(std::time::Duration::from_mins(1), received.recv());
        let (headers, mut body) = next.await.unwrap().unwrap();
        let event = body["events"][0].take();
        if event["action"] == "push" && event["target"]["tag"] == "1.0.0" {
            break (headers, event);
        }
    };

    assert_eq!(headers["authorization"], "Bearer token");
    assert_eq!(real_event["target"]["digest"], digest);
    for pointer in ["", "/target"] {
        let list_fields = |event: &Value| -> std::collections::BTreeSet<String> {
            event.pointer(pointer).unwrap().as_object().unwrap().keys().cloned().collect()
        };
        assert_eq!(list_fields(&fake_notification["events"][0]), list_fields(&real_event));
    }
}
