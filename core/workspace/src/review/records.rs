//! The changed paths that fit in a change set. Ignored ones give way to the others.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::change_set::{Record, Version};

/// Each takes up to 1 KiB of memory.
const PATH_LIMIT: usize = 300_000;
/// Of the paths' own text, which is held in memory twice.
const NAMES_LIMIT: usize = 32 << 20;

pub struct Records {
    /// Each array has what is not ignored, and then what is.
    kept: [BTreeMap<PathBuf, Record>; 2],
    lost: [u64; 2],
    path_limit: usize,
    names: usize,
}

impl Records {
    pub fn new() -> Self {
        Self { kept: Default::default(), lost: [0; 2], path_limit: PATH_LIMIT, names: 0 }
    }

    pub fn has(&self, path: &Path) -> bool {
        self.kept.iter().any(|kept| kept.contains_key(path))
    }

    /// Says whether the record is kept, for now.
    pub fn add(&mut self, path: &Path, record: Record) -> bool {
        if self.has(path) {
            return false;
        }
        let kind = usize::from(record.ignored.is_some());
        while self.kept[0].len() + self.kept[1].len() >= self.path_limit
            || self.names + text_size(&record) > NAMES_LIMIT
        {
            let Some((_, ignored)) = (kind == 0).then(|| self.kept[1].pop_last()).flatten() else {
                self.lost[kind] += 1;
                return false;
            };
            self.names -= text_size(&ignored);
            self.lost[1] += 1;
        }
        self.names += text_size(&record);
        self.kept[kind].insert(path.into(), record);
        true
    }

    /// All that were kept, and a sentence for each kind that was not.
    pub fn finish(self) -> (BTreeMap<PathBuf, Record>, Vec<String>) {
        let [mut all, mut ignored] = self.kept;
        for record in all.values_mut().filter(|record| self.lost[0] > 0 && record.removes_file()) {
            record.left_out = Some("it may have moved to a path that was not kept".into());
        }
        all.append(&mut ignored);
        let sentence = |(lost, kind)| {
            format!(
                "{lost} {kind} paths: a change set holds {} paths, with {} MiB of names",
                self.path_limit,
                NAMES_LIMIT >> 20
            )
        };
        let lost = self.lost.into_iter().zip(["changed", "ignored"]).filter(|(lost, _)| *lost > 0);
        (all, lost.map(sentence).collect())
    }
}

fn text_size(record: &Record) -> usize {
    record.path.len() + if let Some(Version::Link(target)) = &record.new { target.len() } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each path is removed, and those in `build` are ignored. Gives those kept, with `!` if left out.
    fn fitted(paths: &[&str]) -> (String, Vec<String>) {
        let mut records = Records { path_limit: 3, ..Records::new() };
        for path in paths {
            let record = Record {
                path: path.as_bytes().to_vec().into(),
                old: Some(Version::File { offset: 0, size: 0, mode: 0 }),
                new: None,
                folder_mode: None,
                ignored: path.starts_with("build").then_some(1),
                left_out: None,
            };
            records.add(path.as_ref(), record);
        }
        let (kept, lost) = records.finish();
        let shown = |(path, record): (PathBuf, Record)| {
            format!("{}{}", path.display(), record.left_out.map_or("", |_| "!"))
        };
        let count = |sentence: &String| sentence.split(':').next().unwrap().to_owned();
        (kept.into_iter().map(shown).collect::<Vec<_>>().join(" "), lost.iter().map(count).collect())
    }

    #[test]
    fn what_fits_is_kept_and_ignored_paths_go_first() {
        assert_eq!(fitted(&["build/1", "x", "y"]), ("build/1 x y".into(), vec![]));
        assert_eq!(
            fitted(&["build/1", "build/2", "build/3", "build/4", "x", "y"]),
            ("build/1 x y".into(), vec!["3 ignored paths".into()])
        );
        assert_eq!(
            fitted(&["build/1", "build/2", "v", "w", "x", "y", "z"]),
            ("v! w! x!".into(), vec!["2 changed paths".into(), "2 ignored paths".into()])
        );
    }
}
