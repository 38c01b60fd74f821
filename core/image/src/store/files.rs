//! The store's folders, its format's version, its locks, and small files that change all at once.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use cloche_platform::files::create_private_folder;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Store;
use crate::Result;
use crate::errors::{quoted_path, store_failed, unavailable};

const VERSION: u32 = 1;

pub const CONTENT: &str = "content";
pub const NAMES: &str = "names";
pub const SOURCES: &str = "sources";
pub const WORK: &str = "work";

/// The system drops it when its holder dies, however that happens.
pub struct Lock(File);

impl Lock {
    pub fn shared(file: File) -> io::Result<Self> {
        retry(|| file.lock_shared()).map(|()| Self(file))
    }

    pub fn exclusive(file: File) -> io::Result<Self> {
        retry(|| file.lock()).map(|()| Self(file))
    }

    pub fn if_free(file: File) -> io::Result<Option<Self>> {
        match file.try_lock() {
            Ok(()) => Ok(Some(Self(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}

impl Drop for Lock {
    /// Closing would not do while a child that is being started still has the descriptor.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

impl Store {
    /// Keeps names and images in place. `None` if there is no store yet.
    pub(super) fn lock_to_read(&self) -> Result<Option<Lock>> {
        let Some(file) = if_found(File::open(self.folder.join("lock")))? else {
            return self.check_version().map(|_| None);
        };
        let lock = Lock::shared(file).map_err(store_failed)?;
        self.check_version().map(|_| Some(lock))
    }

    /// Held only for a few renames. Makes the store if there is none.
    pub(super) fn lock_to_change(&self) -> Result<Lock> {
        create_private_folder(&self.folder).map_err(store_failed)?;
        let lock = lock_file(&self.folder.join("lock")).and_then(Lock::exclusive).map_err(store_failed)?;
        let has_version = self.check_version()?;
        for name in [CONTENT, NAMES, SOURCES, WORK] {
            create_private_folder(&self.folder.join(name)).map_err(store_failed)?;
        }
        if !has_version {
            self.replace(&self.folder.join("version"), &VERSION)?;
        }
        Ok(lock)
    }

    pub(crate) fn prepare(&self) -> Result<()> {
        self.lock_to_change().map(drop)
    }

    /// Needs the lock to change.
    pub(super) fn replace(&self, path: &Path, value: &impl Serialize) -> Result<()> {
        let draft = self.folder.join("draft");
        write_json(&draft, value).and_then(|()| fs::rename(draft, path)).map_err(store_failed)
    }

    pub(super) fn paths_in(&self, name: &str) -> Result<Vec<PathBuf>> {
        let entries = if_found(fs::read_dir(self.folder.join(name)))?.into_iter().flatten();
        entries.map(|entry| entry.map(|entry| entry.path()).map_err(store_failed)).collect()
    }

    /// Says whether there is one.
    fn check_version(&self) -> Result<bool> {
        let folder = quoted_path(&self.folder);
        let text = if_found(fs::read(self.folder.join("version")))?;
        match text.map(|text| serde_json::from_slice::<u32>(&text)) {
            None => Ok(false),
            Some(Ok(VERSION)) => Ok(true),
            Some(Ok(later)) if later > VERSION => Err(unavailable(
                format!(
                    "the image store {folder} is in a later format, {later}, than this release's {VERSION}"
                ),
                "use the release of cloche that wrote it, or set CLOCHE_HOME to another folder",
            )),
            Some(_) => Err(unavailable(
                format!("the image store {folder} has a damaged `version` file"),
                "delete that folder, and pull or import the images again",
            )),
        }
    }
}

pub fn lock_file(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).open(path)
}

pub fn write_json(path: &Path, value: &impl Serialize) -> io::Result<()> {
    let mut file = File::create(path)?;
    file.write_all(&serde_json::to_vec(value)?)?;
    file.sync_all()
}

/// A damaged file counts as missing, so that it is made again.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    Ok(if_found(fs::read(path))?.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
}

pub fn if_found<T>(result: io::Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some).map_err(store_failed),
    }
}

fn retry(call: impl Fn() -> io::Result<()>) -> io::Result<()> {
    loop {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}
