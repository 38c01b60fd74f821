//! Why something was denied. One value feeds the log, the 403 and the summary.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Host, Rule, printable};

/// A stable code for a denial.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    NoMatchingRule,
    DenyRule,
    InvalidHost,
    NameMismatch,
    PrivateAddress,
    SecretHostMismatch,
    UnsupportedProtocol,
    UnmaskableResponse,
    LimitReached,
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
}

impl Denial {
    pub fn new(reason: Reason, host: &Host, port: u16) -> Self {
        Self { reason, host: host.to_string(), port, rule: None, detail: None }
    }

    /// A denial of something that is no valid host.
    pub fn invalid_host(raw: &[u8], port: u16) -> Self {
        Self { reason: Reason::InvalidHost, host: printable(raw, 253), port, rule: None, detail: None }
    }

    pub(crate) fn by_rule(host: &Host, port: u16, rule: &Rule) -> Self {
        Self { rule: Some(rule.to_string()), ..Self::new(Reason::DenyRule, host, port) }
    }

    pub fn because(self, detail: impl fmt::Display) -> Self {
        Self { detail: Some(printable(detail.to_string().as_bytes(), 400)), ..self }
    }

    /// The flag of `cloche run`, quoted for a shell, that would allow this; if one would.
    pub fn allowing_flag(&self) -> Option<String> {
        let host: Host = self.host.parse().ok()?;
        let (flag, value) = match (self.reason, &host) {
            (Reason::PrivateAddress, Host::Name(name)) => ("--resolve", format!("{name}=ADDRESS")),
            (Reason::NoMatchingRule, Host::Name(name))
                if matches!(self.port, 80 | 443) && !name.is_host_internal() =>
            {
                ("--allow", name.to_string())
            }
            (Reason::NoMatchingRule | Reason::PrivateAddress, _) => {
                ("--allow", format!("{host}:{}", self.port))
            }
            _ => return None,
        };
        Some(format!("{flag} {}", shlex::try_quote(&value).ok()?))
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.host)?;
        if self.port != 0 {
            write!(f, ":{}", self.port)?;
        }
        let why = match self.reason {
            Reason::NoMatchingRule => "no rule allows it",
            Reason::DenyRule => "a deny rule covers it",
            Reason::InvalidHost => "it is not a valid host",
            Reason::NameMismatch => "the request names another host than the connection",
            Reason::PrivateAddress => "its address is private, special or this machine's own",
            Reason::SecretHostMismatch => "the request carries a secret that is not bound to it",
            Reason::UnsupportedProtocol => "the gateway does not carry this protocol",
            Reason::UnmaskableResponse => "the reply could not be checked for an echo of the secret",
            Reason::LimitReached => "the sandbox is at a limit of the gateway",
        };
        write!(f, ": {why}")?;
        match self.detail.as_ref().or(self.rule.as_ref()) {
            Some(detail) => write!(f, " ({detail})"),
            None => Ok(()),
        }
    }
}
