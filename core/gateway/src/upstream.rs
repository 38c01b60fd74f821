//! The host's side of a connection: resolve, guard, dial.

use std::io;
use std::time::Duration;

use cloche_policy::{Denial, Permit, Policy, Route};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long one address has to itself before the next is tried too.
const HEAD_START: Duration = Duration::from_millis(250);
const ADDRESS_LIMIT: usize = 8;

pub enum Unreached {
    Denied(Denial),
    Failed(io::Error),
}

pub async fn reach(policy: &Policy, permit: &Permit) -> Result<(Route, TcpStream), Unreached> {
    let (found, own) = async {
        let found = match policy.fixed_addresses(permit) {
            Some(fixed) => fixed,
            None => {
                let name = permit.host().to_string();
                let look_up = tokio::task::spawn_blocking(move || cloche_platform::machine::look_up(&name));
                tokio::time::timeout(CONNECT_TIMEOUT, look_up).await???
            }
        };
        Ok((found, cloche_platform::machine::own_addresses()?))
    }
    .await
    .map_err(Unreached::Failed)?;
    let route = policy.route(permit, &found, &own).map_err(Unreached::Denied)?;
    let stream = dial(&route).await.map_err(Unreached::Failed)?;
    Ok((route, stream))
}

/// Connects to whichever of the route's addresses answers first.
pub async fn dial(route: &Route) -> io::Result<TcpStream> {
    let race = async {
        let mut waiting = route.addresses().iter().copied().take(ADDRESS_LIMIT);
        let mut attempts = JoinSet::new();
        let mut failure = io::Error::from(io::ErrorKind::AddrNotAvailable);
        loop {
            attempts.extend(waiting.next().map(TcpStream::connect));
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
