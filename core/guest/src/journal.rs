//! What cloche put into an image, so that a setup step's result can be stored without it.

use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::{Path, PathBuf};

/// The largest file of an image's that is read.
pub const FILE_LIMIT: u64 = 16 << 20;

#[derive(Default)]
pub struct Journal(Vec<Record>);

#[derive(PartialEq)]
pub enum Content {
    File(Vec<u8>),
    Link(PathBuf),
}

struct Record {
    path: PathBuf,
    before: Option<(Content, Metadata)>,
    after: Content,
    /// The part that must go even if the file has changed since.
    addition: String,
}

impl Journal {
    /// Comes before the change.
    pub fn note(&mut self, path: &str, after: Content, addition: &str) {
        self.0.push(Record {
            path: path.into(),
            before: read(path.as_ref()),
            after,
            addition: addition.into(),
        });
    }

    /// What a command has changed is the command's, and stays. So do the `folders` that it has put something in.
    pub fn undo(self, folders: &[PathBuf]) -> io::Result<()> {
        for Record { path, before, after, addition } in self.0.into_iter().rev() {
            match read(&path) {
                Some((now, _)) if now == after => put(&path, before)?,
                Some((Content::File(now), file)) if !addition.is_empty() => {
                    let rest = String::from_utf8_lossy(&now).replace(&addition, "");
                    put(&path, Some((Content::File(rest.into()), file)))?;
                }
                _ => {}
            }
        }
        folders.iter().rev().for_each(|folder| drop(fs::remove_dir(folder)));
        Ok(())
    }
}

fn read(path: &Path) -> Option<(Content, Metadata)> {
    let file = path.symlink_metadata().ok()?;
    if file.is_file() && file.len() <= FILE_LIMIT {
        return Some((Content::File(fs::read(path).ok()?), file));
    }
    Some((Content::Link(fs::read_link(path).ok()?), file))
}

fn put(path: &Path, entry: Option<(Content, Metadata)>) -> io::Result<()> {
    fs::remove_file(path)?;
    let Some((content, facts)) = entry else { return Ok(()) };
    match content {
        Content::Link(target) => symlink(target, path)?,
        Content::File(bytes) => {
            let mut file = File::create_new(path)?;
            file.write_all(&bytes)?;
            file.set_modified(facts.modified()?)?;
            file.set_permissions(facts.permissions())?;
        }
    }
    lchown(path, Some(facts.uid()), Some(facts.gid()))
}
