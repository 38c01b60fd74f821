//! The decision log, as a stream.

use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::RecvError;

use crate::Decision;

/// The gateway's decisions, from when [`Sandbox::decisions`](crate::Sandbox::decisions) was called.
#[derive(Debug)]
pub struct Decisions {
    pub(crate) sandbox: String,
    pub(crate) receiver: Receiver<Decision>,
}

impl Decisions {
    /// The next decision, or `None` once the sandbox has ended. A reader that falls more than 4,096
    /// behind loses the oldest, and gets one `limit_reached` that counts them. Safe to cancel.
    pub async fn next(&mut self) -> Option<Decision> {
        match self.receiver.recv().await {
            Ok(decision) => Some(decision),
            Err(RecvError::Lagged(count)) => Some(Decision::unread(&self.sandbox, count)),
            Err(RecvError::Closed) => None,
        }
    }
}
