//! The filter of `cloche mcp wrap`, between a client and a server that say anything in any order. A second reader,
//! which takes a key in any case, finds no hidden tool listed or called, and no request that was not granted. Each
//! request is answered once, and no more wait than the limits say.
//!
//! The fields are the cuts and a script. Each line of that is `WHO TIMES MESSAGE`, by `c` or `s`; `w` waits for
//! `TIMES` milliseconds. In a message, `$J` stands for JSON-RPC's version and `$N` counts the times.

#![no_main]

/// The executable is no library, so its modules are compiled in.
#[path = "../../core/cli/src/mcp/wrap"]
#[allow(dead_code, reason = "the executable uses the rest")]
mod wrap {
    pub mod access;
    mod allowance;
    pub mod filter;
    pub mod lines;
    mod message;
}
/// All that they need of its other modules.
mod report {
    pub fn invalid(message: String, hint: String) -> cloche::Error {
        cloche::Error::new(cloche::ErrorCode::InvalidArgument, message, hint)
    }
}
mod support;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use serde_json::Value;

use self::support::assert_printable;
use self::support::input::{fields, lines, number, pieces, replaced};
use self::wrap::access::{Access, Grant};
use self::wrap::filter::{Filter, Step};
use self::wrap::lines::Lines;

/// In place of 16 MiB, which no input reaches.
const LINE_LIMIT: usize = 600;
const METHODS: [&str; 7] = [
    "initialize",
    "server/discover",
    "ping",
    "tools/list",
    "tools/call",
    "logging/setLevel",
    "subscriptions/listen",
];
const GRANTED: [&str; 2] = ["ping", "roots/list"];

/// The ids of a side's requests that the other has been given, and has yet to answer.
#[derive(Default)]
struct Waiting(BTreeSet<String>);

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [cuts, script] = fields(data);
    let access = Access::new(&["get_*".into(), "echo".into()], &["prompts/*".into()], &[Grant::Roots]);
    let (mut filter, mut now) = (Filter::new(access.unwrap()), Instant::now());
    let (mut from_client, mut from_server) = (Lines::new(LINE_LIMIT), Lines::new(LINE_LIMIT));
    let (mut client, mut server) = (Waiting::default(), Waiting::default());
    // Floods are slow, so only a few inputs may have one that is past the limit on the client's requests.
    let mut room = if cuts == b"flood" && script.len() < 48 { 10_100 } else { 100 };
    for [who, times, text] in lines(script) {
        let (times, text) = (number(times, 10), replaced(text, "$J", r#""jsonrpc":"2.0""#));
        if who == b"w" {
            now += Duration::from_millis(times.min(100_000));
            continue;
        }
        for turn in 0..times.min(room) {
            room -= 1;
            let text = [replaced(&text, "$N", turn.to_string()), b"\n".into()].concat();
            for piece in pieces(&text, cuts) {
                if who == b"c" {
                    let steps = from_client.push(piece).into_iter().flat_map(|line| filter.client_said(line));
                    // What goes straight back is a refusal.
                    for message in sort(steps).1 {
                        check_for_server(&message);
                        client.sent(&message, &mut server);
                    }
                } else {
                    let said = |line| filter.server_said(line, now, || Some("denied".into()));
                    for message in sort(from_server.push(piece).into_iter().flat_map(said)).0 {
                        check_for_client(&message);
                        server.sent(&message, &mut client);
                    }
                }
            }
            assert!(client.0.len() <= 10_000 && server.0.len() <= 64);
        }
    }
    sort(filter.abandon("the end")).0.iter().for_each(|message| server.sent(message, &mut client));
    assert!(client.0.is_empty(), "the client waits for ever");
});

impl Waiting {
    fn sent(&mut self, message: &Value, other: &mut Self) {
        match (message["method"].as_str(), message.get("id").map(Value::to_string)) {
            (Some(_), Some(id)) => assert!(self.0.insert(id), "two requests wait under one id: {message}"),
            (Some("notifications/cancelled"), None) => {
                self.0.remove(&message["params"]["requestId"].to_string());
            }
            (Some(method), None) => assert!(method.starts_with("notifications/"), "{message}"),
            (None, id) => assert!(other.0.remove(&id.unwrap()), "nobody waits for {message}"),
        }
    }
}

/// The messages for the client, and those for the server.
fn sort(steps: impl IntoIterator<Item = Step>) -> (Vec<Value>, Vec<Value>) {
    let (mut client, mut server) = (Vec::new(), Vec::new());
    for step in steps {
        let (side, line) = match step {
            Step::ToClient(line) => (&mut client, line),
            Step::ToServer(line) => (&mut server, line),
            Step::Note(note) => {
                assert_printable(note);
                continue;
            }
        };
        assert_eq!(memchr::memchr2(b'\r', b'\n', &line), Some(line.len() - 1), "it is not one line");
        side.push(serde_json::from_slice(&line).unwrap());
    }
    (client, server)
}

fn check_for_server(message: &Value) {
    for method in at(message, &["method"]).into_iter().map(|method| method.as_str().unwrap()) {
        let is_open = ["notifications/", "prompts/"].iter().any(|start| method.starts_with(start));
        assert!(is_open || METHODS.contains(&method), "{message}");
        if method == "tools/call" {
            assert!(matches!(at(message, &["params", "name"])[..], [name] if is_offered(name)), "{message}");
        }
    }
}

fn check_for_client(message: &Value) {
    let tools = at(message, &["result", "tools"]).into_iter().filter_map(Value::as_array).flatten();
    assert!(tools.flat_map(|tool| at(tool, &["name"])).all(is_offered), "a hidden tool is listed: {message}");
    assert!(at(message, &["result", "capabilities", "resources"]).is_empty(), "{message}");
    let inner = ["result", "params"].into_iter().flat_map(|holder| at(message, &[holder, "inputRequests"]));
    let inner = inner.filter_map(Value::as_object).flat_map(|requests| requests.values());
    for request in inner.chain(message.get("id").map(|_| message)) {
        let is_granted = |method: &Value| GRANTED.iter().any(|granted| method == granted);
        assert!(at(request, &["method"]).into_iter().all(is_granted), "not granted: {message}");
    }
    assert!(at(message, &["error", "code"]).iter().all(|code| code.as_f64() != Some(-32042.0)), "{message}");
}

fn is_offered(name: &Value) -> bool {
    name.as_str().is_some_and(|name| name == "echo" || name.starts_with("get_"))
}

/// Every value that a parser which ignores case might find along these keys.
fn at<'a>(value: &'a Value, keys: &[&str]) -> Vec<&'a Value> {
    let Some((first, rest)) = keys.split_first() else { return vec![value] };
    let fields = value.as_object().into_iter().flatten();
    let fields = fields.filter(|(key, _)| key.to_uppercase() == first.to_uppercase());
    fields.flat_map(|(_, value)| at(value, rest)).collect()
}
