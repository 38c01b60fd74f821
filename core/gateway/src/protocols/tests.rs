use std::sync::Arc;

use cloche_policy::{Git, Graphql, Mcp};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use proptest::prelude::*;
use serde_json::json;
use tokio::sync::Semaphore;

use super::*;

const JSON: (&str, &str) = ("content-type", "application/json");
const PUSH: (&str, &str) = ("content-type", "application/x-git-receive-pack-request");

fn protocols() -> [Protocol; 3] {
    [Protocol::Git(Git::default()), Protocol::Graphql(Graphql::default()), Protocol::Mcp(Mcp::default())]
}

/// The actions in whichever protocol reads it, `beyond` if it is past a limit, or else `refused`.
fn done(line: &str, headers: &[(&str, &str)], body: impl AsRef<[u8]>) -> String {
    let (method, target) = line.split_once(' ').unwrap();
    let request = hyper::Request::builder().method(method).uri(target);
    let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    let (head, body) =
        (request.body(()).unwrap().into_parts().0, Start { data: body.as_ref(), is_whole: true });
    let results = protocols().map(|protocol| read(&protocol, &head, body));
    match results.iter().flatten().collect::<Vec<_>>()[..] {
        [] if results.iter().any(|result| matches!(result, Err(Unread::Beyond(_)))) => "beyond".into(),
        [] => "refused".into(),
        [actions] => actions.iter().map(Action::to_string).collect::<Vec<_>>().join(", "),
        _ => panic!("it is read in two protocols: {results:?}"),
    }
}

fn document(text: &str) -> String {
    done("POST /graphql", &[JSON], json!({ "query": text }).to_string())
}

fn push(lines: &[&str]) -> String {
    let lines =
        lines.iter().map(|line| line.replace("OLD", &"a".repeat(40)).replace("NONE", &"0".repeat(40)));
    let body: String = lines.map(|line| format!("{:04x}{line}", line.len() + 4)).collect();
    done("POST /r.git/git-receive-pack", &[PUSH], body + "0000PACK")
}

#[test]
fn every_command_of_a_push_is_seen() {
    assert_eq!(
        push(&[
            "shallow OLD\n",
            "NONE OLD refs/heads/é\0 side-band-64k",
            "OLD OLD refs/tags/v1\n",
            "OLD NONE refs/heads/b"
        ]),
        "git push refs/heads/é, git push refs/tags/v1, git delete refs/heads/b"
    );
    assert_eq!(
        push(&["OLDaaaaaaaaaaaaaaaaaaaaaaaa NONE000000000000000000000000 refs/a"]),
        "git delete refs/a"
    );
    assert_eq!(push(&[]), "git push");
    for line in [
        "OLD OLD refs/heads/a/../main",
        "OLD OLD refs/heads/a/b refs/heads/main",
        "OLD OLD refs/heads/a\nOLD OLD refs/heads/main",
        "OLD OLD refs/heads//a",
        "OLD OLD refs/for/a%submit",
        "OLD OLD HEAD",
        "OLD NONE0 refs/heads/a",
        "OLD OLD refs/heads/a\0 report-status push-options",
        "push-cert\0 report-status",
    ] {
        assert_eq!(push(&["OLD OLD refs/heads/fine", line]), "refused", "{line}");
    }
    assert_eq!(push(&vec!["OLD OLD refs/heads/many-of-the-same"; 10_000]), "beyond");
    for body in ["", "00", "0001", "0004", "+005a0000", "00ffshort"] {
        assert_eq!(done("POST /r/git-receive-pack", &[PUSH], body), "refused", "{body}");
    }
    assert_eq!(done("POST /r/git-receive-pack", &[PUSH, ("content-encoding", "gzip")], "0000"), "refused");
    assert_eq!(done("GET /r/info/refs?service=git-upload-pack", &[], ""), "git fetch");
    for line in [
        "GET /r/info/refs",
        "GET /r/info/refs?service=git-upload-pack&service=git-receive-pack",
        "POST /r/git-upload-pack?service=git-receive-pack",
        "PUT /r/refs/heads/main",
    ] {
        assert_eq!(done(line, &[], ""), "refused", "{line}");
    }
}

#[test]
fn no_way_of_writing_a_document_hides_an_operation_or_a_field() {
    for (text, expected) in [
        ("{ a { b } }", "graphql query a"),
        ("query mutation { mutation: query }", "graphql query query"),
        ("mutation { viewer: drop(a: \"} {\") @skip(if: true) }", "graphql mutation drop"),
        (
            "query A { a } mutation B { b } subscription { c }",
            "graphql query a, graphql mutation b, graphql subscription c",
        ),
        (
            "mutation { ... { ... on M { ...F } } } fragment F on M { ...G } fragment G on M { drop ...F }",
            "graphql mutation drop",
        ),
        (
            "{ ...F } mutation { ...F } fragment F on T { a } fragment Unused on T { b }",
            "graphql query a, graphql mutation a",
        ),
        (r#"{ a(b: """ \""" """) c(d: "\"#, "refused"),
        (r#"{ a(b: """ \""" ) x( """) c(d: "\\") e # f"#, "refused"),
        (
            "{ a(b: \"\"\" \\\"\" ) x( \"\"\") c(d: \"\\\\\") e # f\r\n g }",
            "graphql query a, graphql query c, graphql query e, graphql query g",
        ),
        (r#"{ a(b: """ \""" """) }"#, "refused"),
        (r#"query Q{a(x:["""a"""""" "])} mutation M{drop} #"""])}"#, "refused"),
        (r#"query Q{a(x:["""a""""])} mutation M{drop} #"])}"#, "refused"),
        ("\u{feff},{,a,}", "graphql query a"),
        ("{ a #\rdrop\n}", "refused"),
        ("{ a #\u{2028}drop\n}", "refused"),
        ("{ ...F } fragment F on T { a } fragment F on T { drop }", "refused"),
        ("{ a ...Missing }", "refused"),
        ("{ a } type T { b: Int }", "refused"),
        ("{ a } }", "refused"),
        ("fragment F on T { a }", "refused"),
        ("", "refused"),
    ] {
        assert_eq!(document(text), expected, "{text}");
    }
}

#[test]
fn a_document_is_held_to_its_limits() {
    let nested = |open: &str, close: &str, depth| format!("{}b{}", open.repeat(depth), close.repeat(depth));
    assert_eq!(document(&format!("{{{}}}", nested("a{", "}", 60))), "graphql query a");
    for text in [
        format!("{{{}}}", nested("a{", "}", 65)),
        format!("{{{}}}", nested("...{", "}", 20_000)),
        format!("{{a(b:{})}}", nested("[", "]", 20_000)),
        format!("{{a(b:{})}}", nested("{a:", "}", 20_000)),
        format!("query($a:{}){{a}}", nested("[", "]", 20_000)),
        format!("{{{}}}", "a ".repeat(10_001)),
        format!("{{a{{{}}}}}", "a ".repeat(100_001)),
        format!("{{a}}#{}", "a".repeat(1 << 20)),
    ] {
        assert_eq!(document(&text), "beyond", "{}", &text[..20]);
    }
    let variables =
        |depth| format!(r#"{{"query": "{{a}}", "variables": {}}}"#, nested("[", "]", depth).replace('b', ""));
    assert_eq!(
        [63, 64].map(|depth| done("POST /", &[JSON], variables(depth))),
        ["graphql query a", "beyond"]
    );
}

#[test]
fn a_graphql_request_is_read_only_where_every_server_would_agree() {
    let get =
        |query: &str| done(&format!("GET /?{}", query.replace('{', "%7B").replace('}', "%7D")), &[], "");
    assert_eq!(get("query=mutation+{a}&operationName=&variables={}"), "graphql mutation a");
    for query in [
        "query={a}&query={b}",
        "query={a}&%71uery={b}",
        "query={a};query={b}",
        "query={a}&id=1",
        "query={a}%23%zz",
    ] {
        assert_eq!(get(query), "refused", "{query}");
    }
    let batch = r#"[{"query": "{a}"}, {"\u0071uery": "mutation {b}", "variables": null}]"#;
    assert_eq!(
        done("POST /", &[("content-type", "Application/JSON; charset=UTF-8")], batch),
        "graphql query a, graphql mutation b"
    );
    assert_eq!(done("POST /", &[("content-type", "application/graphql")], "{a}"), "graphql query a");
    for body in [
        r#"{"query": "{a}", "query": "{b}"}"#,
        r#"{"query": "{a}", "Query": "{b}"}"#,
        r#"{"query": "{a}"} {"query": "{b}"}"#,
        r#"{"query": "{a}", "documentId": "1"}"#,
        r#"{"query": "{a}", "extensions": {"persistedQuery": {}}}"#,
        r#"{"query": "{a}", "extensions": "{\"persistedQuery\": {}}"}"#,
        r#"[[{"query": "{a}"}]]"#,
        "[]",
    ] {
        assert_eq!(done("POST /", &[JSON], body), "refused", "{body}");
    }
    for (line, headers) in [
        ("POST /?query=x", &[JSON][..]),
        ("GET /?query=%7Ba%7D", &[JSON]),
        ("PUT /", &[JSON]),
        ("POST /", &[]),
        ("POST /", &[JSON, ("content-type", "application/x-www-form-urlencoded")]),
        ("POST /", &[("content-type", "application/json; charset=utf-7")]),
        ("POST /", &[JSON, ("transfer-encoding", "gzip, chunked")]),
    ] {
        assert_eq!(done(line, headers, r#"{"query": "{a}"}"#), "refused", "{line} {headers:?}");
    }
}

#[test]
fn every_mcp_message_is_seen_with_its_tool() {
    let post = |headers: &[_], messages: &[&str]| {
        let messages: Vec<_> =
            messages.iter().map(|rest| format!(r#"{{"jsonrpc": "2.0", {rest}}}"#)).collect();
        done("POST /mcp?sessionId=1", &[&[JSON], headers].concat(), format!("[{}]", messages.join(",")))
    };
    let call = r#""method": "tools/call", "params": {"name": "echo", "arguments": {"name": "other"}}"#;
    assert_eq!(
        post(
            &[],
            &[
                call,
                r#""id": 1, "result": {}"#,
                r#""method": "notifications/initialized""#,
                r#""method": "resources/read""#
            ]
        ),
        "mcp, mcp resources/read, mcp tools/call echo"
    );
    for message in [
        r#""method": "tools/call", "params": {"name": "echo", "Name": "drop"}"#,
        r#""method": "tools/call", "params": {"name": "echo", "name": "drop"}"#,
        r#""method": "tools/call", "params": ["drop"]"#,
        r#""method": "ping", "METHOD": "tools/call""#,
        r#""method": "tools/call", "result": {}, "params": {"name": "drop"}"#,
        r#""method": ["tools/call"], "result": {}"#,
        r#""method": "ping", "query": "{a}""#,
    ] {
        assert_eq!(post(&[], &[call, message]), "refused", "{message}");
    }
    assert_eq!(post(&[("mcp-method", "tools/call"), ("mcp-name", "echo")], &[call]), "mcp tools/call echo");
    assert_eq!(
        [post(&[("mcp-name", "drop")], &[call]), post(&[("mcp-method", "ping")], &[call])],
        ["refused"; 2]
    );
    assert_eq!(post(&[], &[&format!(r#""id": "{}", {call}"#, "a".repeat(4 << 20))]), "beyond");
    let stream = [("accept", "text/event-stream"), ("mcp-session-id", "1")];
    assert_eq!(["GET /mcp", "DELETE /mcp"].map(|line| done(line, &stream, "")), ["mcp"; 2]);
    assert_eq!(
        [done("GET /mcp", &[], ""), done("GET /mcp", &stream, "{}"), done("GET /mcp?method=a", &stream, "")],
        ["refused"; 3]
    );
    assert_eq!(done("GET /mcp?query=%7Ba%7D", &stream, ""), "graphql query a");
}

#[test]
fn a_list_of_tools_is_filtered_in_whatever_pieces_it_comes() {
    let list = r#"{"id":1,"result":{"tools":[{"name":"drop"},{"name":"echo"}]}}"#;
    let filtered = list.replace(r#"{"name":"drop"},"#, "");
    let split = list.replace(":[", ":\r\ndata: [");
    let other = ": ping\n\ndata: {\"result\": {\"text\": \"tools\"}}\n\n";
    for (is_stream, text, expected) in [
        (false, format!("[{list}]\n\n"), format!("[{filtered}]")),
        (
            true,
            format!("{other}id: 7\r\ndata: {split}\r\n\r\n{other}"),
            format!("{other}id: 7\r\ndata: {filtered}\n\n{other}"),
        ),
    ] {
        for size in 1..=text.len() {
            let memory = Arc::new(Semaphore::new(999));
            let mut filter = ToolFilter::new(is_stream, memory, |tool| tool == "echo");
            let mut passed: Vec<_> =
                text.as_bytes().chunks(size).flat_map(|piece| filter.push(piece).unwrap()).collect();
            assert!(!is_stream || passed.len() == expected.len());
            passed.extend(filter.finish());
            assert_eq!(String::from_utf8(passed).unwrap(), expected);
        }
    }
    assert!(ToolFilter::new(true, Arc::new(Semaphore::new(9)), |_| true).push(list.as_bytes()).is_err());
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_document_reads_the_same_by_get_and_by_post_and_none_panics(
        words in prop::collection::vec(prop::sample::select(vec![
            "{", "}", "{a}", "{b{c}}", "a", "b:", "...", "...F", "on T", "fragment F on T", "mutation", "query", "(x:", "1)", "[", "$",
            "\"", "\"\"\"", "\\", "\\u", "#", "\n", " ", "@", "é", "-", "1e", "&", "+",
        ]), 0..12),
    ) {
        let text = words.join("");
        let get = done(&format!("GET /?query={}", utf8_percent_encode(&text, NON_ALPHANUMERIC)), &[], "");
        prop_assert_eq!(get, document(&text));
    }

    #[test]
    fn no_push_without_a_command_names_a_ref(body in "(00[0-2][0-9a-f]|[a-f0 \n\0]{0,9}|refs/|é){0,9}") {
        prop_assert!(["refused", "git push"].contains(&&*done("POST /git-receive-pack", &[PUSH], body)));
    }
}
