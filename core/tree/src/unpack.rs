use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{
    AtFlags, Mode, OFlags, Timespec, Timestamps, fchmod, futimens, mkdirat, openat, renameat, symlinkat,
    unlinkat,
};
use rustix::io::Errno;

use crate::{AS_FOLDER, DEPTH_LIMIT, ENTRY_LIMIT, Item, PERMISSIONS, too_deep};

struct Unpacker<'a, R> {
    stream: &'a mut R,
    size_limit: u64,
    size: u64,
    entries: u64,
    /// A file takes its place only when it is whole.
    temporary_name: String,
}

/// Makes the stream's file or folder at `root`, and any folders above it. A folder that is there is
/// added to, and a file is replaced.
pub fn unpack(root: &Path, stream: &mut impl Read, size_limit: u64) -> io::Result<()> {
    let root = root.canonicalize().or_else(|_| std::path::absolute(root))?;
    let (parent, name) = root.parent().zip(root.file_name()).unwrap_or((&root, ".".as_ref()));
    let first = Item::read(stream)?;
    if matches!(first, Item::Link { .. } | Item::Leave) {
        return Err(malformed());
    }
    fs::create_dir_all(parent)?;
    let temporary_name = format!(
        ".cloche-{:x}",
        std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), std::process::id())
    );
    let parent = rustix::fs::open(parent, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    Unpacker { stream, size_limit, size: 0, entries: 0, temporary_name }.make(
        parent.as_fd(),
        name.as_bytes(),
        &first,
        0,
    )
}

impl<R: Read> Unpacker<'_, R> {
    fn make(&mut self, parent: BorrowedFd<'_>, name: &[u8], item: &Item, depth: usize) -> io::Result<()> {
        self.entries += 1;
        if self.entries > ENTRY_LIMIT {
            return Err(io::Error::other(format!("it has more than {ENTRY_LIMIT} entries")));
        }
        let made = match item {
            Item::Enter { .. } if depth == DEPTH_LIMIT => return Err(too_deep()),
            Item::Enter { mode, .. } => return self.fill_folder(parent, name, *mode, depth),
            Item::File { mode, size, modified, .. } => self.write_file(parent, *mode, *size, *modified),
            Item::Link { target, .. } => {
                symlinkat(&target[..], parent, &self.temporary_name).map_err(Into::into)
            }
            Item::Leave => return Err(malformed()),
        };
        let placed = made.and_then(|()| Ok(renameat(parent, &self.temporary_name, parent, name)?));
        placed.inspect_err(|_| _ = unlinkat(parent, &self.temporary_name, AtFlags::empty()))
    }

    /// A folder that was there keeps its mode.
    fn fill_folder(
        &mut self,
        parent: BorrowedFd<'_>,
        name: &[u8],
        mode: u32,
        depth: usize,
    ) -> io::Result<()> {
        let is_new = match mkdirat(parent, name, Mode::RWXU) {
            Err(Errno::EXIST) => false,
            made => made.map(|()| true)?,
        };
        let folder = openat(parent, name, AS_FOLDER, Mode::empty())?;
        loop {
            let item = Item::read(self.stream)?;
            let (Item::Enter { name, .. } | Item::File { name, .. } | Item::Link { name, .. }) = &item else {
                break;
            };
            if matches!(&name[..], b"" | b"." | b"..") || name.contains(&b'/') {
                return Err(malformed());
            }
            self.make(folder.as_fd(), name, &item, depth + 1)?;
        }
        if is_new { Ok(fchmod(folder, Mode::from_raw_mode(mode & PERMISSIONS))?) } else { Ok(()) }
    }

    fn write_file(
        &mut self,
        parent: BorrowedFd<'_>,
        mode: u32,
        size: u64,
        modified: (i64, u32),
    ) -> io::Result<()> {
        self.size = self.size.saturating_add(size);
        if self.size > self.size_limit {
            return Err(io::Error::other(format!("it holds more than {} bytes", self.size_limit)));
        }
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut file = File::from(openat(parent, &self.temporary_name, flags, Mode::RUSR | Mode::WUSR)?);
        if io::copy(&mut self.stream.take(size), &mut file)? < size {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let time = Timespec { tv_sec: modified.0, tv_nsec: modified.1.into() };
        futimens(&file, &Timestamps { last_access: time, last_modification: time })?;
        Ok(fchmod(file, Mode::from_raw_mode(mode & PERMISSIONS))?)
    }
}

fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "what was sent is not a tree of files")
}
