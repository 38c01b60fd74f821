//! Checks and decompresses a layer on a thread of its own, a little ahead of its reader.

use std::io::{self, BufReader, Cursor, Read};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use cloche_protocol::Error;

use super::Layer;
use crate::digest::Hashing;
use crate::errors::{unavailable, unreadable};
use crate::{Result, limits};

const CHUNK: usize = 128 << 10;
const CHUNKS_AHEAD: usize = 16;

pub struct Expanded {
    chunks: Receiver<io::Result<Vec<u8>>>,
    current: Cursor<Vec<u8>>,
}

struct Reporting<'a, R> {
    inner: R,
    done: u64,
    progress: &'a (dyn Fn(u64) + Sync),
}

/// A wrong digest explains any other failure, so it is the one reported.
pub fn read<T>(
    layer: Layer,
    progress: &(dyn Fn(u64) + Sync),
    consume: impl FnOnce(Expanded) -> Result<T>,
) -> Result<T> {
    let (sender, chunks) = sync_channel(CHUNKS_AHEAD);
    std::thread::scope(|scope| {
        let produce = move || {
            let data = Reporting { inner: layer.data, done: 0, progress };
            let Some((digest, size)) = layer.stored else {
                send_all(data, sender);
                return Ok(());
            };
            let mut data = Hashing::new(data.take(size + 1), Some(digest));
            send_all(&mut data, sender);
            io::copy(&mut data, &mut io::sink()).map_err(unreadable)?;
            data.check(digest, Some(size))
        };
        let producer = std::thread::Builder::new().spawn_scoped(scope, produce);
        let producer = producer.map_err(|error| Error::io("start a thread", error))?;
        let consumed = consume(Expanded { chunks, current: Cursor::default() });
        producer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(consumed)
    })
}

fn send_all(stored: impl Read, sender: SyncSender<io::Result<Vec<u8>>>) {
    let send = || {
        let mut expanded = decoder(stored)?;
        loop {
            let mut chunk = Vec::with_capacity(CHUNK);
            if (&mut expanded).take(CHUNK as u64).read_to_end(&mut chunk)? == 0
                || sender.send(Ok(chunk)).is_err()
            {
                return Ok(());
            }
        }
    };
    if let Err(error) = send() {
        let _ = sender.send(Err(error));
    }
}

/// Goes by the first bytes, as media types are often wrong.
fn decoder<'a>(mut stored: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut start = Vec::new();
    (&mut stored).take(10).read_to_end(&mut start)?;
    let whole = BufReader::with_capacity(CHUNK, Cursor::new(start.clone()).chain(stored));
    match start[..] {
        [0x1f, 0x8b, 8, ..] => Ok(Box::new(flate2::bufread::MultiGzDecoder::new(whole))),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let mut decoder = zstd::Decoder::with_buffer(whole)?;
            decoder.window_log_max(limits::ZSTD_WINDOW_LOG)?;
            Ok(Box::new(decoder))
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] | [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y'] => {
            Err(io::Error::other(unavailable(
                "it is compressed with xz or bzip2",
                "decompress it first: cloche reads gzip, zstd and plain tar",
            )))
        }
        _ => Ok(Box::new(whole)),
    }
}

impl Read for Expanded {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.position() == self.current.get_ref().len() as u64
            && let Ok(chunk) = self.chunks.recv()
        {
            self.current = Cursor::new(chunk?);
        }
        self.current.read(buffer)
    }
}

impl<R: Read> Read for Reporting<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        self.done += length as u64;
        (self.progress)(self.done);
        Ok(length)
    }
}
