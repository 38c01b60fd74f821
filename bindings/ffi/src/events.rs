//! An operation's events, and the bounded queue that they wait in.

use std::collections::VecDeque;
use std::sync::Mutex;

use cloche::{Error, ErrorCode};
use serde::Serialize;
use serde_json::json;
use tokio::sync::Notify;

use crate::{internal, lock};

/// The bytes that may wait for a reader. Past this, the operation waits.
const BACKLOG: usize = 1 << 20;
/// What an event costs beside its contents.
const OVERHEAD: usize = 256;

/// Something that an operation did.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    /// What it is.
    pub kind: Kind,
    /// Empty where the kind has bytes alone.
    pub json: String,
    /// A stream's bytes, or those that the JSON's spans point into.
    pub bytes: Vec<u8>,
}

/// The kind of an [`Event`].
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Kind {
    /// The last event of an operation that succeeded, with its result.
    Done,
    /// The last event of one that failed: `code`, `message`, `hint` and `console`.
    Error,
    /// The first event of a stream, once it has begun.
    Ready,
    /// A `Progress`. One that is not read in time gives way to the next of its step.
    Progress,
    /// Bytes of a command's stdout, or of a file.
    Stdout,
    /// Bytes of a command's stderr.
    Stderr,
    /// One value of a stream of them.
    Item,
}

#[derive(Default)]
pub struct Events {
    queue: Mutex<Queue>,
    changed: Notify,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Event>,
    cost: usize,
    last: Option<Event>,
    /// That of the newest progress.
    step: String,
}

impl Kind {
    /// As an SDK sees it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::Error => "error",
            Self::Ready => "ready",
            Self::Progress => "progress",
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
            Self::Item => "item",
        }
    }
}

impl Event {
    pub(crate) fn of(kind: Kind, value: &impl Serialize, bytes: Vec<u8>) -> Self {
        match serde_json::to_string(value) {
            Ok(json) => Self { kind, json, bytes },
            Err(error) => Self::failure(&internal(error)),
        }
    }

    pub(crate) fn failure(error: &Error) -> Self {
        Self { kind: Kind::Error, json: json!(error).to_string(), bytes: Vec::new() }
    }

    pub(crate) fn data(kind: Kind, bytes: Vec<u8>) -> Self {
        Self { kind, json: String::new(), bytes }
    }

    fn cost(&self) -> usize {
        OVERHEAD + self.json.len() + self.bytes.len()
    }
}

impl Events {
    /// Waits for room. Bytes join those before them, so a slow reader crosses the boundary less often.
    pub async fn send(&self, event: Event) {
        self.until(|queue| (queue.cost < BACKLOG).then_some(())).await;
        self.change(|queue| match queue.waiting.back_mut() {
            Some(newest) if newest.kind == event.kind && event.json.is_empty() => {
                queue.cost += event.bytes.len();
                newest.bytes.extend(event.bytes);
            }
            _ => queue.push(event),
        });
    }

    /// Never waits: a pull must not slow down for its progress bar.
    pub fn report(&self, step: &str, event: Event) {
        self.change(|queue| {
            let is_outdated = |newest: &Event| newest.kind == Kind::Progress && queue.step == step;
            if queue.waiting.back().is_some_and(is_outdated) || queue.cost >= BACKLOG {
                queue.cost -= queue.waiting.pop_back().map_or(0, |newest| newest.cost());
            }
            step.clone_into(&mut queue.step);
            queue.push(event);
        });
    }

    /// Only the first end counts.
    pub fn end(&self, event: Event) {
        self.change(|queue| queue.last = Some(event));
    }

    /// Ends it at once, dropping all that has not been read.
    pub fn abandon(&self, event: Event) {
        *lock(&self.queue) = Queue { last: Some(event), ..Queue::default() };
        self.changed.notify_waiters();
    }

    /// Safe to cancel.
    pub async fn next(&self) -> Event {
        let event = self.until(Queue::take).await;
        self.changed.notify_waiters();
        event
    }

    pub async fn readable(&self) {
        self.until(|queue| (queue.last.is_some() || !queue.waiting.is_empty()).then_some(())).await;
    }

    async fn until<T>(&self, check: impl Fn(&mut Queue) -> Option<T>) -> T {
        loop {
            // It hears of every change from here on, polled or not.
            let changed = self.changed.notified();
            if let Some(found) = check(&mut lock(&self.queue)) {
                return found;
            }
            changed.await;
        }
    }

    fn change(&self, change: impl FnOnce(&mut Queue)) {
        if let queue @ Queue { last: None, .. } = &mut *lock(&self.queue) {
            change(queue);
        }
        self.changed.notify_waiters();
    }
}

impl Queue {
    fn push(&mut self, event: Event) {
        self.cost += event.cost();
        self.waiting.push_back(event);
    }

    /// The last event repeats, unless it carries bytes, which may be many.
    fn take(&mut self) -> Option<Event> {
        if let Some(event) = self.waiting.pop_front() {
            self.cost -= event.cost();
            return Some(event);
        }
        if self.last.as_ref()?.bytes.is_empty() {
            return self.last.clone();
        }
        let taken = Error::new(ErrorCode::Closed, "the result has been taken", "keep it from the first call");
        self.last.replace(Event::failure(&taken))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::operation::within;

    fn now<T>(future: impl Future<Output = T>) -> Option<T> {
        within(Duration::ZERO, future)
    }

    #[test]
    fn a_full_queue_holds_up_its_sender_until_it_is_read() {
        let (events, piece) = (Events::default(), || Event::data(Kind::Stdout, vec![0; BACKLOG]));
        assert!(now(events.send(piece())).is_some());
        assert!(now(events.send(piece())).is_none());
        assert_eq!(now(events.next()), Some(piece()));
        assert!(now(events.send(piece())).is_some());
    }

    #[test]
    fn unread_progress_gives_way_within_its_step() {
        let events = Events::default();
        for (step, done) in [("a", 1), ("a", 2), ("b", 3), ("b", 4)] {
            events.report(step, Event::of(Kind::Progress, &done, Vec::new()));
        }
        let read: Vec<_> = std::iter::from_fn(|| now(events.next())).map(|event| event.json).collect();
        assert_eq!(read, ["2", "4"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

        #[test]
        fn bytes_keep_their_order_and_their_channel(steps: Vec<(bool, bool, Vec<u8>)>) {
            let (events, mut sent, mut read) = (Events::default(), Vec::new(), Vec::new());
            let tagged = |Event { kind, bytes, .. }| bytes.into_iter().map(move |byte| (kind, byte));
            for (is_stdout, reads, bytes) in steps {
                let event = Event::data(if is_stdout { Kind::Stdout } else { Kind::Stderr }, bytes);
                sent.extend(tagged(event.clone()));
                now(events.send(event)).unwrap();
                if reads {
                    read.extend(tagged(now(events.next()).unwrap()));
                }
            }
            read.extend(std::iter::from_fn(|| now(events.next())).flat_map(tagged));
            prop_assert_eq!(read, sent);
            prop_assert_eq!(lock(&events.queue).cost, 0);
        }
    }
}
