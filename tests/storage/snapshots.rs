use cloche_tests::image::Layer;
use cloche_tests::{Home, Server};
use serde_json::json;

#[test]
fn a_copy_has_the_settings_of_its_original_and_flags_add_to_them() {
    let (home, server) = (Home::default(), Server::start("api.test", 0));
    let (flags, host) = (server.secret_flags().join(" "), server.host());
    let ask = format!(
        "echo $KIND $(for path in whoami a b; do curl -s -o /dev/null -w '%{{http_code}} ' -H \"Authorization: Bearer $(cat /root/key)\" {}/$path; done)",
        server.url()
    );
    home.ok(&format!("create --name dev -e KIND=first -p 0:80 --deny {host}/b {flags}"), &[]);
    home.sh("dev", "echo $TOKEN >/root/key");
    home.ok(&format!("deny dev {host}/a"), &[]);
    home.ok(&format!("revoke dev {host}/b"), &[]);
    home.ok("snapshot create dev snap", &[]);
    home.ok("fork dev copy", &[]);
    assert_eq!(
        (home.sh("copy", &ask), &home.json("inspect copy")["ports"]),
        ("first 200 403 200\n".into(), &json!([]))
    );
    assert_eq!(
        home.ok(&format!("run --from snap -e KIND=second --deny {host}/b -- sh -c"), &[&ask]),
        "second 200 403 403\n"
    );
}

#[test]
fn an_export_brings_the_image_and_the_workspace_and_grants_nothing() {
    let (home, elsewhere) = (Home::default(), Home::default());
    let image =
        Layer::usual().file("gone", 0o644, 0, b"").save(&home.path("image"), json!({"Env": ["PATH=/bin"]}));
    let made = home.script(&format!(
        "mkdir work shared; cd work; echo old >a; echo old >b; cloche create --name dev -i {image} -w . -v ../shared:/shared:rw --allow api.test --secret TOKEN@api.test
        cloche exec dev -- sh -c 'echo new >a; rm b /gone; echo x >/x; ln /x /y'; cloche snapshot create dev snap --disk-only; cloche snapshot export snap ../file
        cloche run --from snap -- sh -c 'echo more >c; ls /shared' && cloche diff | grep -E '^(added|modified|removed)'"
    ));
    let file = home.path("file").display().to_string();
    let used = elsewhere.script(&format!(
        "cloche snapshot import {file} other; look='ls; cat a; stat -c %h /x; ls -d /gone /shared/*; echo \"[$TOKEN]\"; echo >d'
        env -u CLOCHE_ENGINE cloche run --from other -- true; cloche run --from other -- sh -c \"$look\" 2>/dev/null
        cloche create --name copy --from other; cloche snapshot rm other; cloche stop copy; cloche start copy; cloche exec copy -- sh -c \"$look\" 2>/dev/null
        cloche inspect copy | tr -d ' \n' | grep -oP '\"(allow|secrets|workspace)\":[^,]*'; cloche rm copy; cloche image ls; cloche changes ls"
    ));
    insta::assert_snapshot!(made + &used);
}

#[test]
fn an_import_takes_no_link_in_place_of_its_workspace() {
    let script = "mkdir work; cloche create --name dev -w work; cloche snapshot create dev snap --disk-only; cloche rm -f dev
        cloche snapshot export snap whole; root=$(echo data/snapshots/snap/*/unpacked/root); chmod u+w $root/..; rm -r $root; ln -s /usr $root
        cloche snapshot export snap linked; cloche snapshot import whole a && echo imported; cloche snapshot import linked b";
    let said = Home::default().script(script);
    assert!(said.contains("imported\nerror: cannot import `linked`: its parts are not"), "{said}");
}

#[test]
fn a_resumed_copy_stores_no_secrets_value_in_its_command_and_says_when_that_runs() {
    let home = Home::default();
    Layer::usual().save(&home.path("image"), json!({}));
    let script = "export CLOCHE_ENGINE=qemu; cloche create --name dev -i oci:image; cloche snapshot create dev snap; cloche rm -f dev
        copy() { cloche create --name copy --from snap --secret TOKEN@api.test -- echo \"$1\"; }
        copy $TOKEN; grep -rl $TOKEN data/sandboxes; copy other";
    let said = home.script(script);
    assert!(said.contains("holds the value of the secret") && !said.contains("sandbox.json"), "{said}");
    assert!(said.contains("first runs at the next start") && said.ends_with("copy\n"), "{said}");
}

#[test]
fn each_refusal_names_its_remedy_and_keeps_nothing() {
    let script = "cloche create --name dev; cloche snapshot create dev snap --disk-only; cloche snapshot create dev snap; cloche snapshot create nobody x
        cloche run --from nothing -- true; cloche run --from snap -w . -- true; cloche run --from snap --engine qemu -- true; cloche fork dev new dev --disk-only
        cloche fork dev new new --disk-only; cloche snapshot export snap file; cloche snapshot import file; head -c 20000 file >cut; echo text >text
        cp file altered; tail -c 2 file | head -c 1 | LC_ALL=C tr '\\0-\\377' '\\1-\\377\\0' | dd of=altered bs=1 seek=$(($(stat -c %s file) - 2)) conv=notrunc status=none
        for file in text missing; do cloche snapshot import $file x; done; for file in cut altered; do cloche snapshot import $file x 2>&1 | head -n 1 | cut -d: -f1,2; done
        ls -A data/snapshots data/sandboxes";
    insta::assert_snapshot!(Home::default().script(script));
}
