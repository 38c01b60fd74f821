//! Makes the files that the supervisor gives. An image may have its own in their place, or lack their folders.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, chown, symlink};
use std::path::Path;

use cloche_protocol::agent::{Bundle, Entry};
use rustix::fs::{AtFlags, Mode, OFlags, openat, renameat, symlinkat, unlinkat};
use rustix::io::Errno;

use crate::journal::{Content, FILE_LIMIT, Journal};
use crate::places::{Places, locate};
use crate::{Kernel, Step};

const STAGED: &str = ".cloche-staged";

pub struct Entries {
    pub places: Places,
    /// Only an image has one, as only an image can be stored again.
    journal: Option<Journal>,
}

impl Entries {
    pub fn new(places: Places, has_image: bool) -> Self {
        Self { places, journal: has_image.then(Journal::default) }
    }

    pub fn create(&mut self, path: &str, entry: &Entry, kernel: &Kernel) -> io::Result<()> {
        match entry {
            Entry::Folder { mode, owner } => {
                let count = self.places.made.len();
                let folder = self.places.folder(path.as_ref(), *mode)?;
                // A setup step may count on these, so its result keeps them.
                self.places.made.truncate(count);
                if *owner != 0 && matches!(kernel, Kernel::Own) {
                    self.places.check(folder)?;
                    chown(path, Some(*owner), Some(*owner))?;
                }
                Ok(())
            }
            Entry::File(contents) => self.write(path, contents),
            Entry::Link(target) => match self.link(path, OsStr::from_bytes(target)) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
                made => made,
            },
            Entry::Bundle(bundle) => self.bundle(path, bundle),
        }
    }

    pub fn write(&mut self, path: &str, contents: &[u8]) -> io::Result<()> {
        self.replace(path, contents, "")
    }

    /// Gives the image its own files back, before it is stored.
    pub fn withdraw(&mut self) -> io::Result<()> {
        self.journal.take().map_or(Ok(()), |journal| journal.undo(&self.places.made))
    }

    /// An old file is renamed over, so that no link of an image's or a command's is followed, and a running
    /// process never finds it missing or half written.
    fn replace(&mut self, path: &str, contents: &[u8], addition: &str) -> io::Result<()> {
        let (parent, name) = self.places.parent_of(path.as_ref())?;
        if let Some(journal) = &mut self.journal {
            journal.note(path, Content::File(contents.into()), addition);
        }
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let create = |name: &OsStr| openat(&parent, name, flags, Mode::from_raw_mode(0o644));
        match create(name) {
            Err(Errno::EXIST) => {}
            file => return File::from(file?).write_all(contents),
        }
        let remove_staged = || _ = unlinkat(&parent, STAGED, AtFlags::empty());
        remove_staged();
        let written = File::from(create(STAGED.as_ref())?).write_all(contents);
        written.and_then(|()| Ok(renameat(&parent, STAGED, &parent, name)?)).inspect_err(|_| remove_staged())
    }

    fn link(&mut self, path: &str, target: &OsStr) -> io::Result<()> {
        // The `host` image has hundreds, in folders that were just made.
        let Some(journal) = &mut self.journal else { return symlink(target, path) };
        let (parent, name) = self.places.parent_of(path.as_ref())?;
        journal.note(path, Content::Link(target.into()), "");
        Ok(symlinkat(target, parent, name)?)
    }

    fn bundle(&mut self, path: &str, Bundle { text, usual, named, fallback }: &Bundle) -> io::Result<()> {
        let own = usual.iter().find_map(|path| self.certificates(path));
        let Some(mut rest) = own.or_else(|| fallback.clone()) else { return Ok(()) };
        // It is a link to a bundle that is done.
        if rest.starts_with(text) {
            return Ok(());
        }
        for more in named.iter().filter_map(|path| self.certificates(path)) {
            if !rest.contains(&more) {
                rest += if rest.is_empty() || rest.ends_with('\n') { "" } else { "\n" };
                rest += &more;
            }
        }
        self.replace(path, format!("{text}{rest}").as_bytes(), text)
    }

    fn certificates(&self, path: &str) -> Option<String> {
        let place = File::from(locate(path).ok()?);
        self.places.check(&place).ok()?;
        place.metadata().ok().filter(|file| file.is_file() && file.len() <= FILE_LIMIT)?;
        let text = String::from_utf8_lossy(&fs::read(path).ok()?).into_owned();
        text.contains("CERTIFICATE-----").then_some(text)
    }
}

/// For the agent's own paths, which no image has a say in.
pub fn folder(path: impl AsRef<Path>, mode: u32) -> io::Result<()> {
    let path = path.as_ref();
    DirBuilder::new().recursive(true).mode(mode).create(path).step(format_args!("create {}", path.display()))
}
