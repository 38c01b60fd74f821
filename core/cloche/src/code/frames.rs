//! Separates a driver's replies from the code's own output, in one stream.
//!
//! A frame is the marker, a kind, a big-endian length of two bytes, and that much payload. A driver writes
//! each in one call of at most `PIPE_BUF` bytes, so that no other writer can tear it.

use memchr::memmem;

/// Random, but for a first byte that no text has.
pub type Marker = [u8; 16];

#[derive(Debug, PartialEq)]
pub enum Piece<'a> {
    Output(&'a [u8]),
    Frame(u8, &'a [u8]),
}

pub struct Splitter {
    marker: Marker,
    /// Less than one frame.
    held: Vec<u8>,
}

impl Splitter {
    pub fn new(marker: Marker) -> Self {
        Self { marker, held: Vec::new() }
    }

    /// Gives `take` all that is now certain, in order.
    pub fn push(&mut self, bytes: &[u8], mut take: impl FnMut(Piece<'_>)) {
        self.held.extend(bytes);
        let mut rest = &self.held[..];
        loop {
            let start = memmem::find(rest, &self.marker).unwrap_or_else(|| self.possible_start(rest));
            let output;
            (output, rest) = rest.split_at(start);
            if !output.is_empty() {
                take(Piece::Output(output));
            }
            let Some([kind, high, low, body @ ..]) = rest.strip_prefix(&self.marker) else { break };
            let Some((payload, after)) = body.split_at_checked(u16::from_be_bytes([*high, *low]).into())
            else {
                break;
            };
            take(Piece::Frame(*kind, payload));
            rest = after;
        }
        self.held.drain(..self.held.len() - rest.len());
    }

    /// At the stream's end: the output that was held back because a marker could have followed.
    pub fn rest(&self) -> &[u8] {
        if self.held.starts_with(&self.marker) { &[] } else { &self.held }
    }

    fn possible_start(&self, bytes: &[u8]) -> usize {
        (bytes.len().saturating_sub(self.marker.len())..bytes.len())
            .find(|start| self.marker.starts_with(&bytes[*start..]))
            .unwrap_or(bytes.len())
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const MARKER: Marker = *b"\xffab\xffab\xffabcdefghi";

    /// Each frame, with the output before it; then the last output.
    type Parts = (Vec<(Vec<u8>, u8, Vec<u8>)>, Vec<u8>);

    fn split(stream: &[u8], sizes: &[usize]) -> Parts {
        let (mut splitter, mut frames, mut output) = (Splitter::new(MARKER), Vec::new(), Vec::new());
        let (mut rest, mut sizes) = (stream, sizes.iter().cycle());
        while !rest.is_empty() {
            let chunk;
            (chunk, rest) = rest.split_at(rest.len().min(*sizes.next().unwrap()));
            splitter.push(chunk, |piece| match piece {
                Piece::Output(bytes) => output.extend(bytes),
                Piece::Frame(kind, payload) => {
                    frames.push((std::mem::take(&mut output), kind, payload.into()))
                }
            });
            assert!(splitter.held.len() < MARKER.len() + 3 + usize::from(u16::MAX));
        }
        output.extend(splitter.rest());
        (frames, output)
    }

    /// Bytes that are full of the marker's first `longest` bytes, or fewer.
    fn teasing(longest: usize) -> impl Strategy<Value = Vec<u8>> {
        let start = (0..=longest).prop_map(|length| MARKER[..length].to_vec());
        vec(prop_oneof![start, vec(0..b'a', 0..100)], 0..12).prop_map(|parts| parts.concat())
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn output_and_frames_come_back_wherever_the_chunks_end(
            frames in vec((teasing(15), any::<u8>(), teasing(16)), 0..6),
            last in teasing(15),
            sizes in vec(prop_oneof![1..20_usize, 1..2000_usize], 1..8),
        ) {
            let mut stream = Vec::new();
            for (output, kind, payload) in &frames {
                let length = (payload.len() as u16).to_be_bytes();
                stream.extend([output, &MARKER[..], &[*kind], &length, payload].concat());
            }
            stream.extend(&last);
            prop_assert_eq!(split(&stream, &sizes), (frames, last));
        }

        #[test]
        fn a_hostile_stream_is_read_alike_in_any_chunks(stream in teasing(16), sizes in vec(1..40_usize, 1..8)) {
            prop_assert_eq!(split(&stream, &sizes), split(&stream, &[usize::MAX]));
        }
    }

    #[test]
    fn endless_beginnings_of_a_marker_are_not_held() {
        let stream = MARKER[..15].repeat(10_000);
        assert_eq!(split(&stream, &[15]), (Vec::new(), stream));
    }
}
