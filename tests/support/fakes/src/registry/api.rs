//! The pull endpoints of the distribution API, and a token service.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use axum::{
    Json, extract,
    http::{HeaderMap, Method, StatusCode, Uri, header},
    response::{IntoResponse, Redirect, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;

use super::{Auth, State, content::SCHEMA_1};

type Query = HashMap<String, String>;

pub(super) async fn handle_request(
    extract::State(state): extract::State<Arc<Mutex<State>>>,
    extract::Query(query): extract::Query<Query>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
) -> Response {
    let mut state = state.lock().unwrap();
    let header = |name| headers.get(name).map_or_default(|value| value.to_str().unwrap());
    let authorization = header(header::AUTHORIZATION);
    if uri.path() == "/token" {
        return state.issue_token(authorization, &query);
    }
    let path = uri.path().strip_prefix("/v2/").unwrap_or_default();
    let parts: Vec<&str> = path.rsplitn(3, '/').collect();
    let [reference, kind, name] = parts[..] else {
        return state.build_challenge("", authorization).unwrap_or(Json(json!({})).into_response());
    };
    if let Some(challenge) = state.build_challenge(name, authorization) {
        return challenge;
    }
    if !state.repositories.contains_key(name) {
        return build_error_response(
            StatusCode::NOT_FOUND,
            "NAME_UNKNOWN",
            "repository name not known",
        );
    }
    match kind {
        "tags" => state.list_tags(name, &query),
        "manifests" => state.get_manifest(name, reference, &method, header(header::ACCEPT)),
        _ => match (&state.blob_base, state.repositories[name].blobs.get(reference)) {
            (_, None) => build_error_response(
                StatusCode::NOT_FOUND,
                "BLOB_UNKNOWN",
                "blob unknown to registry",
            ),
            (Some(base), _) => Redirect::temporary(&format!("{base}{uri}")).into_response(),
            (None, Some(blob)) => blob.clone().into_response(),
        },
    }
}

impl State {
    fn build_challenge(&self, name: &str, authorization: &str) -> Option<Response> {
        let scope = format!("repository:{name}:pull");
        let challenge = match self.auth {
            Auth::Open => return None,
            Auth::Basic(user, password) if authorization == encode_basic_auth(user, password) => {
                return None;
            }
            Auth::Basic(..) => r#"Basic realm="registry""#.to_owned(),
            _ if self.tokens.contains(&(authorization.to_owned(), scope.clone())) => return None,
            _ => format!(r#"Bearer realm="{}/token",service="fake",scope="{scope}""#, self.url),
        };
        Some(
            ([(header::WWW_AUTHENTICATE, challenge)], build_unauthorized_response())
                .into_response(),
        )
    }

    fn issue_token(&mut self, authorization: &str, query: &Query) -> Response {
        let is_wrong_user = matches!(self.auth, Auth::Bearer(user, password) if authorization != encode_basic_auth(user, password));
        if is_wrong_user || query.get("service").is_none_or(|service| service != "fake") {
            return build_unauthorized_response();
        }
        self.issued_token_count += 1;
        let token = format!("token-{}", self.issued_token_count);
        let scope = query.get("scope").cloned().unwrap_or_default();
        self.tokens.insert((format!("Bearer {token}"), scope));
        Json(match self.token_lifetime_seconds {
            Some(seconds) => json!({"access_token": token, "expires_in": seconds}),
            None => json!({"token": token}),
        })
        .into_response()
    }

    /// Matches ECR: `n` over 1,000 is rejected, `last` is opaque, and the type is `text/plain`.
    fn list_tags(&self, name: &str, query: &Query) -> Response {
        let requested_count = query.get("n").map_or(100, |n| n.parse().unwrap());
        if requested_count > 1000 {
            return build_error_response(
                StatusCode::METHOD_NOT_ALLOWED,
                "UNSUPPORTED",
                "n is over 1000",
            );
        }
        let repository = &self.repositories[name];
        let start =
            query.get("last").map_or_default(|last| last["cursor".len()..].parse().unwrap());
        let end = start + self.page_size.min(requested_count);
        let page = repository.listed_tags.iter().take(end).skip(start);
        let tags: Vec<_> = page.filter(|tag| !repository.hidden_tags.contains(*tag)).collect();
        let body = json!({"name": name, "tags": (!tags.is_empty()).then_some(tags)}).to_string();
        let link = (end < repository.listed_tags.len()).then(|| {
            let url = format!(
                "{}/v2/{name}/tags/list?last=cursor{end}&n={requested_count}",
                self.link_base
            );
            [(header::LINK, format!(r#"<{url}>; rel="next""#))]
        });
        (link, body).into_response()
    }

    fn get_manifest(
        &mut self,
        name: &str,
        reference: &str,
        method: &Method,
        accept: &str,
    ) -> Response {
        let repository = &self.repositories[name];
        let digest = repository.tags.get(reference).map_or(reference, String::as_str);
        let stored_manifest = repository.manifests.get(digest);
        let Some(manifest) = stored_manifest.filter(|manifest| {
            manifest.media_type == SCHEMA_1 || accept.contains(manifest.media_type)
        }) else {
            return build_error_response(
                StatusCode::NOT_FOUND,
                "MANIFEST_UNKNOWN",
                "manifest unknown",
            );
        };
        if method == Method::GET {
            if self.pull_limit.is_some_and(|limit| self.pull_count >= limit) {
                let response = build_error_response(
                    StatusCode::TOO_MANY_REQUESTS,
                    "TOOMANYREQUESTS",
                    "pull limit reached",
                );
                return ([(header::RETRY_AFTER, "600")], response).into_response();
            }
            self.pull_count += 1;
        }
        let digest = (!self.omits_digests).then_some([("docker-content-digest", digest)]);
        (digest, [(header::CONTENT_TYPE, manifest.media_type)], manifest.body.clone())
            .into_response()
    }
}

pub(crate) fn encode_basic_auth(user: &str, password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
}

fn build_unauthorized_response() -> Response {
    build_error_response(StatusCode::UNAUTHORIZED, "UNAUTHORIZED", "authentication required")
}

fn build_error_response(status: StatusCode, code: &str, message: &str) -> Response {
    let body = json!({"errors": [{"code": code, "message": message, "detail": null}]});
    (status, Json(body)).into_response()
}
