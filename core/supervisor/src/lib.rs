//! One sandbox's life. The supervisor holds the policy and the secrets, wires the engine to the
//! gateway, relays commands, and ends with its owner, unless it is detached.

#![forbid(unsafe_code)]

mod detached;
mod door;
mod failure;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod life;
mod premises;
mod relay;
mod reports;
mod supplies;

use std::io;
use std::time::Duration;

use cloche_platform::supervisor;
use cloche_protocol::control::FromSupervisor;
use cloche_protocol::frame::HOST_LIMIT;
use cloche_protocol::transport::{Outbox, Reader};
use cloche_protocol::{Hello, VERSION};
pub use detached::supervise_detached;

/// How long an owner that has stopped reading gets to take the last messages.
const FAREWELL: Duration = Duration::from_secs(5);

/// Runs the sandbox that the owner describes over the control link.
pub async fn supervise(owner: u32) -> io::Result<()> {
    let owner_gone = supervisor::owner_gone(owner)?;
    let (from_owner, to_owner) = supervisor::control()?.into_split();
    let (to_owner, writer) = Outbox::spawn(to_owner);
    to_owner.send(&Hello { protocol: VERSION });
    let owner = life::Owner { messages: Reader::new(from_owner, HOST_LIMIT), gone: Box::pin(owner_gone) };
    if let Err(error) = life::live(owner, &to_owner).await {
        to_owner.send(&FromSupervisor::Ended(error));
    }
    drop(to_owner);
    let _ = tokio::time::timeout(FAREWELL, writer).await;
    Ok(())
}
