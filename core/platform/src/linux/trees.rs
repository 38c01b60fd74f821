//! Copies what a guest wrote, with its holes, links, whiteouts and attributes: to another folder, or through a stream.
//!
//! The guest may still be changing the tree, and a stream may be anyone's. So each name is opened from
//! its own folder, and no link is followed.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{File, Metadata, Permissions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use cloche_protocol::ByteBuf;
use cloche_protocol::frame::{encode, read_one};
use rustix::buffer::spare_capacity;
use rustix::fs::{
    self as sys, Access, AtFlags, FileType, Mode, OFlags, ResolveFlags, Timespec, Timestamps, XattrFlags,
};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// Each level holds two descriptors.
const DEPTH_LIMIT: usize = 256;
const ITEM_LIMIT: u64 = 50_000_000;
const FRAME_LIMIT: usize = 1 << 20;
/// Above this depth a stream may have only files and folders, as cloche itself opens those.
const GUESTS_DEPTH: usize = 2;

#[derive(Deserialize, Serialize)]
enum Item {
    /// All up to its `Leave` is in it.
    Enter(ByteBuf),
    Leave(Facts),
    /// A frame of each piece's offset and length follows, with its bytes, and then one of length zero.
    File {
        name: ByteBuf,
        size: u64,
        facts: Facts,
    },
    Link {
        name: ByteBuf,
        target: ByteBuf,
        facts: Facts,
    },
    /// A pipe, a socket or a whiteout.
    Node {
        name: ByteBuf,
        facts: Facts,
    },
    /// Another name of an earlier file.
    Twin {
        name: ByteBuf,
        original: ByteBuf,
    },
    End,
}

#[derive(Default, Deserialize, Serialize)]
struct Facts {
    mode: u32,
    modified: (i64, u32),
    attributes: Vec<(ByteBuf, ByteBuf)>,
}

trait Sink {
    /// A file's item comes with the file.
    fn put(&mut self, item: Item, contents: Option<&File>) -> io::Result<()>;
}

/// Writes trees to a stream.
pub struct Packer<W>(pub W);

struct Planter(Vec<File>);

struct Walker<'a, S> {
    sink: &'a mut S,
    originals: HashMap<(u64, u64), PathBuf>,
}

/// Gives the owner's permissions back.
struct Opened(File, Option<Permissions>);

/// Copies a file or a tree to a path that does not exist.
pub fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let (parent, name) = split(to)?;
    walk(from, name, &mut Planter(vec![parent]))
}

/// Shares the blocks where the file system can, and else keeps the holes.
pub fn copy_contents(from: &File, mut to: &File) -> io::Result<()> {
    if sys::ioctl_ficlone(to, from).is_ok() {
        return Ok(());
    }
    let size = from.metadata()?.len();
    to.set_len(size)?;
    each_piece(from, size, |offset, piece| {
        to.seek(SeekFrom::Start(offset)).and_then(|_| io::copy(piece, &mut to)).map(drop)
    })
}

/// Returns once all in the tree would outlast a power cut.
pub fn flush(path: &Path) -> io::Result<()> {
    let file = File::open(path)?;
    if file.metadata()?.is_dir() { Ok(sys::syncfs(file)?) } else { file.sync_all() }
}

/// Makes, in an empty folder, what a [`Packer`] wrote. It refuses more than `limit` bytes of data.
pub fn unpack(stream: &mut impl Read, folder: &Path, mut limit: u64) -> io::Result<()> {
    let mut planter = Planter(vec![File::open(folder)?]);
    for _ in 0..ITEM_LIMIT {
        match read_one(stream, FRAME_LIMIT)? {
            Item::End if planter.0.len() == 1 => return Ok(()),
            Item::Link { .. } | Item::Node { .. } | Item::Twin { .. } if planter.0.len() <= GUESTS_DEPTH => {
                return Err(io::Error::other("it has a link or a special file out of place"));
            }
            Item::File { name, size, facts } => {
                let mut file = planter.create(&name)?;
                file.set_len(size)?;
                while let (offset, length @ 1..) = read_one::<(u64, u64)>(stream, FRAME_LIMIT)? {
                    let left =
                        limit.checked_sub(length.max(4096)).filter(|_| offset.saturating_add(length) <= size);
                    limit = left.ok_or(io::Error::other("it holds too much"))?;
                    file.seek(SeekFrom::Start(offset))?;
                    if io::copy(&mut stream.take(length), &mut file)? < length {
                        return Err(io::ErrorKind::UnexpectedEof.into());
                    }
                }
                facts.apply(&file)?;
            }
            item => planter.put(item, None)?,
        }
    }
    Err(io::Error::other("it holds too many files"))
}

impl<W: Write> Packer<W> {
    /// Adds a file or a tree. `place` is its whole path in the stream, whose folder is being added.
    pub fn add(&mut self, path: &Path, place: &str) -> io::Result<()> {
        walk(path, place.as_ref(), self)
    }

    /// Adds a private folder, with what `fill` adds.
    pub fn add_folder(
        &mut self,
        name: &str,
        fill: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<()> {
        self.put(Item::Enter(ByteBuf::from(name)), None)?;
        fill(self)?;
        self.put(Item::Leave(Facts { mode: 0o700, ..Facts::default() }), None)
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.put(Item::End, None).map(|()| self.0)
    }
}

impl<W: Write> Sink for Packer<W> {
    fn put(&mut self, item: Item, contents: Option<&File>) -> io::Result<()> {
        self.0.write_all(&encode(&item))?;
        let (Item::File { size, .. }, Some(file)) = (item, contents) else { return Ok(()) };
        each_piece(file, size, |offset, piece| {
            let length = piece.limit();
            self.0.write_all(&encode(&(offset, length)))?;
            if io::copy(piece, &mut self.0)? < length {
                Err(io::Error::other("a file shrank"))
            } else {
                Ok(())
            }
        })?;
        self.0.write_all(&encode(&(0, 0)))
    }
}

impl Planter {
    /// The folder that this name goes in.
    fn place<'a>(&self, name: &'a [u8]) -> io::Result<(&File, &'a OsStr)> {
        let is_plain = !name.contains(&b'/') && ![&b""[..], b".", b".."].contains(&name);
        let folder = self.0.last().filter(|_| is_plain && self.0.len() <= DEPTH_LIMIT);
        Ok((folder.ok_or_else(too_deep_or_odd)?, OsStr::from_bytes(name)))
    }

    fn create(&self, name: &[u8]) -> io::Result<File> {
        let (folder, name) = self.place(name)?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Ok(sys::openat(folder, name, flags, Mode::RUSR | Mode::WUSR)?.into())
    }
}

impl Sink for Planter {
    fn put(&mut self, item: Item, contents: Option<&File>) -> io::Result<()> {
        match item {
            Item::Enter(name) => {
                let (folder, name) = self.place(&name)?;
                sys::mkdirat(folder, name, Mode::RWXU)?;
                let made = sys::openat(
                    folder,
                    name,
                    OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                    Mode::empty(),
                )?;
                self.0.push(made.into());
            }
            Item::Leave(facts) => {
                facts.apply(&self.0.pop().filter(|_| !self.0.is_empty()).ok_or_else(too_deep_or_odd)?)?
            }
            Item::File { name, facts, .. } => {
                let file = self.create(&name)?;
                contents.map(|contents| copy_contents(contents, &file)).transpose()?;
                facts.apply(&file)?;
            }
            Item::Link { name, target, facts } => {
                let (folder, name) = self.place(&name)?;
                sys::symlinkat(OsStr::from_bytes(&target), folder, name)?;
                sys::utimensat(folder, name, &facts.times(), AtFlags::SYMLINK_NOFOLLOW)?;
            }
            Item::Node { name, facts } => {
                let ((folder, name), kind) = (self.place(&name)?, FileType::from_raw_mode(facts.mode));
                if !matches!(kind, FileType::Fifo | FileType::Socket | FileType::CharacterDevice) {
                    return Err(too_deep_or_odd());
                }
                // Device zero is a whiteout, and no other is ever made.
                sys::mknodat(folder, name, kind, Mode::from_raw_mode(facts.mode & 0o777), 0)?;
            }
            Item::Twin { name, original } => {
                let ((folder, name), original) =
                    (self.place(&name)?, Path::new(OsStr::from_bytes(&original)));
                let (parent, original) =
                    original.parent().zip(original.file_name()).ok_or_else(too_deep_or_odd)?;
                let (flags, resolve) =
                    (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS);
                let parent = sys::openat2(&self.0[0], parent, flags, Mode::empty(), resolve)?;
                sys::linkat(parent, original, folder, name, AtFlags::empty())?;
            }
            Item::End => return Err(too_deep_or_odd()),
        }
        Ok(())
    }
}

fn walk(path: &Path, new_name: &OsStr, sink: &mut impl Sink) -> io::Result<()> {
    let (parent, name) = split(path)?;
    Walker { sink, originals: HashMap::new() }.visit(&parent, name, Path::new(new_name), true)
}

impl<S: Sink> Walker<'_, S> {
    /// `path` is its place in the copy. A link to it can be made there only if that `is_open` to its owner.
    fn visit(&mut self, folder: &File, own_name: &OsStr, path: &Path, is_open: bool) -> io::Result<()> {
        let name = ByteBuf::from(path.file_name().unwrap_or_default().as_bytes());
        let handle = File::from(sys::openat(
            folder,
            own_name,
            OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        )?);
        let (file, depth) = (handle.metadata()?, path.iter().count());
        let facts = Facts {
            mode: file.mode(),
            modified: (file.mtime(), file.mtime_nsec() as u32),
            attributes: Vec::new(),
        };
        if file.is_symlink() {
            let target = sys::readlinkat(&handle, "", Vec::new())?.into_bytes().into();
            return self.sink.put(Item::Link { name, target, facts }, None);
        } else if !file.is_dir() && !file.is_file() {
            return self.sink.put(Item::Node { name, facts }, None);
        } else if let Some(original) = self.originals.get(&(file.dev(), file.ino())) {
            return self
                .sink
                .put(Item::Twin { name, original: ByteBuf::from(original.as_os_str().as_bytes()) }, None);
        } else if depth > DEPTH_LIMIT {
            return Err(too_deep_or_odd());
        }
        let opened = Opened::new(handle, &file)?;
        let facts = Facts { attributes: attributes(&opened.0)?, ..facts };
        if file.is_file() {
            if file.nlink() > 1 && is_open && depth > GUESTS_DEPTH && path.as_os_str().len() < 4000 {
                self.originals.insert((file.dev(), file.ino()), path.into());
            }
            return self.sink.put(Item::File { name, size: file.len(), facts }, Some(&opened.0));
        }
        self.sink.put(Item::Enter(name), None)?;
        let entries = sys::Dir::read_from(&opened.0)?.collect::<Result<Vec<_>, _>>()?;
        for entry in entries.iter().map(|entry| OsStr::from_bytes(entry.file_name().to_bytes())) {
            if entry != "." && entry != ".." {
                self.visit(&opened.0, entry, &path.join(entry), is_open && file.mode() & 0o100 != 0)?;
            }
        }
        self.sink.put(Item::Leave(facts), None)
    }
}

impl Opened {
    fn new(handle: File, file: &Metadata) -> io::Result<Self> {
        let (path, needed) =
            (format!("/proc/self/fd/{}", handle.as_raw_fd()), if file.is_dir() { 0o500 } else { 0o400 });
        let access = if file.is_dir() { Access::READ_OK | Access::EXEC_OK } else { Access::READ_OK };
        // Root needs no permission, and may be on a mount that is read-only.
        if file.mode() & needed == needed || sys::accessat(sys::CWD, &path, access, AtFlags::EACCESS).is_ok()
        {
            return Ok(Self(File::open(path)?, None));
        }
        std::fs::set_permissions(&path, Permissions::from_mode(file.mode() | needed))?;
        Ok(Self(File::open(path)?, Some(file.permissions())))
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        let _ = self.1.take().map(|permissions| self.0.set_permissions(permissions));
    }
}

impl Facts {
    fn apply(&self, file: &File) -> io::Result<()> {
        for (name, value) in self.attributes.iter().filter(|(name, _)| name.starts_with(b"user.")) {
            sys::fsetxattr(file, OsStr::from_bytes(name), value, XattrFlags::empty())?;
        }
        sys::fchmod(file, Mode::from_raw_mode(self.mode & 0o1777))?;
        Ok(sys::futimens(file, &self.times())?)
    }

    fn times(&self) -> Timestamps {
        let time = Timespec { tv_sec: self.modified.0, tv_nsec: self.modified.1.min(999_999_999).into() };
        Timestamps { last_access: time, last_modification: time }
    }
}

/// The user's, among which are an overlay's marks.
fn attributes(file: &File) -> io::Result<Vec<(ByteBuf, ByteBuf)>> {
    const LIMIT: usize = 64 << 10;
    let mut names = Vec::with_capacity(LIMIT);
    if let Err(error) = sys::flistxattr(file, spare_capacity(&mut names)) {
        return if error == Errno::NOTSUP { Ok(Vec::new()) } else { Err(error.into()) };
    }
    let read = |name: &[u8]| {
        let mut value = Vec::with_capacity(LIMIT);
        sys::fgetxattr(file, OsStr::from_bytes(name), spare_capacity(&mut value))?;
        Ok((ByteBuf::from(name), value.into()))
    };
    names.split(|byte| *byte == 0).filter(|name| name.starts_with(b"user.")).map(read).collect()
}

fn each_piece(
    mut file: &File,
    size: u64,
    mut take: impl FnMut(u64, &mut io::Take<&File>) -> io::Result<()>,
) -> io::Result<()> {
    let mut end = 0;
    loop {
        let start = match sys::seek(file, sys::SeekFrom::Data(end)) {
            Ok(start) if start < size => start,
            Ok(_) | Err(Errno::NXIO) => return Ok(()),
            Err(error) => return Err(error.into()),
        };
        end = sys::seek(file, sys::SeekFrom::Hole(start))?.clamp(start + 1, size);
        file.seek(SeekFrom::Start(start))?;
        take(start, &mut file.take(end - start))?;
    }
}

fn split(path: &Path) -> io::Result<(File, &OsStr)> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    Ok((File::open(parent)?, name))
}

fn too_deep_or_odd() -> io::Error {
    io::Error::other(format!("a path is not valid, or more than {DEPTH_LIMIT} folders deep"))
}
