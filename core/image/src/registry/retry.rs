//! Tries again after failures that may pass.

use std::time::Duration;

use cloche_protocol::Error;

use crate::Result;

const PAUSES: [Duration; 3] = [Duration::from_millis(200), Duration::from_secs(1), Duration::from_secs(3)];
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub struct Failure {
    pub error: Error,
    pub next: Next,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Next {
    GiveUp,
    /// After at least this long.
    Retry(Duration),
    /// It got further than before, so earlier failures no longer count.
    Resume,
    /// The server does not speak TLS.
    TryPlain,
}

impl Failure {
    pub fn passing(error: Error) -> Self {
        Self { error, next: Next::Retry(Duration::ZERO) }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, next: Next::GiveUp }
    }
}

pub fn persistently<T>(mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
    let mut pauses = PAUSES.into_iter();
    loop {
        let Failure { error, next } = match attempt() {
            Ok(value) => return Ok(value),
            Err(failure) => failure,
        };
        match (next, pauses.next()) {
            (Next::Resume, _) => pauses = PAUSES.into_iter(),
            (Next::Retry(asked), Some(pause)) if asked <= LONGEST_PAUSE => {
                std::thread::sleep(pause.max(asked))
            }
            _ => return Err(error),
        }
    }
}
