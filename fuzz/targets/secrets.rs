//! Secrets on their way out, and their echoes on the way back. The first byte chooses the check.
//!
//! The fields are the cuts, the secret's value and a text.

#![no_main]

mod secrets {
    pub mod masking;
    pub mod ranges;
    pub mod substitution;
    pub mod websocket;
}
mod support;

use self::secrets::{masking, ranges, substitution, websocket};
use self::support::rig::Rig;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((kind, rest)) = data.split_first() else { return };
    let [cuts, value, text] = support::input::fields(rest);
    let check: fn(&Rig, &[u8], &[u8]) = match kind {
        b'b' => substitution::check_body,
        b'h' => substitution::check_head,
        b'm' => masking::check_body,
        b'g' => masking::check_grpc,
        b'w' => websocket::check,
        b'r' => return ranges::check(text, cuts),
        _ => return,
    };
    if let Some(rig) = Rig::new(value) {
        check(&rig, text, cuts);
    }
});
