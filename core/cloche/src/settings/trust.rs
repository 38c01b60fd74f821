//! Keeps the CAs that the gateway trusts from a guest. Secrets are sent to whom they vouch for, in later sandboxes too.

use std::path::PathBuf;

use crate::programs::Reach;
use crate::{Preset, Result, SandboxBuilder, invalid, quoted};

impl SandboxBuilder {
    /// Its own, and those of its setup steps.
    pub(super) fn named_cas(&self) -> impl Iterator<Item = &PathBuf> {
        let of_steps = self.setup.iter().flat_map(|step| &step.network.upstream_cas);
        self.network.upstream_cas.iter().chain(of_steps)
    }

    pub(super) fn check_trust_is_safe(&self, presets: &[Preset], reach: &Reach) -> Result<()> {
        if reach.writable.is_empty() {
            return Ok(());
        }
        let named = self.named_cas().map(|path| ("`upstream_ca`".to_owned(), path.clone()));
        let of_presets = presets.iter().flat_map(|preset| {
            preset
                .upstream_ca
                .iter()
                .map(|path| (format!("the preset {}", quoted(&preset.name)), path.clone()))
        });
        let of_variables = of_variables().map(|(variable, path)| (variable.into(), path));
        let is_writable = |path: PathBuf| reach.can_write(&path) || reach.can_write_below(&path);
        let mut all = named.chain(of_presets).chain(of_variables);
        match all.find(|(_, path)| std::path::absolute(path).is_ok_and(is_writable)) {
            None => Ok(()),
            Some((source, path)) => Err(invalid(
                format!("the guest could write the CAs that {source} names, {}", quoted(path)),
                "keep them outside the writable folders",
            )),
        }
    }
}

/// Those that stand in for the system's.
pub fn of_variables() -> impl Iterator<Item = (&'static str, PathBuf)> {
    let file = std::env::var_os("SSL_CERT_FILE").map(|path| ("SSL_CERT_FILE", path.into()));
    let folders = std::env::var_os("SSL_CERT_DIR").unwrap_or_default();
    let folders: Vec<_> = std::env::split_paths(&folders).map(|path| ("SSL_CERT_DIR", path)).collect();
    file.into_iter()
        .chain(folders)
        .filter_map(|(variable, path)| Some((variable, std::path::absolute(path).ok()?)))
}
