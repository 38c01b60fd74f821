//! The rules, and what a lenient server would make of a request under them.

use cloche_policy::Rule;
use cloche_protocol::gateway::Change;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use crate::Scene;
use crate::support::reader::Request;

const OVERRIDES: [&str; 5] =
    ["x-http-method-override", "x-http-method", "x-method-override", "x-original-url", "x-rewrite-url"];

pub fn give(scene: &Scene<'_>) {
    let (host, rule) = (&scene.place.host, |rule| serde_json::from_value::<Rule>(rule).unwrap());
    let allow = |text| scene.rig.gateway.apply(Change::Allow(rule(text).into_allow().unwrap())).unwrap();
    if !scene.has_request_rules {
        return allow(json!(host.to_string()));
    }
    allow(json!(format!("GET,HEAD {host}/open/**")));
    allow(json!(format!("POST,PUT {host}/in/*")));
    allow(json!(format!("WEBSOCKET {host}/chat")));
    allow(
        json!({ "rule": format!("POST {host}/mcp"), "terms": { "protocol": { "mcp": { "tools": ["echo"] } } } }),
    );
    allow(
        json!({ "rule": format!("PUT {host}/once"), "terms": { "limit": { "requests": 1, "upload": 200 } } }),
    );
    scene.rig.gateway.apply(Change::Deny(rule(json!(format!("{host}/open/private/**"))))).unwrap();
}

pub fn check(scene: &Scene<'_>, requests: &[Request]) {
    let (host, port) = (scene.place.host.to_string(), scene.place.port);
    let mut limited = 0;
    for request in requests {
        let is_own = |name: &[u8]| name == host.as_bytes() || name == format!("{host}:{port}").as_bytes();
        assert!(matches!(request.all("host")[..], [name] if is_own(name)), "another host: {request:?}");
        assert_ne!(request.method, "CONNECT");
        let origin = scene.place.forwarding.as_ref().map(|_| format!("http://{host}"));
        let target =
            origin.and_then(|origin| request.target.strip_prefix(&origin)).unwrap_or(&request.target);
        assert!(target.starts_with('/') || target == "*", "another host: {request:?}");
        if !scene.has_request_rules {
            continue;
        }
        let overrides = |name: &str| OVERRIDES.contains(&&*name.replace('_', "-"));
        assert!(!request.headers.iter().any(|(name, _)| overrides(name)), "{request:?}");
        let path = target.split(['?', '#']).next().unwrap();
        // The rules saw a placeholder, and the value has a slash.
        let path = percent_decode_str(path).decode_utf8_lossy().replace(&scene.rig.value, "value");
        let method = if request.all("upgrade").is_empty() { &request.method } else { "WEBSOCKET" };
        let is_allowed = match (method, &segments(&path)[..]) {
            (_, ["open", "private", ..]) => false,
            ("GET" | "HEAD", ["open", ..]) | ("POST" | "PUT", ["in"] | ["in", _]) => true,
            ("WEBSOCKET", ["chat"]) => request.all("upgrade") == [b"websocket"],
            ("POST", ["mcp"]) => calls_only_echo(&request.body),
            ("PUT", ["once"]) => {
                limited += 1;
                let body = String::from_utf8_lossy(&request.body).replace(&scene.rig.value, "");
                limited == 1 && body.chars().count() <= 200
            }
            _ => false,
        };
        assert!(is_allowed, "no rule allows {request:?}");
    }
}

fn segments(path: &str) -> Vec<&str> {
    let mut segments = Vec::new();
    for segment in path.split(['/', '\\']) {
        match segment.split(';').next().unwrap() {
            "" | "." => {}
            ".." => drop(segments.pop()),
            name => segments.push(name),
        }
    }
    segments
}

/// The `protocols` target looks closer.
fn calls_only_echo(body: &[u8]) -> bool {
    let passes = |message: &Value| message["method"] != "tools/call" || message["params"]["name"] == "echo";
    match serde_json::from_slice(body) {
        Ok(Value::Array(batch)) => batch.iter().all(passes),
        Ok(message) => passes(&message),
        Err(_) => true,
    }
}
