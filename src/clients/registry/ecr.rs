//! Logging in to Amazon ECR as the function's role.

use std::time::{Duration, SystemTime};

use aws_config::{Region, SdkConfig, timeout::TimeoutConfig};
use aws_sdk_ecr::{Client, error::ProvideErrorMetadata};
use base64::{Engine, prelude::BASE64_STANDARD};

use super::login::{CachedLogin, Login};
use crate::{
    clients::http::{REQUEST_TIMEOUT, get_root_cause},
    model::OperationError,
};

const RENEWAL_MARGIN: Duration = Duration::from_mins(30);

/// Returns the region of a private ECR host. The role's login is sent only to such hosts.
pub(super) fn parse_region(host: &str) -> Option<&str> {
    let labels: Vec<&str> = host.split('.').collect();
    let (account, region) = match labels[..] {
        [account, "dkr", "ecr" | "ecr-fips", region, "amazonaws", "com"]
        | [account, "dkr", "ecr", region, "amazonaws", "com", "cn"]
        | [account, "dkr-ecr" | "dkr-ecr-fips", region, "on", "aws"] => (account, region),
        _ => return None,
    };
    // Host names under other labels, such as `s3`, can be controlled by any AWS customer.
    let is_region = region.starts_with(|c: char| c.is_ascii_lowercase())
        && !region.starts_with("s3")
        && region.ends_with(|c: char| c.is_ascii_digit())
        && region.matches('-').count() >= 2;
    let is_account = account.len() == 12 && account.bytes().all(|byte| byte.is_ascii_digit());
    (is_account && is_region).then_some(region)
}

pub(super) fn create_client(aws: &SdkConfig, region: &str) -> Client {
    let config = aws_sdk_ecr::config::Builder::from(aws)
        .region(Region::new(region.to_owned()))
        .timeout_config(TimeoutConfig::builder().operation_timeout(REQUEST_TIMEOUT).build());
    Client::from_conf(config.build())
}

pub(super) async fn fetch_login(client: &Client) -> Result<CachedLogin, OperationError> {
    let response = client.get_authorization_token().send().await.map_err(|error| {
        let reason = error.message().map_or_else(|| get_root_cause(&error), str::to_owned);
        OperationError::transient(format!("ecr:GetAuthorizationToken failed: {reason}"))
    })?;
    let cached_login = response.authorization_data().first().and_then(|data| {
        let pair = String::from_utf8(BASE64_STANDARD.decode(data.authorization_token()?).ok()?);
        let login =
            pair.ok()?.split_once(':').map(|(user, secret)| Login::new_basic(user, secret))?;
        let expires_at = SystemTime::try_from(*data.expires_at()?).ok()?;
        Some(CachedLogin { login, renew_at: expires_at.checked_sub(RENEWAL_MARGIN) })
    });
    cached_login.ok_or_else(|| {
        OperationError::transient("ecr:GetAuthorizationToken returned no valid authorization data")
    })
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use aws_config::BehaviorVersion;
    use aws_credential_types::Credentials;
    use axum::{Router, routing::post};
    use fakes::Server;
    use http::HeaderMap;
    use serde_json::json;

    use super::{super::login::LoginCache, *};
    use crate::clients::{Access, Credential};

    const US_EAST_REPO: &str = "111111111111.dkr.ecr.us-east-1.amazonaws.com/shop";

    #[test]
    fn only_aws_hosts_parse_as_ecr() {
        for (host, expected) in [
            ("123456789012.dkr.ecr.eu-west-1.amazonaws.com", Some("eu-west-1")),
            ("123456789012.dkr.ecr-fips.us-gov-west-1.amazonaws.com", Some("us-gov-west-1")),
            ("123456789012.dkr.ecr.cn-north-1.amazonaws.com.cn", Some("cn-north-1")),
            ("123456789012.dkr-ecr.us-west-2.on.aws", Some("us-west-2")),
            ("123456789012.dkr.ecr.eu-west-1.amazonaws.com.example", None),
            ("123456789012.dkr.ecr.s3.amazonaws.com", None),
            ("123456789012.dkr.ecr.s3-us-west-2.amazonaws.com", None),
            ("acme.dkr.ecr.eu-west-1.amazonaws.com", None),
            ("public.ecr.aws", None),
        ] {
            assert_eq!(parse_region(host), expected, "{host}");
        }
    }

    /// A fake ECR API on loopback. Only logins are requested: no registry is contacted.
    struct FakeEcr {
        logins: LoginCache,
        /// The region that each call was signed for.
        request_regions: Arc<Mutex<Vec<String>>>,
        _server: Server,
    }

    impl FakeEcr {
        async fn start(minutes_valid: i64, access: Access) -> Self {
            let request_regions = Arc::new(Mutex::new(Vec::new()));
            let log = request_regions.clone();
            let handler = move |headers: HeaderMap| async move {
                let mut log = log.lock().unwrap();
                let signature = headers["authorization"].to_str().unwrap();
                log.push(signature.split('/').nth(2).unwrap().to_owned());
                let data = json!({
                    "authorizationToken": BASE64_STANDARD.encode(format!("AWS:{}", log.len())),
                    "expiresAt": (jiff::Timestamp::now().as_second() + minutes_valid * 60) as f64,
                });
                json!({"authorizationData": [data]}).to_string()
            };
            let server = Server::start(|_| Router::new().route("/", post(handler))).await;
            let aws = aws_config::defaults(BehaviorVersion::latest())
                .region("ap-south-1")
                .credentials_provider(Credentials::new("test", "test", None, None, "test"))
                .endpoint_url(server.url())
                .load()
                .await;
            let logins = LoginCache::new(&access, reqwest::Client::new(), Some(&aws)).unwrap();
            Self { logins, request_regions, _server: server }
        }

        async fn get_login(&self, repo: &str) -> Option<Login> {
            self.logins.get_login(&repo.parse().unwrap()).await.unwrap()
        }
    }

    #[tokio::test]
    async fn login_is_shared_per_region() {
        let ecr = FakeEcr::start(720, Access::default()).await;
        assert!(ecr.get_login(US_EAST_REPO).await == Some(Login::new_basic("AWS", "1")));
        ecr.get_login("222222222222.dkr.ecr.us-east-1.amazonaws.com/web").await;
        ecr.get_login("222222222222.dkr.ecr.eu-west-1.amazonaws.com/web").await;
        assert!(ecr.get_login("reg.example/web").await.is_none());
        assert_eq!(*ecr.request_regions.lock().unwrap(), ["us-east-1", "eu-west-1"]);
    }

    #[tokio::test]
    async fn expiring_login_is_renewed() {
        let ecr = FakeEcr::start(10, Access::default()).await;
        ecr.get_login(US_EAST_REPO).await;
        assert!(ecr.get_login(US_EAST_REPO).await == Some(Login::new_basic("AWS", "2")));
    }

    #[tokio::test]
    async fn rejected_login_is_renewed_once() {
        let ecr = FakeEcr::start(720, Access::default()).await;
        let repo = US_EAST_REPO.parse().unwrap();
        let rejected = ecr.get_login(US_EAST_REPO).await;
        let rejection = http::Response::builder().status(403).body("").unwrap().into();
        for _ in 0..2 {
            let renewed =
                ecr.logins.renew_login(&repo, rejected.as_ref(), &rejection).await.unwrap();
            assert!(renewed == Some(Login::new_basic("AWS", "2")));
        }
    }

    #[tokio::test]
    async fn connection_credential_overrides_role() {
        let credential = Credential::Token("secret".into());
        let access = Access { url: US_EAST_REPO.parse().ok(), credential, ..Access::default() };
        let ecr = FakeEcr::start(720, access).await;
        ecr.get_login(US_EAST_REPO).await;
        assert!(ecr.request_regions.lock().unwrap().is_empty());
    }
}
