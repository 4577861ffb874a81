//! Indexes Connections so that a lookup does not scan all of them.

use std::collections::HashMap;

use crate::{
    domain::connections,
    model::{Connection, Name, OperationError, Resource, Service},
};

/// A namespace that may use a Connection (`None` for all), and the Connection's URL prefix
/// (`None` for Argo CD, which is not selected by prefix).
type IndexKey<'a> = (Option<&'a Name>, Option<&'a str>);

pub(super) struct ConnectionIndex<'a>(HashMap<IndexKey<'a>, Vec<&'a Connection>>);

impl<'a> ConnectionIndex<'a> {
    pub fn new(resources: &[&'a Resource]) -> Self {
        let mut index: HashMap<_, Vec<_>> = HashMap::new();
        for resource in resources {
            let Resource::Connection(connection) = resource else { continue };
            let spec = &connection.spec;
            let prefix = (spec.service != Service::ArgoCd).then(|| spec.url.canonical());
            let mut namespaces: Vec<_> = match (&connection.metadata.namespace, &spec.namespaces) {
                (None, Some(allowed)) => allowed.iter().map(Some).collect(),
                (namespace, _) => vec![namespace.as_ref()],
            };
            namespaces.sort();
            namespaces.dedup();
            for namespace in namespaces {
                index.entry((namespace, prefix)).or_default().push(connection);
            }
        }
        Self(index)
    }

    fn list_candidates(&self, namespace: &Name, prefix: Option<&str>) -> Vec<Connection> {
        let buckets = [Some(namespace), None].map(|namespace| self.0.get(&(namespace, prefix)));
        buckets.into_iter().flatten().flatten().map(|&connection| connection.clone()).collect()
    }

    pub fn find_git_connection(&self, namespace: &Name, repo_url: &str) -> Option<Connection> {
        let prefix_lengths =
            repo_url.match_indices('/').map(|(length, _)| length).chain([repo_url.len()]);
        let candidates: Vec<_> = prefix_lengths
            .flat_map(|length| self.list_candidates(namespace, Some(&repo_url[..length])))
            .collect();
        connections::find_connection(&candidates, namespace, Service::Git, repo_url).cloned()
    }

    pub fn find_argocd_connection(
        &self,
        namespace: &Name,
        server: Option<&Name>,
    ) -> Result<Connection, OperationError> {
        connections::find_argocd_connection(
            &self.list_candidates(namespace, None),
            namespace,
            server,
        )
        .cloned()
    }
}
