//! Makes the files that the supervisor gives. An image may have its own in their place, or lack their folders.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, chown, symlink};

use cloche_protocol::agent::Entry;

use crate::{Kernel, Step};

const APPEND_LIMIT: u64 = 16 << 20;

pub fn create(path: &str, entry: &Entry, kernel: &Kernel) -> io::Result<()> {
    match entry {
        Entry::Folder { mode, owner: owner @ 1.. } if matches!(kernel, Kernel::Own) => {
            folder(path, *mode).and_then(|()| chown(path, Some(*owner), Some(*owner)))
        }
        Entry::Folder { mode, .. } => folder(path, *mode),
        Entry::File(contents) => write(path, contents),
        Entry::Link(target) => match symlink(OsStr::from_bytes(target), path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            made => made,
        },
        Entry::Addition { text, fallback } => {
            let mut own = Vec::new();
            if fs::metadata(path).is_ok_and(|file| file.is_file()) {
                File::open(path)?.take(APPEND_LIMIT).read_to_end(&mut own)?;
            }
            match (own.is_empty(), fallback) {
                (true, None) => Ok(()),
                (true, Some(fallback)) => write(path, &[&text[..], fallback].concat()),
                (false, _) => write(path, &[&text[..], &own].concat()),
            }
        }
    }
}

/// An old file is removed first, so that no link of an image's or a command's is followed to one of the agent's.
pub fn write(path: &str, contents: &[u8]) -> io::Result<()> {
    let create = || File::options().write(true).create_new(true).mode(0o644).open(path);
    let file = create().or_else(|_| {
        parent_folder(path)?;
        let _ = fs::remove_file(path);
        create()
    });
    file?.write_all(contents)
}

pub fn folder(path: &str, mode: u32) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(mode).create(path).step(format_args!("create {path}"))
}

pub fn parent_folder(path: &str) -> io::Result<()> {
    folder(path.rsplit_once('/').map_or("/", |(parent, _)| parent), 0o755)
}
