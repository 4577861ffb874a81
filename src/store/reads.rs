//! Single, batch and range reads of records.

use std::collections::{HashMap, HashSet};

use aws_sdk_dynamodb::types::{AttributeValue, KeysAndAttributes};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};

use super::{
    Item, Key, Range, Record, Store, StoreError, Stored, decode_item, get_string_attribute,
    keys::Address, transaction::Backoff,
};
use crate::model::Page;

const KEYS_PER_BATCH: usize = 100;

impl Store {
    pub async fn get<T: Record>(&self, key: &Key<T>) -> Result<Option<Stored<T>>, StoreError> {
        self.get_item(&key.address).await?.as_ref().map(decode_item).transpose()
    }

    pub(super) async fn get_item(&self, address: &Address) -> Result<Option<Item>, StoreError> {
        let request = self.client.get_item().table_name(&self.table).consistent_read(true);
        Ok(request.set_key(Some(address.to_item())).send().boxed().await?.item)
    }

    /// One result for each key, in order.
    pub async fn get_many<T: Record>(
        &self,
        keys: impl IntoIterator<Item = Key<T>>,
    ) -> Result<Vec<Option<Stored<T>>>, StoreError> {
        let addresses: Vec<Address> = keys.into_iter().map(|key| key.address).collect();
        let distinct: Vec<&Address> =
            addresses.iter().collect::<HashSet<_>>().into_iter().collect();
        let batches: Vec<_> =
            distinct.chunks(KEYS_PER_BATCH).map(|batch| self.get_batch(batch)).collect();
        let items: Vec<Item> = stream::iter(batches).buffer_unordered(4).try_concat().await?;
        let items_by_address: HashMap<Address, &Item> =
            items.iter().map(|item| (Address::from_item(item), item)).collect();
        addresses
            .iter()
            .map(|address| items_by_address.get(address).copied().map(decode_item).transpose())
            .collect()
    }

    async fn get_batch(&self, addresses: &[&Address]) -> Result<Vec<Item>, StoreError> {
        let mut pending_keys: Vec<Item> =
            addresses.iter().map(|address| address.to_item()).collect();
        let mut items = Vec::new();
        let mut backoff = Backoff::default();
        loop {
            let keys =
                KeysAndAttributes::builder().set_keys(Some(pending_keys)).consistent_read(true);
            let request = self.client.batch_get_item();
            let output = request
                .request_items(&self.table, keys.build().expect("keys are set"))
                .send()
                .boxed()
                .await?;
            items.extend(output.responses.into_iter().flatten().flat_map(|(_, items)| items));
            let unprocessed = output.unprocessed_keys.into_iter().flatten();
            pending_keys = unprocessed.flat_map(|(_, remaining)| remaining.keys).collect();
            if pending_keys.is_empty() {
                return Ok(items);
            }
            backoff.wait("BatchGetItem was throttled").await?;
        }
    }

    /// Returns up to `limit` records, and at most 1 MB, that follow the cursor `after`.
    pub async fn query_page<T: Record>(
        &self,
        range: &Range<T>,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Page<Stored<T>>, StoreError> {
        let page = self.query_item_page(range, after, limit).await?;
        Ok(Page {
            items: page.items.iter().map(decode_item).collect::<Result<_, _>>()?,
            next: page.next,
        })
    }

    pub(super) async fn query_item_page<T>(
        &self,
        range: &Range<T>,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Page<Item>, StoreError> {
        let start =
            after.map(|sort| Address { partition: range.partition.clone(), sort: sort.into() });
        let query = self
            .client
            .query()
            .table_name(&self.table)
            .consistent_read(!range.is_eventually_consistent)
            .scan_index_forward(range.ascending)
            .limit(i32::try_from(limit).unwrap_or(i32::MAX))
            .set_exclusive_start_key(start.map(|address| address.to_item()))
            .expression_attribute_values(":pk", AttributeValue::S(range.partition.clone()));
        let query = if range.prefix.is_empty() {
            query.key_condition_expression("pk = :pk")
        } else {
            query
                .key_condition_expression("pk = :pk AND begins_with(sk, :prefix)")
                .expression_attribute_values(":prefix", AttributeValue::S(range.prefix.clone()))
        };
        let output = query.send().boxed().await?;
        let next = output.last_evaluated_key.map(|key| get_string_attribute(&key, "sk").to_owned());
        Ok(Page { items: output.items.unwrap_or_default(), next })
    }

    /// Returns the first `limit` records of `range`, without their revisions.
    pub async fn query_first<T: Record>(
        &self,
        range: &Range<T>,
        limit: usize,
    ) -> Result<Vec<T>, StoreError> {
        let mut records = Vec::new();
        let mut after = None;
        loop {
            let page_size = (limit - records.len()).min(1000);
            let page = self.query_page(range, after.as_deref(), page_size).await?;
            records.extend(page.items.into_iter().map(|stored| stored.value));
            after = page.next;
            if after.is_none() || records.len() >= limit {
                return Ok(records);
            }
        }
    }

    pub async fn query_all<T: Record>(&self, range: &Range<T>) -> Result<Vec<T>, StoreError> {
        self.query_first(range, usize::MAX).await
    }
}
