//! What the host's git would ignore.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::git::Repository;

/// The guest can name any number of folders.
const REMEMBERED: usize = 5000;

/// Paths are absolute, unless it says otherwise.
pub struct Ignores {
    root: PathBuf,
    /// The highest folder whose rules count.
    top: PathBuf,
    folders: HashMap<PathBuf, Folder>,
    /// For each work tree.
    tracked: HashMap<Rc<Path>, BTreeSet<PathBuf>>,
}

/// What holds for all in a folder. It builds on its parent's, so a path costs no more for being deep.
#[derive(Clone, Default)]
struct Folder {
    /// The nearest last.
    patterns: Vec<Rc<Gitignore>>,
    work_tree: Option<Rc<Path>>,
    /// The topmost ignored folder below the root that it is, or is in.
    ignored: Option<Rc<Path>>,
}

impl Ignores {
    pub fn new(root: &Path) -> Self {
        let below = |top: &Path| Self {
            root: root.into(),
            top: top.into(),
            folders: HashMap::new(),
            tracked: HashMap::new(),
        };
        let top = root.ancestors().find(|folder| Repository::of(folder).is_some()).unwrap_or(root);
        let mut ignores = below(top);
        // A workspace that is itself ignored is no part of the repository around it.
        let mut between = root.ancestors().take_while(|folder| *folder != top);
        if between.any(|folder| ignores.around(folder).covers(folder, true)) { below(root) } else { ignores }
    }

    /// The topmost part of a relative path that is ignored. Nothing is, if git tracks it or a file in it.
    pub fn part_of(&mut self, path: &Path, is_folder: bool) -> Option<PathBuf> {
        let place = self.root.join(path);
        let folder = self.around(&place);
        let part =
            folder.ignored.as_deref().or_else(|| folder.covers(&place, is_folder).then_some(&place))?;
        if folder.work_tree.clone().is_some_and(|work_tree| self.is_tracked(work_tree, &place)) {
            return None;
        }
        part.strip_prefix(&self.root).ok().map(Into::into)
    }

    fn is_tracked(&mut self, work_tree: Rc<Path>, place: &Path) -> bool {
        let path = place.strip_prefix(&work_tree).unwrap_or(place);
        let tracked = self.tracked.entry(work_tree).or_insert_with_key(|it| crate::git_index::tracked(it));
        tracked.range(path.to_owned()..).next().is_some_and(|next| next.starts_with(path))
    }

    /// The folder that `place` is in.
    fn around(&mut self, place: &Path) -> Folder {
        if self.folders.len() > REMEMBERED {
            self.folders.clear();
        }
        let unknown: Vec<_> =
            place.ancestors().skip(1).take_while(|it| !self.folders.contains_key(*it)).collect();
        let known = unknown.last().unwrap_or(&place).parent().and_then(|known| self.folders.get(known));
        let mut folder = known.cloned().unwrap_or_default();
        for place in unknown.into_iter().rev() {
            folder = self.enter(folder, place);
            self.folders.insert(place.into(), folder.clone());
        }
        folder
    }

    fn enter(&self, mut folder: Folder, place: &Path) -> Folder {
        let is_below_root = place.parent().is_some_and(|parent| parent.starts_with(&self.root));
        if folder.ignored.is_none() && is_below_root && folder.covers(place, true) {
            folder.ignored = Some(place.into());
        }
        let repository = Repository::of(place);
        if repository.is_some() {
            folder.work_tree = Some(place.into());
        }
        if repository.is_some() || place == self.top {
            folder.patterns.clear();
        }
        let files = repository.iter().map(|repository| repository.common.join("info/exclude"));
        let mut patterns = GitignoreBuilder::new(place);
        for file in files.chain([place.join(".gitignore")]).filter(|file| file.is_file()) {
            patterns.add(file);
        }
        folder.patterns.extend(patterns.build().ok().filter(|patterns| !patterns.is_empty()).map(Rc::new));
        folder
    }
}

impl Folder {
    fn covers(&self, place: &Path, is_folder: bool) -> bool {
        let mut verdicts = self.patterns.iter().rev().map(|patterns| patterns.matched(place, is_folder));
        verdicts.find(|verdict| !verdict.is_none()).is_some_and(|verdict| verdict.is_ignore())
    }
}
