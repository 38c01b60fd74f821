//! Looks paths up in the copy that the guest began with.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use cloche_image::disk::{Kind, Node, Reader};
use cloche_platform::machine::from_guest_bytes;

use super::change_set::Version;

const BLOCK: u64 = 4096;

pub struct Base {
    pub disk: Reader,
    folders: HashMap<u64, BTreeMap<Vec<u8>, u64>>,
}

impl Base {
    pub fn open(disk: &Path) -> io::Result<Self> {
        Ok(Self { disk: Reader::new(File::open(disk)?)?, folders: HashMap::new() })
    }

    /// No link is followed.
    pub fn find(&mut self, path: &Path) -> io::Result<Option<Node>> {
        self.number(path)?.map(|number| self.disk.node(number)).transpose()
    }

    /// What is at a path. A file's bytes are added to `contents`.
    pub fn keep(&mut self, path: &Path, contents: &File) -> io::Result<Option<Version>> {
        let Some(node) = self.find(path)? else { return Ok(None) };
        Ok(Some(match node.kind {
            Kind::File => Version::kept(&mut self.disk.data(&node)?, node.inode.mode.into(), contents)?,
            Kind::Symlink => Version::Link(self.disk.block(&node, 0)?.into()),
            _ => Version::Folder,
        }))
    }

    /// Every path below this one.
    pub fn below(&mut self, path: &Path) -> io::Result<Vec<PathBuf>> {
        let (mut found, mut waiting) =
            (Vec::new(), Vec::from_iter(self.number(path)?.map(|number| (path.to_owned(), number))));
        while let Some((folder, number)) = waiting.pop() {
            for (name, child) in self.children(number)? {
                found.push(folder.join(from_guest_bytes(name)));
                waiting.push((folder.join(from_guest_bytes(name)), *child));
            }
        }
        Ok(found)
    }

    fn number(&mut self, path: &Path) -> io::Result<Option<u64>> {
        let mut number = self.disk.root;
        for name in path {
            let Some(child) = self.children(number)?.get(name.as_encoded_bytes()) else { return Ok(None) };
            number = *child;
        }
        Ok(Some(number))
    }

    fn children(&mut self, number: u64) -> io::Result<&BTreeMap<Vec<u8>, u64>> {
        if !self.folders.contains_key(&number) {
            let node = self.disk.node(number)?;
            let blocks = if node.kind == Kind::Folder { node.inode.size.div_ceil(BLOCK) } else { 0 };
            let children =
                (0..blocks).map(|block| self.disk.children(&node, block)).collect::<io::Result<Vec<_>>>()?;
            self.folders.insert(number, children.into_iter().flatten().collect());
        }
        Ok(&self.folders[&number])
    }
}
