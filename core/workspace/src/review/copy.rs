//! The copy that a guest is given. It is a disk, kept for the next sandbox until the folder changes.

use std::fs::{self, File, Metadata};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use cloche_image::disk::{self, Attributes, Builder, Content};
use cloche_platform::pack::{self, Status};
use cloche_protocol::Error;

use super::{Review, credentials, failed, own_folder, staging, sweep};

const COPIES: &str = "copies";
/// Of workspaces that no sandbox is using.
const KEPT: usize = 4;

#[derive(Debug)]
pub struct Copy {
    folder: PathBuf,
    _lock: File,
}

impl Review {
    /// The guest's `owner` has all its files.
    pub fn copy(&self, owner: (u32, u32)) -> Result<Copy, Error> {
        let copies = own_folder(COPIES)?;
        let own = [&self.own[..], std::slice::from_ref(&copies)].concat();
        let is_kept = |path: &Path| {
            // A pattern that ends in a slash hides only a folder.
            let hides = |is_folder| self.hidden.matched(path, is_folder).is_ignore();
            path == self.root
                || !(own.iter().any(|own| own == path) || hides(true) && (hides(false) || path.is_dir()))
        };
        let entries = disk::walk(&self.root, is_kept).collect::<Result<Vec<_>, _>>()?;
        let (mut kind, mut state) = (DefaultHasher::new(), DefaultHasher::new());
        (&self.root, &self.hide, owner).hash(&mut kind);
        // A copy is not flushed, so it does not outlast the machine's boot.
        (env!("CARGO_PKG_VERSION"), cloche_platform::machine::boot_id()).hash(&mut state);
        for (path, file) in &entries {
            (path, (!file.is_dir()).then(|| cloche_platform::files::stamp(file)), Status::from(file).mode)
                .hash(&mut state);
        }
        let kind = format!("{:016x}-", kind.finish());
        let folder = copies.join(format!("{kind}{:016x}", state.finish()));
        if let Ok(copy) = Copy::open(&folder) {
            return Ok(copy);
        }
        let (staged, _lock) = staging(&copies).map_err(|error| failed("use", &copies, &error))?;
        self.write_disk(&staged.path().join("disk"), entries, owner)?;
        // Another sandbox may have been quicker.
        let _ = fs::rename(staged.path(), &folder);
        let copy = Copy::open(&folder).map_err(|error| failed("use", &folder, &error))?;
        let used = |path: &Path| path.metadata().and_then(|folder| folder.modified()).ok();
        let mut times: Vec<_> =
            fs::read_dir(&copies).into_iter().flatten().flatten().map(|entry| used(&entry.path())).collect();
        times.sort();
        let oldest_kept = times.into_iter().nth_back(KEPT).flatten();
        sweep(&copies, |other| {
            used(other) <= oldest_kept
                || other.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(kind.as_bytes()))
        });
        Ok(copy)
    }

    /// Sockets, pipes and devices are left out, and so is what has gone since the walk.
    fn write_disk(
        &self,
        place: &Path,
        entries: Vec<(PathBuf, Metadata)>,
        (uid, gid): (u32, u32),
    ) -> Result<(), Error> {
        let mut builder = Builder::create(place)?;
        for (path, file) in entries {
            let (name, status) = (
                path.strip_prefix(&self.root).unwrap_or(&path).as_os_str().as_encoded_bytes(),
                Status::from(&file),
            );
            let attributes = Attributes {
                mode: status.mode as u16 & 0o777,
                uid,
                gid,
                modified: status.modified,
                ..Attributes::default()
            };
            let mut add = |content: Content<'_>| Ok::<_, io::Error>(builder.add(name, &attributes, content));
            let added = if file.is_dir() {
                add(Content::Folder)
            } else if file.is_symlink() {
                fs::read_link(&path)
                    .and_then(|target| add(Content::Symlink(target.as_os_str().as_encoded_bytes())))
            } else if !file.is_file() {
                continue;
            } else if crate::git::holds_settings(&path) {
                let text = pack::open_regular(&path).and_then(credentials::without);
                text.and_then(|text| add(Content::File { size: text.len() as u64, data: &mut &text[..] }))
            } else if crate::git::is_log(&path) {
                let text = pack::open_regular(&path).and_then(credentials::without_in_log);
                text.and_then(|text| add(Content::File { size: text.len() as u64, data: &mut &text[..] }))
            } else {
                pack::open_regular(&path)
                    .and_then(|mut data| add(Content::File { size: file.len(), data: &mut data }))
            };
            match added {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => {
                    return Err(crate::invalid(
                        format!("cannot copy {}: {error}", crate::shown(&path)),
                        "add it to `hide`, or make it readable",
                    ));
                }
                Ok(added) => added.map_err(|error| {
                    Error::new(
                        error.code(),
                        format!("cannot copy {}: {error}", crate::shown(&path)),
                        error.hint(),
                    )
                })?,
            }
        }
        builder.finish()?;
        File::open(place).and_then(|disk| pack::seal(&disk)).map_err(|error| failed("use", place, &error))
    }
}

impl Copy {
    pub fn disk(&self) -> PathBuf {
        self.folder.join("disk")
    }

    /// Its unpacked form, for the process engine.
    pub fn tree(&self) -> Result<PathBuf, Error> {
        let unpacked = self.folder.join("unpacked");
        if !unpacked.exists() {
            let staged =
                tempfile::tempdir_in(&self.folder).map_err(|error| failed("use", &self.folder, &error))?;
            disk::unpack(&self.disk(), staged.path(), "root")?;
            let _ = fs::rename(staged.path(), &unpacked);
        }
        Ok(unpacked.join("root"))
    }

    fn open(folder: &Path) -> io::Result<Self> {
        let lock = File::open(folder)?;
        lock.lock_shared()?;
        lock.set_modified(SystemTime::now())?;
        folder.join("disk").metadata().map(|_| Self { folder: folder.into(), _lock: lock })
    }
}

/// Removes the copies that no sandbox is using, and gives the bytes freed.
pub fn prune_copies() -> Result<u64, Error> {
    Ok(sweep(&own_folder(COPIES)?, |_| true))
}
