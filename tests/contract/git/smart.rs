//! Smart HTTP request counts and error handling.

use std::fs;

use axum::Router;
use fakes::{
    Server,
    git::{Change, FilterSupport, ServerCapabilities},
};
use towpath::clients::{Access, git::GitHost};

use super::{
    build_capabilities, start_git_server,
    suite::{
        HostedRepo, build_commit, build_file_entry, parse_branch, parse_paths, parse_value,
        push_commit,
    },
    take_endpoints,
};

const PATH: &str = "env/prod/kustomization.yaml";

#[tokio::test]
async fn request_count_is_independent_of_repository_size() {
    for file_count in [10, 2000] {
        let host = start_git_server(ServerCapabilities::default()).await;
        host.repo.commit_many_files("main", file_count);
        host.commit_files("main", &[(PATH, "0"), ("env/test/kustomization.yaml", "0")]);
        let client = host.create_client();
        let server = host.service.server();
        let promote = async |value| {
            let requested =
                parse_paths(&[PATH, "env/test/kustomization.yaml", "env/prod/Kustomization"]);
            let head =
                client.read_files(&parse_branch("main"), &requested).await.unwrap().unwrap().commit;
            let read_count = take_endpoints(server).len();
            let id = push_commit(&*client, &build_commit(&head, &[(PATH, value)])).await;
            client.list_commits_since(Some(&head), &id).await.unwrap();
            assert_eq!(take_endpoints(server), ["git-receive-pack"]);
            read_count
        };
        // Capabilities, the head, the commit with its root tree, two tree levels and the blobs.
        assert_eq!(promote("1").await, 6);
        assert_eq!(promote("2").await, 1);
        host.commit_files("main", &[("env/prod/other.yaml", "by a person")]);
        assert_eq!(promote("3").await, 2);
        assert_eq!(host.repo.list_commits("main")[0].author, "towpath <towpath@localhost>");
    }
}

#[tokio::test]
async fn rejected_filter_is_not_retried() {
    let host = start_git_server(build_capabilities(FilterSupport::NoTreeDepth)).await;
    host.commit_files("main", &[("a", "1")]);
    host.commit_files("other", &[("a", "2")]);
    let client = host.create_client();
    for (name, request_count) in [("main", 6), ("other", 4)] {
        client.read_files(&parse_branch(name), &parse_paths(&["a"])).await.unwrap();
        assert_eq!(take_endpoints(host.service.server()).len(), request_count);
    }
}

#[tokio::test]
async fn oversized_file_is_rejected_without_affecting_others() {
    let host = start_git_server(ServerCapabilities::default()).await;
    let changes = [("huge", Change::File(vec![0; 33 << 20])), ("small", Change::File("1".into()))];
    host.repo.commit_changes("main", "Huge", &changes);
    let error = host
        .create_client()
        .read_files(&parse_branch("main"), &parse_paths(&["huge"]))
        .await
        .unwrap_err();
    assert!(!error.is_transient() && error.message.contains("32 MiB"), "{error:?}");
    let small = host
        .create_client()
        .read_files(&parse_branch("main"), &parse_paths(&["small"]))
        .await
        .unwrap()
        .unwrap();
    assert_eq!(small.files[&parse_value("small")], build_file_entry("1"));
}

#[tokio::test]
async fn sha256_repository_is_rejected() {
    for version_0 in [false, true] {
        let host =
            start_git_server(ServerCapabilities { version_0, ..ServerCapabilities::default() })
                .await;
        let config = "[core]\nbare = true\nrepositoryFormatVersion = 1\n[extensions]\nobjectFormat = sha256\n";
        fs::write(host.repo.path().join("config"), config).unwrap();
        host.repo.set_branch(
            "main",
            &host.repo.run_git(&["commit-tree", &host.repo.run_git(&["mktree"]), "-m", "Root"]),
        );
        let error = host.create_client().read_files(&parse_branch("main"), &[]).await.unwrap_err();
        assert!(!error.is_transient() && error.message.contains("SHA-256"), "{error:?}");
    }
}

#[tokio::test]
async fn html_page_is_rejected_as_repository() {
    let server = Server::start(|_| Router::new().fallback(async || "<html>Sign in</html>")).await;
    let client = GitHost::new(&Access::default())
        .unwrap()
        .get_repository(&parse_value(&format!("{}/a/b", server.url())));
    let error = client.unwrap().read_files(&parse_branch("main"), &[]).await.unwrap_err();
    assert!(error.message.contains("did not return a Git ref advertisement"), "{error:?}");
}

#[tokio::test]
async fn hook_rejection_is_not_treated_as_conflict() {
    let host = start_git_server(ServerCapabilities::default()).await;
    let head = host.commit_files("main", &[("a", "1")]);
    host.repo.protect_branch("main");
    let hook = "#!/bin/sh\necho 'found no ticket but expected one'\nexit 1\n";
    fs::write(host.repo.path().join("hooks/pre-receive"), hook).unwrap();
    let error =
        host.create_client().create_commit(&build_commit(&head, &[("a", "2")])).await.unwrap_err();
    assert!(!error.is_transient() && error.message.contains("found no ticket"), "{error:?}");
}
