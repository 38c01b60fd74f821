//! A client's socket, made to behave as a connection of the card's does.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use cloche_policy::Denial;
use tokio::io::{
    AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader,
    DuplexStream, ReadBuf,
};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::SetOnce;

use super::Manner;
use crate::guest::{Call, Guest};

const BUFFER: usize = 32 << 10;
const LINGER_TIME: Duration = Duration::from_secs(2);
const LINGER_LIMIT: u64 = 1 << 20;

pub struct Client {
    pub reader: BufReader<OwnedReadHalf>,
    pub writer: OwnedWriteHalf,
    port: u16,
}

pub struct ClientCall {
    stream: ClientStream,
    manner: Manner,
    port: u16,
    finished: Arc<SetOnce<()>>,
}

pub struct ClientStream {
    /// What has been read ahead, as only that tells when a client has left.
    arrived: BufReader<DuplexStream>,
    /// Until it is dropped.
    writer: Option<OwnedWriteHalf>,
    is_shut_down: Arc<AtomicBool>,
    is_http: bool,
}

impl Client {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let (port, (reader, writer)) = (stream.peer_addr()?.port(), stream.into_split());
        Ok(Self { reader: BufReader::with_capacity(BUFFER, reader), writer, port })
    }

    /// Runs `serve` until it ends, or the client resets the connection.
    pub(super) async fn call<F: Future>(self, manner: Manner, serve: impl FnOnce(ClientCall) -> F) {
        let Self { mut reader, writer, port } = self;
        let head = if let Manner::Request(head) = &manner { head.clone() } else { Vec::new() };
        let (mut ahead, arrived) = tokio::io::duplex(BUFFER);
        let (finished, is_shut_down) = (Arc::new(SetOnce::new()), Arc::new(AtomicBool::new(false)));
        let stream = ClientStream {
            arrived: BufReader::new(arrived),
            writer: Some(writer),
            is_shut_down: is_shut_down.clone(),
            is_http: !head.is_empty(),
        };
        let call = ClientCall { stream, manner, port, finished: finished.clone() };
        let read_ahead = async {
            ahead.write_all(&head).await?;
            tokio::io::copy_buf(&mut reader, &mut ahead).await?;
            let _ = finished.set(());
            ahead.shutdown().await
        };
        let reset = async {
            // A broken pipe only says that the stream has been dropped.
            if !read_ahead.await.is_err_and(|error| error.kind() != io::ErrorKind::BrokenPipe) {
                std::future::pending().await
            }
        };
        tokio::select! {
            biased;
            _ = serve(call) => {}
            () = reset => {}
        }
        if is_shut_down.load(Relaxed) {
            linger(&mut reader).await;
        } else {
            // A cut transfer must not look complete.
            let _ = reader.get_ref().as_ref().set_zero_linger();
        }
    }
}

/// To close a socket with unread input resets it, and the client could lose the last that it was sent.
pub async fn linger(reader: &mut (impl AsyncBufRead + Unpin)) {
    let (mut rest, mut sink) = (reader.take(LINGER_LIMIT), tokio::io::sink());
    let _ = tokio::time::timeout(LINGER_TIME, tokio::io::copy_buf(&mut rest, &mut sink)).await;
}

impl Call for ClientCall {
    type Stream = ClientStream;

    fn guest_port(&self) -> u16 {
        self.port
    }

    fn finished(&self) -> Arc<SetOnce<()>> {
        self.finished.clone()
    }

    async fn accept(mut self) -> io::Result<ClientStream> {
        self.stream.write_all(&self.manner.acceptance()).await.map(|()| self.stream)
    }

    async fn refuse(mut self, denial: Option<&Denial>) -> io::Result<()> {
        self.stream.write_all(&self.manner.refusal(denial)).await?;
        self.stream.shutdown().await
    }
}

impl Guest for ClientStream {
    async fn peek(&mut self) -> io::Result<Vec<u8>> {
        self.arrived.fill_buf().await.map(<[u8]>::to_vec)
    }

    fn is_roomy(&self) -> bool {
        false
    }

    fn is_http(&self) -> bool {
        self.is_http
    }

    async fn join(mut self, outside: &mut TcpStream) -> io::Result<()> {
        tokio::io::copy_bidirectional_with_sizes(&mut self, outside, BUFFER, BUFFER).await.map(drop)
    }
}

impl ClientStream {
    fn writer(&mut self) -> io::Result<Pin<&mut OwnedWriteHalf>> {
        Ok(Pin::new(self.writer.as_mut().ok_or(io::ErrorKind::NotConnected)?))
    }
}

impl AsyncRead for ClientStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.arrived).poll_read(context, buffer)
    }
}

impl AsyncWrite for ClientStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.writer()?.poll_write(context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.writer()?.poll_shutdown(context))?;
        self.is_shut_down.store(true, Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl Drop for ClientStream {
    fn drop(&mut self) {
        // Its own drop would send an orderly end.
        self.writer.take().into_iter().for_each(OwnedWriteHalf::forget);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_refused_client_is_read_only_so_far_and_so_long() {
        for (sent, left) in [(LINGER_LIMIT, 0), (LINGER_LIMIT + 1, 1), (9 * LINGER_LIMIT, 8 * LINGER_LIMIT)] {
            let bytes = vec![0; sent as usize];
            let mut unread = &bytes[..];
            linger(&mut unread).await;
            assert_eq!(unread.len() as u64, left);
        }
        let ((_silent, socket), began) = (tokio::io::duplex(1), tokio::time::Instant::now());
        linger(&mut BufReader::new(socket)).await;
        assert_eq!(began.elapsed(), LINGER_TIME);
    }
}
