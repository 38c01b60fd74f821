//! Lets the gateway end its sending to a server while hyper holds the connection.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::oneshot;

/// It acts when it is flushed, which hyper does whenever it has written all that it has.
pub struct HalfClosing<S> {
    stream: S,
    order: Option<oneshot::Receiver<()>>,
    is_closing: bool,
}

impl<S> HalfClosing<S> {
    pub fn new(stream: S) -> (Self, oneshot::Sender<()>) {
        let (sender, order) = oneshot::channel();
        (Self { stream, order: Some(order), is_closing: false }, sender)
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for HalfClosing<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for HalfClosing<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.stream).poll_flush(context))?;
        if let Some(Poll::Ready(order)) = self.order.as_mut().map(|order| Pin::new(order).poll(context)) {
            (self.order, self.is_closing) = (None, order.is_ok());
        }
        if self.is_closing {
            // If the server has closed already, its reply is still to be read.
            let _ = ready!(Pin::new(&mut self.stream).poll_shutdown(context));
            self.is_closing = false;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
