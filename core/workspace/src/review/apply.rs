//! Writes a change set to its folder, or takes it back. Each path is as it was or as it will be, so
//! either can be run again after an interruption.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use cloche_platform::beneath::{Found, Root};
use cloche_platform::machine::from_guest_bytes;
use cloche_protocol::Error;

use super::change_set::{APPLIED, BEGUN, Version, is_same};
use super::{ChangeSet, PathChange, Standing, failed};
use crate::{invalid, shown};

/// What an apply or an undo did.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Applied {
    /// The files and links that it wrote or removed.
    pub changed: usize,
    /// Paths that were left alone, as they have changed on the host since.
    pub conflicts: Vec<PathBuf>,
    /// Those of the chosen changes that are never applied.
    pub left_out: Vec<PathChange>,
}

struct Step<'a> {
    change: &'a PathChange,
    from: &'a Option<Version>,
    to: &'a Option<Version>,
}

impl ChangeSet {
    /// Applies the files: all that are pending, or all at and below `paths`, ignored ones included.
    /// A set with commits stays pending, so that `prune` keeps them.
    pub fn apply_files(&self, paths: &[PathBuf]) -> Result<Applied, Error> {
        self.apply_with(paths, |_| Ok(false))
    }

    /// `take` is given the bundle, and says whether git has its commits now.
    #[doc(hidden)]
    pub fn apply_with(
        &self,
        paths: &[PathBuf],
        take: impl FnOnce(&Path) -> Result<bool, Error>,
    ) -> Result<Applied, Error> {
        let mark = |name| {
            fs::write(self.folder.join(name), "").map_err(|error| failed("write to", &self.folder, &error))
        };
        mark(BEGUN)?;
        let applied = self.walk(paths, false)?;
        if paths.is_empty()
            && self.bundle().map_or(Ok(true), |bundle| take(&bundle))?
            && applied.conflicts.is_empty()
        {
            mark(APPLIED)?;
        }
        Ok(applied)
    }

    /// Puts back what an apply changed: all of it, or all at and below `paths`.
    pub fn undo(&self, paths: &[PathBuf]) -> Result<Applied, Error> {
        if !self.folder.join(BEGUN).exists() {
            return Err(invalid(
                format!("the change set {} was never applied", self.id),
                "`cloche changes ls` says which were",
            ));
        }
        let _ = fs::remove_file(self.folder.join(APPLIED));
        self.walk(paths, true)
    }

    /// The changes at and below `paths`, or all.
    pub(super) fn chosen(&self, paths: &[PathBuf]) -> Result<Vec<PathChange>, Error> {
        let mut changes = self.changes()?;
        if let Some(unknown) =
            paths.iter().find(|path| !changes.iter().any(|change| change.path.starts_with(path)))
        {
            return Err(invalid(
                format!("the change set {} has no change to {}", self.id, shown(unknown)),
                "`cloche diff` shows what it has",
            ));
        }
        changes.retain(|change| paths.is_empty() || paths.iter().any(|path| change.path.starts_with(path)));
        Ok(changes)
    }

    fn walk(&self, paths: &[PathBuf], undoes: bool) -> Result<Applied, Error> {
        let lock = |path: &Path| {
            File::open(path)
                .and_then(|lock| lock.lock().map(|()| lock))
                .map_err(|error| failed("use", path, &error))
        };
        let (_locks, changes) = ([lock(&self.folder)?, lock(&self.workspace)?], self.chosen(paths)?);
        let root = Root::open(&self.workspace).map_err(|error| failed("use", &self.workspace, &error))?;
        let (mut applied, mut steps) = (Applied::default(), Vec::new());
        for change in &changes {
            let is_asked = |part: &PathBuf| {
                paths.iter().any(|path| path.starts_with(part) && change.path.starts_with(path))
            };
            let (from, to) = if undoes { (&change.new, &change.old) } else { (&change.old, &change.new) };
            match &change.standing {
                Standing::Pending => steps.push(Step { change, from, to }),
                Standing::Ignored(part) if is_asked(part) => steps.push(Step { change, from, to }),
                Standing::Dropped(part) if is_asked(part) => applied.left_out.push(change.clone()),
                Standing::LeftOut(_) => applied.left_out.push(change.clone()),
                _ => {}
            }
        }
        let at = |step: &Step, error| failed("change", &self.workspace.join(&step.change.path), &error);
        // What must go goes from the leaves up, and then the rest comes from the root down.
        for step in steps.iter().rev().filter(|step| step.clears()) {
            let remove = || {
                Ok(self.is(&root, &step.change.path, step.from)?
                    && root.remove(&step.change.path, *step.from == Some(Version::Folder))?)
            };
            applied.changed += usize::from(
                remove().map_err(|error| at(step, error))? && step.to.is_none() && !step.change.is_folder(),
            );
        }
        for step in &steps {
            match self.put(&root, step).map_err(|error| at(step, error))? {
                Some(is_written) => applied.changed += usize::from(is_written && !step.change.is_folder()),
                None => applied.conflicts.push(step.change.path.clone()),
            }
        }
        Ok(applied)
    }

    /// Whether it wrote something. `None` for a conflict.
    fn put(&self, root: &Root, step: &Step) -> io::Result<Option<bool>> {
        let (path, found) = (&step.change.path, root.find(&step.change.path)?);
        let is_gone = step.to.is_none() && (step.change.is_folder() || matches!(found, Found::Other));
        if is_gone || self.is(root, path, step.to)? {
            return Ok(Some(false));
        }
        if !self.is(root, path, if step.clears() { &None } else { step.from })? {
            return Ok(None);
        }
        match step.to {
            Some(Version::File { offset, size, mode }) => {
                // A file keeps the host's permissions, and only becomes executable or not.
                let usual = if let Found::File(_, own) = found { own } else { mode & 0o644 | 0o600 };
                let mode =
                    if mode & 0o100 == 0 { usual & !0o111 } else { usual | 0o100 | (usual & 0o044) >> 2 };
                root.put_file(path, mode, self.contents(*offset, *size)?)?;
            }
            Some(Version::Link(target)) => root.put_link(path, &from_guest_bytes(target))?,
            Some(Version::Folder) => root.put_folder(path)?,
            None | Some(Version::Unknown) => return Ok(None),
        }
        Ok(Some(true))
    }

    fn is(&self, root: &Root, path: &Path, version: &Option<Version>) -> io::Result<bool> {
        Ok(match (root.find(path)?, version) {
            (Found::Nothing, None) | (Found::Folder, Some(Version::Folder)) => true,
            (Found::Link(found), Some(Version::Link(target))) => found == from_guest_bytes(target),
            (Found::File(file, own), Some(Version::File { offset, size, mode })) => {
                (own ^ mode) & 0o100 == 0 && is_same(file, self.contents(*offset, *size)?)?
            }
            _ => false,
        })
    }
}

impl Step<'_> {
    /// Whether the old must be removed first: a folder can neither replace nor be replaced.
    fn clears(&self) -> bool {
        self.from.is_some() && (self.to.is_none() || [self.from, self.to].contains(&&Some(Version::Folder)))
    }
}
