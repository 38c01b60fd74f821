//! The copy that a guest is given. It is a disk, kept for the next sandbox until the folder changes.

use std::cell::Cell;
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use cloche_image::disk::{self, Attributes, Builder, Content};
use cloche_platform::files;
use cloche_platform::pack::{self, Status};
use cloche_platform::paths::in_guest;
use cloche_protocol::Error;
use cloche_protocol::frame::{HOST_LIMIT, encode, read_one};

use super::{CopiedRepository, Review, credentials, failed, outside, own_folder, staging, sweep};
use crate::git::{self, Repository};
use crate::shown;

const REPOSITORIES: &str = "repositories";
const COPIES: &str = "copies";
/// Of workspaces that no sandbox is using.
const KEPT: usize = 4;

#[derive(Debug)]
pub struct Copy {
    folder: PathBuf,
    _lock: File,
    pub(super) repositories: Vec<CopiedRepository>,
    /// What the guest can read that the user may not expect.
    pub notices: Vec<String>,
}

pub(super) struct Entry {
    /// In the copy.
    pub name: PathBuf,
    /// On the host.
    pub path: PathBuf,
    pub file: Metadata,
    pub form: Form,
}

#[derive(PartialEq)]
pub(super) enum Form {
    InPlace,
    /// Part of a repository that was outside.
    Moved,
    /// It holds this instead.
    Text(&'static str),
}

impl Review {
    /// The guest's `owner` has all its files.
    pub fn copy(&self, owner: (u32, u32)) -> Result<Copy, Error> {
        let copies = own_folder(COPIES)?;
        let leaves_out = Cell::new(false);
        let is_kept = |path: &Path| {
            let is_kept = path == self.root
                || !(path == copies || self.hidden.is_own_itself(path) || self.hidden.matches(path));
            leaves_out.set(leaves_out.get() || !is_kept);
            is_kept
        };
        let (mut entries, mut repositories, mut notices) = (Vec::new(), Vec::new(), Vec::new());
        let mut work_trees = Vec::new();
        for found in disk::walk(&self.root, is_kept) {
            let (path, file) = found?;
            let name = path.strip_prefix(&self.root).unwrap_or(&path).to_owned();
            let entry = Entry { name, path, file, form: Form::InPlace };
            let Some(work_tree) = entry.name.parent().filter(|_| entry.name.ends_with(".git")) else {
                entries.push(entry);
                continue;
            };
            let brought = self.brought_in(&entry)?;
            let git_folder =
                if brought.is_empty() { self.git_folder_of(work_tree) } else { Some(entry.name.clone()) };
            repositories.extend(
                git_folder.map(|git_folder| CopiedRepository { work_tree: work_tree.into(), git_folder }),
            );
            work_trees.push(work_tree.to_owned());
            entries.extend(if brought.is_empty() { vec![entry] } else { brought });
        }
        crate::protected::check_settings(&self.root, &work_trees)?;
        if let Some(outside) =
            self.outside.as_ref().filter(|_| entries.iter().any(|entry| entry.form == Form::Moved))
        {
            notices.push(format!("also copied {}: it is the folder's git repository", shown(outside)));
        }
        if leaves_out.get() || !self.hide.is_empty() {
            notices.extend(self.hidden_but_tracked(&work_trees));
        }
        // The guest may make the workspace a repository.
        if !repositories.iter().any(|known| known.work_tree.as_os_str().is_empty()) {
            repositories.push(CopiedRepository { work_tree: PathBuf::new(), git_folder: ".git".into() });
        }
        Ok(Copy { repositories, notices, ..self.kept_or_made(&copies, entries, owner)? })
    }

    /// A linked worktree has none to itself: its commits are those of the repository that it is linked to.
    fn git_folder_of(&self, work_tree: &Path) -> Option<PathBuf> {
        let found = Repository::of(&self.root.join(work_tree)).filter(|found| found.own == found.common)?;
        found.own.strip_prefix(&self.root).ok().map(Into::into)
    }

    fn hidden_but_tracked(&self, work_trees: &[PathBuf]) -> Option<String> {
        let mut exposed = work_trees
            .iter()
            .flat_map(|tree| {
                crate::git_index::tracked(&self.root.join(tree)).into_iter().map(|path| tree.join(path))
            })
            .filter(|path| self.hides(path, false));
        let first = shown(exposed.next()?);
        let (what, them) = match exposed.count() {
            0 => (format!("{first} is"), "it"),
            more => (format!("{first} and {more} more are"), "them"),
        };
        Some(format!(
            "{what} hidden, but git tracks {them}, so the guest can read {them} in `.git`; hide `.git` too"
        ))
    }

    fn kept_or_made(&self, copies: &Path, entries: Vec<Entry>, owner: (u32, u32)) -> Result<Copy, Error> {
        let (mut kind, mut state) = (DefaultHasher::new(), DefaultHasher::new());
        (&self.root, &self.hide, owner).hash(&mut kind);
        // A copy is not flushed, so it does not outlast the machine's boot.
        (env!("CARGO_PKG_VERSION"), cloche_platform::machine::boot_id()).hash(&mut state);
        for Entry { name, path, file, .. } in &entries {
            (name, (!file.is_dir()).then(|| files::stamp(path, file)), Status::from(file).mode)
                .hash(&mut state);
        }
        let kind = format!("{:016x}-", kind.finish());
        let folder = copies.join(format!("{kind}{:016x}", state.finish()));
        if let Ok(copy) = Copy::open(&folder) {
            return Ok(copy);
        }
        let (staged, _lock) = staging(copies).map_err(|error| failed("use", copies, &error))?;
        self.write_disk(&staged.path().join("disk"), entries, owner)?;
        // Another sandbox may have been quicker.
        let _ = fs::rename(staged.path(), &folder);
        let copy = Copy::open(&folder).map_err(|error| failed("use", &folder, &error))?;
        let used = |path: &Path| path.metadata().and_then(|folder| folder.modified()).ok();
        let mut times: Vec<_> =
            fs::read_dir(copies).into_iter().flatten().flatten().map(|entry| used(&entry.path())).collect();
        times.sort();
        let oldest_kept = times.into_iter().nth_back(KEPT).flatten();
        sweep(copies, |other| {
            used(other) <= oldest_kept
                || other.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(kind.as_bytes()))
        });
        Ok(copy)
    }

    /// Sockets, pipes and devices are left out, and so is what has gone since the walk.
    fn write_disk(&self, place: &Path, entries: Vec<Entry>, (uid, gid): (u32, u32)) -> Result<(), Error> {
        let mut builder = Builder::create(place)?;
        for entry in entries {
            let (Entry { path, file, .. }, status) = (&entry, Status::from(&entry.file));
            let name = &in_guest(&entry.name);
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
                fs::read_link(path).and_then(|target| add(Content::Symlink(&in_guest(&target))))
            } else if !file.is_file() {
                continue;
            } else {
                entry.rewritten().and_then(|text| match text {
                    Some(text) => add(Content::File { size: text.len() as u64, data: &mut &text[..] }),
                    None => add(Content::File { size: file.len(), data: &mut pack::open_regular(path)? }),
                })
            };
            match added {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => {
                    return Err(crate::invalid(
                        format!("cannot copy {}: {error}", shown(path)),
                        "add it to `hide`, or make it readable",
                    ));
                }
                Ok(added) => added.map_err(|error| {
                    Error::new(error.code(), format!("cannot copy {}: {error}", shown(path)), error.hint())
                })?,
            }
        }
        builder.finish()?;
        File::open(place).and_then(|disk| pack::seal(&disk)).map_err(|error| failed("use", place, &error))
    }
}

impl Entry {
    /// What the guest gets, if that is not the host's file as it is.
    fn rewritten(&self) -> io::Result<Option<Vec<u8>>> {
        match self.form {
            Form::Text(text) => Ok(Some(text.into())),
            Form::Moved if git::holds_settings(&self.path) => {
                Ok(credentials::cleaned(&self.path)?.map(|settings| outside::without_work_tree(&settings)))
            }
            _ => credentials::cleaned(&self.path),
        }
    }
}

impl Copy {
    /// What [`keep_in`](Self::keep_in) makes. They never change.
    pub const KEPT_FILES: [&str; 2] = ["disk", REPOSITORIES];
    pub const UNPACKED: &str = "unpacked";
    /// Within that.
    pub const ROOT: &str = "root";

    pub fn disk(&self) -> PathBuf {
        self.folder.join("disk")
    }

    /// Its unpacked form, for the process engine.
    pub fn tree(&self) -> Result<PathBuf, Error> {
        let unpacked = self.folder.join(Self::UNPACKED);
        if !unpacked.exists() {
            let staged =
                tempfile::tempdir_in(&self.folder).map_err(|error| failed("use", &self.folder, &error))?;
            disk::unpack(&self.disk(), staged.path(), Self::ROOT)?;
            let _ = fs::rename(staged.path(), &unpacked);
        }
        Ok(unpacked.join(Self::ROOT))
    }

    /// Gives it a second home, which no cache's upkeep touches, and which outlasts a restart of the host.
    pub fn keep_in(self, folder: &Path) -> io::Result<Self> {
        fs::create_dir(folder)?;
        fs::hard_link(self.disk(), folder.join("disk"))?;
        files::sync(&self.disk())?;
        let paths = self.repositories.iter().map(|it| (it.work_tree.as_os_str(), it.git_folder.as_os_str()));
        cloche_platform::files::replace(&folder.join(REPOSITORIES), &encode(&paths.collect::<Vec<_>>()))?;
        Ok(Self { notices: self.notices, ..Self::kept_in(folder)? })
    }

    pub fn kept_in(folder: &Path) -> io::Result<Self> {
        let paths: Vec<(OsString, OsString)> =
            read_one(&mut File::open(folder.join(REPOSITORIES))?, HOST_LIMIT)?;
        let repositories = paths.into_iter().map(|(work_tree, git_folder)| CopiedRepository {
            work_tree: work_tree.into(),
            git_folder: git_folder.into(),
        });
        Ok(Self { repositories: repositories.collect(), ..Self::open(folder)? })
    }

    fn open(folder: &Path) -> io::Result<Self> {
        let lock = files::open_to_lock(folder)?;
        lock.lock_shared()?;
        lock.set_modified(SystemTime::now())?;
        folder.join("disk").metadata().map(|_| Self {
            folder: folder.into(),
            _lock: lock,
            repositories: Vec::new(),
            notices: Vec::new(),
        })
    }
}

/// Removes the copies that no sandbox is using, and gives the bytes freed.
pub fn prune_copies() -> Result<u64, Error> {
    Ok(sweep(&own_folder(COPIES)?, |_| true))
}
