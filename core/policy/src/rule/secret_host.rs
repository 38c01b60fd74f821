//! Where a secret may be sent.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Pattern, Rule, RuleError};
use crate::{Host, Name};

/// A host that a secret is bound to: one name and one port, over TLS unless it is written `http://…`.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct SecretHost {
    name: Name,
    port: u16,
    takes_plain_http: bool,
    rule: Rule,
}

impl SecretHost {
    pub fn name(&self) -> &Name {
        &self.name
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn takes_plain_http(&self) -> bool {
        self.takes_plain_http
    }

    pub fn is(&self, host: &Host, port: u16) -> bool {
        self.port == port && matches!(host, Host::Name(name) if *name == self.name)
    }

    /// The rule that allows it.
    pub fn rule(&self) -> &Rule {
        &self.rule
    }
}

impl FromStr for SecretHost {
    type Err = RuleError;

    fn from_str(text: &str) -> Result<Self, RuleError> {
        let rule = text.parse::<Rule>()?.into_allow()?;
        let takes_plain_http = rule.text.to_ascii_lowercase().starts_with("http://");
        let refused = |problem, hint| Err(RuleError::new(text, problem, hint));
        match (&rule.pattern, rule.ports.as_ref().map_or(Some(443), |_| rule.only_port())) {
            _ if rule.is_about_requests() => refused(
                "has a method or a path, but a secret is bound to a whole host",
                "name the host, and narrow it with a rule: `--allow 'GET api.example.com/v1/**'`",
            ),
            (Pattern::Exact(_), Some(80)) if !takes_plain_http => refused(
                "is plain HTTP, and a secret travels over verified TLS",
                "bind the secret to the host's HTTPS port; to send it unencrypted, write `http://HOST`",
            ),
            (Pattern::Exact(name), Some(port)) => {
                Ok(Self { name: name.clone(), port, takes_plain_http, rule })
            }
            _ => refused(
                "is not one name with one port, as a secret's host must be",
                "list each host: `TOKEN@api.example.com,files.example.com:8443`",
            ),
        }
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
