//! Images that are on this machine already.

mod bundle;

use std::fs::{self, File};
use std::hash::Hash;
use std::io;
use std::path::{Path, PathBuf};

use bundle::Bundle;
use cloche_platform::files;

use crate::convert::Conversion;
use crate::digest::{Digest, Hashing};
use crate::errors::{cannot_read, quoted_path, store_failed, unavailable};
use crate::layer::Layer;
use crate::{Image, Options, Result, Store, disk};

const ARCHIVE_ENDINGS: [&str; 4] = [".tar", ".tgz", ".tar.gz", ".tar.zst"];

pub struct Source {
    path: PathBuf,
    tag: Option<String>,
    must_be_bundle: bool,
}

pub struct Imported {
    pub image: Image,
    /// What an archive calls it.
    pub name: Option<String>,
}

/// The file or folder that this image would be read from. `None` for a name.
pub fn local_path(image: &str) -> Option<PathBuf> {
    Source::recognise(image).map(|source| source.path)
}

impl Source {
    /// `None` for what can only be a name.
    pub fn recognise(text: &str) -> Option<Self> {
        if let Some(rest) = text.strip_prefix("oci:") {
            // Both a path and a tag may have colons.
            let splits = rest.match_indices(':').map(|(at, _)| (&rest[..at], Some(&rest[at + 1..])));
            let mut readings = [(rest, None)].into_iter().chain(splits);
            let (path, tag) = readings.find(|(path, _)| Path::new(path).exists()).unwrap_or((rest, None));
            return Some(Self { path: path.into(), tag: tag.map(Into::into), must_be_bundle: true });
        }
        let dots = text.len() - text.trim_start_matches('.').len();
        let is_path = matches!(text, "." | "..")
            || dots <= 2 && text[dots..].starts_with(std::path::is_separator)
            || cloche_platform::paths::starts_with_drive(text);
        let is_archive = ARCHIVE_ENDINGS.iter().any(|end| text.ends_with(end)) && Path::new(text).is_file();
        (is_path || is_archive).then(|| Self::path(text))
    }

    pub fn path(text: &str) -> Self {
        Self { path: text.into(), tag: None, must_be_bundle: false }
    }

    pub fn import(&self, store: &Store, options: &Options) -> Result<Imported> {
        let failed = |error| cannot_read(&self.path, error);
        let metadata = fs::metadata(&self.path).map_err(failed)?;
        if !metadata.is_dir() && !metadata.is_file() {
            return Err(unavailable("it is neither a file nor a folder", "save it to a file, and name that"));
        }
        let path = fs::canonicalize(&self.path).map_err(failed)?;
        if metadata.is_dir() && path.join(bundle::LAYOUT_MARK).is_file() {
            return Bundle::Folder(&path).import(self.tag.as_deref(), store, options);
        }
        if metadata.is_dir() && self.must_be_bundle {
            return Err(not_a_bundle());
        }
        let mut stamp = Hashing::new((), None);
        files::stamp(&path, &metadata).hash(&mut stamp);
        if metadata.is_dir() {
            // Making the store may change the folder that it is in.
            store.prepare()?;
            stamp = Hashing::new((), None);
            for entry in walk(&path, store) {
                let (path, metadata) = entry?;
                (&path, files::stamp(&path, &metadata)).hash(&mut stamp);
            }
        }
        let key = format!("{path:?} {:?} {}", self.tag, self.must_be_bundle);
        store.convert_if_changed(&key, &stamp.digest(), || match metadata.is_dir() {
            true => import_folder(&path, store, options),
            false => self.import_archive(store, options),
        })
    }

    /// An archive is first read as a root file system, as only its entries tell whether it is one.
    fn import_archive(&self, store: &Store, options: &Options) -> Result<Imported> {
        let open = || File::open(&self.path).and_then(|file| Ok((file.metadata()?.len(), file)));
        let (size, file) = open().map_err(|error| cannot_read(&self.path, error))?;
        let work = store.start_work()?;
        let mut conversion = Conversion::new(&work.disk(), options)?;
        let layer = Layer { data: Box::new(file), size, stored: None, diff_id: None };
        let diff_id = conversion.apply_whole(&format!("importing {}", quoted_path(&self.path)), layer)?;
        if let Some(bundle) = Bundle::within(&mut conversion.builder)? {
            return bundle.import(self.tag.as_deref(), store, options);
        }
        if self.must_be_bundle {
            return Err(not_a_bundle());
        }
        let config = conversion.finish_root(store.architecture())?;
        let image = store.commit(&work, &Digest::of(format!("archive {diff_id}").as_bytes()), config)?;
        Ok(Imported { image, name: None })
    }
}

fn import_folder(path: &Path, store: &Store, options: &Options) -> Result<Imported> {
    let work = store.start_work()?;
    let (mut conversion, mut done) = (Conversion::new(&work.disk(), options)?, 0);
    let step = format!("importing {}", quoted_path(path));
    let entries = walk(path, store).inspect(|entry| {
        done += entry.as_ref().map_or(0, |(_, metadata)| metadata.len());
        options.report(&step, done, None);
    });
    disk::add_folder(&mut conversion.builder, path, entries)?;
    let config = conversion.finish_root(store.architecture())?;
    let mut disk = Hashing::new(io::sink(), None);
    File::open(work.disk())
        .and_then(|file| io::copy(&mut io::BufReader::with_capacity(1 << 20, file), &mut disk))
        .map_err(store_failed)?;
    Ok(Imported { image: store.commit(&work, &disk.digest(), config)?, name: None })
}

/// Leaves out cloche's own data: it has the secrets, and the disk that is being written.
fn walk<'a>(
    path: &'a Path,
    store: &Store,
) -> impl Iterator<Item = Result<(PathBuf, fs::Metadata)>> + use<'a> {
    let data = files::data_folder();
    let secrets = data.as_ref().map(|data| data.join("secrets"));
    let own = [Some(store.folder().to_owned()), data, secrets].into_iter().flatten();
    let own: Vec<_> = own.filter_map(|folder| folder.canonicalize().ok()).filter(|own| own != path).collect();
    disk::walk(path, move |entry| !own.iter().any(|own| own == entry))
}

fn not_a_bundle() -> cloche_protocol::Error {
    unavailable("it is not an OCI layout", "for a root file system, give its path without `oci:`")
}
