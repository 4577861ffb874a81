//! Charts in classic repositories and in OCI registries.

use axum::response::IntoResponse;
use fakes::{
    chart_index::ChartIndex,
    registry::{Auth, Registry as FakeRegistry},
};
use towpath::{
    clients::registry::{MAX_INDEX_BYTES, Registry},
    model::{Chart, OperationError},
};

use crate::registry::{
    ExternalHost, PASSWORD, create_anonymous_client, create_authenticated_client,
};

fn build_chart(registry: &str, version: &str) -> Chart {
    let registry_url = registry.parse().unwrap();
    let name = "shop".parse().unwrap();
    Chart { registry_url, name, version: version.to_owned() }
}

async fn list_versions(
    client: &Registry,
    index: &ChartIndex,
) -> Result<Vec<String>, OperationError> {
    let index = client.fetch_chart_index(&index.url().parse().unwrap()).await?;
    Ok(index.list_versions(&"shop".parse().unwrap()))
}

#[tokio::test]
async fn index_is_downloaded_only_when_changed() {
    let index = ChartIndex::start().await;
    let client = create_anonymous_client();
    index.publish_chart("shop", "1.0.0", b"one");
    index.publish_chart("other", "7.0.0", b"other");
    for _ in 0..2 {
        assert_eq!(list_versions(&client, &index).await.unwrap(), ["1.0.0"]);
    }
    assert_eq!(index.count_index_downloads(), 1);

    index.publish_chart("shop", "1.1.0", b"two");
    assert_eq!(list_versions(&client, &index).await.unwrap(), ["1.0.0", "1.1.0"]);
}

#[tokio::test]
async fn index_parsing_matches_helm() {
    let index = ChartIndex::start().await;
    for (text, expected) in [
        ("apiVersion: v1\nentries: {}\n", vec![]),
        ("apiVersion: v1\nentries:\n  shop:\n", vec![]),
        (
            "\u{feff}# made by CI\r\napiVersion: v1\r\nentries:\r\n  shop:\r\n  - version: 1.10\r\n",
            vec!["1.10"],
        ),
        (
            "apiVersion: v1\nentries:\n  shop: [null, {version: v1.0.0}, {version: 2.0.0, removed: true}, {}]",
            vec!["v1.0.0"],
        ),
        (r#"{"apiVersion":"v1","entries":{"shop":[{"version":"1.0.0"}]}}"#, vec!["1.0.0"]),
    ] {
        index.put_file("index.yaml", text);
        assert_eq!(
            list_versions(&create_anonymous_client(), &index).await.unwrap(),
            expected,
            "{text}"
        );
    }
}

#[tokio::test]
async fn invalid_index_is_rejected() {
    let index = ChartIndex::start().await;
    for text in ["", "<html>Sign in</html>", "name: other\n", "apiVersion: v1\nentries: {shop: ["] {
        index.put_file("index.yaml", text);
        let error = list_versions(&create_anonymous_client(), &index).await.unwrap_err();
        assert!(error.message.contains("index.yaml: it is not a Helm repository"), "{error}");
    }
}

#[tokio::test]
async fn oversized_index_is_rejected() {
    let index = ChartIndex::start().await;
    index.put_file("index.yaml", vec![0; MAX_INDEX_BYTES + 1]);
    let error = list_versions(&create_anonymous_client(), &index).await.unwrap_err();
    assert!(error.message.contains("limit of 64 MiB"), "{error}");
}

#[tokio::test]
async fn index_is_exempt_from_manifest_node_limit() {
    let index = ChartIndex::start().await;
    let keywords = "    - a\n".repeat(100);
    let entry = |n| format!("  - keywords:\n{keywords}    version: 1.0.{n}\n");
    let entries: String = (0..2600).map(entry).collect();
    index.put_file("index.yaml", format!("apiVersion: v1\nentries:\n  shop:\n{entries}"));
    assert_eq!(list_versions(&create_anonymous_client(), &index).await.unwrap().len(), 2600);
}

#[tokio::test]
async fn archive_download_is_authenticated_and_verified() {
    let index = ChartIndex::start().await;
    index.require_login("ci", PASSWORD);
    index.publish_chart("shop", "1.4.0+b7", b"archive");
    let client = create_authenticated_client(&index.url());
    let requested = build_chart(&index.url(), "1.4.0+b7");
    assert_eq!(client.fetch_chart_archive(&requested).await.unwrap(), "archive");

    let error = client.fetch_chart_archive(&build_chart(&index.url(), "9.0.0")).await.unwrap_err();
    assert!(error.message.contains("shop 9.0.0") && !error.is_transient(), "{error}");

    index.put_file("shop-1.4.0+b7.tgz", "replaced");
    assert!(
        client
            .fetch_chart_archive(&requested)
            .await
            .unwrap_err()
            .message
            .contains("does not match")
    );
}

#[tokio::test]
async fn credential_is_not_sent_to_archive_host() {
    let index = ChartIndex::start().await;
    let storage = ExternalHost::start(|_| "archive".into_response()).await;
    index.require_login("ci", PASSWORD);
    index.publish_chart("shop", "1.0.0", b"archive");
    index.set_archive_base_url(&format!("{}/charts", storage.server.url()));

    create_authenticated_client(&index.url())
        .fetch_chart_archive(&build_chart(&index.url(), "1.0.0"))
        .await
        .unwrap();

    storage.assert_no_credential_received();
}

#[tokio::test]
async fn oci_archive_is_fetched_by_escaped_tag_and_verified() {
    let fake = FakeRegistry::with_auth(Auth::Bearer("ci", PASSWORD)).await;
    fake.publish_chart("charts/shop", "1.4.0+b7", b"archive");
    fake.publish_image("charts/shop", "2.0.0");
    let url = format!("oci://{}/charts", fake.host());
    let client = create_authenticated_client(&url);
    let requested = build_chart(&url, "1.4.0+b7");
    assert_eq!(client.fetch_chart_archive(&requested).await.unwrap(), "archive");

    let error = client.fetch_chart_archive(&build_chart(&url, "2.0.0")).await.unwrap_err();
    assert!(error.message.ends_with("not a Helm chart"), "{error}");

    fake.corrupt_blobs("charts/shop");
    assert!(
        client
            .fetch_chart_archive(&requested)
            .await
            .unwrap_err()
            .message
            .contains("does not match")
    );
}
