//! What the rules ask about an HTTP request.

use serde::{Deserialize, Serialize};

use crate::path::{PathPattern, Reading};
use crate::{Action, Reason};

/// Stands for an upgrade to WebSocket among a rule's methods.
pub(crate) const WEBSOCKET: &str = "WEBSOCKET";

/// A path's readings cost memory for each of its segments.
const PATH_LIMIT: usize = 16 << 10;

/// Headers with which frameworks let a request claim another method or path than its own.
const OVERRIDES: [&str; 5] =
    ["x-http-method-override", "x-http-method", "x-method-override", "x-original-url", "x-rewrite-url"];

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    method: String,
    path: String,
    upgrade: Option<Upgrade>,
    overriding: Option<&'static str>,
    /// Of one protocol. With none, no protocol's rule allows it.
    actions: Vec<Action>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Upgrade {
    WebSocket,
    Other,
}

/// What a connection or a request held that matters to the rules.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Carried {
    /// The connection ended before anything was passed on.
    Nothing,
    /// An upgrade to WebSocket.
    Websocket,
    /// An upgrade to another protocol.
    OtherUpgrade,
    /// A header that overrides the method or the path.
    OverrideHeader,
}

impl Request {
    /// `path` is without its query. Header names are in lower case.
    pub fn new<'a>(method: &str, path: &str, headers: impl IntoIterator<Item = (&'a str, &'a [u8])>) -> Self {
        let mut request = Self {
            method: method.into(),
            path: path.into(),
            upgrade: None,
            overriding: None,
            actions: Vec::new(),
        };
        for (name, value) in headers {
            if name == "upgrade" {
                let is_websocket = method == "GET" && value.eq_ignore_ascii_case(b"websocket");
                let alone = is_websocket && request.upgrade.is_none();
                request.upgrade = Some(if alone { Upgrade::WebSocket } else { Upgrade::Other });
            } else if name.starts_with('x') {
                // CGI and its heirs read every separator alike.
                let name = name.replace(['_', '.'], "-");
                request.overriding =
                    request.overriding.or(OVERRIDES.into_iter().find(|known| *known == name));
            }
        }
        request
    }

    /// A request with no headers, by a method as a rule lists it: that may be `WEBSOCKET`.
    pub fn listed(method: &str, path: &str) -> Self {
        match method {
            WEBSOCKET => Self::new("GET", path, [("upgrade", &b"websocket"[..])]),
            _ => Self::new(method, path, []),
        }
    }

    /// With all that it was found to do.
    pub fn doing(self, actions: Vec<Action>) -> Self {
        Self { actions, ..self }
    }

    pub fn actions(&self) -> &[Action] {
        &self.actions
    }

    pub fn is_websocket(&self) -> bool {
        self.upgrade == Some(Upgrade::WebSocket)
    }

    pub fn carried(&self) -> Option<Carried> {
        match (self.overriding, self.upgrade) {
            (Some(_), _) => Some(Carried::OverrideHeader),
            (None, Some(Upgrade::Other)) => Some(Carried::OtherUpgrade),
            (None, upgrade) => upgrade.map(|_| Carried::Websocket),
        }
    }

    /// The segments of each path that rules must have for it to pass; `None` if it needs a rule with no
    /// path. Fails with why no request rule would let it pass.
    pub fn needed_paths(&self) -> Result<Option<Vec<Vec<String>>>, String> {
        let Ok(readings) = self.readings(true) else {
            return self.readings(false).map(|_| None).map_err(|(_, why)| why);
        };
        let (mut needed, mut patterns) = (Vec::new(), Vec::<PathPattern>::new());
        for reading in readings {
            if !patterns.iter().any(|pattern| pattern.matches(&reading)) {
                let segments: Vec<_> =
                    reading.literals().map(|literal| literal.unwrap_or("*".into())).collect();
                let path: String = segments.iter().map(|segment| format!("/{segment}")).collect();
                patterns.push(PathPattern::parse(&(path + "/")).map_err(|(why, _)| why)?);
                needed.push(segments);
            }
        }
        Ok(Some(needed))
    }

    pub(crate) fn method(&self) -> &str {
        &self.method
    }

    /// What a rule must list to allow it.
    pub fn listed_as(&self) -> &str {
        if self.is_websocket() { WEBSOCKET } else { &self.method }
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    /// The readings of its path, unless it is one that no request rule could vouch for.
    /// Where no rule looks at it, a plain `.` is let through: apt sends one to a flat repository.
    pub(crate) fn readings(&self, paths_matter: bool) -> Result<Vec<Reading>, (Reason, String)> {
        if ["TRACE", "TRACK"].iter().any(|echo| self.method.eq_ignore_ascii_case(echo)) {
            Err((Reason::UnsupportedProtocol, "TRACE, under a request rule".into()))
        } else if self.upgrade == Some(Upgrade::Other) {
            Err((
                Reason::UnsupportedProtocol,
                "an upgrade other than to WebSocket, under a request rule".into(),
            ))
        } else if let Some(header) = self.overriding {
            Err((Reason::OverrideHeader, header.into()))
        } else if self.path.len() > PATH_LIMIT {
            Err((Reason::LimitReached, "16 KiB in a path, under a request rule".into()))
        } else {
            let path = if paths_matter { &self.path } else { &self.path.replace("/./", "/") };
            Reading::all(path).map_err(|why| (Reason::InvalidPath, why.into()))
        }
    }
}
