//! Finds the few patterns that may match a path, by their segments up to the first `**`.

use std::collections::HashMap;

use super::{PathPattern, Reading, Segment, decoded};

/// The root comes first.
#[derive(Default)]
pub struct PathTree(Vec<Node>);

#[derive(Default)]
struct Node {
    items: Vec<usize>,
    /// By the decoded form, on which a segment and its pattern agree in every reading that matches.
    literals: HashMap<Vec<u8>, usize>,
    one: Option<usize>,
}

impl PathTree {
    /// With no pattern, the item is near every path.
    pub fn add(&mut self, pattern: Option<&PathPattern>, item: usize) {
        if self.0.is_empty() {
            self.0 = vec![Node::default()];
        }
        let mut at = 0;
        for segment in pattern.into_iter().flat_map(PathPattern::segments) {
            let unused = self.0.len();
            at = match segment {
                Segment::Any => break,
                Segment::One => *self.0[at].one.get_or_insert(unused),
                Segment::Literal { decoded, .. } => {
                    *self.0[at].literals.entry(decoded.clone()).or_insert(unused)
                }
            };
            if at == unused {
                self.0.push(Node::default());
            }
        }
        self.0[at].items.push(item);
    }

    /// The items of every pattern that matches, and some more.
    pub fn near(&self, reading: &Reading) -> impl Iterator<Item = usize> {
        let mut waiting = Vec::from_iter(self.0.first().map(|root| (root, 0)));
        let nodes = std::iter::from_fn(move || {
            let (node, depth) = waiting.pop()?;
            if let Some(segment) = reading.segments.get(depth) {
                let literal = match reading.is_decoded || !segment.contains(&b'%') {
                    true => node.literals.get(segment),
                    false => node.literals.get(&decoded(segment)),
                };
                waiting.extend(literal.into_iter().chain(&node.one).map(|next| (&self.0[*next], depth + 1)));
            }
            Some(node)
        });
        nodes.flat_map(|node| node.items.iter().copied())
    }
}
