//! Writes a change set to its folder, or takes it back. Each path is as it was or as it will be, so
//! either can be run again after an interruption.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, UNIX_EPOCH};

use cloche_platform::beneath::{Found, Root};
use cloche_platform::files::{HAS_MODES, open_to_lock};
use cloche_platform::machine::from_guest_bytes;
use cloche_protocol::Error;

use super::change_set::{APPLIED, BEGUN, TAKEN, Version, is_same};
use super::links::{Links, wanted};
use super::{ChangeSet, PathChange, Standing, failed};
use crate::names::fold;
use crate::spellings::Wanted;
use crate::{Spellings, invalid, shown};

const STALE_LIMIT: Duration = Duration::from_secs(3);

/// What an apply or an undo did.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Applied {
    /// The files and links that it wrote or removed.
    pub changed: usize,
    /// Paths that were left alone, as they have changed on the host since.
    pub conflicts: Vec<PathBuf>,
    /// Those of the chosen changes that it must not make, with the reasons.
    pub left_out: Vec<PathChange>,
    /// How many of those were pending, and were left out because of the folder as it is now.
    pub refused: usize,
    /// The ignored files and links among the chosen that it passed over, as they were not named.
    pub skipped: usize,
    /// The repositories that took commits, as in [`ChangeSet::bundles`].
    pub repositories: Vec<PathBuf>,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Apply,
    Undo,
}

struct Step<'a> {
    direction: Direction,
    change: &'a PathChange,
    from: &'a Option<Version>,
    to: &'a Option<Version>,
}

impl ChangeSet {
    /// Applies the files: all that are pending, or all at and below `paths`, ignored ones included.
    /// A set with commits stays pending, so that `prune` keeps them.
    pub fn apply_files(&self, paths: &[PathBuf]) -> Result<Applied, Error> {
        self.apply_with(paths, |_, _| Ok(false))
    }

    /// `take` is given each of the [`bundles`](Self::bundles), and says whether git has its commits now.
    #[doc(hidden)]
    pub fn apply_with(
        &self,
        paths: &[PathBuf],
        mut take: impl FnMut(&Path, &Path) -> Result<bool, Error>,
    ) -> Result<Applied, Error> {
        let mark = |name| {
            fs::write(self.folder.join(name), "").map_err(|error| failed("write to", &self.folder, &error))
        };
        mark(BEGUN)?;
        let ((mut applied, is_whole), bundles) = (self.walk(paths, Direction::Apply)?, self.bundles());
        let mut failure = None;
        // One repository that refuses does not keep the others from their commits.
        for (repository, bundle) in bundles.iter().filter(|_| paths.is_empty()) {
            match take(repository, bundle) {
                Ok(is_taken) => applied.repositories.extend(is_taken.then(|| repository.clone())),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        if applied.repositories.len() == bundles.len() {
            mark(TAKEN)?;
        }
        if is_whole && self.folder.join(TAKEN).exists() {
            mark(APPLIED)?;
        }
        failure.map_or(Ok(applied), Err)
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
        self.walk(paths, Direction::Undo).map(|(undone, _)| undone)
    }

    /// The changes at and below `paths`, or all; and then the others.
    pub(super) fn chosen(&self, paths: &[PathBuf]) -> Result<(Vec<PathChange>, Vec<PathChange>), Error> {
        let changes = self.changes()?;
        if let Some(unknown) =
            paths.iter().find(|path| !changes.iter().any(|change| change.path.starts_with(path)))
        {
            return Err(invalid(
                format!("the change set {} has no change to {}", self.id, shown(unknown)),
                "`cloche diff` shows what it has, and `cloche ls` the names of sandboxes",
            ));
        }
        let is_chosen =
            |change: &PathChange| paths.is_empty() || paths.iter().any(|path| change.path.starts_with(path));
        Ok(changes.into_iter().partition(is_chosen))
    }

    /// Also says whether nothing is pending any more, whichever apply wrote it.
    fn walk(&self, paths: &[PathBuf], direction: Direction) -> Result<(Applied, bool), Error> {
        let lock = |path: &Path| {
            open_to_lock(path)
                .and_then(|lock| lock.lock().map(|()| lock))
                .map_err(|error| failed("use", path, &error))
        };
        let (_locks, (changes, others)) =
            ([lock(&self.folder)?, lock(&self.workspace)?], self.chosen(paths)?);
        let root = Root::open(&self.workspace).map_err(|error| failed("use", &self.workspace, &error))?;
        let mut applied = Applied::default();
        // An undo puts a file back in a folder that is as private as it was.
        let is_removed_parent = |change: &&PathChange| {
            direction == Direction::Undo
                && change.folder_mode.is_some()
                && change.new.is_none()
                && matches!(change.standing, Standing::Pending | Standing::Ignored(_))
                && paths.iter().any(|path| path.starts_with(&change.path))
        };
        let mut steps: Vec<_> =
            others.iter().filter(is_removed_parent).map(|change| Step::new(change, direction)).collect();
        for change in &changes {
            let is_asked = |part: &PathBuf| {
                paths.iter().any(|path| path.starts_with(part) && change.path.starts_with(path))
            };
            match &change.standing {
                Standing::Pending => steps.push(Step::new(change, direction)),
                Standing::Ignored(part) if is_asked(part) => steps.push(Step::new(change, direction)),
                Standing::Ignored(_) => applied.skipped += usize::from(!change.is_folder()),
                Standing::Dropped(part) if !is_asked(part) => {}
                Standing::Dropped(_) | Standing::LeftOut(_) if direction == Direction::Undo => {}
                Standing::Dropped(_) | Standing::LeftOut(_) => applied.left_out.push(change.clone()),
            }
        }
        let never_applied = applied.left_out.len();
        let misread = self.misread_names(&mut steps);
        applied.take_refused(&mut steps, misread);
        let tangled = self.tangled_links(&steps, direction);
        applied.take_refused(&mut steps, tangled);
        self.run(&root, steps, &mut applied)?;
        applied.refused = applied.left_out.len() - never_applied;
        let is_done = |change: &PathChange| {
            change.standing != Standing::Pending
                || change.is_folder()
                || match (root.find(&change.path), &change.new) {
                    (Ok(Found::Other), None) => true,
                    _ => self.is(&root, &change.path, &change.new).unwrap_or(false),
                }
        };
        let is_whole = applied.conflicts.is_empty() && applied.refused == 0 && others.iter().all(is_done);
        Ok((applied, is_whole))
    }

    /// The names were screened before the folder gained others. Drops the removals that a change of case has done.
    fn misread_names<'a>(&self, steps: &mut Vec<Step<'a>>) -> BTreeMap<PathBuf, String> {
        let mut spellings = Spellings::new(&self.workspace);
        // An undo puts back the host's own links, whatever they name.
        let as_wanted = |step: &Step<'a>| {
            let wanted = wanted(&step.change.path, step.to);
            Wanted { leads_to: wanted.leads_to.filter(|_| step.direction == Direction::Apply), ..wanted }
        };
        let all: Vec<_> = steps.iter().map(as_wanted).collect();
        let mut reasons = spellings.refused(&all);
        let written: HashSet<_> = all.iter().filter(|it| !it.is_removed).map(|it| fold(it.path)).collect();
        steps.retain(|Step { change, to, .. }| {
            let Some(part) = to.is_none().then(|| spellings.misspelt_part(&change.path)).flatten() else {
                return true;
            };
            let is_done = written.contains(&fold(&part));
            reasons.extend(
                spellings.refusal(&change.path).filter(|_| !is_done).map(|why| (change.path.clone(), why)),
            );
            !is_done
        });
        reasons
    }

    /// The links were screened before other change sets, or the user, added theirs.
    fn tangled_links(&self, steps: &[Step], direction: Direction) -> BTreeMap<PathBuf, String> {
        let mut links = Links::new(&self.workspace);
        steps.iter().for_each(|step| links.add(&step.change.path, step.from, step.to));
        match direction {
            Direction::Apply => links.refused(),
            Direction::Undo => {
                links.refused_back(humantime::parse_rfc3339(&self.created).unwrap_or(UNIX_EPOCH))
            }
        }
    }

    fn run(&self, root: &Root, mut steps: Vec<Step>, applied: &mut Applied) -> Result<(), Error> {
        let at = |step: &Step, error| failed("change", &self.workspace.join(&step.change.path), &error);
        let mut gone = HashSet::new();
        // What must go goes from the leaves up, and then the rest comes from the root down.
        for step in steps.iter().rev().filter(|step| step.clears()) {
            let remove = || -> io::Result<bool> {
                Ok(self.is(root, &step.change.path, step.from)?
                    && root.remove(&step.change.path, *step.from == Some(Version::Folder))?)
            };
            match remove() {
                Ok(true) if step.to.is_none() => {
                    applied.changed += usize::from(!step.change.is_folder());
                    gone.insert(&step.change.path);
                }
                Ok(_) => {}
                // A name that the file system does not take was never made.
                Err(error) if refuses_name(&error) => {
                    gone.extend(step.to.is_none().then_some(&step.change.path))
                }
                Err(error) => return Err(at(step, error)),
            }
        }
        // Another spelling may be about to take such a path's place.
        steps.retain(|step| !gone.contains(&step.change.path));
        self.outwait_other_spellings(&gone, &steps);
        // New links were judged as if those that go were gone.
        steps.sort_by_key(|step| matches!(step.to, Some(Version::Link(_))));
        let (mut made, mut spellings) = (Vec::new(), Spellings::new(&self.workspace));
        for step in &steps {
            // Only now can the file system say what it takes for the names that have just been made.
            let outcome = match spellings.refusal(&step.change.path) {
                Some(_) if step.to.is_none() => continue,
                Some(why) => Err(why),
                None => match self.put(root, step) {
                    Err(error) if refuses_name(&error) => {
                        Err(format!("this file system does not take its name: {error}"))
                    }
                    outcome => Ok(outcome.map_err(|error| at(step, error))?),
                },
            };
            match outcome {
                Err(why) => applied.left_out.push(step.left_out(why)),
                Ok(Some(true)) => {
                    spellings.note_made(&step.change.path);
                    applied.changed += usize::from(!step.change.is_folder());
                    made.extend(step.folder_mode().map(|mode| (step, mode)));
                }
                Ok(Some(false)) => {}
                Ok(None) => applied.conflicts.push(step.change.path.clone()),
            }
        }
        // Only now can a folder be closed to its owner.
        for (step, mode) in made.into_iter().rev() {
            root.set_folder_mode(&step.change.path, mode).map_err(|error| at(step, error))?;
        }
        Ok(())
    }

    /// On FUSE and network mounts the kernel finds a removed file under its other spellings for a second more.
    fn outwait_other_spellings(&self, gone: &HashSet<&PathBuf>, steps: &[Step]) {
        let (gone, start) = (gone.iter().map(|path| fold(path)).collect::<HashSet<_>>(), Instant::now());
        for step in steps.iter().filter(|step| step.from.is_none() && gone.contains(&fold(&step.change.path)))
        {
            while start.elapsed() < STALE_LIMIT
                && self.workspace.join(&step.change.path).symlink_metadata().is_ok()
            {
                std::thread::sleep(STALE_LIMIT / 100);
            }
        }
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
                let runs = |usual: u32| {
                    if mode & 0o100 == 0 { usual & !0o111 } else { usual | 0o100 | (usual & 0o044) >> 2 }
                };
                let mode = match found {
                    Found::File(_, own) => runs(own),
                    _ if step.direction == Direction::Undo => *mode,
                    _ => runs(mode & 0o644 | 0o600),
                };
                root.put_file(path, mode, self.contents(*offset, *size)?)?;
            }
            Some(Version::Link(target)) => root.put_link(path, &from_guest_bytes(target))?,
            Some(Version::Folder) => {
                root.put_folder(path)?;
                step.folder_mode().map(|mode| root.set_folder_mode(path, mode | 0o700)).transpose()?;
            }
            None | Some(Version::Unknown) => return Ok(None),
        }
        Ok(Some(true))
    }

    pub(super) fn is(&self, root: &Root, path: &Path, version: &Option<Version>) -> io::Result<bool> {
        Ok(match (root.find(path)?, version) {
            (Found::Nothing, None) | (Found::Folder, Some(Version::Folder)) => true,
            (Found::Link(found), Some(Version::Link(target))) => found == from_guest_bytes(target),
            (Found::File(file, own), Some(Version::File { offset, size, mode })) => {
                ((own ^ mode) & 0o100 == 0 || !HAS_MODES) && is_same(file, self.contents(*offset, *size)?)?
            }
            _ => false,
        })
    }
}

impl Applied {
    fn take_refused(&mut self, steps: &mut Vec<Step>, mut reasons: BTreeMap<PathBuf, String>) {
        steps.retain(|step| {
            reasons.remove(&step.change.path).map(|why| self.left_out.push(step.left_out(why))).is_none()
        });
    }
}

impl<'a> Step<'a> {
    fn new(change: &'a PathChange, direction: Direction) -> Self {
        let (from, to) = match direction {
            Direction::Apply => (&change.old, &change.new),
            Direction::Undo => (&change.new, &change.old),
        };
        Self { direction, change, from, to }
    }

    fn left_out(&self, why: String) -> PathChange {
        PathChange { standing: Standing::LeftOut(why), ..self.change.clone() }
    }

    /// The permissions of a folder that is put back.
    fn folder_mode(&self) -> Option<u32> {
        self.change.folder_mode.filter(|_| self.direction == Direction::Undo)
    }

    /// Whether the old must be removed first: a folder can neither replace nor be replaced.
    fn clears(&self) -> bool {
        self.from.is_some() && (self.to.is_none() || [self.from, self.to].contains(&&Some(Version::Folder)))
    }
}

/// Some file systems say of a name that they cannot hold that it is not there, even as it is made.
fn refuses_name(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::InvalidFilename | io::ErrorKind::InvalidInput | io::ErrorKind::NotFound
    )
}

#[cfg(test)]
mod tests {
    use cloche_protocol::frame::encode;

    use super::*;
    use crate::review::change_set::{CONTENTS, Header, MANIFEST, VERSION};
    use crate::review::collect::record;

    /// It adds an empty file at each path.
    fn adding(paths: &[&str], workspace: &Path, folder: &Path) -> ChangeSet {
        let (id, created, not_kept, is_applied, has_commits) = Default::default();
        let (workspace, folder) = (workspace.into(), folder.into());
        let set = ChangeSet { id, workspace, created, is_applied, has_commits, not_kept, folder };
        let ChangeSet { workspace, created, not_kept, .. } = set.clone();
        let mut manifest = encode(&Header { version: VERSION, workspace, created, not_kept });
        for path in paths {
            let file = Version::File { offset: 0, size: 0, mode: 0o644 };
            manifest.extend(encode(&record(path.as_ref(), None, Some(file), Standing::Pending)));
        }
        fs::write(set.folder.join(MANIFEST), manifest).and(fs::write(set.folder.join(CONTENTS), "")).unwrap();
        set
    }

    #[test]
    fn a_name_that_the_file_system_refuses_does_not_stop_an_undo() {
        let [workspace, folder] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let set = adding(&["a", &"n".repeat(300), "z"], workspace.path(), folder.path());
        let applied = set.apply_files(&[]).unwrap();
        assert_eq!((applied.changed, applied.left_out.len()), (2, 1));
        let undone = set.undo(&[]).unwrap();
        assert_eq!((undone.changed, undone.left_out.len(), undone.conflicts.len()), (2, 0, 0));
        assert_eq!(workspace.path().read_dir().unwrap().count(), 0);
    }
}
