//! A disk's files as a tree on the host, for an engine that cannot mount it.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::path::Path;

use cloche_platform::unpack::{Folder, finish, remove_tree};

use super::erofs::{BLOCK, Kind, Reader};
use super::sparse::Appender;
use crate::errors::store_failed;
use crate::{Result, limits};

struct Unpacker {
    reader: Reader,
    /// Has a name for each file with several, as the folder of its first may be closed by then.
    shared: Folder,
    seen: HashSet<u64>,
}

/// Makes `name` in `parent` from a [`Builder`](super::Builder)'s disk, less owners, devices and set-id bits.
pub fn unpack(disk: &Path, parent: &Path, name: &str) -> Result<()> {
    let shared_name = format!("{name}.links");
    let open = || {
        let (reader, folder) = (Reader::new(File::open(disk)?)?, Folder::open(parent)?);
        let shared = folder.create_folder(shared_name.as_bytes())?;
        Ok((Unpacker { reader, shared, seen: HashSet::new() }, folder))
    };
    let (mut unpacker, folder) = open().map_err(store_failed)?;
    let made = unpacker.make(&folder, name.as_bytes(), unpacker.reader.root, 0);
    made.and_then(|()| remove_tree(&parent.join(shared_name)))
        .and_then(|_| folder.sync_everything())
        .map_err(|error| error.downcast().unwrap_or_else(store_failed))
}

impl Unpacker {
    fn make(&mut self, parent: &Folder, name: &[u8], number: u64, depth: usize) -> io::Result<()> {
        if self.seen.contains(&number) {
            return parent.create_hard_link(name, &self.shared, number.to_string().as_bytes());
        }
        let node = self.reader.node(number)?;
        let inode = &node.inode;
        match node.kind {
            Kind::CharacterDevice | Kind::BlockDevice => return Ok(()),
            Kind::Fifo => parent.create_fifo(name, inode.mode)?,
            Kind::Symlink => parent.create_symlink(name, &self.reader.block(&node, 0)?)?,
            Kind::File => {
                let mut file = Appender::for_size(parent.create_file(name)?, inode.size);
                file.copy(&mut self.reader.data(&node)?, inode.size).map_err(io::Error::other)?;
                finish(file.file().map_err(io::Error::other)?, inode.mode, &node.xattrs)?;
            }
            Kind::Folder if depth > limits::DEPTH => return Err(io::ErrorKind::InvalidData.into()),
            Kind::Folder => {
                let folder = parent.create_folder(name)?;
                for block in 0..inode.size.div_ceil(BLOCK) {
                    for (name, number) in self.reader.children(&node, block)? {
                        self.make(&folder, &name, number, depth + 1)?;
                    }
                }
                // Root has no capability there, and images count on its writing in any folder.
                finish(folder, inode.mode | 0o700, &node.xattrs)?;
            }
        }
        if node.kind != Kind::Folder && inode.links > 1 {
            self.shared.create_hard_link(number.to_string().as_bytes(), parent, name)?;
            self.seen.insert(number);
        }
        parent.set_modified(name, inode.modified)
    }
}
