//! The guest's only network.
//!
//! Ethernet frames from the guest end in a TCP/IP stack here. Each connection is decided by the
//! policy and then dialled afresh from the host; no packet of the guest's is ever forwarded.

#![forbid(unsafe_code)]

mod connection;
mod dns;
mod http;
mod log;
mod net;
mod secrets;
mod tls;
mod upstream;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cloche_platform::files::LogFile;
use cloche_policy::{Denial, Policy};
use cloche_protocol::control::SecretSpec;
use cloche_protocol::{ByteBuf, Error};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc;

use crate::log::Log;
use crate::secrets::Secrets;
use crate::tls::{Authority, Trust};

pub struct Config {
    pub sandbox: String,
    pub policy: Policy,
    pub secrets: Vec<SecretSpec>,
    /// The contents of PEM files, each after its quoted path.
    pub upstream_cas: Vec<(String, ByteBuf)>,
    pub log: Option<LogFile>,
    /// Gets each distinct denial once, up to a limit.
    pub denials: mpsc::UnboundedSender<Denial>,
}

pub struct Gateway {
    policy: Policy,
    secrets: Secrets,
    authority: Authority,
    trust: Trust,
    log: Log,
}

impl Gateway {
    pub fn new(config: Config) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self {
            policy: config.policy,
            secrets: Secrets::new(config.secrets)?,
            authority: Authority::new(&config.sandbox).map_err(|error| Error::io("make a CA", error))?,
            trust: Trust::new(&config.upstream_cas)?,
            log: Log::new(config.sandbox, config.log, config.denials),
        }))
    }

    /// Each secret's name, and what the guest gets in place of its value.
    pub fn placeholders(&self) -> impl Iterator<Item = (&str, &str)> {
        self.secrets.placeholders()
    }

    /// The name of a secret whose value is in `bytes`.
    pub fn secret_in(&self, bytes: &[u8]) -> Option<&str> {
        self.secrets.found_in(bytes)
    }

    /// The certificates, as PEM, that the guest must trust beyond the usual ones.
    pub fn certificates(&self) -> String {
        std::iter::once(self.authority.certificate()).chain(self.trust.extra()).map(tls::to_pem).collect()
    }

    /// Serves the guest until its link closes. It fails if the log cannot be written, as nothing
    /// may pass unrecorded.
    #[tracing::instrument(name = "gateway", skip_all)]
    pub async fn serve(self: Arc<Self>, link: impl AsyncRead + AsyncWrite) -> Result<(), Error> {
        tokio::select! {
            () = net::drive(&self, link) => {}
            () = self.log.broken() => {}
        }
        self.log.finish()
    }
}

/// A task that panicked has lost its own connection; the others go on.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases: 1000, rng_seed, failure_persistence: None, ..Default::default() }
}
