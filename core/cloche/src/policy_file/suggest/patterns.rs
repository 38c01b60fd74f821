//! Merges paths into patterns, each time in the least way that leaves a list short enough to read.

use std::collections::{BTreeMap, BTreeSet};

/// More paths than this that differ in one segment get a `*` there.
const SIBLING_LIMIT: usize = 8;
/// Of one method at one host.
const PATTERN_LIMIT: usize = 24;
/// Deeper segments become `**`.
const DEPTH_LIMIT: usize = 32;

type Patterns = BTreeMap<Vec<String>, Uses>;

/// What one method was sent to.
#[derive(Default)]
pub struct Paths {
    patterns: Patterns,
    /// If it needs a rule with no path.
    any: Option<Uses>,
}

#[derive(Clone, Default)]
pub struct Uses {
    pub paths: usize,
    pub secrets: BTreeSet<String>,
}

impl Paths {
    /// Whether it is new.
    pub fn add(&mut self, segments: Vec<String>, uses: Uses) -> bool {
        let known = self.patterns.entry(cut(segments, DEPTH_LIMIT)).or_default();
        known.secrets.extend(uses.secrets);
        std::mem::replace(&mut known.paths, 1) == 0
    }

    pub fn add_any(&mut self, uses: Uses) {
        self.any.get_or_insert_default().absorb(uses);
    }
}

impl Uses {
    pub fn absorb(&mut self, other: Self) {
        self.paths += other.paths;
        self.secrets.extend(other.secrets);
    }
}

/// Each path as a rule has it, which is empty for any path.
pub fn readable(Paths { patterns, any }: &Paths) -> Vec<(String, Uses)> {
    if let Some(mut any) = any.clone() {
        patterns.values().for_each(|uses| any.absorb(uses.clone()));
        return vec![(String::new(), any)];
    }
    let (mut patterns, depth) = (patterns.clone(), patterns.keys().map(Vec::len).max().unwrap_or(0));
    for at in (0..depth).rev() {
        patterns = starred(patterns, at, |pattern| [&pattern[..at], &pattern[at + 1..]].concat());
    }
    // Then siblings whose own children differ, such as folders named by a hash.
    for at in 0..depth {
        if patterns.len() > PATTERN_LIMIT {
            patterns = starred(patterns, at, |pattern| pattern[..at].to_vec());
        }
    }
    for kept in (0..depth).rev() {
        if patterns.len() > PATTERN_LIMIT {
            patterns = folded(patterns, kept);
        }
    }
    let text = |(segments, uses): (Vec<String>, Uses)| {
        // A last segment that is empty needs a slash of its own.
        let end = if segments.last().is_some_and(String::is_empty) { "/" } else { "" };
        (format!("/{}{end}", segments.join("/")), uses)
    };
    without_covered(patterns).into_iter().map(text).collect()
}

/// Puts a `*` at one position, in each family that has too many segments there.
fn starred(patterns: Patterns, at: usize, family: impl Fn(&[String]) -> Vec<String>) -> Patterns {
    let has_one = |pattern: &[String]| pattern.get(at).is_some_and(|segment| segment != "**");
    let mut siblings: BTreeMap<Vec<String>, BTreeSet<String>> = BTreeMap::new();
    for pattern in patterns.keys().filter(|pattern| has_one(pattern)) {
        siblings.entry(family(pattern)).or_default().insert(pattern[at].clone());
    }
    merged(patterns, |mut pattern| {
        if has_one(&pattern) && siblings[&family(&pattern)].len() > SIBLING_LIMIT {
            pattern[at] = "*".into();
        }
        pattern
    })
}

/// Puts a `**` in the place of what follows `kept` segments, in the largest families first, until few enough are left.
fn folded(patterns: Patterns, kept: usize) -> Patterns {
    let mut sizes: BTreeMap<Vec<String>, usize> = BTreeMap::new();
    for pattern in patterns.keys().filter(|pattern| pattern.len() > kept) {
        *sizes.entry(cut(pattern.clone(), kept)).or_default() += 1;
    }
    let mut families: Vec<_> = sizes.into_iter().filter(|(_, size)| *size > 1).collect();
    families.sort_by_key(|(_, size)| std::cmp::Reverse(*size));
    let (mut left, mut chosen) = (patterns.len(), BTreeSet::new());
    for (family, size) in families {
        if left > PATTERN_LIMIT {
            left -= size - 1;
            chosen.insert(family);
        }
    }
    merged(patterns, |pattern| {
        Some(cut(pattern.clone(), kept)).filter(|wide| chosen.contains(wide)).unwrap_or(pattern)
    })
}

fn cut(mut pattern: Vec<String>, kept: usize) -> Vec<String> {
    if pattern.len() > kept {
        pattern.truncate(kept);
        pattern.push("**".into());
    }
    pattern
}

fn without_covered(patterns: Patterns) -> Patterns {
    let all: Vec<_> = patterns.keys().cloned().collect();
    let is_widest = |wide: &&Vec<String>| !all.iter().any(|other| other != *wide && covers(other, wide));
    let widest: Vec<_> = all.iter().filter(is_widest).collect();
    merged(patterns, |pattern| {
        widest.iter().find(|wide| covers(wide, &pattern)).map_or(pattern, |wide| wide.to_vec())
    })
}

/// A `**` is only ever last.
fn covers(wide: &[String], narrow: &[String]) -> bool {
    match (wide.split_first(), narrow.split_first()) {
        (Some((first, _)), _) if first == "**" => true,
        (Some((first, wide)), Some((other, narrow))) => {
            (first == other || (first == "*" && other != "**")) && covers(wide, narrow)
        }
        (first, other) => first.is_none() && other.is_none(),
    }
}

fn merged(patterns: Patterns, widen: impl Fn(Vec<String>) -> Vec<String>) -> Patterns {
    let mut wider = Patterns::new();
    patterns.into_iter().for_each(|(pattern, uses)| wider.entry(widen(pattern)).or_default().absorb(uses));
    wider
}
