//! Bounds on all that an image or a server sends.

/// An image's layers may expand to this many bytes, plus [`EXPANSION_RATIO`] times their stored size.
pub const FREE_EXPANSION: u64 = 8 << 30;
pub const EXPANSION_RATIO: u64 = 100;
/// Bytes in a disk, and in a stored layer.
pub const DISK: u64 = 1 << 40;
pub const LAYERS: usize = 256;
/// Entries in all layers together, whiteouts and implied folders included.
pub const ENTRIES: usize = 1_000_000;
/// Bytes in the names of all entries together, not counting their folders.
pub const NAMES: usize = 32 << 20;
/// Bytes in one name.
pub const NAME: usize = 255;
/// Bytes in a path, and in a link's target.
pub const PATH: usize = 4095;
/// Names in a path.
pub const DEPTH: usize = 256;
/// Symbolic links followed in one path.
pub const LINKS: usize = 40;
/// Bytes in one entry's extended attributes.
pub const XATTRS: usize = 64 << 10;
/// Bytes in a tar entry's extended header, and in its map of holes.
pub const TAR_HEADER: u64 = 1 << 20;
/// The base-2 logarithm of the bytes in a zstd window.
pub const ZSTD_WINDOW_LOG: u32 = 25;
/// Bytes in a manifest, an index or an image's configuration.
pub const DOCUMENT: u64 = 4 << 20;
/// Indexes within indexes.
pub const NESTING: usize = 4;
/// Bytes kept of `/etc/passwd`, and of `/etc/group`.
pub const ACCOUNTS: u64 = 256 << 10;
