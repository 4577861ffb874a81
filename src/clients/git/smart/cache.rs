//! A cache of recently used objects. Objects are immutable, so entries are never stale.

use std::{collections::HashMap, mem, sync::Mutex};

use crate::clients::git::object::{Object, Oid};

/// The cache holds two generations, and drops the older when the newer is full.
const GENERATION_BYTES: usize = 8 << 20;
/// Prevents one object or pack from evicting all other entries.
pub const MAX_CACHED_BYTES: usize = GENERATION_BYTES / 2;

/// Shared by a host's repositories and keyed by repository index, so that a commit cached for one
/// repository is not visible in another.
#[derive(Default)]
pub struct Cache(Mutex<Generations>);

#[derive(Default)]
struct Generations {
    newer: HashMap<(usize, Oid), Object>,
    older: HashMap<(usize, Oid), Object>,
    newer_bytes: usize,
}

impl Cache {
    pub fn get(&self, repository_index: usize, id: Oid) -> Option<Object> {
        let cache = self.0.lock().unwrap();
        cache
            .newer
            .get(&(repository_index, id))
            .or_else(|| cache.older.get(&(repository_index, id)))
            .cloned()
    }

    pub fn insert(&self, repository_index: usize, object: &Object) {
        let mut cache = self.0.lock().unwrap();
        let key = (repository_index, object.id);
        if object.estimate_memory_bytes() > MAX_CACHED_BYTES || cache.newer.contains_key(&key) {
            return;
        }
        if cache.newer_bytes + object.estimate_memory_bytes() > GENERATION_BYTES {
            cache.older = mem::take(&mut cache.newer);
            cache.newer_bytes = 0;
        }
        cache.newer_bytes += object.estimate_memory_bytes();
        cache.newer.insert(key, object.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clients::git::object::Kind;

    #[test]
    fn cache_evicts_least_recently_used_objects() {
        let cache = Cache::default();
        let objects: Vec<_> = (0..40).map(|n| Object::new(Kind::Blob, vec![n; 1 << 20])).collect();
        for object in &objects {
            cache.insert(0, object);
            cache.insert(0, &objects[0]);
        }
        let cached = objects.iter().filter_map(|object| cache.get(0, object.id));
        assert!(
            cached.map(|object| object.estimate_memory_bytes()).sum::<usize>()
                <= 2 * GENERATION_BYTES
        );
        assert!(cache.get(0, objects[0].id).is_some());
        assert!(cache.get(0, objects[1].id).is_none());
        assert!(cache.get(1, objects[0].id).is_none());
    }
}
