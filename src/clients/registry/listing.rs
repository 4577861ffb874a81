//! Lists a repository's tags. A partial list is never returned.

use std::collections::HashSet;

use http::{HeaderMap, Method, header::LINK};
use oci_client::client::TagResponse;
use serde::{Deserialize, de::IgnoredAny};
use url::Url;

use super::{MAX_TAG_PAGE_BYTES, MAX_TAG_PAGES, MAX_TAGS, OciRepository, check_response_status};
use crate::{
    clients::http::read_limited_body,
    model::{DOCKER_HUB, OperationError, is_tag},
};

/// Counts a page's tags without allocating them, as a page could hold millions of short tags.
#[derive(Deserialize)]
struct TagCount {
    tags: Option<Vec<IgnoredAny>>,
}

impl OciRepository<'_> {
    /// Returns the distinct tags in byte order. One failed page fails the listing.
    pub async fn list_tags(&self) -> Result<Vec<String>, OperationError> {
        let tags = self.read_pages().await;
        tags.map_err(|error| error.with_context(format_args!("listing the tags of {}", self.repo)))
    }

    async fn read_pages(&self) -> Result<Vec<String>, OperationError> {
        let mut first_url = self.build_url("tags", "list");
        // Docker Hub returns all tags in one page unless `n` is set. ECR rejects `n` above 1000.
        if self.repo.get_host() != DOCKER_HUB {
            first_url.set_query(Some("n=1000"));
        }
        let mut tags = Vec::new();
        let mut visited = HashSet::new();
        let mut next_url = Some(first_url);
        while let Some(url) = next_url {
            if !visited.insert(url.clone()) {
                return Err(OperationError::transient(format!(
                    "pagination loop: the Link header repeats a URL after {} pages",
                    visited.len()
                )));
            }
            let response =
                check_response_status(self.send_request(Method::GET, &url).await?).await?;
            next_url = parse_next_page_url(response.url(), response.headers())?;
            let body = read_limited_body(response, MAX_TAG_PAGE_BYTES, "a page of tags").await?;
            let build_parse_error =
                |_| OperationError::transient("the response is not a list of tags");
            let count: TagCount = serde_json::from_slice(&body).map_err(build_parse_error)?;
            if tags.len() + count.tags.unwrap_or_default().len() > MAX_TAGS
                || visited.len() > MAX_TAG_PAGES
            {
                return Err(OperationError::terminal(format!(
                    "there are more than {MAX_TAGS} tags or {MAX_TAG_PAGES} pages; delete old tags"
                )));
            }
            let page: TagResponse = serde_json::from_slice(&body).map_err(build_parse_error)?;
            tags.extend(page.tags.into_iter().filter(|tag| is_tag(tag)));
        }
        tags.sort_unstable();
        tags.dedup();
        Ok(tags)
    }
}

/// An invalid `Link` header is an error: treating it as the last page would truncate the listing.
fn parse_next_page_url(page_url: &Url, headers: &HeaderMap) -> Result<Option<Url>, OperationError> {
    let build_parse_error = || OperationError::transient("the registry's Link header is malformed");
    for header in headers.get_all(LINK) {
        let header = header.to_str().map_err(|_| build_parse_error())?;
        if !header.is_empty() && !header.contains('<') {
            return Err(build_parse_error());
        }
        for link in header.split('<').skip(1) {
            let (target, parameters) = link.split_once('>').ok_or_else(build_parse_error)?;
            let mut parameters = parameters.split([';', ',']).filter_map(|p| p.split_once('='));
            if parameters.any(|(name, value)| {
                name.trim().eq_ignore_ascii_case("rel")
                    && value.split(['"', ' ']).any(|rel| rel.eq_ignore_ascii_case("next"))
            }) {
                return page_url.join(target).map(Some).map_err(|_| build_parse_error());
            }
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_next_page_from_link_header_variants() {
        let page = "https://r.example/v2/a/tags/list".parse().unwrap();
        for (link, expected) in [
            (r#"</v2/a?last=x,y>; rel="next""#, Ok(Some("https://r.example/v2/a?last=x,y"))),
            ("<?last=x>;REL=next", Ok(Some("https://r.example/v2/a/tags/list?last=x"))),
            (r#"</1>; rel="prev", </3>; rel="next""#, Ok(Some("https://r.example/3"))),
            (r#"<https://o.example/2>; rel="next last""#, Ok(Some("https://o.example/2"))),
            (r#"</1>; rel="prev""#, Ok(None)),
            ("", Ok(None)),
            (r#"</2; rel="next""#, Err(())),
            (r#"/2; rel="next""#, Err(())),
        ] {
            let headers = HeaderMap::from_iter([(LINK, link.parse().unwrap())]);
            let next_url = parse_next_page_url(&page, &headers).map_err(drop);
            assert_eq!(next_url, expected.map(|url| url.map(|url| url.parse().unwrap())), "{link}");
        }
    }
}
