//! A list of rules with an index, so that a decision costs the same however long the list is.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::ops::{Deref, DerefMut, RangeInclusive};
use std::sync::{Arc, OnceLock};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::path::{PathTree, Reading};
use crate::rule::Pattern;
use crate::{Host, Rule, special};

/// Rules in their order. The index is made when it is first needed, and again after a change.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(transparent)]
pub struct Rules {
    list: Vec<Rule>,
    /// Until the program is known, a rule that names some matches nothing.
    #[serde(skip)]
    knows_program: bool,
    #[serde(skip)]
    index: OnceLock<Arc<Index>>,
}

/// Those of a list's rules that are about one host and port.
pub(crate) struct Matching<'a> {
    list: &'a [Rule],
    groups: Vec<&'a Group>,
}

/// It only narrows the search: a rule's own methods say whether it matches.
#[derive(Default)]
struct Index {
    any: Place,
    exact: HashMap<Box<str>, Place>,
    one_below: HashMap<Box<str>, Place>,
    any_below: HashMap<Box<str>, Place>,
    networks: HashMap<IpNet, Place>,
    prefix_lengths: BTreeSet<u8>,
}

/// The rules of one host pattern.
#[derive(Default)]
struct Place {
    by_port: BTreeMap<u16, Group>,
    by_range: BTreeMap<Option<(u16, u16)>, Group>,
}

/// The rules of one host pattern and one set of ports, by their positions in the list.
#[derive(Default)]
struct Group {
    members: Vec<usize>,
    /// The first that is not about requests.
    whole: Option<usize>,
    has_request_rule: bool,
    has_path: bool,
    paths: PathTree,
}

impl Rules {
    /// As allow rules.
    pub(crate) fn opening(&self, host: &Host, port: u16) -> Matching<'_> {
        self.matching(host, port).only(|rule| rule.opens(host, port))
    }

    /// As deny rules.
    pub(crate) fn covering(&self, host: &Host, port: u16) -> Matching<'_> {
        self.matching(host, port).only(|rule| rule.covers(host, port))
    }

    /// Keeps those for a program of these names, and those for any.
    pub(crate) fn narrow_to_program(&mut self, names: &[String]) {
        self.retain(|rule| rule.programs().is_none_or(|paths| names.iter().any(|name| paths.contains(name))));
        self.knows_program = true;
    }

    /// The ports that the rules for a host name.
    pub(crate) fn ports_of(&self, host: &Host) -> Vec<RangeInclusive<u16>> {
        let mut ports = Vec::new();
        self.index().visit(host, |place| {
            ports.extend(place.by_port.keys().map(|port| *port..=*port));
            ports.extend(place.by_range.keys().flatten().map(|(first, last)| *first..=*last));
        });
        ports
    }

    /// Whether this is one of its own, and not only equal to one.
    pub(crate) fn owns(&self, rule: &Rule) -> bool {
        self.list.as_ptr_range().contains(&std::ptr::from_ref(rule))
    }

    fn matching(&self, host: &Host, port: u16) -> Matching<'_> {
        let mut groups = Vec::new();
        if !self.list.is_empty() {
            self.index().visit(host, |place| {
                groups.extend(place.by_port.get(&port).into_iter().chain(place.by_range.values()));
            });
        }
        Matching { list: &self.list, groups }
    }

    fn index(&self) -> &Index {
        self.index.get_or_init(|| {
            let mut index = Index::default();
            let rules = self.list.iter().enumerate();
            rules
                .filter(|(_, rule)| self.knows_program || rule.programs().is_none())
                .for_each(|(position, rule)| index.add(position, rule));
            index.into()
        })
    }
}

impl<'a> Matching<'a> {
    /// Keeps the rules that pass a test of their host pattern and ports.
    pub fn only(mut self, passes: impl Fn(&Rule) -> bool) -> Self {
        self.groups.retain(|group| passes(&self.list[group.members[0]]));
        self
    }

    pub fn first(&self) -> Option<&'a Rule> {
        self.best(self.groups.iter().map(|group| group.members[0]))
    }

    /// The first that is not about requests.
    pub fn whole(&self) -> Option<&'a Rule> {
        self.best(self.groups.iter().filter_map(|group| group.whole))
    }

    /// The first that passes `fits`, of those whose path may match.
    pub fn find(&self, reading: &Reading, fits: impl Fn(&Rule) -> bool) -> Option<&'a Rule> {
        self.best(self.positions_near(reading).filter(|position| fits(&self.list[*position])))
    }

    /// Those whose path may match, in no order.
    pub fn near(&self, reading: &Reading) -> impl Iterator<Item = &'a Rule> {
        self.positions_near(reading).map(|position| &self.list[position])
    }

    pub fn all(&self) -> impl Iterator<Item = &'a Rule> {
        self.groups.iter().flat_map(|group| &group.members).map(|position| &self.list[*position])
    }

    pub fn has_request_rule(&self) -> bool {
        self.groups.iter().any(|group| group.has_request_rule)
    }

    pub fn has_path(&self) -> bool {
        self.groups.iter().any(|group| group.has_path)
    }

    /// It is the same for two of one list only if they hold the same rules.
    pub fn signature(&self) -> Vec<usize> {
        self.groups.iter().map(|group| group.members[0]).collect()
    }

    fn positions_near(&self, reading: &Reading) -> impl Iterator<Item = usize> {
        self.groups.iter().flat_map(|group| group.paths.near(reading))
    }

    /// The narrowest address rule comes first: it is the one that can vouch for one of this
    /// machine's own addresses.
    fn best(&self, positions: impl Iterator<Item = usize>) -> Option<&'a Rule> {
        let narrowness = |position: usize| self.list[position].network().map(|network| network.prefix_len());
        positions.min_by_key(|position| (Reverse(narrowness(*position)), *position)).map(|at| &self.list[at])
    }
}

impl Index {
    fn add(&mut self, position: usize, rule: &Rule) {
        let place = match &rule.pattern {
            Pattern::Any => &mut self.any,
            Pattern::Exact(name) => self.exact.entry(name.as_str().into()).or_default(),
            Pattern::OneBelow(parent) => self.one_below.entry(parent.as_str().into()).or_default(),
            Pattern::AnyBelow(parent) => self.any_below.entry(parent.as_str().into()).or_default(),
            Pattern::Network(network) => {
                self.prefix_lengths.insert(network.prefix_len());
                self.networks.entry(*network).or_default()
            }
        };
        let group = match rule.only_port() {
            Some(port) => place.by_port.entry(port).or_default(),
            None => place.by_range.entry(rule.ports.clone().map(RangeInclusive::into_inner)).or_default(),
        };
        group.members.push(position);
        group.whole = group.whole.or((!rule.is_about_requests()).then_some(position));
        group.has_request_rule |= rule.is_about_requests();
        group.has_path |= rule.has_path();
        group.paths.add(rule.path.as_ref(), position);
    }

    /// Visits each place whose pattern may match.
    fn visit<'a>(&'a self, host: &Host, mut visit: impl FnMut(&'a Place)) {
        visit(&self.any);
        match host {
            Host::Name(name) => {
                let name = name.as_str();
                let parents = || name.match_indices('.').map(|(dot, _)| &name[dot + 1..]);
                let one_below = parents().next().and_then(|parent| self.one_below.get(parent));
                let any_below = parents().filter_map(|parent| self.any_below.get(parent));
                self.exact.get(name).into_iter().chain(one_below).chain(any_below).for_each(visit);
            }
            Host::Address(address) => {
                let unwrapped = Some(special::unwrapped(*address)).filter(|inner| inner != address);
                let around = |address: IpAddr| {
                    self.prefix_lengths.iter().filter_map(move |length| IpNet::new(address, *length).ok())
                };
                let networks = std::iter::once(*address).chain(unwrapped).flat_map(around);
                networks.filter_map(|network| self.networks.get(&network.trunc())).for_each(visit);
            }
        }
    }
}

impl Deref for Rules {
    type Target = Vec<Rule>;

    fn deref(&self) -> &Vec<Rule> {
        &self.list
    }
}

impl DerefMut for Rules {
    fn deref_mut(&mut self) -> &mut Vec<Rule> {
        self.index.take();
        &mut self.list
    }
}

impl From<Vec<Rule>> for Rules {
    fn from(list: Vec<Rule>) -> Self {
        Self { list, ..Self::default() }
    }
}

impl FromIterator<Rule> for Rules {
    fn from_iter<I: IntoIterator<Item = Rule>>(rules: I) -> Self {
        Vec::from_iter(rules).into()
    }
}

impl<'a> IntoIterator for &'a Rules {
    type Item = &'a Rule;
    type IntoIter = std::slice::Iter<'a, Rule>;

    fn into_iter(self) -> Self::IntoIter {
        self.list.iter()
    }
}

impl std::fmt::Debug for Rules {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.list.iter().map(Rule::to_string)).finish()
    }
}
