//! Uncompressed EROFS, as Linux 6.12 reads it.
//!
//! A disk is the superblock's block, each file's data as it arrived, all inodes with small folders and
//! links beside them, and last the large folders.

mod folders;
mod inode;
mod reader;
mod writer;
mod xattrs;

pub use inode::{Inode, Kind};
pub use reader::{Node, Reader};
pub use writer::{Record, Writer};

pub const BLOCK: u64 = 4096;
/// An inode's number is its distance from the start of the inodes, in these.
const SLOT: u64 = 32;
const SUPERBLOCK_AT: u64 = 1024;
const MAGIC: u32 = 0xe0f5_e1e2;

/// Offsets in the superblock.
mod superblock {
    pub const LENGTH: usize = 128;
    pub const BLOCK_BITS: usize = 12;
    pub const ROOT: usize = 14;
    pub const INODE_COUNT: usize = 16;
    pub const BLOCK_COUNT: usize = 36;
    pub const INODES_BLOCK: usize = 40;
}

/// A little-endian number of `width` bytes; those past the end count as zero.
fn get(bytes: &[u8], offset: usize, width: usize) -> u64 {
    bytes.iter().skip(offset).take(width).rev().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

fn put(bytes: &mut [u8], offset: usize, width: usize, number: u64) {
    bytes[offset..offset + width].copy_from_slice(&number.to_le_bytes()[..width]);
}
