//! A sandbox that runs on after an `apply` changes a folder that is no longer as its copy began. Where the
//! folder holds what an earlier change set wrote, the next one starts from that.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};

use cloche_platform::beneath::Root;

use super::base::Base;
use super::change_set::{BEGUN, Record, Version, is_same};
use super::collect::record;
use super::{ChangeSet, Standing};

pub struct Rebase<'a> {
    pub records: &'a mut BTreeMap<PathBuf, Record>,
    pub contents: &'a File,
    pub base: &'a mut Base,
    /// Whether a path with no record is known to be as it began.
    pub is_complete: bool,
}

impl Rebase<'_> {
    /// `earlier` has the oldest first.
    pub fn onto(&mut self, earlier: &[ChangeSet], workspace: &Path) -> io::Result<()> {
        let mut settled = HashSet::new();
        for set in earlier.iter().rev().filter(|set| set.folder.join(BEGUN).exists()) {
            let root = Root::open(workspace)?;
            for change in set.changes().map_err(io::Error::other)? {
                let was_applied = matches!(change.standing, Standing::Pending | Standing::Ignored(_))
                    && !settled.contains(&change.path)
                    && set.is(&root, &change.path, &change.new).unwrap_or(false);
                if was_applied {
                    settled.insert(change.path.clone());
                    self.start_from(set, &change.path, change.new, change.standing)?;
                }
            }
        }
        Ok(())
    }

    fn start_from(
        &mut self,
        set: &ChangeSet,
        path: &Path,
        applied: Option<Version>,
        standing: Standing,
    ) -> io::Result<()> {
        let mut current = match self.records.remove(path) {
            Some(current) => current,
            None if self.is_complete => record(path, None, self.base.keep(path, self.contents)?, standing),
            None => return Ok(()),
        };
        let is_unchanged = match (&applied, &current.new) {
            (
                Some(Version::File { offset, size, mode }),
                Some(Version::File { offset: own, size: own_size, mode: own_mode }),
            ) => {
                let mut contents = self.contents;
                contents.seek(io::SeekFrom::Start(*own))?;
                (mode ^ own_mode) & 0o100 == 0
                    && is_same(set.contents(*offset, *size)?, contents.take(*own_size))?
            }
            (applied, now) => applied == now,
        };
        if !is_unchanged {
            current.old = match applied {
                Some(Version::File { offset, size, mode }) => {
                    Some(Version::kept(&mut set.contents(offset, size)?, mode, self.contents)?)
                }
                other => other,
            };
            self.records.insert(path.into(), current);
        }
        Ok(())
    }
}
