//! Requests that wait for an answer, and the socket on which a supervisor offers them.
//!
//! A client gets `Hello`, and then [`FromDoor::Waiting`] at once and after each change. Each id and
//! [`Reply`] that it sends is answered by [`FromDoor::Answered`].

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorCode};

/// Under the data folder. It has a socket for each sandbox that asks, named by its id.
pub const FOLDER: &str = "approvals";

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Asking {
    /// About what no rule covers.
    pub asks: bool,
    /// About each inspected request that a rule allows.
    pub vets: bool,
    pub patience: Duration,
}

/// A request that waits for an answer. The guest chose much of its text, and all of it is safe to print.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize, schemars::JsonSchema)]
#[non_exhaustive]
pub struct Approval {
    /// What it is answered by.
    pub id: String,
    /// The id of its sandbox.
    pub sandbox: String,
    /// The name or the address that it is for.
    pub host: String,
    /// The port there.
    pub port: u16,
    /// Absent if it is a whole connection that waits.
    pub method: Option<String>,
    /// Likewise. It has no query.
    pub path: Option<String>,
    /// Whether a rule allows it, and it waits only to be vetted.
    pub is_allowed: bool,
    /// The rules that allowing it for the sandbox would add.
    pub rules: Vec<String>,
    /// What those would allow beyond the sandbox's own, each with an example.
    pub gains: Vec<String>,
    /// The secrets that are bound to the host, and so could be sent.
    pub secrets: Vec<String>,
    /// When it is denied if nobody has answered. RFC 3339, in UTC.
    pub expires: String,
}

/// What is to become of a request that waits.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reply {
    /// Allows this one connection or request.
    Once,
    /// Adds its rules to the sandbox.
    Sandbox,
    /// Denies it. A repeat is asked about again.
    Deny,
    /// Denies it, and each repeat until the sandbox stops.
    Never,
}

#[derive(Debug, Deserialize, Serialize)]
pub enum FromDoor {
    Waiting(Vec<Approval>),
    Answered(Result<Approval, Error>),
}

impl Approval {
    /// `METHOD HOST:PORT/PATH`, or `HOST:PORT`.
    pub fn request(&self) -> String {
        let method = self.method.as_ref().map(|method| format!("{method} ")).unwrap_or_default();
        format!("{method}{}:{}{}", self.host, self.port, self.path.as_deref().unwrap_or_default())
    }
}

pub fn not_waiting(id: &str) -> Error {
    let message = format!("no request waits under the id `{}`", cloche_policy::printable(id.as_bytes(), 40));
    Error::new(
        ErrorCode::ApprovalNotFound,
        message,
        "it was answered, or its time ran out; `cloche approvals ls` lists those that wait",
    )
}
