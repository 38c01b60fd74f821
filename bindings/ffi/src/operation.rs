//! An operation, as an SDK holds it.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};

use cloche::{Error, ErrorCode, Result};
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use crate::call::{Call, Shared};
use crate::host::{Host, inherited};
use crate::{Event, internal, lock, operations};

/// Work in progress, and the owner of any sandbox or process that it makes. Dropping it cancels it,
/// except that a command which has started goes on, unread, until its sandbox ends.
///
/// Every method may be called from any thread, and its futures polled by any executor.
pub struct Operation {
    host: &'static Host,
    shared: Arc<Shared>,
    input: Mutex<Option<mpsc::Sender<Vec<u8>>>>,
    task: Option<AbortHandle>,
}

/// What became of a write that may not wait for ever.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Written {
    /// All of it was taken.
    Taken,
    /// None of it was taken; try again.
    Later,
    /// Nothing reads this input any more.
    Closed,
}

impl Operation {
    /// Starts the operation `name`, and returns at once. `target` is a sandbox or a process, or empty.
    /// It cannot fail: a bad request is the operation's one event.
    pub fn start(name: &str, target: &str, json: &str, bytes: Vec<u8>) -> Self {
        let (host, shared, (sender, input)) = (Host::current(), Arc::<Shared>::default(), mpsc::channel(2));
        let call = Call::new(host, shared.clone(), target.into(), bytes, input);
        let (work, ending) = (operations::run(name.into(), json.into(), call), shared.clone());
        let task = async move {
            ending.events.end(unwinding(work).await.unwrap_or_else(|error| Event::failure(&error)))
        };
        let task = catch_unwind(AssertUnwindSafe(|| Ok(host.runtime()?.spawn(task).abort_handle())));
        let task =
            task.map_err(panicked).flatten().inspect_err(|error| shared.events.end(Event::failure(error)));
        Self { host, shared, input: Some(sender).into(), task: task.ok() }
    }

    /// The next event. The last is `done` or `error`. Safe to cancel.
    pub async fn next(&self) -> Event {
        if self.host.is_current() { self.shared.events.next().await } else { Event::failure(&inherited()) }
    }

    /// The next event, if there is one within `patience`. With none, it does not block.
    pub fn next_within(&self, patience: Duration) -> Option<Event> {
        within(patience, self.next())
    }

    /// Resolves once there is an event, and leaves it there.
    pub async fn readable(&self) {
        if self.host.is_current() {
            self.shared.events.readable().await;
        }
    }

    /// Waits for room, and takes all of `bytes`; or gives `false` if nothing reads them any more.
    /// If it is cancelled, none were taken.
    pub async fn write(&self, bytes: &[u8]) -> bool {
        let Some(sender) = self.sender() else { return false };
        sender.reserve().await.map(|room| room.send(bytes.into())).is_ok()
    }

    /// The same, for at most `patience`. With none, it does not block.
    pub fn write_within(&self, bytes: &[u8], patience: Duration) -> Written {
        match within(patience, self.write(bytes)) {
            Some(true) => Written::Taken,
            Some(false) => Written::Closed,
            None => Written::Later,
        }
    }

    /// Resolves once a write would not wait.
    pub async fn writable(&self) {
        if let Some(sender) = self.sender() {
            drop(sender.reserve().await);
        }
    }

    /// Ends the input, after all that was written.
    pub fn close_input(&self) {
        if self.host.is_current() {
            lock(&self.input).take();
        }
    }

    /// Stops the work, and ends the sandbox or the process that it made. From now on its event is the
    /// error `cancelled`.
    pub fn cancel(&self) {
        if self.host.is_current() {
            let cancelled = Error::new(ErrorCode::Cancelled, "the call was cancelled", "call it again");
            self.shared.events.abandon(Event::failure(&cancelled));
            self.task.iter().for_each(AbortHandle::abort);
            self.shared.disown();
        }
    }

    /// Runs a future on cloche's own threads, for a binding that has no executor.
    pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) -> Option<AbortHandle> {
        Some(Host::current().runtime().ok()?.spawn(future).abort_handle())
    }

    fn sender(&self) -> Option<mpsc::Sender<Vec<u8>>> {
        self.host.is_current().then(|| lock(&self.input).clone())?
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        if self.host.is_current() {
            // A server must not die because a garbage collector found that nobody talks to it.
            self.task.take_if(|_| self.shared.outlives_owner.load(Ordering::Relaxed));
            // First, or the end of the input would look as if all of it had been written.
            self.cancel();
        } else {
            // Its locks may be held for ever, and what it owns is the parent's.
            std::mem::forget((self.shared.clone(), self.task.take(), self.input.get_mut().map(Option::take)));
        }
    }
}

/// A panic must end the operation, and not leave its caller waiting.
async fn unwinding<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut work = pin!(work);
    poll_fn(|context| {
        catch_unwind(AssertUnwindSafe(|| work.as_mut().poll(context)))
            .unwrap_or_else(|panic| Poll::Ready(Err(panicked(panic))))
    })
    .await
}

fn panicked(panic: Box<dyn std::any::Any + Send>) -> Error {
    let words = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
    internal(words.unwrap_or("a panic"))
}

/// Polls on the caller's thread.
pub(crate) fn within<T>(patience: Duration, future: impl Future<Output = T>) -> Option<T> {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (start, mut future) = (Instant::now(), pin!(future));
    let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
    loop {
        if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(value);
        }
        std::thread::park_timeout(patience.checked_sub(start.elapsed()).filter(|left| !left.is_zero())?);
    }
}
