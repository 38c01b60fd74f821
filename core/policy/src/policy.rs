//! `decide()`, and the values that prove it was asked.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{Denial, Host, Name, Reason, Rule, SecretHost, special};

/// What a sandbox may reach. The default allows nothing.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Policy {
    pub allow: Vec<Rule>,
    pub deny: Vec<Rule>,
    /// Addresses to dial for a name, private or not. They allow nothing.
    pub resolve: BTreeMap<Name, Vec<IpAddr>>,
}

/// Proof that the rules allow a host and port. Only [`Policy::decide`] makes one.
#[derive(Clone, Debug)]
pub struct Permit {
    host: Host,
    port: u16,
    rule: Rule,
}

/// Addresses that passed the guard. Only [`Policy::route`] makes one, and nothing else is dialled.
#[derive(Clone, Debug)]
pub struct Route(Vec<SocketAddr>);

impl Policy {
    /// Decides on a connection. A deny always wins.
    pub fn decide(&self, host: &Host, port: u16) -> Result<Permit, Denial> {
        if let Some(rule) = self.deny.iter().find(|rule| rule.denies(host, port)) {
            return Err(Denial::by_rule(host, port, rule));
        }
        let range = match host {
            Host::Address(address) => special::range_of(*address),
            Host::Name(_) => None,
        };
        let mut matching = self.allow.iter().filter(|rule| rule.allows(host, port)).peekable();
        let reason = if matching.peek().is_some() { Reason::PrivateAddress } else { Reason::NoMatchingRule };
        // The narrowest address rule is the one that can vouch for one of the host's own addresses.
        matching
            .filter(|rule| range.is_none_or(|range| lies_inside(rule, range)))
            .min_by_key(|rule| std::cmp::Reverse(rule.network().map(|network| network.prefix_len())))
            .map(|rule| Permit { host: host.clone(), port, rule: rule.clone() })
            .ok_or_else(|| Denial::new(reason, host, port))
    }

    /// The addresses of a permitted host, if they are known without a look-up.
    pub fn fixed_addresses(&self, permit: &Permit) -> Option<Vec<IpAddr>> {
        match &permit.host {
            Host::Address(address) => Some(vec![*address]),
            Host::Name(name) => self.resolve.get(name).cloned().or_else(|| {
                name.is_host_internal().then(|| vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()])
            }),
        }
    }

    /// Guards the addresses `found` for a permitted host. `own` are this machine's.
    pub fn route(&self, permit: &Permit, found: &[IpAddr], own: &[IpAddr]) -> Result<Route, Denial> {
        let Permit { host, port, .. } = permit;
        for address in found {
            let address = Host::Address(*address);
            let denies = |rule: &&Rule| rule.network().is_some() && rule.denies(&address, *port);
            if let Some(rule) = self.deny.iter().find(denies) {
                return Err(Denial::by_rule(host, *port, rule));
            }
        }
        let fixed = self.fixed_addresses(permit).unwrap_or_default();
        let may_dial = |address: &&IpAddr| {
            let public = special::range_of(**address).is_none();
            let ours = own.contains(&special::unwrapped(**address));
            match host {
                Host::Name(_) => fixed.contains(address) || (public && !ours),
                Host::Address(_) => {
                    fixed.contains(address)
                        && (!(public && ours) || lies_inside(&permit.rule, (**address).into()))
                }
            }
        };
        let passed: Vec<_> = found.iter().filter(may_dial).map(|ip| SocketAddr::new(*ip, *port)).collect();
        if passed.is_empty() {
            return Err(Denial::new(Reason::PrivateAddress, host, *port));
        }
        Ok(Route(passed))
    }

    /// Allows each secret's host that no allow rule speaks of, so that a secret never widens a rule.
    pub fn allow_secret_hosts<'a>(&mut self, hosts: impl IntoIterator<Item = &'a SecretHost>) {
        let unnamed = |host: &&SecretHost| {
            let host = Host::Name(host.name().clone());
            !self.allow.iter().any(|rule| rule.names(&host))
        };
        let added: Vec<_> = hosts.into_iter().filter(unnamed).map(|host| host.rule().clone()).collect();
        self.allow.extend(added);
    }
}

impl Permit {
    pub fn host(&self) -> &Host {
        &self.host
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn rule(&self) -> &Rule {
        &self.rule
    }
}

impl Route {
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.0
    }
}

fn lies_inside(rule: &Rule, range: IpNet) -> bool {
    rule.network().is_some_and(|network| range.contains(&network))
}
