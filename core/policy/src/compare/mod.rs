//! `compare()`: whether one policy allows anything that another does not.
//!
//! Hosts, ports, methods and actions fall into finitely many classes, and one of each is tried. Paths are
//! searched. Every example is confirmed by `decide()` before it is given.

mod excess;
mod limits;
mod paths;
mod programs;
mod requests;
mod samples;
mod shadows;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::ops::RangeInclusive;

pub use excess::{Example, Excess, Proviso};
pub use shadows::Shadow;

use crate::{Host, Permit, Policy, Request, Rule, Scrutiny, Traffic};

/// Of a whole comparison: a second or two.
const STEP_LIMIT: usize = 30 << 20;
/// What trying one host and port counts as.
const PLACE_STEPS: usize = 4;
const TOO_MUCH_WORK: Proviso = Proviso::Undecided("the rules overlap in too many ways");

struct Comparison<'a> {
    old: &'a Policy,
    new: &'a Policy,
    own: &'a [IpAddr],
    addresses: &'a [IpAddr],
    /// Whether the old policy denies an address that the new one may not.
    lifts_an_address: bool,
    /// Those of the address denies, which hold for every name that may lead there.
    denied_ports: HashSet<RangeInclusive<u16>>,
    /// The plainest for each new rule, by where that is in memory, which is the list's order.
    found: BTreeMap<*const Rule, Excess>,
    /// The sets of rules whose requests have been compared.
    searched: HashSet<Vec<Vec<usize>>>,
    /// By port, and by whether each policy has the host as a mirror.
    leads: HashMap<(u16, bool, bool), Option<IpAddr>>,
    steps: usize,
}

/// A host and port that the new policy reaches.
#[derive(Clone, Copy)]
struct Place<'a> {
    permit: &'a Permit,
    /// `None` where the old policy allows nothing.
    old: Option<&'a Policy>,
    proviso: Proviso,
}

/// An example for each rule of `new` that allows something that `old` does not. With none, it is
/// proved that `new` allows nothing more. `own` are this machine's addresses.
pub fn compare(old: &Policy, new: &Policy, own: &[IpAddr]) -> Vec<Excess> {
    let names_programs = new.allow.iter().chain(&old.allow).any(|rule| rule.programs().is_some());
    if names_programs { programs::compare(old, new, own) } else { compare_for_one_program(old, new, own) }
}

fn compare_for_one_program(old: &Policy, new: &Policy, own: &[IpAddr]) -> Vec<Excess> {
    let mut found = compare_rules(old, new, own);
    found.extend(limits::compare(old, new, own, &found));
    found
}

/// As if no rule had a limit.
fn compare_rules(old: &Policy, new: &Policy, own: &[IpAddr]) -> Vec<Excess> {
    let Some(first) = new.allow.first() else { return Vec::new() };
    let rules: Vec<_> = [new, old].into_iter().flat_map(Policy::lists).flatten().collect();
    let addresses = samples::addresses(&rules, own);
    let kept: HashSet<_> = new.denies().map(Rule::meaning).collect();
    let lifts_an_address =
        old.denies().any(|rule| rule.network().is_some() && !kept.contains(&rule.meaning()));
    let (found, searched, leads, steps) = Default::default();
    let of_addresses = old.denies().chain(new.denies()).filter(|rule| rule.network().is_some());
    let denied_ports = of_addresses.filter_map(|rule| rule.ports.clone()).collect();
    let mut comparison = Comparison {
        old,
        new,
        own,
        addresses: &addresses,
        lifts_an_address,
        denied_ports,
        found,
        searched,
        leads,
        steps,
    };

    let undecided = |host: Host, proviso| {
        let rule = new.allow.iter().find(|rule| rule.names(&host)).unwrap_or(first).clone();
        Excess { rule, example: Example { host, port: 443, request: None }, proviso }
    };
    let Some(names) = samples::names(&rules, new.resolve.keys().chain(old.resolve.keys())) else {
        return vec![undecided(
            Host::Address(addresses[0]),
            Proviso::Undecided("a wildcard's name is too long"),
        )];
    };
    let mut hosts = names.into_iter().chain(addresses.iter().copied().map(Host::Address));
    let unfinished = hosts.find(|host| !comparison.try_host(host)).map(|host| undecided(host, TOO_MUCH_WORK));
    comparison.found.into_values().chain(unfinished).collect()
}

impl Comparison<'_> {
    /// Whether it got to the end.
    fn try_host(&mut self, host: &Host) -> bool {
        let lists = [self.new, self.old].into_iter().flat_map(Policy::lists);
        let denied = matches!(host, Host::Name(_)).then_some(&self.denied_ports).into_iter().flatten();
        for port in samples::ports(lists.flat_map(|rules| rules.ports_of(host)).chain(denied.cloned())) {
            self.steps += PLACE_STEPS;
            self.try_port(host, port);
            if self.steps > STEP_LIMIT {
                return false;
            }
        }
        true
    }

    fn try_port(&mut self, host: &Host, port: u16) {
        let Some((permit, fixed)) = self.way(self.new, host, port) else { return };
        let old_way = self.way(self.old, host, port);
        let old = old_way.as_ref().map(|_| self.old);
        self.try_traffic(Place { permit: &permit, old, proviso: Proviso::None });
        let Some((old_permit, old_fixed)) = old_way else { return };

        // At an address that the old policy did not dial, all that the new one allows is more.
        let elsewhere = match (fixed, old_fixed) {
            (Some(fixed), old_fixed) => {
                let old_fixed = old_fixed.unwrap_or_default();
                fixed.into_iter().find(|address| !old_fixed.contains(address)).map(Proviso::DialledAt)
            }
            (None, Some(_)) => Some(Proviso::LookedUp),
            (None, None) => self.new_lead(&permit, &old_permit).map(Proviso::IfLeadsTo),
        };
        if let Some(proviso) = elsewhere {
            self.try_traffic(Place { permit: &permit, old: None, proviso });
        }
        if self.old.inspect && port == 443 && self.new.scrutiny(&permit) != Scrutiny::Always {
            self.note_whole_host(Place { permit: &permit, old, proviso: Proviso::Unread }, None);
        }
    }

    /// As the gateway finds it: the permit, and the addresses if they need no look-up.
    fn way(&self, policy: &Policy, host: &Host, port: u16) -> Option<(Permit, Option<Vec<IpAddr>>)> {
        policy.allow.opening(host, port).first()?;
        let permit = policy.decide(host, port, Traffic::Dial).ok()?;
        let route = policy.fixed_addresses(&permit).map(|fixed| policy.route(&permit, &fixed, self.own));
        let fixed = route.transpose().ok()?.map(|route| route.addresses().iter().map(|at| at.ip()).collect());
        Some((permit, fixed))
    }

    /// An answer to a look-up that only the new policy would dial.
    fn new_lead(&mut self, permit: &Permit, old_permit: &Permit) -> Option<IpAddr> {
        let key = (permit.port(), self.new.is_mirror(permit), self.old.is_mirror(permit));
        if !self.lifts_an_address && (!key.1 || key.2) {
            return None;
        }
        let is_new = |address: &&IpAddr| {
            self.old.route(old_permit, &[**address], self.own).is_err()
                && self.new.route(permit, &[**address], self.own).is_ok()
        };
        *self.leads.entry(key).or_insert_with(|| {
            self.steps += PLACE_STEPS * self.addresses.len();
            // One that people know as private makes the better example.
            let private = [IpAddr::from([10, 0, 0, 1])];
            private.iter().chain(self.addresses).find(is_new).copied()
        })
    }

    fn try_traffic(&mut self, place: Place<'_>) {
        let (host, port) = (place.permit.host(), place.permit.port());
        let is_open = |policy: &Policy| policy.decide(host, port, Traffic::Opaque).is_ok();
        if place.old.is_some_and(is_open) {
            return;
        }
        if self.new.scrutiny(place.permit) != Scrutiny::Always {
            return self.note_whole_host(place, None);
        }
        self.try_requests(place);
        if is_open(self.new) {
            // No request rule lets this one pass.
            self.note_whole_host(place, Some(Request::listed("TRACE", "/")));
        } else if place.old.is_none()
            && let Ok(allowing) = self.new.allowing(host, port)
            && let Some(rule) = allowing.first()
        {
            self.note(rule, place, None, Proviso::OnlyDialled);
        }
    }

    fn note_whole_host(&mut self, place: Place<'_>, request: Option<Request>) {
        let allowing = self.new.allowing(place.permit.host(), place.permit.port());
        if let Some(rule) = allowing.ok().and_then(|allowing| allowing.whole()) {
            self.note(rule, place, request, place.proviso);
        }
    }

    /// Whether this would say more of a rule than is known.
    fn is_news(&self, rule: &Rule, proviso: Proviso) -> bool {
        self.found.get(&std::ptr::from_ref(rule)).is_none_or(|known| proviso < known.proviso)
    }

    fn note(&mut self, rule: &Rule, place: Place<'_>, request: Option<Request>, proviso: Proviso) {
        if self.is_news(rule, proviso) {
            let example = Example { host: place.permit.host().clone(), port: place.permit.port(), request };
            self.found.insert(rule, Excess { rule: rule.clone(), example, proviso });
        }
    }
}
