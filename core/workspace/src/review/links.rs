//! Where links lead. Each new link is judged alone, so none may go through another link or have one go
//! through it: two that are harmless could together lead anywhere, whichever runs they came from.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use cloche_platform::machine::from_guest_bytes;
use walkdir::WalkDir;

use super::change_set::Version;
use super::screen::fold;
use crate::shown;

/// As in the kernel.
const HOP_LIMIT: usize = 40;

/// The way that a link takes on the host.
#[derive(Default)]
struct Way {
    /// `None` for a loop.
    end: Option<PathBuf>,
    /// What it takes for folders, whether or not they exist.
    crossed: Vec<PathBuf>,
    crosses_link: bool,
}

/// The links that some changes would make and remove. Paths are absolute.
pub struct Links<'a> {
    root: &'a Path,
    new: Vec<(PathBuf, PathBuf)>,
    gone: HashSet<PathBuf>,
}

impl<'a> Links<'a> {
    pub fn new(root: &'a Path) -> Self {
        Self { root, new: Vec::new(), gone: HashSet::new() }
    }

    /// Takes note of a change to a relative path.
    pub fn add(&mut self, path: &Path, old: &Option<Version>, new: &Option<Version>) {
        let place = || self.root.join(path);
        match (old, new) {
            (_, Some(Version::Link(target))) if !is_link_to(&place(), target) => {
                self.new.push((place(), from_guest_bytes(target).into()))
            }
            (_, Some(Version::Link(_))) => {}
            (Some(Version::Link(target)), _) if is_link_to(&place(), target) => _ = self.gone.insert(place()),
            _ => {}
        }
    }

    /// The relative paths of the new links that must not be made in the folder as it is now, and why.
    pub fn refused(&self) -> BTreeMap<PathBuf, String> {
        if self.new.is_empty() {
            return BTreeMap::new();
        }
        let new: HashSet<_> = self.new.iter().map(|(link, _)| fold(link)).collect();
        let mut crossers = HashMap::new();
        for entry in WalkDir::new(self.root).sort_by_file_name().into_iter().flatten() {
            if entry.path_is_symlink()
                && !self.gone.contains(entry.path())
                && let Ok(target) = entry.path().read_link()
            {
                let crossed = self.follow(entry.path(), &target).crossed;
                for part in crossed.iter().map(|part| fold(part)).filter(|part| new.contains(part)) {
                    crossers.entry(part).or_insert_with(|| self.relative(entry.path()));
                }
            }
        }
        let refusal = |(link, target): &(PathBuf, PathBuf)| {
            let way = self.follow(link, target);
            let why = if way.crosses_link || way.crossed.iter().any(|part| new.contains(&fold(part))) {
                "it is a link that leads through another link".into()
            } else if !way.end.is_some_and(|end| end.starts_with(self.root)) {
                "it is a link that leads out".into()
            } else {
                format!(
                    "it is a link, and the link {} would lead through it",
                    shown(crossers.get(&fold(link))?)
                )
            };
            Some((self.relative(link), why))
        };
        self.new.iter().filter_map(refusal).collect()
    }

    /// Where a link at this relative path would end, if that is inside.
    pub fn end_of(&self, link: &Path, target: &Path) -> Option<PathBuf> {
        Some(self.follow(&self.root.join(link), target).end?.strip_prefix(self.root).ok()?.into())
    }

    /// It goes on through what is missing, which may be there one day.
    fn follow(&self, link: &Path, target: &Path) -> Way {
        let names = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
        let (mut place, mut ahead) = (link.parent().unwrap_or(link).to_owned(), names(target));
        let (mut way, mut hops) = (Way::default(), 0);
        while let Some(name) = ahead.pop() {
            if name == ".." {
                place.pop();
            } else if name != "." {
                place.push(name);
                way.crossed.extend((!ahead.is_empty()).then(|| place.clone()));
                let is_staying = |_: &PathBuf| !place.ancestors().any(|part| self.gone.contains(part));
                let Some(next) = place.read_link().ok().filter(is_staying) else { continue };
                hops += 1;
                if hops > HOP_LIMIT {
                    return way;
                }
                way.crosses_link |= !ahead.is_empty();
                place.pop();
                ahead.extend(names(&next));
            }
        }
        Way { end: Some(place), ..way }
    }

    fn relative(&self, path: &Path) -> PathBuf {
        path.strip_prefix(self.root).unwrap_or(path).into()
    }
}

/// What a link names, if that is inside. `..` may only come first: after a name it could follow another link out.
pub fn place_of(link: &Path, target: &Path) -> Option<PathBuf> {
    let (mut place, mut may_climb) = (link.parent()?.to_owned(), true);
    for part in target.components() {
        match part {
            Component::CurDir => {}
            Component::ParentDir if may_climb && place.pop() => {}
            Component::Normal(name) => (place, may_climb) = (place.join(name), false),
            _ => return None,
        }
    }
    (!target.as_os_str().is_empty()).then_some(place)
}

fn is_link_to(place: &Path, target: &[u8]) -> bool {
    place.read_link().is_ok_and(|found| found.into_os_string() == from_guest_bytes(target))
}
