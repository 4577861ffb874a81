//! The three requests of Git's smart HTTP: list refs, fetch and push.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use http::{
    StatusCode,
    header::{ACCEPT, CONTENT_TYPE, LOCATION},
};
use reqwest::{Client, RequestBuilder, Response};
use url::Url;

use super::{
    pack, wire,
    wire::{Capabilities, FetchRequest, ObjectFilter, PushReport, RefListing},
};
use crate::{
    clients::{
        git::{
            login::Login,
            object::{Object, Oid},
        },
        http::{Redactor, build_status_error, read_limited_body, send_request},
    },
    model::OperationError,
};

pub const MAX_PACK_BYTES: usize = 40 << 20;
const MAX_REFS_BYTES: usize = 16 << 20;
const MAX_REPORT_BYTES: usize = 1 << 20;

pub struct Transport {
    client: Client,
    url: Url,
    login: Login,
    /// Fetched once, and again after a failure, as the repository may have moved.
    service: Mutex<Option<Arc<Service>>>,
    /// The narrowest filter that the server has not rejected.
    narrowest_filter: Mutex<ObjectFilter>,
}

struct Service {
    /// The repository's URL after redirects.
    base_url: String,
    capabilities: Capabilities,
}

pub struct FetchResult {
    pub objects: Vec<Object>,
    /// The commits whose parents were omitted by the depth limit.
    pub shallow: HashSet<Oid>,
}

impl Transport {
    pub fn new(client: Client, url: Url, login: Login) -> Self {
        Self { client, url, login, service: Mutex::default(), narrowest_filter: Mutex::default() }
    }

    /// Lists at least the refs that start with one of `prefixes`.
    pub async fn list_refs(&self, prefixes: &[String]) -> Result<RefListing, OperationError> {
        let service = match self.get_cached_service() {
            Some(service) if service.capabilities.v2 => service,
            _ => match self.fetch_advertisement().await? {
                (service, _) if service.capabilities.v2 => service,
                (_, listing) => return Ok(listing),
            },
        };
        let request = wire::encode_list_request(prefixes);
        self.post_request(&service, "upload", request.into(), MAX_REFS_BYTES)
            .await?
            .parse(wire::parse_listing)
    }

    /// Returns `None` if one of `fetch.wants` is missing or the server does not allow fetching it.
    pub async fn fetch(
        &self,
        fetch: &FetchRequest,
        limit: usize,
    ) -> Result<Option<FetchResult>, OperationError> {
        let service = self.get_service().await?;
        let narrowest_filter = match service.capabilities.supports_filter() {
            true => *self.narrowest_filter.lock().unwrap(),
            false => ObjectFilter::Unfiltered,
        };
        let mut fetch =
            FetchRequest { filter: fetch.filter.max(narrowest_filter), ..fetch.clone() };
        loop {
            let request = wire::encode_fetch_request(&fetch, &service.capabilities);
            let response = self
                .post_request(&service, "upload", request.into(), limit)
                .await?
                .parse(wire::parse_fetch_response);
            match (response, fetch.filter.get_fallback()) {
                (Ok((pack, shallow)), _) => {
                    return Ok(Some(FetchResult { objects: pack::decode_pack(&pack)?, shallow }));
                }
                (Err(error), Some(fallback))
                    if wire::is_server_error_matching(&error, &["filter"]) =>
                {
                    *self.narrowest_filter.lock().unwrap() = fallback;
                    fetch.filter = fallback;
                }
                (Err(error), _) => {
                    let patterns = ["not our ref", "not valid", "unadvertised", "not found"];
                    return if wire::is_server_error_matching(&error, &patterns) {
                        Ok(None)
                    } else {
                        Err(error)
                    };
                }
            }
        }
    }

    /// Skips the receive-pack advertisement, which lists every ref and costs a round trip.
    pub async fn push(
        &self,
        ref_name: &str,
        old_id: Oid,
        new_id: Oid,
        pack: &[u8],
    ) -> Result<PushReport, OperationError> {
        let service = self.get_service().await?;
        let request = wire::encode_push_request(ref_name, old_id, new_id, pack);
        let response =
            self.post_request(&service, "receive", request.into(), MAX_REPORT_BYTES).await;
        // An unreadable response does not prove that nothing was written.
        let response =
            response.map_err(|error| match error.message.starts_with(RESPONSE_DESCRIPTION) {
                true => OperationError::transient(error.message),
                false => error,
            })?;
        Ok(match response.parse(|body| wire::parse_report(body, ref_name))? {
            PushReport::Rejected(reason) => {
                PushReport::Rejected(response.redactor.redact_text(&reason))
            }
            PushReport::Accepted => PushReport::Accepted,
        })
    }

    fn get_cached_service(&self) -> Option<Arc<Service>> {
        self.service.lock().unwrap().clone()
    }

    async fn get_service(&self) -> Result<Arc<Service>, OperationError> {
        match self.get_cached_service() {
            Some(service) => Ok(service),
            None => Ok(self.fetch_advertisement().await?.0),
        }
    }

    async fn fetch_advertisement(&self) -> Result<(Arc<Service>, RefListing), OperationError> {
        let repository = self.url.as_str().trim_end_matches('/');
        let url = format!("{repository}/info/refs?service=git-upload-pack");
        let response =
            self.send_request(|| self.client.get(&url).header("git-protocol", "version=2")).await?;
        let is_git = has_content_type(&response, "application/x-git-upload-pack-advertisement");
        let Some((base_url, _)) =
            response.url().as_str().rsplit_once("/info/refs").filter(|_| is_git)
        else {
            return Err(OperationError::terminal(format!(
                "{repository} did not return a Git ref advertisement; use its HTTPS clone URL"
            )));
        };
        let base_url = base_url.to_owned();
        let response = SmartHttpResponse::read(response, MAX_REFS_BYTES).await?;
        let (capabilities, listing) = response.parse(wire::parse_advertisement)?;
        let service = Arc::new(Service { base_url, capabilities });
        *self.service.lock().unwrap() = Some(service.clone());
        Ok((service, listing))
    }

    async fn post_request(
        &self,
        service: &Service,
        direction: &str,
        body: Bytes,
        limit: usize,
    ) -> Result<SmartHttpResponse, OperationError> {
        let request = || {
            let request = self
                .client
                .post(format!("{}/git-{direction}-pack", service.base_url))
                .header(CONTENT_TYPE, format!("application/x-git-{direction}-pack-request"))
                .header(ACCEPT, format!("application/x-git-{direction}-pack-result"))
                .body(body.clone());
            match service.capabilities.v2 && direction == "upload" {
                true => request.header("git-protocol", "version=2"),
                false => request,
            }
        };
        SmartHttpResponse::read(self.send_request(request).await?, limit).await
    }

    async fn send_request(
        &self,
        request: impl Fn() -> RequestBuilder,
    ) -> Result<Response, OperationError> {
        let attempt =
            async || send_request(self.login.authenticate_request(request()).await?).await;
        let mut response = attempt().await?;
        if response.status() == StatusCode::UNAUTHORIZED && self.login.renew_token().await? {
            response = attempt().await?;
        }
        if response.status().is_success() {
            return Ok(response);
        }
        Err(Redactor::from_extensions(response.extensions())
            .redact_error(self.build_http_error(response).await))
    }

    async fn build_http_error(&self, response: Response) -> OperationError {
        let url = &self.url;
        let status = response.status();
        let headers = response.headers().clone();
        if status.is_redirection() || status == StatusCode::NOT_FOUND {
            self.service.lock().unwrap().take();
        }
        let hint = match status.as_u16() {
            // Only the advertisement request follows redirects, so a retry may find the new URL.
            300..=399 if response.url().path().ends_with("-pack") => {
                return OperationError::transient(format!("{url} has moved"));
            }
            300..=399 => {
                let location = headers.get(LOCATION).and_then(|value| value.to_str().ok());
                let target = location.and_then(|location| url.join(location).ok());
                let target = target.map(|target_url| {
                    target_url.origin().ascii_serialization() + target_url.path()
                });
                let target = target.unwrap_or_default();
                let target = target.trim_end_matches("/info/refs");
                format!("it redirects to {target}, which is not followed; correct the repoURL")
            }
            401 if matches!(self.login, Login::Anonymous) => {
                "check the URL, and add a Connection with an authSecret that covers it".to_owned()
            }
            401 => "check the Connection's authSecret".to_owned(),
            404 => "check the URL, and that the Connection's credential may read it".to_owned(),
            _ if has_content_type(&response, "text/plain") => wire::to_single_line(
                &read_limited_body(response, 4096, RESPONSE_DESCRIPTION).await.unwrap_or_default(),
            ),
            403 => "check that the Connection's credential may read it and push to it".to_owned(),
            _ => String::new(),
        };
        let separator = if hint.is_empty() { "" } else { ": " };
        build_status_error(status, &headers, format!("{url} answered {status}{separator}{hint}"))
    }
}

const RESPONSE_DESCRIPTION: &str = "the Git server's response";

struct SmartHttpResponse {
    body: Bytes,
    redactor: Redactor,
}

impl SmartHttpResponse {
    async fn read(response: Response, limit: usize) -> Result<Self, OperationError> {
        let redactor = Redactor::from_extensions(response.extensions());
        Ok(Self { body: read_limited_body(response, limit, RESPONSE_DESCRIPTION).await?, redactor })
    }

    fn parse<T>(
        &self,
        parse: impl FnOnce(&[u8]) -> Result<T, OperationError>,
    ) -> Result<T, OperationError> {
        parse(&self.body).map_err(|error| self.redactor.redact_error(error))
    }
}

fn has_content_type(response: &Response, media_type: &str) -> bool {
    let value = response.headers().get(CONTENT_TYPE);
    value.is_some_and(|value| value.as_bytes().starts_with(media_type.as_bytes()))
}
