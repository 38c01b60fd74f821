//! The two ends of a relayed connection, in memory.

use std::sync::Arc;
use std::time::Duration;

use cloche_gateway::Gateway;
use cloche_gateway::fuzzing::{Destination, Forwarding, Version, relay};
use cloche_policy::Host;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::sync::SetOnce;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::support::input::pieces;

/// Where the connection goes.
pub struct Place {
    pub host: Host,
    pub port: u16,
    pub is_secure: bool,
    pub forwarding: Option<Forwarding>,
}

pub struct Relay {
    pub guest_finished: Arc<SetOnce<()>>,
    task: JoinHandle<()>,
}

/// An end that speaks in bytes.
pub struct End {
    pipe: DuplexStream,
    pub heard: Vec<u8>,
}

impl Relay {
    /// Also gives the client's end, and the server's.
    pub fn start(gateway: &Arc<Gateway>, place: &Place, version: Version) -> (Self, [DuplexStream; 2]) {
        let ((client, guest), (server, upstream)) = (duplex(1 << 20), duplex(1 << 20));
        let (gateway, host, forwarding) = (gateway.clone(), place.host.clone(), place.forwarding.clone());
        let (port, is_secure, guest_finished) = (place.port, place.is_secure, Arc::new(SetOnce::new()));
        let finished = guest_finished.clone();
        let task = tokio::spawn(async move {
            let to = Destination { host: &host, port, is_secure };
            let _ = relay(gateway, to, version, forwarding, [guest, upstream], finished).await;
        });
        (Self { guest_finished, task }, [client, server])
    }

    /// Both ends have closed.
    pub async fn assert_ends(self) {
        timeout(Duration::from_secs(60), self.task).await.expect("the relay outlasts both ends").unwrap();
    }
}

impl End {
    pub fn new(pipe: DuplexStream) -> Self {
        Self { pipe, heard: Vec::new() }
    }

    /// The gateway gets each piece by itself, or all at once if there are no cuts.
    pub async fn say(&mut self, text: &[u8], cuts: &[u8]) {
        for piece in if cuts.is_empty() { vec![text] } else { pieces(text, cuts) } {
            let _ = timeout(Duration::ZERO, self.pipe.write_all(piece)).await;
            settle().await;
        }
    }

    /// Takes what has come.
    pub async fn listen(&mut self) {
        let _ = timeout(Duration::ZERO, self.pipe.read_to_end(&mut self.heard)).await;
    }

    pub async fn finish(&mut self) {
        let _ = self.pipe.shutdown().await;
        settle().await;
    }
}

/// The clock moves only once every task waits.
pub async fn settle() {
    sleep(Duration::from_millis(1)).await;
}
