//! A folder's blocks: each has a table of entries, then their names, sorted for a binary search.

use super::{BLOCK, Kind, get};

const ENTRY: usize = 12;

pub struct Entry<'a> {
    pub name: &'a [u8],
    pub number: u32,
    pub kind: Kind,
}

/// Encodes sorted entries. The blocks are not padded.
pub fn encode<'a>(entries: impl Iterator<Item = Entry<'a>>) -> impl Iterator<Item = Vec<u8>> {
    let mut entries = entries.peekable();
    std::iter::from_fn(move || {
        let (mut chosen, mut length) = (Vec::new(), 0);
        while let Some(entry) = entries.next_if(|entry| length + ENTRY + entry.name.len() <= BLOCK as usize) {
            length += ENTRY + entry.name.len();
            chosen.push(entry);
        }
        let (mut block, mut name_at) = (Vec::with_capacity(length), ENTRY * chosen.len());
        for entry in &chosen {
            block.extend(u64::from(entry.number).to_le_bytes());
            block.extend((name_at as u16).to_le_bytes());
            block.extend([entry.kind as u8, 0]);
            name_at += entry.name.len();
        }
        chosen.iter().for_each(|entry| block.extend(entry.name));
        (length > 0).then_some(block)
    })
}

/// The names and inode numbers in one block.
pub fn decode(block: &[u8]) -> Option<Vec<(&[u8], u64)>> {
    let name_at = |index| get(block, index * ENTRY + 8, 2) as usize;
    let count = name_at(0) / ENTRY;
    let entry = |index| {
        let end = if index + 1 < count { name_at(index + 1) } else { block.len() };
        let name = block.get(name_at(index)..end)?.split(|byte| *byte == 0).next()?;
        Some((name, get(block, index * ENTRY, 8)))
    };
    (0..count).map(entry).collect()
}
