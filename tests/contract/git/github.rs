//! GitHub API request counts, rate limits and App tokens.

use std::assert_matches;

use fakes::github::GitHub;
use jiff::SignedDuration;
use towpath::{
    clients::git::{GitHost, NewCommit, RefQuery},
    model::{Provider, RetryPolicy},
};

use super::{
    FakeRepo, build_access, start_github,
    suite::{HostedRepo, build_commit, parse_branch, parse_paths, parse_value, push_commit},
    take_endpoints,
};

#[tokio::test]
async fn in_place_edit_uses_two_requests() {
    let host = start_github().await;
    host.commit_files("main", &[("env/a.yaml", "1"), ("env/b.yaml", "1")]);
    let client = host.create_client();
    let requested = parse_paths(&["env/a.yaml", "env/b.yaml", "env/absent.yaml", "env"]);
    let head = client.read_files(&parse_branch("main"), &requested).await.unwrap().unwrap().commit;
    let id =
        push_commit(&*client, &build_commit(&head, &[("env/a.yaml", "2"), ("env/b.yaml", "2")]))
            .await;
    assert_eq!(take_endpoints(host.service.server()), ["graphql", "graphql"]);
    assert_eq!(host.service.count_writes(), 1);

    push_commit(
        &*client,
        &NewCommit { tree_source: Some(head), ..build_commit(&id, &[("env/a.yaml", "3")]) },
    )
    .await;
    assert_eq!(
        take_endpoints(host.service.server()),
        ["graphql", "graphql", "trees", "commits", "main"]
    );
}

#[tokio::test]
async fn rate_limits_set_retry_delay() {
    let host = start_github().await;
    let head = host.commit_files("main", &[("a", "1")]);
    let client = host.create_client();
    let new_commit = build_commit(&head, &[("a", "2")]);
    host.service.limit_writes(0);
    for new_commit in
        [&new_commit, &NewCommit { tree_source: Some(head.clone()), ..new_commit.clone() }]
    {
        assert_eq!(
            client.create_commit(new_commit).await.unwrap_err().retry,
            RetryPolicy::After(SignedDuration::from_secs(45))
        );
    }

    host.service.exhaust_rate_limit(SignedDuration::from_mins(50));
    let graphql_error = client.read_files(&parse_branch("main"), &[]).await.unwrap_err();
    let rest_error = super::forge_suite::create_forge(&host).get_pull_request(1).await.unwrap_err();
    for error in [graphql_error, rest_error] {
        assert_matches!(error.retry, RetryPolicy::After(delay) if (2..=50).contains(&delay.as_mins()));
    }

    host.service.clear_rate_limits();
    push_commit(&*client, &new_commit).await;
}

#[tokio::test]
async fn inaccessible_repository_is_not_reported_as_missing_branch() {
    let host = start_github().await;
    let url = parse_value(&format!("{}/acme/absent", host.service.url()));
    let client = GitHost::new(&host.access).unwrap().get_repository(&url).unwrap();
    let error = client.read_files(&parse_branch("main"), &[]).await.unwrap_err();
    assert!(!error.is_transient() && error.message.contains("acme/absent"), "{error:?}");
}

async fn start_github_with_app() -> FakeRepo<GitHub> {
    let host = start_github().await;
    host.commit_files("main", &[("a", "1")]);
    let secret = host.service.install_app("acme");
    FakeRepo { access: build_access(&host.service.url(), Some(Provider::GitHub), &secret), ..host }
}

#[tokio::test]
async fn app_token_is_cached_and_replaced_on_rejection() {
    let host = start_github_with_app().await;
    let client = host.create_client();
    let server = host.service.server();
    let read = async || {
        client.read_files(&parse_branch("main"), &[]).await.map(|_| take_endpoints(server))
    };
    let requested = RefQuery { tags: true, ..RefQuery::default() };
    let list = async || client.list_refs(&requested).await.map(|_| take_endpoints(server));
    assert_eq!(read().await.unwrap(), ["installation", "access_tokens", "graphql"]);
    assert_eq!(read().await.unwrap(), ["graphql"]);
    assert_eq!(list().await.unwrap(), ["refs", "git-upload-pack"]);

    host.service.expire_tokens();
    assert_eq!(read().await.unwrap(), ["graphql", "access_tokens", "graphql"]);
    assert_eq!(read().await.unwrap(), ["graphql"]);
    host.service.expire_tokens();
    assert_eq!(list().await.unwrap(), ["git-upload-pack", "access_tokens", "git-upload-pack"]);

    host.service.install_app("acme");
    for _ in 0..2 {
        assert!(read().await.unwrap_err().is_transient());
    }
    assert!(read().await.is_ok());
}

#[tokio::test]
async fn app_token_is_renewed_before_expiry() {
    let host = start_github_with_app().await;
    host.service.set_token_lifetime(SignedDuration::from_mins(4));
    let client = host.create_client();
    client.read_files(&parse_branch("main"), &[]).await.unwrap();
    take_endpoints(host.service.server());
    client.read_files(&parse_branch("main"), &[]).await.unwrap();
    assert_eq!(take_endpoints(host.service.server()), ["access_tokens", "graphql"]);
}

#[tokio::test]
async fn misconfigured_app_reports_cause() {
    let host = start_github_with_app().await;
    let url = parse_value(&host.service.create_repo("rival/config", &[("a", "1")]).url());
    let client = GitHost::new(&host.access).unwrap().get_repository(&url).unwrap();
    let error = client.read_files(&parse_branch("main"), &[]).await.unwrap_err();
    assert!(error.message.contains("installation on rival/config"), "{error:?}");

    let secret = r#"{"appId": 1, "privateKey": "marked"}"#;
    for (provider, remedy) in
        [(Some(Provider::GitHub), "RSA key in PEM"), (None, "provider to github")]
    {
        let git = GitHost::new(&build_access(&host.service.url(), provider, secret)).unwrap();
        let message = git.get_repository(&url).err().unwrap().message;
        assert!(message.contains(remedy) && !message.contains("marked"), "{message}");
    }
}
