//! `towpath serve`: the same handlers in one process, on an embedded table, a channel and a timer.

mod body;
mod data_directory;
mod routes;
mod workers;

use std::{net::SocketAddr, path::PathBuf, sync::Arc};

use anyhow::Context;
use axum::serve::ListenerExt;
use jiff::{SignedDuration, Timestamp};
use rustix::process::Signal;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::watch,
};
use tracing::info;

use self::data_directory::DataDirectory;
use crate::{
    api_client::{ApiClient, LocalTransport},
    clients::secrets::LocalSecrets,
    engine::{Engine, EngineDependencies, ScheduleIntervals},
    model::Span,
    render,
    store::embedded::EmbeddedDatabase,
};

#[derive(Debug, Clone, clap::Args)]
pub struct Options {
    /// Address to listen on for webhooks, at /hooks/<receiver>
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8787")]
    pub listen: SocketAddr,
    /// How often to poll each source and Argo CD, in case a webhook was lost
    #[arg(long, value_name = "DURATION", default_value = "5m")]
    pub poll_interval: Span,
}

/// A running server. It owns its data directory until it is stopped.
pub struct Server {
    address: SocketAddr,
    shutdown_sender: watch::Sender<()>,
    tasks: tokio::task::JoinSet<std::io::Result<()>>,
    _data_directory: DataDirectory,
}

/// Serves until SIGTERM or SIGINT.
pub async fn run(data_path: PathBuf, options: Options) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    // With SIGXFSZ handled, a write over the file size limit fails instead of killing the process.
    let _file_size_signal = signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?;
    let mut server = Server::start(data_path, options).await?;
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        // A partially running server could acknowledge webhooks and never process them.
        Some(result) = server.tasks.join_next() => {
            result??;
            anyhow::bail!("a server task exited unexpectedly");
        }
    }
    info!("stopping");
    server.stop().await;
    Ok(())
}

impl Server {
    pub async fn start(data_path: PathBuf, options: Options) -> anyhow::Result<Self> {
        let poll_interval = options.poll_interval.0;
        anyhow::ensure!(
            poll_interval >= SignedDuration::from_secs(1),
            "--poll-interval must be at least 1s, but is {poll_interval:#}"
        );
        let data_directory = DataDirectory::acquire(data_path)?;
        let database = EmbeddedDatabase::open(&data_directory.prepare_database_file()?)?;
        let store = database.create_store();
        store.check_format().await?;

        let listen = options.listen;
        let webhook_listener = TcpListener::bind(listen)
            .await
            .with_context(|| format!("could not listen on {listen}"))?;
        // Commands use a separate port, so that exposing the webhooks does not expose them.
        let command_listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = webhook_listener.local_addr()?;

        let (queue, receiver) = workers::create_channel();
        let engine = Arc::new(Engine::new(EngineDependencies {
            store,
            queue: Arc::new(queue),
            secrets: Arc::new(LocalSecrets),
            renderer: Arc::new(render::LocalRenderer::from_path_variable()),
            clock: Arc::new(Timestamp::now),
            aws: None,
        }));
        engine.recover_tasks().await?;
        let token = data_directory.publish_endpoint(command_listener.local_addr()?)?;
        let client = ApiClient::new(Arc::new(LocalTransport::new(data_directory.path())?));
        let dashboard =
            crate::dashboard::Dashboard::new(client, "local", command_listener.local_addr()?);
        let link_path = data_directory.path().join("dashboard.url");
        dashboard.write_launch_url(&link_path)?;
        info!("for the dashboard, open the link in {}", link_path.display());

        let shutdown = watch::Sender::new(());
        let mut tasks = tokio::task::JoinSet::new();
        let shutdown_signal = || {
            let mut shutdown = shutdown.subscribe();
            async move { drop(shutdown.changed().await) }
        };
        for (listener, routes) in [
            (webhook_listener, routes::build_webhook_router(engine.clone())),
            (
                command_listener,
                routes::build_command_router(engine.clone(), token).merge(dashboard.into_router()),
            ),
        ] {
            let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
            tasks.spawn(
                axum::serve(listener, routes)
                    .with_graceful_shutdown(shutdown_signal())
                    .into_future(),
            );
        }
        let intervals = ScheduleIntervals {
            tick: poll_interval.min(SignedDuration::from_mins(1)),
            poll: poll_interval,
        };
        tasks.spawn(workers::run(engine, receiver, database, intervals, shutdown_signal()));
        info!(%address, data = %data_directory.path().display(), "serving");
        Ok(Self { address, shutdown_sender: shutdown, tasks, _data_directory: data_directory })
    }

    /// The address of the webhook listener.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Waits up to 5 s for running tasks to finish. The next start resumes the rest.
    pub async fn stop(mut self) {
        self.shutdown_sender.send_replace(());
        let join_tasks = async { while self.tasks.join_next().await.is_some() {} };
        if tokio::time::timeout(std::time::Duration::from_secs(5), join_tasks).await.is_err() {
            self.tasks.shutdown().await;
        }
    }
}
