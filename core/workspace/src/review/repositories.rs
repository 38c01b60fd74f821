//! The git repositories in a copy, and which of them the guest may have committed to.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::{git, shown};

const NAMED: usize = 10;

/// Both paths are the host's choice, and relative to the workspace.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct CopiedRepository {
    pub work_tree: PathBuf,
    /// In the copy.
    pub git_folder: PathBuf,
}

/// Is told each path that the guest touched.
pub struct Watch<'a> {
    known: &'a [CopiedRepository],
    pub changed: BTreeSet<CopiedRepository>,
    /// Those that the host does not have, so that their commits have nowhere to go.
    made: BTreeSet<PathBuf>,
}

impl<'a> Watch<'a> {
    pub fn new(known: &'a [CopiedRepository]) -> Self {
        Self { known, changed: BTreeSet::new(), made: BTreeSet::new() }
    }

    pub fn see(&mut self, path: &Path, is_file: bool) {
        let has =
            |path: &Path, names: &[&str]| path.iter().any(|name| names.iter().any(|known| name == *known));
        if !has(path, &["HEAD", "refs", "packed-refs", "reftable"]) {
            return;
        }
        let is_its_own = |known: &&CopiedRepository| {
            path.strip_prefix(&known.git_folder).is_ok_and(|rest| !rest.starts_with("modules"))
        };
        if let Some(known) = self.known.iter().find(is_its_own) {
            self.changed.insert(known.clone());
        } else if let Some(folder) = path.parent().filter(|_| is_file && path.ends_with("HEAD"))
            && git::is_inside(folder)
            && (folder.ends_with(".git") || !has(folder, &["logs", "refs", "worktrees"]))
            && self.made.len() <= NAMED
        {
            self.made.insert(folder.into());
        }
    }

    /// A sentence for each repository whose commits cannot come back.
    pub fn not_kept(&self) -> impl Iterator<Item = String> {
        let named = self.made.iter().take(NAMED);
        named
            .map(|folder| format!("any commits in {}: the workspace has no such repository", shown(folder)))
            .chain((self.made.len() > NAMED).then(|| "any commits in further new repositories".into()))
    }
}
