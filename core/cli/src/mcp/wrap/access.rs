//! What the user lets the client and the server ask of each other.

use clap::ValueEnum;
use cloche::Result;
use cloche_policy::{Action, Mcp, Names, Protocol, printable};
use serde_json::Value;

use crate::report::invalid;

/// Beyond those that keep a session. The last two only choose which notifications come.
const USUAL_METHODS: [&str; 4] = ["tools/list", "tools/call", "logging/setLevel", "subscriptions/listen"];
const TASKS_EXTENSION: &str = "io.modelcontextprotocol/tasks";
/// An error that asks the client to send its user to a URL.
const URL_ELICITATION_REQUIRED: i32 = -32042;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Grant {
    /// Answers from the client's model
    Sampling,
    /// Answers from you
    Elicitation,
    /// The names of the client's folders
    Roots,
}

pub struct Access {
    protocol: Protocol,
    grants: Vec<Grant>,
}

impl Access {
    pub fn new(tools: &[String], methods: &[String], grants: &[Grant]) -> Result<Self> {
        let names = |flag: &str, patterns: Vec<String>| {
            Names::try_from(patterns).map_err(|why| {
                let hint = format!("write a whole name, or `{flag} 'START*'`");
                invalid(format!("{flag}: {why}"), hint)
            })
        };
        let methods = names("--method", [&USUAL_METHODS.map(String::from), methods].concat())?;
        let protocol = Protocol::Mcp(Mcp { methods, tools: names("--tool", tools.into())? });
        Ok(Self { protocol, grants: grants.into() })
    }

    /// Of the client's.
    pub fn permits(&self, action: &Action) -> bool {
        self.protocol.permits(action)
    }

    pub fn permits_method(&self, method: &str) -> bool {
        self.permits(&Action::McpMethod(method.into()))
    }

    /// Of the server's. Fails with the reason.
    pub fn check_request(&self, method: &str) -> Result<(), String> {
        let name = match method {
            "ping" => return Ok(()),
            "sampling/createMessage" => "sampling",
            "elicitation/create" => "elicitation",
            "roots/list" => "roots",
            _ => return Err(format!("a server may not ask for `{}`", printable(method.as_bytes(), 100))),
        };
        if self.grants(name) {
            return Ok(());
        }
        Err(format!("the server may not ask for {name}; the user can allow it with --grant {name}"))
    }

    /// A server can also put requests inside a result, a notification or an error.
    pub fn check_inner_requests(&self, message: &Value) -> Result<(), String> {
        for holder in [&message["result"], &message["params"]] {
            let requests = match field(holder, "inputRequests")? {
                Value::Null => continue,
                requests => requests.as_object().ok_or("its `inputRequests` is no object")?,
            };
            for request in requests.values() {
                self.check_request(field(request, "method")?.as_str().unwrap_or_default())?;
            }
        }
        if message.get("error").is_some() {
            let code = field(&message["error"], "code")?.as_i64().ok_or("its error's code is no integer")?;
            // Some clients keep 32 bits of it.
            if code as i32 == URL_ELICITATION_REQUIRED {
                self.check_request("elicitation/create")?;
            }
        }
        Ok(())
    }

    /// In either direction.
    pub fn permits_notification(&self, method: &str) -> bool {
        let topic = method.strip_prefix("notifications/").and_then(|rest| rest.split('/').next());
        match topic {
            Some("initialized" | "cancelled" | "progress" | "message" | "subscriptions") => true,
            Some(topic) => self.has_capability(topic),
            None => false,
        }
    }

    /// Takes out what would be refused, so that the other side does not try it. Says whether it took any.
    pub fn narrow(&self, capabilities: Option<&mut Value>) -> bool {
        let Some(Value::Object(capabilities)) = capabilities else { return false };
        let count = capabilities.len();
        capabilities.retain(|name, _| self.has_capability(name));
        let mut is_changed = capabilities.len() < count;
        if let Some(Value::Object(extensions)) = capabilities.get_mut("extensions") {
            is_changed |= extensions.keys().any(|name| name != TASKS_EXTENSION);
            extensions.retain(|name, _| name == TASKS_EXTENSION);
        }
        is_changed
    }

    fn has_capability(&self, name: &str) -> bool {
        let methods: &[&str] = match name {
            "tools" | "logging" => return true,
            "resources" => &["resources/list", "resources/read"],
            "prompts" => &["prompts/list", "prompts/get"],
            "completions" => &["completion/complete"],
            "tasks" | "extensions" => &["tasks/get"],
            _ => return self.grants(name),
        };
        methods.iter().any(|method| self.permits_method(method))
    }

    fn grants(&self, name: &str) -> bool {
        Grant::from_str(name, false).is_ok_and(|grant| self.grants.contains(&grant))
    }
}

/// Fails if a reply offers tools or capabilities under a key that narrowing would pass over.
pub fn check_offers(message: &Value) -> Result<(), String> {
    field(&message["result"], "capabilities")?;
    let mut tools = field(&message["result"], "tools")?.as_array().into_iter().flatten();
    tools.try_for_each(|tool| field(tool, "name").map(drop))
}

/// Some parsers take a key in any case, and would read a field that was not checked.
fn field<'a>(holder: &'a Value, name: &str) -> Result<&'a Value, String> {
    let is_disguise = |key: &String| key != name && key.to_uppercase() == name.to_uppercase();
    if holder.as_object().is_some_and(|object| object.keys().any(is_disguise)) {
        return Err(format!("it has `{name}` in another letter case"));
    }
    Ok(&holder[name])
}
