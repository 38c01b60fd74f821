//! srt's domains and credentials.

use cloche_policy::{Rule, SecretHost};
use serde::Deserialize;

use super::{Imported, Others, yaml};
use crate::{Result, invalid, quoted};

/// With one of these, a proxy that cloche would go round sees or filters the traffic.
const PROXIES: [&str; 4] = ["httpProxyPort", "socksProxyPort", "mitmProxy", "parentProxy"];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Network {
    allowed_domains: Vec<String>,
    denied_domains: Vec<String>,
    denied_resolved_addresses: Vec<String>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CredentialVariable {
    name: String,
    mode: String,
    inject_hosts: Option<Vec<String>>,
    #[serde(flatten)]
    others: Others,
}

pub fn translate(mut network: Network, variables: Vec<CredentialVariable>, out: &mut Imported) -> Result<()> {
    if let Some(proxy) = PROXIES.iter().find(|proxy| network.others.contains_key(**proxy)) {
        out.note(format!(
            "dropped network.allowedDomains: cloche would reach them without `network.{proxy}`"
        ));
        network.allowed_domains.clear();
    }
    let mut allow = Vec::new();
    for domain in &network.allowed_domains {
        let rule = rule_for(domain, ":*");
        let valid = rule.parse::<Rule>().is_ok() && !rule.starts_with("*:") && is_srts(domain);
        match (valid, rule.as_str()) {
            (_, "host.internal:*") => out.note(format!(
                "dropped allowedDomains {}: allow each port, as `host.internal:PORT`",
                quoted(domain)
            )),
            (true, _) => allow.push(rule),
            (false, _) => {
                out.note(format!("dropped allowedDomains {}: it is not a valid pattern", quoted(domain)))
            }
        }
    }
    let addresses = network
        .denied_resolved_addresses
        .iter()
        .map(|range| if range.contains(':') { format!("[{range}]") } else { range.clone() });
    let deny: Vec<_> =
        network.denied_domains.iter().map(|domain| rule_for(domain, "")).chain(addresses).collect();
    if let Some(error) = deny.iter().find_map(|rule| rule.parse::<Rule>().err()) {
        return Err(invalid(
            format!("a deny cannot be expressed, and dropping it would widen the policy: {error}"),
            error.hint,
        ));
    }
    if !allow.is_empty() || !deny.is_empty() {
        out.policy += "network:\n";
        out.list("  ", "allow", &allow);
        out.list("  ", "deny", &deny);
    }
    out.drop_all("network.", &network.others);

    let masked = variables.into_iter().filter(|variable| variable.mode == "mask");
    let secrets: String =
        masked.filter_map(|variable| secret(variable, &network.allowed_domains, out)).collect();
    if !secrets.is_empty() {
        out.policy += &format!("secrets:\n{secrets}");
    }
    Ok(())
}

/// cloche's rules have more forms, which srt would not have allowed.
fn is_srts(domain: &str) -> bool {
    !domain.starts_with("**")
        && !domain.contains(['/', ' '])
        && !domain.rsplit_once(':').is_some_and(|(_, port)| port.contains(['-', '*']))
}

/// In srt, `*.x` has any depth, and no port means every port.
fn rule_for(domain: &str, no_port: &str) -> String {
    let (host, port) = match domain.rfind(':').filter(|_| !domain.ends_with(']')) {
        Some(colon) => domain.split_at(colon),
        None => (domain, no_port),
    };
    match host.strip_prefix("*.") {
        Some(parent) => format!("**.{parent}{port}"),
        None if ["localhost", "127.0.0.1", "[::1]"].contains(&&*host.to_ascii_lowercase()) => {
            format!("host.internal{port}")
        }
        None => format!("{host}{port}"),
    }
}

fn secret(variable: CredentialVariable, allowed: &[String], out: &mut Imported) -> Option<String> {
    let name = quoted(&variable.name);
    if let Some(key) = variable.others.keys().next() {
        out.note(format!("dropped the credential {name}: {} cannot be expressed", quoted(key)));
        return None;
    }
    if variable.inject_hosts.is_none() {
        out.note(format!(
            "check the credential {name}: as in srt it goes to every allowed host; keep only its own"
        ));
    }
    let (hosts, others): (Vec<_>, Vec<_>) = variable
        .inject_hosts
        .as_deref()
        .unwrap_or(allowed)
        .iter()
        .partition(|host| is_srts(host) && host.parse::<SecretHost>().is_ok());
    for host in others {
        out.note(format!(
            "narrowed the credential {name}: {} is not one name with one TLS port",
            quoted(host)
        ));
    }
    if hosts.is_empty() {
        out.note(format!("dropped the credential {name}: it has no host left"));
        return None;
    }
    if hosts.iter().any(|host| !host.contains(':')) {
        out.note(format!("narrowed the credential {name}: a host with no port gets it on 443 only"));
    }
    Some(format!("  {}:\n    hosts: {}\n", yaml(&variable.name), yaml(&hosts)))
}
