//! A repository's tags, manifests and blobs, and builders for image and chart manifests.

use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use jiff::Timestamp;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

const INDEX: &str = "application/vnd.oci.image.index.v1+json";
const IMAGE: &str = "application/vnd.oci.image.manifest.v1+json";
pub const SCHEMA_1: &str = "application/vnd.docker.distribution.manifest.v1+prettyjws";
const IMAGE_CONFIG: &str = "application/vnd.oci.image.config.v1+json";
const CHART_CONFIG: &str = "application/vnd.cncf.helm.config.v1+json";
const CHART_LAYER: &str = "application/vnd.cncf.helm.chart.content.v1.tar+gzip";
/// 2026-01-01. Default build times start here, one second apart.
const FIRST_BUILD_TIME: i64 = 1_767_225_600;

/// An image to publish. Several platforms, or an attestation, make it an index.
#[derive(Debug, Clone)]
pub struct Build {
    pub platforms: Vec<&'static str>,
    /// `None` means later than every previous default build.
    pub built_at: Option<Timestamp>,
    pub attested: bool,
}

impl Default for Build {
    fn default() -> Self {
        Self::with_platforms(&["linux/amd64"])
    }
}

impl Build {
    pub fn with_platforms(platforms: &[&'static str]) -> Self {
        Self { platforms: platforms.to_vec(), built_at: None, attested: false }
    }

    /// `time` is in RFC 3339.
    pub fn with_time(time: &str) -> Self {
        Self { built_at: Some(time.parse().unwrap()), ..Self::default() }
    }

    pub fn with_attestation(self) -> Self {
        Self { attested: true, ..self }
    }
}

pub(super) struct Manifest {
    pub media_type: &'static str,
    pub body: Bytes,
}

#[derive(Default)]
pub(super) struct Repository {
    pub tags: HashMap<String, String>,
    /// In push order: some hosted registries do not sort tags, despite the specification.
    pub listed_tags: Vec<String>,
    pub hidden_tags: HashSet<String>,
    pub manifests: HashMap<String, Manifest>,
    pub blobs: HashMap<String, Bytes>,
}

impl Repository {
    pub fn set_tag(&mut self, tag: &str, digest: &str) {
        if self.tags.insert(tag.to_owned(), digest.to_owned()).is_none() {
            self.listed_tags.push(tag.to_owned());
        }
    }

    pub fn add_build(&mut self, build: &Build, serial: i64) -> String {
        let built_at =
            build.built_at.unwrap_or(Timestamp::from_second(FIRST_BUILD_TIME + serial).unwrap());
        let mut children: Vec<Value> = build
            .platforms
            .iter()
            .map(|name| self.add_image(name, Some(built_at), serial))
            .collect();
        if build.attested {
            let mut attestation = self.add_image("unknown/unknown", None, serial);
            attestation["annotations"] = json!({
                "vnd.docker.reference.type": "attestation-manifest",
                "vnd.docker.reference.digest": children[0]["digest"],
            });
            children.insert(0, attestation);
        }
        let root = match children.len() {
            1 => children.remove(0),
            _ => self.add_manifest(INDEX, json!({"manifests": children})),
        };
        root["digest"].as_str().unwrap().to_owned()
    }

    pub fn add_chart(&mut self, version: &str, archive: Bytes) -> String {
        let config = self.add_blob(CHART_CONFIG, json!({"version": version}).to_string().into());
        let layer = self.add_blob(CHART_LAYER, archive);
        let manifest = self.add_manifest(IMAGE, json!({"config": config, "layers": [layer]}));
        manifest["digest"].as_str().unwrap().to_owned()
    }

    /// The digest of a signed schema 1 manifest covers its payload, and not the signatures.
    pub fn add_schema_1(&mut self, tag: &str) -> String {
        let mut manifest = json!({"schemaVersion": 1, "tag": tag, "fsLayers": [], "history": []});
        let (digest, _) = build_descriptor(SCHEMA_1, manifest.to_string().as_bytes());
        manifest["signatures"] = json!([{"signature": "c2lnbmF0dXJl"}]);
        let body = Bytes::from(manifest.to_string());
        self.manifests.insert(digest.clone(), Manifest { media_type: SCHEMA_1, body });
        digest
    }

    fn add_image(&mut self, platform: &str, built_at: Option<Timestamp>, serial: i64) -> Value {
        let fields = ["os", "architecture", "variant"].into_iter().zip(platform.split('/'));
        let platform: Value = fields.collect();
        let mut config = platform.clone();
        config["created"] = json!(built_at);
        config["config"] = json!({"Labels": {"build": serial.to_string()}});
        config["rootfs"] = json!({"type": "layers", "diff_ids": []});
        let config = self.add_blob(IMAGE_CONFIG, config.to_string().into());
        let mut descriptor = self.add_manifest(IMAGE, json!({"config": config, "layers": []}));
        descriptor["platform"] = platform;
        descriptor
    }

    fn add_manifest(&mut self, media_type: &'static str, mut manifest: Value) -> Value {
        manifest["schemaVersion"] = json!(2);
        manifest["mediaType"] = json!(media_type);
        let body = Bytes::from(manifest.to_string());
        let (digest, descriptor) = build_descriptor(media_type, &body);
        self.manifests.insert(digest, Manifest { media_type, body });
        descriptor
    }

    fn add_blob(&mut self, media_type: &str, body: Bytes) -> Value {
        let (digest, descriptor) = build_descriptor(media_type, &body);
        self.blobs.insert(digest, body);
        descriptor
    }
}

fn build_descriptor(media_type: &str, body: &[u8]) -> (String, Value) {
    let digest = format!("sha256:{}", hex::encode(Sha256::digest(body)));
    let descriptor = json!({"mediaType": media_type, "digest": digest, "size": body.len()});
    (digest, descriptor)
}
