//! A stored image, in use.

use std::fmt;
use std::fs::{self, File};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Store;
use super::files::{CONTENT, Lock, if_found, read_json};
use crate::errors::store_failed;
use crate::{Config, Result, disk};

pub const DISK: &str = "disk.erofs";
/// Also what its users lock.
pub const DESCRIPTION: &str = "image.json";
const UNPACKED: &str = "unpacked";
const ROOT: &str = "root";

/// While this lives, the image's files stay, even if its name is removed.
pub struct Image {
    store: Store,
    id: String,
    config: Config,
    _in_use: Lock,
}

#[derive(Deserialize, Serialize)]
pub struct Description {
    pub created: String,
    pub disk_length: u64,
    pub config: Config,
}

impl Image {
    /// 64 hexadecimal digits. For an image with a configuration, they are Docker's id too.
    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// A read-only file of EROFS, in whole blocks of 4096 bytes.
    pub fn disk(&self) -> PathBuf {
        self.store.place_of(&self.id).join(DISK)
    }

    /// Keeps it in the store for as long as there is a file at `path`, which must be on the same file system.
    pub fn pin(&self, path: &std::path::Path) -> Result<()> {
        let _ = fs::remove_file(path);
        fs::hard_link(self.store.place_of(&self.id).join(DESCRIPTION), path).map_err(store_failed)
    }

    /// The files as a folder of this user's, without devices and set-id bits. The first call makes it.
    pub fn tree(&self) -> Result<PathBuf> {
        let unpacked = self.store.place_of(&self.id).join(UNPACKED);
        let _turn = (!unpacked.exists()).then(|| self.store.wait_for_turn(&self.id)).transpose()?;
        if !unpacked.exists() {
            let work = self.store.start_work()?;
            disk::unpack(&self.disk(), &work.product(), ROOT)?;
            match fs::rename(work.product(), &unpacked) {
                Err(error) if !unpacked.exists() => return Err(store_failed(error)),
                _ => {}
            }
        }
        Ok(unpacked.join(ROOT))
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Image").field(&self.id).finish()
    }
}

impl Store {
    pub(super) fn stored(&self, id: &str) -> Result<Option<Image>> {
        self.lock_to_read()?.map_or(Ok(None), |_guard| self.load(id))
    }

    /// Needs the store's lock. `None` if the image is missing or damaged.
    pub(super) fn load(&self, id: &str) -> Result<Option<Image>> {
        let (place, path) = (self.place_of(id), self.place_of(id).join(DESCRIPTION));
        let disk_length = if_found(fs::metadata(place.join(DISK)))?.map(|disk| disk.len());
        let whole = read_json::<Description>(&path)?.filter(|found| Some(found.disk_length) == disk_length);
        let Some(Description { config, .. }) = whole else { return Ok(None) };
        let in_use = File::open(path).and_then(Lock::shared).map_err(store_failed)?;
        Ok(Some(Image { store: self.clone(), id: id.into(), config, _in_use: in_use }))
    }

    pub(super) fn place_of(&self, id: &str) -> PathBuf {
        self.folder.join(CONTENT).join(id)
    }
}
