//! Image metadata of a repository, stored permanently as an append-only log of small batches.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use crate::{
    domain::selection::InspectedTags,
    engine::Engine,
    model::{Digest, ObservedImage, SourceId},
    store::{Key, Lease, Range, Record, StoreError, Tx, generate_id},
};

const BATCHES_PER_PAGE: usize = 1000;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct CatalogBatch {
    source: SourceId,
    position: u64,
    /// Distinguishes the batches of Connections that are read concurrently.
    id: String,
    /// Invalidates all earlier tag-to-digest mappings. Metadata by digest remains valid.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    #[serde(rename = "forgetsTags")]
    clears_tags: bool,
    tags: BTreeMap<String, ObservedImage>,
}

fn build_partition_key(source: &SourceId) -> String {
    format!("images#{source}")
}

impl Record for CatalogBatch {
    fn get_key(&self) -> Key<Self> {
        Key::new(build_partition_key(&self.source), format!("{:012}#{}", self.position, self.id))
    }
}

pub(super) struct ImageCatalog {
    /// Every inspected tag, as of its last inspection.
    pub tags: InspectedTags,
    images: HashMap<Digest, ObservedImage>,
    unsaved: CatalogBatch,
    has_cleared_tags: bool,
}

impl ImageCatalog {
    pub async fn load(engine: &Engine, source: SourceId) -> Result<Self, StoreError> {
        let range = Range::<CatalogBatch>::new(build_partition_key(&source), "");
        let mut tags = InspectedTags::new();
        let mut images = HashMap::new();
        let mut position = 0;
        let mut cursor = None;
        loop {
            let page = engine.store.query_page(&range, cursor.as_deref(), BATCHES_PER_PAGE).await?;
            for batch in page.items.into_iter().map(|stored| stored.value) {
                position = batch.position + 1;
                if batch.clears_tags {
                    tags.clear();
                }
                for (tag, image) in batch.tags {
                    let first_observed: &ObservedImage =
                        images.entry(image.digest.clone()).or_insert(image);
                    tags.insert(tag, Some(first_observed.clone()));
                }
            }
            cursor = page.next;
            if cursor.is_none() {
                let id = generate_id();
                let clears_tags = false;
                let unsaved =
                    CatalogBatch { source, position, id, clears_tags, tags: BTreeMap::new() };
                return Ok(Self { tags, images, unsaved, has_cleared_tags: false });
            }
        }
    }

    pub fn get_image(&self, digest: &Digest) -> Option<&ObservedImage> {
        self.images.get(digest)
    }

    /// Returns whether the entry changed. A tag without a manifest is not persisted, because the
    /// manifest may be pushed later.
    pub fn record_tag(&mut self, tag: &str, image: Option<ObservedImage>) -> bool {
        let previous = self.tags.insert(tag.to_owned(), image.clone()).flatten();
        let Some(image) = image.filter(|image| previous.as_ref() != Some(image)) else {
            return false;
        };
        self.images.entry(image.digest.clone()).or_insert_with(|| image.clone());
        self.unsaved.tags.insert(tag.to_owned(), image);
        true
    }

    /// Takes effect once per load, regardless of how many subscribers request it.
    pub fn clear_tags(&mut self) {
        if !std::mem::replace(&mut self.has_cleared_tags, true) {
            self.tags.clear();
            self.unsaved.clears_tags = true;
        }
    }

    pub async fn save(&mut self, engine: &Engine, lease: &Lease) -> Result<(), StoreError> {
        if self.unsaved.tags.is_empty() {
            return Ok(());
        }
        let mut tx = Tx::default();
        tx.put(&self.unsaved);
        engine.commit(Some(lease), tx).await?;
        self.unsaved.position += 1;
        self.unsaved.clears_tags = false;
        self.unsaved.tags.clear();
        Ok(())
    }
}
