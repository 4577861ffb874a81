//! Checks Connections, Receivers, Notifiers and Freezes. Only admins receive these findings.

use futures::future::join_all;
use secrecy::{ExposeSecret, SecretString};
use url::Url;

use super::{Doctor, build_failure_finding};
use crate::{
    domain::coverage,
    engine::commands::error::CommandError,
    model::{
        Connection, Delivery, Finding, FindingStatus::*, Kind, Name, Notifier, OperationError,
        Receiver, Resource, SecretRef, Service, SharedMetadata,
    },
    store::keys,
};

const DELIVERY_SEARCH_LIMIT: usize = 500;
const SECRET_REMEDY: &str = "store the secret, or correct the name that the resource gives for it";

impl Doctor<'_> {
    /// Checks the resources in `namespace` and the shared ones, or all if `namespace` is `None`.
    pub(super) async fn check_shared_resources(
        &self,
        namespace: Option<&Name>,
    ) -> Result<Vec<Finding>, CommandError> {
        let store = &self.context.engine.store;
        let settings = &self.context.settings;
        let is_in_scope = |metadata: &SharedMetadata| {
            metadata
                .namespace
                .as_ref()
                .zip(namespace)
                .is_none_or(|(actual, requested)| actual == requested)
        };
        let resources = store.query_all(&keys::resource_range(Kind::Receiver, None)).await?;
        let deliveries = store.query_first(&keys::delivery_range(), DELIVERY_SEARCH_LIMIT).await?;

        let connections = settings.connections.iter().filter(|c| is_in_scope(&c.metadata));
        let connections: Vec<_> = connections.map(|c| self.check_connection(c)).collect();
        let receivers = resources.iter().filter_map(|resource| match resource {
            Resource::Receiver(r) if is_in_scope(&r.metadata) => {
                Some(self.check_receiver(r, &deliveries))
            }
            _ => None,
        });
        let receivers: Vec<_> = receivers.collect();
        let notifiers = settings.notifiers.iter().filter(|n| is_in_scope(&n.metadata));
        let environments = store.query_all(&keys::resource_range(Kind::Environment, None)).await?;
        let environments = coverage::list_environments(&environments);
        let now = self.context.engine.now();
        let freezes = settings.rules.freezes.iter().filter(|f| is_in_scope(&f.metadata));
        let coverage_findings: Vec<_> = (notifiers.clone())
            .filter_map(|notifier| coverage::check_notifier(notifier, &environments))
            .chain(freezes.map(|freeze| coverage::check_freeze(freeze, &environments, now)))
            .collect();
        let notifiers: Vec<_> = notifiers.map(|n| self.check_notifier(n)).collect();
        let (connections, receivers, notifiers) =
            tokio::join!(join_all(connections), join_all(receivers), join_all(notifiers));
        Ok([connections, receivers.concat(), notifiers, coverage_findings].concat())
    }

    /// Git and registry logins need a repository, so they are tested with each environment instead.
    async fn check_connection(&self, connection: &Connection) -> Finding {
        const VALID_SETTINGS_DETAIL: &str =
            "they are usable; the login is tried with each environment";
        let id = connection.metadata.to_resource_id(Kind::Connection);
        let clients = &self.clients;
        let probe = self.run_with_deadline(async {
            match connection.spec.service {
                Service::Git => drop(clients.get_git_host(Some(connection)).await?),
                Service::Image | Service::Helm => {
                    drop(clients.get_registry(Some(connection)).await?)
                }
                Service::ArgoCd => {
                    let application_count =
                        clients.get_argocd(connection).await?.list_applications().await?.len();
                    return Ok(format!(
                        "Argo CD answers; applications that it shows: {application_count}"
                    ));
                }
            }
            Ok(VALID_SETTINGS_DETAIL.to_owned())
        });
        let check = if connection.spec.service == Service::ArgoCd { "login" } else { "settings" };
        match probe.await {
            Ok(detail) => Finding::new(id, check, Passed, detail),
            Err(error) => build_failure_finding(
                id,
                check,
                error,
                "correct its url, or the secret that it names",
            ),
        }
    }

    async fn check_receiver(&self, receiver: &Receiver, deliveries: &[Delivery]) -> Vec<Finding> {
        let id = receiver.metadata.to_resource_id(Kind::Receiver);
        let secret = &receiver.spec.secret;
        // This process can read only secrets valid for a Connection. On AWS, that excludes the
        // secrets of Receivers.
        let secret = match self.context.engine.secrets.validate_secret_ref(secret, Kind::Connection)
        {
            Some(_) => {
                let detail = "not checked: only the webhook function may read it";
                Finding::new(&id, "secret", Noted, detail)
            }
            None => match self.read_secret(secret).await {
                Ok(_) => Finding::new(&id, "secret", Passed, "it can be read"),
                Err(error) => build_failure_finding(&id, "secret", error, SECRET_REMEDY),
            },
        };
        let name = receiver.metadata.name.as_str();
        let delivery = match deliveries.iter().find(|delivery| delivery.receiver == name) {
            Some(Delivery { received_at, event, .. }) => {
                let detail = format!("an authentic one came at {received_at:.0}: {event}");
                Finding::new(&id, "delivery", Passed, detail)
            }
            None => Finding::new(&id, "delivery", Noted, "no authentic one came lately")
                .with_remedy(format!("point the sender at /hooks/{name}, with the same secret")),
        };
        vec![secret, delivery]
    }

    async fn check_notifier(&self, Notifier { metadata, spec }: &Notifier) -> Finding {
        let probe = async {
            if let Some(secret_ref) = &spec.url_secret {
                let url = Url::parse(self.read_secret(secret_ref).await?.expose_secret());
                url.map_err(|_| {
                    OperationError::terminal("urlSecret does not contain a valid URL")
                })?;
            }
            if let Some(secret_ref) = &spec.signing_secret {
                self.read_secret(secret_ref).await?;
            }
            Ok::<_, OperationError>(())
        };
        let id = metadata.to_resource_id(Kind::Notifier);
        match probe.await {
            Ok(()) => Finding::new(id, "secret", Passed, "it can be read; nothing was sent"),
            Err(error) => build_failure_finding(id, "secret", error, SECRET_REMEDY),
        }
    }

    async fn read_secret(&self, secret_ref: &SecretRef) -> Result<SecretString, OperationError> {
        let value = self.run_with_deadline(self.context.engine.secrets.read(secret_ref)).await?;
        match value.expose_secret().is_empty() {
            true => Err(OperationError::terminal("the secret is empty")),
            false => Ok(value),
        }
    }
}
