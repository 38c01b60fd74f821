//! The git repositories in a copy, and which of them the guest may have committed to.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::{git, shown};

const NAMED: usize = 10;
/// Enough to name that many, as a repository also has a `HEAD` among its logs and remotes.
const HEADS_KEPT: usize = 1000;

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
    /// Each folder with a `HEAD` in one that the host does not have, so that their commits have nowhere to go.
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
            path.strip_prefix(&known.git_folder).is_ok_and(|rest| !is_a_submodules(rest))
        };
        if let Some(known) = self.known.iter().find(is_its_own) {
            self.changed.insert(known.clone());
        } else if let Some(folder) = path.parent().filter(|_| is_file && path.ends_with("HEAD"))
            && git::is_inside(folder)
            && self.made.len() < HEADS_KEPT
        {
            self.made.insert(folder.into());
        }
    }

    /// A sentence for each repository whose commits cannot come back.
    pub fn not_kept(&self) -> impl Iterator<Item = String> {
        let is_part_of_another = |folder: &Path| {
            let mut others = folder.ancestors().skip(1).filter(|other| self.made.contains(*other));
            others.any(|other| folder.strip_prefix(other).is_ok_and(|rest| !is_a_submodules(rest)))
        };
        let made: Vec<_> = self.made.iter().filter(|folder| !is_part_of_another(folder)).collect();
        let further = (made.len() > NAMED).then(|| "any commits in further new repositories".into());
        let named = made.into_iter().take(NAMED);
        named
            .map(|folder| format!("any commits in {}: the workspace has no such repository", shown(folder)))
            .chain(further)
    }
}

/// Of a path in a repository's git folder. A linked worktree has submodules of its own.
fn is_a_submodules(path: &Path) -> bool {
    path.starts_with("modules")
        || (path.starts_with("worktrees") && path.iter().nth(2).is_some_and(|name| name == "modules"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ref_counts_for_the_repository_that_it_is_in_whatever_that_is_called() {
        let known =
            [("", ".git"), ("w/sub", ".git/worktrees/w/modules/sub")].map(|(work_tree, git_folder)| {
                CopiedRepository { work_tree: work_tree.into(), git_folder: git_folder.into() }
            });
        let mut watch = Watch::new(&known);
        for folder in [".git/worktrees/w/modules/sub", ".git/modules/logs", ".git/modules/a/refs", "new/.git"]
        {
            for head in ["logs/HEAD", "HEAD", "refs/remotes/origin/HEAD", "worktrees/x/HEAD"] {
                watch.see(&Path::new(folder).join(head), true);
            }
        }
        assert!(watch.changed.iter().eq(&known[1..]));
        let named: Vec<_> = watch.not_kept().map(|said| said.split('`').nth(1).unwrap().to_owned()).collect();
        assert_eq!(named, [".git/modules/a/refs", ".git/modules/logs", "new/.git"]);
    }
}
