//! From a rule's text to a rule. What could be read in two ways is refused.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::str::FromStr;

use ipnet::IpNet;

use super::{Pattern, Rule, RuleError};
use crate::path::PathPattern;
use crate::request::WEBSOCKET;
use crate::{HostError, Name, printable};

const USUAL_METHODS: [&str; 8] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", WEBSOCKET];

impl FromStr for Rule {
    type Err = RuleError;

    fn from_str(text: &str) -> Result<Self, RuleError> {
        parse(text.trim()).map_err(|(problem, hint)| RuleError::new(text.trim(), &problem, &hint))
    }
}

fn parse(text: &str) -> Result<Rule, Problem> {
    if text.is_empty() {
        return Err(problem("is an empty rule", "name a host, such as `example.com`"));
    }
    if !text.is_ascii() && printable(text.as_bytes(), usize::MAX) != text || text.contains(char::is_control) {
        return Err(problem("has an invisible character", "type the rule again"));
    }
    let (methods, place) = match text.rsplit_once(' ') {
        Some((methods, place)) => (Some(parse_methods(methods)?), place),
        None => (None, text),
    };
    let (place, scheme_port) = strip_scheme(place)?;
    let (authority, path) = split_path(place);
    if authority.contains('@') {
        return Err(problem(
            "holds a user name or password",
            "name only the host; credentials go in a secret",
        ));
    }
    if place.contains(['?', '#']) {
        return Err(problem(
            "has a query or a fragment, which rules do not match",
            "end it before the `?` or `#`",
        ));
    }
    let (host, ports) = split_ports(authority)?;
    let pattern = parse_pattern(host)?;
    let ports = ports.map(parse_ports).transpose()?.or(scheme_port.map(|port| port..=port));
    let path = path.filter(|path| *path != "/" || scheme_port.is_none());
    if path.is_some() && matches!(pattern, Pattern::Network(_)) {
        let hint = "give the address a name with `--resolve`, and write the rule for that name";
        return Err(problem("has a path, which an address does not take", hint));
    }
    let path = path.map(PathPattern::parse).transpose().map_err(|(why, hint)| problem(why, hint))?;
    Ok(Rule { text: text.into(), methods, pattern, ports, path, terms: None })
}

type Problem = (String, String);

fn problem(problem: impl Into<String>, hint: impl Into<String>) -> Problem {
    (problem.into(), hint.into())
}

fn parse_methods(text: &str) -> Result<BTreeSet<String>, Problem> {
    let parse = |method: &str| {
        if method.is_empty() || !method.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'-') {
            let hint = "a rule has one host, after methods in capitals: `GET,HEAD api.example.com/v1/**`";
            return Err(problem("has something other than methods before its space", hint));
        }
        // A misspelt method in a deny rule would deny nothing.
        let is_near = |usual: &&str| method.len() < 16 && strsim::damerau_levenshtein(usual, method) == 1;
        match USUAL_METHODS.into_iter().find(is_near) {
            Some(usual) => {
                Err(problem(format!("has the unknown method {method}"), format!("write `{usual}`")))
            }
            None if ["ANY", "ALL"].contains(&method) => {
                Err(problem(format!("has the unknown method {method}"), "for every method, name none"))
            }
            None => Ok(method.to_owned()),
        }
    };
    text.split(',').map(str::trim).map(parse).collect()
}

/// What follows a pasted URL's scheme, and the port that the scheme stands for.
fn strip_scheme(text: &str) -> Result<(&str, Option<u16>), Problem> {
    let Some((scheme, rest)) = text.split_once("://").filter(|(scheme, _)| !scheme.contains('/')) else {
        return Ok((text, None));
    };
    match scheme.to_ascii_lowercase().as_str() {
        "https" | "wss" => Ok((rest, Some(443))),
        "http" | "ws" => Ok((rest, Some(80))),
        _ => Err(problem("has a scheme with no known port", "write `HOST:PORT`")),
    }
}

/// The first slash after an address begins its prefix length.
fn split_path(place: &str) -> (&str, Option<&str>) {
    let mut slashes = place.match_indices('/').map(|(at, _)| at);
    let start = slashes.next().and_then(|first| {
        let (host, rest) =
            (place[..first].trim_start_matches('[').trim_end_matches(']'), &place[first + 1..]);
        let is_prefix = host.parse::<IpAddr>().is_ok() && rest.starts_with(|c: char| c.is_ascii_digit());
        if is_prefix { slashes.next() } else { Some(first) }
    });
    start.map_or((place, None), |start| (&place[..start], Some(&place[start..])))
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
