//! The connection to the server that one guest connection's requests go over.

use std::io;

use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::header::{HOST, HeaderValue, PROXY_AUTHORIZATION};
use hyper::rt::Executor;
use hyper::{Request, Response, Uri};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::{Mutex, oneshot, watch};

use super::body::{self, Body, BoxError};
use super::half_close::HalfClosing;
use super::{BUFFER_LIMIT, HEADER_LIMIT, Tasks, Version};
use crate::tls::VerifiedStream;
use crate::upstream::{CONNECT_TIMEOUT, Forwarding, Upstream};
use crate::visit::Visit;

pub struct Client {
    pub version: Version,
    pub is_roomy: bool,
    pub forwarding: Option<Forwarding>,
    /// The ALPN names to offer, if the server is reached over TLS.
    secure: Option<Vec<Vec<u8>>>,
    line: Mutex<Line>,
    tasks: Tasks,
    /// Whether a server is told that the guest has stopped sending.
    follows_guest: bool,
}

enum Line {
    Plain(TcpStream),
    Secure(Box<io::Result<VerifiedStream>>),
    /// With what half-closes it.
    One(http1::SendRequest<Body>, Option<oneshot::Sender<()>>),
    Two(http2::SendRequest<Body>),
    Closed,
}

/// Each constructor also gives what the client's tasks end with.
impl Client {
    pub fn plain(upstream: Upstream, version: Version, is_roomy: bool) -> (Self, watch::Sender<()>) {
        let (owner, tasks) = watch::channel(());
        let (line, forwarding) = (Line::Plain(upstream.stream).into(), upstream.forwarding);
        (
            Self {
                version,
                is_roomy,
                forwarding,
                secure: None,
                line,
                tasks: Tasks(tasks),
                follows_guest: true,
            },
            owner,
        )
    }

    /// Also gives the ALPN name to answer the guest with. If the handshake fails, the first request is told why.
    pub async fn secure(
        visit: &Visit,
        upstream: Upstream,
        offered: Vec<Vec<u8>>,
        is_roomy: bool,
    ) -> ((Self, watch::Sender<()>), Option<Vec<u8>>) {
        let stream = handshake(visit, upstream.stream, offered.clone()).await;
        let name = stream.as_ref().map_or_else(|_| super::plainest(offered), VerifiedStream::version);
        let (version, secure) = (Version::of_alpn(name.as_deref()), Some(name.iter().cloned().collect()));
        let ((owner, tasks), line) = (watch::channel(()), Line::Secure(stream.into()).into());
        let (forwarding, tasks) = (None, Tasks(tasks));
        ((Self { version, is_roomy, forwarding, secure, line, tasks, follows_guest: true }, owner), name)
    }

    /// Over a stream that stands for the server, and for a verified one if it `is_secure`.
    #[cfg(feature = "fuzzing")]
    pub async fn over(
        stream: tokio::io::DuplexStream,
        version: Version,
        is_secure: bool,
        forwarding: Option<Forwarding>,
    ) -> io::Result<(Self, watch::Sender<()>)> {
        let (owner, tasks) = watch::channel(());
        let (secure, line, tasks) = (is_secure.then(Vec::new), Line::Closed.into(), Tasks(tasks));
        let client = Self { version, is_roomy: false, forwarding, secure, line, tasks, follows_guest: true };
        *client.line.lock().await = client.start(stream).await?;
        Ok((client, owner))
    }

    /// Another, whose connection does not end with the guest's.
    pub fn outlasting(&self) -> (Self, watch::Sender<()>) {
        let (owner, tasks) = watch::channel(());
        let (forwarding, secure, line) = (self.forwarding.clone(), self.secure.clone(), Line::Closed.into());
        (Self { forwarding, secure, line, tasks: Tasks(tasks), follows_guest: false, ..*self }, owner)
    }

    pub fn is_secure(&self) -> bool {
        self.secure.is_some()
    }

    /// Makes sure of a verified connection; a new one, on the same way, if the server closed.
    pub async fn connect(&self, visit: &Visit) -> io::Result<()> {
        self.ready(&mut *self.line.lock().await, visit).await
    }

    /// `request` has a `Host`, and only a path as its target.
    pub async fn send(
        &self,
        visit: &Visit,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, BoxError> {
        self.address(&mut request, visit.port())?;
        let (body_alive, body_gone) = watch::channel(());
        request = request.map(|body| body::keeping(body, body_gone));
        // The server may have closed just now. A request that was never written can be sent again.
        for _ in 0..3 {
            let mut line = self.line.lock().await;
            self.ready(&mut line, visit).await?;
            let sent = match &mut *line {
                Line::One(sender, half_close) => {
                    let mut sending = std::pin::pin!(sender.try_send_request(request));
                    tokio::select! {
                        biased;
                        sent = &mut sending => sent,
                        // The guest may have given up, and the server should know as soon as it would directly.
                        _ = async { tokio::join!(visit.guest_finished.wait(), body_alive.closed()) }, if self.follows_guest => {
                            half_close.take().map(|half_close| half_close.send(()));
                            sending.await
                        }
                    }
                }
                Line::Two(sender) => {
                    let sending = sender.try_send_request(request);
                    drop(line);
                    sending.await
                }
                _ => break,
            };
            match sent {
                Ok(response) => return Ok(response),
                Err(mut error) => request = error.take_message().ok_or_else(|| error.into_error())?,
            }
        }
        Err(io::Error::from(io::ErrorKind::ConnectionAborted).into())
    }

    fn address(&self, request: &mut Request<Body>, port: u16) -> Result<(), BoxError> {
        let authority = match (&self.forwarding, self.version) {
            (None, Version::One) => return Ok(()),
            (_, Version::Two) => request.headers_mut().remove(HOST).ok_or("no host")?.to_str()?.to_owned(),
            (Some(Forwarding { target, credentials }), Version::One) => {
                if let Some(credentials) = credentials {
                    request.headers_mut().insert(
                        PROXY_AUTHORIZATION,
                        HeaderValue::try_from(format!("Basic {}", **credentials))?,
                    );
                }
                if port == 80 { target.to_string() } else { format!("{target}:{port}") }
            }
        };
        let (scheme, target) = (if self.is_secure() { "https" } else { "http" }, request.uri().to_string());
        *request.uri_mut() =
            Uri::builder().scheme(scheme).authority(authority).path_and_query(target).build()?;
        Ok(())
    }

    async fn ready(&self, line: &mut Line, visit: &Visit) -> io::Result<()> {
        let is_ready = match line {
            Line::One(sender, Some(_)) => sender.ready().await.is_ok(),
            Line::Two(sender) => !sender.is_closed(),
            _ => false,
        };
        if is_ready {
            return Ok(());
        }
        *line = match std::mem::replace(line, Line::Closed) {
            Line::Plain(stream) => self.start(stream).await?,
            Line::Secure(stream) => self.start((*stream)?).await?,
            _ => self.dial_again(visit).await?,
        };
        Ok(())
    }

    async fn dial_again(&self, visit: &Visit) -> io::Result<Line> {
        let Upstream { stream, forwarding } = visit.way.dial(&visit.gateway, &visit.permit).await?;
        let changed = || io::Error::other("the way to the server has changed since this connection began");
        if forwarding.is_some() != self.forwarding.is_some() {
            return Err(changed());
        }
        let Some(offered) = &self.secure else { return self.start(stream).await };
        match handshake(visit, stream, offered.clone()).await? {
            stream if Version::of_alpn(stream.version().as_deref()) == self.version => {
                self.start(stream).await
            }
            _ => Err(changed()),
        }
    }

    async fn start(&self, stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> io::Result<Line> {
        let (stream, half_close) = HalfClosing::new(stream);
        let stream = TokioIo::new(stream);
        if self.version == Version::One {
            let mut builder = http1::Builder::new();
            builder.max_buf_size(BUFFER_LIMIT).max_headers(HEADER_LIMIT).preserve_header_case(true);
            // Clients take these, and the head is written again in any case.
            builder
                .allow_obsolete_multiline_headers_in_responses(true)
                .allow_spaces_after_header_name_in_responses(true);
            let (sender, connection) = builder.handshake(stream).await.map_err(io::Error::other)?;
            self.tasks.execute(connection.with_upgrades());
            return Ok(Line::One(sender, Some(half_close)));
        }
        let (mut builder, windows) =
            (http2::Builder::new(self.tasks.clone()), super::version::windows(self.is_roomy));
        builder.initial_stream_window_size(windows.0).initial_connection_window_size(windows.1);
        builder.max_header_list_size(BUFFER_LIMIT as u32).max_send_buf_size(BUFFER_LIMIT);
        let (sender, connection) = builder.handshake(stream).await.map_err(io::Error::other)?;
        self.tasks.execute(connection);
        Ok(Line::Two(sender))
    }
}

async fn handshake(visit: &Visit, stream: TcpStream, offered: Vec<Vec<u8>>) -> io::Result<VerifiedStream> {
    tokio::time::timeout(CONNECT_TIMEOUT, visit.gateway.trust.connect(&visit.permit, stream, offered)).await?
}
