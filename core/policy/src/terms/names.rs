//! Lists of refs, fields, methods and tools.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::printable;

/// Exact names, and prefixes that end in `*`.
#[derive(Clone, Debug, Default, Deserialize, Eq, Hash, PartialEq, Serialize, schemars::JsonSchema)]
#[serde(try_from = "Vec<String>")]
#[schemars(with = "Vec<String>")]
pub struct Names(BTreeSet<String>);

impl Names {
    pub(super) fn of(names: &[&str]) -> Self {
        Self(names.iter().map(ToString::to_string).collect())
    }

    pub fn matches(&self, name: &str) -> bool {
        self.0.contains(name) || self.prefixes().any(|prefix| name.starts_with(prefix))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(String::as_str)
    }

    /// Each exact name, and for each prefix a name that nothing longer matches.
    pub(super) fn samples(lists: &[&Self]) -> BTreeSet<String> {
        let all: BTreeSet<_> = lists.iter().flat_map(|list| list.iter()).collect();
        let sample = |pattern: &&str| {
            let Some(prefix) = pattern.strip_suffix('*') else { return pattern.to_string() };
            let is_free = |name: &String| !all.contains(&**name) && !all.contains(&*format!("{name}*"));
            // No pattern has this last letter.
            let names = ('x'..='z').chain('a'..='w').chain(['é']).map(|letter| format!("{prefix}{letter}"));
            names.into_iter().find(is_free).unwrap_or_default()
        };
        all.iter().map(sample).collect()
    }

    fn prefixes(&self) -> impl Iterator<Item = &str> {
        self.iter().filter_map(|pattern| pattern.strip_suffix('*'))
    }
}

impl TryFrom<Vec<String>> for Names {
    type Error = String;

    fn try_from(patterns: Vec<String>) -> Result<Self, String> {
        let checked = |pattern: String| {
            let stem = pattern.trim_end_matches('*');
            if pattern.is_empty() || !stem.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'*') {
                let shown = printable(pattern.as_bytes(), 100);
                return Err(format!("`{shown}` is not a name in ASCII, or the start of one and then `*`"));
            }
            Ok(if stem == pattern { pattern } else { format!("{stem}*") })
        };
        patterns.into_iter().map(checked).collect::<Result<_, _>>().map(Self)
    }
}

/// As a list in YAML.
impl fmt::Display for Names {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}]", self.iter().map(crate::text::yaml).collect::<Vec<_>>().join(", "))
    }
}
