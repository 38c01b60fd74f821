//! Searches for a path that one new rule allows and the old policy does not.
//!
//! A request passes only if each of its readings does, so any such path has one reading that shows
//! the difference. The patterns are run together as an automaton over single readings. If no state
//! shows a difference there is none; a path that does is a candidate, which `decide()` must confirm.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet, VecDeque};

use super::samples;
use crate::Rule;
use crate::path::Segment;

/// What a pattern that ends at a node says of the path.
pub const OLD_ALLOWS: u8 = 1;
pub const OLD_DENIES: u8 = 2;
pub const NEW_DENIES: u8 = 4;

/// The steps of one search. Wildcards can make the states exponentially many.
const STEP_LIMIT: usize = 1 << 20;

pub enum Found {
    Nothing,
    Path(String),
    /// Only candidates that were not confirmed.
    Unconfirmed,
    TooMuchWork,
}

/// The root comes first.
pub struct Automaton<'a> {
    nodes: Vec<Node<'a>>,
    /// Whether it runs over decoded readings.
    is_decoded: bool,
    /// Stands for every segment that no pattern names.
    other: String,
}

#[derive(Default)]
struct Node<'a> {
    /// The next node, and the segment as it is written.
    literals: BTreeMap<&'a [u8], (usize, &'a [u8])>,
    one: Option<usize>,
    any: Option<usize>,
    /// Whether it is a `**`, and so also follows itself.
    repeats: bool,
    marks: u8,
    marks_ahead: u8,
}

impl<'a> Automaton<'a> {
    pub fn new(patterns: &[(&'a [Segment], u8)], is_decoded: bool) -> Self {
        let (mut nodes, mut named) = (vec![Node::default()], HashSet::new());
        for (pattern, mark) in patterns {
            let mut at = 0;
            for segment in *pattern {
                let unused = nodes.len();
                let node = &mut nodes[at];
                node.marks_ahead |= mark;
                at = match segment {
                    Segment::One => *node.one.get_or_insert(unused),
                    Segment::Any if node.repeats => at,
                    Segment::Any => *node.any.get_or_insert(unused),
                    Segment::Literal { written, decoded } => {
                        named.insert(&decoded[..]);
                        let seen = if is_decoded { decoded } else { written };
                        node.literals.entry(seen).or_insert((unused, written)).0
                    }
                };
                if at == unused {
                    nodes.push(Node { repeats: *segment == Segment::Any, ..Node::default() });
                }
            }
            nodes[at].marks |= mark;
            nodes[at].marks_ahead |= mark;
        }
        Self { nodes, is_decoded, other: samples::unused(|word| named.contains(word.as_bytes())) }
    }

    /// The shortest confirmed path of a pattern. Each step is added to `steps`.
    pub fn search(&self, pattern: &[Segment], steps: &mut usize, confirm: impl Fn(&str) -> bool) -> Found {
        let limit = *steps + STEP_LIMIT;
        let mut waiting = VecDeque::from([(0, self.closed([0]), String::new())]);
        let (mut seen, mut found) = (HashSet::new(), Found::Nothing);
        while let Some((position, state, path)) = waiting.pop_front() {
            *steps += state.len() + 1;
            if *steps > limit {
                return Found::TooMuchWork;
            }
            if self.is_hopeless(&state) || !seen.insert((position, state.clone())) {
                continue;
            }
            let (next, symbols) = match pattern.get(position) {
                None if self.differs(&state) => {
                    // A last segment that is empty needs a slash of its own.
                    let path = if path.is_empty() || path.ends_with('/') { path + "/" } else { path };
                    if confirm(&path) {
                        return Found::Path(path);
                    }
                    found = Found::Unconfirmed;
                    continue;
                }
                None => continue,
                Some(Segment::Literal { written, decoded }) => {
                    (position + 1, vec![(&if self.is_decoded { decoded } else { written }[..], &written[..])])
                }
                Some(Segment::One) => (position + 1, self.symbols(&state)),
                Some(Segment::Any) => {
                    waiting.push_front((position + 1, state.clone(), path.clone()));
                    (position, self.symbols(&state))
                }
            };
            // A decoded slash is a separator, and so is in no segment.
            for (symbol, written) in symbols.into_iter().filter(|(symbol, _)| !symbol.contains(&b'/')) {
                *steps += state.len() + path.len() / 16 + 1;
                if *steps > limit {
                    return Found::TooMuchWork;
                }
                let path = format!("{path}/{}", String::from_utf8_lossy(written));
                waiting.push_back((next, self.after(&state, symbol), path));
            }
        }
        found
    }

    /// Each segment that leads somewhere of its own: as it is read, and as it is written.
    fn symbols(&self, state: &[usize]) -> Vec<(&[u8], &[u8])> {
        let literals = state.iter().flat_map(|at| &self.nodes[*at].literals);
        let named: BTreeMap<_, _> = literals.map(|(seen, (_, written))| (*seen, *written)).collect();
        std::iter::once((self.other.as_bytes(), self.other.as_bytes())).chain(named).collect()
    }

    fn after(&self, state: &[usize], symbol: &[u8]) -> Vec<usize> {
        let next = |at: &usize| {
            let node = &self.nodes[*at];
            [node.repeats.then_some(*at), node.one, node.literals.get(symbol).map(|(next, _)| *next)]
        };
        self.closed(state.iter().flat_map(next).flatten())
    }

    /// With each `**` that follows, as it may match nothing.
    fn closed(&self, nodes: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let mut state: Vec<_> =
            nodes.into_iter().flat_map(|at| [Some(at), self.nodes[at].any]).flatten().collect();
        state.sort_unstable();
        state.dedup();
        state
    }

    fn differs(&self, state: &[usize]) -> bool {
        let marks = state.iter().fold(0, |marks, at| marks | self.nodes[*at].marks);
        marks & NEW_DENIES == 0 && (marks & OLD_ALLOWS == 0 || marks & OLD_DENIES != 0)
    }

    /// Whether nothing that follows could make it differ.
    fn is_hopeless(&self, state: &[usize]) -> bool {
        let nodes = || state.iter().map(|at| &self.nodes[*at]);
        let lasting = nodes().filter(|node| node.repeats).fold(0, |marks, node| marks | node.marks);
        lasting & NEW_DENIES != 0
            || (lasting & OLD_ALLOWS != 0 && nodes().all(|node| node.marks_ahead & OLD_DENIES == 0))
    }
}

/// Whether its path reads differently once it is decoded.
pub fn has_escapes(rule: &Rule) -> bool {
    segments(rule)
        .iter()
        .any(|segment| matches!(segment, Segment::Literal { written, decoded } if written != decoded))
}

/// The pattern of a rule's paths, with these segments after its own.
pub fn pattern<'a>(rule: &'a Rule, ending: &[&str]) -> Cow<'a, [Segment]> {
    let literal =
        |word: &&str| Segment::Literal { written: word.as_bytes().into(), decoded: word.as_bytes().into() };
    match ending {
        [] => segments(rule).into(),
        _ => segments(rule).iter().cloned().chain(ending.iter().map(literal)).collect(),
    }
}

fn segments(rule: &Rule) -> &[Segment] {
    rule.path.as_ref().map_or(&[Segment::Any], |path| path.segments())
}
