//! Writes data as it comes, and inodes once the tree is final. Until then they wait in a scratch file.

use std::fs::File;
use std::io::{Seek, SeekFrom, Write};

use cloche_platform::pack;

use super::{BLOCK, Inode, Kind, MAGIC, SLOT, SUPERBLOCK_AT, folders, put, superblock, xattrs};
use crate::disk::sparse::Appender;
use crate::disk::tree::{NodeId, ROOT, Tree};
use crate::disk::{Attributes, Content};
use crate::errors::{malformed, over_limit, store_failed};
use crate::{Result, limits};

pub struct Writer {
    disk: Appender,
    scratch: Appender,
}

/// Where an inode waits, with its extended attributes and any inline data.
#[derive(Clone, Copy)]
pub struct Record {
    offset: u64,
    length: u32,
    pub kind: Kind,
}

/// What the final tree says about a node.
#[derive(Clone, Copy, Default)]
struct Placement {
    number: u32,
    links: u32,
    parent: NodeId,
}

impl Writer {
    pub fn new(disk: File, scratch: File) -> Result<Self> {
        let mut disk = Appender::new(disk);
        disk.pad_to(BLOCK)?;
        Ok(Self { disk, scratch: Appender::new(scratch) })
    }

    pub fn add(&mut self, attributes: &Attributes, content: Content) -> Result<Record> {
        let Attributes { mode, uid, gid, modified, .. } = *attributes;
        let mut trailer = xattrs::encode(&attributes.xattrs)?;
        let mut inode = Inode { uid, gid, modified, xattrs_length: trailer.len(), ..Inode::default() };
        let kind;
        (kind, inode.size, inode.place) = match content {
            Content::Folder => (Kind::Folder, 0, 0),
            Content::Fifo => (Kind::Fifo, 0, 0),
            Content::CharacterDevice { major, minor } => (Kind::CharacterDevice, 0, device(major, minor)?),
            Content::BlockDevice { major, minor } => (Kind::BlockDevice, 0, device(major, minor)?),
            Content::File { size, data } => (Kind::File, size, self.add_data(data, size)?),
            Content::Symlink(target) if Inode::LENGTH + trailer.len() + target.len() <= BLOCK as usize => {
                inode.is_inline = true;
                trailer.extend(target);
                (Kind::Symlink, target.len() as u64, 0)
            }
            Content::Symlink(mut target) => {
                let size = target.len() as u64;
                (Kind::Symlink, size, self.add_data(&mut target, size)?)
            }
        };
        inode.mode = kind.mode(mode);
        let (offset, bytes) = (self.scratch.position(), [&inode.encode()[..], &trailer].concat());
        self.scratch.append(&bytes)?;
        Ok(Record { offset, length: bytes.len() as u32, kind })
    }

    pub fn link_target(&mut self, record: Record) -> Result<Vec<u8>> {
        match self.recall(record)? {
            (inode, trailer) if inode.is_inline => Ok(trailer[inode.xattrs_length..].to_vec()),
            (inode, _) => self.disk.read(u64::from(inode.place) * BLOCK, inode.size as usize),
        }
    }

    /// The offset and size of a file's data, which is on the disk when this returns.
    pub fn extent(&mut self, record: Record) -> Result<(u64, u64)> {
        let (inode, _) = self.recall(record)?;
        self.disk.file()?;
        Ok((u64::from(inode.place) * BLOCK, inode.size))
    }

    pub fn finish(mut self, tree: &Tree) -> Result<()> {
        let (order, mut placements) = survey(tree);
        let start = self.disk.position();
        let mut next_block = (start + number_inodes(tree, &order, &mut placements)).div_ceil(BLOCK);
        let mut large_folders = Vec::new();
        for (&node, serial) in order.iter().zip(1..) {
            let (record, placement) = (tree.record(node), placements[node as usize]);
            let (mut inode, mut trailer) = self.recall(record)?;
            (inode.serial, inode.links) = (serial, placement.links);
            if record.kind == Kind::Folder {
                inode.size = folder_size(tree, &placements, node);
                inode.is_inline = fits_inline(record, inode.size);
                if inode.is_inline {
                    trailer.extend(folder_blocks(tree, &placements, node).flatten());
                } else {
                    inode.place = next_block as u32;
                    next_block += inode.size.div_ceil(BLOCK);
                    large_folders.push(node);
                }
            }
            self.disk.pad_to(start + u64::from(placement.number) * SLOT)?;
            self.disk.append(&inode.encode())?;
            self.disk.append(&trailer)?;
        }
        self.end_block()?;
        for block in large_folders.into_iter().flat_map(|node| folder_blocks(tree, &placements, node)) {
            self.disk.append(&block)?;
            self.end_block()?;
        }
        self.discard_unreached(tree, &placements)?;

        let mut bytes = [0; superblock::LENGTH];
        put(&mut bytes, 0, 4, MAGIC.into());
        put(&mut bytes, superblock::BLOCK_BITS, 1, BLOCK.ilog2().into());
        put(&mut bytes, superblock::ROOT, 2, placements[ROOT as usize].number.into());
        put(&mut bytes, superblock::INODE_COUNT, 8, order.len() as u64);
        put(&mut bytes, superblock::BLOCK_COUNT, 4, next_block);
        put(&mut bytes, superblock::INODES_BLOCK, 4, start / BLOCK);
        let mut file = self.disk.file()?;
        file.seek(SeekFrom::Start(SUPERBLOCK_AT)).and_then(|_| file.write_all(&bytes)).map_err(store_failed)
    }

    fn add_data(&mut self, data: &mut dyn std::io::Read, size: u64) -> Result<u32> {
        let start = self.disk.position();
        if start.saturating_add(size) > limits::DISK {
            return Err(over_limit(format!("the disk would be over {} GiB", limits::DISK >> 30)));
        }
        self.disk.copy(data, size)?;
        self.end_block()?;
        Ok((start / BLOCK) as u32)
    }

    fn end_block(&mut self) -> Result<()> {
        self.disk.append(&crate::disk::ZEROS[..(self.disk.position().wrapping_neg() % BLOCK) as usize])
    }

    fn recall(&mut self, record: Record) -> Result<(Inode, Vec<u8>)> {
        let mut bytes = self.scratch.read(record.offset, record.length as usize)?;
        let trailer = bytes.split_off(Inode::LENGTH);
        Ok((Inode::decode(&bytes), trailer))
    }

    /// Frees the data of files that a later layer replaced or removed.
    fn discard_unreached(&mut self, tree: &Tree, placements: &[Placement]) -> Result<()> {
        let unreached = (0..).zip(placements).filter(|(_, placement)| placement.links == 0);
        let mut runs: Vec<std::ops::Range<u32>> = Vec::new();
        for record in unreached.map(|(node, _)| tree.record(node)).filter(|record| record.kind == Kind::File)
        {
            let (inode, _) = self.recall(record)?;
            let end = inode.place + inode.size.div_ceil(BLOCK) as u32;
            match runs.last_mut() {
                Some(run) if run.end == inode.place => run.end = end,
                _ => runs.push(inode.place..end),
            }
        }
        let file = self.disk.file()?;
        for run in runs {
            pack::discard(file, u64::from(run.start) * BLOCK, run.len() as u64 * BLOCK);
        }
        Ok(())
    }
}

/// The nodes that the root reaches, with each folder's children side by side, and their link counts.
fn survey(tree: &Tree) -> (Vec<NodeId>, Vec<Placement>) {
    let (mut order, mut placements) = (vec![ROOT], vec![Placement::default(); tree.node_count()]);
    placements[ROOT as usize].links = 2;
    let mut visited = 0;
    while let Some(&parent) = order.get(visited) {
        for (_, child) in tree.children(parent) {
            let is_folder = tree.record(child).kind == Kind::Folder;
            let placement = &mut placements[child as usize];
            if placement.links == 0 {
                order.push(child);
            }
            placement.parent = parent;
            placement.links += 1 + u32::from(is_folder);
            placements[parent as usize].links += u32::from(is_folder);
        }
        visited += 1;
    }
    (order, placements)
}

/// Says how many bytes the inodes take.
fn number_inodes(tree: &Tree, order: &[NodeId], placements: &mut [Placement]) -> u64 {
    // Some C libraries take an entry whose inode is 0 for a deleted one.
    let mut end = SLOT;
    for &node in order {
        let record = tree.record(node);
        let listing = (record.kind == Kind::Folder).then(|| folder_size(tree, placements, node));
        let length =
            u64::from(record.length) + listing.filter(|size| fits_inline(record, *size)).unwrap_or(0);
        // Inline data may not cross the end of a block.
        let start = if end % BLOCK + length > BLOCK { end.next_multiple_of(BLOCK) } else { end };
        placements[node as usize].number = (start / SLOT) as u32;
        end = (start + length).next_multiple_of(SLOT);
    }
    end
}

fn fits_inline(record: Record, size: u64) -> bool {
    u64::from(record.length) + size <= BLOCK
}

fn folder_size(tree: &Tree, placements: &[Placement], folder: NodeId) -> u64 {
    folder_blocks(tree, placements, folder)
        .fold(0, |size, block| size.next_multiple_of(BLOCK) + block.len() as u64)
}

fn folder_blocks(tree: &Tree, placements: &[Placement], folder: NodeId) -> impl Iterator<Item = Vec<u8>> {
    let mut dots = [(&b"."[..], folder), (b"..", placements[folder as usize].parent)].into_iter().peekable();
    let mut children = tree.children(folder).peekable();
    let sorted = std::iter::from_fn(move || {
        dots.next_if(|dot| children.peek().is_none_or(|child| dot.0 < child.0)).or_else(|| children.next())
    });
    folders::encode(sorted.map(|(name, node)| folders::Entry {
        name,
        number: placements[node as usize].number,
        kind: tree.record(node).kind,
    }))
}

fn device(major: u32, minor: u32) -> Result<u32> {
    if major >= 1 << 12 || minor >= 1 << 20 {
        return Err(malformed("its device number is larger than Linux has"));
    }
    Ok(minor & 0xff | major << 8 | (minor >> 8) << 20)
}
