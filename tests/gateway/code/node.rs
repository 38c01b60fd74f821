use cloche::{Code, Sandbox};

use super::{error, fatal, interrupted, media_types, ok, sandbox, value};
use crate::boot;

#[tokio::test]
async fn a_call_gives_its_output_and_last_value() {
    let sandbox = boot(Sandbox::builder().user("user")).await;
    let code = "const { execSync } = require('child_process');
console.log('node'); execSync('cat; echo shell', { stdio: 'inherit' }); console.error('é');
let x = 1; ({ x })";
    let result = ok(&sandbox, Code::node(code)).await;
    assert_eq!((&*result.stdout, &*result.stderr), ("node\nshell\n", "é\n"));
    assert_eq!(result.value.as_deref(), Some("{ x: 1 }"));
    assert_eq!(ok(&sandbox, Code::node("undefined // nothing")).await, Default::default());
    for (code, expected) in [
        ("let x = await Promise.resolve(2); x", "2"),
        ("(async () => { await new Promise((done) => setTimeout(done, 20)); return x })()", "2"),
        ("null", "null"),
        ("10n", "10n"),
        ("'\u{2028}'.length", "1"),
        ("const fs = require('node:fs'); fs.readFileSync(0, 'utf8')", "''"),
        ("(await import('node:path')).sep + 'import(' + ({ import() { return 1 } }).import()", "'/import(1'"),
        ("fs.writeFileSync('a.mjs', 'export default 3'); (await import('./a.mjs')).default", "3"),
        ("fs.writeFileSync('b.js', 'module.exports = 4'); require('./b')", "4"),
        ("await events.once(child_process.fork('b.js'), 'exit')", "[ 0, null ]"),
        ("await new Promise((done) => process.stdout.write('a', done)); 5", "5"),
        ("await stream.promises.pipeline(stream.Readable.from(['a']), process.stdout); 6", "6"),
        ("const process = 7, Promise = 0, Buffer = 0; process", "7"),
    ] {
        assert_eq!(value(&sandbox, Code::node(code)).await, expected, "{code}");
    }
}

#[tokio::test]
async fn an_error_has_the_codes_own_frames() {
    let sandbox = sandbox().await;
    ok(&sandbox, Code::node("function fail() {\n  throw new RangeError('no');\n}")).await;
    let raised = error(&sandbox, Code::node("\n\nfail()")).await;
    assert_eq!((&*raised.name, &*raised.message, raised.line), ("RangeError", "no", Some(3)));
    assert_eq!(raised.traceback, "RangeError: no\n    at fail (call-1:2:9)\n    at call-2:3:1");
    for (code, name, line) in [
        ("1;\n2 +* 3", "SyntaxError", Some(2)),
        ("1;\n{", "SyntaxError", Some(2)),
        ("await 1;\n\nJSON.parse('{')", "SyntaxError", Some(3)),
        ("class Mine extends Error {}\nPromise.reject(new Mine())", "Mine", Some(2)),
        ("1;\nthrow 'text'", "Error", None),
        ("({ [util.inspect.custom]() { null.x } })", "TypeError", Some(1)),
        ("throw Object.defineProperty(new Error(), 'name', { get() { throw 1 } })", "Error", None),
    ] {
        let raised = error(&sandbox, Code::node(code)).await;
        assert_eq!((&*raised.name, raised.line), (name, line), "{raised:?}");
        assert!(!raised.traceback.contains("[eval]"), "{raised:?}");
    }
}

#[tokio::test]
async fn a_time_out_keeps_the_state() {
    let sandbox = sandbox().await;
    ok(&sandbox, Code::node("let x = 1; const { setTimeout: sleep } = require('timers/promises')")).await;
    for code in [
        "while (true);",
        "await 1; while (true);",
        "await sleep(1); while (true);",
        "await fs.promises.stat('/'); while (true);",
        "while (true) await 1;",
        "while (true) console.log('flood');",
        "setImmediate(() => { while (true); }); await sleep(60_000)",
        "new Promise(() => {})",
        "child_process.execSync('sleep 60')",
        "while (true) try { child_process.execSync('sleep 60') } catch {}",
        "({ [util.inspect.custom]() { while (true); } })",
        "await sleep(1000); 'abandoned'",
    ] {
        assert!(interrupted(&sandbox, Code::node(code)).await.error.is_some());
        let result = ok(&sandbox, Code::node("await sleep(1); console.log(x)")).await;
        assert_eq!((&*result.stdout, &*result.stderr), ("1\n", ""), "{code}");
    }
    assert_eq!(value(&sandbox, Code::node("await sleep(1200, x)")).await, "1");
}

#[tokio::test]
async fn only_an_exit_ends_the_interpreter() {
    let sandbox = sandbox().await;
    let result = ok(&sandbox, Code::node("let x = 1; Promise.reject(new Error('stray')); x")).await;
    assert!(result.stderr.starts_with("Uncaught Error: stray\n"), "{result:?}");
    let timer = "setTimeout(() => null.x); await new Promise((done) => setTimeout(done, 20))";
    assert!(ok(&sandbox, Code::node(timer)).await.stderr.starts_with("Uncaught TypeError"));
    assert_eq!(value(&sandbox, Code::node("process.stdout.end(); fs.closeSync(1); x")).await, "1");
    assert!(fatal(&sandbox, Code::node("process.exit(3)")).await.contains("exited with status 3"));
    assert_eq!(error(&sandbox, Code::node("x")).await.name, "ReferenceError");
}

#[tokio::test]
async fn large_output_is_whole_or_capped_and_a_buffer_may_be_an_image() {
    let sandbox = sandbox().await;
    let large = Code::node("console.log('a'.repeat(900_000)); 'b'.repeat(900_000)");
    let sizes =
        |result: cloche::CodeResult| (result.stdout.len(), result.value.unwrap().len(), result.truncated);
    assert_eq!(sizes(ok(&sandbox, large.clone().output_limit(usize::MAX)).await), (900_001, 900_002, false));
    assert_eq!(sizes(ok(&sandbox, large.output_limit(10)).await), (10, 10, true));

    for (hex, expected) in
        [("89504e470d0a1a0a00", &["image/png"][..]), ("ffd8ffe0", &["image/jpeg"]), ("ffd8", &[])]
    {
        let result = ok(&sandbox, Code::node(format!("Buffer.from('{hex}', 'hex')"))).await;
        assert_eq!(media_types(&result), expected);
        assert!(result.images.iter().all(|image| image.data.len() == hex.len() / 2));
    }
}
