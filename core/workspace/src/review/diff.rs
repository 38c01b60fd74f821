//! A change set as text for a terminal. Nothing of the guest's reaches it unescaped.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use cloche_policy::printable;
use cloche_protocol::Error;
use similar::udiff::UnifiedHunkHeader;
use similar::{ChangeTag, group_diff_ops};

use super::change_set::Version;
use super::lines::differences;
use super::{ChangeKind, ChangeSet, PathChange, Standing, failed};

/// A larger file is shown by its size alone.
const TEXT_LIMIT: u64 = 4 << 20;
/// Likewise. Each line takes some 200 bytes of memory.
const LINE_LIMIT: usize = 500_000;

struct Page {
    text: String,
    is_coloured: bool,
}

impl ChangeSet {
    /// Gives `show` a unified diff of each change at and below `paths`, or of all. What `.gitignore`
    /// covers is summarised unless it is named.
    pub fn diff(
        &self,
        paths: &[PathBuf],
        is_coloured: bool,
        mut show: impl FnMut(&str) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (changes, mut summaries) = (self.chosen(paths)?.0, BTreeMap::<_, usize>::new());
        for (index, change) in changes.iter().enumerate() {
            let mut page = Page { text: String::new(), is_coloured };
            match &change.standing {
                Standing::Ignored(part) | Standing::Dropped(part)
                    if !paths.iter().any(|path| path.starts_with(part)) =>
                {
                    *summaries.entry(part).or_default() += usize::from(!change.is_folder());
                }
                // Its files speak for it.
                _ if change.is_folder()
                    && changes.get(index + 1).is_some_and(|next| next.path.starts_with(&change.path)) => {}
                _ => {
                    self.describe(change, &mut page).map_err(|error| failed("read", &self.folder, &error))?
                }
            }
            show(&page.text)?;
        }
        let mut page = Page { text: String::new(), is_coloured };
        for (part, count) in summaries {
            page.line(33, &format!("ignored {}: {count} changed, applied only when named", name(part)));
        }
        if paths.is_empty() {
            for (repository, _) in self.bundles() {
                let place = if repository.as_os_str().is_empty() {
                    String::new()
                } else {
                    format!(" in {}", name(&repository))
                };
                page.line(33, &format!("commits{place}: they arrive under refs/cloche/{}/", self.id));
            }
            self.not_kept.iter().for_each(|what| page.line(33, &format!("not kept: {what}")));
        }
        show(&page.text)
    }

    fn describe(&self, change: &PathChange, page: &mut Page) -> io::Result<()> {
        let verb = match change.kind {
            ChangeKind::Added => "added",
            ChangeKind::Modified => "modified",
            ChangeKind::Removed => "removed",
        };
        let ([old, new], path) = ([&change.old, &change.new].map(kind), name(&change.path));
        let kinds = match (old, new) {
            ("" | "file", "" | "file") => String::new(),
            ("", kind) | (kind, "") => format!(" ({kind})"),
            _ if old == new => format!(" ({old})"),
            _ => format!(" ({old}, now {new})"),
        };
        page.line(1, &format!("{verb} {path}{kinds}"));
        match &change.standing {
            Standing::LeftOut(why) => page.line(33, &format!("left out: {why}")),
            Standing::Dropped(_) => page.line(33, "left out: it is too large, or a link that leads out"),
            _ => {}
        }
        match (self.text(&change.old)?, self.text(&change.new)?) {
            (Ok(old), Ok(new)) if old == new => {}
            (Ok(old), Ok(new)) => {
                let side = |version: &Option<Version>, prefix| {
                    if version.is_some() { format!("{prefix}/{path}") } else { "/dev/null".into() }
                };
                page.line(1, &format!("--- {}\n+++ {}", side(&change.old, "a"), side(&change.new, "b")));
                page.hunks(&old, &new);
            }
            (old, new) => {
                let [old, new] =
                    [old, new].map(|side| side.map_or_else(|size| size, |text| text.len() as u64));
                page.line(0, &format!("binary or large: {old} bytes, now {new}"));
            }
        }
        Ok(())
    }

    /// Its text, or else its size.
    fn text(&self, version: &Option<Version>) -> io::Result<Result<String, u64>> {
        let mut bytes = Vec::new();
        match version {
            Some(Version::File { size, .. }) if *size > TEXT_LIMIT => return Ok(Err(*size)),
            Some(Version::File { offset, size, .. }) => {
                self.contents(*offset, *size)?.read_to_end(&mut bytes)?;
            }
            Some(Version::Link(target)) => return Ok(Ok(printable(target, usize::MAX) + "\n")),
            _ => {}
        }
        if bytes.split_inclusive(|byte| *byte == b'\n').count() > LINE_LIMIT {
            return Ok(Err(bytes.len() as u64));
        }
        // Stray bytes must not hide a script from review.
        let first_line = bytes.split(|byte| *byte == b'\n').next().unwrap_or_default();
        let begins_as_text = str::from_utf8(first_line).is_ok_and(|line| !line.contains('\0'));
        let is_binary = !begins_as_text
            && bytes.iter().take(8000).filter(|byte| **byte == 0).count() * 200 > bytes.len().min(8000);
        let escaped =
            |chunk: std::str::Utf8Chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii());
        Ok(if is_binary { Err(bytes.len() as u64) } else { Ok(bytes.utf8_chunks().map(escaped).collect()) })
    }
}

impl Page {
    fn hunks(&mut self, old: &str, new: &str) {
        let [old, new] = [old, new].map(|text| text.split_inclusive('\n').collect::<Vec<_>>());
        for hunk in group_diff_ops(differences(&old, &new), 3) {
            self.line(36, &UnifiedHunkHeader::new(&hunk).to_string());
            for change in hunk.iter().flat_map(|run| run.iter_changes(&old, &new)) {
                let (colour, mark) = match change.tag() {
                    ChangeTag::Equal => (0, ' '),
                    ChangeTag::Delete => (31, '-'),
                    ChangeTag::Insert => (32, '+'),
                };
                let line = change.value().strip_suffix('\n');
                let parts: Vec<_> = line
                    .unwrap_or(change.value())
                    .split('\t')
                    .map(|part| printable(part.as_bytes(), usize::MAX))
                    .collect();
                self.line(colour, &format!("{mark}{}", parts.join("\t")));
                if line.is_none() {
                    self.line(0, "\\ No newline at end of file");
                }
            }
        }
    }

    fn line(&mut self, style: u8, text: &str) {
        let _ = if self.is_coloured && style != 0 {
            writeln!(self.text, "\x1b[{style}m{text}\x1b[0m")
        } else {
            writeln!(self.text, "{text}")
        };
    }
}

fn kind(version: &Option<Version>) -> &'static str {
    match version {
        None | Some(Version::Unknown) => "",
        Some(Version::Folder) => "folder",
        Some(Version::Link(_)) => "link",
        Some(Version::File { mode, .. }) if mode & 0o100 != 0 => "executable",
        Some(Version::File { .. }) => "file",
    }
}

fn name(path: &Path) -> String {
    printable(path.as_os_str().as_encoded_bytes(), usize::MAX)
}
