//! The dashboard: pages rendered from the responses to the same commands that the CLI sends.
//!
//! It has no decision logic: a dry run determines whether a promotion is allowed.

mod context;
mod graph;
mod guard;
mod pages;
mod pipelines;
mod render;

use std::{net::Ipv4Addr, sync::Arc};

use anyhow::Context;
use axum::{Router, extract::DefaultBodyLimit, middleware, routing::get};
use tokio::net::TcpListener;

pub use self::context::Dashboard;
use self::pages::{action, approvals, environment, fleet, logs, promotion};
use crate::api_client::ApiClient;

const MAX_FORM_BYTES: usize = 16 << 10;

impl Dashboard {
    pub fn into_router(self) -> Router {
        let dashboard = Arc::new(self);
        Router::new()
            .route("/", get(fleet::show_fleet))
            .route("/pipelines/{namespace}/{name}", get(fleet::show_pipeline))
            .route("/environments/{namespace}/{name}", get(environment::show_environment))
            .route(
                "/environments/{namespace}/{name}/{action}",
                get(action::show_preview).post(action::confirm_action),
            )
            .route("/promotions/{namespace}/{name}", get(promotion::show_promotion))
            .route("/approvals", get(approvals::show_approvals))
            .route("/audit", get(logs::show_audit_log))
            .route("/deliveries", get(logs::show_deliveries))
            .fallback(pages::render_not_found)
            .layer(DefaultBodyLimit::max(MAX_FORM_BYTES))
            .layer(middleware::from_fn_with_state(dashboard.clone(), guard::authorize_request))
            // Assets contain no user data, and the page for unauthenticated requests needs them.
            .route("/assets/{name}", get(render::serve_asset))
            .layer(middleware::map_response_with_state(
                dashboard.clone(),
                render::finalize_response,
            ))
            .with_state(dashboard)
    }
}

/// Serves the dashboard on loopback until the process ends. `on_listening` gets the launch URL.
pub async fn run(
    client: ApiClient,
    installation: &str,
    port: u16,
    on_listening: impl FnOnce(&str) -> std::io::Result<()>,
) -> anyhow::Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
        .await
        .with_context(|| format!("could not listen on port {port}; choose another with --port"))?;
    let dashboard = Dashboard::new(client, installation, listener.local_addr()?);
    on_listening(&dashboard.get_launch_url())?;
    Ok(axum::serve(listener, dashboard.into_router()).await?)
}
