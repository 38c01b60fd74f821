//! Published ports: connections from the host into the guest.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;
use std::time::Duration;

use cloche_protocol::gateway::PublishedPort;
use cloche_protocol::network::GUEST;
use cloche_protocol::{Error, ErrorCode};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::{GuestStream, Shared};
use crate::splice::splice;
use crate::upstream::CONNECT_TIMEOUT;

pub struct Published {
    pub port: PublishedPort,
    listener: TcpListener,
}

impl Published {
    pub fn bind(port: PublishedPort) -> Result<Self, Error> {
        let bind = || {
            let listener = std::net::TcpListener::bind(port.host)?;
            listener.set_nonblocking(true)?;
            let port = PublishedPort { host: listener.local_addr()?, ..port };
            Ok(Self { port, listener: TcpListener::from_std(listener)? })
        };
        bind().map_err(|error: io::Error| {
            let hint = "choose another port of this machine's, or 0 for any that is free";
            Error::new(ErrorCode::Io, format!("cannot listen on {}: {error}", port.host), hint)
        })
    }

    pub(super) async fn serve(self, shared: Arc<Shared>) {
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                accepted = self.listener.accept() => match accepted {
                    Ok((client, _)) => drop(connections.spawn(carry(shared.clone(), client, self.port.guest))),
                    // Out of descriptors: trying again at once would spin.
                    Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
                },
                Some(_) = connections.join_next() => {}
            }
        }
    }
}

/// A server may listen on the guest's card or on its loopback.
async fn carry(shared: Arc<Shared>, client: TcpStream, port: u16) -> io::Result<()> {
    client.set_nodelay(true)?;
    for address in [GUEST, Ipv4Addr::LOCALHOST] {
        let call = GuestStream::call(shared.clone(), SocketAddrV4::new(address, port));
        if let Ok((guest, reset)) = tokio::time::timeout(CONNECT_TIMEOUT, call).await? {
            return tokio::select! {
                biased;
                carried = splice(guest, client) => carried,
                () = reset.notified() => Ok(()),
            };
        }
    }
    client.set_zero_linger()
}
