//! Blobs, downloaded and verified by oci-client.

use std::io::Cursor;

use bytes::Bytes;
use http::{Method, StatusCode};
use oci_client::{
    Client, Reference, RegistryOperation,
    client::{Certificate, CertificateEncoding, ClientConfig, ClientProtocol},
    errors::OciDistributionError,
    manifest::OciDescriptor,
    secrets::RegistryAuth,
};
use tokio::{sync::Mutex, time::timeout};

use super::{OciRepository, check_response_status, login::Login};
use crate::{
    clients::http::{
        CONNECT_TIMEOUT, REQUEST_TIMEOUT, USER_AGENT, build_size_limit_error,
        convert_transport_error,
    },
    model::{Digest, OperationError},
};

/// An oci-client caches its first login, so it is replaced when the login changes.
#[derive(Default)]
pub(super) struct BlobClient(Mutex<Option<(Option<Login>, Client)>>);

impl OciRepository<'_> {
    /// Returns `None` if the blob does not exist. `description` names the blob in errors.
    pub(super) async fn fetch_blob(
        &self,
        descriptor: &OciDescriptor,
        limit: usize,
        description: &str,
    ) -> Result<Option<Bytes>, OperationError> {
        let size = usize::try_from(descriptor.size).ok().filter(|size| *size <= limit);
        let size = size.ok_or_else(|| build_size_limit_error(description, limit))?;
        let digest: Digest = (descriptor.digest.parse())
            .map_err(|_| OperationError::terminal(format!("{description} has no valid digest")))?;
        // oci-client reads error bodies without a limit and drops their headers, so a HEAD request
        // goes first and renews the login. A redirect to storage may be signed for GET only.
        let head_response =
            self.send_request(Method::HEAD, &self.build_url("blobs", digest.as_str())).await?;
        match head_response.status() {
            StatusCode::NOT_FOUND => return Ok(None),
            _ if head_response.url().origin() != self.base_url.origin() => {}
            _ => drop(check_response_status(head_response).await?),
        }
        let build_timeout_error =
            |_| OperationError::transient(format!("downloading {description} timed out"));
        timeout(REQUEST_TIMEOUT, self.pull_blob(&digest, size, description))
            .await
            .map_err(build_timeout_error)?
            .map(Some)
    }

    async fn pull_blob(
        &self,
        digest: &Digest,
        size: usize,
        description: &str,
    ) -> Result<Bytes, OperationError> {
        let host = self.base_url.authority();
        let path = self.repo.get_path();
        let reference = Reference::with_digest(host.into(), path.into(), digest.to_string());
        let client = self.get_blob_client(&reference).await?;
        // A full buffer fails the write, so at most `size` bytes are read. Passing only the
        // digest prevents oci-client from requesting the URLs that a descriptor may list.
        let mut blob = vec![0; size];
        let mut buffer = Cursor::new(blob.as_mut_slice());
        let result = client.pull_blob(&reference, digest.as_str(), &mut buffer).await;
        let is_complete = buffer.position() == size as u64;
        match result {
            Ok(()) if is_complete => Ok(blob.into()),
            Ok(())
            | Err(OciDistributionError::DigestError(_) | OciDistributionError::IoError(_)) => {
                Err(OperationError::transient(format!(
                    "{description} does not match its digest and size"
                )))
            }
            Err(OciDistributionError::RequestError(error)) => Err(convert_transport_error(error)),
            Err(_) => Err(OperationError::transient(format!(
                "failed to download {description} ({digest}) from the registry"
            ))),
        }
    }

    async fn get_blob_client(&self, reference: &Reference) -> Result<Client, OperationError> {
        let login = self.registry.logins.get_login(self.repo).await?;
        let mut cached = self.blobs.0.lock().await;
        if let Some((_, client)) =
            cached.as_ref().filter(|(cached_login, _)| *cached_login == login)
        {
            return Ok(client.clone());
        }
        let ca_certificates = self.registry.access.ca_pem.iter().map(|pem| Certificate {
            encoding: CertificateEncoding::Pem,
            data: pem.clone().into_bytes(),
        });
        let is_plain_http = self.base_url.scheme() == "http";
        let config = ClientConfig {
            protocol: if is_plain_http { ClientProtocol::Http } else { ClientProtocol::Https },
            extra_root_certificates: ca_certificates.collect(),
            connect_timeout: Some(CONNECT_TIMEOUT),
            user_agent: USER_AGENT,
            ..ClientConfig::default()
        };
        let convert_error = |error| match error {
            OciDistributionError::RequestError(error) => convert_transport_error(error),
            _ => OperationError::transient("the registry rejected the login for a blob download"),
        };
        let client = Client::try_from(config).map_err(convert_error)?;
        if let Some(login) = &login {
            let auth = match login {
                Login::Basic { user, password } => {
                    RegistryAuth::Basic(user.to_string(), password.to_string())
                }
                Login::Bearer(token) => RegistryAuth::Bearer(token.to_string()),
            };
            client.auth(reference, &auth, RegistryOperation::Pull).await.map_err(convert_error)?;
        }
        *cached = Some((login, client.clone()));
        Ok(client)
    }
}
