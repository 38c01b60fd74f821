//! A task on files that runs in the guest: its input, its output and its failure.

use std::io;

use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;

use crate::{Error, ErrorCode, Event, Process, Result, Stdin, blocking};

const CAUSE_LIMIT: usize = 300;
/// Between the link and the thread that reads or writes the host's files.
pub const QUEUED_PIECES: usize = 16;

/// A task that has started.
pub struct Task {
    process: Process,
    what: String,
    cause: Vec<u8>,
}

/// The blocking ends of a channel to async code.
pub struct Sending(pub mpsc::Sender<Vec<u8>>);
pub(crate) struct Receiving(mpsc::Receiver<Vec<u8>>, io::Cursor<Vec<u8>>);

impl Task {
    /// `what` follows "cannot" in an error.
    pub fn new(process: Process, what: String) -> Self {
        Self { process, what, cause: Vec::new() }
    }

    pub fn stdin(&mut self) -> Result<Stdin> {
        self.process.stdin().ok_or_else(crate::connection::closed)
    }

    /// The next piece of its output, or `None` once it has succeeded.
    async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            match self.process.next().await? {
                Event::Stdout(piece) => return Ok(Some(piece)),
                Event::Stderr(words) if self.cause.len() < CAUSE_LIMIT => self.cause.extend(words),
                Event::Stderr(_) => return Err(self.failure()),
                Event::Exited(status) if status.success() => return Ok(None),
                Event::Exited(_) => return Err(self.failure()),
            }
        }
    }

    /// Gives its output to blocking code.
    pub async fn feed<T: Send + 'static>(
        mut self,
        read: impl FnOnce(Receiving) -> T + Send + 'static,
    ) -> Result<T> {
        let (sender, pieces) = mpsc::channel(QUEUED_PIECES);
        let receive = async move {
            while let Some(piece) = self.next().await?
                && sender.send(piece).await.is_ok()
            {}
            Ok(())
        };
        let (result, received): (_, Result<()>) =
            tokio::join!(blocking(move || read(Receiving(pieces, io::Cursor::default()))), receive);
        received.and(result)
    }

    pub async fn pour(&mut self, mut sink: impl AsyncWrite + Unpin, limit: u64) -> Result<u64> {
        let (mut length, unwritable) = (0, |error| Error::io("write what was read", error));
        while let Some(piece) = self.next().await? {
            length += piece.len() as u64;
            if length > limit {
                let message = format!("cannot {} in the guest: it is more than {limit} bytes", self.what);
                return Err(Error::new(ErrorCode::LimitReached, message, "stream it, or raise `size_limit`"));
            }
            sink.write_all(&piece).await.map_err(unwritable)?;
        }
        sink.flush().await.map(|()| length).map_err(unwritable)
    }

    fn failure(&self) -> Error {
        let cause = if self.cause.is_empty() {
            "it was killed, or timed out".into()
        } else {
            cloche_policy::printable(&self.cause, CAUSE_LIMIT)
        };
        let code =
            if cause.ends_with("(os error 2)") { ErrorCode::FileNotFound } else { ErrorCode::FileFailed };
        let hint = match cause.ends_with("(os error 21)") {
            true => "name a file; to copy into a folder, end its path with `/`",
            false => "check the path, the user's rights, and the room on the guest's disk",
        };
        Error::new(code, format!("cannot {} in the guest: {cause}", self.what), hint)
    }
}

impl io::Write for Sending {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.blocking_send(bytes.into()).map(|()| bytes.len()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl io::Read for Receiving {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.1.position() == self.1.get_ref().len() as u64 {
            let Some(piece) = self.0.blocking_recv() else { return Ok(0) };
            self.1 = io::Cursor::new(piece);
        }
        io::Read::read(&mut self.1, buffer)
    }
}
