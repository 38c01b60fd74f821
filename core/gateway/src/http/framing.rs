//! Finds a request that states its length in two ways. hyper would drop `Content-Length` and go on,
//! which is safe, but hides from the log a guest that is trying to smuggle a request.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use hyper::HeaderMap;
use hyper::header::TRANSFER_ENCODING;
use memchr::memmem;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::Version;
use crate::lock;

/// Keeps the first head that the guest sends after each reply.
pub struct HeadWatch<S> {
    stream: S,
    head: Option<LastHead>,
}

#[derive(Clone, Default)]
pub struct LastHead(Arc<Mutex<Recording>>);

#[derive(Default)]
struct Recording {
    bytes: Vec<u8>,
    is_over: bool,
}

impl LastHead {
    /// Fails with what is doubtful about a request's length.
    pub fn check(&self, headers: &HeaderMap) -> Result<(), &'static str> {
        match headers.get_all(TRANSFER_ENCODING).iter().collect::<Vec<_>>()[..] {
            [] => Ok(()),
            [only] if only.as_bytes().eq_ignore_ascii_case(b"chunked") => {
                let head = lock(&self.0).bytes.to_ascii_lowercase();
                let has_both = ["\ncontent-length:", "\ntransfer-encoding:"]
                    .iter()
                    .all(|name| memmem::find(&head, name.as_bytes()).is_some());
                if has_both { Err("it has both Content-Length and Transfer-Encoding") } else { Ok(()) }
            }
            _ => Err("its Transfer-Encoding is more than `chunked`"),
        }
    }
}

impl Recording {
    fn extend(&mut self, fresh: &[u8]) {
        for line in fresh.split_inclusive(|byte| *byte == b'\n') {
            if self.is_over {
                break;
            }
            self.bytes.extend(line);
            self.is_over = self.bytes.len() > super::BUFFER_LIMIT
                || self.bytes.ends_with(b"\n\r\n")
                || self.bytes.ends_with(b"\n\n");
        }
    }
}

impl<S> HeadWatch<S> {
    pub fn new(stream: S, version: Version) -> (Self, LastHead) {
        let head = LastHead::default();
        (Self { stream, head: (version == Version::One).then(|| head.clone()) }, head)
    }

    fn restart(&self) {
        if let Some(head) = &self.head {
            *lock(&head.0) = Recording::default();
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for HeadWatch<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        if let Some(mut recording) =
            self.head.as_ref().map(|head| lock(&head.0)).filter(|recording| !recording.is_over)
        {
            recording.extend(&buffer.filled()[before..]);
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for HeadWatch<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.restart();
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.restart();
        Pin::new(&mut self.stream).poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
