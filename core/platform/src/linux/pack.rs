//! Reads all that a disk image keeps about a file, and cares for the image's own file.

use std::ffi::OsStr;
use std::fs::{File, Metadata, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use rustix::fs::{FallocateFlags, Mode, OFlags};
use rustix::io::Errno;

/// The kernel's bound on a list of attribute names, and on a value.
const XATTR_LIMIT: usize = 64 << 10;

/// A file as a guest sees it: what belongs to this user belongs to root.
pub struct Status {
    /// Type and permissions.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// Seconds and nanoseconds.
    pub modified: (i64, u32),
    /// Major and minor.
    pub device: (u32, u32),
    /// The same for all names of a file that has several.
    pub shared: Option<(u64, u64)>,
}

impl From<&Metadata> for Status {
    fn from(file: &Metadata) -> Self {
        let root_if = |id, own| if id == own { 0 } else { id };
        Self {
            mode: file.mode(),
            uid: root_if(file.uid(), rustix::process::geteuid().as_raw()),
            gid: root_if(file.gid(), rustix::process::getegid().as_raw()),
            modified: (file.mtime(), file.mtime_nsec() as u32),
            device: (rustix::fs::major(file.rdev()), rustix::fs::minor(file.rdev())),
            shared: (file.nlink() > 1 && !file.is_dir()).then(|| (file.dev(), file.ino())),
        }
    }
}

/// The extended attributes that this user may read, of a link itself.
pub fn xattrs(path: &Path) -> io::Result<Vec<(Vec<u8>, Vec<u8>)>> {
    // Most files have none, and need no large buffers.
    if matches!(rustix::fs::llistxattr_query(path), Ok(0) | Err(Errno::NOTSUP)) {
        return Ok(Vec::new());
    }
    let (mut names, mut value, mut found) = (vec![0; XATTR_LIMIT], vec![0; XATTR_LIMIT], Vec::new());
    let length = rustix::fs::llistxattr(path, &mut names[..])?;
    for name in names[..length].split(|byte| *byte == 0).filter(|name| !name.is_empty()) {
        match rustix::fs::lgetxattr(path, OsStr::from_bytes(name), &mut value[..]) {
            Err(Errno::NODATA | Errno::ACCESS) => {}
            length => found.push((name.to_vec(), value[..length?].to_vec())),
        }
    }
    Ok(found)
}

/// Opens a regular file, even if a link or a pipe has just taken its place.
pub fn open_regular(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
}

/// Gives a range of a file back to the file system, where that can take it.
pub fn discard(file: &File, offset: u64, length: u64) {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    let _ = rustix::fs::fallocate(file, flags, offset, length);
}

/// Starts to write a range out, so that a later `sync_all` has little to wait for.
pub fn start_writing(file: &File, offset: u64, length: u64) {
    let (descriptor, flags) = (std::os::fd::AsRawFd::as_raw_fd(file), libc::SYNC_FILE_RANGE_WRITE);
    // SAFETY: the call takes no pointer, and `file` keeps the descriptor open.
    unsafe { libc::sync_file_range(descriptor, offset as i64, length as i64, flags) };
}

/// Makes a file readable by all who can reach it, and writable by none.
pub fn seal(file: &File) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(0o444))
}

/// The bytes that a file takes, which holes do not.
pub fn space_taken(file: &Metadata) -> u64 {
    file.blocks() * 512
}
