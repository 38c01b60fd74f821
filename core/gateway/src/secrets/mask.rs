//! Turns values back into placeholders, in a stream that may be cut anywhere.

use std::io;

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};

pub struct Mask {
    finder: AhoCorasick,
    /// What to find, and what to put there.
    pairs: Vec<(Vec<u8>, Vec<u8>)>,
    held: Vec<u8>,
}

impl Mask {
    pub(super) fn new(pairs: Vec<(Vec<u8>, Vec<u8>)>) -> io::Result<Self> {
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            // The quickest to build, which is done for each request.
            .kind(Some(AhoCorasickKind::NoncontiguousNFA))
            .build(pairs.iter().map(|(hidden, _)| hidden));
        Ok(Self { finder: finder.map_err(io::Error::other)?, pairs, held: Vec::new() })
    }

    /// Masks a whole text.
    pub fn apply(&self, text: &[u8]) -> Vec<u8> {
        self.mask_before(text, |_| text.len()).0
    }

    /// Whether `name`, which HTTP has put in lower case, held a value.
    pub fn is_in_name(&self, name: &str) -> bool {
        self.pairs.iter().any(|(hidden, _)| super::contains(name.as_bytes(), &hidden.to_ascii_lowercase()))
    }

    /// Takes the next piece, and gives what is certain. How much it holds back does not depend on
    /// the values, or the guest could guess them a letter at a time from where its chunks end.
    pub fn push(&mut self, piece: &[u8]) -> Vec<u8> {
        self.held.extend(piece);
        let longest = self.held.len().saturating_sub(self.finder.max_pattern_len() - 1);
        // No value holds a line end, so a stream of lines is never delayed.
        let last_line = memchr::memrchr(b'\n', &self.held).map_or(0, |at| at + 1);
        self.release(|_, _, _| longest.max(last_line))
    }

    /// For a stream that has paused: gives all that cannot be the start of a value.
    pub fn pause(&mut self) -> Vec<u8> {
        self.release(|pairs, held, from| {
            let is_start = |rest: &[u8]| {
                pairs.iter().any(|(hidden, _)| hidden.len() > rest.len() && hidden.starts_with(rest))
            };
            (from..held.len()).find(|at| is_start(&held[*at..])).unwrap_or(held.len())
        })
    }

    pub fn finish(&mut self) -> Vec<u8> {
        self.release(|_, held, _| held.len())
    }

    fn release(&mut self, doubt_from: impl Fn(&[(Vec<u8>, Vec<u8>)], &[u8], usize) -> usize) -> Vec<u8> {
        let (masked, used) = self.mask_before(&self.held, |from| doubt_from(&self.pairs, &self.held, from));
        self.held.drain(..used);
        masked
    }

    /// Masks `text` up to where doubt begins, and also gives how much of it that was.
    fn mask_before(&self, text: &[u8], doubt_from: impl Fn(usize) -> usize) -> (Vec<u8>, usize) {
        let (mut masked, mut used) = (Vec::with_capacity(text.len()), 0);
        for found in self.finder.find_iter(text) {
            if found.start() >= doubt_from(used) {
                break;
            }
            masked.extend(&text[used..found.start()]);
            masked.extend(&self.pairs[found.pattern()].1);
            used = found.end();
        }
        let end = doubt_from(used).max(used);
        masked.extend(&text[used..end]);
        (masked, end)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn mask(values: &[&str]) -> Mask {
        Mask::new(
            values
                .iter()
                .enumerate()
                .map(|(n, value)| (value.as_bytes().to_vec(), format!("<{n}>").into()))
                .collect(),
        )
        .unwrap()
    }

    #[test]
    fn a_pause_holds_back_only_what_may_start_a_value() {
        let mut mask = mask(&["marigold"]);
        assert_eq!(mask.push(b"data: 1\n\n"), b"data: 1\n\n");
        assert_eq!([mask.push(b"a mari"), mask.pause()].concat(), b"a ");
        assert_eq!([mask.push(b"gold!"), mask.pause()].concat(), b"<0>!");
    }

    #[test]
    fn where_a_chunk_ends_says_nothing_of_the_value() {
        assert_eq!(
            mask(&["marigold"]).push(b"my guess: mar").len(),
            mask(&["marigold"]).push(b"my guess: maz").len()
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn cuts_and_pauses_change_nothing(pieces in prop::collection::vec(("[ab\n]{0,6}", any::<bool>()), 0..8), first in "[ab]{1,5}", second in "[ab]{1,5}") {
            let mut mask = mask(&[&first, &second]);
            let whole = mask.apply(pieces.iter().map(|(piece, _)| &**piece).collect::<String>().as_bytes());
            let mut streamed = Vec::new();
            for (piece, pauses) in pieces {
                streamed.extend(mask.push(piece.as_bytes()));
                if pauses {
                    streamed.extend(mask.pause());
                }
            }
            streamed.extend(mask.finish());
            let streamed = String::from_utf8(streamed).unwrap();
            prop_assert!(!streamed.contains(&first) && !streamed.contains(&second));
            prop_assert_eq!(streamed.into_bytes(), whole);
        }
    }
}
