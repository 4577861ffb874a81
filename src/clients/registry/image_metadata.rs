//! An image's platforms and build time, in at most three reads: index, one image, its config.

use std::collections::BTreeMap;

use jiff::Timestamp;
use oci_client::{
    annotations::ORG_OPENCONTAINERS_IMAGE_CREATED,
    manifest::{
        IMAGE_CONFIG_MEDIA_TYPE, IMAGE_DOCKER_CONFIG_MEDIA_TYPE, ImageIndexEntry, OciImageIndex,
        OciImageManifest, OciManifest,
    },
};
use serde_json::Value;

use super::{MAX_IMAGE_CONFIG_BYTES, OciRepository};
use crate::model::{Digest, ImageMetadata, OperationError, Platform};

const BUILD_TIME_KEYS: [&str; 2] =
    [ORG_OPENCONTAINERS_IMAGE_CREATED, "org.label-schema.build-date"];
/// Exceeds the platform count of any real index, and bounds the stored metadata of an image.
const MAX_PLATFORMS: usize = 32;

impl OciRepository<'_> {
    /// Returns `None` if the manifest or a part of it is missing, as it may be pushed later. An
    /// unknown format yields no platform or time, so one unsupported tag cannot block discovery.
    pub async fn fetch_image_metadata(
        &self,
        digest: &Digest,
    ) -> Result<Option<ImageMetadata>, OperationError> {
        let Some(manifest) = self.fetch_manifest(digest.as_str()).await? else { return Ok(None) };
        match manifest.parse() {
            Some(OciManifest::ImageIndex(index)) => self.read_index_metadata(&index).await,
            Some(OciManifest::Image(image)) => self.read_manifest_metadata(&image).await,
            None => Ok(Some(ImageMetadata::default())),
        }
    }

    async fn read_index_metadata(
        &self,
        index: &OciImageIndex,
    ) -> Result<Option<ImageMetadata>, OperationError> {
        let iter_images =
            || index.manifests.iter().filter_map(|e| Some((e, get_entry_platform(e)?)));
        let mut built_at = get_annotated_build_time(index.annotations.as_ref());
        // All platforms come from one build, and Docker Hub counts a pull per manifest read.
        if let Some((first, _)) = iter_images().next().filter(|_| built_at.is_none()) {
            let Some(manifest) = self.fetch_manifest(&first.digest).await? else { return Ok(None) };
            if let Some(OciManifest::Image(image)) = manifest.parse() {
                let Some(metadata) = self.read_manifest_metadata(&image).await? else {
                    return Ok(None);
                };
                built_at = metadata.built_at;
            }
        }
        let platforms = iter_images().map(|(_, platform)| platform).take(MAX_PLATFORMS).collect();
        Ok(Some(ImageMetadata { platforms, built_at, is_schema_1: false }))
    }

    async fn read_manifest_metadata(
        &self,
        image: &OciImageManifest,
    ) -> Result<Option<ImageMetadata>, OperationError> {
        let is_within_limit =
            usize::try_from(image.config.size).is_ok_and(|size| size <= MAX_IMAGE_CONFIG_BYTES);
        let mut metadata = match image.config.media_type.as_str() {
            IMAGE_CONFIG_MEDIA_TYPE | IMAGE_DOCKER_CONFIG_MEDIA_TYPE if is_within_limit => {
                let config =
                    self.fetch_blob(&image.config, MAX_IMAGE_CONFIG_BYTES, "its config").await?;
                let Some(config) = config else { return Ok(None) };
                parse_config_metadata(&serde_json::from_slice(&config).unwrap_or_default())
            }
            _ => ImageMetadata::default(),
        };
        metadata.built_at =
            get_annotated_build_time(image.annotations.as_ref()).or(metadata.built_at);
        Ok(Some(metadata))
    }
}

fn parse_config_metadata(config: &Value) -> ImageMetadata {
    let get_string = |key| config[key].as_str();
    let parse_time = |value: &Value| value.as_str()?.parse::<Timestamp>().ok();
    // Labels are inherited from the base image, so a label is used only if later than `created`.
    let label_time =
        BUILD_TIME_KEYS.iter().find_map(|key| parse_time(&config["config"]["Labels"][key]));
    let platform = (get_string("os").zip(get_string("architecture")))
        .and_then(|(os, architecture)| parse_platform(os, architecture, get_string("variant")));
    ImageMetadata {
        platforms: Vec::from_iter(platform),
        built_at: label_time.max(parse_time(&config["created"])),
        is_schema_1: false,
    }
}

fn get_annotated_build_time(annotations: Option<&BTreeMap<String, String>>) -> Option<Timestamp> {
    BUILD_TIME_KEYS.iter().find_map(|key| annotations?.get(*key)?.parse().ok())
}

fn get_entry_platform(entry: &ImageIndexEntry) -> Option<Platform> {
    let declared = entry.platform.as_ref()?;
    parse_platform(
        &declared.os.to_string(),
        &declared.architecture.to_string(),
        declared.variant.as_deref(),
    )
}

/// `None` for an attestation, which is `unknown/unknown`.
fn parse_platform(os: &str, architecture: &str, variant: Option<&str>) -> Option<Platform> {
    let text = format!("{os}/{architecture}/{}", variant.unwrap_or_default());
    text.trim_end_matches('/').parse().ok().filter(|_| os != "unknown")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn build_time_is_later_of_label_and_config() {
        let old = "2020-01-01T00:00:00Z";
        let new = "2026-05-01T12:00:00.5+02:00";
        for (created, label, expected) in [
            (json!(new), json!(old), Some(new)),
            (json!(old), json!(new), Some(new)),
            (json!(old), json!("last Tuesday"), Some(old)),
            (json!(null), json!(7), None),
        ] {
            let labels = json!({ORG_OPENCONTAINERS_IMAGE_CREATED: label});
            let metadata =
                parse_config_metadata(&json!({"created": created, "config": {"Labels": labels}}));
            assert_eq!(metadata.built_at, expected.map(|time| time.parse().unwrap()));
        }
    }
}
