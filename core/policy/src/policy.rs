//! `decide()`, and the values that prove it was asked.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::path::Reading;
use crate::rules::Matching;
use crate::{
    Action, Denial, Excess, Host, Name, Protocol, Reason, Request, Rule, Rules, SecretHost, compare, special,
};

/// What a sandbox may reach. The default allows nothing.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Policy {
    pub allow: Rules,
    pub deny: Rules,
    /// The machine-wide policy's denies, which no sandbox can revoke.
    pub machine_deny: Rules,
    /// Addresses to dial for a name, private or not. They allow nothing.
    pub resolve: BTreeMap<Name, Vec<IpAddr>>,
    /// The hosts that the user's own package clients use, which may have private addresses.
    pub mirrors: Rules,
    /// Whether TLS is terminated even where no rule or secret needs that.
    pub inspect: bool,
    /// The most that the machine-wide policy lets it allow.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ceiling: Option<Box<Policy>>,
    /// The executable that it was narrowed to.
    #[serde(skip)]
    pub program: Option<Arc<str>>,
}

/// What is to be sent to a host.
#[derive(Clone, Copy, Debug)]
pub enum Traffic<'a> {
    /// Nothing yet: the host may be dialled if anything could be sent to it.
    Dial,
    /// Bytes that the gateway does not read.
    Opaque,
    Request(&'a Request),
}

/// Whether a connection's requests are read.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Scrutiny {
    Never,
    /// If it turns out to be HTTP. No rule depends on it.
    IfHttp,
    Always,
}

/// Proof that the rules allow some traffic to a host and port. Only [`Policy::decide`] makes one.
#[derive(Clone, Debug)]
pub struct Permit {
    host: Host,
    port: u16,
    rule: Rule,
    budgets: Vec<Rule>,
    program: Option<Arc<str>>,
}

/// Addresses that passed the guard. Only [`Policy::route`] makes one, and nothing else is dialled.
#[derive(Clone, Debug)]
pub struct Route(Vec<SocketAddr>);

impl Policy {
    /// The one decision. A deny always wins.
    pub fn decide(&self, host: &Host, port: u16, traffic: Traffic<'_>) -> Result<Permit, Denial> {
        let denying = self.denying(host, port);
        if let Some(rule) = denying.iter().find_map(Matching::whole) {
            return Err(self.denial_by(rule, host, port));
        }
        let allowing = self.allowing(host, port)?;
        let whole_host = allowing.whole();
        let denial = |reason| Denial::new(reason, host, port);
        let mut budgets = Vec::new();
        let rule = match (traffic, whole_host, denying.iter().find_map(Matching::first)) {
            (Traffic::Dial, ..) => {
                whole_host.or(allowing.first()).ok_or_else(|| denial(Reason::NoMatchingRule))?
            }
            (Traffic::Request(request), ..) if request.method().eq_ignore_ascii_case("CONNECT") => {
                return Err(denial(Reason::UnsupportedProtocol).because("CONNECT"));
            }
            (_, Some(rule), None) => rule,
            (Traffic::Opaque, _, Some(rule)) => {
                let why = format!("`{rule}` needs its requests read, and it is not HTTP");
                return Err(self.denial_by(rule, host, port).because(why));
            }
            (Traffic::Opaque, None, None) => {
                return Err(denial(Reason::NoMatchingRule).because("only HTTP requests are allowed there"));
            }
            (Traffic::Request(request), ..) => self
                .request_rule(request, &allowing, &denying, (host, port), &mut budgets)
                .map_err(|denial| denial.of(request))?,
        };
        Ok(Permit {
            host: host.clone(),
            port,
            rule: rule.clone(),
            budgets: budgets.into_iter().cloned().collect(),
            program: self.program.clone(),
        })
    }

    /// The programs that the rules for a host and port name.
    pub fn programs_at(&self, host: &Host, port: u16) -> Vec<String> {
        let named = self.allow.iter().filter_map(|rule| rule.programs().filter(|_| rule.opens(host, port)));
        named.flatten().cloned().collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// Makes it the policy of the executable at `path`, to which these `names` lead. Until then no rule that
    /// names programs allows anything.
    pub fn narrow_to_program(&mut self, path: &str, names: &[String]) {
        self.allow.narrow_to_program(names);
        self.program = Some(path.into());
    }

    /// One rule's protocol for each in which a request must be read before it can be decided.
    pub fn protocols(&self, host: &Host, port: u16, request: &Request) -> Vec<Protocol> {
        let mut protocols: Vec<_> =
            self.reading(host, port, request).iter().filter_map(|rule| rule.protocol()).collect();
        let mut kinds = HashSet::new();
        protocols.retain(|protocol| kinds.insert(std::mem::discriminant(*protocol)));
        protocols.into_iter().cloned().collect()
    }

    /// Whether a list of tools that answers this request may show one.
    pub fn offers_tool(&self, Permit { host, port, .. }: &Permit, request: &Request, tool: &str) -> bool {
        let call = Action::McpTool(tool.into());
        self.reading(host, *port, request)
            .iter()
            .filter_map(|rule| rule.protocol())
            .any(|mcp| mcp.permits(&call))
    }

    /// The rules of a permitted host, if every one has a limit; or else none.
    pub fn only_limited_rules(&self, Permit { host, port, .. }: &Permit) -> Vec<&Rule> {
        let allowing = self.allowing(host, *port).ok();
        allowing
            .and_then(|rules| rules.all().map(|rule| rule.limit().map(|_| rule)).collect())
            .unwrap_or_default()
    }

    /// Whether requests to a permitted host are read.
    pub fn scrutiny(&self, Permit { host, port, .. }: &Permit) -> Scrutiny {
        let has_request_rule = self.allow.opening(host, *port).has_request_rule();
        if *port == 80 || (self.inspect && *port == 443) || self.decide(host, *port, Traffic::Opaque).is_err()
        {
            Scrutiny::Always
        } else if self.inspect || has_request_rule {
            Scrutiny::IfHttp
        } else {
            Scrutiny::Never
        }
    }

    /// The first thing that it allows beyond its ceiling. `own` are this machine's addresses.
    pub fn beyond_ceiling(&self, own: &[IpAddr]) -> Option<Excess> {
        compare(self.ceiling.as_ref()?, self, own).into_iter().min_by_key(|excess| !excess.is_certain())
    }

    /// Whether any host's requests are read.
    pub fn reads_requests(&self) -> bool {
        self.inspect || self.allow.iter().chain(self.denies()).any(Rule::is_about_requests)
    }

    /// Whether this port is known to speak HTTP, so that a refusal on it can be explained.
    pub fn expects_http_on(&self, port: u16) -> bool {
        matches!(port, 80 | 443)
            || self
                .allow
                .iter()
                .chain(self.denies())
                .any(|rule| rule.is_about_requests() && rule.only_port() == Some(port))
    }

    /// A rule that denies addresses on this port, if there is one.
    pub fn address_deny(&self, port: u16) -> Option<&Rule> {
        self.denies().find(|rule| {
            rule.network().is_some_and(|network| rule.covers(&Host::Address(network.addr()), port))
        })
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
        self.check_addresses(permit, found.iter().copied())?;
        let fixed = self.fixed_addresses(permit).unwrap_or_default();
        let is_mirror = self.is_mirror(permit);
        let may_dial = |address: &&IpAddr| {
            let public = special::range_of(**address).is_none();
            let ours = own.contains(&special::unwrapped(**address));
            match host {
                Host::Name(_) => {
                    fixed.contains(address)
                        || (public && !ours)
                        || (is_mirror && !special::is_metadata(**address))
                }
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

    /// Whether a route that an earlier policy made still passes.
    pub fn check_route(&self, permit: &Permit, route: &Route) -> Result<(), Denial> {
        self.check_addresses(permit, route.0.iter().map(SocketAddr::ip))
    }

    /// Allows each secret's host that no allow rule speaks of, so that a secret never widens a rule.
    /// Gives the rules that it added.
    pub fn allow_secret_hosts<'a>(&mut self, hosts: impl IntoIterator<Item = &'a SecretHost>) -> Vec<Rule> {
        let unnamed = |host: &&SecretHost| {
            let host = Host::Name(host.name().clone());
            !self.allow.iter().any(|rule| rule.names(&host))
        };
        let added: Vec<_> = hosts.into_iter().filter(unnamed).map(|host| host.rule().clone()).collect();
        self.allow.extend(added.iter().cloned());
        added
    }

    pub(crate) fn lists(&self) -> [&Rules; 4] {
        [&self.allow, &self.machine_deny, &self.deny, &self.mirrors]
    }

    pub(crate) fn denies(&self) -> impl Iterator<Item = &Rule> {
        self.machine_deny.iter().chain(&self.deny)
    }

    pub(crate) fn denying(&self, host: &Host, port: u16) -> [Matching<'_>; 2] {
        [&self.machine_deny, &self.deny].map(|rules| rules.covering(host, port))
    }

    pub(crate) fn is_mirror(&self, Permit { host, port, .. }: &Permit) -> bool {
        self.mirrors.opening(host, *port).first().is_some()
    }

    /// An address deny covers the names that lead to it. A host that is an address has met the rules already.
    fn check_addresses(&self, permit: &Permit, found: impl Iterator<Item = IpAddr>) -> Result<(), Denial> {
        let Permit { host, port, .. } = permit;
        for address in found.filter(|_| matches!(host, Host::Name(_))).map(Host::Address) {
            let denying =
                self.denying(&address, *port).map(|rules| rules.only(|rule| rule.network().is_some()));
            if let Some(rule) = denying.iter().find_map(Matching::first) {
                return Err(self.denial_by(rule, host, *port));
            }
        }
        Ok(())
    }

    fn denial_by(&self, rule: &Rule, host: &Host, port: u16) -> Denial {
        let denial = Denial::by_rule(host, port, rule);
        if self.machine_deny.owns(rule) {
            denial.because(format_args!("{rule}, in the machine-wide policy"))
        } else {
            denial
        }
    }

    /// The allow rules for a host and port, of which there is at least one.
    pub(crate) fn allowing(&self, host: &Host, port: u16) -> Result<Matching<'_>, Denial> {
        let mut rules = self.allow.opening(host, port);
        let reason = if rules.first().is_none() { Reason::NoMatchingRule } else { Reason::PrivateAddress };
        if let Host::Address(address) = host
            && let Some(range) = special::range_of(*address)
        {
            rules = rules.only(|rule| lies_inside(rule, range));
        }
        if rules.first().is_none() { Err(Denial::new(reason, host, port)) } else { Ok(rules) }
    }

    /// The rules whose protocol has a say in a request.
    fn reading(&self, host: &Host, port: u16, request: &Request) -> Vec<&Rule> {
        let (Ok(allowing), Ok(readings)) = (self.allowing(host, port), request.readings(true)) else {
            return Vec::new();
        };
        let of = |reading| allowing.near(reading).filter(move |rule| rule.reads(request, reading));
        readings.iter().flat_map(of).collect()
    }

    /// The rule that allows a request as it is written, if every reading of it passes.
    fn request_rule<'a>(
        &self,
        request: &Request,
        allowing: &Matching<'a>,
        denying: &[Matching<'_>],
        (host, port): (&Host, u16),
        budgets: &mut Vec<&'a Rule>,
    ) -> Result<&'a Rule, Denial> {
        // Another allow rule must never take anything away.
        let takes_any_path =
            |rule: &Rule| !rule.has_path() && rule.allows_request(request, &Reading::default());
        let paths_matter = denying.iter().any(Matching::has_path)
            || ((allowing.has_path() || !request.actions().is_empty())
                && allowing.find(&Reading::default(), takes_any_path).is_none());
        let readings = request
            .readings(paths_matter)
            .map_err(|(reason, why)| Denial::new(reason, host, port).because(why))?;
        for rules in denying {
            let denies = |reading| rules.find(reading, |rule| rule.denies_request(request, reading));
            if let Some(rule) = readings.iter().find_map(denies) {
                return Err(self.denial_by(rule, host, port));
            }
        }
        let (mut first, mut unmatched) = (None, Vec::new());
        for reading in &readings {
            match passing(allowing, request, reading, budgets) {
                Ok(rule) => first = first.or(Some(rule)),
                Err(Some(action)) => {
                    return Err(Denial::new(Reason::ProtocolRule, host, port).because(action));
                }
                Err(None) => unmatched.push(reading),
            }
        }
        first
            .filter(|_| unmatched.is_empty())
            .ok_or_else(|| Denial::unmatched(host, port, request, &unmatched))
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

    pub fn program(&self) -> Option<&str> {
        self.program.as_deref()
    }

    /// The limited rules that the request must be charged to.
    pub fn budgets(&self) -> &[Rule] {
        &self.budgets
    }
}

impl Route {
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.0
    }
}

/// A rule that allows one reading of a request, if all that it does passes; else the action that does not.
/// What no unlimited rule allows is charged to each limited one that does.
fn passing<'a, 'r>(
    allowing: &Matching<'a>,
    request: &'r Request,
    reading: &Reading,
    budgets: &mut Vec<&'a Rule>,
) -> Result<&'a Rule, Option<&'r Action>> {
    let (mut first, actions) = (None, request.actions());
    for action in actions.iter().map(Some).chain(actions.is_empty().then_some(None)) {
        let allows = |rule: &Rule| match action {
            Some(action) => rule.allows_action(request, reading, action),
            None => rule.allows_request(request, reading),
        };
        let free = allowing.find(reading, |rule| rule.limit().is_none() && allows(rule));
        let rule = free.or_else(|| allowing.find(reading, allows)).ok_or(action)?;
        for limited in free.is_none().then(|| allowing.near(reading)).into_iter().flatten() {
            if allows(limited) && !budgets.contains(&limited) {
                budgets.push(limited);
            }
        }
        first = first.or(Some(rule));
    }
    first.ok_or(None)
}

fn lies_inside(rule: &Rule, range: IpNet) -> bool {
    rule.network().is_some_and(|network| range.contains(&network))
}
