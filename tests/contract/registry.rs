//! The OCI registry client.

use std::sync::{Arc, Mutex};

use axum::{
    Router,
    http::{HeaderMap, StatusCode, Uri},
    response::{IntoResponse, Redirect, Response},
};
use fakes::{
    HttpFault, Server,
    registry::{Auth, Build, Registry as FakeRegistry},
};
use jiff::SignedDuration;
use towpath::{
    clients::{
        Access, Credential,
        registry::{MAX_MANIFEST_BYTES, Registry},
    },
    model::{ImageMetadata, ImageRepo, OperationError, RetryPolicy},
};

pub const PASSWORD: &str = "marked-secret";

pub fn create_anonymous_client() -> Registry {
    Registry::new(&Access::default(), None).unwrap()
}

pub fn create_authenticated_client(prefix: &str) -> Registry {
    let credential = Credential::Password { username: "ci".into(), password: PASSWORD.into() };
    let access = Access { url: Some(prefix.parse().unwrap()), credential, ..Access::default() };
    Registry::new(&access, None).unwrap()
}

/// A second host, which records whether each request had an `Authorization` header.
pub struct ExternalHost {
    pub server: Server,
    auth_header_log: Arc<Mutex<Vec<bool>>>,
}

impl ExternalHost {
    pub async fn start(respond: fn(&Uri) -> Response) -> Self {
        let auth_header_log = Arc::new(Mutex::new(Vec::new()));
        let log = auth_header_log.clone();
        let handler = move |uri: Uri, headers: HeaderMap| async move {
            log.lock().unwrap().push(headers.contains_key("authorization"));
            respond(&uri)
        };
        Self { server: Server::start(|_| Router::new().fallback(handler)).await, auth_header_log }
    }

    pub fn assert_no_credential_received(&self) {
        let auth_header_log = self.auth_header_log.lock().unwrap();
        assert!(
            !auth_header_log.is_empty() && !auth_header_log.contains(&true),
            "{auth_header_log:?}"
        );
    }

    fn get_image_repo(&self) -> ImageRepo {
        format!("{}/shop", self.server.address()).parse().unwrap()
    }
}

fn get_shop_repo(fake: &FakeRegistry) -> ImageRepo {
    fake.get_repo_url("shop").parse().unwrap()
}

async fn list_tags(client: &Registry, fake: &FakeRegistry) -> Result<Vec<String>, OperationError> {
    client.get_repository(&get_shop_repo(fake)).list_tags().await
}

async fn get_image_metadata(
    client: &Registry,
    fake: &FakeRegistry,
    digest: &str,
) -> Result<ImageMetadata, OperationError> {
    let metadata = client
        .get_repository(&get_shop_repo(fake))
        .fetch_image_metadata(&digest.parse().unwrap())
        .await;
    metadata.map(Option::unwrap)
}

fn count_token_requests(fake: &FakeRegistry) -> usize {
    fake.server().take_requests().iter().filter(|line| line.contains("/token")).count()
}

#[tokio::test]
async fn pagination_continues_after_empty_page() {
    let fake = FakeRegistry::start().await;
    fake.publish_tags("shop", (0..250).map(|n| format!("1.0.{n}")));
    (100..200).for_each(|n| fake.hide_tag("shop", &format!("1.0.{n}")));

    let tags = list_tags(&create_anonymous_client(), &fake).await.unwrap();

    assert_eq!(tags.len(), 150);
    assert!(tags.contains(&"1.0.249".to_owned()));
    let requests = fake.server().take_requests();
    assert_eq!(requests.iter().filter(|request| request.starts_with("GET")).count(), 3);
}

#[tokio::test]
async fn failed_page_fails_listing() {
    let fake = FakeRegistry::start().await;
    fake.publish_tags("shop", (0..250).map(|n| format!("1.0.{n}")));
    for (http_fault, retry) in [
        (HttpFault::Status(502), RetryPolicy::WithBackoff),
        (HttpFault::RateLimited(90), RetryPolicy::After(SignedDuration::from_secs(90))),
    ] {
        fake.server().fail_once("cursor200", http_fault);
        assert_eq!(list_tags(&create_anonymous_client(), &fake).await.unwrap_err().retry, retry);
    }
}

#[tokio::test]
async fn pagination_loop_is_rejected() {
    let looping = ExternalHost::start(|_| {
        ([("link", r#"<?again>; rel="next""#)], r#"{"name":"shop","tags":[]}"#).into_response()
    })
    .await;
    let error = create_anonymous_client()
        .get_repository(&looping.get_image_repo())
        .list_tags()
        .await
        .unwrap_err();
    assert!(error.message.contains("pagination loop"), "{error}");
}

#[tokio::test]
async fn missing_repository_error_includes_registry_message() {
    let fake = FakeRegistry::start().await;
    let error = list_tags(&create_anonymous_client(), &fake).await.unwrap_err();
    assert!(error.message.contains("/shop: "), "{error}");
    assert!(error.message.ends_with("404 Not Found (repository name not known)"), "{error}");
}

#[tokio::test]
async fn digest_lookup_returns_index_digest_without_pull() {
    let fake = FakeRegistry::start().await;
    let build = Build::with_platforms(&["linux/amd64", "linux/arm64"]);
    let index = fake.publish_build("shop", "1.0.0", &build);
    let client = create_anonymous_client();
    let repo = get_shop_repo(&fake);

    for reference in ["1.0.0", &index] {
        assert_eq!(client.resolve_digest(&repo, reference).await.unwrap().unwrap().as_str(), index);
    }
    assert_eq!(client.resolve_digest(&repo, "2.0.0").await, Ok(None));
    assert!(!client.resolve_digest(&repo, "../../other").await.unwrap_err().is_transient());
    assert_eq!(fake.count_pulls(), 0);
}

#[tokio::test]
async fn manifest_is_hashed_without_digest_header() {
    let fake = FakeRegistry::start().await;
    let digest = fake.publish_image("shop", "1.0.0");
    fake.omit_digest_headers();
    let actual =
        create_anonymous_client().resolve_digest(&get_shop_repo(&fake), "1.0.0").await.unwrap();
    assert_eq!(actual.unwrap().as_str(), digest);
}

#[tokio::test]
async fn metadata_excludes_attestations_and_uses_three_reads() {
    let fake = FakeRegistry::start().await;
    let platforms = vec!["linux/amd64", "linux/arm/v7"];
    let build = Build { platforms: platforms.clone(), ..Build::with_time("2026-03-01T00:00:00Z") };
    let digest = fake.publish_build("shop", "1.0.0", &build.clone().with_attestation());

    let metadata = get_image_metadata(&create_anonymous_client(), &fake, &digest).await.unwrap();

    assert_eq!(metadata.platforms.iter().map(ToString::to_string).collect::<Vec<_>>(), platforms);
    assert_eq!(metadata.built_at, build.built_at);
    let requests = fake.server().take_requests();
    let (head_requests, get_requests): (Vec<_>, Vec<_>) =
        requests.iter().partition(|request| request.starts_with("HEAD "));
    assert_eq!((get_requests.len(), head_requests.len()), (3, 1), "{requests:?}");
}

#[tokio::test]
async fn retry_after_applies_to_manifests_blobs_and_tokens() {
    let fake = FakeRegistry::with_auth(Auth::AnonymousBearer).await;
    let digest = fake.publish_image("shop", "1.0.0");
    for needle in ["/manifests/", "/blobs/", "/token"] {
        let rate_limit_rule =
            move |line: &str| line.contains(needle).then_some(HttpFault::RateLimited(77));
        fake.server().fail_when(rate_limit_rule);
        let error =
            get_image_metadata(&create_anonymous_client(), &fake, &digest).await.unwrap_err();
        assert_eq!(error.retry, RetryPolicy::After(SignedDuration::from_secs(77)), "{needle}");
        assert!(error.message.contains("rate limited"), "{error}");
    }
}

#[tokio::test]
async fn oversized_or_mismatched_manifest_is_rejected() {
    let digest = format!("sha256:{}", "0".repeat(64)).parse().unwrap();
    let huge = ExternalHost::start(|_| vec![b' '; MAX_MANIFEST_BYTES + 1].into_response()).await;
    let wrong = ExternalHost::start(|_| "{}".into_response()).await;
    for (registry, expected) in [(huge, "limit of 4 MiB"), (wrong, "does not match")] {
        let error = create_anonymous_client()
            .get_repository(&registry.get_image_repo())
            .fetch_image_metadata(&digest)
            .await
            .unwrap_err();
        assert!(error.message.contains(expected), "{error}");
    }
}

#[tokio::test]
async fn each_auth_scheme_reads_tags_manifests_and_blobs() {
    for auth in [Auth::Basic("ci", PASSWORD), Auth::Bearer("ci", PASSWORD), Auth::AnonymousBearer] {
        let fake = FakeRegistry::with_auth(auth).await;
        let digest = fake.publish_image("shop", "1.0.0");
        let client = create_authenticated_client(&fake.host());
        assert_eq!(list_tags(&client, &fake).await.unwrap(), ["1.0.0"]);
        assert!(get_image_metadata(&client, &fake, &digest).await.unwrap().built_at.is_some());
    }
}

#[tokio::test]
async fn token_is_sent_as_password() {
    let fake = FakeRegistry::with_auth(Auth::Bearer("oauth2accesstoken", PASSWORD)).await;
    fake.publish_image("shop", "1.0.0");
    let credential = Credential::Token(PASSWORD.into());
    let access = Access { url: fake.host().parse().ok(), credential, ..Access::default() };
    assert!(list_tags(&Registry::new(&access, None).unwrap(), &fake).await.is_ok());
}

#[tokio::test]
async fn wrong_password_is_reported_and_not_retried() {
    for auth in [Auth::Basic("ci", "other"), Auth::Bearer("ci", "other")] {
        let fake = FakeRegistry::with_auth(auth).await;
        let error = list_tags(&create_authenticated_client(&fake.host()), &fake).await.unwrap_err();
        assert!(error.message.contains("401") && error.message.contains("Connection"), "{error}");
        assert!(error.is_transient() && !error.message.contains(PASSWORD));
        assert_eq!(fake.server().take_requests().len(), 2);
    }
}

#[tokio::test]
async fn token_service_outage_is_not_reported_as_auth_failure() {
    let fake = FakeRegistry::with_auth(Auth::AnonymousBearer).await;
    fake.server().fail_once("/token", HttpFault::Status(503));
    let error = list_tags(&create_anonymous_client(), &fake).await.unwrap_err();
    assert!(error.message.ends_with("503 Service Unavailable") && error.is_transient(), "{error}");
}

#[tokio::test]
async fn concurrent_requests_share_token_until_rejected() {
    let fake = FakeRegistry::with_auth(Auth::AnonymousBearer).await;
    fake.publish_image("shop", "1.0.0");
    let client = create_anonymous_client();
    for expected in [1, 0] {
        futures::future::try_join_all((0..8).map(|_| list_tags(&client, &fake))).await.unwrap();
        assert_eq!(count_token_requests(&fake), expected);
    }

    fake.revoke_tokens();
    futures::future::try_join_all((0..8).map(|_| list_tags(&client, &fake))).await.unwrap();
    assert_eq!(count_token_requests(&fake), 1);
}

#[tokio::test]
async fn expiring_token_is_renewed_before_use() {
    let fake = FakeRegistry::with_auth(Auth::AnonymousBearer).await;
    fake.publish_image("shop", "1.0.0");
    fake.set_token_lifetime(5);
    let client = create_anonymous_client();
    list_tags(&client, &fake).await.unwrap();
    fake.server().take_requests();

    list_tags(&client, &fake).await.unwrap();

    let requests = fake.server().take_requests();
    assert!(requests.len() == 2 && requests[0].contains("/token"), "{requests:?}");
}

#[tokio::test]
async fn token_rejected_for_blob_is_renewed() {
    let fake = FakeRegistry::with_auth(Auth::AnonymousBearer).await;
    let digest = fake.publish_image("shop", "1.0.0");
    fake.server().fail_once("/blobs/", HttpFault::Status(401));
    get_image_metadata(&create_anonymous_client(), &fake, &digest).await.unwrap();
    assert_eq!(count_token_requests(&fake), 2);
}

#[tokio::test]
async fn credential_is_scoped_to_connection_path() {
    let fake = FakeRegistry::with_auth(Auth::Basic("ci", PASSWORD)).await;
    fake.publish_image("shop", "1.0.0");
    let error = list_tags(&create_authenticated_client(&fake.get_repo_url("sho")), &fake)
        .await
        .unwrap_err();
    assert!(error.message.contains("401"), "{error}");
}

#[tokio::test]
async fn credential_is_not_sent_to_linked_host() {
    let fake = FakeRegistry::with_auth(Auth::Basic("ci", PASSWORD)).await;
    let other =
        ExternalHost::start(|_| r#"{"name":"shop","tags":["9.0.0"]}"#.into_response()).await;
    fake.publish_tags("shop", (0..101).map(|n| format!("1.0.{n}")));
    fake.set_link_base_url(&other.server.url());

    let tags = list_tags(&create_authenticated_client(&fake.host()), &fake).await.unwrap();

    assert_eq!(tags.last().unwrap(), "9.0.0");
    other.assert_no_credential_received();
}

#[tokio::test]
async fn credential_is_not_sent_to_redirect_target() {
    let storage = ExternalHost::start(|uri| match uri.path() {
        "/second" => {
            let challenge = [("www-authenticate", r#"Basic realm="storage""#)];
            (StatusCode::UNAUTHORIZED, challenge).into_response()
        }
        _ => Redirect::temporary("/second?signature=signed").into_response(),
    })
    .await;
    for auth in [Auth::Basic("ci", PASSWORD), Auth::Bearer("ci", PASSWORD)] {
        let fake = FakeRegistry::with_auth(auth).await;
        let digest = fake.publish_image("shop", "1.0.0");
        fake.redirect_blobs_to(&storage.server.url());
        let error = get_image_metadata(&create_authenticated_client(&fake.host()), &fake, &digest)
            .await
            .unwrap_err();
        assert!(!error.message.contains("signed"), "{error}");
    }
    storage.assert_no_credential_received();
}
