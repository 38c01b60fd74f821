//! The archive that the kernel starts from: the agent, and a console for its errors.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use cpio::newc::{Builder, trailer};

const FOLDER: u32 = 0o040_700;
const PROGRAM: u32 = 0o100_755;
const CHARACTER_DEVICE: u32 = 0o020_600;

pub fn build(agent: &Path) -> io::Result<File> {
    let agent = &std::fs::read(agent)?[..];
    let entries = [
        (Builder::new("root").mode(FOLDER), &[][..]),
        (Builder::new("dev").mode(FOLDER), &[]),
        (Builder::new("dev/console").mode(CHARACTER_DEVICE).rdev_major(5).rdev_minor(1), &[]),
        // If the console is late, the agent starts with no stdio, and Rust's runtime then needs this.
        (Builder::new("dev/null").mode(CHARACTER_DEVICE).rdev_major(1).rdev_minor(3), &[]),
        (Builder::new("init").mode(PROGRAM), agent),
    ];
    let mut archive = cloche_platform::memory::file("initramfs")?;
    for (header, contents) in entries {
        let mut entry = header.write(&mut archive, contents.len().try_into().map_err(io::Error::other)?);
        entry.write_all(contents)?;
        entry.finish()?;
    }
    trailer(archive)
}
