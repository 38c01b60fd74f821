//! No form of a value survives in a reply, and where the reply is cut changes nothing.

use bytes::Bytes;
use cloche_gateway::fuzzing::{Messages, Rewrite};
use hyper::HeaderMap;
use hyper::header::{HeaderValue, LOCATION};

use crate::support::input::pieces;
use crate::support::rig::Rig;

pub fn check_body(rig: &Rig, text: &[u8], cuts: &[u8]) {
    let echo = rig.echoing(text);
    // The later streams are wary if an earlier one has held a long prefix in vain.
    for keeps_length in [false, true, false] {
        let whole = rig.mask(keeps_length).replacer().apply(echo.clone().into());
        rig.assert_masked(&whole);
        assert!(!keeps_length || whole.len() == echo.len());
        assert_eq!(Bytes::from(streamed(rig.mask(keeps_length), &echo, cuts)), whole);
    }
    if let Ok(value) = HeaderValue::from_bytes(&echo) {
        let masked = rig.mask(false).headers(&HeaderMap::from_iter([(LOCATION, value)]));
        masked.values().for_each(|value| rig.assert_masked(value.as_bytes()));
    }
}

/// Each line is a message.
pub fn check_grpc(rig: &Rig, text: &[u8], cuts: &[u8]) {
    let message = |line: &[u8]| [&[0u8][..], &(line.len() as u32).to_be_bytes(), line].concat();
    let stream: Vec<_> = rig.echoing(text).split(|byte| *byte == b'\n').flat_map(message).collect();
    let seen = streamed(Messages::new(rig.mask(true)), &stream, cuts);
    rig.assert_masked(&seen);
    assert_eq!(Bytes::from(seen), rig.mask(true).replacer().apply(stream.into()));
}

fn streamed(mut rewrite: impl Rewrite, text: &[u8], cuts: &[u8]) -> Vec<u8> {
    let mut seen = Vec::new();
    for piece in pieces(text, cuts) {
        seen.extend_from_slice(&rewrite.push(Bytes::copy_from_slice(piece)).unwrap());
    }
    seen.extend_from_slice(&rewrite.finish().unwrap());
    seen
}
