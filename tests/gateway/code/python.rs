use cloche::{Code, Sandbox};

use super::{error, fatal, interrupted, media_types, ok, run, sandbox, value};
use crate::boot;

#[tokio::test]
async fn a_call_gives_its_output_and_last_value() {
    let sandbox = sandbox().await;
    let code = "import ctypes, os, sys
print('python', end=' ')
os.system('printf shell')
ctypes.CDLL(None).printf(b' c \\x80\\xff')
print('é', file=sys.stderr)
x = 'a'
x * 2";
    let result = ok(&sandbox, code).await;
    assert_eq!((&*result.stdout, &*result.stderr), ("python shell c \u{fffd}\u{fffd}", "é\n"));
    assert_eq!((result.value.as_deref(), result.truncated), (Some("'aa'"), false));
    for silent in ["", "# nothing", "None", "y = x"] {
        assert_eq!(ok(&sandbox, silent).await, Default::default());
    }
    assert_eq!(value(&sandbox, format!("len('{}')", "é".repeat(3 << 20))).await, (3 << 20).to_string());
}

#[tokio::test]
async fn the_code_is_main_and_may_await() {
    let sandbox = boot(Sandbox::builder().user("user")).await;
    assert_eq!(
        value(&sandbox, "[name for name in dir() if '__' not in name], __name__").await,
        "([], '__main__')"
    );
    ok(&sandbox, "import asyncio, multiprocessing, pickle\nclass Point: x = 3\ndef square(n): return n * n")
        .await;
    assert_eq!(value(&sandbox, "pickle.loads(pickle.dumps(Point())).x").await, "3");
    assert_eq!(value(&sandbox, "multiprocessing.Pool(2).map(square, [2, 3])").await, "[4, 9]");
    ok(&sandbox, "await asyncio.sleep(0); task = asyncio.ensure_future(asyncio.sleep(0.01, 5))").await;
    assert_eq!(value(&sandbox, "asyncio.run(asyncio.sleep(0, 4))").await, "4");
    assert_eq!(value(&sandbox, "await task").await, "5");

    ok(&sandbox, "for name in 'json', 'mine': open(name + '.py', 'w').write('x = 6')").await;
    assert_eq!(value(&sandbox, Code::python("import mine; mine.x").context("beside json.py")).await, "6");
}

#[tokio::test]
async fn an_error_has_the_codes_own_frames_and_lines() {
    let sandbox = sandbox().await;
    ok(&sandbox, "def fail():\n    raise ValueError('no')").await;
    let raised = error(&sandbox, "\n\nfail()").await;
    assert_eq!((&*raised.name, &*raised.message, raised.line), ("ValueError", "no", Some(3)));
    let lines: Vec<_> = raised.traceback.lines().filter(|line| !line.contains('^')).collect();
    let expected = r#"Traceback (most recent call last):
  File "<call 2>", line 3, in <module>
    fail()
  File "<call 1>", line 2, in fail
    raise ValueError('no')
ValueError: no"#;
    assert_eq!(lines.join("\n"), expected);

    for (code, name, line) in [
        ("ran = 1\ndef (", "SyntaxError", 2),
        ("ran = 1\nreturn 1", "SyntaxError", 2),
        ("import asyncio; await asyncio.sleep(0)\n1 / 0", "ZeroDivisionError", 2),
        ("input()", "EOFError", 1),
        ("exit(3)", "SystemExit", 1),
        ("input()", "EOFError", 1),
        ("def again(): again()\nagain()", "RecursionError", 1),
        ("class Shy:\n    def __repr__(self): raise KeyError\nShy()", "KeyError", 2),
        ("class Mute(Exception):\n    def __str__(self): raise KeyError\nraise Mute", "Mute", 3),
        ("raise OSError('\\ud800')", "OSError", 1),
    ] {
        let raised = error(&sandbox, code).await;
        assert_eq!((&*raised.name, raised.line), (name, Some(line)), "{raised:?}");
        assert!(raised.traceback.contains(code.lines().nth(line as usize - 1).unwrap().trim()), "{raised:?}");
        assert!(!raised.traceback.contains("<string>"), "{raised:?}");
    }
    error(&sandbox, "\0").await;
    ok(&sandbox, "import sys; sys.exit(0)").await;
    assert_eq!(value(&sandbox, "'ran' in dir(), 'fail' in dir()").await, "(False, True)");
}

#[tokio::test]
async fn a_time_out_keeps_the_state() {
    let sandbox = sandbox().await;
    ok(&sandbox, "import asyncio, subprocess, time; x = 1").await;
    for code in [
        "while True: pass",
        "time.sleep(60)",
        "subprocess.run(['sleep', '60'])",
        "await asyncio.sleep(0)\nwhile True: pass",
        "await asyncio.sleep(2); x = 2",
        "try: time.sleep(60)\nexcept KeyboardInterrupt: time.sleep(60)",
        "class Slow:\n    def __repr__(self): time.sleep(60)\nSlow()",
        "import re; re.match('(a+)+$', 'a' * 60 + 'b')",
    ] {
        let raised = interrupted(&sandbox, Code::python(code)).await.error.unwrap();
        assert!(raised.name == "KeyboardInterrupt" && !raised.traceback.contains("<string>"), "{raised:?}");
    }
    assert_eq!(value(&sandbox, "await asyncio.sleep(0.1); x").await, "1");
}

#[tokio::test]
async fn output_is_capped_and_the_code_runs_on() {
    let sandbox = sandbox().await;
    let capped = |source| Code::python(source).output_limit(5);
    assert!(!ok(&sandbox, capped("import os, sys; print('abcd'); 12345")).await.truncated);
    let result = ok(&sandbox, capped("'é' * 9")).await;
    assert_eq!((result.value.as_deref(), result.truncated), (Some("'éé"), true));
    let result = ok(&sandbox, capped("123456")).await;
    assert_eq!((result.value.as_deref(), result.truncated), (Some("12345"), true));
    let result = ok(&sandbox, "sys.stderr.write('a' * (8 << 20)); print('end'); 1").await;
    assert_eq!((result.stderr.len(), &*result.stdout, result.truncated), (1 << 20, "end\n", true));

    let result = interrupted(&sandbox, capped("os.system('yes')")).await;
    assert_eq!((&*result.stdout, result.truncated), ("y\ny\ny", true));
    let result = run(&sandbox, "raise ValueError('a' * 100_000)").await;
    assert_eq!((result.error.unwrap().message.len(), result.truncated), (64 << 10, true));
    assert_eq!(ok(&sandbox, "").await, Default::default());
}

#[tokio::test]
async fn a_background_writer_tears_no_reply_and_is_not_held_up() {
    let sandbox = sandbox().await;
    ok(&sandbox, "import subprocess; flood = subprocess.Popen(['yes'])").await;
    for _ in 0..5 {
        let result = ok(&sandbox, "'a' * 500_000").await;
        assert!(result.value == Some(format!("'{}'", "a".repeat(500_000))));
        assert!(result.stdout.chars().all(|c| "y\n".contains(c)));
    }
    let later = "until [ -e /tmp/go ]; do sleep 0.02; done; head -c 20M /dev/zero >&2; touch /tmp/done";
    ok(&sandbox, format!("flood.kill(); flood.wait(); writer = subprocess.Popen({later:?}, shell=True)"))
        .await;
    cloche_tests::sh(&sandbox, "touch /tmp/go; until [ -e /tmp/done ]; do sleep 0.02; done").await;
    let result = ok(&sandbox, "").await;
    assert!(result.truncated && result.stderr.starts_with('\0'));
}

#[tokio::test]
async fn closed_streams_and_forks_leave_the_interpreter_whole() {
    let sandbox = sandbox().await;
    assert_eq!(value(&sandbox, "import os, sys; sys.stdout.close(); os.close(2); 1").await, "1");
    let result = ok(&sandbox, "print('out'); print('err', file=sys.stderr); os.system('cat')").await;
    assert_eq!((&*result.stdout, &*result.stderr), ("out\n", "err\n"));
    let fork = "child = os.fork()\nos.WEXITSTATUS(os.wait()[1]) if child else ";
    assert_eq!(value(&sandbox, format!("{fork} 'the child'")).await, "0");
    assert_eq!(value(&sandbox, format!("{fork} sys.exit(4)")).await, "4");
    assert_eq!(value(&sandbox, "os.set_blocking(1, False); 'a' * 900_000").await.len(), 900_002);
}

#[tokio::test]
async fn a_crash_loses_the_state_and_keeps_the_output() {
    let sandbox = sandbox().await;
    for (code, why) in
        [("os._exit(3)", "exited with status 3"), ("ctypes.string_at(0)", "was killed by signal 11")]
    {
        let result = run(&sandbox, format!("import ctypes, os; os.write(1, b'last \\xff'); {code}")).await;
        assert!(result.state_lost && result.stdout == "last \u{fffd}", "{result:?}");
        assert_eq!(result.error.unwrap().traceback, format!("InterpreterEnded: the interpreter {why}\n"));
        assert_eq!(error(&sandbox, "os").await.name, "NameError");
    }
    fatal(&sandbox, "import os; os.closerange(0, 100)").await;
}

#[tokio::test]
async fn figures_and_pictures_become_images() {
    let sandbox = sandbox().await;
    let plots = "import matplotlib.pyplot as plt\nplt.plot([1, 2]); plt.show()\nplt.bar([1], [2])";
    let result = ok(&sandbox, plots).await;
    assert_eq!((media_types(&result), &*result.stderr), (vec!["image/png"; 2], ""));
    assert!(
        result
            .images
            .iter()
            .all(|image| image.data.starts_with(b"\x89PNG") && image.data.ends_with(b"IEND\xaeB`\x82"))
    );
    assert_ne!(result.images[0], result.images[1]);

    let shown = |method, data| format!("class Shown:\n    def _repr_{method}_(self): return {data}\nShown()");
    for (code, expected) in [
        ("1", &[][..]),
        ("plt.plot([1]); plt.close()", &[]),
        ("figure, _ = plt.subplots(); figure", &["image/png"]),
        ("import matplotlib; matplotlib.use('svg'); plt.plot([1]); plt.show(); plt.clf()", &["image/png"]),
        ("from PIL import Image; Image.new('RGB', (2, 2))", &["image/png"]),
        ("Image.new('RGB', (2, 2)).show()", &["image/png"]),
        (&shown("jpeg", "b'j', {}"), &["image/jpeg"]),
        (&shown("png", "None"), &[]),
        ("Shown", &[]),
    ] {
        let result = ok(&sandbox, code).await;
        assert_eq!((&media_types(&result)[..], result.truncated), (expected, false), "{code}");
    }
    let svg = ok(&sandbox, shown("svg", "'<svg/>'")).await.images.remove(0);
    assert_eq!((&*svg.media_type, &*svg.data), ("image/svg+xml", &b"<svg/>"[..]));
    for left_out in [shown("png", "1 / 0"), shown("png", "bytes(33 << 20)")] {
        let result = ok(&sandbox, left_out).await;
        assert!(result.images.is_empty() && result.truncated);
    }
    assert_eq!(error(&sandbox, r"plt.title('$\\unknown{$')").await.name, "ValueError");
    assert_eq!(run(&sandbox, "plt.plot([1]); 1 / 0").await.images.len(), 1);
}
