//! Single endpoint for the emulated AWS services. Verifies each request's signature, records the
//! permissions it requires, and forwards it only if the signer's policy allows them.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, OnceLock},
};

use axum::{
    extract::State,
    http::request::Parts,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use fakes::{sigv4::SignatureClaim, sts::Keyring};
use http::StatusCode;
use jiff::Timestamp;
use serde_json::json;

use super::{
    REGION,
    iam::{Permission, Policy},
    moto::Moto,
    runtime::Function,
};

pub struct Gateway {
    pub moto: Moto,
    pub keyring: Keyring,
    /// Keyed by principal ARN.
    pub policies: Mutex<HashMap<String, Policy>>,
    pub functions: OnceLock<Vec<Arc<Function>>>,
    /// The signer and required permissions of each allowed request.
    pub calls: Mutex<Vec<(String, Vec<Permission>)>>,
    pub denials: Mutex<Vec<String>>,
}

fn build_error_response(status: StatusCode, code: &'static str, message: &str) -> Response {
    let body = json!({"__type": code, "message": message, "Message": message}).to_string();
    (status, [("x-amzn-errortype", code)], body).into_response()
}

impl Gateway {
    fn authorize_request(&self, request: &Parts, body: &[u8]) -> Result<String, String> {
        let unsigned_error = || format!("{} {} is not signed", request.method, request.uri);
        let claim = SignatureClaim::from_request(request, body).ok_or_else(unsigned_error)?;
        let signer = self.keyring.find_signer(&claim).map_err(|(_, reason)| reason)?;
        let age = claim.time.duration_until(Timestamp::now()).as_secs();
        if claim.region != REGION || age > claim.lifetime.unwrap_or(900) {
            return Err(format!(
                "{signer}: signature has wrong region {} or expired at age {age}s",
                claim.region
            ));
        }
        let permissions = Permission::from_request(&claim.service, request, body);
        let policies = self.policies.lock().unwrap();
        if let Some(permission) =
            permissions.iter().find(|permission| !policies[&signer].is_allowed(permission))
        {
            return Err(format!("{signer} is not authorized to perform {permission:?}"));
        }
        self.calls.lock().unwrap().push((signer, permissions));
        Ok(claim.service)
    }

    async fn invoke_function(&self, path: &str, event: Bytes) -> Response {
        let name = path.split('/').nth(3).unwrap();
        let Some(function) =
            self.functions.get().unwrap().iter().find(|candidate| candidate.name == name)
        else {
            return build_error_response(
                StatusCode::NOT_FOUND,
                "ResourceNotFoundException",
                "Function not found",
            );
        };
        match function.invoke(String::from_utf8_lossy(&event)).await {
            Ok(response) => response.to_string().into_response(),
            Err(function_error) => {
                ([("x-amz-function-error", "Unhandled")], function_error.to_string())
                    .into_response()
            }
        }
    }
}

pub async fn handle_request(
    State(gateway): State<Arc<Gateway>>,
    request: Parts,
    body: Bytes,
) -> Response {
    let service = match gateway.authorize_request(&request, &body) {
        Ok(service) => service,
        Err(reason) => {
            gateway.denials.lock().unwrap().push(reason.clone());
            return build_error_response(StatusCode::FORBIDDEN, "AccessDeniedException", &reason);
        }
    };
    let path = request.uri.path();
    if service == "lambda" {
        return gateway.invoke_function(path, body).await;
    }
    let get_header = |name| Some((name, request.headers.get(name)?.to_str().ok()?.to_owned()));
    let headers = ["x-amz-target", "content-type"].into_iter().filter_map(get_header).collect();
    gateway
        .moto
        .send_request(&service, request.method.clone(), path, headers, body)
        .await
        .into_response()
}
