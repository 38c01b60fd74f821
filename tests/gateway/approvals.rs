//! Requests that wait for an answer.

use std::fs::File;
use std::io::Write;
use std::time::Duration;

use cloche::{Approvals, ErrorCode, Reason, Reply, Sandbox, Secret};
use cloche_tests::daemons::as_user;
use cloche_tests::{Server, TOKEN, program, read_until, sh};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, tcgetattr};

use crate::{boot, reasons, statuses, with_token_for};

/// curl's statuses, if its requests are answered in turn; and what was asked.
async fn answered(sandbox: &Sandbox, arguments: &str, replies: &[Reply]) -> (String, Vec<String>) {
    let (mut approvals, mut asked) = (sandbox.approvals().await.unwrap(), Vec::new());
    let answer = async {
        for reply in replies {
            let approval = approvals.next().await.unwrap();
            asked.push(sandbox.answer(&approval.id, *reply).await.unwrap().request());
        }
        panic!("it also asked for {:?}", approvals.next().await);
    };
    let statuses =
        tokio::select! { statuses = statuses(sandbox, arguments) => statuses, () = answer => unreachable!() };
    (statuses, asked)
}

#[tokio::test]
async fn a_connection_is_allowed_once_for_the_sandbox_or_never() {
    let server = Server::start("api.test", 443);
    let (url, asking) = ("https://api.test/", || boot(server.known_to(Sandbox::builder()).ask(true)));
    let sandbox = asking().await;
    assert_eq!(answered(&sandbox, url, &[Reply::Deny]).await, ("403".into(), vec!["api.test:443".into()]));
    assert!(server.received().is_empty());
    assert_eq!(answered(&sandbox, url, &[Reply::Once]).await.0, "200");
    assert_eq!(answered(&sandbox, url, &[Reply::Sandbox]).await, ("200".into(), vec!["api.test:443".into()]));
    assert_eq!(answered(&sandbox, url, &[]).await.0, "200");
    // It was for that port alone.
    assert_eq!(answered(&sandbox, "http://api.test/", &[Reply::Never]).await.1, ["api.test:80"]);
    assert_eq!(answered(&sandbox, "http://api.test/", &[]).await.0, "403");
    assert_eq!(answered(&asking().await, url, &[Reply::Deny]).await.1, ["api.test:443"]);
    assert_eq!(
        sandbox.answer("00000000", Reply::Once).await.unwrap_err().code(),
        ErrorCode::ApprovalNotFound
    );
}

#[tokio::test]
async fn a_request_is_asked_about_with_what_it_would_gain_and_the_secrets_that_it_could_carry() {
    let server = Server::start("api.test", 443);
    let sandbox = boot(with_token_for(&server).allow("GET api.test/a").ask(true)).await;
    let mut approvals = sandbox.approvals().await.unwrap();
    let (status, approval) = tokio::join!(statuses(&sandbox, "-d x 'https://api.test/b?key=1'"), async {
        sandbox.answer(&approvals.next().await.unwrap().id, Reply::Once).await.unwrap()
    });
    assert_eq!((&*status, approval.request()), ("200", "POST api.test:443/b".into()));
    assert_eq!(
        (approval.rules, approval.secrets),
        (vec!["POST api.test:443/b".to_owned()], vec!["TOKEN".to_owned()])
    );
    assert_eq!(approval.gains, ["`POST api.test:443/b` allows POST https://api.test/b"]);
    // Once is one request, even on one connection.
    let (said, asked) =
        answered(&sandbox, "https://api.test/{a,b,b,b,b}", &[Reply::Once, Reply::Deny, Reply::Sandbox]).await;
    assert_eq!((&*said, asked.len()), ("200 200 403 200 200", 3));
}

#[tokio::test]
async fn nobody_is_asked_about_a_deny_a_protocol_rule_or_this_machine() {
    let server = Server::start("api.test", 443);
    let builder =
        server.known_to(Sandbox::builder()).ask(true).allow("{rule: api.test/graphql, graphql: {}}");
    let sandbox = boot(
        builder
            .allow("{rule: git.test, programs: [/usr/bin/git]}")
            .deny("bad.test")
            .deny("api.test/admin/**"),
    )
    .await;
    let mutation = r#"--json '{"query": "mutation { a }"}' https://api.test/graphql"#;
    for arguments in [
        "http://bad.test/",
        "http://git.test/",
        "https://api.test/admin/a",
        mutation,
        "http://host.internal/",
        "http://10.1.2.3/",
    ] {
        assert_eq!(answered(&sandbox, arguments, &[]).await.0, "403", "{arguments}");
    }
    assert_eq!(answered(&sandbox, "https://api.test/other", &[Reply::Once]).await.0, "200");
}

#[tokio::test]
async fn silence_is_a_deny_and_repeats_are_one_question_and_a_flood_is_bounded() {
    let server = Server::start("api.test", 443);
    let asking = || server.known_to(Sandbox::builder()).ask(true);
    let sandbox = boot(asking().ask_timeout(Duration::from_millis(300))).await;
    assert!(sh(&sandbox, "curl -s https://api.test/").await.contains("nobody answered within 300ms"));

    let sandbox = boot(asking()).await;
    let flood = "import socket\nheld = [socket.socket() for _ in range(60)]\nfor n, each in enumerate(held):\n \
        each.setblocking(False); each.connect_ex(('api.test', 443 if n < 30 else 1000 + n))\nimport time; time.sleep(999)";
    let _flood = sandbox.spawn(["python3", "-c", flood]).await.unwrap();
    while sandbox.denials().len() < 15 {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    let waiting = Approvals::list().await.unwrap();
    let ports: Vec<_> =
        waiting.iter().filter(|it| it.sandbox == sandbox.info().id).map(|it| it.port).collect();
    assert_eq!((ports.len(), ports.iter().filter(|port| **port == 443).count()), (16, 1));
    assert!(sandbox.denials()[0].to_string().contains("too many requests wait"));
}

#[tokio::test]
async fn a_callback_vetoes_what_a_rule_allows_and_no_secret_leaves() {
    let server = Server::start("api.test", 443);
    let secret = Secret::new("TOKEN", TOKEN).host("api.test");
    let sandbox = boot(server.known_to(Sandbox::builder()).secret(secret).vet(true)).await;
    let decide =
        async |it: cloche::Approval| if it.path.as_deref() == Some("/a") { Reply::Once } else { Reply::Deny };
    sandbox.on_approval(decide).await.unwrap();
    assert_eq!(
        statuses(&sandbox, "-H \"X-Key: $TOKEN\" https://api.test/{a,b,a} http://other.test/").await,
        "200 403 200 403"
    );
    assert_eq!(
        (server.received().len(), reasons(&sandbox)),
        (2, vec![Reason::Vetoed, Reason::NoMatchingRule])
    );
}

#[tokio::test]
async fn a_vetter_is_shown_nothing_that_misleads_and_never_is_remembered() {
    let server = Server::start("api.test", 443);
    let sandbox = boot(with_token_for(&server).vet(true)).await;
    let long = format!("https://api.test/{}", "a".repeat(1024));
    for arguments in
        ["https://api.test/a/../b", "-H 'X-HTTP-Method-Override: DELETE' https://api.test/a", &long]
    {
        assert_eq!(answered(&sandbox, arguments, &[]).await.0, "403", "{arguments}");
    }
    assert_eq!(
        answered(&sandbox, "https://api.test/{a,a,b}", &[Reply::Never, Reply::Once]).await.0,
        "403 403 200"
    );
}

#[tokio::test]
async fn a_late_answer_sends_only_what_was_shown_and_is_still_wanted() {
    let server = Server::start("api.test", 443);
    let sandbox = boot(with_token_for(&server).allow("GET api.test/").ask(true)).await;
    let mut approvals = sandbox.approvals().await.unwrap();
    let client = sandbox.spawn(["curl", "-d", "left", "https://api.test/pay"]).await.unwrap();
    let abandoned = approvals.next().await.unwrap();
    client.control().kill();
    while sandbox.denials().is_empty() {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    let (status, ()) = tokio::join!(statuses(&sandbox, "-d x https://api.test/pay/"), async {
        let other = approvals.next().await.unwrap();
        sandbox.answer(&abandoned.id, Reply::Once).await.unwrap();
        sandbox.answer(&other.id, Reply::Deny).await.unwrap();
    });
    assert_eq!((&*status, server.received().len()), ("403", 0));
    assert_eq!(answered(&sandbox, "-d x https://api.test/pay", &[Reply::Once]).await.0, "200");
}

#[test]
fn a_pipe_gets_no_prompt_and_ctrl_c_at_one_interrupts() {
    let server = Server::start("api.test", 443);
    // The denial may reach the guest before the signal does.
    let run = r#"cloche run --ask --ask-timeout $0 -- sh -c "curl -s http://api.test/; sleep $0""#;
    let typed = "import os, pty, sys\npid, user = pty.fork()\npid or os.execvp('sh', ['sh', '-c', *sys.argv[1:]])\nseen = b''\ntry:\n \
        while b'to deny' not in seen: seen += os.read(user, 999) or exit()\n os.write(user, b'\\x03')\nexcept OSError: pass\n\
        print(b'waits: see' in seen, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))";
    server.write("typed.py", typed);
    server.write("direct", format!("exec {run}"));
    server.write("piped", format!("{run} | cat"));
    let script = "python3 typed.py \"$(cat piped)\" 1s; python3 typed.py \"$(cat direct)\" 1m";
    assert_eq!(as_user(&server, &[], script).0, "True 0\nFalse 130\n");
}

#[test]
fn another_shell_answers_and_a_detached_sandbox_keeps_the_rule_and_the_ceiling_holds() {
    let server = Server::start("api.test", 443);
    let ceiling = format!(
        "{{ allow: [api.test], resolve: {{ api.test: {} }}, upstream_ca: [../../ca.pem] }}",
        server.ip
    );
    server.write("config/cloche/policy.yaml", format!("ceiling: {{ network: {ceiling} }}"));
    let script = r#"cloche create --name dev --ask --max-age 2m $KNOWN; get() { cloche exec dev -- curl -s "$1" </dev/null | head -n1; }
        answer() { until cloche approvals ls | grep . >listed; do sleep 0.05; done; cloche approvals "$@" $(head -c8 listed); wait; }
        get https://other.test/; get https://api.test/ & answer dismiss; tail -n1 listed; get https://api.test/ & answer allow
        cloche stop dev; cloche start dev; get https://api.test/; cloche rm dev; ls data/approvals"#;
    let (said, _) = as_user(&server, &["setsid", "-w"], script);
    let expected = "dev\ncloche denied other.test:443: no rule allows it (it is beyond the machine-wide ceiling)\n\
        cloche denied api.test:443: no rule allows it (it was refused when asked)\n  + `api.test:443` allows api.test:443\nok\nok\n";
    assert_eq!(said, expected);
}

#[test]
fn on_a_terminal_only_the_code_in_the_prompt_allows() {
    let server = Server::start("api.test", 443);
    for tty in [&[][..], &["-t"]] {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let mut user = File::from(openpt(flags).unwrap());
        unlockpt(&user).unwrap();
        let terminal = File::from(ioctl_tiocgptpeer(&user, flags).unwrap());
        let script = "for try in 1 2 3; do curl -so /dev/null -w \"try $try: %{http_code};\" https://api.test/; done; read line; echo got $line";
        let mut run = std::process::Command::new("setsid");
        run.args(["--ctty", "--wait"])
            .arg(program("cloche"))
            .args(["run", "--ask"])
            .args(tty)
            .args(server.flags());
        let end = || terminal.try_clone().unwrap();
        let mut child =
            run.args(["--", "sh", "-c", script]).stdin(end()).stdout(end()).stderr(end()).spawn().unwrap();
        let prompt = |user: &mut File| {
            let shown = read_until(user, "Enter to deny: ");
            assert!(shown.contains("+ `api.test:443` allows"), "{shown}");
            let code = shown.rsplit_once("type ").unwrap().1[..5].to_owned();
            (shown, code)
        };
        // What a guest's own prompt would have had a person type.
        prompt(&mut user);
        user.write_all(b"y\r").unwrap();
        let (shown, code) = prompt(&mut user);
        assert!(shown.contains("denied api.test:443") && server.received().len() == tty.len(), "{shown}");
        user.write_all(format!("{code}\r").as_bytes()).unwrap();
        let (shown, _) = prompt(&mut user);
        assert!(shown.contains("allowed, once") && server.received().len() == tty.len() + 1, "{shown}");
        user.write_all(b"n\r").unwrap();
        read_until(&mut user, "try 3: 403;");
        // The guest got none of the answers, and has the keyboard back.
        user.write_all(b"words\r").unwrap();
        read_until(&mut user, "got words");
        assert!(
            child.wait().unwrap().success()
                && tcgetattr(&terminal).unwrap().local_modes.contains(LocalModes::ICANON)
        );
    }
}
