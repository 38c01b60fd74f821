//! Keeps protected paths read-only. A mount on a path vanishes when the host replaces it, as git
//! does with its configuration, so the warden watches and mounts it again.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use cloche_protocol::folder::Folder;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::fs::{AtFlags, StatVfsMountFlags, StatxAttributes, StatxFlags, fstatvfs, statx};
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};

use super::folders::{self, Reach};

pub struct Keeper {
    folders: Vec<(Folder, OwnedFd)>,
    /// Every name on the way to a protected path.
    names: HashSet<Vec<u8>>,
    /// `None` if this user has run out of watches; the warden then looks at intervals.
    changes: Option<OwnedFd>,
}

impl Keeper {
    pub fn is_needed(folders: &[Folder]) -> bool {
        folders.iter().any(|folder| !folder.protected.is_empty() || !folder.pinned.is_empty())
    }

    /// Moves this process into the child's mount namespace, and protects all for the first time.
    pub fn start(child: BorrowedFd<'_>, folders: &[Folder], is_root: bool) -> io::Result<Self> {
        let user = if is_root { ThreadNameSpaceType::empty() } else { ThreadNameSpaceType::USER };
        move_into_thread_name_spaces(child, user | ThreadNameSpaceType::MOUNT)?;
        let paths = folders.iter().flat_map(|folder| folder.protected.iter().chain(&folder.pinned));
        let names =
            paths.flat_map(|path| Path::new(path).iter()).map(|name| name.as_bytes().to_vec()).collect();
        let held = |(index, folder): (usize, &Folder)| Ok((folder.clone(), folders::place(index)?));
        let folders = folders.iter().enumerate().map(held).collect::<io::Result<_>>()?;
        let mut keeper = Self {
            folders,
            names,
            changes: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok(),
        };
        keeper.protect()?;
        Ok(keeper)
    }

    /// Readable when [`Self::keep`] has something to do.
    pub fn changes(&self) -> Option<BorrowedFd<'_>> {
        self.changes.as_ref().map(AsFd::as_fd)
    }

    pub fn keep(&mut self) -> io::Result<()> {
        let Some(changes) = &self.changes else { return self.protect() };
        let mut buffer = [MaybeUninit::uninit(); 8192];
        let (mut events, mut matters) = (inotify::Reader::new(changes, &mut buffer), false);
        while let Ok(event) = events.next() {
            // An overflow has no name.
            matters |= event.file_name().is_none_or(|name| self.names.contains(name.to_bytes()));
            if events.is_buffer_empty() {
                break;
            }
        }
        if matters { self.protect() } else { Ok(()) }
    }

    fn protect(&mut self) -> io::Result<()> {
        for (folder, root) in &self.folders {
            let paths = folder.protected.iter().chain(&folder.pinned);
            // Watch first, so that nothing falls between a look and its watch.
            for parent in paths.flat_map(|path| Path::new(path).ancestors().skip(1)).collect::<BTreeSet<_>>()
            {
                let Some(parent) = existing(root, Path::new(".").join(parent))? else { continue };
                if rustix::process::fchdir(parent).is_ok() {
                    let appears = WatchFlags::CREATE | WatchFlags::MOVED_TO;
                    self.changes.take_if(|changes| inotify::add_watch(&*changes, ".", appears).is_err());
                }
            }
            for path in &folder.pinned {
                if let Some(place) = writable(root, path)?
                    && !is_mount(&place)?
                {
                    folders::mount_on(&folders::copy_mounts(&place)?, &place)?;
                }
            }
            for path in &folder.protected {
                let Some(place) = writable(root, path)? else { continue };
                let has_exception = folder.writable.iter().any(|named| Path::new(named).starts_with(path));
                let copy = folders::copy_mounts(&place)?;
                folders::make_read_only(
                    &copy,
                    if has_exception { Reach::ThisMount } else { Reach::AllBelow },
                )?;
                match folders::mount_on(&copy, &place) {
                    // Replaced again just now, which is another event.
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    result => result?,
                }
            }
        }
        Ok(())
    }
}

/// `None` if the path is gone, or now lies behind a link; the report at the end tells of that.
fn existing(root: &OwnedFd, path: impl AsRef<OsStr>) -> io::Result<Option<OwnedFd>> {
    match folders::open(root, path) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP)) => {
            Ok(None)
        }
        opened => opened.map(Some),
    }
}

fn writable(root: &OwnedFd, path: &OsStr) -> io::Result<Option<OwnedFd>> {
    let Some(place) = existing(root, path)? else { return Ok(None) };
    Ok((!fstatvfs(&place)?.f_flag.contains(StatVfsMountFlags::RDONLY)).then_some(place))
}

fn is_mount(place: &OwnedFd) -> io::Result<bool> {
    Ok(statx(place, "", AtFlags::EMPTY_PATH, StatxFlags::empty())?
        .stx_attributes
        .contains(StatxAttributes::MOUNT_ROOT))
}
