//! Short-lived values that are too large for one item.

use std::io::Read;

use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::{
    Compression,
    bufread::{GzDecoder, GzEncoder},
};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Key, Record, Store, StoreError, generate_id};
use crate::model::BlobRef;

const PART_BYTES: usize = 128 << 10;
/// Long enough to retain rendered manifests while an earlier update's pull request is open.
const BLOB_TTL: SignedDuration = SignedDuration::from_hours(30 * 24);

#[derive(Serialize, Deserialize)]
struct BlobPart {
    #[serde(rename = "blob")]
    blob_id: String,
    index: usize,
    #[serde(rename = "stored")]
    stored_at: Timestamp,
    base64: String,
}

fn part_key(blob_id: &str, index: usize) -> Key<BlobPart> {
    Key::new(format!("blob#{blob_id}"), index)
}

impl Record for BlobPart {
    fn get_key(&self) -> Key<Self> {
        part_key(&self.blob_id, self.index)
    }

    fn get_expiry(&self) -> Option<Timestamp> {
        Some(self.stored_at + BLOB_TTL)
    }
}

impl Store {
    pub async fn put_blob(
        &self,
        value: &impl Serialize,
        now: Timestamp,
    ) -> Result<BlobRef, StoreError> {
        let json = serde_json::to_vec(value).expect("records serialize");
        let mut compressed = Vec::new();
        GzEncoder::new(&json[..], Compression::fast())
            .read_to_end(&mut compressed)
            .expect("in-memory compression cannot fail");
        let blob = BlobRef { id: generate_id(), part_count: compressed.len().div_ceil(PART_BYTES) };
        for (index, bytes) in compressed.chunks(PART_BYTES).enumerate() {
            let base64 = BASE64_STANDARD.encode(bytes);
            self.put(&BlobPart { blob_id: blob.id.clone(), index, stored_at: now, base64 }).await?;
        }
        Ok(blob)
    }

    /// Returns `None` if the blob has expired.
    pub async fn get_blob<T: DeserializeOwned>(
        &self,
        blob: &BlobRef,
    ) -> Result<Option<T>, StoreError> {
        let to_unreadable_error =
            |cause: String| StoreError::Unreadable { key: blob.id.clone(), cause };
        let mut compressed = Vec::new();
        for part in
            self.get_many((0..blob.part_count).map(|index| part_key(&blob.id, index))).await?
        {
            let Some(part) = part else { return Ok(None) };
            BASE64_STANDARD
                .decode_vec(&part.base64, &mut compressed)
                .map_err(|e| to_unreadable_error(e.to_string()))?;
        }
        let json = std::io::BufReader::new(GzDecoder::new(&compressed[..]));
        serde_json::from_reader(json).map_err(|error| to_unreadable_error(error.to_string()))
    }
}
