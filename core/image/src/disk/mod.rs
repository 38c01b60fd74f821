//! Read-only disks, made from entries in any order, without root and in bounded memory.

mod builder;
mod erofs;
mod folder;
mod sparse;
mod tree;
mod unpack;

use std::collections::BTreeMap;
use std::io::Read;

pub use builder::Builder;
pub use erofs::{Inode, Kind, Node, Reader};
pub use folder::{add_folder, walk};
pub(crate) use sparse::ZEROS;
pub use unpack::unpack;

/// All that an entry has beside its name and content.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attributes {
    /// Permissions, with the set-id and sticky bits.
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    /// Seconds and nanoseconds.
    pub modified: (i64, u32),
    /// Those that a disk cannot hold, or that would steer an overlay, are dropped.
    pub xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
}

pub enum Content<'a> {
    Folder,
    File { size: u64, data: &'a mut dyn Read },
    Symlink(&'a [u8]),
    CharacterDevice { major: u32, minor: u32 },
    BlockDevice { major: u32, minor: u32 },
    Fifo,
}
