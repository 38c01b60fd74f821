//! Which name leads to which inode. This is all that a conversion holds in memory, so it is kept small.

use std::collections::BTreeMap;

use super::erofs::Record;
use crate::errors::over_limit;
use crate::{Result, limits};

pub type NodeId = u32;
pub const ROOT: NodeId = 0;

pub struct Tree {
    records: Vec<Record>,
    /// For each node, the last layer that hid its children, so that repeating a whiteout costs nothing.
    swept: Vec<u16>,
    /// By the folder's id and then the name. One map takes far less than one for each folder.
    entries: BTreeMap<Box<[u8]>, Entry>,
    name_bytes: usize,
    layer: u16,
}

#[derive(Clone, Copy)]
struct Entry {
    node: NodeId,
    /// The last layer that made it, or something below it.
    layer: u16,
}

impl Tree {
    pub fn new(root: Record) -> Self {
        Self { records: vec![root], swept: vec![0], entries: BTreeMap::new(), name_bytes: 0, layer: 0 }
    }

    pub fn next_layer(&mut self) {
        self.layer = self.layer.saturating_add(1);
    }

    pub fn node_count(&self) -> usize {
        self.records.len()
    }

    pub fn record(&self, node: NodeId) -> Record {
        self.records[node as usize]
    }

    pub fn set_record(&mut self, node: NodeId, record: Record) {
        self.records[node as usize] = record;
    }

    pub fn add_node(&mut self, record: Record) -> NodeId {
        self.records.push(record);
        self.swept.push(self.layer);
        self.records.len() as NodeId - 1
    }

    pub fn child(&self, folder: NodeId, name: &[u8]) -> Option<NodeId> {
        self.entries.get(&key(folder, name)).map(|entry| entry.node)
    }

    /// Sorted by name.
    pub fn children(&self, folder: NodeId) -> impl Iterator<Item = (&[u8], NodeId)> {
        let range = self.entries.range(key(folder, b"")..key(folder + 1, b""));
        range.map(|(key, entry)| (&key[size_of::<NodeId>()..], entry.node))
    }

    /// Makes a name lead to a node, and marks it as this layer's.
    pub fn bind(&mut self, folder: NodeId, name: &[u8], node: NodeId) -> Result<()> {
        let entry = self.entries.entry(key(folder, name)).or_insert_with(|| {
            self.name_bytes += name.len();
            Entry { node, layer: 0 }
        });
        (entry.node, entry.layer) = (node, self.layer);
        if self.name_bytes > limits::NAMES {
            return Err(over_limit(format!("the image's file names are over {} MiB", limits::NAMES >> 20)));
        }
        Ok(())
    }

    /// Removes what lower layers have at a name. What this layer has there stays, in whichever order it came.
    pub fn hide(&mut self, folder: NodeId, name: &[u8]) {
        let key = key(folder, name);
        match self.entries.get(&key) {
            Some(entry) if entry.layer == self.layer => self.hide_children(entry.node),
            _ => drop(self.entries.remove(&key)),
        }
    }

    /// The same for every name in a folder.
    pub fn hide_children(&mut self, folder: NodeId) {
        if std::mem::replace(&mut self.swept[folder as usize], self.layer) == self.layer {
            return;
        }
        let (mut after, end) = (key(folder, b""), key(folder + 1, b""));
        while let Some(next) = self.key_between(&after, &end) {
            self.hide(folder, &next[size_of::<NodeId>()..]);
            after = next;
        }
    }

    fn key_between(&self, after: &[u8], end: &[u8]) -> Option<Box<[u8]>> {
        use std::ops::Bound::Excluded;
        self.entries.range::<[u8], _>((Excluded(after), Excluded(end))).next().map(|(key, _)| key.clone())
    }
}

fn key(folder: NodeId, name: &[u8]) -> Box<[u8]> {
    [&folder.to_be_bytes(), name].concat().into()
}
