//! Decides on each line between the client and the server. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use cloche_gateway::retain_tools;
use cloche_policy::{Action, printable};
use serde_json::{Value, json};

use super::access::{Access, check_offers};
use super::allowance::Allowance;
use super::lines::Line;
use super::message::{
    Envelope, INTERNAL_ERROR, INVALID_PARAMS, INVALID_REQUEST, Id, METHOD_NOT_FOUND, Message, error,
};

/// Requests that wait for a reply: the client's, and the server's.
const CLIENT_REQUEST_LIMIT: usize = 10_000;
pub const SERVER_REQUEST_LIMIT: usize = 64;
const ID_IN_USE: &str = "another request with this id still waits";
const TOO_LONG: &str = "it is longer than 16 MiB";
/// Where a client says what it can be asked for: at the start, or in each request.
const CLIENT_CAPABILITIES: [&str; 2] =
    ["/params/capabilities", "/params/_meta/io.modelcontextprotocol~1clientCapabilities"];

#[derive(Debug)]
pub enum Step {
    ToClient(Vec<u8>),
    ToServer(Vec<u8>),
    /// For the user.
    Note(String),
}

pub struct Filter {
    access: Access,
    client_requests: BTreeMap<Id, Action>,
    server_requests: BTreeSet<Id>,
    allowance: Allowance,
}

impl Filter {
    pub fn new(access: Access) -> Self {
        let (client_requests, server_requests, allowance) = Default::default();
        Self { access, client_requests, server_requests, allowance }
    }

    pub fn client_said(&mut self, line: Line) -> Vec<Step> {
        let unreadable = |why: &str| format!("a message of the client's was refused: {why}");
        let Line::Whole(text) = line else {
            return refuse(Step::ToClient, None, INVALID_REQUEST, unreadable(TOO_LONG));
        };
        let mut message = match Message::read(&text) {
            Ok(message) => message,
            Err(why) => {
                return match Envelope::of(&text) {
                    Some(Envelope { id, is_request: false }) if self.server_requests.remove(&id) => {
                        refuse(Step::ToServer, Some(&id), INTERNAL_ERROR, unreadable(&why))
                    }
                    other => {
                        let id = other.filter(|it| it.is_request).map(|it| it.id);
                        refuse(Step::ToClient, id.as_ref(), INVALID_REQUEST, unreadable(&why))
                    }
                };
            }
        };
        match (message.method.clone(), message.id.clone()) {
            (Some(method), Some(id)) => {
                if let Err((code, why)) = self.check_client_request(&id, &method, &message.action) {
                    return refuse(Step::ToClient, Some(&id), code, why);
                }
                self.narrow_request(&mut message);
                self.client_requests.insert(id, message.action.clone());
            }
            (Some(method), None) if self.access.permits_notification(&method) => {
                if let Some(id) = cancelled(&message) {
                    self.client_requests.remove(&id);
                }
            }
            (None, Some(id)) if self.server_requests.remove(&id) => {}
            _ => return vec![dropped("client", &message)],
        }
        vec![Step::ToServer(message.into_line())]
    }

    /// `denials` gives words to add to a tool's result.
    pub fn server_said(
        &mut self,
        line: Line,
        now: Instant,
        denials: impl FnOnce() -> Option<String>,
    ) -> Vec<Step> {
        let Line::Whole(text) = line else {
            // There is no telling whose reply it is.
            let why = format!("a message of the server's was refused: {TOO_LONG}");
            return self.abandon(&why).into_iter().chain([Step::Note(why)]).collect();
        };
        let mut message = match Message::read(&text) {
            Ok(message) => message,
            Err(why) => return self.refuse_server(Envelope::of(&text), &why, &text),
        };
        if let Err(why) = self.access.check_inner_requests(&message.body).and(check_offers(&message.body)) {
            let envelope = message.id.map(|id| Envelope { id, is_request: message.method.is_some() });
            return self.refuse_server(envelope, &why, &text);
        }
        match (message.method.clone(), message.id.clone()) {
            (Some(method), Some(id)) => {
                if let Err(why) = self.access.check_request(&method) {
                    return refuse(Step::ToServer, Some(&id), METHOD_NOT_FOUND, why);
                } else if self.server_requests.contains(&id) {
                    return refuse(Step::ToServer, Some(&id), INVALID_REQUEST, ID_IN_USE.into());
                } else if self.server_requests.len() >= SERVER_REQUEST_LIMIT
                    || !self.allowance.spend(text.len(), now)
                {
                    return refuse(
                        Step::ToServer,
                        Some(&id),
                        INVALID_REQUEST,
                        "the server asks too much at once".into(),
                    );
                }
                self.server_requests.insert(id);
            }
            (Some(method), None) if self.access.permits_notification(&method) => {
                if !self.allowance.spend(text.len(), now) {
                    return vec![Step::Note(
                        "dropped a notification of the server's: they come too fast".into(),
                    )];
                }
                if let Some(id) = cancelled(&message) {
                    self.server_requests.remove(&id);
                }
            }
            (None, Some(id)) => match self.client_requests.remove(&id) {
                Some(request) => self.narrow_reply(&mut message, &request, denials),
                None => return vec![dropped("server", &message)],
            },
            _ => return vec![dropped("server", &message)],
        }
        vec![Step::ToClient(message.into_line())]
    }

    /// Fails every request of the client's that waits.
    pub fn abandon(&mut self, why: &str) -> Vec<Step> {
        let waiting = std::mem::take(&mut self.client_requests).into_keys();
        waiting.map(|id| Step::ToClient(error(Some(&id), INTERNAL_ERROR, why))).collect()
    }

    fn check_client_request(&self, id: &Id, method: &str, action: &Action) -> Result<(), (i32, String)> {
        if !self.access.permits(action) {
            let (code, kind, name) = match action {
                Action::McpTool(tool) => (INVALID_PARAMS, "tool", tool.as_str()),
                _ => (METHOD_NOT_FOUND, "method", method),
            };
            let name = printable(name.as_bytes(), 100);
            Err((code, format!("the {kind} `{name}` is not allowed; the user can allow it with --{kind}")))
        } else if self.client_requests.contains_key(id) {
            Err((INVALID_REQUEST, ID_IN_USE.into()))
        } else if self.client_requests.len() >= CLIENT_REQUEST_LIMIT {
            Err((INVALID_REQUEST, "10,000 requests already wait for the server".into()))
        } else {
            Ok(())
        }
    }

    fn narrow_request(&self, message: &mut Message) {
        for place in CLIENT_CAPABILITIES {
            message.is_changed |= self.access.narrow(message.body.pointer_mut(place));
        }
        if !self.access.permits_method("resources/subscribe")
            && let Some(Value::Object(wanted)) = message.body.pointer_mut("/params/notifications")
        {
            message.is_changed |= wanted.remove("resourceSubscriptions").is_some();
        }
    }

    fn narrow_reply(
        &self,
        message: &mut Message,
        request: &Action,
        denials: impl FnOnce() -> Option<String>,
    ) {
        let is_offered = |tool: &str| self.access.permits(&Action::McpTool(tool.into()));
        message.is_changed |= retain_tools(&mut message.body, is_offered);
        message.is_changed |= self.access.narrow(message.body.pointer_mut("/result/capabilities"));
        if !matches!(request, Action::McpTool(_)) {
            return;
        }
        let place = if message.body.get("error").is_some() { "/error/message" } else { "/result/content" };
        let Some(told) = message.body.pointer_mut(place) else { return };
        match (told, denials()) {
            (Value::Array(content), Some(text)) => content.push(json!({ "type": "text", "text": text })),
            (Value::String(words), Some(text)) => *words += &format!("\n{text}"),
            _ => return,
        }
        message.is_changed = true;
    }

    /// Tells whoever waits for this message, or for its reply. Many servers also log to stdout.
    fn refuse_server(&mut self, envelope: Option<Envelope>, why: &str, text: &[u8]) -> Vec<Step> {
        let why = format!("a message of the server's was refused: {why}");
        match envelope {
            Some(Envelope { id, is_request: true }) => {
                refuse(Step::ToServer, Some(&id), INVALID_REQUEST, why)
            }
            Some(Envelope { id, .. }) if self.client_requests.remove(&id).is_some() => {
                refuse(Step::ToClient, Some(&id), INTERNAL_ERROR, why)
            }
            _ => vec![Step::Note(format!("{why}; it began: {}", printable(text, 200)))],
        }
    }
}

fn refuse(to: fn(Vec<u8>) -> Step, id: Option<&Id>, code: i32, why: String) -> Vec<Step> {
    vec![to(error(id, code, &why)), Step::Note(why)]
}

fn dropped(sender: &str, message: &Message) -> Step {
    Step::Note(match &message.method {
        Some(method) => {
            format!("dropped the {sender}'s notification `{}`", printable(method.as_bytes(), 100))
        }
        None => format!("dropped a reply of the {sender}'s that no request waits for"),
    })
}

/// The request that a notification cancels.
fn cancelled(message: &Message) -> Option<Id> {
    Id::of(&message.body["params"]["requestId"])
        .filter(|_| message.body["method"] == "notifications/cancelled")
}
