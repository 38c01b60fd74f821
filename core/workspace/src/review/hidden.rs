//! What a guest must neither read nor write, however it is spelt.

use std::path::{Path, PathBuf};

use cloche_protocol::Error;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::names::{fold, letters, widest};
use crate::{invalid, real_path, shown};

/// Paths are relative to the workspace, unless it says otherwise.
#[derive(Clone, Debug)]
pub struct Hidden {
    root: PathBuf,
    patterns: Gitignore,
    /// The same, for the [`letters`] of a path.
    folded: Gitignore,
    /// cloche's data, and the files that secrets are read from: absolute, and folded.
    own: Vec<PathBuf>,
}

impl Hidden {
    pub fn new(root: &Path, hide: &[String], own: &[PathBuf]) -> Result<Self, Error> {
        let [mut patterns, mut folded] = [GitignoreBuilder::new("."), GitignoreBuilder::new(".")];
        let _ = patterns.case_insensitive(true);
        let bad = |pattern: &str, why: &dyn std::fmt::Display| {
            invalid(
                format!("`hide` has the bad pattern {}: {why}", shown(pattern)),
                "write it as in .gitignore: `.env`, `**/*.pem`",
            )
        };
        for pattern in hide.iter().map(String::as_str).chain([".git-credentials"]) {
            if pattern.starts_with(['#', '~'])
                || pattern.split('/').any(|part| part == "..")
                || Path::new(pattern).starts_with(root)
            {
                return Err(bad(pattern, &"it would hide nothing"));
            }
            let folders = Path::new(pattern.trim_start_matches('/')).ancestors().skip(1);
            if let Some(link) = folders.into_iter().find(|folder| root.join(folder).is_symlink()) {
                return Err(bad(
                    pattern,
                    &format_args!("{} is a link, so it would hide nothing", shown(link)),
                ));
            }
            let line = pattern.strip_prefix("./").map_or(pattern.into(), |anchored| format!("/{anchored}"));
            patterns.add_line(None, &line).map_err(|why| bad(pattern, &why))?;
            // A range such as `[Z-a]` has no folded form, and holds as it was written.
            let _ = folded.add_line(None, &letters(&line));
        }
        Ok(Self {
            root: root.into(),
            patterns: patterns.build().map_err(|why| bad("", &why))?,
            folded: folded.build().map_err(|why| bad("", &why))?,
            own: own.iter().map(|path| fold(&real_path(path))).collect(),
        })
    }

    /// Whether a pattern matches this very path of the host's, which is absolute.
    pub fn matches(&self, place: &Path) -> bool {
        let path = place.strip_prefix(&self.root).unwrap_or(place);
        let folded = letters(&path.to_string_lossy());
        let [as_file, as_folder] = [false, true].map(|is_folder| {
            self.patterns.matched(path, is_folder).is_ignore()
                || self.folded.matched(&folded, is_folder).is_ignore()
        });
        // A pattern that ends in a slash is only about folders. A link to one is hidden as either.
        match (as_file, as_folder) {
            (false, true) => place.is_dir(),
            (true, false) => !place.symlink_metadata().is_ok_and(|found| found.is_dir()),
            _ => as_file,
        }
    }

    /// Whether an absolute path is, or is in, one of cloche's own.
    pub fn is_own(&self, place: &Path) -> bool {
        let place = fold(place);
        self.own.iter().any(|own| place.starts_with(own))
    }

    /// The same for a walk from the top, which is asked of every file and so must be quick.
    pub fn is_own_itself(&self, place: &Path) -> bool {
        let name = fold(place.file_name().unwrap_or_default().as_ref());
        self.own.iter().any(|own| own.ends_with(&name)) && self.is_own(place)
    }

    /// Whether some file system could take a guest's path for one that is hidden, or for one below it.
    pub fn could_reach(&self, path: &Path, is_folder: bool) -> bool {
        let read = widest(path);
        // As in git, `!` brings back nothing from a hidden folder.
        let is_hidden = |patterns: &Gitignore, path: &Path| {
            let mut parts = path.ancestors().filter(|part| !part.as_os_str().is_empty()).enumerate();
            parts.any(|(height, part)| patterns.matched(part, is_folder || height > 0).is_ignore())
        };
        is_hidden(&self.patterns, path)
            || is_hidden(&self.folded, &read)
            || [path, &read].iter().any(|path| self.is_own(&self.root.join(path)))
    }
}
