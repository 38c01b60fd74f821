//! The private parsers, for the fuzz targets. None of them can dial.

use std::io;
use std::sync::Arc;

use cloche_protocol::gateway::{Proxy, ProxyKind};
use tokio::io::DuplexStream;
use tokio::sync::SetOnce;

use crate::Gateway;
pub use crate::front::fuzzing::{Credential, proxy_destination};
use crate::http::Client;
pub use crate::http::{Messages, Rewrite, Version, Wanted, mask_frames};
pub use crate::protocols::oauth::Fields;
pub use crate::protocols::{Start, ToolFilter, read as read_actions};
pub use crate::secrets::{Destination, Mask, Revealed, Secrets};
pub use crate::tls::Greeting;
pub use crate::upstream::Forwarding;
use crate::upstream::Way;
use crate::view::View;
use crate::visit::Visit;

pub fn secrets_of(gateway: &Gateway) -> Secrets {
    gateway.state().secrets.clone()
}

/// Relays an allowed connection between two pipes. Once the server has closed, it cannot be reached again.
pub async fn relay(
    gateway: Arc<Gateway>,
    to: Destination<'_>,
    version: Version,
    forwarding: Option<Forwarding>,
    [guest, server]: [DuplexStream; 2],
    guest_finished: Arc<SetOnce<()>>,
) -> io::Result<()> {
    let permit = gateway.state().permit(to.host, to.port).expect("the target allows its host");
    // An empty address fails before any look-up.
    let way = Way::ProxiedByName(Proxy { kind: ProxyKind::Http, address: String::new(), login: None });
    let visit = Visit::new(gateway, View::default(), permit, way, guest_finished);
    crate::http::relay(guest, visit, Client::over(server, version, to.is_secure, forwarding).await?).await
}
