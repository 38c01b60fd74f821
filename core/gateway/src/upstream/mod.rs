//! The host's side of a connection: resolve, guard, dial.

mod proxy;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use cloche_policy::{Denial, Host, Permit, Policy, Reason, Route};
use cloche_protocol::gateway::{Proxy, ProxyKind};
pub use proxy::Forwarding;
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::Gateway;

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// Behind a proxy, this machine's resolver may never answer about outside names.
const PROXIED_LOOK_UP_TIMEOUT: Duration = Duration::from_secs(2);
/// How long one address has to itself before the next is tried too.
const HEAD_START: Duration = Duration::from_millis(250);
const ADDRESS_LIMIT: usize = 8;

pub enum Unreached {
    Denied(Denial),
    Failed(io::Error),
}

/// How a permitted host is reached.
pub enum Way {
    Direct(Route),
    /// The proxy is given an address that passed the guard.
    ProxiedByAddress(Proxy, Route),
    /// The proxy is given the name, and looks it up again.
    ProxiedByName(Proxy),
}

pub struct Upstream {
    pub stream: TcpStream,
    /// With this, the stream ends at a proxy, which takes plain HTTP requests and no tunnel.
    pub forwarding: Option<Forwarding>,
}

impl Way {
    pub async fn find(gateway: &Gateway, permit: &Permit) -> Result<Self, Unreached> {
        let (host, port, state) = (permit.host(), permit.port(), gateway.state());
        let is_excepted = |host: &Host| gateway.proxies.except.iter().any(|rule| rule.covers(host, port));
        let proxy = if port == 80 { &gateway.proxies.for_http } else { &gateway.proxies.for_others };
        let is_internal = matches!(host, Host::Name(name) if name.is_host_internal());
        let proxy = proxy.as_ref().filter(|_| !is_internal && !is_excepted(host));

        let fixed = state.policy.fixed_addresses(permit);
        let found = match (fixed.clone(), proxy) {
            (Some(fixed), _) => fixed,
            (None, None) => look_up(host, CONNECT_TIMEOUT)
                .await
                .inspect_err(|error| gateway.log.warn_unreached(permit, error))?,
            (None, Some(_)) => look_up(host, PROXIED_LOOK_UP_TIMEOUT).await.unwrap_or_default(),
        };
        let own = cloche_platform::machine::own_addresses()?;
        let route = || state.policy.route(permit, &found, &own).map_err(Unreached::Denied);
        // Another machine's loopback is not the one that was meant.
        let is_near = |address: &IpAddr| {
            is_excepted(&Host::Address(*address))
                || (address.is_loopback()
                    && !proxy.is_some_and(|proxy| proxy.as_ref().is_ok_and(proxy::is_local)))
        };
        // Its other addresses must not go round the proxy with these.
        if proxy.is_some() && found.iter().any(is_near) {
            let near: Vec<_> = route()?.addresses().iter().map(SocketAddr::ip).filter(is_near).collect();
            if !near.is_empty() {
                return state.policy.route(permit, &near, &own).map(Self::Direct).map_err(Unreached::Denied);
            }
        }
        let proxy = match proxy {
            None => return Ok(Self::Direct(route()?)),
            Some(Ok(proxy)) => proxy.clone(),
            Some(Err(why)) => return Err(proxy_failed(gateway, permit, io::Error::other(why.clone())).into()),
        };
        // Proxies filter by name, so it is given wherever the address is not what matters.
        if !found.is_empty() {
            let route = route()?;
            let is_mixed = route.addresses().len() < found.len();
            if fixed.is_some()
                || is_mixed
                || proxy.kind == ProxyKind::Socks5
                || state.policy.address_deny(port).is_some()
            {
                return Ok(Self::ProxiedByAddress(proxy, route));
            }
        } else if proxy.kind == ProxyKind::Socks5 {
            let error = io::Error::other("this machine cannot look it up; with `socks5h://` the proxy does");
            gateway.log.warn_unreached(permit, &error);
            return Err(error.into());
        }
        let way = Self::ProxiedByName(proxy);
        way.check(&state.policy, permit).map(|()| way).map_err(Unreached::Denied)
    }

    /// Whether it passes the guard of this policy.
    pub fn check(&self, policy: &Policy, permit: &Permit) -> Result<(), Denial> {
        match (self, policy.address_deny(permit.port())) {
            (Self::Direct(route) | Self::ProxiedByAddress(_, route), _) => policy.check_route(permit, route),
            (Self::ProxiedByName(_), None) => Ok(()),
            (Self::ProxiedByName(_), Some(rule)) => {
                Err(Denial::new(Reason::DenyRule, permit.host(), permit.port())
                    .because(format_args!("only the proxy knows its address, which {rule} may cover")))
            }
        }
    }

    pub async fn dial(&self, gateway: &Gateway, permit: &Permit) -> io::Result<Upstream> {
        let (proxy, target) = match self {
            Self::Direct(route) => {
                return Ok(Upstream { stream: race(route.addresses()).await?, forwarding: None });
            }
            Self::ProxiedByAddress(proxy, route) => {
                let address = route.addresses().iter().min_by_key(|address| address.is_ipv6());
                (proxy, Host::Address(address.ok_or(io::ErrorKind::AddrNotAvailable)?.ip()))
            }
            Self::ProxiedByName(proxy) => (proxy, permit.host().clone()),
        };
        let opened = async {
            tokio::time::timeout(CONNECT_TIMEOUT, proxy::open(proxy, &target, permit.port())).await?
        };
        opened.await.map_err(|error| {
            proxy_failed(gateway, permit, io::Error::other(format!("the proxy {}: {error}", proxy.address)))
        })
    }
}

impl From<io::Error> for Unreached {
    fn from(error: io::Error) -> Self {
        Self::Failed(error)
    }
}

fn proxy_failed(gateway: &Gateway, permit: &Permit, error: io::Error) -> io::Error {
    let error = io::Error::other(format!("{error}; to dial it directly, add it to NO_PROXY"));
    gateway.log.warn_unreached(permit, &error);
    error
}

async fn look_up(host: &Host, limit: Duration) -> io::Result<Vec<IpAddr>> {
    let name = host.to_string();
    let mut task = JoinSet::new();
    // Dropping the set takes a look-up that has not begun out of the queue.
    task.spawn_blocking(move || cloche_platform::machine::look_up(&name));
    tokio::time::timeout(limit, task.join_next()).await?.ok_or(io::ErrorKind::NotFound)??
}

/// Connects to whichever address answers first, taking IPv4 and IPv6 in turn.
async fn race(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    let mut ranked: Vec<_> = addresses.iter().copied().enumerate().take(256).collect();
    ranked.sort_by_cached_key(|(at, address)| {
        addresses[..*at].iter().filter(|other| other.is_ipv4() == address.is_ipv4()).count()
    });
    let mut waiting = ranked.into_iter().take(ADDRESS_LIMIT);
    let race = async {
        let mut attempts = JoinSet::new();
        let mut failure = io::Error::from(io::ErrorKind::AddrNotAvailable);
        loop {
            attempts.extend(waiting.next().map(|(_, address)| TcpStream::connect(address)));
            match tokio::time::timeout(HEAD_START, attempts.join_next()).await {
                Ok(Some(attempt)) => match attempt? {
                    Ok(stream) => return stream.set_nodelay(true).map(|()| stream),
                    Err(error) => failure = error,
                },
                Ok(None) => return Err(failure),
                Err(_still_trying) => {}
            }
        }
    };
    tokio::time::timeout(CONNECT_TIMEOUT, race).await?
}
