//! Applies one layer, a tar stream that may be compressed, to a disk.

mod archive;
mod expand;
mod holes;
mod pax;

use std::io::{self, Read};

use archive::{Archive, Entry};
use tar::EntryType;

use crate::digest::{Digest, Hashing};
use crate::disk::{Builder, Content};
use crate::errors::{malformed, quoted, truncated, unavailable, unreadable, within};
use crate::{Result, limits};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..opq";

pub struct Layer<'a> {
    pub data: Box<dyn Read + Send + 'a>,
    /// The bytes that `data` really has.
    pub size: u64,
    /// The digest and size that the stored form must have, unless that was checked before.
    pub stored: Option<(&'a Digest, u64)>,
    /// The digest that the expanded form must have.
    pub diff_id: Option<&'a Digest>,
}

/// Returns the layer's diff id. `allowance` is the bytes that the image may still expand to.
pub fn apply(
    layer: Layer,
    builder: &mut Builder,
    allowance: &mut u64,
    progress: &(dyn Fn(u64) + Sync),
) -> Result<Digest> {
    *allowance = allowance.saturating_add(layer.size.saturating_mul(limits::EXPANSION_RATIO));
    builder.next_layer();
    let diff_id = layer.diff_id;
    let found = expand::read(layer, progress, |expanded| {
        let mut archive = Archive::new(Hashing::new(expanded, diff_id), allowance);
        while let Some(entry) = archive.next_entry().map_err(unreadable)? {
            add(&entry, &mut archive, builder).map_err(|error| within(quoted(&entry.path), error))?;
        }
        // Some tools leave the mark out of a layer, but there the diff id shows that nothing is lost.
        if diff_id.is_none() && !archive.has_end_mark {
            return Err(truncated("it has no end-of-archive mark"));
        }
        archive.drain().map(|expanded| expanded.digest()).map_err(unreadable)
    })?;
    match diff_id {
        Some(expected) if *expected != found => Err(unavailable(
            format!("it was altered: its content's diff id is {found}, not {expected}"),
            "this copy of the image is damaged or forged: get it from its publisher again",
        )),
        _ => Ok(found),
    }
}

fn add(entry: &Entry, archive: &mut Archive<impl Read>, builder: &mut Builder) -> Result<()> {
    let name_at = entry.path.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1);
    let (folder, name) = entry.path.split_at(name_at);
    if let Some(hidden) = name.strip_prefix(WHITEOUT) {
        return builder.hide(folder, Some(hidden).filter(|hidden| *hidden != OPAQUE));
    }
    let (major, minor) = entry.device;
    let content = match entry.kind {
        EntryType::Link => return builder.add_hard_link(&entry.path, &entry.target),
        EntryType::Directory => Content::Folder,
        EntryType::Symlink => Content::Symlink(&entry.target),
        EntryType::Char => Content::CharacterDevice { major, minor },
        EntryType::Block => Content::BlockDevice { major, minor },
        EntryType::Fifo => Content::Fifo,
        EntryType::Regular => {
            Content::File { size: entry.size, data: &mut holes::Filled::new(archive, entry) }
        }
        kind => return Err(malformed(format!("its type, {}, is unknown", quoted([kind.as_byte()])))),
    };
    builder.add(&entry.path, &entry.attributes, content)
}

fn invalid(what: &str) -> io::Error {
    io::Error::other(malformed(format!("it is not a valid tar archive: {what}")))
}
