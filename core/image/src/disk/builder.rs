//! Merges entries into one tree. Paths mean what they would inside the image: `..` stops at its root, and
//! so does a link.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Take};
use std::path::{Path, PathBuf};

use super::erofs::{Kind, Writer};
use super::tree::{NodeId, ROOT, Tree};
use super::{Attributes, Content};
use crate::errors::{malformed, over_limit, quoted, store_failed};
use crate::{Result, limits};

/// Writes an EROFS disk. After an error, the disk is of no use.
pub struct Builder {
    path: PathBuf,
    writer: Writer,
    tree: Tree,
    entries: usize,
}

/// The names from the root down, each with its node if it has one yet.
type Trail = Vec<(Vec<u8>, Option<NodeId>)>;

impl Builder {
    /// Makes a new file at `path`, and a nameless one beside it.
    pub fn create(path: &Path) -> Result<Self> {
        let disk = File::create_new(path).map_err(store_failed)?;
        let scratch = tempfile::tempfile_in(path.parent().unwrap_or(path)).map_err(store_failed)?;
        let mut writer = Writer::new(disk, scratch)?;
        let tree = Tree::new(writer.add(&implied_folder(), Content::Folder)?);
        Ok(Self { path: path.into(), writer, tree, entries: 0 })
    }

    /// Adds an entry and any folders above it. It replaces what was there, but a folder keeps its children.
    pub fn add(&mut self, path: &[u8], attributes: &Attributes, content: Content) -> Result<()> {
        self.count_entry()?;
        if let Content::Symlink(target) = content
            && (target.is_empty() || target.len() > limits::PATH || target.contains(&0))
        {
            return Err(malformed("its target is not a valid path"));
        }
        let record = self.writer.add(attributes, content)?;
        let mut trail = self.follow(path, false)?;
        let (name, old) = match trail.pop() {
            Some(last) => last,
            None if record.kind != Kind::Folder => return Err(malformed("the root is not a folder")),
            None => {
                self.tree.set_record(ROOT, record);
                return Ok(());
            }
        };
        let parent = self.make_folders(trail)?;
        let node = match old.filter(|old| record.kind == Kind::Folder && self.kind(*old) == Kind::Folder) {
            Some(old) => {
                self.tree.set_record(old, record);
                old
            }
            None => self.tree.add_node(record),
        };
        self.tree.bind(parent, &name, node)
    }

    /// Gives the entry at `original` another name.
    pub fn add_hard_link(&mut self, path: &[u8], original: &[u8]) -> Result<()> {
        self.count_entry()?;
        let node = end_of(&self.follow(original, false)?).filter(|node| self.kind(*node) != Kind::Folder);
        let node =
            node.ok_or_else(|| malformed(format!("it links to {}, which is no file", quoted(original))))?;
        let mut trail = self.follow(path, false)?;
        let (name, _) = trail.pop().ok_or_else(|| malformed("the root is not a folder"))?;
        let parent = self.make_folders(trail)?;
        self.tree.bind(parent, &name, node)
    }

    /// From now on, all that was added is a lower layer, which can be hidden.
    pub fn next_layer(&mut self) {
        self.tree.next_layer();
    }

    /// Removes what lower layers have in `folder`: at one name, or at all.
    pub fn hide(&mut self, folder: &[u8], name: Option<&[u8]>) -> Result<()> {
        self.count_entry()?;
        match (end_of(&self.follow(folder, true)?), name) {
            (Some(folder), Some(name)) => self.tree.hide(folder, name),
            (Some(folder), None) => self.tree.hide_children(folder),
            (None, _) => {}
        }
        Ok(())
    }

    /// The data of the regular file that a path leads to.
    pub fn open(&mut self, path: &[u8]) -> Result<Option<Take<File>>> {
        let node = self.follow(path, true).ok().and_then(|trail| end_of(&trail));
        let Some(node) = node.filter(|node| self.kind(*node) == Kind::File) else { return Ok(None) };
        let (offset, size) = self.writer.extent(self.tree.record(node))?;
        let mut file = File::open(&self.path).map_err(store_failed)?;
        file.seek(SeekFrom::Start(offset)).map_err(store_failed)?;
        Ok(Some(file.take(size)))
    }

    /// How many count towards [`limits::ENTRIES`].
    pub fn entries(&self) -> usize {
        self.entries
    }

    /// Completes the disk. It does not wait for the system to write it out.
    pub fn finish(self) -> Result<()> {
        self.writer.finish(&self.tree)
    }

    fn follow(&mut self, path: &[u8], follows_last: bool) -> Result<Trail> {
        let mut ahead: Vec<_> = cleaned(path)?.into_iter().rev().map(<[u8]>::to_vec).collect();
        let (mut trail, mut links, mut link_bytes) = (Trail::new(), 0, 0);
        while let Some(name) = ahead.pop() {
            if name == b".." {
                trail.pop();
                continue;
            }
            let node = end_of(&trail).and_then(|folder| self.tree.child(folder, &name));
            let link = node.filter(|node| self.kind(*node) == Kind::Symlink);
            if let Some(link) = link.filter(|_| follows_last || !ahead.is_empty()) {
                let target = self.writer.link_target(self.tree.record(link))?;
                (links, link_bytes) = (links + 1, link_bytes + target.len());
                if links > limits::LINKS || link_bytes > limits::PATH {
                    return Err(over_limit("its path leads through too many symbolic links"));
                }
                if target.starts_with(b"/") {
                    trail.clear();
                }
                ahead.extend(names(&target).rev().map(<[u8]>::to_vec));
            } else if name.len() > limits::NAME {
                return Err(over_limit(format!("a name in its path is over {} bytes", limits::NAME)));
            } else if trail.len() == limits::DEPTH {
                return Err(over_limit(format!("its path is over {} names deep", limits::DEPTH)));
            } else {
                trail.push((name, node));
            }
        }
        Ok(trail)
    }

    fn make_folders(&mut self, trail: Trail) -> Result<NodeId> {
        trail.into_iter().try_fold(ROOT, |parent, (name, node)| {
            let node = match node {
                Some(node) if self.kind(node) == Kind::Folder => node,
                Some(_) => return Err(malformed(format!("{} in its path is not a folder", quoted(name)))),
                None => {
                    self.count_entry()?;
                    self.tree.add_node(self.writer.add(&implied_folder(), Content::Folder)?)
                }
            };
            self.tree.bind(parent, &name, node).map(|()| node)
        })
    }

    fn count_entry(&mut self) -> Result<()> {
        self.entries += 1;
        if self.entries > limits::ENTRIES {
            return Err(over_limit(format!("the image has more than {} entries", limits::ENTRIES)));
        }
        Ok(())
    }

    fn kind(&self, node: NodeId) -> Kind {
        self.tree.record(node).kind
    }
}

fn end_of(trail: &Trail) -> Option<NodeId> {
    trail.last().map_or(Some(ROOT), |(_, node)| *node)
}

/// In an entry's own path, `..` is undone before any link is read.
fn cleaned(path: &[u8]) -> Result<Vec<&[u8]>> {
    if path.len() > limits::PATH {
        return Err(over_limit(format!("its path is over {} bytes", limits::PATH)));
    }
    if path.contains(&0) {
        return Err(malformed("its path has a zero byte"));
    }
    let mut kept = Vec::new();
    for name in names(path) {
        match name {
            b".." => drop(kept.pop()),
            _ => kept.push(name),
        }
    }
    Ok(kept)
}

fn names(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

fn implied_folder() -> Attributes {
    Attributes { mode: 0o755, ..Attributes::default() }
}
