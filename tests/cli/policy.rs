//! Policy files, and `cloche policy`.

use std::fs;

use cloche_tests::{Server, TOKEN, outcome};
use serde_json::json;
use tempfile::TempDir;

use crate::cloche;

pub fn in_folder(folder: &TempDir, arguments: &[&str]) -> (i32, String, String) {
    outcome(
        cloche(arguments)
            .current_dir(folder)
            .env("HOME", folder.path().join("home"))
            .envs([("KEY", TOKEN), ("CLOCHE_HOME", "/nowhere")])
            .output(),
    )
}

pub fn with_policy(contents: impl AsRef<[u8]>) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("p.yaml"), contents).unwrap();
    folder
}

#[test]
fn a_file_sets_up_a_sandbox_and_flags_add_to_it() {
    let (server, folder) = (Server::start("api.test", 0), tempfile::tempdir().unwrap());
    let policy = format!(
        "engine: process\nuser: user\ntimeout: 60\nenv: {{ CI: 1, WHO: file }}\npass_env: [HOME]\nlog: ../log\n\
         workspace: {{ path: .., mode: rw, write: [conf] }}\nmounts: ['.:/conf']\n\
         network:\n  resolve: {{ api.test: {} }}\n  upstream_ca: [{}]\n\
         secrets:\n  TOKEN: {{ hosts: ['{}'], from: {{ env: KEY }}, in: [headers] }}\n",
        server.address.ip(),
        server.ca().display(),
        server.host()
    );
    fs::create_dir(folder.path().join("conf")).unwrap();
    fs::write(folder.path().join("conf/p.yaml"), policy).unwrap();
    let script = format!(
        "echo $CI $WHO $USER ${{HOME##*/}} $(ls /conf); for path in top conf/new conf/p.yaml; do touch $path 2>/dev/null && echo $path; done
         curl -s -H \"X-Key: $TOKEN\" {}/",
        server.url()
    );
    let run = |flags: &[&str]| {
        in_folder(&folder, &[&["run", "-f", "conf/p.yaml"], flags, &["sh", "-c", &script]].concat())
    };

    // In a file, a secret allows nothing.
    let (_, stdout, stderr) = run(&[]);
    assert!(stdout.starts_with("1 file user home p.yaml\nconf/new\ncloche denied"), "{stdout}{stderr}");
    assert_eq!(
        run(&["--allow", &server.host(), "-e", "WHO=flag", "-w", ".:rw"]).1,
        "1 flag user home new p.yaml\nconf/new\nok\n"
    );
    assert!(server.received()[0].headers.contains(TOKEN));
    assert_eq!(cloche_tests::decisions(&folder.path().join("log")).len(), 2);
}

#[test]
fn a_secret_in_a_file_is_read_only_to_run_and_only_if_the_guest_cannot_see_it() {
    let folder =
        with_policy("engine: process\nsecrets:\n  TOKEN: { hosts: [a.test], from: { file: keys/token } }\n");
    assert_eq!(in_folder(&folder, &["policy", "validate", "p.yaml"]).0, 0);
    assert!(in_folder(&folder, &["run", "-f", "p.yaml", "true"]).2.contains("has no value"));
    fs::create_dir(folder.path().join("keys")).unwrap();
    fs::write(folder.path().join("keys/token"), format!("{TOKEN}\r\n")).unwrap();
    assert!(in_folder(&folder, &["run", "-f", "p.yaml", "printenv", "TOKEN"]).1.starts_with("cloche_"));
    assert!(
        in_folder(&folder, &["run", "-f", "p.yaml", "-v", "keys:/keys", "true"]).2.contains("would expose")
    );
}

#[test]
fn validate_and_check_run_no_command_of_a_secret() {
    let folder = with_policy(
        "engine: process\nsecrets:\n  T: { hosts: [a.test], from: { command: [sh, -c, 'touch ran; echo value'] } }",
    );
    for (arguments, code) in [
        (&["policy", "validate", "p.yaml"][..], 0),
        (&["policy", "check", "p.yaml", "a.test:443"], 1),
        (&["run", "-f", "p.yaml", "true"], 0),
    ] {
        assert_eq!(
            (in_folder(&folder, arguments).0, folder.path().join("ran").exists()),
            (code, arguments[0] == "run")
        );
    }
}

#[test]
fn check_agrees_with_the_table_of_rules() {
    for line in include_str!("../../core/policy/tests/rules.tsv").lines().skip(1) {
        let [allow, deny, request, expected] = line.split('\t').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let rules = |list: &'static str| list.split('|').filter(|rule| !rule.is_empty()).collect::<Vec<_>>();
        let folder =
            with_policy(json!({"network": {"allow": rules(allow), "deny": rules(deny)}}).to_string());
        let expected = ["allow", "deny", "error"].iter().position(|known| *known == expected);
        assert_eq!(
            Some(in_folder(&folder, &["policy", "check", "p.yaml", request]).0 as usize),
            expected,
            "{line}"
        );
    }
    let folder = with_policy("network: { allow: [a.test], deny: [10.0.0.0/8, 'a.test:80'] }");
    for (request, code) in [
        ("GET https://A.test./x?y", 0),
        ("GET http://a.test", 1),
        ("GET https://a.test@b.test/", 1),
        ("a.test", 2),
        ("get a.test", 2),
    ] {
        assert_eq!(in_folder(&folder, &["policy", "check", "p.yaml", request]).0, code, "{request}");
    }
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let text = "# für\nnetwork:\n  allow:\n    - bücher.example\n";
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let wide =
        |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
    for saved in [
        text.into(),
        marked.clone().into(),
        wide(&marked, u16::to_le_bytes),
        wide(&marked, u16::to_be_bytes),
        wide(text, u16::to_le_bytes),
    ] {
        let (code, stdout, stderr) =
            in_folder(&with_policy(saved), &["policy", "check", "p.yaml", "xn--bcher-kva.example:443"]);
        assert_eq!((code, stdout.as_str()), (0, "allow: by the rule `bücher.example`\n"), "{stderr}");
    }
}

#[test]
fn a_bad_file_runs_nothing_and_says_where() {
    let laughs: String =
        (1..12).map(|n| format!("  a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9))).collect();
    let bad: &[&[u8]] = &[
        b"",
        b"# only a comment\n",
        b"network:\n  alow: [a.test]\n",
        b"netwrok: {}\n",
        b"network:\n  deny: [a.test]\n  deny: []\n",
        b"env: { A: x, A: y }\n",
        b"network:\n  allow:\n    - a.test\n    - a.*.test\n",
        b"network:\n  allow:\n    - *.a.test\n",
        b"network:\n  allow: a.test\n",
        b"network:\n  allow:\n    - rule: POST a.test/graphql\n      graphql: { operation: [query] }\n",
        b"network:\n  allow:\n    - rule: a.test\n      programs: [git]\n",
        b"network:\n  deny:\n    - rule: a.test\n      git: {}\n",
        b"network:\n  allow:\n    - { rule: a.test, git: {}, mcp: {} }\n",
        b"network:\n  allow:\n    - { rule: a.test, git: { push: [main] } }\n",
        b"network:\n  allow:\n    - { rule: a.test, mcp: { tools: ['*_read'] } }\n",
        b"network:\n  allow:\n    - { rule: WEBSOCKET a.test, graphql: {} }\n",
        b"network:\n  allow:\n    - { rule: a.test, limit: { per: 1m } }\n",
        b"network:\n  allow:\n    - { rule: a.test, limit: { upload: 1000 } }\n",
        b"network:\n  allow:\n    - { rule: a.test, limit: { expires: 1h, requests: } }\n",
        b"network:\n  allow:\n    - rule: a.test\n      limit:\n",
        b"network:\n  allow:\n    - rul: a.test\n",
        b"network:\n  presets: [pypi]\n",
        b"network:\n  proxy: ftp://me:hunter2@proxy.test\n",
        b"ports: [8080, '53:53/udp']\n",
        b"network: {}\n---\nnetwork: { deny: [a.test] }\n",
        b"memory: 512\n",
        b"pids: \"64\"\ncpus: 1.5\n",
        b"timeout:\nuser: root\n",
        b"env:\n  A:\n",
        b"setup:\n  - run: make\n    allow: [a.test]\n",
        b"workspace: { path: ., mode: rw, hide: [.env] }\n",
        b"secrets:\n  T: { hosts: [a.test], from: { command: [] } }\n",
        b"secrets:\n  T: { hosts: [a.test], in: [cookies] }\n",
        b"secrets:\n  T: { hosts: [a.test], in: [body], headers: [Authorization] }\n",
        b"secrets:\n  T: { hosts: [a.test], ttl: 1h }\n",
        b"user: caf\xe9\n",
    ];
    let mut transcript = String::new();
    for contents in bad {
        let folder = with_policy(contents);
        let (ran, validated) = (
            in_folder(&folder, &["run", "-f", "p.yaml", "echo"]),
            in_folder(&folder, &["policy", "validate", "p.yaml"]),
        );
        assert_eq!(
            (ran.0, ran.1.as_str(), validated.0, &validated.2),
            (125, "", 2, &ran.2),
            "{}",
            contents.escape_ascii()
        );
        transcript += &format!("{}\n{}\n", contents.escape_ascii(), ran.2);
    }
    insta::assert_snapshot!(transcript);
    for hostile in [format!("disk:\n  a0: &a0 x\n{laughs}"), format!("disk: {}", "[".repeat(100_000))] {
        assert_eq!(in_folder(&with_policy(hostile), &["policy", "validate", "p.yaml"]).0, 2);
    }
}

/// Imports srt's settings in `project`, and gives the policy and the notes, with the root as `$ROOT`.
fn import(root: &TempDir, settings: serde_json::Value) -> String {
    fs::write(root.path().join("srt.json"), settings.to_string()).unwrap();
    let mut command = cloche(&["policy", "import", "../srt.json"]);
    let (code, policy, notes) = outcome(
        command.current_dir(root.path().join("project")).env("HOME", root.path().join("home")).output(),
    );
    fs::write(root.path().join("p.yaml"), &policy).unwrap();
    assert_eq!((code, in_folder(root, &["policy", "validate", "p.yaml"]).0), (0, 0), "{policy}{notes}");
    (policy + &notes).replace(root.path().to_str().unwrap(), "$ROOT")
}

fn srt_folders() -> TempDir {
    let root = tempfile::tempdir().unwrap();
    for file in [
        "project/src/main",
        "project/locked",
        "project/private/key",
        "home/.cache/x",
        "home/.ssh/id",
        "home/docs/x",
    ] {
        fs::create_dir_all(root.path().join(file).parent().unwrap()).unwrap();
        fs::write(root.path().join(file), "").unwrap();
    }
    root
}

/// What a sandbox under the imported policy can read, and what it can write.
fn access(root: &TempDir) -> String {
    let script = format!(
        "cd {}; for path in project/src/main project/locked project/private/key home/.cache/x home/.ssh/id home/docs/x; do
           cat $path && printf r && touch $path && printf w; printf ,; done",
        root.path().display()
    );
    in_folder(root, &["run", "-f", "p.yaml", "-e", "GH=x", "sh", "-c", &script]).1
}

#[test]
fn srt_settings_are_translated_and_each_difference_is_named() {
    let root = srt_folders();
    let settings = json!({
        "network": {
            "allowedDomains": ["github.com", "*.packages.test", "api.test:8443", "localhost", "localhost:3000", "*"],
            "deniedDomains": ["*.evil.test", "*:22"], "deniedResolvedAddresses": ["2001:db8::/32"], "allowLocalBinding": true,
        },
        "filesystem": {"denyRead": ["~/.ssh"], "allowRead": ["~/docs"], "allowWrite": [".", "/tmp", "~/.cache", "~", "gone"], "denyWrite": ["locked"]},
        "credentials": {"envVars": [{"name": "KEY", "mode": "mask"}, {"name": "GH", "mode": "deny"}, {"name": "URL", "mode": "mask", "extract": "(.*)"}]},
        "enableWeakerNestedSandbox": true,
    });
    insta::assert_snapshot!(import(&root, settings));
    assert_eq!(access(&root), "rw,r,rw,rw,,r,");
    for (request, code) in
        [("a.b.packages.test:8080", 0), ("packages.test:443", 1), ("github.com:22", 1), ("api.test:443", 1)]
    {
        assert_eq!(in_folder(&root, &["policy", "check", "p.yaml", request]).0, code, "{request}");
    }
}

#[test]
fn an_import_never_widens() {
    let root = srt_folders();
    fs::create_dir(root.path().join("project/.vscode")).unwrap();
    for (filesystem, expected) in [
        (json!({"allowWrite": ["."]}), "rw,rw,rw,,,,"),
        (json!({"allowWrite": [".vscode"]}), "r,r,r,,,,"),
        (json!({"allowWrite": ["src/**"]}), "rw,r,r,,,,"),
        (json!({"allowWrite": [".", "src"], "denyRead": ["private"]}), "rw,,,,,,"),
        (json!({"allowWrite": ["."], "denyRead": ["**/key"]}), ",,,,,,"),
        (json!({"allowWrite": ["."], "denyWrite": [".env"]}), "r,r,r,,,,"),
        (json!({"allowWrite": ["src"], "denyWrite": ["."]}), "r,r,r,,,,"),
        (json!({"allowWrite": ["."], "denyRead": [".."], "allowRead": ["."]}), "rw,rw,rw,,,,"),
        (json!({"allowWrite": ["."], "denyRead": ["private"], "allowRead": ["."]}), ",,,,,,"),
    ] {
        let said = import(&root, json!({"filesystem": filesystem}));
        assert!(!said.contains("write: [\".vscode"), "{said}");
        assert_eq!(access(&root), expected, "{filesystem}\n{said}");
    }
    for (files, is_mounted) in [(json!([]), true), (json!([{"path": "~/.ssh/id"}]), false)] {
        let settings = json!({"filesystem": {"allowRead": ["~/.ssh/id"]}, "credentials": {"files": files}});
        assert_eq!(import(&root, settings).contains(".ssh/id:ro"), is_mounted);
    }
    import(&root, json!({"network": {"allowedDomains": ["a.test"], "httpProxyPort": 8080}}));
    assert_eq!(in_folder(&root, &["policy", "check", "p.yaml", "a.test:443"]).0, 1);
    fs::write(root.path().join("srt.json"), r#"{"network": {"deniedDomains": ["a*.test"]}}"#).unwrap();
    assert_eq!(in_folder(&root, &["policy", "import", "srt.json"]).0, 2);
}
