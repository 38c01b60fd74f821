//! An operation, as its handler sees it.

use std::any::Any;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use cloche::Result;
use schemars::JsonSchema;
use serde::Serialize;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;

use crate::events::Events;
use crate::host::{Host, Registration};
use crate::wire::Bytes;
use crate::{Event, Kind, internal, invalid, lock};

pub struct Call {
    host: &'static Host,
    pub shared: Arc<Shared>,
    target: String,
    received: Vec<u8>,
    attached: Vec<u8>,
    input: Option<mpsc::Receiver<Vec<u8>>>,
}

/// What the two ends of an operation have in common.
#[derive(Default)]
pub struct Shared {
    pub events: Events,
    /// Whether the work goes on when the operation is dropped without being cancelled.
    pub outlives_owner: AtomicBool,
    owned: Mutex<Owned>,
}

#[derive(Default)]
struct Owned {
    registration: Option<Registration>,
    is_cancelled: bool,
}

/// How far a pull, an import or a setup step has come.
#[derive(JsonSchema, Serialize)]
pub struct Progress {
    /// Safe to print, such as "layer 2 of 5".
    step: String,
    /// In bytes.
    done: u64,
    /// In bytes, where it is known.
    total: Option<u64>,
}

impl Call {
    pub fn new(
        host: &'static Host,
        shared: Arc<Shared>,
        target: String,
        received: Vec<u8>,
        input: mpsc::Receiver<Vec<u8>>,
    ) -> Self {
        Self { host, shared, target, received, attached: Vec::new(), input: Some(input) }
    }

    pub fn target<T: Any + Send + Sync>(&self) -> Result<Arc<T>> {
        self.host.find(&self.target)
    }

    /// Makes this a target for as long as the SDK keeps the operation, and gives its id.
    pub fn own(&self, target: impl Any + Send + Sync) -> String {
        let registration = self.host.register(target);
        let (id, mut owned) = (registration.id.clone(), lock(&self.shared.owned));
        if !owned.is_cancelled {
            owned.registration = Some(registration);
        }
        id
    }

    /// Some of the bytes that came with the request.
    pub fn received(&self, Bytes([offset, length]): Bytes) -> Result<&[u8]> {
        let span = self.received.get(offset..).and_then(|rest| rest.get(..length));
        span.ok_or_else(|| invalid("a span is outside the request's bytes", "use an SDK of this release"))
    }

    /// Adds bytes to the result.
    pub fn attach(&mut self, bytes: Vec<u8>) -> Bytes {
        let span = Bytes([self.attached.len(), bytes.len()]);
        if self.attached.is_empty() {
            self.attached = bytes;
        } else {
            self.attached.extend(bytes);
        }
        span
    }

    pub fn into_done(self, result: &impl Serialize) -> Event {
        Event::of(Kind::Done, result, self.attached)
    }

    pub async fn send(&self, kind: Kind, value: &impl Serialize) {
        self.shared.events.send(Event::of(kind, value, Vec::new())).await;
    }

    pub fn observer(&self) -> impl Fn(cloche::Progress) + Send + Sync + use<> {
        let shared = self.shared.clone();
        move |cloche::Progress { step, done, total }| {
            let progress = Progress { step, done, total };
            shared.events.report(&progress.step, Event::of(Kind::Progress, &progress, Vec::new()));
        }
    }

    /// Passes what the SDK writes to `sink`, and then drops that. Without one, the SDK's writes fail.
    pub fn pour_input<W: AsyncWrite + Unpin>(
        &mut self,
        sink: Option<W>,
    ) -> impl Future<Output = ()> + use<W> {
        let (ends, shared) = (self.input.take().zip(sink), self.shared.clone());
        async move {
            let Some((mut input, mut sink)) = ends else { return };
            while let Some(piece) = input.recv().await
                && sink.write_all(&piece).await.is_ok()
            {}
            // The input of a cancelled operation was cut short, so its reader must see no end.
            if shared.is_cancelled() {
                std::future::pending().await
            }
            let _ = sink.shutdown().await;
        }
    }
}

impl Shared {
    pub fn disown(&self) {
        let _owned =
            std::mem::replace(&mut *lock(&self.owned), Owned { registration: None, is_cancelled: true });
    }

    fn is_cancelled(&self) -> bool {
        lock(&self.owned).is_cancelled
    }
}

/// Work that blocks goes on to its end even if its operation is cancelled.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(internal)?
}
