//! Sandboxes that are started before they are needed.

use std::fmt;
use std::sync::Arc;

use tokio::sync::{Mutex, Semaphore, mpsc};
use tokio::task::{AbortHandle, JoinSet};

use crate::{Error, ErrorCode, Result, Sandbox, SandboxBuilder, invalid};

const LIMIT: usize = 4096;

/// Keeps some sandboxes warm, hands each out once, and makes more in the background. Dropping it ends
/// the warm ones; those that were taken are their takers'.
pub struct Pool {
    warm: Mutex<mpsc::Receiver<Result<Sandbox>>>,
    shelf: mpsc::WeakSender<Result<Sandbox>>,
    filler: AbortHandle,
}

struct Maker {
    builder: SandboxBuilder,
    /// One for each sandbox that may exist.
    total: Arc<Semaphore>,
    /// More boots at once than CPUs would only make each slower.
    boots: Semaphore,
}

impl Pool {
    /// Returns once `size` sandboxes are warm. At most `limit` exist at a time, those that were taken included.
    /// Give it a builder [from a snapshot](SandboxBuilder::from_snapshot) to refill quickly.
    pub async fn create(builder: SandboxBuilder, size: usize, limit: usize) -> Result<Self> {
        if builder.detached.is_on {
            return Err(invalid(
                "a pool's sandboxes cannot be detached",
                "leave out `detach`, or use `fork`",
            ));
        } else if builder.receipt.is_some() {
            return Err(invalid(
                "a pool's sandboxes cannot share one receipt",
                "leave it out, and give them a `log`",
            ));
        } else if size == 0 || size > limit || limit > LIMIT {
            return Err(invalid(
                format!("a pool cannot keep {size} sandboxes warm with a limit of {limit}"),
                format!("give a size of at least 1, and a limit from that to {LIMIT}"),
            ));
        }
        let boots = Semaphore::new(std::thread::available_parallelism().map_or(1, usize::from));
        let maker = Arc::new(Maker { builder, total: Semaphore::new(limit).into(), boots });
        let ((shelf, warm), mut first) =
            (mpsc::channel(size), (0..size).map(|_| maker.clone().make()).collect::<JoinSet<_>>());
        while let Some(made) = first.join_next().await {
            let _ = shelf.try_send(Ok(made.map_err(|error| Error::io("finish a task", error))??));
        }
        Ok(Self {
            warm: warm.into(),
            shelf: shelf.downgrade(),
            filler: tokio::spawn(maker.fill(shelf)).abort_handle(),
        })
    }

    /// A sandbox that nobody has used. It waits while none is warm; at the limit, until one is closed. It
    /// fails if the attempt to make this one did. It is safe to cancel.
    pub async fn take(&self) -> Result<Sandbox> {
        let mut warm = self.warm.lock().await;
        loop {
            match warm.recv().await.filter(|_| !self.filler.is_finished()) {
                Some(Ok(sandbox)) if sandbox.connection().has_ended() => {}
                Some(made) => return made,
                None => {
                    return Err(Error::new(
                        ErrorCode::Closed,
                        "the pool was closed",
                        "close it after its last `take`",
                    ));
                }
            }
        }
    }

    /// How many could be taken at once.
    pub fn warm(&self) -> usize {
        self.warm.try_lock().ok().filter(|_| self.shelf.strong_count() > 0).map_or(0, |warm| warm.len())
    }

    /// Ends the warm sandboxes, and waits until they are gone. Calls to `take` then fail.
    pub async fn close(&self) {
        self.filler.abort();
        let mut warm = self.warm.lock().await;
        while let Some(made) = warm.recv().await {
            if let Ok(mut sandbox) = made {
                let _ = sandbox.close().await;
            }
        }
    }
}

impl Maker {
    /// A failure takes a place on the shelf too, so nothing is tried again until somebody has seen it.
    async fn fill(self: Arc<Self>, shelf: mpsc::Sender<Result<Sandbox>>) {
        let mut making = JoinSet::new();
        while let Ok(place) = shelf.clone().reserve_owned().await {
            while making.try_join_next().is_some() {}
            let made = self.clone().make();
            making.spawn(async move { drop(place.send(made.await)) });
        }
    }

    async fn make(self: Arc<Self>) -> Result<Sandbox> {
        let (right_to_exist, _boot) = (self.total.clone().acquire_owned().await, self.boots.acquire().await);
        let mut sandbox = self.builder.clone().create().await?;
        sandbox.hold(right_to_exist);
        Ok(sandbox)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.filler.abort();
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("warm", &self.warm()).finish_non_exhaustive()
    }
}
