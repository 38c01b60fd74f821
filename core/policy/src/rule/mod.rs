//! Rules, and what each matches: `[METHOD[,METHOD…] ]HOST[:PORT[-PORT]][/PATH]`.

mod parse;
mod secret_host;
mod stored;

use std::collections::BTreeSet;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use ipnet::IpNet;
pub use secret_host::SecretHost;
use serde::{Deserialize, Serialize};

use crate::path::{PathPattern, Reading};
use crate::request::WEBSOCKET;
use crate::{Action, Host, Limit, Name, Protocol, Request, Terms, printable, special};

/// One allow or deny rule.
#[derive(Clone, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[serde(try_from = "stored::Stored", into = "stored::Stored")]
pub struct Rule {
    /// Of the short form.
    pub(crate) text: String,
    pub(crate) methods: Option<BTreeSet<String>>,
    pub(crate) pattern: Pattern,
    pub(crate) ports: Option<RangeInclusive<u16>>,
    pub(crate) path: Option<PathPattern>,
    pub(crate) terms: Option<Arc<Terms>>,
}

/// What is wrong with a rule, and what to write instead.
#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
#[error("`{text}` {problem}")]
pub struct RuleError {
    text: String,
    problem: String,
    pub hint: String,
}

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(crate) enum Pattern {
    Any,
    Exact(Name),
    OneBelow(Name),
    AnyBelow(Name),
    Network(IpNet),
}

impl Rule {
    /// Checks what only an allow rule must meet.
    pub fn into_allow(self) -> Result<Self, RuleError> {
        let refused = |problem, hint| Err(RuleError::new(&self.text, problem, hint));
        match &self.pattern {
            Pattern::Exact(name) if name.is_host_internal() && self.ports.is_none() => {
                refused("needs a port", "name the one service that the guest may reach: `host.internal:5432`")
            }
            _ if self.lists("CONNECT") || self.lists("TRACE") => {
                refused("allows a method that a request rule always denies", "leave out CONNECT and TRACE")
            }
            _ => Ok(self),
        }
    }

    /// Gives an allow rule its long form.
    pub fn with_terms(self, terms: Terms) -> Result<Self, RuleError> {
        let refused = |(problem, hint)| RuleError::new(&self.text, problem, hint);
        terms.check().map_err(refused)?;
        let counts_bytes = terms.limit.as_ref().is_some_and(|limit| limit.upload.is_some());
        if self.lists(WEBSOCKET) && (terms.protocol.is_some() || counts_bytes) {
            let hint = "leave out WEBSOCKET, or give it a rule without a protocol and without `upload`";
            return Err(refused(("lists WEBSOCKET, whose messages are not read or counted", hint)));
        }
        Ok(Self { terms: (terms != Terms::default()).then(|| terms.into()), ..self })
    }

    pub fn protocol(&self) -> Option<&Protocol> {
        self.terms.as_ref()?.protocol.as_ref()
    }

    pub fn limit(&self) -> Option<&Limit> {
        self.terms.as_ref()?.limit.as_ref()
    }

    pub fn programs(&self) -> Option<&BTreeSet<String>> {
        self.terms.as_ref()?.programs.as_ref()
    }

    pub(crate) fn for_any_program(&self) -> Self {
        let terms = self.terms.as_ref().map(|terms| Terms { programs: None, ..Terms::clone(terms) });
        Self { terms: terms.filter(|terms| *terms != Terms::default()).map(Into::into), ..self.clone() }
    }

    /// Whether `other` means it, or is its short form.
    pub fn is_named_by(&self, other: &Self) -> bool {
        self.means(other) || (other.terms.is_none() && self.scope() == other.scope())
    }

    /// Whether two rules differ only in how they are written.
    pub fn means(&self, other: &Self) -> bool {
        self.meaning() == other.meaning()
    }

    pub(crate) fn meaning(&self) -> impl Eq + std::hash::Hash {
        (self.scope(), &self.terms)
    }

    /// What its short form means.
    pub(crate) fn scope(&self) -> impl Eq + std::hash::Hash {
        (&self.methods, &self.pattern, &self.ports, &self.path)
    }

    /// The name that its wildcard is below, and whether that is `**`.
    pub fn wildcard_parent(&self) -> Option<(&Name, bool)> {
        match &self.pattern {
            Pattern::OneBelow(parent) => Some((parent, false)),
            Pattern::AnyBelow(parent) => Some((parent, true)),
            _ => None,
        }
    }

    /// Whether it has a method, a path, a protocol or a limit.
    pub fn is_about_requests(&self) -> bool {
        self.methods.is_some() || self.path.is_some() || self.protocol().is_some() || self.limit().is_some()
    }

    /// Whether it leaves the guest to choose among names.
    pub fn has_wildcard_host(&self) -> bool {
        !matches!(self.pattern, Pattern::Exact(_) | Pattern::Network(_))
    }

    /// Whether it covers this host and port as a deny rule would, whatever its methods and path.
    pub fn covers(&self, host: &Host, port: u16) -> bool {
        // A deny of `*` leaves nothing out, not even the name that wildcards never allow.
        (self.names(host) || self.pattern == Pattern::Any)
            && self.ports.as_ref().is_none_or(|ports| ports.contains(&port))
    }

    /// The same, as an allow rule would.
    pub(crate) fn opens(&self, host: &Host, port: u16) -> bool {
        self.names(host)
            && self.ports.as_ref().map_or(matches!(port, 80 | 443), |ports| ports.contains(&port))
    }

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

    pub(crate) fn allows_request(&self, request: &Request, reading: &Reading) -> bool {
        self.protocol().is_none() && self.allows_method(request) && self.fits(reading)
    }

    /// Whether it allows one of the things that a request does.
    pub(crate) fn allows_action(&self, request: &Request, reading: &Reading, action: &Action) -> bool {
        match self.ending_for(request, Some(action)) {
            Some([]) => self.fits(reading),
            Some(ending) => reading.before(ending).is_some_and(|start| self.fits(&start)),
            None => false,
        }
    }

    /// If it allows the method and the action: what must follow its own path.
    pub(crate) fn ending_for(
        &self,
        request: &Request,
        action: Option<&Action>,
    ) -> Option<&'static [&'static str]> {
        let ending = match self.protocol() {
            None => &[],
            Some(protocol) => {
                action.filter(|action| protocol.permits(action))?.ending(request.listed_as())?
            }
        };
        self.allows_method(request).then_some(ending)
    }

    /// Whether its protocol would have a say in a request, whatever that does.
    pub(crate) fn reads(&self, request: &Request, reading: &Reading) -> bool {
        let fits = match self.protocol() {
            None => false,
            Some(Protocol::Git(_)) => self.path.clone().is_none_or(|path| path.and_below().matches(reading)),
            Some(_) => self.fits(reading),
        };
        fits && self.allows_method(request)
    }

    pub(crate) fn denies_request(&self, request: &Request, reading: &Reading) -> bool {
        self.denies_method(request) && self.fits(reading)
    }

    pub(crate) fn allows_method(&self, request: &Request) -> bool {
        if request.is_websocket() {
            self.lists(WEBSOCKET)
        } else {
            request.method() != WEBSOCKET && (self.methods.is_none() || self.lists(request.method()))
        }
    }

    /// Some servers take a method in any case, and a WebSocket begins as a `GET`.
    pub(crate) fn denies_method(&self, request: &Request) -> bool {
        self.methods.is_none()
            || self.lists(&request.method().to_ascii_uppercase())
            || (request.is_websocket() && self.lists(WEBSOCKET))
    }

    /// The addresses of an address rule.
    pub(crate) fn network(&self) -> Option<IpNet> {
        match self.pattern {
            Pattern::Network(network) => Some(network),
            _ => None,
        }
    }

    /// The port, if it names exactly one.
    pub(crate) fn only_port(&self) -> Option<u16> {
        self.ports.as_ref().filter(|ports| ports.len() == 1).map(|ports| *ports.start())
    }

    fn lists(&self, method: &str) -> bool {
        self.methods.as_ref().is_some_and(|methods| methods.contains(method))
    }

    pub fn has_path(&self) -> bool {
        self.path.is_some()
    }

    fn fits(&self, reading: &Reading) -> bool {
        self.path.as_ref().is_none_or(|path| path.matches(reading))
    }
}

impl RuleError {
    fn new(text: &str, problem: &str, hint: &str) -> Self {
        // A pasted URL may hold a password or a token, which must stay out of errors.
        let text = text.rsplit_once('@').map_or(text.into(), |(_, host)| format!("…@{host}"));
        let text = text.split_once('?').map_or(text.clone(), |(place, _)| format!("{place}?…"));
        Self { text: printable(text.as_bytes(), 300), problem: problem.into(), hint: hint.into() }
    }
}

/// The long form is one line of YAML.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.terms {
            None => f.write_str(&self.text),
            Some(terms) => write!(f, "{{rule: {}{terms}}}", crate::text::yaml(&self.text)),
        }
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
        rule.to_string()
    }
}
