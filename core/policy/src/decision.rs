//! Why something was denied. One value feeds the log, the 403 and the summary.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::path::Reading;
use crate::{Host, Request, Rule, printable};

/// The longest rule that a denial suggests.
const RULE_LIMIT: usize = 600;

/// A stable code for a decision. All but the first are denials.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, PartialEq, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    AllowRule,
    NoMatchingRule,
    DenyRule,
    InvalidHost,
    InvalidPath,
    InvalidRequest,
    OverrideHeader,
    NameMismatch,
    PrivateAddress,
    SecretHostMismatch,
    SecretUnavailable,
    UnsupportedProtocol,
    UnmaskableResponse,
    LimitReached,
    ProtocolRule,
    BudgetSpent,
    Vetoed,
}

/// Something that the gateway refused. All its text is safe to print.
#[derive(Clone, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Denial {
    pub reason: Reason,
    pub host: String,
    /// Zero where the traffic has none.
    pub port: u16,
    /// The deny rule that matched.
    pub rule: Option<String>,
    /// What exactly was wrong, where the reason does not tell.
    pub detail: Option<String>,
    /// `METHOD /PATH`, if the host is allowed but this request is not.
    pub request: Option<String>,
    /// The rules that would allow that request.
    missing_rules: Box<[String]>,
}

impl Denial {
    pub fn new(reason: Reason, host: &Host, port: u16) -> Self {
        Self { reason, host: host.to_string(), ..Self::invalid_host(b"", port) }
    }

    /// A denial of something that is no valid host.
    pub fn invalid_host(raw: &[u8], port: u16) -> Self {
        let (reason, host) = (Reason::InvalidHost, printable(raw, 253));
        Self { reason, host, port, rule: None, detail: None, request: None, missing_rules: Box::default() }
    }

    /// A denial of a request, some of whose readings no rule allows.
    pub(crate) fn unmatched(host: &Host, port: u16, request: &Request, readings: &[&Reading]) -> Self {
        // The guest chose the method and the path, so a rule is offered only if it is about them alone.
        let rule_for = |reading: &&Reading| {
            let path = if matches!(host, Host::Name(_)) { reading.literal()? } else { String::new() };
            let text = format!("{} {}{path}", request.listed_as(), place(host, port));
            let rule = text.parse().and_then(Rule::into_allow).ok().filter(|_| text.len() <= RULE_LIMIT)?;
            rule.allows_request(request, reading).then_some(text)
        };
        let mut missing_rules: Vec<_> =
            readings.iter().map(rule_for).collect::<Option<_>>().unwrap_or_default();
        missing_rules.sort();
        missing_rules.dedup();
        Self { missing_rules: missing_rules.into(), ..Self::new(Reason::NoMatchingRule, host, port) }
    }

    /// Says which request it was.
    pub fn of(self, request: &Request) -> Self {
        let (method, path) = (request.listed_as().as_bytes(), request.path().as_bytes());
        Self { request: Some(format!("{} {}", printable(method, 32), printable(path, 200))), ..self }
    }

    pub(crate) fn by_rule(host: &Host, port: u16, rule: &Rule) -> Self {
        Self { rule: Some(rule.to_string()), ..Self::new(Reason::DenyRule, host, port) }
    }

    pub fn because(self, detail: impl fmt::Display) -> Self {
        Self { detail: Some(printable(detail.to_string().as_bytes(), 400)), ..self }
    }

    /// The narrowest rules that would cover it: for a connection, its host and port alone.
    pub fn missing_rules(&self) -> Vec<String> {
        let Ok(host) = self.host.parse::<Host>() else { return Vec::new() };
        let (brief, exact) = (format!(" {}", place(&host, self.port)), format!(" {host}:{}", self.port));
        match self.request {
            Some(_) => self.missing_rules.iter().map(|rule| rule.replacen(&brief, &exact, 1)).collect(),
            None => vec![exact.trim_start().into()],
        }
    }

    /// The flag of `cloche run`, quoted for a shell, that would allow this; if one would.
    pub fn allowing_flag(&self) -> Option<String> {
        let host: Host = self.host.parse().ok()?;
        let (flag, values) = match (self.reason, &host) {
            _ if self.request.is_some() => ("--allow", self.missing_rules.to_vec()),
            (Reason::PrivateAddress, Host::Name(name)) => ("--resolve", vec![format!("{name}=ADDRESS")]),
            (Reason::NoMatchingRule | Reason::PrivateAddress, _) => {
                ("--allow", vec![place(&host, self.port)])
            }
            _ => return None,
        };
        let flags = values.iter().map(|value| Some(format!("{flag} {}", shlex::try_quote(value).ok()?)));
        Some(flags.collect::<Option<Vec<_>>>()?.join(" ")).filter(|flags| !flags.is_empty())
    }
}

/// A host and port, as briefly as a rule can name them.
fn place(host: &Host, port: u16) -> String {
    match host {
        Host::Name(name) if matches!(port, 80 | 443) && !name.is_host_internal() => name.to_string(),
        _ => format!("{host}:{port}"),
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (method, path) = self.request.as_ref().and_then(|request| request.split_once(' ')).unzip();
        if let Some(method) = method {
            write!(f, "{method} ")?;
        }
        f.write_str(&self.host)?;
        if self.port != 0 {
            write!(f, ":{}{}", self.port, path.unwrap_or_default())?;
        }
        let why = match self.reason {
            Reason::AllowRule => "a rule allows it",
            Reason::NoMatchingRule => "no rule allows it",
            Reason::DenyRule => "a deny rule covers it",
            Reason::InvalidHost => "it is not a valid host",
            Reason::InvalidPath => "a request rule cannot vouch for it",
            Reason::InvalidRequest => "it is not valid HTTP",
            Reason::OverrideHeader => "a header overrides its method or path",
            Reason::SecretUnavailable => "its secret cannot be used",
            Reason::NameMismatch => "the request names another host than the connection",
            Reason::PrivateAddress => "its address is private, special or this machine's own",
            Reason::SecretHostMismatch => "the request carries a secret that is not bound to it",
            Reason::UnsupportedProtocol => "the gateway does not carry this protocol",
            Reason::UnmaskableResponse => "the reply could not be checked for an echo of the secret",
            Reason::LimitReached => "the sandbox is at a limit of the gateway",
            Reason::ProtocolRule => "it is not what its rule allows in that protocol",
            Reason::BudgetSpent => "a rule's limit is used up",
            Reason::Vetoed => "it was vetoed",
        };
        write!(f, ": {why}")?;
        match self.detail.as_ref().or(self.rule.as_ref()) {
            Some(detail) => write!(f, " ({detail})"),
            None => Ok(()),
        }
    }
}
