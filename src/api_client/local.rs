//! Sends commands to the `serve` process that owns a data directory.

use std::{
    fs,
    io::ErrorKind,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use async_trait::async_trait;
use jiff::SignedDuration;
use serde::{Deserialize, Serialize};

use super::Transport;
use crate::model::{CommandResponse, Request};

pub struct LocalTransport {
    directory: PathBuf,
    http: reqwest::Client,
}

impl LocalTransport {
    /// Fails immediately if `directory` has no token file from a running `serve`.
    pub fn new(directory: &Path) -> anyhow::Result<Self> {
        // Loopback needs no TLS, and loading the system's root certificates would dominate latency.
        let http = reqwest::Client::builder()
            .no_proxy()
            .tls_certs_only([])
            .timeout(EXECUTION_TIMEOUT.unsigned_abs())
            .build()?;
        let client = Self { directory: directory.to_owned(), http };
        client.read_endpoint()?;
        Ok(client)
    }

    fn format_not_running_error(&self) -> String {
        let directory = self.directory.display();
        format!(
            "no `towpath serve` is running on {directory}; start one, or give --data DIR or --stack NAME"
        )
    }

    fn read_endpoint(&self) -> anyhow::Result<ServerEndpoint> {
        match ServerEndpoint::read(&self.directory) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                bail!(self.format_not_running_error())
            }
            result => result.with_context(|| {
                format!("could not read the token file in {}", self.directory.display())
            }),
        }
    }
}

#[async_trait]
impl Transport for LocalTransport {
    /// The token file is read for each command, so a wait survives a restart of the server.
    async fn send_request(&self, request: Request) -> anyhow::Result<CommandResponse> {
        let ServerEndpoint { address, token } = self.read_endpoint()?;
        match self
            .http
            .post(format!("http://{address}/"))
            .bearer_auth(token)
            .json(&request)
            .send()
            .await
        {
            Err(error) if error.is_connect() => bail!(self.format_not_running_error()),
            response => Ok(response?.json().await?),
        }
    }
}

pub const TOKEN_FILE: &str = "token.json";
/// The address and token of the `serve` that owns a data directory. Regenerated on each start.
#[derive(Serialize, Deserialize)]
pub struct ServerEndpoint {
    pub address: SocketAddr,
    pub token: String,
}

impl ServerEndpoint {
    pub fn read(directory: &Path) -> std::io::Result<Self> {
        Ok(serde_json::from_slice(&fs::read(directory.join(TOKEN_FILE))?)?)
    }
}

/// The timeout of one task or command, equivalent to the function timeout on Lambda.
pub const EXECUTION_TIMEOUT: SignedDuration = SignedDuration::from_mins(2);
