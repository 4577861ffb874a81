//! Redacts credentials that servers and proxies echo in errors, which end up in `status.error`.

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{Extensions, HeaderMap, header::AUTHORIZATION};

use crate::model::OperationError;

/// An echoed secret may be truncated or escaped, so any substring of this length is redacted.
const MATCH_WINDOW_BYTES: usize = 12;
const REDACTION_MARKER: &str = "[hidden]";

/// Redacts one request's credential from response and error text. It has no `Debug`.
#[derive(Clone, Default)]
pub struct Redactor(Vec<Vec<u8>>);

impl Redactor {
    /// Redacts the value of `Authorization`, and the decoded password of Basic authentication.
    pub(super) fn new(request_headers: &HeaderMap) -> Self {
        let header = request_headers.get(AUTHORIZATION).map_or(&[][..], |value| value.as_bytes());
        let value = header.rsplit(|&byte| byte == b' ').next().unwrap_or_default();
        let login = header.strip_prefix(b"Basic ").and_then(|b| BASE64_STANDARD.decode(b).ok());
        let password = login.as_ref().and_then(|login| login.splitn(2, |&b| b == b':').nth(1));
        let secrets = [value].into_iter().chain(password).filter(|secret| !secret.is_empty());
        Self(secrets.map(Vec::from).collect())
    }

    /// Returns the redactor that [`send_request`](super::http::send_request) added to a response.
    pub fn from_extensions(extensions: &Extensions) -> Self {
        extensions.get().cloned().unwrap_or_default()
    }

    pub fn redact_text(&self, text: &str) -> String {
        let mut is_secret = vec![false; text.len()];
        for secret in &self.0 {
            let length = secret.len().min(MATCH_WINDOW_BYTES);
            let secret_windows: std::collections::HashSet<_> = secret.windows(length).collect();
            for (index, window) in text.as_bytes().windows(length).enumerate() {
                if secret_windows.contains(window) {
                    is_secret[index..index + length].fill(true);
                }
            }
        }
        let mut redacted = String::new();
        for (index, character) in text.char_indices() {
            match is_secret[index] {
                true if redacted.ends_with(REDACTION_MARKER) => {}
                true => redacted.push_str(REDACTION_MARKER),
                false => redacted.push(character),
            }
        }
        redacted
    }

    pub fn redact_error(&self, error: OperationError) -> OperationError {
        OperationError { message: self.redact_text(&error.message), ..error }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redacts_full_truncated_and_decoded_credentials() {
        let token = "Bearer 0123456789abcdefghij";
        // ci:pa:ss é
        let basic = "Basic Y2k6cGE6c3Mgw6k=";
        for (header, input, expected) in [
            (token, "bad 'Bearer 0123456789abcdefghij'", "bad 'Bearer [hidden]'"),
            (token, "bad token 0123456789abc…", "bad token [hidden]…"),
            (token, "bad token 0123", "bad token 0123"),
            (basic, "Y2k6cGE6c3Mgw6k= is ci:pa:ss é.", "[hidden] is ci:[hidden]."),
            ("", "no login was sent", "no login was sent"),
        ] {
            let request_headers = HeaderMap::from_iter([(AUTHORIZATION, header.parse().unwrap())]);
            assert_eq!(Redactor::new(&request_headers).redact_text(input), expected);
        }
    }
}
