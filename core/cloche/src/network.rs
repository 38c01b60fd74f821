//! Checks a builder's network settings, and turns them into what the gateway is told.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use cloche_policy::{Name, Policy, Rule};
use cloche_protocol::gateway::{GatewaySpec, PublishedPort, UpstreamCa};

use crate::policy_file::{MachinePolicy, rules};
use crate::presets::{self, Preset};
use crate::programs::Reach;
use crate::proxy::{self, ProxyUrl};
use crate::{Result, invalid, quoted, read_small};

#[derive(Clone, Debug, Default)]
pub struct Network {
    pub allow: Vec<String>,
    pub deny: Vec<String>,
    pub resolve: Vec<(String, IpAddr)>,
    pub upstream_cas: Vec<PathBuf>,
    pub presets: Vec<String>,
    pub inspect: bool,
    pub ports: Vec<String>,
    pub proxy: Option<ProxyUrl>,
    pub no_proxy: Vec<String>,
}

impl Network {
    /// With the machine-wide denies, and its presets, which it also gives. It may ask the host's package clients.
    pub fn policy(&self, reach: &Reach) -> Result<(Policy, Vec<Preset>)> {
        let machine = MachinePolicy::load()?;
        let mut policy =
            Policy { inspect: self.inspect, machine_deny: machine.deny.clone().into(), ..Policy::default() };
        add_rules(&mut policy, &self.allow, &self.deny, &self.resolve)?;
        let presets = presets::expand(&self.presets, &machine, reach)?;
        for preset in &presets {
            let unpinned = |(name, _): &&(String, IpAddr)| {
                Name::from_unicode(name).is_ok_and(|name| !policy.resolve.contains_key(&name))
            };
            let resolve: Vec<_> = preset.resolve.iter().filter(unpinned).cloned().collect();
            add_rules(&mut policy, &preset.allow, &preset.deny, &resolve)?;
            policy.mirrors.extend(preset.mirrors.iter().cloned());
        }
        Ok((policy, presets))
    }

    /// All but the secrets and the log.
    pub fn gateway(&self, policy: Policy, presets: &[Preset]) -> Result<GatewaySpec> {
        let mut upstream_cas =
            self.upstream_cas.iter().map(|path| read_ca(path, None)).collect::<Result<Vec<_>>>()?;
        for preset in presets {
            let rules = || preset.allow.iter().map(|rule| allow_rule(rule)).collect::<Result<Vec<_>>>();
            let hosts = preset.is_built_in.then(rules).transpose()?;
            for path in &preset.upstream_ca {
                upstream_cas.push(read_ca(path, hosts.clone())?);
            }
            let inline = |pem: &String| UpstreamCa {
                origin: quoted(&preset.name),
                contents: pem.as_bytes().to_vec().into(),
                hosts: hosts.clone(),
            };
            upstream_cas.extend(preset.certificates.iter().map(inline));
        }
        let ports = self.ports.iter().map(|text| parse_port(text)).collect::<Result<_>>()?;
        let proxies = proxy::proxies(self.proxy.as_ref(), &self.no_proxy)?;
        Ok(GatewaySpec { policy, upstream_cas, proxies, ports, ..GatewaySpec::default() })
    }
}

/// What a proxy takes away from the guard against special addresses, if anything.
pub fn proxy_notice(gateway: &GatewaySpec) -> Option<String> {
    let has_proxy = gateway.proxies.for_http.is_some() || gateway.proxies.for_others.is_some();
    let rule = gateway.policy.allow.iter().find(|rule| has_proxy && rule.has_wildcard_host())?;
    Some(format!(
        "the proxy looks up the names that `{rule}` allows, so only it can keep them from its private addresses"
    ))
}

pub fn allow_rule(text: &str) -> Result<Rule> {
    Ok(rules::parse(text)?.into_allow()?)
}

pub fn deny_rule(text: &str) -> Result<Rule> {
    rules::into_deny(rules::parse(text)?)
}

/// Reads `[ADDRESS:]HOSTPORT:GUESTPORT`, or one port for both.
pub fn parse_port(text: &str) -> Result<PublishedPort> {
    let parse = || {
        let ports = text.strip_suffix("/tcp").unwrap_or(text);
        let (host, guest) = ports.rsplit_once(':').unwrap_or((ports, ports));
        let on_loopback = |port: u16| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        let host = host
            .trim_start_matches("localhost:")
            .parse()
            .map(on_loopback)
            .ok()
            .or_else(|| host.parse().ok())?;
        Some(PublishedPort { host, guest: guest.parse().ok().filter(|port| *port != 0)? })
    };
    parse().ok_or_else(|| {
        invalid(
            format!("{} is not a port to publish", quoted(text)),
            "write `HOSTPORT:GUESTPORT`, or `0.0.0.0:8080:80` for every address; only TCP is carried",
        )
    })
}

fn add_rules(
    policy: &mut Policy,
    allow: &[String],
    deny: &[String],
    resolve: &[(String, IpAddr)],
) -> Result<()> {
    policy.allow.extend(allow.iter().map(|rule| allow_rule(rule)).collect::<Result<Vec<_>>>()?);
    policy.deny.extend(deny.iter().map(|rule| deny_rule(rule)).collect::<Result<Vec<_>>>()?);
    for (name, address) in resolve {
        let name = Name::from_unicode(name).map_err(|error| {
            invalid(
                format!("cannot resolve {}: {error}", quoted(name)),
                "give one exact name: `api.test=127.0.0.1`",
            )
        })?;
        policy.resolve.entry(name).or_default().push(*address);
    }
    Ok(())
}

fn read_ca(path: &Path, hosts: Option<Vec<Rule>>) -> Result<UpstreamCa> {
    Ok(UpstreamCa { origin: quoted(path), contents: read_small(path, "the upstream CA")?.into(), hosts })
}
