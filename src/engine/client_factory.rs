//! Resolves a namespace and a URL to a client, using a Connection available to that namespace.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, OnceLock},
};

use bytes::Bytes;
use secrecy::ExposeSecret;
use tokio::sync::OnceCell;

use super::{Engine, settings::Settings};
use crate::{
    clients::{
        Access, Credential,
        argocd::{ArgoCd, Refresh},
        git::{Forge, GitHost, Repository},
        registry::Registry,
    },
    domain::connections,
    model::{
        AppUpdate, Application, Chart, ChartName, ChartRegistry, Connection, EnvName, ImageRepo,
        Kind, Name, OperationError, RepoUrl, ResourceId, Service, Subscription,
        compute_fingerprint,
    },
    store::StoreError,
};

/// Persists across invocations, so that connections and tokens are reused.
#[derive(Default)]
pub(super) struct ClientCache {
    clients: Mutex<HashMap<Option<ResourceId>, Arc<ConnectionClients>>>,
}

/// The lazily created clients of one Connection.
struct ConnectionClients {
    /// Changes with the Connection or its secrets.
    fingerprint: String,
    access: Access,
    git: OnceLock<Result<Arc<GitHost>, OperationError>>,
    registry: OnceLock<Result<Arc<Registry>, OperationError>>,
    argocd: OnceLock<Result<Arc<ArgoCd>, OperationError>>,
}

type ArchiveResult = Result<Bytes, OperationError>;

/// Creates clients from a snapshot of the Connections. Load it once per task run.
pub(super) struct ClientFactory<'a> {
    engine: &'a Engine,
    pub settings: Arc<Settings>,
    archives: Mutex<HashMap<String, Arc<OnceCell<ArchiveResult>>>>,
}

impl Engine {
    pub(super) async fn load_clients(&self) -> Result<ClientFactory<'_>, StoreError> {
        Ok(ClientFactory {
            engine: self,
            settings: self.load_settings().await?,
            archives: Mutex::default(),
        })
    }
}

pub(super) fn get_connection_id(connection: &Connection) -> ResourceId {
    connection.metadata.to_resource_id(Kind::Connection)
}

impl ClientFactory<'_> {
    pub fn connections(&self) -> &[Connection] {
        &self.settings.connections
    }

    fn find_connection(
        &self,
        namespace: &Name,
        service: Service,
        location: &str,
    ) -> Option<&Connection> {
        connections::find_connection(&self.settings.connections, namespace, service, location)
    }

    pub fn find_git_connection(&self, namespace: &Name, repo: &RepoUrl) -> Option<&Connection> {
        self.find_connection(namespace, Service::Git, repo.canonical())
    }

    pub fn find_image_connection(&self, namespace: &Name, repo: &ImageRepo) -> Option<&Connection> {
        self.find_connection(namespace, Service::Image, repo.canonical())
    }

    /// Falls back to the image Connection for charts in an OCI registry.
    pub fn find_chart_connection(
        &self,
        namespace: &Name,
        registry: &ChartRegistry,
        chart: &ChartName,
    ) -> Option<&Connection> {
        match registry.get_oci_repository(chart.as_str()) {
            Some(Ok(repo)) => self
                .find_connection(namespace, Service::Helm, repo.canonical())
                .or_else(|| self.find_image_connection(namespace, &repo)),
            _ => self.find_connection(namespace, Service::Helm, registry.canonical()),
        }
    }

    /// `None` means anonymous access.
    pub fn find_subscription_connection(
        &self,
        namespace: &Name,
        subscription: &Subscription,
    ) -> Option<&Connection> {
        match subscription {
            Subscription::Git(git) => self.find_git_connection(namespace, &git.repo_url),
            Subscription::Image(image) => self.find_image_connection(namespace, &image.repo_url),
            Subscription::Chart(chart) => {
                self.find_chart_connection(namespace, &chart.registry_url, &chart.name)
            }
        }
    }

    pub fn find_argocd_connection(
        &self,
        namespace: &Name,
        server: Option<&Name>,
    ) -> Result<&Connection, OperationError> {
        connections::find_argocd_connection(&self.settings.connections, namespace, server)
    }

    pub async fn get_git_host(
        &self,
        connection: Option<&Connection>,
    ) -> Result<Arc<GitHost>, OperationError> {
        let clients = self.get_connection_clients(connection).await?;
        clients.git.get_or_init(|| GitHost::new(&clients.access).map(Arc::new)).clone()
    }

    pub async fn get_repository(
        &self,
        namespace: &Name,
        repo: &RepoUrl,
    ) -> Result<Arc<dyn Repository>, OperationError> {
        self.get_git_host(self.find_git_connection(namespace, repo)).await?.get_repository(repo)
    }

    pub async fn get_forge(
        &self,
        namespace: &Name,
        repo: &RepoUrl,
    ) -> Result<Arc<dyn Forge>, OperationError> {
        self.get_git_host(self.find_git_connection(namespace, repo)).await?.get_forge(repo)
    }

    pub async fn get_registry(
        &self,
        connection: Option<&Connection>,
    ) -> Result<Arc<Registry>, OperationError> {
        let clients = self.get_connection_clients(connection).await?;
        let aws = self.engine.aws.as_ref();
        clients.registry.get_or_init(|| Registry::new(&clients.access, aws).map(Arc::new)).clone()
    }

    /// Memoized per Connection and chart.
    pub async fn fetch_chart_archive(&self, namespace: &Name, chart: &Chart) -> ArchiveResult {
        let connection = self.find_chart_connection(namespace, &chart.registry_url, &chart.name);
        let key = compute_fingerprint(&(connection.map(get_connection_id), chart));
        let cell = self.archives.lock().unwrap().entry(key).or_default().clone();
        cell.get_or_init(async || {
            self.get_registry(connection).await?.fetch_chart_archive(chart).await
        })
        .await
        .clone()
    }

    pub async fn get_argocd(&self, connection: &Connection) -> Result<Arc<ArgoCd>, OperationError> {
        let clients = self.get_connection_clients(Some(connection)).await?;
        clients.argocd.get_or_init(|| ArgoCd::new(&clients.access).map(Arc::new)).clone()
    }

    pub async fn get_argocd_for_app(
        &self,
        environment: &EnvName,
        update: &AppUpdate,
    ) -> Result<Arc<ArgoCd>, OperationError> {
        self.get_argocd(
            self.find_argocd_connection(&environment.namespace, update.server.as_ref())?,
        )
        .await
    }

    pub async fn get_application(
        &self,
        environment: &EnvName,
        update: &AppUpdate,
        refresh: Refresh,
    ) -> Result<Application, OperationError> {
        self.get_argocd_for_app(environment, update)
            .await?
            .get_application(&update.get_app_name(environment), refresh)
            .await
    }

    async fn get_connection_clients(
        &self,
        connection: Option<&Connection>,
    ) -> Result<Arc<ConnectionClients>, OperationError> {
        let (fingerprint, access) = match connection {
            Some(c) => self
                .load_access(c)
                .await
                .map_err(|error| error.with_context(get_connection_id(c)))?,
            None => Default::default(),
        };
        let mut cache = self.engine.client_cache.clients.lock().unwrap();
        let id = connection.map(get_connection_id);
        if let Some(cached) = cache.get(&id).filter(|clients| clients.fingerprint == fingerprint) {
            return Ok(cached.clone());
        }
        let clients = Arc::new(ConnectionClients {
            fingerprint,
            access,
            git: Default::default(),
            registry: Default::default(),
            argocd: Default::default(),
        });
        cache.insert(id, clients.clone());
        Ok(clients)
    }

    async fn load_access(
        &self,
        Connection { spec, .. }: &Connection,
    ) -> Result<(String, Access), OperationError> {
        let mut secrets = [None, None];
        for (value, secret_ref) in secrets.iter_mut().zip([&spec.auth_secret, &spec.cert_secret]) {
            if let Some(secret_ref) = secret_ref {
                *value = Some(self.engine.secrets.read(secret_ref).await?);
            }
        }
        let [auth, cert] =
            secrets.each_ref().map(|secret| secret.as_ref().map(|s| s.expose_secret()));
        let access = Access {
            url: Some(spec.url.clone()),
            provider: spec.provider,
            credential: secrets[0].as_ref().map(Credential::parse).transpose()?.unwrap_or_default(),
            ca_pem: cert.map(str::to_owned),
        };
        Ok((compute_fingerprint(&(spec, auth, cert)), access))
    }
}
