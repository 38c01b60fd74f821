//! `cloche policy compare`, the warnings of `validate`, and the JSON Schema.

use std::fs;
use std::process::Command;

use cloche_tests::outcome;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::policy::{in_folder, with_policy};

fn project() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for path in ["app/src", "app/docs", "app/.vscode", "other"] {
        fs::create_dir_all(folder.path().join(path)).unwrap();
    }
    std::os::unix::fs::symlink("../other", folder.path().join("app/link")).unwrap();
    folder
}

fn compare(folder: &TempDir, old: &str, new: &str, flags: &[&str]) -> (i32, String) {
    fs::write(folder.path().join("old.yaml"), old).unwrap();
    fs::write(folder.path().join("new.yaml"), new).unwrap();
    let (code, stdout, stderr) =
        in_folder(folder, &[&["policy", "compare", "old.yaml", "new.yaml"], flags].concat());
    (code, (stdout + &stderr).replace(folder.path().to_str().unwrap(), "$ROOT"))
}

#[test]
fn compare_names_each_kind_of_gain_and_finds_none_the_other_way() {
    let secret = |terms: &str| format!("secrets: {{ T: {{ {terms} }} }}");
    let workspace = |terms: &str| format!("workspace: {{ path: app, {terms} }}");
    let pairs: &[(&str, &str)] = &[
        ("network: { allow: [GET a.test/v1/**] }", "network: { allow: [a.test/v1/**, 'db.test:5432'] }"),
        ("{}", &secret("hosts: [a.test], from: { command: [touch, ran] }")),
        (&secret("hosts: [a.test]"), &secret("hosts: [a.test, 'http://b.test']")),
        (&secret("hosts: [a.test], headers: [X-Key]"), &secret("hosts: [a.test], in: [headers, body]")),
        (&secret("hosts: [a.test]"), &secret("hosts: [a.test], placeholder: { shaped: true }")),
        (&secret("hosts: [a.test]"), &(secret("hosts: [a.test]") + "\nnetwork: { allow: [GET a.test] }")),
        (&secret("hosts: [a.test], from: { env: T }"), &secret("hosts: [a.test]")),
        ("mounts: [app/src]", "mounts: [./app]"),
        ("mounts: [./app]", "mounts: [./app, 'app/link:/link']"),
        ("mounts: [./app]", "mounts: ['./app:rw']"),
        ("mounts: ['./app:rw', app/src]", "mounts: ['./app:rw']"),
        (&workspace("mode: ro"), &workspace("write: [src]")),
        (&workspace("hide: [.env, '*.pem']"), &workspace("hide: [.env]")),
        (&workspace("mode: review"), &workspace("mode: rw")),
        (&workspace("mode: rw, write: [src]"), &workspace("mode: rw, write: [src, docs]")),
        (&workspace("mode: rw"), &workspace("mode: rw, write: [., .vscode]")),
        (
            "{}",
            "{ pass_env: [KEY], ports: ['0.0.0.0:8080:80'], engine: process, log: other/log, image: ./other }",
        ),
        (
            "network: { allow: [{ rule: a.test/r.git, git: { push: [refs/heads/agent/*] } }, { rule: b.test/mcp, mcp: {} }] }",
            "network: { allow: [{ rule: a.test/r.git, git: { push: [refs/heads/*] } }, { rule: b.test/mcp, mcp: { tools: [echo] } }] }",
        ),
        (
            "network: { allow: [{ rule: a.test/*, limit: { requests: 1, per: 1s } }, { rule: b.test/, limit: { upload: 1M } }] }",
            "network: { allow: [{ rule: a.test/*, limit: { requests: 60, per: 1m } }, b.test/] }",
        ),
        ("{}", "network: { upstream_ca: [ca.pem], no_proxy: [a.test] }"),
        (
            "setup: [{ run: make }]",
            "setup: [{ run: make, files: [other/key], network: { allow: [a.test] } }]",
        ),
    ];
    let (folder, mut transcript) = (project(), String::new());
    for (old, new) in pairs {
        let (code, said) = compare(&folder, old, new, &[]);
        assert_eq!(code, 1, "{old}\n{new}\n{said}");
        transcript += &format!("- {old}\n+ {new}\n{said}\n");
        for (old, new) in [(new, old), (new, new)] {
            assert_eq!(
                compare(&folder, old, new, &[]),
                (0, "nothing more is granted\n".into()),
                "{old}\n{new}"
            );
        }
    }
    insta::assert_snapshot!(transcript);
    assert!(!folder.path().join("ran").exists());
    let (code, said) = compare(&folder, "{}", "network: { proxy: 'http://me:hunter2@proxy.test' }", &[]);
    assert!(code == 1 && !said.contains("hunter2"), "{said}");
    assert_eq!([compare(&folder, "{}", "alow: []", &[]).0, compare(&folder, "", "{}", &[]).0], [2, 2]);
}

#[test]
fn check_confirms_the_examples_and_what_is_undecided_is_more() {
    let folder = project();
    let old = "network: { allow: ['*.a.test', 'GET b.test:8443/**'], deny: ['b.test/*/keys'] }";
    let new = "network: { allow: ['**.a.test', 'GET b.test:8443/v1/*', 'WEBSOCKET b.test:8443', '[2600::/16]:22', \
        { rule: c.test, git: {} }, { rule: c.test, graphql: {} }, { rule: c.test, mcp: { methods: [] } }] }";
    let (code, said) = compare(&folder, old, new, &["--json"]);
    let gains: Vec<Value> = serde_json::from_str(&said).unwrap();
    assert_eq!((code, gains.len()), (1, 7), "{said}");
    for request in gains.iter().map(|gain| gain["request"].as_str().unwrap()) {
        let check = |file| in_folder(&folder, &["policy", "check", file, request]).0;
        assert_eq!([check("old.yaml"), check("new.yaml")], [1, 0], "{request}");
    }
    let (code, said) =
        compare(&folder, "network: { allow: [a.test/b] }", "network: { allow: [a.test/g%2Fp] }", &[]);
    assert!(code == 1 && said.starts_with("more: cannot decide"), "{said}");
}

#[test]
fn validate_warns_and_still_passes() {
    let validate = |policy| in_folder(&with_policy(policy), &["policy", "validate", "p.yaml"]);
    let (code, stdout, stderr) =
        validate("network: { allow: [a.test, GET a.test/v1/**, '*.github.io', '**.amazonaws.com'] }");
    assert_eq!((code, stdout.as_str()), (0, "valid\n"));
    let expected =
        ["`GET a.test/v1/**` has no effect", "public suffix `github.io`", "domain `amazonaws.com`"];
    assert!(stderr.lines().count() == 3 && expected.iter().all(|words| stderr.contains(words)), "{stderr}");
    assert!(validate("network: { allow: [{ rule: a.test, mcp: {} }] }").2.contains("has no path"));
    assert_eq!(
        validate(
            "network: { allow: [a.test, '*.a.test', { rule: b.test/mcp, mcp: {} }], deny: ['*.github.io'] }"
        )
        .2,
        ""
    );
}

#[test]
fn the_published_schema_is_current_and_agrees_with_the_reader() {
    let published = include_str!("../../docs/policy.schema.json");
    let folder = project();
    assert!(
        in_folder(&folder, &["policy", "schema"]).1 == published,
        "run `cloche policy schema > docs/policy.schema.json`"
    );
    fs::write(folder.path().join("schema.json"), published).unwrap();
    let example =
        include_str!("../../docs/policy.md").split("```yaml\n").nth(1).unwrap().split("```").next().unwrap();
    let bad = [
        json!({"netwrok": {}}),
        json!({"engine": "docker"}),
        json!({"timeout": null}),
        json!({"network": {"allow": "a.test"}}),
        json!({"network": {"allow": [{"rul": "a.test"}]}}),
        json!({"network": {"allow": [{"rule": "a.test", "graphql": {"operations": ["read"]}}]}}),
        json!({"workspace": {"mode": "ro"}}),
        json!({"secrets": {"T": {"hosts": ["a.test"], "in": ["cookies"]}}}),
    ];
    let script = "import json, jsonschema, yaml\nschema = json.load(open('schema.json'))\n\
        jsonschema.Draft7Validator.check_schema(schema)\n\
        print(jsonschema.Draft7Validator(schema).is_valid(yaml.safe_load(open('p.yaml'))))";
    for (policy, is_valid) in
        bad.iter().map(|policy| (policy.to_string(), false)).chain([(example.into(), true)])
    {
        fs::write(folder.path().join("p.yaml"), &policy).unwrap();
        let said =
            outcome(Command::new("/usr/bin/python3").args(["-c", script]).current_dir(&folder).output());
        assert_eq!(said.1.trim().to_lowercase(), is_valid.to_string(), "{policy}\n{}", said.2);
        assert_eq!(in_folder(&folder, &["policy", "validate", "p.yaml"]).0 == 0, is_valid, "{policy}");
    }
}
