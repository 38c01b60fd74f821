//! The account of a run.

use cloche_tests::daemons::as_user;
use cloche_tests::{Server, TOKEN};
use serde_json::{Value, json};

#[test]
fn it_tells_what_was_given_reached_refused_and_changed_and_holds_no_secret() {
    let server = Server::start("api.test", 443);
    server.write("work/old", "");
    let receipt = |flags: &str, script: &str| {
        let flags =
            format!("--receipt r.json $KNOWN -w work --secret T@api.test --secret U@api.test {flags}");
        let (text, _) = as_user(
            &server,
            &[],
            &format!(
                "T={TOKEN} U=another-value cloche run {flags} -- sh -c '{script}' >/dev/null; cat r.json"
            ),
        );
        assert!(!text.contains(TOKEN));
        serde_json::from_str::<Value>(&text).unwrap()
    };
    let busy = receipt(
        "",
        "curl -H \"X-Key: $T\" https://api.test/; curl http://other.test/; rm old; touch new; exit 3",
    );
    let expected = json!({
        "version": 1, "image": "host", "image_digest": null, "engine": "process", "exit_status": 3, "error": null, "is_complete": true,
        "hosts": ["api.test:443"], "secrets": ["T"],
        "denials": [{ "host": "other.test", "port": 80, "reason": "no_matching_rule", "request": null }],
        "files": [{ "path": "new", "kind": "added", "standing": "pending" }, { "path": "old", "kind": "removed", "standing": "pending" }],
    });
    expected.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(busy[key], *value, "{key}"));
    assert!(busy["jail"].is_string() && busy["change_set"].is_string());

    let (idle, wider) = (receipt("", "true"), receipt("--allow other.test --timeout 100ms", "sleep 99"));
    assert_eq!(
        (&idle["hosts"], &idle["files"], &wider["exit_status"]),
        (&json!([]), &json!([]), &json!(124))
    );
    assert!(idle["policy_hash"] == busy["policy_hash"] && idle["policy_hash"] != wider["policy_hash"]);
}

#[tokio::test]
async fn it_lists_live_changes_and_admits_a_gap() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut sandbox = crate::boot(cloche::Sandbox::builder().receipt(file.path())).await;
    sandbox.deny("a.test").await.unwrap();
    crate::python(
        &sandbox,
        "import socket\nfor port in range(1000, 1300): socket.socket().connect_ex(('a.test', port))",
    )
    .await;
    sandbox.close().await.unwrap();
    let receipt: Value = serde_json::from_reader(file.reopen().unwrap()).unwrap();
    assert_eq!(
        (&receipt["policy_changes"], &receipt["is_complete"]),
        (&json!(["deny a.test"]), &json!(false))
    );
}

#[test]
fn it_replaces_no_other_file_of_the_sandboxs() {
    let script = "echo '{}' >p; for flag in -f --log; do cloche run $flag p --receipt ./p -- true 2>&1 | grep -c 'would replace'; done; cat p";
    assert_eq!(as_user(&Server::start("api.test", 443), &[], script).0, "1\n1\n{}\n");
}

#[test]
fn the_guest_cannot_write_it() {
    let server = Server::start("api.test", 443);
    let script = "mkdir work; for file in r.json work/r.json; do
        cloche run --receipt $file -w work:rw -- true 2>&1 | grep -c 'could forge'; test -s $file; echo $?; done";
    assert_eq!(as_user(&server, &[], script).0, "0\n0\n1\n1\n");
}
