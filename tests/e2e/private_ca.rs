//! Tests the built `towpath` against a Git host whose certificate is issued by a private CA.

use std::{net::SocketAddr, path::Path, sync::Arc};

use fakes::git::GitServer;
use tempfile::TempDir;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::aws_lc_rs::default_provider,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

use crate::{
    distribution::issue_certificate,
    processes::{build_auto_environment, build_resource, start_server},
};

/// Starts a TLS-terminating proxy for `backend_address`, with the certificate in `directory`.
async fn start_tls_proxy(directory: &Path, backend_address: SocketAddr) -> SocketAddr {
    let chain = vec![CertificateDer::from_pem_file(directory.join("server.pem")).unwrap()];
    let key = PrivateKeyDer::from_pem_file(directory.join("server.key")).unwrap();
    let config = ServerConfig::builder_with_provider(default_provider().into());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let acceptor = TlsAcceptor::from(Arc::new(config.with_single_cert(chain, key).unwrap()));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let handshake = acceptor.accept(stream);
            tokio::spawn(async move {
                let mut tls_stream = handshake.await?;
                let mut backend_stream = TcpStream::connect(backend_address).await?;
                tokio::io::copy_bidirectional(&mut tls_stream, &mut backend_stream).await
            });
        }
    });
    address
}

#[tokio::test(flavor = "multi_thread")]
async fn git_access_requires_connection_ca() {
    let [trusted_ca, unrelated_ca] = [(); 2].map(|()| TempDir::new().unwrap());
    [&trusted_ca, &unrelated_ca].iter().for_each(|directory| issue_certificate(directory.path()));
    let git = GitServer::start().await;
    git.require_token("git-token-marked");
    let repo = git.create_repo("acme/config", &[("app.yaml", "replicas: 2\n")]);
    let host =
        format!("https://{}", start_tls_proxy(trusted_ca.path(), git.server().address()).await);
    let towpath = start_server(&[("GIT", "git-token-marked")]);
    let build_connection = |ca_directory: Option<&TempDir>| {
        let cert_field = ca_directory.map(|directory| {
            format!("certSecret: {{file: {:?}}}", directory.path().join("ca.pem"))
        });
        let spec = format!(
            "spec: {{type: git, url: '{host}', authSecret: {{env: GIT}}, {}}}",
            cert_field.unwrap_or_default()
        );
        build_resource("Connection", "git", &spec)
    };
    let environment = build_auto_environment(
        "test",
        &format!(
            "subscriptions: {{repos: {{git: [{{repoURL: '{host}/acme/config.git'}}]}}}}, verification: {{assumeHealthy: true}}, \
             promotionMechanisms: {{gitRepoUpdates: [{{repoURL: '{host}/acme/config.git', writeBranch: live}}]}}"
        ),
    );

    for ca_directory in [None, Some(&unrelated_ca)] {
        towpath.apply_manifests(&(build_connection(ca_directory) + &environment));
        towpath.run_command("refresh shop/test --wait");
        let error = towpath.get_status("shop/test")["error"].to_string();
        assert!(error.contains("certificate"), "{error}");
    }
    assert_eq!(git.server().take_requests(), [""; 0]);

    towpath.apply_manifests(&build_connection(Some(&trusted_ca)));
    towpath.wait_until_healthy("shop/test", &repo.get_head("main"));
    assert_eq!(repo.read_file("live", "app.yaml"), "replicas: 2\n");

    // Another namespace trusts only the system root certificates.
    let blog_environment =
        environment.replace("namespace: shop", "namespace: blog").replace("live", "blog");
    towpath.apply_manifests(&blog_environment);
    towpath.run_command("refresh blog/test --wait");
    assert!(towpath.get_status("blog/test")["error"].to_string().contains("certificate"));
}
