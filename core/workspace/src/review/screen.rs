//! Decides whether a changed path may be applied. No other spelling gets a path past it, on any file system.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use cloche_platform::beneath::TEMPORARY;
use cloche_protocol::files::{Now, TOUCHED_PATH_LIMIT};

use super::ignored::Ignores;
use super::links::{Links, place_of};
use super::{Review, Standing};
use crate::is_protected_name;
use crate::names::{is_one_of, unfit_for_host, widest};
use crate::protected::Survey;

/// That of an image, or the folder could not be copied again.
const DEPTH_LIMIT: usize = 256;

pub struct Screen<'a> {
    review: &'a Review,
    protected: Option<Protected>,
    ignores: Ignores,
}

/// What the host's own settings and links make it run.
struct Protected {
    /// Relative and folded.
    paths: BTreeSet<PathBuf>,
    is_complete: bool,
}

impl Protected {
    fn find(review: &Review) -> Self {
        let Survey { found, named, gap, .. } = Survey::for_copy(&review.root, &review.fixed);
        let paths = found.keys().chain(&named).chain(&review.fixed);
        let paths = paths.filter_map(|path| Some(widest(path.strip_prefix(&review.root).ok()?))).collect();
        Self { paths, is_complete: gap.is_none() }
    }
}

impl<'a> Screen<'a> {
    pub fn new(review: &'a Review) -> Self {
        Self { review, protected: None, ignores: Ignores::new(&review.root) }
    }

    /// `path` is relative, and holds only plain names.
    pub fn standing(&mut self, path: &Path, now: &Now, is_folder: bool) -> Standing {
        let why = match now {
            _ if path.as_os_str().len() > TOUCHED_PATH_LIMIT => "its path is too long",
            _ if path.iter().count() > DEPTH_LIMIT => "its path is too deep",
            _ if self.is_protected(path) || self.is_beside_head(path) => "it is protected",
            _ if !self.protected().is_complete => {
                "it may be protected: git's settings, or the folder, are too large to search"
            }
            _ if path.iter().any(|name| is_one_of(name, &[TEMPORARY])) => "`apply` uses that name itself",
            _ if self.review.hides(path, is_folder) => "it is hidden",
            // The folders above a path that may be written are made with it.
            _ if self.review.write.as_ref().is_some_and(|write| {
                !write.iter().any(|part| {
                    path.starts_with(part) || (matches!(now, Now::Folder) && part.starts_with(path))
                })
            }) =>
            {
                "it is outside `write`"
            }
            Now::File { mode, .. } if mode & 0o6000 != 0 => "it has a set-id bit",
            Now::Link { target }
                if unfit_for_host(target).is_some()
                    || !self.may_link(path, cloche_platform::machine::from_guest_bytes(target).as_ref()) =>
            {
                // A virtual environment is full of such links, and nobody asked for it.
                return self.ignores.part_of(path, false).map_or(
                    Standing::LeftOut("it is a link that leads out, or to a protected or hidden path".into()),
                    Standing::Dropped,
                );
            }
            Now::Special => "it is no ordinary file",
            _ => return self.ignores.part_of(path, is_folder).map_or(Standing::Pending, Standing::Ignored),
        };
        Standing::LeftOut(why.into())
    }

    fn protected(&mut self) -> &Protected {
        self.protected.get_or_insert_with(|| Protected::find(self.review))
    }

    fn is_protected(&mut self, path: &Path) -> bool {
        let (review, folded, protected) = (self.review, widest(path), &self.protected().paths);
        let is_lifted = |part: &Path| {
            review
                .write
                .iter()
                .flatten()
                .any(|named| path.starts_with(named) && widest(named).starts_with(part))
        };
        let is_guarded =
            |part: &Path| part.file_name().is_some_and(is_protected_name) || protected.contains(part);
        crate::git::is_inside(path) || folded.ancestors().any(|part| is_guarded(part) && !is_lifted(part))
    }

    /// git's settings, in a folder of the host's that lacks little else to be a repository.
    fn is_beside_head(&self, path: &Path) -> bool {
        path.ancestors().filter(|part| crate::git::is_setting(part)).any(|setting| {
            let head = self.review.root.join(setting).with_file_name("HEAD");
            crate::git::read(&head).is_some_and(|text| crate::git::is_head(text.as_bytes()))
        })
    }

    fn may_link(&mut self, path: &Path, target: &Path) -> bool {
        let Some(place) = place_of(path, target).filter(|place| place.iter().count() <= DEPTH_LIMIT) else {
            return false;
        };
        // A link that the host has may lead elsewhere.
        let Some(end) = Links::new(&self.review.root).end_of(path, target) else { return false };
        [place, end].iter().all(|place| !self.is_protected(place) && !self.review.hides(place, false))
    }
}
