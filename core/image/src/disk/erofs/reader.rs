//! Reads the disks that the writer makes, and no others.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

use super::{BLOCK, Inode, Kind, MAGIC, SLOT, SUPERBLOCK_AT, folders, get, superblock, xattrs};
use crate::disk::sparse::read_at;

pub struct Reader {
    file: File,
    inodes_at: u64,
    pub root: u64,
}

pub struct Node {
    pub inode: Inode,
    pub kind: Kind,
    pub xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
    data_at: u64,
}

impl Reader {
    pub fn new(file: File) -> io::Result<Self> {
        let bytes = read_at(&file, SUPERBLOCK_AT, superblock::LENGTH)?;
        if get(&bytes, 0, 4) != u64::from(MAGIC) {
            return Err(damaged());
        }
        let inodes_at = get(&bytes, superblock::INODES_BLOCK, 4) * BLOCK;
        Ok(Self { file, inodes_at, root: get(&bytes, superblock::ROOT, 2) })
    }

    pub fn node(&self, number: u64) -> io::Result<Node> {
        let offset = self.inodes_at + u64::from(u32::try_from(number).map_err(|_| damaged())?) * SLOT;
        let inode = Inode::decode(&read_at(&self.file, offset, Inode::LENGTH)?);
        let xattrs_at = offset + Inode::LENGTH as u64;
        let xattrs =
            xattrs::decode(&read_at(&self.file, xattrs_at, inode.xattrs_length)?).ok_or_else(damaged)?;
        let data_at = if inode.is_inline {
            xattrs_at + inode.xattrs_length as u64
        } else {
            u64::from(inode.place) * BLOCK
        };
        Ok(Node { kind: Kind::of(inode.mode).ok_or_else(damaged)?, inode, xattrs, data_at })
    }

    /// Good until the next call.
    pub fn data(&self, node: &Node) -> io::Result<impl Read> {
        (&self.file).seek(SeekFrom::Start(node.data_at))?;
        Ok((&self.file).take(node.inode.size))
    }

    /// One block of a node's data.
    pub fn block(&self, node: &Node, index: u64) -> io::Result<Vec<u8>> {
        let length = node.inode.size.saturating_sub(index * BLOCK).min(BLOCK);
        read_at(&self.file, node.data_at + index * BLOCK, length as usize)
    }

    /// The names and inode numbers in one block of a folder, less `.` and `..`.
    pub fn children(&self, folder: &Node, index: u64) -> io::Result<Vec<(Vec<u8>, u64)>> {
        let block = self.block(folder, index)?;
        let entries = folders::decode(&block).ok_or_else(damaged)?.into_iter();
        let children = entries.filter(|(name, _)| !matches!(*name, b"." | b".."));
        Ok(children.map(|(name, number)| (name.to_vec(), number)).collect())
    }
}

fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "an image's disk is damaged")
}
