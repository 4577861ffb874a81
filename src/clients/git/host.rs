//! Selects the back end for a repository, and restricts the URLs that receive a credential.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use reqwest::{
    Client,
    redirect::{Attempt, Policy},
};
use url::Url;

use super::{
    Forge, Repository, forge,
    github::GitHubRepository,
    github_api::Account,
    login::Login,
    smart::{Cache, SmartHttp, Transport},
};
use crate::{
    clients::{Access, Credential, http},
    model::{OperationError, Provider, RepoUrl, UrlPrefix},
};

const MAX_REDIRECTS: usize = 5;

/// The repositories of one Connection. Reuse it: it caches open connections, server capabilities,
/// recently used objects and a GitHub App's tokens.
pub struct GitHost {
    access: Access,
    client: Client,
    cache: Arc<Cache>,
    /// By origin.
    accounts: Mutex<HashMap<String, Arc<Account>>>,
    repositories: Mutex<HashMap<Url, Arc<dyn Repository>>>,
}

impl GitHost {
    pub fn new(access: &Access) -> Result<Self, OperationError> {
        let has_credential = !matches!(access.credential, Credential::None);
        let scope = access.url.clone().filter(|_| has_credential);
        let policy =
            Policy::custom(move |attempt| match can_follow_redirect(&attempt, scope.as_ref()) {
                true => attempt.follow(),
                false => attempt.stop(),
            });
        Ok(Self {
            access: access.clone(),
            client: http::create_client_builder(access)?
                .redirect(policy)
                .build()
                .map_err(http::convert_transport_error)?,
            cache: Arc::default(),
            accounts: Mutex::default(),
            repositories: Mutex::default(),
        })
    }

    pub fn get_repository(&self, url: &RepoUrl) -> Result<Arc<dyn Repository>, OperationError> {
        let http_url = self.resolve_http_url(url);
        let mut repositories = self.repositories.lock().unwrap();
        if let Some(cached) = repositories.get(&http_url) {
            return Ok(cached.clone());
        }
        let login = self.resolve_login(url)?;
        let transport = Transport::new(self.client.clone(), http_url.clone(), login.clone());
        let smart = SmartHttp::new(transport, self.cache.clone(), repositories.len());
        let repository: Arc<dyn Repository> = match login {
            Login::GitHub(api) => Arc::new(GitHubRepository::new(api, smart)),
            _ => Arc::new(smart),
        };
        repositories.insert(http_url, repository.clone());
        Ok(repository)
    }

    /// Fails if the provider is unknown, or there is no credential for `url`.
    pub fn get_forge(&self, url: &RepoUrl) -> Result<Arc<dyn Forge>, OperationError> {
        let build_connection_error = |requirement| {
            OperationError::terminal(format!(
                "pull requests on {url} need a Connection {requirement}"
            ))
        };
        let client = self.client.clone();
        let http_url = self.resolve_http_url(url);
        match (self.get_provider(url), self.resolve_login(url)?) {
            (None, _) => Err(build_connection_error("whose provider is github, gitea or gitlab")),
            (_, Login::Anonymous) => Err(build_connection_error("with an authSecret")),
            (_, Login::GitHub(api)) => Ok(forge::create_github_forge(api)),
            (Some(Provider::GitLab), login) => {
                Ok(forge::create_gitlab_forge(client, &http_url, login))
            }
            (_, login) => forge::create_gitea_forge(client, &http_url, login),
        }
    }

    pub fn get_provider(&self, url: &RepoUrl) -> Option<Provider> {
        let http_url = self.resolve_http_url(url);
        let is_covered =
            self.access.url.as_ref().is_none_or(|scope| is_in_scope(scope, http_url.as_str()));
        self.access
            .provider
            .filter(|_| is_covered)
            .or_else(|| Provider::from_host(http_url.host_str()?))
    }

    /// An SSH URL has no HTTP scheme or port, so those of the Connection are used.
    fn resolve_http_url(&self, url: &RepoUrl) -> Url {
        let parsed_url = url.http_url();
        let is_ssh = Url::parse(&url.to_string()).map_or(true, |url| url.scheme() == "ssh");
        match self.access.url.as_ref().and_then(UrlPrefix::http_url) {
            Some(connection_url) if is_ssh && connection_url.host() == parsed_url.host() => {
                let mut http_url = connection_url.clone();
                http_url.set_path(parsed_url.path());
                http_url
            }
            _ => parsed_url.clone(),
        }
    }

    fn resolve_login(&self, url: &RepoUrl) -> Result<Login, OperationError> {
        let http_url = self.resolve_http_url(url);
        let Some(scope) =
            self.access.url.as_ref().filter(|scope| is_in_scope(scope, http_url.as_str()))
        else {
            return Ok(Login::Anonymous);
        };
        let allows_http = http::is_loopback(&http_url)
            || scope.http_url().is_some_and(|connection_url| connection_url.scheme() == "http");
        match &self.access.credential {
            Credential::None => Ok(Login::Anonymous),
            _ if http_url.scheme() == "http" && !allows_http => {
                Err(OperationError::terminal(format!(
                    "{url} would receive the credential without TLS; use https://, or specify http:// in the Connection's url"
                )))
            }
            credential if self.get_provider(url) == Some(Provider::GitHub) => {
                let mut accounts = self.accounts.lock().unwrap();
                let origin = http_url.origin().ascii_serialization();
                let account = match accounts.get(&origin) {
                    Some(account) => account.clone(),
                    None => Arc::new(Account::new(self.client.clone(), &http_url, credential)?),
                };
                accounts.insert(origin, account.clone());
                Ok(Login::GitHub(account.create_repository_api(&http_url)?))
            }
            Credential::Token(token) => Ok(Login::Token(token.clone())),
            Credential::Password { username, password } => {
                Ok(Login::Password { username: username.clone(), password: password.clone() })
            }
            Credential::GitHubApp { .. } => Err(OperationError::terminal(format!(
                "the secret for {url} is a GitHub App credential; set the Connection's provider to github"
            ))),
        }
    }
}

fn is_in_scope(scope: &UrlPrefix, repository: &str) -> bool {
    repository.parse::<RepoUrl>().is_ok_and(|url| scope.contains(url.canonical()))
}

/// A redirect must keep the origin, and must not send a credential to a repository outside `scope`.
/// Git's POSTs are not redirected at all, as most redirects would turn them into GETs.
fn can_follow_redirect(attempt: &Attempt, scope: Option<&UrlPrefix>) -> bool {
    let target = attempt.url();
    let visited = attempt.previous();
    let Some(original_url) = visited.first() else {
        return false;
    };
    let is_allowed = match original_url.path() {
        path if path.ends_with("-pack") => false,
        path if path.ends_with("/info/refs") => {
            let repository = target.as_str().rsplit_once("/info/refs");
            repository.is_some_and(|(url, _)| scope.is_none_or(|scope| is_in_scope(scope, url)))
        }
        _ => true,
    };
    is_allowed && target.origin() == original_url.origin() && visited.len() <= MAX_REDIRECTS
}
