use std::sync::Arc;
use std::time::Duration;

use cloche::{Code, ErrorCode, Language, Sandbox};
use cloche_tests::{sh, skip};

use super::{BRIEF, error, fatal, interrupted, ok, run, sandbox, value};
use crate::boot;

const DEAF: &str = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN)\n";

/// Waits for the code to make `/tmp/begun`.
async fn begun(sandbox: &Sandbox) {
    sh(sandbox, "until rm /tmp/begun 2>/dev/null; do sleep 0.02; done").await;
}

async fn cancel(sandbox: &Sandbox, code: impl Into<Code>) {
    tokio::select! {
        result = sandbox.run_code(code) => panic!("{result:?}"),
        () = begun(sandbox) => {}
    }
}

#[tokio::test]
async fn contexts_are_apart_and_run_side_by_side() {
    let sandbox = sandbox().await;
    sh(&sandbox, "mkfifo /tmp/pipe").await;
    let reader = value(&sandbox, "x = open('/tmp/pipe').read(); x");
    let writer =
        ok(&sandbox, Code::python("with open('/tmp/pipe', 'w') as f: f.write('hi')").context("other"));
    assert_eq!(tokio::join!(reader, writer).0, "'hi'");
    assert_eq!(error(&sandbox, Code::python("x").context("other")).await.name, "NameError");
    assert_eq!(error(&sandbox, Code::node("x")).await.name, "ReferenceError");
}

#[tokio::test(flavor = "multi_thread")]
async fn calls_to_one_context_take_turns() {
    let sandbox = Arc::new(sandbox().await);
    ok(&sandbox, "import time; n = 0").await;
    let mut calls = tokio::task::JoinSet::new();
    for call in 0..20 {
        let (sandbox, code) =
            (sandbox.clone(), format!("was = n; time.sleep(0.01); n = was + 1; print({call})"));
        calls.spawn(async move { assert_eq!(ok(&sandbox, code).await.stdout, format!("{call}\n")) });
    }
    calls.join_all().await;
    assert_eq!(value(&sandbox, "n").await, "20");

    let (_, behind) = tokio::join!(biased; fatal(&sandbox, "import os; os._exit(1)"), error(&sandbox, "n"));
    assert_eq!(behind.name, "NameError");
}

#[tokio::test]
async fn the_sandboxs_time_limit_is_for_each_call_and_not_for_the_interpreter() {
    let sandbox = boot(Sandbox::builder().timeout(BRIEF)).await;
    ok(&sandbox, Code::python("import time; x = 1; time.sleep(1)").timeout(Duration::MAX)).await;
    assert!(run(&sandbox, "time.sleep(60)").await.timed_out);
    assert_eq!(value(&sandbox, Code::python("x").timeout(Duration::MAX)).await, "1");
}

#[tokio::test]
async fn cancelling_interrupts_and_keeps_the_state() {
    let sandbox = sandbox().await;
    cancel(&sandbox, "x = 1; open('/tmp/begun', 'w')\nwhile True: pass").await;
    assert_eq!(value(&sandbox, "x").await, "1");
    cancel(&sandbox, Code::node("let x = 2; fs.writeFileSync('/tmp/begun', ''); while (true);")).await;
    assert_eq!(value(&sandbox, Code::node("x")).await, "2");

    // One that still waits for its turn is never run.
    let waiting = tokio::time::timeout(Duration::from_millis(1), sandbox.run_code("x = 3"));
    assert!(tokio::join!(biased; ok(&sandbox, "import time; time.sleep(1)"), waiting).1.is_err());
    assert_eq!(value(&sandbox, "x").await, "1");
}

#[tokio::test]
async fn a_late_interrupt_spares_the_next_call() {
    let sandbox = sandbox().await;
    let racers = [
        (
            Language::Python,
            "import time; time.sleep(0.002)",
            "time = __import__('time'); time.sleep(0.005); 1",
        ),
        (
            Language::Node,
            "for (const end = Date.now() + 2; Date.now() < end; );",
            "child_process.execSync('true'); 1",
        ),
    ];
    for (language, racer, next) in racers {
        for step in 1..=80 {
            let racer = Code::new(language, racer).timeout(Duration::from_micros(step * 50));
            assert!(!run(&sandbox, racer).await.state_lost);
            assert_eq!(value(&sandbox, Code::new(language, next)).await, "1");
        }
    }
    // Code that ends just as Node's watcher loses patience with it.
    for busy in 96..112 {
        let racer = Code::node(format!("for (const end = Date.now() + {busy}; Date.now() < end; );"));
        assert!(!run(&sandbox, racer.timeout(Duration::from_millis(1))).await.state_lost);
        assert_eq!(value(&sandbox, Code::node("1")).await, "1");
    }
}

#[tokio::test]
async fn code_that_ignores_interrupts_is_killed() {
    let sandbox = sandbox().await;
    ok(&sandbox, format!("{DEAF}x = 1")).await;
    interrupted(&sandbox, Code::python("time.sleep(60)")).await;

    let result =
        run(&sandbox, Code::python(format!("{DEAF}print('deaf'); time.sleep(60)")).timeout(4 * BRIEF)).await;
    assert!(result.timed_out && result.state_lost && result.stdout == "deaf\n", "{result:?}");
    assert!(result.error.unwrap().message.contains("had not stopped 5 s after an interrupt"));
    assert_eq!(error(&sandbox, "x").await.name, "NameError");
}

#[tokio::test]
async fn a_loss_that_no_call_reported_is_told_to_the_next() {
    let sandbox = sandbox().await;
    cancel(&sandbox, format!("{DEAF}open('/tmp/begun', 'w'); time.sleep(60)")).await;
    assert!(fatal(&sandbox, "open('/tmp/ran', 'w')").await.contains("whose code was not run"));

    let pid = value(&sandbox, "import os; os.getpid()").await;
    ok(&sandbox, "import threading; threading.Timer(0.5, os._exit, [7]).start()").await;
    sh(&sandbox, &format!("while [ -e /proc/{pid} ]; do sleep 0.02; done")).await;
    assert!(fatal(&sandbox, "open('/tmp/ran', 'w')").await.contains("exited with status 7"));
    assert_eq!(value(&sandbox, "import os; os.path.exists('/tmp/ran')").await, "False");
}

#[tokio::test]
async fn ending_a_context_ends_its_call_and_all_that_it_started() {
    let sandbox = sandbox().await;
    sandbox.end_context(Language::Python, "default").await.unwrap();
    let child = value(&sandbox, "import subprocess; subprocess.Popen(['setsid', 'sleep', '600']).pid").await;
    ok(&sandbox, Code::node("let kept = 1")).await;
    let end = async {
        begun(&sandbox).await;
        sh(&sandbox, &format!("test -e /proc/{child}")).await;
        sandbox.end_context(Language::Python, "default").await.unwrap();
        sh(&sandbox, &format!("! test -e /proc/{child}")).await;
    };
    let (why, ()) = tokio::join!(fatal(&sandbox, "open('/tmp/begun', 'w')\nwhile True: pass"), end);
    assert!(why.contains("its context was ended"), "{why}");
    assert_eq!(error(&sandbox, "subprocess").await.name, "NameError");
    assert_eq!(value(&sandbox, Code::node("kept")).await, "1");
}

#[tokio::test]
async fn interpreters_are_bounded_and_an_ended_one_frees_its_place() {
    let sandbox = sandbox().await;
    let within = |number: usize, source| Code::python(source).context(number.to_string());
    for number in 0..32 {
        ok(&sandbox, within(number, "")).await;
    }
    assert_eq!(sandbox.run_code(within(32, "")).await.unwrap_err().code(), ErrorCode::LimitReached);
    sandbox.end_context(Language::Python, "0").await.unwrap();
    fatal(&sandbox, within(32, "import os; os._exit(0)")).await;
    ok(&sandbox, within(33, "")).await;
}

#[tokio::test]
async fn what_cannot_run_is_an_error_with_a_remedy() {
    let mut sandbox = boot(Sandbox::builder().env("PATH", "/tmp")).await;
    for (code, program) in [(Code::python("1"), "`python3` 3.8"), (Code::node("1"), "`node` 18")] {
        let error = sandbox.run_code(code).await.unwrap_err();
        assert!(error.code() == ErrorCode::CommandNotFound && error.hint().contains(program), "{error:?}");
    }
    for code in [Code::python("1").context(""), Code::python("1").timeout(Duration::ZERO)] {
        assert_eq!(sandbox.run_code(code).await.unwrap_err().code(), ErrorCode::InvalidArgument);
    }

    let script = r"printf '#!/bin/sh\necho broken >&2; exit 9' >/tmp/python3; /bin/chmod +x /tmp/python3; /bin/ln -s /usr/bin/node /tmp";
    sandbox.exec(["/bin/sh", "-c", script]).await.unwrap();
    let error = sandbox.run_code("1").await.unwrap_err();
    assert_eq!(error.to_string(), "Python did not start: the interpreter exited with status 9");
    assert_eq!(error.console(), Some("broken"));

    ok(&sandbox, Code::node("1")).await;
    sandbox.close().await.unwrap();
    assert_eq!(sandbox.run_code(Code::node("1")).await.unwrap_err().code(), ErrorCode::Closed);
    sandbox.end_context(Language::Node, "default").await.unwrap();
}

#[tokio::test]
async fn running_out_of_memory_is_named() {
    let Ok(sandbox) = Sandbox::builder().memory_mib(128).create().await else {
        assert!(!rustix::process::getuid().is_root());
        skip!("no cgroup is delegated")
    };
    assert_eq!(error(&sandbox, "bytearray(1 << 60)").await.name, "MemoryError");
    assert!(fatal(&sandbox, "x = b'a' * (300 << 20)").await.starts_with("OutOfMemory: "));
    assert_eq!(value(&sandbox, "1").await, "1");
}
