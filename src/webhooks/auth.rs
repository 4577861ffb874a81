//! Constant-time verification of a Receiver's secret.

use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::Request;

pub(super) struct Secret<'a>(&'a str);

impl<'a> Secret<'a> {
    /// Returns `None` if `value` is blank, because any request could match it.
    pub fn new(value: &'a str) -> Option<Self> {
        (!value.trim().is_empty()).then_some(Self(value))
    }

    /// Compares digests, so that timing does not reveal the secret's length.
    pub fn matches(&self, provided: Option<&str>) -> bool {
        provided.is_some_and(|provided| {
            Sha256::digest(provided)[..].ct_eq(&Sha256::digest(self.0)[..]).into()
        })
    }

    /// Whether `request` contains the secret in `Authorization: Bearer` or `?token=`.
    pub fn is_token_in(&self, request: &Request) -> bool {
        let authorization =
            request.get_header("authorization").and_then(|value| value.split_once(' '));
        let bearer = authorization.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        self.matches(bearer.map(|(_, token)| token.trim_start()))
            || self.matches(request.get_query_parameter("token").as_deref())
    }

    /// Whether `signature` is the HMAC-SHA256 of `bytes`, in hex.
    pub fn verify_signature(&self, bytes: &[u8], signature: Option<&str>) -> bool {
        let Some(Ok(signature)) = signature.map(hex::decode) else { return false };
        Hmac::<Sha256>::new_from_slice(self.0.as_bytes())
            .is_ok_and(|mac| mac.chain_update(bytes).verify_slice(&signature).is_ok())
    }
}
