//! Replaces texts in a stream that may be cut anywhere.
//!
//! The end of a piece waits only if a text begins with it, so streams do not stall. That wait is
//! also an oracle: a guest whose words the server streams back could guess a value a letter at a
//! time. So one wait on a long prefix, which the value's rest does not follow, makes every stream
//! of the sandbox wary: from then on each unfinished word waits, whatever it is.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use cloche_policy::Reason;
use memchr::memmem;
use percent_encoding::percent_decode;
use zeroize::Zeroizing;

/// A prefix this short ends pieces by chance.
const CHANCE_PREFIX: usize = 3;

type Refusal = (Reason, &'static str);

/// What to find, and what to put there.
#[derive(Clone)]
pub struct Pair(pub Zeroizing<Vec<u8>>, pub Zeroizing<Vec<u8>>);

/// Counts the waits on a long prefix that no value has explained.
#[derive(Clone, Default)]
pub struct Suspicion(Arc<AtomicUsize>);

pub struct Replacer {
    pub pairs: Vec<Pair>,
    /// Whether a replacement is cut or padded to the length of what it replaces.
    pub keeps_length: bool,
    /// How many more it may make.
    allowance: usize,
    /// Why it has left one unmade.
    refusal: Option<Refusal>,
    /// The end of what it has passed on, if it puts values in.
    preceding: Option<Vec<u8>>,
    suspicion: Suspicion,
    /// Whether what is held has been counted there.
    is_suspect: bool,
    held: Vec<u8>,
}

impl Pair {
    pub fn new(old: impl Into<Vec<u8>>, new: impl Into<Vec<u8>>) -> Self {
        Self(old.into().into(), new.into().into())
    }
}

impl Replacer {
    pub fn new(pairs: Vec<Pair>, suspicion: Suspicion) -> Self {
        let (keeps_length, refusal, preceding, is_suspect, held) = Default::default();
        Self { pairs, keeps_length, allowance: usize::MAX, refusal, preceding, suspicion, is_suspect, held }
    }

    /// For a request's body. What it gives may be sent only once it passes [`check`](Self::check).
    pub fn revealing(pairs: Vec<Pair>, allowance: usize) -> Self {
        Self { allowance, preceding: Some(Vec::new()), ..Self::new(pairs, Suspicion::default()) }
    }

    /// Replaces in a whole text, apart from the stream.
    pub fn apply(&mut self, text: Bytes) -> Bytes {
        self.replace_before(&text, text.len()).0
    }

    /// Takes the next piece, and gives what is certain.
    pub fn push(&mut self, piece: Bytes) -> Bytes {
        let text = self.resume(piece);
        let is_wary = self.suspicion.0.load(Relaxed) > 0;
        let doubtful = if is_wary { self.last_word(&text) } else { self.last_prefix(&text) };
        let (certain, used) = self.replace_before(&text, text.len() - doubtful);
        self.held = text[used..].to_vec();
        self.preceding = self.preceding.as_deref().map(|earlier| end_of(earlier, &text[..used]));
        self.is_suspect &= used == 0;
        if !is_wary && self.held.len() > CHANCE_PREFIX {
            self.suspicion.0.fetch_add(1, Relaxed);
            self.is_suspect = true;
        }
        certain
    }

    /// Takes the last piece of a message, after which nothing waits.
    pub fn finish_with(&mut self, piece: Bytes) -> Bytes {
        let text = self.resume(piece);
        self.is_suspect = false;
        self.apply(text)
    }

    pub fn check(&self) -> Result<(), Refusal> {
        self.refusal.map_or(Ok(()), Err)
    }

    pub fn longest(&self) -> usize {
        self.pairs.iter().map(|Pair(old, _)| old.len()).max().unwrap_or(1)
    }

    /// Joins a piece to what was held.
    fn resume(&mut self, piece: Bytes) -> Bytes {
        let held = std::mem::take(&mut self.held);
        let text = if held.is_empty() { piece } else { [&held, &*piece].concat().into() };
        if self.is_suspect && self.pairs.iter().any(|Pair(old, _)| text.starts_with(old)) {
            self.suspicion.0.fetch_sub(1, Relaxed);
            self.is_suspect = false;
        }
        text
    }

    /// The length of the longest end of `text` that is the start of something to find.
    fn last_prefix(&self, text: &[u8]) -> usize {
        let longest_of = |Pair(old, _): &Pair| {
            let tail = &text[text.len().saturating_sub(old.len() - 1)..];
            memchr::memchr_iter(old[0], tail)
                .map(|at| &tail[at..])
                .find(|end| old.starts_with(end))
                .map(<[u8]>::len)
        };
        self.pairs.iter().filter_map(longest_of).max().unwrap_or(0)
    }

    /// A word is made of the usual characters of a token, and any others that one has.
    fn last_word(&self, text: &[u8]) -> usize {
        let mut alphabet: [bool; 256] = std::array::from_fn(|byte| {
            (byte as u8).is_ascii_alphanumeric() || b"+/=_.~-".contains(&(byte as u8))
        });
        self.pairs
            .iter()
            .flat_map(|Pair(old, _)| old.iter())
            .for_each(|byte| alphabet[usize::from(*byte)] = true);
        text.iter().rev().take(self.longest() - 1).take_while(|byte| alphabet[usize::from(**byte)]).count()
    }

    /// Replaces what starts before `doubt`, and also gives how much of `text` that used.
    fn replace_before(&mut self, text: &Bytes, doubt: usize) -> (Bytes, usize) {
        let find =
            |old: &[u8], from: usize| memmem::find(&text[from..], old).map_or(usize::MAX, |at| from + at);
        let mut next: Vec<_> = self.pairs.iter().map(|pair| (find(&pair.0, 0), pair)).collect();
        let (mut result, mut used) = (Vec::new(), 0);
        while let Some(&(start, Pair(old, new))) =
            next.iter().min_by_key(|(start, pair)| (*start, Reverse(pair.0.len())))
            && start < doubt
        {
            let preceding = self.preceding.as_deref().map(|earlier| end_of(earlier, &text[..start]));
            let too_many =
                (self.allowance == 0).then_some((Reason::LimitReached, "too many placeholders in a body"));
            self.refusal = self.refusal.or(too_many).or_else(|| check_what_precedes(&preceding?).err());
            if self.refusal.is_some() {
                break;
            }
            self.allowance -= 1;
            result.extend(&text[used..start]);
            let length = if self.keeps_length { old.len() } else { new.len() };
            result.extend(new.iter().chain(std::iter::repeat(&b'*')).take(length));
            used = start + old.len();
            next.iter_mut()
                .filter(|(start, _)| *start < used)
                .for_each(|(start, pair)| *start = find(&pair.0, used));
        }
        let end = doubt.max(used);
        if used == 0 {
            return (text.slice(..end), end);
        }
        result.extend(&text[used..end]);
        (result.into(), end)
    }
}

/// A server would decode the value's start with an unfinished escape, and its echo of the rest would pass the mask.
pub fn check_what_precedes(text: &[u8]) -> Result<(), Refusal> {
    let is_open = |text: &[u8]| {
        let digits = text.iter().rev().take(4).take_while(|byte| byte.is_ascii_hexdigit()).count();
        matches!(
            (&text[..text.len() - digits], digits),
            ([.., b'%'], 0..2) | ([.., b'\\'], 0) | ([.., b'\\', b'u'], 0..4)
        )
    };
    // A query or a form may hold JSON.
    let end = end_of(&[], text);
    if is_open(&end) || is_open(&Cow::from(percent_decode(&end))) {
        return Err((Reason::InvalidRequest, "a placeholder follows an unfinished `%` or `\\` escape"));
    }
    Ok(())
}

/// Of the two together, as much as an escape can take.
fn end_of(first: &[u8], second: &[u8]) -> Vec<u8> {
    let last = |text: &[u8]| text[text.len().saturating_sub("%5C%75%30%30%30%30".len())..].to_vec();
    last(&[first, &last(second)].concat())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn replacer(values: &[&str], suspicion: &Suspicion) -> Replacer {
        let pairs = values.iter().enumerate().map(|(n, value)| Pair::new(*value, format!("<{n}>")));
        Replacer::new(pairs.collect(), suspicion.clone())
    }

    fn push(replacer: &mut Replacer, piece: &str) -> String {
        String::from_utf8(replacer.push(piece.to_owned().into()).into()).unwrap()
    }

    #[test]
    fn only_a_matching_prefix_waits_and_a_true_echo_raises_no_suspicion() {
        let mut stream = replacer(&["marigold"], &Suspicion::default());
        let said = ["first", " a marig", "o", "ld!", " them", "e word"].map(|piece| push(&mut stream, piece));
        assert_eq!(said, ["first", " a ", "", "<0>!", " the", "me word"]);
    }

    #[test]
    fn a_value_cannot_be_guessed_a_letter_at_a_time() {
        let suspicion = Suspicion::default();
        let mut known = String::new();
        loop {
            let waits = |letter: &char| {
                push(&mut replacer(&["marigold-of-the-fen"], &suspicion), &format!("{known}{letter}"))
                    .is_empty()
            };
            match ('a'..='z').filter(waits).collect::<Vec<_>>()[..] {
                [letter] => known.push(letter),
                _ => break,
            }
        }
        assert_eq!(known, "mar");
    }

    #[test]
    fn a_later_echo_does_not_excuse_a_guess() {
        let mut stream = replacer(&["marigold"], &Suspicion::default());
        assert_eq!(["mari", "marigold ", "word"].map(|piece| push(&mut stream, piece)), ["", "mari<0> ", ""]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_a_wary_stream_holds_says_nothing_of_the_value(guess in "[ab ]{0,7}", one in "[ab]{8}", other in "[ab]{8}") {
            let wary = Suspicion(Arc::new(1.into()));
            prop_assert_eq!(push(&mut replacer(&[&one], &wary), &guess), push(&mut replacer(&[&other], &wary), &guess));
        }

        #[test]
        fn cuts_change_nothing(
            pieces in prop::collection::vec("[ab!\n]{0,6}", 0..8), first in "[ab!]{1,7}", second in "[ab]{1,7}", keeps_length: bool,
        ) {
            let mut stream = Replacer { keeps_length, ..replacer(&[&first, &second], &Suspicion::default()) };
            let whole = stream.apply(pieces.concat().into());
            let streamed: String = pieces.iter().map(|piece| push(&mut stream, piece)).collect();
            let streamed = streamed + str::from_utf8(&stream.finish_with(Bytes::new())).unwrap();
            prop_assert!(!streamed.contains(&first) && !streamed.contains(&second));
            prop_assert!(!keeps_length || streamed.len() == pieces.concat().len());
            prop_assert_eq!(streamed.as_bytes(), whole);
        }
    }
}
