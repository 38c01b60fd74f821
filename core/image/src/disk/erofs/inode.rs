//! Inodes, always in the extended form, which alone has times, 32-bit owners and 64-bit sizes.

use super::{get, put};

const EXTENDED: u64 = 1;
const INLINE: u64 = 2 << 1;

/// The value is the type in a folder's entry.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    File = 1,
    Folder = 2,
    CharacterDevice = 3,
    BlockDevice = 4,
    Fifo = 5,
    Symlink = 7,
}

const MODE_BITS: [(Kind, u16); 6] = [
    (Kind::File, 0o100_000),
    (Kind::Folder, 0o040_000),
    (Kind::CharacterDevice, 0o020_000),
    (Kind::BlockDevice, 0o060_000),
    (Kind::Fifo, 0o010_000),
    (Kind::Symlink, 0o120_000),
];

#[derive(Default)]
pub struct Inode {
    /// Its data follows its extended attributes, and is not in blocks.
    pub is_inline: bool,
    pub xattrs_length: usize,
    /// Type and permissions.
    pub mode: u16,
    pub size: u64,
    /// The first block of its data, or its device number.
    pub place: u32,
    pub serial: u32,
    pub uid: u32,
    pub gid: u32,
    pub modified: (i64, u32),
    pub links: u32,
}

impl Kind {
    pub fn of(mode: u16) -> Option<Self> {
        MODE_BITS.into_iter().find(|(_, bits)| *bits == mode & 0o170_000).map(|(kind, _)| kind)
    }

    pub fn mode(self, permissions: u16) -> u16 {
        let bits = MODE_BITS.into_iter().find(|(kind, _)| *kind == self).map_or(0, |(_, bits)| bits);
        bits | if self == Self::Symlink { 0o777 } else { permissions & 0o7777 }
    }
}

impl Inode {
    pub const LENGTH: usize = 64;

    pub fn encode(&self) -> [u8; Self::LENGTH] {
        // The attributes' 12-byte header counts as one word.
        let xattr_words = self.xattrs_length.saturating_sub(8) as u64 / 4;
        let mut bytes = [0; Self::LENGTH];
        put(&mut bytes, 0, 2, if self.is_inline { EXTENDED | INLINE } else { EXTENDED });
        put(&mut bytes, 2, 2, xattr_words);
        put(&mut bytes, 4, 2, self.mode.into());
        put(&mut bytes, 8, 8, self.size);
        put(&mut bytes, 16, 4, self.place.into());
        put(&mut bytes, 20, 4, self.serial.into());
        put(&mut bytes, 24, 4, self.uid.into());
        put(&mut bytes, 28, 4, self.gid.into());
        put(&mut bytes, 32, 8, self.modified.0 as u64);
        put(&mut bytes, 40, 4, self.modified.1.into());
        put(&mut bytes, 44, 4, self.links.into());
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Self {
        let (word, xattr_words) = (|offset| get(bytes, offset, 4) as u32, get(bytes, 2, 2) as usize);
        Self {
            is_inline: get(bytes, 0, 2) == EXTENDED | INLINE,
            xattrs_length: if xattr_words == 0 { 0 } else { 8 + xattr_words * 4 },
            mode: get(bytes, 4, 2) as u16,
            size: get(bytes, 8, 8),
            place: word(16),
            serial: word(20),
            uid: word(24),
            gid: word(28),
            modified: (get(bytes, 32, 8) as i64, word(40)),
            links: word(44),
        }
    }
}
