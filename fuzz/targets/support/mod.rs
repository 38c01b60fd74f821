//! What the targets share.

#![allow(dead_code, reason = "each target uses a part")]

pub mod input;
pub mod pipes;
pub mod reader;
pub mod rig;
pub mod scratch;

/// Nothing in it steers a terminal, or turns a line round.
#[track_caller]
pub fn assert_printable(text: impl ToString) {
    let is_unsafe =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let text = text.to_string();
    assert!(!text.contains(is_unsafe), "not safe to print: {text:?}");
}

/// The clock moves only when all tasks wait. The runtime has no I/O driver, so it can open no socket.
pub fn block_on<T>(task: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(task)
}
