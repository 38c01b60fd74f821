//! A frame is a big-endian 32-bit length, then that many bytes of CBOR.

use std::io::{self, Read};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The largest frame that a guest may send.
pub const GUEST_LIMIT: usize = crate::window::CHUNK + 1024;
/// The largest frame between the host's processes, or into the guest.
pub const HOST_LIMIT: usize = 8 << 20;

const HEADER: usize = 4;
const DEPTH_LIMIT: usize = 16;

#[derive(Debug, Eq, PartialEq, thiserror::Error)]
pub enum FrameError {
    #[error("a frame of {length} bytes is over the limit of {limit}")]
    TooLarge { length: usize, limit: usize },
    /// Says no more, as a decoder's own words would quote the sender's bytes.
    #[error("a frame holds no known message")]
    Malformed,
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut frame = vec![0; HEADER];
    ciborium::into_writer(message, &mut frame).expect("messages hold nothing that CBOR cannot");
    let length = u32::try_from(frame.len() - HEADER).unwrap_or(u32::MAX);
    frame[..HEADER].copy_from_slice(&length.to_be_bytes());
    frame
}

/// Reads one message, and not a byte more.
pub fn read_one<T: DeserializeOwned>(stream: &mut impl Read, limit: usize) -> io::Result<T> {
    let (mut decoder, mut header) = (Decoder::new(limit), [0; HEADER]);
    stream.read_exact(&mut header)?;
    decoder.buffer.extend(header);
    stream.take(u64::from(u32::from_be_bytes(header)).min(limit as u64)).read_to_end(&mut decoder.buffer)?;
    decoder.decode().map_err(io::Error::other)?.ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
}

/// Cuts a stream of bytes into messages, and does no I/O.
pub struct Decoder {
    buffer: Vec<u8>,
    start: usize,
    limit: usize,
}

impl Decoder {
    pub fn new(limit: usize) -> Self {
        Self { buffer: Vec::new(), start: 0, limit }
    }

    /// The buffer to append received bytes to, with room for a chunk.
    pub fn space(&mut self) -> &mut Vec<u8> {
        self.buffer.drain(..std::mem::take(&mut self.start));
        self.buffer.reserve(crate::window::CHUNK);
        &mut self.buffer
    }

    /// The next whole message, if it has arrived.
    pub fn decode<T: DeserializeOwned>(&mut self) -> Result<Option<T>, FrameError> {
        let Some((header, rest)) = self.buffer[self.start..].split_first_chunk::<HEADER>() else {
            return Ok(None);
        };
        let length = u32::from_be_bytes(*header) as usize;
        if length > self.limit {
            return Err(FrameError::TooLarge { length, limit: self.limit });
        }
        let Some(mut body) = rest.get(..length) else {
            // Room for all of it at once: growing by steps would copy it each time.
            let missing = length - rest.len();
            self.buffer.reserve(missing + crate::window::CHUNK);
            return Ok(None);
        };
        self.start += HEADER + length;
        match ciborium::de::from_reader_with_recursion_limit(&mut body, DEPTH_LIMIT) {
            Ok(message) if body.is_empty() => Ok(Some(message)),
            _ => Err(FrameError::Malformed),
        }
    }

    /// Overwrites the frames already decoded, after one that held a secret.
    pub fn wipe(&mut self) {
        zeroize::Zeroize::zeroize(&mut self.buffer[..self.start]);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::agent::FromAgent;
    use crate::command::{Channel, FromCommand};

    fn output(bytes: Vec<u8>) -> FromAgent {
        FromAgent::Command(u64::MAX, FromCommand::Output(Channel::Stderr, bytes.into()))
    }

    fn decode(bytes: &[u8]) -> Result<Option<FromAgent>, FrameError> {
        let mut decoder = Decoder::new(GUEST_LIMIT);
        decoder.space().extend(bytes);
        decoder.decode()
    }

    #[test]
    fn a_full_chunk_fits_and_a_huge_length_is_refused_from_its_header() {
        assert!(decode(&encode(&output(vec![0; crate::window::CHUNK]))).unwrap().is_some());
        assert!(matches!(decode(&[0xff; 4]), Err(FrameError::TooLarge { .. })));
    }

    #[test]
    fn a_length_inside_a_frame_is_not_trusted() {
        let mut frame = encode(&output(vec![]));
        frame.pop();
        frame.extend([0x5b, 0x7f, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff]);
        frame[3] += 8;
        assert_eq!(decode(&frame), Err(FrameError::Malformed));
    }

    #[test]
    fn nesting_is_bounded() {
        let is_read = |depth: usize| {
            let frame = [&(depth as u32 + 1).to_be_bytes()[..], &vec![0x81; depth], &[0]].concat();
            read_one::<ciborium::Value>(&mut &frame[..], GUEST_LIMIT).is_ok()
        };
        assert_eq!([DEPTH_LIMIT, DEPTH_LIMIT + 1, 60_000].map(is_read), [true, false, false]);
    }

    #[test]
    fn hello_keeps_its_bytes() {
        assert_eq!(encode(&crate::Hello { protocol: 1 }), b"\0\0\0\x0b\xa1\x68protocol\x01");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn messages_survive_any_cut(payloads: Vec<Vec<u8>>, cut in 1..50usize) {
            let sent: Vec<_> = payloads.into_iter().map(output).collect();
            let mut decoder = Decoder::new(GUEST_LIMIT);
            let mut received: Vec<FromAgent> = Vec::new();
            for piece in sent.iter().flat_map(encode).collect::<Vec<_>>().chunks(cut) {
                decoder.space().extend(piece);
                received.extend(std::iter::from_fn(|| decoder.decode().unwrap()));
            }
            prop_assert_eq!(received, sent);
        }

        #[test]
        fn a_damaged_frame_is_refused_or_is_a_message(at in 4..40usize, byte: u8) {
            let mut frame = encode(&output(vec![7; 9]));
            frame[at] = byte;
            prop_assert!(matches!(decode(&frame), Ok(Some(_)) | Err(FrameError::Malformed)));
        }
    }
}
