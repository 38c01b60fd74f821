//! The example that wraps a real MCP server.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use cloche_tests::program;
use serde_json::{Value, json};

#[test]
fn a_wrapped_server_uses_its_folder_and_sees_nothing_beside_it() {
    let root = tempfile::tempdir().unwrap();
    let (notes, beside) = (root.path().join("notes"), root.path().join("beside"));
    std::fs::create_dir(&notes).unwrap();
    std::fs::write(&beside, "private").unwrap();
    let installed = Path::new(&std::env::var("CLOCHE_TEST_TOOLS").unwrap()).join("mcp");
    let mut command = Command::new(program("example-mcp"));
    let mut server =
        command.arg(installed).arg(&notes).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut requests, mut replies) =
        (server.stdin.take().unwrap(), BufReader::new(server.stdout.take().unwrap()).lines());
    let mut ask = |method: &str, params: Value| {
        writeln!(requests, "{}", json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}))
            .unwrap();
        serde_json::from_str::<Value>(&replies.next().unwrap().unwrap()).unwrap()["result"].take()
    };

    let hello = json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}});
    assert!(ask("initialize", hello)["serverInfo"]["name"].as_str().unwrap().contains("filesystem"));
    let mut call = |name: &str, arguments: Value| {
        ask("tools/call", json!({"name": name, "arguments": arguments}))["content"][0]["text"].to_string()
    };
    call("write_file", json!({"path": notes.join("note"), "content": "written"}));
    assert_eq!(std::fs::read_to_string(notes.join("note")).unwrap(), "written");
    assert_eq!(call("read_text_file", json!({"path": notes.join("note")})), "\"written\"");
    assert!(call("read_text_file", json!({"path": beside})).contains("ENOENT"));
    drop(requests);
    assert!(server.wait().unwrap().success());
}
