//! The machine-wide ceiling, at creation and on each change.

use cloche_tests::daemons::as_user;
use cloche_tests::{Server, TOKEN};
use serde_json::{Value, json};

fn under(ceiling: &str) -> Server {
    let server = Server::start("api.test", 443);
    let ceiling = ceiling
        .replace("ROUTE", &format!("resolve: {{ api.test: {} }}, upstream_ca: [../../ca.pem]", server.ip));
    server.write("config/cloche/policy.yaml", format!("ceiling: {ceiling}"));
    server
}

#[test]
fn a_sandbox_beyond_the_ceiling_is_not_created() {
    let server = under(
        "{ network: { allow: [GET api.test/v1/**, '*.b.test'], ROUTE }, secrets: { T: { hosts: [api.test] } }, \
         mounts: [../../work, '../../work/out:rw'], pass_env: [PATH], ports: [] }",
    );
    server.write("work/out/file", "");
    server.write("other/file", "");
    server.write("command.yaml", "secrets: { T: { hosts: [api.test], from: { command: [touch, ran] } } }");
    server.write("step.yaml", "setup: [{ run: 'true', pass_env: [T] }]\nimage: none");
    let run = |flags: &str| {
        let command = "curl -s -H \"X-Key: $T\" https://api.test/v1/a";
        as_user(&server, &[], &format!("T={TOKEN} cloche run $KNOWN {flags} -- sh -c '{command}'; echo $?"))
    };
    let within = "--allow 'GET api.test/v1/*' --allow a.b.test --secret T@api.test -w work -v work/out:/out:rw -e PATH";
    assert_eq!(run(within), ("ok\n0\n".into(), String::new()));
    for (flags, words) in [
        ("--allow api.test/v1/**", "`api.test/v1/**` allows POST https://api.test/v1"),
        ("--allow '**.b.test'", "allows x.x.b.test:443"),
        ("--secret T@api.test", "`api.test` allows api.test:443"),
        ("--allow a.b.test --resolve a.b.test=127.0.0.1", "at the address 127.0.0.1"),
        ("--allow a.b.test --secret T@a.b.test", "the secret `T` reaches a.b.test:443"),
        ("-f command.yaml", "comes from running `touch ran`"),
        ("-f step.yaml", "your variable `T`"),
        ("--proxy http://proxy.test:3128", "the `proxy`"),
        ("-w work:rw", "can write to"),
        ("-w other", "can read a copy of"),
        ("-p 0:80", "is published"),
    ] {
        let (stdout, stderr) = run(flags);
        assert!(
            stdout == "125\n" && stderr.contains("ceiling") && stderr.contains(words),
            "{flags}: {stderr}"
        );
    }
    assert!(server.received().len() == 1 && !server.path("ran").exists());
    let (stdout, stderr) = as_user(&server, &[], "cloche policy validate command.yaml");
    assert!(stdout == "valid\n" && stderr.contains("beyond the machine-wide ceiling"), "{stderr}");
}

#[test]
fn a_key_that_is_left_out_bounds_nothing_and_a_blank_one_grants_nothing() {
    let status =
        |ceiling, flags| as_user(&under(ceiling), &[], &format!("cloche run {flags} -- true; echo $?")).0;
    assert_eq!(status("{ mounts: [] }", "--allow '*'"), "0\n");
    assert_eq!(status("\n  network:\n", "-e PATH"), "0\n");
    assert_eq!(status("\n  network:\n", "--allow a.test"), "125\n");
    assert_eq!(status("", ""), "125\n");
}

#[test]
fn a_change_beyond_the_ceiling_is_refused_and_changes_nothing() {
    let server = under(
        "{ network: { allow: [api.test], deny: [api.test/admin/**], ROUTE }, secrets: { T: { hosts: [api.test, b.test] } } }",
    );
    let options = json!({"resolve": {"api.test": server.ip}, "upstream_ca": [server.ca()]});
    let call = |name: &str, argument: Value| json!({"call": format!("sandbox.{name}"), "arguments": [argument], "options": {}});
    let secret = |host| call("add_secret", json!({"name": "T", "hosts": [host], "value": TOKEN}));
    let get = |path: &str| call("exec", json!(["curl", "-sf", format!("https://api.test{path}")]));
    let steps = [
        (json!({"call": "create", "arguments": [], "options": options}), "ok"),
        (call("allow", json!("api.test")), "beyond_ceiling"),
        (secret("b.test"), "beyond_ceiling"),
        (get("/a"), "denied"),
        (call("deny", json!("api.test/admin/**")), "ok"),
        (call("allow", json!("api.test")), "ok"),
        (call("revoke", json!("api.test/admin/**")), "beyond_ceiling"),
        (get("/a"), "ok"),
        (get("/admin/a"), "denied"),
        (secret("api.test:8443"), "beyond_ceiling"),
        (secret("api.test"), "ok"),
    ];
    server.write("steps", steps.iter().map(|(step, _)| format!("{step}\n")).collect::<String>());
    let (stdout, stderr) = as_user(&server, &[], "player <steps");
    let brief = |line| {
        let reply: Value = serde_json::from_str(line).unwrap();
        let done = if reply["result"]["success"] == false { "denied" } else { "ok" };
        reply["error"]["code"].as_str().unwrap_or(done).to_owned()
    };
    assert_eq!(
        stdout.lines().map(brief).collect::<Vec<_>>(),
        steps.map(|(_, expected)| expected),
        "{stdout}{stderr}"
    );
}
