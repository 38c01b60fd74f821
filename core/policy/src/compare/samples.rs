//! One host, port or method from each class that the rules cannot tell apart.

use std::collections::{BTreeSet, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use ipnet::IpNet;

use crate::request::WEBSOCKET;
use crate::rule::Pattern;
use crate::{Host, Name, Rule, special};

/// A name is matched by the rules that name it, and by the wildcards over the names above it. So the
/// classes are each exact name, one and two labels below each wildcard's parent, and all the rest.
/// `None` if a class has no sample that is short enough to be a name.
pub fn names<'a>(rules: &[&'a Rule], resolved: impl Iterator<Item = &'a Name>) -> Option<Vec<Host>> {
    let (mut exact, mut parents) = (resolved.map(Name::as_str).collect::<Vec<_>>(), Vec::new());
    for rule in rules {
        match &rule.pattern {
            Pattern::Exact(name) => exact.push(name.as_str()),
            Pattern::OneBelow(parent) | Pattern::AnyBelow(parent) => parents.push(parent.as_str()),
            Pattern::Any | Pattern::Network(_) => {}
        }
    }
    let labels: HashSet<_> = exact.iter().chain(&parents).flat_map(|name| name.split('.')).collect();
    let label = unused(|word| labels.contains(word));
    let below =
        parents.iter().flat_map(|parent| [format!("{label}.{parent}"), format!("{label}.{label}.{parent}")]);
    let rest = [format!("{label}.example"), format!("{label}.{label}")];
    let (mut seen, mut hosts) = (HashSet::new(), Vec::new());
    for text in exact.iter().map(|name| name.to_string()).chain(below).chain(rest) {
        match text.parse() {
            Ok(name) if seen.insert(text) => hosts.push(Host::Name(name)),
            Err(_) if label.len() > 1 => return None,
            // No label is shorter, so the class is empty.
            _ => {}
        }
    }
    Some(hosts)
}

/// The first address of each stretch in which no range begins or ends.
pub fn addresses(rules: &[&Rule], own: &[IpAddr]) -> Vec<IpAddr> {
    let networks = rules.iter().filter_map(|rule| rule.network()).chain(own.iter().copied().map(IpNet::from));
    let (mut v4, mut v6) = (BTreeSet::from([0]), BTreeSet::from([0]));
    for network in networks.chain(special::ranges()) {
        match network {
            IpNet::V4(range) => {
                v4.insert(range.network().to_bits());
                v4.extend(range.broadcast().to_bits().checked_add(1));
            }
            IpNet::V6(range) => {
                v6.insert(range.network().to_bits());
                v6.extend(range.broadcast().to_bits().checked_add(1));
            }
        }
    }
    v6.extend(v4.iter().map(|bits| special::NAT64.network().to_bits() | u128::from(*bits)));
    let v6 = v6.into_iter().map(|bits| Ipv6Addr::from_bits(bits).to_canonical());
    v4.into_iter().map(|bits| Ipv4Addr::from_bits(bits).into()).chain(v6).collect()
}

/// The same for ports, with the usual two first.
pub fn ports(ranges: impl IntoIterator<Item = RangeInclusive<u16>>) -> Vec<u16> {
    let edges = |range: RangeInclusive<u16>| [Some(*range.start()), range.end().checked_add(1)];
    let others: BTreeSet<_> = ranges.into_iter().flat_map(edges).flatten().chain([1, 81, 444]).collect();
    [443, 80].into_iter().chain(others.into_iter().filter(|port| !matches!(port, 80 | 443))).collect()
}

/// Each method that a rule lists or its protocol uses, and one that none does. One in lower case is allowed only where
/// that last one is, and denied only where its capitals are, so it shows nothing more.
pub fn methods<'a>(rules: impl Iterator<Item = &'a Rule>) -> Vec<String> {
    let mut listed = BTreeSet::new();
    for rule in rules {
        listed.extend(rule.methods.iter().flatten().map(String::as_str));
        listed.extend(rule.protocol().iter().flat_map(|_| ["GET", "POST", "DELETE"]));
    }
    let usual = ["GET", "POST", "PUT", "DELETE", "PATCH", "HEAD", "OPTIONS"].map(String::from);
    let made_up = (1..).map(|length| "X".repeat(length));
    let other = usual.into_iter().chain(made_up).find(|method| !listed.contains(&**method));
    let mut methods: Vec<_> = listed.into_iter().map(String::from).chain(other).collect();
    // Under a request rule, the others never pass.
    methods.retain(|method| !["CONNECT", "TRACE", "TRACK"].contains(&&**method));
    methods.sort_by_key(|method| (method != "GET", method == WEBSOCKET));
    methods
}

/// A short word that is not taken.
pub fn unused(is_taken: impl Fn(&str) -> bool) -> String {
    let letters = ('x'..='z').chain('a'..='w').map(String::from);
    letters
        .chain((1u64..).map(|number| format!("x{number}")))
        .find(|word| !is_taken(word))
        .unwrap_or_default()
}
