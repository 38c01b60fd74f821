//! The rule language: `HOST[:PORT[-PORT]]`.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{Host, HostError, Name, printable, special};

/// One allow or deny rule.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    text: String,
    pattern: Pattern,
    ports: Option<RangeInclusive<u16>>,
}

/// A host that a secret is bound to: one name, and one port that speaks TLS.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct SecretHost {
    name: Name,
    port: u16,
    rule: Rule,
}

/// What is wrong with a rule, and what to write instead.
#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
#[error("`{text}` {problem}")]
pub struct RuleError {
    text: String,
    problem: String,
    pub hint: String,
}

#[derive(Clone, Debug, Eq, PartialEq)]
enum Pattern {
    Any,
    Exact(Name),
    OneBelow(Name),
    AnyBelow(Name),
    Network(IpNet),
}

impl Rule {
    /// Whether the rule's host pattern matches, whatever the port.
    pub(crate) fn names(&self, host: &Host) -> bool {
        match (&self.pattern, host) {
            (Pattern::Exact(exact), Host::Name(name)) => exact == name,
            (_, Host::Name(name)) if name.is_host_internal() => false,
            (Pattern::Any, _) => true,
            (Pattern::OneBelow(parent), Host::Name(name)) => name.depth_below(parent) == Some(1),
            (Pattern::AnyBelow(parent), Host::Name(name)) => name.depth_below(parent).is_some(),
            (Pattern::Network(network), Host::Address(address)) => {
                network.contains(address) || network.contains(&special::unwrapped(*address))
            }
            _ => false,
        }
    }

    pub(crate) fn allows(&self, host: &Host, port: u16) -> bool {
        self.names(host)
            && self.ports.as_ref().map_or(matches!(port, 80 | 443), |ports| ports.contains(&port))
    }

    pub(crate) fn denies(&self, host: &Host, port: u16) -> bool {
        // A deny of `*` leaves nothing out, not even the name that wildcards never allow.
        (self.names(host) || self.pattern == Pattern::Any)
            && self.ports.as_ref().is_none_or(|ports| ports.contains(&port))
    }

    /// The addresses of an address rule.
    pub(crate) fn network(&self) -> Option<IpNet> {
        match self.pattern {
            Pattern::Network(network) => Some(network),
            _ => None,
        }
    }

    /// Checks what only an allow rule must meet.
    pub fn into_allow(self) -> Result<Self, RuleError> {
        match &self.pattern {
            Pattern::Exact(name) if name.is_host_internal() && self.ports.is_none() => Err(RuleError::new(
                &self.text,
                "needs a port",
                "name the one service that the guest may reach: `host.internal:5432`",
            )),
            _ => Ok(self),
        }
    }
}

impl FromStr for Rule {
    type Err = RuleError;

    fn from_str(text: &str) -> Result<Self, RuleError> {
        let text = text.trim();
        let error = |(problem, hint): Problem| RuleError::new(text, &problem, &hint);
        if text.is_empty() {
            return Err(error(problem("is an empty rule", "name a host, such as `example.com`")));
        }
        let (authority, scheme_port) = strip_url(text).map_err(error)?;
        let (host, ports) = split_ports(authority).map_err(error)?;
        let pattern = parse_pattern(host).map_err(error)?;
        let ports = ports.map(parse_ports).transpose().map_err(error)?;
        Ok(Self { text: text.into(), pattern, ports: ports.or(scheme_port.map(|port| port..=port)) })
    }
}

impl SecretHost {
    pub fn name(&self) -> &Name {
        &self.name
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn is(&self, host: &Host, port: u16) -> bool {
        self.port == port && matches!(host, Host::Name(name) if *name == self.name)
    }

    pub(crate) fn rule(&self) -> &Rule {
        &self.rule
    }
}

impl FromStr for SecretHost {
    type Err = RuleError;

    fn from_str(text: &str) -> Result<Self, RuleError> {
        let rule = text.parse::<Rule>()?.into_allow()?;
        let ports = rule.ports.clone().unwrap_or(443..=443);
        match (&rule.pattern, *ports.start()) {
            (Pattern::Exact(_), 80) if ports.len() == 1 => Err(RuleError::new(
                text,
                "is plain HTTP, and a secret travels only over verified TLS",
                "bind the secret to the host's HTTPS port",
            )),
            (Pattern::Exact(name), port) if ports.len() == 1 => Ok(Self { name: name.clone(), port, rule }),
            _ => Err(RuleError::new(
                text,
                "is not one name with one port, as a secret's host must be",
                "list each host: `TOKEN@api.example.com,files.example.com:8443`",
            )),
        }
    }
}

impl RuleError {
    fn new(text: &str, problem: &str, hint: &str) -> Self {
        // A pasted URL may hold a password, which must stay out of errors.
        let text = text.rsplit_once('@').map_or(text.into(), |(_, host)| format!("…@{host}"));
        Self { text: printable(text.as_bytes(), 300), problem: problem.into(), hint: hint.into() }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl TryFrom<String> for Rule {
    type Error = RuleError;

    fn try_from(text: String) -> Result<Self, RuleError> {
        text.parse()
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.text
    }
}

impl TryFrom<String> for SecretHost {
    type Error = RuleError;

    fn try_from(text: String) -> Result<Self, RuleError> {
        text.parse()
    }
}

impl From<SecretHost> for String {
    fn from(host: SecretHost) -> Self {
        host.rule.text
    }
}

type Problem = (String, String);

fn problem(problem: impl Into<String>, hint: impl Into<String>) -> Problem {
    (problem.into(), hint.into())
}

fn request_rule() -> Problem {
    problem(
        "has a method or a path, which this version cannot enforce",
        "a rule names a host and its ports: `example.com`, `db.example.com:5432`",
    )
}

/// The host and port part of a rule, and the port that a pasted URL's scheme stands for.
fn strip_url(text: &str) -> Result<(&str, Option<u16>), Problem> {
    if text.contains('@') {
        return Err(problem(
            "holds a user name or password",
            "name only the host; credentials go in a secret",
        ));
    }
    if text.contains(char::is_whitespace) {
        return Err(request_rule());
    }
    let Some((scheme, rest)) = text.split_once("://") else {
        return Ok((text, None));
    };
    let port = match scheme.to_ascii_lowercase().as_str() {
        "https" | "wss" => 443,
        "http" | "ws" => 80,
        _ => return Err(problem("has a scheme with no known port", "write `HOST:PORT`")),
    };
    let authority = rest.strip_suffix('/').unwrap_or(rest);
    if authority.contains(['/', '?', '#']) {
        return Err(request_rule());
    }
    Ok((authority, Some(port)))
}

fn split_ports(authority: &str) -> Result<(&str, Option<&str>), Problem> {
    let after_brackets = authority.rfind(']').unwrap_or(0);
    let Some(colon) = authority[after_brackets..].find(':').map(|at| at + after_brackets) else {
        return Ok((authority, None));
    };
    let ports = &authority[colon + 1..];
    if ports.contains(':') {
        return Err(problem("has more than one `:`", "put an IPv6 address in brackets: `[2001:db8::1]:443`"));
    }
    if ports.contains('/') {
        return Err(request_rule());
    }
    Ok((&authority[..colon], Some(ports)))
}

fn parse_ports(text: &str) -> Result<RangeInclusive<u16>, Problem> {
    if text == "*" {
        return Ok(1..=u16::MAX);
    }
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (digits::<u16>(first), digits::<u16>(last)) {
        (Some(first @ 1..), Some(last)) if first <= last => Ok(first..=last),
        _ => {
            Err(problem("has a bad port", "a port is 1 to 65535, a rising range such as `8000-8010`, or `*`"))
        }
    }
}

fn parse_pattern(text: &str) -> Result<Pattern, Problem> {
    if text == "*" {
        return Ok(Pattern::Any);
    }
    if let Some(network) = parse_network(text)? {
        return Ok(Pattern::Network(network));
    }
    if text.contains('/') {
        return Err(request_rule());
    }
    let (pattern, name): (fn(Name) -> Pattern, _) = match text.split_once('.') {
        Some(("*", parent)) => (Pattern::OneBelow, parent),
        Some(("**", parent)) => (Pattern::AnyBelow, parent),
        _ => (Pattern::Exact, text),
    };
    if let Some((_, tail)) = name.rsplit_once('*') {
        let parent = Name::from_unicode(tail.trim_start_matches('.'));
        let parent = parent.as_ref().map_or("example.com", Name::as_str);
        return Err(problem(
            "has a wildcard that is not its whole first label",
            format!("a wildcard is the first label only: `*.{parent}` or `**.{parent}`"),
        ));
    }
    Name::from_unicode(name).map(pattern).map_err(|error| {
        let hint = match error {
            HostError::Character(',') => "give each host a rule of its own",
            _ => "a rule looks like `example.com`, `*.example.com:8443` or `203.0.113.0/24:22`",
        };
        problem(format!("has an invalid host: {error}"), hint)
    })
}

/// An address or a range: `10.0.0.1`, `10.0.0.0/8`, `[::1]`, `[fd00::/8]` or `[fd00::]/8`.
fn parse_network(text: &str) -> Result<Option<IpNet>, Problem> {
    let bad = || problem("has a bad address", "write `203.0.113.0/24` or `[2001:db8::/32]`, with no path");
    let bare = match text.strip_prefix('[') {
        Some(inner) if inner.contains(']') => inner.replacen(']', "", 1),
        Some(_) => return Err(bad()),
        None => text.into(),
    };
    let (address, prefix) = bare.split_once('/').map_or((&*bare, None), |(a, p)| (a, Some(p)));
    let address = if text.starts_with('[') {
        IpAddr::V6(address.parse::<Ipv6Addr>().map_err(|_| bad())?)
    } else if let Ok(address) = address.parse() {
        IpAddr::V4(address)
    } else {
        return Ok(None);
    };
    if address != address.to_canonical() {
        return Err(problem("wraps an IPv4 address in IPv6", format!("write `{}`", address.to_canonical())));
    }
    let network = match prefix {
        None => IpNet::from(address),
        Some(prefix) => digits(prefix).and_then(|length| IpNet::new(address, length).ok()).ok_or_else(bad)?,
    };
    if network != network.trunc() {
        let hint = format!("write `{address}` for the address, or `{}` for the range", network.trunc());
        return Err(problem("has address bits beyond its prefix", hint));
    }
    Ok(Some(network))
}

/// `str::parse` alone would take a sign.
fn digits<T: FromStr>(text: &str) -> Option<T> {
    text.bytes().all(|b| b.is_ascii_digit()).then(|| text.parse().ok()).flatten()
}
