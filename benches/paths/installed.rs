//! Runs the compiled `towpath` binary.

use fakes::installation::Installation;

use crate::services::{FakeServices, HOOK_HEADERS, SECRETS};

pub fn create_cli() -> Installation {
    Installation::new(env!("CARGO_BIN_EXE_towpath"))
}

/// Starts `towpath serve` and applies the Connections and Receiver for the fake services.
pub fn start_server(services: &FakeServices) -> Installation {
    let to_variable_name = |name: &str| name.replace('/', "_").to_uppercase() + "_SECRET";
    let mut installation = create_cli();
    SECRETS
        .iter()
        .for_each(|(name, value)| installation.set_env_var(&to_variable_name(name), value));
    installation.start_server(&[]);
    installation.apply_manifests(
        &services.build_connections(|name| format!("{{env: {}}}", to_variable_name(name))),
    );
    installation
}

pub fn build_http_client() -> reqwest::Client {
    reqwest::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .tls_certs_only([])
        .build()
        .unwrap()
}

/// Returns whether the delivery was accepted.
pub async fn deliver_webhook(
    client: &reqwest::Client,
    installation: &Installation,
    body: Vec<u8>,
) -> bool {
    let request = client.post(installation.get_webhook_url("registry")).body(body);
    let request =
        HOOK_HEADERS.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    request.send().await.is_ok_and(|response| response.status() == 202)
}
