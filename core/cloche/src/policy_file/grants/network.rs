//! What a sandbox can reach, and by what way.

use std::path::PathBuf;

use cloche_policy::{Excess, Policy};
use cloche_workspace::real_path;

use super::{Gain, GainKind};
use crate::network::Network;
use crate::programs::Reach;
use crate::proxy::ProxyUrl;
use crate::{Preset, Result, quoted};

pub struct Reachable {
    pub policy: Policy,
    cas: Vec<PathBuf>,
    proxy: Option<ProxyUrl>,
    no_proxy: Vec<String>,
}

impl Reachable {
    pub fn new(network: &Network, policy: Policy) -> Self {
        let cas = network.upstream_cas.iter().map(|path| real_path(path)).collect();
        Self { policy, cas, proxy: network.proxy.clone(), no_proxy: network.no_proxy.clone() }
    }

    pub fn expanded(network: &Network) -> Result<Self> {
        let (policy, presets) = network.policy(&Reach::default())?;
        let mut reachable = Self::new(network, policy);
        reachable.trust_those_of(&presets);
        Ok(reachable)
    }

    /// The CAs of a built-in one vouch only for its own hosts, so they come and go with those.
    pub fn trust_those_of(&mut self, presets: &[Preset]) {
        let presets = presets.iter().filter(|preset| !preset.is_built_in);
        self.cas.extend(presets.flat_map(|preset| &preset.upstream_ca).map(|path| real_path(path)));
    }

    pub fn beyond(&self, old: &Self) -> Vec<Gain> {
        let own = cloche_platform::machine::own_addresses().unwrap_or_default();
        let gain = |excess: Excess| Gain {
            request: excess.is_certain().then(|| excess.example.to_string()),
            is_certain: excess.is_certain(),
            ..Gain::new(GainKind::Request, excess.to_string())
        };
        let requests = cloche_policy::compare(&old.policy, &self.policy, &own).into_iter().map(gain);
        let cas = self.cas.iter().filter(|ca| !old.cas.contains(ca));
        let cas = cas.map(|ca| format!("the CAs in {} vouch for servers", quoted(ca)));
        // Its URL may hold a password.
        let url = |proxy: &Option<ProxyUrl>| proxy.as_ref().map(|url| url.0.clone());
        let proxy = (url(&self.proxy) != url(&old.proxy)).then(|| "the `proxy` is not the same".into());
        let direct = self.no_proxy.iter().filter(|hosts| !old.no_proxy.contains(hosts));
        let direct = direct.map(|hosts| format!("{} goes round the proxy", quoted(hosts)));
        requests
            .chain(cas.chain(proxy).chain(direct).map(|text| Gain::new(GainKind::Setting, text)))
            .collect()
    }
}
