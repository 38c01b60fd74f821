//! The connections under `ureq`, whose own know neither our proxy rules nor trust that differs by host.

use std::fmt;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use cloche_policy::Host;
use cloche_protocol::gateway::Proxies;
use rustls::pki_types::ServerName;
use rustls::{ClientConnection, StreamOwned};
use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, LazyBuffers, NextTimeout, Transport,
};

use super::proxy;
use super::trust::Trust;
use super::url::Url;
use crate::errors::{shown, unavailable};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const SILENCE_LIMIT: Duration = Duration::from_secs(60);
const ADDRESS_LIMIT: usize = 4;
const BUFFER: usize = 128 << 10;

pub struct Dialler {
    pub proxies: Arc<Proxies>,
    pub trust: Trust,
}

/// Behind a proxy this machine may not know the name, so the dialler looks it up if it must.
#[derive(Debug)]
pub struct LookUpLater;

#[derive(Debug)]
pub struct NotTls;

#[derive(Debug)]
pub struct Connection {
    stream: Stream,
    buffers: LazyBuffers,
}

#[derive(Debug)]
enum Stream {
    Plain(TcpStream),
    Tls(Box<StreamOwned<ClientConnection, TcpStream>>),
}

impl Connector for Dialler {
    type Out = Connection;

    fn connect(&self, details: &ConnectionDetails, _: Option<()>) -> Result<Option<Connection>, ureq::Error> {
        let url = Url::parse(&details.uri.to_string()).ok_or(ureq::Error::HostNotFound)?;
        Ok(Some(Connection { stream: self.open(&url)?, buffers: LazyBuffers::new(BUFFER, BUFFER) }))
    }
}

impl Dialler {
    fn open(&self, url: &Url) -> io::Result<Stream> {
        let mut socket = match proxy::for_url(&self.proxies, url).map_err(io::Error::other)? {
            Some(proxy) => proxy::tunnel(proxy, url).map_err(io::Error::other)?,
            None => dial(&format!("{}:{}", url.host, url.port())).map_err(|error| match error.kind() {
                io::ErrorKind::TimedOut => error,
                _ => io::Error::other(unavailable(
                    format!("cannot reach {}: {}", url.authority(), shown(error)),
                    "check the registry's name and the network; behind a company proxy, set HTTPS_PROXY",
                )),
            })?,
        };
        if !url.is_secure {
            return Ok(Stream::Plain(socket));
        }
        let name = match &url.host {
            Host::Name(name) => ServerName::try_from(name.to_string()).map_err(io::Error::other)?,
            Host::Address(address) => (*address).into(),
        };
        let config = self.trust.config(&url.authority()).map_err(io::Error::other)?;
        let mut tls = ClientConnection::new(config, name).map_err(io::Error::other)?;
        tls.complete_io(&mut socket).map_err(|error| {
            match error.get_ref().and_then(|it| it.downcast_ref()) {
                Some(rustls::Error::InvalidMessage(_)) => io::Error::other(NotTls),
                None if error.kind() == io::ErrorKind::UnexpectedEof => io::Error::other(NotTls),
                _ => error,
            }
        })?;
        Ok(Stream::Tls(StreamOwned::new(tls, socket).into()))
    }
}

pub fn dial(authority: &str) -> io::Result<TcpStream> {
    let mut result = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in addresses(authority)? {
        result = result.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
    }
    let socket = result?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(SILENCE_LIMIT))?;
    socket.set_write_timeout(Some(SILENCE_LIMIT)).map(|()| socket)
}

/// The two families take turns, as one may be broken.
pub fn addresses(authority: &str) -> io::Result<Vec<SocketAddr>> {
    let mut counts = [0, 0];
    let mut found: Vec<_> = authority.to_socket_addrs()?.collect();
    found.sort_by_cached_key(|address| {
        counts[usize::from(address.is_ipv6())] += 1;
        counts[usize::from(address.is_ipv6())]
    });
    found.truncate(ADDRESS_LIMIT);
    Ok(found)
}

impl Resolver for LookUpLater {
    fn resolve(&self, _: &Uri, _: &Config, _: NextTimeout) -> Result<ResolvedSocketAddrs, ureq::Error> {
        Ok(self.empty())
    }
}

impl Transport for Connection {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, _: NextTimeout) -> Result<(), ureq::Error> {
        let stream: &mut dyn Write = match &mut self.stream {
            Stream::Plain(socket) => socket,
            Stream::Tls(tls) => tls,
        };
        stream.write_all(&self.buffers.output()[..amount])?;
        Ok(stream.flush()?)
    }

    fn await_input(&mut self, _: NextTimeout) -> Result<bool, ureq::Error> {
        let stream: &mut dyn Read = match &mut self.stream {
            Stream::Plain(socket) => socket,
            Stream::Tls(tls) => tls,
        };
        let length = loop {
            match stream.read(self.buffers.input_append_buf()) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    Err(io::Error::from(io::ErrorKind::TimedOut))?
                }
                // Many servers close without saying so; HTTP's framing and the digests show a cut reply.
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => break 0,
                length => break length?,
            }
        };
        self.buffers.input_appended(length);
        Ok(length > 0)
    }

    fn is_open(&mut self) -> bool {
        let socket = match &self.stream {
            Stream::Plain(socket) => socket,
            Stream::Tls(tls) => &tls.sock,
        };
        let is_silent =
            || socket.peek(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        socket.set_nonblocking(true).is_ok() && is_silent() && socket.set_nonblocking(false).is_ok()
    }

    fn is_tls(&self) -> bool {
        matches!(self.stream, Stream::Tls(_))
    }
}

impl fmt::Debug for Dialler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Dialler")
    }
}

impl fmt::Display for NotTls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("it does not answer in TLS")
    }
}

impl std::error::Error for NotTls {}
