//! Request failures and credential scoping on both Git back ends.

use axum::{Router, extract::Request, response::Redirect};
use fakes::{
    HttpFault, Server,
    git::{GitServer, ServerCapabilities},
};
use jiff::SignedDuration;
use towpath::{
    clients::{
        Access,
        git::{Ancestry, GitHost, PushResult},
    },
    model::{Provider, RetryPolicy},
};

use super::{
    REPO_NAME, TOKEN, build_access,
    forge_suite::{create_forge, prepare_pull_request},
    start_git_server, start_github, start_gitlab,
    suite::{HostedRepo, build_commit, parse_branch, parse_value},
};

/// `write_pattern` is a substring of the request that updates the branch.
async fn assert_fault_recovery(
    host: &impl HostedRepo,
    server: &Server,
    write_pattern: &'static str,
) {
    let client = host.create_client();
    for http_fault in [HttpFault::LostResponse, HttpFault::AppliedLate] {
        let base = host.commit_files("main", &[("a", "1")]);
        let new_commit = build_commit(&base, &[("a", "2")]);
        client.read_files(&parse_branch("main"), &[]).await.unwrap();
        server.take_requests();
        server.fail_once(write_pattern, http_fault);
        assert_eq!(
            client.create_commit(&new_commit).await.unwrap_err().retry,
            RetryPolicy::WithBackoff
        );
        assert_eq!(server.take_requests().len(), 1, "a failed write must not be retried");
        server.apply_late_requests().await;

        assert_eq!(client.create_commit(&new_commit).await, Ok(PushResult::BranchMoved));
        let head = host.commit_files("main", &[("b", "1")]);
        let Ok(Ancestry::Descendant { commits, is_complete: true }) =
            client.list_commits_since(Some(&base), &head).await
        else {
            panic!("expected {head} to descend from {base}")
        };
        assert_eq!(
            Vec::from_iter(commits.iter().map(|commit| &*commit.message)),
            ["By a person", &new_commit.message]
        );
    }
    for (http_fault, retry) in [
        (HttpFault::Status(503), RetryPolicy::WithBackoff),
        (HttpFault::Status(401), RetryPolicy::WithBackoff),
        (HttpFault::Status(404), RetryPolicy::Never),
        (HttpFault::RateLimited(7), RetryPolicy::After(SignedDuration::from_secs(7))),
    ] {
        server.fail_once("", http_fault);
        assert_eq!(client.read_files(&parse_branch("main"), &[]).await.unwrap_err().retry, retry);
        assert!(client.read_files(&parse_branch("main"), &[]).await.is_ok());
    }
}

#[tokio::test]
async fn smart_http_finds_commit_after_lost_response() {
    let host = start_git_server(ServerCapabilities::default()).await;
    assert_fault_recovery(&host, host.service.server(), "git-receive-pack").await;
}

#[tokio::test]
async fn github_finds_commit_after_lost_response() {
    let host = start_github().await;
    assert_fault_recovery(&host, host.service.server(), "graphql").await;
}

#[tokio::test]
async fn pull_request_is_opened_once_after_lost_response() {
    async fn assert_opened_once(host: &impl HostedRepo, server: &Server) {
        host.commit_files("main", &[("a", "1")]);
        let new_pull = prepare_pull_request(host, "towpath/a").await;
        server.fail_once("POST", HttpFault::LostResponse);
        assert!(create_forge(host).open_pull_request(&new_pull).await.unwrap_err().is_transient());
        assert_eq!(create_forge(host).open_pull_request(&new_pull).await.unwrap().number, 1);
        assert_eq!(host.with_clone(|repo| repo.list_pull_requests().len()), 1);
    }
    let github = start_github().await;
    let gitlab = start_gitlab().await;
    assert_opened_once(&github, github.service.server()).await;
    assert_opened_once(&gitlab, gitlab.service.server()).await;
}

async fn read_main(access: &Access, url: &str) -> Result<(), String> {
    let read = async {
        GitHost::new(access)?
            .get_repository(&parse_value(url))?
            .read_files(&parse_branch("main"), &[])
            .await
    };
    read.await.map(|snapshot| assert!(snapshot.is_some())).map_err(|error| error.message)
}

#[tokio::test]
async fn credential_is_scoped_to_connection_url() {
    let server = GitServer::start().await;
    let url = server.create_repo(REPO_NAME, &[("a", "1")]).url();
    assert_eq!(read_main(&Access::default(), &url).await, Ok(()));
    server.require_password("robot", TOKEN);
    let secret = format!(r#"{{"username": "robot", "password": "{TOKEN}"}}"#);
    let scoped_access = |path| build_access(&format!("{}/{path}", server.url()), None, &secret);

    assert_eq!(read_main(&scoped_access("acme"), &url).await, Ok(()));
    assert_eq!(
        read_main(&scoped_access("acme"), &format!("git@127.0.0.1:{REPO_NAME}.git")).await,
        Ok(())
    );
    for out_of_scope in [
        scoped_access("acm"),
        scoped_access("acme/other"),
        Access { url: None, ..scoped_access("acme") },
    ] {
        let message = read_main(&out_of_scope, &url).await.unwrap_err();
        assert!(message.contains("401") && message.contains("add a Connection"), "{message}");
    }
    server.require_password("robot", "rotated");
    let message = read_main(&scoped_access("acme"), &url).await.unwrap_err();
    assert!(message.contains("authSecret") && !message.contains(TOKEN), "{message}");
}

/// Creating a client sends no request.
#[test]
fn credential_requires_tls_unless_connection_is_http() {
    let open = |scope| {
        GitHost::new(&build_access(scope, None, TOKEN))?
            .get_repository(&parse_value("http://git.example/a/b"))
            .map(drop)
    };
    assert_eq!(open("http://git.example"), Ok(()));
    for scope in ["https://git.example", "git.example"] {
        assert!(open(scope).unwrap_err().message.contains("without TLS"));
    }
}

#[test]
fn pull_requests_require_provider_and_credential() {
    let anonymous = GitHost::new(&Access::default()).unwrap();
    assert_eq!(
        anonymous.get_provider(&parse_value("git@github.com:a/b.git")),
        Some(Provider::GitHub)
    );
    assert_eq!(anonymous.get_provider(&parse_value("https://git.example/a/b")), None);
    for (url, remedy) in
        [("https://git.example/a/b", "provider"), ("https://gitlab.com/a/b", "authSecret")]
    {
        let error = anonymous.get_forge(&parse_value(url)).err().unwrap();
        assert!(!error.is_transient() && error.message.contains(remedy), "{error:?}");
    }
}

#[tokio::test]
async fn redirect_is_followed_only_within_connection() {
    let other = GitServer::start().await;
    let external_url = other.create_repo(REPO_NAME, &[("a", "1")]).url();
    let server = Server::start(|_| {
        Router::new().fallback(async move |request: Request| {
            let target = match request.uri().path().split('/').nth(2) {
                Some("renamed") => "/acme/left",
                Some("left") => "/rival/config",
                _ => &external_url,
            };
            Redirect::permanent(&format!("{target}/info/refs?service=git-upload-pack"))
        })
    })
    .await;
    let scope = format!("{}/acme", server.url());
    let message = read_main(&build_access(&scope, None, TOKEN), &format!("{scope}/renamed"))
        .await
        .unwrap_err();
    assert!(message.contains("/rival/config, which is not followed"), "{message}");
    assert_eq!(server.take_requests().len(), 2);

    for provider in [None, Some(Provider::GitHub)] {
        assert!(
            read_main(&build_access(&scope, provider, TOKEN), &format!("{scope}/gone"))
                .await
                .is_err()
        );
        assert_eq!(other.server().take_requests(), [""; 0]);
    }
}
