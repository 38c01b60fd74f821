//! The decision log: one JSON object a line.

use std::collections::{HashMap, HashSet};
use std::io::{self, Write};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use cloche_platform::files::LogFile;
use cloche_policy::{Denial, Permit, Reason};
use cloche_protocol::{Error, ErrorCode};
use serde::Serialize;
use tokio::sync::{Notify, mpsc};
use tokio::time::Instant;

use crate::lock;

/// Denials cost the guest nothing, so only this many of a reason a second are written, after a burst.
const DENIALS_A_SECOND: u32 = 100;
const DENIAL_BURST: u32 = 2000;
/// The most distinct denials of one reason that the owner is told of.
const REPORTED_LIMIT: usize = 256;

pub struct Log {
    sandbox: String,
    state: Mutex<State>,
    denials: mpsc::UnboundedSender<Denial>,
    broken: Notify,
}

struct State {
    file: Option<LogFile>,
    failure: Option<io::Error>,
    reported: HashMap<Reason, HashSet<Denial>>,
    /// When the lines of each kind will have been paid for, so that a flood of one hides no other.
    /// `None` is for hosts that could not be reached.
    paid_until: HashMap<Option<Reason>, Instant>,
    dropped: u64,
}

/// What is known of an HTTP request.
#[derive(Default, Serialize)]
pub struct RequestFacts {
    pub method: String,
    /// Without the query, which may hold credentials of the guest's own.
    pub path: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<String>,
}

/// The line was not written, so what it allows must not happen.
#[derive(Debug, thiserror::Error)]
#[error("the decision log cannot be written")]
pub struct Unlogged;

#[derive(Serialize)]
struct Line<'a> {
    time: String,
    sandbox: &'a str,
    #[serde(flatten)]
    verdict: Verdict<'a>,
    #[serde(flatten)]
    request: Option<&'a RequestFacts>,
}

#[derive(Serialize)]
#[serde(tag = "decision", rename_all = "snake_case")]
enum Verdict<'a> {
    Allow {
        host: String,
        port: u16,
        reason: &'static str,
        rule: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        error: Option<String>,
    },
    Deny {
        host: &'a str,
        port: u16,
        reason: Reason,
        #[serde(skip_serializing_if = "Option::is_none")]
        rule: Option<&'a str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        detail: Option<&'a str>,
    },
}

impl Log {
    pub fn new(sandbox: String, file: Option<LogFile>, denials: mpsc::UnboundedSender<Denial>) -> Self {
        let state =
            State { file, failure: None, reported: HashMap::new(), paid_until: HashMap::new(), dropped: 0 };
        Self { sandbox, state: Mutex::new(state), denials, broken: Notify::new() }
    }

    pub fn allow(&self, permit: &Permit, request: Option<&RequestFacts>) -> Result<(), Unlogged> {
        self.write(&mut lock(&self.state), Verdict::allow(permit, None), request)
    }

    /// Records that what was allowed could not be reached.
    pub fn failed(&self, permit: &Permit, request: Option<&RequestFacts>, error: &io::Error) {
        let mut state = lock(&self.state);
        if self.affords(&mut state, None) {
            let _ = self.write(&mut state, Verdict::allow(permit, Some(error.to_string())), request);
        }
    }

    pub fn deny(&self, denial: &Denial, request: Option<&RequestFacts>) {
        let mut state = lock(&self.state);
        let reported = state.reported.entry(denial.reason).or_default();
        if reported.len() < REPORTED_LIMIT && reported.insert(denial.clone()) {
            let _ = self.denials.send(denial.clone());
        }
        if !self.affords(&mut state, Some(denial.reason)) {
            return;
        }
        let Denial { host, port, reason, rule, detail, .. } = denial;
        let (rule, detail) = (rule.as_deref(), detail.as_deref());
        let _ = self.write(
            &mut state,
            Verdict::Deny { host, port: *port, reason: *reason, rule, detail },
            request,
        );
    }

    /// Resolves once a write has failed.
    pub async fn broken(&self) {
        self.broken.notified().await;
    }

    pub fn finish(&self) -> Result<(), Error> {
        let mut state = lock(&self.state);
        self.admit_gap(&mut state);
        state.failure.as_ref().map_or(Ok(()), |error| {
            let message = format!("the sandbox was ended, as its decision log cannot be written: {error}");
            Err(Error::new(
                ErrorCode::Io,
                message,
                "give `--log` a file on a disk with room, or a pipe that is read",
            ))
        })
    }

    fn affords(&self, state: &mut State, kind: Option<Reason>) -> bool {
        let (now, price) = (Instant::now(), Duration::from_secs(1) / DENIALS_A_SECOND);
        let paid_until = state.paid_until.entry(kind).or_insert(now);
        if *paid_until + price > now + price * DENIAL_BURST {
            state.dropped += 1;
            return false;
        }
        *paid_until = now.max(*paid_until) + price;
        self.admit_gap(state);
        true
    }

    fn admit_gap(&self, state: &mut State) {
        if state.dropped > 0 {
            let detail =
                format!("{} refusals came too fast to be logged", std::mem::take(&mut state.dropped));
            let gap = Verdict::Deny {
                host: "",
                port: 0,
                reason: Reason::LimitReached,
                rule: None,
                detail: Some(&detail),
            };
            let _ = self.write(state, gap, None);
        }
    }

    fn write(
        &self,
        state: &mut State,
        verdict: Verdict,
        request: Option<&RequestFacts>,
    ) -> Result<(), Unlogged> {
        if state.failure.is_some() {
            return Err(Unlogged);
        }
        if state.file.is_none() && !tracing::enabled!(tracing::Level::DEBUG) {
            return Ok(());
        }
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let line = Line { time, sandbox: &self.sandbox, verdict, request };
        let line = serde_json::to_string(&line).map_err(|_| Unlogged)?;
        tracing::debug!("{line}");
        // One write for a line, so that sandboxes can share a file.
        state.failure = state.file.as_mut().and_then(|file| file.write_all((line + "\n").as_bytes()).err());
        if state.failure.is_some() {
            self.broken.notify_one();
            return Err(Unlogged);
        }
        Ok(())
    }
}

impl Verdict<'_> {
    fn allow(permit: &Permit, error: Option<String>) -> Self {
        let (host, rule) = (permit.host().to_string(), permit.rule().to_string());
        Self::Allow { host, port: permit.port(), reason: "allow_rule", rule, error }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_flood_of_denials_is_bounded_and_counted() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let (sender, reported) = mpsc::unbounded_channel();
        let log = Log::new("s".into(), Some(LogFile(file.reopen().unwrap())), sender);
        for port in 1..=5000 {
            log.deny(&Denial::new(Reason::NoMatchingRule, &"a.test".parse().unwrap(), port), None);
        }
        log.deny(&Denial::new(Reason::SecretHostMismatch, &"b.test".parse().unwrap(), 1), None);
        log.finish().unwrap();
        let text = std::fs::read_to_string(file.path()).unwrap();
        assert_eq!(text.lines().count(), DENIAL_BURST as usize + 2);
        assert!(text.contains("3000 refusals came too fast") && text.contains("secret_host_mismatch"));
        assert_eq!(reported.len(), REPORTED_LIMIT + 1);
    }
}
