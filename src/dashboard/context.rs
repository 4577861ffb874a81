//! The state that all page handlers share.

use std::{collections::HashMap, io::Write, net::SocketAddr, path::Path, sync::Mutex};

use anyhow::Context;

use super::{guard::SessionGuard, render::Templates};
use crate::{
    api_client::ApiClient,
    model::{EnvName, StateId},
};

pub struct Dashboard {
    pub(super) client: ApiClient,
    pub(super) guard: SessionGuard,
    pub(super) templates: Templates,
    pub(super) forbidden_approvals: ForbiddenApprovals,
}

impl Dashboard {
    /// `installation` is the name shown in the page header. `address` is the listener's address.
    pub fn new(client: ApiClient, installation: &str, address: SocketAddr) -> Self {
        let guard = SessionGuard::new(address);
        let templates = Templates::new(installation);
        Self { client, guard, templates, forbidden_approvals: Default::default() }
    }

    /// The URL authenticates as the user, so it must never be logged.
    pub fn get_launch_url(&self) -> String {
        self.guard.get_launch_url()
    }

    /// Writes the launch URL to a file that only its owner can read.
    pub fn write_launch_url(&self, path: &Path) -> anyhow::Result<()> {
        let write = || {
            let mut file = tempfile::NamedTempFile::new_in(path.with_file_name("."))?;
            writeln!(file, "{}", self.get_launch_url())?;
            file.persist(path).map(drop).map_err(|error| error.error)
        };
        write().with_context(|| format!("could not write {}", path.display()))
    }
}

/// The last state that the user was forbidden to approve in each environment. A denial is audited
/// even in a dry run, so an auto-refreshing page must not repeat the request.
#[derive(Default)]
pub struct ForbiddenApprovals(pub Mutex<HashMap<EnvName, StateId>>);
