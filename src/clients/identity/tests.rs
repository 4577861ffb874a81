use aws_credential_types::Credentials;
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use fakes::{HttpFault, sts};
use jiff::SignedDuration;
use proptest::{prelude::*, test_runner::RngSeed};

use super::{token::PREFIX, *};

const HOST: &str = "sts.eu-west-1.amazonaws.com";
const SESSION_TOKEN: &str = "marked+session/token=";
const ROLE: &str = "arn:aws:sts::111111111111:assumed-role/Deployer/dev";

fn create_audience(stack: &str) -> Audience {
    Audience::new("111111111111", "eu-west-1", stack)
}

fn get_test_time() -> Timestamp {
    "2030-01-07T12:00:00Z".parse().unwrap()
}

fn create_credentials(id: &str, secret: &str) -> Credentials {
    Credentials::new(id, secret, Some(SESSION_TOKEN.into()), None, "test")
}

fn build_signed_url() -> String {
    let token = create_audience("towpath")
        .create_token(create_credentials("AKID", "secret"), get_test_time());
    String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(&token.0[PREFIX.len()..]).unwrap()).unwrap()
}

fn encode_token(url: impl AsRef<[u8]>) -> IdentityToken {
    IdentityToken(format!("{PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(url)))
}

/// Returns the STS host of `token`, or the error message. No request is sent.
fn parse_token_host(token: &IdentityToken, now: Timestamp) -> Result<String, String> {
    create_audience("towpath")
        .parse_token(token, now)
        .map(|request| request.host)
        .map_err(|error| error.message)
}

#[test]
fn accepts_only_global_and_regional_sts_hosts() {
    for host in [HOST, "sts.amazonaws.com"] {
        assert_eq!(
            parse_token_host(
                &encode_token(build_signed_url().replace(HOST, host)),
                get_test_time()
            )
            .unwrap(),
            host
        );
    }
    for host in [
        "sts.us-east-2.amazonaws.com",
        "sts.s3.amazonaws.com",
        "sts.amazonaws.com.example",
        "sts.amazonaws.com@other.example",
        "sts.amazonaws.com:8443",
        "sts.amazonaws.com/other",
        "other.example/sts.amazonaws.com",
    ] {
        let error = parse_token_host(
            &encode_token(build_signed_url().replace(HOST, host)),
            get_test_time(),
        )
        .unwrap_err();
        assert!(error.contains("is not signed for STS"), "{host}: {error}");
    }
}

#[test]
fn rejects_unexpected_request() {
    for (from, to, expected_message) in [
        ("https:", "http:", "is not signed for STS"),
        ("=GetCallerIdentity", "=GetSessionToken", "is not a GetCallerIdentity"),
        ("&Version", "&Action=AssumeRole&Version", "repeats a parameter"),
        ("&Version", "&%41ction=GetCallerIdentity&Version", "repeats a parameter"),
        ("&Version", "&X-Amz-Date=20300107T120000Z&Version", "repeats a parameter"),
        ("&Version", "&x-amz-date=20300107T120000Z&Version", "not a signature parameter"),
        ("&Version", "&x-k8s-aws-id=other&Version", "not a signature parameter"),
        ("&X-Amz-Expires=60", "", "is not signed"),
        ("%3Bx-k8s-aws-id", "", "does not sign"),
        ("x-k8s-aws-id", "x-k8s-aws-idle", "does not sign"),
        ("20300107T120000Z", "noon", "invalid X-Amz-Date"),
    ] {
        assert!(build_signed_url().contains(from), "{from}");
        let error =
            parse_token_host(&encode_token(build_signed_url().replace(from, to)), get_test_time())
                .unwrap_err();
        assert!(error.contains(expected_message), "{to}: {error}");
    }
    for text in
        ["", "token", "k8s-aws-v1.!", &encode_token(build_signed_url() + &"a".repeat(20_000)).0]
    {
        assert!(
            parse_token_host(&IdentityToken(text.into()), get_test_time())
                .unwrap_err()
                .contains("is not a token")
        );
    }
}

#[test]
fn token_expires_after_five_minutes() {
    for (age, expected) in [(-61, false), (-60, true), (0, true), (300, true), (301, false)] {
        let now = get_test_time() + SignedDuration::from_secs(age);
        assert_eq!(
            parse_token_host(&encode_token(build_signed_url()), now).is_ok(),
            expected,
            "{age}"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn mutated_token_is_rejected_or_calls_get_caller_identity(
        edits in prop::collection::vec(
            (any::<prop::sample::Index>(), 0..12_usize, "[&=%#?/@:. a-zA-Z0-9\r\né]{0,8}|&Action=|&Version="),
            1..4,
        ),
    ) {
        let mut url = build_signed_url().into_bytes();
        for (index, length, text) in edits {
            let start = index.index(url.len());
            url.splice(start..(start + length).min(url.len()), text.into_bytes());
        }
        match create_audience("towpath").parse_token(&encode_token(url), get_test_time()) {
            Ok(SignedRequest { url, host }) => {
                let start = format!("https://{HOST}/?Action=GetCallerIdentity&Version=2011-06-15&");
                prop_assert!(host == HOST && url.as_str().starts_with(&start));
                prop_assert!(url.query_pairs().skip(2).all(|(name, _)| name.starts_with("X-Amz-")));
                prop_assert!(url.fragment().is_none());
            }
            Err(error) => prop_assert!(!error.is_transient() && !error.message.contains("marked")),
        }
    }

    #[test]
    fn rejects_random_token(text in ".*", bytes in any::<Vec<u8>>()) {
        let query = [format!("https://{HOST}/?").as_bytes(), &bytes].concat();
        for token in [IdentityToken(format!("{PREFIX}{text}")), encode_token(&bytes), encode_token(query)] {
            prop_assert!(parse_token_host(&token, get_test_time()).is_err());
        }
    }
}

#[tokio::test]
async fn sts_returns_signer_and_rejects_invalid_signature() {
    let service = sts::Sts::start(get_test_time).await;
    let sts = Sts::new(create_audience("towpath"), service.server().url().parse().ok());
    let verify_identity = async |arn: &str, stack: &str, is_forged: bool| {
        let keys = service.issue_keys(arn);
        let secret = if is_forged { "guess" } else { &keys.secret };
        let credentials =
            Credentials::new(&keys.id, secret, keys.session_token.clone(), None, "test");
        sts.verify_token(
            &create_audience(stack).create_token(credentials, get_test_time()),
            get_test_time(),
        )
        .await
    };
    assert_eq!(verify_identity(ROLE, "towpath", false).await.unwrap().to_string(), ROLE);
    for (arn, stack, is_forged, expected_message) in [
        (ROLE, "towpath", true, "SignatureDoesNotMatch"),
        (ROLE, "other", false, "SignatureDoesNotMatch"),
        ("arn:aws:iam::111111111111:root", "towpath", false, "not an IAM user or role"),
    ] {
        let error = verify_identity(arn, stack, is_forged).await.unwrap_err();
        assert!(!error.is_transient() && error.message.contains(expected_message), "{error}");
        assert!(!error.message.contains("X-Amz"), "{error}");
    }
    for http_fault in [HttpFault::Status(503), HttpFault::Status(302), HttpFault::RateLimited(1)] {
        service.server().fail_once("GetCallerIdentity", http_fault);
        assert!(verify_identity(ROLE, "towpath", false).await.unwrap_err().is_transient());
    }
}
