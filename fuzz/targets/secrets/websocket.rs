//! No WebSocket message brings a value back, however a server frames it, and the guest gets valid frames.

use cloche_gateway::fuzzing::mask_frames;

use crate::support::block_on;
use crate::support::input::pieces;
use crate::support::rig::Rig;

const FINAL: u8 = 0x80;
const CONTROL: u8 = 0x08;
const TEXT: u8 = 1;
const PING: u8 = 9;

pub fn check(rig: &Rig, text: &[u8], cuts: &[u8]) {
    let echo = rig.echoing(text);
    messages_seen(rig, &echo);

    // The same bytes as one message, with a ping after each fragment.
    let mut frames = vec![TEXT, 0];
    for piece in pieces(&echo, cuts) {
        for first in [0, FINAL | PING] {
            frames.extend([first, piece.len() as u8]);
            frames.extend_from_slice(piece);
        }
    }
    frames.extend([FINAL, 0]);
    assert_eq!(messages_seen(rig, &frames), [rig.mask(false).replacer().apply(echo.into()).to_vec()]);
}

fn messages_seen(rig: &Rig, from_server: &[u8]) -> Vec<Vec<u8>> {
    let (mut seen, mut messages, mut message) = (Vec::new(), Vec::new(), Vec::new());
    let _ = block_on(mask_frames(from_server, &mut seen, rig.mask(false)));
    let mut rest = &seen[..];
    while let [first, second, after @ ..] = rest {
        let (digits, after) = after.split_at(match second {
            ..126 => 0,
            126 => 2,
            127 => 8,
            _ => panic!("a server's frame has a masking key"),
        });
        let long = digits.iter().fold(0, |length, byte| length << 8 | usize::from(*byte));
        let (payload, after) = after.split_at(if digits.is_empty() { usize::from(*second) } else { long });
        if first & CONTROL != 0 {
            assert!(payload.len() <= 125);
            rig.assert_masked(payload);
        } else {
            message.extend_from_slice(payload);
            messages.extend((first & FINAL != 0).then(|| std::mem::take(&mut message)));
        }
        rest = after;
    }
    assert!(rest.is_empty(), "a frame is cut short");
    messages.iter().chain([&message]).for_each(|message| rig.assert_masked(message));
    messages
}
