//! What a request does, in its protocol's terms.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::printable;

pub(super) const CALL: &str = "tools/call";

/// One of the things that a request does. It passes only if each of them does.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Action {
    GitFetch,
    /// To this ref. With none, it only prepares for a push.
    GitPush(Option<String>),
    GitDelete(String),
    /// With one of its top-level fields.
    Graphql(Operation, String),
    /// What no session works without: its start and end, its stream, pings, notifications and replies.
    McpSession,
    McpMethod(String),
    McpTool(String),
}

/// A type of GraphQL operation.
#[derive(
    Clone, Copy, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize, schemars::JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    Query,
    Mutation,
    Subscription,
}

impl Action {
    /// `None` for a call of no tool.
    pub fn mcp(method: &str, tool: Option<&str>) -> Option<Self> {
        match method {
            CALL => tool.map(|tool| Self::McpTool(tool.into())),
            "initialize" | "server/discover" | "ping" => Some(Self::McpSession),
            _ if method.starts_with("notifications/") => Some(Self::McpSession),
            _ => Some(Self::McpMethod(method.into())),
        }
    }

    /// The memory that it takes.
    pub fn size(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::GitFetch | Self::GitPush(None) | Self::McpSession => 0,
                Self::GitPush(Some(name))
                | Self::GitDelete(name)
                | Self::Graphql(_, name)
                | Self::McpMethod(name)
                | Self::McpTool(name) => name.len(),
            }
    }

    /// The segments that follow a rule's path, if a request with this method can do it at all.
    pub(crate) fn ending(&self, method: &str) -> Option<&'static [&'static str]> {
        match (self, method) {
            (Self::GitFetch | Self::GitPush(None), "GET") => Some(&["info", "refs"]),
            (Self::GitFetch, "POST") => Some(&["git-upload-pack"]),
            (Self::GitPush(_) | Self::GitDelete(_), "POST") => Some(&["git-receive-pack"]),
            (_, "POST") | (Self::Graphql(..) | Self::McpSession, "GET") | (Self::McpSession, "DELETE") => {
                Some(&[])
            }
            _ => None,
        }
    }
}

impl Operation {
    pub(super) const ALL: [Self; 3] = [Self::Query, Self::Mutation, Self::Subscription];
}

impl FromStr for Action {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        match text.split_whitespace().collect::<Vec<_>>()[..] {
            ["git", "fetch"] => Some(Self::GitFetch),
            ["git", "push"] => Some(Self::GitPush(None)),
            ["git", "push", name] => Some(Self::GitPush(Some(name.into()))),
            ["git", "delete", name] => Some(Self::GitDelete(name.into())),
            ["graphql", kind, field] => {
                let operation = Operation::ALL.into_iter().find(|operation| operation.to_string() == kind);
                operation.map(|operation| Self::Graphql(operation, field.into()))
            }
            ["mcp"] => Some(Self::McpSession),
            ["mcp", method] => Self::mcp(method, None),
            ["mcp", CALL, tool] => Self::mcp(CALL, Some(tool)),
            _ => None,
        }
        .ok_or(())
    }
}

/// As it is parsed, and safe to print.
impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = |name: &String| printable(name.as_bytes(), 200);
        match self {
            Self::GitFetch => f.write_str("git fetch"),
            Self::GitPush(None) => f.write_str("git push"),
            Self::GitPush(Some(name)) => write!(f, "git push {}", shown(name)),
            Self::GitDelete(name) => write!(f, "git delete {}", shown(name)),
            Self::Graphql(operation, field) => write!(f, "graphql {operation} {}", shown(field)),
            Self::McpSession => f.write_str("mcp"),
            Self::McpMethod(method) => write!(f, "mcp {}", shown(method)),
            Self::McpTool(tool) => write!(f, "mcp {CALL} {}", shown(tool)),
        }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Query => "query",
            Self::Mutation => "mutation",
            Self::Subscription => "subscription",
        })
    }
}
