//! The long form of an allow rule: what its requests may do in their protocol, and how much.

mod action;
mod limit;
mod names;

use std::collections::BTreeSet;
use std::fmt;

pub use action::{Action, Operation};
pub use limit::Limit;
pub use names::Names;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Terms {
    pub protocol: Option<Protocol>,
    pub limit: Option<Limit>,
    /// The only executables that it is for. The guest says which one connects, and may lie.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub programs: Option<BTreeSet<String>>,
}

#[derive(Clone, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    Git(Git),
    Graphql(Graphql),
    Mcp(Mcp),
}

/// Only git over HTTP passes, and the rule's path is the repository's. No ref can be deleted.
#[derive(Clone, Debug, Deserialize, Eq, Hash, JsonSchema, PartialEq, Serialize)]
#[serde(deny_unknown_fields, default)]
pub struct Git {
    /// Whether it can be cloned and fetched. By default it can.
    pub fetch: bool,
    /// The refs that may be pushed to, such as `refs/heads/agent/*`. By default none.
    pub push: Names,
}

/// Only GraphQL passes.
#[derive(Clone, Debug, Deserialize, Eq, Hash, JsonSchema, PartialEq, Serialize)]
#[serde(deny_unknown_fields, default)]
pub struct Graphql {
    /// By default only `query`.
    pub operations: BTreeSet<Operation>,
    /// The top-level fields. By default all.
    pub fields: Names,
}

/// Only MCP passes, and lists of tools show only those that may be called.
#[derive(Clone, Debug, Deserialize, Eq, Hash, JsonSchema, PartialEq, Serialize)]
#[serde(deny_unknown_fields, default)]
pub struct Mcp {
    /// Beyond those that keep a session. By default `tools/list` and `tools/call`.
    pub methods: Names,
    /// The tools that may be called. By default none.
    pub tools: Names,
}

impl Terms {
    /// Fails with what is wrong, and a hint.
    pub(crate) fn check(&self) -> Result<(), (&'static str, &'static str)> {
        let is_path =
            |path: &String| path.starts_with('/') && !path.contains(|c: char| c == '*' || c.is_control());
        if self.programs.as_ref().is_some_and(|paths| paths.is_empty() || !paths.iter().all(is_path)) {
            return Err((
                "must name each program by its whole path in the guest",
                "write `programs: [/usr/bin/curl]`",
            ));
        }
        match &self.protocol {
            Some(Protocol::Git(git)) if !git.push.iter().all(|name| name.starts_with("refs/")) => {
                Err(("names a ref without `refs/`", "write it whole: `refs/heads/main`, `refs/tags/v*`"))
            }
            Some(Protocol::Mcp(mcp)) if !mcp.tools.is_empty() && !mcp.methods.matches(action::CALL) => {
                Err(("lists tools, but not the method that calls them", "add `tools/call` to its `methods`"))
            }
            _ => self.limit.as_ref().map_or(Ok(()), Limit::check),
        }
    }
}

impl Protocol {
    pub fn permits(&self, action: &Action) -> bool {
        match (self, action) {
            (Self::Git(git), Action::GitFetch) => git.fetch,
            (Self::Git(git), Action::GitPush(None)) => !git.push.is_empty(),
            (Self::Git(git), Action::GitPush(Some(name))) => git.push.matches(name),
            (Self::Graphql(graphql), Action::Graphql(operation, field)) => {
                graphql.operations.contains(operation) && graphql.fields.matches(field)
            }
            (Self::Mcp(_), Action::McpSession) => true,
            (Self::Mcp(mcp), Action::McpMethod(method)) => mcp.methods.matches(method),
            (Self::Mcp(mcp), Action::McpTool(tool)) => {
                mcp.methods.matches(action::CALL) && mcp.tools.matches(tool)
            }
            _ => false,
        }
    }

    /// One action from each class that these cannot tell apart, less those that none ever permits.
    pub(crate) fn samples<'a>(protocols: impl Iterator<Item = &'a Self>) -> Vec<Action> {
        let [mut refs, mut fields, mut methods, mut tools] = Default::default();
        for protocol in protocols {
            match protocol {
                Self::Git(git) => Vec::push(&mut refs, &git.push),
                Self::Graphql(graphql) => fields.push(&graphql.fields),
                Self::Mcp(mcp) => {
                    methods.push(&mcp.methods);
                    tools.push(&mcp.tools);
                }
            }
        }
        let mut actions = Vec::new();
        if !refs.is_empty() {
            actions.extend(Names::samples(&refs).into_iter().map(|name| Action::GitPush(Some(name))));
            actions.extend([Action::GitFetch, Action::GitPush(None)]);
        }
        for field in Names::samples(&fields) {
            actions.extend(Operation::ALL.map(|operation| Action::Graphql(operation, field.clone())));
        }
        if !methods.is_empty() {
            actions.extend(Names::samples(&tools).into_iter().map(Action::McpTool));
            actions.extend(Names::samples(&methods).iter().filter_map(|method| Action::mcp(method, None)));
            actions.push(Action::McpSession);
        }
        actions
    }
}

impl Default for Git {
    fn default() -> Self {
        Self { fetch: true, push: Names::default() }
    }
}

impl Default for Graphql {
    fn default() -> Self {
        Self { operations: [Operation::Query].into(), fields: Names::of(&["*"]) }
    }
}

impl Default for Mcp {
    fn default() -> Self {
        Self { methods: Names::of(&["tools/list", action::CALL]), tools: Names::default() }
    }
}

/// As YAML on one line, after a comma, without what is the default.
impl fmt::Display for Terms {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut section = |name: &str, keys: &[(&str, Option<String>)]| {
            let keys = keys.iter().filter_map(|(key, value)| Some(format!("{key}: {}", value.as_ref()?)));
            write!(f, ", {name}: {{{}}}", keys.collect::<Vec<_>>().join(", "))
        };
        let unless = |names: &Names, usual: Names| (*names != usual).then(|| names.to_string());
        match &self.protocol {
            None => Ok(()),
            Some(Protocol::Git(Git { fetch, push })) => section(
                "git",
                &[("fetch", (!fetch).then(|| "false".into())), ("push", unless(push, Names::default()))],
            ),
            Some(Protocol::Graphql(Graphql { operations, fields })) => {
                let operations = operations.iter().map(Operation::to_string).collect::<Vec<_>>().join(", ");
                let fields = unless(fields, Graphql::default().fields);
                section("graphql", &[("operations", Some(format!("[{operations}]"))), ("fields", fields)])
            }
            Some(Protocol::Mcp(Mcp { methods, tools })) => section(
                "mcp",
                &[("methods", unless(methods, Mcp::default().methods)), ("tools", Some(tools.to_string()))],
            ),
        }?;
        self.limit.as_ref().map_or(Ok(()), |limit| section("limit", &limit.keys()))?;
        let paths = self
            .programs
            .iter()
            .flatten()
            .map(|path| crate::text::yaml(path).to_string())
            .collect::<Vec<_>>();
        if paths.is_empty() { Ok(()) } else { write!(f, ", programs: [{}]", paths.join(", ")) }
    }
}
