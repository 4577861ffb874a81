//! Resolves the Connection that a namespace uses for a location.

use crate::model::{Connection, Name, OperationError, Service};

/// Returns the Connection that matches `location`, a canonical `host/path`. Namespaced Connections
/// take precedence over shared ones, and then the longest prefix wins.
pub fn find_connection<'a>(
    connections: &'a [Connection],
    namespace: &Name,
    service: Service,
    location: &str,
) -> Option<&'a Connection> {
    filter_usable(connections, namespace, service)
        .filter(|connection| connection.spec.url.contains(location))
        .max_by_key(|connection| (is_namespaced(connection), connection.spec.url.canonical().len()))
}

/// Returns the Argo CD Connection named `server`, or the only one. Namespaced Connections shadow
/// shared ones.
///
/// The error is transient, because applying a Connection resolves it.
pub fn find_argocd_connection<'a>(
    connections: &'a [Connection],
    namespace: &Name,
    server: Option<&Name>,
) -> Result<&'a Connection, OperationError> {
    let mut candidates: Vec<&Connection> = filter_usable(connections, namespace, Service::ArgoCd)
        .filter(|connection| server.is_none_or(|name| connection.metadata.name == *name))
        .collect();
    if candidates.iter().any(|connection| is_namespaced(connection)) {
        candidates.retain(|connection| is_namespaced(connection));
    }
    match (candidates.as_slice(), server) {
        ([connection], _) => Ok(connection),
        ([], Some(name)) => Err(OperationError::transient(format!(
            "namespace {namespace} can use no Argo CD Connection called {name}; \
             apply one with type: argocd, or correct `server`"
        ))),
        ([], None) => Err(OperationError::transient(format!(
            "namespace {namespace} can use no Argo CD Connection; apply one with type: argocd"
        ))),
        (ambiguous, _) => {
            let mut names: Vec<&str> = ambiguous.iter().map(|c| c.metadata.name.as_str()).collect();
            names.sort_unstable();
            Err(OperationError::transient(format!(
                "namespace {namespace} can use several Argo CD Connections; \
                 set `server` in argoCDAppUpdates to one of {}",
                names.join(", ")
            )))
        }
    }
}

fn filter_usable<'a>(
    connections: &'a [Connection],
    namespace: &Name,
    service: Service,
) -> impl Iterator<Item = &'a Connection> {
    connections.iter().filter(move |connection| {
        connection.spec.service == service
            && match (&connection.metadata.namespace, &connection.spec.namespaces) {
                (Some(owner_namespace), _) => owner_namespace == namespace,
                (None, Some(allowed_namespaces)) => allowed_namespaces.contains(namespace),
                (None, None) => true,
            }
    })
}

fn is_namespaced(connection: &Connection) -> bool {
    connection.metadata.namespace.is_some()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// `name` may start with `namespace/`.
    fn build_connection(
        name: &str,
        service: &str,
        url: &str,
        allowed_namespace: Option<&str>,
    ) -> Connection {
        let (namespace, name) = name.split_once('/').map_or((None, name), |(a, b)| (Some(a), b));
        let spec = json!({"type": service, "url": url, "namespaces": allowed_namespace.map(|entry| [entry])});
        let metadata = json!({"name": name, "namespace": namespace});
        serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
    }

    #[test]
    fn prefers_namespaced_then_longest_prefix() {
        let connections = [
            build_connection("org", "git", "git.example/acme", None),
            build_connection("host", "git", "git.example", None),
            build_connection("listed", "git", "git.example/acme/config", Some("bank")),
            build_connection("shop/own", "git", "git.example", None),
            build_connection("images", "image", "git.example/acme/config", None),
        ];
        for (namespace, location, expected) in [
            ("shop", "git.example/acme/config", Some("own")),
            ("bank", "git.example/acme/config", Some("listed")),
            ("blog", "git.example/acme/config", Some("org")),
            ("blog", "git.example/acme-labs/config", Some("host")),
            ("shop", "git.example.net/acme/config", None),
        ] {
            let actual =
                find_connection(&connections, &namespace.parse().unwrap(), Service::Git, location);
            assert_eq!(
                actual.map(|c| c.metadata.name.as_str()),
                expected,
                "{namespace} {location}"
            );
        }
    }

    #[test]
    fn selects_named_or_only_argocd_connection() {
        let connections = [
            build_connection("eu", "argocd", "https://eu.example", None),
            build_connection("us", "argocd", "https://us.example", Some("bank")),
            build_connection("shop/own", "argocd", "https://own.example", None),
        ];
        let select_name = |connections, namespace: &str, server: Option<&str>| {
            let server = server.map(|name| name.parse().unwrap());
            match find_argocd_connection(connections, &namespace.parse().unwrap(), server.as_ref())
            {
                Ok(connection) => connection.metadata.name.to_string(),
                Err(error) => Some(error).filter(OperationError::is_transient).unwrap().message,
            }
        };
        assert_eq!(select_name(&connections, "blog", None), "eu");
        assert_eq!(select_name(&connections, "shop", None), "own");
        assert_eq!(select_name(&connections, "shop", Some("eu")), "eu");
        assert!(select_name(&connections, "bank", None).ends_with("to one of eu, us"));
        assert!(
            select_name(&connections, "blog", Some("us"))
                .contains("no Argo CD Connection called us")
        );
        assert!(select_name(&[], "blog", None).ends_with("apply one with type: argocd"));
    }
}
