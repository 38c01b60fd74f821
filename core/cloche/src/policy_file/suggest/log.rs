//! Reads a decision log into what was done at each host and port.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use cloche_policy::{Host, Request, printable};
use serde::Deserialize;

use super::patterns::{Paths, Uses};
use crate::{Carried, Result, Ruling, invalid, quoted};

const LINE_LIMIT: u64 = 64 << 10;
/// Past this many distinct paths in a log, a method that meets another gets them all.
const PATH_LIMIT: usize = 200_000;
const PLACE_LIMIT: usize = 20_000;
/// Of a host and port.
const METHOD_LIMIT: usize = 32;

/// A host, in its one form, and a port.
pub type Place = (String, u16);

#[derive(Default)]
pub struct Log {
    pub allowed: BTreeMap<Place, Seen>,
    pub denied: BTreeMap<Place, Seen>,
    /// The hosts that each went to.
    pub secrets: BTreeMap<String, BTreeSet<String>>,
    pub notes: Vec<String>,
}

#[derive(Default)]
pub struct Seen {
    /// By the method as a rule lists it.
    pub paths: BTreeMap<String, Paths>,
    pub secrets: BTreeSet<String>,
    pub is_opaque: bool,
    pub was_never_reached: bool,
    /// Why one of its requests would pass under no request rule.
    pub unvouched: Option<String>,
}

/// Only what is needed, so that the log of a later release can be read.
#[derive(Deserialize)]
struct Entry {
    decision: Ruling,
    host: String,
    port: u16,
    #[serde(default)]
    reason: String,
    rule: Option<String>,
    method: Option<String>,
    path: Option<String>,
    carried: Option<Carried>,
    #[serde(default)]
    secrets: BTreeSet<String>,
    error: Option<String>,
}

pub fn read(path: &Path, allow_denied: bool) -> Result<Log> {
    let unreadable =
        |error| invalid(format!("cannot read the log {}: {error}", quoted(path)), "check its path");
    let mut reader = BufReader::new(std::fs::File::open(path).map_err(unreadable)?);
    let (mut log, mut line, mut paths) = (Log::default(), Vec::new(), 0);
    for number in 1u64.. {
        line.clear();
        let length = (&mut reader).take(LINE_LIMIT).read_until(b'\n', &mut line).map_err(unreadable)?;
        let bad = |why: &str| {
            let why = printable(why.as_bytes(), 200);
            invalid(
                format!("line {number} of {} is not a decision: {why}", quoted(path)),
                "give a file that `--log` wrote",
            )
        };
        match serde_json::from_slice::<Entry>(&line) {
            _ if length == 0 => break,
            _ if length == LINE_LIMIT as usize && !line.ends_with(b"\n") => {
                return Err(bad("it is longer than 64 KiB"));
            }
            _ if line.trim_ascii().is_empty() => {}
            Ok(entry) => log.add(entry, allow_denied, &mut paths).map_err(bad)?,
            Err(error) if error.is_eof() && number > 1 && !line.ends_with(b"\n") => {
                log.note("its last line is not whole, and was left out");
            }
            Err(error) => return Err(bad(&error.to_string())),
        }
        if log.allowed.len() + log.denied.len() > PLACE_LIMIT {
            return Err(invalid(
                "the log has more than 20,000 hosts and ports",
                "give the log of one job, or a part of it",
            ));
        }
    }
    // A host that is dialled for one request need not be listed for a dial that failed.
    log.denied.retain(|place, seen| {
        !log.allowed.contains_key(place) || !seen.paths.is_empty() || seen.unvouched.is_some()
    });
    if path.with_added_extension("1").exists() {
        log.note("the log has been rotated, and its older files were not read; join them to cover all");
    }
    Ok(log)
}

impl Log {
    fn add(&mut self, entry: Entry, allow_denied: bool, paths: &mut usize) -> Result<(), &'static str> {
        let is_allowed = entry.decision == Ruling::Allow;
        if entry.host.is_empty() && entry.reason == "limit_reached" {
            self.note("some lines were left out of the log");
        }
        if is_allowed && entry.rule.as_ref().is_some_and(|rule| rule.starts_with('{')) {
            self.note("some rules had a protocol or a limit, which the suggested ones lack; add those again");
        }
        // A guest can ask for port 0, which no rule can name.
        if !is_allowed && (entry.reason != "no_matching_rule" || entry.port == 0) {
            return Ok(());
        }
        let host = entry
            .host
            .parse::<Host>()
            .ok()
            .filter(|_| entry.port != 0)
            .ok_or("it has no valid host and port")?;
        let is_name = |name: &String| {
            name.len() <= 200 && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        };
        if entry.secrets.len() > 256 || !entry.secrets.iter().all(is_name) {
            return Err("it names no valid secret");
        }
        for name in entry.secrets.iter().filter(|_| is_allowed) {
            let bound =
                if entry.port == 80 { format!("http://{host}") } else { format!("{host}:{}", entry.port) };
            self.secrets.entry(name.clone()).or_default().insert(bound);
        }
        let was_never_reached = entry.error.is_some() && entry.method.is_none();
        let places = match allow_denied || (is_allowed && !was_never_reached) {
            true => &mut self.allowed,
            false => &mut self.denied,
        };
        let seen = places.entry((host.to_string(), entry.port)).or_default();
        seen.secrets.extend(entry.secrets.iter().cloned());
        match (&entry.method, &entry.path) {
            (Some(method), Some(path)) => seen.add(method, path, &entry, &host, paths),
            _ if was_never_reached => seen.was_never_reached = true,
            _ => seen.is_opaque |= entry.carried != Some(Carried::Nothing),
        }
        Ok(())
    }

    fn note(&mut self, note: &str) {
        if !self.notes.iter().any(|known| known == note) {
            self.notes.push(note.into());
        }
    }
}

impl Seen {
    fn add(&mut self, method: &str, path: &str, entry: &Entry, host: &Host, count: &mut usize) {
        // The log keeps only the start of a long path.
        let (path, is_cut) = match path.strip_suffix('…').and_then(|start| start.rsplit_once('/')) {
            Some((folder, _)) => (format!("{folder}/"), true),
            None => (path.into(), false),
        };
        let method = if entry.carried == Some(Carried::Websocket) { "WEBSOCKET" } else { method };
        let needed = match entry.carried {
            Some(Carried::OtherUpgrade) => Err("a request asked for an upgrade".into()),
            Some(Carried::OverrideHeader) => Err("a header overrode a method or a path".into()),
            _ if self.paths.len() >= METHOD_LIMIT => Err("it got too many methods".into()),
            _ => Request::listed(method, &path)
                .needed_paths()
                .map_err(|why| format!("a request was odd ({why})")),
        };
        let needed = match needed {
            Ok(needed) => needed.filter(|_| matches!(host, Host::Name(_)) && *count < PATH_LIMIT),
            Err(why) => return self.unvouched = Some(why),
        };
        let (paths, uses) =
            (self.paths.entry(method.into()).or_default(), Uses { paths: 1, secrets: entry.secrets.clone() });
        let Some(needed) = needed else { return paths.add_any(uses) };
        for mut segments in needed {
            // Each sandbox has other placeholders.
            let is_placeholder =
                |segment: &&mut String| !entry.secrets.is_empty() && segment.contains("cloche_");
            segments.iter_mut().filter(is_placeholder).for_each(|segment| *segment = "*".into());
            segments.extend(is_cut.then(|| "**".into()));
            *count += usize::from(paths.add(segments, uses.clone()));
        }
    }
}
