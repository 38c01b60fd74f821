//! What the host's git would ignore.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::git::Repository;

/// The guest can name any number of folders.
const REMEMBERED: usize = 20_000;

pub struct Ignores {
    root: PathBuf,
    /// The highest folder whose rules count.
    top: PathBuf,
    folders: HashMap<PathBuf, Rules>,
    /// For each work tree.
    tracked: HashMap<PathBuf, BTreeSet<PathBuf>>,
}

struct Rules {
    patterns: Gitignore,
    is_work_tree: bool,
}

impl Ignores {
    pub fn new(root: &Path) -> Self {
        let top = root.ancestors().find(|folder| Repository::of(folder).is_some()).unwrap_or(root);
        let mut ignores =
            Self { root: root.into(), top: top.into(), folders: HashMap::new(), tracked: HashMap::new() };
        // A workspace that is itself ignored is no part of the repository around it.
        if root.ancestors().take_while(|folder| *folder != top).any(|folder| ignores.covers(folder, true)) {
            ignores.top = root.into();
        }
        ignores
    }

    /// The topmost part of a relative path that is ignored. Nothing is, if git tracks it or a file in it.
    pub fn part_of(&mut self, path: &Path, is_folder: bool) -> Option<PathBuf> {
        let parts: Vec<_> = path.ancestors().filter(|part| !part.as_os_str().is_empty()).collect();
        let is_covered = |part: &&Path| self.covers(&self.root.join(part), is_folder || *part != path);
        let part = parts.into_iter().rev().find(is_covered)?;
        (!self.is_tracked(&self.root.join(path))).then(|| part.into())
    }

    fn covers(&mut self, place: &Path, is_folder: bool) -> bool {
        for folder in place.ancestors().skip(1) {
            let is_top = folder == self.top;
            let rules = self.rules(folder);
            let verdict = rules.patterns.matched(place, is_folder);
            if !verdict.is_none() || rules.is_work_tree || is_top {
                return verdict.is_ignore();
            }
        }
        false
    }

    fn is_tracked(&mut self, place: &Path) -> bool {
        let Some(work_tree) = place.ancestors().skip(1).find(|folder| self.rules(folder).is_work_tree) else {
            return false;
        };
        let tracked =
            self.tracked.entry(work_tree.into()).or_insert_with(|| crate::git_index::tracked(work_tree));
        let path = place.strip_prefix(work_tree).unwrap_or(place);
        tracked.range(path.to_owned()..).next().is_some_and(|next| next.starts_with(path))
    }

    fn rules(&mut self, folder: &Path) -> &Rules {
        if self.folders.len() > REMEMBERED {
            self.folders.clear();
        }
        self.folders.entry(folder.into()).or_insert_with(|| {
            let (repository, mut patterns) = (Repository::of(folder), GitignoreBuilder::new(folder));
            let files = repository.iter().map(|repository| repository.common.join("info/exclude"));
            for file in files.chain([folder.join(".gitignore")]).filter(|file| file.is_file()) {
                patterns.add(file);
            }
            Rules {
                patterns: patterns.build().unwrap_or_else(|_| Gitignore::empty()),
                is_work_tree: repository.is_some(),
            }
        })
    }
}
