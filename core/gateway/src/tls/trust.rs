//! Verified TLS to upstream servers.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use cloche_policy::{Host, Permit};
use cloche_protocol::gateway::UpstreamCa;
use cloche_protocol::{Error, ErrorCode};
use cloche_trust::{Aliases, certificates_in};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::lock;

/// `host.internal` may prove itself as the loopback that it is.
const ALIASES: Aliases = &[("host.internal", "localhost"), ("host.internal", "127.0.0.1")];

pub struct Trust {
    /// Trusted for every host.
    extra: Vec<CertificateDer<'static>>,
    /// Each trusted for some hosts.
    scoped: Vec<UpstreamCa>,
    /// One for each set of those, made on first use, as reading the system's certificates would slow every start.
    connectors: Mutex<HashMap<Vec<bool>, TlsConnector>>,
}

impl Trust {
    pub fn new(cas: Vec<UpstreamCa>) -> Result<Self, Error> {
        let certificates = |ca: &UpstreamCa| {
            certificates_in(&ca.contents).ok_or_else(|| {
                Error::new(
                    ErrorCode::InvalidArgument,
                    format!("the upstream CA {} is not a file of valid certificates", ca.origin),
                    "give a PEM file, with a `-----BEGIN CERTIFICATE-----` block for each CA",
                )
            })
        };
        let (scoped, general): (Vec<_>, Vec<_>) = cas.into_iter().partition(|ca| ca.hosts.is_some());
        let extra = general.iter().map(certificates).collect::<Result<Vec<_>, _>>()?.concat();
        Ok(Self { extra, scoped, connectors: Mutex::default() })
    }

    pub fn extra(&self) -> &[CertificateDer<'static>] {
        &self.extra
    }

    /// Offers these `versions` of HTTP.
    pub async fn connect(
        &self,
        permit: &Permit,
        stream: TcpStream,
        versions: Vec<Vec<u8>>,
    ) -> io::Result<VerifiedStream> {
        let vouches =
            |ca: &UpstreamCa| ca.hosts.iter().flatten().any(|rule| rule.covers(permit.host(), permit.port()));
        let connector = match lock(&self.connectors).entry(self.scoped.iter().map(vouches).collect()) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => {
                // A client's own bundle may hold certificates that rustls cannot use, and it would pass over them too.
                let scoped = self
                    .scoped
                    .iter()
                    .filter(|ca| vouches(ca))
                    .flat_map(|ca| CertificateDer::pem_slice_iter(&ca.contents));
                let named = self.extra.iter().cloned().chain(scoped.flatten()).collect();
                new.insert(Self::connector(named)?).clone()
            }
        };
        let name = match permit.host() {
            Host::Name(name) => ServerName::try_from(name.to_string()).map_err(io::Error::other)?,
            Host::Address(address) => (*address).into(),
        };
        connector.with_alpn(versions).connect(name, stream).await.map(VerifiedStream)
    }

    fn connector(named: Vec<CertificateDer<'static>>) -> io::Result<TlsConnector> {
        let client = cloche_trust::client(&cloche_trust::system_certificates(), named, ALIASES);
        let config =
            client.ok_or_else(|| io::Error::other("this machine trusts no CA"))?.with_no_client_auth();
        Ok(Arc::new(config).into())
    }
}

/// TLS to a verified server. Many close without saying so; HTTP's own framing shows a cut reply.
pub struct VerifiedStream(TlsStream<TcpStream>);

impl VerifiedStream {
    /// The version of HTTP that the server chose.
    pub fn version(&self) -> Option<Vec<u8>> {
        self.0.get_ref().1.alpn_protocol().map(Into::into)
    }
}

impl AsyncRead for VerifiedStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match Pin::new(&mut self.0).poll_read(context, buffer) {
            Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => Poll::Ready(Ok(())),
            other => other,
        }
    }
}

impl AsyncWrite for VerifiedStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
