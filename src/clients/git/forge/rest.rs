//! The JSON APIs of Gitea and GitLab.

use http::Method;
use reqwest::Client;
use secrecy::ExposeSecret;
use serde_json::Value;

use crate::{
    clients::{
        git::{json::JsonResponse, login::Login},
        http::{Redactor, read_limited_body, send_request},
    },
    model::OperationError,
};

const MAX_RESPONSE_BYTES: usize = 16 << 20;

pub struct RestClient {
    pub service: &'static str,
    pub client: Client,
    /// The API URL that request paths are relative to.
    pub base_url: String,
    pub login: Login,
}

impl RestClient {
    pub async fn send_request(
        &self,
        method: Method,
        path: &str,
        body: Option<Value>,
    ) -> Result<JsonResponse, OperationError> {
        let request = self.client.request(method, format!("{}{path}", self.base_url));
        let request = match &self.login {
            Login::Token(token) => request.bearer_auth(token.expose_secret()),
            login => login.authenticate_request(request).await?,
        };
        let request = body.iter().fold(request, |request, body| request.json(body));
        let response = send_request(request).await?;
        let redactor = Redactor::from_extensions(response.extensions());
        let status = response.status();
        let headers = response.headers().clone();
        let description = format!("the {} response", self.service);
        let body = read_limited_body(response, MAX_RESPONSE_BYTES, &description).await?;
        Ok(JsonResponse { service: self.service, status, headers, body, redactor })
    }
}
