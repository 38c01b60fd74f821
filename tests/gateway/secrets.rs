//! Where a value comes from, and where it goes.

use std::time::Duration;

use cloche::{Mount, Place, Placeholder, PolicyFile, Reason, Sandbox, Secret};
use cloche_tests::{Server, TOKEN, outcome, run, sh};

use crate::{boot, reasons, statuses};

const AWKWARD: &str = r#"mari/gold+"7f3a\&9c=1e5b"#;

#[tokio::test]
async fn each_place_gets_the_value_in_its_own_syntax_and_every_echo_is_masked() {
    let server = Server::start_with_http2("api.test");
    let secret =
        Secret::new("TOKEN", AWKWARD).host("api.test").places([Place::Path, Place::Query, Place::Body]);
    let (sandbox, encoded) = (
        boot(server.known_to(Sandbox::builder()).secret(secret)).await,
        "mari%2Fgold%2B%227f3a%5C%269c%3D1e5b",
    );
    let padding = " ".repeat(2 << 20);
    for version in ["--http1.1", "--http2", "--http1.0 --no-alpn"] {
        for (flags, feed, body) in [
            ("-d k=$TOKEN", "true", format!("k={encoded}")),
            (r#"--json "[\"$TOKEN\"]""#, "true", serde_json::json!([AWKWARD]).to_string()),
            ("-T -", "printf $TOKEN", AWKWARD.into()),
            (
                "-H Content-Type: --data-binary @-",
                "printf '%2097152s%s' '' $TOKEN",
                format!("{padding}{AWKWARD}"),
            ),
        ] {
            if version.contains("1.0") && flags == "-T -" {
                continue;
            }
            let script = format!(
                "{feed} | curl -sS {version} -H \"X-Key: $TOKEN\" {flags} https://api.test/repeat/$TOKEN?k=$TOKEN | sed s/$TOKEN/P/g"
            );
            let (said, request) = (sh(&sandbox, &script).await, server.received().pop().unwrap());
            assert!(
                request.target == format!("/repeat/{encoded}?k={encoded}") && request.body == body,
                "{flags}"
            );
            assert!(
                said.starts_with("/repeat/P?k=P ")
                    && !said.contains("7f3a")
                    && request.headers.contains("x-key: cloche_")
            );
        }
    }
    assert_eq!(
        statuses(&sandbox, "-d $(yes $TOKEN | head -n 257 | tr -d '\\n') https://api.test/").await,
        "403"
    );
}

#[tokio::test]
async fn a_body_that_a_rule_has_read_keeps_its_length_when_a_value_is_put_in() {
    let server = Server::start("api.test", 443);
    let secret = Secret::new("TOKEN", "marigold").host("api.test").places([Place::Body]);
    let builder = server.known_to(Sandbox::builder()).allow("{rule: api.test/graphql, graphql: {}}");
    let sandbox = boot(builder.secret(secret)).await;
    let post = r#"--json "{\"query\":\"{a}#$TOKEN\"}" https://api.test/graphql"#;
    assert_eq!(statuses(&sandbox, post).await, "200");
    let request = server.received().pop().unwrap();
    assert!(request.body == r#"{"query":"{a}#marigold"}"# && request.headers.contains("content-length: 24"));
}

#[tokio::test]
async fn no_secret_is_added_that_the_guest_already_has() {
    let site = cloche_tests::Site::new("api.test");
    let (inside, outside) = (site.write("work/token", "made-up-one"), site.write("token", "made-up-two"));
    let builder = Sandbox::builder().env("OTHER", "made-up-three").env("A", "old");
    let sandbox = boot(builder.workspace(cloche::Workspace::review(site.path("work")))).await;
    let add = async |secret: Secret| {
        sandbox.add_secret(secret.host("api.test")).await.map_err(|error| error.to_string())
    };
    assert!(add(Secret::from_file("A", inside)).await.unwrap_err().contains("would expose"));
    assert!(add(Secret::new("A", "made-up-three")).await.unwrap_err().contains("the variable `OTHER`"));
    add(Secret::from_file("A", outside)).await.unwrap();
    assert!(sh(&sandbox, "echo $A").await.starts_with("cloche_"));
}

#[test]
fn the_guest_has_no_say_in_which_cas_are_trusted() {
    let server = Server::start("api.test", 443);
    let (bundle, work) = (server.write("work/cas/all.pem", "trusted\n"), server.path("work"));
    for (variable, value) in
        [("SSL_CERT_FILE", "work/cas/all.pem"), ("SSL_CERT_DIR", "/etc/ssl/certs:work/cas")]
    {
        let cloche = |mode: &str| {
            let mut command =
                run(&[format!("--workspace={}{mode}", work.display())], "echo added >>cas/all.pem");
            outcome(command.current_dir(server.path("")).env(variable, value).output())
        };
        let (code, _, stderr) = cloche(":rw");
        assert!(code == 125 && stderr.contains(&format!("the CAs that {variable} names")), "{stderr}");
        let (code, _, stderr) = cloche("");
        assert!(code == 0 && stderr.contains("0 changes pending, 1 left out"), "{stderr}");
    }
    assert_eq!(std::fs::read_to_string(bundle).unwrap(), "trusted\n");
}

#[tokio::test]
async fn a_policy_file_narrows_headers_shapes_the_placeholder_and_delivers_it_as_a_file() {
    let [api, files] = ["api.test", "files.test"].map(|name| Server::start(name, 443));
    let value = "ghp_MadeUp0123456789MadeUp0123456789abcd";
    api.write("token", format!("{value}\n"));
    let policy = "network: { allow: [{ rule: '*.test' }] }\nsecrets:\n  GH:\n    hosts: [api.test, files.test]\n    from: { file: token }\n    \
        headers: [Authorization]\n    placeholder: { shaped: true, file: /root/.config/gh/token }\n";
    let builder = PolicyFile::load(api.write("p.yaml", policy)).unwrap().into_builder();
    let sandbox = boot(api.known_to(files.known_to(builder))).await;
    let placeholder = sh(&sandbox, "cat /root/.config/gh/token").await;
    assert!(placeholder.starts_with("ghp_") && placeholder.len() == value.len() && placeholder != value);
    assert_eq!(
        statuses(&sandbox, "-H \"Authorization: $GH\" -A $GH https://api.test/ https://files.test/").await,
        "200 200"
    );
    for headers in [api, files].map(|server| server.received().pop().unwrap().headers) {
        assert!(
            headers.contains(&format!("authorization: {value}"))
                && headers.contains(&format!("user-agent: {placeholder}"))
        );
    }

    let folder = tempfile::tempdir().unwrap();
    let secret = Secret::new("GH", value)
        .host("api.test")
        .placeholder(Placeholder::Shaped)
        .placeholder_file("/mnt/token");
    let error = Sandbox::builder()
        .mount(Mount::new(folder.path(), "/mnt").writable())
        .secret(secret)
        .create()
        .await
        .unwrap_err();
    assert!(
        error.to_string().contains("one of your folders") && folder.path().read_dir().unwrap().count() == 0
    );
}

#[tokio::test]
async fn a_command_is_run_again_once_its_value_has_expired_and_a_failure_denies() {
    let server = Server::start("api.test", 443);
    let secret = |ttl| {
        let script = format!("cd {} && echo >>runs && cat value", server.path("").display());
        server.known_to(Sandbox::builder()).secret(
            Secret::from_command("TOKEN", ["sh", "-c", &script])
                .ttl(Duration::from_secs(ttl))
                .host("api.test"),
        )
    };
    let (ask, sent) = ("-Z --no-progress-meter -H \"X-Key: $TOKEN\" 'https://api.test/[1-4]'", || {
        server.received().pop().unwrap().headers
    });
    server.write("value", TOKEN);
    let (lasting, brief) = (boot(secret(3600)).await, boot(secret(3)).await);
    server.write("value", "second-value");
    tokio::time::sleep(Duration::from_secs(3)).await;
    assert!(statuses(&lasting, ask).await == "200 200 200 200" && sent().contains(TOKEN));
    assert!(statuses(&brief, ask).await == "200 200 200 200" && sent().contains("second-value"));
    assert_eq!(server.read("runs").len(), 3);

    server.write("value", "");
    tokio::time::sleep(Duration::from_secs(3)).await;
    assert_eq!(
        (statuses(&brief, ask).await, reasons(&brief)),
        ("403 403 403 403".into(), vec![Reason::SecretUnavailable])
    );
    assert_eq!(statuses(&brief, "https://api.test/").await, "200");

    server.write("value", "third-value");
    assert_eq!(
        statuses(&lasting, "-H \"X-Key: $TOKEN\" https://api.test/401 https://api.test/").await,
        "401 200"
    );
    assert!(sent().contains("third-value"));
}

#[tokio::test]
async fn a_command_that_the_guest_could_change_is_never_run() {
    let server = Server::start("api.test", 443);
    let script = server.write("work/token.sh", "echo >>\"$0.ran\"; echo made-up-value");
    std::os::unix::fs::symlink(&script, server.path("link")).unwrap();
    let create = async |script: &std::path::Path, mount: Mount| {
        let secret = Secret::from_command("TOKEN", ["sh".as_ref(), script]).host("api.test");
        Sandbox::builder().mount(mount).secret(secret).create().await
    };
    let mount = || Mount::new(server.path("work"), "/work");
    for path in
        [&script, &server.path("link"), &server.path("work"), &format!("-c . {}", script.display()).into()]
    {
        assert!(
            create(path, mount().writable())
                .await
                .unwrap_err()
                .to_string()
                .contains("the guest can write to")
        );
    }
    assert_eq!(server.read("work/token.sh.ran"), "");
    create(&script, mount()).await.unwrap();
    assert_eq!(server.read("work/token.sh.ran"), "\n");
}
