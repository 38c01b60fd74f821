//! Where links lead. Each new link is judged alone, so none may go through another link or have one go
//! through it: two that are harmless could together lead anywhere, whichever runs they came from. Nor may one
//! lead to a folder with a way out: a link that is not in sight, as in a workspace around this one, could go on from there.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use cloche_platform::machine::from_guest_bytes;
use walkdir::WalkDir;

use super::change_set::Version;
use crate::names::fold;
use crate::shown;
use crate::spellings::Wanted;

/// As in the kernel.
const HOP_LIMIT: usize = 40;
/// Of the names on one link's way.
const STEP_LIMIT: usize = 1024;

/// The way that a link takes on the host.
#[derive(Default)]
struct Way {
    /// `None` for a loop, or if it is too long.
    end: Option<PathBuf>,
    crosses_link: bool,
    is_too_long: bool,
}

/// Folded paths. Most others are told from them by their last name, which spares folding a long path.
struct Places {
    names: HashSet<PathBuf>,
    all: HashSet<PathBuf>,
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
        let (new, mut crossers) = (Places::of(self.new.iter().map(|(link, _)| link)), HashMap::new());
        let present = self.ways(self.present(), |link, part| {
            if let Some(part) = new.find(part) {
                crossers.entry(part).or_insert_with(|| self.relative(link));
            }
        });
        let (exits, unfollowed) = (self.exits(&present), self.unfollowed(&present));
        let refusal = |(link, target): &(PathBuf, PathBuf)| {
            let mut crosses_new = false;
            let way = self.follow(link, target, |part| crosses_new |= new.find(part).is_some());
            let why = if let Some(why) = &unfollowed {
                why.clone()
            } else if way.crosses_link || crosses_new {
                "it is a link that leads through another link".into()
            } else if !self.stays_inside(&way) {
                "it is a link that leads out".into()
            } else if let Some(crosser) = crossers.get(&fold(link)) {
                format!("it is a link, and the link {} would lead through it", shown(crosser))
            } else {
                let exit = exits.get(&fold(&way.end?))?;
                format!(
                    "it is a link to a folder from which the link {} leads out",
                    shown(self.relative(exit))
                )
            };
            Some((self.relative(link), why))
        };
        self.new.iter().filter_map(refusal).collect()
    }

    /// The same for links that an undo puts back. They may be the host's own, so one is refused only if it
    /// leads out, and a link that was made after `taken` leads to it, or is on its way.
    pub fn refused_back(&self, taken: SystemTime) -> BTreeMap<PathBuf, String> {
        if self.new.is_empty() {
            return BTreeMap::new();
        }
        let is_later =
            |link: &Path| link.symlink_metadata().and_then(|it| it.modified()).is_ok_and(|at| at > taken);
        let (new, mut reached) = (Places::of(self.new.iter().map(|(link, _)| link)), HashMap::new());
        let mut reach =
            |link: &Path, part: &Path| reached.extend(new.find(part).map(|it| (it, link.to_owned())));
        let ways = self.ways(self.present().filter(|link| is_later(link)), &mut reach);
        ways.iter().for_each(|(link, way)| way.end.iter().for_each(|end| reach(link, end)));
        let later = Places::of(ways.iter().map(|(link, _)| link));
        let unfollowed = ways.iter().find(|(_, way)| way.is_too_long).map(|(link, _)| link);
        let refusal = |(link, target): &(PathBuf, PathBuf)| {
            let mut crossed = None;
            let way = self.follow(link, target, |part| {
                crossed = crossed.take().or_else(|| later.find(part).map(|_| part.to_owned()));
            });
            let other = reached.get(&fold(link)).or(crossed.as_ref()).or(unfollowed);
            let why = format!(
                "it is a link that would lead out with the later link {}",
                shown(self.relative(other.filter(|_| !self.stays_inside(&way))?))
            );
            Some((self.relative(link), why))
        };
        self.new.iter().filter_map(refusal).collect()
    }

    /// Where a link at this relative path would end, if that is inside.
    pub fn end_of(&self, link: &Path, target: &Path) -> Option<PathBuf> {
        Some(self.follow(&self.root.join(link), target, |_| {}).end?.strip_prefix(self.root).ok()?.into())
    }

    /// The links that the folder has and will keep.
    fn present(&self) -> impl Iterator<Item = PathBuf> {
        let entries = WalkDir::new(self.root).sort_by_file_name().into_iter().flatten();
        let links = entries.filter(|entry| entry.path_is_symlink() && !self.gone.contains(entry.path()));
        links.map(walkdir::DirEntry::into_path)
    }

    /// `cross` is given each link with what it takes for a folder.
    fn ways(
        &self,
        links: impl Iterator<Item = PathBuf>,
        mut cross: impl FnMut(&Path, &Path),
    ) -> Vec<(PathBuf, Way)> {
        let way = |link: PathBuf| {
            let way = self.follow(&link, &link.read_link().ok()?, |part| cross(&link, part));
            Some((link, way))
        };
        links.filter_map(way).collect()
    }

    /// A link that was not followed to its end could lead through any other.
    fn unfollowed(&self, present: &[(PathBuf, Way)]) -> Option<String> {
        let (link, _) = present.iter().find(|(_, way)| way.is_too_long)?;
        Some(format!("it is a link, and the link {} is too long to follow", shown(self.relative(link))))
    }

    /// Each folder, folded, from which some path leads out without `..`, and the link by which it does.
    fn exits<'b>(&self, present: &'b [(PathBuf, Way)]) -> HashMap<PathBuf, &'b Path> {
        let (mut leading_to, mut waiting) = (HashMap::<_, Vec<_>>::new(), Vec::new());
        for (link, way) in present {
            match &way.end {
                Some(end) if end.starts_with(self.root) => {
                    leading_to.entry(fold(end)).or_default().push(link)
                }
                Some(_) => waiting.push((link, link)),
                None => {}
            }
        }
        let mut exits = HashMap::new();
        while let Some((link, exit)) = waiting.pop() {
            for folder in
                link.ancestors().skip(1).take_while(|folder| folder.starts_with(self.root)).map(fold)
            {
                waiting.extend(leading_to.remove(&folder).into_iter().flatten().map(|link| (link, exit)));
                exits.entry(folder).or_insert(exit.as_path());
            }
        }
        exits
    }

    fn stays_inside(&self, way: &Way) -> bool {
        way.end.as_ref().is_some_and(|end| end.starts_with(self.root))
    }

    /// `cross` is given what it takes for folders. It goes on through what is missing, which may be there one day.
    fn follow(&self, link: &Path, target: &Path, mut cross: impl FnMut(&Path)) -> Way {
        let names = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
        let (mut place, mut ahead) = (link.parent().unwrap_or(link).to_owned(), names(target));
        let (mut way, mut hops) = (Way::default(), 0);
        for step in 0.. {
            let Some(name) = ahead.pop() else { break };
            if step == STEP_LIMIT {
                return Way { is_too_long: true, ..way };
            } else if name == ".." {
                place.pop();
            } else if name != "." {
                place.push(name);
                if !ahead.is_empty() {
                    cross(&place);
                }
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

impl Places {
    fn of<'a>(paths: impl Iterator<Item = &'a PathBuf>) -> Self {
        let (names, all) = paths.map(|path| (folded_name(path), fold(path))).unzip();
        Self { names, all }
    }

    /// Gives it folded, if it is one of them.
    fn find(&self, path: &Path) -> Option<PathBuf> {
        self.names.contains(&folded_name(path)).then(|| fold(path)).filter(|path| self.all.contains(path))
    }
}

fn folded_name(path: &Path) -> PathBuf {
    fold(path.file_name().unwrap_or_default().as_ref())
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

/// A change, as far as its names go.
pub fn wanted<'a>(path: &'a Path, new: &Option<Version>) -> Wanted<'a> {
    let leads_to = match new {
        Some(Version::Link(target)) => place_of(path, from_guest_bytes(target).as_ref()),
        _ => None,
    };
    Wanted { path, is_removed: new.is_none(), leads_to }
}

fn is_link_to(place: &Path, target: &[u8]) -> bool {
    place.read_link().is_ok_and(|found| cloche_platform::paths::in_guest(&found) == target[..])
}
