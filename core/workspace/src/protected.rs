//! Finds the paths that make the host run code.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use cloche_protocol::Error;
use walkdir::WalkDir;

use crate::git_settings::Unread;
use crate::names::is_one_of;
use crate::{git, invalid, shown};

const NAMES: [&str; 24] = [
    ".gitmodules",
    ".husky",
    ".ripgreprc",
    ".git",
    ".gitconfig",
    ".envrc",
    ".mcp.json",
    ".claude",
    ".vscode",
    ".idea",
    ".profile",
    ".bashrc",
    ".bash_profile",
    ".bash_login",
    ".bash_logout",
    ".bash_aliases",
    ".zshrc",
    ".zshenv",
    ".zprofile",
    ".zlogin",
    ".zlogout",
    ".kshrc",
    ".cshrc",
    ".tcshrc",
];
const ENTRY_LIMIT: usize = 5_000_000;
/// Well within what the kernel takes.
const PATH_LIMIT: usize = 3000;
/// Each becomes a mount.
const FOUND_LIMIT: usize = 4000;

static HASHING: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// A protected path that is not as it was when the sandbox began. The host may have changed it too.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct ProtectedChange {
    /// On the host. The guest may have chosen it: `Display` makes it safe to print.
    pub path: PathBuf,
    pub change: Change,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Change {
    New,
    Changed,
    /// It cannot be read, or holds too much, so it may hide protected paths.
    Unchecked,
}

#[derive(Default)]
pub struct Survey {
    /// Each with a hash of its state; `None` for a folder that cannot be read.
    pub found: BTreeMap<PathBuf, Option<u64>>,
    pub pinned: BTreeSet<PathBuf>,
    /// What git's settings name, though it may not exist yet.
    pub named: BTreeSet<PathBuf>,
    pub gap: Option<Gap>,
    entries: usize,
    is_for_copy: bool,
}

/// Why a survey may have missed something.
pub enum Gap {
    Crowded(PathBuf),
    Settings(PathBuf),
}

impl Survey {
    pub fn take(writable: &[PathBuf], policy: &[PathBuf]) -> Self {
        Self::default().of(writable, policy)
    }

    /// Nothing is mounted for a copy, so any number may be found.
    pub fn for_copy(root: &Path, policy: &[PathBuf]) -> Self {
        Self { is_for_copy: true, ..Self::default() }.of(&[root.into()], policy)
    }

    fn of(mut self, writable: &[PathBuf], policy: &[PathBuf]) -> Self {
        repositories_around(writable).for_each(|dot_git| self.follow_settings(&dot_git, writable));
        writable.iter().for_each(|root| self.search(root, writable));
        policy.iter().for_each(|path| self.protect(path.clone(), writable));
        self
    }

    pub fn since(self, before: &Self) -> Vec<ProtectedChange> {
        let changed =
            self.found.into_iter().filter_map(|(path, state)| match (before.found.get(&path), state) {
                (Some(old), _) if *old == state => None,
                (_, None) => Some((path, Change::Unchecked)),
                (Some(_), _) => Some((path, Change::Changed)),
                (None, _) => Some((path, Change::New)),
            });
        let gap = self.gap.map(|(Gap::Crowded(path) | Gap::Settings(path))| (path, Change::Unchecked));
        let all = gap.into_iter().chain(changed);
        all.map(|(path, change)| ProtectedChange { path, change }).collect()
    }

    fn search(&mut self, root: &Path, writable: &[PathBuf]) {
        let mut walk = WalkDir::new(root).follow_root_links(false).into_iter();
        while let Some(entry) = walk.next().filter(|_| self.has_room(root)) {
            let entry = match entry {
                Ok(entry) => entry,
                Err(error)
                    if error.io_error().is_some_and(|error| error.kind() == std::io::ErrorKind::NotFound) =>
                {
                    continue;
                }
                // Its owner could open it up again, so all of it is protected.
                Err(error) => {
                    let mountable = error
                        .path()
                        .unwrap_or(root)
                        .ancestors()
                        .find(|path| path.as_os_str().len() < PATH_LIMIT);
                    self.found.insert(mountable.unwrap_or(root).into(), None);
                    continue;
                }
            };
            let (path, is_folder) = (entry.path(), entry.file_type().is_dir());
            if is_one_of(entry.file_name(), &[".git"]) {
                self.follow_settings(path, writable);
            }
            let runs_code = git::runs_code(path);
            if runs_code && git::is_named(path, &["config"]) && !git::is_inside(path) {
                self.follow_settings(path.parent().unwrap_or(path), writable);
            }
            if is_folder && !runs_code && git::is_inside(path) && git::is_repository(path) {
                self.pinned
                    .extend(path.ancestors().take_while(|folder| git::is_inside(folder)).map(Into::into));
                continue;
            }
            let is_protected = runs_code || is_protected_name(entry.file_name());
            if is_protected {
                self.protect(path.into(), writable);
            }
            if is_folder && ((is_protected && entry.depth() > 0) || git::holds_no_repository(path)) {
                walk.skip_current_dir();
            }
        }
    }

    fn follow_settings(&mut self, repository: &Path, writable: &[PathBuf]) {
        match git::named_by_settings(repository) {
            Ok(named) => {
                named.iter().for_each(|path| self.protect(path.clone(), writable));
                self.named.extend(named.into_iter().filter(|path| is_at_risk(path, writable)));
            }
            Err(Unread(file)) => drop(self.gap.get_or_insert(Gap::Settings(file))),
        }
    }

    /// Records a path, and whatever the links in it lead to.
    fn protect(&mut self, path: PathBuf, writable: &[PathBuf]) {
        let mut waiting = vec![path];
        while let Some(path) = waiting.pop() {
            if !is_at_risk(&path, writable)
                || self.found.contains_key(&path)
                || path.symlink_metadata().is_err()
            {
                continue;
            }
            let mut state = HASHING.build_hasher();
            let entries = WalkDir::new(&path).follow_root_links(false).sort_by_file_name().into_iter();
            for entry in
                entries.filter_entry(|entry| !writable.iter().any(|named| named == entry.path())).flatten()
            {
                if !self.has_room(&path) {
                    return;
                }
                let file = entry.metadata().ok().filter(|file| !file.is_dir());
                let target = entry.path_is_symlink().then(|| entry.path().canonicalize().ok()).flatten();
                (entry.path(), file.map(|file| cloche_platform::files::stamp(entry.path(), &file)), &target)
                    .hash(&mut state);
                waiting.extend(target);
            }
            self.found.insert(path, Some(state.finish()));
        }
    }

    fn has_room(&mut self, place: &Path) -> bool {
        self.entries += 1;
        let mounts = if self.is_for_copy { 0 } else { self.found.len() + self.pinned.len() };
        let has_room = self.entries <= ENTRY_LIMIT && mounts <= FOUND_LIMIT;
        if !has_room {
            self.gap.get_or_insert_with(|| Gap::Crowded(place.into()));
        }
        has_room
    }
}

impl Gap {
    pub fn refusal(&self) -> Error {
        match self {
            Self::Crowded(place) => invalid(
                format!("there is too much under {} to protect", shown(place)),
                "give a smaller folder, or name the parts to write in the policy file's `write`",
            ),
            Self::Settings(file) => invalid(
                format!("cannot tell which hooks git runs: {} holds or includes too much", shown(file)),
                "keep git's settings within 1 MiB a file, and 100 includes",
            ),
        }
    }
}

/// Refuses at the start what would have all changes left out at the end. `work_trees` are relative to `root`.
pub fn check_settings(root: &Path, work_trees: &[PathBuf]) -> Result<(), Error> {
    let nested = work_trees.iter().filter(|tree| !tree.as_os_str().is_empty());
    let within = nested.map(|tree| root.join(tree).join(".git"));
    for dot_git in repositories_around(&[root.into()]).chain(within) {
        git::named_by_settings(&dot_git).map_err(|Unread(file)| Gap::Settings(file).refusal())?;
    }
    Ok(())
}

/// A repository's hooks may be in a folder of it that is given alone.
fn repositories_around(roots: &[PathBuf]) -> impl Iterator<Item = PathBuf> {
    let above: BTreeSet<_> = roots.iter().flat_map(|root| root.ancestors().skip(1)).collect();
    let above = above.into_iter().map(|folder| folder.join(".git")).filter(|path| path.exists());
    // With no repository there, the user's own settings may still lead into the folder.
    above.chain(roots.iter().map(|root| root.join(".git")))
}

/// What the user named as writable is not.
fn is_at_risk(path: &Path, writable: &[PathBuf]) -> bool {
    writable.iter().any(|root| path.starts_with(root)) && !writable.iter().any(|root| root == path)
}

/// Whether all that has this name is protected, or for `.git` a part of it.
pub fn is_protected_name(name: &OsStr) -> bool {
    is_one_of(name, &NAMES)
}

impl fmt::Display for ProtectedChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = shown(&self.path);
        match self.change {
            Change::New => write!(f, "{path} is new, and can make your machine run code"),
            Change::Changed => write!(f, "{path} has changed, and can make your machine run code"),
            Change::Unchecked => {
                write!(f, "{path} could not be searched for files that make your machine run code")
            }
        }
    }
}
