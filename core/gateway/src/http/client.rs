//! The connection to the server that one guest connection's requests go over.

use std::io;

use hyper::body::Incoming;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::connection::Visit;
use crate::upstream::{self, CONNECT_TIMEOUT};

pub struct Client {
    secure: bool,
    /// Dialled before the guest's connection was accepted.
    dialled: Option<TcpStream>,
    sender: Option<SendRequest<Incoming>>,
    /// Ends with the guest's connection.
    driver: JoinSet<()>,
}

impl Client {
    pub fn new(dialled: TcpStream, secure: bool) -> Self {
        Self { secure, dialled: Some(dialled), sender: None, driver: JoinSet::new() }
    }

    /// A connection that is ready for a request; a new one, on the same route, if the server closed.
    pub async fn connection(&mut self, visit: &Visit) -> io::Result<&mut SendRequest<Incoming>> {
        if let Some(mut sender) = self.sender.take()
            && sender.ready().await.is_ok()
        {
            return Ok(self.sender.insert(sender));
        }
        let is_open = |stream: &TcpStream| {
            stream.try_read(&mut [0]).is_err_and(|e| e.kind() == io::ErrorKind::WouldBlock)
        };
        let stream = match self.dialled.take().filter(is_open) {
            Some(stream) => stream,
            None => upstream::dial(&visit.route).await?,
        };
        let sender = if self.secure {
            let handshake = visit.gateway.trust.connect(visit.permit.host(), stream);
            self.start(tokio::time::timeout(CONNECT_TIMEOUT, handshake).await??).await?
        } else {
            self.start(stream).await?
        };
        Ok(self.sender.insert(sender))
    }

    async fn start(
        &mut self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> io::Result<SendRequest<Incoming>> {
        let mut builder = Builder::new();
        builder.max_buf_size(super::BUFFER_LIMIT).max_headers(super::HEADER_LIMIT).preserve_header_case(true);
        let (sender, connection) = builder.handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
        self.driver = JoinSet::new();
        self.driver.spawn(async { drop(connection.await) });
        Ok(sender)
    }
}
