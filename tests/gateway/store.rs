//! `cloche secret`, and the machine-wide policy.

use std::os::unix::fs::PermissionsExt;

use cloche_tests::daemons::as_user;
use cloche_tests::{Server, TOKEN};

const USE: &str =
    r#"cloche run $KNOWN --secret KEY@api.test -- sh -c 'curl -s -H "X-Key: $KEY" https://api.test/'"#;

#[test]
fn a_stored_secret_is_private_is_used_and_gives_way_to_a_variable() {
    let server = Server::start("api.test", 443);
    let (stdout, stderr) = as_user(
        &server,
        &[],
        &format!(
            "umask 0; echo {TOKEN} | cloche secret set KEY && cloche secret ls && {USE} && KEY=from-variable {USE}"
        ),
    );
    assert_eq!(
        (&*stdout, &*stderr),
        ("KEY  an owner-only file\nok\nok\n", "cloche: stored `KEY` in an owner-only file\n")
    );
    assert!(
        server.received()[0].headers.contains(TOKEN)
            && server.received()[1].headers.contains("from-variable")
    );
    let modes = ["data/secrets", "data/secrets/KEY"]
        .map(|name| server.path(name).metadata().unwrap().permissions().mode() & 0o777);
    assert_eq!(
        (modes, server.read("data/secrets/KEY")),
        ([0o700, 0o600], format!(r#"{{"version":1,"value":"{TOKEN}"}}"#))
    );

    for (script, expected) in [
        (format!("cloche secret set KEY {TOKEN}"), "cannot be an argument"),
        (format!("cloche secret set KEY={TOKEN} </dev/null"), "must be a variable's"),
        ("echo x | cloche secret set ../KEY".into(), "must be a variable's"),
        ("cloche secret set KEY </dev/null".into(), "it is empty"),
        ("cloche secret rm OTHER".into(), "the store has no `OTHER`"),
        (format!("chmod 644 data/secrets/KEY; {USE}"), "is not yours alone"),
        (format!("chmod 600 data/secrets/KEY; sed -i s/:1/:2/ data/secrets/KEY; {USE}"), "a later format"),
        (format!("truncate -s -2 data/secrets/KEY; {USE}"), "is damaged"),
        (format!("cloche secret rm KEY && {USE}"), "not in the store"),
    ] {
        let (stdout, stderr) = as_user(&server, &[], &format!("{script}; echo $?"));
        assert!(
            stdout == "125\n" && stderr.contains(expected) && !stderr.contains(TOKEN),
            "{script}\n{stdout}{stderr}"
        );
    }
    assert_eq!(as_user(&server, &[], "cloche secret ls --json").0, "[]\n");
}

#[test]
fn where_there_is_a_keychain_it_holds_the_value() {
    let server = Server::start("api.test", 443);
    let items = "secret-tool search --all application cloche 2>/dev/null | grep -c ^secret";
    let script = format!(
        "printf made-up | HOME=$PWD gnome-keyring-daemon --unlock --components=secrets --foreground >/dev/null & daemon=$!
         until dbus-send --session --print-reply --dest=org.freedesktop.DBus / org.freedesktop.DBus.ListNames | grep -q secrets; do sleep 0.1; done
         echo old | cloche secret set KEY; echo {TOKEN} | cloche secret set KEY; cloche secret ls; {items}; {USE}
         grep -rl {TOKEN} data share; env -u DBUS_SESSION_BUS_ADDRESS {USE}; cloche secret rm KEY; {items}; kill $daemon"
    );
    let (stdout, stderr) = as_user(&server, &["dbus-run-session", "--"], &script);
    assert_eq!(stdout, "KEY  the keychain\n1\nok\n0\n", "{stderr}");
    assert!(
        stderr.contains("cannot use the keychain for `KEY`: none answers here")
            && server.received()[0].headers.contains(TOKEN)
    );
}

#[test]
fn the_machine_wide_policy_binds_every_sandbox_and_defines_presets() {
    let server = Server::start("api.test", 443);
    let own = format!(
        "allow: ['GET api.test/**'], resolve: {{ api.test: {} }}, upstream_ca: [../../ca.pem], env: {{ WHO: corp }}",
        server.ip
    );
    server.write(
        "config/cloche/policy.yaml",
        format!("network: {{ deny: [api.test/admin/**] }}\npresets:\n  corp: {{ {own} }}\n"),
    );
    server.write("p.yaml", "network: { presets: [corp] }");
    let script = "cloche run --preset corp --allow api.test -- sh -c 'echo $WHO; curl -s https://api.test/ https://api.test/admin'
        cloche policy check p.yaml GET https://api.test/a; cloche policy check p.yaml GET https://api.test/admin; cloche policy preset | xargs
        cloche policy preset corp >expanded.yaml; cloche run -f expanded.yaml -- curl -s https://api.test/";
    let denial =
        "GET api.test:443/admin: a deny rule covers it (api.test/admin/**, in the machine-wide policy)";
    let (stdout, stderr) = as_user(&server, &[], script);
    assert_eq!(
        stdout,
        format!(
            "corp\nok\ncloche denied {denial}\nallow: by the rule `GET api.test/**`\ndeny: {denial}\napt cargo corp go npm pip\nok\n"
        ),
        "{stderr}"
    );

    assert!(
        as_user(&server, &[], "cloche run -v config:/c:rw true")
            .1
            .contains("could write the machine-wide policy")
    );
    assert_eq!(as_user(&server, &[], "cloche run -v config:/c ls /c").0, "cloche\n");
    let misnamed = "mv config/cloche/policy.yaml config/cloche/policy.yml; cloche run true";
    assert!(as_user(&server, &[], misnamed).1.contains("would not be read"));
    server.write("config/cloche/policy.yaml", "network:\n  allow: [api.test]\n");
    let (stdout, stderr) = as_user(&server, &[], "cloche run echo ran");
    assert!(stdout.is_empty() && stderr.contains("policy.yaml:2:3: unknown key `allow`"), "{stderr}");
}
