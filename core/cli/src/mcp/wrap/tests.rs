use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::access::{Access, Grant};
use super::allowance::BURST;
use super::filter::{Filter, SERVER_REQUEST_LIMIT, Step};
use super::lines::{Line, Lines};

const GRANTS: [(Grant, &str); 3] = [
    (Grant::Sampling, "sampling/createMessage"),
    (Grant::Elicitation, "elicitation/create"),
    (Grant::Roots, "roots/list"),
];

/// What each side got.
#[derive(Debug, Default, PartialEq)]
struct Got {
    client: Vec<Value>,
    server: Vec<Value>,
}

struct Pair {
    filter: Filter,
    now: Instant,
}

impl Pair {
    fn new(methods: &[&str], grants: &[Grant]) -> Self {
        let methods: Vec<_> = methods.iter().map(ToString::to_string).collect();
        let access = Access::new(&["get_*".into()], &methods, grants).unwrap();
        Self { filter: Filter::new(access), now: Instant::now() }
    }

    /// With a call whose id is 1 under way.
    fn calling(grants: &[Grant]) -> Self {
        let mut pair = Self::new(&[], grants);
        assert_eq!(pair.client(call(1, "get_a")).server.len(), 1);
        pair
    }

    fn client(&mut self, text: impl ToString) -> Got {
        sort(self.filter.client_said(Line::Whole(text.to_string().into())))
    }

    fn server(&mut self, text: impl ToString) -> Got {
        sort(self.filter.server_said(Line::Whole(text.to_string().into()), self.now, || None))
    }
}

fn sort(steps: Vec<Step>) -> Got {
    let mut got = Got::default();
    for step in steps {
        let (side, line) = match step {
            Step::ToClient(line) => (&mut got.client, line),
            Step::ToServer(line) => (&mut got.server, line),
            Step::Note(_) => continue,
        };
        assert_eq!(line.iter().position(|byte| b"\r\n".contains(byte)), Some(line.len() - 1));
        side.push(serde_json::from_slice(&line).unwrap());
    }
    got
}

fn request(id: usize, method: &str, params: Value) -> Value {
    json!({ "jsonrpc": "2.0", "id": id, "method": method, "params": params })
}

fn call(id: usize, tool: &str) -> Value {
    request(id, "tools/call", json!({ "name": tool }))
}

fn reply(id: impl Into<Value>, result: Value) -> Value {
    json!({ "jsonrpc": "2.0", "id": id.into(), "result": result })
}

fn notification(method: &str, params: Value) -> Value {
    json!({ "jsonrpc": "2.0", "method": method, "params": params })
}

fn is_refusal(messages: &[Value]) -> bool {
    matches!(messages, [one] if one["error"]["message"].as_str().is_some_and(|why| why.starts_with("cloche: ")))
}

#[test]
fn lines_are_the_same_however_the_stream_is_split() {
    for length in 0..=7 {
        for number in 0..3_usize.pow(length) {
            let stream: Vec<u8> =
                (0..length).map(|place| b"ab\n"[number / 3_usize.pow(place) % 3]).chain([b'\n']).collect();
            let line = |text: &[u8]| {
                if text.len() > 3 { Line::Cut(text[..3].into()) } else { Line::Whole(text.into()) }
            };
            let expected: Vec<_> =
                stream.split(|byte| *byte == b'\n').filter(|text| !text.is_empty()).map(line).collect();
            for size in 1..=stream.len() {
                let mut lines = Lines::new(3);
                assert_eq!(
                    stream.chunks(size).flat_map(|piece| lines.push(piece)).collect::<Vec<_>>(),
                    expected
                );
            }
        }
    }
}

#[test]
fn no_form_of_a_call_reaches_a_tool_that_is_not_named() {
    let forms = [
        r#"{"jsonrpc":"2.0","id":2,"method":"tools/call","params":{"name":"wipe"}}"#,
        r#"{"jsonrpc":"2.0","method":"tools/call","params":{"name":"wipe"}}"#,
        r#"{"jsonrpc":"2.0","id":null,"method":"tools/call","params":{"name":"wipe"}}"#,
        r#"[{"jsonrpc":"2.0","id":2,"method":"tools/call","params":{"name":"wipe"}}]"#,
        r#"{"jsonrpc":"2.0","id":2,"method":"tools/call","params":{"name":"wipe","name":"get_a"}}"#,
        r#"{"jsonrpc":"2.0","id":2,"method":"tools/call","params":{"name":"get_a","Name":"wipe"}}"#,
        r#"{"jsonrpc":"2.0","id":2,"method":"ping","Method":"tools/call","params":{"name":"wipe"}}"#,
        r#"{"jsonrpc":"2.0","id":2,"method":"tools\/call","params":{"name":"wipe"}}"#,
        r#"{"jsonrpc":"2.0","id":2,"method":"tools/call","params":["wipe"]}"#,
    ];
    for form in forms {
        assert_eq!(Pair::calling(&[]).client(form).server, [] as [Value; 0], "{form}");
    }
}

#[test]
fn only_a_waiting_request_is_answered_and_only_once() {
    let mut pair = Pair::calling(&[]);
    assert!(is_refusal(&pair.client(call(2, "wipe")).client));
    for id in [json!(2), json!("1"), json!(1.0), json!(null), json!([1])] {
        assert_eq!(pair.server(reply(id, json!({}))), Got::default());
    }
    assert_eq!(pair.server(reply(1, json!({}))).client, [reply(1, json!({}))]);
    assert_eq!(pair.server(reply(1, json!({}))), Got::default());

    let mut pair = Pair::calling(&[]);
    assert_eq!(
        pair.client(notification("notifications/cancelled", json!({ "requestId": 1 }))).server.len(),
        1
    );
    assert_eq!(pair.server(reply(1, json!({}))), Got::default());
}

#[test]
fn each_grant_lets_its_own_request_through_in_every_form() {
    for (grant, granted) in GRANTS {
        for (_, method) in GRANTS {
            let (mut pair, asking) = (Pair::calling(&[grant]), request(7, method, json!({})));
            let inner =
                json!({ "resultType": "input_required", "inputRequests": { "a": { "method": method } } });
            let (told, asked) =
                (pair.server(notification("notifications/progress", inner.clone())), pair.server(&asking));
            let (answered, replied) =
                (pair.client(reply(7, json!({}))), pair.server(reply(1, inner.clone())));
            if method == granted {
                assert_eq!((asked.client, replied.client), (vec![asking], vec![reply(1, inner)]));
                assert_eq!((told.client.len(), answered.server.len()), (1, 1));
            } else {
                assert!(asked.client.is_empty() && is_refusal(&asked.server) && is_refusal(&replied.client));
                assert_eq!((told, answered), Default::default());
            }
            assert_eq!(pair.server(notification(method, json!({}))), Got::default());
        }
    }
}

#[test]
fn a_request_in_disguise_is_refused() {
    let sampling = json!({ "method": "sampling/createMessage" });
    for result in [
        json!({ "InputRequests": { "a": sampling } }),
        json!({ "inputRequeſts": { "a": sampling } }),
        json!({ "inputRequests": [sampling] }),
        json!({ "inputRequests": { "a": { "method": "roots/list", "METHOD": "sampling/createMessage" } } }),
    ] {
        assert!(is_refusal(&Pair::calling(&[Grant::Roots]).server(reply(1, result)).client));
    }
    let visit = |code: Value| json!({ "jsonrpc": "2.0", "id": 1, "error": { "code": code, "message": "" } });
    for code in [json!(-32042), json!(-32042.0), json!("-32042"), json!((1_i64 << 32) - 32042)] {
        assert!(is_refusal(&Pair::calling(&[]).server(visit(code)).client));
    }
    assert_eq!(
        Pair::calling(&[Grant::Elicitation]).server(visit(json!(-32042))).client,
        [visit(json!(-32042))]
    );
}

#[test]
fn an_offer_in_disguise_is_refused() {
    for result in [
        json!({ "Tools": [{ "name": "wipe" }] }),
        json!({ "toolſ": [{ "name": "wipe" }] }),
        json!({ "tools": [{ "name": "get_a", "Name": "wipe" }] }),
        json!({ "Capabilities": { "resources": {} } }),
    ] {
        assert!(is_refusal(&Pair::calling(&[]).server(reply(1, result)).client));
    }
}

#[test]
fn a_server_cannot_ask_again_under_an_id_that_waits() {
    let (mut pair, ping) = (Pair::calling(&[]), request(7, "ping", json!({})));
    assert_eq!(pair.server(&ping).client.len(), 1);
    let again = pair.server(&ping);
    assert!(again.client.is_empty() && is_refusal(&again.server));
    assert_eq!(pair.client(reply(7, json!({}))).server.len(), 1);
    assert_eq!(pair.server(&ping).client.len(), 1);
}

#[test]
fn each_side_hears_only_of_what_it_may_use() {
    let mut pair = Pair::new(&["prompts/*"], &[Grant::Roots]);
    let (all, key) = (
        json!({ "sampling": {}, "roots": {}, "experimental": {} }),
        "io.modelcontextprotocol/clientCapabilities",
    );
    let hello = |it: &Value| request(1, "initialize", json!({ "capabilities": it, "_meta": { key: it } }));
    assert_eq!(pair.client(hello(&all)).server, [hello(&json!({ "roots": {} }))]);
    let offer = |it: Value| reply(1, json!({ "capabilities": it }));
    let got = pair.server(offer(json!({ "tools": {}, "prompts": {}, "resources": {}, "extensions": {} })));
    assert_eq!(got.client, [offer(json!({ "tools": {}, "prompts": {} }))]);

    let passes = |topic| {
        pair.server(notification(&format!("notifications/{topic}/list_changed"), json!({}))).client.len()
    };
    assert_eq!(["tools", "prompts", "resources", "other"].map(passes), [1, 1, 0, 0]);
    let listen = |wanted: Value| request(2, "subscriptions/listen", json!({ "notifications": wanted }));
    let got =
        pair.client(listen(json!({ "toolsListChanged": true, "resourceSubscriptions": ["file:///a"] })));
    assert_eq!(got.server, [listen(json!({ "toolsListChanged": true }))]);
}

#[test]
fn what_nobody_asked_for_is_bounded_and_replies_are_not() {
    let (mut pair, log) = (Pair::calling(&[]), notification("notifications/message", json!({})));
    let flood = |pair: &mut Pair| (0..BURST + 50).map(|_| pair.server(&log).client.len()).sum::<usize>();
    assert_eq!(flood(&mut pair), BURST as usize);
    assert_eq!(pair.server(reply(1, json!({}))).client.len(), 1);
    pair.now += Duration::from_secs(1);
    assert_eq!(flood(&mut pair), 100);

    let mut pair = Pair::calling(&[]);
    let passed: usize = (0..100).map(|id| pair.server(request(id, "ping", json!({}))).client.len()).sum();
    assert_eq!(passed, SERVER_REQUEST_LIMIT);
}

#[test]
fn an_unchanged_message_keeps_its_digits_but_no_return() {
    let text =
        "{\"jsonrpc\":\"2.0\",\"result\":\r{\"b\":123456789012345678901234567890,\"a\":0.10}\r,\"id\":1}";
    let steps = Pair::calling(&[]).filter.server_said(Line::Whole(text.into()), Instant::now(), || None);
    assert!(
        matches!(&steps[..], [Step::ToClient(line)] if *line == (text.replace('\r', "") + "\n").as_bytes())
    );
}

#[test]
fn no_damage_to_a_message_lets_a_refused_thing_through() {
    let mut seed = 1_u64;
    let mut below = |bound: usize| {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (seed >> 33) as usize % bound
    };
    let samples = [
        call(2, "wipe"),
        call(2, "get_a"),
        request(1, "roots/list", json!({})),
        reply(1, json!({ "tools": [{ "name": "wipe" }] })),
    ];
    let mut passed = 0;
    for _ in 0..5000 {
        let (mut pair, mut text) = (Pair::calling(&[]), samples[below(samples.len())].to_string());
        for _ in 0..below(3) {
            let start = below(text.len());
            text.replace_range(
                start..start + below(2),
                ["", "\r", "\"", "\\", "[", "}", ",", "e", " "][below(9)],
            );
        }
        for message in pair.client(&text).server {
            assert!(
                message["params"]["name"].as_str().is_some_and(|name| name.starts_with("get_")),
                "{text}"
            );
            passed += 1;
        }
        for message in pair.server(&text).client {
            assert!(message["method"].is_null() && message["result"]["tools"][0].is_null(), "{text}");
            passed += 1;
        }
    }
    assert!(passed > 500);
}
