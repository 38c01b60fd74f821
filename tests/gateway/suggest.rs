//! `cloche policy suggest`, from the log of a real job.

use cloche_tests::daemons::{Daemon, as_user};
use cloche_tests::{Server, Site, TOKEN};

const JOB: &str = r#"set -e
get() { curl -sf --path-as-is -o /dev/null "$@"; }
get -H "Authorization: Bearer $TOKEN" https://code.test/whoami
get $(seq -f 'https://code.test/issues/%g/comments?page=1' 12) https://code.test/projects/acme%2Fapp >/dev/null
get -d hello https://code.test/issues/3/comments
git clone -q https://me:$TOKEN@code.test/repo.git /tmp/work 2>/dev/null
get http://plain.test/debian/./Packages
get --http2 http://plain.test:8080/upgraded
/usr/bin/python3 -c "import socket; socket.create_connection(('code.test', 443)).close()"
/usr/bin/python3 -c "import socket; link = socket.create_connection(('db.test', 8080)); link.send(b'\0\r\n\r\n'); link.recv(1)"
TOKEN=none /usr/bin/python3 /job/websocket.py
echo passed"#;

#[test]
fn a_job_passes_under_the_policy_suggested_from_its_log_and_little_else_does() {
    let (code, chat, plain) =
        (Server::start_with_http2("code.test"), Site::new("api.test"), Server::start("plain.test", 80));
    let _chat = Daemon::python(&chat, 443, include_str!("programs/websocket_server.py"));
    let (_upgraded, db) =
        (Server::start_at("plain.test", (plain.ip, 8080).into()), Server::start("db.test", 8080));
    code.git(&["branch"]);
    code.write("job/run", JOB);
    code.write("job/websocket.py", include_str!("programs/websocket_client.py"));
    let known = [chat.flags(), plain.flags(), db.flags()].concat().join(" ");
    let run = |flags: &str, command: &str| {
        as_user(
            &code,
            &[],
            &format!("TOKEN={TOKEN} cloche run $KNOWN {known} -v ./job:/job {flags} -- {command}"),
        )
    };
    let passed = ("you are TOKEN! 1000\npassed\n".to_owned(), String::new());
    assert_eq!(
        run("--allow '*' --allow '*:8080' --inspect --secret TOKEN@code.test --log log", "sh /job/run"),
        passed
    );

    let (policy, notes) = as_user(&code, &[], "cloche policy suggest log | tee suggested.yaml");
    insta::assert_snapshot!(policy + &notes);
    assert_eq!(
        as_user(&code, &[], "cloche policy validate suggested.yaml"),
        ("valid\n".into(), String::new())
    );
    assert_eq!(run("-f suggested.yaml", "sh /job/run"), passed);

    let others = "curl -s -o /dev/null -w '%{http_code} ' https://code.test/issues/99/comments \
        --next -s -o /dev/null -w '%{http_code} ' https://code.test/issues/3 \
        --next -s -o /dev/null -w '%{http_code} ' -d hello https://code.test/issues/4/comments \
        --next -s -o /dev/null -w '%{http_code} ' https://plain.test/";
    assert_eq!(run("-f suggested.yaml --log more", others).0, "200 403 403 403 ");
    run("--log more", "curl -s http://plain.test:9/");
    code.write("more", code.read("more").replace(r#""port":9,"#, r#""port":0,"#));
    assert!(code.read("more").contains(r#""port":0,"#));
    let more = as_user(&code, &[], "cloche policy suggest more --denied").0;
    assert!(more.contains("\n    - \"POST code.test:443/issues/4/comments\" # WRITE\n"), "{more}");
}
