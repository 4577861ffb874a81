//! Settings shared by all environments. They are small and rarely change, so each process caches
//! them and validates the cache with one version read.

use std::sync::{Arc, Mutex};

use super::Engine;
use crate::{
    domain::gates::GateRules,
    model::{Connection, Kind, Notifier, Resource},
    store::{StoreError, Stored, Tx, generate_id, keys, records::SettingsVersion},
};

#[derive(Debug, Default)]
pub(super) struct Settings {
    pub connections: Vec<Connection>,
    pub notifiers: Vec<Notifier>,
    pub rules: GateRules,
    /// `None` until the first setting is stored.
    pub version: Option<Stored<SettingsVersion>>,
}

#[derive(Default)]
pub(super) struct SettingsCache(Mutex<Arc<Settings>>);

impl Engine {
    pub(super) async fn load_settings(&self) -> Result<Arc<Settings>, StoreError> {
        let version = self.store.get(&keys::settings_version_key()).await?;
        let cached = self.get_cached_settings();
        if version.as_deref() == cached.version.as_deref() {
            return Ok(cached);
        }
        let ranges = [Kind::Connection, Kind::Notifier, Kind::Freeze]
            .map(|kind| keys::resource_range(kind, None));
        let resources =
            futures::future::try_join_all(ranges.iter().map(|range| self.store.query_all(range)));
        let blocks = keys::block_range();
        let (resources, blocks) = tokio::try_join!(resources, self.store.query_all(&blocks))?;
        let mut settings = Settings { version, ..Settings::default() };
        settings.rules.blocks = blocks;
        for resource in resources.concat() {
            match resource {
                Resource::Connection(connection) => settings.connections.push(connection),
                Resource::Notifier(notifier) => settings.notifiers.push(notifier),
                Resource::Freeze(freeze) => settings.rules.freezes.push(freeze),
                _ => {}
            }
        }
        let settings = Arc::new(settings);
        *self.settings_cache.0.lock().unwrap() = settings.clone();
        Ok(settings)
    }

    /// The result of the last [`Self::load_settings`], which every task and command calls first.
    pub(super) fn get_cached_settings(&self) -> Arc<Settings> {
        self.settings_cache.0.lock().unwrap().clone()
    }
}

/// Must be called for every transaction that changes a setting.
pub(super) fn invalidate_cache(tx: &mut Tx) {
    tx.put(&SettingsVersion(generate_id()));
}
