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

    /// Each after what names it.
    pub(super) fn trusted_cas(&self, presets: &[Preset]) -> impl Iterator<Item = (String, PathBuf)> {
        let named = self.named_cas().map(|path| ("`upstream_ca`".to_owned(), path.clone()));
        let of_presets = presets.iter().flat_map(|preset| {
            preset
                .upstream_ca
                .iter()
                .map(|path| (format!("the preset {}", quoted(&preset.name)), path.clone()))
        });
        let file = std::env::var_os("SSL_CERT_FILE").map(|path| ("SSL_CERT_FILE".into(), path.into()));
        let folders = std::env::var_os("SSL_CERT_DIR").unwrap_or_default();
        let folders: Vec<_> =
            std::env::split_paths(&folders).map(|path| ("SSL_CERT_DIR".into(), path)).collect();
        let all = named.chain(of_presets).chain(file).chain(folders);
        all.filter_map(|(source, path)| Some((source, std::path::absolute(path).ok()?)))
    }

    pub(super) fn check_trust_is_safe(&self, presets: &[Preset], reach: &Reach) -> Result<()> {
        if reach.writable.is_empty() {
            return Ok(());
        }
        match self.trusted_cas(presets).find(|(_, path)| reach.can_write(path) || reach.can_write_below(path))
        {
            None => Ok(()),
            Some((source, path)) => Err(invalid(
                format!("the guest could write the CAs that {source} names, {}", quoted(path)),
                "keep them outside the writable folders",
            )),
        }
    }
}
