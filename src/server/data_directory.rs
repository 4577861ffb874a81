//! The data directory: the database, a lock file, and the token file, which grants admin access.

use std::{
    fs,
    fs::{DirBuilder, File, TryLockError},
    io::Write,
    net::SocketAddr,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};

use crate::api_client::{ServerEndpoint, TOKEN_FILE};

pub struct DataDirectory {
    path: PathBuf,
    /// The OS releases the lock when the process exits, even after a crash.
    _lock: File,
}

impl DataDirectory {
    pub fn acquire(path: PathBuf) -> anyhow::Result<Self> {
        let display_path = path.display();
        let lock = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&path)
            .and_then(|()| open_private_file(&path.join("lock")))
            .with_context(|| format!("could not use {display_path} as the data directory"))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path, _lock: lock }),
            Err(TryLockError::WouldBlock) => bail!(
                "another `towpath serve` is using {display_path}; stop it, or pass a different --data directory"
            ),
            Err(TryLockError::Error(error)) => {
                Err(error).with_context(|| format!("could not lock {display_path}"))
            }
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Creates the file with mode 0600, as an existing directory may be readable by other users.
    /// SQLite gives its journal the same mode.
    pub fn prepare_database_file(&self) -> anyhow::Result<PathBuf> {
        let path = self.path.join("towpath.db");
        open_private_file(&path).with_context(|| format!("could not open {}", path.display()))?;
        Ok(path)
    }

    /// Writes the token file, which only its owner can read, and returns the token.
    pub fn publish_endpoint(&self, address: SocketAddr) -> anyhow::Result<String> {
        let endpoint = ServerEndpoint { address, token: uuid::Uuid::new_v4().simple().to_string() };
        let write = || {
            let mut file = tempfile::NamedTempFile::new_in(&self.path)?;
            file.write_all(&serde_json::to_vec(&endpoint)?)?;
            file.persist(self.path.join(TOKEN_FILE)).map_err(|error| error.error)
        };
        write().with_context(|| {
            format!("could not write the token file in {}", self.path.display())
        })?;
        Ok(endpoint.token)
    }
}

fn open_private_file(path: &Path) -> std::io::Result<File> {
    File::options().create(true).append(true).mode(0o600).open(path)
}

impl Drop for DataDirectory {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.path.join(TOKEN_FILE));
    }
}
