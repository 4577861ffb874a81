//! Runs the Git and forge contracts on every fake, plus the tests that require a fake.

mod faults;
mod forge_suite;
mod github;
mod smart;
mod suite;

use fakes::{
    Server,
    git::{FilterSupport, GitServer, MERGE_USER, MergeMethod, Repo, ServerCapabilities},
    github::GitHub,
    gitlab::GitLab,
};
use towpath::{
    clients::{Access, Credential},
    model::Provider,
};

use self::{
    forge_suite::expand_forge_cases,
    suite::{HostedRepo, expand_repository_cases, parse_value},
};

const REPO_NAME: &str = "Acme/config";
const TOKEN: &str = "marked-secret-token";

struct FakeRepo<Service> {
    service: Service,
    repo: Repo,
    access: Access,
}

fn build_access(url: &str, provider: Option<Provider>, secret: &str) -> Access {
    let credential = Credential::parse(&secret.into()).unwrap();
    Access { url: Some(parse_value(url)), provider, credential, ca_pem: None }
}

async fn start_git_server(capabilities: ServerCapabilities) -> FakeRepo<GitServer> {
    let service = GitServer::start().await;
    service.set_capabilities(capabilities);
    service.require_token(TOKEN);
    FakeRepo {
        repo: service.create_repo(REPO_NAME, &[]),
        access: build_access(&service.url(), None, TOKEN),
        service,
    }
}

async fn start_github() -> FakeRepo<GitHub> {
    let service = GitHub::start().await;
    let access = build_access(&service.url(), Some(Provider::GitHub), GitHub::TOKEN);
    FakeRepo { repo: service.create_repo(REPO_NAME, &[]), access, service }
}

async fn start_gitlab() -> FakeRepo<GitLab> {
    let service = GitLab::start().await;
    let access = build_access(&service.url(), Some(Provider::GitLab), GitLab::TOKEN);
    FakeRepo { repo: service.create_repo("acme/platform/config", &[]), access, service }
}

impl<Service> HostedRepo for FakeRepo<Service> {
    fn url(&self) -> String {
        self.repo.url()
    }

    fn access(&self) -> Access {
        self.access.clone()
    }

    fn with_clone<T>(&self, action: impl FnOnce(&Repo) -> T) -> T {
        action(&self.repo)
    }

    async fn protect_branch(&self, branch: &str) {
        self.repo.protect_branch(branch);
    }

    async fn merge_pull_request(&self, number: u64, method: MergeMethod) -> String {
        self.repo.merge_pull_request(number, method)
    }

    fn get_merge_user(&self) -> &str {
        MERGE_USER
    }

    async fn list_comments(&self, number: u64) -> Vec<String> {
        self.repo.list_comments(number)
    }
}

/// The last path segment of each request since the previous call.
fn take_endpoints(server: &Server) -> Vec<String> {
    let get_last_segment =
        |request: &str| request.split('?').next()?.rsplit('/').next().map(str::to_owned);
    server.take_requests().iter().filter_map(|request| get_last_segment(request)).collect()
}

macro_rules! define_tests {
    ($suite:ident: $($case:ident),*) => {$(
        #[tokio::test]
        async fn $case() {
            super::$suite::$case(&start_host().await).await;
        }
    )*};
}

macro_rules! define_contract {
    ($name:ident, $host:expr, $($cases:ident),*) => {
        mod $name {
            use super::*;

            async fn start_host() -> impl HostedRepo {
                $host.await
            }

            $($cases!(define_tests);)*
        }
    };
}

fn build_capabilities(filters: FilterSupport) -> ServerCapabilities {
    ServerCapabilities { filters, ..ServerCapabilities::default() }
}

define_contract!(
    smart_http,
    start_git_server(ServerCapabilities::default()),
    expand_repository_cases
);
define_contract!(
    blob_filter_only,
    start_git_server(build_capabilities(FilterSupport::BlobsOnly)),
    expand_repository_cases
);
define_contract!(
    no_filters,
    start_git_server(build_capabilities(FilterSupport::Off)),
    expand_repository_cases
);
define_contract!(
    advertised_only,
    start_git_server(ServerCapabilities { advertised_only: true, ..ServerCapabilities::default() }),
    expand_repository_cases
);
define_contract!(
    version_0,
    start_git_server(ServerCapabilities {
        version_0: true,
        advertised_only: true,
        filters: FilterSupport::Off
    }),
    expand_repository_cases
);
define_contract!(github_api, start_github(), expand_repository_cases, expand_forge_cases);
define_contract!(gitlab_api, start_gitlab(), expand_forge_cases);
