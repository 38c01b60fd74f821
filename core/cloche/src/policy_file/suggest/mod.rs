//! From a decision log to the narrowest readable policy that covers it.

mod log;
mod patterns;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use cloche_policy::{Host, Rule};

use self::log::{Place, Seen};
use self::patterns::Uses;
use crate::{Result, invalid};

/// The size of the largest policy file.
const POLICY_LIMIT: usize = 1 << 20;

/// A policy made from a decision log.
#[derive(Clone, Debug, serde::Serialize, schemars::JsonSchema)]
#[non_exhaustive]
pub struct Suggestion {
    /// The policy file, as YAML.
    pub policy: String,
    /// Why it may be wider or narrower than it should be.
    pub notes: Vec<String>,
}

/// A rule, and what a reader should know of it.
struct Line {
    rule: String,
    remarks: Vec<String>,
}

/// Covers what a log shows as allowed. What no rule allowed is there as comments, or as rules if
/// `allow_denied`. The guest chose all that is in a log, so read the result before you use it.
pub fn suggest(log: impl AsRef<Path>, allow_denied: bool) -> Result<Suggestion> {
    let log::Log { allowed, denied, secrets, mut notes } = log::read(log.as_ref(), allow_denied)?;
    let mut policy =
        String::from(if allowed.is_empty() { "network:\n  allow: []\n" } else { "network:\n  allow:\n" });
    policy += &listed(&allowed, "    - ");
    if !denied.is_empty() {
        policy += "    # These were denied, or not reached:\n";
        policy += &listed(&denied, "    # - ");
    }
    if !secrets.is_empty() {
        policy += "secrets: # a log does not show their `from` and `in`\n";
    }
    for (name, hosts) in secrets {
        policy += &format!("  {}: {{ hosts: {} }}\n", serde_json::json!(name), serde_json::json!(hosts));
    }
    if allowed.iter().any(|((_, port), seen)| *port == 443 && seen.is_opaque) {
        notes.push(
            "some HTTPS was not read, so its hosts are allowed whole; run with `--inspect` to narrow them"
                .into(),
        );
    }
    if policy.len() > POLICY_LIMIT {
        return Err(invalid(
            "the log needs a policy of more than 1 MiB",
            "give the log of one job, or a part of it",
        ));
    }
    Ok(Suggestion { policy, notes })
}

fn listed(places: &BTreeMap<Place, Seen>, bullet: &str) -> String {
    let text = |Line { rule, remarks }| {
        let comment = if remarks.is_empty() { String::new() } else { format!(" # {}", remarks.join("; ")) };
        // JSON's strings are YAML's too.
        format!("{bullet}{}{comment}\n", serde_json::json!(rule))
    };
    places.iter().flat_map(|(place, seen)| lines(place, seen)).map(text).collect()
}

fn lines((host, port): &Place, seen: &Seen) -> Vec<Line> {
    let place = format!("{host}:{port}");
    let whole = |why: &str| {
        let uses = Uses { secrets: seen.secrets.clone(), ..Uses::default() };
        vec![Line {
            rule: place.clone(),
            remarks: remarks(true, &uses, Some(format!("all traffic, as {why}"))),
        }]
    };
    if seen.is_opaque {
        return whole("it was not read");
    } else if let Some(why) = &seen.unvouched {
        return whole(why);
    } else if seen.paths.is_empty() && seen.was_never_reached {
        return whole("the dial failed before any was sent");
    } else if seen.paths.is_empty() {
        let rule = format!("HEAD {place}{}", if takes_paths(host) { "/" } else { "" });
        return vec![Line { rule, remarks: vec!["it was dialled, and sent nothing".into()] }];
    }
    let mut by_path: BTreeMap<String, (Vec<&str>, Uses)> = BTreeMap::new();
    for (method, paths) in &seen.paths {
        for (path, uses) in patterns::readable(paths) {
            // Reads stay apart from writes, so that a mark is true of all of its line.
            let key = format!("{path} {}{}", u8::from(is_write(method)), u8::from(!uses.secrets.is_empty()));
            let (methods, all) = by_path.entry(key).or_default();
            methods.push(method);
            all.absorb(uses);
        }
    }
    let line = |(key, (methods, uses)): (String, (Vec<&str>, Uses))| {
        let path = key.split(' ').next().unwrap_or_default();
        let widened = path.contains('*').then(|| format!("widened from {} paths", uses.paths));
        let widened = widened.or(path.is_empty().then(|| "any path".into()));
        let remarks = remarks(methods.iter().any(|method| is_write(method)), &uses, widened);
        Line { rule: format!("{} {place}{path}", methods.join(",")), remarks }
    };
    let lines: Vec<_> = by_path.into_iter().map(line).collect();
    match lines.iter().all(|line| line.rule.parse().and_then(Rule::into_allow).is_ok()) {
        true => lines,
        false => whole("no rule can name one of its requests"),
    }
}

fn remarks(is_write: bool, uses: &Uses, more: Option<String>) -> Vec<String> {
    let names = |secrets: &BTreeSet<String>| Vec::from_iter(secrets.iter().cloned()).join(", ");
    let secret = (!uses.secrets.is_empty()).then(|| format!("SECRET {}", names(&uses.secrets)));
    is_write.then(|| "WRITE".into()).into_iter().chain(secret).chain(more).collect()
}

fn is_write(method: &str) -> bool {
    !["GET", "HEAD", "OPTIONS"].contains(&method)
}

fn takes_paths(host: &str) -> bool {
    matches!(host.parse(), Ok(Host::Name(_)))
}
