//! Fetches a few layers at once, while those before them are converted.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use cloche_protocol::Error;

use super::retry::{Failure, Next, persistently};
use super::session::Session;
use crate::convert::layer_step;
use crate::digest::Hashing;
use crate::errors::{shown, store_failed, truncated, unavailable, within};
use crate::manifest::Descriptor;
use crate::{Options, Result};

/// This also bounds the space that waiting layers take.
const AT_ONCE: usize = 3;
const REPORT_EVERY: Duration = Duration::from_millis(100);
/// An attempt that gained this much was not a failure of the server's.
const HEADWAY: u64 = 1 << 20;

struct Download<'a> {
    session: &'a Session<'a>,
    layer: &'a Descriptor,
    done: &'a AtomicU64,
    is_abandoned: &'a AtomicBool,
    file: File,
    hashing: Hashing<()>,
}

/// Hands over each layer in order, with its digest checked, as a nameless file in `folder`.
pub fn each(
    session: &Session,
    layers: &[Descriptor],
    folder: &Path,
    options: &Options,
    mut consume: impl FnMut(usize, File) -> Result<()>,
) -> Result<()> {
    let (counters, is_abandoned) =
        (&layers.iter().map(|_| AtomicU64::new(0)).collect::<Vec<_>>(), &AtomicBool::new(false));
    std::thread::scope(|scope| {
        let mut starts = layers.iter().zip(counters).map(|(layer, done)| {
            let (file, (sender, receiver)) =
                (tempfile::tempfile_in(folder).map_err(store_failed)?, mpsc::channel());
            let hashing = Hashing::new((), Some(&layer.digest));
            let download = Download { session, layer, done, is_abandoned, file, hashing };
            let thread =
                std::thread::Builder::new().spawn_scoped(scope, move || drop(sender.send(download.run())));
            thread.map(|_| receiver).map_err(|error| Error::io("start a thread", error))
        });
        let mut running: std::collections::VecDeque<_> = starts.by_ref().take(AT_ONCE).collect();
        let result = layers.iter().enumerate().try_for_each(|(index, layer)| {
            let (step, receiver) =
                (layer_step(index, layers.len()), running.pop_front().ok_or_else(abandoned)??);
            let file = loop {
                options.report(&format!("fetching {step}"), counters[index].load(Relaxed), Some(layer.size));
                match receiver.recv_timeout(REPORT_EVERY) {
                    Ok(file) => break file.map_err(|error| within(&step, error))?,
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return Err(abandoned()),
                }
            };
            running.extend(starts.next());
            consume(index, file)
        });
        is_abandoned.store(true, Relaxed);
        result
    })
}

impl Download<'_> {
    fn run(mut self) -> Result<File> {
        let mut furthest = 0;
        persistently(|| {
            self.attempt().map_err(|mut failure| {
                if self.is_abandoned.load(Relaxed) {
                    failure.next = Next::GiveUp;
                } else if matches!(failure.next, Next::Retry(_)) && self.hashing.length >= furthest + HEADWAY
                {
                    (failure.next, furthest) = (Next::Resume, self.hashing.length);
                }
                failure
            })
        })?;
        self.hashing.check(&self.layer.digest, Some(self.layer.size))?;
        self.file.rewind().map(|()| self.file).map_err(store_failed)
    }

    /// Goes on from where the last attempt broke off, if the server can.
    fn attempt(&mut self) -> Result<(), Failure> {
        let (start, size) = (self.hashing.length, self.layer.size);
        let mut reply = self.session.get(&format!("blobs/{}", self.layer.digest), start)?;
        match reply.status() {
            206 => {}
            416 => return Ok(()),
            _ => {
                self.hashing = Hashing::new((), Some(&self.layer.digest));
                self.file.rewind().map_err(store_failed)?;
            }
        }
        let (mut body, mut buffer) = (reply.body().take(size + 1 - self.hashing.length), vec![0; 128 << 10]);
        while !self.is_abandoned.load(Relaxed) {
            let cut =
                |why| truncated(format_args!("{} of its {size} bytes came: {why}", self.hashing.length));
            let length = match body.read(&mut buffer) {
                Ok(0) | Err(_) if self.hashing.length >= size => return Ok(()),
                Ok(0) => return Err(Failure::passing(cut("the server sent no more".into()))),
                length => length.map_err(|error| Failure::passing(cut(shown(error))))?,
            };
            self.file.write_all(&buffer[..length]).map_err(store_failed)?;
            self.hashing.update(&buffer[..length]);
            self.done.store(self.hashing.length, Relaxed);
        }
        Err(abandoned().into())
    }
}

fn abandoned() -> Error {
    unavailable("a download was abandoned", "try again")
}
