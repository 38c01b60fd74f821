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
mod splice;
mod state;
mod tls;
mod upstream;
mod visit;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cloche_platform::log_file::LogFile;
use cloche_protocol::Error;
use cloche_protocol::gateway::{Change, GatewaySpec, Proxies, PublishedPort, Report};
pub use tls::java_trust_store;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{mpsc, watch};

use crate::http::Budget;
use crate::log::Log;
use crate::net::Published;
use crate::state::State;
use crate::tls::{Authority, Trust};

pub struct Gateway {
    state: watch::Sender<Arc<State>>,
    proxies: Proxies,
    authority: Authority,
    trust: Trust,
    log: Log,
    budget: Budget,
    /// Until it serves.
    published: Mutex<Vec<Published>>,
    ports: Vec<PublishedPort>,
}

impl Gateway {
    pub fn new(
        sandbox: &str,
        spec: GatewaySpec,
        reports: mpsc::UnboundedSender<Report>,
    ) -> Result<Arc<Self>, Error> {
        let log = spec.log.map(|log| LogFile::inherited(log.path.zip(Some(log.size_limit)))).transpose();
        let log = log.map_err(|error| Error::io("take the log", error))?;
        let published = spec.ports.into_iter().map(Published::bind).collect::<Result<Vec<_>, _>>()?;
        Ok(Arc::new(Self {
            state: watch::Sender::new(State::new(spec.policy, spec.secrets)?.into()),
            proxies: spec.proxies,
            authority: Authority::new(sandbox).map_err(|error| Error::io("make a CA", error))?,
            trust: Trust::new(spec.upstream_cas)?,
            log: Log::new(sandbox.into(), log, reports),
            budget: Budget::default(),
            ports: published.iter().map(|published| published.port).collect(),
            published: published.into(),
        }))
    }

    /// Makes a change, which holds for the next byte that any connection carries.
    pub fn apply(&self, change: Change) -> Result<(), Error> {
        let mut state = State::clone(&self.state());
        state.apply(change)?;
        self.state.send_replace(state.into());
        Ok(())
    }

    /// From now on, every decision is reported.
    pub fn follow(&self) {
        self.log.follow();
    }

    pub fn ports(&self) -> &[PublishedPort] {
        &self.ports
    }

    /// Each secret's name, and what the guest gets in place of its value.
    pub fn placeholders(&self) -> Vec<(String, String)> {
        self.state()
            .secrets
            .placeholders()
            .map(|(name, placeholder)| (name.into(), placeholder.into()))
            .collect()
    }

    /// The name of a secret whose value is in `bytes`.
    pub fn secret_in(&self, bytes: &[u8]) -> Option<String> {
        self.state().secrets.found_in(bytes).map(Into::into)
    }

    /// Whether any rule allows anything.
    pub fn is_open(&self) -> bool {
        !self.state().policy.allow.is_empty()
    }

    /// Whether an allowed connection may meet one of the [`certificates`](Self::certificates).
    pub fn needs_trust(&self) -> bool {
        let state = self.state();
        state.policy.reads_requests() || !state.secrets.is_empty() || !self.trust.extra().is_empty()
    }

    /// The certificates, as PEM, that the guest must trust beyond the usual ones.
    pub fn certificates(&self) -> String {
        std::iter::once(self.authority.certificate()).chain(self.trust.extra()).map(tls::to_pem).collect()
    }

    /// Serves the guest until its link closes. It fails if the log cannot be written, as nothing
    /// may pass unrecorded.
    #[tracing::instrument(name = "gateway", skip_all)]
    pub async fn serve(self: Arc<Self>, link: impl AsyncRead + AsyncWrite) -> Result<(), Error> {
        let published = std::mem::take(&mut *lock(&self.published));
        tokio::select! {
            () = net::drive(&self, link, published) => {}
            () = self.log.broken() => {}
        }
        self.log.finish()
    }

    fn state(&self) -> Arc<State> {
        self.state.borrow().clone()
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
