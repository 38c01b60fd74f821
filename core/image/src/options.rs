//! What a caller adds to a pull or an import.

use std::path::PathBuf;
use std::sync::Arc;

use cloche_protocol::gateway::Proxies;

#[derive(Clone, Default)]
pub struct Options {
    /// Files of certificates to trust, beside the system's and those in Docker's `certs.d`.
    pub upstream_cas: Vec<PathBuf>,
    pub proxies: Arc<Proxies>,
    /// Told of one step at a time, from any thread. It is never called for a cached image.
    pub progress: Option<Arc<dyn Fn(Progress) + Send + Sync>>,
}

/// How far a step has come, in bytes.
#[derive(Clone, Debug)]
pub struct Progress {
    /// Safe to print, such as "layer 2 of 5".
    pub step: String,
    pub done: u64,
    pub total: Option<u64>,
}

impl Options {
    pub(crate) fn report(&self, step: &str, done: u64, total: Option<u64>) {
        if let Some(progress) = &self.progress {
            progress(Progress { step: step.into(), done, total });
        }
    }
}
