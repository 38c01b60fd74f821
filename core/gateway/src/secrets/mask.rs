//! Turns values back into placeholders, in a stream that may be cut anywhere.

use std::cmp::Reverse;

use memchr::memmem;

pub struct Mask {
    /// What to find, and what to put there.
    pairs: Vec<(Vec<u8>, Vec<u8>)>,
    /// The bytes that a value may be made of: the usual ones, and any others that one has.
    alphabet: [bool; 256],
    longest: usize,
    held: Vec<u8>,
}

impl Mask {
    pub(super) fn new(pairs: Vec<(Vec<u8>, Vec<u8>)>) -> Self {
        let mut alphabet = std::array::from_fn(|byte| {
            (byte as u8).is_ascii_alphanumeric() || b"+/=_.~-".contains(&(byte as u8))
        });
        pairs.iter().flat_map(|(hidden, _)| hidden).for_each(|byte| alphabet[usize::from(*byte)] = true);
        let longest = pairs.iter().map(|(hidden, _)| hidden.len()).max().unwrap_or(1);
        Self { pairs, alphabet, longest, held: Vec::new() }
    }

    /// Masks a whole text.
    pub fn apply(&self, text: &[u8]) -> Vec<u8> {
        self.mask_before(text, text.len()).0
    }

    /// Whether `name`, which HTTP has put in lower case, held a value.
    pub fn is_in_name(&self, name: &str) -> bool {
        let fits = self.pairs.iter().filter(|(hidden, _)| hidden.len() <= name.len());
        fits.into_iter().any(|(hidden, _)| super::contains(name.as_bytes(), &hidden.to_ascii_lowercase()))
    }

    /// Takes the next piece, and gives what is certain. An unfinished word is held back whether or
    /// not a value begins with it. Otherwise a guest whose text the server streams back could guess
    /// the value a letter at a time.
    pub fn push(&mut self, piece: &[u8]) -> Vec<u8> {
        self.held.extend(piece);
        let word = self
            .held
            .iter()
            .rev()
            .take(self.longest - 1)
            .take_while(|byte| self.alphabet[usize::from(**byte)]);
        let (masked, used) = self.mask_before(&self.held, self.held.len() - word.count());
        self.held.drain(..used);
        masked
    }

    pub fn finish(&mut self) -> Vec<u8> {
        let held = std::mem::take(&mut self.held);
        self.apply(&held)
    }

    /// Masks the values that start before `doubt`, and also gives how much of `text` that used.
    fn mask_before(&self, text: &[u8], doubt: usize) -> (Vec<u8>, usize) {
        let find = |hidden: &[u8], from: usize| {
            memmem::find(&text[from..], hidden).map_or(usize::MAX, |at| from + at)
        };
        let mut next: Vec<_> = self.pairs.iter().map(|pair| (find(&pair.0, 0), pair)).collect();
        let (mut masked, mut used) = (Vec::with_capacity(text.len()), 0);
        while let Some(&(start, (hidden, shown))) =
            next.iter().min_by_key(|(start, pair)| (*start, Reverse(pair.0.len())))
            && start < doubt
        {
            masked.extend(&text[used..start]);
            masked.extend(shown);
            used = start + hidden.len();
            next.iter_mut()
                .filter(|(start, _)| *start < used)
                .for_each(|(start, pair)| *start = find(&pair.0, used));
        }
        let end = doubt.max(used);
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
    }

    #[test]
    fn only_an_unfinished_word_waits() {
        let mut mask = mask(&["marigold"]);
        assert_eq!(mask.push(b"data: 1\n\n"), b"data: 1\n\n");
        assert_eq!(mask.push(b"a mari"), b"a ");
        assert_eq!(mask.push(b"gold!"), b"<0>!");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_is_held_back_says_nothing_of_the_value(guess in "[ab ]{0,7}", one in "[ab]{8}", other in "[ab]{8}") {
            prop_assert_eq!(mask(&[&one]).push(guess.as_bytes()), mask(&[&other]).push(guess.as_bytes()));
        }

        #[test]
        fn cuts_change_nothing(pieces in prop::collection::vec("[ab!\n]{0,6}", 0..8), first in "[ab!]{1,5}", second in "[ab]{1,5}") {
            let mut mask = mask(&[&first, &second]);
            let whole = mask.apply(pieces.concat().as_bytes());
            let streamed: Vec<_> = pieces.iter().flat_map(|piece| mask.push(piece.as_bytes())).collect();
            let streamed = String::from_utf8([streamed, mask.finish()].concat()).unwrap();
            prop_assert!(!streamed.contains(&first) && !streamed.contains(&second));
            prop_assert_eq!(streamed.into_bytes(), whole);
        }
    }
}
