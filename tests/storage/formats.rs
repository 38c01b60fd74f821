//! What earlier releases stored and said, as `tests/formats/make` kept it.

use std::io::{Read, Write};
use std::os::unix::net::UnixListener;

use cloche_tests::Home;

fn version_1() -> Home {
    let home = Home::default();
    std::fs::write(home.path("fixture"), include_bytes!("../formats/1.tar.gz")).unwrap();
    let unpack =
        "tar -xf fixture --no-same-owner -p; sed -i \"s|/tmp/cloche-fixture|$PWD|\" data/s*/*/s*.json";
    assert_eq!(home.script(unpack), "");
    home
}

#[test]
fn a_store_of_version_1_opens_whole() {
    let script = "cloche secret ls; cloche image ls | cut -c1-12; cloche run -v kept:/kept -- cat /kept/page; cloche diff $(ls data/changes)
        look() { cloche cp $1:/written got; cloche cp $1:/page page; cat got page; cloche inspect $1 | tr -d ' \n' | grep -oP '\"(labels|deny|secrets|max_age)\":[^,]*[^,}]' | xargs; }
        for engine in process qemu; do
          cloche start $engine; look $engine; cloche create --name copy --engine $engine --from $engine 2>&1 | sed 's/resumed.*;/resumed;/'; look copy; cloche rm copy
        done
        cloche snapshot import export imported; cloche create --name copy --from imported; look copy";
    insta::assert_snapshot!(version_1().script(script));
}

#[test]
fn a_supervisor_of_version_1_is_told_only_what_it_understands() {
    let home = version_1();
    home.script("mkdir data/sandboxes/old; mv old.json data/sandboxes/old/sandbox.json");
    let door = UnixListener::bind(home.path("data/sandboxes/old/control")).unwrap();
    for (words, printed) in [
        ("ps old", "main  running"),
        ("logs old", "started\n"),
        ("deny old api.test", ""),
        ("cp old:/etc/hostname hostname", ""),
    ] {
        let recording =
            std::fs::read(home.path(format!("link-{}", words.split(' ').next().unwrap()))).unwrap();
        let (client, mut rest) = (home.command(words, &[]).spawn().unwrap(), &recording[..]);
        let mut link = door.accept().unwrap().0;
        while let [direction, a, b, c, d, ..] = *rest {
            let frame;
            (frame, rest) = rest[1..].split_at(4 + u32::from_be_bytes([a, b, c, d]) as usize);
            let mut sent = vec![0; frame.len()];
            if direction == b'<' {
                link.write_all(frame).unwrap();
            } else {
                link.read_exact(&mut sent).unwrap();
                assert_eq!(sent.escape_ascii().to_string(), frame.escape_ascii().to_string());
            }
        }
        let (code, stdout, stderr) = cloche_tests::outcome(client.wait_with_output());
        assert!(code == 0 && stdout.starts_with(printed), "{words}: {stdout}{stderr}");
    }
    assert_eq!(std::fs::read_to_string(home.path("hostname")).unwrap(), "cloche\n");
}
