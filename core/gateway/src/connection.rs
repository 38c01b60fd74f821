//! One connection of the guest's: decide, dial, and carry it in the way that its port calls for.

use std::io;
use std::sync::Arc;

use cloche_policy::{Denial, Host, Permit, Reason, Route};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::log::{RequestFacts, Unlogged};
use crate::net::{GuestStream, Incoming};
use crate::tls::Greeting;
use crate::upstream::{self, Unreached};
use crate::{Gateway, http};

const COPY_BUFFER: usize = 32 << 10;

/// What the guest is expected to speak.
#[derive(Clone, Copy, Eq, PartialEq)]
enum Protocol {
    Http,
    Tls,
    /// Anything; the server may speak first.
    Opaque,
}

/// An allowed and dialled connection. It is in the log by the time it is dropped.
pub struct Visit {
    pub gateway: Arc<Gateway>,
    pub permit: Permit,
    pub route: Route,
    logged: bool,
}

pub async fn serve(gateway: Arc<Gateway>, incoming: Incoming, host: Host, port: u16) {
    let opened = open(&gateway, &host, port).await;
    let protocol = match port {
        80 => Protocol::Http,
        443 => Protocol::Tls,
        _ if gateway.secrets.bound_to(&host, port) => Protocol::Tls,
        // A secret's port is known to speak HTTPS, so a refusal on it can be explained too.
        _ if opened.is_err() && gateway.secrets.name_port(port) => Protocol::Tls,
        _ => Protocol::Opaque,
    };
    let result = match opened {
        Ok((visit, upstream)) => carry(visit, protocol, incoming.accept(), upstream).await,
        Err(Some(denial)) => explain(gateway, protocol, incoming, host, denial).await,
        Err(None) => Ok(()),
    };
    if let Err(error) = result {
        tracing::debug!(%error, "ended");
    }
}

/// Fails with the denial, or with `None` if the host is allowed but cannot be reached.
async fn open(gateway: &Arc<Gateway>, host: &Host, port: u16) -> Result<(Visit, TcpStream), Option<Denial>> {
    let permit = gateway.policy.decide(host, port)?;
    let attempt = Attempt(gateway, Some(&permit));
    let reached = upstream::reach(&gateway.policy, &permit).await;
    attempt.settle();
    match reached {
        Ok((route, stream)) => Ok((Visit { gateway: gateway.clone(), permit, route, logged: false }, stream)),
        Err(Unreached::Denied(denial)) => Err(Some(denial)),
        Err(Unreached::Failed(error)) => {
            gateway.log.failed(&permit, None, &error);
            Err(None)
        }
    }
}

/// Logs a look-up or a dial that the sandbox's end cut short: it has left the host all the same.
struct Attempt<'a>(&'a Gateway, Option<&'a Permit>);

impl Attempt<'_> {
    fn settle(mut self) {
        self.1 = None;
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        if let Some(permit) = self.1 {
            self.0.log.failed(permit, None, &io::Error::other("the sandbox ended before the host answered"));
        }
    }
}

async fn carry(
    mut visit: Visit,
    protocol: Protocol,
    mut guest: GuestStream,
    mut upstream: TcpStream,
) -> io::Result<()> {
    let (gateway, host, port) = (visit.gateway.clone(), visit.permit.host().clone(), visit.permit.port());
    let mut early = Vec::new();
    match protocol {
        Protocol::Http => return http::relay(guest, visit, upstream, false).await,
        Protocol::Opaque => {}
        Protocol::Tls => {
            let greeting = Greeting::read(&mut guest).await?;
            if let Err(detail) = greeting.agrees_with(&host) {
                drop(upstream);
                let denial = Denial::new(Reason::NameMismatch, &host, port).because(detail);
                let refusal = visit.into_refusal(denial);
                return http::refuse(greeting.terminate(guest, &gateway.authority, &host).await?, refusal)
                    .await;
            }
            if gateway.secrets.bound_to(&host, port) {
                let guest = greeting.terminate(guest, &gateway.authority, &host).await?;
                return http::relay(guest, visit, upstream, true).await;
            }
            early = greeting.into_bytes();
        }
    }
    visit.allow(None).map_err(io::Error::other)?;
    upstream.write_all(&early).await?;
    splice(guest, upstream).await
}

async fn splice(mut guest: impl AsyncRead + AsyncWrite + Unpin, upstream: TcpStream) -> io::Result<()> {
    /// Passes on a reset as a reset, so that a cut upload cannot look complete.
    struct ResetUnlessDone(Option<TcpStream>);
    impl Drop for ResetUnlessDone {
        fn drop(&mut self) {
            let _ = self.0.as_ref().map(TcpStream::set_zero_linger);
        }
    }
    let mut guard = ResetUnlessDone(None);
    tokio::io::copy_bidirectional_with_sizes(&mut guest, guard.0.insert(upstream), COPY_BUFFER, COPY_BUFFER)
        .await?;
    guard.0 = None;
    Ok(())
}

async fn explain(
    gateway: Arc<Gateway>,
    protocol: Protocol,
    incoming: Incoming,
    host: Host,
    denial: Denial,
) -> io::Result<()> {
    let refusal = Refusal::new(&gateway, denial);
    match protocol {
        Protocol::Opaque => Ok(()),
        Protocol::Http => http::refuse(incoming.accept(), refusal).await,
        Protocol::Tls => {
            let mut guest = incoming.accept();
            let greeting = Greeting::read(&mut guest).await?;
            http::refuse(greeting.terminate(guest, &gateway.authority, &host).await?, refusal).await
        }
    }
}

/// A denial that is already in the log, and has only to be told to the guest.
pub struct Refusal(pub Denial);

impl Refusal {
    fn new(gateway: &Gateway, denial: Denial) -> Self {
        gateway.log.deny(&denial, None);
        Self(denial)
    }
}

impl Visit {
    pub fn allow(&mut self, request: Option<&RequestFacts>) -> Result<(), Unlogged> {
        self.logged = true;
        self.gateway.log.allow(&self.permit, request)
    }

    pub fn failed(&mut self, request: &RequestFacts, error: &io::Error) {
        self.logged = true;
        self.gateway.log.failed(&self.permit, Some(request), error);
    }

    pub fn deny(&mut self, denial: Denial, request: Option<&RequestFacts>) -> Refusal {
        self.logged = true;
        self.gateway.log.deny(&denial, request);
        Refusal(denial)
    }

    fn into_refusal(mut self, denial: Denial) -> Refusal {
        self.deny(denial, None)
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        if !self.logged {
            let _ = self.allow(None);
        }
    }
}
